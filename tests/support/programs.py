"""The outside programs that exports are tested with. A missing one skips its tests, except in CI."""

import os
import shutil
import subprocess
from functools import cache

import pytest

from tools.fetch_micropython import fetch_micropython

WARNING_FLAGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def run_program(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def require_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@cache
def find_micropython():
    try:
        return fetch_micropython()
    except LookupError as error:
        return str(error)


def require_micropython():
    interpreter = find_micropython()
    if isinstance(interpreter, str):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(interpreter)
    return interpreter
