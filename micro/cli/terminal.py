"""Terminal output. Results go to stdout and diagnostics to stderr, so that `--json` output is valid JSON."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from micro.report.tables import escape_controls

# The library names a setting as `name` or `name=value`, which the command line shows as its flag.
SETTING = re.compile(r"`([a-z][a-z0-9_]*)(?:=([^`]+))?`")


def print_result(line: str, stream: TextIO | None = None) -> None:
    """Prints one line. Control characters in users' text are escaped."""
    print(escape_controls(line), file=stream, flush=True)


def print_diagnostic(line: str) -> None:
    print_result(SETTING.sub(format_flag, line), sys.stderr)


def format_flag(setting: re.Match[str]) -> str:
    return "--" + setting[1].replace("_", "-") + (f" {setting[2]}" if setting[2] else "")


class DiagnosticHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_diagnostic("warning: " * (record.levelno >= logging.WARNING) + record.getMessage())


def print_json(result: dict[str, Any]) -> None:
    """JSON has no NaN or infinity, so those become null."""
    print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=2))


@contextmanager
def show_progress_bar() -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the completed and the total sample count. The bar shows only on a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (BarColumn(), MofNCompleteColumn(), "samples", TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("", visible=False)
        yield lambda completed, total: bar.update(task, completed=completed, total=total, visible=True)
