"""The nodes of integer training that have no weights: pools, masks, scales, gradient sums and losses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from micro.graph.model import Array
from micro.ir.calls import UINT8, Argument, Buffer, BufferKind, Lifetime, Pointer
from micro.ir.emitter import Emitter
from micro.ir.gradients import GradientNode
from micro.ir.integer_state import ACTIVATION_EXPONENTS
from micro.ir.network import Node, Span, Value
from micro.ir.strided_calls import split_inner_loops, unroll_loops
from micro.kernels import integer_backward as backward
from micro.kernels import integer_forward as forward
from micro.kernels import integer_losses
from micro.kernels.memory import clear_buffer
from micro.kernels.primitives import to_bits
from micro.ops.fixed_point import divide_in_float32
from micro.ops.losses import Loss
from micro.ops.pooling import MaxPool
from micro.ops.quantized import get_quantization, quantize_clamp
from micro.ops.strided_sum import StridedTerm
from micro.ops.windows import Axis

INT8, INT32 = np.dtype(np.int8), np.dtype(np.int32)
PADDING_ENTRY = -(1 << 28)  # in a window table: negative even after the other axis's entry is added
MAX_BOUND = (1 << 30) - 1


def create_gradient(size: int, name: str = "input gradient") -> Value:
    """Its last element is the exponent."""
    return Value(name, (size + 1,), dtype=INT8)


def get_clamp_bounds(node: Node) -> tuple[int, int]:
    """Returns the clamp's distances from zero, in halves of the output's initial scale."""
    scale = get_quantization(node.output).scale
    low, high = (min(int(2 * abs(divide_in_float32(bound, scale))), MAX_BOUND) for bound in node.clamp)
    return low, high


class ActivationScale(NamedTuple):
    """Where an activation's exponent is. Without a `group`, its scale never changes."""

    group: int | None
    group_count: int

    def read_exponent(self, emitter: Emitter) -> Pointer:
        if self.group is None:
            return emitter.add_constant(np.zeros(1, np.uint8))
        region = Buffer(ACTIVATION_EXPONENTS, BufferKind.STATE, 2 * self.group_count, UINT8, lifetime=Lifetime.ALWAYS)
        return Pointer(emitter.persistent.regions.setdefault(ACTIVATION_EXPONENTS, region), 2 * self.group)


class Windows(NamedTuple):
    """A sliding window, and the max pool after it. Builds the `layer` record of the integer kernels."""

    vertical: Axis
    horizontal: Axis
    pool_vertical: Axis
    pool_horizontal: Axis
    run_length: int = 1  # the adjacent taps that each tap of `horizontal` stands for

    @staticmethod
    def from_axes(vertical: Axis, horizontal: Axis) -> Windows:
        rows, columns = (Axis(axis.outputs, axis.outputs, 1) for axis in (vertical, horizontal))
        return Windows(vertical, horizontal, rows, columns)

    @property
    def tap_count(self) -> int:
        return self.vertical.taps * self.horizontal.taps

    @property
    def window_size(self) -> int:
        return self.pool_vertical.taps * self.pool_horizontal.taps

    @property
    def position_count(self) -> int:
        return self.pool_vertical.outputs * self.pool_horizontal.outputs

    @property
    def is_pointwise(self) -> bool:
        return all(axis == Axis(axis.inputs, axis.inputs, 1) for axis in self[:4])

    def merge_taps(self) -> Windows:
        """Returns windows with one tap in each row, if the taps of a row are always adjacent in x."""
        axis = self.horizontal
        if axis.dilation > 1 or axis.before or axis.after:
            return self
        return self._replace(horizontal=axis._replace(taps=1), run_length=axis.taps)

    def build_table(self, is_vertical: bool, is_transposed: bool) -> Array:
        axis, pool = (self.vertical, self.pool_vertical) if is_vertical else (self.horizontal, self.pool_horizontal)
        output, position, tap = np.indices((pool.outputs, pool.taps, axis.taps))
        index = (output * pool.stride + position) * axis.stride + tap * axis.dilation - axis.before
        is_valid = (index >= 0) & (index < axis.inputs)
        if not is_transposed:
            return np.where(is_valid, index * (self.horizontal.inputs if is_vertical else 1), PADDING_ENTRY)
        if is_vertical:
            output, position = output * self.pool_horizontal.outputs, position * self.pool_horizontal.taps
        table = np.full((axis.inputs, axis.taps), PADDING_ENTRY)
        table[index[is_valid], tap[is_valid]] = (output << backward.WINDOW_BITS | position)[is_valid]
        return table

    def add_record(self, emitter: Emitter, is_transposed: bool, fields: Sequence[int] = ()) -> dict[str, Argument]:
        """`fields` are those from LayerIndex.X_ZERO_POINT on. With `is_transposed`, the tables go from x to y."""
        rows, columns = (self.build_table(is_vertical, is_transposed) for is_vertical in (True, False))
        header = np.zeros(forward.LayerIndex.COUNT, np.int64)
        values = [
            len(rows),
            len(columns),
            *(axis.taps for axis in self[:4]),
            header.size + rows.size,
            self.run_length,
            *fields,
        ]
        header[: len(values)] = values
        record = np.concatenate([header, rows.ravel(), columns.ravel()]).astype(np.int32)
        return {"layer": emitter.add_constant(record), "layer_size": record.size}


