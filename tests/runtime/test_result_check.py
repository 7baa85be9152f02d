"""A bad result is not a success, never replaces a good file, and loses no good state."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from support.checks import prepare_session
from support.command import run_command, run_failing_command, run_json_command
from support.corpus import ROOT, get_shared_file
from support.model_builder import ModelBuilder
from support.quantizer import quantize_model

import micro
from micro.examples import DIGITS, MLP_DIGITS
from micro.runtime import training_loop

CASES, RELEASED = ROOT / "tests" / "cases", ROOT / "tests" / "compatibility" / "released"
X, Y = (np.load(DIGITS)[name] for name in ("x_train", "y_train"))
SPARSE = micro.LossInfo("sparse_categorical_crossentropy")


@pytest.fixture(autouse=True)
def in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def good_model():
    micro.train_model(MLP_DIGITS, DIGITS, "good.tflite", epochs=3)
    return Path("good.tflite").read_bytes()


def create_session(model=MLP_DIGITS, **optimizer):
    return prepare_session(model, micro.TrainingInfo(8, SPARSE, micro.OptimizerInfo(**optimizer)), None)


def test_a_collapsed_model_is_not_written(good_model):
    command = ("fit", CASES / "collapse.tflite", CASES / "collapse.npz", "--lr", 0.05, "--epochs", 5)
    assert "same prediction" in run_failing_command(*command, "-o", "good.tflite")
    assert "same prediction" in run_failing_command(*command)
    assert Path("good.tflite").read_bytes() == good_model
    assert run_command(*command, "-o", "good.tflite", "--force").status == 0
    assert micro.Session("good.tflite").input_shapes == [(3,)]


def test_an_inactive_output_relu_is_named():
    files = CASES / "zero_gradient_a.tflite", CASES / "zero_gradient_a.csv"
    assert "output ReLU is inactive" in run_failing_command(
        "fit", *files, "--loss", "mse", "--epochs", 50, "-o", "t.tflite"
    )
    assert not Path("t.tflite").exists()


def test_a_long_run_that_does_not_beat_the_mean_fails():
    x = np.random.default_rng(0).normal(size=(800, 3))
    np.savez("d.npz", x=x, y=x[:, :1] * 300 + 5000)
    assert "learned nothing in 1,000 steps" in run_failing_command(
        "fit", CASES / "regressor.tflite", "d.npz", "--epochs", 10
    )


def test_a_short_run_is_saved_but_not_over_a_good_file(good_model):
    command = ("fit", MLP_DIGITS, DIGITS, "--lr", 1e-6)
    assert "good.tflite was kept" in run_failing_command(*command, "-o", "good.tflite")
    assert Path("good.tflite").read_bytes() == good_model
    for _ in range(2):
        status, _, messages = run_command(*command, "-o", "new.tflite")
        assert status == 0 and "warning: the model has not learned yet" in messages


def test_a_session_does_not_save_a_failed_run(good_model):
    session = create_session("good.tflite", learning_rate=0.3)
    session.fit(X, Y)
    with pytest.raises(micro.MicroError, match=r"diverged|collapsed") as error:
        session.save("good.tflite")
    session.save("new.tflite")
    assert error.value.status == micro.OMStatus.TRAINING_FAILED
    assert Path("good.tflite").read_bytes() == good_model


def test_a_schedule_that_ends_early_is_refused():
    assert "--decay-steps 3600" in run_failing_command("fit", MLP_DIGITS, DIGITS, "--decay-steps", 10, "--epochs", 20)
    with pytest.raises(micro.MicroError, match="zero after step 10"):
        create_session(schedule=micro.Schedule(10)).fit(X, Y)


def test_a_schedule_with_no_step_count_spans_the_run():
    command = ("fit", MLP_DIGITS, DIGITS, "--epochs", 2, "--schedule", "linear", "--warmup-steps", 20)
    assert run_json_command(*command) == run_json_command(*command, "--decay-steps", 340)
    assert "needs --decay-steps" in run_failing_command(
        "export", MLP_DIGITS, "--schedule", "cosine", "--to", "c", "-o", "out"
    )
    with pytest.raises(micro.MicroError, match="needs `decay_steps`"):
        create_session(schedule=micro.Schedule()).train_step(X[:8], Y[:8])


def test_fit_reports_the_metrics_of_the_saved_int8_file():
    x = np.random.default_rng(0).normal(-30, 10, (64, 640)).astype(np.float32)
    np.savez("d.npz", x=x, y=x)
    command = (
        "fit",
        get_shared_file("public/mlperf_ad01_int8.tflite"),
        "d.npz",
        "--epochs",
        3,
        "-o",
        "t.tflite",
        "--force",
    )
    saved = run_json_command(*command)["loss"], run_json_command("eval", "t.tflite", "d.npz")
    assert saved[0] == saved[1]["loss"] == pytest.approx(saved[1]["mse"], rel=1e-5)


def test_a_changed_output_scale_is_reported(caplog):
    builder = ModelBuilder(0)
    x = np.random.default_rng(0).random((64, 3), np.float32)
    session = micro.Session(quantize_model(builder.build_model(builder.add_dense(builder.add_input(3), 1))))
    session.set_train_info(micro.TrainingInfo(optimizer=micro.OptimizerInfo("adam", 0.1)))
    session.prepare()
    session.fit(x, 20 * x[:, :1], epochs=50)
    session.save("t.tflite")
    assert "now has the scale" in caplog.text


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_apply_gives_the_best_epoch(is_interrupted):
    session, validation = create_session(learning_rate=0.03), (X[100:], Y[100:])
    losses = []

    def record_epoch(index, entry):
        losses.append(entry["validation_loss"])
        if is_interrupted and losses[-1] > min(losses):
            raise KeyboardInterrupt

    try:
        session.fit(X[:100], Y[:100], 99, validation=validation, patience=3, checkpoint="c", on_epoch_end=record_epoch)
    except KeyboardInterrupt:
        assert is_interrupted
    micro.apply_checkpoint(MLP_DIGITS, "c", "t.tflite")
    assert create_session("t.tflite").evaluate(*validation).loss == min(losses) < losses[-1]


@pytest.mark.parametrize("failure", ["hangup", "write", "not finite"])
def test_the_last_good_state_survives(failure, monkeypatch, tmp_path):
    micro.train_model(MLP_DIGITS, DIGITS, "expected.tflite", epochs=3)
    train_epoch = training_loop.train_epoch

    def fail_after_three_epochs(handler, *arguments):
        if handler.storage.step == 540 and failure == "hangup":
            signal.raise_signal(signal.SIGHUP)
        if handler.storage.step == 540:
            handler.storage.weights(handler.program.parameters[-1])[...] = np.inf
        if failure == "write":
            (tmp_path / "t.tflite").mkdir(exist_ok=True)
        return train_epoch(handler, *arguments)

    monkeypatch.setattr(training_loop, "train_epoch", fail_after_three_epochs)
    assert run_command("fit", MLP_DIGITS, DIGITS, "--epochs", 3 if failure == "write" else 9, "-o", "t.tflite").status
    micro.apply_checkpoint(MLP_DIGITS, "t.ckpt", "applied.tflite")
    np.testing.assert_array_equal(*(micro.Session(f"{name}.tflite").predict(X) for name in ("applied", "expected")))


def test_repeated_runs_lose_no_checkpoint():
    contents = []
    for epochs in (1, 2, 3, 4):
        micro.train_model(MLP_DIGITS, DIGITS, epochs=epochs, checkpoint="c")
        contents.append(Path("c").read_bytes())
    assert [Path(name).read_bytes() for name in ("c.old", "c.old2", "c.old3", "c")] == contents


def test_resuming_compares_every_sample():
    x, y = np.tile(X, (4, 1)), np.tile(Y, 4)
    create_session().fit(x, y, checkpoint="c")
    y[1] = (y[1] + 1) % 10
    with pytest.raises(micro.MicroError, match=r"other settings \(data\)"):
        create_session().fit(x, y, 2, checkpoint="c", resume=True)


@pytest.mark.parametrize("name", ["pixels_scaled", "pixels_standardized"])
def test_released_checkpoints_give_the_released_model(name):
    x = np.load(RELEASED / "pixels.npz")["x"]
    micro.apply_checkpoint(RELEASED / "pixels.tflite", RELEASED / f"{name}.ckpt", "t.tflite")
    models = ("t.tflite", RELEASED / f"{name}.trained.tflite")
    np.testing.assert_array_equal(*(micro.Session(model).predict(x) for model in models))
    applied, released = (micro.evaluate_model(model, RELEASED / "pixels.npz") for model in models)
    assert applied == released and released["accuracy"] > 0.9


def test_a_released_run_resumes_to_the_same_bits():
    shutil.copy(RELEASED / "pixels_scaled.ckpt", "c")
    for epochs in (7, 8):
        files = RELEASED / "pixels.tflite", RELEASED / "pixels.npz", "t.tflite"
        micro.train_model(*files, lr=0.02, epochs=epochs, checkpoint="c", resume=True)
    x = np.load(RELEASED / "pixels.npz")["x"]
    models = ("t.tflite", RELEASED / "pixels_scaled.resumed.tflite")
    np.testing.assert_array_equal(*(micro.Session(model).predict(x) for model in models))


def test_a_model_that_only_memorized_does_not_replace_a_good_file(good_model):
    np.savez("d.npz", x=X[:100], y=np.random.default_rng(0).permutation(Y[:100]), x_val=X[100:], y_val=Y[100:])
    command = ("fit", MLP_DIGITS, "d.npz", "--epochs", 20, "--lr", 0.01)
    assert "the validation loss is" in run_failing_command(*command, "-o", "good.tflite")
    assert Path("good.tflite").read_bytes() == good_model
    for _ in range(2):
        assert run_command(*command, "-o", "new.tflite").status == 0


def test_a_run_that_is_too_short_for_a_rare_class_is_not_called_collapsed():
    x, y = np.random.default_rng(0).normal(size=(1000, 3)), np.arange(1000) % 25 == 0
    np.savez("d.npz", x=x + 2 * y[:, None], y=y)
    model = micro.sequential((3,), [micro.layers.Dense(1, "sigmoid")])
    model.main.operators[0].inputs[1].data *= 0
    model.main.operators[0].inputs[2].data -= 2
    with pytest.raises(micro.MicroError, match=r"^the model gives the same prediction .* raise `epochs`"):
        micro.train_model(model, "d.npz", lr=1e-4)


def test_useless_labels_do_not_replace_a_good_file(good_model):
    np.savez("one_class.npz", x=X[Y == 3], y=Y[Y == 3])
    np.savez("shuffled.npz", x=X, y=np.random.default_rng(0).permutation(Y))
    for data, options in (("one_class.npz", {"epochs": 10}), ("shuffled.npz", {"epochs": 2})):
        with pytest.raises(micro.MicroError, match="was kept"):
            micro.train_model(MLP_DIGITS, data, "good.tflite", **options)
    assert Path("good.tflite").read_bytes() == good_model


def test_the_checkpoint_of_a_failed_run_is_applied_only_to_a_new_file(good_model):
    run_failing_command("fit", MLP_DIGITS, DIGITS, "--lr", 5, "--checkpoint", "c.ckpt")
    assert "a run that failed" in run_failing_command("apply", MLP_DIGITS, "c.ckpt", "-o", "good.tflite")
    assert Path("good.tflite").read_bytes() == good_model
    assert micro.apply_checkpoint(MLP_DIGITS, "c.ckpt", "new.tflite") == 180


@pytest.mark.parametrize("offset", [0, 1e5])
def test_standardize_scales_the_targets_of_an_output_relu(offset):
    x = np.random.default_rng(0).uniform(size=(400, 3))
    np.savez("d.npz", x=x, y=(y := 1000 * x[:, :1] + offset))
    model = micro.sequential((3,), [micro.layers.Dense(16, "relu"), micro.layers.Dense(1, "relu")])
    model.main.operators[-1].inputs[2].data += 1
    assert micro.train_model(model, "d.npz", standardize=True, epochs=40).metrics["train"].loss < y.var() / 10


@pytest.mark.parametrize("magnitude", [1e3, 1e5])
def test_rare_large_targets_are_learned(magnitude):
    x = np.random.default_rng(0).normal(size=(800, 3))
    y = np.where(x[:, :1] > 1.9, magnitude * x[:, :1], 0.05 * x[:, 1:2])
    np.savez("d.npz", x=x, y=y)
    model = micro.sequential((3,), [micro.layers.Dense(16, "relu"), micro.layers.Dense(1)])
    micro.train_model(model, "d.npz", "t.tflite", standardize=True, epochs=30, lr=0.005)
    assert micro.evaluate_model("t.tflite", "d.npz")["loss"] < y.var() / 3
