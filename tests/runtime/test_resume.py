"""Ctrl-C leaves a checkpoint, and `--resume` ends on the bits of a run that was never stopped."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from support.command import run_command, run_failing_command, run_json_command
from support.corpus import ROOT

from micro.examples import CNN_FASHION, DIGITS, MLP_DIGITS
from micro.runtime import epochs
from micro.runtime.handler import OMTrainingHandler


@pytest.fixture(autouse=True)
def in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    digits = np.load(DIGITS)
    np.savez("d.npz", x=np.rint(digits["x_train"][:100] * 255).astype(np.uint8), y=digits["y_train"][:100])


@pytest.mark.parametrize(
    "flags",
    [
        ("--epochs", 3, "--decay-steps", 39, "--seed", 3),
        ("--epochs", 3, "--mixed-precision", "--optimizer", "sgd", "--momentum", 0.9, "--checkpoint", "t.ckpt"),
        ("--epochs", 99, "--lr", 0.05, "--validation-split", 0.5, "--patience", 2),
    ],
)
def test_stopping_repeatedly_changes_nothing(tmp_path, monkeypatch, flags):
    command = ("fit", MLP_DIGITS, "d.npz", *flags, "-o", "t.tflite")
    run_json_command(*command)
    expected = (tmp_path / "t.tflite").read_bytes()
    (tmp_path / "t.tflite").unlink()

    def run_and_stop(handler, *arguments, epoch_size=0, **settings):
        perform(handler, *arguments, epoch_size=epoch_size, **settings)
        if epoch_size:
            signal.raise_signal(signal.SIGINT)

    perform = OMTrainingHandler.run_routine
    monkeypatch.setattr(OMTrainingHandler, "run_routine", run_and_stop)
    monkeypatch.setattr(epochs, "MAX_CHUNK_ELEMENTS", 65 * 40)  # so that some stops fall inside an epoch
    statuses = [run_command(*command).status]
    while statuses[-1] == 130 and len(statuses) < 99:
        assert not (tmp_path / "t.tflite").exists()
        statuses.append(run_command(*command, "--resume").status)
    assert len(statuses) > 6 and statuses[-1] == 0
    assert (tmp_path / "t.tflite").read_bytes() == expected


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_real_signal(tmp_path, number):
    command = [sys.executable, "-m", "micro", "fit", MLP_DIGITS, DIGITS, "-o", "t.tflite", "--epochs", "1000000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("epoch"))
        process.send_signal(number)
        said = process.stderr.read()
    assert process.returncode == 130 and "--resume" in said and "Traceback" not in said
    enough = said.count("epoch ") + 4
    run_json_command("fit", MLP_DIGITS, DIGITS, "--epochs", enough, "-o", "t.tflite", "--resume")
    run_json_command("fit", MLP_DIGITS, DIGITS, "--epochs", enough, "-o", "whole.tflite")
    assert (tmp_path / "t.tflite").read_bytes() == (tmp_path / "whole.tflite").read_bytes()


def test_resuming_needs_the_checkpoint_of_this_run():
    assert "cannot read mlp_digits.ckpt" in run_failing_command("fit", MLP_DIGITS, "d.npz", "--resume")
    run_json_command("fit", MLP_DIGITS, "d.npz", "--checkpoint", "c.ckpt")
    resume = ("fit", MLP_DIGITS, "d.npz", "--checkpoint", "c.ckpt", "--resume")
    assert "other settings (optimizer)" in run_failing_command(*resume, "--lr", 0.1)
    assert "another model" in run_failing_command(*resume, "--standardize")
    assert "other settings (shuffle)" in run_failing_command(*resume, "--no-shuffle")
    assert "other settings (data)" in run_failing_command(*resume, "--validation-split", 0.2)
    run_json_command(*resume, "--epochs", 2)
    assert "past epoch 1 already" in run_failing_command(*resume)
    data = dict(np.load("d.npz"))
    np.savez("d.npz", x=data["x"][::-1], y=data["y"][::-1])
    assert "other settings (data)" in run_failing_command(*resume, "--epochs", 3)


def test_forgetting_to_resume_does_not_lose_the_old_run(tmp_path):
    command = ("fit", MLP_DIGITS, "d.npz", "--validation-split", 0.5, "--patience", 2, "--checkpoint", "c.ckpt")
    run_json_command(*command, "--epochs", 3)
    before = [(tmp_path / name).read_bytes() for name in ("c.ckpt", "c.ckpt.best")]
    assert "is now c.ckpt.old" in run_command(*command, "--epochs", 2).stderr
    run_json_command(*command, "--epochs", 4, "--resume")
    assert [(tmp_path / name).read_bytes() for name in ("c.ckpt.old", "c.ckpt.old.best")] == before


@pytest.mark.parametrize("flags", [(), ("--standardize", "--classes", 12), ("--scale", 1, "--train-last", 1)])
def test_apply_gives_the_model_that_fit_saves(tmp_path, flags):
    names = ("--class-names", ",".join("abcdefghij"))
    run_json_command("fit", MLP_DIGITS, "d.npz", *flags, *names, "--checkpoint", "c.ckpt", "-o", "t.tflite")
    assert run_command("apply", MLP_DIGITS, "c.ckpt", "-o", "applied.tflite").status == 0
    assert (tmp_path / "applied.tflite").read_bytes() == (tmp_path / "t.tflite").read_bytes()
    assert "another model" in run_failing_command("apply", CNN_FASHION, "c.ckpt", "-o", "applied.tflite")


def test_stopping_inside_a_long_batch_changes_nothing(tmp_path, monkeypatch):
    command = ("fit", CNN_FASHION, "images.npz", "--batch-size", 20, "--epochs", 2, "-o", "t.tflite")
    np.savez("images.npz", x=np.random.default_rng(0).random((50, 784), np.float32), y=np.arange(50) % 10)
    run_json_command(*command)
    expected = (tmp_path / "t.tflite").read_bytes()

    def run_and_stop(handler, *arguments, **settings):
        perform(handler, *arguments, **settings)
        if settings.get("epoch_size") and handler.storage.step and handler.storage.pending:
            signal.raise_signal(signal.SIGINT)

    perform = OMTrainingHandler.run_routine
    monkeypatch.setattr(epochs, "MAX_CHUNK_ELEMENTS", 785 * 7)
    with monkeypatch.context() as patch:
        patch.setattr(OMTrainingHandler, "run_routine", run_and_stop)
        assert run_command(*command).status == 130
    (tmp_path / "t.tflite").unlink()
    assert "after 0 epochs and 20 samples" in run_command(*command, "--resume").stderr
    assert (tmp_path / "t.tflite").read_bytes() == expected
