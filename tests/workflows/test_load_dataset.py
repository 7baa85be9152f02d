"""`load_dataset` returns the arrays that `train_model` trains on."""

import numpy as np
import pytest
from support.checks import find_changed_constants
from support.corpus import get_model_path

import micro
from micro import layers
from micro.examples import DIGITS, MLP_DIGITS

ROWS = np.random.default_rng(0).normal(size=(24, 2)).round(3)
LABELS = ["walk"] * 10 + ["run"] * 14
WINDOWS = np.float32([ROWS[start : start + 4] for start in (0, 4, 10, 14, 18)])  # None spans the change of label.


@pytest.fixture
def log_path(tmp_path):
    lines = [
        "time,ax,ay,activity",
        *(f"{20 * i},{x},{y},{label}" for i, ((x, y), label) in enumerate(zip(ROWS, LABELS))),
    ]
    (tmp_path / "log.csv").write_text("\n".join(lines))
    return tmp_path / "log.csv"


@pytest.mark.parametrize("has_model", [True, False])
def test_a_log_is_windowed_and_its_labels_are_encoded(log_path, has_model):
    model = micro.sequential((4, 2), [layers.Flatten(), layers.Dense(2, "softmax")])
    dataset = micro.load_dataset(log_path, model) if has_model else micro.load_dataset(log_path, window=4)
    x, y = dataset.splits["train"]
    assert dataset.class_names == ("run", "walk")
    np.testing.assert_array_equal(np.float32(x), WINDOWS)
    assert y.ravel().tolist() == [1, 1, 0, 0, 0]


def test_fit_on_the_arrays_gives_the_weights_of_train_model(tmp_path):
    digits, path = np.load(DIGITS), tmp_path / "pixels.npz"
    np.savez(path, x=np.rint(digits["x_train"][:200] * 255).astype(np.uint8), y=digits["y_train"][:200])
    options = {"validation_split": 0.2, "epochs": 2, "lr": 0.01}
    splits, _, session = micro.load_dataset(path, MLP_DIGITS, **options)
    session.prepare()
    history = session.fit(*splits["train"], validation=splits["validation"])
    expected = micro.train_model(MLP_DIGITS, path, **options)
    assert history.validation_loss == [entry["validation_loss"] for entry in expected.history]
    assert not find_changed_constants(expected.session.trained_model(), session.trained_model())


def test_several_inputs_are_keyed_by_name(tmp_path):
    session, random = micro.Session(get_model_path("two_inputs")), np.random.default_rng(0)
    x = {name: random.random((8, *shape)) for name, shape in zip(session.input_ports.names, session.input_shapes)}
    y = np.zeros((8, *session.output_shapes[0]))
    np.savez(tmp_path / "data.npz", y=y, **{f"x_{name}": array for name, array in x.items()})
    dataset = micro.load_dataset(tmp_path / "data.npz", get_model_path("two_inputs"), loss="mse")
    np.testing.assert_equal(dataset.splits["train"], (x, y))


def test_arrays_load_as_stored_without_a_model(tmp_path):
    digits, splits = np.load(DIGITS), micro.load_dataset(DIGITS).splits
    np.testing.assert_equal(splits, {name: (digits[f"x_{name}"], digits[f"y_{name}"]) for name in ("train", "test")})
    np.save(tmp_path / "table.npy", np.column_stack([ROWS, np.arange(24) % 3]))
    np.testing.assert_equal(micro.load_dataset(tmp_path / "table.npy").splits["train"][0], ROWS)


def test_invalid_values_and_options_are_rejected(tmp_path):
    np.savez(tmp_path / "data.npz", x=[[0.0], [np.nan]], y=[0, 1])
    with pytest.raises(micro.MicroError, match="sample 1: the value nan"):
        micro.load_dataset(tmp_path / "data.npz")
    with pytest.raises(micro.MicroError, match="need `model`"):
        micro.load_dataset(DIGITS, scale=0.5)
