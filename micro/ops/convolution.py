"""CONV_2D and DEPTHWISE_CONV_2D. Weights are stored [y][x][inputs][outputs] and [y][x][channels]."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from micro.base.errors import OMStatus, require
from micro.ir.calls import Argument, Pointer
from micro.ir.emitter import Emitter
from micro.ir.gradients import UpdateOperands
from micro.ir.loop_nest import Dim, LoopNest
from micro.ir.network import NO_CLAMP, Clamp
from micro.kernels.convolution import (
    convolve,
    convolve_depthwise,
    convolve_transposed_weights,
    update_conv_weights,
    update_depthwise_weights,
)
from micro.kernels.int8_convolution import convolve_depthwise_int8, convolve_int8
from micro.ops.activations import apply_fused_activation
from micro.ops.importer import ElementIds, Importer, register_importer, validate_shape
from micro.ops.parameterized import InputGradient, ParameterizedNode, WeightGradient, add_layer
from micro.ops.quantized import get_stored_integers, pack_weights_x4
from micro.ops.windows import Axis, AxisRegion, ConvolutionGeometry, OperandStrides, import_axes, pair_regions


class Tile(NamedTuple):
    """A rectangle of results that all have the same valid terms, and its position in each operand."""

    rows: AxisRegion
    columns: AxisRegion
    x: OperandStrides
    y: OperandStrides
    w: OperandStrides

    def build_geometry(self, depth: int, channels: int, is_transposed: bool = False) -> ConvolutionGeometry:
        """With `is_transposed`, as for an input gradient, the kernel writes at x and reads at y."""
        rows, columns = self.rows, self.columns
        result, operand = (self.x, self.y) if is_transposed else (self.y, self.x)
        return ConvolutionGeometry(
            depth, channels, rows.length, columns.length, result.h, result.w, operand.h, operand.w,
            rows.term_count, columns.term_count, operand.kh, operand.kw, self.w.kh, self.w.kw,
        )  # fmt: skip


@dataclass(eq=False, kw_only=True)
class ConvolutionBase(ParameterizedNode):
    vertical: Axis
    horizontal: Axis

    def iterate_tiles(self, split: Callable[[Axis], list[AxisRegion]]) -> Iterator[Tile]:
        axis, tap_size = self.horizontal, self.weights.value.size // (self.vertical.taps * self.horizontal.taps)
        for rows, columns in pair_regions(split(self.vertical), split(axis)):
            x = OperandStrides.from_indices(rows.input, columns.input, axis.inputs * self.inputs, self.inputs)
            y = OperandStrides.from_indices(rows.output, columns.output, axis.outputs * self.channels, self.channels)
            w = OperandStrides.from_indices(rows.tap, columns.tap, axis.taps * tap_size, tap_size)
            yield Tile(rows, columns, x, y, w)

    def lower_quantized(self, emitter: Emitter) -> None:
        """The int8 weights are [y][x][inputs / 4][outputs][4], or [y][x][channels] if depthwise."""
        y, x, axis = emitter.define(self.output), emitter.read(self.x), self.horizontal
        weights = get_stored_integers(self.weights).reshape(self.vertical.taps, axis.taps, -1, self.channels)
        rescaling, is_unpadded = self.build_rescaling(emitter), len(axis.split_by_output()) == 1
        for tile in self.iterate_tiles(Axis.split_by_output):
            rows, taps = (slice(region.tap.start, region.tap.start + region.term_count) for region in tile[:2])
            w, depth, bias = weights, self.inputs, self.fold_zero_point(emitter, weights[rows, taps])
            if isinstance(self, Convolution):
                # A row of taps is contiguous in x. Unless `depth` is a multiple of 4, it needs weights of its own.
                if axis.dilation == 1 and tile.columns.term_count and (depth < 4 or depth % 4 == 0 or is_unpadded):
                    if depth % 4:
                        w, taps = weights[:, taps].reshape(len(weights), 1, -1, self.channels), slice(0, None)
                    depth, taps = depth * tile.columns.term_count, slice(taps.start, taps.start + 1)
                w = pack_weights_x4(w)
            w_offsets = np.arange(0, w.size, w[0, 0].size).reshape(w.shape[:2])[rows, taps]
            x_offsets = np.add.outer(np.arange(len(w_offsets)) * tile.x.kh, np.arange(w_offsets.shape[1]) * tile.x.kw)
            emitter.call(
                convolve_int8 if isinstance(self, Convolution) else convolve_depthwise_int8,
                y=y.plus(tile.y.start), x=x.plus(tile.x.start), w=emitter.add_constant(w), b=bias, **rescaling,
                tap_offsets=emitter.add_constant(np.stack([x_offsets, w_offsets], axis=-1).astype(np.int32)),
                tap_count=x_offsets.size, x_extent=int(x_offsets.max()) + depth if x_offsets.size else 0,
                w_extent=w.size, channels=self.channels, **build_quantized_grid(tile),
                **({"depth": depth} if isinstance(self, Convolution) else {}),
            )  # fmt: skip


def build_quantized_grid(tile: Tile) -> dict[str, int]:
    """The int8 kernels fill their registers along the width, so that must be the longer side."""
    dims = Dim(tile.rows.length, (tile.y.h, tile.x.h)), Dim(tile.columns.length, (tile.y.w, tile.x.w))
    padded_dims = sorted([*[Dim(1, (0, 0))] * 2, *LoopNest((0, 0), dims).merged().dims])
    (height, (y_h, x_h)), (width, (y_w, x_w)) = padded_dims[-2:]
    strides = {"y_stride_h": y_h, "y_stride_w": y_w, "x_stride_h": x_h, "x_stride_w": x_w}
    return {"height": height, "width": width, **strides}


class Convolution(ConvolutionBase):
    def lower_float(self, emitter: Emitter) -> None:
        y, x, w, b = self.read_operands(emitter)
        for tile in self.iterate_tiles(Axis.split_by_output):
            geometry = tile.build_geometry(self.inputs, self.channels)
            if self.horizontal.dilation == 1:  # A row of taps is then contiguous, in x and in the weights.
                geometry = geometry._replace(depth=self.inputs * geometry.kernel_width, kernel_width=1)
            operands = {"y": y.plus(tile.y.start), "x": x.plus(tile.x.start), "w": w.plus(tile.w.start)}
            emitter.call(convolve, self.clamp, geometry, b=b, **operands)

    def emit_input_gradient(self, emitter: Emitter, node: InputGradient, dx: Pointer, accumulate: bool) -> None:
        w, dy = emitter.read_weights(self.weights), emitter.read(node.dy)
        for tile in self.iterate_tiles(Axis.split_by_input):
            if tile.rows.term_count * tile.columns.term_count or not accumulate:
                geometry = tile.build_geometry(self.channels, self.inputs, is_transposed=True)
                operands = {"y": dx.plus(tile.x.start), "x": dy.plus(tile.y.start), "w": w.plus(tile.w.start)}
                emitter.call(
                    convolve_transposed_weights, geometry, accumulate=accumulate, w_stride_c=self.channels, **operands
                )

    def emit_weight_gradient(self, emitter: Emitter, node: WeightGradient, destination: UpdateOperands) -> None:
        x, dy = emitter.read(node.x), emitter.read(node.dy)
        for rows, columns, x_tile, y_tile, w_tile in self.iterate_tiles(Axis.split_by_tap):
            height, width = rows.term_count, columns.term_count
            if (x_tile.kh, y_tile.kh) == (width * x_tile.kw, width * y_tile.kw):
                height, width = 1, height * width
            taps_per_call = columns.length if self.horizontal.dilation == 1 else 1
            for tap in range(0, columns.length, taps_per_call):
                emitter.call(
                    update_conv_weights, destination.plus(w_tile.start + tap * w_tile.w),
                    x=x.plus(x_tile.start + tap * x_tile.w), dy=dy.plus(y_tile.start), channels=self.channels,
                    height=rows.length, width=taps_per_call * self.inputs, w_stride_h=w_tile.h, x_stride_h=x_tile.h,
                    kernel_height=height, kernel_width=width, x_stride_kh=x_tile.kh, x_stride_kw=x_tile.kw,
                    dy_stride_kh=y_tile.kh, dy_stride_kw=y_tile.kw,
                )  # fmt: skip


class Depthwise(ConvolutionBase):
    def emit_tile(self, emitter: Emitter, tile: Tile, clamp: Clamp, is_transposed: bool, **arguments: Argument) -> None:
        geometry = tile.build_geometry(1, self.channels, is_transposed)._asdict()
        del geometry["depth"]
        w = emitter.read_weights(self.weights).plus(tile.w.start)
        emitter.call(convolve_depthwise, clamp, w=w, **geometry, **arguments)

    def lower_float(self, emitter: Emitter) -> None:
        y, x, _, b = self.read_operands(emitter)
        for tile in self.iterate_tiles(Axis.split_by_output):
            operands = {"y": y.plus(tile.y.start), "x": x.plus(tile.x.start), "b": b}
            self.emit_tile(emitter, tile, self.clamp, False, accumulate=False, **operands)

    def emit_input_gradient(self, emitter: Emitter, node: InputGradient, dx: Pointer, accumulate: bool) -> None:
        dy, zeros = emitter.read(node.dy), emitter.read_bias(None, self.channels)
        for tile in self.iterate_tiles(Axis.split_by_input):
            operands = {"y": dx.plus(tile.x.start), "x": dy.plus(tile.y.start), "b": zeros}
            self.emit_tile(emitter, tile, NO_CLAMP, True, accumulate=accumulate, **operands)

    def emit_weight_gradient(self, emitter: Emitter, node: WeightGradient, destination: UpdateOperands) -> None:
        x, dy = emitter.read(node.x), emitter.read(node.dy)
        for rows, columns, x_tile, y_tile, w_tile in self.iterate_tiles(Axis.split_by_tap):
            for row, column in np.ndindex(rows.length, columns.length):
                emitter.call(
                    update_depthwise_weights, destination.plus(w_tile.start + row * w_tile.h + column * w_tile.w),
                    x=x.plus(x_tile.start + row * x_tile.h + column * x_tile.w), dy=dy.plus(y_tile.start),
                    channels=self.channels, kernel_height=rows.term_count, kernel_width=columns.term_count,
                    x_stride_kh=x_tile.kh, x_stride_kw=x_tile.kw, dy_stride_kh=y_tile.kh,
                )  # fmt: skip


def fold_zero_padding(importer: Importer, x: ElementIds, axis: Axis, along: int) -> tuple[ElementIds, Axis]:
    """Turns a PAD before the convolution into the convolution's own padding, which takes no memory."""
    real = np.flatnonzero((x != importer.get_scalar(0.0)).any(axis=tuple(k for k in range(4) if k != along)))
    if not real.size or real[-1] - real[0] + 1 == axis.inputs:
        return x, axis
    first, count = int(real[0]), int(real[-1] - real[0]) + 1
    return np.take(x, range(first, first + count), along), axis._replace(inputs=count, before=axis.before + first)


