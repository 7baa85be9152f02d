"""Generates a trainer as one C99 header and one source file, with an example."""

from collections.abc import Iterable, Mapping

import numpy as np

from micro.backends.c.kernels import generate_program_kernels
from micro.backends.sources import render_template
from micro.export.bundle import COUNTER_FIELDS, STATE_FIELDS, STATUSES, ExportBundle, compute_export_id
from micro.formats import checkpoint
from micro.kernels.interpreter import Routine
from micro.kernels.state import StateIndex

NAN = np.float32(np.nan).tobytes()
UINT32_SUFFIXES = ("MAGIC", "TAG", "IDENTITY", "DIGEST")  # of the constants that need an unsigned literal
WHOLE_SAMPLES = "#define run_routine call_interpreter\n#define RUN_TEST RUN_FEED"  # replaces rows.c
PUSH_INT8 = "\n{} {{\n    return push_block(trainer, first_row, rows, INT8_SAMPLE);\n}}\n"
SAMPLE_ROUTINES = {"feed": "FEED", "predict": "PREDICT", "evaluate": "EVALUATE", "remember": "STORE_SAMPLE"}


def generate_c_files(bundle: ExportBundle) -> dict[str, str]:
    name = bundle.name
    body, example = generate_source(bundle), "example_rows.c" if bundle.program.input_rows else "example.c"
    export_id = f"0x{compute_export_id([generate_header(bundle, export_id=''), body]):08X}"
    return {
        f"{name}.h": generate_header(bundle, export_id),
        f"{name}.c": render_template("prologue.c", name=name, NAME=name.upper(), export_id=export_id) + "\n" + body,
        f"{name}_example.c": render_template(example, name=name, NAME=name.upper()),
    }


def generate_header(bundle: ExportBundle, export_id: str) -> str:
    prefix = bundle.name.upper()
    statuses = (
        f"    {prefix}_{name} = {number}," + (f" /* {description} */" if description else "")
        for name, (number, description) in STATUSES.items()
    )
    macros: dict[str, int | str] = {**bundle.sizes, **bundle.input_constants}
    if bundle.program.class_names:
        macros["CLASS_NAMES"] = format_initializer(bundle.program.class_names)
    if bundle.input_constants:
        macros |= zip(("INPUT_NAMES", "INPUT_OFFSETS", "INPUT_SIZES"), map(format_initializer, zip(*bundle.inputs)))
    int8 = "".join(f"{prototype};\n" for prototype in generate_int8_functions(bundle))
    return render_template(
        "trainer.h",
        name=bundle.name,
        NAME=prefix,
        summary="\n".join(f" * {line}" for line in bundle.summary_lines),
        sizes=format_defines({f"{prefix}_{name}": number for name, number in macros.items()}),
        export_id=export_id,
        rows=render_row_interface(bundle, "rows.h", "{};\n") if bundle.program.input_rows else "",
        statuses="\n".join(statuses),
        int8=f"\n/* The same for samples that are already quantized. */\n{int8}" if int8 else "",
    )


def render_row_interface(bundle: ExportBundle, template: str, int8_format: str) -> str:
    """`int8_format` turns the signature of `push_rows_int8` into its declaration or its definition."""
    name = bundle.name
    signature = f"{name}_status {name}_push_rows_int8({name}_trainer *trainer, int first_row, const int8_t *rows)"
    int8 = int8_format.format(signature) if bundle.program.takes_int8 else ""
    return render_template(template, name=name, NAME=name.upper(), int8=int8)


def format_initializer(values: Iterable[str | int]) -> str:
    literals = (format_string_literal(value) if isinstance(value, str) else str(value) for value in values)
    return "{" + ", ".join(literals) + "}"


def format_string_literal(text: str) -> str:
    """Octal escapes cannot end the string, form a trigraph or merge with the next character."""
    return '"' + "".join(chr(b) if bytes([b]).isalnum() or b in b" _-." else f"\\{b:03o}" for b in text.encode()) + '"'


