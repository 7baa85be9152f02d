"""What the quantized lowerings of all operators share. The arena holds each int8 value as a uint8, plus 128."""

from collections.abc import Sequence

import numpy as np

from micro.graph.model import Array
from micro.graph.quantization import QuantizationParams
from micro.ir.calls import Pointer
from micro.ir.emitter import Emitter
from micro.ir.loop_nest import LoopNest
from micro.ir.network import Clamp, Node, Value, Weights
from micro.ir.strided_calls import split_combine_loops, split_inner_loops, split_reduction_loops, unroll_loops
from micro.kernels.elementwise import Operation
from micro.kernels.int8_elementwise import Reduction, apply_binary_int8, reduce_int8


def get_quantization(value: Value) -> QuantizationParams:
    assert value.quantization
    return value.quantization


def quantize_clamp(node: Node) -> Clamp:
    return Clamp(*(int(get_quantization(node.output).quantize_values(bound)) for bound in node.clamp))


def get_stored_integers(weights: Weights) -> Array:
    tensor = weights.value.tensor
    assert tensor and tensor.data is not None
    return tensor.data.ravel()[weights.layout.indices()]


def pack_weights_x4(weights: Array) -> Array:
    """From [...][depth][channels] to [...][depth / 4][channels][4], padded with zeros."""
    *outer, depth, channels = weights.shape
    padded = np.pad(weights, [*[(0, 0)] * len(outer), (0, -depth % 4), (0, 0)])
    return padded.reshape(*outer, -1, 4, channels).swapaxes(-1, -2)


def read_quantized(emitter: Emitter, value: Value, quantization: QuantizationParams) -> Pointer:
    return emitter.read(value) if value.data is None else emitter.add_constant(quantization.quantize_values(value.data))


def emit_quantized_combine(
    emitter: Emitter, operands: Sequence[Pointer], nest: LoopNest, operation: Operation, scales: Pointer, clamp: Clamp
) -> None:
    outer, loops = split_combine_loops(nest.merged())
    for y, a, b in unroll_loops(nest.starts, outer, operands):
        emitter.call(apply_binary_int8, loops, clamp, y=y, a=a, b=b, operation=operation, scales=scales)


def emit_quantized_reduction(
    emitter: Emitter, node: Node, nest: LoopNest, reduction: Reduction, **rescaling: int
) -> None:
    outer, _, loops = split_reduction_loops(*nest.split(0))
    outer, ((height, (y_stride, x_stride)),) = split_inner_loops(outer, 1, 2)
    arguments = dict.fromkeys(("initial_value", "multiplier", "multiplier_low", "shift", "zero_point"), 0) | rescaling
    arguments |= {"height": height, "y_stride_h": y_stride, "x_stride_h": x_stride, "reduction": reduction}
    for y, x in unroll_loops(nest.starts, outer, (emitter.define(node.output), emitter.read(node.sources[0]))):
        emitter.call(reduce_int8, loops, quantize_clamp(node), y=y, x=x, **arguments)
