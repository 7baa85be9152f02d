"""A convolution and the max pool after it, as one node. Weights are stored [outputs][y][x][inputs].

Only the pooled map and its argmax indices are kept, and the backward pass visits only the maxima.
"""

from dataclasses import dataclass

import numpy as np

from micro.ir.calls import Argument, Pointer
from micro.ir.emitter import Emitter
from micro.ir.gradients import BiasGradient, GradientBuilder, UpdateOperands
from micro.ir.loop_nest import Dim, LoopNest
from micro.ir.network import NO_CLAMP, Node, Value, Weights
from micro.ir.strided_calls import emit_transfer
from micro.kernels.convolution import convolve_transposed_weights
from micro.kernels.int8_convolution import convolve_pool_int8
from micro.kernels.pooling import backprop_pooled_input, convolve_pool, update_pooled_weights
from micro.ops.argmax import ArgmaxNode
from micro.ops.convolution import Convolution
from micro.ops.parameterized import InputGradient, ParameterizedNode, WeightGradient
from micro.ops.pooling import MaxPool
from micro.ops.quantized import get_stored_integers, pack_weights_x4
from micro.ops.strided_sum import StridedSum, StridedTerm
from micro.ops.windows import Axis, ConvolutionGeometry

MAX_WINDOW_SIZE = 16


@dataclass(eq=False, kw_only=True)
class PooledConvolution(ParameterizedNode, ArgmaxNode):
    vertical: Axis  # of the convolution, with no padding
    horizontal: Axis
    pool: MaxPool  # for its geometry

    applies_clamp = False  # A clamp is monotonic, so it can follow the pool.
    is_channel_major = True

    @property
    def is_linear(self) -> bool:
        return False

    @property
    def row_length(self) -> int:
        """Elements in one row of the convolution's window."""
        return self.horizontal.taps * self.inputs

    @property
    def strides(self) -> tuple[int, int, int]:
        """In x: between the convolution's output rows, between its columns, and between the rows of a window."""
        row_stride = self.horizontal.inputs * self.inputs
        return self.vertical.stride * row_stride, self.horizontal.stride * self.inputs, row_stride

    def build_geometry(self, emitter: Emitter) -> dict[str, Argument]:
        (stride_h, stride_w, row_stride), rows, columns = self.strides, self.pool.vertical, self.pool.horizontal
        offsets = np.add.outer(np.arange(rows.taps) * stride_h, np.arange(columns.taps) * stride_w).astype(np.int32)
        return {
            "patch_offsets": emitter.add_constant(offsets), "window_size": offsets.size,
            "max_patch_offset": int(offsets.max()), "channels": self.channels, "height": rows.outputs,
            "width": columns.outputs, "x_stride_h": rows.stride * stride_h, "x_stride_w": columns.stride * stride_w,
            "kernel_height": self.vertical.taps, "x_stride_kh": row_stride, "row_length": self.row_length,
        }  # fmt: skip

    def differentiate(self, builder: GradientBuilder, dy: Value) -> None:
        if builder.requires_gradient(self.x.value) or builder.requires_gradient(self.weights.value):
            operands = {"forward": self, "dy": dy, "argmax": self.unpack_argmax(builder)}
            builder.accumulate_gradient(self.x.value, InputGradient, is_partial=True, **operands)
            builder.accumulate_parameter_gradient(self.weights, WeightGradient, x=self.x, **operands)
        builder.accumulate_parameter_gradient(self.bias, BiasGradient, dy=dy)

    def lower_float(self, emitter: Emitter) -> None:
        if not emitter.optimizations.fused_pooling:
            self.lower_unfused(emitter)
            return
        y, x, w, b = self.read_operands(emitter)
        with self.record_argmax(emitter) as indices:
            geometry, record = self.build_geometry(emitter), bool(self.argmax)
            emitter.call(convolve_pool, y=y, x=x, w=w, b=b, record_argmax=record, argmax_indices=indices, **geometry)

    def lower_unfused(self, emitter: Emitter) -> None:
        """The reference version, which the fused kernel must equal."""
        full = self.pool.x.value.derive("", self.output.dtype)
        y, x, w = emitter.define(full), emitter.read(self.x), emitter.read_weights(self.weights)
        bias = emitter.read_bias(self.bias, self.channels, full.dtype)
        height, width, (stride_h, stride_w, row_stride) = self.vertical.outputs, self.horizontal.outputs, self.strides
        geometry = ConvolutionGeometry(
            self.row_length, self.channels, height, width, width * self.channels, self.channels, stride_h, stride_w,
            kernel_height=self.vertical.taps, x_stride_kh=row_stride, w_stride_kh=self.row_length,
        )  # fmt: skip
        channel_stride = self.vertical.taps * self.row_length
        emitter.call(convolve_transposed_weights, geometry, y=y, x=x, w=w, accumulate=False, w_stride_c=channel_stride)
        broadcast = LoopNest((0, 0), (Dim(height * width, (self.channels, 0)), Dim(self.channels, (1, 1))))
        emit_transfer(emitter, y, bias, broadcast, accumulate=True)
        pool = self.pool.replace(x=full.to_span(), output=self.output, argmax=self.argmax, argmax_bits=self.argmax_bits)
        pool.lower_float(emitter)

    def lower_quantized(self, emitter: Emitter) -> None:
        weights = self.to_channels_last(get_stored_integers(self.weights)).reshape(-1, self.row_length, self.channels)
        y, x, w = emitter.define(self.output), emitter.read(self.x), emitter.add_constant(pack_weights_x4(weights))
        b, rescaling = self.fold_zero_point(emitter, weights), self.build_rescaling(emitter)
        emitter.call(convolve_pool_int8, y=y, x=x, w=w, b=b, **rescaling, **self.build_geometry(emitter))

    def emit_input_gradient(self, emitter: Emitter, node: InputGradient, dx: Pointer, accumulate: bool) -> None:
        assert node.argmax
        w, dy, indices = emitter.read_weights(self.weights), emitter.read(node.dy), emitter.read(node.argmax)
        emitter.call(backprop_pooled_input, dx=dx, w=w, dy=dy, argmax_indices=indices, **self.build_geometry(emitter))

    def emit_weight_gradient(self, emitter: Emitter, node: WeightGradient, destination: UpdateOperands) -> None:
        assert node.argmax
        operands = {"x": emitter.read(node.x), "dy": emitter.read(node.dy), "argmax_indices": emitter.read(node.argmax)}
        emitter.call(update_pooled_weights, destination, **operands, **self.build_geometry(emitter))


