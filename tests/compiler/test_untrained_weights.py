"""Settings that freeze random weights: refused for a new head, and not suggested where nothing could be learned."""

import json

import numpy as np
import pytest
from support.command import run_command, run_failing_command
from support.corpus import get_model_path, get_shared_file

import micro
from micro import LossInfo, MicroError, TrainingInfo, examples
from micro.compiler import parameters
from micro.compiler.layers import find_layers, name_layers
from micro.compiler.unit import CompilationUnit
from micro.compiler.untrained import find_untrained_layers
from micro.formats.model_reader import read_model
from micro.ops import import_model

SPARSE = LossInfo("sparse_categorical_crossentropy")
MLP = examples.MLP_DIGITS


def count_untrained_layers(path):
    network = name_layers(CompilationUnit.from_network(import_model(read_model(path))))
    return len(find_untrained_layers(network, find_layers(network)))


def get_suggestions(*arguments):
    status, out, _ = run_command("plan", *arguments, "--json")
    assert status == 1
    return {each["flags"]: each["effect"] for each in json.loads(out)["refusal"]["suggestions"]}


def suggests_biases_only(*arguments):
    return any("--biases-only" in flags for flags in get_suggestions(*arguments))


@pytest.fixture(scope="module")
def trained_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "digits.tflite"
    assert run_command("fit", MLP, examples.DIGITS, "-o", path).status == 0
    return path


@pytest.mark.parametrize(("name", "expected"), [("mlp_digits", 3), ("cnn_fashion", 3), ("torch_cnn", 3)])
def test_fresh_keras_and_pytorch_layers_are_recognized(name, expected):
    assert count_untrained_layers(get_model_path(name)) == expected


def test_trained_layers_are_not_taken_for_fresh_ones(trained_path):
    assert count_untrained_layers(trained_path) == count_untrained_layers(get_model_path("cnn_fashion_int8")) == 0


def test_biases_only_is_suggested_only_for_trained_weights(trained_path):
    assert suggests_biases_only(trained_path, "--ram", "3k")
    assert not suggests_biases_only(trained_path, "--ram", "3k", "--classes", 10)
    assert not suggests_biases_only(MLP, "--ram", "3k")


def test_a_suggestion_says_which_layers_would_stay_random(trained_path):
    assert "leaves 2 untrained layers random" in get_suggestions(MLP, "--ram", "8k")["--train-last 1"]
    assert "random" not in get_suggestions(trained_path, "--ram", "8k")["--train-last 1"]


def test_a_new_head_on_a_public_model_gets_no_suggestion_to_freeze_it():
    model = get_shared_file("public/mlperf_vww_int8.tflite")
    assert "--train-last 1" in (flags := get_suggestions(model, "--classes", 3, "--train-last", 2, "--ram", "100k"))
    assert "--biases-only" not in " ".join(flags)


@pytest.mark.parametrize("name", ["cnn_fashion", "cnn_fashion_int8"])
@pytest.mark.parametrize("settings", [{"biases_only": True}, {"freeze": (-1,)}, {"trainable_ops": (0, 1, 2)}])
def test_freezing_a_new_head_is_refused(name, settings):
    session = micro.Session(get_model_path(name), classes=3)
    session.set_train_info(TrainingInfo(loss=SPARSE, **settings))
    with pytest.raises(MicroError, match="new head's weights are random"):
        session.prepare()


def test_the_command_line_refuses_too():
    assert "new head's weights are random" in run_failing_command("plan", MLP, "--classes", 3, "--biases-only")


def test_an_older_checkpoint_with_a_frozen_new_head_still_applies(tmp_path, monkeypatch):
    session, x = micro.Session(MLP, classes=3), np.ones((8, 64))
    session.set_train_info(TrainingInfo(loss=SPARSE, biases_only=True))
    with monkeypatch.context() as patch:
        patch.setattr(parameters, "require_trainable_head", lambda network: None)
        session.prepare()
    session.train_step(x, np.zeros(8))
    session.save_checkpoint(tmp_path / "run.ckpt")
    assert run_command("apply", MLP, tmp_path / "run.ckpt", "-o", tmp_path / "applied.tflite").status == 0
    np.testing.assert_array_equal(micro.Session(tmp_path / "applied.tflite").predict(x), session.predict(x))
