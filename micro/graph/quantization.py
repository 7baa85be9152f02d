"""Quantizes and dequantizes values, with the rounding of TensorFlow's converter and LiteRT."""

from typing import NamedTuple

import numpy as np

from micro.graph.model import Array, Quantization, Tensor

MAX_LEVEL = 255
MAX_WEIGHT = 127
MAX_BIAS = 1 << 30  # leaves half of an int32 for the products
BYTE_TYPES = ("int8", "uint8")


def round_half_away(x: Array) -> Array:
    """Rounds to the nearest integer, with ties away from zero."""
    exact = np.asarray(x, np.float64)
    return np.asarray(np.trunc(exact + np.copysign(0.5, exact)))


class QuantizationParams(NamedTuple):
    """An 8-bit activation: real = scale * (level - zero_point). A level is a uint8, or an int8 plus 128."""

    scale: float
    zero_point: int

    @staticmethod
    def from_tensor(tensor: Tensor) -> QuantizationParams | None:
        quantization = tensor.quantization
        if quantization is None or tensor.dtype not in BYTE_TYPES or quantization.scale.size != 1:
            return None
        scale, zero = float(quantization.scale[0]), int(quantization.zero_point[0]) - np.iinfo(tensor.dtype).min
        return QuantizationParams(scale, zero) if scale > 0 and 0 <= zero <= MAX_LEVEL else None

    @staticmethod
    def from_range(low: float, high: float) -> QuantizationParams:
        """Extends the range so that zero is exactly representable."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = float(np.float32((high - low) / MAX_LEVEL)) or 1.0
        return QuantizationParams(scale, round(-low / scale))

    @property
    def low(self) -> float:
        return -self.zero_point * self.scale

    @property
    def high(self) -> float:
        return (MAX_LEVEL - self.zero_point) * self.scale

    def quantize_values(self, real: Array | float) -> Array:
        with np.errstate(over="ignore"):
            steps = np.asarray(real, np.float32) / np.float32(self.scale)
        steps = np.clip(steps, -self.zero_point, MAX_LEVEL - self.zero_point)
        return np.asarray(round_half_away(steps) + self.zero_point, np.uint8)

    def quantize_to_dtype(self, real: Array, dtype: str) -> Array:
        return (self.quantize_values(real).astype(np.int16) + np.iinfo(dtype).min).astype(dtype)

    def to_quantization(self, dtype: str) -> Quantization:
        return Quantization(np.array([self.scale], np.float32), np.array([self.zero_point + np.iinfo(dtype).min]))


def dequantize_constant(tensor: Tensor) -> Array:
    """Returns the values of a constant tensor as float32."""
    assert tensor.data is not None
    if tensor.quantization is None:
        return tensor.data.astype(np.float32, copy=False)
    return tensor.quantization.dequantize(np.atleast_1d(tensor.data)).reshape(tensor.shape)


def store_symmetric(tensor: Tensor, real: Array, scale: Array, axis: int = 0) -> None:
    """Quantizes `real` into an int8 or int32 tensor, with `scale` and a zero point of 0."""
    tensor.quantization = Quantization(scale.astype(np.float32), np.zeros(scale.size, np.int64), axis)
    scales = tensor.quantization.scale.reshape([-1 if k == axis else 1 for k in range(real.ndim)])
    limit = np.iinfo(tensor.dtype).max
    tensor.data = np.clip(round_half_away(real / scales.astype(np.float64)), -limit, limit).astype(tensor.dtype)


def round_preserving_sum(rows: Array) -> Array:
    """Rounds so that each row keeps its sum: the values nearest to a half round the other way.

    Fine-tuning often moves all of a unit's weights by less than half a step, which plain rounding would undo.
    """
    rounded = round_half_away(rows)
    deficit = np.rint((rows - rounded).sum(axis=1, keepdims=True))
    ranks = np.argsort(np.argsort((rounded - rows) * deficit, axis=1, kind="stable"), axis=1)
    return np.asarray(rounded + np.sign(deficit) * (ranks < np.abs(deficit)))


def store_weights(tensor: Tensor, real: Array, min_scale: Array | float = 0.0) -> None:
    """Quantizes `real` into `tensor`, per tensor or per channel as before. No scale is below `min_scale`."""
    assert tensor.quantization is not None
    axis = tensor.quantization.axis
    channels = np.moveaxis(real, axis, 0)
    rows = channels.reshape(len(channels), -1)
    scale = np.abs(rows).max(axis=1) / MAX_WEIGHT
    scale = np.maximum(scale, min_scale) if tensor.quantization.scale.size > 1 else max(scale.max(), np.max(min_scale))
    scale = np.maximum(scale, 1e-20).astype(np.float32).reshape(-1)
    step = scale[:, None].astype(np.float64)
    rounded = (round_preserving_sum(rows / step) * step).reshape(channels.shape)
    store_symmetric(tensor, np.moveaxis(rounded, 0, axis), scale, axis)
