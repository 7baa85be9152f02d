"""Generates a trainer as a MicroPython package, with an example."""

import itertools
from typing import Any

from micro.backends.micropython.native_kernels import NativeKernels
from micro.backends.micropython.python_kernels import generate_python_kernels
from micro.backends.sources import read_template, render_template
from micro.base.validation import require_choice
from micro.export.bundle import COUNTER_FIELDS, STATE_FIELDS, STATUSES, ExportBundle, compute_export_id
from micro.formats import checkpoint
from micro.hardware.architectures import ARCHITECTURES, SDK_ARCHITECTURES
from micro.kernels.interpreter import FIRST_ROW_SHIFT, PUSH_ROWS, Routine
from micro.kernels.state import CounterIndex, StateIndex

EXPORT_ID_BYTES = 4


def generate_micropython_files(bundle: ExportBundle, architecture: str | None = None) -> dict[str, str | bytes]:
    """Maps each path to its content. The directory `bundle.name` is the package to copy to the board."""
    if architecture is not None:
        require_choice("architecture", architecture, tuple(ARCHITECTURES))
    program, kernels = bundle.program, NativeKernels(bundle.program)
    test_sample = bundle.self_test.sample_and_target
    parts = [program.table.tobytes(), program.flash, bundle.factory_values, test_sample, bundle.manifest]
    starts = list(itertools.accumulate(map(len, parts), initial=EXPORT_ID_BYTES))
    private = {
        "TABLE_BYTES": program.table.nbytes,
        "FLASH_BYTES": len(program.flash),
        **dict(zip(("FACTORY_OFFSET", "TEST_OFFSET", "MANIFEST_OFFSET"), starts[2:])),
        "ARCHITECTURE": architecture,
        "FINGERPRINT": kernels.fingerprint,
    }
    modules = {
        "__init__.py": read_template("trainer.py"),
        "model.py": generate_model_module(bundle, private),
        "arena.py": read_template("arena.py"),
        "checkpoint.py": read_template("checkpoint.py"),
        "plain.py": generate_python_kernels(program.kernels, program.half, program.has_row_loops),
    }
    example = "example_rows.py.in" if program.input_rows else "example.py.in"
    if program.input_rows:
        modules["rows.py"] = read_template("rows.py")
        modules["__init__.py"] += '\n\nTrainer = _import_module("rows").RowTrainer\n'
    export_id = compute_export_id([*modules.values(), *parts])
    package: dict[str, str | bytes] = {
        name: text.replace("\n_EXPORT_ID = 0\n", f"\n_EXPORT_ID = {export_id}\n") for name, text in modules.items()
    }
    package["data.bin"] = export_id.to_bytes(EXPORT_ID_BYTES, "little") + b"".join(parts)
    if architecture and architecture not in SDK_ARCHITECTURES:
        package["native.mpy"] = kernels.build_mpy(ARCHITECTURES[architecture])
    return {
        **{f"{bundle.name}/{name}": content for name, content in package.items()},
        **{f"{bundle.name}_native/{name}": content for name, content in kernels.generate_sdk_files().items()},
        f"{bundle.name}_example.py": render_template(example, name=bundle.name),
    }


def generate_model_module(bundle: ExportBundle, private: dict[str, Any]) -> str:
    def format_fields(element: str, *members: StateIndex | CounterIndex) -> str:
        return "{" + ", ".join(f'"{m.name.lower()}": uctypes.{element} | {4 * m}' for m in members) + "}"

    values = {
        **bundle.sizes,
        **bundle.input_constants,
        "INPUTS": bundle.inputs,
        "CLASS_NAMES": bundle.program.class_names,
        **{name: number for name, (number, _) in STATUSES.items()},
        **private,
        **bundle.private_constants,
        **{routine.name: int(routine) for routine in Routine if routine != Routine.COUNT},
        "TAKES_INT8": bundle.program.takes_int8,
        "MAGIC": checkpoint.MAGIC,
        "SECTIONS": tuple((section.tag, section.offset, section.size, flags) for section, flags in bundle.sections),
        "STORE_TABLES": tuple(map(tuple, bundle.store_tables)),
        "RATE_OFFSET": bundle.program.state + 4 * StateIndex.LEARNING_RATE,
        "FACTORY_RATE": bundle.factory_rate,
        "TEST_LOSS": bundle.self_test.loss,
        "TEST_TOLERANCE": bundle.self_test.tolerance,
    }
    if bundle.program.input_rows:
        values |= {"PUSH_ROWS": PUSH_ROWS, "FIRST_ROW_SHIFT": FIRST_ROW_SHIFT}
    lines = [
        "# The model's constants. Written by microtrain.",
        *(f"# {line}" for line in bundle.summary_lines),
        "import uctypes\n",
        "_EXPORT_ID = 0",
        *(f"{name} = {value!a}" for name, value in values.items()),
        f"STATE_FIELDS = {format_fields('FLOAT32', *STATE_FIELDS)}",
        f"COUNTER_FIELDS = {format_fields('INT32', *COUNTER_FIELDS)}",
    ]
    return "\n".join(lines) + "\n"
