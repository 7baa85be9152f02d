"""Scaling, class order, input order and signature are checked against the model, never only guessed."""

import copy
import pickle

import numpy as np
import pytest
from support.command import run_command, run_failing_command, run_json_command
from support.corpus import ROOT, get_shared_file
from support.litert import run_litert

import micro
from micro import layers
from micro.examples import DIGITS, MLP_DIGITS
from micro.formats.model_reader import read_model
from micro.formats.model_writer import write_model
from micro.graph.scaling import Preprocessing, Scaling

CASES = ROOT / "tests" / "cases"
X, Y = (np.load(DIGITS)[name][:400] for name in ("x_train", "y_train"))
PIXELS = np.rint(X * 255).astype(np.uint8)
WORDS = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])
SPARSE = micro.LossInfo("sparse_categorical_crossentropy")


@pytest.fixture(autouse=True)
def in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("pixels.npz", x=PIXELS, y=Y)


def train_elsewhere(x):
    """A model with none of our metadata, and its accuracy."""
    session = micro.Session(MLP_DIGITS)
    session.set_train_info(micro.TrainingInfo(8, SPARSE, micro.OptimizerInfo("adam", 0.005)))
    session.prepare()
    session.fit(x, Y, 8)
    return session.trained_model(), session.evaluate(x, Y).accuracy


def fold_scaling(model, factor):
    weights = model.main.operators[0].inputs[1]
    weights.data = weights.data * np.float32(factor)
    return model


@pytest.mark.parametrize("kind", ["unit", "folded", "raw", "signed"])
def test_pixels_get_the_scaling_that_the_model_was_trained_with(kind):
    model, accuracy = train_elsewhere(PIXELS / 127.5 - 1 if kind == "signed" else PIXELS / 255)
    if kind == "raw":  # The first layer keeps ordinary weights, and the second takes its large outputs.
        first, second = model.main.operators[:2]
        first.inputs[2].data, second.inputs[1].data = first.inputs[2].data * 255, second.inputs[1].data / 255
    write_model(fold_scaling(model, 1 / 255) if kind == "folded" else model, "m.tflite")
    assert accuracy > 0.85
    assert run_json_command("eval", "m.tflite", "pixels.npz")["accuracy"] == pytest.approx(accuracy, abs=0.01)


@pytest.mark.parametrize("flags", [(), ("--scale", "1/255")])
def test_a_new_model_with_folded_scaling_trains_as_the_unfolded_one(flags):
    write_model(fold_scaling(read_model(MLP_DIGITS), 1 / 255), "m.tflite")
    trained = run_json_command(
        "fit", "m.tflite", "pixels.npz", *flags, "--epochs", 3, "-o", "t.tflite", "--checkpoint", "c"
    )
    assert trained["loss"] == pytest.approx(
        run_json_command("fit", MLP_DIGITS, "pixels.npz", "--epochs", 3)["loss"], rel=1e-3
    )
    outputs = run_litert("t.tflite", [PIXELS.astype(np.float32)])[0]
    assert np.mean(outputs.argmax(axis=1) == Y) == pytest.approx(trained["accuracy"])
    micro.apply_checkpoint("m.tflite", "c", "applied.tflite")
    np.testing.assert_array_equal(run_litert("applied.tflite", [PIXELS.astype(np.float32)])[0], outputs)


def test_the_corpus_cases_of_scaling_and_class_order():
    cases, har = get_shared_file("cases"), get_shared_file("data/har_st.npz")
    assert (
        run_json_command("eval", cases / "folded_rescaling.tflite", get_shared_file("data/fashion_small.npz"))[
            "accuracy"
        ]
        == 0.819
    )
    assert run_json_command("eval", cases / "normalized.tflite", cases / "class_order.csv")[
        "accuracy"
    ] == pytest.approx(0.9)
    command = ("fit", cases / "normalized.tflite", har, "--epochs", 2, "--train-last", 1)
    expected = run_json_command(*command)
    assert expected["test_accuracy"] > 0.9
    assert run_json_command(*command, "--standardize") == run_json_command(*command, "--scale", "1/4000") == expected


