"""The gradients of activations in integer training.

A gradient of `size` elements is `size` int8 values and then one int8 exponent: dLoss/dx[i] = dx[i] * 2**dx[size].
A kernel writes it in one pass. When a value does not fit, it raises the exponent and shifts what it has written.
"""

from micro.kernels.contracts import entry_point, inline, noinline
from micro.kernels.integer_forward import (
    SPLIT_DEPTHWISE_WEIGHTS,
    SPLIT_WEIGHTS,
    WEIGHT_EXPONENTS,
    LayerIndex,
    find_column_entries,
    find_row_entries,
)
from micro.kernels.integer_reals import MANTISSA_OFFSET, get_exponent, get_mantissa, shift_rounded
from micro.kernels.primitives import LANES, ROWS, BytePtr, Int8Ptr, IntPtr, IntVector, load, store

MAX_GRADIENT = 127
WINDOW_BITS = 4  # In the tables of an input gradient, an entry is the output pixel << 4 | the position in its window.
FACTOR_OFFSET = MANTISSA_OFFSET - 9  # A factor has 15 bits.
SUM_PRECISION_BITS = 16
DX_LOOPS = "(height, dx_stride_h), (width, dx_stride_w), (depth, dx_stride)"
READS = f"dy[y_size + 1], scales[channels], {WEIGHT_EXPONENTS}, layer[layer_size]"


@inline
def saturate_gradient(value: int) -> int:
    return max(-MAX_GRADIENT, min(value, MAX_GRADIENT))


@noinline
def fit_gradient_shift(dx: Int8Ptr, written_count: int, peak: int, shift: int) -> int:
    """Returns the shift, at least `shift`, that makes the magnitude `peak` an int8, and converts dx to it."""
    increase = 0
    while shift_rounded(peak, shift + increase) > MAX_GRADIENT:
        increase += 1
    if increase:
        bits = min(increase, 9)
        for i in range(written_count):  # Ties round to even, since one shift in two is a tie.
            dx[i] = (dx[i] + (1 << bits >> 1) - 1 + (dx[i] >> bits & 1)) >> bits
    return shift + increase


@noinline
def store_gradients(dx: Int8Ptr, index: int, sums: IntPtr, count: int, shift: int) -> int:
    """Appends `sums` to dx, and returns the new shift."""
    peak = 0
    for k in range(count):
        peak = max(peak, max(sums[k], -sums[k]))
    shift = fit_gradient_shift(dx, index, peak, shift)
    half = 1 << shift >> 1
    for k in range(count):
        dx[index + k] = (sums[k] + half) >> shift
    return shift


@noinline
def compute_scale_factors(
    factors: IntPtr, scales: IntPtr, weight_exponents: BytePtr, exponent_stride: int, channels: int
) -> int:
    """Writes the weight scales as 15-bit factors with a common exponent, and returns that exponent."""
    largest = 0
    for c in range(channels):
        largest = max(largest, get_exponent(scales[c]) + weight_exponents[c * exponent_stride])
    for c in range(channels):
        distance = largest - get_exponent(scales[c]) - weight_exponents[c * exponent_stride]
        factors[c] = get_mantissa(scales[c]) >> min(9 + distance, 31)
    return largest - FACTOR_OFFSET


@inline
def add_scaled_lanes(sums: IntPtr, index: int, n: int, terms: IntVector, factor: int) -> None:
    store(sums, index, n, load(sums, index, n) + terms * factor)


@noinline
def add_scaled_weights(sums: IntPtr, index: int, w: Int8Ptr, w_index: int, count: int, factor: int) -> None:
    if LANES == 1 and count & ROWS - 1 == 0:  # Unrolled for a Cortex-M0+.
        for k in range(0, count, ROWS):
            for r in range(ROWS):
                add_scaled_lanes(sums, index + k + r, 1, load(w, w_index + k + r, 1), factor)
        return
    for k in range(0, count, LANES):
        add_scaled_lanes(sums, index + k, count - k, load(w, w_index + k, count - k), factor)


@noinline
def find_next_gradient(dy: Int8Ptr, argmax: BytePtr, index: int, end: int, position: int) -> int:
    """Returns the first index with a nonzero gradient whose maximum is at `position`, if that is not negative."""
    if position < 0:
        while index < end and dy[index] == 0:
            index += 1
    else:
        while index < end and (argmax[index] != position or dy[index] == 0):
            index += 1
    return index


