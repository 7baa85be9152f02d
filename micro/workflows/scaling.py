"""Chooses the scaling of a model's inputs and targets, and checks that choice against the model and the data."""

import logging
import math

import numpy as np

from micro.base.errors import OMStatus, require
from micro.data.datasets import LazyArray, Split
from micro.data.inputs import check_quantization_error, compute_standardization
from micro.data.options import DataOptions
from micro.data.targets import get_class_indices
from micro.formats.data_metadata import DataMetadata
from micro.graph.model import Array
from micro.graph.scaling import Preprocessing, Scaling
from micro.graph.training import LossInfo
from micro.runtime.evaluator import select_probe_indices
from micro.workflows.probe import ModelProbe

logger = logging.getLogger(__name__)

UNIT_PIXELS, SIGNED_PIXELS = Scaling(1 / 255), Scaling(1 / 127.5, 127.5)
MIN_SIGNAL, MAX_SIGNAL = 0.025, 0.025 * 255  # at the first layer; 1/255 moves any signal out of this range
OUTLIER_RATIO = 2048
MAX_QUANTIZATION_ERROR = 0.3
WARNING_RATIO, ERROR_RATIO = 12, 50  # between the magnitudes of two data sets: for a warning and an error


class ScalingSelector:
    def __init__(self, probe: ModelProbe, samples: Split, options: DataOptions, metadata: DataMetadata) -> None:
        self.probe, self.samples, self.options, self.metadata = probe, samples, options, metadata

    def select_preprocessing(self, max_magnitudes: dict[int, float], is_training: bool) -> Preprocessing:
        """`max_magnitudes` has the highest magnitude of each input that takes real values."""
        if self.metadata.is_scaled and (self.options.standardize or self.options.scale is not None):
            logger.info("The model already scales its input as in its first training, and keeps that scaling")
        indices = () if self.metadata.is_scaled else max_magnitudes
        scalings = {k: scaling for k in indices if (scaling := self.select_scaling(k, max_magnitudes[k]))}
        if not self.options.standardize and self.options.scale != 1:
            for index in max_magnitudes:
                self.check_units(index, max_magnitudes[index], scalings)
        weight_factors: dict[int, float] = {}
        for index in max_magnitudes.keys() - scalings.keys() if is_training and not self.metadata.is_scaled else ():
            if tensor_indices := self.find_folded_weights(index, max_magnitudes[index]):
                logger.info("The converter folded the input's scaling into the first layer. It is an operator again")
                magnitude = max_magnitudes[index]
                divisor = 255.0 if 128 <= magnitude <= 255 else 2.0 ** round(math.log2(magnitude))
                scalings[index] = Scaling(1 / divisor)
                weight_factors |= dict.fromkeys(tensor_indices, divisor)
        return Preprocessing(scalings, self.select_target_scalings(scalings) if is_training else {}, weight_factors)

    def select_scaling(self, index: int, magnitude: float) -> Scaling | None:
        x, options = self.samples.x[index], self.options
        if not options.standardize and options.scale is None:
            is_pixels = (x.dtype == np.uint8 and magnitude > 1) or self.has_untyped_pixels(index, magnitude)
            return self.select_pixel_scaling(index) if is_pixels else None
        if options.scale == 1:
            return None
        scaling = Scaling(options.scale) if options.scale else compute_standardization(x)
        scales_itself = self.probe.trace_input(index).normalized or self.find_folded_weights(index, magnitude)
        if scales_itself and self.has_usable_signal(index, None):
            is_harmful = not self.has_usable_signal(index, scaling) or self.is_better({}, {index: scaling})
            if options.standardize or is_harmful:
                logger.info("The model already scales its input, so it gets no second scaling")
                return None
        if options.scale and not self.probe.is_untrained and not self.has_usable_signal(index, scaling):
            message = "the model fits the samples as they are, and not with `scale`: omit it"
            require(not self.is_better({}, {index: scaling}), message, OMStatus.INVALID_DATA)
        if options.standardize:
            logger.info("Standardizing the input, inside the model")
        return scaling

    def has_untyped_pixels(self, index: int, magnitude: float) -> bool:
        """From a CSV file, or resized. If the model recorded its data's range, `check_units` compares that."""
        is_bytes = magnitude == 255 and self.probe.x[index].min() >= 0
        is_float_input = not self.probe.model.main.inputs[index].quantization
        return bool(is_bytes and is_float_input and not self.metadata.largest)

    def select_pixel_scaling(self, index: int) -> Scaling | None:
        """A model's metadata decides, else the size of its first layer's weights, unless its loss contradicts that."""
        if self.metadata.largest:
            scaling = None if self.metadata.largest >= 2 else UNIT_PIXELS
        else:
            scaling = None if self.probe.measure_signal(index, None) < MAX_SIGNAL else UNIT_PIXELS
            for other in (UNIT_PIXELS, None, SIGNED_PIXELS):
                candidate, current = ({index: option} if option else {} for option in (other, scaling))
                if other is not scaling and self.is_better(candidate, current):
                    scaling = other
        if scaling:
            interval = "0 to 1" if scaling is UNIT_PIXELS else "-1 to 1"
            logger.info(f"The model scales the 8-bit samples to the range {interval} (`scale=1` leaves them unscaled)")
        return scaling

    def has_usable_signal(self, index: int, scaling: Scaling | None) -> bool:
        return MIN_SIGNAL < self.probe.measure_signal(index, scaling) < MAX_SIGNAL

    def is_better(self, candidate: dict[int, Scaling], current: dict[int, Scaling]) -> bool:
        """A lower loss alone is not enough, since larger inputs make any classifier more confident."""
        if not self.probe.fits_data(candidate):
            return False
        new, old = (self.probe.run_trial(scalings).metrics for scalings in (candidate, current))
        is_more_accurate = (new.accuracy or 0) > (old.accuracy or 0) + 0.05 and new.loss < old.loss / 2
        return is_more_accurate or not self.probe.fits_data(current)

    def find_folded_weights(self, index: int, magnitude: float) -> list[int]:
        """The first layers' tensors, if they are tiny because a converter multiplied a scaling into them.

        An optimizer's step would be far larger than such a weight.
        """
        layers, normalized = self.probe.trace_input(index)
        tensors = self.probe.network.model.main.tensors
        if normalized or magnitude < 16 or not all(layer.weights.value.tensor in tensors for layer in layers):
            return []
        for layer in layers:
            assert layer.weights.value.tensor is not None
            glorot = math.sqrt(2 / (layer.weights.value.size / layer.channels + layer.channels))
            if layer.weights.value.tensor.dtype != "float32" or np.std(layer.weights.to_array()) > glorot / 16:
                return []
        folded = {layer.weights.value.tensor for layer in layers} if self.has_usable_signal(index, None) else set()
        return [position for position, tensor in enumerate(tensors) if tensor in folded]

    def check_units(self, index: int, magnitude: float, scalings: dict[int, Scaling]) -> None:
        """Refuses samples that are evidently in other units than the model takes."""
        x = scalings[index].apply(self.probe.x[index]) if index in scalings else self.probe.x[index]
        check_quantization_error(x, self.probe.model.main.inputs[index], MAX_QUANTIZATION_ERROR)
        if index in scalings or self.options.scale is not None:
            return
        problem, remedy = f"the samples reach {magnitude:g}", "or pass `scale=1` if their units are right"
        if len(self.probe.x) == 1 and (expected := self.metadata.largest) and magnitude:
            problem += f", and the model was trained on values up to {expected:g}"
            is_scaled_twice = self.metadata.is_scaled and magnitude <= 1 < expected / WARNING_RATIO
            message = f"{problem}, which it scales itself: give it unscaled samples, {remedy}"
            require(not is_scaled_twice, message, OMStatus.INVALID_DATA)
            ratio = max(measure_magnitude(self.samples.x[index]) / expected, expected / magnitude)
            message = f"{problem}: convert them with `scale`, {remedy}"
            require(ratio < ERROR_RATIO or self.probe.fits_data({}), message, OMStatus.INVALID_DATA)
            if ratio > WARNING_RATIO:
                logger.warning(problem)
        if not self.metadata.is_scaled and not self.probe.is_untrained and not self.has_usable_signal(index, None):
            text, other = ("255", Scaling(255.0)) if magnitude <= 1 else ("1/255", UNIT_PIXELS)
            if magnitude <= 255 and self.has_usable_signal(index, other):
                message = f"{problem}, and the model fits them only with `scale={text}`: pass that, {remedy}"
                require(not self.is_better(scalings | {index: other}, scalings), message, OMStatus.INVALID_DATA)

    def select_target_scalings(self, scalings: dict[int, Scaling]) -> dict[int, Scaling]:
        """An output can move only about one learning rate for each step, so it cannot reach large targets."""
        if not self.options.standardize or self.metadata.scaled_outputs or self.probe.fits_data(scalings):
            return {}
        outputs = zip(self.samples.y, self.probe.losses, self.probe.heads, self.probe.model.main.outputs)
        result = {}
        for index, (y, loss, head, tensor) in enumerate(outputs):
            if loss.is_classification or tensor.dtype != "float32":
                continue
            if head.activation == "linear":
                result[index] = compute_standardization(y)
            elif head.activation == "other":  # A ReLU or tanh could not reach centered targets, so they go to 0..1.
                extremes = [float(extreme) for block in y.iterate_blocks() for extreme in (block.min(), block.max())]
                floor, peak = max(0, 2 * min(extremes) - max(extremes)), max(map(abs, extremes))
                result |= {index: Scaling(1 / (peak - floor), floor)} if peak > max(1, floor) else {}
        return result


