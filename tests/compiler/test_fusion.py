"""Every node class, followed by everything that can be fused into it, against the float64 reference."""

from functools import partial

import numpy as np
import pytest
from support.checks import TOLERANCE, compute_relative_error, find_changed_constants, prepare_session, save_and_reload
from support.graphs import Problem
from support.model_builder import NONE, RELU, SAME, ModelBuilder
from support.reference import Reference
from support.reference_ops import OPERATORS

from micro.compiler import fusion
from micro.compiler.pipeline import list_passes
from micro.compiler.unit import CompilationUnit
from micro.compiler.updates import MIN_FUSED_OUTPUTS
from micro.graph.model import Quantization
from micro.graph.training import LossInfo, OptimizerInfo, TrainingInfo
from micro.ir.network import Node
from micro.kernels.activations import ActivationFunction
from micro.ops import import_model
from micro.ops.activations import CLAMPS
from micro.ops.convolution import ConvolutionBase
from micro.ops.integer_nodes import IntegerMaxPool
from micro.ops.parameterized import ParameterizedNode
from micro.ops.partial_pooled import PartialPooledConvolution

SHAPE = (4, 4, 3)  # large enough for a ReLU mask
MSE = LossInfo("mse")
SCHEDULES = {
    "fused SGD": TrainingInfo(1, MSE, OptimizerInfo("sgd", 0.5)),
    "masks": TrainingInfo(2, MSE, OptimizerInfo("sgd", 0.5), biases_only=True),  # No update reads an activation.
}


def make_positive(builder, x):
    return builder.add_op("ADD", builder.add_op("SQUARE", x), builder.add_floats(0.5))


def add_bias(builder, x):
    return builder.add_op("ADD", x, builder.add_bias(x.shape[-1]))


def add_dense(builder, x):
    return builder.add_dense(x, weights=builder.add_dense_weights(x.shape[-1], 3, has_bias=False))


def add_convolution(builder, x, activation=NONE):
    return builder.add_conv(
        x, 3, (2, 2), activation, weights=(builder.add_kernel((3, 2, 2, 3), 12), None), padding=SAME
    )


def add_pool(builder, x, activation=NONE):
    return builder.add_pool("MAX_POOL_2D", x, (2, 1), activation, strides=(2, 1))


def add_function(function, builder, x):
    x = make_positive(builder, x) if function in (ActivationFunction.SQRT, ActivationFunction.RSQRT) else x
    return builder.add_op(function.name, x, **({"alpha": 0.2} if function == ActivationFunction.LEAKY_RELU else {}))


def add_binary(code, builder, x):
    return builder.add_op(code, x, make_positive(builder, add_dense(builder, x)))


def add_quantize(builder, x):
    y = builder.add_op("QUANTIZE", x)
    y.dtype, y.quantization = "int8", Quantization(np.float32([0.05]), np.int64([0]))
    return builder.add_op("DEQUANTIZE", y)