def test_a_model_with_its_own_normalization_gets_no_second_one():
    model, _ = train_elsewhere(X)
    write_model(Preprocessing({0: Scaling(1 / 900, 40.0)}).apply(model), "m.tflite")
    np.savez("d.npz", x=X * 900 + 40, y=Y)
    expected = run_json_command("fit", "m.tflite", "d.npz", "--train-last", 1)
    for flags in (["--standardize"], ["--scale", "1/900"]):
        assert run_json_command("fit", "m.tflite", "d.npz", "--train-last", 1, *flags) == expected


def test_floats_in_other_units_are_refused_with_the_right_scale():
    model, accuracy = train_elsewhere(X)
    write_model(fold_scaling(model, 1 / 255), "m.tflite")
    np.savez("d.npz", x=X, y=Y)
    assert "--scale 255" in run_failing_command("eval", "m.tflite", "d.npz")
    assert run_json_command("eval", "m.tflite", "d.npz", "--scale", 255)["accuracy"] == pytest.approx(accuracy)
    assert run_json_command("eval", "m.tflite", "d.npz", "--scale", 1)["accuracy"] < 0.5


@pytest.mark.parametrize("command", ["eval", "fit"])
def test_samples_that_saturate_an_int8_input_are_refused(command):
    files = CASES / "input_saturation_a.tflite", CASES / "input_saturation_a.csv"
    assert "--scale 1/255" in run_failing_command(command, *files)
    assert "represents 0 to 1" in run_failing_command(command, *files, "--scale", "1/2")
    assert run_json_command(command, *files, "--scale", "1/255")["accuracy"] == 1


def test_a_session_refuses_samples_that_saturate_an_int8_input():
    session = micro.Session(CASES / "input_saturation_a.tflite")
    session.set_train_info(micro.TrainingInfo(loss=SPARSE))
    session.prepare()
    with pytest.raises(micro.MicroError, match="represents 0 to 1"):
        session.fit(np.full((8, 16), 200.0), np.arange(8) % 4)


def test_the_class_order_of_a_trained_model_is_found():
    model, accuracy = train_elsewhere(X)
    write_model(model, "m.tflite")
    np.savez("d.npz", x=PIXELS, y=WORDS[Y])
    assert micro.evaluate_model("m.tflite", "d.npz")["accuracy"] == pytest.approx(accuracy, abs=0.01)
    assert micro.train_model("m.tflite", "d.npz").session.program.class_names == tuple(WORDS)
    assert micro.train_model(MLP_DIGITS, "d.npz").session.program.class_names == tuple(sorted(WORDS))


def test_an_uncertain_class_order_is_refused():
    model, _ = train_elsewhere(X)
    write_model(model, "m.tflite")
    np.savez("d.npz", x=X, y=WORDS[np.where(Y < 4, np.arange(len(Y)) % 4, Y)])
    assert "class order is unknown" in run_failing_command("eval", "m.tflite", "d.npz")


@pytest.mark.parametrize("command", ["eval", "fit"])
def test_data_that_lacks_a_class_is_refused(command):
    np.savez("d.npz", x=np.eye(3)[[0, 2] * 8], y=["idle", "walk"] * 8)
    assert "names 2 of the model's 3 classes" in run_failing_command(command, CASES / "three_classes.tflite", "d.npz")


@pytest.mark.parametrize("command", ["eval", "fit"])
def test_a_class_with_no_window_is_refused(command):
    assert "class 'fall'" in run_failing_command(command, CASES / "short_class.tflite", CASES / "short_class.csv")


