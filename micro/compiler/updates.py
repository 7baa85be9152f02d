"""The passes that decide how each gradient reaches the optimizer. Every choice gives the same bits.

in place   The whole batch is available, so each tile of the gradient goes straight to the optimizer.
factors    A dense layer keeps its inputs and output gradients for the batch, and multiplies them in the update.
buffer     The gradient is summed into a buffer of its own.
"""

from collections import Counter
from dataclasses import dataclass

from micro.compiler.autodiff import CheckOverflow
from micro.compiler.unit import BatchMode, CompilationUnit, TrainingGraph
from micro.ir.calls import FLOAT16, WORD, BufferKind, Lifetime
from micro.ir.emitter import Emitter
from micro.ir.gradients import BiasGradient, CopyGradient, GradientNode, ParameterGradient, Update, UpdateOperands
from micro.ir.network import NO_VALUE, Node, Span, Value, remove_dead_nodes
from micro.kernels.convolution import update_bias
from micro.kernels.samples import pad_partial_batch, write_row
from micro.kernels.state import CounterIndex as CounterIndex
from micro.ops.casts import Cast
from micro.ops.dense import Dense, DenseBackward
from micro.ops.parameterized import InputGradient, WeightGradient

MIN_FUSED_OUTPUTS = 48  # With fewer, adding up a row's partial sums costs more than a second pass over the weights.


@dataclass(eq=False, kw_only=True)
class SaveFactor(Node):
    """Writes one sample's row of a table for the batch."""

    x: Span

    def lower(self, emitter: Emitter) -> None:
        rows, size = self.output.shape
        table = emitter.allocate(self.output.name, BufferKind.FACTOR, size, self.output.dtype, rows, Lifetime.BATCH)
        operands = {"x": emitter.read(self.x), "index": emitter.counters.plus(CounterIndex.PENDING_COUNT)}
        size = table.buffer.size // rows
        emitter.call(write_row, table=emitter.bind(self.output, table), rows=rows, size=size, **operands)


@dataclass(eq=False, kw_only=True)
class UpdateFromFactors(Node):
    forward: Dense
    x: Value
    dy: Value

    def lower(self, emitter: Emitter) -> None:
        x, dy, dense, rows = emitter.read(self.x), emitter.read(self.dy), self.forward, self.x.shape[0]
        for table in (x, dy):
            size = table.buffer.size // rows
            emitter.call(pad_partial_batch, table=table, counters=emitter.counters, rows=rows, size=size, repeat=False)
        dense.emit_outer_products(emitter, UpdateOperands.for_optimizer(emitter, dense.weights), x, dy, rows)
        if self.bias:
            destination = UpdateOperands.for_optimizer(emitter, self.bias)
            emitter.call(update_bias, destination, dy=dy, rows=rows * dense.positions, channels=dense.channels)


