"""The forward kernels of integer training. They round as the frozen int8 kernels do, but their scales can double.

Weights are stored [channels][taps][inputs], or [channels][taps] if depthwise. The first `split` inputs of each tap
(channels, if depthwise) are in `w`, and the others in `frozen_w`. An exponent counts the doublings of a scale.

`layer` starts with the fields of LayerIndex. Two tables follow, with an entry for each output row (or column), each
position in the pool's window, and each tap. A row entry plus a column entry is a pixel index, or negative in padding.
"""

from enum import IntEnum

from micro.kernels.contracts import entry_point, inline, noinline
from micro.kernels.integer_reals import shift_rounded
from micro.kernels.primitives import (
    INT_ROWS,
    LANES,
    BytePtr,
    FloatPtr,
    Int8Ptr,
    IntPtr,
    clear_bytes,
    from_bits,
    load,
    multiply_high,
    splat,
    sum_lanes,
)
from micro.kernels.rescaling import MAX_UINT8, ROUND_HIGH

MAX_DOUBLINGS = 24


class LayerIndex(IntEnum):
    HEIGHT = 0
    WIDTH = 1
    KERNEL_HEIGHT = 2
    KERNEL_WIDTH = 3
    POOL_HEIGHT = 4
    POOL_WIDTH = 5
    COLUMN_TABLE = 6  # its start; the row table starts at COUNT
    RUN_LENGTH = 7  # the adjacent taps that one column entry stands for
    X_ZERO_POINT = 8
    X_SCALE = 9  # a real
    Y_ZERO_POINT = 10
    LOW_BOUND = 11  # the clamp's distances from the zero point, in halves of the initial scale
    HIGH_BOUND = 12
    IS_DENSE = 13  # LiteRT rounds a dense layer's result once, and a convolution's twice
    SEED = 14  # of stochastic rounding
    COUNT = 15


WEIGHT_EXPONENTS = "weight_exponents[1, (channels, exponent_stride)]"
SCALING = f"b[channels], shifts[channels], {WEIGHT_EXPONENTS}, x_exponent[1], y_exponent[1], layer[layer_size]"
SPLIT_WEIGHTS = "w[channels * tap_count * split], frozen_w[channels * tap_count * (inputs - split)]"
SPLIT_DEPTHWISE_WEIGHTS = "w[tap_count * split], frozen_w[tap_count * (channels - split)]"


@inline
def get_bound_distance(bound: int, exponent: int) -> int:
    return ((bound >> exponent) + 1) >> 1


@inline
def find_row_entries(layer: IntPtr, row: int) -> int:
    return LayerIndex.COUNT + row * layer[LayerIndex.KERNEL_HEIGHT]


@inline
def find_column_entries(layer: IntPtr, column: int) -> int:
    return layer[LayerIndex.COLUMN_TABLE] + column * layer[LayerIndex.KERNEL_WIDTH]


@inline
def rescale_dense_sum(total: int, multipliers: IntPtr, c: int, channels: int, shift: int) -> int:
    """Equals `rescale_once`. The multiplier's low word adds less than 1 to the product, so it rarely matters."""
    left_shift = max(0, shift + 1)
    right_shift = left_shift - shift - 1
    magnitude = min(max(total, -total), 0x7FFFFFFF >> left_shift) << left_shift
    product = multiply_high(magnitude, multipliers[c], 0)
    if (product + 1) >> right_shift != product >> right_shift:
        product = multiply_high(magnitude, multipliers[c], multiply_high(magnitude, multipliers[channels + c], 0))
    magnitude = ((product >> right_shift) + 1) >> 1
    return -magnitude if total < 0 else magnitude


