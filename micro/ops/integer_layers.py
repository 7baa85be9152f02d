"""Dense, convolution and depthwise layers in integer training: their constants, forward nodes and gradients."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from micro.graph.model import Array
from micro.graph.quantization import MAX_BIAS, round_half_away
from micro.ir.calls import UINT8, WORD, Argument, Buffer, BufferKind, Lifetime, Pointer
from micro.ir.emitter import Emitter
from micro.ir.gradients import GradientNode, Update
from micro.ir.integer_state import MOMENTS_SUFFIX, IntegerParameters
from micro.ir.network import Node, Span, Value, Weights
from micro.kernels import integer_updates as updates
from micro.kernels.integer_backward import backprop_convolution_integer, backprop_depthwise_integer
from micro.kernels.integer_forward import MAX_DOUBLINGS, convolve_depthwise_integer, convolve_integer
from micro.kernels.optimizers import ACCUMULATE_GRADIENT, Optimizer
from micro.kernels.primitives import to_bits
from micro.ops.argmax import ArgmaxNode
from micro.ops.convolution import ConvolutionBase, Depthwise
from micro.ops.dense import Dense
from micro.ops.integer_nodes import INT32, ActivationScale, Windows, get_clamp_bounds
from micro.ops.parameterized import ParameterizedNode, is_symmetric
from micro.ops.pooled_convolution import PooledConvolution
from micro.ops.quantized import get_quantization, get_stored_integers
from micro.ops.windows import Axis

MAX_CHUNK = 128  # int32 sums in a scratch buffer, where a row can be processed in pieces
MOMENT_BYTES = {Optimizer.SGD: 0, Optimizer.MOMENTUM: 2, Optimizer.ADAM: 4, Optimizer.ADAMW: 4}
PRODUCT_BITS, GRADIENT_BITS, SUM_BITS = 15, 7, 30


class ScaleExponents(NamedTuple):
    weight_exponents: Pointer
    exponent_stride: int


def count_bits(term_count: int) -> int:
    """Returns the bits that a sum of `term_count` terms adds."""
    return (term_count - 1).bit_length()


def add_reals(emitter: Emitter, values: Array) -> Pointer:
    return emitter.add_constant(np.clip(values, 1e-37, 1e37).astype(np.float32).view(np.int32))


def allocate_sums(emitter: Emitter, count: int, name: str = "sums") -> Pointer:
    return emitter.allocate(name, BufferKind.SCRATCH, count, INT32)


@dataclass(eq=False)
class LayerConstants:
    """What the nodes of one layer share. Each region of the arena is created by the first node that reads it."""

    node: ParameterizedNode
    trains_weights: bool
    trains_bias: bool
    master_weight_bits: int
    x_scale: ActivationScale
    y_scale: ActivationScale

    @property
    def is_depthwise(self) -> bool:
        return isinstance(self.node, Depthwise)

    @cached_property
    def windows(self) -> Windows:
        node = self.node
        if isinstance(node, PooledConvolution):
            return Windows(node.vertical, node.horizontal, node.pool.vertical, node.pool.horizontal)
        if isinstance(node, ConvolutionBase):
            return Windows.from_axes(node.vertical, node.horizontal)
        assert isinstance(node, Dense)
        return Windows.from_axes(Axis(1, 1, 1), Axis(node.positions, node.positions, 1))

    @property
    def split(self) -> int:
        """The input channels whose weights are `node.weights`."""
        return self.node.trained_channels or self.node.inputs

    @property
    def row_count(self) -> int:
        return self.split if self.is_depthwise else self.node.channels

    @property
    def row_length(self) -> int:
        return self.node.weights.value.size // self.row_count

    @property
    def has_channel_scales(self) -> bool:
        """Whether each row's scale can double separately. A partly frozen layer's scales never do."""
        tensor = self.node.weights.value.tensor
        assert tensor and tensor.quantization
        return tensor.quantization.scale.size > 1 and self.trains_weights and not self.node.frozen_weights

    @cached_property
    def weight_scales(self) -> Array:
        scales = self.node.replace(bias=None).get_weight_scales()
        assert scales is not None
        return scales

    @property
    def bias_scales(self) -> Array:
        return get_quantization(self.node.x.value).scale * self.weight_scales

    def to_rows(self, stored: Array) -> Array:
        """From the order of `node.weights` or `node.frozen_weights` to that of the kernels."""
        if self.is_depthwise:
            return stored.reshape(self.windows.tap_count, -1).T.ravel()
        return self.node.to_channels_last(stored).T.ravel()

    @cached_property
    def parameters(self) -> IntegerParameters:
        node, bias = self.node, np.zeros(self.node.channels)
        if node.bias and is_symmetric(node.bias.value.tensor, "int32"):
            bias = get_stored_integers(node.bias)
        elif node.bias:
            bias = np.clip(round_half_away(node.bias.to_array() / self.bias_scales), -MAX_BIAS, MAX_BIAS)
        indices = self.to_rows(node.weights.layout.indices()).astype("<i4")
        key = f"operator {node.position} as {zlib.crc32(indices.tobytes()):08x} in {self.master_weight_bits} bits:"
        return IntegerParameters(node.layer, key, node.operator.outputs[0], indices, bias.astype(np.int32))

    def get_region(self, emitter: Emitter, role: str, kind: BufferKind, initial: Array) -> Pointer:
        name, layer, regions = self.parameters.get_region_name(role), self.node.layer, emitter.persistent.regions
        if name not in regions:
            content = initial.tobytes() if initial.any() else b""
            regions[name] = Buffer(
                f"{layer}: {role}", kind, initial.nbytes, initial.dtype, 0, layer, Lifetime.ALWAYS, content=content
            )
        return Pointer(regions[name])

    def get_integers(self, weights: Weights) -> Array:
        return self.to_rows(get_stored_integers(weights))

    def read_weights(self, emitter: Emitter) -> Pointer:
        weights = self.get_integers(self.node.weights)
        if not self.trains_weights:
            return emitter.add_constant(weights)
        residuals = np.full(weights.size if self.master_weight_bits == 16 else 0, 128, np.uint8).view(np.int8)
        return self.get_region(emitter, "weights", BufferKind.WEIGHTS, np.concatenate([weights, residuals]))

    def read_exponents(self, emitter: Emitter) -> ScaleExponents:
        if not self.trains_weights:
            return ScaleExponents(emitter.add_constant(np.zeros(1, np.uint8)), 0)
        initial = np.zeros(self.row_count if self.has_channel_scales else 1, np.uint8)
        exponents = self.get_region(emitter, "exponents", BufferKind.STATE, initial)
        return ScaleExponents(exponents, int(self.has_channel_scales))

    def read_bias(self, emitter: Emitter) -> Pointer:
        bias = self.parameters.initial_bias
        return (
            self.get_region(emitter, "bias", BufferKind.WEIGHTS, bias)
            if self.trains_bias
            else emitter.add_constant(bias)
        )

    def read_moments(self, emitter: Emitter, role: str, size: int, unused: Pointer) -> dict[str, Argument]:
        moment_bytes, moments = MOMENT_BYTES[emitter.persistent.optimizer], unused
        if moment_bytes:
            initial = np.zeros(size * moment_bytes, np.uint8)
            moments = self.get_region(emitter, role + MOMENTS_SUFFIX, BufferKind.OPTIMIZER, initial)
        return {"moments": moments, "moment_bytes": moment_bytes}

    def read_record(self, emitter: Emitter, is_transposed: bool = False) -> dict[str, Argument]:
        x, y = get_quantization(self.node.x.value), get_quantization(self.node.output)
        fields = (x.zero_point, to_bits(x.scale), y.zero_point, *get_clamp_bounds(self.node))
        can_merge = not (is_transposed or self.is_depthwise or self.node.frozen_weights)
        windows = self.windows.merge_taps() if can_merge else self.windows
        return windows.add_record(emitter, is_transposed, (*fields, isinstance(self.node, Dense), self.seed))

    @property
    def seed(self) -> int:
        return 2 * self.node.position

    def read_layer_operands(self, emitter: Emitter, is_transposed: bool) -> dict[str, Argument]:
        """Returns the arguments that the forward kernel and the input gradient's share."""
        node, w = self.node, self.read_weights(emitter)
        frozen_w = emitter.add_constant(self.get_integers(node.frozen_weights)) if node.frozen_weights else w
        return {
            "w": w, "frozen_w": frozen_w, "channels": node.channels, "split": self.split, "x_size": node.x.size,
            "y_size": node.output.size, "tap_count": self.windows.tap_count,
            **self.read_exponents(emitter)._asdict(), **self.read_record(emitter, is_transposed),
        }  # fmt: skip

    def read_update_operands(self, emitter: Emitter) -> dict[str, Argument]:
        """Returns the arguments that all kernels that update the weights share."""
        has_residuals, size = self.master_weight_bits == 16, self.node.weights.value.size
        sum_count = self.row_length if self.windows.tap_count > 1 else min(self.row_length, MAX_CHUNK)
        sums = allocate_sums(emitter, sum_count)
        return {
            "w": self.read_weights(emitter), "state": emitter.state, "counters": emitter.counters, "sums": sums,
            "reciprocals": add_reals(emitter, (256 if has_residuals else 1) / self.weight_scales[: self.row_count]),
            "optimizer": emitter.persistent.optimizer, "residual_count": size * has_residuals,
            "residuals": self.read_weights(emitter).plus(size * has_residuals),
            "row_count": self.row_count, "row_length": self.row_length, "sum_count": sum_count,
            **self.read_exponents(emitter)._asdict(), **self.read_moments(emitter, "weights", size, sums),
        }  # fmt: skip

    def emit_widening(self, emitter: Emitter, operands: dict[str, Argument]) -> None:
        row_count = self.row_count if self.has_channel_scales else 1
        shared = ("w", "moments", "weight_exponents", "residuals", "residual_count", "moment_bytes")
        emitter.call(
            updates.widen_weights, row_count=row_count, row_length=self.node.weights.value.size // row_count,
            max_doublings=0 if self.node.frozen_weights else MAX_DOUBLINGS, **{name: operands[name] for name in shared},
        )  # fmt: skip

    def emit_bias_update(self, emitter: Emitter, **arguments: Argument) -> None:
        sums, channels = allocate_sums(emitter, 1), self.node.channels
        defaults: dict[str, Any] = {
            "accumulator": sums,
            "is_batch": "accumulator" in arguments,
            "dy": sums,
            "y_size": 0,
        }
        emitter.call(
            updates.update_bias_integer, b=self.read_bias(emitter), state=emitter.state, counters=emitter.counters,
            reciprocals=add_reals(emitter, 1 / self.bias_scales), sums=sums, channels=channels, seed=self.seed + 1,
            **self.read_moments(emitter, "bias", channels, sums),
            **defaults | {"optimizer": emitter.persistent.optimizer, "spare_bits": 0} | arguments,
        )  # fmt: skip


