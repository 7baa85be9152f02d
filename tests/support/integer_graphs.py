"""Seeded models of every operator that trains in integers, and the float reference for their gradients."""

import autograd.numpy as anp
import numpy as np
from autograd import value_and_grad
from autograd.tracer import getval

from micro.graph.quantization import QuantizationParams, dequantize_constant
from micro.graph.requantization import LAYERS
from micro.graph.training import LOSSES, LossInfo, OptimizerInfo, TrainingInfo
from support.graphs import Problem
from support.model_builder import NONE, RELU, SAME, VALID, ModelBuilder
from support.reference import compute_keras_loss
from support.reference_ops import OPERATORS

RELU6 = 3


def add_random_block(random, builder, x):
    def choose(*options):
        return options[random.integers(len(options))]

    activation, channels, sides = choose(NONE, RELU, RELU, RELU6), x.shape[3], x.shape[1:3]
    window = tuple(int(random.integers(1, min(side, 3) + 1)) for side in sides)
    sliding = {"padding": choose(SAME, VALID), "strides": choose((1, 1), (1, 1), (2, 1), (2, 2))}
    match choose("conv", "pooled", "depthwise", "max", "average", "residual", "concatenation", "dilated", "dense"):
        case "pooled" if min(sides) >= 4:
            y = builder.add_conv(x, choose(3, 9), window, activation, padding=sliding["padding"])
            return builder.add_pool("MAX_POOL_2D", y, (2, 2), strides=(2, 2))
        case "depthwise":
            return builder.add_depthwise(x, choose(1, 1, 2), window, activation, **sliding)
        case "max":
            return builder.add_pool("MAX_POOL_2D", builder.add_depthwise(x, 1, (1, 1)), window, **sliding)
        case "average":
            return builder.add_pool("AVERAGE_POOL_2D", x, window, **sliding)
        case "residual":
            y = builder.add_conv(x, channels, window, activation, padding=SAME)
            return builder.add_op(choose("ADD", "SUB"), x, y, fused_activation_function=choose(NONE, RELU))
        case "concatenation":
            return builder.add_op("CONCATENATION", x, builder.add_conv(x, 2, window, padding=SAME), axis=-1)
        case "dilated":
            return builder.add_conv(x, 4, window, activation, padding=SAME, dilation=(2, 2))
        case "dense":
            return builder.add_dense(x, choose(5, 17), activation)
    return builder.add_conv(x, choose(4, 10), window, activation, **sliding)


def generate_integer_problem(seed, **settings):
    """A float model with int8 training info. Consecutive seeds cycle through the losses."""
    random, builder = np.random.default_rng(seed), ModelBuilder(seed)
    x = builder.add_input(*random.integers(5, 9, 2).tolist(), int(random.integers(1, 4)))
    x = builder.add_conv(x, 4, (2, 2), RELU) if seed % 4 else x
    for _ in range(3):
        x = add_random_block(random, builder, x)
    has_mean = random.integers(2)
    x = (
        builder.add_op("MEAN", x, builder.add_ints([1, 2]), keep_dims=False)
        if has_mean
        else builder.add_reshape(x, 1, -1)
    )
    name = LOSSES[seed % len(LOSSES)]
    loss = LossInfo(name, True if name.endswith("crossentropy") else None, ("mean", "sum")[seed % 3 == 0])
    settings = {"batch_size": 1, "optimizer": OptimizerInfo("sgd", 0.01), "precision": "int8", **settings}
    return Problem(builder.build_model(builder.add_dense(x, 5)), TrainingInfo(loss=loss, **settings))


def round_activation(y, params, is_clamped, is_fused=False):
    """Has the int8 value, and the gradient of `y` wherever no bound applies.

    Among equal values a max pool selects the first or, if fused with a convolution, the largest before rounding.
    """
    levels = params.quantize_values(getval(y)).astype(float)
    rounded = (levels - params.zero_point) * params.scale
    passed = y * ((levels > params.zero_point) & (levels < 255) if is_clamped else 1)
    tie_breaker = getval(y) - rounded if is_fused else -np.arange(y.size).reshape(y.shape) / y.size
    return passed + (rounded + 1e-6 * tie_breaker - getval(passed))


def compute_reference_gradients(model, loss, x, target):
    """Returns the loss of one sample of an int8 model, and its gradients in float64, by tensor name."""
    graph = model.main
    tensors = [tensor for operator in graph.operators if operator.code in LAYERS for tensor in operator.inputs[1:]]

    def compute_loss(parameters):
        values = dict(zip(tensors, parameters))
        values[graph.inputs[0]] = round_activation(x, QuantizationParams.from_tensor(graph.inputs[0]), False)
        for operator in graph.operators:
            y = OPERATORS[operator.code](*(values.get(t, t.data) for t in operator.inputs), **operator.options)
            params = QuantizationParams.from_tensor(output := operator.outputs[0])
            is_clamped = operator.options.get("fused_activation_function")
            values[output] = round_activation(y, params, is_clamped, operator.code == "CONV_2D")
        return compute_keras_loss(loss, values[graph.outputs[0]], anp.array(target, float))

    value, gradients = value_and_grad(compute_loss)([dequantize_constant(tensor).astype(float) for tensor in tensors])
    return value, {tensor.name: gradient for tensor, gradient in zip(tensors, gradients)}


def get_master_weights(session):
    """Returns each layer's weights and bias as real numbers by tensor name, with the bits that `save` rounds away."""
    operators = {op.outputs[0].name: op for op in session.trained_model().main.operators if op.code in LAYERS}
    reals = {}
    for layer in session.program.integer_state.layers:
        _, weights, bias = operators[layer.output.name].inputs
        count, fractions = layer.indices.size, np.zeros(weights.shape)
        residuals = session.storage.view_region(layer.get_region_name("weights"), np.uint8)[count : 2 * count]
        if residuals.size == count and session.program.info.master_weight_bits == 16:
            fractions.flat[layer.indices] = residuals / 256 - 0.5
        reals[weights.name] = (weights.data + fractions) * weights.quantization.dequantize(np.ones(weights.shape))
        reals[bias.name] = dequantize_constant(bias).astype(float)
    return reals
