"""The data of a prepared session that the C and MicroPython exports share."""

import builtins
import keyword
import re
import sys
import zlib
from collections.abc import Iterable
from contextlib import suppress
from enum import IntFlag
from functools import cached_property
from typing import NamedTuple

import numpy as np

from micro.base.errors import MicroError, OMStatus, require
from micro.formats import checkpoint
from micro.graph.model import Array
from micro.graph.training import LossInfo
from micro.ir.integer_state import MOMENTS_SUFFIX
from micro.kernels.interpreter import Routine
from micro.kernels.outliers import DISABLED_GUARD
from micro.kernels.state import CounterIndex, StateIndex, Status
from micro.runtime import checkpoints
from micro.runtime.checkpoints import list_store_tables
from micro.runtime.handler import OMTrainingHandler
from micro.runtime.storage import OMTrainingStorage
from micro.runtime.training_loop import require_step_count
from micro.session import Session

KERNEL_STATUSES = {
    Status.OK: "",
    Status.BAD_SAMPLE: "the sample is not finite and was rejected",
    Status.BAD_TARGET: "the target is not finite or out of range, so the sample was rejected",
    Status.NOT_FINITE: "non-finite loss (the step was skipped), result, or weight in save",
    Status.SCALE_LOWERED: "a float16 gradient overflowed, so the step was skipped; training can continue",
    Status.OUTLIER: "far larger than the earlier samples, so it was rejected; training can continue",
    Status.SCHEDULE_ENDED: "the rate has decayed to zero: set_learning_rate resumes learning",
    Status.ROWS_OUT_OF_ORDER: "first_row does not follow the last push_rows: start again from row 0",
    Status.INCOMPLETE_SAMPLE: "push_rows has not received every row: start again from row 0",
}
INTERFACE_STATUSES = {
    "BAD_RATE": "a learning rate must be positive and finite",
    "MID_BATCH": "cannot save with samples pending: call flush first",
    "NO_CHECKPOINT": "neither slot holds a checkpoint header",
    "WRONG_MODEL": "the checkpoint is of another model, or of other training settings",
    "SLOT_TOO_SMALL": "the checkpoint is longer than slot_bytes",
    "STORAGE_FAILED": "a callback failed, or the written data failed verification",
    "IN_USE": "the self-test does not overwrite trained or loaded weights",
    "SELF_TEST_FAILED": "",
    "DAMAGED_CHECKPOINT": "a slot holds a truncated or corrupt checkpoint, and neither holds an intact one",
    "ARENA_OVERWRITTEN": "another trainer was created in this buffer, or another call on this trainer is running",
}
STATUSES = {  # maps each name to its code and description
    **{status.name: (int(status), KERNEL_STATUSES.get(status, "")) for status in Status if status < Status.DONE},
    **{name: (number, meaning) for number, (name, meaning) in enumerate(INTERFACE_STATUSES.items(), 32)},
}
RESERVED_NAMES = {
    *("output", "sample", "status", "target", "trainer"),  # in the exported code
    *("bluetooth", "esp", "esp32", "framebuf", "machine", "micropython", "network", "pyb", "rp2", "uctypes", "vfs"),
    *("features", "limits", "stddef", "stdint", "stdio", "stdlib"),  # with -I, the header would hide the system's
    *vars(builtins),
    *keyword.kwlist,
    *sys.stdlib_module_names,
}
TEST_STEPS = 3
# The fields that the exported interface accesses.
STATE_FIELDS = StateIndex.LEARNING_RATE, StateIndex.LOSS, StateIndex.EVALUATION_LOSS
COUNTER_NAMES = "STEP", "PENDING_COUNT", "STORED_COUNT", "INPUT_IS_INT8", "RATE_STEP", "OUTLIER_GUARD"
COUNTER_FIELDS = tuple(CounterIndex[name] for name in COUNTER_NAMES)


class SectionFlag(IntFlag):
    HAS_FACTORY_VALUE = 1  # otherwise it is zero-initialized
    MUST_BE_FINITE = 2
    IN_STORE = 4
    IS_OPTIONAL = 8  # takes its factory value when a checkpoint lacks it


class SelfTest(NamedTuple):
    """The host's result of a few steps on one sample."""

    sample_and_target: bytes
    steps: int
    digest: int
    loss: float
    tolerance: float  # of the loss, for plain Python