@dataclass(eq=False, kw_only=True)
class IntegerLayer(ArgmaxNode):
    x: Span
    shared: LayerConstants

    @property
    def sources(self) -> list[Value]:
        return [self.x.value]

    @property
    def constants(self) -> list[Weights]:
        return self.shared.node.constants

    def lower_quantized(self, emitter: Emitter) -> None:
        shared, node = self.shared, self.shared.node
        mantissas, shifts = np.frexp(shared.bias_scales / get_quantization(self.output).scale)
        if isinstance(node, Dense):  # as `quantize_multiplier_62bit`, for a shift that may yet change
            bits = (mantissas * 2.0**62).astype(np.int64) + 256
            multipliers = np.concatenate([bits >> 31, bits & 0x7FFFFFFF])
        else:
            rounded = round_half_away(mantissas * 2.0**31).astype(np.int64)
            multipliers, shifts = rounded >> (rounded >> 31), shifts + (rounded >> 31)
        sums = allocate_sums(emitter, node.channels * min(self.window_size, 2))
        operands = shared.read_layer_operands(emitter, is_transposed=False) | {
            "y": emitter.define(self.output), "x": emitter.read(self.x), "b": shared.read_bias(emitter), "sums": sums,
            "multipliers": emitter.add_constant(multipliers.astype(np.int32)),
            "shifts": emitter.add_constant(np.clip(shifts, -127, 127).astype(np.int8)),
            "x_exponent": shared.x_scale.read_exponent(emitter), "y_exponent": shared.y_scale.read_exponent(emitter),
        }  # fmt: skip
        if shared.is_depthwise:
            emitter.call(convolve_depthwise_integer, **operands)
            return
        patch_bytes = 0 if shared.windows.is_pointwise else self.window_size * shared.windows.tap_count * node.inputs
        operands |= {
            "patches": emitter.allocate("patches", BufferKind.SCRATCH, patch_bytes, UINT8) if patch_bytes else sums,
            "patch_bytes": patch_bytes, "inputs": node.inputs, "window_size": self.window_size,
            "multiplier_count": multipliers.size,
        }  # fmt: skip
        if self.argmax:
            with self.record_argmax(emitter) as argmax:
                emitter.call(convolve_integer, argmax=argmax, **operands)
            return
        has_pool = self.window_size > 1
        argmax = emitter.allocate("argmax indices", BufferKind.SCRATCH, self.output.size, UINT8) if has_pool else sums
        emitter.call(convolve_integer, argmax=argmax, **operands)


