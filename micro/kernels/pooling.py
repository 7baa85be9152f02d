"""Max pooling, standalone and fused with a convolution. `argmax_indices` holds each maximum's index in its window.

The fused kernels take an unpadded convolution with w[channels][kernel_height][row_length], where `row_length` is the
element count of one patch row. `patch_offsets` maps each window index to the offset of its patch in x.
"""

from micro.kernels.contracts import entry_point, noinline
from micro.kernels.convolution import add_columns
from micro.kernels.optimizers import ACCUMULATE_GRADIENT, apply_optimizer
from micro.kernels.primitives import *

Y_EXTENT = "width * channels, (height, y_stride_h)"
X_GRID = "(height, x_stride_h), (width, x_stride_w), (kernel_height, x_stride_kh)"
WINDOW_EXTENT = f"channels, {X_GRID}, (kernel_width, channels)"
PATCH_EXTENT = f"max_patch_offset + row_length, {X_GRID}"
OUTPUT_SIZE, W_SIZE = "height * width * channels", "channels * kernel_height * row_length"
PATCH_READS = f"x[{PATCH_EXTENT}], patch_offsets[window_size]"
POOL_WRITES = f"y[{OUTPUT_SIZE}], argmax_indices[{OUTPUT_SIZE} * record_argmax]"
UPDATE_WRITES = f"w[{W_SIZE}], m[{W_SIZE}], v[{W_SIZE}]"
GRADIENT_READS = f"dy[{OUTPUT_SIZE}], argmax_indices[{OUTPUT_SIZE}], patch_offsets[window_size]"
POOL_WORK, GRADIENT_WORK = f"height * width * window_size * {W_SIZE}", f"height * width * {W_SIZE}"


@entry_point(writes=f"y[{Y_EXTENT}], argmax_indices[({Y_EXTENT}) if window_width else 0]", reads=f"x[{WINDOW_EXTENT}]")
def compute_max_pool(
    y: ActivationPtr, argmax_indices: BytePtr, x: ActivationPtr, channels: int, height: int, width: int,
    y_stride_h: int, x_stride_h: int, x_stride_w: int, kernel_height: int, kernel_width: int, x_stride_kh: int,
    first_window_index: int, window_width: int,
) -> None:  # fmt: skip
    """Ties select the first maximum. If `window_width` is 0, `argmax_indices` is not written."""
    for py in range(height):
        for px in range(width):
            for c in range(0, channels, LANES):
                n = channels - c
                origin = py * x_stride_h + px * x_stride_w + c
                maximum = load(x, origin, n)
                argmax = splat(first_window_index)
                for i in range(kernel_height):
                    for j in range(kernel_width):
                        v = load(x, origin + i * x_stride_kh + j * channels, n)
                        argmax = where(v > maximum, splat(first_window_index + i * window_width + j), argmax)
                        maximum = where(v > maximum, v, maximum)
                store(y, py * y_stride_h + px * channels + c, n, maximum)
                if window_width:
                    store(argmax_indices, py * y_stride_h + px * channels + c, n, argmax)


@entry_point(writes=f"dx[{WINDOW_EXTENT}]", reads=f"dy[{Y_EXTENT}], argmax_indices[{Y_EXTENT}]")
def backprop_max_pool(
    dy: ActivationPtr, argmax_indices: BytePtr, dx: ActivationPtr, channels: int, height: int, width: int,
    y_stride_h: int, x_stride_h: int, x_stride_w: int, kernel_height: int, kernel_width: int, x_stride_kh: int,
    first_window_index: int, window_width: int,
) -> None:  # fmt: skip
    """Accumulates into dx."""
    for py in range(height):
        for px in range(width):
            for c in range(0, channels, LANES):
                n = channels - c
                g = load(dy, py * y_stride_h + px * channels + c, n)
                argmax = load(argmax_indices, py * y_stride_h + px * channels + c, n)
                for i in range(kernel_height):
                    for j in range(kernel_width):
                        index = py * x_stride_h + px * x_stride_w + i * x_stride_kh + j * channels + c
                        gradient = where(argmax == first_window_index + i * window_width + j, g, splat(0.0))
                        store(dx, index, n, load(dx, index, n) + gradient)


@noinline
def update_maximum(
    y: ActivationPtr, argmax: BytePtr, index: int, n: int, v: FloatVector, window_index: int, record: int
) -> None:
    best_index = splat(window_index)
    if window_index:
        maximum = load(y, index, n)
        if record:
            best_index = where(v > maximum, best_index, load(argmax, index, n))
        v = where(v > maximum, v, maximum)
    store(y, index, n, v)
    if record:
        store(argmax, index, n, best_index)


