"""Convolution, depthwise convolution and batched dense kernels, with their gradients.

The compiler resolves padding, stride and dilation by splitting an image into rectangular regions with uniform taps.
A tile holds ROWS of the `height` by `width` outputs, with lanes across channels. Each output sums `kernel_height` by
`kernel_width` taps. `*_stride_h` and `*_stride_w` step between outputs, `*_stride_kh` and `*_stride_kw` between taps.
"""

from micro.kernels.contracts import entry_point, inline, noinline
from micro.kernels.math_functions import clamp
from micro.kernels.optimizers import ACCUMULATE_GRADIENT, apply_optimizer
from micro.kernels.primitives import *

Y_EXTENT = "y[channels, (height, y_stride_h), (width, y_stride_w)]"
X_TAPS = "(kernel_height, x_stride_kh), (kernel_width, x_stride_kw)"
W_TAPS = "(kernel_height, w_stride_kh), (kernel_width, w_stride_kw)"
X_GRID = f"(height, x_stride_h), (width, x_stride_w), {X_TAPS}"
WORK = "height * width * kernel_height * kernel_width * channels"  # multiply-adds per unit of `depth`


@noinline
def store_clamped(y: ActivationPtr, index: int, n: int, v: FloatVector, low: float, high: float) -> None:
    store(y, index, n, clamp(v, low, high))


@inline
def add_columns(acc: Tile, x: ActivationPtr, rows: RowOffsets, index: int, block: ColumnBlock, count: int) -> Tile:
    """Accumulates one outer product for each of the first min(count, 4) columns of `block`."""
    acc = add_outer(acc, x, rows, index, get_column(block, 0))
    if count > 1:
        acc = add_outer(acc, x, rows, index + 1, get_column(block, 1))
    if count > 2:
        acc = add_outer(acc, x, rows, index + 2, get_column(block, 2))
    if count > 3:
        acc = add_outer(acc, x, rows, index + 3, get_column(block, 3))
    return acc


@inline
def add_transposed(
    acc: Tile,
    x: ActivationPtr,
    rows: RowOffsets,
    index: int,
    w: FloatPtr,
    w_index: int,
    stride: int,
    depth: int,
    n: int,
) -> Tile:
    """Accumulates `depth` outer products. Lane i reads contiguous weights from w_index + i * stride."""
    for k in range(0, depth - 3, 4):
        acc = add_columns(acc, x, rows, index + k, load_columns(w, w_index + k, stride, n), 4)
    for k in range(depth & -4, depth):
        acc = add_columns(acc, x, rows, index + k, load_columns(w, w_index + k, stride, n), 1)
    return acc


@entry_point(
    writes=Y_EXTENT, reads=f"x[depth, {X_GRID}], w[depth * channels, {W_TAPS}], b[channels]", work=f"{WORK} * depth"
)
def convolve(
    y: ActivationPtr, x: ActivationPtr, w: FloatPtr, b: FloatPtr, low: float, high: float, depth: int, channels: int,
    height: int, width: int, y_stride_h: int, y_stride_w: int, x_stride_h: int, x_stride_w: int, kernel_height: int,
    kernel_width: int, x_stride_kh: int, x_stride_kw: int, w_stride_kh: int, w_stride_kw: int,
) -> None:  # fmt: skip
    """y = clamp(x w + b). Each tap multiplies `depth` contiguous elements of x by a [depth][channels] matrix."""
    for first in range(0, height * width, ROWS):
        x_rows = make_row_offsets(first, height * width, width, x_stride_h, x_stride_w)
        y_rows = make_row_offsets(first, height * width, width, y_stride_h, y_stride_w)
        for c in range(0, channels, LANES):
            n = channels - c
            acc = splat_tile(splat(0.0))
            for i in range(kernel_height):
                for j in range(kernel_width):
                    x_index = i * x_stride_kh + j * x_stride_kw
                    w_index = i * w_stride_kh + j * w_stride_kw + c
                    for k in range(depth):
                        acc = add_outer(acc, x, x_rows, x_index + k, load(w, w_index + k * channels, n))
            bias = load(b, c, n)
            for r in range(ROWS):
                store_clamped(y, get_row_offset(y_rows, r) + c, n, get_tile_row(acc, r) + bias, low, high)


@entry_point(
    writes=Y_EXTENT, reads=f"x[depth, {X_GRID}], w[depth, (channels, w_stride_c), {W_TAPS}]", work=f"{WORK} * depth"
)
def convolve_transposed_weights(
    y: ActivationPtr, x: ActivationPtr, w: FloatPtr, accumulate: int, w_stride_c: int, depth: int, channels: int,
    height: int, width: int, y_stride_h: int, y_stride_w: int, x_stride_h: int, x_stride_w: int, kernel_height: int,
    kernel_width: int, x_stride_kh: int, x_stride_kw: int, w_stride_kh: int, w_stride_kw: int,
) -> None:  # fmt: skip
    """y (+)= x w', with [channels][depth] matrices. With an output gradient as x, y is the input gradient."""
    for first in range(0, height * width, ROWS):
        x_rows = make_row_offsets(first, height * width, width, x_stride_h, x_stride_w)
        y_rows = make_row_offsets(first, height * width, width, y_stride_h, y_stride_w)
        for c in range(0, channels, LANES):
            n = channels - c
            acc = load_tile(y, y_rows, c, n) if accumulate else splat_tile(splat(0.0))
            for i in range(kernel_height):
                for j in range(kernel_width):
                    w_index = i * w_stride_kh + j * w_stride_kw + c * w_stride_c
                    x_index = i * x_stride_kh + j * x_stride_kw
                    acc = add_transposed(acc, x, x_rows, x_index, w, w_index, w_stride_c, depth, n)
            for r in range(ROWS):
                store(y, get_row_offset(y_rows, r) + c, n, get_tile_row(acc, r))


