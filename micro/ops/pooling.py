"""MAX_POOL_2D and AVERAGE_POOL_2D."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from micro.ir.emitter import Emitter
from micro.ir.gradients import GradientBuilder, GradientNode
from micro.ir.loop_nest import Dim, LoopNest
from micro.ir.network import NO_CLAMP, Clamp, Span, Value
from micro.kernels.int8_elementwise import Reduction
from micro.kernels.pooling import backprop_max_pool, compute_max_pool
from micro.ops.activations import add_clamp, apply_fused_activation
from micro.ops.argmax import ArgmaxNode
from micro.ops.importer import ElementIds, Importer, register_importer, validate_shape
from micro.ops.quantized import emit_quantized_reduction
from micro.ops.strided_sum import StridedSum, StridedTerm
from micro.ops.windows import Axis, AxisRegion, OperandStrides, import_axes, pair_regions

MAX_WINDOW_SIZE = 256  # an argmax index takes one byte


def iterate_windows(
    vertical: Axis, horizontal: Axis, channels: int
) -> Iterator[tuple[AxisRegion, AxisRegion, OperandStrides, OperandStrides]]:
    """Yields each rectangle of equal windows, and its position in x and y."""
    for rows, columns in pair_regions(vertical.split_by_output(), horizontal.split_by_output()):
        x = OperandStrides.from_indices(rows.input, columns.input, horizontal.inputs * channels, channels)
        y = OperandStrides.from_indices(rows.output, columns.output, horizontal.outputs * channels, channels)
        yield rows, columns, x, y


def iterate_window_nests(source: Span, vertical: Axis, horizontal: Axis, channels: int) -> Iterator[LoopNest]:
    """Yields the same as nests over the output and `source`. The output has stride 0 within a window."""
    for rows, columns, x, y in iterate_windows(vertical, horizontal, channels):
        down = Dim(rows.length, (y.h, x.h)), Dim(rows.term_count, (0, x.kh))
        across = Dim(columns.length, (y.w, x.w)), Dim(columns.term_count, (0, x.kw))
        yield LoopNest((y.start, source.start + x.start), (*down, *across, Dim(channels, (1, 1))))


@dataclass(eq=False, kw_only=True)
class MaxPool(ArgmaxNode):
    x: Span
    vertical: Axis
    horizontal: Axis
    channels: int

    @property
    def sources(self) -> list[Value]:
        return [self.x.value]

    @property
    def has_quantized_form(self) -> bool:
        return self.x.value.is_quantized and self.x.value.quantization == self.output.quantization

    def iterate_tiles(self) -> Iterator[tuple[int, int, dict[str, int]]]:
        """Yields each rectangle's offset in y and in x, and its geometry. A `window_width` of 0 records no argmax."""
        width = self.horizontal.taps
        for rows, columns, x, y in iterate_windows(self.vertical, self.horizontal, self.channels):
            yield y.start, x.start, {
                "channels": self.channels, "height": rows.length, "width": columns.length, "y_stride_h": y.h,
                "x_stride_h": x.h, "x_stride_w": x.w, "kernel_height": rows.term_count, "x_stride_kh": x.kh,
                "kernel_width": columns.term_count, "first_window_index": rows.tap.start * width + columns.tap.start,
                "window_width": width if self.argmax else 0,
            }  # fmt: skip

    def differentiate(self, builder: GradientBuilder, dy: Value) -> None:
        argmax = self.unpack_argmax(builder)
        builder.accumulate_gradient(self.x.value, MaxPoolGradient, forward=self, dy=dy, argmax=argmax, is_partial=True)

    def lower_float(self, emitter: Emitter) -> None:
        y, x = emitter.define(self.output), emitter.read(self.x)
        with self.record_argmax(emitter) as argmax:
            for y_offset, x_offset, geometry in self.iterate_tiles():
                indices = argmax.plus(y_offset if self.argmax else 0)
                operands = {"y": y.plus(y_offset), "x": x.plus(x_offset)}
                emitter.call(compute_max_pool, argmax_indices=indices, **operands, **geometry)

    def lower_quantized(self, emitter: Emitter) -> None:
        for nest in iterate_window_nests(self.x, self.vertical, self.horizontal, self.channels):
            emit_quantized_reduction(emitter, self, nest, Reduction.MAX)


