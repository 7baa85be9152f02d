"""The training loop over epochs, with validation, early stopping and checks of the schedule's length."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from micro.base.errors import require
from micro.base.validation import require_integer
from micro.graph.model import Array
from micro.graph.training import TrainingInfo
from micro.kernels.state import CounterIndex
from micro.runtime.epochs import Metrics, ProgressCallback, evaluate_samples, report_outliers, train_epoch
from micro.runtime.handler import OMTrainingHandler
from micro.runtime.samples import Samples
from micro.runtime.storage import OMTrainingStorage

EpochCallback = Callable[[int, dict[str, Any]], None]  # takes the epoch's index from 0, and its entry of the history
DIVERGING_LOSS_RATIO = 2.0  # to the lowest epoch loss so far
MAX_IDLE_FRACTION = 0.25  # of a run's steps, after the schedule has brought the rate to zero


@dataclass
class History:
    """An entry for each epoch. Training metrics are averaged over its steps before their updates, as Keras does."""

    loss: list[float] = field(default_factory=list)
    accuracy: list[float | None] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    validation_accuracy: list[float | None] = field(default_factory=list)

    def add_epoch(self, training: Metrics, validation: Metrics | None) -> dict[str, Any]:
        entry = training._asdict()
        entry |= {f"validation_{name}": value for name, value in (validation._asdict() if validation else {}).items()}
        for name, value in entry.items():
            getattr(self, name).append(value)
        return entry


class Snapshot(NamedTuple):
    loss: float
    epoch: int
    arena: Array


@dataclass(eq=False)
class TrainingRun:
    handler: OMTrainingHandler
    samples: Samples
    shuffle: bool
    validation: Samples | None
    patience: int | None
    history: History = field(default_factory=History)
    best: Snapshot | None = None  # by validation loss, with `patience`
    last_good: Snapshot | None = None  # the last epoch before any divergence

    def __post_init__(self) -> None:
        self.storage = self.handler.storage
        if self.patience is not None:
            require_integer("patience", self.patience, 1)
            require(self.validation, "`patience` needs `validation_split`, or validation data")

    @property
    def epoch(self) -> int:
        return int(self.storage.counters[CounterIndex.EPOCH])

    @property
    def epoch_position(self) -> int:
        return int(self.storage.counters[CounterIndex.EPOCH_POSITION])

    def validate(self) -> Metrics | None:
        if self.validation is None:
            return None
        metrics = evaluate_samples(self.handler, self.validation)
        if self.patience and metrics.loss < (self.best.loss if self.best else math.inf):
            self.best = Snapshot(metrics.loss, self.epoch, self.storage.arena.copy())
        return metrics

    def should_stop_early(self) -> bool:
        return bool(self.best and self.patience and self.epoch - self.best.epoch >= self.patience)

    def train_epochs(self, epoch_count: int, on_progress: ProgressCallback, on_epoch_end: EpochCallback) -> None:
        with report_outliers(self.handler):
            for _ in range(epoch_count):
                if self.should_stop_early():
                    return
                metrics = train_epoch(self.handler, self.samples, self.shuffle, on_progress)
                if metrics.loss <= DIVERGING_LOSS_RATIO * min(self.history.loss, default=math.inf):
                    self.last_good = Snapshot(metrics.loss, self.epoch, self.storage.arena.copy())
                on_epoch_end(self.epoch - 1, self.history.add_epoch(metrics, self.validate()))

    def restore_snapshot(self, snapshot: Snapshot | None) -> None:
        if snapshot:
            self.storage.arena[:] = snapshot.arena


def require_step_count(info: TrainingInfo) -> None:
    schedule = info.optimizer.schedule
    require(not schedule or schedule.decay_steps, "the schedule needs `decay_steps`: only fit can infer the step count")


def fit_schedule_to_run(info: TrainingInfo, storage: OMTrainingStorage, step_count: int) -> TrainingInfo | None:
    """For a run of `step_count` more steps. Returns new training info if the schedule had no length."""
    schedule, last_step = info.optimizer.schedule, storage.step + step_count
    if schedule is None:
        return None
    remaining = last_step - schedule.warmup_steps
    if schedule.decay_steps is None:
        require(remaining > 0, f"`warmup_steps={schedule.warmup_steps}` is not shorter than the {last_step:,}-step run")
        return replace(info, optimizer=replace(info.optimizer, schedule=replace(schedule, decay_steps=remaining)))
    require(
        schedule.final or remaining - schedule.decay_steps <= MAX_IDLE_FRACTION * step_count,
        f"the learning rate is zero after step {schedule.warmup_steps + schedule.decay_steps:,}, and the run ends at"
        f" step {last_step:,}: set `decay_steps={remaining}`, or omit it to span the run, or set `decay_to`",
    )
    return None
