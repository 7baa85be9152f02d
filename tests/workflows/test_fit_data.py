"""What `fit` does with data travels with the model, so that `eval`, LiteRT and a device see what training saw."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support.command import run_command, run_failing_command, run_json_command
from support.corpus import get_shared_file
from support.litert import run_litert

import micro
from micro import layers
from micro.data.options import DataOptions
from micro.examples import DIGITS, MLP_DIGITS
from micro.formats.data_metadata import METADATA_NAME
from micro.formats.model_reader import read_model
from micro.formats.model_writer import write_model
from micro.graph.scaling import Preprocessing, Scaling
from micro.workflows.options import TrainingOptions
from micro.workflows.task import load_task, open_session

X, Y = (np.load(DIGITS)[name][:200] for name in ("x_train", "y_train"))
PIXELS = np.rint(X * 255).astype(np.uint8)
RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("pixels.npz", x=PIXELS, y=Y)
    np.savez("scaled.npz", x=PIXELS * np.float32(1 / 255), y=Y)


def list_operator_codes(path):
    return [operator.code for operator in read_model(path).main.operators]


def write_log(path, activities=("walk", "sit", "run"), columns=("time", "ax", "ay", "az", "activity")):
    """Two seconds of each activity, which differ in how much ax swings about its offset."""
    swings = {"sit": 5, "walk": 300, "run": 900, "swim": 50}
    lines = [";".join(columns)]
    for activity in activities:
        for tick in range(100):
            cells = {"time": 20 * len(lines), "activity": activity, "ay": 0, "az": 1000 + tick % 7 / 2}
            cells["ax"] = round(4000 + swings[activity] * np.sin(tick), 2)
            lines.append(";".join(str(cells[column]).replace(".", ",") for column in columns))
    Path(path).write_text("\n".join(lines))


@pytest.fixture
def recogniser():
    chain = [layers.Conv1D(8, 3, "relu"), layers.GlobalAveragePool(), layers.Dense(3, "softmax")]
    write_model(micro.sequential((10, 3), chain), "m.tflite")
    write_log("log.csv")
    flags = ("--standardize", "--stride", 2, "--epochs", 15, "--lr", 0.02, "--validation-split", 0.2)
    return run_json_command("fit", "m.tflite", "log.csv", *flags, "-o", "t.tflite")


def test_pixels_are_scaled_inside_the_model():
    assert run_json_command("fit", MLP_DIGITS, "pixels.npz", "-o", "a.tflite")["loss"] == pytest.approx(
        run_json_command("fit", MLP_DIGITS, "scaled.npz", "-o", "b.tflite")["loss"], rel=1e-6
    )
    expected = micro.Session("b.tflite").predict(PIXELS[:8] / 255)
    np.testing.assert_allclose(run_litert("a.tflite", [PIXELS[:8].astype(np.float32)])[0], expected, atol=1e-5)


def test_scaling_is_never_applied_twice():
    first = run_json_command("fit", MLP_DIGITS, "pixels.npz", "--train-last", 1, "-o", "a.tflite")
    assert run_json_command("eval", "a.tflite", "pixels.npz")["loss"] == pytest.approx(first["loss"])
    for flags in ((), ("--scale", "1/255"), ("--standardize",)):
        assert run_json_command("fit", "a.tflite", "pixels.npz", *flags, "-o", "b.tflite")["loss"] < first["loss"]
        assert list_operator_codes("b.tflite") == ["MUL", *list_operator_codes(MLP_DIGITS)]
    assert "give it unscaled samples" in run_failing_command("eval", "a.tflite", "scaled.npz")


def test_test_samples_in_other_units_are_refused():
    np.savez("d.npz", x_train=PIXELS, y_train=Y, x_test=X, y_test=Y)
    assert "the test samples reach 1, and the train samples 255" in run_failing_command("fit", MLP_DIGITS, "d.npz")
    assert "warning" not in run_command("fit", MLP_DIGITS, DIGITS).stderr


def test_a_row_that_names_no_class_is_refused():
    rows = np.eye(10, dtype=np.uint8)[Y]
    rows[5] = 0
    np.savez("d.npz", x=X, y=rows)
    assert "sample 5: the label adds up to 0" in run_failing_command("fit", MLP_DIGITS, "d.npz")


def test_small_counts_stay_as_training_saw_them():
    np.savez("counts.npz", x=PIXELS // 32, y=Y)
    trained = run_json_command("fit", MLP_DIGITS, "counts.npz", "--scale", 1, "-o", "raw.tflite")
    assert run_json_command("eval", "raw.tflite", "counts.npz")["loss"] == pytest.approx(trained["loss"])


def test_scaling_keeps_the_same_layers_trainable():
    run_json_command("fit", MLP_DIGITS, "scaled.npz", "--train-last", 1, "-o", "a.tflite")
    run_json_command("fit", "a.tflite", "pixels.npz", "--standardize", "-o", "b.tflite")
    assert micro.Session("b.tflite").get_train_info().trainable_ops == (4, 5)


def test_pixels_stay_as_they_are_for_a_model_that_takes_them_so():
    trained = run_json_command("fit", MLP_DIGITS, "pixels.npz", "--scale", 1, "-o", "raw.tflite")
    assert run_json_command("eval", "raw.tflite", "pixels.npz")["loss"] == pytest.approx(trained["loss"])
    write_model(Preprocessing({0: Scaling(1 / 255)}).apply(read_model(MLP_DIGITS)), "rescaling.tflite")
    expected = run_json_command("eval", MLP_DIGITS, "scaled.npz")["loss"]
    assert run_json_command("eval", "rescaling.tflite", "pixels.npz")["loss"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("shape", "axes"), [((6,), 0), ((5, 3), (0, 1)), ((6, 6, 2), (0, 1, 2)), ((2, 6, 6), (0, 2, 3))]
)
def test_standardization_uses_the_training_samples_alone(shape, axes):
    x = RANDOM.normal(50, 1, (40, *shape)) * RANDOM.uniform(1, 9, shape)
    model = micro.sequential(shape, [layers.Flatten(), layers.Dense(2)])
    write_model(model, "m.tflite")
    y = RANDOM.normal(7, 3, (40, 2))
    np.savez("d.npz", x=x, y=y)
    task = load_task(micro.Session("m.tflite"), "d.npz", TrainingOptions(), DataOptions(standardize=True), 0.25)
    by_hand = (x - x[:30].mean(axes, keepdims=True)) / x[:30].std(axes, keepdims=True)
    actual = run_litert(task.session.model, [x.astype(np.float32)])[0]
    np.testing.assert_allclose(
        actual, micro.Session(model).predict(by_hand) * y[:30].std(0) + y[:30].mean(0), atol=1e-4
    )
    np.testing.assert_allclose(task.session.predict(x), actual, atol=1e-5)


def test_a_log_trains_and_its_class_names_reach_the_program(recogniser):
    assert recogniser["validation_accuracy"] == 1
    session = open_session(Path("t.tflite"), TrainingOptions())
    session.prepare()
    assert session.program.class_names == ("run", "sit", "walk")
    assert session.predict(np.tile([4000, 0, 1001], (1, 10, 1))).argmax() == 1


def test_a_later_log_may_have_other_columns_and_fewer_classes(recogniser):
    write_log("later.csv", ["walk"], ["activity", "az", "ay", "ax"])
    actual = run_json_command("eval", "t.tflite", "later.csv")
    assert (actual["accuracy"], actual["samples"]) == (1, 10)
    write_log("later.csv", ["walk", "swim"])
    assert "line 102: the label 'swim' is none of the classes run, sit, walk" in run_failing_command(
        "eval", "t.tflite", "later.csv"
    )


def test_eval_does_not_guess_which_classes_a_partial_log_holds(recogniser):
    write_log("later.csv", ["walk", "sit"])
    assert "--class-names" in run_failing_command("eval", "m.tflite", "later.csv")
    assert run_command("eval", "m.tflite", "later.csv", "--class-names", "run,sit,walk").status == 0


def test_every_kind_of_file_gives_the_same_run():
    table = np.column_stack([X, Y])
    np.savez("d.npz", x=X, y=Y)
    np.savez("named.npz", x=X, y=np.array(list("abcdefghij"))[Y])
    np.savetxt("d.csv", table, "%g", ",")
    for name, array in {"table": table, "x": X.reshape(-1, 8, 8), "y": Y}.items():
        np.save(name, array)
    expected = run_json_command("fit", MLP_DIGITS, "d.npz")
    for data in (["named.npz"], ["d.csv"], ["table.npy"], ["x.npy", "--labels-file", "y.npy"]):
        assert run_json_command("fit", MLP_DIGITS, *data) == expected
    np.savez("from_one.npz", x=X, y=Y + 1)
    assert run_json_command("fit", MLP_DIGITS, "from_one.npz", "--class-names", "1,2,3,4,5,6,7,8,9,10") == expected
    assert "--labels-file" in run_failing_command("fit", MLP_DIGITS, "x.npy")


def test_a_last_pixel_is_not_taken_for_the_label():
    np.save("table.npy", np.column_stack([Y, X[:, ::-1]]))
    assert "select one with --label" in run_failing_command("fit", MLP_DIGITS, "table.npy")
    assert run_json_command("eval", MLP_DIGITS, "table.npy", "--label", 1)["samples"] == len(X)


@pytest.mark.parametrize(("last", "cause"), [("NaN", "marks a missing value"), ("wa", "looks like a truncated 'walk'")])
def test_a_mistyped_label_does_not_become_a_class(last, cause):
    np.savez("d.npz", x=X[:4], y=["sit", "walk", "walk", last])
    assert f"sample 3: the label {last!r} {cause}" in run_failing_command("fit", MLP_DIGITS, "d.npz")
    assert run_command("fit", MLP_DIGITS, "d.npz", "--class-names", f"sit,walk,{last}").status == 0


def test_an_npy_file_streams():
    samples = np.lib.format.open_memmap("x.npy", "w+", np.float32, (16_000, 1024))
    np.save("y.npy", np.arange(len(samples)) % 2)
    write_model(micro.sequential((1024,), [layers.Dense(2, "softmax")]), "m.tflite")
    run_json_command("fit", MLP_DIGITS, "scaled.npz")  # loads what any run needs
    tracemalloc.start()
    run_json_command(
        "fit", "m.tflite", "x.npy", "--labels-file", "y.npy", "--standardize", "--validation-split", 0.1, "--force"
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < samples.nbytes / 2


def test_damaged_metadata_is_refused():
    model = read_model(MLP_DIGITS)
    for content in (b"{", b"[]", b'{"class_names": [1]}', b'{"window": "8"}', b"\xff"):
        model.metadata[METADATA_NAME] = content
        write_model(model, "m.tflite")
        assert "damaged" in run_failing_command("eval", "m.tflite", "scaled.npz")


def test_scaling_in_front_of_an_int8_input():
    model = read_model(get_shared_file("int8/cnn_fashion_int8.tflite"))
    pixels = np.load(get_shared_file("data/fashion_small.npz"))["x_test"][:20]
    scaled = Preprocessing({0: Scaling(1 / 510, 100)}).apply(model)
    expected = run_litert(model, [(pixels.astype(int) - 128).astype(np.int8)])
    np.testing.assert_array_equal(run_litert(scaled, [pixels * np.float32(2) + 100]), expected)


@pytest.mark.parametrize(
    ("flags", "dtype"), [((), "int8"), (("--scale", "1/255"), "int8"), (("--standardize",), "float32")]
)
def test_litert_scores_a_tuned_int8_model_as_eval_does(flags, dtype):
    fashion = np.load(get_shared_file("data/fashion_small.npz"))
    pixels, labels = fashion["x_test"][:300], fashion["y_test"][:300]
    np.savez("d.npz", x=pixels, y=labels)
    run_json_command(
        "fit", get_shared_file("int8/cnn_fashion_int8.tflite"), "d.npz", "--train-last", 1, *flags, "-o", "t.tflite"
    )
    fed = (pixels.astype(int) - 128 * (dtype == "int8")).astype(dtype)
    accuracy = np.mean(run_litert("t.tflite", [fed])[0].argmax(axis=1) == labels)
    assert run_json_command("eval", "t.tflite", "d.npz")["accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0.6
