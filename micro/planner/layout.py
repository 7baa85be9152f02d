"""One candidate for a program: its calls in order, and the blocks of arena that they need."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise

from micro.ir.calls import WORD, Buffer, BufferKind, Call, Lifetime, Segment, list_calls
from micro.ir.lowered_program import LoweredProgram
from micro.ir.row_loops import RowLoop
from micro.kernels.contracts import ENTRY_POINTS
from micro.planner import liveness
from micro.planner.liveness import Block, Blocks, compute_live_bytes, list_blocks
from micro.planner.loops import Loop, find_loops
from micro.planner.packing import MAX_PLACEMENTS, pack_blocks

MAX_ROW_WIDTH = max(contract.word_count for contract in ENTRY_POINTS.values() if not contract.is_integer_training)
LOOP_ROW_BYTES = MAX_ROW_WIDTH * WORD
MAX_UNROLLED_SLICE_BYTES = 2048  # of table; for less, loops are not worth their row in the arena and their code
LONG_RECURRENCE_STEPS = 6000  # call groups in the training segment; a time step has from 8 (SimpleRNN) to 52 (LSTM)


@dataclass(frozen=True, eq=False)
class Layout:
    lowered: LoweredProgram
    calls: list[Call]
    bounds: dict[Segment, tuple[int, int]]  # the first call of each segment, and the first after it
    blocks: Blocks
    loops: list[Loop] = field(default_factory=list)
    loop_row: Buffer | None = None  # where the interpreter builds each call of a loop
    unpacked_bytes: int = 0  # with no loops, and no addresses shared by lifetime
    max_placements: int = MAX_PLACEMENTS  # the work limit of packing

    @property
    def is_long_recurrence(self) -> bool:
        """Whether it is too long to search for recomputation, or to plan again for a report."""
        return bool(self.loops) and len(self.lowered.training) > LONG_RECURRENCE_STEPS

    @cached_property
    def row_loops(self) -> dict[int, RowLoop]:
        """By the time of their first call. Only the frozen prefix has any."""
        loops: dict[int, RowLoop] = {}
        for segment in self.bounds.keys() & {Segment.ROWS, Segment.SAMPLE}:
            groups = self.lowered.segments[segment]
            times = accumulate((len(group.calls) for group in groups), initial=self.bounds[segment][0])
            loops |= {time: group for time, group in zip(times, groups) if isinstance(group, RowLoop)}
        return loops

    @cached_property
    def lower_bound(self) -> int:
        return int(compute_live_bytes(list_blocks(self.blocks)).max())

    @cached_property
    def permanent_bytes(self) -> int:
        return sum(block.size for block in list_blocks(self.blocks) if not block.lead.is_temporary)

    @cached_property
    def offsets(self) -> dict[Block, int]:
        """Computed on demand, since `lower_bound` rules out most candidates."""
        return pack_blocks(list_blocks(self.blocks), self.lowered.optimizations.packing, self.max_placements)

    @cached_property
    def arena_bytes(self) -> int:
        return max(offset + block.size for block, offset in self.offsets.items())


def analyze_liveness(lowered: LoweredProgram) -> Layout:
    parts = [list_calls(groups) for groups in lowered.segments.values()]
    calls = [call for part in parts for call in part]
    bounds = dict(zip(lowered.segments, pairwise(accumulate(map(len, parts), initial=0))))
    return Layout(lowered, calls, bounds, liveness.find_lifetimes(calls, lowered.persistent.list_buffers()))


def alias_buffers(layout: Layout) -> Layout:
    is_enabled = layout.lowered.optimizations.aliases
    blocks = liveness.overwrite_dead_inputs(layout.calls, layout.blocks) if is_enabled else layout.blocks
    return replace(layout, blocks=blocks, unpacked_bytes=sum(block.size for block in list_blocks(blocks)))


def reroll_loops(layout: Layout) -> Layout:
    """Recurrences and slices gain from loops, whose iterations must share memory. The state stays last in the arena."""
    lowered, blocks, loops, row = layout.lowered, dict(layout.blocks), [], None
    sliced = (Segment.INFER, lowered.training_segment) if lowered.slice_table_bytes > MAX_UNROLLED_SLICE_BYTES else ()
    ranges = [bounds for segment, bounds in layout.bounds.items() if lowered.is_recurrent or segment in sliced]
    if ranges and lowered.optimizations.packing:
        blocks = liveness.copy_blocks(blocks)
        streamed_end = max((time + len(loop.calls) for time, loop in layout.row_loops.items()), default=0)
        bounds = [(max(start, streamed_end), stop) for start, stop in ranges]
        loops = find_loops(layout.calls, bounds, blocks, lowered.pinned)
    if loops or layout.row_loops:
        size = LOOP_ROW_BYTES + WORD * lowered.prefix.is_pushed  # The last word then counts the rows received.
        row = Buffer("loop row", BufferKind.STATE, size, lifetime=Lifetime.ALWAYS)
        blocks[row] = Block(row.footprint, 0, len(layout.calls) - 1, {row: 0})
    for last in (lowered.persistent.state, lowered.persistent.counters):
        blocks[last] = blocks.pop(last)
    return replace(layout, blocks=blocks, loops=loops, loop_row=row)
