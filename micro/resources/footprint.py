"""The RAM and flash footprint of an exported trainer: its arena, code, stack and read-only data.

The plan's own sizes are exact. Code and stack depend on the compiler, so they are estimated from measured exports.
"""

import tomllib
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from micro.backends.sources import read_template
from micro.formats import checkpoint
from micro.hardware.boards import Board
from micro.hardware.filesystems import count_occupied_bytes
from micro.ir.calls import WORD
from micro.ir.program import Program
from micro.runtime.checkpoints import build_manifest, list_sections

MEASUREMENTS_PATH = Path(__file__).with_suffix(".toml")
COPIED_MODULES = ("trainer.py", "checkpoint.py")  # templates that go into the package unchanged
SECTION_ROW_BYTES = 36  # in model.py, for each section of the checkpoint
MARGIN = 1.1  # for models and compilers other than those measured
INTEGER_MARGIN = 1.15  # Kernels of integer training took up to 7% more than the estimate for float ones.
UNMEASURED_MARGIN = 1.5  # over the largest measured core, for one that is unknown or cannot be emulated


class Footprint(NamedTuple):
    ram: dict[str, int]  # bytes by component
    flash: dict[str, int]

    @property
    def ram_bytes(self) -> int:
        return sum(self.ram.values())

    @property
    def flash_bytes(self) -> int:
        return sum(self.flash.values())


@cache
def load_measurements() -> dict[str, Any]:
    return tomllib.loads(MEASUREMENTS_PATH.read_text())


def estimate_component(arch: str | None, component: str) -> int:
    cores = load_measurements()["cores"]
    if arch in cores:
        return int(MARGIN * cores[arch][component])
    return int(UNMEASURED_MARGIN * max(core[component] for core in cores.values()))


def estimate_footprint(program: Program, arch: str | None, runtime: str) -> Footprint:
    plan, margin = program.plan, INTEGER_MARGIN if program.integer_state else 1
    ram = {"arena": plan.arena_bytes, "stack": int(margin * estimate_component(arch, "stack"))}
    code = int(margin * estimate_component(arch, runtime)) * (len(program.kernels) + program.has_row_loops)
    read_only = {"code": code, "program table": plan.table_bytes, "frozen weights": plan.constant_bytes}
    if runtime == "micropython":  # which loads modules and data from its file system into the heap
        ram |= read_only | {"code": code + int(MARGIN * load_measurements()["python"])}
    sample = WORD * (program.block_size + sum(field.size for field in program.targets))
    return Footprint(ram, read_only | {"initial weights": plan.parameter_bytes, "self-test sample": sample})


def estimate_board_footprint(program: Program, board: Board, runtime: str) -> Footprint:
    """MicroPython's flash holds the package and two checkpoints, since `save` keeps the old one while it writes."""
    ram, flash = estimate_footprint(program, board.arch, runtime)
    if runtime == "c":
        return Footprint(ram, flash)
    code_files = [flash.pop("code"), *estimate_module_sizes(program)]
    checkpoint_bytes, other_data_bytes = measure_checkpoint(program)
    file_sizes = [*code_files, sum(flash.values()) + other_data_bytes, checkpoint_bytes, checkpoint_bytes]
    occupied = count_occupied_bytes(file_sizes, board.filesystem_type, board.get_flash_bytes(runtime))
    flash = {"code": sum(code_files), **flash, "two checkpoints": 2 * checkpoint_bytes}
    return Footprint(ram, flash | {"file system overhead": occupied - sum(flash.values())})


def estimate_module_sizes(program: Program) -> list[int]:
    """Estimates the package's .py file sizes. Generating plain.py would take longer than planning does."""
    measured = load_measurements()
    plain_bytes = measure_template("plain.py") + measured["plain_kernel"] * (
        len(program.kernels) + 2 * program.has_row_loops
    )
    model_bytes = measured["model_module"] + SECTION_ROW_BYTES * len(list_sections(program))
    model_bytes += len(ascii(program.class_names))
    copied = (*COPIED_MODULES, "rows.py") if program.input_rows else COPIED_MODULES
    return [*map(measure_template, copied), int(MARGIN * plain_bytes), int(MARGIN * model_bytes)]


@cache
def measure_template(name: str) -> int:
    return len(read_template(name))


@lru_cache(maxsize=4)
def measure_checkpoint(program: Program) -> tuple[int, int]:
    """Returns the checkpoint's size, and an upper bound on its manifest and scalars, which data.bin repeats."""
    sections = list_sections(program)
    empty_bytes = len(checkpoint.encode_checkpoint(checkpoint.Checkpoint(0, build_manifest(program, "stored"), {})))
    scalar_bytes = sum(section.size for section in sections if not (section.must_be_finite or section.in_store))
    section_bytes = sum(checkpoint.SECTION_HEADER.size + section.size for section in sections)
    return empty_bytes + section_bytes, empty_bytes + scalar_bytes
