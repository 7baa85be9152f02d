"""Arithmetic between two tensors, with broadcasting, and the operators that are made of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from micro.base.errors import MicroError, OMStatus, require
from micro.graph.model import Array
from micro.ir.emitter import Emitter
from micro.ir.gradients import BiasGradient, GradientBuilder, GradientNode, TransferGradient
from micro.ir.loop_nest import Dim, LoopNest, infer_loop_nests
from micro.ir.network import NO_CLAMP, Clamp, Node, Span, Value, Weights
from micro.ir.strided_calls import emit_combine
from micro.kernels.elementwise import Operation
from micro.kernels.int8_elementwise import ADDEND_BITS
from micro.kernels.math_functions import FLOAT32_MAX
from micro.ops.activations import add_clamp, add_softmax, apply_fused_activation
from micro.ops.fixed_point import divide_in_float32, quantize_multiplier
from micro.ops.importer import (
    OFFSET_MASK,
    ElementIds,
    Importer,
    get_offsets,
    is_contiguous,
    is_real,
    register_importer,
    validate_shape,
)
from micro.ops.quantized import emit_quantized_combine, get_quantization, quantize_clamp, read_quantized

Y, A, B = range(3)  # the operands of a Binary's nest

COMPARISONS = "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL"
INTEGER_OPERATIONS: dict[str, Callable[..., Array]] = {
    **{code: getattr(np, code.lower()) for code in ("ADD", "MAXIMUM", "MINIMUM", "LOGICAL_AND", *COMPARISONS)},
    **{"SUB": np.subtract, "MUL": np.multiply, "FLOOR_DIV": np.floor_divide, "FLOOR_MOD": np.mod},
}


@dataclass(eq=False, kw_only=True)
class Binary(Node):
    operation: Operation
    a: Value
    b: Value
    nest: LoopNest
    gradient_factor: Value | None = None  # a constant that replaces b in the gradient of a

    @property
    def label(self) -> str:
        return self.operation.name.lower()

    @property
    def sources(self) -> list[Value]:
        return [self.a, self.b]

    @property
    def is_linear(self) -> bool:
        if self.operation in (Operation.ADD, Operation.SUB):
            return True
        return self.b.data is not None or (self.operation == Operation.MUL and self.a.data is not None)

    @property
    def supports_batching(self) -> bool:
        return True

    @property
    def has_quantized_form(self) -> bool:
        return self.operation != Operation.DIV and bool(self.a.quantization and self.b.quantization)

    def differentiate(self, builder: GradientBuilder, dy: Value) -> None:
        for side, value in ((A, self.a), (B, self.b)):
            if not builder.requires_gradient(value):
                continue
            if self.operation in (Operation.ADD, Operation.SUB):
                self.add_sum_gradient(builder, side, dy, -1 if (self.operation, side) == (Operation.SUB, B) else 1)
            elif self.operation == Operation.MUL or side == A:
                other, factor = (B, self.gradient_factor or self.b) if side == A else (A, self.a)
                self.add_product_gradient(builder, side, dy, other, factor, 1)
            else:  # d(a / b) / db = -y / b. The clamp has zeroed dy wherever it changed y.
                product = self.add_product(builder, dy, Operation.MUL, Y, self.output)
                self.add_product_gradient(builder, side, product, B, self.b, -1)

    def add_sum_gradient(self, builder: GradientBuilder, side: int, dy: Value, sign: int) -> None:
        value, nest = self.a if side == A else self.b, self.nest.select(side, Y)
        if sign == 1 and nest.is_flat():
            builder.propagate_gradient(dy, Span(value, nest.starts[0], nest.size))
        else:
            is_partial = not nest.covers(0, value.size)
            builder.accumulate_gradient(value, TransferGradient, dy=dy, nest=nest, scale=sign, is_partial=is_partial)

    def add_product(self, builder: GradientBuilder, dy: Value, operation: Operation, side: int, factor: Value) -> Value:
        output, nest = self.output.derive("product"), self.nest.select(Y, Y, side)
        return builder.add_node(ProductGradient, output=output, dy=dy, factor=factor, operation=operation, nest=nest)

    def add_product_gradient(
        self, builder: GradientBuilder, side: int, dy: Value, other: int, factor: Value, sign: int
    ) -> None:
        """Adds sign * operation(dy, factor) to the gradient of operand `side`. `factor` is indexed as `other`."""
        if self.nest.repeats(side):  # A broadcast operand needs the terms first, and then their sum.
            self.add_sum_gradient(builder, side, self.add_product(builder, dy, self.operation, other, factor), sign)
            return
        value = self.a if side == A else self.b
        builder.accumulate_gradient(
            value, ProductGradient, dy=dy, factor=factor, operation=self.operation, scale=sign,
            nest=self.nest.select(side, Y, other), is_partial=not self.nest.covers(side, value.size),
        )  # fmt: skip

    def lower_float(self, emitter: Emitter) -> None:
        a = emitter.read(self.a)
        b = emitter.read_bias(self.bias, self.b.size, self.output.dtype) if self.bias else emitter.read(self.b)
        emit_combine(emitter, (emitter.define(self.output), a, b), self.nest, self.operation)

    def lower_quantized(self, emitter: Emitter) -> None:
        result, a, b = map(get_quantization, (self.output, self.a, self.b))
        if self.operation == Operation.MUL:
            scales = (divide_in_float32(a.scale * b.scale, result.scale), 1.0, 1.0)
        else:
            common = 2 * max(a.scale, b.scale)
            scales = (common / (2**ADDEND_BITS * result.scale), a.scale / common, b.scale / common)
        rows = [(side.zero_point, *quantize_multiplier(scale)) for side, scale in zip((result, a, b), scales)]
        table = np.array(rows, np.int32)
        operands = emitter.define(self.output), read_quantized(emitter, self.a, a), read_quantized(emitter, self.b, b)
        rescaling = emitter.add_constant(table)
        emit_quantized_combine(emitter, operands, self.nest, self.operation, rescaling, quantize_clamp(self))


@dataclass(eq=False, kw_only=True)
class ProductGradient(GradientNode):
    """output (+)= scale * operation(dy, factor)"""

    dy: Value
    factor: Value
    operation: Operation
    nest: LoopNest
    scale: float = 1

    def lower(self, emitter: Emitter) -> None:
        factor, (dx, accumulate) = emitter.read(self.factor), self.bind_output(emitter)
        emit_combine(emitter, (dx, emitter.read(self.dy), factor), self.nest, self.operation, accumulate, self.scale)


class Bias(Binary):
    """A layer's bias that the converter left as a separate ADD. It is both `b` and `bias`, and it can train."""

    @property
    def sources(self) -> list[Value]:
        return [self.a]

    def differentiate(self, builder: GradientBuilder, dy: Value) -> None:
        builder.accumulate_parameter_gradient(self.bias, BiasGradient, dy=dy)
        self.add_sum_gradient(builder, A, dy, 1)


