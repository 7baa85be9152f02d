"""Interprets a program table of 32-bit words.

    table[routine]   the index of that routine's segment list
    segment list     start, end, start, end, ..., 0. Routines share segments.
    row              opcode | width << 8, then the kernel's arguments. `width` is the row's word count.
    argument         an int, the bits of a float, or a pointer: byte offset << 2 | address space
    loop             LOOP_OPCODE, trip count, length, pointer to a scratch row; `length` words of rows; `length` deltas
    row loop         the words of RowLoopIndex, then entries: the words of EntryIndex, (word index, stride) pairs, a row

In iteration i of a loop, a word with delta d is incremented by (d >> 1) * i, or by (d >> 1) * (i & 1) if d is odd.
In a row loop, each entry runs only in its own iterations, and each execution adds the strides to the row's words.
A pointer into the caller's sample instead advances with each iteration, from the start of the caller's buffer.
"""

from enum import IntEnum

from micro.kernels.contracts import inline, noinline
from micro.kernels.primitives import *
from micro.kernels.state import Status

LOOP_OPCODE = 0xFF
LOOP_HEADER_WORDS = 4
ROW_LOOP_OPCODE = 0xFD
HAS_ROW_LOOPS = 1  # An export of a program without row loops defines this as 0, which removes their code.
PUSH_ROWS = 0x200  # the routine number of `push_rows`, plus `first_row << FIRST_ROW_SHIFT`
FIRST_ROW_SHIFT = 10
HAS_LOOPS = 1  # An export of a program without loops defines this as 0, which removes their code.
BATCH_RESET_MASK = sum(  # one bit per status
    1 << status for status in (Status.NOT_FINITE, Status.SCALE_LOWERED, Status.UNKNOWN_OPTIMIZER, Status.SCHEDULE_ENDED)
)


class AddressSpace(IntEnum):
    ARENA = 0
    FLASH = 1
    SAMPLE = 2  # caller's buffer: all inputs, concatenated
    TARGET = 3  # caller's buffer: all targets as float32, or all outputs


class Routine(IntEnum):
    FEED = 0  # adds a sample to the batch, and updates the weights when the batch is full
    FLUSH = 1  # updates the weights from a partial batch, if any
    PREDICT = 2
    EVALUATE = 3  # writes the sample's loss to StateIndex.EVALUATION_LOSS
    RESET = 4  # discards the pending batch
    FULL_RESET = 5  # also clears the optimizer state and the step count
    STORE_SAMPLE = 6  # adds a sample to the store
    REPLAY = 7  # feeds the store's next sample
    CLEAR_STORE = 8  # empties the store
    ACCUMULATE = 9  # FEED that never updates, for plans that store gradients
    BEGIN_UPDATE = 10  # follows ACCUMULATE, and stops before the optimizer runs
    COUNT = 11


SAMPLE_ROUTINE_MASK = sum(  # one bit per routine that takes a sample
    1 << routine
    for routine in (Routine.FEED, Routine.PREDICT, Routine.EVALUATE, Routine.STORE_SAMPLE, Routine.ACCUMULATE)
)


class RowLoopIndex(IntEnum):
    """Indexes a row loop's header. A loop that `push_rows` runs is the first in the table, and in no routine."""

    ITERATION_COUNT = 1
    LENGTH = 2  # words, with this header
    SCRATCH_ROW = 3  # pointer
    BLOCK_ROWS = 4  # input rows for each `push_rows`, or 0
    ROW_COUNT = 5  # of the input
    ITERATION_ROWS = 6  # input rows for each iteration; divides BLOCK_ROWS
    FIRST_ITERATION = 7  # the one that reads the first input row
    PUSHED_ROWS = 8  # pointer to the number of rows received so far
    COUNT = 9


class EntryIndex(IntEnum):
    FIRST_ITERATION = 0
    LAST_ITERATION = 1
    PERIOD = 2
    ROW_OFFSET = 3  # words from the entry to its row
    COUNT = 4


def dispatch(table: IntPtr, index: int, spaces: BaseAddresses) -> int:
    """Calls the kernel of one row, or returns BAD_PROGRAM. Each target generates this from the contracts."""
    raise NotImplementedError


def get_int_ptr(spaces: BaseAddresses, pointer: int) -> IntPtr:
    """Resolves a pointer argument. Each target provides this."""
    raise NotImplementedError


@noinline
def run_loop(table: IntPtr, index: int, spaces: BaseAddresses) -> int:
    length = table[index + 2]
    row = get_int_ptr(spaces, table[index + 3])
    for iteration in range(table[index + 1]):
        start = index + LOOP_HEADER_WORDS
        while start < index + LOOP_HEADER_WORDS + length:
            width = table[start] >> 8
            for k in range(0, width, LANES):
                delta = load(table, start + length + k, width - k)
                multiplier = where(delta & 1 == 0, splat(iteration), splat(iteration & 1))
                store(row, k, width - k, load(table, start + k, width - k) + (delta >> 1) * multiplier)
            status = dispatch(row, 0, spaces)
            if status != Status.OK:
                return status
            start += width
    return Status.OK


