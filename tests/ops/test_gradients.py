"""Training against the float64 reference, on generated operators and models."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checks import assert_trains_like_reference
from support.graphs import BATCH_SIZES, OPTIMIZERS, Problem, draw_head, draw_losses, draw_problems
from support.model_builder import ModelBuilder
from support.operators import RULES, SEEDS, WIDTHS, draw_single_operator

from micro import LossInfo, OptimizerInfo, TrainingInfo

# After one such step a weight is all but its gradient, with none of that lost to rounding.
REVEALING = OptimizerInfo("sgd", 2.0**20)


@pytest.mark.parametrize("code", RULES)
def test_gradient_of_operator(code):
    @settings(max_examples=settings().max_examples // 2)
    @given(draw_single_operator(code), st.sampled_from([1, 3]))
    def check(builder, batch_size):
        problem = Problem(builder, TrainingInfo(batch_size, LossInfo("mse"), REVEALING))
        assert_trains_like_reference(problem, [problem.generate_batch()])

    check()


@settings(max_examples=settings().max_examples * 4)
@given(draw_problems(), st.integers(1, 9))
def test_gradient_of_model(problem, samples):
    problem.info = replace(problem.info, optimizer=REVEALING)
    assert_trains_like_reference(problem, [problem.generate_batch(samples=min(samples, problem.info.batch_size))])


@given(draw_problems())
def test_several_steps_with_a_short_batch_between(problem):
    short = (problem.info.batch_size + 1) // 2
    assert_trains_like_reference(
        problem, [problem.generate_batch(0), problem.generate_batch(1, short), problem.generate_batch(2)]
    )


@given(st.data(), SEEDS, draw_losses(), BATCH_SIZES)
def test_loss_at_every_position_of_a_sequence(data, seed, loss, batch_size):
    builder = ModelBuilder(seed)
    x = builder.add_input(data.draw(st.integers(1, 4)), data.draw(WIDTHS))
    problem = Problem(
        builder.build_model(draw_head(data.draw, builder, x, loss)), TrainingInfo(batch_size, loss, REVEALING)
    )
    assert_trains_like_reference(problem, [problem.generate_batch()])


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda info: f"{info.name}-{info.momentum}")
def test_optimizer_over_many_steps(optimizer, batch_size):
    builder = ModelBuilder()
    x = builder.add_op("TANH", builder.add_conv(builder.add_input(4, 4, 2), 5, (3, 3)))
    problem = Problem(
        builder.build_model(builder.add_dense(builder.add_reshape(x, 1, -1), 3)),
        TrainingInfo(batch_size, optimizer=optimizer),
    )
    assert_trains_like_reference(problem, [problem.generate_batch(seed) for seed in range(30)])
