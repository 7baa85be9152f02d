"""Stores trained weights in a model, in its own data types, and updates its quantization parameters."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from micro.base.errors import OMStatus, require
from micro.graph.model import OFFLINE_PLAN_METADATA, Array, Graph, Model, Operator, Tensor
from micro.graph.quantization import MAX_BIAS, QuantizationParams, dequantize_constant, store_symmetric, store_weights

LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
FIXED_OUTPUTS = ("SOFTMAX", "LOGISTIC", "TANH", "L2_NORMALIZATION")  # runtimes require these scales
ARITHMETIC = ("ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE", "MEAN", "SUM")
FUNCTIONS = ("LEAKY_RELU", "HARD_SWISH", "EXP", "SQRT", "RSQRT", "ABS")
RESCALING = (*LAYERS, *FIXED_OUTPUTS, *ARITHMETIC, *FUNCTIONS)  # Any other may need equal scales on both sides.

Range = tuple[float, float]


def store_trained_weights(
    model: Model, trained: Mapping[Tensor, Array], observed: Mapping[Tensor, Range], partial: Iterable[Tensor] = ()
) -> None:
    """Modifies `model` in place. `observed` has each activation's minimum and maximum during training."""
    layers = [(graph, op) for graph in model.graphs for op in graph.operators if is_integer_layer(op)]
    biases = {op: trained.get(bias, dequantize_constant(bias)) for _, op in layers if (bias := get_bias(op))}
    tensor_count, widened = len(model.main.tensors), widen_ranges(model, observed)
    # A partly trained tensor keeps each scale that still covers its weights, so that its frozen integers stay.
    min_scale: dict[Tensor | None, Array | float] = {t: t.quantization.scale for t in partial if t.quantization}
    for operator, real in biases.items():  # Even with near-zero weights, a channel's bias must fit an int32.
        required = np.abs(real).ravel() / (get_input_scale(operator) * MAX_BIAS)
        min_scale[operator.inputs[1]] = np.maximum(min_scale.get(operator.inputs[1], 0.0), required)
    changed = dict(trained)
    for operator in biases:
        weights = operator.inputs[1]
        assert weights and weights.quantization
        if get_bias(operator) in trained and (min_scale[weights] > weights.quantization.scale).any():
            changed.setdefault(weights, dequantize_constant(weights))
    integer_biases = {get_bias(operator) for operator in biases}
    for tensor, real in changed.items():
        if tensor not in integer_biases:
            store_constant(tensor, real, min_scale.get(tensor, 0.0))
    for graph, operator in layers:
        if operator in biases and not (changed.keys() | widened).isdisjoint(operator.inputs):
            store_bias(graph, operator, biases[operator])
    if len(model.main.tensors) > tensor_count:
        model.metadata.pop(OFFLINE_PLAN_METADATA, None)


def is_integer_layer(operator: Operator) -> bool:
    x, weights = (*operator.inputs, None, None)[:2]
    is_quantized = x and QuantizationParams.from_tensor(x) and weights and weights.quantization
    return operator.code in LAYERS and bool(is_quantized)


def get_bias(operator: Operator) -> Tensor | None:
    bias = operator.inputs[2] if len(operator.inputs) > 2 else None
    return bias if bias and bias.data is not None else None


def get_input_scale(operator: Operator) -> float:
    assert operator.inputs[0] and operator.inputs[0].quantization
    return float(operator.inputs[0].quantization.scale[0])


def store_constant(tensor: Tensor, real: Array, min_scale: Array | float) -> None:
    if tensor.quantization is None:
        is_in_range = np.abs(real).max() <= np.finfo(tensor.dtype).max
        require(is_in_range, f"training diverged: {tensor.name!r} no longer fits a {tensor.dtype}", OMStatus.NOT_FINITE)
        tensor.data = real.astype(tensor.dtype)
    elif tensor.quantization.zero_point.any() and QuantizationParams.from_tensor(tensor):
        set_quantization(tensor, QuantizationParams.from_range(float(real.min()), float(real.max())), real)
    elif not np.array_equal(real, dequantize_constant(tensor)) or np.any(min_scale > tensor.quantization.scale):
        store_weights(tensor, real, min_scale)


def store_bias(graph: Graph, operator: Operator, real: Array) -> None:
    """Quantizes a bias. Its scale is the input scale times the weight scale, so a shared bias is copied."""
    _, weights, bias = operator.inputs
    assert weights and weights.quantization and bias
    if sum(bias in other.inputs for other in graph.operators) > 1:
        bias = operator.inputs[2] = graph.add_tensor(replace(bias))
    bias.dtype = "int32"
    store_symmetric(bias, real, weights.quantization.scale * np.float32(get_input_scale(operator)))


def set_quantization(tensor: Tensor, params: QuantizationParams, real: Array | None) -> None:
    tensor.data = None if real is None else params.quantize_to_dtype(real, tensor.dtype)
    tensor.quantization = params.to_quantization(tensor.dtype)


def find_tied_groups(model: Model) -> dict[Tensor, set[Tensor]]:
    """Maps each tensor to the tensors that have the same quantization parameters now, and must keep them equal."""
    groups = {tensor: {tensor} for graph in model.graphs for tensor in graph.tensors}
    for operator in (op for graph in model.graphs for op in graph.operators if op.code not in RESCALING):
        ports = [port for i in operator.subgraphs for port in model.graphs[i].inputs + model.graphs[i].outputs]
        first: dict[QuantizationParams, Tensor] = {}
        for tensor in filter(None, [*operator.inputs, *operator.outputs, *ports]):
            params = QuantizationParams.from_tensor(tensor)
            if params and tensor not in (group := groups[first.setdefault(params, tensor)]):
                group |= groups[tensor]
                groups.update(dict.fromkeys(groups[tensor], group))
    return groups


def widen_ranges(model: Model, observed: Mapping[Tensor, Range]) -> set[Tensor]:
    """Returns the changed tensors. Ranges never shrink, because they may cover data that this run did not see."""
    groups, operators = find_tied_groups(model), [op for graph in model.graphs for op in graph.operators]
    fixed = {*model.main.inputs, *(op.outputs[0] for op in operators if op.code in FIXED_OUTPUTS)}
    free = {op.outputs[0] for op in operators if op.code in RESCALING} - fixed
    widened: set[Tensor] = set()
    for tensor in observed:
        group, old = groups[tensor], QuantizationParams.from_tensor(tensor)
        if not old or tensor in widened or (group & fixed and not group & free):
            continue
        lows, highs = zip(*(observed[member] for member in group if member in observed))
        low, high = min(old.low, *lows), max(old.high, *highs)
        if max(old.low - low, high - old.high) > old.scale / 2:
            widened |= group
            for graph in model.graphs:
                for member in [member for member in graph.tensors if member in group]:
                    real = None if member.data is None else dequantize_constant(member)
                    target = insert_requantization(graph, member) if member in fixed else member
                    set_quantization(target, QuantizationParams.from_range(low, high), real)
    return widened


def insert_requantization(graph: Graph, fixed: Tensor) -> Tensor:
    """Adds a QUANTIZE after `fixed`, whose parameters cannot change, and returns the output, whose parameters can."""
    output = graph.add_tensor(replace(fixed, name=f"{fixed.name}/requantized"))
    tied = [operator for operator in graph.operators if fixed in operator.inputs and operator.code not in RESCALING]
    for operator in tied:
        operator.inputs = [output if tensor is fixed else tensor for tensor in operator.inputs]
    graph.operators.insert(graph.operators.index(tied[0]), Operator("QUANTIZE", [fixed], [output], version=2))
    return output
