"""FULLY_CONNECTED. Weights are stored [inputs][outputs], so that lanes run across outputs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from micro.base.errors import OMStatus, require
from micro.ir.calls import Pointer
from micro.ir.emitter import Emitter
from micro.ir.gradients import GradientNode, UpdateOperands
from micro.ir.network import NO_CLAMP, Clamp, Span, Value
from micro.kernels import dense as kernels
from micro.kernels.convolution import convolve, convolve_transposed_weights
from micro.kernels.int8_convolution import multiply_dense_int8
from micro.kernels.optimizers import ACCUMULATE_GRADIENT
from micro.kernels.state import StateIndex
from micro.ops.activations import apply_fused_activation
from micro.ops.fixed_point import quantize_multiplier_62bit
from micro.ops.importer import ElementIds, Importer, register_importer
from micro.ops.parameterized import InputGradient, ParameterizedNode, WeightGradient, add_layer
from micro.ops.quantized import get_quantization, get_stored_integers, pack_weights_x4, quantize_clamp
from micro.ops.windows import ConvolutionGeometry


class MatrixShape(NamedTuple):
    inputs: int
    outputs: int


@dataclass(eq=False, kw_only=True)
class Dense(ParameterizedNode):
    @property
    def positions(self) -> int:
        """Rows in one sample: more than one for input with a time axis."""
        return self.x.size // self.inputs

    @property
    def shape(self) -> MatrixShape:
        return MatrixShape(self.inputs, self.channels)

    @property
    def supports_batching(self) -> bool:
        return self.positions == 1 or (self.x.is_whole and self.x.value.data is None)

    def lower_float(self, emitter: Emitter) -> None:
        y, x, w, b = self.read_operands(emitter)
        if emitter.rows * self.positions == 1:
            emitter.call(kernels.multiply_dense_row, self.clamp, self.shape, y=y, x=x, w=w, b=b)
            return
        strides = y.buffer.row_stride, self.channels, x.buffer.row_stride, self.inputs
        geometry = ConvolutionGeometry(self.inputs, self.channels, emitter.rows, self.positions, *strides)
        emitter.call(convolve, self.clamp, geometry, y=y, x=x, w=w, b=b)

    def lower_quantized(self, emitter: Emitter) -> None:
        weights = get_stored_integers(self.weights).reshape(self.shape)
        high, low, shifts = quantize_multiplier_62bit(self.compute_output_scales())
        emitter.call(
            multiply_dense_int8, quantize_clamp(self), y=emitter.define(self.output), x=emitter.read(self.x),
            w=emitter.add_constant(pack_weights_x4(weights)), b=self.fold_zero_point(emitter, weights),
            multipliers=emitter.add_constant(high.astype(np.int32)),
            multipliers_low=emitter.add_constant(low.astype(np.int32)),
            shifts=emitter.add_constant(shifts.astype(np.int8)), zero_point=get_quantization(self.output).zero_point,
            channels=self.channels, rows=self.positions, depth=self.inputs,
        )  # fmt: skip

    def emit_input_gradient(self, emitter: Emitter, node: InputGradient, dx: Pointer, accumulate: bool) -> None:
        w, dy = emitter.read_weights(self.weights), emitter.read(node.dy)
        if emitter.rows * self.positions == 1:
            emitter.call(kernels.backprop_dense_row, self.shape, dx=dx, dy=dy, w=w, accumulate=accumulate)
            return
        strides = dx.buffer.row_stride, self.inputs, dy.buffer.row_stride, self.channels
        geometry = ConvolutionGeometry(self.channels, self.inputs, emitter.rows, self.positions, *strides)
        operands = {"y": dx, "x": dy, "w": w}
        emitter.call(convolve_transposed_weights, geometry, accumulate=accumulate, w_stride_c=self.channels, **operands)

    def emit_weight_gradient(self, emitter: Emitter, node: WeightGradient, destination: UpdateOperands) -> None:
        x, dy, is_buffer = emitter.read(node.x), emitter.read(node.dy), destination.optimizer == ACCUMULATE_GRADIENT
        if emitter.rows * self.positions == 1 and (is_buffer or node.folds_rate):
            step_size = emitter.state.plus(StateIndex.STEP_SIZE)
            factor = emitter.add_constant(np.ones(1, np.float32)) if is_buffer else step_size
            emitter.call(kernels.update_dense_row, self.shape, w=destination.w, factor=factor, x=x, dy=dy)
        else:
            self.emit_outer_products(emitter, destination, x, dy, emitter.rows)

    def emit_outer_products(
        self, emitter: Emitter, destination: UpdateOperands, x: Pointer, dy: Pointer, rows: int
    ) -> None:
        rows, stride = rows * self.positions, x.buffer.row_stride if self.positions == 1 else self.inputs
        emitter.call(kernels.update_dense_weights, destination, self.shape, x=x, dy=dy, rows=rows, x_stride_h=stride)


@dataclass(eq=False, kw_only=True)
class DenseBackward(GradientNode):
    """The input gradient and the plain SGD update of one row, in one pass over the weights."""

    forward: Dense
    x: Span
    dy: Value
    include_zeros: bool  # false if x comes from a ReLU, whose zeros get no gradient

    def lower(self, emitter: Emitter) -> None:
        dx, w = self.bind_output(emitter)[0].plus(self.x.start), emitter.read_weights(self.forward.weights)
        x, dy, factor = emitter.read(self.x), emitter.read(self.dy), emitter.state.plus(StateIndex.STEP_SIZE)
        operands = {"dx": dx, "w": w, "x": x, "dy": dy, "factor": factor}
        emitter.call(
            kernels.backprop_update_dense_row, self.forward.shape, include_zeros=self.include_zeros, **operands
        )


def add_dense(
    importer: Importer, x: ElementIds, weights: ElementIds, bias: ElementIds | None, clamp: Clamp = NO_CLAMP,
    bias_input: int | None = 2,
) -> ElementIds:  # fmt: skip
    """`weights` is [outputs][inputs], as in files. The result is [rows][outputs]."""
    outputs, inputs = weights.shape
    span = importer.get_span(x.reshape(-1, inputs))
    output, y = importer.create_value((x.size // inputs, outputs))
    stored = importer.get_weights(weights.T)
    node = Dense(output=output, clamp=clamp, x=span, weights=stored, channels=outputs, inputs=inputs)
    node.bias_input = bias_input
    add_layer(importer, node, bias)
    return y


@register_importer("FULLY_CONNECTED")
def import_dense(importer: Importer, x: ElementIds, weights: ElementIds, bias: ElementIds | None = None) -> ElementIds:
    require(not importer.get_option("weights_format"), "shuffled weights are unsupported", OMStatus.UNSUPPORTED_OP)
    y = apply_fused_activation(importer, lambda clamp: add_dense(importer, x, weights, bias, clamp))
    return y.reshape(*x.shape[:-1], y.shape[1]) if importer.get_option("keep_num_dims") else y
