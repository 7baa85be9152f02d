# Trains one model in a fixed arena. Written by microtrain, for MicroPython 1.24 and later.
import gc
import os
from array import array

import uctypes

from . import model

gc.collect()  # reduces fragmentation before the arena is allocated
from .model import *  # noqa: E402

_EXPORT_ID = 0


def _require_same_export(module):
    if getattr(module, "_EXPORT_ID", None) != _EXPORT_ID:
        raise ValueError(module.__file__ + " is from another export than __init__.py")
    return module


def _import_module(name):
    return _require_same_export(__import__(__name__ + "." + name, None, None, ("_",)))


_require_same_export(model)
try:
    from .native import native

    if native() != model.FINGERPRINT:
        raise ValueError("it is from another export")
    _run = _layout = native
    NATIVE = True
except (ImportError, ValueError) as error:
    if model.ARCHITECTURE or isinstance(error, ValueError):
        print("native.mpy is not usable, so training will be slow:", error)
    _plain = _import_module("plain")
    _run, _layout = _plain.call_routine, _plain.get_layout
    NATIVE = False

# Absolute, since the working directory may change.
_dir = __file__.rsplit("/", 1)[0]
if _dir[0] != "/" and ":" not in _dir:
    __path__ = _dir = os.getcwd().rstrip("/") + "/" + _dir
_DATA = _dir + "/data.bin"
_FLOAT32, _INT8 = ord("f"), ord("b")


def _read_into(file, view):
    if len(view) and file.readinto(view) != len(view):
        raise ValueError("truncated file")
    return view


def _open_data(offset):
    file = open(_DATA, "rb")
    if int.from_bytes(file.read(4), "little") != _EXPORT_ID:
        file.close()
        raise ValueError("data.bin is from another export")
    file.seek(offset)
    return file


def _clear(view):
    start = 0
    while start < len(view):
        size = min(start, len(view) - start) or 1
        view[start : start + size] = view[:size] if start else b"\0"
        start += size


def _has_type(buffer, code):
    return isinstance(buffer, _BUFFERS) and _layout(buffer) & 0xFF == code


def _check_array(name, buffer, size, is_int8=False):
    if not is_int8 and not _has_type(buffer, _FLOAT32):
        raise TypeError(name + " must be an array('f')")
    if len(buffer) != size:
        raise ValueError("%s must have %d values, not %d" % (name, size, len(buffer)))


_BUFFERS, _NUMBERS = (array, memoryview), (int, float, bool)
with _open_data(4) as _file:
    _table = _read_into(_file, bytearray(model.TABLE_BYTES))
    _flash = _read_into(_file, bytearray(model.FLASH_BYTES))


class Trainer:
    # Training calls return a status and set `status`. Invalid arguments raise, with no effect.

    def __init__(self, arena=None):
        if arena is None:
            arena, self._owns_arena = bytearray(model.ARENA_BYTES), True
        else:  # truthy until another trainer claims the buffer
            self._owns_arena = _import_module("arena").claim_buffer(arena, model.ARENA_BYTES)
        address = uctypes.addressof(arena)
        self._buffer = arena
        self.arena = memoryview(uctypes.bytearray_at(address, model.ARENA_BYTES))
        self._state = uctypes.struct(address + model.STATE_OFFSET, model.STATE_FIELDS)
        self._counters = uctypes.struct(address + model.COUNTERS_OFFSET, model.COUNTER_FIELDS)
        self._number = array("f", [0])
        self.status = model.OK
        _clear(self.arena)
        self.restore()

    def _call(self, routine, sample=b"", target=b""):
        if not self._owns_arena:
            self.status = model.ARENA_OVERWRITTEN
            return self.status
        self.status = _run(routine, _table, self.arena, _flash, sample, target)
        if self.status == model.BAD_TARGET:
            raise ValueError("target is out of range")
        return self.status

    def _require_arena(self):
        if not self._owns_arena:
            raise ValueError("another trainer overwrote this arena")

    def _check_sample(self, sample):
        is_int8 = model.TAKES_INT8 and _has_type(sample, _INT8)
        _check_array("sample", sample, model.INPUT_SIZE, is_int8)
        if self._owns_arena:
            self._counters.input_is_int8 = 1 if is_int8 else 0
        return sample

    def _check_target(self, target):
        if model.TARGET_SIZE == 1 and isinstance(target, _NUMBERS):
            if model.CLASSES and not 0 <= target < model.CLASSES:
                raise ValueError("label must be from 0 to %d, not %s" % (model.CLASSES - 1, target))
            self._number[0] = target
            return self._number
        _check_array("target", target, model.TARGET_SIZE)
        return target

    def feed(self, sample, target):
        return self._call(model.FEED, self._check_sample(sample), self._check_target(target))

    def flush(self):
        return self._call(model.FLUSH)

    def predict(self, sample, output):
        _check_array("output", output, model.OUTPUT_SIZE)
        return self._call(model.PREDICT, self._check_sample(sample), output)

    def evaluate(self, sample, target):
        return self._call(model.EVALUATE, self._check_sample(sample), self._check_target(target))

    def remember(self, sample, target):
        return self._call(model.STORE_SAMPLE, self._check_sample(sample), self._check_target(target))

    def replay(self):
        return self._call(model.REPLAY)

    def forget(self):
        return self._call(model.CLEAR_STORE)

    def loss(self):
        return self._state.loss

    def score(self):
        return self._state.evaluation_loss

    def steps(self):
        return self._counters.step

    def pending(self):
        return self._counters.pending_count

    def stored(self):
        return self._counters.stored_count

    def learning_rate(self):
        return self._state.learning_rate

    def set_learning_rate(self, rate):
        self._require_arena()
        if not 1e-38 < rate < 1e38:
            raise ValueError("rate must be positive and finite")
        self._state.learning_rate = rate
        self._counters.rate_step = self._counters.step

    def _restore_sections(self, required_flags):
        with _open_data(model.FACTORY_OFFSET) as file:
            for _, offset, size, flags in model.SECTIONS:
                if flags & (required_flags | model.IN_STORE) != required_flags:
                    file.seek(size if flags & model.HAS_FACTORY_VALUE else 0, 1)
                elif flags & model.HAS_FACTORY_VALUE:
                    _read_into(file, self.arena[offset : offset + size])
                else:
                    _clear(self.arena[offset : offset + size])

    def restore(self):
        if self._owns_arena:
            self._restore_sections(0)
        return self._call(model.RESET)

    def save(self, path):
        self._require_arena()
        with _open_data(model.MANIFEST_OFFSET) as manifest:
            _import_module("checkpoint").save(self, path, manifest)

    def load(self, path):
        self._require_arena()
        _import_module("checkpoint").load(self, path)
        self._call(model.RESET)

    def self_test(self):
        if not self._owns_arena:
            return self._call(model.RESET)
        self.status = _import_module("checkpoint").run_self_test(self)
        return self.status