@dataclass(eq=False, kw_only=True)
class IntegerInputGradient(GradientNode):
    shared: LayerConstants
    dy: Value
    argmax: Value | None

    def lower(self, emitter: Emitter) -> None:
        shared, node, dy = self.shared, self.shared.node, emitter.read(self.dy)
        operands = shared.read_layer_operands(emitter, is_transposed=True) | {
            "dx": self.bind_output(emitter)[0], "dy": dy, "scales": add_reals(emitter, shared.weight_scales),
            "factors": allocate_sums(emitter, node.channels, "scale factors"),
        }  # fmt: skip
        if shared.is_depthwise:
            sums, term_bits = allocate_sums(emitter, node.channels), count_bits(shared.windows.tap_count)
            emitter.call(backprop_depthwise_integer, sums=sums, term_bits=term_bits, **operands)
            return
        sum_count = min(node.inputs, MAX_CHUNK)
        emitter.call(
            backprop_convolution_integer, sums=allocate_sums(emitter, sum_count), sum_count=sum_count,
            argmax=emitter.read(self.argmax) if self.argmax else dy, window_size=shared.windows.window_size,
            inputs=node.inputs, term_bits=count_bits(shared.windows.tap_count * node.channels), **operands,
        )  # fmt: skip


@dataclass(eq=False, kw_only=True)
class IntegerParameterGradient(Node):
    """Updates the bias or, given `x`, the weights. In a batch it adds their gradient to `output` instead."""

    shared: LayerConstants
    dy: Value
    batch_size: int
    x: Span | None = None  # only the trained input channels
    argmax: Value | None = None

    def bind_accumulator(self, emitter: Emitter, term_bits: int) -> dict[str, Any]:
        if self.batch_size == 1:
            return {}
        name, kind, size = f"{self.layer}: {self.output.name}", BufferKind.WEIGHT_GRADIENT, self.output.size * WORD
        accumulator = emitter.bind(
            self.output, Pointer(Buffer(name, kind, size, INT32, 0, self.layer, Lifetime.ALWAYS))
        )
        spare_bits = SUM_BITS - term_bits - count_bits(self.shared.windows.position_count * self.batch_size)
        return {"accumulator": accumulator, "optimizer": ACCUMULATE_GRADIENT, "spare_bits": spare_bits}

    def lower(self, emitter: Emitter) -> None:
        with emitter.group_calls():
            if self.x:
                self.lower_weight_gradient(emitter, self.x)
            else:
                operands = self.bind_accumulator(emitter, GRADIENT_BITS) | {"y_size": self.shared.node.output.size}
                self.shared.emit_bias_update(emitter, dy=emitter.read(self.dy), **operands)

    def lower_weight_gradient(self, emitter: Emitter, x: Span) -> None:
        shared, node, dy = self.shared, self.shared.node, emitter.read(self.dy)
        operands = shared.read_update_operands(emitter)
        operands |= {"x": emitter.read(x), "x_exponent": shared.x_scale.read_exponent(emitter), "dy": dy}
        is_one_row = isinstance(node, Dense) and node.positions == 1
        if is_one_row and self.batch_size == 1 and emitter.persistent.optimizer == Optimizer.SGD:
            scale, zero_point = get_quantization(x.value)
            emitter.call(
                updates.update_dense_integer,
                x_scale=to_bits(scale),
                zero_point=zero_point,
                seed=shared.seed,
                **operands,
            )
        else:
            operands |= {"accumulator": operands["sums"], "spare_bits": 0} | self.bind_accumulator(
                emitter, PRODUCT_BITS
            )
            emitter.call(
                updates.update_convolution_integer, argmax=emitter.read(self.argmax) if self.argmax else dy,
                argmax_size=self.argmax.size if self.argmax else 0, channels=node.channels, x_stride=shared.split,
                is_depthwise=shared.is_depthwise, x_size=x.size, y_size=node.output.size,
                **shared.read_record(emitter), **operands,
            )  # fmt: skip
        if self.batch_size == 1:
            shared.emit_widening(emitter, operands)


@dataclass(eq=False, kw_only=True)
class IntegerUpdate(Update):
    shared: LayerConstants

    def lower(self, emitter: Emitter) -> None:
        shared, accumulator = self.shared, emitter.read(self.gradient)
        if self.parameter is shared.node.bias:
            shared.emit_bias_update(emitter, accumulator=accumulator)
            return
        operands, x_scale = shared.read_update_operands(emitter), to_bits(get_quantization(shared.node.x.value).scale)
        emitter.call(
            updates.apply_weight_accumulator, accumulator=accumulator, x_scale=x_scale, seed=shared.seed, **operands
        )
        shared.emit_widening(emitter, operands)
