"""Lowers the frozen prefix again, with the row loops that a memory limit requires."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from micro.base.errors import OMStatus, require
from micro.base.validation import require_integer
from micro.compiler.io_lowering import IOLowering, create_caller_pointer
from micro.ir.calls import WORD, Buffer, BufferKind, Call, CallGroup, Lifetime, Pointer, Segment, Segments, list_calls
from micro.ir.emitter import Emitter
from micro.ir.network import Node, Value
from micro.ir.program import Field
from micro.ir.row_loops import InputBlocks, RowLoop, ScheduledCall
from micro.ir.row_slices import RowSlicer, Window
from micro.kernels.contracts import ENTRY_POINTS
from micro.kernels.interpreter import FIRST_ROW_SHIFT, AddressSpace
from micro.kernels.memory import copy_buffer
from micro.kernels.streaming import shift_buffer
from micro.ops.row_reductions import create_reduction_slicer
from micro.ops.row_slicers import create_row_slicer
from micro.planner.row_schedule import LoopRange, RowPlanner, Schedule, Stage, Timing

CALL_COST = 150  # instructions to decode a call and set up its loops
IDLE_POSITIONS = 4  # instructions that a block's partly filled tiles add, for each multiply-add of one output position
MAX_INPUT_BLOCKS = 1024
MAX_ROW_COUNT = 1 << 30 - FIRST_ROW_SHIFT  # keeps a routine's number a small integer in MicroPython
PHASE = "take sample"


@dataclass(eq=False, kw_only=True)
class InputSlicer(RowSlicer):
    """Copies elements of the caller's sample into the arena. Each element is a row."""

    io: IOLowering
    value: Value
    caller: Pointer
    peak: Pointer

    def get_signature(self, rows: range) -> Hashable:
        return rows.start > 0 and not self.value.is_quantized

    def lower_rows(self, emitter: Emitter, rows: range) -> None:
        y = emitter.read(self.value).plus(rows.start)
        self.io.emit_input_range(self.value, y, self.caller, rows.start, len(rows), self.peak, rows.start > 0)


