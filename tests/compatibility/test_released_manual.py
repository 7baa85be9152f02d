"""Programs that follow the released manual keep working: its examples run unchanged."""

import subprocess

import pytest
from support.corpus import ROOT
from support.documentation import run_examples

RELEASED_COMMIT = "2ac4b5c"
PAGES = ["training", "data", "onert", "reports", "api", "operators", "c", "micropython", "checkpoints"]


@pytest.mark.parametrize("page", PAGES)
def test_released_examples_run(page, tmp_path, monkeypatch):
    command = ["git", "show", f"{RELEASED_COMMIT}:docs/{page}.md"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", check=False)
    if result.returncode:
        pytest.skip("this checkout lacks the released commit")
    monkeypatch.chdir(tmp_path)
    run_examples(result.stdout)
