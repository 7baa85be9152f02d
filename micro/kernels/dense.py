"""Dense-layer kernels for shapes on which the convolution kernels are slow. The layout of w is [inputs][outputs].

`multiply_dense_row` and `backprop_dense_row` are bit-identical to the multi-row kernels, which would use only one row
of a tile.
"""

from micro.kernels.contracts import entry_point, inline
from micro.kernels.convolution import add_transposed, store_clamped
from micro.kernels.optimizers import ACCUMULATE_GRADIENT, apply_optimizer
from micro.kernels.primitives import *


@entry_point(writes="y[outputs]", reads="x[inputs], w[inputs * outputs], b[outputs]", work="inputs * outputs")
def multiply_dense_row(
    y: ActivationPtr, x: ActivationPtr, w: FloatPtr, b: FloatPtr, low: float, high: float, inputs: int, outputs: int
) -> None:
    """y = clamp(x w + b). Tiles span the outputs, and the last may overlap. Remaining vectors are paired."""
    vectors = (outputs + LANES - 1) // LANES
    tiled_vectors = vectors if vectors > ROWS and vectors % ROWS > 2 else vectors & -ROWS
    offsets = make_row_offsets(0, ROWS, ROWS, 0, LANES)
    for first in range(0, tiled_vectors, ROWS):
        start = min(first, tiled_vectors - ROWS) * LANES
        acc = splat_tile(splat(0.0))
        for k in iterate_nonzero(x, inputs):
            acc = add_lanewise(acc, w, offsets, k * outputs + start, LANES, splat(load_scalar(x, k)))
        for r in range(ROWS):
            index = start + r * LANES
            store_clamped(y, index, outputs - index, get_tile_row(acc, r) + load(b, index, outputs - index), low, high)
    for o0 in range(tiled_vectors * LANES, outputs, 2 * LANES):
        o1 = o0 + LANES if o0 + LANES < outputs else o0
        acc0 = splat(0.0)
        acc1 = splat(0.0)
        for k in iterate_nonzero(x, inputs):
            acc0 = fma(load(w, k * outputs + o0, outputs), load_scalar(x, k), acc0)
            acc1 = fma(load(w, k * outputs + o1, outputs), load_scalar(x, k), acc1)
        store_clamped(y, o0, outputs - o0, acc0 + load(b, o0, outputs - o0), low, high)
        store_clamped(y, o1, outputs - o1, acc1 + load(b, o1, outputs - o1), low, high)


@entry_point(writes="dx[inputs]", reads="dy[outputs], w[inputs * outputs]", work="inputs * outputs")
def backprop_dense_row(
    dx: ActivationPtr, dy: ActivationPtr, w: FloatPtr, accumulate: int, inputs: int, outputs: int
) -> None:
    """dx (+)= w dy. Uses two accumulators where the shape allows, to hide the multiply-add latency."""
    paired_end = 0 if outputs & 3 else inputs & -2 * LANES
    for i in range(0, paired_end, 2 * LANES):
        acc0 = load(dx, i, LANES) if accumulate else splat(0.0)
        acc1 = load(dx, i + LANES, LANES) if accumulate else splat(0.0)
        for k in range(0, outputs, 4):
            block0 = load_columns(w, i * outputs + k, outputs, LANES)
            block1 = load_columns(w, (i + LANES) * outputs + k, outputs, LANES)
            for j in range(4):
                acc0 = fma(get_column(block0, j), load_scalar(dy, k + j), acc0)
                acc1 = fma(get_column(block1, j), load_scalar(dy, k + j), acc1)
        store(dx, i, LANES, acc0)
        store(dx, i + LANES, LANES, acc1)
    rows = make_row_offsets(0, 1, 1, 0, 0)  # Only row 0 of the tile is used; compilers eliminate the others.
    for i in range(paired_end, inputs, LANES):
        n = inputs - i
        acc = splat_tile(load(dx, i, n) if accumulate else splat(0.0))
        store(dx, i, n, get_tile_row(add_transposed(acc, dy, rows, 0, w, i * outputs, outputs, outputs, n), 0))


UPDATE_WRITES = "w[inputs * outputs], m[inputs * outputs], v[inputs * outputs]"
GRADIENT_READS = "state[StateIndex.COUNT], x[inputs, (rows, x_stride_h)], dy[rows * outputs]"