def compute_export_id(contents: Iterable[str | bytes]) -> int:
    """Identifies the files of one export. The ID is nonzero, and fits a MicroPython small integer."""
    return zlib.crc32(b"".join(part.encode() if isinstance(part, str) else part for part in contents)) >> 2 | 1


def derive_export_name(text: str) -> str:
    """Derives a valid export name from a file name."""
    name = re.sub(r"[^a-z0-9]+", "_", text.lower())[:32].strip("_")
    return name if name[:1].isalpha() and name not in RESERVED_NAMES else f"model_{name}".strip("_")


class ExportBundle:
    """Takes the session's current weights as the factory weights, without modifying the session."""

    def __init__(self, session: Session, name: str = "model") -> None:
        is_valid = re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) and name not in RESERVED_NAMES
        message = f"{name!r} cannot name both C functions and a Python package: try {derive_export_name(name)!r}"
        require(is_valid, message)
        require_step_count(session.program.info)
        self.name, self.program = name, (program := session.program)
        self.factory = program.initial_arena()
        for offset, size in self.list_learned_regions():
            self.factory[offset : offset + size] = session.storage.arena[offset : offset + size]
        if session.storage.pending:  # A partial batch has left its extrema in the activation ranges.
            (host := self.create_handler()).reset()
            self.factory = host.storage.arena
        factory = checkpoints.capture_checkpoint(program, session.biases, self.factory)
        self.identity = factory.identity
        self.manifest = checkpoint.encode_manifest(factory.manifest)
        self.checkpoint_bytes = len(checkpoint.encode_checkpoint(factory))
        self.sections = [(section, self.get_section_flags(section)) for section in checkpoints.list_sections(program)]
        self.store_tables = list_store_tables(program)
        nonzero_sections = (section for section, flags in self.sections if flags & SectionFlag.HAS_FACTORY_VALUE)
        self.factory_values = b"".join(section.get_view(self.factory).tobytes() for section in nonzero_sections)
        self.factory_rate = self.factory[program.state + 4 * StateIndex.LEARNING_RATE :][:4].tobytes()

    def list_learned_regions(self) -> list[tuple[int, int]]:
        program = self.program
        names = (name for name in program.regions if not (name.startswith("store") or name.endswith(MOMENTS_SUFFIX)))
        regions = [(*program.regions[name],) for name in names]
        words = program.state + 4 * StateIndex.LEARNING_RATE, program.counters + 4 * CounterIndex.OUTLIER_GUARD
        return [*((offset, 4) for offset in words), *((p.offset, 4 * p.size) for p in program.parameters), *regions]

    def get_section_flags(self, section: checkpoints.Section) -> int:
        has_value = section.get_view(self.factory).any()
        properties = has_value, section.must_be_finite, section.in_store, section.is_optional
        return sum(int(flag) for flag, is_set in zip(SectionFlag, properties, strict=True) if is_set)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The public size constants of an export."""
        program, losses = self.program, self.program.info.loss
        first_loss = losses if isinstance(losses, LossInfo) else losses[0]
        return {
            "ARENA_BYTES": program.arena_bytes,
            "CHECKPOINT_BYTES": self.checkpoint_bytes,
            "INPUT_SIZE": sum(field.size for field in program.inputs),
            "TARGET_SIZE": sum(field.size for field in program.targets),
            "OUTPUT_SIZE": sum(field.size for field in program.outputs),
            "CLASSES": program.outputs[0].shape[-1] if first_loss.is_sparse and len(program.outputs) == 1 else 0,
            "BATCH_SIZE": program.info.batch_size,
            "STORE_SIZE": program.info.store,
        } | self.row_sizes

    @property
    def row_sizes(self) -> dict[str, int]:
        field, input_rows = self.program.inputs[0], self.program.input_rows
        sizes = {"INPUT_ROWS": input_rows, "ROW_COUNT": field.row_count, "ROW_SIZE": field.size // field.row_count}
        return sizes if input_rows else {}

    @property
    def inputs(self) -> tuple[tuple[str, int, int], ...]:
        """The name, offset and size of each input in a sample, in elements."""
        return tuple((field.name, field.start, field.size) for field in self.program.inputs)

    @property
    def input_constants(self) -> dict[str, int]:
        """For a model with several inputs. If sanitized names are empty or collide, all start with their index."""
        identifiers = [re.sub(r"[^A-Za-z0-9]+", "_", name).upper()[:64].strip("_") for name, _, _ in self.inputs]
        if not all(identifiers) or len(set(identifiers)) < len(identifiers):
            identifiers = [f"{index}_{identifier}".rstrip("_") for index, identifier in enumerate(identifiers)]
        constants = {"INPUT_COUNT": len(self.inputs)}
        for identifier, (_, offset, size) in zip(identifiers, self.inputs):
            constants |= {f"INPUT_{identifier}_OFFSET": offset, f"INPUT_{identifier}_SIZE": size}
        return constants if len(self.inputs) > 1 else {}

    @property
    def summary_lines(self) -> list[str]:
        """Lines for a header comment. They contain no user-supplied text."""
        program = self.program
        count = sum(layer.trainable for layer in program.plan.layers)
        lines = [f"{count:,} weights train with {program.optimizer.name.lower()}."]
        for label, fields in {"Sample": program.inputs, "Target": program.targets, "Output": program.outputs}.items():
            lines.append(f"{label}: " + ", then ".join(" x ".join(map(str, field.shape or (1,))) for field in fields))
        return lines

    def create_handler(self) -> OMTrainingHandler:
        """Creates a host trainer in the device's initial state."""
        storage = OMTrainingStorage(self.program)
        storage.arena[:] = self.factory
        return OMTrainingHandler(storage)

    def create_self_test_handler(self) -> OMTrainingHandler:
        """The test sample may be unlike the model's data, so the test runs without the outlier guard."""
        host = self.create_handler()
        host.storage.counters[CounterIndex.OUTLIER_GUARD] = DISABLED_GUARD
        return host

    def get_persistent_state(self, arena: Array) -> bytes:
        """Returns the bytes of every checkpoint section except the store's."""
        return b"".join(section.get_view(arena).tobytes() for section, _ in self.sections if not section.in_store)

    @cached_property
    def self_test(self) -> SelfTest:
        block = (np.arange(self.program.block_size, dtype=np.float32) * 37 % 101 + 1) / 128
        sample = np.resize(block, self.sizes["INPUT_SIZE"])  # The device stores one block, and repeats it.
        target = np.zeros(self.sizes["TARGET_SIZE"], np.float32)
        for field, output in zip(self.program.targets, self.program.outputs):
            target[field.start] = field.size == output.size  # the first class, as an index or one-hot
        is_coarse = self.program.half or any(name.startswith("quantize_sample") for name in self.program.kernels)
        host, results = self.create_self_test_handler(), []
        with suppress(MicroError):  # The sample may be so far from the model's data that training on it overflows.
            for steps in range(1, TEST_STEPS + 1):
                host.run_routine(Routine.FEED, sample[None], target[None], flush=True)
                checkpoints.require_finite(((s, s.get_view(host.storage.arena)) for s, _ in self.sections), "")
                tolerance = (1 + abs(host.loss)) * (2e-2 if is_coarse else 1e-4)
                digest = zlib.crc32(self.get_persistent_state(host.storage.arena))
                results.append(SelfTest(block.tobytes() + target.tobytes(), steps, digest, host.loss, tolerance))
        remedy = "disable mixed precision" if self.program.half else "lower the learning rate"
        require(results, f"the self-test's first step, on values from 0 to 1, overflows: {remedy}", OMStatus.NOT_FINITE)
        return results[-1]

    @property
    def private_constants(self) -> dict[str, int]:
        """The constants that both the C and the MicroPython templates use."""
        return {
            "STATE_OFFSET": self.program.state,
            "COUNTERS_OFFSET": self.program.counters,
            **{name: int(flag) for name, flag in SectionFlag.__members__.items()},
            "DISABLED_GUARD": DISABLED_GUARD,
            "VERSION": checkpoint.VERSION,
            "IDENTITY": self.identity,
            "STORED_COUNT_TAG": checkpoint.compute_tag(checkpoints.STORED_COUNT_SECTION),
            "FACTORY_DIGEST": zlib.crc32(self.get_persistent_state(self.create_self_test_handler().storage.arena)),
            "TEST_SAMPLE_SIZE": self.program.block_size,
            "TEST_STEPS": self.self_test.steps,
            "TEST_DIGEST": self.self_test.digest,
        }
