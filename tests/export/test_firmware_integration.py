"""Exports in third-party builds: compiler flags, linker sections, shared buffers, stale files and unusual ports."""

import ast
import ctypes
import math
import re
import shutil
import struct
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from support.devices import (
    HOST_CPU_FLAGS,
    STATUS,
    CTrainer,
    MicroPythonBoard,
    MockFlash,
    dump_checkpoint,
    generate_rows,
    prepare_device_session,
    prepare_tiny_session,
)
from support.programs import WARNING_FLAGS, require_program, run_program

import micro
from micro.backends.c.toolchain import get_zig_command
from micro.backends.micropython.python_kernels import generate_python_kernels
from micro.export.bundle import ExportBundle
from micro.export.emulator import EmulatedTrainer, run_emulation
from micro.export.folder import export_c, export_micropython
from micro.hardware.architectures import ARCHITECTURES

SGD = micro.OptimizerInfo("sgd", 0.1)
M4F = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]


@pytest.mark.parametrize("compiler", ["gcc -Ofast", "gcc -O2 -ffinite-math-only", "clang -O2 -ffast-math"])
def test_fast_math_gives_the_hosts_bits(tmp_path, compiler):
    name, *flags = compiler.split()
    session = prepare_device_session("gru_seq", batch_size=2)
    trainer = CTrainer(session, tmp_path, [*HOST_CPU_FLAGS, *flags], require_program(name))
    x, y = generate_rows(session, 20)
    assert trainer.self_test() == STATUS["OK"]
    assert trainer.feed(x[0] * np.float32("nan"), y[0]) == STATUS["BAD_SAMPLE"]
    assert trainer.feed(x[0], y[0] * np.float32("nan")) == STATUS["BAD_TARGET"]
    assert trainer.set_learning_rate(ctypes.c_float(np.nan)) == STATUS["BAD_RATE"]
    trainer.train(x, y)
    session.handler.feed(x, y)
    assert trainer.dump_checkpoint() == dump_checkpoint(session, tmp_path)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_fast_math_gives_the_hosts_bits_on_a_cortex_m4(compiler):
    architecture, session = ARCHITECTURES["armv7emsp"], prepare_device_session("gru_seq", batch_size=2)
    if compiler == "gcc":
        command = [require_program("arm-none-eabi-gcc"), "-Ofast", *M4F, "-nostartfiles", "-ffreestanding"]
    else:
        command = [*get_zig_command(architecture), "-ffast-math"]
    assert run_emulation(
        EmulatedTrainer(ExportBundle(session), architecture, command), *generate_rows(session, 8), 4
    ).matches_host


@pytest.mark.parametrize("stale_file", ["model.h", "model.c"])
def test_a_header_and_a_source_from_two_exports_do_not_compile(tmp_path, stale_file):
    export_c(prepare_tiny_session(seed=1), tmp_path / "old")  # with the same sizes
    export_c(prepare_tiny_session(), tmp_path / "new")
    shutil.copy(tmp_path / "old" / stale_file, tmp_path / "new")
    with pytest.raises(AssertionError, match="are from different exports"):
        run_program(require_program("cc"), "-fsyntax-only", tmp_path / "new/model.c")


@pytest.mark.parametrize("stale_file", ["__init__.py", "model.py", "checkpoint.py", "plain.py", "data.bin"])
def test_a_package_mixed_from_two_exports_raises(tmp_path, stale_file):
    board = MicroPythonBoard(prepare_tiny_session(), tmp_path, *generate_rows(prepare_tiny_session(), 1), native=False)
    export_micropython(prepare_tiny_session(seed=1), tmp_path / "old")
    shutil.copy(tmp_path / "old/model" / stale_file, tmp_path / "model")
    with pytest.raises(AssertionError, match="is from another export"):
        board.run_script("trainer.self_test()")


