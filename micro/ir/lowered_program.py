"""The call IR of a whole program: segments of kernel calls, over buffers that have no address yet."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from micro.graph.model import Model
from micro.graph.training import TrainingInfo
from micro.ir.calls import Buffer, CallGroup, MemoryOptimizations, Segment, Segments, count_table_bytes, list_calls
from micro.ir.integer_state import IntegerState
from micro.ir.network import Value
from micro.ir.persistent_buffers import PersistentBuffers
from micro.ir.program import Fields, LayerSummary


class PrefixVariants(Protocol):
    """The ways to lower the frozen prefix. Byte counts are estimates, of the prefix's temporary buffers."""

    is_pushed: bool  # the device takes the input in blocks of rows

    @property
    def unstreamed_bytes(self) -> int: ...

    @property
    def min_bytes(self) -> int: ...

    def build_segments(self, limit: int) -> Segments:
        """Returns the fastest variant that needs at most `limit` bytes, or else the smallest."""


@dataclass(frozen=True, eq=False)
class LoweredProgram:
    model: Model
    info: TrainingInfo
    optimizations: MemoryOptimizations
    layers: tuple[LayerSummary, ...]
    stores_gradients: bool
    fields: Fields
    persistent: PersistentBuffers
    segments: Segments
    training_segment: Segment  # the one with the backward pass
    rows: int  # samples in that pass
    gradient_buffers: dict[Value, Buffer]  # those that accumulate until the reset
    is_recurrent: bool
    prefix: PrefixVariants
    integer_state: IntegerState | None = None
    slice_table_bytes: int = 0  # that splitting calls into slices added to the table, before any loops
    pinned: frozenset[Buffer] = frozenset()  # buffers that no loop may iterate over
    original: LoweredProgram | None = None  # before any recomputation

    @property
    def training(self) -> list[CallGroup]:
        return self.segments[self.training_segment]

    def replace_training(self, groups: list[CallGroup]) -> LoweredProgram:
        return replace(self, segments=self.segments | {self.training_segment: groups})

    def replace_with_slices(self, segments: Segments) -> LoweredProgram:
        before, after = (
            sum(map(count_table_bytes, map(list_calls, each.values()))) for each in (self.segments, segments)
        )
        return replace(self, segments=segments, slice_table_bytes=self.slice_table_bytes + after - before)

    @cached_property
    def multiply_adds(self) -> int:
        """For each sample of a full batch."""
        segments = (Segment.ROWS, Segment.SAMPLE, Segment.TRAIN, Segment.UPDATE)
        *per_sample, update = (sum(group.multiply_adds for group in self.segments.get(each, [])) for each in segments)
        return sum(per_sample) + update // self.info.batch_size
