"""The nodes of a backward graph that all operators share, and the builder that `Node.differentiate` adds them to."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from micro.ir.calls import FLOAT32, Buffer, BufferKind, Lifetime, MemoryOptimizations, Pointer
from micro.ir.emitter import Emitter
from micro.ir.loop_nest import Dim, LoopNest
from micro.ir.network import Clamp, Node, Span, Value, Weights
from micro.ir.strided_calls import emit_transfer
from micro.kernels.activations import backprop_clamp
from micro.kernels.convolution import update_bias
from micro.kernels.memory import clear_buffer, copy_buffer
from micro.kernels.optimizers import ACCUMULATE_GRADIENT, apply_gradient


@dataclass(eq=False, kw_only=True)
class GradientNode(Node):
    """Its output takes over the buffer of `previous`, which it adds to or changes in place."""

    previous: Value | None = None
    is_partial: bool = False  # it does not write every element exactly once

    def bind_output(self, emitter: Emitter) -> tuple[Pointer, bool]:
        """Returns the destination, and whether to accumulate into it."""
        if self.previous:
            return emitter.bind(self.output, emitter.read(self.previous)), True
        destination = emitter.define(self.output, BufferKind.GRADIENT, self.output.name)
        if self.is_partial:
            emitter.call(clear_buffer, y=destination, size=destination.buffer.size)
        return destination, self.is_partial


@dataclass(eq=False, kw_only=True)
class CopyGradient(GradientNode):
    dy: Value

    def lower(self, emitter: Emitter) -> None:
        dy = emitter.read(self.dy)
        emitter.call(copy_buffer, y=self.bind_output(emitter)[0], x=dy, size=dy.buffer.size)


@dataclass(eq=False, kw_only=True)
class TransferGradient(GradientNode):
    """output (+)= scale * dy, along a nest over both."""

    dy: Value
    nest: LoopNest
    scale: float = 1

    def lower(self, emitter: Emitter) -> None:
        dx, accumulate = self.bind_output(emitter)
        emit_transfer(emitter, dx, emitter.read(self.dy), self.nest, accumulate, self.scale)


@dataclass(eq=False, kw_only=True)
class ClampGradient(GradientNode):
    y: Value
    bounds: Clamp

    def lower(self, emitter: Emitter) -> None:
        dy, size = self.bind_output(emitter)[0], emitter.rows * self.y.size
        emitter.call(backprop_clamp, self.bounds, dy=dy, y=emitter.read(self.y), size=size)


class UpdateOperands(NamedTuple):
    """The destination of a kernel that forms a weight gradient: an optimizer, or with GATHER a gradient buffer."""

    w: Pointer
    m: Pointer
    v: Pointer
    state: Pointer
    optimizer: int

    @staticmethod
    def for_optimizer(emitter: Emitter, parameter: Weights) -> UpdateOperands:
        _, buffer, variables = emitter.persistent.parameters[parameter.value]
        w, m, v, *_ = map(Pointer, (buffer, *variables, buffer, buffer))
        return UpdateOperands(w, m, v, emitter.state, emitter.persistent.optimizer)

    def plus(self, elements: int) -> UpdateOperands:
        return self._replace(w=self.w.plus(elements), m=self.m.plus(elements), v=self.v.plus(elements))


@dataclass(eq=False, kw_only=True)
class ParameterGradient(GradientNode):
    parameter: Weights
    dy: Value
    lifetime: Lifetime | None = Lifetime.CALL  # of the gradient buffer; None passes the gradient to the optimizer

    def bind_update_operands(self, emitter: Emitter) -> UpdateOperands:
        if self.lifetime is None:
            return UpdateOperands.for_optimizer(emitter, self.parameter)
        if self.previous:
            gradient = emitter.read(self.previous)
        else:
            owner = emitter.persistent.parameters[self.parameter.value].buffer
            name, kind = f"{owner.name}, gradient", BufferKind.WEIGHT_GRADIENT
            gradient = Pointer(Buffer(name, kind, owner.size, layer=owner.layer, lifetime=self.lifetime))
            if self.lifetime == Lifetime.CALL:
                emitter.call(clear_buffer, y=gradient, size=owner.size)
        emitter.bind(self.output, gradient)
        return UpdateOperands(gradient, gradient, gradient, emitter.state, ACCUMULATE_GRADIENT)


class BiasGradient(ParameterGradient):
    def lower(self, emitter: Emitter) -> None:
        operands, channels = self.bind_update_operands(emitter), self.parameter.value.size
        rows = emitter.rows * self.dy.size // channels
        emitter.call(update_bias, operands, dy=emitter.read(self.dy), rows=rows, channels=channels)


@dataclass(eq=False, kw_only=True)
class Update(Node):
    parameter: Weights
    gradient: Value

    def lower(self, emitter: Emitter) -> None:
        operands = UpdateOperands.for_optimizer(emitter, self.parameter)
        emitter.call(apply_gradient, operands, g=emitter.read(self.gradient), size=self.gradient.size)


class GradientBuilder:
    """Builds a backward graph in SSA form: each contribution to a gradient defines a new value."""

    def __init__(self, variables: set[Value], use_counts: Counter[Value], optimizations: MemoryOptimizations) -> None:
        """`variables` need a gradient. `use_counts` has the number of nodes that use each trainable tensor."""
        self.variables, self.remaining_uses, self.optimizations = variables, use_counts.copy(), optimizations
        self.gradients: dict[Value, Value] = {}
        self.nodes: list[Node] = []
        self.layer = ""

    def requires_gradient(self, value: Value) -> bool:
        return value in self.variables or value in self.remaining_uses

    def add_node(self, node_class: type[Node], **fields: Any) -> Value:
        self.nodes.append(node := node_class(layer=self.layer, **fields))
        return node.output

    def transform_gradient(self, dy: Value, node_class: type[GradientNode], **fields: Any) -> Value:
        """Adds a node that changes `dy` in place."""
        return self.add_node(node_class, output=dy.derive(dy.name), previous=dy, **fields)

    def accumulate_gradient(self, value: Value, node_class: type[GradientNode], **fields: Any) -> None:
        """Adds a node that contributes to the gradient of `value`, if that needs one."""
        if value in self.variables:
            output, previous = value.derive("input gradient"), self.gradients.get(value)
            self.gradients[value] = self.add_node(node_class, output=output, previous=previous, **fields)

    def propagate_gradient(self, dy: Value, span: Span) -> None:
        """Makes `dy` itself a contribution to the gradient of `span`."""
        if span.is_whole and span.value not in self.gradients and self.optimizations.aliases:
            self.gradients[span.value] = dy
        else:
            nest = LoopNest((span.start, 0), (Dim(span.size, (1, 1)),))
            self.accumulate_gradient(span.value, TransferGradient, dy=dy, nest=nest, is_partial=not span.is_whole)

    def accumulate_parameter_gradient(
        self, parameter: Weights | None, node_class: type[ParameterGradient], **fields: Any
    ) -> None:
        """Does nothing for a frozen parameter. Its last use is followed by its Update."""
        if parameter is None or (value := parameter.value) not in self.remaining_uses:
            return
        fields |= {"output": value.derive("gradient", FLOAT32), "previous": self.gradients.get(value)}
        self.gradients[value] = self.add_node(node_class, parameter=parameter, **fields)
        self.remaining_uses[value] -= 1
        if not self.remaining_uses[value]:
            self.add_node(Update, parameter=parameter, gradient=self.gradients[value])
