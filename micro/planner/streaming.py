"""Adds row streaming to the candidates for a budget.

Streaming changes only the frozen prefix, and recomputation only the training segment. So recomputation is searched
with the smallest prefix, and the result then gets the fastest prefix that still fits.
"""

from dataclasses import replace
from functools import cached_property

from micro.ir.calls import Lifetime, Segment
from micro.ir.lowered_program import LoweredProgram
from micro.planner.budget import LayOut, PlanCandidates, fits_budget
from micro.planner.layout import LOOP_ROW_BYTES, Layout
from micro.planner.liveness import compute_live_bytes, list_blocks
from micro.planner.packing import MAX_PLACEMENTS

LIMITS_TRIED = 3  # for the prefix, since packing can need more than its estimate
QUICK_PLACEMENTS = 600  # A prefix that packs poorly can stream more instead, which is found sooner.
TIGHT_FRACTION = 0.9  # of the budget; above it, the rest of the program needs the best packing


def count_reserved_bytes(layout: Layout) -> int:
    """What the arena holds during the prefix, beside the prefix's own buffers."""
    blocks = (block for block in list_blocks(layout.blocks) if block.lead is not layout.loop_row)
    return sum(block.size for block in blocks if block.lead.lifetime != Lifetime.CALL)


def measure_suffix_bytes(layout: Layout) -> int:
    """The peak of live bytes after the prefix."""
    return int(compute_live_bytes(list_blocks(layout.blocks))[layout.bounds[Segment.SAMPLE][1] :].max(initial=0))


class StreamingCandidates(PlanCandidates):
    def __init__(self, programs: list[LoweredProgram], lay_out: LayOut) -> None:
        self.is_pushed = programs[0].prefix.is_pushed
        self.variants: dict[tuple[object, ...], Layout] = {}
        super().__init__([limit_prefix(lowered, 0) if self.is_pushed else lowered for lowered in programs], lay_out)
        if self.is_pushed:  # The purpose of pushing rows is a small arena, so the default has the smallest prefix.
            self.default = self.fit_prefix(self.default, self.default.arena_bytes) or self.default

    @cached_property
    def streamed(self) -> PlanCandidates:
        """The same programs, each with its smallest prefix."""
        return PlanCandidates([limit_prefix(layout.lowered, 0) for layout in self.baseline], self.lay_out)

    def needs_streaming(self, budget: int) -> bool:
        """Whether some unstreamed prefix exceeds `budget`, and streaming would make it smaller."""
        return not self.is_pushed and any(
            (prefix := layout.lowered.prefix).unstreamed_bytes + count_reserved_bytes(layout) > budget
            and prefix.min_bytes + LOOP_ROW_BYTES < prefix.unstreamed_bytes
            for layout in self.baseline
        )

    def fit_prefix(self, layout: Layout, budget: int, max_placements: int = MAX_PLACEMENTS) -> Layout | None:
        """Returns `layout` with the fastest prefix that fits `budget`, if it finds one."""
        prefix, room = layout.lowered.prefix, budget - count_reserved_bytes(layout)
        limit = room if room >= prefix.unstreamed_bytes and not self.is_pushed else room - LOOP_ROW_BYTES
        for attempt in range(LIMITS_TRIED):
            if limit < prefix.unstreamed_bytes and limit < prefix.min_bytes:
                break
            lowered = limit_prefix(layout.lowered, limit)
            key = (layout, max_placements, *lowered.segments.get(Segment.ROWS, ()), *lowered.segments[Segment.SAMPLE])
            if key not in self.variants:
                is_same = lowered.segments == layout.lowered.segments
                self.variants[key] = (
                    layout if is_same else replace(self.lay_out(lowered), max_placements=max_placements)
                )
            if fits_budget(variant := self.variants[key], budget):
                return variant
            limit = min(limit, prefix.unstreamed_bytes) - (variant.arena_bytes - budget << attempt)
        return None

    def find_smallest(self) -> Layout:
        is_streamed = self.needs_streaming(self.floor)
        layout = self.streamed.smallest if is_streamed else super().find_smallest()
        if not (is_streamed or self.is_pushed):
            return layout
        return self.fit_prefix(layout, layout.arena_bytes) or layout

    def find_plan(self, budget: int) -> Layout | None:
        if self.is_pushed:
            plan = super().find_plan(budget)
            return plan and (self.fit_prefix(plan, budget) or plan)
        if not self.needs_streaming(budget) or any(fits_budget(layout, budget) for layout in self.baseline):
            return super().find_plan(budget) or self.search_streamed(budget)
        for layout in self.baseline:
            suffix_bytes = measure_suffix_bytes(layout)
            max_placements = MAX_PLACEMENTS if suffix_bytes > TIGHT_FRACTION * budget else QUICK_PLACEMENTS
            if suffix_bytes <= budget and (plan := self.fit_prefix(layout, budget, max_placements)):
                return plan
        return self.search_streamed(budget)

    def search_streamed(self, budget: int) -> Layout | None:
        if budget < self.floor or not self.needs_streaming(self.floor):
            return None
        if layout := self.streamed.find_plan(budget):
            return self.fit_prefix(layout, budget) or layout
        return self.smallest if self.smallest.arena_bytes <= budget else None  # It may need no loop row.

    def list_budgets(self) -> set[int]:
        if not self.needs_streaming(self.floor):
            return {self.smallest.arena_bytes, *super().list_budgets()}
        return {self.smallest.arena_bytes, *self.streamed.list_budgets()}


def limit_prefix(lowered: LoweredProgram, limit: int) -> LoweredProgram:
    changed = lowered.segments | lowered.prefix.build_segments(limit)
    return replace(lowered, segments={segment: changed[segment] for segment in Segment if segment in changed})
