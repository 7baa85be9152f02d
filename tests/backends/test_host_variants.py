"""The host selects tiles and fast paths by layer shape. C has neither, and numpy shares no code with either target."""

import subprocess
import sys

import numpy as np
import pytest
from support.checks import assert_trains_like_reference, prepare_session
from support.devices import CTrainer, dump_checkpoint
from support.graphs import Problem
from support.model_builder import NONE, RELU, RELU6, RELU_N1_TO_1, SAME, TANH, ModelBuilder

from micro import MicroError, OptimizerInfo, TrainingInfo
from micro.backends.host.panels import get_max_terms

SGD = TrainingInfo(1, optimizer=OptimizerInfo("sgd", 0.01))
ADAM = TrainingInfo(3, optimizer=OptimizerInfo("adam", 0.001))
MIXED = TrainingInfo(3, optimizer=ADAM.optimizer, precision="mixed_float16")
PANEL_LIMITS = [get_max_terms(lanes) for lanes in (8, 16, 32, 64)]  # the maximum reduction length for each tile width


def build_dense_model(*widths, activation=RELU, has_bias=True):
    builder = ModelBuilder()
    x = builder.add_input(widths[0])
    for width in widths[1:]:
        kernel, bias = builder.add_dense_weights(x.shape[-1], width, has_bias)
        kernel.data[:, ::5] = -0.0  # as pruning leaves them; adding a zero to one would change its sign
        x = builder.add_dense(x, activation=activation, weights=(kernel, bias))
    return builder.build_model(builder.add_dense(x, 3))


def build_conv_model(*channels):
    builder = ModelBuilder()
    x = builder.add_input(4, 3, 2)
    for count in channels:
        x = builder.add_conv(x, count, (3, 3), RELU, padding=SAME)
    return builder.build_model(
        builder.add_dense(builder.add_reshape(builder.add_depthwise(x, 1, (3, 3), padding=SAME), 1, -1), 3)
    )


def build_pooled_model(*channels):
    builder = ModelBuilder()
    x = builder.add_input(8, 10, 2)
    for count in channels:
        x = builder.add_pool(
            "MAX_POOL_2D", builder.add_conv(x, count, (3, 3), RELU, padding=SAME), (2, 2), strides=(2, 2)
        )
    return builder.build_model(builder.add_dense(builder.add_reshape(x, 1, -1), 3))


CASES = {
    "whole tiles": (build_dense_model, 64, 128, 64, 32),
    "ragged tiles": (build_dense_model, 37, 77, 53, 121, 9),
    "one input": (build_dense_model, 1, 33, 49),
    "convolutions": (build_conv_model, 13, 64, 59),
    "pooled convolutions": (build_pooled_model, 11, 32, 29),
    "taps that exceed a panel": (build_conv_model, 16, 133, 8, 134),
    "pooled taps that exceed a panel": (build_pooled_model, 133, 134, 9),
    "reductions that exceed a panel": (build_dense_model, 3, 32, 1200, 16, 1201),
    **{f"pooled taps near {limit}": (build_pooled_model, limit // 9, limit // 9 + 1, 32) for limit in PANEL_LIMITS[:3]},
    **{
        f"reductions of {limit}": (build_dense_model, 3, n, limit, n, limit + 1)
        for n, limit in zip((8, 16, 32, 64), PANEL_LIMITS)
    },
}


def generate_samples(session, count=12):
    """Every third sample has zeros, so that a run enters and leaves the lookahead fast path."""
    random = np.random.default_rng(0)
    x = random.normal(size=(count, session.handler.widths[0])).astype(np.float32)
    x[2::3, ::2] = 0
    x[:, ::5] *= np.arange(count)[:, None] > 2
    return x, random.normal(size=(count, 3)).astype(np.float32)


@pytest.mark.parametrize("info", [SGD, ADAM, MIXED], ids=["sgd", "adam", "mixed"])
@pytest.mark.parametrize("case", CASES)
def test_c_gives_the_same_bits(case, info, tmp_path):
    build_model, *sizes = CASES[case]
    session = prepare_session(build_model(*sizes).model, info, ram="1024M")
    trainer, (x, y) = CTrainer(session, tmp_path), generate_samples(session)
    for part in (slice(3), slice(3, None)):  # At first the pruned weights see only zeros.
        trainer.train(x[part], y[part])
        session.handler.feed(x[part], y[part])
        assert trainer.dump_checkpoint() == dump_checkpoint(session, tmp_path)


@pytest.mark.parametrize("activation", [RELU, RELU6, RELU_N1_TO_1, TANH, NONE])
@pytest.mark.parametrize("has_bias", [True, False])
def test_the_fused_backward_pass_trains_like_the_reference(activation, has_bias):
    """With no biases, half the first layer's units give zero. Only at a ReLU does that stop the gradient."""
    problem = Problem(build_dense_model(7, 50, 67, activation=activation, has_bias=has_bias), SGD)
    problem.model.main.operators[0].inputs[1].data[::2] = 0
    assert "backprop_update_dense_row" in prepare_session(problem.model, SGD).program.kernels
    assert_trains_like_reference(problem, [problem.generate_batch(seed) for seed in range(3)])


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("ram", [None, "min"])
def test_lookahead_is_bit_identical(has_bias, ram, tmp_path):
    model = build_dense_model(41, 70, 20, has_bias=has_bias).model
    fused, stepwise = (prepare_session(model, SGD, ram=ram) for _ in range(2))
    x, y = generate_samples(fused)
    assert ram or fused.handler.lookahead is not None
    order = stepwise.handler.get_shuffled_indices(0, len(x), len(x))
    losses = [stepwise.train_step(x[[i]], y[[i]]) for i in order]
    assert fused.fit(x, y).loss == [pytest.approx(np.mean(losses), rel=1e-12)]
    for actual, expected in zip(*(session.trained_model().main.tensors for session in (fused, stepwise))):
        assert actual.data is None or actual.data.tobytes() == expected.data.tobytes()


@pytest.mark.parametrize("array_index", [0, 1])
def test_a_bad_sample_stops_a_lookahead_run_after_the_valid_ones(array_index, tmp_path):
    stopped, reference = (prepare_session(build_dense_model(41, 70).model, SGD) for _ in range(2))
    data = [array[[3, 4, 6, 7]] for array in generate_samples(stopped)]
    reference.handler.feed(*(array[:2] for array in data))
    data[array_index][2, 1] = np.nan
    with pytest.raises(MicroError, match=["sample holds NaN", "target is not finite"][array_index]):
        stopped.handler.feed(*data)
    assert dump_checkpoint(stopped, tmp_path) == dump_checkpoint(reference, tmp_path)


def test_a_thread_with_a_small_stack_can_train():
    """Runs in a subprocess, since a stack overflow would crash pytest."""
    program = """
import os, threading, numpy as np, micro
from micro.graph.layers import Dense
session = micro.Session(micro.sequential((8,), [Dense(64, "relu"), Dense(1100, "relu"), Dense(3)]))
session.set_train_info(micro.TrainingInfo(8))
session.prepare()
x, y = np.ones((8, 8), np.float32), np.ones((8, 3), np.float32)
session.train_step(x, y)
threading.stack_size(max(52 << 10, os.sysconf("SC_THREAD_STACK_MIN")))  # the least that Python 3.14 allows
threading.Thread(target=lambda: print(session.train_step(x, y))).start()
"""
    assert float(subprocess.check_output([sys.executable, "-c", program])) > 0
