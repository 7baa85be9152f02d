"""The host's loop over samples, so that a whole epoch can run without returning to Python."""

from enum import IntEnum

from micro.backends.host.lookahead_kernel import LookaheadRoutine
from micro.kernels.interpreter import (
    FIRST_ROW_SHIFT,
    PUSH_ROWS,
    AddressSpace,
    Routine,
    RowLoopIndex,
    execute_routine,
    get_block_rows,
    run_routine,
)
from micro.kernels.primitives import FloatPtr, IntPtr, Pointer
from micro.kernels.samples import advance_position, permute_index
from micro.kernels.state import CounterIndex, StateIndex, Status

Addresses = Pointer[int]
Doubles = Pointer[float]
PREFETCH_BYTES = 4096  # of a later sample: a small model would otherwise be bound by memory latency


class CallFrame(IntEnum):
    """Indexes the frame of 64-bit words that describes one run. It begins with the four base addresses."""

    ROUTINE = 4
    COUNT = 5  # samples to process; on return, the number processed
    X = 6
    X_STRIDE = 7
    Y = 8
    Y_STRIDE = 9
    INDICES = 10  # the address of row indices into X, or 0 for sequential order. Rows of Y are always in order.
    FLUSH = 11  # whether to flush a partial batch at the end
    EPOCH_SIZE = 12  # if nonzero, the run advances the epoch counters through epochs of this length
    INPUT_IS_INT8 = 13  # whether the samples are int8
    LOOKAHEAD = 14  # the address of the table from `build_lookahead_table`, or 0
    SIZE = 15


def get_sample_address(frame: Addresses, i: int) -> int:
    """Returns the address of sample min(i, COUNT - 1)."""
    i = min(i, frame[CallFrame.COUNT] - 1)
    row = cast_to_int_ptr(frame[CallFrame.INDICES])[i] if frame[CallFrame.INDICES] else i
    return frame[CallFrame.X] + row * frame[CallFrame.X_STRIDE]


def push_sample(frame: Addresses, table: IntPtr) -> int:
    """Passes the current sample to `push_rows`, one block at a time, as a device does."""
    address, row_count = frame[AddressSpace.SAMPLE], table[Routine.COUNT + RowLoopIndex.ROW_COUNT]
    for first_row in range(0, row_count, get_block_rows(table)):
        frame[AddressSpace.SAMPLE] = address + first_row * frame[CallFrame.X_STRIDE] // row_count
        status = execute_routine(table, PUSH_ROWS | first_row << FIRST_ROW_SHIFT, frame)
        if status != Status.OK:
            return status
    return Status.OK


def run_samples(frame: Addresses, table: IntPtr, state: FloatPtr, counters: IntPtr, totals: Doubles) -> int:
    """Writes to totals[:3] the loss sum, correct count and sample count of the evaluated or trained samples.

    An epoch or a replay skips outliers and counts them in totals[3], which is never cleared.
    """
    totals[0] = totals[1] = totals[2] = 0
    counters[CounterIndex.INPUT_IS_INT8] = frame[CallFrame.INPUT_IS_INT8]
    routine, count = frame[CallFrame.ROUTINE], frame[CallFrame.COUNT]
    lookahead, is_forward_done = cast_to_int_ptr(frame[CallFrame.LOOKAHEAD]), False
    for i in range(count + frame[CallFrame.FLUSH]):
        pending_count = counters[CounterIndex.PENDING_COUNT]
        if i < count:
            prefetch_address = get_sample_address(frame, i + 2)
            for line in range(0, min(frame[CallFrame.X_STRIDE], PREFETCH_BYTES), 64):
                prefetch(prefetch_address + line)
            frame[AddressSpace.SAMPLE] = get_sample_address(frame, i)
            frame[AddressSpace.TARGET] = frame[CallFrame.Y] + i * frame[CallFrame.Y_STRIDE]
            if frame[CallFrame.EPOCH_SIZE]:
                advance_position(counters, frame[CallFrame.EPOCH_SIZE])
            pending_count += 1
        if i < count and frame[CallFrame.LOOKAHEAD]:
            first_routine = LookaheadRoutine.REMAINDER if is_forward_done else LookaheadRoutine.STEP
            status = execute_routine(lookahead, first_routine, frame)
            frame[AddressSpace.SAMPLE] = get_sample_address(frame, i + 1)
            is_forward_done = (
                status == Status.OK and run_routine(lookahead, LookaheadRoutine.FUSED_UPDATE, frame) == Status.DONE
            )
        else:
            status = Status.OK
            if i < count and frame[CallFrame.X] != 0 and get_block_rows(table) != 0:
                status = push_sample(frame, table)
            if status == Status.OK:
                status = execute_routine(table, routine if i < count else Routine.FLUSH, frame)
        if status == Status.OUTLIER and (frame[CallFrame.EPOCH_SIZE] != 0 or routine == Routine.REPLAY):
            totals[3] += 1
            continue
        if status != Status.OK and status != Status.SCALE_LOWERED:
            frame[CallFrame.COUNT] = i
            return status
        if routine == Routine.EVALUATE:
            totals[0] += state[StateIndex.EVALUATION_LOSS]
            totals[1] += state[StateIndex.CORRECT_COUNT]
            totals[2] += 1
        elif pending_count and not counters[CounterIndex.PENDING_COUNT]:
            totals[0] += pending_count * state[StateIndex.LOSS]
            totals[1] += state[StateIndex.CORRECT_COUNT]
            totals[2] += pending_count
    return Status.OK


def fill_shuffled(indices: IntPtr, first: int, count: int, size: int, seed: int, epoch: int) -> int:
    for i in range(count):
        indices[i] = permute_index(first + i, size, seed, epoch)
    return Status.OK


def prefetch(address: int) -> None:
    """Prefetches the cache line at `address`. Available only in compiled code."""
    raise NotImplementedError


def cast_to_int_ptr(address: int) -> IntPtr:
    """Available only in compiled code."""
    raise NotImplementedError
