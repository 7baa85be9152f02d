"""The float64 reference is itself checked: its outputs against LiteRT, its training against Keras and PyTorch."""

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose
from support import corpus
from support.graphs import Problem, draw_problems
from support.litert import run_litert
from support.operators import RULES, draw_single_operator
from support.reference import Reference, run_forward

from micro.formats.model_reader import read_model
from micro.graph.training import TrainingInfo


def assert_agrees_with_litert(problem):
    inputs, _ = problem.generate_batch(samples=2)
    for actual, expected in zip(run_forward(problem.model, inputs), run_litert(problem.model, inputs), strict=True):
        assert_allclose(actual, expected, rtol=0, atol=1e-5 * max(1, np.abs(expected).max()), strict=False)
        assert actual.shape == expected.shape


@pytest.mark.parametrize("code", [code for code in RULES if code != "GRU"])  # LiteRT has no GRU
def test_operator_agrees_with_litert(code):
    @settings(max_examples=settings().max_examples // 4)
    @given(draw_single_operator(code))
    def check(builder):
        assert_agrees_with_litert(Problem(builder, TrainingInfo()))

    check()


@given(draw_problems())
def test_generated_model_agrees_with_litert(problem):
    assert_agrees_with_litert(problem)


@pytest.mark.parametrize("optimizer", corpus.OPTIMIZERS)
@pytest.mark.parametrize(
    "name", ["binary_sigmoid", "regress_tanh", "two_inputs", "torch_cnn", "gru_seq_while", "lstm_seq_fused"]
)
def test_training_matches_goldens(name, optimizer):
    golden = corpus.Golden.load(name)
    reference = Reference(read_model(corpus.get_model_path(name)), corpus.create_training_info(name, optimizer))
    losses, outputs = golden.get_expected(optimizer)
    assert_allclose([reference.train_step(x, [y]) for x, y in golden.list_batches()], losses, rtol=1e-5)
    assert_allclose(reference.predict(golden.inputs)[0], outputs, rtol=0, atol=1e-5)
