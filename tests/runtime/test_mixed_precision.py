"""Activations and gradients as float16, with dynamic loss scaling."""

import numpy as np
import pytest
from support.checks import prepare_session
from support.corpus import MODEL_NAMES, Golden, create_training_info, get_model_path, get_shared_file, unwrap_single

import micro
from micro.kernels.optimizers import INITIAL_LOSS_SCALE, SCALE_GROWTH_INTERVAL
from micro.kernels.state import StateIndex


def create_session(name, *setting, precision="mixed_float16", ram=None):
    info = create_training_info(name, *setting, precision=precision)
    return prepare_session(get_model_path(name), info, None, ram=ram)


def get_learned_state(session):
    storage = session.storage
    views = [(storage.weights(p), *storage.optimizer_variables(p)) for p in session.program.parameters]
    return [view.tobytes() for group in views for view in group]


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_it_follows_the_float32_losses_to_float16_rounding(name):
    session, golden = create_session(name, "sgd"), Golden.load(name)
    losses = [session.train_step(unwrap_single(inputs), target) for inputs, target in golden.list_batches()]
    assert session.storage.step == 6
    np.testing.assert_allclose(losses, golden.get_expected("sgd")[0], rtol=np.finfo(np.float16).eps)


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("name", ["mlp_digits", "cnn_fashion", "fresh_zero_bias", "lstm_seq"])
def test_an_overflowing_step_changes_nothing_but_the_scale(name, batch_size):
    session, golden = create_session(name, "adam", batch_size), Golden.load(name)
    batch = golden.x[:batch_size], golden.y[:batch_size]
    session.train_step(*batch)
    before, session.storage.state[StateIndex.LOSS_SCALE] = get_learned_state(session), 2.0**22
    dropped = 0
    while np.isfinite(session.train_step(*batch)) and session.storage.step == 1:
        dropped += 1
        assert get_learned_state(session) == before
        assert session.storage.state[StateIndex.LOSS_SCALE] == 2.0 ** (22 - dropped)
    assert dropped
    assert get_learned_state(session) != before


def test_overflow_deep_in_the_backward_pass_is_caught_before_the_last_layer_updates():
    model = micro.sequential((4,), [micro.layers.Dense(4), micro.layers.Dense(4)])
    first, last = (operator.inputs[1] for operator in model.main.operators)
    first.data, last.data = first.data * 1e-4, last.data * 1e4
    session = micro.Session(model)
    session.set_train_info(micro.TrainingInfo(1, optimizer=micro.OptimizerInfo("sgd"), precision="mixed_float16"))
    session.prepare()
    before = get_learned_state(session)
    session.train_step(np.ones((1, 4)), np.ones((1, 4)))
    assert (get_learned_state(session), session.storage.step) == (before, 0)


def test_the_scale_grows_while_nothing_overflows():
    session, golden = create_session("logits_head", "sgd", 1), Golden.load("logits_head")
    session.fit(golden.x, golden.y, epochs=SCALE_GROWTH_INTERVAL // 24 + 1)
    assert session.storage.state[StateIndex.LOSS_SCALE] == 2 * INITIAL_LOSS_SCALE


def test_a_sample_beyond_float16_is_refused():
    session, golden = create_session("mlp_digits"), Golden.load("mlp_digits")
    with pytest.raises(micro.MicroError, match="finite float16"):
        session.train_step(golden.x[:8] * 1e6, golden.y[:8])


@pytest.mark.parametrize("name", ["dscnn", "resnet8"])
def test_it_cuts_working_memory_by_two_fifths_and_the_plan_shows_the_checking_pass(name):
    half, full = create_session(name, "sgd", 1), create_session(name, "sgd", 1, precision="float32")
    assert half.plan.working_bytes <= 0.6 * full.plan.working_bytes
    assert 1.5 < half.plan.multiply_adds / full.plan.multiply_adds < 1.7


@pytest.mark.parametrize("name", ["cnn_fashion", "fresh_zero_bias", "gru_seq", "dscnn"])
def test_a_budget_changes_no_bit(name):
    golden, sessions = Golden.load(name), [create_session(name, "adam", 1, ram=ram) for ram in (None, "min")]
    for session in sessions:
        session.fit(golden.x, golden.y)
    assert get_learned_state(sessions[0]) == get_learned_state(sessions[1])


def test_accuracy_on_fashion_stays_within_a_point():
    data, session = np.load(get_shared_file("data/fashion_small.npz")), create_session("cnn_fashion")
    session.fit(data["x_train"] / 255, data["y_train"], epochs=3, shuffle=False)
    assert session.evaluate(data["x_test"] / 255, data["y_test"]).accuracy == pytest.approx(0.824, abs=0.01)
