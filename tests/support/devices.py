"""Exported trainers, started where tests can drive them: C in this process, and MicroPython beside it."""

import ctypes
import platform
import textwrap

import numpy as np
import pytest

import micro
from micro.export.bundle import STATUSES, ExportBundle
from micro.export.folder import export_c, export_micropython
from support.corpus import create_training_info, get_model_path
from support.programs import WARNING_FLAGS, require_micropython, require_program, run_program

STATUS = {name: number for name, (number, _) in STATUSES.items()}
HOST_CPU_FLAGS = ["-march=native"] if platform.machine() == "x86_64" else []  # for its fma instruction


def prepare_device_session(model, optimizer="adam", batch_size=8, ram=None, **settings):
    session = micro.Session(get_model_path(model))
    session.set_train_info(create_training_info(model, optimizer, batch_size, **settings))
    session.prepare(ram)
    return session


def prepare_tiny_session(seed=0, optimizer=None, ram=None, **settings):
    """Four inputs, three classes, and batches of two."""
    layers = [micro.layers.Dense(5, "relu"), micro.layers.Dense(3, "softmax")]
    session = micro.Session(micro.sequential((4,), layers, seed))
    loss = micro.LossInfo("sparse_categorical_crossentropy")
    session.set_train_info(micro.TrainingInfo(2, loss, optimizer or micro.OptimizerInfo("adam", 0.01), **settings))
    session.prepare(ram)
    return session


def generate_rows(session, count):
    """Samples and targets as a device takes them."""
    sizes, rng = ExportBundle(session).sizes, np.random.default_rng(0)
    x = rng.random((count, sizes["INPUT_SIZE"]), np.float32)
    return x, rng.integers(sizes["CLASSES"] or 2, size=(count, sizes["TARGET_SIZE"])).astype(np.float32)


def dump_checkpoint(session, directory):
    session.save_checkpoint(directory / "host.ckpt")
    return (directory / "host.ckpt").read_bytes()


class MockFlash:
    """Two slots of NOR flash. After `budget` bytes have been erased or written, the power fails."""

    TRANSFER = ctypes.CFUNCTYPE(
        ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_uint32
    )
    ERASE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)

    def __init__(self, size, first=b""):
        self.slots = [bytearray(first.ljust(size, b"\xff")), bytearray(b"\xff" * size)]
        self.budget, self.erases_backwards, self.misused = float("inf"), False, False
        callbacks = [self.TRANSFER(self.read), self.TRANSFER(self.write), self.ERASE(self.erase)]
        members = [*callbacks, ctypes.c_void_p(), ctypes.c_uint32(size)]
        fields = [(f"member_{i}", type(member)) for i, member in enumerate(members)]
        self._as_parameter_ = ctypes.pointer(type("Storage", (ctypes.Structure,), {"_fields_": fields})(*members))

    def consume_budget(self, size):
        done = min(size, self.budget)
        self.budget -= done
        return done

    def read(self, context, slot, offset, data, size):
        self.misused |= offset + size > len(self.slots[slot])
        ctypes.memmove(data, bytes(self.slots[slot][offset : offset + size]).ljust(size), size)
        return self.budget == 0

    def write(self, context, slot, offset, data, size):
        self.misused |= self.slots[slot][offset : offset + size] != b"\xff" * size or (offset % 256, size) != (0, 256)
        done = self.consume_budget(size)
        self.slots[slot][offset : offset + done] = ctypes.string_at(data, done)
        return done < size

    def erase(self, context, slot):
        size = len(self.slots[slot])
        done = self.consume_budget(size)
        self.slots[slot][slice(size - done, size) if self.erases_backwards else slice(done)] = b"\xff" * done
        return done < size


class CTrainer:
    """Has a method for each function of the header, which takes arrays for pointers."""

    def __init__(self, session, directory, flags=HOST_CPU_FLAGS, compiler="cc"):
        export_c(session, directory)
        run_program(require_program(compiler), "-O2", *flags, *WARNING_FLAGS, "-c", "-fPIC", "model.c", cwd=directory)
        run_program(
            compiler, "-shared", "model.o", "-o", "model.so", cwd=directory
        )  # -ffast-math here would disable denormals
        self.library = ctypes.CDLL(str(directory / "model.so"))
        self.library.model_create_in.restype = ctypes.c_void_p
        for name in ("loss", "score", "learning_rate"):
            getattr(self.library, f"model_{name}").restype = ctypes.c_float
        self.slot_bytes = -(-ExportBundle(session).checkpoint_bytes // 256) * 256
        self.arena = np.full(session.plan.arena_bytes, 0xFF, np.uint8)
        assert self.create_in(ctypes.c_size_t(len(self.arena)))

    def __getattr__(self, name):
        function = getattr(self.library, f"model_{name}")
        return lambda *given: function(self.arena.ctypes, *(getattr(each, "ctypes", each) for each in given))

    def train(self, x, y):
        assert {self.feed(*pair) for pair in zip(x, y)} <= {STATUS["OK"], STATUS["SCALE_LOWERED"]}

    def dump_checkpoint(self):
        flash = MockFlash(self.slot_bytes)
        assert self.save(flash) == STATUS["OK"]
        assert not flash.misused
        return bytes(flash.slots[0][: int.from_bytes(flash.slots[0][16:20], "little")])


class MicroPythonBoard:
    """MicroPython's unix port. Scripts start with `model`, `trainer`, and the lists of arrays `xs` and `ys`."""

    PRELUDE = """
        import gc, micropython, model
        from array import array

        def rows(name, size):
            with open(name, "rb") as file:
                return [array("f", row) for row in iter_chunks(file, 4 * size)]

        def iter_chunks(file, size):
            while chunk := file.read(size):
                yield chunk

        def raised(function, *arguments):
            try:
                function(*arguments)
            except Exception as error:
                return "%s: %s" % (type(error).__name__, error)

        xs, ys = rows("x.bin", model.INPUT_SIZE), rows("y.bin", model.TARGET_SIZE)
        trainer = model.Trainer()
    """

    def __init__(self, session, directory, x, y, native=True):
        self.interpreter, self.directory = require_micropython(), directory
        if native and platform.machine() != "x86_64":
            pytest.skip("native modules for the unix port are x86-64")
        export_micropython(session, directory, arch="x64" if native else None)
        x.tofile(directory / "x.bin")
        y.tofile(directory / "y.bin")

    def run_script(self, script):
        (self.directory / "script.py").write_text(textwrap.dedent(self.PRELUDE) + textwrap.dedent(script))
        return run_program(self.interpreter, "-X", "heapsize=32M", "script.py", cwd=self.directory).splitlines()

    def read_file(self, name):
        return (self.directory / name).read_bytes()