@dataclass(eq=False, kw_only=True)
class MaxPoolGradient(GradientNode):
    forward: MaxPool
    dy: Value
    argmax: Value

    def lower(self, emitter: Emitter) -> None:
        with emitter.group_calls():
            dx = self.bind_output(emitter)[0].plus(self.forward.x.start)
            for y_offset, x_offset, geometry in self.forward.iterate_tiles():
                dy, indices = (emitter.read(value).plus(y_offset) for value in (self.dy, self.argmax))
                emitter.call(backprop_max_pool, dy=dy, argmax_indices=indices, dx=dx.plus(x_offset), **geometry)


def add_max_pool(
    importer: Importer, x: ElementIds, vertical: Axis, horizontal: Axis, clamp: Clamp = NO_CLAMP
) -> ElementIds:
    """`x` is [height][width][channels]."""
    if vertical.taps * horizontal.taps > MAX_WINDOW_SIZE:
        return add_clamp(importer, reduce_rows_to_maximum(importer, extract_patches(x, vertical, horizontal)), clamp)
    span = importer.get_span(x)
    output, y = importer.create_value((vertical.outputs, horizontal.outputs, x.shape[2]))
    sizes: dict[str, Any] = {"channels": x.shape[2], "window_size": vertical.taps * horizontal.taps}
    importer.add_node(MaxPool(output=output, clamp=clamp, x=span, vertical=vertical, horizontal=horizontal, **sizes))
    return y


def extract_patches(x: ElementIds, vertical: Axis, horizontal: Axis) -> ElementIds:
    """[place][y][x][channel]. Padding repeats the nearest element, which cannot change a maximum."""
    shape = validate_shape((vertical.taps * horizontal.taps, vertical.outputs, horizontal.outputs, x.shape[2]))
    down, across = (
        np.clip(np.add.outer(np.arange(axis.taps), np.arange(axis.outputs) * axis.stride) - axis.before, 0, size - 1)
        for axis, size in zip((vertical, horizontal), x.shape)
    )
    return np.reshape(x[down[:, None, :, None], across[None, :, None, :]], shape)


def reduce_rows_to_maximum(importer: Importer, x: ElementIds) -> ElementIds:
    """The maximum along the first axis, however long, in stages."""
    rows = x.reshape(len(x), 1, -1)
    while len(rows) > 1:
        taps = min(len(rows), MAX_WINDOW_SIZE)
        rows = add_max_pool(importer, rows, Axis(len(rows), -(-len(rows) // taps), taps, taps), Axis(1, 1, 1))
    return rows.reshape(x.shape[1:])


def add_average_pool(importer: Importer, x: ElementIds, vertical: Axis, horizontal: Axis, clamp: Clamp) -> ElementIds:
    span, channels = importer.get_span(x), x.shape[2]
    output, y = importer.create_value((vertical.outputs, horizontal.outputs, channels))
    nests = iterate_window_nests(span, vertical, horizontal, channels)
    terms = [StridedTerm(span.value, nest.merged(), 1 / nest.split(0)[1].size) for nest in nests]
    importer.add_node(StridedSum(output=output, clamp=clamp, terms=terms, rounding="average_pool"))
    return y


@register_importer("MAX_POOL_2D", "AVERAGE_POOL_2D")
def import_pool(importer: Importer, x: ElementIds) -> ElementIds:
    axes = import_axes(importer, x, (importer.get_option("filter_height"), importer.get_option("filter_width")))
    add_pool = add_max_pool if importer.operator.code == "MAX_POOL_2D" else add_average_pool
    return apply_fused_activation(importer, lambda c: np.stack([add_pool(importer, image, *axes, c) for image in x]))