def find_input_blocks(fields: tuple[Field, ...], input_rows: int) -> InputBlocks:
    require_integer("input_rows", input_rows, 1)
    message = f"`input_rows` requires a model with one input, and this one has {len(fields)}"
    require(len(fields) == 1, message, OMStatus.UNSUPPORTED_OP)
    row_count = fields[0].row_count
    require(row_count < MAX_ROW_COUNT, f"`input_rows` requires fewer than {MAX_ROW_COUNT:,} rows, not {row_count:,}")
    minimum = -(-row_count // MAX_INPUT_BLOCKS)
    message = f"`input_rows` is {input_rows}; expected {minimum} to {row_count} for the input shape {fields[0].shape}"
    require(minimum <= input_rows <= row_count, message)
    return InputBlocks(int(input_rows), row_count)


class PrefixStreamer:
    """Lowers the sample's copy and the prefix whole, on construction. Row loops replace runs of those calls."""

    def __init__(self, io: IOLowering, nodes: list[Node]) -> None:
        self.io, self.emitter, self.nodes = io, io.emitter, nodes
        input_rows = io.unit.options.input_rows
        self.blocks = find_input_blocks(io.fields.inputs, input_rows) if input_rows is not None else InputBlocks()
        self.is_pushed = bool(input_rows)
        self.emitter.phase = PHASE
        io.emit_input_copy()
        has_own_segment = io.stores_inputs and not self.is_pushed  # Replay runs the prefix without the input's copy.
        self.input_groups = self.emitter.take_groups() if has_own_segment else []
        self.groups = [self.emitter.take_groups()]  # of each stage
        for node in nodes:
            self.emitter.lower_nodes([node])
            self.groups.append(self.emitter.take_groups())
        self.bindings = dict(self.emitter.bindings)
        self.peak = Pointer(Buffer("input peak", BufferKind.SCRATCH, WORD)) if input_rows else io.input_peak
        self.loops: dict[LoopRange, RowLoop] = {}

    @property
    def unstreamed_groups(self) -> list[CallGroup]:
        return [group for groups in self.groups for group in groups]

    @cached_property
    def planner(self) -> RowPlanner:
        ports, field = self.io.unit.inputs, self.io.fields.inputs[0]
        is_streamable = len(ports) == 1 and (self.is_pushed or not self.io.stores_inputs)
        stages = [self.create_input_stage(port.value, is_streamable) for port in ports]
        stages += (self.create_stage(node, list_calls(groups)) for node, groups in zip(self.nodes, self.groups[1:]))
        input_block = (self.blocks.block_rows, field.size // field.row_count) if self.is_pushed else None
        stored = self.io.inputs if self.is_pushed and self.io.stores_inputs else []
        return RowPlanner(stages, [*self.io.unit.boundary, *stored], input_block, is_input_separate=bool(stored))

    def count_bytes(self, value: Value) -> int:
        buffer = self.bindings[value].buffer
        return buffer.footprint if buffer.lifetime == Lifetime.CALL else 0

    def create_input_stage(self, value: Value, is_streamable: bool) -> Stage:
        source, field = value.derive("the caller's sample"), self.io.fields.inputs[0]
        slicer = InputSlicer(
            io=self.io, value=value, caller=create_caller_pointer(AddressSpace.SAMPLE, (field,)), peak=self.peak,
            row_count=value.size, row_size=1, windows={source: Window(1, 0, 1)},
        )  # fmt: skip
        return Stage(
            output=value, sources=[source], slicer=slicer if is_streamable else None,
            output_bytes=self.count_bytes(value), block_cost=CALL_COST,
        )  # fmt: skip

    def create_stage(self, node: Node, calls: list[Call]) -> Stage:
        sources = [value for value in dict.fromkeys(node.sources) if value.data is None]
        slicer = create_reduction_slicer(node, calls) or create_row_slicer(node, self.emitter.optimizations)
        if slicer and (slicer.row_count < 2 or not slicer.windows.keys() <= set(sources)):
            slicer = None
        position_count = node.output.size // getattr(node, "channels", node.output.size)
        position_work = sum(map(Call.multiply_adds, calls)) // position_count if slicer and slicer.row_size else 0
        return Stage(
            output=node.output, sources=sources, slicer=slicer, output_bytes=self.count_bytes(node.output),
            is_in_place=bool(calls[0].find_overwritable_pairs()),
            block_cost=CALL_COST * math.isqrt(len(calls)) + IDLE_POSITIONS * position_work,
        )  # fmt: skip

    @property
    def unstreamed_bytes(self) -> int:
        return self.planner.unstreamed_bytes

    @property
    def min_bytes(self) -> int:
        return self.planner.min_bytes

    def build_segments(self, limit: int) -> Segments:
        stages = [self.groups[0], *[[]] * (len(self.io.unit.inputs) - 1), *self.groups[1:]]
        for loop in self.planner.select_loops(limit):
            if loop not in self.loops:
                self.loops[loop] = self.lower_loop(loop)
            stages[loop.start : loop.stop] = [[self.loops[loop]], *[[]] * (loop.stop - loop.start - 1)]
        groups = [group for stage in stages for group in stage]
        if not self.is_pushed:
            return {Segment.SAMPLE: groups}
        return {Segment.ROWS: groups[:1], Segment.INPUT: self.peak_copy, Segment.SAMPLE: groups[1:]}

    @cached_property
    def peak_copy(self) -> list[CallGroup]:
        """The state word that holds the input's peak is not preserved between calls."""
        if self.io.float_inputs:
            self.emitter.phase = PHASE
            self.emitter.call(copy_buffer, y=self.io.input_peak, x=self.peak, size=WORD)
        return self.emitter.take_groups()

    def lower_loop(self, loop: LoopRange) -> RowLoop:
        schedule = self.planner.build_schedule(loop)
        body = LoopLowering(self.emitter, schedule, self.bindings).lower_stages()
        start = min(entry.iterations.start for entry in body)
        body = [entry._replace(iterations=shift_range(entry.iterations, -start)) for entry in body]
        blocks = self.blocks._replace(iteration_rows=loop.block_rows, first_iteration=-start)
        return RowLoop.from_body(body, blocks if loop.start == 0 else InputBlocks(), PHASE)


def shift_range(iterations: range, distance: int) -> range:
    return range(iterations.start + distance, iterations.stop + distance, iterations.step)


class LoopLowering:
    def __init__(self, emitter: Emitter, schedule: Schedule, bindings: dict[Value, Pointer]) -> None:
        self.emitter, self.schedule, self.bindings = emitter, schedule, bindings
        self.stages = schedule.planner.stages[schedule.start :][: len(schedule.timings)]
        buffers: dict[int, Buffer] = {}
        for value, index in schedule.line_buffers.items():
            layer, size = bindings[value].buffer.layer, schedule.buffer_sizes[index] * value.dtype.itemsize
            name = f"{layer or 'input'}: line buffer" if value in schedule.retained else "shared line buffer"
            buffers.setdefault(index, Buffer(name, BufferKind.ACTIVATION, size, value.dtype, layer=layer))
        self.buffers = {value: buffers[index] for value, index in schedule.line_buffers.items()}

    def lower_stages(self) -> list[ScheduledCall]:
        body: list[ScheduledCall] = []
        last_reads: dict[Value, int] = {}
        for stage, timing in reversed(list(zip(self.stages, self.schedule.timings))):
            assert stage.slicer
            iterations = timing.list_iterations(stage.slicer.row_count)
            last_reads |= {value: max(last_reads.get(value, iterations[-1]), iterations[-1]) for value in stage.sources}
            shifts = range(iterations.start + timing.period, last_reads.get(stage.output, 0) + 1, timing.period)
            body[:0] = [*self.lower_shift(stage.output, shifts), *self.lower_stage(stage, timing, iterations)]
        return body

    def lower_shift(self, value: Value, iterations: range) -> Iterator[ScheduledCall]:
        """Frees the end of the line buffer for the next block. It goes on after the last, so addresses stay fixed."""
        if value in self.buffers and iterations:
            distance = self.schedule.elements[value].block * value.dtype.itemsize
            if size := self.schedule.depths[value] * value.dtype.itemsize - distance:
                arguments = Pointer(self.buffers[value]), distance, size
                yield ScheduledCall(Call(ENTRY_POINTS[shift_buffer.__name__], arguments), iterations)

    def lower_stage(self, stage: Stage, timing: Timing, iterations: range) -> Iterator[ScheduledCall]:
        """Lowers the first two blocks of each run of equal ones. Their difference gives each pointer's stride."""
        slicer = stage.slicer
        assert slicer

        def get_rows(iteration: int) -> range:
            stop = timing.count_available(iteration)
            return range(max(0, stop - timing.block), min(stop, slicer.row_count))

        for _, members in groupby(iterations, lambda k: (len(rows := get_rows(k)), slicer.get_signature(rows))):
            run = list(members)
            blocks = [self.lower_block(stage, iteration, get_rows(iteration)) for iteration in run[:2]]
            for first, second in zip(blocks[0], blocks[-1], strict=True):
                pairs = enumerate(zip(first.arguments, second.arguments))
                strides = [(k, b.offset - a.offset) for k, (a, b) in pairs if type(a) is Pointer and type(b) is Pointer]
                moving = tuple(pair for pair in strides if pair[1])
                yield ScheduledCall(first, range(run[0], run[-1] + 1, timing.period), moving)

    def lower_block(self, stage: Stage, iteration: int, rows: range) -> list[Call]:
        assert stage.slicer
        operands = (value for value in (*stage.sources, stage.output) if value in self.bindings)
        self.emitter.begin_pass(1, {value: self.get_origin(value, iteration) for value in operands})
        stage.slicer.lower_rows(self.emitter, rows)
        return list_calls(self.emitter.take_groups())

    def get_origin(self, value: Value, iteration: int) -> Pointer:
        """The address that element 0 would have. A line buffer ends with the latest element."""
        if value not in self.buffers:
            return self.bindings[value]
        available = self.schedule.elements[value].count_available(iteration)
        return Pointer(self.buffers[value]).plus(self.schedule.depths[value] - available)