@pytest.mark.parametrize("second_model", ["smaller", "larger", "same_size", "over_the_end"])
def test_a_trainer_whose_buffer_was_reused_returns_a_status_and_writes_nothing(tmp_path, second_model):
    session = {"larger": prepare_tiny_session(store=50), "same_size": prepare_tiny_session(seed=1, store=5)}.get(
        second_model
    ) or prepare_tiny_session(optimizer=SGD)
    first, second = CTrainer(prepare_tiny_session(store=5), tmp_path / "first"), CTrainer(session, tmp_path / "second")
    buffer = np.zeros(len(first.arena) + len(second.arena), np.uint8)
    offset = len(first.arena) - 200 if second_model == "over_the_end" else 0
    for trainer, start in ((first, 0), (second, offset)):
        trainer.arena = buffer[start:][: len(trainer.arena)]
        assert trainer.create_in(ctypes.c_size_t(len(trainer.arena)))
    (x, y), output, flash, before = generate_rows(session, 1), np.zeros(3, np.float32), MockFlash(4096), buffer.copy()
    statuses = [function(x[0], y[0]) for function in (first.feed, first.evaluate, first.remember)]
    statuses += [function() for function in (first.flush, first.replay, first.forget, first.restore, first.self_test)]
    statuses += [first.predict(x[0], output), first.save(flash), first.load(flash)]
    statuses += [first.set_learning_rate(ctypes.c_float(0.5))]
    assert set(statuses) == {STATUS["ARENA_OVERWRITTEN"]}
    assert np.array_equal(buffer, before)
    assert not output.any()
    assert second.self_test() == STATUS["OK"]


def test_micropython_trainers_detect_any_overlap(tmp_path):
    export_micropython(prepare_tiny_session(optimizer=SGD), tmp_path, "other")
    MicroPythonBoard(
        prepare_tiny_session(store=5), tmp_path, *generate_rows(prepare_tiny_session(), 1), native=False
    ).run_script("""
        import other
        buffer = memoryview(bytearray(model.ARENA_BYTES + other.ARENA_BYTES))
        first, neighbor = model.Trainer(buffer), other.Trainer(buffer[model.ARENA_BYTES :])
        assert first.feed(xs[0], 0) == neighbor.feed(xs[0], 0) == model.OK
        second = other.Trainer(buffer[8:])
        before = bytes(buffer)
        statuses = first.feed(xs[0], 0), first.restore(), first.forget(), first.self_test()
        assert set(statuses) == {model.ARENA_OVERWRITTEN}
        for function, argument in ((first.save, "a.ckpt"), (first.load, "a.ckpt"), (first.set_learning_rate, 0.5)):
            assert "another trainer" in raised(function, argument)
        assert bytes(buffer) == before
        assert second.self_test() == trainer.self_test() == model.OK
    """)


@pytest.mark.parametrize(
    ("flag", "section"),
    [("-D__IMXRT1062__", ".progmem.model"), ('-DMODEL_CONSTANT_SECTION=__attribute__((section(".qspi")))', ".qspi")],
)
def test_section_macros_place_the_constants_and_the_arena(tmp_path, flag, section):
    export_c(prepare_device_session("mlp_digits", train_last=1, store=2), tmp_path)
    flags = [flag, '-DMODEL_ARENA_SECTION=__attribute__((section(".dmabuffers")))', *WARNING_FLAGS]
    run_program(require_program("arm-none-eabi-gcc"), "-O1", *M4F, *flags, "-c", "model.c", cwd=tmp_path)
    symbols = run_program(require_program("arm-none-eabi-objdump"), "-t", tmp_path / "model.o")
    sections = {name: section_name for section_name, name in re.findall(r" O (\S+)\s+\w+ (\w+)", symbols)}
    assert sections.pop("arena") == ".dmabuffers"
    assert {"frozen_weights", "program"} <= sections.keys()
    assert set(sections.values()) == {section}


@pytest.mark.parametrize(
    ("names", "identifier"), [(("accel", 'é "*/ gyro:0\n??/'), "GYRO_0"), (("a-b", "a b"), "1_A_B"), (("x", "é"), "1")]
)
def test_exports_list_each_input(tmp_path, names, identifier):
    session = prepare_device_session("two_inputs")
    first, second = session.program.inputs
    fields = first._replace(name=names[0]), second._replace(name=names[1])
    object.__setattr__(session.program, "inputs", fields)
    expected = f"2 {first.size} {second.size} {names[1]} {first.size} {second.size}"
    export_c(session, tmp_path)
    (tmp_path / "main.c").write_text(f"""
        #include <stdio.h>
        #include "model.h"
        int main(void) {{
            const char *names[] = MODEL_INPUT_NAMES;
            int offsets[] = MODEL_INPUT_OFFSETS, sizes[] = MODEL_INPUT_SIZES;
            printf("%d %d %d ", MODEL_INPUT_COUNT, MODEL_INPUT_{identifier}_OFFSET, MODEL_INPUT_{identifier}_SIZE);
            printf("%s %d %d", names[1], offsets[1], sizes[1]);
        }}
    """)
    run_program(require_program("cc"), "-std=c99", *WARNING_FLAGS, "main.c", cwd=tmp_path)
    assert run_program(tmp_path / "a.out") == expected
    script = (
        f"print(model.INPUT_COUNT, model.INPUT_{identifier}_OFFSET, model.INPUT_{identifier}_SIZE, *model.INPUTS[1])"
    )
    assert (
        MicroPythonBoard(session, tmp_path, *generate_rows(session, 1), native=False).run_script(script)
        == expected.splitlines()
    )


