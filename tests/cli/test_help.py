"""The `--help` pages at a terminal width of 80 columns."""

import re

import pytest
from support.command import run_command
from typer.main import get_command

from micro.cli import app
from micro.graph.training import LOSSES
from micro.hardware.architectures import ARCHITECTURES, EMULATED_ARCHITECTURES

COMMANDS = get_command(app).commands


@pytest.fixture(autouse=True)
def set_terminal_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def read_help_words(*command):
    status, page, _ = run_command(*command, "--help")
    assert status == 0
    assert max(map(len, page.splitlines())) <= 80
    assert not re.search(r"\N{HORIZONTAL ELLIPSIS}|\w\.\.\.|<bool>", page)
    assert not re.search(r"--[\w-]*-\n", page), "an option name is wrapped at a hyphen"
    return {word.rstrip(",.") or word for word in page.split()}


def test_main_page_lists_every_command():
    assert set(COMMANDS) <= read_help_words()


@pytest.mark.parametrize("command", COMMANDS)
def test_option_names_and_metavars_are_complete(command):
    words = read_help_words(command)
    for option in (parameter for parameter in COMMANDS[command].params if parameter.param_type_name == "option"):
        assert {*option.opts, *option.secondary_opts} <= words
        assert option.is_flag or option.metavar.rstrip(",") in words
        assert re.fullmatch(r"(?!Default|Of |For )[A-Z].+\.", option.help)


@pytest.mark.parametrize(
    ("command", "choices"),
    [("fit", LOSSES), ("eval", LOSSES), ("export", ARCHITECTURES), ("emulate", EMULATED_ARCHITECTURES)],
)
def test_choices_are_complete(command, choices):
    assert set(choices) <= read_help_words(command)