def measure_magnitude(x: LazyArray) -> float:
    """The 95th percentile of the samples' magnitudes, so that one outlier does not count."""
    samples = np.abs(x[select_probe_indices(len(x))].astype(np.float64))
    return float(np.quantile(samples.reshape(len(samples), -1).max(axis=1), 0.95, method="lower"))


def is_heavy_tail(peaks: Array, sample_count: int) -> bool:
    """Failed reads are rare, or repeat one value, or lie orders of magnitude apart. Events such as rain do neither."""
    return len(np.unique(peaks)) >= max(5, sample_count / 200) and bool(peaks.max() < 1000 * peaks.min() < 2**41)


def remove_outliers(samples: Split, losses: list[LossInfo], split: str) -> Split | None:
    """A few samples that training would skip as outliers must not set the scaling or the validation loss either."""
    is_outlier = np.zeros(len(samples), bool)
    for rows in samples.x + [y for y, loss in zip(samples.y, losses) if not loss.is_classification]:
        limit = OUTLIER_RATIO * measure_magnitude(rows)
        if limit and any(max(float(block.max()), -float(block.min())) > limit for block in rows.iterate_blocks()):
            blocks = (np.abs(block.reshape(len(block), -1).astype(float)) for block in rows.iterate_blocks())
            peaks = np.concatenate([block.max(axis=1) for block in blocks])
            if not is_heavy_tail(peaks[peaks > limit], len(peaks)):
                is_outlier |= peaks > limit
    if not is_outlier.any():
        return None
    classes = get_class_indices(samples.y[0], losses[0])
    if classes is not None and (2 * np.bincount(classes, is_outlier) > np.bincount(classes)).any():
        return None  # Large values are what marks that class.
    message = f"{is_outlier.sum()} {split} samples are left out as outliers"
    logger.warning(f"{message}, over {OUTLIER_RATIO:,} times as large as most")
    return samples.select_rows(np.flatnonzero(~is_outlier))


def check_split_units(splits: dict[str, Split]) -> None:
    """Refuses a file in which only some of the arrays were scaled."""
    (first, reference), *others = splits.items()
    for name, samples in others:
        for expected, actual in zip(map(measure_magnitude, reference.x), map(measure_magnitude, samples.x)):
            ratio = max(expected / actual, actual / expected) if expected and actual else 1
            message = f"the {name} samples reach {actual:g}, and the {first} samples {expected:g}"
            require(ratio < ERROR_RATIO, f"{message}: store both in the same units", OMStatus.INVALID_DATA)
            if ratio > WARNING_RATIO:
                logger.warning(message)
