"""The settings that the workflow functions share. The command line derives its flags from them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from micro.base.errors import MicroError, require
from micro.base.files import PathLike, read_file
from micro.data.options import DataOptions
from micro.formats.update_scheme import parse_update_scheme
from micro.graph.training import LossInfo, OptimizerInfo, Schedule, TrainingInfo
from micro.graph.update_scheme import ALL, AUTO, BIAS, UpdateScheme
from micro.hardware.boards import Board
from micro.planner.budget import Budget

INLINE_SCHEME = r"(?:-?\d+:(?:bias|\d+(?:\.\d+)?)(?:,(?!$)|$))+"  # such as 7:bias,8:0.25,9:1
LIST_OPTIONS = ("loss", "freeze", "class_names", "label", "features")  # also given as text with commas


def override_fields[T: (LossInfo, OptimizerInfo, Schedule, TrainingInfo)](settings: T, **values: Any) -> T:
    return replace(settings, **{name: value for name, value in values.items() if value is not None})


@dataclass(frozen=True)
class TrainingOptions:
    """None keeps the value of the model's embedded training info, or else the default."""

    signature: str | None = None
    loss: Sequence[str] = ()
    from_logits: bool | None = None
    reduction: str | None = None
    batch_size: int | None = None
    epochs: int | None = None
    seed: int | None = None
    ignore_train_info: bool = False
    optimizer: str | None = None
    lr: float | None = None
    momentum: float | None = None
    beta_1: float | None = None
    beta_2: float | None = None
    epsilon: float | None = None
    weight_decay: float | None = None
    decay_steps: int | None = None
    schedule: str | None = None
    decay_to: float | None = None
    warmup_steps: int | None = None
    classes: int | None = None
    train_last: int | None = None
    train_all: bool = False
    freeze: Sequence[str | int] = ()
    biases_only: bool = False
    update_scheme: UpdateScheme | PathLike | None = None  # a mapping, a JSON file, or "auto"
    biases: str | None = None
    ram: Budget = None
    board: Board | str | None = None
    precision: str | None = None
    master_weight_bits: int | None = None
    mixed_precision: bool = False
    store: int | None = None
    store_features: bool | None = None
    input_rows: int | None = None

    @property
    def planning(self) -> dict[str, Any]:
        """The keyword arguments of `Session.prepare`."""
        return {"board": self.board, "input_rows": self.input_rows, "store_features": self.store_features}

    def apply_to(self, base: TrainingInfo) -> TrainingInfo:
        freeze = tuple(int(item) if re.fullmatch(r"-?\d+", str(item)) else item for item in self.freeze)
        require(not (self.train_all and self.train_last), "`train_all` and `train_last` are mutually exclusive")
        require(not (self.train_all and self.update_scheme), "`train_all` and `update_scheme` are mutually exclusive")
        is_consistent = not self.mixed_precision or self.precision in (None, "mixed_float16")
        require(is_consistent, f"`mixed_precision` and `precision={self.precision}` are mutually exclusive")
        if self.train_all or self.train_last is not None or self.update_scheme is not None:
            base = replace(base, trainable_ops=None, train_last=None)
        return override_fields(
            base,
            loss=self.override_losses(base.loss),
            optimizer=self.override_optimizer(base.optimizer),
            batch_size=self.batch_size,
            epochs=self.epochs,
            train_last=self.train_last,
            freeze=freeze or None,
            biases_only=self.biases_only or None,
            update_scheme=self.load_update_scheme(),
            precision="mixed_float16" if self.mixed_precision else self.precision,
            master_weight_bits=self.master_weight_bits,
            store=self.store,
            seed=self.seed,
        )

    def load_update_scheme(self) -> UpdateScheme | str | None:
        if self.update_scheme is None:
            return ALL if self.train_all or self.ignore_train_info else None
        if isinstance(self.update_scheme, str) and re.fullmatch(INLINE_SCHEME, self.update_scheme):
            pairs = (item.split(":") for item in self.update_scheme.split(","))
            return {layer: share if share == BIAS else float(share) for layer, share in pairs}
        if self.update_scheme != AUTO and isinstance(self.update_scheme, str | os.PathLike):
            return parse_update_scheme(read_file(self.update_scheme), str(self.update_scheme))
        return self.update_scheme

    def override_losses(self, base: LossInfo | tuple[LossInfo, ...]) -> LossInfo | tuple[LossInfo, ...]:
        losses = base if isinstance(base, tuple) else (base,)
        if self.loss:  # The old loss's from_logits does not apply to the new one.
            losses = tuple(LossInfo(name, reduction=losses[0].reduction) for name in self.loss)
        losses = tuple(override_fields(loss, from_logits=self.from_logits, reduction=self.reduction) for loss in losses)
        return losses if len(losses) > 1 else losses[0]

    def override_optimizer(self, base: OptimizerInfo) -> OptimizerInfo:
        name = (self.optimizer or base.name).lower()
        adam = {"beta_1": self.beta_1, "beta_2": self.beta_2, "epsilon": self.epsilon}
        require(name != "sgd" or set(adam.values()) == {None}, "`beta_1`, `beta_2` and `epsilon` do not apply to sgd")
        require(name == "adamw" or self.weight_decay is None, f"`weight_decay` applies to adamw, not to {name}")
        decay = {"shape": self.schedule, "decay_steps": self.decay_steps, "final": self.decay_to}
        schedule_fields = decay | {"warmup_steps": self.warmup_steps}
        has_schedule = set(schedule_fields.values()) != {None}
        schedule = override_fields(base.schedule or Schedule(), **schedule_fields) if has_schedule else None
        coefficients = {"learning_rate": self.lr, "momentum": self.momentum, "weight_decay": self.weight_decay}
        return override_fields(base, name=name, schedule=schedule, **coefficients, **adam)


def parse_options(values: dict[str, Any]) -> tuple[TrainingOptions, DataOptions]:
    """Splits keyword arguments between the two classes. None is the same as absent."""
    given = {name: value for name, value in values.items() if value is not None}
    given |= {name: split_list(given[name]) for name in LIST_OPTIONS if name in given}
    if isinstance(given.get("scale"), str):
        given["scale"] = parse_scale(given["scale"])
    training, data = (
        {field.name: given.pop(field.name) for field in fields(kind) if field.name in given}
        for kind in (TrainingOptions, DataOptions)
    )
    require(not given, f"unknown options: {', '.join(given)}")
    return TrainingOptions(**training), DataOptions(**data)


def split_list(value: str | int | Sequence[str | int]) -> tuple[str, ...]:
    items = [item.strip() for item in value.split(",") if value] if isinstance(value, str) else value
    texts = tuple(map(str, [items] if isinstance(items, int) else items))
    for text in texts:
        require(not re.search(r"[\ud800-\udfff]", text), f"{text!r} is not valid text in this terminal's encoding")
    return texts


def parse_scale(text: str) -> float:
    try:
        numerator, _, denominator = text.partition("/")
        return float(numerator) / float(denominator or 1)
    except ValueError, ZeroDivisionError:
        raise MicroError(f"`scale` takes a number such as 0.5 or 1/255, not {text!r}") from None
