"""Global pools, means and dense layers that consume their input a few rows at a time.

Each replaces the first call of the node's whole-map lowering, and takes its constants from that call.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from micro.ir.calls import FLOAT32, WORD, Buffer, BufferKind, Call, Pointer
from micro.ir.emitter import Emitter
from micro.ir.loop_nest import Dim
from micro.ir.network import Node, Span
from micro.ir.row_slices import RowSlicer, Window
from micro.kernels import streaming
from micro.kernels.activations import clamp_values
from micro.kernels.dense import multiply_dense_row
from micro.kernels.elementwise import sum_strided
from micro.kernels.int8_convolution import multiply_dense_int8
from micro.kernels.int8_elementwise import reduce_int8
from micro.kernels.pooling import compute_max_pool
from micro.ops.dense import Dense
from micro.ops.pooling import MaxPool
from micro.ops.strided_sum import StridedSum

INT8_GROUP_SIZE = 4  # inputs whose int8 weights are packed together
RESCALING = ("reduction", "initial_value", "multiplier", "multiplier_low", "shift", "zero_point", "low", "high")


@dataclass(eq=False, kw_only=True)
class ReductionSlicer(RowSlicer):
    node: Node
    x: Span
    calls: list[Call]  # the whole-map call, and the node's clamp if that is separate
    partials: Pointer

    def get_signature(self, rows: range) -> Hashable:
        return rows.start == 0, rows.stop == self.row_count

    def lower_rows(self, emitter: Emitter, rows: range) -> None:
        (call, *clamps), stride = self.calls, self.windows[self.x.value].stride
        kernel, whole, channels = call.contract.function, call.named_arguments, self.node.output.size
        x, is_last = emitter.read(self.x).plus(rows.start * stride), rows.stop == self.row_count
        common: dict[str, Any] = {"y": whole["y"], "partials": self.partials, "x": x, "channels": channels}
        common |= {"count": len(rows), "is_first": rows.start == 0, "is_last": is_last}
        if kernel is multiply_dense_int8:
            self.lower_dense_int8(emitter, rows, x)
        elif kernel is multiply_dense_row:
            operands = {"w": whole["w"].plus(rows.start * channels)} | {key: whole[key] for key in ("b", "low", "high")}
            emitter.call(streaming.accumulate_dense, **common, **operands)
        elif kernel is reduce_int8:
            emitter.call(streaming.accumulate_reduction_int8, **common, **{key: whole[key] for key in RESCALING})
        else:
            is_max = kernel is compute_max_pool
            emitter.call(streaming.accumulate_reduction, **common, is_max=is_max, scale=whole.get("scale", 1.0))
        for clamp in clamps if is_last else ():
            emitter.call(clamp_values, **clamp.named_arguments)

    def lower_dense_int8(self, emitter: Emitter, rows: range, x: Pointer) -> None:
        whole, start, channels = self.calls[0].named_arguments, rows.start * INT8_GROUP_SIZE, self.node.output.size
        operands = {"x": x, "w": whole["w"].plus(start * channels), "b": self.partials if start else whole["b"]}
        operands["depth"] = min(rows.stop * INT8_GROUP_SIZE, self.x.size) - start
        if rows.stop == self.row_count:
            emitter.call(multiply_dense_int8, **whole | operands)
        else:
            emitter.call(streaming.accumulate_dense_int8, partials=self.partials, channels=channels, **operands)


def find_reduced_span(node: Node) -> tuple[Span, int] | None:
    """If every output element reduces all rows of a span in order, returns the span and its row size."""
    channels = node.output.size
    match node:
        case Dense() if node.positions == 1:
            return node.x, INT8_GROUP_SIZE if node.output.is_quantized else 1
        case MaxPool() if all(
            axis.outputs == 1 and axis.taps - axis.before >= axis.inputs for axis in (node.vertical, node.horizontal)
        ):
            return node.x, channels
        case StridedSum(terms=[(source, nest, _)]):
            kept, reduced = nest.split(0)
            is_global = [dim.strides for dim in reduced.dims] == [(0, channels)] and nest.starts[0] == 0
            if is_global and kept.dims == (Dim(channels, (1, 1)),) * (channels > 1):
                return Span(source, nest.starts[1], nest.size), channels
    return None


def create_reduction_slicer(node: Node, calls: list[Call]) -> RowSlicer | None:
    kernels = (multiply_dense_int8, multiply_dense_row, reduce_int8, sum_strided, compute_max_pool)
    is_one_call = calls[0].contract.function in kernels and all(c.contract.function is clamp_values for c in calls[1:])
    if not (is_one_call and (found := find_reduced_span(node))):
        return None
    (x, stride), dtype = found, np.dtype(np.int32) if node.output.is_quantized else FLOAT32
    name, size = f"{node.layer}: partial results", WORD * node.output.size
    partials = Pointer(Buffer(name, BufferKind.SCRATCH, size, dtype, layer=node.layer))
    return ReductionSlicer(
        node=node, x=x, calls=calls, partials=partials, row_count=-(-x.size // stride), row_size=0,
        windows={x.value: Window(stride, x.start, x.start + stride)}, state_bytes=size,
    )  # fmt: skip