class IntegerMaxPool(MaxPool):
    """Records its argmax indices, for a training pass."""

    def build_arguments(self, emitter: Emitter, is_transposed: bool) -> dict[str, Argument]:
        record = Windows.from_axes(self.vertical, self.horizontal).add_record(emitter, is_transposed)
        return record | {"channels": self.channels, "x_size": self.x.size, "y_size": self.output.size}

    def lower_quantized(self, emitter: Emitter) -> None:
        y, x, arguments = emitter.define(self.output), emitter.read(self.x), self.build_arguments(emitter, False)
        with self.record_argmax(emitter) as argmax:
            emitter.call(forward.compute_max_pool_integer, quantize_clamp(self), y=y, x=x, argmax=argmax, **arguments)


@dataclass(eq=False, kw_only=True)
class IntegerMaxPoolGradient(GradientNode):
    pool: IntegerMaxPool
    dy: Value
    argmax: Value

    def lower(self, emitter: Emitter) -> None:
        operands = {
            "dx": self.bind_output(emitter)[0],
            "dy": emitter.read(self.dy),
            "argmax": emitter.read(self.argmax),
        }
        emitter.call(backward.backprop_max_pool_integer, **operands, **self.pool.build_arguments(emitter, True))


@dataclass(eq=False, kw_only=True)
class RangeCheck(Node):
    y: Value
    scale: ActivationScale
    bounds: tuple[int, int]

    def build_arguments(self, emitter: Emitter) -> dict[str, Argument]:
        return {
            "y": emitter.read(self.y), "exponent": self.scale.read_exponent(emitter), "size": self.y.size,
            "zero_point": get_quantization(self.y).zero_point,
            "low_bound": self.bounds[0], "high_bound": self.bounds[1],
        }  # fmt: skip


class DetectSaturation(RangeCheck):
    def lower(self, emitter: Emitter) -> None:
        emitter.call(forward.detect_saturation, **self.build_arguments(emitter))


class RangeMask(RangeCheck):
    def lower(self, emitter: Emitter) -> None:
        with emitter.group_calls(is_pure=True):
            mask = emitter.define(self.output, BufferKind.MASK, self.output.name)
            emitter.call(forward.compute_range_mask, mask=mask, **self.build_arguments(emitter))


@dataclass(eq=False, kw_only=True)
class MaskGradient(GradientNode):
    mask: Value

    def lower(self, emitter: Emitter) -> None:
        dy, mask = self.bind_output(emitter)[0], emitter.read(self.mask)
        emitter.call(backward.apply_range_mask, dy=dy, mask=mask, size=self.output.size - 1)


@dataclass(eq=False, kw_only=True)
class WidenActivations(Node):
    group_count: int

    def lower(self, emitter: Emitter) -> None:
        exponents = ActivationScale(0, self.group_count).read_exponent(emitter)
        emitter.call(forward.widen_activations, exponents=exponents, size=2 * self.group_count)


@dataclass(eq=False, kw_only=True)
class DequantizeResult(Node):
    x: Value
    scale: ActivationScale

    def lower(self, emitter: Emitter) -> None:
        (scale, zero_point), y = get_quantization(self.x), emitter.define(self.output, name="dequantized result")
        emitter.call(
            forward.dequantize_result, y=y, x=emitter.read(self.x), exponent=self.scale.read_exponent(emitter),
            scale=to_bits(scale), zero_point=zero_point, size=self.x.size,
        )  # fmt: skip


