"""`microtrain plan`, in the terminal and as JSON."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.command import run_command, run_failing_command, run_json_command
from support.corpus import MODEL_NAMES, MODELS_DIRECTORY, ROOT, create_training_info, get_model_path

import micro
from micro.ir.calls import MemoryOptimizations
from micro.report.savings import OPTIMIZATIONS

CNN, MLP = get_model_path("cnn_fashion"), get_model_path("mlp_digits")


def compute_arena_bytes(name, savings=None, ram=None, **settings):
    session = micro.Session(get_model_path(name))
    session.set_train_info(create_training_info(name, **settings))
    session.prepare(ram, optimizations=savings or MemoryOptimizations())
    return session.plan.arena_bytes


def get_saved_bytes(plan):
    return {saving["name"]: saving["bytes"] for saving in plan["savings"]}


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_totals_are_consistent_with_default_flags(name):
    plan = run_json_command("plan", get_model_path(name))
    arena, buffers, layers = plan["arena_bytes"], plan["buffers"], plan["layers"]
    assert arena == plan["parameter_bytes"] + plan["optimizer_bytes"] + plan["working_bytes"]
    assert arena == sum(plan["kinds"].values()) == max(buffer["offset"] + buffer["size"] for buffer in buffers)

    live = np.zeros(max(buffer["last"] for buffer in buffers) + 1, int)
    for buffer in buffers:
        live[buffer["first"] : buffer["last"] + 1] += buffer["size"]
    assert live.max() == live[plan["peak_time"]] == plan["lower_bound_bytes"]

    parts = ("parameter_bytes", "optimizer_bytes", "working_bytes")
    assert sum(layer[part] for layer in layers for part in parts) == plan["lower_bound_bytes"]
    assert 4 * sum(layer["trainable_parameters"] for layer in layers) == plan["parameter_bytes"]
    assert [phase["first"] for phase in plan["phases"]] == [0, *(phase["last"] + 1 for phase in plan["phases"][:-1])]


def test_text_report_has_the_totals_and_the_inferred_loss():
    plan, (status, out, err) = run_json_command("plan", CNN), run_command("plan", CNN)
    assert status == 0
    assert "sparse_categorical_crossentropy, chosen from the model's last layer" in err
    for key in ("arena_bytes", "working_bytes", "lower_bound_bytes", "flash_bytes", "multiply_adds"):
        assert f"{plan[key]:,}" in out
    assert all(layer["name"] in out for layer in plan["layers"])
    assert plan["arena_bytes"] == compute_arena_bytes("cnn_fashion")


def test_multiply_adds_of_a_dense_network():
    first, others = 64 * 32, 32 * 16 + 16 * 10  # the first layer has no input gradient
    assert run_json_command("plan", MLP)["multiply_adds"] == 2 * first + 3 * others


def test_frozen_layers_move_to_flash():
    plan = run_json_command("plan", MLP, "--freeze", "dense", "--freeze", 2)
    layers = [layer for layer in plan["layers"] if layer["position"] is not None]
    assert [layer["trainable_parameters"] for layer in layers] == [0, 32 * 16 + 16, 0]
    assert [layer["constant_bytes"] for layer in layers] == [4 * (64 * 32 + 32), 0, 4 * (16 * 10 + 10)]
    assert plan["constant_bytes"] >= sum(layer["constant_bytes"] for layer in layers)
    assert "1 of 3 layers train" in run_command("plan", MLP, "--train-last", 1).stdout
    assert run_command("plan", MLP, "--biases-only").stdout.count("biases train") == 3


def test_an_int8_prefix_is_reported():
    flags = ("plan", MODELS_DIRECTORY / "cnn_fashion_int8.tflite", "--freeze", "0,2")
    plan = run_json_command(*flags)
    first, second, last = (layer for layer in plan["layers"] if layer["position"] is not None)
    assert [layer["runs_in_int8"] for layer in (first, second, last)] == [True, False, False]
    assert first["frozen_parameters"] <= first["constant_bytes"] < 4 * first["frozen_parameters"]
    assert last["frozen_parameters"] <= last["constant_bytes"] < 1.1 * last["frozen_parameters"]
    assert "frozen int8" in run_command(*flags).stdout


@pytest.mark.parametrize("name", ["cnn_fashion", "mlp_digits", "gru_seq"])
def test_each_saving_equals_the_cost_of_disabling_it(name):
    plan = run_json_command("plan", get_model_path(name))
    for switch, (label, _) in OPTIMIZATIONS.items():
        cost = compute_arena_bytes(name, replace(MemoryOptimizations(), **{switch: False})) - plan["arena_bytes"]
        assert get_saved_bytes(plan)[label] == max(0, cost)


def test_per_sample_saving_grows_with_the_batch_size():
    one, eight, nine = (
        get_saved_bytes(run_json_command("plan", CNN, "--batch-size", n))["one sample at a time"] for n in (1, 8, 9)
    )
    assert one == 0
    assert nine - eight > 4 * 28 * 28  # another sample's input, at the least


def test_recomputation_reports_its_saving_and_its_cost():
    model = get_model_path("gru_seq")
    default, minimal = run_json_command("plan", model, "--trade-offs"), run_json_command("plan", model, "--ram", "min")
    assert get_saved_bytes(minimal)["recomputation"] == default["arena_bytes"] - minimal["arena_bytes"] > 0
    assert minimal["recomputed_multiply_adds"] == minimal["multiply_adds"] - default["multiply_adds"] > 0
    sizes, multiply_adds = zip(*((point["budget_bytes"], point["multiply_adds"]) for point in default["trade_offs"]))
    assert (list(sizes), list(multiply_adds)) == (sorted(sizes), sorted(multiply_adds, reverse=True))
    assert (sizes[-1], multiply_adds[-1]) == (default["arena_bytes"], default["multiply_adds"])
    assert run_json_command("plan", model, "--ram", sizes[1])["multiply_adds"] == multiply_adds[1]


def test_mixed_precision_reports_its_saving_and_its_checking_pass():
    float32, mixed = run_json_command("plan", MLP), run_json_command("plan", MLP, "--mixed-precision")
    assert get_saved_bytes(mixed)["mixed precision"] == float32["arena_bytes"] - mixed["arena_bytes"] > 0
    assert mixed["checking_multiply_adds"] == mixed["multiply_adds"] - float32["multiply_adds"] > 0
    assert float32["checking_multiply_adds"] == mixed["recomputed_multiply_adds"] == 0
    assert "check for float16 overflow" in run_command("plan", MLP, "--mixed-precision").stdout


def test_a_recurrence_recomputes_in_mixed_precision():
    flags = ("plan", get_model_path("lstm_seq"), "--mixed-precision")
    assert run_json_command(*flags, "--ram", "min")["arena_bytes"] < run_json_command(*flags)["arena_bytes"]


def test_a_convolution_is_not_named_after_what_was_fused_into_it():
    model = micro.sequential((4, 4, 1), [micro.layers.Conv2D(2, 3, activation="relu")])
    (output,) = model.main.outputs
    output.name = "m/activation_1/Relu;m/batch_normalization/FusedBatchNormV3;m/stem/BiasAdd/ReadVariableOp/x"
    session = micro.Session(model)
    session.set_train_info(micro.TrainingInfo())
    assert session.report().layers[0].name == "stem"


def test_html_output_does_not_replace_the_model(tmp_path):
    (model := tmp_path / "model.tflite").write_bytes(MLP.read_bytes())
    assert "overwrite the model" in run_failing_command("plan", model, "--html", model)
    assert model.read_bytes() == MLP.read_bytes()


def test_slow_libraries_are_not_imported():
    command = [sys.executable, "-X", "importtime", "-m", "micro", "plan", CNN, "--ram", "min"]
    imports = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    assert "micro.report.text" in imports
    assert not [name for name in ("numba", "llvmlite", "matplotlib", "jinja2") if name in imports]


def test_a_name_that_the_output_cannot_encode_is_escaped(tmp_path):
    model = shutil.copy(MLP, tmp_path / "caf\xe9.tflite")
    settings = os.environ | {"PYTHONIOENCODING": "cp1251", "PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output([sys.executable, "-m", "micro", "plan", model], env=settings)
    assert printed.startswith(rb"caf\xe9.tflite")


@pytest.mark.skipif(sys.platform == "win32", reason="makes a named pipe")
def test_html_output_does_not_replace_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in run_command("plan", MLP, "--html", tmp_path / "pipe").stderr
    assert (tmp_path / "pipe").is_fifo()
