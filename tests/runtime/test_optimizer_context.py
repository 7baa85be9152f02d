"""RunOptimizerContext, and the learning-rate schedule."""

import dataclasses
import math

import numpy as np
import pytest
from support.checks import prepare_session
from support.corpus import Golden, create_training_info, get_model_path, to_list, unwrap_single
from support.reference import Reference

import micro


def apply_sgd(context):
    context.apply_gradient(context.learning_rate)


def apply_adam(context):
    (m, v), g, steps = context.optimizer_variables, context.gradient, context.iteration + 1
    context.apply_loss_scale(g)
    m += 0.1 * (g - m)
    v += 0.001 * (g * g - v)
    rate = context.learning_rate * math.sqrt(1 - 0.999**steps) / (1 - 0.9**steps)
    context.apply_gradient(rate, m / (np.sqrt(v) + 1e-7))


def create_session(name, info, **options):
    return prepare_session(get_model_path(name), info, None, **options)


@pytest.mark.parametrize("optimizer", [apply_sgd, apply_adam])
@pytest.mark.parametrize("precision", ["float32", "mixed_float16"])
@pytest.mark.parametrize("name", ["mlp_digits", "cnn_fashion", "torch_cnn", "gru_seq"])
def test_optimizers_written_on_the_context_agree_with_the_built_in_ones(name, precision, optimizer):
    info, golden = (
        create_training_info(name, optimizer.__name__.removeprefix("apply_"), precision=precision),
        Golden.load(name),
    )
    built_in, custom = create_session(name, info), create_session(name, info, store_gradients=True)
    # In float16 a last-place difference in a weight can flip a rounding, so only the first step compares tightly.
    for inputs, target in golden.list_batches()[: 1 if built_in.program.half else None]:
        loss = built_in.train_step(unwrap_single(inputs), target)
        assert custom.train_step(unwrap_single(inputs), target, optimizer) == pytest.approx(loss, rel=1e-5)
    assert custom.storage.step == built_in.storage.step
    for a, b in zip(built_in.program.parameters, custom.program.parameters, strict=True):
        np.testing.assert_allclose(custom.storage.weights(b), built_in.storage.weights(a), atol=1e-6)


def test_the_context_shows_the_true_gradient_in_the_files_layout():
    info, (inputs, target) = create_training_info("cnn_fashion"), Golden.load("cnn_fashion").list_batches()[0]
    session, seen = create_session("cnn_fashion", info, store_gradients=True), []
    short = [x[:5] for x in inputs], target[:5]
    session.train_step(
        unwrap_single(short[0]), short[1], lambda context: seen.append((context, context.gradient.copy()))
    )
    _, expected = Reference(session.model, info).compute_loss_and_gradients(short[0], to_list(short[1]))
    by_name = {tensor.name: gradient for tensor, gradient in expected.items()}
    for parameter, (context, gradient) in zip(session.program.parameters, seen, strict=True):
        np.testing.assert_allclose(gradient, by_name[parameter.tensor.name], atol=1e-6)
        np.testing.assert_array_equal(context.weight_fp32, parameter.tensor.data)
        assert (context.iteration, context.is_mixed_precision, context.ready_to_use) == (0, False, False)
        with pytest.raises(micro.MicroError, match="has expired"):
            context.apply_gradient(0.1)


def test_a_custom_optimizer_needs_stored_gradients():
    golden = Golden.load("mlp_digits")
    with pytest.raises(micro.MicroError, match="store_gradients=True"):
        create_session("mlp_digits", create_training_info("mlp_digits")).train_step(
            golden.x[:8], golden.y[:8], apply_sgd
        )


@pytest.mark.parametrize("shape", ["cosine", "linear"])
def test_the_schedule_follows_its_formula(shape):
    schedule, golden = micro.Schedule(20, final=0.1, warmup_steps=4, shape=shape), Golden.load("mlp_digits")
    info = dataclasses.replace(
        create_training_info("mlp_digits"), optimizer=micro.OptimizerInfo("sgd", 0.5, schedule=schedule)
    )
    session, rates = create_session("mlp_digits", info, store_gradients=True), {}
    for _ in range(30):
        session.train_step(golden.x[:1], golden.y[:1], lambda c: rates.update({c.iteration: c.learning_rate}))
    done = np.minimum(np.arange(26) / 20, 1)
    left = (1 + np.cos(np.pi * done)) / 2 if shape == "cosine" else 1 - done
    np.testing.assert_allclose(list(rates.values()), 0.5 * np.r_[np.arange(4) / 4, 0.1 + 0.9 * left], atol=1e-6)


def test_a_scheduled_step_equals_one_at_that_rate():
    golden, info = Golden.load("mlp_digits"), create_training_info("mlp_digits")
    warming = micro.OptimizerInfo("adam", 0.004, schedule=micro.Schedule(10, warmup_steps=4))
    scheduled, by_hand = (
        create_session("mlp_digits", dataclasses.replace(info, optimizer=warming)),
        create_session("mlp_digits", info),
    )
    for step in range(3):
        by_hand.storage.set_learning_rate(0.001 * step)  # The session's setter refuses the first rate, 0.
        for session in (scheduled, by_hand):
            session.train_step(golden.x[:8], golden.y[:8])
    np.testing.assert_array_equal(scheduled.predict(golden.x), by_hand.predict(golden.x))