@noinline
def requantize_sums(
    y: BytePtr, index: int, sums: IntPtr, channels: int, b: IntPtr, multipliers: IntPtr, shifts: Int8Ptr,
    weight_exponents: BytePtr, exponent_stride: int, x_exponent: int, y_exponent: int, layer: IntPtr,
) -> None:  # fmt: skip
    """`b` keeps its initial scale. A dense layer's `multipliers` are followed by their low-order words."""
    zero_point = layer[LayerIndex.Y_ZERO_POINT]
    low = max(0, zero_point - get_bound_distance(layer[LayerIndex.LOW_BOUND], y_exponent))
    high = min(zero_point + get_bound_distance(layer[LayerIndex.HIGH_BOUND], y_exponent), MAX_UINT8)
    for c in range(channels):
        exponent = weight_exponents[c * exponent_stride] + x_exponent
        total = sums[c] + shift_rounded(b[c], exponent)
        shift = min(shifts[c] + exponent - y_exponent, 29)
        if shift < -31 or (total <= 0 and low == zero_point):  # A ReLU needs no product for a negative sum.
            total = 0
        elif layer[LayerIndex.IS_DENSE]:
            total = rescale_dense_sum(total, multipliers, c, channels, shift)
        elif shift < 0:  # This branch and the next equal `rescale`.
            total = (((multiply_high(total, multipliers[c], ROUND_HIGH) + (total >> 31)) >> (-1 - shift)) + 1) >> 1
        else:
            limit = 0x3FFFFFFF >> shift
            total = multiply_high(max(-limit, min(total, limit)) << shift, multipliers[c], ROUND_HIGH)
        y[index + c] = max(low, min(total + zero_point, high))


@inline
def multiply_patch(
    sums: IntPtr, first: int, channels: int, x: BytePtr, index: int, w: Int8Ptr, size: int, zero_point: int,
    accumulate: int,
) -> None:  # fmt: skip
    """Writes or adds each channel's dot product to `sums`, from `first` on. Two channels share each load of x."""
    for c in range(0, channels, 2):
        even_row = c * size
        odd_row = even_row + size if c + 1 < channels else even_row
        even = 0
        odd = 0
        vector_size = size & -LANES if INT_ROWS > 1 else 0  # Only the host has vector registers.
        if vector_size:
            evens = splat(0)
            odds = splat(0)
            for k in range(0, vector_size, LANES):
                values = load(x, index + k, LANES) - zero_point
                evens = evens + load(w, even_row + k, LANES) * values
                odds = odds + load(w, odd_row + k, LANES) * values
            even = sum_lanes(evens)
            odd = sum_lanes(odds)
        for k in range(size - 1, vector_size - 1, -1):  # Counting down frees a register on a Cortex-M0+.
            value = x[index + k] - zero_point
            even += w[even_row + k] * value
            odd += w[odd_row + k] * value
        sums[first + c] = even + sums[first + c] if accumulate else even
        if c + 1 < channels:
            sums[first + c + 1] = odd + sums[first + c + 1] if accumulate else odd


@noinline
def multiply_relu_patch(sums: IntPtr, first: int, channels: int, x: BytePtr, index: int, w: Int8Ptr, size: int) -> None:
    """The usual case, which needs no subtraction and one register less."""
    multiply_patch(sums, first, channels, x, index, w, size, 0, 0)


@noinline
def multiply_any_patch(
    sums: IntPtr, first: int, channels: int, x: BytePtr, index: int, w: Int8Ptr, size: int, zero_point: int,
    accumulate: int,
) -> None:  # fmt: skip
    multiply_patch(sums, first, channels, x, index, w, size, zero_point, accumulate)


@noinline
def record_maxima(sums: IntPtr, channels: int, argmax: BytePtr, index: int, position: int) -> None:
    """The first half of `sums` holds the maxima so far, and the second half the sums at `position`."""
    for c in range(channels):
        if sums[channels + c] > sums[c]:
            sums[c] = sums[channels + c]
            argmax[index + c] = position


@noinline
def gather_patch(
    patches: BytePtr, index: int, x: BytePtr, layer: IntPtr, row: int, column: int, inputs: int, first: int, count: int
) -> int:
    """Copies `count` channels of each tap, starting at channel `first`. Returns the index after the patch."""
    rows = find_row_entries(layer, row)
    columns = find_column_entries(layer, column)
    zero_point = layer[LayerIndex.X_ZERO_POINT]
    count *= layer[LayerIndex.RUN_LENGTH]
    rows_end = rows + layer[LayerIndex.KERNEL_HEIGHT]
    stride = count * layer[LayerIndex.KERNEL_WIDTH]
    for j in range(columns, columns + layer[LayerIndex.KERNEL_WIDTH]):
        start = index + (j - columns) * count
        for i in range(rows, rows_end):
            pixel = layer[i] + layer[j]
            if pixel < 0:
                for k in range(count):
                    patches[start + k] = zero_point
            else:
                pixel = pixel * inputs + first
                for k in range(count - 1, -1, -1):
                    patches[start + k] = x[pixel + k]
            start += stride
    return index + (rows_end - rows) * stride


