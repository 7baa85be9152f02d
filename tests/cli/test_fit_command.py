"""`demo`, `fit` and `eval`: their options, their output and their errors."""

import numpy as np
import pytest
from support.command import run_command, run_failing_command, run_json_command
from support.corpus import Golden, get_model_path

import micro
from micro import LossInfo, OptimizerInfo, Schedule, TrainingInfo, layers
from micro.examples import DIGITS, MLP_DIGITS
from micro.workflows.options import parse_options

X, Y = (np.load(DIGITS)[name][:96] for name in ("x_train", "y_train"))


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", x=X, y=Y)


def replace_sample(array, value):
    changed = array.astype(np.float64)
    changed[70] = value
    return changed


def test_demo_reaches_the_keras_accuracy():
    status, out, _ = run_command("demo")
    assert status == 0 and "accuracy" in out and "arena" in out
    assert run_json_command("demo")["test_accuracy"] >= 0.973


@pytest.mark.parametrize("name", ["mlp_digits", "logits_head", "binary_sigmoid", "regress_tanh", "two_inputs"])
def test_the_chosen_loss_matches_keras(name):
    golden = Golden.load(name)
    np.savez("g.npz", y=golden.y, **{f"x{index}": x for index, x in enumerate(golden.inputs)})
    status, _, err = run_command("fit", get_model_path(name), "g.npz", "--epochs", 2, "--no-shuffle", "-o", "t.tflite")
    assert status == 0 and "chosen from the model's last layer and the labels" in err
    np.testing.assert_allclose(micro.Session("t.tflite").predict(golden.x), golden.get_expected("adam")[1], atol=1e-5)


def test_an_ambiguous_loss_is_required_once_and_then_stored():
    micro.Session(micro.sequential((64,), [layers.Dense(1)])).save("m.tflite")
    np.savez("d.npz", x=X, y=Y % 2)
    assert "binary_crossentropy or mse: choose with --loss" in run_failing_command("fit", "m.tflite", "d.npz")
    trained = run_json_command("fit", "m.tflite", "d.npz", "--loss", "binary_crossentropy", "-o", "t.tflite")
    assert run_json_command("eval", "t.tflite", "d.npz")["loss"] == trained["loss"]


def test_class_numbers_and_one_hot_labels_are_interchangeable():
    np.savez("hot.npz", x=X, y=np.eye(10)[Y])
    expected = run_json_command("fit", MLP_DIGITS, "d.npz")["loss"]
    for data, loss in (("d.npz", "categorical_crossentropy"), ("hot.npz", "sparse_categorical_crossentropy")):
        assert run_json_command("fit", MLP_DIGITS, data, "--loss", loss)["loss"] == pytest.approx(expected, rel=1e-5)


def test_eval_matches_the_final_metrics_of_fit():
    trained = run_json_command("fit", MLP_DIGITS, DIGITS, "-o", "t.circle")
    for split, prefix in (((), "test_"), (("--split", "train"), "")):
        evaluated = run_json_command("eval", "t.circle", DIGITS, *split)
        assert (evaluated["loss"], evaluated["accuracy"]) == pytest.approx(
            (trained[prefix + "loss"], trained[prefix + "accuracy"])
        )


def test_flags_override_embedded_info_field_by_field():
    flags = ("--optimizer", "sgd", "--lr", 0.05, "--batch-size", 4, "--train-last", 2, "--epochs", 2)
    run_json_command("fit", MLP_DIGITS, "d.npz", *flags, "-o", "first.circle")
    assert run_json_command("fit", "first.circle", "d.npz") == run_json_command(
        "fit", "first.circle", "d.npz", *flags, "--ignore-train-info"
    )
    run_json_command("fit", "first.circle", "d.npz", "--lr", 0.01, "--train-all", "-o", "second.circle")
    loss = LossInfo("sparse_categorical_crossentropy", False)
    expected = TrainingInfo(4, loss, OptimizerInfo("sgd", 0.01), trainable_ops=(0, 1, 2, 3), epochs=2)
    assert micro.Session("second.circle").get_train_info() == expected


def test_every_setting_has_a_flag():
    flags = dict(  # noqa: C408
        loss="mae", reduction="sum", batch_size=2, seed=5, optimizer="adamw", lr=0.1, beta_1=0.5, beta_2=0.6,
        epsilon=0.01, weight_decay=0.2, decay_steps=9, schedule="linear", decay_to=0.3, warmup_steps=4, train_last=3,
        freeze="a,0,-1", biases_only=True, mixed_precision=True, store=7,
    )  # fmt: skip
    optimizer = OptimizerInfo("adamw", 0.1, 0, 0.5, 0.6, 0.01, 0.2, Schedule(9, 0.3, 4, "linear"))
    assert parse_options(flags)[0].apply_to(TrainingInfo()) == TrainingInfo(
        2, LossInfo("mae", None, "sum"), optimizer, 3, ("a", 0, -1), True, None, 1, "mixed_float16", 7, 5
    )


