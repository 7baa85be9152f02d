"""The example of docs/int8-training.md runs, with MicroPython's unix port and a Pico's heap for the board."""

import platform
from pathlib import Path

import pytest
from support.command import run_command, run_json_command
from support.corpus import ROOT
from support.documentation import run_examples
from support.programs import require_micropython, run_program

import micro

PAGE = (ROOT / "docs" / "int8-training.md").read_text("utf-8")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="native modules for the unix port are x86-64")
def test_the_example_trains_within_the_heap_of_a_pico(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(PAGE.replace("--board pico", "--arch x64"))
    before, after = (run_json_command("eval", f"{name}.tflite", "mirrored.npz") for name in ("digits", "adapted"))
    assert before["accuracy"] < 0.6
    assert after["accuracy"] > 0.93
    heap = f"heapsize={micro.find_board('pico').heap}"
    run_program(require_micropython(), "-X", heap, "-c", Path("adapt.py").read_text(), cwd="board")
    settings = ["digits.tflite", "--optimizer", "sgd", "--batch-size", "1"]
    export = ["export", *settings, "--to", "micropython", "--board", "pico", "-o", "pico"]
    assert "error: training on Pico" in run_command(*export).stderr
    assert run_command(*export, "--precision", "int8").status == 0
    assert f"{run_json_command('plan', *settings, '--precision', 'int8')['arena_bytes']:,}" in PAGE