def can_fuse_pool(conv: Convolution, pool: MaxPool) -> bool:
    axes = ((conv.vertical, pool.vertical), (conv.horizontal, pool.horizontal))
    return (
        all(conv_axis.dilation == 1 and conv_axis.outputs == pool_axis.inputs for conv_axis, pool_axis in axes)
        and all(axis.stride >= axis.taps and axis.before == axis.after == 0 for _, axis in axes)
        and conv.channels == pool.channels
        and 1 < pool.window_size <= MAX_WINDOW_SIZE
        and NO_CLAMP in (conv.clamp, pool.clamp)
    )


def include_padding(axis: Axis) -> Axis:
    return axis._replace(inputs=axis.before + axis.inputs + axis.after, before=0)


def compute_padded_size(conv: Convolution) -> int:
    """Maxima differ by channel, so the kernels cannot skip padding by rectangles. Returns the copy's size, or 0."""
    vertical, horizontal = include_padding(conv.vertical), include_padding(conv.horizontal)
    is_padded = (vertical, horizontal) != (conv.vertical, conv.horizontal)
    return is_padded * vertical.inputs * horizontal.inputs * conv.inputs


def fuse_pool(conv: Convolution, pool: MaxPool, weights: Weights | None = None) -> list[Node]:
    """`weights` default to the convolution's, transposed."""
    vertical, horizontal = include_padding(conv.vertical), include_padding(conv.horizontal)
    nodes: list[Node] = [pad_input(conv, vertical.inputs, horizontal.inputs)] if compute_padded_size(conv) else []
    order = conv.weights.layout.indices().reshape(-1, conv.channels).T
    weights = weights or Weights.from_order(conv.weights.value, order)
    fused = PooledConvolution(
        output=pool.output, clamp=conv.clamp if pool.clamp == NO_CLAMP else pool.clamp, weights=weights, bias=conv.bias,
        x=nodes[0].output.to_span() if nodes else conv.x, channels=conv.channels, inputs=conv.inputs,
        vertical=vertical, horizontal=horizontal, pool=pool, window_size=pool.window_size,
    )  # fmt: skip
    return [*nodes, fused]


def pad_input(conv: Convolution, height: int, width: int) -> StridedSum:
    x, row, padded_row = conv.x, conv.horizontal.inputs * conv.inputs, width * conv.inputs
    output = Value(x.value.name, (height, width, conv.inputs), quantization=x.value.quantization)
    start = conv.vertical.before * padded_row + conv.horizontal.before * conv.inputs
    interior = LoopNest((start, x.start), (Dim(conv.vertical.inputs, (padded_row, row)), Dim(row, (1, 1))))
    padding = StridedTerm(Value("0", (), np.zeros(1, np.float32)), LoopNest((0, 0), (Dim(output.size, (1, 0)),)))
    return StridedSum(output=output, terms=[padding, StridedTerm(x.value, interior)])
