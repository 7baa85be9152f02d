"""Converts a float model to int8, given the range of each activation. Its inputs and outputs stay float32."""

import copy
import math
from collections.abc import Callable, Container, Mapping
from dataclasses import replace

import numpy as np

from micro.base.errors import OMStatus, require
from micro.graph.model import OFFLINE_PLAN_METADATA, Graph, Model, Operator, Tensor
from micro.graph.quantization import QuantizationParams, dequantize_constant, store_symmetric
from micro.graph.requantization import LAYERS, RESCALING, Range, get_bias, get_input_scale, set_quantization
from micro.graph.scaling import replace_port

SCALING = ("ADD", "SUB", "MUL", "DIV")
INT8_VERSIONS = {  # the operators that can be converted, with the first version of each that takes int8
    **{"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 4},
    **dict.fromkeys(("ADD", "SUB", "MUL", "MEAN", "SUM", "MAX_POOL_2D", "AVERAGE_POOL_2D", "REDUCE_MAX"), 2),
    **dict.fromkeys(("SOFTMAX", "LOGISTIC", "TANH", "RELU", "RELU6", "PAD", "CONCATENATION", "TRANSPOSE"), 2),
    **dict.fromkeys(("STRIDED_SLICE", "SLICE", "SPLIT", "GATHER"), 2),
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "SHAPE"), 1),
}
FIXED_QUANTIZATION = {
    "SOFTMAX": QuantizationParams(1 / 256, 0),
    "LOGISTIC": QuantizationParams(1 / 256, 0),
    "TANH": QuantizationParams(1 / 128, 128),
}
RELU_CODES = (1, 3)  # of fused_activation_function
MAX_INITIAL_WEIGHT = 112  # At 127, the first update would double the scale of every other channel.
MIN_CHANNEL_SHARE = 1 / 64  # of the tensor's largest weight: a dead channel keeps room to train
MAX_INITIAL_BIAS = 1 << 24


def is_float_model(model: Model) -> bool:
    """Whether no activation is quantized. Weights may be."""
    return not any(tensor.data is None and QuantizationParams.from_tensor(tensor) for tensor in model.main.tensors)


def list_float_activations(graph: Graph) -> list[Tensor]:
    return [tensor for tensor in graph.tensors if tensor.data is None and tensor.dtype == "float32"]


def group_tensors(
    graph: Graph, separating_codes: Container[str], is_member: Callable[[Tensor], bool]
) -> dict[Tensor, tuple[Tensor, ...]]:
    """Joins the operands and results of each operator, except for `separating_codes`. Returns each member's group."""
    groups: dict[Tensor, tuple[Tensor, ...]] = {tensor: (tensor,) for tensor in graph.tensors if is_member(tensor)}
    for operator in graph.operators:
        if operator.code not in separating_codes:
            tensors = (tensor for tensor in (*operator.inputs, *operator.outputs) if tensor in groups)
            joined = tuple(dict.fromkeys(member for tensor in tensors if tensor for member in groups[tensor]))
            groups |= dict.fromkeys(joined, joined)
    return groups


def find_float_operators(graph: Graph, has_scaled_outputs: bool) -> set[Operator]:
    """Returns those that scale an input, or convert an output to the targets' units, with constants."""
    producers = {operator.outputs[0]: operator for operator in graph.operators}
    found, scaled = set[Operator](), set[Tensor | None](graph.inputs)
    for operator in graph.operators:
        is_scaling = operator.code in SCALING and any(tensor and tensor.data is not None for tensor in operator.inputs)
        if is_scaling and not scaled.isdisjoint(operator.inputs):
            found.add(operator)
            scaled.update(operator.outputs)
    for tensor in graph.outputs if has_scaled_outputs else ():
        shift = producers.get(tensor)
        if shift and shift.code == "ADD" and (x := shift.inputs[0]) in producers and x and producers[x].code == "MUL":
            found.update((shift, producers[x]))
    return found


def find_entry_tensors(graph: Graph, has_scaled_outputs: bool) -> list[Tensor]:
    """Returns the inputs, after any scaling, that the converted model quantizes."""
    in_float = find_float_operators(graph, has_scaled_outputs)
    floats = {*graph.inputs, *(operator.outputs[0] for operator in in_float)}
    operands = (tensor for operator in graph.operators if operator not in in_float for tensor in operator.inputs)
    return list(dict.fromkeys(tensor for tensor in operands if tensor in floats and tensor))