def add_convolution(
    importer: Importer,
    kind: type[ConvolutionBase],
    x: ElementIds,
    weights: ElementIds,
    bias: ElementIds | None,
    clamp: Clamp,
) -> ElementIds:
    """`weights` is in storage order."""
    dilations = (importer.get_option("dilation_h_factor"), importer.get_option("dilation_w_factor"))
    vertical, horizontal = import_axes(importer, x, weights.shape[:2], dilations)
    images, channels, height = len(x), weights.shape[-1], vertical.outputs
    if images > 1:
        # SPACE_TO_BATCH_ND makes several images. Stack them into one, and ignore the rows that straddle two.
        pitch = -(-(vertical.before + vertical.inputs + vertical.after) // vertical.stride)
        extra_rows = pitch * vertical.stride - vertical.inputs
        validate_shape((images, pitch * vertical.stride, *x.shape[2:]))
        padded = np.pad(x, [(0, 0), (0, extra_rows), (0, 0), (0, 0)], constant_values=importer.get_scalar(0.0))
        x = padded.reshape(1, -1, *x.shape[2:])
        vertical = vertical._replace(inputs=x.shape[1], outputs=(images - 1) * pitch + height)
    x, vertical = fold_zero_padding(importer, x, vertical, 1)
    x, horizontal = fold_zero_padding(importer, x, horizontal, 2)
    span = importer.get_span(x)
    output, y = importer.create_value((vertical.outputs, horizontal.outputs, channels))
    node = kind(
        output=output, clamp=clamp, x=span, weights=importer.get_weights(weights), channels=channels,
        vertical=vertical, horizontal=horizontal, inputs=x.shape[3],
    )  # fmt: skip
    add_layer(importer, node, bias)
    return y[None] if images == 1 else y[np.arange(images)[:, None] * pitch + np.arange(height)]


@register_importer("CONV_2D")
def import_convolution(
    importer: Importer, x: ElementIds, weights: ElementIds, bias: ElementIds | None = None
) -> ElementIds:
    message = f"its weights take {weights.shape[3]} of {x.shape[3]} channels, and grouped convolution is unsupported"
    require(weights.shape[3] == x.shape[3], message, OMStatus.UNSUPPORTED_OP)
    stored = weights.transpose(1, 2, 3, 0)
    return apply_fused_activation(importer, partial(add_convolution, importer, Convolution, x, stored, bias))


@register_importer("DEPTHWISE_CONV_2D")
def import_depthwise(
    importer: Importer, x: ElementIds, weights: ElementIds, bias: ElementIds | None = None
) -> ElementIds:
    multiplier, remainder = divmod(weights.shape[3], x.shape[3])
    message = f"weights.shape is {weights.shape}; expected (1, height, width, a multiple of the {x.shape[3]} channels)"
    require(weights.ndim == 4 and len(weights) == 1 and not remainder, message)
    validate_shape((*x.shape, multiplier))
    kind: type[ConvolutionBase] = Convolution  # which is what it is, with one input channel
    if x.shape[3] > 1:
        kind, x = Depthwise, np.repeat(x, multiplier, axis=3)
    return apply_fused_activation(importer, lambda clamp: add_convolution(importer, kind, x, weights[0], bias, clamp))
