"""Built-in and user-defined board descriptions."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

from micro.base.errors import MicroError, require
from micro.base.files import read_file
from micro.base.validation import parse_size, require_choice
from micro.hardware.architectures import BOARD_ARCHITECTURES
from micro.hardware.filesystems import FILESYSTEM_TYPES

RUNTIMES = {"c": "C", "micropython": "MicroPython"}
NUMERIC_FIELDS = ("ram", "heap", "flash", "filesystem", "mhz")


@dataclass(frozen=True)
class Board:
    name: str
    ram: int  # the largest block that C can use
    flash: int
    heap: int | None = None  # the largest block that MicroPython can use, if that is known
    arch: str | None = None
    title: str = ""
    mhz: int | None = None
    filesystem: int | None = None  # the size of MicroPython's; None is all of `flash`
    filesystem_type: str = "littlefs"

    def __post_init__(self) -> None:
        if self.arch is not None:
            require_choice("arch", self.arch, BOARD_ARCHITECTURES)
        require_choice("filesystem_type", self.filesystem_type, FILESYSTEM_TYPES)
        sizes = [self.ram, self.flash, *(size for size in (self.heap, self.filesystem) if size is not None)]
        is_valid = all(isinstance(size, Real) and float(size) > 0 for size in sizes)
        require(is_valid, f"ram, flash, heap and filesystem are numbers of bytes and must be above 0: {sizes}")
        require((self.name + self.title).isprintable(), "a board's name and title must be printable text")

    @property
    def label(self) -> str:
        return self.title or self.name

    @property
    def runtimes(self) -> list[str]:
        return ["c"] if self.heap is None else list(RUNTIMES)

    def get_ram_bytes(self, runtime: str) -> int:
        if runtime == "c":
            return self.ram
        if self.heap is None:
            raise MicroError(f"MicroPython on {self.label} needs the board's heap, as in heap=100k")
        return self.heap

    def get_flash_bytes(self, runtime: str) -> int:
        """MicroPython's firmware leaves only its file system for an export."""
        return self.filesystem if runtime == "micropython" and self.filesystem else self.flash


def create_board(settings: Mapping[str, object]) -> Board:
    for key in settings:
        require_choice("board setting", key, tuple(field.name for field in fields(Board)))
    require({"ram", "flash"} <= settings.keys(), "a board needs both ram and flash, as in ram=96k,flash=512k")
    texts = [(key, str(value)) for key, value in settings.items() if value is not None]
    values: dict[str, Any] = {key: parse_size(text) if key in NUMERIC_FIELDS else text for key, text in texts}
    return Board(**values)


@cache
def load_boards() -> dict[str, Board]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    return {name: create_board({"name": name, **settings}) for name, settings in table.items()}


def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def find_board_by_name(name: str) -> Board:
    """Matches a name or a title, ignoring case and punctuation."""
    for board in load_boards().values():
        if normalize_name(name) in map(normalize_name, (board.name, board.title, board.title.partition("(")[0])):
            return board
    hint = "or describe your own, as in ram=96k,flash=512k or in a .toml file"
    raise MicroError(f"unknown board {name!r}: choose from {', '.join(load_boards())}, {hint}")


def find_board(text: str) -> Board:
    """Parses a name, a .toml path, settings such as "ram=96k,flash=512k", or both as in "pico,ram=180k"."""
    if text.lower().endswith(".toml"):
        try:
            return create_board({"name": Path(text).stem, **tomllib.loads(read_file(text).decode())})
        except ValueError as error:
            raise MicroError(f"{text} is not TOML: {error}") from error
    parts = text.split(",")
    base = {"name": "your board"} if "=" in parts[0] else asdict(find_board_by_name(parts.pop(0)))
    overrides = {key.strip(): value.strip() for key, _, value in (part.partition("=") for part in parts)}
    board = create_board(base | overrides)
    if board.filesystem and "filesystem" not in overrides:  # A lowered `flash` limits the board's own file system.
        return replace(board, filesystem=min(board.filesystem, board.flash))
    return board