W_EXTENT = "channels, (height, w_stride_h), (width, channels)"


@entry_point(
    writes=f"w[{W_EXTENT}], m[{W_EXTENT}], v[{W_EXTENT}]",
    reads=f"state[StateIndex.COUNT], x[width, (height, x_stride_h), {X_TAPS}],"
    "dy[channels, (kernel_height, dy_stride_kh), (kernel_width, dy_stride_kw)]",
    work=WORK,
)
def update_conv_weights(
    w: FloatPtr, m: FloatPtr, v: FloatPtr, state: FloatPtr, optimizer: int, x: ActivationPtr, dy: ActivationPtr,
    channels: int, height: int, width: int, w_stride_h: int, x_stride_h: int, kernel_height: int, kernel_width: int,
    x_stride_kh: int, x_stride_kw: int, dy_stride_kh: int, dy_stride_kw: int,
) -> None:  # fmt: skip
    """Passes each tile of x' dy to the optimizer. dy is the convolution kernel; `height` and `width` index weights."""
    for first in range(0, height * width, ROWS):
        x_rows = make_row_offsets(first, height * width, width, x_stride_h, 1)
        w_rows = make_row_offsets(first, height * width, width, w_stride_h, channels)
        for c in range(0, channels, LANES):
            n = channels - c
            acc = load_tile(w, w_rows, c, n) if optimizer == ACCUMULATE_GRADIENT else splat_tile(splat(0.0))
            for i in range(kernel_height):
                for j in range(kernel_width):
                    g = load(dy, i * dy_stride_kh + j * dy_stride_kw + c, n)
                    acc = add_outer(acc, x, x_rows, i * x_stride_kh + j * x_stride_kw, g)
            for r in range(ROWS):
                if first + r < height * width:
                    apply_optimizer(optimizer, state, w, m, v, get_row_offset(w_rows, r) + c, n, get_tile_row(acc, r))


@entry_point(writes="w[channels], m[channels], v[channels]", reads="state[StateIndex.COUNT], dy[rows * channels]")
def update_bias(
    w: FloatPtr, m: FloatPtr, v: FloatPtr, state: FloatPtr, optimizer: int, dy: ActivationPtr, rows: int, channels: int
) -> None:
    for c in range(0, channels, LANES):
        n = channels - c
        total = load(w, c, n) if optimizer == ACCUMULATE_GRADIENT else splat(0.0)
        for r in range(rows):
            total = total + load(dy, r * channels + c, n)
        apply_optimizer(optimizer, state, w, m, v, c, n, total)


@entry_point(writes=Y_EXTENT, reads=f"x[channels, {X_GRID}], w[channels, {W_TAPS}], b[channels]", work=WORK)
def convolve_depthwise(
    y: ActivationPtr, x: ActivationPtr, w: FloatPtr, b: FloatPtr, low: float, high: float, accumulate: int,
    channels: int, height: int, width: int, y_stride_h: int, y_stride_w: int, x_stride_h: int, x_stride_w: int,
    kernel_height: int, kernel_width: int, x_stride_kh: int, x_stride_kw: int, w_stride_kh: int, w_stride_kw: int,
) -> None:  # fmt: skip
    """y (+)= x w, then y = clamp(y + b), per channel. Also computes the input gradient."""
    for first in range(0, height * width, ROWS):
        x_rows = make_row_offsets(first, height * width, width, x_stride_h, x_stride_w)
        y_rows = make_row_offsets(first, height * width, width, y_stride_h, y_stride_w)
        for c in range(0, channels, LANES):
            n = channels - c
            acc = load_tile(y, y_rows, c, n) if accumulate else splat_tile(splat(0.0))
            for i in range(kernel_height):
                for j in range(kernel_width):
                    tap = load(w, i * w_stride_kh + j * w_stride_kw + c, n)
                    acc = add_lanewise(acc, x, x_rows, i * x_stride_kh + j * x_stride_kw + c, n, tap)
            bias = load(b, c, n)
            for r in range(ROWS):
                store_clamped(y, get_row_offset(y_rows, r) + c, n, get_tile_row(acc, r) + bias, low, high)


@entry_point(
    writes="w[channels], m[channels], v[channels]",
    reads=f"state[StateIndex.COUNT], x[channels, {X_TAPS}], dy[kernel_width * channels, (kernel_height, dy_stride_kh)]",
    work="kernel_height * kernel_width * channels",
)
def update_depthwise_weights(
    w: FloatPtr, m: FloatPtr, v: FloatPtr, state: FloatPtr, optimizer: int, x: ActivationPtr, dy: ActivationPtr,
    channels: int, kernel_height: int, kernel_width: int, x_stride_kh: int, x_stride_kw: int, dy_stride_kh: int,
) -> None:  # fmt: skip
    """Updates the weights of one tap. `kernel_height` and `kernel_width` are the dimensions of dy."""
    for c in range(0, channels, LANES):
        n = channels - c
        total = load(w, c, n) if optimizer == ACCUMULATE_GRADIENT else splat(0.0)
        for i in range(kernel_height):
            for j in range(kernel_width):
                g = load(dy, i * dy_stride_kh + j * channels + c, n)
                total = fma(load(x, i * x_stride_kh + j * x_stride_kw + c, n), g, total)
        apply_optimizer(optimizer, state, w, m, v, c, n, total)
