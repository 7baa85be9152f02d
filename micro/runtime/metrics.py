"""onert-micro's metrics, from a model's outputs. Each is a mean over samples."""

from collections.abc import Collection
from enum import IntEnum
from typing import Any

import numpy as np

from micro.base.errors import MicroError, OMStatus, require
from micro.graph.model import Array

MIN_PROBABILITY = 1e-31  # as in onert-micro


class OMMetrics(IntEnum):
    MSE = 0
    MAE = 1
    CROSS_ENTROPY = 2
    ACCURACY = 3


def find_metric(metric: OMMetrics | str) -> OMMetrics:
    name = metric.name if isinstance(metric, OMMetrics) else str(metric).upper()
    if name not in OMMetrics.__members__:
        raise MicroError(f"unknown metric {metric!r}: choose from {', '.join(OMMetrics.__members__).lower()}")
    return OMMetrics[name]


def expand_targets(targets: Array, y: Array) -> Array:
    """Validates `targets`, and returns them as float64 in the shape of `y`. Class indices become one-hot."""
    t, classes = np.asarray(targets), y.shape[-1]
    mismatch = f"the targets have the shape {t.shape}, and the outputs {y.shape}"
    require(t.dtype.kind in "fiub", f"y must hold numbers, not {t.dtype}", OMStatus.INVALID_DATA)
    require(t.shape[:1] == y.shape[:1], mismatch, OMStatus.INVALID_DATA)
    require(np.isfinite(t).all(), "a target is not finite", OMStatus.INVALID_DATA)
    if classes > 1 and t.size * classes == y.size:
        message = f"class indices must be integers from 0 to {classes - 1}"
        require(np.isin(t, np.arange(classes)).all(), message, OMStatus.INVALID_DATA)
        t = np.equal(t.reshape(-1, 1), np.arange(classes))
    require(t.size == y.size, mismatch, OMStatus.INVALID_DATA)
    return t.reshape(y.shape).astype(np.float64)


def compute_output_metrics(
    metrics: Collection[OMMetrics], outputs: Array, targets: Array, activation: str
) -> dict[OMMetrics, float]:
    """Computes `metrics` for one output. `activation` is the model's last."""
    y = np.asarray(outputs, np.float64)
    t = expand_targets(targets, y)
    errors = np.abs(y - t)
    values = {OMMetrics.MSE: errors**2, OMMetrics.MAE: errors}
    are_probabilities = activation in ("softmax", "sigmoid")
    if y.shape[-1] == 1 or activation == "sigmoid":  # each output is a binary classifier
        y, t = np.stack([1 - y if are_probabilities else 0 * y, y], -1), np.stack([1 - t, t], -1)
    if OMMetrics.ACCURACY in metrics:
        values[OMMetrics.ACCURACY] = y.argmax(-1) == t.argmax(-1)
    if OMMetrics.CROSS_ENTROPY in metrics:
        logs = np.log(y + MIN_PROBABILITY) if are_probabilities else y - np.logaddexp.reduce(y, -1, keepdims=True)
        values[OMMetrics.CROSS_ENTROPY] = -(t * logs).sum(-1)
    return {metric: float(np.mean(values[metric])) for metric in metrics}


def compute_mean_metric(metric: OMMetrics, outputs: list[Array], targets: Any, activations: list[str]) -> float:
    """Averages `metric` over the model's outputs."""
    targets = targets if len(outputs) > 1 else [targets]
    require(len(targets) == len(outputs), f"y must be a list of {len(outputs)} arrays", OMStatus.INVALID_DATA)
    results = (compute_output_metrics([metric], *output) for output in zip(outputs, targets, activations))
    return float(np.mean([result[metric] for result in results]))