def test_a_budget_changes_the_arena_and_not_the_result():
    chain = [layers.Conv2D(8, 3, "relu", padding="same")] * 6
    micro.Session(micro.sequential((8, 8, 1), [*chain, layers.Flatten(), layers.Dense(10)])).save("m.tflite")
    large, minimal = (run_json_command("fit", "m.tflite", "d.npz", "--ram", ram) for ram in ("1M", "min"))
    assert minimal.pop("arena_bytes") < large.pop("arena_bytes")
    assert minimal == large


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--lr", 0), "learning rate must be positive"),
        (("--lr", "nan"), "learning rate must be positive"),
        (("--loss", "hinge"), "unknown loss"),
        (("--loss", "binary_crossentropy"), "does not suit"),
        (("--loss", "mse"), "mse on this model needs (10,)"),
        (("--optimizer", "lion"), "lion"),
        (("--warmup-steps", 30), "not shorter than the"),
        (("--momentum", 0.9), "momentum applies to sgd"),
        (("--freeze", "nothing"), "no layer 'nothing'"),
        (("--ram", "1k"), "at least"),
        (("--epochs", 0), "epochs"),
        (("--patience", 2), "needs --validation-split"),
        (("--validation-split", 1), "between 0 and 1"),
        (("--scale", "1/0"), "--scale"),
        (("--checkpoint", "d.npz"), "a file of its own"),
        (("-o", "t.h5"), "must end in .tflite or .circle"),
        (("-o", "absent/t.tflite"), "cannot write"),
        (("--plot", "curves.doc"), "must end in .png"),
    ],
)
def test_bad_flags_are_refused(flags, cause):
    assert cause in run_failing_command("fit", MLP_DIGITS, "d.npz", *flags)


@pytest.mark.parametrize("command", ["fit", "eval"])
@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        (X[:, :60], Y, "the shape (60,), and the model takes (64,)"),
        (replace_sample(X, np.nan), Y, "sample 70: the value nan"),
        (replace_sample(X, 1e39), Y, "sample 70: the value 1e+39"),
        (X, replace_sample(Y, 10), "sample 70: the label 10 is not a class number from 0 to 9"),
        (X, replace_sample(Y, 1.5), "sample 70: the label 1.5"),
        (X, replace_sample(Y, -1), "sample 70: the label -1"),
    ],
)
def test_bad_data_is_refused(command, x, y, cause):
    np.savez("d.npz", x=x, y=y)
    assert cause in run_failing_command(command, MLP_DIGITS, "d.npz")


def test_missing_files_are_named_as_plain_text():
    assert "cannot read no\\x1b[2J.tflite" in run_failing_command("fit", "no\x1b[2J.tflite", "d.npz")
    for name in ("no.npz", "no.npy", "no.csv"):
        assert f"cannot read {name}" in run_failing_command("eval", MLP_DIGITS, name)


@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 1e20), ("adam", 1e3), ("sgd", 10)])
def test_a_run_that_diverges_keeps_the_existing_model(tmp_path, optimizer, rate):
    run_json_command("fit", MLP_DIGITS, DIGITS, "--epochs", 3, "-o", "good.tflite")
    good = (tmp_path / "good.tflite").read_bytes()
    message = run_failing_command(
        "fit", "good.tflite", DIGITS, "--optimizer", optimizer, "--lr", rate, "-o", "good.tflite"
    )
    assert "diverged" in message or "not finite" in message
    assert (tmp_path / "good.tflite").read_bytes() == good


def test_a_new_model_that_collapses_keeps_the_existing_model(tmp_path):
    (tmp_path / "good.tflite").write_bytes(b"good")
    assert "same prediction" in run_failing_command("fit", MLP_DIGITS, DIGITS, "--lr", 0.5, "-o", "good.tflite")
    assert (tmp_path / "good.tflite").read_bytes() == b"good"


def test_early_stopping_keeps_the_best_epoch():
    np.savez("d.npz", x_train=X[:24], y_train=Y[:24], x_val=X[24:], y_val=Y[24:])
    result = run_json_command("fit", MLP_DIGITS, "d.npz", "--epochs", 200, "--lr", 0.02, "--patience", 3)
    losses = [epoch["validation_loss"] for epoch in result["history"]]
    assert len(losses) == np.argmin(losses) + 1 + 3 < 200
    assert result["validation_loss"] == min(losses)

    session = micro.Session(MLP_DIGITS)
    session.set_train_info(TrainingInfo(8, LossInfo("sparse_categorical_crossentropy"), OptimizerInfo("adam", 0.02)))
    session.prepare()
    assert session.fit(X[:24], Y[:24], 200, validation=(X[24:], Y[24:]), patience=3).validation_loss == losses
    assert session.evaluate(X[24:], Y[24:]).loss == min(losses)


def test_learning_curves(tmp_path):
    run_json_command("fit", MLP_DIGITS, "d.npz", "--epochs", 2, "--validation-split", 0.2, "--plot", "curves.svg")
    assert all(word in (tmp_path / "curves.svg").read_text() for word in ("<svg", "validation", "accuracy"))