def convert_to_int8(model: Model, ranges: Mapping[int, Range], has_scaled_outputs: bool) -> Model:
    """`ranges` is keyed by tensor index. Operators keep their order, with QUANTIZE and DEQUANTIZE between them."""
    model = copy.deepcopy(model)
    model.metadata.pop(OFFLINE_PLAN_METADATA, None)
    graph = model.main
    observed = {graph.tensors[index]: extent for index, extent in ranges.items()}
    in_float = find_float_operators(graph, has_scaled_outputs)
    converted = [op for op in graph.operators if op not in in_float and has_real_tensor(op)]
    unknown = sorted({operator.code for operator in converted} - INT8_VERSIONS.keys())
    message = f"`precision=int8` cannot convert {', '.join(unknown)} to integers: use another `precision`"
    require(not unknown, message, OMStatus.UNSUPPORTED_OP)
    require(len(model.graphs) == 1, "`precision=int8` cannot convert a model with several subgraphs")

    for tensor in find_entry_tensors(graph, has_scaled_outputs):
        inner = graph.add_tensor(replace(tensor, name=f"{tensor.name}/quantized"))
        observed[inner], users = observed[tensor], [operator for operator in converted if tensor in operator.inputs]
        replace_operand(users, tensor, inner)
        graph.operators.insert(graph.operators.index(users[0]), Operator("QUANTIZE", [tensor], [inner]))
    for operator in converted:
        for tensor in operator.outputs:
            users = [user for user in in_float if tensor in user.inputs]
            if users or tensor in graph.outputs:
                outer = graph.add_tensor(replace(tensor))  # It keeps the name, which the layer's and the port's share.
                replace_operand(users, tensor, outer)
                replace_port(model, tensor, outer)
                graph.outputs = [outer if output is tensor else output for output in graph.outputs]
                dequantize = Operator("DEQUANTIZE", [tensor], [outer], version=2)
                graph.operators.insert(graph.operators.index(operator) + 1, dequantize)
    copy_shared_constants(graph, converted)
    quantize_activations(graph, converted, observed)
    for operator in converted:
        operator.version = max(
            operator.version, INT8_VERSIONS[operator.code] + bool(operator.options.get("keep_num_dims"))
        )
        if operator.code in LAYERS:
            quantize_layer(operator)
    return model


def has_real_tensor(operator: Operator) -> bool:
    return any(tensor and tensor.dtype.startswith("float") for tensor in (*operator.inputs, *operator.outputs))


def replace_operand(operators: list[Operator], old: Tensor, new: Tensor) -> None:
    for operator in operators:
        operator.inputs = [new if tensor is old else tensor for tensor in operator.inputs]


def copy_shared_constants(graph: Graph, operators: list[Operator]) -> None:
    """A bias's scale depends on its operator. Shared weights stay shared, since they are one parameter."""
    for operator in operators:
        for index, tensor in enumerate(operator.inputs):
            is_weights = operator.code in LAYERS and index == 1
            if not tensor or tensor.data is None or tensor.dtype != "float32" or is_weights:
                continue
            if sum(tensor in other.inputs for other in graph.operators) > 1:
                operator.inputs[index] = graph.add_tensor(replace(tensor))


def quantize_activations(graph: Graph, operators: list[Operator], observed: Mapping[Tensor, Range]) -> None:
    """Also quantizes the constant operands of operators other than layers."""
    producers = {tensor: operator for operator in operators for tensor in operator.outputs}
    operands = {tensor for op in operators for tensor in op.inputs[: 1 if op.code in LAYERS else None]}
    members = {tensor for tensor in (*producers, *operands) if tensor and tensor.dtype == "float32"}
    for group in dict.fromkeys(group_tensors(graph, RESCALING, members.__contains__).values()):
        extents = [observed.get(t, (0.0, 0.0)) if t.data is None else (t.data.min(), t.data.max()) for t in group]
        low, high = float(min(low for low, _ in extents)), float(max(high for _, high in extents))
        high, sources = high if high or low else 1.0, [producers[tensor] for tensor in group if tensor in producers]
        params = QuantizationParams.from_range(low, high)
        if any(op.code in LAYERS and op.options.get("fused_activation_function") not in RELU_CODES for op in sources):
            params = QuantizationParams(float(np.float32(max(-low, high) / 127)), 128)  # Training may flip its sign.
        params = next((FIXED_QUANTIZATION[op.code] for op in sources if op.code in FIXED_QUANTIZATION), params)
        for tensor in group:
            tensor.dtype = "int8"
            set_quantization(tensor, params, tensor.data)


def quantize_layer(operator: Operator) -> None:
    """Gives the weights a scale for each output channel."""
    weights, bias, axis = operator.inputs[1], get_bias(operator), 3 if operator.code == "DEPTHWISE_CONV_2D" else 0
    message = f"`precision=int8` cannot convert a {operator.code} whose weights are not a constant"
    require(weights and weights.data is not None, message, OMStatus.UNSUPPORTED_OP)
    assert weights
    real, x_scale = dequantize_constant(weights), get_input_scale(operator)
    require(np.isfinite(real).all(), f"{weights.name!r} is not finite", OMStatus.NOT_FINITE)
    peaks = np.abs(np.moveaxis(real, axis, 0)).reshape(real.shape[axis], -1).max(axis=1)
    scales = (
        np.maximum(peaks, MIN_CHANNEL_SHARE * (peaks.max() or 1 / math.sqrt(real.size / peaks.size)))
        / MAX_INITIAL_WEIGHT
    )
    if bias:
        scales = np.maximum(scales, np.abs(dequantize_constant(bias)).ravel() / (x_scale * MAX_INITIAL_BIAS))
    if not (weights.dtype == "int8" and weights.quantization):
        weights.dtype = "int8"
        store_symmetric(weights, real, scales, axis)
    if bias and weights.quantization:
        real, bias.dtype = dequantize_constant(bias), "int32"
        store_symmetric(bias, real, weights.quantization.scale * np.float32(x_scale))
    operator.options.pop("asymmetric_quantize_inputs", None)