def generate_source(bundle: ExportBundle) -> str:
    names = {"name": bundle.name, "NAME": bundle.name.upper()}
    rows = (
        f"    {{0x{section.tag:08X}, {section.offset}, {section.size}, {flags}}}, /* {section.name} */"
        for section, flags in bundle.sections
    )
    trainer = render_template(
        "trainer.c",
        constants=format_defines(collect_constants(bundle)),
        sections="\n".join(rows),
        store_tables="\n".join(f"    {{0x{tag:08X}, {offset}, {size}}}," for tag, offset, size in bundle.store_tables),
        arrays="\n\n".join(generate_arrays(bundle)),
        int8="".join(f"\n{head} {{\n    {body}\n}}\n" for head, body in generate_int8_functions(bundle).items()),
        rows=render_row_interface(bundle, "rows.c", PUSH_INT8).strip() if bundle.program.input_rows else WHOLE_SAMPLES,
        **names,
    )
    return generate_program_kernels(bundle.program, trainer + "\n" + render_template("checkpoint.c", **names).strip())


def collect_constants(bundle: ExportBundle) -> dict[str, str]:
    constants = {
        **bundle.private_constants,
        **{f"RUN_{routine.name}": int(routine) for routine in Routine if routine != Routine.COUNT},
        **{f"STATE_{field.name}": int(field) for field in STATE_FIELDS},
        **{f"COUNTER_{field.name}": int(field) for field in COUNTER_FIELDS},
        "STATE_REPLAY_INDEX": int(StateIndex.REPLAY_INDEX),
        "MAGIC": int.from_bytes(checkpoint.MAGIC, "little"),
        "PREFIX_LENGTH_TAG": checkpoint.PREFIX_LENGTH_TAG,
        "MANIFEST_BYTES": len(bundle.manifest),
        "FACTORY_RATE_BITS": int.from_bytes(bundle.factory_rate, "little"),
    }
    return {name: f"0x{n:08X}u" if name.endswith(UINT32_SUFFIXES) else str(n) for name, n in constants.items()}


def format_defines(values: Mapping[str, int | str]) -> str:
    return "\n".join(f"#define {name} {value}" for name, value in values.items())


def generate_arrays(bundle: ExportBundle) -> Iterable[str]:
    """Emits words rather than decimal floats, so that no compiler can round a weight."""
    for name, (content, comment) in collect_array_data(bundle).items():
        words = np.frombuffer(content + bytes(-len(content) % 4 if content else 4), "<u4").tolist()
        lines = (", ".join(map("0x{:08X}".format, words[i : i + 9])) for i in range(0, len(words), 9))
        declaration = f"{bundle.name.upper()}_CONSTANT_SECTION static const uint32_t {name}[]"
        yield f"/* {comment} */\n{declaration} = {{\n    " + ",\n    ".join(lines) + "\n};"


def collect_array_data(bundle: ExportBundle) -> dict[str, tuple[bytes, str]]:
    """Maps each constant array's name to its content and comment."""
    return {
        "program": (bundle.program.table.tobytes(), "The table of kernel calls for k_execute_routine."),
        "frozen_weights": (bundle.program.flash, "All other read-only data of the program."),
        "factory_values": (bundle.factory_values, "The initial values of the nonzero sections, concatenated."),
        "manifest": (bundle.manifest, "The first section of each checkpoint, for `microtrain apply`."),
        "test_sample": (NAN + bundle.self_test.sample_and_target + NAN, "For the self-test: NaN, sample, target, NaN."),
    }


def generate_int8_functions(bundle: ExportBundle) -> dict[str, str]:
    """Maps each prototype to its body. The result is empty unless the model has an int8 input."""
    name, functions = bundle.name, {}
    for function, routine in SAMPLE_ROUTINES.items() if bundle.program.takes_int8 else ():
        element_type, buffer = ("float", "output") if function == "predict" else ("const float", "target")
        parameters = f"{name}_trainer *trainer, const int8_t *sample, {element_type} *{buffer}"
        body = f"return run_routine(trainer, RUN_{routine} | INT8_SAMPLE, sample, {buffer});"
        functions[f"{name}_status {name}_{function}_int8({parameters})"] = body
    return functions