@entry_point(
    writes="dx[x_size + 1], factors[channels], sums[sum_count]",
    reads=f"{READS}, {SPLIT_WEIGHTS}, argmax[y_size if window_size > 1 else 0]",
    work="y_size * tap_count * inputs",
)
def backprop_convolution_integer(
    dx: Int8Ptr, dy: Int8Ptr, w: Int8Ptr, frozen_w: Int8Ptr, scales: IntPtr, weight_exponents: BytePtr, layer: IntPtr,
    factors: IntPtr, sums: IntPtr, argmax: BytePtr, exponent_stride: int, channels: int, inputs: int, split: int,
    tap_count: int, window_size: int, sum_count: int, term_bits: int, x_size: int, y_size: int, layer_size: int,
) -> None:  # fmt: skip
    """`layer` maps each input pixel to the outputs that read it. A sum has at most 2**term_bits terms."""
    exponent = dy[y_size] + compute_scale_factors(factors, scales, weight_exponents, exponent_stride, channels)
    shift = 0
    index = 0
    for row in range(layer[LayerIndex.HEIGHT]):
        for column in range(layer[LayerIndex.WIDTH]):
            for first in range(0, inputs, sum_count):
                count = min(sum_count, inputs - first)
                head = max(0, min(split - first, count))  # the inputs whose weights are in `w`
                for k in range(count):
                    sums[k] = 0
                tap = 0
                for i in range(find_row_entries(layer, row), find_row_entries(layer, row + 1)):
                    for j in range(find_column_entries(layer, column), find_column_entries(layer, column + 1)):
                        entry = layer[i] + layer[j]
                        start = (entry >> WINDOW_BITS) * channels if entry >= 0 else 0
                        end = start + channels if entry >= 0 else 0
                        position = entry & 15 if window_size > 1 else -1
                        found = find_next_gradient(dy, argmax, start, end, position) if end else 0
                        while found < end:
                            factor = (dy[found] * factors[found - start] + (1 << term_bits >> 1)) >> term_bits
                            w_row = (found - start) * tap_count + tap
                            add_scaled_weights(sums, 0, w, w_row * split + first, head, factor)
                            if head < count:
                                w_index = w_row * (inputs - split) + first + head - split
                                add_scaled_weights(sums, head, frozen_w, w_index, count - head, factor)
                            found = find_next_gradient(dy, argmax, found + 1, end, position)
                        tap += 1
                shift = store_gradients(dx, index, sums, count, shift)
                index += count
    dx[x_size] = saturate_gradient(exponent + term_bits + shift)


@entry_point(
    writes="dx[x_size + 1], factors[channels], sums[channels]",
    reads=f"{READS}, {SPLIT_DEPTHWISE_WEIGHTS}",
    work="y_size * tap_count",
)
def backprop_depthwise_integer(
    dx: Int8Ptr, dy: Int8Ptr, w: Int8Ptr, frozen_w: Int8Ptr, scales: IntPtr, weight_exponents: BytePtr, layer: IntPtr,
    factors: IntPtr, sums: IntPtr, exponent_stride: int, channels: int, split: int, tap_count: int, term_bits: int,
    x_size: int, y_size: int, layer_size: int,
) -> None:  # fmt: skip
    exponent = dy[y_size] + compute_scale_factors(factors, scales, weight_exponents, exponent_stride, channels)
    shift = 0
    index = 0
    for row in range(layer[LayerIndex.HEIGHT]):
        for column in range(layer[LayerIndex.WIDTH]):
            for c in range(channels):
                sums[c] = 1 << term_bits >> 1
            tap = 0
            for i in range(find_row_entries(layer, row), find_row_entries(layer, row + 1)):
                for j in range(find_column_entries(layer, column), find_column_entries(layer, column + 1)):
                    if layer[i] + layer[j] >= 0:
                        start = ((layer[i] + layer[j]) >> WINDOW_BITS) * channels
                        for c in range(split):
                            sums[c] += dy[start + c] * w[c * tap_count + tap]
                        for c in range(split, channels):
                            sums[c] += dy[start + c] * frozen_w[(c - split) * tap_count + tap]
                    tap += 1
            for c in range(channels):
                sums[c] = (sums[c] >> term_bits) * factors[c]
            shift = store_gradients(dx, index, sums, channels, shift)
            index += channels
    dx[x_size] = saturate_gradient(exponent + term_bits + shift)