@entry_point(writes=POOL_WRITES, reads=f"{PATCH_READS}, w[{W_SIZE}], b[channels]", work=POOL_WORK)
def convolve_pool(
    y: ActivationPtr, x: ActivationPtr, w: FloatPtr, b: FloatPtr, record_argmax: int, argmax_indices: BytePtr,
    patch_offsets: IntPtr, window_size: int, max_patch_offset: int, channels: int, height: int, width: int,
    x_stride_h: int, x_stride_w: int, kernel_height: int, x_stride_kh: int, row_length: int,
) -> None:  # fmt: skip
    """Does not materialize the convolution's output. `max_patch_offset` is the maximum of `patch_offsets`."""
    for first in range(0, height * width, ROWS):
        x_rows = make_row_offsets(first, height * width, width, x_stride_h, x_stride_w)
        for c in range(0, channels, LANES):
            n = channels - c
            for window_index in range(window_size):
                acc = splat_tile(splat(0.0))
                for i in range(kernel_height):
                    for k in range(0, row_length, 4):  # Rows are short, so there is no remainder loop.
                        block = load_columns(w, (c * kernel_height + i) * row_length + k, kernel_height * row_length, n)
                        index = patch_offsets[window_index] + i * x_stride_kh + k
                        acc = add_columns(acc, x, x_rows, index, block, row_length - k)
                bias = load(b, c, n)
                for r in range(ROWS):
                    if first + r < height * width:
                        index = (first + r) * channels + c
                        value = get_tile_row(acc, r) + bias
                        update_maximum(y, argmax_indices, index, n, value, window_index, record_argmax)


@entry_point(
    writes=UPDATE_WRITES, reads=f"state[StateIndex.COUNT], x[{PATCH_EXTENT}], {GRADIENT_READS}", work=GRADIENT_WORK
)
def update_pooled_weights(
    w: FloatPtr, m: FloatPtr, v: FloatPtr, state: FloatPtr, optimizer: int, x: ActivationPtr, dy: ActivationPtr,
    argmax_indices: BytePtr, patch_offsets: IntPtr, window_size: int, max_patch_offset: int, channels: int,
    height: int, width: int, x_stride_h: int, x_stride_w: int, kernel_height: int, x_stride_kh: int, row_length: int,
) -> None:  # fmt: skip
    """Only each window's argmax has a gradient. The argmax differs by channel, so the tile spans the patch."""
    vectors = (row_length + LANES - 1) // LANES
    for first in range(0, kernel_height * vectors, ROWS):
        x_rows = make_row_offsets(first, kernel_height * vectors, vectors, x_stride_kh, LANES)
        w_rows = make_row_offsets(first, kernel_height * vectors, vectors, row_length, LANES)
        row_starts = make_row_offsets(first, kernel_height * vectors, vectors, 0, LANES)
        for c in range(channels):
            acc = (
                load_tile(w, w_rows, c * kernel_height * row_length, row_length)
                if optimizer == ACCUMULATE_GRADIENT
                else splat_tile(splat(0.0))
            )
            for py in range(height):
                for px in range(width):
                    index = (py * width + px) * channels + c
                    origin = py * x_stride_h + px * x_stride_w + patch_offsets[argmax_indices[index]]
                    acc = add_lanewise(acc, x, x_rows, origin, row_length, splat(load_scalar(dy, index)))
            for r in range(ROWS):
                if first + r < kernel_height * vectors:
                    index = c * kernel_height * row_length + get_row_offset(w_rows, r)
                    n = row_length - get_row_offset(row_starts, r)
                    apply_optimizer(optimizer, state, w, m, v, index, n, get_tile_row(acc, r))


@entry_point(writes=f"dx[{PATCH_EXTENT}]", reads=f"w[{W_SIZE}], {GRADIENT_READS}", work=GRADIENT_WORK)
def backprop_pooled_input(
    dx: ActivationPtr, w: FloatPtr, dy: ActivationPtr, argmax_indices: BytePtr, patch_offsets: IntPtr, window_size: int,
    max_patch_offset: int, channels: int, height: int, width: int, x_stride_h: int, x_stride_w: int, kernel_height: int,
    x_stride_kh: int, row_length: int,
) -> None:  # fmt: skip
    """Accumulates dy * w into the patch of dx that `argmax_indices` selects."""
    for py in range(height):
        for px in range(width):
            for c in range(channels):
                index = (py * width + px) * channels + c
                origin = py * x_stride_h + px * x_stride_w + patch_offsets[argmax_indices[index]]
                g = load_scalar(dy, index)
                for i in range(kernel_height):
                    for k in range(0, row_length, LANES):
                        weights = load(w, (c * kernel_height + i) * row_length + k, row_length - k)
                        dx_index = origin + i * x_stride_kh + k
                        store(dx, dx_index, row_length - k, fma(weights, g, load(dx, dx_index, row_length - k)))
