"""Release 0.1.0 trained a second bias in a SimpleRNN. Its checkpoints and models still open whole."""

import shutil

import numpy as np
import pytest
from support.checks import TOLERANCE, compute_relative_error, get_constants, prepare_session, save_and_reload
from support.command import run_command
from support.corpus import ROOT
from support.reference import Reference, run_forward

import micro
from micro.base.errors import MicroError
from micro.formats.model_reader import read_model
from micro.graph.training import LossInfo, OptimizerInfo, TrainingInfo

RELEASED = ROOT / "tests" / "compatibility" / "released"
MODEL, CHECKPOINT, DATA = (RELEASED / f"simple_rnn.{suffix}" for suffix in ("tflite", "ckpt", "npz"))
TRAINED, RESUMED = (RELEASED / f"simple_rnn.{stage}.tflite" for stage in ("trained", "resumed"))
INFO = TrainingInfo(2, LossInfo("mse"), OptimizerInfo("adam", 0.01))
X, Y = (np.load(DATA)[name] for name in "xy")


def assert_same_constants(model, expected_path):
    np.testing.assert_equal(get_constants(model), get_constants(read_model(expected_path)))


def test_apply_writes_the_released_weights(tmp_path):
    assert run_command("apply", MODEL, CHECKPOINT, "-o", tmp_path / "applied.tflite").status == 0
    assert_same_constants(read_model(tmp_path / "applied.tflite"), TRAINED)


@pytest.mark.parametrize("stops", [[8], [5, 8]])
def test_resume_continues_bit_for_bit(tmp_path, stops):
    checkpoint, output = shutil.copy(CHECKPOINT, tmp_path), tmp_path / "resumed.tflite"
    for epochs in stops:
        settings = ("--loss", "mse", "--lr", 0.01, "--batch-size", 2, "--epochs", epochs)
        outcome = run_command("fit", MODEL, DATA, *settings, "--checkpoint", checkpoint, "--resume", "-o", output)
        assert outcome.status == 0, outcome.stderr
    assert_same_constants(read_model(output), RESUMED)


@pytest.mark.parametrize("ram", [None, "min"])
def test_session_alternates_between_released_and_current_checkpoints(tmp_path, ram):
    session = prepare_session(MODEL, INFO, "auto", ram=ram)
    session.train_step(X[:2], Y[:2])
    session.save_checkpoint(tmp_path / "current.ckpt")
    expected_loss = session.train_step(X[:2], Y[:2])

    session.load_checkpoint(CHECKPOINT)
    assert_same_constants(save_and_reload(session), TRAINED)
    expected_outputs = run_forward(read_model(TRAINED), [X])
    assert compute_relative_error([session.predict(X)], expected_outputs) <= TOLERANCE
    assert session.train_step(X[:2], Y[:2]) == pytest.approx(np.mean((expected_outputs[0] - Y)[:2] ** 2), rel=1e-5)

    session.load_checkpoint(tmp_path / "current.ckpt")
    assert session.train_step(X[:2], Y[:2]) == expected_loss


def test_migration_keeps_the_sample_store():
    sessions = [prepare_session(MODEL, TrainingInfo(2, INFO.loss, INFO.optimizer, store=4), "auto") for _ in range(2)]
    sessions[0].remember(X[:4], Y[:4])
    for session in sessions:
        session.load_checkpoint(CHECKPOINT)
    sessions[1].remember(X[:4], Y[:4])
    for session in sessions:
        session.replay(4)
    np.testing.assert_array_equal(*(session.predict(X) for session in sessions))


def test_refused_checkpoint_leaves_the_program_unchanged():
    session = prepare_session(MODEL, TrainingInfo(2, INFO.loss, OptimizerInfo("sgd", 0.01)), "auto")
    program = session.program
    with pytest.raises(MicroError, match="checkpoint"):
        session.load_checkpoint(CHECKPOINT)
    assert session.program is program


def test_model_with_two_stored_biases_trains_both():
    model = read_model(TRAINED)
    session, reference = prepare_session(model, INFO, "auto"), Reference(model, INFO)
    assert session.plan.layers[0].trainable == 32
    assert compute_relative_error([micro.Session(TRAINED).predict(X)], reference.predict([X])) <= TOLERANCE
    for start in range(0, 8, 2):
        x, y = X[start : start + 2], Y[start : start + 2]
        assert session.train_step(x, y) == pytest.approx(reference.train_step([x], [y]), rel=1e-5)
    assert compute_relative_error([session.predict(X)], reference.predict([X])) <= TOLERANCE
