"""Runs a program's routines on the host, as a device would."""

import struct
from functools import cached_property
from typing import Any

import numpy as np

from micro.backends.host.driver import CallFrame
from micro.backends.host.lookahead import build_lookahead_table
from micro.base.errors import MicroError, OMStatus
from micro.graph.model import Array
from micro.kernels.interpreter import AddressSpace, Routine
from micro.kernels.optimizers import Optimizer
from micro.kernels.state import CounterIndex, StateIndex, Status
from micro.runtime.storage import OMTrainingStorage, copy_aligned

FRAME_STRUCT = struct.Struct(f"{CallFrame.SIZE - CallFrame.ROUTINE}q")  # faster than array assignment
STATUS_ERRORS = {
    Status.BAD_SAMPLE: ("a sample holds NaN or infinity", OMStatus.INVALID_DATA),
    Status.BAD_TARGET: ("a target is not finite, or is out of range for the loss", OMStatus.INVALID_DATA),
    Status.NOT_FINITE: (
        "the loss is not finite or would overflow the optimizer, so the step was not applied:"
        " lower the learning rate, or scale the inputs",
        OMStatus.NOT_FINITE,
    ),
    Status.STORE_FULL: ("the sample store is full, or the plan has none: raise `store`", OMStatus.OUT_OF_MEMORY),
    Status.STORE_EMPTY: ("the sample store is empty: call remember first", OMStatus.INVALID_STATE),
    Status.OUTLIER: (
        "a sample or its target is an outlier, far larger than the rest of the data, so it was not trained on:"
        " remove it or, if such values are valid, scale the data",
        OMStatus.INVALID_DATA,
    ),
    Status.SCHEDULE_ENDED: (
        "the schedule has ended with a learning rate of 0: raise `decay_steps`, or set a new rate to resume",
        OMStatus.INVALID_STATE,
    ),
    Status.UNKNOWN_OPTIMIZER: ("the program names an unknown optimizer", OMStatus.UNKNOWN_ERROR),
    Status.BAD_PROGRAM: ("the program has no such routine or kernel", OMStatus.UNKNOWN_ERROR),
}


class OMTrainingHandler:
    """Feeds samples and applies updates.

    Every update goes through the switch in `micro.kernels.optimizers.update`, on `optimizer`, and is followed by
    `reset`. Both happen inside the compiled routine, which is the same one that C and MicroPython run.

    Samples and targets here are raw: float32 matrices with one contiguous row for each sample. If the program
    takes int8, samples may be that instead.
    """

    def __init__(self, storage: OMTrainingStorage) -> None:
        from micro.backends.host.library import load_library  # planning alone should not wait for LLVM

        self.storage, self.program = storage, storage.program
        self.library = load_library(self.program.info.precision.removeprefix("mixed_"))
        self.flash = copy_aligned(np.frombuffer(self.program.flash, np.uint8))
        self.sums = np.zeros(4)
        self.totals = self.sums[:3]  # of the last routine: loss, correct count and sample count
        self.frame = np.zeros(CallFrame.SIZE, np.int64)
        self.frame[[AddressSpace.ARENA, AddressSpace.FLASH]] = storage.arena.ctypes.data, self.flash.ctypes.data
        arrays = (self.frame, self.program.table, storage.state, storage.counters, self.sums)
        self.addresses = [array.ctypes.data for array in arrays]
        self.widths = [sum(field.size for field in side) for side in (self.program.inputs, self.program.targets)]
        self.output_width = sum(field.size for field in self.program.outputs)

    @cached_property
    def lookahead(self) -> Array | None:
        return build_lookahead_table(self.program)

    @property
    def optimizer(self) -> Optimizer:
        return self.program.optimizer

    @property
    def loss(self) -> float:
        """The loss of the last step, before its update."""
        return float(self.storage.state[StateIndex.LOSS])

    @property
    def outlier_count(self) -> int:
        """Samples that all epochs and replays so far have skipped."""
        return int(self.sums[3])

    def run_routine(self, routine: Routine, *arrays: Array | None, **settings: Any) -> None:
        self.execute_frame(self.build_call_frame(routine, *arrays, **settings))

    def build_call_frame(
        self,
        routine: Routine,
        x: Array | None = None,
        y: Array | None = None,
        indices: Array | None = None,
        *,
        count: int = 1,
        flush: bool = False,
        epoch_size: int = 0,
    ) -> tuple[int, ...]:
        """Returns a frame that runs `routine` on each row of x (or those at `indices`) and y, or else `count` times.

        The frame holds the arrays' addresses, so they must outlive it.
        """
        operands, is_int8 = (0, 0, 0, 0), False
        if x is not None:
            count = len(x if indices is None else indices)
            y_width = self.output_width if routine == Routine.PREDICT else self.widths[1]
            is_int8 = x.dtype == np.int8 and self.program.takes_int8
            x_operand = self.get_address_and_stride(x, self.widths[0], len(x), np.int8 if is_int8 else np.float32)
            operands = (*x_operand, *self.get_address_and_stride(y, y_width, count))
        elif routine in (Routine.FEED, Routine.PREDICT, Routine.EVALUATE, Routine.STORE_SAMPLE, Routine.ACCUMULATE):
            raise MicroError(f"{routine.name} needs samples")
        tables = (indices, self.lookahead if routine == Routine.FEED and count > 1 else None)
        index_address, lookahead_address = (0 if table is None else table.ctypes.data for table in tables)
        return routine, count, *operands, index_address, flush, epoch_size, is_int8, lookahead_address

    def execute_frame(self, frame: tuple[int, ...]) -> None:
        FRAME_STRUCT.pack_into(self.frame.data, 8 * CallFrame.ROUTINE, *frame)
        if status := self.library.run_samples(*self.addresses):
            if status == Status.NOT_FINITE and frame[0] in (Routine.PREDICT, Routine.EVALUATE):
                result = "output" if frame[0] == Routine.PREDICT else "loss"
                message = f"the model's {result} is not finite: the sample is too large, or training diverged"
                raise MicroError(message, OMStatus.NOT_FINITE)
            raise MicroError(*STATUS_ERRORS[status])

    @staticmethod
    def get_address_and_stride(rows: Array | None, width: int, count: int, dtype: type = np.float32) -> tuple[int, int]:
        if rows is None or rows.shape != (count, width) or rows.dtype != dtype or not rows.flags.c_contiguous:
            raise MicroError(f"expected a contiguous float32 array of shape {(count, width)}", OMStatus.INVALID_DATA)
        return rows.ctypes.data, rows.itemsize * width

    def feed(self, x: Array, y: Array) -> None:
        """Adds samples to the batch, and updates the weights each time that it fills."""
        self.run_routine(Routine.FEED, x, y)

    def update_weights(self) -> None:
        """Applies the update for a partial batch. Does nothing if no samples are pending."""
        self.run_routine(Routine.FLUSH)

    def reset(self) -> None:
        """Clears the step's gradient state. The optimizer's variables and the step count stay."""
        self.run_routine(Routine.RESET)

    def full_reset(self) -> None:
        """Also clears the optimizer's variables and the step count. The weights stay."""
        self.run_routine(Routine.FULL_RESET)

    def get_shuffled_indices(self, first: int, count: int, size: int) -> Array:
        """The samples at these positions of the current epoch, in the order that a device's store replays them."""
        indices, counters = np.empty(count, np.int32), self.storage.counters
        seed, epoch = counters[CounterIndex.SEED], counters[CounterIndex.EPOCH]
        self.library.fill_shuffled(indices.ctypes.data, first, count, size, seed, epoch)
        return indices
