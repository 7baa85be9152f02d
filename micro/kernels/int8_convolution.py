"""Int8 convolution and dense kernels. They process the same rectangular regions as the float kernels.

The compiler folds the input zero point into each region's biases. A tile holds INT_ROWS outputs along the width.
`tap_offsets` holds an (x, w) offset pair per tap; `x_extent` and `w_extent` bound the elements read through them.
"""

from micro.kernels.contracts import entry_point, inline
from micro.kernels.pooling import OUTPUT_SIZE, PATCH_READS, POOL_WORK
from micro.kernels.primitives import *
from micro.kernels.rescaling import rescale, rescale_down, rescale_once, saturate

WRITES = "y[channels, (height, y_stride_h), (width, y_stride_w)]"
SCALES = "b[channels], multipliers[channels], shifts[channels]"
READS = f"x[x_extent, (height, x_stride_h), (width, x_stride_w)], w[w_extent], {SCALES}, tap_offsets[2 * tap_count]"
PACKED_WEIGHTS = "w[kernel_height * ((row_length + 3) // 4) * 4 * channels]"
DENSE_READS = f"x[rows * depth], w[(depth + 3) // 4 * 4 * channels], {SCALES}, multipliers_low[channels]"


@inline
def add_dot_products(
    acc: IntAccumulators, x: BytePtr, index: int, x_stride: int, count: int, w: Int8Ptr, w_index: int, depth: int,
    w_stride: int, n: int,
) -> IntAccumulators:  # fmt: skip
    """Accumulates `depth` contiguous elements of x times w[depth / 4][channels][4], whose row stride is `w_stride`."""
    for k in range(max(1, (depth + 3) >> 2)):  # A provably nonzero trip count lets a C compiler omit the entry test.
        acc = add_int_dots(acc, x, index + 4 * k, x_stride, count, w, w_index + k * w_stride, n)
    return acc


@inline
def store_rescaled(
    y: BytePtr, index: int, y_stride: int, count: int, n: int, acc: IntAccumulators, multiplier: IntVector,
    shift: IntVector, all_shifts_negative: int, zero_point: int, low: int, high: int,
) -> None:  # fmt: skip
    """`all_shifts_negative`, the common case, selects `rescale_down`, which is half the work of `rescale`."""
    for r in range(INT_ROWS):
        if r < count:
            v = get_accumulator_row(acc, r)
            v = rescale_down(v, multiplier, shift) if all_shifts_negative else rescale(v, multiplier, shift)
            store(y, index + r * y_stride, n, saturate(v + zero_point, low, high))


@entry_point(writes=WRITES, reads=READS, work="height * width * tap_count * depth * channels")
def convolve_int8(
    y: BytePtr, x: BytePtr, w: Int8Ptr, b: IntPtr, multipliers: IntPtr, shifts: Int8Ptr, all_shifts_negative: int,
    zero_point: int, low: int, high: int, channels: int, height: int, width: int, y_stride_h: int, y_stride_w: int,
    x_stride_h: int, x_stride_w: int, tap_offsets: IntPtr, tap_count: int, x_extent: int, w_extent: int, depth: int,
) -> None:  # fmt: skip
    for c in range(0, channels, LANES):
        n = channels - c
        for i in range(height):
            for j in range(0, width, INT_ROWS):
                count = width - j
                acc = splat_accumulators(load(b, c, n))
                for k in range(0, 2 * tap_count, 2):
                    index = i * x_stride_h + j * x_stride_w + tap_offsets[k]
                    w_index = tap_offsets[k + 1] + 4 * c
                    acc = add_dot_products(acc, x, index, x_stride_w, count, w, w_index, depth, 4 * channels, n)
                index = i * y_stride_h + j * y_stride_w + c
                multiplier = load(multipliers, c, n)
                shift = load(shifts, c, n)
                store_rescaled(
                    y, index, y_stride_w, count, n, acc, multiplier, shift, all_shifts_negative, zero_point, low, high
                )


