"""The examples of docs/fine-tuning.md run, with MicroPython's unix port for the board."""

import platform
import shutil

import pytest
from support.command import run_json_command
from support.corpus import MODELS_DIRECTORY, ROOT, get_shared_file
from support.documentation import run_examples

PAGE = (ROOT / "docs" / "fine-tuning.md").read_text("utf-8").replace("--board pico", "--arch x64")
RECOGNISER, OTHERS = PAGE.split("## A new head")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="native modules for the unix port are x86-64")
def test_the_activity_recogniser_reaches_85_percent(tmp_path, monkeypatch):
    shutil.copy(get_shared_file("data/har_st.npz"), tmp_path)
    monkeypatch.chdir(tmp_path)
    run_examples(RECOGNISER)
    assert run_json_command("eval", "adapted.tflite", "har_st.npz")["accuracy"] >= 0.85


def test_the_int8_example_runs(tmp_path, monkeypatch):
    shutil.copy(MODELS_DIRECTORY / "cnn_fashion_int8.tflite", tmp_path / "model_int8.tflite")
    monkeypatch.chdir(tmp_path)
    run_examples(OTHERS)