def test_inputs_are_matched_by_name():
    model, data = CASES / "input_order.tflite", np.load(CASES / "input_order.npz")
    named = {"temperature": data["x0"], "accel": data["x1"], "gyro": data["x2"]}
    assert "accel, gyro, temperature" in run_failing_command("eval", model, CASES / "input_order.npz")
    np.savez("d.npz", **named, y=data["y"])
    assert run_json_command("eval", model, "d.npz")["loss"] == pytest.approx(1.991, abs=1e-3)  # Keras's
    session = micro.Session(model)
    session.set_train_info(micro.TrainingInfo(loss=SPARSE))
    session.prepare()
    assert [field.name for field in session.program.inputs] == ["accel", "gyro", "temperature"]
    assert session.evaluate(named, data["y"]).loss == pytest.approx(session.train_step(named, data["y"]))
    with pytest.raises(micro.MicroError, match="pass x as a dict"):
        session.predict(list(named.values()))
    with pytest.raises(micro.MicroError, match="has the keys"):
        session.predict({"accel": data["x1"]})


def test_the_serving_signature_is_the_default():
    model, data = CASES / "multiple_signatures_a.tflite", np.load(CASES / "multiple_signatures_a.npz")
    np.testing.assert_allclose(micro.Session(model).predict(data["x"]), data["y"], atol=1e-6)
    assert micro.Session(model, signature="embed").output_shapes == [(7,)]
    assert len(run_json_command("plan", model, "--signature", "embed")["layers"]) < len(
        run_json_command("plan", model)["layers"]
    )
    assert "['embed', 'serving_default']" in run_failing_command("plan", model, "--signature", "train")


def test_other_signatures_get_the_trained_weights():
    model, x = CASES / "multiple_signatures_a.tflite", np.load(CASES / "multiple_signatures_a.npz")["x"]
    np.savez("d.npz", x=x, y=np.arange(8) % 3)
    run_json_command("fit", model, "d.npz", "--epochs", 50, "--lr", 0.02, "-o", "t.tflite")
    litert = pytest.importorskip("ai_edge_litert.interpreter").Interpreter("t.tflite")
    embedding, expected = (
        litert.get_signature_runner(key)(x=x[:1])["output_0"] for key in ("embed", "serving_default")
    )
    _, weights, bias = read_model("t.tflite").main.operators[1].inputs
    exponentials = np.exp(embedding @ weights.data.T + bias.data)
    np.testing.assert_allclose(exponentials / exponentials.sum(), expected, atol=1e-6)


def test_a_checkpoint_finds_its_signature(tmp_path):
    model, x = CASES / "multiple_signatures_a.tflite", np.load(CASES / "multiple_signatures_a.npz")["x"]
    np.savez("d.npz", x=x, y=np.tile(x[:, :1] + 2, 7))
    micro.train_model(model, "d.npz", "t.tflite", signature="embed", checkpoint="c")
    micro.apply_checkpoint(model, "c", "applied.tflite")
    assert (tmp_path / "applied.tflite").read_bytes() == (tmp_path / "t.tflite").read_bytes()
    assert micro.Session("t.tflite").output_shapes == [(7,)]


@pytest.mark.parametrize(("loss", "optimizer"), [("mse", "adam"), ("mse", "sgd"), ("mae", "sgd")])
def test_standardized_targets_train_as_if_standardized_by_hand(loss, optimizer):
    x = np.random.default_rng(0).normal([20, 60, 500], [5, 15, 200], (200, 3))
    y = x @ [[30, 0.001], [2, 0.002], [1, 0]] + [900, 0]
    write_model(micro.sequential((3,), [layers.Dense(8, "relu"), layers.Dense(2)]), "m.tflite")
    np.savez("raw.npz", x=x, y=y)
    np.savez("by_hand.npz", x=(x - x.mean(0)) / x.std(0), y=(y - y.mean(0)) / y.std(0))
    settings = {"loss": loss, "optimizer": optimizer, "lr": 0.02, "epochs": 10}
    micro.train_model("m.tflite", "raw.npz", "t.tflite", standardize=True, **settings)
    expected = micro.train_model("m.tflite", "by_hand.npz", **settings).session.predict(np.load("by_hand.npz")["x"])
    outputs = run_litert("t.tflite", [x.astype(np.float32)])[0]
    np.testing.assert_allclose((outputs - y.mean(0)) / y.std(0), expected, atol=1e-3)
    assert (np.mean((outputs - y) ** 2, axis=0) < y.var(0) / 10).all()


