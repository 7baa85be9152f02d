"""Quantization, dequantization, and calibration of the activation ranges that a saved int8 model must represent."""

from micro.kernels.contracts import entry_point, inline
from micro.kernels.math_functions import ROUNDING_BIAS, ROUNDING_BIAS_BITS, clamp, clear_sign
from micro.kernels.primitives import *
from micro.kernels.rescaling import MAX_UINT8, saturate
from micro.kernels.state import CounterIndex, Status


@inline
def nearest_level(v: FloatVector, scale: float, zero_point: int) -> IntVector:
    """Quantizes `v`, rounding ties away from zero."""
    scaled = clamp(clear_sign(v) / scale, 0.0, 256.0)
    rounded = to_bits(scaled + ROUNDING_BIAS) - ROUNDING_BIAS_BITS
    rounded = where(scaled - to_float_vector(rounded) == 0.5, rounded + 1, rounded)
    return saturate(where(v < 0.0, zero_point - rounded, zero_point + rounded), 0, MAX_UINT8)


@entry_point(writes="y[size]", reads="x[size], x_int8[size], counters[CounterIndex.COUNT]")
def quantize_sample(
    y: BytePtr, x: FloatPtr, x_int8: BytePtr, counters: IntPtr, scale: float, zero_point: int, size: int
) -> int:
    """Quantizes x, or converts `x_int8` if CounterIndex.INPUT_IS_INT8 is set. Never reads past the end of either."""
    if counters[CounterIndex.INPUT_IS_INT8]:
        for i in range(0, size & -LANES, LANES):
            store(y, i, LANES, load(x_int8, i, LANES) ^ 128)
        for i in range(size & -LANES, size):
            y[i] = x_int8[i] ^ 128
        return Status.OK
    for i in range(0, size & -LANES, LANES):
        if not is_finite(load(x, i, LANES), LANES):
            return Status.BAD_SAMPLE
        store(y, i, LANES, nearest_level(load(x, i, LANES), scale, zero_point))
    for i in range(size & -LANES, size):
        if not is_finite(splat(x[i]), 1):
            return Status.BAD_SAMPLE
        store(y, i, 1, nearest_level(splat(x[i]), scale, zero_point))
    return Status.OK


@entry_point(writes="y[size]", reads="x[size]")
def quantize_tensor(y: BytePtr, x: ActivationPtr, scale: float, zero_point: int, size: int) -> None:
    for i in range(0, size, LANES):
        store(y, i, size - i, nearest_level(load(x, i, size - i), scale, zero_point))


@entry_point(writes="y[size]", reads="x[size]")
def dequantize_tensor(y: ActivationPtr, x: BytePtr, scale: float, zero_point: int, size: int) -> None:
    for i in range(0, size, LANES):
        store(y, i, size - i, to_float_vector(load(x, i, size - i) - zero_point) * scale)


@inline
def update_min_max(bounds: FloatPtr, v: float) -> None:
    if -v > bounds[0]:
        bounds[0] = -v
    if v > bounds[1]:
        bounds[1] = v


@entry_point(writes="bounds[2]", reads="x[size]")
def observe_range(bounds: FloatPtr, x: ActivationPtr, size: int) -> None:
    """Extends `bounds`, which holds (-minimum, maximum), to include zero and every element of x."""
    low = splat(0.0)
    high = splat(0.0)
    for i in range(0, size & -LANES, LANES):
        v = load(x, i, LANES)
        low = where(v < low, v, low)
        high = where(v > high, v, high)
    update_min_max(bounds, -reduce_max(0.0 - low))
    update_min_max(bounds, reduce_max(high))
    for i in range(size & -LANES, size):
        update_min_max(bounds, load_scalar(x, i))


@entry_point(writes="bounds[size]", reads="batch_bounds[size]")
def merge_ranges(bounds: FloatPtr, batch_bounds: FloatPtr, size: int) -> None:
    for i in range(size):
        if batch_bounds[i] > bounds[i] and is_finite(splat(batch_bounds[i]), 1):
            bounds[i] = batch_bounds[i]