@dataclass(eq=False, kw_only=True)
class AddGradients(GradientNode):
    a: Value
    b: Value

    def lower(self, emitter: Emitter) -> None:
        y, a, b = self.bind_output(emitter)[0], emitter.read(self.a), emitter.read(self.b)
        emitter.call(backward.add_gradients, y=y, a=a, b=b, size=self.output.size - 1)


@dataclass(eq=False, kw_only=True)
class IntegerTransferGradient(GradientNode):
    dy: Value
    terms: list[StridedTerm]  # of the forward node: each nest is over dy and the output

    def lower(self, emitter: Emitter) -> None:
        """Where several terms reach one element, as in overlapping windows, they are summed in int32."""
        dx, dy, size = self.bind_output(emitter)[0], emitter.read(self.dy), self.output.size - 1
        counts = [np.bincount(term.nest.indices(1), minlength=size) for term in self.terms]
        gain = np.max(sum(count * abs(term.scale) for count, term in zip(counts, self.terms)))
        shift, has_sums = math.ceil(math.log2(gain) - 1e-6), bool(np.max(sum(counts)) > 1)
        result = emitter.allocate("sums", BufferKind.SCRATCH, size, INT32) if has_sums else dx
        operands: dict[str, Any] = {
            "dx": dx,
            "sums": result,
            "dy_exponent": dy.plus(self.dy.size - 1),
            "has_sums": has_sums,
        }
        with emitter.group_calls():
            if has_sums:
                emitter.call(clear_buffer, y=result, size=result.buffer.size)
            else:
                emitter.call(backward.initialize_gradient, shift=shift, size=size, **operands)
            for _, nest, scale in self.terms:
                outer, inner = split_inner_loops(nest.merged().dims, 3, 2)
                loops = {"factor": round(scale * 2.0 ** (16 - shift)), "has_sums": has_sums}
                for name, suffix, (length, strides) in zip(("height", "width", "depth"), ("_h", "_w", ""), inner):
                    loops |= {name: length, f"dy_stride{suffix}": strides[0], f"dx_stride{suffix}": strides[1]}
                for source, target in unroll_loops(nest.starts, outer, (dy, result)):
                    emitter.call(backward.transfer_gradient_integer, dx=target, sums=target, dy=source, **loops)
            if has_sums:
                emitter.call(backward.initialize_gradient, shift=shift - 16, size=size, **operands)


@dataclass(eq=False, kw_only=True)
class IntegerLoss(Loss):
    x: Span  # int8, before any scaling of the targets' units
    scale: ActivationScale
    scaling: list[list[float]]  # rows of (deviation, mean, the gradient's factor), which repeat along x

    requires_float32 = False

    def lower(self, emitter: Emitter) -> None:
        size, positions, (scale, zero_point) = self.x.size, self.x.size // self.classes, get_quantization(self.x.value)
        weight, name = 1 / positions if self.info.reduction == "mean" else 1.0, self.info.name
        arguments: dict[str, Argument] = {
            "dz": emitter.define(self.output, BufferKind.GRADIENT, "loss gradient"), "z": emitter.read(self.x),
            "exponent": self.scale.read_exponent(emitter), "targets": emitter.read(self.target), "size": size,
            "totals": emitter.state.plus(self.totals), "scale": to_bits(scale),
        }  # fmt: skip
        if name.endswith("categorical_crossentropy"):
            arguments |= {"loss_weight": to_bits(weight), "accuracy_weight": to_bits(self.accuracy_weight / positions)}
            arguments |= {"classes": self.classes, "sparse": self.info.is_sparse}
            emitter.call(integer_losses.compute_cross_entropy_integer, **arguments)
            return
        arguments |= {"loss_weight": to_bits(weight / self.classes), "zero_point": zero_point}
        if name == "binary_crossentropy":
            accuracy_weight = to_bits(self.accuracy_weight / size)
            emitter.call(integer_losses.compute_binary_loss_integer, accuracy_weight=accuracy_weight, **arguments)
            return
        scaling = np.array(self.scaling) * (1, 1, weight / self.classes * (2 if name == "mse" else 1))
        arguments |= {"scaling": emitter.add_constant(scaling.astype(np.float32)), "scaling_size": len(scaling)}
        emitter.call(integer_losses.compute_regression_loss_integer, is_squared=name == "mse", **arguments)
