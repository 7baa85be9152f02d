"""Lowers a range of a node's output rows, as a smaller node of the same class. Each element's sum keeps its order."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from micro.ir.calls import MemoryOptimizations
from micro.ir.emitter import Emitter
from micro.ir.loop_nest import Dim, LoopNest
from micro.ir.network import Node, Span, Value
from micro.ir.row_slices import RowSlicer, Window
from micro.ops.activations import Softmax, Unary
from micro.ops.casts import Cast
from micro.ops.convolution import ConvolutionBase
from micro.ops.dense import Dense
from micro.ops.elementwise import Binary
from micro.ops.pooled_convolution import PooledConvolution
from micro.ops.pooling import MaxPool
from micro.ops.strided_sum import StridedSum
from micro.ops.windows import Axis


@dataclass(eq=False, kw_only=True)
class NodeSlicer(RowSlicer):
    node: Node

    def slice_fields(self, rows: range) -> dict[str, Any]:
        """Returns the node's fields that differ for `rows`, except for `output`."""
        raise NotImplementedError

    def lower_rows(self, emitter: Emitter, rows: range) -> None:
        output = replace(self.node.output, shape=(len(rows), self.row_size))
        emitter.bind(output, emitter.read(self.node.output).plus(rows.start * self.row_size))
        emitter.lower_nodes([self.node.replace(output=output, **self.slice_fields(rows))])


@dataclass(eq=False, kw_only=True)
class SpanSlicer(NodeSlicer):
    """For a node that maps each run of `x` to one output row."""

    x: Span

    def slice_fields(self, rows: range) -> dict[str, Any]:
        stride, start, stop = self.windows[self.x.value]
        return {"x": Span(self.x.value, rows.start * stride + start, (len(rows) - 1) * stride + stop - start)}


@dataclass(eq=False, kw_only=True)
class PooledConvolutionSlicer(SpanSlicer):
    pool: MaxPool
    axis_name: str

    def slice_fields(self, rows: range) -> dict[str, Any]:
        axis = getattr(self.pool, self.axis_name)._replace(outputs=len(rows))
        return super().slice_fields(rows) | {"pool": self.pool.replace(**{self.axis_name: axis})}


@dataclass(eq=False, kw_only=True)
class AxisSlicer(NodeSlicer):
    """For a convolution or a max pool."""

    x: Span
    axis: Axis
    axis_name: str

    def slice_axis(self, rows: range) -> tuple[int, Axis]:
        """Returns the first input row that `rows` read, and their axis."""
        axis = self.axis
        start, stop = axis.get_input_index(rows.start, 0), axis.get_input_index(rows[-1], axis.taps - 1) + 1
        first = max(0, start)
        return first, axis._replace(inputs=min(stop, axis.inputs) - first, outputs=len(rows), before=first - start)

    def get_signature(self, rows: range) -> Hashable:
        return self.slice_axis(rows)[1]

    def slice_fields(self, rows: range) -> dict[str, Any]:
        (first, axis), input_row_size = self.slice_axis(rows), self.x.size // self.axis.inputs
        x = Span(self.x.value, self.x.start + first * input_row_size, axis.inputs * input_row_size)
        return {"x": x, self.axis_name: axis}


@dataclass(eq=False, kw_only=True)
class NestSlicer(NodeSlicer):
    """For a `Binary` or a `StridedSum`. The outermost loop of each nest runs over output rows."""

    nests: list[LoopNest]

    def intersect_rows(self, nest: LoopNest, rows: range) -> range:
        first = nest.starts[0] // self.row_size
        return range(max(first, rows.start), min(first + nest.dims[0].length, rows.stop))

    def get_signature(self, rows: range) -> Hashable:
        parts = (self.intersect_rows(nest, rows) for nest in self.nests)
        return tuple(range(part.start - rows.start, part.stop - rows.start) for part in parts)

    def slice_nest(self, nest: LoopNest, rows: range) -> LoopNest:
        part, (outer, *inner) = self.intersect_rows(nest, rows), nest.dims
        skipped = part.start - nest.starts[0] // self.row_size
        y, *others = (start + skipped * stride for start, stride in zip(nest.starts, outer.strides))
        return LoopNest((y - rows.start * self.row_size, *others), (Dim(len(part), outer.strides), *inner)).merged()

    def slice_fields(self, rows: range) -> dict[str, Any]:
        if not isinstance(self.node, StridedSum):
            return {"nest": self.slice_nest(self.nests[0], rows)}
        terms = (pair for pair in zip(self.node.terms, self.nests) if self.intersect_rows(pair[1], rows))
        return {"terms": [term._replace(nest=self.slice_nest(nest, rows)) for term, nest in terms]}