def add_bound(code, builder, x):
    """The bound lies inside the range of `x`, so that some elements are clamped and some are not."""
    values = np.unique(builder.probe[x])
    return builder.add_op(code, x, builder.add_floats(values[len(values) // 2 - 1 :][:2].mean()))


# The class of the last node, and a variant's name: the function that appends it.
PRODUCERS = {
    ("Dense", ""): add_dense,
    ("Convolution", ""): add_convolution,
    ("Depthwise", ""): lambda builder, x: builder.add_depthwise(x, 1, (2, 2), padding=SAME),
    ("PooledConvolution", ""): lambda builder, x: add_pool(builder, add_convolution(builder, x)),
    ("PooledConvolution", "relu"): lambda builder, x: add_pool(builder, add_convolution(builder, x, RELU)),
    ("MaxPool", ""): add_pool,
    ("StridedSum", "average"): lambda builder, x: builder.add_pool("AVERAGE_POOL_2D", x, (2, 2), padding=SAME),
    ("Bias", ""): lambda builder, x: add_bias(builder, builder.add_op("ADD", add_dense(builder, x), x)),
    ("Softmax", ""): lambda builder, x: builder.add_op("SOFTMAX", x, beta=1.0),
    ("ClampOnly", ""): lambda builder, x: builder.add_op("RELU", builder.add_op("RELU_N1_TO_1", x)),
    ("Requantize", ""): add_quantize,
    **{("Activation", function.name): partial(add_function, function) for function in ActivationFunction},
    **{("Binary", code): partial(add_binary, code) for code in ("ADD", "SUB", "MUL", "DIV")},
}
# The rule that is offered the pair, and a variant's name: the function that appends the second node.
CONSUMERS = {
    **{("fuse_epilogues", code): lambda builder, x, code=code: builder.add_op(code, x) for code in CLAMPS},
    **{("fuse_epilogues", code): partial(add_bound, code) for code in ("MAXIMUM", "MINIMUM")},
    ("fuse_epilogues", "zero bound"): lambda builder, x: builder.add_op("MINIMUM", x, builder.add_floats(0)),
    ("fuse_epilogues", "bias"): lambda builder, x: builder.add_op("RELU", add_bias(builder, x)),
    ("fuse_pooling", ""): add_pool,
    ("fuse_pooling", "relu"): partial(add_pool, activation=RELU),
    ("fold_input_permutation", ""): lambda builder, x: builder.add_transpose(x, 0, 3, 1, 2),
    ("fold_input_permutation", "relu"): lambda builder, x: builder.add_transpose(builder.add_op("RELU", x), 0, 3, 1, 2),
}
BASE_CLASSES = {ParameterizedNode, ConvolutionBase}


@pytest.fixture(autouse=True)
def register_quantize(monkeypatch):
    """Outside the frozen prefix, QUANTIZE is the identity."""
    for code in ("QUANTIZE", "DEQUANTIZE"):
        monkeypatch.setitem(OPERATORS, code, lambda x: x)


def build_model(producer, consumer):
    """The last layer is wide enough for the fused backward pass of SGD, which skips inputs that a ReLU zeroed."""
    builder = ModelBuilder()
    x = consumer(builder, PRODUCERS[producer](builder, builder.add_dense(builder.add_input(*SHAPE), 3)))
    return builder.build_model(builder.add_dense(builder.add_reshape(x, 1, x.size), MIN_FUSED_OUTPUTS))


def find_subclasses(base):
    return {subclass for child in base.__subclasses__() for subclass in (child, *find_subclasses(child))}


def test_every_node_class_has_a_case():
    differentiable = {
        node_class for node_class in find_subclasses(Node) if node_class.differentiate is not Node.differentiate
    }
    differentiable.remove(PartialPooledConvolution)  # It is created after the fusions; see test_update_schemes.py.
    differentiable.remove(IntegerMaxPool)  # Likewise; the tests of integer training cover it.
    assert {name for name, _ in PRODUCERS} == {node_class.__name__ for node_class in differentiable - BASE_CLASSES}


def import_unit(model):
    unit = CompilationUnit.from_network(import_model(model))
    return unit.replace(trainable=frozenset(weights.value for weights in unit.nodes[0].constants))


@pytest.mark.parametrize("producer", PRODUCERS, ids="-".join)
def test_producer_builds_its_node_class(producer):
    unit = fusion.fuse_pooling(import_unit(build_model(producer, lambda builder, x: x).model))
    assert type(unit.nodes[-2]).__name__ == producer[0]


def test_every_fusion_pass_has_a_case_that_it_merges():
    passes = {run_pass.__name__: run_pass for run_pass in list_passes().graph if run_pass.__module__ == fusion.__name__}
    units = {
        consumer: import_unit(build_model(("Convolution", ""), CONSUMERS[consumer]).model) for consumer in CONSUMERS
    }
    assert {name for (name, _), unit in units.items() if passes[name](unit).nodes != unit.nodes} == passes.keys()


def test_cases_use_masks_and_the_fused_backward_pass():
    model = build_model(("Softmax", ""), CONSUMERS["fuse_epilogues", "MAXIMUM"]).model
    assert "backprop_update_dense_row" in prepare_session(model, SCHEDULES["fused SGD"]).program.kernels
    assert "apply_gradient_mask" in prepare_session(model, SCHEDULES["masks"]).program.kernels


def measure_update_error(builder, info):
    """The distance from the reference's weights after one step."""
    session = prepare_session(builder.model, info)
    names = {parameter.tensor.name for parameter in session.program.parameters}
    reference = Reference(builder.model, info, [tensor for tensor in builder.graph.tensors if tensor.name in names])
    inputs, targets = Problem(builder, info).generate_batch()
    session.train_step(inputs[0], targets[0])
    reference.train_step(inputs, targets)
    trained = {parameter.tensor.name: session.storage.weights(parameter) for parameter in session.program.parameters}
    return compute_relative_error(
        [trained[tensor.name].reshape(tensor.shape) for tensor in reference.weights], list(reference.weights.values())
    )


@pytest.mark.parametrize("consumer", CONSUMERS, ids="-".join)
@pytest.mark.parametrize("producer", PRODUCERS, ids="-".join)
def test_fused_pair_trains_like_the_reference(producer, consumer):
    builder = build_model(producer, CONSUMERS[consumer])
    errors = {name: measure_update_error(builder, info) for name, info in SCHEDULES.items()}
    assert all(error <= TOLERANCE for error in errors.values()), errors


@pytest.mark.parametrize("biases_only", [False, True])
@pytest.mark.parametrize(
    ("code", "bound"), [("MAXIMUM", 10.3), ("MINIMUM", -10.3), ("MAXIMUM", 10.1), ("MINIMUM", -10.1)]
)
def test_bound_that_float16_rounds_still_stops_the_gradient(code, bound, biases_only):
    builder = ModelBuilder()
    builder.build_model(
        builder.add_dense(
            builder.add_op(code, builder.add_dense(builder.add_input(3), 64), builder.add_floats(bound)), 2
        )
    )
    info = TrainingInfo(1, MSE, OptimizerInfo("sgd", 1e-5), biases_only=biases_only, precision="mixed_float16")
    session = prepare_session(builder.model, info)
    for seed in range(20):  # The loss scale needs some steps to settle.
        session.train_step(*(arrays[0] for arrays in Problem(builder, info).generate_batch(seed)))
    first_layer, last_layer = ({tensor.name for tensor in op.inputs} for op in builder.graph.operators[::2])
    updated = find_changed_constants(builder.model, save_and_reload(session))
    assert updated & last_layer
    assert not updated & first_layer
