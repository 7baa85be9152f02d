"""Chooses which runs of the frozen prefix become row loops, and schedules the rows within each.

In a row loop, every stage computes a fixed number of rows at a fixed interval, as soon as its inputs exist. A value
that only the loop reads keeps just its latest elements, in a line buffer. No row is computed twice.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from math import gcd
from typing import NamedTuple

from micro.ir.calls import WORD
from micro.ir.network import Value
from micro.ir.row_slices import RowSlicer, Window

MAX_BLOCK_COUNT = 256  # for a loop's first stage; planning and verifying take time for each iteration
MAX_LOOP_STAGES = 96
MAX_DIVISORS = 4
MAX_PHASES = 8  # tried for each source of a stage
SHIFTED_BYTES_PER_INSTRUCTION = 4


@dataclass(eq=False, kw_only=True)
class Stage:
    """One node of the prefix. Stage 0 copies the sample in."""

    output: Value
    sources: list[Value]
    slicer: RowSlicer | None
    output_bytes: int  # of the whole value; 0 if its buffer is allocated regardless of the prefix
    is_in_place: bool = False  # unstreamed, it can overwrite a source that has no later use
    block_cost: int = 0  # estimated instructions that each further block adds


class Timing(NamedTuple):
    """After iteration `phase`, `available` units exist. Every `period` iterations add `block` more."""

    block: int
    period: int
    phase: int
    available: int

    def count_available(self, iteration: int) -> int:
        return self.available + (iteration - self.phase) // self.period * self.block

    def list_iterations(self, total: int) -> range:
        """The iterations whose block overlaps range(total)."""
        first, last = -self.available // self.block + 1, -((self.available - total) // self.block)
        return range(self.phase + first * self.period, self.phase + last * self.period + 1, self.period)

    def scale(self, size: int) -> Timing:
        return Timing(self.block * size, self.period, self.phase, self.available * size)


class LoopRange(NamedTuple):
    start: int  # stage index
    stop: int
    block_rows: int  # rows of the first stage's source in each iteration


class Choice(NamedTuple):
    loop: LoopRange  # `block_rows` is 0 for one unstreamed stage
    peak_bytes: int
    cost: int
    streams_input: bool = False


@dataclass(eq=False)
class Schedule:
    """Of one row loop. It grows by one stage at a time, so the search evaluates every length in one pass."""

    planner: RowPlanner
    start: int
    block_rows: int
    timings: list[Timing] = field(default_factory=list)  # for each stage, in rows
    produced: dict[Value, int] = field(default_factory=dict)  # the stage index of each
    elements: dict[Value, Timing] = field(default_factory=dict)  # for each value that arrives in order
    depths: dict[Value, int] = field(default_factory=dict)  # elements that the consumers so far need at once
    retained: set[Value] = field(default_factory=set)  # read in a later iteration than the one that wrote them
    line_buffers: dict[Value, int] = field(default_factory=dict)  # the index in `buffer_sizes` of each
    buffer_sizes: list[int] = field(default_factory=list)  # elements
    shared: dict[int, tuple[Value, int]] = field(default_factory=dict)  # a shared buffer's last value and its last use
    byte_count: int = 0
    cost: int = 0

    def add_stage(self) -> bool:
        """Returns False if the next stage cannot join the loop."""
        index = self.start + len(self.timings)
        stage = self.planner.stages[index]
        if not (slicer := stage.slicer) or not slicer.windows:
            return False
        streamed = [value for value in stage.sources if value in self.produced]
        if not all(value in slicer.windows and value in self.elements for value in streamed):
            return False
        if not streamed:  # A source that exists whole is read at the rate of the loop's input.
            source = next(iter(slicer.windows))
            block = self.block_rows * self.planner.row_sizes[source]
            self.elements.setdefault(source, Timing(block, 1, 0, block))
        inputs = [(self.elements[value], slicer.windows[value]) for value in streamed or [source]]
        if not (timing := schedule_rows(inputs)):
            return False
        self.timings.append(timing)
        self.produced[stage.output] = index
        if slicer.row_size:
            self.elements[stage.output] = timing.scale(slicer.row_size)
        self.byte_count += stage.output_bytes + slicer.state_bytes
        self.cost += (len(timing.list_iterations(slicer.row_count)) - 1) * stage.block_cost
        for value in streamed:
            self.add_consumer(value, slicer.windows[value], timing)
            if self.planner.last_uses[value] == index:
                self.assign_line_buffer(value, index)
        return True

    def add_consumer(self, value: Value, window: Window, timing: Timing) -> None:
        source = self.elements[value]
        depth = source.count_available(timing.phase) - (timing.available - timing.block) * window.stride - window.start
        self.depths[value] = max(self.depths.get(value, source.block), depth)
        if depth > source.block or (timing.phase - source.phase) % source.period or timing.period != source.period:
            self.retained.add(value)

    def assign_line_buffer(self, value: Value, last_use: int) -> None:
        """Values that live for only part of an iteration share buffers."""
        depth, block, producer = self.depths[value], self.elements[value].block, self.produced[value]
        if depth >= value.size:
            return
        free = (k for k, (other, use) in self.shared.items() if use < producer and other.dtype == value.dtype)
        index = len(self.buffer_sizes) if value in self.retained else next(free, len(self.buffer_sizes))
        if index == len(self.buffer_sizes):
            self.buffer_sizes.append(0)
        if value not in self.retained:
            self.shared[index] = value, last_use
        old_size, itemsize = self.buffer_sizes[index], value.dtype.itemsize
        self.line_buffers[value], self.buffer_sizes[index] = index, max(old_size, depth)
        growth = -(-self.buffer_sizes[index] * itemsize // WORD) + -old_size * itemsize // WORD
        self.byte_count += growth * WORD - self.planner.stages[producer].output_bytes
        self.cost += value.size // block * (depth - block) * itemsize // SHIFTED_BYTES_PER_INSTRUCTION


def schedule_rows(inputs: list[tuple[Timing, Window]]) -> Timing | None:
    """Returns the earliest timing of a stage's rows, or None if its sources arrive at different rates."""
    rates, phases = set(), list[int]()
    for source, window in inputs:
        divisor = gcd(source.block, window.stride)
        rates.add((source.block // divisor, source.period * window.stride // divisor))
        phases += (source.phase + k * source.period for k in range(min(window.stride // divisor, MAX_PHASES)))
    if len(rates) > 1:
        return None
    block, period = rates.pop()
    counts = (min((source.count_available(phase) - w.stop) // w.stride + 1 for source, w in inputs) for phase in phases)
    phase, count = max(zip(phases, counts), key=lambda pair: pair[1] * period - pair[0] * block)
    return Timing(block, period, phase, count)


class RowPlanner:
    def __init__(
        self,
        stages: list[Stage],
        results: list[Value],
        input_block: tuple[int, int] | None,
        is_input_separate: bool = False,
    ) -> None:
        """`results` outlive the prefix. `input_block` is the row count and row size of each block that is pushed.

        With `is_input_separate`, the loop that takes those blocks only copies them.
        """
        self.stages, self.input_block, self.is_input_separate = stages, input_block, is_input_separate
        self.last_uses = {stage.output: index for index, stage in enumerate(stages)}
        self.last_uses |= {value: index for index, stage in enumerate(stages) for value in stage.sources}
        self.last_uses |= dict.fromkeys(results, len(stages))
        changes = [0] * (len(stages) + 2)
        for index, stage in enumerate(stages):
            changes[index + 1] += stage.output_bytes
            changes[self.last_uses[stage.output] + 1] -= stage.output_bytes
        self.crossing_bytes = list(accumulate(changes))  # live before each stage
        self.row_sizes = find_row_sizes(stages)
        if input_block:
            self.row_sizes[stages[0].sources[0]] = input_block[1]

    def build_schedule(self, loop: LoopRange) -> Schedule:
        schedule = Schedule(self, loop.start, loop.block_rows)
        for _ in range(loop.start, loop.stop):
            schedule.add_stage()
        return schedule

    @cached_property
    def unstreamed(self) -> list[Choice]:
        choices = []
        for index, stage in enumerate(self.stages):
            overwrites = stage.is_in_place and any(self.last_uses[value] == index for value in stage.sources)
            peak_bytes = self.crossing_bytes[index] + (0 if overwrites else stage.output_bytes)
            choices.append(Choice(LoopRange(index, index + 1, 0), peak_bytes, 0))
        return choices

    @cached_property
    def remaining_bytes(self) -> list[int]:
        """The unstreamed peak from each stage on."""
        return list(accumulate((choice.peak_bytes for choice in reversed(self.unstreamed)), max, initial=0))[::-1]

    @property
    def unstreamed_bytes(self) -> int:
        return self.remaining_bytes[0]

    def iterate_loops(self, start: int, block_rows: int) -> Iterator[Choice]:
        schedule = Schedule(self, start, block_rows)
        max_stages = 1 if start == 0 and self.is_input_separate else MAX_LOOP_STAGES
        for stop in range(start + 1, min(start + max_stages, len(self.stages)) + 1):
            if not schedule.add_stage():
                return
            peak_bytes = self.crossing_bytes[start] + schedule.byte_count
            streams_input = self.stages[0].output in schedule.line_buffers
            yield Choice(LoopRange(start, stop, block_rows), peak_bytes, schedule.cost, streams_input)

    def iterate_useful_loops(self, start: int, block_rows: int) -> Iterator[Choice]:
        """Stops where a longer loop would need more than a shorter one with the rest of the prefix unstreamed."""
        best_bytes = self.unstreamed_bytes
        for choice in self.iterate_loops(start, block_rows):
            stop = choice.loop.stop
            if choice.peak_bytes - self.crossing_bytes[stop] >= best_bytes:
                return
            if choice.peak_bytes < best_bytes:
                yield choice
            best_bytes = min(best_bytes, max(choice.peak_bytes, self.remaining_bytes[stop]))

    def is_useful_start(self, index: int) -> bool:
        """A loop starts where it must, or else from a single value that is not larger than both adjacent ones."""
        if index == 0 or not (slicer := self.stages[index - 1].slicer) or not slicer.row_size:
            return True
        before, crossing, after = self.crossing_bytes[index - 1 : index + 2]
        return crossing == self.stages[index - 1].output_bytes and crossing <= max(before, after)

    def list_block_rows(self, stage: Stage) -> list[int]:
        if not (stage.slicer and stage.slicer.windows):
            return []
        source = next(iter(stage.slicer.windows))
        row_count = source.size // self.row_sizes[source]
        candidates = (1 << exponent for exponent in range(row_count.bit_length()))
        return [rows for rows in candidates if 1 < row_count / rows <= MAX_BLOCK_COUNT]

    def list_input_block_rows(self) -> list[int]:
        """Divisors of the pushed block's row count, so that a larger block needs no larger line buffers."""
        assert self.input_block
        block_rows, row_size = self.input_block
        row_count = self.stages[0].output.size // row_size
        divisors = [rows for rows in range(1, block_rows) if block_rows % rows == 0]
        return [*[rows for rows in divisors if row_count / rows <= MAX_BLOCK_COUNT][:MAX_DIVISORS], block_rows]

    @cached_property
    def choices(self) -> list[Choice]:
        """In order of their first stage."""
        choices = []
        for start, stage in enumerate(self.stages):
            if start == 0 and self.input_block:
                loops = [choice for rows in self.list_input_block_rows() for choice in self.iterate_loops(0, rows)]
                choices += [choice for choice in loops if choice.streams_input] or loops
                continue
            choices.append(self.unstreamed[start])
            for block_rows in self.list_block_rows(stage) if self.is_useful_start(start) else ():
                choices += self.iterate_useful_loops(start, block_rows)
        return choices

    @cached_property
    def min_bytes(self) -> int:
        peaks = {0: 0}
        for (start, stop, _), peak_bytes, *_ in self.choices:
            if start in peaks:
                peak = max(peaks[start], peak_bytes)
                peaks[stop] = min(peaks.get(stop, peak), peak)
        return peaks[len(self.stages)]

    def select_loops(self, limit: int) -> tuple[LoopRange, ...]:
        """Returns the loops of least cost that need at most `limit` bytes, or `min_bytes` if that is more."""
        if limit >= self.unstreamed_bytes and not self.input_block:
            return ()
        limit = max(limit, self.min_bytes)
        best: dict[int, tuple[int, tuple[LoopRange, ...]]] = {0: (0, ())}
        for loop, peak_bytes, cost, _ in self.choices:
            if peak_bytes <= limit and loop.start in best:
                total, loops = best[loop.start]
                if loop.stop not in best or total + cost < best[loop.stop][0]:
                    best[loop.stop] = total + cost, (*loops, loop) if loop.block_rows else loops
        return best[len(self.stages)][1]


def find_row_sizes(stages: list[Stage]) -> dict[Value, int]:
    """The elements of each source that advance the next convolution or pool by one row."""
    sizes: dict[Value, int] = {}
    for stage in reversed(stages):
        if slicer := stage.slicer:
            is_inherited = slicer.row_size and not slicer.has_spatial_rows
            rows = max(1, sizes.get(stage.output, 0) // slicer.row_size) if is_inherited else 1
            sizes |= {value: window.stride * rows for value, window in slicer.windows.items()}
    return sizes