@entry_point(
    writes="y[y_size], sums[channels * min(window_size, 2)], patches[patch_bytes], argmax[y_size * (window_size > 1)]",
    reads=f"x[x_size], {SPLIT_WEIGHTS}, multipliers[multiplier_count], {SCALING}",
    work="y_size * window_size * tap_count * inputs",
)
def convolve_integer(
    y: BytePtr, x: BytePtr, w: Int8Ptr, frozen_w: Int8Ptr, b: IntPtr, multipliers: IntPtr, shifts: Int8Ptr,
    weight_exponents: BytePtr, x_exponent: BytePtr, y_exponent: BytePtr, layer: IntPtr, sums: IntPtr,
    patches: BytePtr, argmax: BytePtr, exponent_stride: int, channels: int, inputs: int, split: int, tap_count: int,
    window_size: int, patch_bytes: int, x_size: int, y_size: int, layer_size: int, multiplier_count: int,
) -> None:  # fmt: skip
    """Also a dense layer, and a convolution with a max pool. With no `patch_bytes`, each pixel of x is a patch."""
    depth = tap_count * split
    frozen_depth = tap_count * (inputs - split)
    zero_point = layer[LayerIndex.X_ZERO_POINT]
    pool_height = layer[LayerIndex.POOL_HEIGHT]
    pool_width = layer[LayerIndex.POOL_WIDTH]
    source = patches if patch_bytes else x
    if window_size > 1:
        clear_bytes(argmax, 0, y_size)
    pixel = 0
    for row in range(layer[LayerIndex.HEIGHT]):
        for column in range(layer[LayerIndex.WIDTH]):
            index = 0
            for i in range(row * pool_height, (row + 1) * pool_height if patch_bytes else 0):
                for j in range(column * pool_width, (column + 1) * pool_width):
                    index = gather_patch(patches, index, x, layer, i, j, inputs, 0, split)
                    if frozen_depth:
                        index = gather_patch(patches, index, x, layer, i, j, inputs, split, inputs - split)
            index = 0 if patch_bytes else pixel * inputs
            for position in range(window_size):
                first = channels if position else 0
                if zero_point:
                    multiply_any_patch(sums, first, channels, source, index, w, depth, zero_point, 0)
                else:
                    multiply_relu_patch(sums, first, channels, source, index, w, depth)
                index += depth
                if frozen_depth:
                    multiply_any_patch(sums, first, channels, source, index, frozen_w, frozen_depth, zero_point, 1)
                    index += frozen_depth
                if position:
                    record_maxima(sums, channels, argmax, pixel * channels, position)
            requantize_sums(
                y, pixel * channels, sums, channels, b, multipliers, shifts, weight_exponents, exponent_stride,
                x_exponent[0], y_exponent[0], layer,
            )  # fmt: skip
            pixel += 1


@entry_point(
    writes="y[y_size], sums[channels]",
    reads=f"x[x_size], {SPLIT_DEPTHWISE_WEIGHTS}, multipliers[channels], {SCALING}",
    work="y_size * tap_count",
)
def convolve_depthwise_integer(
    y: BytePtr, x: BytePtr, w: Int8Ptr, frozen_w: Int8Ptr, b: IntPtr, multipliers: IntPtr, shifts: Int8Ptr,
    weight_exponents: BytePtr, x_exponent: BytePtr, y_exponent: BytePtr, layer: IntPtr, sums: IntPtr,
    exponent_stride: int, channels: int, split: int, tap_count: int, x_size: int, y_size: int, layer_size: int,
) -> None:  # fmt: skip
    zero_point = layer[LayerIndex.X_ZERO_POINT]
    index = 0
    for row in range(layer[LayerIndex.HEIGHT]):
        for column in range(layer[LayerIndex.WIDTH]):
            for c in range(channels):
                sums[c] = 0
            tap = 0
            for i in range(find_row_entries(layer, row), find_row_entries(layer, row + 1)):
                for j in range(find_column_entries(layer, column), find_column_entries(layer, column + 1)):
                    if layer[i] + layer[j] >= 0:
                        start = (layer[i] + layer[j]) * channels
                        for c in range(split):
                            sums[c] += (x[start + c] - zero_point) * w[c * tap_count + tap]
                        for c in range(split, channels):
                            sums[c] += (x[start + c] - zero_point) * frozen_w[(c - split) * tap_count + tap]
                    tap += 1
            requantize_sums(
                y, index, sums, channels, b, multipliers, shifts, weight_exponents, exponent_stride, x_exponent[0],
                y_exponent[0], layer,
            )  # fmt: skip
            index += channels