@noinline
def run_row_loop(table: IntPtr, index: int, start: int, stop: int, spaces: BaseAddresses) -> int:
    """Runs the iterations from `start` to `stop`. The caller's buffer begins with their first input row."""
    origin = max(start, table[index + RowLoopIndex.FIRST_ITERATION])
    row = get_int_ptr(spaces, table[index + RowLoopIndex.SCRATCH_ROW])
    for iteration in range(start, stop):
        entry = index + RowLoopIndex.COUNT
        while entry < index + table[index + RowLoopIndex.LENGTH]:
            row_index = entry + table[entry + EntryIndex.ROW_OFFSET]
            width = table[row_index] >> 8
            elapsed = iteration - table[entry + EntryIndex.FIRST_ITERATION]
            if elapsed >= 0 and iteration <= table[entry + EntryIndex.LAST_ITERATION]:
                execution = elapsed // table[entry + EntryIndex.PERIOD]
                if execution * table[entry + EntryIndex.PERIOD] == elapsed:
                    is_moving = row_index > entry + EntryIndex.COUNT
                    if is_moving:
                        for k in range(width):
                            row[k] = table[row_index + k]
                        for k in range(entry + EntryIndex.COUNT, row_index, 2):
                            is_sample = row[table[k]] & 3 == AddressSpace.SAMPLE
                            row[table[k]] += (iteration - origin if is_sample else execution) * table[k + 1]
                    status = dispatch(row, 0, spaces) if is_moving else dispatch(table, row_index, spaces)
                    if status != Status.OK:
                        return status
            entry = row_index + width
    return Status.OK


@inline
def get_block_rows(table: IntPtr) -> int:
    """Returns the number of rows that `push_rows` takes, or 0 if the program takes whole samples."""
    return table[Routine.COUNT + RowLoopIndex.BLOCK_ROWS] if table[Routine.COUNT] == ROW_LOOP_OPCODE else 0


@noinline
def push_rows(table: IntPtr, first_row: int, pushed_rows: int, spaces: BaseAddresses) -> int:
    """Runs the iterations for one block of the input. A `first_row` of 0 starts a new sample."""
    block_rows = table[Routine.COUNT + RowLoopIndex.BLOCK_ROWS]
    row_count = table[Routine.COUNT + RowLoopIndex.ROW_COUNT]
    if first_row != 0 and (first_row != pushed_rows or first_row >= row_count):
        return Status.ROWS_OUT_OF_ORDER
    iteration_rows = table[Routine.COUNT + RowLoopIndex.ITERATION_ROWS]
    start = table[Routine.COUNT + RowLoopIndex.FIRST_ITERATION] + first_row // iteration_rows
    stop = start + block_rows // iteration_rows
    if first_row + block_rows >= row_count:
        stop = table[Routine.COUNT + RowLoopIndex.ITERATION_COUNT]
    status = run_row_loop(table, Routine.COUNT, start if first_row else 0, stop, spaces)
    if status == Status.OK:
        counter = get_int_ptr(spaces, table[Routine.COUNT + RowLoopIndex.PUSHED_ROWS])
        counter[0] = min(first_row + block_rows, row_count)
    return status


@noinline
def run_routine(table: IntPtr, routine: int, spaces: BaseAddresses) -> int:
    segment = table[routine]
    while table[segment]:
        index = table[segment]
        while index < table[segment + 1]:
            if HAS_LOOPS != 0 and table[index] == LOOP_OPCODE:
                status = run_loop(table, index, spaces)
                index += LOOP_HEADER_WORDS + 2 * table[index + 2]
            elif HAS_ROW_LOOPS != 0 and table[index] == ROW_LOOP_OPCODE:
                status = run_row_loop(table, index, 0, table[index + RowLoopIndex.ITERATION_COUNT], spaces)
                index += table[index + RowLoopIndex.LENGTH]
            else:
                status = dispatch(table, index, spaces)
                index += table[index] >> 8
            if status != Status.OK:
                return status
        segment += 2
    return Status.OK


@inline
def execute_routine(table: IntPtr, routine: int, spaces: BaseAddresses) -> int:
    """The entry point on every target. The trainer is ready for the next call after any status."""
    if HAS_ROW_LOOPS != 0 and get_block_rows(table) != 0:
        counter = get_int_ptr(spaces, table[Routine.COUNT + RowLoopIndex.PUSHED_ROWS])
        pushed_rows = counter[0]
        counter[0] = 0  # Any other routine may overwrite the line buffers.
        if routine & PUSH_ROWS:
            return push_rows(table, routine >> FIRST_ROW_SHIFT, pushed_rows, spaces)
        is_incomplete = pushed_rows != table[Routine.COUNT + RowLoopIndex.ROW_COUNT]
        if is_incomplete and SAMPLE_ROUTINE_MASK >> (routine & 15) & 1 != 0:
            return Status.INCOMPLETE_SAMPLE
    if routine < 0 or routine >= Routine.COUNT:
        return Status.BAD_PROGRAM
    status = run_routine(table, routine, spaces)
    if status == Status.OK or routine == Routine.PREDICT or routine == Routine.EVALUATE:
        return status
    if status >= Status.RETRACT_BATCH:
        run_routine(table, Routine.RESET if status == Status.RETRACT_BATCH else Routine.FULL_RESET, spaces)
        return Status.OUTLIER
    if BATCH_RESET_MASK >> status & 1:
        run_routine(table, Routine.RESET, spaces)
    return Status.OK if status == Status.DONE else status