def test_an_outlier_does_not_set_the_standardization():
    x = np.random.default_rng(0).normal(20, 5, (300, 3))
    y = x @ [[3], [2], [1]]
    np.savez("clean.npz", x=x, y=y)
    np.savez("d.npz", x=np.insert(x, [40, 290], [4294967295, 0, 0], axis=0), y=np.insert(y, [40, 290], 0, axis=0))
    flags = ("--standardize", "--epochs", 5, "--validation-split", 0.2)
    assert run_json_command("fit", CASES / "regressor.tflite", "d.npz", *flags) == run_json_command(
        "fit", CASES / "regressor.tflite", "clean.npz", *flags
    )


def test_class_names_survive_export_and_apply():
    names = ("--class-names", "sit,walk,run")
    assert run_command("export", MLP_DIGITS, "--classes", 3, *names, "--to", "c", "-o", "out").status == 0
    assert '{"sit", "walk", "run"}' in next(ROOT.cwd().glob("out/*.h")).read_text()
    session = micro.Session(MLP_DIGITS, classes=3, class_names=["sit", "walk", "run"])
    session.set_train_info(micro.TrainingInfo(loss=SPARSE))
    session.prepare()
    session.save_checkpoint("device.ckpt")
    for flags, expected in (((), "sit,walk,run"), (("--class-names", "a,b,c"), "a,b,c")):
        assert run_command("apply", MLP_DIGITS, "device.ckpt", *flags, "-o", "t.tflite").status == 0
        assert micro.export_c("t.tflite", "again").program.class_names == tuple(expected.split(","))


def test_export_says_what_trains_and_why():
    run_json_command("fit", MLP_DIGITS, "pixels.npz", "--train-last", 1, "-o", "t.tflite")
    message = run_command("export", "t.tflite", "--to", "c", "-o", "out").stderr
    assert "in 1 of 3 layers" in message and "the model's own training info: --train-all" in message


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda session: pickle.loads(pickle.dumps(session))])
def test_a_copy_of_a_session_trains_on_independently(duplicate):
    session = micro.train_model(MLP_DIGITS, "pixels.npz").session
    session.train_step(PIXELS[:8], Y[:8])
    twin, step = duplicate(session), session.storage.step
    expected = twin.fit(PIXELS, Y).loss, twin.train_step(PIXELS[:8], Y[:8])
    assert session.storage.step == step
    assert (session.fit(PIXELS, Y).loss, session.train_step(PIXELS[:8], Y[:8])) == expected
    np.testing.assert_array_equal(
        twin.trained_model().main.tensors[1].data, session.trained_model().main.tensors[1].data
    )


def test_a_new_model_scales_pixels_from_a_csv_file_as_it_does_uint8():
    np.savetxt("pixels.csv", np.column_stack([PIXELS, Y]), "%d", ",")
    from_csv, from_npz = (micro.train_model(MLP_DIGITS, data, epochs=3) for data in ("pixels.csv", "pixels.npz"))
    assert from_csv.metrics == from_npz.metrics


def test_a_scale_is_refused_for_samples_that_are_scaled_already():
    write_model(train_elsewhere(X)[0], "m.tflite")
    np.savez("scaled.npz", x=X, y=Y)
    with pytest.raises(micro.MicroError, match="fits the samples as they are"):
        micro.evaluate_model("m.tflite", "scaled.npz", scale="1/255")


def test_resized_pixels_get_the_scaling_that_the_model_was_trained_with():
    model, accuracy = train_elsewhere(X)
    np.savez("floats.npz", x=X * 255, y=Y)
    assert micro.evaluate_model(model, "floats.npz")["accuracy"] == pytest.approx(accuracy, abs=0.01)
