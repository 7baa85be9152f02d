"""Host versions of the kernels that transpose weights. They pack w into a stack panel once and reuse it per tile."""

from micro.kernels.pooling import update_maximum
from micro.kernels.primitives import *

PANEL_FLOATS = 5 << 10  # 20 KB, which fits the L1 cache and any thread's stack


def new_panel() -> FloatPtr:
    """Allocates PANEL_FLOATS floats on the stack. Available only in compiled code."""
    raise NotImplementedError


def get_max_terms(lanes: int) -> int:
    """The maximum reduction length per panel: a multiple of 4 that leaves 3 rows of padding for `pack_panel`."""
    return (PANEL_FLOATS // lanes - 3) & -4


def pack_panel(panel: FloatPtr, start: int, w: FloatPtr, index: int, stride: int, count: int, n: int) -> None:
    """Sets lane i of row `start + k`, if in range, to w[index + i * stride + k]. May clobber 3 further rows."""
    for k in range(max(0, -start), min(count, get_max_terms(LANES) - start), 4):
        block = load_columns(w, index + k, stride, n)
        for j in range(4):
            store(panel, (start + k + j) * LANES, LANES, get_column(block, j))


def add_panel(
    acc: Tile, x: ActivationPtr, rows: RowOffsets, index: int, panel: FloatPtr, start: int, count: int
) -> Tile:
    for k in range(max(0, -start), min(count, get_max_terms(LANES) - start)):
        acc = add_outer(acc, x, rows, index + k, load(panel, (start + k) * LANES, LANES))
    return acc


def convolve_transposed_weights(
    y: ActivationPtr, x: ActivationPtr, w: FloatPtr, accumulate: int, w_stride_c: int, depth: int, channels: int,
    height: int, width: int, y_stride_h: int, y_stride_w: int, x_stride_h: int, x_stride_w: int, kernel_height: int,
    kernel_width: int, x_stride_kh: int, x_stride_kw: int, w_stride_kh: int, w_stride_kw: int,
) -> None:  # fmt: skip
    """Splits a reduction that exceeds the panel into blocks, and keeps the partial sums in y."""
    panel = new_panel()
    for c in range(0, channels, LANES):
        n = channels - c
        for completed in range(0, max(1, kernel_height * kernel_width * depth), get_max_terms(LANES)):
            for i in range(kernel_height):
                for j in range(kernel_width):
                    start = (i * kernel_width + j) * depth - completed
                    w_index = i * w_stride_kh + j * w_stride_kw + c * w_stride_c
                    pack_panel(panel, start, w, w_index, w_stride_c, depth, n)
            for first in range(0, height * width, ROWS):
                x_rows = make_row_offsets(first, height * width, width, x_stride_h, x_stride_w)
                y_rows = make_row_offsets(first, height * width, width, y_stride_h, y_stride_w)
                acc = load_tile(y, y_rows, c, n) if accumulate or completed else splat_tile(splat(0.0))
                for i in range(kernel_height):
                    for j in range(kernel_width):
                        start = (i * kernel_width + j) * depth - completed
                        acc = add_panel(acc, x, x_rows, i * x_stride_kh + j * x_stride_kw, panel, start, depth)
                for r in range(ROWS):
                    store(y, get_row_offset(y_rows, r) + c, n, get_tile_row(acc, r))


def convolve_pool(
    y: ActivationPtr, x: ActivationPtr, w: FloatPtr, b: FloatPtr, record_argmax: int, argmax_indices: BytePtr,
    patch_offsets: IntPtr, window_size: int, max_patch_offset: int, channels: int, height: int, width: int,
    x_stride_h: int, x_stride_w: int, kernel_height: int, x_stride_kh: int, row_length: int,
) -> None:  # fmt: skip
    panel = new_panel()
    for c in range(0, channels, LANES):
        n = channels - c
        depth = kernel_height * row_length
        pack_panel(panel, 0, w, c * kernel_height * row_length, depth, depth, n)
        for first in range(0, height * width, ROWS):
            x_rows = make_row_offsets(first, height * width, width, x_stride_h, x_stride_w)
            for window_index in range(window_size):
                acc = splat_tile(splat(0.0))
                for i in range(kernel_height):
                    index = patch_offsets[window_index] + i * x_stride_kh
                    acc = add_panel(acc, x, x_rows, index, panel, i * row_length, row_length)
                bias = load(b, c, n)
                for r in range(ROWS):
                    if first + r < height * width:
                        index = (first + r) * channels + c
                        value = get_tile_row(acc, r) + bias
                        update_maximum(y, argmax_indices, index, n, value, window_index, record_argmax)