def test_checkpoints_work_without_binascii_crc32(tmp_path):
    session = prepare_tiny_session(store=2)
    x, y = generate_rows(session, 2)
    board = MicroPythonBoard(session, tmp_path, x, y)
    session.handler.feed(x, y)
    expected = dump_checkpoint(session, tmp_path)
    board.run_script("""
        import sys
        sys.modules["binascii"] = gc  # a module without crc32
        assert trainer.self_test() == model.OK
        trainer.load("host.ckpt")
        trainer.save("board.ckpt")
        assert type(model.checkpoint.crc32) is type(rows) and model.checkpoint.crc32.__globals__["model"]
    """)
    assert board.read_file("board.ckpt") == expected


def truncate_to_30_bits(value):
    """As MICROPY_OBJ_REPR_C stores a float."""
    if not isinstance(value, float):
        return value
    return struct.unpack("<f", struct.pack("<I", struct.unpack("<I", struct.pack("<f", value))[0] & ~3))[0]


def test_plain_functions_are_accurate_with_30_bit_floats(monkeypatch):
    class Truncator(ast.NodeTransformer):
        def visit_BinOp(self, node):
            return ast.Call(ast.Name("truncate"), [self.generic_visit(node)])

        visit_Constant = visit_BinOp

    monkeypatch.setitem(sys.modules, "uctypes", Mock())
    source = generate_python_kernels(prepare_tiny_session().program.kernels | {"quantize_sample"}, half=False)
    kernels = {"truncate": truncate_to_30_bits}
    exec(ast.unparse(Truncator().visit(ast.parse(source))), kernels)
    for x in map(truncate_to_30_bits, np.linspace(-20, 20, 401).tolist()):
        assert kernels["exp"](x) == pytest.approx(math.exp(x), rel=1e-5)
        assert kernels["log"](1 + abs(x)) == pytest.approx(math.log(1 + abs(x)), rel=1e-5)
    assert math.isnan(kernels["exp"](math.nan))
    assert [kernels["nearest_level"](i / 4, 1.0, 0) for i in range(1000)] == [(i + 2) // 4 for i in range(1000)]


def test_the_self_test_keeps_every_bit_of_the_rate_with_30_bit_floats(tmp_path):
    session = prepare_tiny_session(optimizer=replace(SGD, learning_rate=0.1))  # whose lowest bit is set
    MicroPythonBoard(session, tmp_path, *generate_rows(session, 1)).run_script("""
        import struct

        class TruncatedState:
            def __getattr__(self, name):
                bits = struct.unpack("<I", struct.pack("<f", getattr(state, name)))[0]
                return struct.unpack("<f", struct.pack("<I", bits & ~3))[0]

            def __setattr__(self, name, value):
                setattr(state, name, value)
                setattr(state, name, self.__getattr__(name))

        state, trainer._state = trainer._state, TruncatedState()
        before = state.learning_rate
        assert trainer.learning_rate() != before
        assert trainer.self_test() == model.OK and state.learning_rate == before
    """)


def test_documented_dotted_paths_resolve_after_import_micro():
    script = """
import sys, micro
assert "micro.export.folder" not in sys.modules and not hasattr(micro.export, "missing")
micro.export.folder.export_c, micro.export.folder.export_micropython
micro.formats.train_info, micro.graph.layers, micro.graph.model
micro.kernels.elementwise, micro.ops.elementwise, micro.ops.importer
print(micro.examples.DIGITS.name)
"""
    assert run_program(sys.executable, "-c", script) == "digits.npz\n"
