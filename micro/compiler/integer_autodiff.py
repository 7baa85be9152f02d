"""The pass that builds the backward graph of integer training, with its updates."""

from collections import Counter

from micro.compiler.autodiff import iterate_backward
from micro.compiler.unit import CompilationUnit, TrainingGraph
from micro.ir.calls import UINT8
from micro.ir.gradients import GradientBuilder
from micro.ir.loop_nest import Dim, LoopNest
from micro.ir.network import NO_CLAMP, Node, Span, Value, Weights, remove_dead_nodes
from micro.kernels.elementwise import Operation
from micro.ops import integer_nodes as nodes
from micro.ops.activations import ClampOnly
from micro.ops.elementwise import A, B, Binary, Y
from micro.ops.integer_layers import IntegerInputGradient, IntegerLayer, IntegerParameterGradient, IntegerUpdate
from micro.ops.partial_layers import slice_channels
from micro.ops.pooling import MaxPool
from micro.ops.strided_sum import StridedSum, StridedTerm


class IntegerGradientBuilder(GradientBuilder):
    """Each contribution to a gradient has its own buffer and exponent, and `AddGradients` joins two of them."""

    def __init__(self, unit: CompilationUnit, variables: set[Value]) -> None:
        super().__init__(variables, Counter(), unit.options.optimizations)
        self.unit, self.forward, self.deferred = unit, list[Node](), list[Node]()
        self.masks: dict[Value, Value] = {}  # by the node's output, as the next
        self.saved_inputs: dict[Value, Span] = {}

    def add_forward_node(self, node: Node) -> Node:
        """Appends the node's training form, which it returns, and the nodes that save what its gradient needs."""
        if isinstance(node, MaxPool):
            node = nodes.IntegerMaxPool(**vars(node)).prepare_training(self)
        elif isinstance(node, IntegerLayer):
            layer = node.shared.node
            self.saved_inputs[node.output] = node.x
            if layer.trained_channels:
                self.forward.append(copy := slice_channels(layer, 0, layer.trained_channels))
                self.saved_inputs[node.output] = copy.output.to_span()
            node = node.prepare_training(self) if node.window_size > 1 else node
        self.forward.append(node)
        scale = self.unit.activation_scales[node.output]
        check = {"y": node.output, "scale": scale, "bounds": nodes.get_clamp_bounds(node), "layer": node.layer}
        is_copy = isinstance(node, MaxPool) or (isinstance(node, StridedSum) and node.is_quantized_copy)
        if scale.group is not None and not is_copy:
            self.forward.append(nodes.DetectSaturation(**check))  # type: ignore[arg-type]
        # A gradient that pushes a saturated value further is harmless only if the scale then doubles.
        if node.clamp != NO_CLAMP or (scale.group is None and not is_copy):
            mask = self.masks[node.output] = Value("ReLU mask", ((node.output.size + 7) // 8,), dtype=UINT8)
            self.forward.append(nodes.RangeMask(output=mask, **check))  # type: ignore[arg-type]
        return node

    def add_contribution(self, gradient: Value, value: Value) -> None:
        if earlier := self.gradients.get(value):
            gradient = self.add_node(
                nodes.AddGradients, output=nodes.create_gradient(value.size), a=earlier, b=gradient
            )
        self.gradients[value] = gradient

    def add_transfer(self, dy: Value, terms: list[StridedTerm]) -> None:
        for value in dict.fromkeys(term.source for term in terms if term.source in self.variables):
            own, gradient = [term for term in terms if term.source is value], dy
            if not (
                len(own) == 1 == own[0].scale
                and own[0].nest.is_flat()
                and own[0].nest.size == value.size == dy.size - 1
            ):
                output = nodes.create_gradient(value.size)
                gradient = self.add_node(nodes.IntegerTransferGradient, output=output, dy=dy, terms=own)
            self.add_contribution(gradient, value)

    def propagate_gradient(self, dy: Value, span: Span) -> None:
        self.add_transfer(dy, [StridedTerm(span.value, LoopNest((0, span.start), (Dim(span.size, (1, 1)),)))])

    def add_parameter_gradient(self, layer: IntegerLayer, parameter: Weights, name: str, **operands: object) -> None:
        output, batch_size = Value(name, (parameter.value.size + 1,)), self.unit.info.batch_size
        self.add_node(IntegerParameterGradient, output=output, shared=layer.shared, batch_size=batch_size, **operands)
        if batch_size > 1:
            update = IntegerUpdate(parameter=parameter, gradient=output, shared=layer.shared, layer=layer.layer)
            self.deferred.append(update)

    def differentiate_layer(self, node: IntegerLayer, dy: Value) -> None:
        """The input gradient comes first, since it needs the old weights."""
        shared, has_input_gradient = node.shared, node.x.value in self.variables
        argmax = node.unpack_argmax(self) if node.argmax and (has_input_gradient or shared.trains_weights) else None
        dx = nodes.create_gradient(node.x.size)
        if has_input_gradient:
            self.add_node(IntegerInputGradient, output=dx, shared=shared, dy=dy, argmax=argmax)
        if shared.trains_weights:
            x = self.saved_inputs[node.output]
            self.add_parameter_gradient(node, shared.node.weights, "weights, gradient", dy=dy, x=x, argmax=argmax)
        if shared.node.bias and shared.trains_bias:
            self.add_parameter_gradient(node, shared.node.bias, "bias, gradient", dy=dy)
        self.propagate_gradient(dx, node.x)

    def differentiate_node(self, node: Node) -> None:
        self.layer, dy = node.layer, self.gradients[node.output]
        if mask := self.masks.get(node.output):
            dy = self.transform_gradient(dy, nodes.MaskGradient, mask=mask)
        match node:
            case IntegerLayer():
                self.differentiate_layer(node, dy)
            case nodes.IntegerMaxPool():
                operands = {"pool": node, "dy": dy, "argmax": node.unpack_argmax(self)}
                dx = self.add_node(nodes.IntegerMaxPoolGradient, output=nodes.create_gradient(node.x.size), **operands)
                self.propagate_gradient(dx, node.x)
            case StridedSum():
                self.add_transfer(dy, node.terms)
            case Binary():
                sign = -1 if node.operation == Operation.SUB else 1
                self.add_transfer(dy, [StridedTerm(node.a, node.nest.select(Y, A))])
                self.add_transfer(dy, [StridedTerm(node.b, node.nest.select(Y, B), sign)])
            case _:
                assert isinstance(node, ClampOnly)
                self.propagate_gradient(dy, node.x)


def differentiate_integer(unit: CompilationUnit) -> CompilationUnit:
    """A batch runs a sample at a time, into int32 accumulators. At batch size 1 each gradient is applied at once."""
    body = remove_dead_nodes(unit.suffix, {loss.x.value for loss in unit.losses})
    builder = IntegerGradientBuilder(unit, {node.output for node in body})
    body = list(map(builder.add_forward_node, body))
    for loss in unit.losses:
        builder.nodes.append(loss)
        builder.propagate_gradient(loss.output, loss.x)
    loss_nodes, builder.nodes = builder.nodes, []
    for node in iterate_backward(body):
        builder.differentiate_node(node)
    if unit.integer_state and unit.integer_state.scale_groups:
        builder.nodes.append(nodes.WidenActivations(group_count=len(unit.integer_state.scale_groups)))
    return unit.replace(training=TrainingGraph(builder.forward, loss_nodes, builder.nodes, [], builder.deferred))