def create_row_slicer(node: Node, optimizations: MemoryOptimizations) -> RowSlicer | None:
    """Returns None if the node's output rows do not read the sources in order."""
    match node:
        case ConvolutionBase() | MaxPool():
            return create_axis_slicer(node)
        case PooledConvolution() if optimizations.fused_pooling:
            return create_pooled_convolution_slicer(node)
        case Dense():
            return create_span_slicer(node, node.x, node.inputs, node.channels)
        case Softmax():
            return create_span_slicer(node, node.x, node.classes, node.classes)
        case Unary() | Cast():
            return create_span_slicer(node, node.x, 1, 1)
        case Binary():
            return create_nest_slicer(node, [(node.nest, (node.a, node.b))])
        case StridedSum():
            return create_nest_slicer(node, [(term.nest, (term.source,)) for term in node.terms])
    return None


def create_span_slicer(node: Node, x: Span, input_size: int, row_size: int) -> RowSlicer:
    windows = {x.value: Window(input_size, x.start, x.start + input_size)}
    return SpanSlicer(node=node, x=x, row_count=node.output.size // row_size, row_size=row_size, windows=windows)


def select_axis(vertical: Axis) -> str:
    """A Conv1D is a convolution of height 1, so its rows are time steps."""
    return "horizontal" if vertical.inputs == vertical.outputs == 1 else "vertical"


def create_axis_slicer(node: ConvolutionBase | MaxPool) -> RowSlicer | None:
    axis: Axis = getattr(node, axis_name := select_axis(node.vertical))
    input_row_size, extent = node.x.size // axis.inputs, (axis.taps - 1) * axis.dilation + 1
    if max(axis.before, axis.after) >= extent:  # Some output row reads only padding.
        return None
    start = node.x.start - axis.before * input_row_size
    return AxisSlicer(
        node=node, x=node.x, axis=axis, axis_name=axis_name, row_count=axis.outputs, has_spatial_rows=True,
        row_size=node.output.size // axis.outputs,
        windows={node.x.value: Window(axis.stride * input_row_size, start, start + extent * input_row_size)},
    )  # fmt: skip


def create_pooled_convolution_slicer(node: PooledConvolution) -> RowSlicer:
    axis_name = select_axis(node.vertical)
    axis, pool_axis = getattr(node, axis_name), getattr(node.pool, axis_name)
    input_row_size, extent = node.x.size // axis.inputs, (pool_axis.taps - 1) * axis.stride + axis.taps
    stride = pool_axis.stride * axis.stride * input_row_size
    return PooledConvolutionSlicer(
        node=node, x=node.x, pool=node.pool, axis_name=axis_name, row_count=pool_axis.outputs, has_spatial_rows=True,
        row_size=node.output.size // pool_axis.outputs,
        windows={node.x.value: Window(stride, node.x.start, node.x.start + extent * input_row_size)},
    )  # fmt: skip


def find_offset_range(nest: LoopNest, operand: int) -> range:
    """The elements of `operand` that the first iteration of the outermost loop spans."""
    moves = [(length - 1) * strides[operand] for length, strides in nest.dims[1:]]
    start = nest.starts[operand]
    return range(start + sum(min(0, move) for move in moves), start + sum(max(0, move) for move in moves) + 1)


def hoist_row_loop(nest: LoopNest, row_size: int) -> LoopNest | None:
    """Returns the nest with an outermost loop over output rows, which has length 1 if it stays in one row."""
    outer, inner = Dim(1, (0,) * len(nest.starts)), list(nest.dims)
    for index, (length, strides) in enumerate(nest.dims):
        if 0 < strides[0] <= row_size < strides[0] * length:
            count = row_size // strides[0]
            if row_size % strides[0] or length % count:
                return None
            outer = Dim(length // count, tuple(count * stride for stride in strides))
            inner[index] = Dim(count, strides)
            break
    hoisted = LoopNest(nest.starts, (outer, *inner))
    written = find_offset_range(hoisted, 0)
    return hoisted if written.start // row_size == written[-1] // row_size else None


def create_nest_slicer(node: Node, terms: list[tuple[LoopNest, tuple[Value, ...]]]) -> RowSlicer | None:
    merged = [nest.merged() for nest, _ in terms]
    row_size = max((dim.strides[0] for nest in merged for dim in nest.dims), default=0)
    if row_size < 1 or node.output.size % row_size:
        return None
    nests = [hoisted for nest in merged if (hoisted := hoist_row_loop(nest, row_size))]
    if len(nests) < len(terms):
        return None
    uses: dict[Value, list[tuple[LoopNest, int]]] = {}
    for nest, (_, sources) in zip(nests, terms):
        for operand, source in enumerate(sources, 1):
            uses.setdefault(source, []).append((nest, operand))
    windows = {}
    for source, source_uses in uses.items():
        strides = {nest.dims[0].strides[operand] for nest, operand in source_uses if nest.dims[0].length > 1}
        if len(strides) == 1 and (stride := strides.pop()) > 0 and source.data is None:
            spans = [(find_offset_range(nest, k), nest.starts[0] // row_size * stride) for nest, k in source_uses]
            starts, stops = zip(*((span.start - offset, span.stop - offset) for span, offset in spans))
            windows[source] = Window(stride, min(starts), max(stops))
    row_count = node.output.size // row_size
    return NestSlicer(node=node, nests=nests, row_count=row_count, row_size=row_size, windows=windows)
