"""The int8 kernels against LiteRT's reference ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.corpus import to_list, unwrap_single
from support.executors import PythonExecutor
from support.litert import run_litert
from support.model_builder import NONE, RELU6, SAME, VALID, ModelBuilder
from support.operators import ANY_RULES, IMAGE_RULES, SEEDS, create_pair_strategy, draw_shape, draw_single_operator
from support.quantizer import (
    add_io_conversions,
    build_all_kernels_model,
    create_quantization,
    generate_inputs,
    quantize_array,
    quantize_model,
)

import micro
from micro.compiler.driver import compile_model
from micro.graph.model import Operator, Tensor

NOT_IN_LITERT = ("SQUARE", "NEG")
APPROXIMATE = ("DIV", "SQUARED_DIFFERENCE", "L2_NORMALIZATION", "SQRT", "RSQRT", "SOFTMAX")  # each has a test below
EXACT = [code for code in IMAGE_RULES | ANY_RULES if code not in NOT_IN_LITERT + APPROXIMATE]


def measure_litert_difference(model, inputs=None):
    inputs = inputs or generate_inputs(model, 16)
    (actual,), (expected,) = to_list(micro.Session(model).predict(unwrap_single(inputs))), run_litert(model, inputs)
    assert actual.dtype == expected.dtype
    return np.abs(actual.reshape(expected.shape).astype(float) - expected).max()


def build_single_operator(code, shape, seed=0, spread=1.0, lowest=None, operands=1, **options):
    builder = ModelBuilder(seed)
    inputs = [builder.add_input(*shape) for _ in range(operands)]
    for x in inputs:
        builder.probe[x] = spread * (builder.probe[x] if lowest is None else lowest + np.abs(builder.probe[x]))
    return quantize_model(builder.build_model(builder.add_op(code, *inputs, **options)))


@pytest.mark.parametrize("code", EXACT)
def test_operator_equals_litert(code):
    @settings(max_examples=settings().max_examples // (1 if code in IMAGE_RULES else 4))
    @given(draw_single_operator(code), st.booleans())
    def check(builder, per_channel):
        assert measure_litert_difference(quantize_model(builder, per_channel)) == 0

    check()


@given(
    SEEDS,
    st.integers(1, 6),
    st.integers(1, 19),
    create_pair_strategy(3),
    create_pair_strategy(3),
    st.sampled_from([SAME, VALID]),
    st.integers(NONE, RELU6),
    st.booleans(),
)
def test_a_pooled_convolution_equals_litert(seed, inputs, channels, window, pool, padding, activation, per_channel):
    builder, pool = ModelBuilder(seed), (pool[0], pool[1] + 1)
    x = builder.add_conv(builder.add_input(8, 21, inputs), channels, window, activation, padding=padding)
    model = quantize_model(builder.build_model(builder.add_pool("MAX_POOL_2D", x, pool, strides=pool)), per_channel)
    padded_copy = 0 if padding == VALID or window == (1, 1) else (7 + window[0]) * (20 + window[1]) * inputs
    assert ("convolve_pool_int8" in compile_model(model, None).kernels) == (padded_copy <= 8 * 21 * channels)
    assert measure_litert_difference(model) == 0


@given(draw_shape(3), SEEDS, st.floats(0.02, 100))
def test_softmax_equals_litert(shape, seed, spread):
    assert measure_litert_difference(build_single_operator("SOFTMAX", shape, seed, spread, beta=1.0)) == 0


@pytest.mark.parametrize("code", ["TANH", "LOGISTIC", "HARD_SWISH", "ABS", "RELU6", "EXP"])
def test_a_table_equals_litert_at_every_level_and_scale(code):
    levels = np.arange(-128, 128, dtype=np.int8)[None]
    for seed, spread in enumerate(np.geomspace(0.05, 10, 12)):
        assert measure_litert_difference(build_single_operator(code, (256,), seed, spread), [levels]) == 0


@pytest.mark.parametrize(
    ("code", "settings"),
    [
        ("SOFTMAX", {"beta": 0.5}),
        ("L2_NORMALIZATION", {}),
        ("SQUARED_DIFFERENCE", {"operands": 2}),
        ("DIV", {"operands": 2, "lowest": 0.5}),
        ("SQRT", {"lowest": 0.5}),
        ("RSQRT", {"lowest": 0.5}),
    ],
)
def test_an_operator_that_runs_in_float_is_within_one_level(code, settings):
    model = build_single_operator(code, (3, 17), **settings)
    assert measure_litert_difference(model, [np.maximum(x, -127) for x in generate_inputs(model, 16)]) <= 1


@pytest.mark.parametrize("output_scale", [2, 3, 6, 10, 12, 0.25, 1e-7])
def test_a_dense_layer_rounds_ties_as_litert_does(output_scale):
    builder = ModelBuilder()
    model = quantize_model(
        builder.build_model(builder.add_dense(builder.add_input(1), weights=(builder.add_floats([[1]]), None))), False
    )
    (x, weights, _), (y,) = model.main.operators[0].inputs, model.main.outputs
    x.quantization, weights.quantization, y.quantization = (create_quantization(s, 0) for s in (1, 1, output_scale))
    weights.data = np.ones((1, 1), np.int8)
    assert measure_litert_difference(model, [np.arange(-128, 128, dtype=np.int8)[:, None]]) == 0


def test_a_dead_channel_with_a_huge_bias_equals_litert():
    model = build_all_kernels_model(outputs=1)
    _, weights, bias = model.main.operators[0].inputs
    for channel, (scale, value) in enumerate([(1e-8, 2**31 - 10**7), (3e-9, 2**30), (1e-12, -(2**30))]):
        weights.quantization.scale[channel], bias.data[channel] = scale, value
    model.main.outputs = model.main.operators[0].outputs
    assert measure_litert_difference(model) == 0


def test_uint8_ends_equal_litert():
    model = add_io_conversions(build_all_kernels_model(outputs=1), "uint8")
    assert measure_litert_difference(model) == 0


def test_float_ends_equal_litert_and_cost_no_memory():
    inner = build_all_kernels_model(outputs=1)
    model, x = add_io_conversions(inner, "float32"), 2 * np.random.default_rng(0).normal(size=(16, 7, 5, 3))
    assert measure_litert_difference(model, [x.astype(np.float32)]) == 0
    assert compile_model(model, None).arena_bytes == compile_model(inner, None).arena_bytes


@pytest.mark.parametrize("source", ["float32", "int8"])
def test_quantize_equals_litert_on_ties_and_beyond_its_range(source):
    builder = ModelBuilder()
    x, graph = builder.add_input(601), builder.graph
    x.dtype, x.quantization = source, create_quantization(0.25, 5) if source == "int8" else None
    graph.outputs = [graph.add_tensor(Tensor("y", x.shape, "int8", quantization=create_quantization(0.5, -3)))]
    graph.operators.append(Operator("QUANTIZE", [x], graph.outputs))
    real = np.arange(-300, 301, dtype=np.float32)[None] / 4
    samples = quantize_array(real, x.quantization) if x.quantization else real
    (expected,) = run_litert(builder.model, [samples])
    actual = micro.Session(builder.model).predict(samples)
    assert np.array_equal(actual, expected if x.quantization else graph.outputs[0].quantization.dequantize(expected))


def test_float_samples_give_the_real_values_of_the_same_levels():
    model = build_all_kernels_model(outputs=1)
    (x,), (y,), (levels,) = model.main.inputs, model.main.outputs, generate_inputs(model, 8)
    session = micro.Session(model)
    actual = session.predict(x.quantization.dequantize(levels))
    assert np.array_equal(actual, y.quantization.dequantize(session.predict(levels)))


def test_the_plain_kernels_keep_their_contracts_and_give_the_same_levels():
    model = build_all_kernels_model(outputs=1)
    x = model.main.inputs[0].quantization.dequantize(generate_inputs(model, 1)[0])
    assert np.array_equal(PythonExecutor(compile_model(model, None)).predict([x]), micro.Session(model).predict(x)[0])
