"""Training settings that affect the result. Settings that affect only the plan are arguments of `prepare`."""

from dataclasses import dataclass, field

from micro.base import limits
from micro.base.errors import require
from micro.base.validation import require_choice, require_fraction, require_integer, require_positive, require_type
from micro.graph.update_scheme import ALL, AUTO, UpdateScheme, validate_update_scheme

LOSSES = ("mse", "mae", "binary_crossentropy", "categorical_crossentropy", "sparse_categorical_crossentropy")
PRECISIONS = ("float32", "mixed_float16", "int8")


@dataclass(frozen=True)
class LossInfo:
    name: str = "mse"
    from_logits: bool | None = None  # None infers it from the model's last layer
    reduction: str = "mean"

    def __post_init__(self) -> None:
        require_choice("loss", self.name, LOSSES)
        require_choice("reduction", self.reduction, ("mean", "sum"))

    @property
    def is_sparse(self) -> bool:
        return self.name == "sparse_categorical_crossentropy"

    @property
    def is_classification(self) -> bool:
        return self.name.endswith("crossentropy")


@dataclass(frozen=True)
class Schedule:
    """Scales the learning rate: up from zero over `warmup_steps`, then down to `final` over `decay_steps`."""

    decay_steps: int | None = None  # None spans the first `fit`
    final: float = 0.0
    warmup_steps: int = 0
    shape: str = "cosine"

    def __post_init__(self) -> None:
        if self.decay_steps is not None:
            require_integer("decay_steps", self.decay_steps, 1)
        require_integer("warmup_steps", self.warmup_steps, 0)
        require_fraction("final", self.final)
        require_choice("schedule shape", self.shape, ("cosine", "linear"))


@dataclass(frozen=True)
class OptimizerInfo:
    """The defaults and the formulas are Keras's."""

    name: str = "adam"
    learning_rate: float = 1e-3
    momentum: float = 0.0  # sgd
    beta_1: float = 0.9  # adam and adamw
    beta_2: float = 0.999
    epsilon: float = 1e-7
    weight_decay: float = 0.004  # adamw
    schedule: Schedule | None = None

    def __post_init__(self) -> None:
        require_positive("the learning rate", self.learning_rate)
        require_positive("epsilon", self.epsilon)
        for name in ("momentum", "beta_1", "beta_2", "weight_decay"):
            require_fraction(name, getattr(self, name))
        require(self.name == "sgd" or not self.momentum, f"momentum applies to sgd, not to {self.name}")
        if self.schedule is not None:
            require_type("schedule", self.schedule, Schedule)


@dataclass(frozen=True)
class TrainingInfo:
    batch_size: int = 8
    loss: LossInfo | tuple[LossInfo, ...] = field(default_factory=LossInfo)  # one for all outputs, or one for each
    optimizer: OptimizerInfo = field(default_factory=OptimizerInfo)
    train_last: int | None = None  # counts layers with weights; None is all
    freeze: tuple[str | int, ...] = ()  # layers by name or position, as the report lists them
    biases_only: bool = False
    trainable_ops: tuple[int, ...] | None = None  # positions in the file's operator list, as onert gives them
    epochs: int = 1
    precision: str = "float32"
    store: int = 0  # samples that the device keeps for replay
    seed: int = 0  # of the shuffle
    update_scheme: UpdateScheme | str | None = field(default=None, hash=False)  # None is the model's, if it has one
    master_weight_bits: int = 16  # of int8 training: 16 keeps 8 fraction bits below each weight, and 8 keeps none
    activation_ranges: tuple[float, ...] | None = None  # from `Session.calibrate`, for a float model in int8

    def __post_init__(self) -> None:
        require_integer("batch_size", self.batch_size, 1)
        limits.BATCH_SIZE.check(self.batch_size)
        if self.train_last is not None:
            require_integer("train_last", self.train_last, 1)
        require(not isinstance(self.freeze, str | int), f"freeze must be a tuple of layers, such as ({self.freeze!r},)")
        require(not isinstance(self.trainable_ops, str | int), "trainable_ops must be a tuple of operator indices")
        for name, minimum in (("epochs", 1), ("store", 0), ("seed", 0)):
            require_integer(name, getattr(self, name), minimum)
        if not (self.update_scheme is None or self.update_scheme in (AUTO, ALL)):
            object.__setattr__(self, "update_scheme", validate_update_scheme(self.update_scheme))
        require_choice("precision", self.precision, PRECISIONS)
        bits = self.master_weight_bits
        require(type(bits) is int and bits in (16, 8), f"`master_weight_bits` is {bits!r}; expected 16 or 8")
        require(bits == 16 or self.precision == "int8", "`master_weight_bits=8` needs `precision=int8`")
        require_type("optimizer", self.optimizer, OptimizerInfo)
        for loss in self.loss if isinstance(self.loss, tuple | list) else [self.loss]:
            require_type("loss", loss, LossInfo)
        for name in ("batch_size", "store"):  # Sizes derive from these, and NumPy integers would overflow.
            object.__setattr__(self, name, int(getattr(self, name)))

    def get_losses(self, output_count: int) -> list[LossInfo]:
        return [self.loss] * output_count if isinstance(self.loss, LossInfo) else list(self.loss)
