"""Replacing the classifier."""

import re

import numpy as np
import pytest
from support.checks import get_constants, prepare_session
from support.command import run_command, run_failing_command, run_json_command
from support.corpus import MODELS_DIRECTORY, SPARSE, get_model_path, get_shared_file
from support.litert import run_litert
from support.model_builder import RELU, ModelBuilder
from support.quantizer import add_io_conversions, generate_inputs, quantize_model

import micro
from micro.examples import DIGITS
from micro.formats.data_metadata import read_data_metadata
from micro.formats.model_reader import read_model

INT8 = MODELS_DIRECTORY / "cnn_fashion_int8.tflite"


def build_convolutional_head():
    builder = ModelBuilder()
    x = builder.add_conv(builder.add_conv(builder.add_input(4, 4, 2), 6, (3, 3), RELU), 4, (1, 1))
    x = builder.add_reshape(builder.add_pool("AVERAGE_POOL_2D", x, (2, 2)), 1, 4)
    return builder.build_model(builder.add_op("SOFTMAX", x, beta=1.0))


def build_separate_bias(has_softmax):
    builder = ModelBuilder()
    x = builder.add_dense(
        builder.add_dense(builder.add_input(3), 6, RELU), weights=builder.add_dense_weights(6, 4, has_bias=False)
    )
    x = builder.add_op("ADD", builder.add_bias(4), x)
    return builder.build_model(builder.add_op("SOFTMAX", x, beta=1.0) if has_softmax else x)


CASES = {
    "dense": lambda: read_model(get_model_path("cnn_fashion")),
    "logits": lambda: read_model(get_model_path("logits_head")),
    "one sigmoid": lambda: read_model(get_model_path("binary_sigmoid")),
    "pytorch": lambda: read_model(get_model_path("torch_cnn")),
    "loop": lambda: read_model(get_model_path("gru_seq_while")),
    "1x1 convolution": lambda: build_convolutional_head().model,
    "separate bias": lambda: build_separate_bias(True).model,
    "int8": lambda: read_model(INT8),
    "int8 1x1 convolution": lambda: quantize_model(build_convolutional_head()),
    "int8 logits with a separate bias": lambda: quantize_model(build_separate_bias(False)),
    "uint8 ends": lambda: add_io_conversions(quantize_model(build_separate_bias(True)), "uint8"),
    "person_detect": lambda: read_model(get_shared_file("public/tflm_person_detect_int8.tflite")),
    "int8 weights alone": lambda: read_model(get_shared_file("public/mlperf_kws_float.tflite")),
}


@pytest.mark.parametrize("case", CASES)
def test_a_new_head_trains_and_litert_runs_it(case, tmp_path):
    model = CASES[case]()
    source = model.main.inputs[0]
    x = (
        generate_inputs(model, 8)[0]
        if source.quantization
        else np.random.default_rng(0).random((8, *source.shape[1:]), "f")
    )
    y, session = np.arange(8) % 5, micro.Session(model, classes=5)
    session.set_train_info(micro.TrainingInfo(8, micro.LossInfo(SPARSE.name), train_last=1))
    session.prepare()
    losses = session.fit(x, y, epochs=10).loss
    session.save(tmp_path / "new.tflite")
    saved = read_model(tmp_path / "new.tflite")
    (actual,), (output,) = run_litert(saved, [x]), saved.main.outputs
    assert losses[-1] < losses[0]
    assert actual.shape == (8, 5) == (8, *output.shape[1:])
    assert (output.name, output.dtype) == (model.main.outputs[0].name, model.main.outputs[0].dtype)
    tolerance = 3 if output.quantization else 0.03 if case == "int8 weights alone" else 1e-5  # LiteRT quantizes those
    assert np.abs(actual.astype(float) - session.predict(x)).max() <= tolerance
    old, new = get_constants(model), get_constants(saved)
    assert all(np.array_equal(new[name], old[name]) for name in new if not name.startswith("head/"))


def test_only_the_seed_determines_the_initial_weights():
    a, b, c = (
        get_constants(micro.Session(get_model_path("mlp_digits"), classes=3, seed=seed).model) for seed in (1, 1, 2)
    )
    limit = np.sqrt(6 / sum(a["head/kernel"].shape))
    assert np.array_equal(a["head/kernel"], b["head/kernel"])
    assert not np.array_equal(a["head/kernel"], c["head/kernel"])
    assert 0.9 * limit < np.abs(a["head/kernel"]).max() <= limit
    assert not a["head/bias"].any()


def test_a_model_without_a_replaceable_classifier_is_rejected():
    builder = ModelBuilder()
    logits = builder.add_dense(builder.add_input(3), 4)
    with pytest.raises(micro.MicroError, match="not TANH"):
        micro.Session(builder.build_model(builder.add_op("TANH", logits)).model, classes=3)
    with pytest.raises(micro.MicroError, match="also feeds another output"):
        micro.Session(builder.build_model(logits, builder.add_dense(logits, 2)).model, classes=3)
    for classes, message in ((1, "at least 2 classes"), (0, "integer"), (2.5, "integer"), (10**9, "limit")):
        with pytest.raises(micro.MicroError, match=message):
            micro.Session(INT8, classes=classes)


@pytest.mark.parametrize("model", [INT8, get_model_path("cnn_fashion")], ids=["int8", "float"])
def test_apply_recreates_the_head(model, tmp_path):
    random, data = np.random.default_rng(0), tmp_path / "data.npz"
    np.savez(data, x=random.random((16, 28, 28, 1), np.float32), y=np.arange(16) % 3)
    fitted, applied, checkpoint = (tmp_path / name for name in ("fitted.tflite", "applied.tflite", "run.ckpt"))
    run_json_command(
        "fit", model, data, "--classes", 3, "--seed", 7, "--train-last", 2, "-o", fitted, "--checkpoint", checkpoint
    )
    assert run_command("apply", model, checkpoint, "-o", applied).status == 0
    x = np.load(data)["x"]
    assert np.array_equal(micro.Session(applied).predict(x), micro.Session(fitted).predict(x))
    session = prepare_session(model, micro.TrainingInfo(8, SPARSE, train_last=2), "auto")
    with pytest.raises(micro.MicroError, match="another model"):
        session.load_checkpoint(checkpoint)


def test_the_command_drops_the_old_class_names(tmp_path):
    digits, first, second = np.load(DIGITS), tmp_path / "first.tflite", tmp_path / "second.tflite"
    np.savez(tmp_path / "parity.npz", x=digits["x_train"], y=np.array(["even", "odd"])[digits["y_train"] % 2])
    run_json_command("fit", get_model_path("mlp_digits"), DIGITS, "--class-names", ",".join("abcdefghij"), "-o", first)
    assert re.search("even|odd", run_failing_command("fit", first, tmp_path / "parity.npz"))
    assert (
        run_json_command("fit", first, tmp_path / "parity.npz", "--classes", 2, "--epochs", 5, "-o", second)["accuracy"]
        > 0.9
    )
    assert read_data_metadata(read_model(second)).class_names == ("even", "odd")
