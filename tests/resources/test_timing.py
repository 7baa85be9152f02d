"""The estimated time of a step, against the emulator. None of these models was used to fit the coefficients."""

import re

import numpy as np
import pytest
from support.command import run_command, run_json_command
from support.corpus import get_model_path

from micro import examples

MLP = examples.MLP_DIGITS


@pytest.fixture
def write_nonzero_data(tmp_path):
    def write_data(shape):
        random = np.random.default_rng(0)
        np.savez(tmp_path / "data.npz", x=1 - random.random((20, *shape), np.float32), y=np.arange(20) % 10)
        return tmp_path / "data.npz"

    return write_data


@pytest.mark.parametrize(
    ("name", "shape", "flags"),
    [
        ("mlp_digits", (64,), "--board pico --optimizer adam --batch-size 4"),
        ("mlp_digits", (64,), "--board esp32-c3 --optimizer sgd --batch-size 1"),
        ("mlp_digits", (64,), "--board pico --optimizer sgd --batch-size 1 --precision int8"),
        ("cnn_fashion", (28, 28, 1), "--board nano33ble --batch-size 2"),
        ("cnn_fashion_int8", (28, 28, 1), "--board teensy40 --batch-size 2 --train-last 1"),
    ],
)
def test_the_estimate_is_within_a_quarter_of_the_emulated_time(name, shape, flags, write_nonzero_data):
    model, flags = get_model_path(name), flags.split()
    plan = run_json_command("plan", model, *flags)
    emulated = run_json_command("emulate", model, write_nonzero_data(shape), "--steps", 2, "--scale", 1, *flags)
    estimate, batch_size = plan["time_estimate"], plan["training"]["batch_size"]
    assert estimate["core"] == emulated["core"]
    assert estimate["instructions_per_sample"] == pytest.approx(emulated["instructions_per_sample"], rel=0.25)
    expected = batch_size * emulated["estimated_milliseconds_per_sample"]
    assert estimate["milliseconds_per_step"] == pytest.approx(expected, rel=0.25)


def test_text_and_html_show_the_time(tmp_path):
    milliseconds = run_json_command("plan", MLP, "--board", "pico")["time_estimate"]["milliseconds_per_step"]
    out = run_command("plan", MLP, "--board", "pico", "--html", tmp_path / "plan.html").stdout
    assert re.search(rf"time +{milliseconds:.0f} +ms +per step of batch 8, .* Cortex-M0\+ at 125 MHz", out)
    assert f"Time, ms</span><b>{milliseconds:.0f}</b>" in (tmp_path / "plan.html").read_text()


def test_a_board_needs_an_arch_for_instructions_and_a_clock_for_time():
    assert "time_estimate" not in run_json_command("plan", MLP)
    assert "time_estimate" not in run_json_command("plan", MLP, "--board", "ram=96k,flash=1M")
    flags = ("plan", MLP, "--board", "ram=96k,flash=1M,arch=xtensawin")
    estimate = run_json_command(*flags)["time_estimate"]
    assert (estimate["core"], estimate["milliseconds_per_step"]) == ("Cortex-M4F", None)
    assert f"{estimate['instructions_per_step']:,}  instructions" in run_command(*flags).stdout