@entry_point(writes=UPDATE_WRITES, reads=GRADIENT_READS, work="rows * inputs * outputs")
def update_dense_weights(
    w: FloatPtr, m: FloatPtr, v: FloatPtr, state: FloatPtr, optimizer: int, x: ActivationPtr, dy: ActivationPtr,
    rows: int, x_stride_h: int, inputs: int, outputs: int,
) -> None:  # fmt: skip
    """`update_conv_weights` for matrices. With few `rows`, the general kernel's indexing would cost a third."""
    offsets = make_row_offsets(0, ROWS, ROWS, 0, 1)
    w_rows = make_row_offsets(0, ROWS, ROWS, 0, outputs)
    for i in range(0, inputs & -ROWS, ROWS):
        for o in range(0, outputs, LANES):
            n = outputs - o
            index = i * outputs + o
            acc = load_tile(w, w_rows, index, n) if optimizer == ACCUMULATE_GRADIENT else splat_tile(splat(0.0))
            for k in range(rows):
                acc = add_outer(acc, x, offsets, k * x_stride_h + i, load(dy, k * outputs + o, n))
            for r in range(ROWS):
                apply_optimizer(optimizer, state, w, m, v, (i + r) * outputs + o, n, get_tile_row(acc, r))
    for o in range(0, outputs, LANES):
        n = outputs - o
        for i in range(inputs & -ROWS, inputs):
            total = load(w, i * outputs + o, n) if optimizer == ACCUMULATE_GRADIENT else splat(0.0)
            for k in range(rows):
                total = fma(load(dy, k * outputs + o, n), load_scalar(x, k * x_stride_h + i), total)
            apply_optimizer(optimizer, state, w, m, v, i * outputs + o, n, total)


@inline
def axpy_lanes(w: FloatPtr, index: int, n: int, scale: float, v: FloatVector) -> None:
    store(w, index, n, fma(v, scale, load(w, index, n)))


@entry_point(writes="w[inputs * outputs]", reads="factor[1], x[inputs], dy[outputs]", work="inputs * outputs")
def update_dense_row(
    w: FloatPtr, factor: FloatPtr, x: ActivationPtr, dy: ActivationPtr, inputs: int, outputs: int
) -> None:
    """w += x' (factor * dy), in half the instructions of `update_conv_weights`.

    With factor = 1 it accumulates into a gradient buffer. With factor = the step size it is SGD at batch size 1.
    Its rounding differs from the general kernel's, so selection depends on optimizer and batch size, never on a budget.
    """
    rate = factor[0]
    aligned_end = outputs & -4 * LANES
    for o in range(0, aligned_end, 4 * LANES):
        g0 = load(dy, o, LANES) * rate
        g1 = load(dy, o + LANES, LANES) * rate
        g2 = load(dy, o + 2 * LANES, LANES) * rate
        g3 = load(dy, o + 3 * LANES, LANES) * rate
        for i in iterate_nonzero(x, inputs):
            s = load_scalar(x, i)
            index = i * outputs + o
            axpy_lanes(w, index, LANES, s, g0)
            axpy_lanes(w, index + LANES, LANES, s, g1)
            axpy_lanes(w, index + 2 * LANES, LANES, s, g2)
            axpy_lanes(w, index + 3 * LANES, LANES, s, g3)
    for o in range(aligned_end, outputs, LANES):
        g0 = load(dy, o, outputs - o) * rate
        if outputs >= LANES:
            for i in iterate_nonzero(x, inputs):
                axpy_lanes(w, i * outputs + o, outputs - o, load_scalar(x, i), g0)
        else:  # A partial store stalls an overlapping load. A stride of 8 rows separates the two in time.
            for phase in range(8):
                for i in range(phase, inputs, 8):
                    if to_bits(load_scalar(x, i)):
                        axpy_lanes(w, i * outputs, outputs, load_scalar(x, i), g0)


PARTIAL_SUMS = 16  # per `backprop_update_dense_row` dot product on every target; also that kernel's maximum LANES


@entry_point(
    writes="dx[inputs], w[inputs * outputs]", reads="factor[1], x[inputs], dy[outputs]", work="2 * inputs * outputs"
)
def backprop_update_dense_row(
    dx: FloatPtr,
    w: FloatPtr,
    factor: FloatPtr,
    x: FloatPtr,
    dy: FloatPtr,
    include_zeros: int,
    inputs: int,
    outputs: int,
) -> None:
    """dx += w dy, then w += (factor * x') dy, in one pass over w: SGD without momentum at batch size 1.

    Lanes span the reduction axis, so w is not transposed. Rows with x[i] == 0 are skipped unless `include_zeros` is
    set, because the gradient of a preceding ReLU zeroes dx[i].
    """
    aligned_end = outputs & -PARTIAL_SUMS
    for i in iterate_nonzero(x, inputs, include_zeros):
        s = x[i] * factor[0]
        total = dx[i]
        for lane in range(0, PARTIAL_SUMS, LANES):
            sums = splat(0.0)
            for o in range(lane, aligned_end, PARTIAL_SUMS):
                weights = load(w, i * outputs + o, LANES)
                g = load(dy, o, LANES)
                sums = fma(weights, g, sums)
                store(w, i * outputs + o, LANES, fma(g, s, weights))
            total = reduce_add(total, sums)
        for o in range(aligned_end, outputs):
            total = fma(w[i * outputs + o], dy[o], total)
            w[i * outputs + o] = fma(dy[o], s, w[i * outputs + o])
        dx[i] = total
