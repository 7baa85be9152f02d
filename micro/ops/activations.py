"""Functions of one tensor, and the activations that other operators have fused in."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from micro.base.errors import OMStatus, require
from micro.graph.model import Array
from micro.graph.quantization import QuantizationParams
from micro.ir.emitter import Emitter
from micro.ir.gradients import GradientBuilder, GradientNode
from micro.ir.network import NO_CLAMP, Clamp, Node, Span, Value
from micro.kernels import activations
from micro.kernels.activations import ActivationFunction, apply_activation, backprop_activation, compute_softmax
from micro.kernels.int8_elementwise import SUM_BITS, apply_lookup_table, compute_softmax_int8
from micro.ops.fixed_point import ALL_LEVELS, build_exp_table, divide_in_float32, rescale_integers, tabulate_function
from micro.ops.importer import ElementIds, Importer, is_contiguous, register_importer
from micro.ops.quantized import get_quantization, quantize_clamp

CLAMPS = {
    "RELU": Clamp(low=0.0),
    "RELU_N1_TO_1": Clamp(-1.0, 1.0),
    "RELU6": Clamp(0.0, 6.0),
    "RELU_0_TO_1": Clamp(0.0, 1.0),
}
PROBABILITIES = QuantizationParams(1 / 256, 0)
FUSED = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH")  # in the schema's order


@dataclass(eq=False, kw_only=True)
class Unary(Node):
    x: Span

    @property
    def sources(self) -> list[Value]:
        return [self.x.value]

    @property
    def supports_batching(self) -> bool:
        return self.x.is_whole

    @property
    def has_quantized_form(self) -> bool:
        return self.x.value.is_quantized

    def tabulate(self, source: QuantizationParams, result: QuantizationParams) -> Array:
        """Returns the result for each of the 256 inputs, less its zero point."""
        raise NotImplementedError

    def lower_quantized(self, emitter: Emitter) -> None:
        y, result = emitter.define(self.output), get_quantization(self.output)
        levels = self.tabulate(get_quantization(self.x.value), result) + result.zero_point
        table = emitter.add_constant(np.clip(levels, *quantize_clamp(self)).astype(np.uint8))
        emitter.call(apply_lookup_table, y=y, x=emitter.read(self.x), table=table, size=self.x.size)


class ClampOnly(Unary):
    applies_clamp = True

    def differentiate(self, builder: GradientBuilder, dy: Value) -> None:
        builder.propagate_gradient(dy, self.x)

    def lower_float(self, emitter: Emitter) -> None:
        y, x = emitter.define(self.output), emitter.read(self.x)
        emitter.call(activations.clamp_values, self.clamp, y=y, x=x, size=emitter.rows * self.x.size)

    def tabulate(self, source: QuantizationParams, result: QuantizationParams) -> Array:
        return rescale_integers(ALL_LEVELS - source.zero_point, divide_in_float32(source.scale, result.scale))


class Requantize(ClampOnly):
    """QUANTIZE. In float it only copies."""

    @property
    def is_linear(self) -> bool:
        return True

    def tabulate(self, source: QuantizationParams, result: QuantizationParams) -> Array:
        return rescale_integers(ALL_LEVELS - source.zero_point, source.scale / result.scale)


@dataclass(eq=False, kw_only=True)
class Activation(Unary):
    function: ActivationFunction
    alpha: float = 0.0  # the slope below zero

    @property
    def label(self) -> str:
        return self.function.name.lower()

    def can_fuse_clamp(self, clamp: Clamp) -> bool:
        return self.function != ActivationFunction.SQRT or clamp.high > 0  # Its slope at an output of 0 is infinite.

    def differentiate(self, builder: GradientBuilder, dy: Value) -> None:
        # A leaky ReLU keeps the sign, and its output is usually kept anyway, for the next layer.
        saved = self.output.to_span() if self.function < ActivationFunction.LEAKY_RELU or self.alpha > 0 else self.x
        dx = builder.transform_gradient(dy, ActivationGradient, saved=saved, function=self.function, alpha=self.alpha)
        builder.propagate_gradient(dx, self.x)

    def lower_float(self, emitter: Emitter) -> None:
        y, x, size = emitter.define(self.output), emitter.read(self.x), emitter.rows * self.x.size
        emitter.call(apply_activation, y=y, x=x, size=size, function=self.function, alpha=self.alpha)

    def tabulate(self, source: QuantizationParams, result: QuantizationParams) -> Array:
        return tabulate_function(self.function, self.alpha, source, result)


@dataclass(eq=False, kw_only=True)
class ActivationGradient(GradientNode):
    saved: Span
    function: ActivationFunction
    alpha: float

    def lower(self, emitter: Emitter) -> None:
        dy, saved, size = self.bind_output(emitter)[0], emitter.read(self.saved), emitter.rows * self.saved.size
        emitter.call(backprop_activation, dy=dy, saved=saved, size=size, function=self.function, alpha=self.alpha)


@dataclass(eq=False, kw_only=True)
class Softmax(Unary):
    classes: int

    requires_float32 = True

    @property
    def has_quantized_form(self) -> bool:
        return super().has_quantized_form and self.output.quantization == PROBABILITIES and self.classes < 1 << SUM_BITS

    def can_fuse_clamp(self, clamp: Clamp) -> bool:
        return clamp == NO_CLAMP  # Each element's gradient reads the probabilities of all the others.

    def differentiate(self, builder: GradientBuilder, dy: Value) -> None:
        dx = builder.transform_gradient(dy, SoftmaxGradient, y=self.output, classes=self.classes)
        builder.propagate_gradient(dx, self.x)

    def lower_float(self, emitter: Emitter) -> None:
        rows = emitter.rows * self.x.size // self.classes
        y, x = emitter.define(self.output), emitter.read(self.x)
        emitter.call(compute_softmax, y=y, x=x, rows=rows, size=self.classes)

    def lower_quantized(self, emitter: Emitter) -> None:
        y, x = emitter.define(self.output), emitter.read(self.x)
        table = emitter.add_constant(build_exp_table(get_quantization(self.x.value).scale))
        rows = self.x.size // self.classes
        emitter.call(compute_softmax_int8, y=y, x=x, exp_table=table, rows=rows, classes=self.classes)


@dataclass(eq=False, kw_only=True)
class SoftmaxGradient(GradientNode):
    y: Value
    classes: int

    def lower(self, emitter: Emitter) -> None:
        dy, rows = self.bind_output(emitter)[0], emitter.rows * self.y.size // self.classes
        emitter.call(activations.backprop_softmax, dy=dy, y=emitter.read(self.y), rows=rows, size=self.classes)


def add_elementwise_node(importer: Importer, x: ElementIds, make: Callable[[Span, Value], Node]) -> ElementIds:
    """Adds a node that treats all elements alike, and so can take them in whatever order they lie."""
    if importer.get_source(x) and is_contiguous(x):
        span, (output, y) = importer.get_span(x), importer.create_value(x.shape)
        importer.add_node(make(span, output))
        return y
    flat = x.ravel()
    in_memory = np.sort(flat) if (flat[1:] < flat[:-1]).any() else flat
    is_dense = (np.diff(in_memory) == 1).all()
    span = importer.get_span(in_memory if is_dense else x)
    output, y = importer.create_value_like(x) if is_dense else importer.create_value(x.shape)
    importer.add_node(make(span, output))
    return y


def add_clamp(importer: Importer, x: ElementIds, clamp: Clamp) -> ElementIds:
    if clamp == NO_CLAMP:
        return x
    return add_elementwise_node(importer, x, lambda span, y: ClampOnly(output=y, x=span, clamp=clamp))


def add_activation(importer: Importer, x: ElementIds, function: ActivationFunction, alpha: float = 0.0) -> ElementIds:
    return add_elementwise_node(importer, x, lambda s, y: Activation(output=y, x=s, function=function, alpha=alpha))


def apply_fused_activation(importer: Importer, build: Callable[[Clamp], ElementIds]) -> ElementIds:
    """`build` makes the operator's node with the given clamp. A fused tanh becomes a node after it."""
    number = importer.get_option("fused_activation_function")
    require(0 <= number < len(FUSED), f"fused activation {number} is unsupported", OMStatus.UNSUPPORTED_ACTIVATION)
    y = build(CLAMPS.get(FUSED[number], NO_CLAMP))
    return add_activation(importer, y, ActivationFunction.TANH) if FUSED[number] == "TANH" else y


