"""The `microtrain` command line. It only parses arguments and prints results."""

import atexit
import gc
import io
import logging
import sys
from collections.abc import Sequence
from typing import Any

import typer
from typer.core import TyperCommand

from micro.base.errors import MicroError
from micro.cli import commands
from micro.cli.options import expand_option_groups
from micro.cli.terminal import DiagnosticHandler, print_diagnostic
from micro.resources.suggestions import NoRoom

DESCRIPTION = "Train neural networks in one static arena, on this machine and on microcontrollers."


class SectionedCommand(TyperCommand):
    """Lists options by section in plain text, because typer's rich tables truncate long names and choices."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[Any]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or f"{parameter.param_type_name.title()}s"
            sections.setdefault(title, []).append(parameter.get_help_record(ctx))
        for title in filter(sections.get, sections):
            with formatter.section(title):
                formatter.write_dl(sections[title], col_max=24)


app = typer.Typer(
    help=DESCRIPTION, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for name in ("demo", "fit", "eval", "plan", "export", "apply", "emulate"):
    app.command(name, cls=SectionedCommand)(expand_option_groups(getattr(commands, f"run_{name}")))


def main(arguments: Sequence[str] | None = None) -> None:
    """Always raises SystemExit: 0 on success, 1 on an error, 2 on a usage error, 130 on Ctrl-C."""
    gc.set_threshold(500_000)  # Planning a long model allocates many objects, which are slow to rescan.
    atexit.register(gc.freeze)  # Skips collecting them at exit.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows cannot encode every character.
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("micro")
    logger.setLevel(logging.INFO)
    logger.handlers = [DiagnosticHandler()]
    try:
        app(arguments, prog_name="microtrain")
    except (MicroError, OSError) as error:
        message = f"error: {error}"
        for line in message.split("\n") if isinstance(error, NoRoom) else [message]:
            print_diagnostic(line)
        sys.exit(1)
    except MemoryError:
        print_diagnostic("error: this machine ran out of memory. Store large data as .npy, which is memory-mapped")
        sys.exit(1)
