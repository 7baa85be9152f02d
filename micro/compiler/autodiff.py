"""The passes that attach the losses and build the backward graph."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from micro.compiler.ranges import insert_range_observers
from micro.compiler.unit import CompilationUnit, TrainingGraph
from micro.formats.data_metadata import read_data_metadata
from micro.ir.calls import FLOAT16
from micro.ir.emitter import Emitter
from micro.ir.gradients import ClampGradient, GradientBuilder
from micro.ir.network import NO_CLAMP, Node, Span, Value, remove_dead_nodes
from micro.kernels.elementwise import Operation
from micro.kernels.optimizers import check_overflow
from micro.ops.casts import Cast
from micro.ops.elementwise import Binary
from micro.ops.losses import create_losses
from micro.ops.parameterized import ParameterizedNode


@dataclass(eq=False, kw_only=True)
class CheckOverflow(Node):
    x: Span

    def lower(self, emitter: Emitter) -> None:
        x = emitter.read(self.x)
        size = (emitter.rows - 1) * x.buffer.row_stride + self.x.size
        emitter.call(check_overflow, counters=emitter.counters, x=x, size=size)


def attach_losses(unit: CompilationUnit) -> CompilationUnit:
    return unit.replace(losses=create_losses(unit, unit.info)) if unit.has_losses else unit


def standardize_gradients(unit: CompilationUnit) -> CompilationUnit:
    """For outputs that end in z * deviation + mean: z gets the gradient that standardized targets would give it.

    The loss stays in the targets' units, and the learning rate means what it does for any other model.
    """
    if not read_data_metadata(unit.model).scaled_outputs:
        return unit
    producers, replacements = unit.find_producers(), dict[Node, Node]()
    for loss in (loss for loss in unit.losses if not loss.info.is_classification):
        shift = producers.get(loss.x.value)
        scale = producers.get(shift.a) if isinstance(shift, Binary) else None
        if isinstance(scale, Binary) and scale.operation == Operation.MUL and scale.b.data is not None:
            factor = Value("gradient factor", scale.b.shape, scale.b.data ** (-1 if loss.info.name == "mse" else 0))
            replacements[scale] = scale.replace(gradient_factor=factor)
    return unit.replace(nodes=[replacements.get(node, node) for node in unit.nodes])


def differentiate(unit: CompilationUnit) -> CompilationUnit:
    """The forward pass leaves out a final softmax or sigmoid, since the losses take logits."""
    if not unit.trainable:
        return unit
    forward = remove_dead_nodes(unit.suffix, {loss.x.value for loss in unit.losses})
    optimizations = unit.options.optimizations
    variables = {node.output for node in forward if not (isinstance(node, Cast) and optimizations.pruned_backward)}
    variables.update(value for value in unit.boundary if not (value.is_quantized or optimizations.pruned_backward))
    parameters = (weights.value for node in forward for weights in node.constants)
    builder = GradientBuilder(variables, Counter(filter(unit.trainable.__contains__, parameters)), optimizations)
    forward = [node.prepare_training(builder) for node in forward]
    for loss in unit.losses:
        builder.nodes.append(loss)
        builder.propagate_gradient(loss.output, loss.x)
    loss_nodes, builder.nodes = builder.nodes, []
    for node in iterate_backward([node for node in forward if not isinstance(node, Cast)]):
        builder.layer, dy = node.layer, builder.gradients[node.output]
        if unit.activation_dtype == FLOAT16 and unit.is_trainable(node):
            # Finite float16 factors cannot overflow a float32 weight gradient, so it is enough to check them.
            builder.add_node(CheckOverflow, x=dy.to_span())
            if isinstance(node, ParameterizedNode) and node.weights.value in unit.trainable:
                builder.add_node(CheckOverflow, x=node.saved_input)
        if node.clamp != NO_CLAMP:
            dy = builder.transform_gradient(dy, ClampGradient, y=node.output, bounds=node.clamp.round_to(dy.dtype))
        node.differentiate(builder, dy)
    return unit.replace(training=TrainingGraph(insert_range_observers(forward), loss_nodes, builder.nodes, [], []))


def iterate_backward(nodes: list[Node]) -> Iterator[Node]:
    """Yields the reverse order, but among branches first the one that starts the smallest gradient.

    In a residual block that narrows the image, the large gradient of its input then appears as late as it can. The
    order fixes the order of sums, so it depends on the network alone.
    """
    positions = {node.output: position for position, node in enumerate(nodes)}
    sources = [positions.keys() & node.sources for node in nodes]
    pending_uses = Counter(chain.from_iterable(sources))
    ready = {position for value, position in positions.items() if value not in pending_uses}
    started: set[Value] = set()

    def compute_cost(position: int) -> tuple[int, int]:
        return sum([value.size for value in sources[position] - started]), -position

    while ready:
        ready.remove(position := min(ready, key=compute_cost))
        yield nodes[position]
        started |= sources[position]
        for value in sources[position]:
            pending_uses[value] -= 1
            if not pending_uses[value]:
                ready.add(positions[value])
