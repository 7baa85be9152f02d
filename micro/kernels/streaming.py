"""Kernels for row streaming: the line buffer's shift, and reductions that take their input in several calls.

Each reduction keeps 32-bit `partials` between calls and adds its terms in index order, as the whole-map kernel does.
"""

from micro.kernels.contracts import entry_point
from micro.kernels.convolution import store_clamped
from micro.kernels.int8_convolution import add_dot_products
from micro.kernels.int8_elementwise import Reduction
from micro.kernels.primitives import *
from micro.kernels.rescaling import rescale, rescale_once, saturate

REDUCTION_WRITES, REDUCTION_READS = "y[channels * is_last], partials[channels]", "x[count * channels]"


@entry_point(writes="y[size + distance]")
def shift_buffer(y: BytePtr, distance: int, size: int) -> None:
    """Moves `size` bytes from offset `distance` to offset 0, in chunks that do not overlap their source."""
    for i in range(0, size, distance):
        copy_bytes(y, i, y, i + distance, min(distance, size - i))


@entry_point(writes=REDUCTION_WRITES, reads=REDUCTION_READS)
def accumulate_reduction(
    y: ActivationPtr, partials: FloatPtr, x: ActivationPtr, is_max: int, scale: float, channels: int, count: int,
    is_first: int, is_last: int,
) -> None:  # fmt: skip
    """`sum_strided` or `compute_max_pool`, over `count` more positions."""
    for c in range(0, channels, LANES):
        n = channels - c
        total = load(partials, c, n)
        if is_first:
            total = load(x, c, n) if is_max else splat(0.0)
        for i in range(count):
            v = load(x, i * channels + c, n)
            total = where(v > total, v, total) if is_max else total + v
        store(partials, c, n, total)
        if is_last:
            store(y, c, n, total * scale)


@entry_point(writes=REDUCTION_WRITES, reads=REDUCTION_READS)
def accumulate_reduction_int8(
    y: BytePtr, partials: IntPtr, x: BytePtr, reduction: int, initial_value: int, multiplier: int, multiplier_low: int,
    shift: int, zero_point: int, low: int, high: int, channels: int, count: int, is_first: int, is_last: int,
) -> None:  # fmt: skip
    """`reduce_int8`, over `count` more positions."""
    for c in range(0, channels, LANES):
        n = channels - c
        total = splat(initial_value) if is_first else load(partials, c, n)
        for i in range(count):
            v = load(x, i * channels + c, n)
            total = where(v > total, v, total) if reduction == Reduction.MAX else total + v
        store(partials, c, n, total)
        if is_last:
            if reduction == Reduction.SUM:
                total = rescale(total, splat(multiplier), splat(shift))
            elif reduction == Reduction.AVERAGE:
                total = rescale_once(total, splat(multiplier), splat(multiplier_low), splat(shift))
            store(y, c, n, saturate(total + zero_point, low, high))


@entry_point(writes=REDUCTION_WRITES, reads="x[count], w[count * channels], b[channels]", work="count * channels")
def accumulate_dense(
    y: ActivationPtr, partials: FloatPtr, x: ActivationPtr, w: FloatPtr, b: FloatPtr, low: float, high: float,
    channels: int, count: int, is_first: int, is_last: int,
) -> None:  # fmt: skip
    """`multiply_dense_row`, over `count` more inputs."""
    for c in range(0, channels, LANES):
        n = channels - c
        total = splat(0.0) if is_first else load(partials, c, n)
        for k in iterate_nonzero(x, count):
            total = fma(load(w, k * channels + c, n), load_scalar(x, k), total)
        store(partials, c, n, total)
        if is_last:
            store_clamped(y, c, n, total + load(b, c, n), low, high)


@entry_point(writes="partials[channels]", reads="x[depth], w[depth * channels], b[channels]", work="depth * channels")
def accumulate_dense_int8(partials: IntPtr, x: BytePtr, w: Int8Ptr, b: IntPtr, channels: int, depth: int) -> None:
    """partials = x w + b, where `depth` is a multiple of 4. `multiply_dense_int8` takes the last inputs."""
    for c in range(0, channels, LANES):
        n = channels - c
        acc = add_dot_products(splat_accumulators(load(b, c, n)), x, 0, 0, 1, w, 4 * c, depth, 4 * channels, n)
        store(partials, c, n, get_accumulator_row(acc, 0))