@entry_point(writes=f"y[{OUTPUT_SIZE}]", reads=f"{PATCH_READS}, {PACKED_WEIGHTS}, {SCALES}", work=POOL_WORK)
def convolve_pool_int8(
    y: BytePtr, x: BytePtr, w: Int8Ptr, b: IntPtr, multipliers: IntPtr, shifts: Int8Ptr, all_shifts_negative: int,
    zero_point: int, low: int, high: int, patch_offsets: IntPtr, window_size: int, max_patch_offset: int,
    channels: int, height: int, width: int, x_stride_h: int, x_stride_w: int, kernel_height: int, x_stride_kh: int,
    row_length: int,
) -> None:  # fmt: skip
    """Int8 `convolve_pool`. Rescaling is monotonic, so only the maximum of each window is rescaled."""
    for c in range(0, channels, LANES):
        n = channels - c
        for i in range(height):
            for j in range(0, width, INT_ROWS):
                count = width - j
                acc_max = splat_accumulators(splat(-0x7FFFFFFF))
                for window_index in range(window_size):
                    acc = splat_accumulators(load(b, c, n))
                    index = i * x_stride_h + j * x_stride_w + patch_offsets[window_index]
                    w_index = 4 * c
                    for _ in range(kernel_height):
                        for k in range(max(1, (row_length + 3) >> 2)):  # The helper recomputes w_index in C.
                            acc = add_int_dots(acc, x, index + 4 * k, x_stride_w, count, w, w_index, n)
                            w_index += 4 * channels
                        index += x_stride_kh
                    acc_max = max_accumulators(acc_max, acc)
                index = (i * width + j) * channels + c
                multiplier = load(multipliers, c, n)
                shift = load(shifts, c, n)
                store_rescaled(
                    y, index, channels, count, n, acc_max, multiplier, shift, all_shifts_negative, zero_point, low, high
                )


@entry_point(writes=WRITES, reads=READS, work="height * width * tap_count * channels")
def convolve_depthwise_int8(
    y: BytePtr, x: BytePtr, w: Int8Ptr, b: IntPtr, multipliers: IntPtr, shifts: Int8Ptr, all_shifts_negative: int,
    zero_point: int, low: int, high: int, channels: int, height: int, width: int, y_stride_h: int, y_stride_w: int,
    x_stride_h: int, x_stride_w: int, tap_offsets: IntPtr, tap_count: int, x_extent: int, w_extent: int,
) -> None:  # fmt: skip
    for c in range(0, channels, LANES):
        n = channels - c
        for i in range(height):
            for j in range(0, width, INT_ROWS):
                count = width - j
                acc = splat_accumulators(load(b, c, n))
                for k in range(0, 2 * tap_count, 2):
                    index = i * x_stride_h + j * x_stride_w + c + tap_offsets[k]
                    acc = add_int_products(acc, x, index, x_stride_w, count, w, tap_offsets[k + 1] + c, n)
                index = i * y_stride_h + j * y_stride_w + c
                multiplier = load(multipliers, c, n)
                shift = load(shifts, c, n)
                store_rescaled(
                    y, index, y_stride_w, count, n, acc, multiplier, shift, all_shifts_negative, zero_point, low, high
                )


@entry_point(writes="y[rows * channels]", reads=DENSE_READS, work="rows * depth * channels")
def multiply_dense_int8(
    y: BytePtr, x: BytePtr, w: Int8Ptr, b: IntPtr, multipliers: IntPtr, multipliers_low: IntPtr, shifts: Int8Ptr,
    zero_point: int, low: int, high: int, channels: int, rows: int, depth: int,
) -> None:  # fmt: skip
    for c in range(0, channels, LANES):
        n = channels - c
        for j in range(rows):  # `rows` is almost always 1, so only row 0 of the accumulator is used.
            acc = splat_accumulators(load(b, c, n))
            acc = add_dot_products(acc, x, j * depth, 0, 1, w, 4 * c, depth, 4 * channels, n)
            v = get_accumulator_row(acc, 0)
            v = rescale_once(v, load(multipliers, c, n), load(multipliers_low, c, n), load(shifts, c, n))
            store(y, j * channels + c, n, saturate(v + zero_point, low, high))
