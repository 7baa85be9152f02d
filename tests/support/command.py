"""Runs `microtrain` in this process."""

import contextlib
import io
import json
from typing import NamedTuple

import pytest

from micro.cli import main


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as end:
        main([str(argument) for argument in arguments])
    return CommandResult(end.value.code, out.getvalue(), err.getvalue())


def run_json_command(*arguments):
    """What a command that succeeds prints with --json."""
    status, out, err = run_command(*arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def run_failing_command(*arguments):
    """The error line of a refused command."""
    status, out, err = run_command(*arguments)
    assert (status, out) == (1, ""), err
    (line,) = (line for line in err.splitlines() if line.startswith("error: "))
    return line
