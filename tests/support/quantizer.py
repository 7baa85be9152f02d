"""Quantizes a Sketch by TensorFlow's rules, with none of the product's code. Its one probe sample sets the ranges."""

import copy
from dataclasses import replace

import numpy as np

from micro.graph.model import Operator, Quantization
from support.model_builder import RELU, RELU_N1_TO_1, SAME, ModelBuilder

CHANNEL_AXES = {"FULLY_CONNECTED": 0, "CONV_2D": 0, "DEPTHWISE_CONV_2D": 3}
FIXED = {
    "SOFTMAX": (1 / 256, -128),
    "LOGISTIC": (1 / 256, -128),
    "TANH": (1 / 128, 0),
    "L2_NORMALIZATION": (1 / 128, 0),
}
FREE = """ADD SUB MUL DIV SQUARED_DIFFERENCE MEAN SUM RELU RELU6 RELU_N1_TO_1 LEAKY_RELU HARD_SWISH EXP SQRT RSQRT
    ABS""".split()  # noqa: SIM905


def create_quantization(scale, zero_point):
    return Quantization(np.array([scale], np.float32), np.array([zero_point]))


def fit_quantization(arrays):
    low, high = min(0, *(np.min(a) for a in arrays)), max(1e-3, *(np.max(a) for a in arrays))
    return create_quantization((high - low) / 255, round(-low * 255 / (high - low)) - 128)


def quantize_array(real, quantization, dtype="int8"):
    limits = np.iinfo(dtype)
    steps = np.rint(real / quantization.scale[0]) + quantization.zero_point[0]
    return np.clip(steps, limits.min, limits.max).astype(dtype)


def quantize_weights(tensor, axis, per_channel):
    others = tuple(k for k in range(len(tensor.shape)) if k != axis or not per_channel)
    scale = (np.abs(tensor.data).max(others, keepdims=True) / 127).astype(np.float32)
    tensor.dtype, tensor.data = "int8", np.rint(tensor.data / scale).astype(np.int8)
    tensor.quantization = Quantization(scale.ravel(), np.zeros(scale.size, np.int64), axis * per_channel)


def quantize_model(builder, per_channel=True):
    model, probe = copy.deepcopy((builder.model, builder.probe))
    graph = model.main
    layers = [operator for operator in graph.operators if operator.code in CHANNEL_AXES]
    parameters = {tensor for operator in layers for tensor in operator.inputs[1:]}
    groups = {t: [t] for t in graph.tensors if t.dtype == "float32" and t not in parameters}
    for operator in graph.operators:
        if operator.code not in (*CHANNEL_AXES, *FIXED, *FREE):
            joined = [member for t in operator.inputs + operator.outputs for member in groups.get(t, ())]
            groups |= dict.fromkeys(joined, tuple(dict.fromkeys(joined)))
    fixed = {op.outputs[0]: create_quantization(*FIXED[op.code]) for op in graph.operators if op.code in FIXED}
    for tensor, group in groups.items():
        seen = fit_quantization([probe.get(member, member.data) for member in group])
        tensor.dtype, tensor.quantization = "int8", next((fixed[t] for t in group if t in fixed), seen)
    for tensor in (tensor for tensor in groups if tensor.data is not None):
        tensor.data = np.asarray(quantize_array(tensor.data, tensor.quantization))
    for operator in layers:
        x, weights, bias = operator.inputs
        if weights.dtype == "float32":
            quantize_weights(weights, CHANNEL_AXES[operator.code], per_channel)
        if bias:
            scale = x.quantization.scale * weights.quantization.scale
            data, quantization = np.rint(bias.data / scale), Quantization(scale, np.zeros(scale.size, np.int64))
            stored = replace(bias, dtype="int32", data=data.astype(np.int32), quantization=quantization)
            operator.inputs[2] = graph.add_tensor(stored)
    return model


def add_io_conversions(model, dtype):
    """As the converter wraps an int8 model for float32 or uint8 inputs and outputs."""
    graph = (model := copy.deepcopy(model)).main

    def outer(tensor):
        shifted = create_quantization(tensor.quantization.scale[0], tensor.quantization.zero_point[0] + 128)
        return graph.add_tensor(replace(tensor, dtype=dtype, quantization=shifted if dtype == "uint8" else None))

    (x,), (y,) = graph.inputs, graph.outputs
    graph.inputs, graph.outputs = [outer(x)], [outer(y)]
    graph.operators.insert(0, Operator("QUANTIZE", list(graph.inputs), [x]))
    graph.operators.append(Operator("QUANTIZE" if dtype == "uint8" else "DEQUANTIZE", [y], list(graph.outputs)))
    return model


def generate_inputs(model, count, seed=0):
    """For each input, in its own type."""
    random = np.random.default_rng(seed)
    return [random.integers(0, 256, (count, *x.shape[1:]), np.uint8).view(x.dtype) for x in model.main.inputs]


def build_all_kernels_model(outputs=2):
    """Odd sizes throughout, a softmax on each output, and one channel whose scale is above 1.

    With two outputs it also has an operator that runs in float.
    """
    builder = ModelBuilder()
    x = builder.add_conv(builder.add_input(7, 5, 3), 5, (3, 3), RELU, padding=SAME)
    x = builder.add_op(
        "ADD", x, builder.add_depthwise(x, 1, (3, 3), padding=SAME), fused_activation_function=RELU_N1_TO_1
    )
    x = builder.add_pool("AVERAGE_POOL_2D", builder.add_pool("MAX_POOL_2D", x, (2, 2)), (2, 2), padding=SAME)
    x = builder.add_conv(builder.add_op("MUL", x, builder.add_op("LOGISTIC", x)), 19, (2, 2), padding=SAME)
    x = builder.add_pool("MAX_POOL_2D", builder.add_conv(x, 6, (2, 3), RELU, padding=SAME), (1, 2), strides=(1, 2))
    x = builder.add_op("MEAN", builder.add_op("CONCATENATION", x, x, axis=2), builder.add_ints([1]), keep_dims=False)
    x = builder.add_reshape(builder.add_op("HARD_SWISH", x), 1, -1)
    x = builder.add_op("L2_NORMALIZATION", x) if outputs > 1 else x
    model = quantize_model(
        builder.build_model(*(builder.add_op("SOFTMAX", builder.add_dense(x, 7), beta=1.0) for _ in range(outputs)))
    )
    _, weights, bias = model.main.operators[1].inputs
    for tensor in (weights, bias):
        tensor.quantization.scale[2] *= 1000
    return model


def build_wide_model():
    """Its features and weights are large enough for the compiler to dequantize them in slices."""
    builder = ModelBuilder()
    x = builder.add_conv(builder.add_input(12, 2, 24), 32, (1, 1), RELU)
    x = builder.add_conv(builder.add_conv(x, 44, (2, 1), RELU, padding=SAME), 40, (1, 1), strides=(1, 2))
    x = builder.add_dense(builder.add_reshape(x, 1, -1), 21, RELU)
    return quantize_model(builder.build_model(builder.add_dense(x, 3)))
