"""The pass that lets trained layers read int8 features, with no float copy of the whole tensor.

A dense layer's forward kernel dequantizes as it reads. Other calls are split into slices, each dequantized into one
scratch buffer just before its use. Every sum keeps its order, so the bits do not change.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from micro.ir.calls import FLOAT32, WORD, Buffer, BufferKind, Call, CallGroup, Pointer, Segment, create_call
from micro.ir.lowered_program import LoweredProgram
from micro.ir.verifier import compute_span
from micro.kernels.int8_operands import dequantize_slice, multiply_row_int8_input
from micro.kernels.interpreter import AddressSpace
from micro.kernels.memory import clear_buffer
from micro.kernels.optimizers import ACCUMULATE_GRADIENT, apply_gradient
from micro.kernels.quantization import dequantize_tensor

MIN_SLICED_BYTES = 1024  # A smaller copy takes less memory than the table rows of its slices.
SLICE_COUNT = 8  # approximately, since neighbouring slices overlap
MIN_COLUMNS = 8  # the rows of a tile on the host


class SplitAxis(NamedTuple):
    """A loop of a kernel that consecutive calls can share."""

    length: int
    parameter: str  # that passes `length`
    strides: dict[str, int]  # elements by which each pointer advances in an iteration


def find_split_axis(call: Call) -> SplitAxis | None:
    """Returns the outermost loop over x that has several iterations."""
    a = call.named_arguments
    match call.contract.name:
        case "convolve" | "convolve_depthwise":
            parameter, suffix = ("height", "h") if a["height"] > 1 else ("width", "w")
            strides = {name: a[f"{name}_stride_{suffix}"] for name in ("x", "y")}
        case "update_conv_weights" | "update_depthwise_weights":
            parameter, suffix = ("kernel_height", "kh") if a["kernel_height"] > 1 else ("kernel_width", "kw")
            strides = {"x": a[f"x_stride_{suffix}"], "dy": a.get(f"dy_stride_{suffix}", a["channels"])}
        case "convolve_pool" | "update_pooled_weights":
            parameter, suffix, count = ("height", "h", a["width"]) if a["height"] > 1 else ("width", "w", 1)
            strides = dict.fromkeys(a.keys() & {"y", "dy", "argmax_indices"}, count * a["channels"])
            strides["x"] = a[f"x_stride_{suffix}"]
        case "update_dense_weights":
            parameter, strides = "rows", {"x": a["x_stride_h"], "dy": a["outputs"]}
        case "update_dense_row":
            parameter, strides = "inputs", {"x": 1, "w": a["outputs"]}
        case "check_overflow":
            parameter, strides = "size", {"x": 1}
        case _:
            return None
    return SplitAxis(a[parameter], parameter, strides)


def select_iterations(call: Call, axis: SplitAxis, start: int, length: int) -> Call:
    arguments = call.named_arguments
    pointers = {name: arguments[name].plus(start * stride) for name, stride in axis.strides.items()}
    return call.replace_arguments(**pointers, **{axis.parameter: length})


def get_read_range(call: Call) -> range:
    """Returns the elements of its buffer that x spans."""
    arguments = call.named_arguments
    extent, x = compute_span(eval(call.contract.extents["x"], {}, arguments)), arguments["x"]
    start = x.offset // x.buffer.dtype.itemsize
    return range(start + extent.start, start + extent.stop)


class FeatureSlicer:
    """Rewrites the readers of the copy that one `dequantize_tensor` call makes."""

    def __init__(self, lowered: LoweredProgram, cast: Call) -> None:
        self.persistent, self.arguments = lowered.persistent, cast.named_arguments
        self.copy: Buffer = self.arguments["y"].buffer
        self.size: int = self.arguments["size"]

    def reads_copy(self, call: Call) -> bool:
        return any(pointer.buffer is self.copy for _, pointer in call.pointers())

    def get_source(self, x: Pointer) -> Pointer:
        """Returns the int8 element that corresponds to `x`."""
        source: Pointer = self.arguments["x"]
        return source.plus(x.offset // self.copy.dtype.itemsize)

    def allocate_scratch(self, size: int, layer: str) -> Pointer:
        name, dtype = f"{layer}: slice of dequantized features", self.copy.dtype
        return Pointer(Buffer(name, BufferKind.SCRATCH, size * dtype.itemsize, dtype, layer=layer))

    def rewrite_group(self, group: CallGroup) -> CallGroup | None:
        """Returns None if the group needs the whole copy."""
        calls: list[Call] = []
        for reads_copy, run in groupby(group.calls, self.reads_copy):
            tiles = list(run)
            if not (rewritten := self.rewrite_calls(tiles) if reads_copy else tiles):
                return None
            calls += rewritten
        return CallGroup(calls, group.is_pure, group.phase)

    def rewrite_calls(self, calls: list[Call]) -> list[Call]:
        """`calls` are the tiles of one layer. Returns no calls if slices would not save memory."""
        if not all(call.contract.name == "multiply_dense_row" or find_split_axis(call) for call in calls):
            return []
        first, is_float32 = calls[0].named_arguments, self.copy.dtype == FLOAT32
        if is_float32 and len(calls) == 1 and (rows := list(self.multiply_rows(calls[0]))):
            return rows
        layer = first["w"].buffer.layer if "w" in first else self.copy.layer
        if first.get("optimizer", ACCUMULATE_GRADIENT) == ACCUMULATE_GRADIENT:
            return self.split_rows(calls, layer)
        # An optimizer needs each gradient's complete sum, so slices of rows need a gradient buffer.
        has_columns = is_float32 and calls[0].contract.name in ("update_dense_weights", "update_conv_weights")
        if first["w"].buffer.size * (SLICE_COUNT if has_columns else 2) <= self.copy.size:
            return self.split_rows_with_gradient_buffer(calls, layer)
        return self.split_columns(calls, layer) if has_columns else []

    def multiply_rows(self, call: Call) -> Iterator[Call]:
        """Yields a call for each sample, if `call` is the forward pass of a dense layer with trainable weights."""
        a = call.named_arguments
        if call.contract.name == "multiply_dense_row":
            a |= {"depth": a["inputs"], "channels": a["outputs"], "height": 1, "x_stride_h": 0, "y_stride_h": 0}
        elif call.contract.name != "convolve" or a["depth"] * a["height"] != self.size or a["width"] > 1:
            return
        is_matrix = a["w"].buffer.size == a["depth"] * a["channels"] * WORD
        for row in range(a["height"] if is_matrix and a["w"].buffer.space == AddressSpace.ARENA else 0):
            yield create_call(
                multiply_row_int8_input, y=a["y"].plus(row * a["y_stride_h"]), w=a["w"], b=a["b"],
                x=self.get_source(a["x"].plus(row * a["x_stride_h"])), scale=self.arguments["scale"],
                zero_point=self.arguments["zero_point"], low=a["low"], high=a["high"], inputs=a["depth"],
                outputs=a["channels"],
            )  # fmt: skip

    def split_rows(self, calls: list[Call], layer: str) -> list[Call]:
        """Slides a window over x. Each position runs the iterations of every call that lie within the window."""
        axes = [axis for call in calls if (axis := find_split_axis(call))]
        firsts = [get_read_range(select_iterations(call, axis, 0, 1)) for call, axis in zip(calls, axes)]
        window_size = max(map(len, firsts), default=self.size) + self.size // SLICE_COUNT
        if 3 * window_size > 2 * self.size or any(axis.strides["x"] < 1 for axis in axes if axis.length > 1):
            return []
        scratch, done, result = self.allocate_scratch(window_size, layer), [0] * len(calls), list[Call]()
        while pending := [index for index, axis in enumerate(axes) if done[index] < axis.length]:
            offsets = {index: done[index] * axes[index].strides["x"] for index in pending}
            start, parts = min(firsts[index].start + offsets[index] for index in pending), []
            for index in pending:
                axis, slack = axes[index], start + window_size - firsts[index].stop - offsets[index]
                if (length := min(slack // max(1, axis.strides["x"]) + 1, axis.length - done[index])) > 0:
                    parts.append(select_iterations(calls[index], axis, done[index], length))
                    done[index] += length
            if stop := max((extent.stop for extent in map(get_read_range, parts) if extent), default=0):
                operands = {"y": scratch, "x": self.arguments["x"].plus(start), "size": stop - start}
                result.append(create_call(dequantize_tensor, **self.arguments | operands))
            for part in parts:
                offset = part.named_arguments["x"].offset - start * self.copy.dtype.itemsize
                x = Pointer(scratch.buffer, offset) if get_read_range(part) else Pointer(self.arguments["x"].buffer)
                result.append(part.replace_arguments(x=x))
        # A call whose terms all lie in the padding reads no x, but a sum that is empty must still be written.
        empty = (call for call, axis in zip(calls, axes) if not axis.length)
        return result + [call.replace_arguments(x=scratch) for call in empty]

    def split_rows_with_gradient_buffer(self, calls: list[Call], layer: str) -> list[Call]:
        first = calls[0].named_arguments
        weights = first["w"].buffer
        gradient = Pointer(Buffer(f"{weights.name}, gradient", BufferKind.WEIGHT_GRADIENT, weights.size, layer=layer))

        def redirect_call(call: Call) -> Call:
            destination = gradient._replace(offset=call.named_arguments["w"].offset)
            return call.replace_arguments(w=destination, m=destination, v=destination, optimizer=ACCUMULATE_GRADIENT)

        if not (parts := self.split_rows(list(map(redirect_call, calls)), layer)):
            return []
        operands: dict[str, Any] = {name: Pointer(first[name].buffer) for name in ("w", "m", "v", "state")}
        update = create_call(
            apply_gradient, **operands, optimizer=first["optimizer"], g=gradient, size=weights.size // WORD
        )
        return [create_call(clear_buffer, y=gradient, size=weights.size), *parts, update]

    def split_columns(self, calls: list[Call], layer: str) -> list[Call]:
        """Each slice has all positions of a few input channels, and so the complete sums of their weights."""
        layers = [call.named_arguments for call in calls]
        if is_dense := "rows" in layers[0]:
            layers = [
                a | {"channels": a["outputs"], "height": 1, "width": a["inputs"], "w_stride_h": 0, "kernel_height": 1}
                | {"kernel_width": a["rows"], "x_stride_kh": 0, "x_stride_kw": a["x_stride_h"]}
                for a in layers
            ]  # fmt: skip
        position_count = max(1, *(a["kernel_height"] * a["kernel_width"] for a in layers))
        step = max(MIN_COLUMNS, self.size // SLICE_COUNT // position_count & -MIN_COLUMNS)
        if 3 * step * position_count > 2 * self.size:
            return []
        scratch, result = self.allocate_scratch(step * position_count, layer), list[Call]()
        scales = Pointer(self.persistent.add_constant(np.full(step, self.arguments["scale"], np.float32)))
        scales.buffer.layer = scales.buffer.layer or layer
        for call, a in zip(calls, layers):
            for row, start in ((row, start) for row in range(a["height"]) for start in range(0, a["width"], step)):
                count, x = min(step, a["width"] - start), a["x"].plus(row * a["x_stride_h"] + start)
                gather = create_call(
                    dequantize_slice, y=scratch, x=self.get_source(x), scales=scales, channels=count,
                    zero_point=self.arguments["zero_point"], height=a["kernel_height"], width=a["kernel_width"],
                    x_stride_h=a["x_stride_kh"], x_stride_w=a["x_stride_kw"],
                )  # fmt: skip
                changes = {name: a[name].plus(row * a["w_stride_h"] + start * a["channels"]) for name in "wmv"}
                if is_dense:
                    changes |= {"inputs": count, "x_stride_h": count}
                else:
                    changes |= {"height": 1, "width": count, "x_stride_kh": a["kernel_width"] * count}
                    changes["x_stride_kw"] = count
                result += [gather, call.replace_arguments(x=scratch, **changes)]
        return result


def remove_copy(lowered: LoweredProgram, groups: list[CallGroup], cast: CallGroup) -> list[CallGroup]:
    """Forward calls that cannot be split, such as a residual sum, share a copy that is made just before the first."""
    slicer = FeatureSlicer(lowered, cast.calls[0])
    readers = {
        group: slicer.rewrite_group(group) for group in groups if group is not cast and slicer.copy in group.buffers
    }
    whole = [group for group, rewritten in readers.items() if not rewritten]
    if len(whole) == len(readers) or not all(group.is_pure for group in whole):
        return groups
    result = []
    for group in groups:
        if group is not cast:
            result += [cast] * (group in whole[:1]) + [readers.get(group) or group]
    return result


def slice_int8_features(lowered: LoweredProgram) -> LoweredProgram:
    """A recurrence keeps its copy, since slices would break the regularity that its loops depend on."""
    if lowered.is_recurrent or not lowered.optimizations.int8_operands:
        return lowered
    segments = dict(lowered.segments)
    for segment in dict.fromkeys((Segment.INFER, lowered.training_segment)):
        for group in lowered.segments[segment]:
            if len(group.calls) > 1 or group.calls[0].contract.function is not dequantize_tensor:
                continue
            copy = group.calls[0].named_arguments["y"].buffer
            others = (other for name, groups in segments.items() if name != segment for other in groups)
            if copy.size > MIN_SLICED_BYTES and not any(copy in other.buffers for other in others):
                segments[segment] = remove_copy(lowered, segments[segment], group)
    return lowered if segments == lowered.segments else lowered.replace_with_slices(segments)
