import io
import pickle

import numpy as np
import pytest
from support.mutations import generate_mutations

from micro.base.errors import MicroError
from micro.data.datasets import LazyArray, Split, extract_windows, read_npy, read_npz, split_holdout
from micro.data.labels import discover_classes, encode_labels

X, Y = np.arange(24.0).reshape(12, 2), np.array([0] * 7 + [1] * 5)
SAMPLES = Split([LazyArray.from_array(X)], [LazyArray.from_array(Y)])


def test_npz_splits_several_inputs_and_class_names(tmp_path):
    np.savez(tmp_path / "d.npz", x1_train=-X, x0_train=X, y_train=Y, X_test=X[:2], y_test=Y[:2], class_names=["a", "b"])
    dataset = read_npz(tmp_path / "d.npz")
    assert {name: len(samples) for name, samples in dataset.splits.items()} == {"train": 12, "test": 2}
    np.testing.assert_array_equal([rows[:] for rows in dataset.splits["train"].x], [X, -X])
    assert dataset.class_names == ("a", "b")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": X}, "must hold x and y.*holds images"),
        ({"x": X}, "only one of x and y"),
        ({"x": X, "y": Y[1:]}, "12 and 11"),
        ({"x": X[:0], "y": Y[:0]}, "no samples"),
        ({"x": X + 1j, "y": Y}, "complex128"),
        ({"x": X, "y": Y.astype(object)}, "pickles are never loaded"),
    ],
)
def test_npz_errors(tmp_path, arrays, cause):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(MicroError, match=cause):
        read_npz(tmp_path / "d.npz")


def test_npy_is_mapped_and_never_unpickled(tmp_path):
    np.save(tmp_path / "x.npy", X)
    assert isinstance(read_npy(tmp_path / "x.npy"), np.memmap)
    np.save(tmp_path / "objects.npy", X.astype(object))
    with pytest.raises(MicroError, match="pickles are never loaded"):
        read_npy(tmp_path / "objects.npy")
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(X))
    for read in (read_npy, read_npz):
        with pytest.raises(MicroError, match="damaged"):
            read(tmp_path / "pickle.npy")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("read", [read_npy, read_npz])
def test_damaged_arrays_are_read_or_refused(tmp_path, read):
    valid, error_count = io.BytesIO(), 0
    np.save(valid, X) if read is read_npy else np.savez_compressed(valid, x=X, y=Y)
    for damaged in generate_mutations(valid.getvalue(), 500):
        (tmp_path / "d").write_bytes(damaged)
        try:
            read(tmp_path / "d")
        except MicroError:
            error_count += 1
    assert 100 < error_count < 500


def test_windows_stay_within_one_label():
    windows = extract_windows(SAMPLES, 3, 2, within_labels=True)
    np.testing.assert_array_equal(windows.x[0][:], [X[start : start + 3] for start in (0, 2, 4, 7, 9)])
    np.testing.assert_array_equal(windows.y[0][:], [0, 0, 0, 1, 1])
    assert np.shares_memory(windows.x[0].source, X)
    with pytest.raises(MicroError, match="no label lasts for a whole window of 8 rows"):
        extract_windows(SAMPLES, 8, 1, within_labels=True)


def test_windows_do_not_span_a_break():
    windows = extract_windows(SAMPLES, 3, 3, False, breaks=[4, 8])
    np.testing.assert_array_equal(windows.x[0][:], [X[start : start + 3] for start in (0, 4, 8)])


def test_a_regression_window_takes_the_target_of_its_last_row():
    windows = extract_windows(
        Split([LazyArray.from_array(X)], [LazyArray.from_array(np.arange(12))]), 5, 5, within_labels=False
    )
    np.testing.assert_array_equal(windows.y[0][:], [4, 9])


def test_validation_takes_the_end_of_each_class():
    train, validation = split_holdout(SAMPLES, 0.25, Y)
    np.testing.assert_array_equal(validation.x[0][:], X[[5, 6, 11]])
    np.testing.assert_array_equal(train.x[0][:], X[[0, 1, 2, 3, 4, 7, 8, 9, 10]])


def test_text_labels():
    labels = np.array(["walk", "caf\xe9", "cafe\u0301", "walk"])
    assert discover_classes(labels, str) == ("caf\xe9", "walk")
    assert encode_labels(labels, ["walk", "caf\xe9"], str).tolist() == [0, 1, 1, 0]
    with pytest.raises(MicroError, match=r"1: the label 'Walk\.' is nearly 'walk'"):
        discover_classes(np.array(["walk", "Walk.", "walk"]), str)
    with pytest.raises(MicroError, match="0: the label 'walk' is none of the classes"):
        encode_labels(labels, ["caf\xe9"], str)


def test_case_variants_are_one_class():
    labels = np.array(["idle", "IDLE", "run", "WALK", "WALK", "walk", "idle", "run"])
    assert discover_classes(labels, str) == ("idle", "run", "walk")
    assert encode_labels(labels, ["Walk", "Run", "Idle"], str).tolist() == [2, 2, 1, 0, 0, 0, 2, 1]


def test_case_distinguishes_single_letters_and_given_names():
    with pytest.raises(MicroError, match="'A' is nearly 'a'"):
        discover_classes(np.array(["a", "A", "a"]), str)
    assert encode_labels(np.array(["mm", "Mm"]), ["Mm", "mm"], str).tolist() == [1, 0]
