"""Evaluates a model exactly as a file stores it, and the best constant prediction as a baseline."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from micro.compiler.driver import compile_model
from micro.compiler.unit import Options
from micro.graph.model import Array, Model, Shape
from micro.graph.training import LossInfo, TrainingInfo
from micro.ir.network import Network
from micro.runtime import epochs
from micro.runtime.handler import OMTrainingHandler
from micro.runtime.samples import SampleArrays, SampleData, Samples
from micro.runtime.storage import OMTrainingStorage

PROBE_SIZE = 256  # samples that represent a data set in a check


class Evaluator:
    """Runs a program with no trainable weight, so a quantized model stays quantized throughout."""

    def __init__(self, model: Model | Network, losses: Sequence[LossInfo] = ()) -> None:
        info = TrainingInfo(1, tuple(losses)) if losses else None
        self.program = compile_model(model, info, options=Options(evaluation_only=True))
        self.handler = OMTrainingHandler(OMTrainingStorage(self.program))

    def evaluate(self, x: SampleData, y: SampleData) -> epochs.Metrics:
        return epochs.evaluate_samples(self.handler, Samples(self.program, x, y))

    def predict(self, x: SampleData) -> list[Array]:
        return epochs.predict_samples(self.handler, SampleArrays("x", x, self.program.inputs))


class Baseline(NamedTuple):
    """The metrics of the best prediction that ignores the input."""

    loss: float
    accuracy: float | None

    def is_beaten_by(self, metrics: epochs.Metrics, loss_ratio: float) -> bool:
        """By the loss, or by a quarter of the remaining accuracy: an overconfident classifier has a high loss."""
        if metrics.loss < loss_ratio * self.loss:
            return True
        return self.accuracy is not None and (metrics.accuracy or 0) > self.accuracy + (1 - self.accuracy) / 4


def select_probe_indices(sample_count: int) -> Array:
    """A golden-ratio stride covers sorted data evenly, and does not alias with labels that repeat in a cycle."""
    if sample_count <= PROBE_SIZE:
        return np.arange(sample_count)
    return np.sort((np.arange(PROBE_SIZE) * 0.6180339887 % 1 * sample_count).astype(np.intp))


def compute_baseline(targets: Sequence[Array], losses: Sequence[LossInfo], shapes: Sequence[Shape]) -> Baseline:
    """`targets` have the form that their losses take, and `shapes` are those of the outputs."""
    total, accuracies = 0.0, []
    for y, loss, shape in zip(targets, losses, shapes):
        classes = shape[-1]
        rows = np.equal(y.reshape(-1, 1), np.arange(classes)) if loss.is_sparse else y.reshape(-1, classes)
        rows, positions = rows.astype(np.float64), math.prod(shape[:-1]) if loss.reduction == "sum" else 1
        if not loss.is_classification:
            center = np.mean(rows, axis=0) if loss.name == "mse" else np.median(rows, axis=0)
            total += positions * float(np.mean(np.abs(rows - center) ** (2 if loss.name == "mse" else 1)))
            continue
        mean = rows.mean(axis=0)
        frequencies = np.stack([mean, 1 - mean], axis=1) if loss.name == "binary_crossentropy" else mean[None]
        entropy = float(np.mean(-(frequencies * np.log(frequencies + 1e-30)).sum(axis=1)))
        is_one_class = entropy < 1e-9  # The best constant is then perfect, so compare with a uniform guess.
        total += positions * (math.log(frequencies.shape[1]) if is_one_class else entropy)
        accuracies.append(1 / frequencies.shape[1] if is_one_class else float(frequencies.max(axis=1).mean()))
    return Baseline(total, float(np.mean(accuracies)) if accuracies else None)
