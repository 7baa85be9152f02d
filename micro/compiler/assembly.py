"""Turns a layout into a program: addresses, the constants' image, and the table of words."""

from itertools import accumulate, pairwise

import numpy as np

from micro.base import limits
from micro.graph.model import Array
from micro.ir.calls import CACHE_LINE, Argument, Buffer, BufferKind, Call, Pointer, Segment
from micro.ir.program import Parameter, Phase, Placement, Plan, Program, Region
from micro.ir.row_loops import RowLoop
from micro.kernels.interpreter import LOOP_OPCODE, ROW_LOOP_OPCODE, AddressSpace, EntryIndex, Routine, RowLoopIndex
from micro.kernels.primitives import OVERREAD_BYTES, to_bits
from micro.planner.layout import LOOP_ROW_BYTES, Layout
from micro.planner.liveness import Block
from micro.planner.loops import Loop

COPY_IN = (Segment.INPUT, Segment.SAMPLE, Segment.TARGET)
UPDATE = (Segment.BEGIN_UPDATE, Segment.UPDATE, Segment.RESET)
TRAIN = (Segment.TRAIN, Segment.AWAIT_FULL, *UPDATE)
ROUTINES = {
    Routine.FEED: (*COPY_IN, Segment.CHECK_OUTLIER, *TRAIN),
    Routine.FLUSH: (Segment.AWAIT_ANY, *UPDATE),
    Routine.PREDICT: (Segment.INPUT, Segment.SAMPLE, Segment.INFER, Segment.OUTPUT),
    Routine.EVALUATE: (*COPY_IN, Segment.INFER, Segment.EVALUATE),
    Routine.RESET: (Segment.RESET,),
    Routine.FULL_RESET: (Segment.RESET, Segment.FULL_RESET),
    Routine.STORE_SAMPLE: (*COPY_IN, Segment.WRITE_STORE),
    Routine.REPLAY: (Segment.READ_STORE, *TRAIN),
    Routine.CLEAR_STORE: (Segment.CLEAR_STORE,),
    Routine.ACCUMULATE: (Segment.REQUIRE_GRADIENTS, *COPY_IN, Segment.CHECK_OUTLIER, Segment.TRAIN),
    Routine.BEGIN_UPDATE: (Segment.REQUIRE_GRADIENTS, Segment.AWAIT_ANY, Segment.BEGIN_UPDATE),
}
REPLAY_FROM_INPUT = (Segment.READ_STORED_INPUT, Segment.SAMPLE, *ROUTINES[Routine.REPLAY])


