"""The simulation is the device: 100 steps leave the same checkpoint everywhere.

MICROTRAIN_ALL_MODELS=1 runs every corpus model with both optimizers, which takes a good while.
"""

import os
import struct

import numpy as np
import pytest
from support.corpus import MODEL_NAMES
from support.devices import CTrainer, MicroPythonBoard, dump_checkpoint, generate_rows, prepare_device_session

from micro.backends.c.toolchain import get_zig_command, link_image
from micro.backends.micropython.native_kernels import NativeKernels
from micro.export.bundle import ExportBundle
from micro.export.emulated_cpu import EmulatedCpu
from micro.export.emulator import EmulatedTrainer, run_emulation
from micro.hardware.architectures import ARCHITECTURES, EMULATED_ARCHITECTURES
from micro.kernels.interpreter import Routine

STEPS = 100
CASES = [
    ("mlp_digits", "sgd", 1, {}),
    ("cnn_fashion", "adam", 2, {}),
    ("two_inputs", "adam", 8, {}),
    ("gru_seq", "sgd", 1, {"ram": "min"}),
    ("conv1d_har", "adam", 2, {"precision": "mixed_float16"}),
]
if os.environ.get("MICROTRAIN_ALL_MODELS"):
    CASES += [(name, *setting, {}) for name in MODEL_NAMES for setting in (("sgd", 1), ("adam", 8))]


@pytest.fixture(params=CASES, ids=lambda case: "-".join(map(str, [*case[:3], *case[3].values()])))
def session(request):
    name, optimizer, batch_size, settings = request.param
    return prepare_device_session(name, optimizer, batch_size, **settings)


def samples(session):
    return generate_rows(session, STEPS * session.program.info.batch_size)


def test_c_on_the_host(session, tmp_path):
    trainer, (x, y) = CTrainer(session, tmp_path), samples(session)
    trainer.train(x, y)
    session.handler.feed(x, y)
    assert session.storage.step > STEPS / 2
    assert trainer.dump_checkpoint() == dump_checkpoint(session, tmp_path)


def test_c_on_a_cortex_m4f(session):
    result = run_emulation(EmulatedTrainer(ExportBundle(session), ARCHITECTURES["armv7emsp"]), *samples(session), STEPS)
    assert result.matches_host
    assert result.stack_bytes < 512


def test_a_native_module_with_the_heap_locked_and_collections_between_calls(session, tmp_path):
    x, y = samples(session)
    board = MicroPythonBoard(session, tmp_path, x, y)
    board.run_script("""
        assert model.NATIVE
        for i in range(len(xs)):
            if i % 16 == 0:
                litter = [bytearray(b"\\xff" * 500) for _ in range(100)]
                gc.collect()
            micropython.heap_lock()
            trainer.feed(xs[i], ys[i])
            micropython.heap_unlock()
        trainer.save("board.ckpt")
    """)
    session.handler.feed(x, y)
    assert board.read_file("board.ckpt") == dump_checkpoint(session, tmp_path)


def test_c_without_an_fpu_has_one_lane_and_the_same_bits(tmp_path):
    session = prepare_device_session("cnn_fashion", precision="mixed_float16", batch_size=2)
    trainer, (x, y) = CTrainer(session, tmp_path, flags=[]), generate_rows(session, 20)
    trainer.train(x, y)
    session.handler.feed(x, y)
    assert trainer.dump_checkpoint() == dump_checkpoint(session, tmp_path)


def read_varint(content, at):
    number = content[at] & 0x7F
    while content[at] & 0x80:
        at += 1
        number = number << 7 | content[at] & 0x7F
    return number, at + 1


def load_mpy(content, get_buffer):
    """The viper function's code, relocated as py/persistentcode.c does it."""
    at = content.index(b"native\0") + len(b"native\0")
    module, at = read_varint(content, at)
    function, at = read_varint(content, at + (module >> 3) + 1)
    code, at = bytearray(content[at : at + (function >> 3)]), at + (function >> 3)
    assert (function & 7, content[at], content[at + 1]) == (2, 0x10, (9 + 65) << 1 | 1)
    word, at = read_varint(content, at + 2)
    assert content[at:] == b"\xff"
    struct.pack_into("<I", code, 2 * word, struct.unpack_from("<I", code, 2 * word)[0] + get_buffer)
    return bytes(code)


@pytest.mark.parametrize("name", EMULATED_ARCHITECTURES)
def test_the_code_in_each_mpy_runs_from_its_entry_point(name):
    architecture, session = ARCHITECTURES[name], prepare_device_session("fresh_zero_bias", batch_size=2)
    program, (x, y), code_at = session.program, generate_rows(session, 6), 0x1234_5674
    stand_in = "int get_buffer(int *object, int *info) { for (int i = 0; i < 3; i++) info[i] = object[i]; return 1; }"
    firmware = link_image({"firmware.c": stand_in}, get_zig_command(architecture), ["get_buffer"]).content.ljust(
        256, b"\0"
    )
    mpy = NativeKernels(program).build_mpy(architecture)
    assert mpy[:4] == bytes([ord("M"), 6, architecture.mpy_number << 2 | 3, 31])
    core = EmulatedCpu(architecture, firmware + load_mpy(mpy, code_at | architecture.is_thumb), code_at)
    arena = core.allocate_buffer(program.initial_arena().tobytes())

    def buffer(content, address=None):
        return core.allocate_buffer(
            struct.pack("<3I", address or core.allocate_buffer(content), len(content), ord("f"))
        )

    fixed = [Routine.FEED << 1 | 1, buffer(program.table.tobytes()), buffer(b"", arena), buffer(program.flash)]
    for sample, target in zip(x, y):
        objects = core.allocate_buffer(struct.pack("<6I", *fixed, buffer(sample.tobytes()), buffer(target.tobytes())))
        assert core.call_function(code_at + len(firmware), 0, 6, 0, objects) == 1
    device = ExportBundle(session)
    session.handler.feed(x, y)
    assert session.storage.step == 3
    actual = np.frombuffer(core.read_memory(arena, program.arena_bytes), np.uint8)
    assert device.get_persistent_state(actual) == device.get_persistent_state(session.storage.arena)
