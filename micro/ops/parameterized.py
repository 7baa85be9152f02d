"""What dense and convolution layers share: their gradient nodes, and their int8 weights and scales."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from micro.base.errors import require
from micro.graph.model import Array, Tensor
from micro.ir.calls import Argument, Pointer
from micro.ir.emitter import Emitter
from micro.ir.gradients import BiasGradient, GradientBuilder, GradientNode, ParameterGradient, UpdateOperands
from micro.ir.network import NO_CLAMP, Node, Span, Value, Weights
from micro.ops.fixed_point import quantize_multiplier
from micro.ops.importer import ElementIds, Importer
from micro.ops.quantized import get_quantization, get_stored_integers, quantize_clamp


@dataclass(eq=False, kw_only=True)
class InputGradient(GradientNode):
    forward: ParameterizedNode
    dy: Value
    argmax: Value | None = None

    def lower(self, emitter: Emitter) -> None:
        with emitter.group_calls():
            dx, accumulate = self.bind_output(emitter)
            self.forward.emit_input_gradient(emitter, self, dx.plus(self.forward.x.start), accumulate)


@dataclass(eq=False, kw_only=True)
class WeightGradient(ParameterGradient):
    forward: ParameterizedNode
    x: Span
    argmax: Value | None = None
    folds_rate: bool = False  # plain SGD at batch 1 multiplies the rate into the gradient

    def lower(self, emitter: Emitter) -> None:
        with emitter.group_calls():
            self.forward.emit_weight_gradient(emitter, self, self.bind_update_operands(emitter))


@dataclass(eq=False, kw_only=True)
class ParameterizedNode(Node):
    x: Span
    weights: Weights
    inputs: int  # channels of x
    channels: int
    bias_input: int | None = 2  # the index of the bias among the inputs of the file's operator
    trained_channels: int = 0  # if nonzero, `weights` has only the first this many input channels
    frozen_weights: Weights | None = None  # and this has the others

    applies_clamp = True
    is_channel_major: ClassVar[bool] = False  # the stored weights have the output channel first, not last

    @property
    def sources(self) -> list[Value]:
        return [self.x.value]

    @property
    def constants(self) -> list[Weights]:
        return [self.weights, self.bias] if self.bias else [self.weights]

    @property
    def saved_input(self) -> Span:
        """What the weight gradient reads."""
        return self.x

    @property
    def is_linear(self) -> bool:
        return True

    @property
    def has_quantized_form(self) -> bool:
        return self.x.value.is_quantized and self.get_weight_scales() is not None

    def differentiate(self, builder: GradientBuilder, dy: Value) -> None:
        builder.accumulate_gradient(self.x.value, InputGradient, forward=self, dy=dy, is_partial=not self.x.is_whole)
        builder.accumulate_parameter_gradient(self.weights, WeightGradient, forward=self, x=self.x, dy=dy)
        builder.accumulate_parameter_gradient(self.bias, BiasGradient, dy=dy)

    def emit_input_gradient(self, emitter: Emitter, node: InputGradient, dx: Pointer, accumulate: bool) -> None:
        raise NotImplementedError

    def emit_weight_gradient(self, emitter: Emitter, node: WeightGradient, destination: UpdateOperands) -> None:
        raise NotImplementedError

    def read_operands(self, emitter: Emitter) -> tuple[Pointer, Pointer, Pointer, Pointer]:
        """Returns y, x, w and b, for a float kernel."""
        bias = emitter.read_bias(self.bias, self.channels)
        return emitter.define(self.output), emitter.read(self.x), emitter.read_weights(self.weights), bias

    def to_channels_last(self, stored: Array) -> Array:
        """Reshapes an array with an element for each stored weight into a matrix with a column for each channel."""
        return stored.reshape(self.channels, -1).T if self.is_channel_major else stored.reshape(-1, self.channels)

    def get_weight_scales(self) -> Array | None:
        """Returns a scale for each channel, if the layer is quantized as the int8 kernels require."""
        tensor = self.weights.value.tensor
        if not is_symmetric(tensor, "int8") or (self.bias and not is_symmetric(self.bias.value.tensor, "int32")):
            return None
        assert tensor and tensor.quantization
        scales, axis = tensor.quantization.scale.astype(np.float64), tensor.quantization.axis
        if scales.size == 1:
            return np.resize(scales, self.channels)
        stored = self.weights.layout.indices()
        if frozen := self.frozen_weights:
            parts = (part.layout.indices().reshape(part.value.shape) for part in (self.weights, frozen))
            stored = np.concatenate(list(parts), axis=1)
        indices = self.to_channels_last(np.unravel_index(stored, tensor.shape)[axis])
        return scales[indices[0]] if (indices == indices[0]).all() else None

    def compute_output_scales(self) -> Array:
        scales = self.get_weight_scales()
        assert scales is not None
        return get_quantization(self.x.value).scale * scales / get_quantization(self.output).scale

    def fold_zero_point(self, emitter: Emitter, weights: Array) -> Pointer:
        """Returns the bias, less the product of `weights` and the input's zero point."""
        bias = get_stored_integers(self.bias) if self.bias else 0
        totals = weights.reshape(-1, self.channels).sum(axis=0, dtype=np.int64)
        return emitter.add_constant((bias - get_quantization(self.x.value).zero_point * totals).astype(np.int32))

    def build_rescaling(self, emitter: Emitter) -> dict[str, Argument]:
        """Returns the arguments that turn an int8 convolution's sums into its output."""
        multipliers, shifts = quantize_multiplier(self.compute_output_scales())
        return {
            "multipliers": emitter.add_constant(multipliers.astype(np.int32)),
            "shifts": emitter.add_constant(shifts.astype(np.int8)),
            "all_shifts_negative": int(shifts.max() < 0),
            "zero_point": get_quantization(self.output).zero_point,
            **quantize_clamp(self)._asdict(),
        }


def is_symmetric(tensor: Tensor | None, dtype: str) -> bool:
    return bool(tensor and tensor.dtype == dtype and tensor.quantization and not tensor.quantization.zero_point.any())


def add_layer(importer: Importer, node: ParameterizedNode, bias: ElementIds | None) -> None:
    if bias is not None and bias.size:
        message = f"the bias has {bias.size} elements; expected {node.channels}, one for each channel"
        require(bias.size == node.channels, message)
        node.bias = importer.get_weights(bias)
    node.output.channels = node.channels if node.clamp == NO_CLAMP else 0
    importer.add_node(node)
