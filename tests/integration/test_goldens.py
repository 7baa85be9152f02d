"""Converter output from Keras and PyTorch, against what those frameworks computed."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import corpus
from support.checks import TOLERANCE, compute_relative_error, prepare_session
from support.corpus import Golden, unwrap_single
from support.litert import run_litert
from support.reference import Reference

import micro
from micro import examples
from micro.formats.model_reader import read_model


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=TOLERANCE, strict=True)


def run_golden_steps(name, optimizer, biases):
    session = prepare_session(corpus.get_model_path(name), corpus.create_training_info(name, optimizer), biases)
    return session, [session.train_step(unwrap_single(x), y) for x, y in Golden.load(name).list_batches()]


def test_every_model_of_the_corpus_is_listed():
    assert set(json.loads(corpus.get_shared_file("models/index.json").read_text())) == set(corpus.MODEL_NAMES)


@pytest.mark.parametrize("name", corpus.MODEL_NAMES)
def test_outputs_before_prepare(name):
    golden = Golden.load(name)
    assert_close(micro.Session(corpus.get_model_path(name)).predict(golden.x), golden.arrays["outputs"])


@pytest.mark.parametrize("optimizer", corpus.OPTIMIZERS)
@pytest.mark.parametrize("name", corpus.MODEL_NAMES)
def test_training(name, optimizer, tmp_path):
    golden = Golden.load(name)
    losses, outputs = golden.get_expected(optimizer)
    session, actual = run_golden_steps(name, optimizer, biases=None)
    assert_allclose(actual, losses, rtol=TOLERANCE)
    assert_close(session.predict(golden.x), outputs)
    session.save(tmp_path / "trained.tflite")
    assert_close(run_litert(tmp_path / "trained.tflite", [x[:4] for x in golden.inputs])[0], outputs[:4])


@pytest.mark.parametrize("optimizer", corpus.OPTIMIZERS)
def test_stored_biases_adds_none(optimizer):
    golden = Golden.load("fresh_zero_bias_mlp")
    losses, outputs = golden.get_expected(optimizer, "_no_biases")
    session, actual = run_golden_steps("fresh_zero_bias_mlp", optimizer, "stored")
    assert_allclose(actual, losses, rtol=TOLERANCE)
    assert_close(session.predict(golden.x), outputs)


@pytest.mark.parametrize("optimizer", corpus.OPTIMIZERS)
def test_stored_biases_trains_a_merged_bias_as_one(optimizer):
    """Keras has no run like this, since its convolutions never shared a bias."""
    name, golden = "fresh_zero_bias", Golden.load("fresh_zero_bias")
    reference = Reference(read_model(corpus.get_model_path(name)), corpus.create_training_info(name, optimizer))
    session, actual = run_golden_steps(name, optimizer, "stored")
    assert_allclose(actual, [reference.train_step(x, [y]) for x, y in golden.list_batches()], rtol=TOLERANCE)
    assert_close(session.predict(golden.x), reference.predict(golden.inputs)[0].astype(np.float32))


@pytest.mark.parametrize("optimizer", corpus.OPTIMIZERS)
def test_stored_biases_trains_separate_ones_as_keras_does(optimizer):
    name, golden = "fresh_zero_bias", Golden.load("fresh_zero_bias")
    model = read_model(corpus.get_model_path(name))
    for index, operator in enumerate(op for op in model.main.operators if "CONV" in op.code):
        operator.inputs[2] = model.main.add_constant(f"bias_{index}", operator.inputs[2].data.copy())
    session = prepare_session(model, corpus.create_training_info(name, optimizer), "stored")
    losses, outputs = golden.get_expected(optimizer, "_conv_biases_only")
    assert_allclose([session.train_step(*x, y) for x, y in golden.list_batches()], losses, rtol=TOLERANCE)
    assert_close(session.predict(golden.x), outputs)


@pytest.mark.parametrize(("name", "epochs", "keras_accuracy"), [("mlp_digits", 20, 0.983), ("cnn_fashion", 3, 0.824)])
def test_accuracy_is_within_a_point_of_keras(name, epochs, keras_accuracy, tmp_path):
    data = np.load(examples.DIGITS if name == "mlp_digits" else corpus.get_shared_file("data/fashion_small.npz"))
    scale = np.float32(255 if data["x_train"].dtype == np.uint8 else 1)
    session, x_test = (
        prepare_session(corpus.get_model_path(name), corpus.create_training_info(name)),
        data["x_test"] / scale,
    )
    session.fit(data["x_train"] / scale, data["y_train"], epochs=epochs, shuffle=False)
    outputs = session.predict(x_test)
    assert abs(np.mean(outputs.argmax(axis=1) == data["y_test"]) - keras_accuracy) <= 0.01
    session.save(tmp_path / "trained.tflite")
    assert_close(outputs, run_litert(tmp_path / "trained.tflite", [x_test])[0])


@pytest.mark.parametrize(
    "file",
    [
        "mlperf_ad01_float.tflite",
        "mlperf_resnet_float.tflite",
        "one_test_onnx.circle",
        "tflm_mnist_lstm_float.tflite",
    ],
)
def test_public_float_model_predicts_and_fine_tunes(file, tmp_path):
    path = corpus.get_shared_file(f"public/{file}")
    x, expected = (np.load(path.with_suffix(".expected.npz"))[key] for key in ("x", "outputs"))
    assert compute_relative_error([micro.Session(path).predict(x)], [expected]) <= TOLERANCE
    classifies = read_model(path).main.operators[-1].code == "SOFTMAX"
    loss, y = (corpus.SPARSE, expected.argsort()[:, -2]) if classifies else (micro.LossInfo("mse"), expected / 2)
    session = prepare_session(path, micro.TrainingInfo(len(x), loss, micro.OptimizerInfo("adam", 1e-5)), biases=None)
    first, *_, last = (session.train_step(x, y) for _ in range(4))
    assert last < first
    session.save(tmp_path / "tuned.tflite")
    assert compute_relative_error([session.predict(x)], run_litert(tmp_path / "tuned.tflite", [x])) <= TOLERANCE


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("one_while_000.circle", ["BatchMatMulV2"]),
        ("tflm_audio_preprocessor_float.tflite", ["SignalWindow", "SignalRfft", "SignalPCAN"]),
        ("tflm_keyword_scrambled.tflite", ["SVDF"]),
    ],
)
def test_public_model_is_refused_with_its_operators_named(file, names):
    with pytest.raises(micro.MicroError) as refusal:
        micro.Session(corpus.get_shared_file(f"public/{file}"))
    assert [name for name in names if name not in str(refusal.value)] == []