class UpdatePlacer:
    def __init__(self, unit: CompilationUnit, graph: TrainingGraph) -> None:
        self.unit, self.batch_size, self.is_whole_batch = unit, unit.info.batch_size, unit.mode == BatchMode.WHOLE_BATCH
        self.producers = {node.output: node for node in graph.forward if not isinstance(node, Cast)}
        self.use_counts = Counter(weights.value for node in graph.forward for weights in node.constants)
        self.lifetime = Lifetime.CALL if self.is_whole_batch else Lifetime.ALWAYS
        self.backward: list[Node] = []
        self.deferred: list[Node] = []
        self.updated: set[Value] = set()  # parameters that need no Update node

    def can_skip_buffer(self, parameter: Value) -> bool:
        return self.use_counts[parameter] == 1 and self.unit.options.optimizations.no_gradient_buffers

    def add_node(self, node: Node) -> None:
        if isinstance(node, BiasGradient | Update) and node.parameter.value in self.updated:
            return
        if isinstance(node, WeightGradient):
            last = self.backward[-1] if self.backward else None
            input_gradient = last if isinstance(last, InputGradient) and last.forward is node.forward else None
            start = len(self.backward) - bool(input_gradient)
            self.backward[start:] = self.place_weight_gradient(node, input_gradient)
        elif isinstance(node, BiasGradient):
            is_in_place = self.is_whole_batch and self.can_skip_buffer(node.parameter.value)
            self.backward.append(node.replace(lifetime=None if is_in_place else self.lifetime))
            self.updated.update([node.parameter.value] * is_in_place)
        elif isinstance(node, Update) and not self.is_whole_batch:
            self.deferred.append(node)
        elif not (isinstance(node, CheckOverflow) and self.is_whole_batch):
            self.backward.append(node)

    def place_weight_gradient(self, node: WeightGradient, input_gradient: InputGradient | None) -> list[Node]:
        """Returns the nodes that replace both."""
        layer, weights, rest = node.forward, node.parameter.value, [input_gradient] if input_gradient else []
        if isinstance(layer, Dense) and self.prefers_factors(layer):
            return [*self.save_factors(layer, node), *rest]
        optimizer = self.unit.info.optimizer
        # This shortcut changes the bits, so memory must not decide it.
        is_single_use = self.batch_size == self.use_counts[weights] == 1
        is_plain_sgd = is_single_use and optimizer.name == "sgd" and not optimizer.momentum
        folds_rate = is_plain_sgd and self.is_whole_batch and isinstance(layer, Dense) and layer.positions == 1
        if not folds_rate and not self.prefers_in_place(node, input_gradient):
            return [node.replace(lifetime=self.lifetime), *rest]  # With x dead, its gradient can overwrite it.
        self.updated.add(weights)
        producer = self.producers.get(node.x.value)
        can_fuse = folds_rate and layer.channels >= MIN_FUSED_OUTPUTS and node.dy.dtype != FLOAT16
        if can_fuse and input_gradient and producer:
            assert isinstance(layer, Dense)
            include_zeros = producer.clamp.low != 0
            fused = DenseBackward(forward=layer, x=node.x, dy=node.dy, include_zeros=include_zeros, is_partial=True)
            return [fused.replace(output=input_gradient.output, previous=input_gradient.previous, layer=node.layer)]
        return [*rest, node.replace(lifetime=None, folds_rate=folds_rate)]  # The input gradient needs the old weights.

    def prefers_in_place(self, node: WeightGradient, input_gradient: InputGradient | None) -> bool:
        """In place, x and its gradient are live together. That can cost more than a gradient buffer and a mask."""
        if not (self.is_whole_batch and self.can_skip_buffer(node.parameter.value)):
            return False
        x_size = self.batch_size * node.x.value.size
        could_free_x = input_gradient and not input_gradient.previous and node.x.is_whole
        return not could_free_x or x_size * node.dy.dtype.itemsize <= node.parameter.value.size * WORD + x_size // 8

    def prefers_factors(self, layer: Dense) -> bool:
        is_bias_shared = layer.bias and self.use_counts[layer.bias.value] > 1
        if self.unit.mode != BatchMode.PER_SAMPLE or not self.can_skip_buffer(layer.weights.value) or is_bias_shared:
            return False
        factor_bytes = self.batch_size * (layer.x.size + layer.output.size) * layer.output.dtype.itemsize
        return factor_bytes < sum(weights.value.size for weights in layer.constants) * WORD

    def save_factors(self, layer: Dense, node: WeightGradient) -> list[Node]:
        x, dy = (
            SaveFactor(output=Value(name, (self.batch_size, span.size), dtype=node.dy.dtype), x=span, layer=node.layer)
            for name, span in (("the batch's inputs", node.x), ("the batch's output gradients", node.dy.to_span()))
        )
        bias = layer.bias if layer.bias and layer.bias.value in self.unit.trainable else None
        self.deferred.append(UpdateFromFactors(forward=layer, x=x.output, dy=dy.output, bias=bias))
        self.updated.update(weights.value for weights in layer.constants)
        return [x, dy]


def place_updates(unit: CompilationUnit) -> CompilationUnit:
    if not (graph := unit.training):
        return unit
    placer, check = UpdatePlacer(unit, graph), []
    for node in graph.backward:
        placer.add_node(node)
    if placer.is_whole_batch and unit.activation_dtype == FLOAT16:  # No weight may change if any gradient overflows.
        without_updates = [node for node in graph.backward if not isinstance(node, ParameterGradient | Update)]
        check = remove_dead_nodes(without_updates, {NO_VALUE})
    deferred = sorted(placer.deferred, key=lambda node: isinstance(node, Update))
    return unit.replace(training=graph._replace(backward=placer.backward, overflow_check=check, deferred=deferred))


def insert_gradient_copies(unit: CompilationUnit) -> CompilationUnit:
    """A node takes over the buffer of `previous`, so it gets a copy if anything else still reads that value."""

    def insert_copies(nodes: list[Node]) -> list[Node]:
        live, result = set[Value](), list[Node]()
        for node in reversed(nodes):
            sources, previous = node.sources, node.previous if isinstance(node, GradientNode) else None
            if previous and (previous in live or sources.count(previous) > 1):
                copy = CopyGradient(output=previous.derive("input gradient"), dy=previous, layer=node.layer)
                result += [node.replace(previous=copy.output), copy]
            else:
                result.append(node)
            live.update(sources)
        return result[::-1]

    if not (graph := unit.training):
        return unit
    backward, check = insert_copies(graph.backward), insert_copies(graph.overflow_check)
    return unit.replace(training=graph._replace(backward=backward, overflow_check=check))
