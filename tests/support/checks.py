"""Drives a Session, and holds it against the reference."""

import tempfile
from pathlib import Path

import numpy as np
from hypothesis import assume

import micro
from micro.formats.model_reader import read_model
from support.corpus import to_list, unwrap_single
from support.reference import Reference

TOLERANCE = 1e-5
ROUNDING = 2.0**-22  # a few roundings of float32


def prepare_session(model, info, biases="stored", **planning):
    session = micro.Session(model, biases=biases)
    session.set_train_info(info)
    session.prepare(**planning)
    return session


def save_and_reload(session):
    with tempfile.TemporaryDirectory() as directory:
        session.save(Path(directory) / "trained.circle")
        return read_model(Path(directory) / "trained.circle")


def get_constants(model):
    return {t.name: t.data for graph in model.graphs for t in graph.tensors if t.data is not None}


def find_changed_constants(before, after):
    """The names of the constants that differ between two models."""
    old = get_constants(before)
    return {name for name, data in get_constants(after).items() if not np.array_equal(data, old.get(name))}


def compute_relative_error(actual, expected):
    """The largest difference over two lists of arrays, relative to the largest expected number if that passes 1."""
    assert [np.shape(array) for array in actual] == [np.shape(array) for array in expected]
    actual, expected = (np.concatenate([np.ravel(array) for array in side]) for side in (actual, expected))
    return np.abs(actual - expected).max() / max(1, np.abs(expected).max())


def assert_agree(actual, compute_expected, reference):
    """`compute_expected(reference)` gives a dict of lists of arrays, like `actual`.

    An example is dropped only if it fails and the reference itself cannot meet the tolerance from weights that differ
    by rounding, as when an activation lies on the bend of a ReLU.
    """

    def errors(results):
        return {key: compute_relative_error(results[key], expected[key]) for key in expected}

    expected = compute_expected(reference.perturb_weights(0))
    wrong = {key: error for key, error in errors(actual).items() if not error <= TOLERANCE}
    for size in (ROUNDING, -ROUNDING) if wrong else ():
        assume(max(errors(compute_expected(reference.perturb_weights(size))).values()) <= TOLERANCE)
    assert not wrong


def assert_trains_like_reference(problem, batches, trainable=None):
    """The outputs at first, the loss of each step, and the weights at the end."""
    session = prepare_session(problem.model, problem.info)
    start = Reference(problem.model, problem.info, trainable)
    actual = {"outputs": to_list(session.predict(unwrap_single(batches[0][0])))}
    actual["losses"] = [
        session.train_step(unwrap_single(inputs), unwrap_single(targets)) for inputs, targets in batches
    ]
    trained = save_and_reload(session)
    actual["weights"] = [get_constants(trained)[tensor.name] for tensor in start.weights]

    def compute_expected(reference):
        results = {"outputs": reference.predict(batches[0][0])}
        results["losses"] = [reference.train_step(*batch) for batch in batches]
        return results | {"weights": list(reference.weights.values())}

    assert find_changed_constants(problem.model, trained) <= {tensor.name for tensor in start.weights}
    assert_agree(actual, compute_expected, start)