@register_importer(*CLAMPS)
def import_clamp(importer: Importer, x: ElementIds) -> ElementIds:
    return add_clamp(importer, x, CLAMPS[importer.operator.code])


@register_importer(*ActivationFunction.__members__)
def import_function(importer: Importer, x: ElementIds) -> ElementIds:
    function = ActivationFunction[importer.operator.code]
    default_alpha = -1.0 if function == ActivationFunction.ABS else 0.0
    alpha = importer.get_option("alpha") if function == ActivationFunction.LEAKY_RELU else default_alpha
    require(math.isfinite(alpha), f"alpha is {alpha}")
    return add_activation(importer, x, function, alpha)


@register_importer("QUANTIZE")
def import_quantize(importer: Importer, x: ElementIds) -> ElementIds:
    quantization = QuantizationParams.from_tensor(importer.operator.outputs[0])
    if importer.has_one_source(x) and importer.get_source(x).quantization == quantization:
        return x  # as from uint8 to int8
    return add_elementwise_node(importer, x, lambda span, y: Requantize(output=y, x=span))


@register_importer("DEQUANTIZE")
def import_dequantize(importer: Importer, x: ElementIds) -> ElementIds:
    return x


def add_softmax(importer: Importer, x: ElementIds) -> ElementIds:
    span = importer.get_span(x)
    output, y = importer.create_value(x.shape)
    importer.add_node(Softmax(output=output, x=span, classes=x.shape[-1]))
    return y