@entry_point(writes="dx[x_size + 1]", reads="dy[y_size + 1], argmax[y_size], layer[layer_size]")
def backprop_max_pool_integer(
    dx: Int8Ptr, dy: Int8Ptr, argmax: BytePtr, layer: IntPtr, channels: int, x_size: int, y_size: int, layer_size: int
) -> None:
    """`layer` maps each input pixel to the windows that contain it."""
    shift = 0
    index = 0
    for row in range(layer[LayerIndex.HEIGHT]):
        for column in range(layer[LayerIndex.WIDTH]):
            for c in range(channels):
                total = 0
                tap = 0
                for i in range(find_row_entries(layer, row), find_row_entries(layer, row + 1)):
                    for j in range(find_column_entries(layer, column), find_column_entries(layer, column + 1)):
                        entry = layer[i] + layer[j]
                        if entry >= 0 and argmax[(entry >> WINDOW_BITS) * channels + c] == tap:
                            total += dy[(entry >> WINDOW_BITS) * channels + c]
                        tap += 1
                shift = fit_gradient_shift(dx, index, max(total, -total), shift)
                dx[index] = shift_rounded(total, shift)
                index += 1
    dx[x_size] = saturate_gradient(dy[y_size] + shift)


@entry_point(writes="dy[size]", reads="mask[(size + 7) // 8]")
def apply_range_mask(dy: Int8Ptr, mask: BytePtr, size: int) -> None:
    for i in range(size):
        dy[i] = dy[i] * (mask[i >> 3] >> (i & 7) & 1)


@inline
def align_gradient(value: int, distance: int) -> int:
    return value << SUM_PRECISION_BITS >> min(distance, 31)


@entry_point(writes="y[size + 1]", reads="a[size + 1], b[size + 1]", overwrites="a b")
def add_gradients(y: Int8Ptr, a: Int8Ptr, b: Int8Ptr, size: int) -> None:
    exponent = max(a[size], b[size])
    a_distance = exponent - a[size]
    b_distance = exponent - b[size]
    peak = 0
    for i in range(size):
        total = align_gradient(a[i], a_distance) + align_gradient(b[i], b_distance)
        peak = max(peak, max(total, -total))
    shift = fit_gradient_shift(y, 0, peak, 1)
    for i in range(size):
        total = align_gradient(a[i], a_distance) + align_gradient(b[i], b_distance)
        y[i] = (total + (1 << shift >> 1) - 1 + (total >> shift & 1)) >> shift
    y[size] = saturate_gradient(exponent - SUM_PRECISION_BITS + shift)


@entry_point(writes="dx[size + 1]", reads="dy_exponent[1], sums[size if has_sums else 0]")
def initialize_gradient(dx: Int8Ptr, dy_exponent: Int8Ptr, sums: IntPtr, has_sums: int, shift: int, size: int) -> None:
    """Sets dx to `sums`, or else to zeros, in units of 2**(dy_exponent + shift)."""
    if has_sums:
        shift += store_gradients(dx, 0, sums, size, 0)
    for i in range(0 if has_sums else size):
        dx[i] = 0
    dx[size] = saturate_gradient(dy_exponent[0] + shift)


@entry_point(
    writes=f"dx[0 if has_sums else 1, {DX_LOOPS}], sums[has_sums, {DX_LOOPS}]",
    reads="dy[1, (height, dy_stride_h), (width, dy_stride_w), (depth, dy_stride)]",
)
def transfer_gradient_integer(
    dx: Int8Ptr, sums: IntPtr, dy: Int8Ptr, has_sums: int, factor: int, height: int, dx_stride_h: int,
    dy_stride_h: int, width: int, dx_stride_w: int, dy_stride_w: int, depth: int, dx_stride: int, dy_stride: int,
) -> None:  # fmt: skip
    """sums += dy * factor if `has_sums`. Otherwise dx = dy * factor / 2**16, with ties to even."""
    for i in range(height):
        for j in range(width):
            for k in range(depth):
                index = i * dx_stride_h + j * dx_stride_w + k * dx_stride
                term = dy[i * dy_stride_h + j * dy_stride_w + k * dy_stride] * factor
                if has_sums:
                    sums[index] += term
                else:
                    dx[index] = (term + 0x7FFF + (term >> 16 & 1)) >> 16
