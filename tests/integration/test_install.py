"""Installed outside the checkout, from a built wheel and from a git URL, the demo runs."""

import os
import re
import shutil
import sys

import pytest
from support import corpus
from support.programs import require_program, run_program

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What a clone holds: a file that git ignores must not be needed."""
    directory = tmp_path_factory.mktemp("repository")
    shutil.copytree(corpus.ROOT / "micro", directory / "micro")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(corpus.ROOT / name, directory)
    git = [
        require_program("git"),
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run_program(*git, *command, cwd=directory)
    return directory


def build_wheel(repository, directory):
    run_program(*PIP, "wheel", "--no-deps", "--wheel-dir", directory, repository)
    return next(directory.glob("microtrain-*.whl"))


def create_git_url(repository, directory):
    return f"git+{repository.as_uri()}"


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """A new environment, so a dependency that is not declared is missing."""
    directory = tmp_path_factory.mktemp("venv")
    run_program(sys.executable, "-m", "venv", "--without-pip", directory)
    return directory


@pytest.mark.parametrize("source", [build_wheel, create_git_url])
def test_demo_runs_when_installed(source, repository, venv, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run_program(*PIP, "--python", venv, "uninstall", "--yes", "microtrain")
    run_program(*PIP, "--python", venv, "install", "--no-compile", source(repository, tmp_path))
    output = run_program(venv / ("Scripts" if os.name == "nt" else "bin") / "microtrain", "demo", cwd=tmp_path)
    assert re.search(r"accuracy\D*(0\.9|9\d)", output, re.IGNORECASE)
    assert "arena" in output.lower()
