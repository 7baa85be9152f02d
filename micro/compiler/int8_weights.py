"""The pass that keeps frozen weights as int8 in flash, although their layer follows a trained one and runs in float.

A dense layer on one sample dequantizes as it reads. Other layers dequantize the weights of a few result channels at a
time into a scratch buffer, and reuse them at every position. Every sum keeps its order, so the bits do not change.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from micro.graph.model import Array
from micro.ir.calls import WORD, Argument, Buffer, BufferKind, Call, CallGroup, Pointer, count_table_bytes, create_call
from micro.ir.lowered_program import LoweredProgram
from micro.ir.network import Weights
from micro.kernels.int8_operands import (
    WEIGHT_ZERO_POINT,
    backprop_row_int8_weights,
    dequantize_slice,
    multiply_row_int8_weights,
)
from micro.ops.parameterized import is_symmetric
from micro.ops.quantized import get_stored_integers

ROW_KERNELS: dict[str, Callable[..., None]] = {
    "multiply_dense_row": multiply_row_int8_weights,
    "backprop_dense_row": backprop_row_int8_weights,
}
OUTPUT_COUNTS = {  # for each supported kernel, the parameter that gives the layer's output channels
    **dict.fromkeys(ROW_KERNELS, "outputs"),
    "convolve": "channels",
    "convolve_depthwise": "channels",
    "convolve_transposed_weights": "depth",
}
MIN_SAVED_BYTES = 512  # about the code of one kernel
MIN_SCRATCH_BYTES = 2048
SCRATCH_RATIO = 16  # of the layer's input and output to the scratch buffer, above MIN_SCRATCH_BYTES
SLICE_WIDTHS = (64, 32, 16, 8, 4)  # channels
LOOP_COPIES = 3  # of one slice's rows in the table: a loop's body, its changes, and a remainder


class Int8Matrix(NamedTuple):
    levels: Pointer  # [rows][columns], where a column is an output channel
    scales: Pointer
    rows: int
    columns: int


def find_exact_levels(weights: Weights, columns: int) -> tuple[Array, Array] | None:
    """Returns the stored integers and a scale for each column, if their products are exactly the float weights."""
    tensor = weights.value.tensor
    if not (tensor and tensor.quantization and is_symmetric(tensor, "int8")) or weights.value.size % columns:
        return None
    scales, levels = tensor.quantization.scale.astype(np.float32), get_stored_integers(weights).reshape(-1, columns)
    indices = np.unravel_index(weights.layout.indices()[:columns], tensor.shape)
    scales = scales[indices[tensor.quantization.axis]] if scales.size > 1 else np.resize(scales, columns)
    return (levels, scales) if (levels * scales).tobytes() == weights.to_array().tobytes() else None


def get_weight_buffer(call: Call) -> Buffer | None:
    return call.named_arguments["w"].buffer if call.contract.name in OUTPUT_COUNTS else None


def iterate_slices(calls: list[Call], matrix: Int8Matrix) -> Iterator[list[Call]]:
    """`calls` are the tiles of one layer. Yields the calls for each slice of their result channels."""
    first, (levels, scales, rows, columns) = calls[0].named_arguments, matrix
    if kernel := ROW_KERNELS.get(calls[0].contract.name):
        yield [create_call(kernel, **call.named_arguments | {"w": levels, "scales": scales}) for call in calls]
        return
    channels, is_transposed = first["channels"], "w_stride_c" in first
    channel_size, layer = rows * columns // channels, first["w"].buffer.layer
    limit = max(MIN_SCRATCH_BYTES, (first["x"].buffer.size + first["y"].buffer.size) // SCRATCH_RATIO)
    step = min(channels, next((n for n in SLICE_WIDTHS if n * channel_size * WORD <= limit), SLICE_WIDTHS[-1]))
    name = f"{layer}: slice of dequantized weights"
    scratch = Pointer(Buffer(name, BufferKind.SCRATCH, step * channel_size * WORD, layer=layer))
    moving = {"y", "b", "x"} if calls[0].contract.name == "convolve_depthwise" else {"y", "b"}
    for start in range(0, channels, step):
        count = min(step, channels - start)
        source: dict[str, Argument]
        if is_transposed:  # The result channels are the layer's inputs: rows of the matrix, for each tap.
            source = {"x": levels.plus(start * columns), "scales": scales, "channels": columns, "width": count}
            source |= {"height": rows // channels, "x_stride_h": channels * columns}
        else:
            source = {"x": levels.plus(start), "scales": scales.plus(start), "channels": count, "width": rows}
            source |= {"height": 1, "x_stride_h": 0}
        parts = [create_call(dequantize_slice, y=scratch, zero_point=WEIGHT_ZERO_POINT, x_stride_w=columns, **source)]
        for call in calls:
            a = call.named_arguments
            changes = {name: a[name].plus(start) for name in moving & a.keys()}
            changes |= {name: a[name] * count // channels for name in ("w_stride_kh", "w_stride_kw")}
            w = Pointer(scratch.buffer, a["w"].offset * count // channels)
            parts.append(call.replace_arguments(w=w, channels=count, **changes))
        yield parts


def rewrite_groups(
    lowered: LoweredProgram, weights: Weights, buffer: Buffer, groups: list[CallGroup]
) -> dict[CallGroup, CallGroup]:
    """Returns a replacement for each group, or none if that saves less flash than it takes in table and scratch."""
    readers = [call for group in groups for call in group.calls if any(p.buffer is buffer for _, p in call.pointers())]
    if any(get_weight_buffer(call) is not buffer for call in readers):
        return {}
    columns, *others = {call.named_arguments[OUTPUT_COUNTS[call.contract.name]] for call in readers}
    if others or not (exact := find_exact_levels(weights, columns)):
        return {}
    arrays = (exact[0].astype(np.int16) + WEIGHT_ZERO_POINT).astype(np.uint8), exact[1]
    levels, scales = constants = [lowered.persistent.add_constant(array) for array in arrays]
    for constant in constants:
        constant.layer = constant.layer or buffer.layer
    matrix = Int8Matrix(Pointer(levels), Pointer(scales), len(exact[0]), columns)
    saved_bytes, scratch_bytes, replacements = buffer.size - levels.size - scales.size, 0, {}
    for group in groups:
        calls: list[Call] = []
        for used, run in groupby(group.calls, get_weight_buffer):
            tiles = list(run)
            slices = list(iterate_slices(tiles, matrix)) if used is buffer else [tiles]
            calls += (call for parts in slices for call in parts)
            saved_bytes -= min(len(slices), LOOP_COPIES) * count_table_bytes(slices[0]) - count_table_bytes(tiles)
        replacements[group] = replacement = CallGroup(calls, group.is_pure, group.phase)
        scratch_bytes = max(scratch_bytes, sum(each.size for each in set(replacement.buffers) - set(group.buffers)))
    return replacements if saved_bytes >= scratch_bytes + MIN_SAVED_BYTES else {}


def keep_int8_weights(lowered: LoweredProgram) -> LoweredProgram:
    candidates = {
        buffer: weights
        for weights, buffer in lowered.persistent.frozen.items()
        if buffer.size > MIN_SAVED_BYTES and is_symmetric(weights.value.tensor, "int8")
    }
    if lowered.is_recurrent or not (candidates and lowered.optimizations.int8_operands):
        return lowered
    readers = defaultdict[Buffer, list[CallGroup]](list)
    for group in (group for groups in lowered.segments.values() for group in groups):
        for buffer in {pointer.buffer for call in group.calls for _, pointer in call.pointers()} & candidates.keys():
            readers[buffer].append(group)
    replacements: dict[CallGroup, CallGroup] = {}
    for buffer, weights in candidates.items():
        if groups := readers[buffer]:
            current = [replacements.get(group, group) for group in groups]
            rewritten = rewrite_groups(lowered, weights, buffer, current)
            replacements |= {group: rewritten[each] for group, each in zip(groups, current) if rewritten}
    segments = {name: [replacements.get(g, g) for g in groups] for name, groups in lowered.segments.items()}
    return lowered.replace_with_slices(segments) if replacements else lowered