class Assembler:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        limits.ARENA_BYTES.check(layout.arena_bytes)
        offsets = layout.offsets.items()
        self.addresses = {buffer: start + inner for block, start in offsets for buffer, inner in block.members.items()}
        referenced = {a.buffer: None for call in layout.calls for a in call.arguments if type(a) is Pointer}
        constants = [buffer for buffer in referenced if buffer.space == AddressSpace.FLASH]
        constants.sort(key=lambda buffer: buffer.size % CACHE_LINE > 0)
        self.addresses |= zip(constants, accumulate((buffer.footprint for buffer in constants), initial=0))
        self.flash = b"".join(buffer.content.ljust(buffer.footprint, b"\0") for buffer in constants)
        self.flash += bytes(OVERREAD_BYTES if constants else 0)
        limits.ARENA_BYTES.check(len(self.flash))

    def encode_pointer(self, pointer: Pointer) -> int:
        return (self.addresses.get(pointer.buffer, 0) + pointer.offset) << 2 | pointer.buffer.space

    def encode_calls(self, calls: list[Call]) -> list[int]:
        words = []
        for contract, arguments in calls:
            words.append(contract.header)
            words += map(self.encode_argument, contract.parameters.values(), arguments, strict=True)
        return words

    def encode_argument(self, kind: str, argument: Argument) -> int:
        if isinstance(argument, Pointer):
            return self.encode_pointer(argument)
        return to_bits(argument) if kind == "float" else int(argument)

    def encode_loop(self, loop: Loop) -> list[int]:
        assert self.layout.loop_row
        starts = (loop.first + iteration * loop.period for iteration in range(3))
        first, second, third = (np.array(self.encode_calls(self.layout.calls[k : k + loop.period])) for k in starts)
        changes = (second - first) << 1 | ((third == first) & (second != first))
        row = self.encode_pointer(Pointer(self.layout.loop_row))
        return [LOOP_OPCODE, loop.trip_count, len(first), row, *first, *changes]

    def encode_row_loop(self, loop: RowLoop) -> list[int]:
        assert self.layout.loop_row
        words: list[int] = []
        for call, iterations, moving in loop.body:
            row, strides = self.encode_calls([call]), dict(moving)
            for index, argument in enumerate(call.arguments):
                if isinstance(argument, Pointer) and argument.buffer.space == AddressSpace.SAMPLE and argument.offset:
                    strides[index] = argument.offset // (iterations.start - loop.blocks.first_iteration)
                    row[1 + index] = self.encode_pointer(Pointer(argument.buffer))
            pairs = [word for index, stride in strides.items() for word in (1 + index, stride << 2)]
            words += [iterations.start, iterations[-1], iterations.step, EntryIndex.COUNT + len(pairs), *pairs, *row]
        scratch, counter = (
            self.encode_pointer(Pointer(self.layout.loop_row, offset)) for offset in (0, LOOP_ROW_BYTES)
        )
        header = [ROW_LOOP_OPCODE, loop.iteration_count, RowLoopIndex.COUNT + len(words), scratch, *loop.blocks]
        return [*header, counter if loop.blocks.block_rows else 0, *words]

    def encode_segment(self, start: int, stop: int) -> list[int]:
        words: list[int] = []
        for time, row_loop in sorted(item for item in self.layout.row_loops.items() if start <= item[0] < stop):
            words += self.encode_calls(self.layout.calls[start:time]) + self.encode_row_loop(row_loop)
            start = time + len(row_loop.calls)
        for loop in (loop for loop in self.layout.loops if start <= loop.first < stop):
            words += self.encode_calls(self.layout.calls[start : loop.first]) + self.encode_loop(loop)
            start = loop.first + loop.period * loop.trip_count
        return words + self.encode_calls(self.layout.calls[start:stop])

    def encode_table(self) -> Array:
        words, extents = [0] * Routine.COUNT, {}
        for segment, bounds in self.layout.bounds.items():
            start = len(words)
            words += self.encode_segment(*bounds)
            extents[segment] = (start, len(words)) if len(words) > start else ()
        replay = {Routine.REPLAY: REPLAY_FROM_INPUT} if extents[Segment.READ_STORED_INPUT] else {}
        for routine, segments in (ROUTINES | replay).items():
            words[routine] = len(words)
            is_possible = all(segment in extents for segment in segments)
            words += [word for segment in segments if is_possible for word in extents[segment]] + [0]
        return np.array(words, np.int32)

    def describe_block(self, block: Block, offset: int) -> Placement:
        lead = block.lead
        name, *others = dict.fromkeys(member.name for member in block.members)
        return Placement(name, offset, block.size, block.first, block.last, lead.kind, lead.layer, (*others,))

    def find_phases(self) -> tuple[Phase, ...]:
        """Each starts at its first call, so a recomputed call stays in the phase around it."""
        starts: dict[str, int] = {}
        groups = [group for segment in self.layout.lowered.segments.values() for group in segment]
        for group, time in zip(groups, accumulate((len(group.calls) for group in groups), initial=0)):
            if group.phase:
                starts.setdefault(group.phase, time if starts else 0)
        edges = pairwise([*starts.values(), self.layout.bounds.get(Segment.RESET, (len(self.layout.calls),))[0]])
        return tuple(Phase(name, first, stop - 1) for name, (first, stop) in zip(starts, edges))

    def list_parameters(self) -> tuple[Parameter, ...]:
        parameters, lowered = [], self.layout.lowered
        for value, (weights, buffer, variables) in lowered.persistent.parameters.items():
            assert value.tensor is not None
            offset, *others = (self.addresses[b] for b in (buffer, *variables))
            gradient = self.addresses[lowered.gradient_buffers[value]] if value in lowered.gradient_buffers else None
            offsets = offset, (*others,), gradient
            parameters.append(Parameter(buffer.name, buffer.layer, value.tensor, weights.layout, *offsets))
        return tuple(parameters)

    def get_region(self, buffer: Buffer) -> Region:
        return Region(self.addresses[buffer], buffer.footprint)


def assemble(layout: Layout) -> Program:
    assembler, lowered, persistent = Assembler(layout), layout.lowered, layout.lowered.persistent
    table = assembler.encode_table()
    buffers = [assembler.describe_block(*item) for item in layout.offsets.items()]
    buffers.sort(key=lambda buffer: (buffer.offset, buffer.first))
    plan = Plan(
        arena_bytes=layout.arena_bytes,
        parameter_bytes=sum(buffer.size for buffer in buffers if buffer.kind == BufferKind.WEIGHTS),
        optimizer_bytes=sum(buffer.size for buffer in buffers if buffer.kind == BufferKind.OPTIMIZER),
        lower_bound_bytes=layout.lower_bound,
        table_bytes=table.nbytes,
        constant_bytes=len(assembler.flash),
        multiply_adds=lowered.multiply_adds,
        recomputed_multiply_adds=lowered.multiply_adds - (lowered.original or lowered).multiply_adds,
        buffers=tuple(buffers),
        layers=lowered.layers,
        segments=layout.bounds,
        phases=assembler.find_phases(),
    )
    return Program(
        table=table,
        flash=assembler.flash,
        plan=plan,
        model=lowered.model,
        info=lowered.info,
        optimizer=persistent.optimizer,
        stores_gradients=lowered.stores_gradients,
        **lowered.fields._asdict(),
        parameters=assembler.list_parameters(),
        state=assembler.addresses[persistent.state],
        counters=assembler.addresses[persistent.counters],
        regions={name: assembler.get_region(buffer) for name, buffer in persistent.regions.items()},
        watched=tuple(persistent.observed_tensors),
        integer_state=lowered.integer_state,
        calls=layout.calls,
        has_loops=bool(layout.loops),
        addresses=assembler.addresses,
        has_row_loops=bool(layout.row_loops),
        input_rows=max((loop.blocks.block_rows for loop in layout.row_loops.values()), default=0),
    )