@entry_point(writes="y[y_size], argmax[y_size]", reads="x[x_size], layer[layer_size]")
def compute_max_pool_integer(
    y: BytePtr, x: BytePtr, argmax: BytePtr, layer: IntPtr, low: int, high: int, channels: int, x_size: int,
    y_size: int, layer_size: int,
) -> None:  # fmt: skip
    """The pool's window is the kernel of `layer`."""
    index = 0
    for row in range(layer[LayerIndex.HEIGHT]):
        for column in range(layer[LayerIndex.WIDTH]):
            for c in range(channels):
                maximum = -1
                tap = 0
                for i in range(find_row_entries(layer, row), find_row_entries(layer, row + 1)):
                    for j in range(find_column_entries(layer, column), find_column_entries(layer, column + 1)):
                        pixel = layer[i] + layer[j]
                        if pixel >= 0 and x[pixel * channels + c] > maximum:
                            maximum = x[pixel * channels + c]
                            argmax[index] = tap
                        tap += 1
                y[index] = max(low, min(maximum, high))
                index += 1


@entry_point(writes="mask[(size + 7) // 8]", reads="y[size], exponent[1]")
def compute_range_mask(
    mask: BytePtr, y: BytePtr, exponent: BytePtr, zero_point: int, low_bound: int, high_bound: int, size: int
) -> None:
    """Sets a bit for each element that neither the clamp nor the int8 range has limited."""
    low = max(0, zero_point - get_bound_distance(low_bound, exponent[0]))
    high = min(MAX_UINT8, zero_point + get_bound_distance(high_bound, exponent[0]))
    for start in range(0, size, 8):
        bits = 0
        for i in range(min(start + 8, size) - 1, start - 1, -1):
            bits += bits - (((low - y[i]) & (y[i] - high)) >> 31)  # Both differences are negative inside the range.
        mask[start >> 3] = bits


@entry_point(writes="exponent[2]", reads="y[size]")
def detect_saturation(
    exponent: BytePtr, y: BytePtr, zero_point: int, low_bound: int, high_bound: int, size: int
) -> None:
    """Sets exponent[1] if y reaches an end of the int8 range that a doubled scale would extend."""
    low = MAX_UINT8
    high = 0
    for i in range(size):
        low = min(low, y[i])
        high = max(high, y[i])
    if low == 0 and zero_point > 0 and get_bound_distance(low_bound, exponent[0]) > zero_point:
        exponent[1] = 1
    headroom = MAX_UINT8 - zero_point
    if high == MAX_UINT8 and headroom > 0 and get_bound_distance(high_bound, exponent[0]) > headroom:
        exponent[1] = 1


@entry_point(writes="exponents[size]")
def widen_activations(exponents: BytePtr, size: int) -> None:
    """Follows the backward pass, so that a recomputed activation has the scale of the original."""
    for i in range(0, size, 2):
        exponents[i] = min(exponents[i] + exponents[i + 1], MAX_DOUBLINGS)
        exponents[i + 1] = 0


@entry_point(writes="y[size]", reads="x[size], exponent[1]")
def dequantize_result(y: FloatPtr, x: BytePtr, exponent: BytePtr, scale: int, zero_point: int, size: int) -> None:
    for i in range(size):
        y[i] = float(x[i] - zero_point) * from_bits(scale + exponent[0] * 0x800000)