def is_bias(operation: Operation, a: Value, b: Value, b_ids: ElementIds, nest: LoopNest) -> bool:
    """A constant with one element for each channel of the layer before it. A scalar, as in 1 - z, is none."""
    is_stored = b.data is not None and b.tensor is not None and len(b.tensor.shape) > 0
    if not (operation == Operation.ADD and is_stored and b.size == a.channels == b_ids.size):
        return False
    return nest.select(B).merged() == LoopNest((0,), (Dim(nest.size // b.size, (0,)), Dim(b.size, (1,)))).merged()


def align_operands(
    importer: Importer, a: ElementIds, b: ElementIds
) -> tuple[Value, ElementIds, ElementIds, ElementIds, LoopNest]:
    """The output and its ids, the operands, which are copies where no single nest covers them, and that nest."""
    is_elementwise = a.shape == b.shape or 0 in (a.ndim, b.ndim)
    if importer.get_source(a) and importer.get_source(b) and is_elementwise and is_contiguous(a) and is_contiguous(b):
        output, y = importer.create_value(a.shape or b.shape)  # the usual case in a recurrence, which needs no search
        dims = (Dim(output.size, (1, int(a.size > 1), int(b.size > 1))),) if output.size > 1 else ()
        return output, y, a, b, LoopNest((0, a.item(0) & OFFSET_MASK, b.item(0) & OFFSET_MASK), dims)
    shape = validate_shape(np.broadcast_shapes(a.shape, b.shape))
    a, b = (x if importer.has_one_source(x) else importer.materialize_tensor(x) for x in (a, b))
    full_operands = [x for x in (a, b) if x.size == math.prod(shape) and importer.get_source(x).data is None]
    template = full_operands[0].reshape(shape) if full_operands else None
    output, y = importer.create_value(shape) if template is None else importer.create_value_like(template)
    order = np.argsort(y, axis=None, kind="stable")
    nests = infer_loop_nests(*(get_offsets(np.broadcast_to(x, shape)).ravel()[order] for x in (y, a, b)))
    if len(nests) > 1:
        return align_operands(importer, *(x if is_contiguous(x) else importer.materialize_tensor(x) for x in (a, b)))
    return output, y, a, b, nests[0]


def add_binary_node(
    importer: Importer, operation: Operation, a: ElementIds, b: ElementIds, clamp: Clamp = NO_CLAMP
) -> ElementIds:
    if operation in (Operation.ADD, Operation.MUL) and importer.get_source(a).data is not None:
        a, b = b, a
    output, y, a, b, nest = align_operands(importer, a, b)
    left, right = importer.get_source(a), importer.get_source(b)
    if is_bias(operation, left, right, b, nest):
        bias = Weights.from_order(right, np.arange(right.size))
        importer.add_node(Bias(output=output, operation=operation, a=left, b=right, nest=nest, clamp=clamp, bias=bias))
    else:
        importer.add_node(Binary(output=output, operation=operation, a=left, b=right, nest=nest, clamp=clamp))
        if operation == Operation.ADD and clamp == NO_CLAMP:
            output.channels = max(left.channels, right.channels)
    return y


@register_importer(*INTEGER_OPERATIONS, "DIV")
def import_arithmetic(importer: Importer, a: Array, b: Array) -> Array:
    code = importer.operator.code
    if not is_real(a) and not is_real(b) and code in INTEGER_OPERATIONS:
        validate_shape(a.shape if a.shape == b.shape else np.broadcast_shapes(a.shape, b.shape))
        with np.errstate(all="raise"):
            return np.asarray(INTEGER_OPERATIONS[code](a, b))
    if code in ("MAXIMUM", "MINIMUM"):
        return add_bound(importer, a, b)
    if code not in Operation.__members__:
        raise MicroError("it is supported only on shapes and loop counters", OMStatus.UNSUPPORTED_OP)
    return apply_fused_activation(importer, lambda clamp: add_binary_node(importer, Operation[code], a, b, clamp))


def add_bound(importer: Importer, a: ElementIds, b: ElementIds) -> ElementIds:
    x, bound = (a, importer.get_data(b)) if importer.get_data(b) is not None else (b, importer.get_data(a))
    if bound is None or (bound != bound.flat[0]).any():
        raise MicroError("one operand must be a constant number", OMStatus.UNSUPPORTED_OP)
    limit = float(np.clip(bound.flat[0], -FLOAT32_MAX, FLOAT32_MAX))
    x = np.broadcast_to(x, validate_shape(np.broadcast_shapes(a.shape, b.shape)))
    return add_clamp(importer, x, Clamp(low=limit) if importer.operator.code == "MAXIMUM" else Clamp(high=limit))


def add_scaling(importer: Importer, x: ElementIds, factor: float) -> ElementIds:
    return x if factor == 1 else add_binary_node(importer, Operation.MUL, x, importer.get_scalar(factor))


@register_importer("NEG")
def import_negation(importer: Importer, x: ElementIds) -> ElementIds:
    return add_scaling(importer, x, -1.0)


@register_importer("SQUARE")
def add_square(importer: Importer, x: ElementIds) -> ElementIds:
    return add_binary_node(importer, Operation.MUL, x, x)


@register_importer("SQUARED_DIFFERENCE")
def import_squared_difference(importer: Importer, a: ElementIds, b: ElementIds) -> ElementIds:
    return add_square(importer, add_binary_node(importer, Operation.SUB, a, b))


@register_importer("SOFTMAX")
def import_softmax(importer: Importer, x: ElementIds) -> ElementIds:
    require(math.isfinite(importer.get_option("beta")), "beta is not finite")
    return add_softmax(importer, add_scaling(importer, x, importer.get_option("beta")))
