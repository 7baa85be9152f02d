"""Validates the samples for a model's inputs, and computes their statistics."""

import math
from dataclasses import replace

import numpy as np

from micro.base.errors import MicroError, OMStatus, require
from micro.data.datasets import LazyArray, fits_float32, is_shape_compatible, require_all
from micro.data.labels import RowLocator
from micro.graph.model import Array, Shape, Tensor
from micro.graph.quantization import QuantizationParams
from micro.graph.scaling import Scaling


def validate_values(x: LazyArray, locate: RowLocator) -> float:
    """Returns the largest magnitude, from the same pass that finds NaN and infinity."""
    extremes = np.array([(block.min(), block.max()) for block in x.iterate_blocks()], np.float64)
    if not fits_float32(extremes).all():
        require_all(x, fits_float32, "the value {:g} is not a finite float32", locate)
    return float(np.abs(extremes).max())


def reshape_samples(x: LazyArray, shape: Shape, name: str) -> LazyArray:
    message = f"each sample has the shape {x.sample_shape}, and the model takes {shape} as its input {name!r}"
    require(is_shape_compatible(x.sample_shape, shape), message, OMStatus.INVALID_DATA)
    return replace(x, sample_shape=shape)


def compute_standardization(x: LazyArray) -> Scaling:
    """Standardizes each feature of a flat sample, or else each channel. A constant one is only centered."""
    shape = x.sample_shape
    channel = 1 if len(shape) == 3 and shape[0] <= 4 < shape[2] else len(shape)  # PyTorch puts channels first
    axes = tuple(axis for axis in range(len(shape) + 1) if axis != channel)
    count = math.prod(x.shape) // x.shape[channel]
    mean = sum(block.sum(axes, np.float64, keepdims=True) for block in x.iterate_blocks()) / count
    deviation = np.sqrt(sum(np.square(block - mean).sum(axes, keepdims=True) for block in x.iterate_blocks()) / count)
    varies = deviation > np.maximum(1e-7 * np.abs(mean), 1e-30)
    kept = slice(-1, None) if channel == len(shape) else slice(None)
    return Scaling(*(np.reshape(v, deviation.shape[kept]) for v in (1 / np.where(varies, deviation, 1), mean)))


def is_already_quantized(x: LazyArray, tensor: Tensor, scale: float | None) -> bool:
    """Bytes for a quantized input are its 256 levels, unless `scale` differs from the input's own."""
    if tensor.quantization is None or x.dtype not in (np.uint8, np.int8):
        return False
    if scale is None:
        return True
    has_same_zero = tensor.quantization.zero_point[0] == np.iinfo(tensor.dtype).min - np.iinfo(x.dtype).min
    return bool(has_same_zero) and math.isclose(scale, tensor.quantization.scale[0], rel_tol=1e-3)


def dequantize_samples(x: LazyArray, tensor: Tensor) -> LazyArray:
    quantization, convert = tensor.quantization, x.convert
    assert quantization is not None
    shift = np.iinfo(tensor.dtype).min - np.iinfo(x.dtype).min
    return replace(x, convert=lambda rows: quantization.dequantize(convert(rows).astype(np.int16) + shift))


def check_quantization_error(x: Array, tensor: Tensor, max_error: float) -> None:
    """Raises if a quarter or more of the samples lose `max_error` of their norm to clipping and rounding."""
    if not (params := QuantizationParams.from_tensor(tensor)):
        return
    x = x.reshape(len(x), -1).astype(np.float64)
    restored = (params.quantize_values(x).astype(np.float64) - params.zero_point) * params.scale
    norms = np.linalg.norm(x, axis=1)
    if np.mean(np.linalg.norm(x - restored, axis=1) > max_error * norms) < 0.25:
        return
    max_magnitude, limit = float(np.abs(x).max()), max(-params.low, params.high)
    is_pixels = x.min() >= 0 and max_magnitude <= 255 and math.isclose(limit, 1, rel_tol=0.01)
    scale = "1/255" if is_pixels else f"{limit / max_magnitude:.3g}"
    actual = f"the samples range from {x.min():g} to {x.max():g}, and the {tensor.dtype} input {tensor.name!r}"
    expected = f"represents {params.low:.3g} to {params.high:.3g} in steps of {params.scale:.3g}"
    message = f"{actual} {expected}: convert them to the model's units, as with `scale={scale}`"
    raise MicroError(message, OMStatus.INVALID_DATA)
