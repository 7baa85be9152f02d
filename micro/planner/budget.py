"""Meets a RAM budget with the least recomputation that the search finds."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, cached_property

from micro.base.errors import MicroError, OMStatus
from micro.base.validation import parse_size
from micro.ir.calls import Buffer, CallGroup
from micro.ir.lowered_program import LoweredProgram
from micro.planner.intervals import IntervalRecomputer
from micro.planner.layout import Layout
from micro.planner.recomputation import Recomputer, reorder_groups

MAX_LIMIT_ATTEMPTS, MAX_LIMIT_ATTEMPTS_IF_LARGE = 8, 5
SWEEP_POINTS = 5
MAX_INTERVAL_ATTEMPTS, INTERVAL_MARGIN = 3, 50  # lengths, each aimed one part in this many below the budget
MAX_BATCHED_ARENA_RATIO = 1.25  # The memory that a whole batch may cost, since dense layers train twice as fast on it.
MAX_FAST_SEARCH_GROUPS = 600  # in a longer backward pass, each search takes seconds

Budget = int | str | None
type LayOut = Callable[[LoweredProgram], Layout]


class BudgetError(MicroError):
    def __init__(self, needed: int, available: int, message: str = "") -> None:
        message = message or f"training needs an arena of at least {needed:,} bytes, and the budget is {available:,}"
        super().__init__(message, OMStatus.OUT_OF_MEMORY)
        self.needed, self.available = needed, available


def rematerialize(lowered: LoweredProgram, groups: list[CallGroup], pinned: Iterable[Buffer] = ()) -> LoweredProgram:
    return replace(lowered.replace_training(groups), pinned=frozenset(pinned), original=lowered)


class RecomputationSearch:
    """Derives layouts with recomputation from `baseline`, which has none."""

    def __init__(self, baseline: Layout, lay_out: LayOut) -> None:
        self.baseline, self.lay_out = baseline, lay_out
        lowered = baseline.lowered
        later = list(lowered.segments.values())[list(lowered.segments).index(lowered.training_segment) + 1 :]
        live_out = {buffer for groups in later for group in groups for buffer in group.buffers}
        self.recomputer = Recomputer(lowered.training, live_out)
        self.floor, self.ceiling = self.recomputer.compute_floor(), self.recomputer.compute_ceiling()
        self.find_schedule = cache(self.recomputer.find_schedule)
        self.is_search_fast = len(baseline.lowered.training) <= MAX_FAST_SEARCH_GROUPS

    def lay_out_under_limit(self, limit: int) -> Layout | None:
        """`limit` counts only the buffers that the training segment mentions."""
        history = self.find_schedule(limit)
        if not history:
            return None
        return self.lay_out(rematerialize(self.baseline.lowered, self.recomputer.apply_schedule(history)))

    @cached_property
    def min_limit(self) -> int:
        low, high = self.floor, self.ceiling
        if self.find_schedule(low):
            return low
        for _ in range(MAX_LIMIT_ATTEMPTS if self.recomputer.width > 1 else MAX_LIMIT_ATTEMPTS_IF_LARGE):
            middle = max(low + 1, round((low * high) ** 0.5))
            low, high = (low, middle) if self.find_schedule(middle) else (middle, high)
        return high

    @cached_property
    def candidate_plans(self) -> list[Layout]:
        """Sweeps from `min_limit` to no limit. The search is heuristic, so one candidate can dominate the next.
        Every result is compared with all of them, which keeps the results for different budgets consistent."""
        low, candidates = self.min_limit, SWEEP_POINTS if self.is_search_fast else 1
        limits = (low + (self.ceiling - low) * index // candidates for index in range(candidates))
        layouts = map(self.lay_out_under_limit, limits)
        return [*filter(None, layouts), self.baseline]

    def search_for_budget(self, budget: int) -> Layout | None:
        limit = budget - self.baseline.permanent_bytes
        for attempt in range(MAX_LIMIT_ATTEMPTS):
            layout = self.lay_out_under_limit(limit) if limit >= self.floor else None
            if layout is None or fits_budget(layout, budget):
                return layout
            # Packing and loops can cost a little more than the search counts.
            limit -= ((layout.lower_bound if layout.lower_bound > budget else layout.arena_bytes) - budget) << attempt
        return None

    def list_fitting_plans(self, budget: int) -> list[Layout]:
        targeted = self.search_for_budget(budget)
        candidates = self.candidate_plans if self.is_search_fast or not targeted else []
        return [layout for layout in (targeted, *candidates) if layout and fits_budget(layout, budget)]


class IntervalSearch:
    """The layouts of a recurrence that is cut into intervals. The only choice is their length."""

    def __init__(self, baseline: Layout, lay_out: LayOut) -> None:
        self.baseline, self.lay_out = baseline, lay_out
        self.floor = max(buffer.footprint for buffer in baseline.blocks if buffer.is_temporary)

    @cached_property
    def recomputer(self) -> IntervalRecomputer:
        return IntervalRecomputer(self.baseline.lowered.training)

    def lay_out_intervals(self, length: int) -> Layout:
        order, kept = self.recomputer.schedule(length)
        groups = reorder_groups(self.baseline.lowered.training, order, self.recomputer.find_results)
        return self.lay_out(rematerialize(self.baseline.lowered, groups, kept))

    @cached_property
    def candidate_plans(self) -> list[Layout]:
        return [self.lay_out_intervals(self.recomputer.find_best_length()), self.baseline]

    def list_fitting_plans(self, budget: int) -> list[Layout]:
        if budget < self.baseline.permanent_bytes + self.floor:
            return []
        bytes_to_save = self.baseline.arena_bytes - budget + budget // INTERVAL_MARGIN
        for attempt in range(MAX_INTERVAL_ATTEMPTS):
            if not (length := self.recomputer.find_length(bytes_to_save)):
                break
            if fits_budget(layout := self.lay_out_intervals(length), budget):
                return [layout]
            bytes_to_save += (layout.arena_bytes - budget + budget // INTERVAL_MARGIN) << attempt
        return [layout for layout in self.candidate_plans if fits_budget(layout, budget)]


def fits_budget(layout: Layout, budget: int) -> bool:
    return layout.lower_bound <= budget and layout.arena_bytes <= budget  # The bound avoids most packing.


class PlanCandidates:
    """Selects a layout for a budget. `baseline` has one per batch mode, without recomputation, the faster first."""

    def __init__(self, programs: list[LoweredProgram], lay_out: LayOut) -> None:
        baseline = self.baseline = list(map(lay_out, programs))
        self.lay_out = lay_out
        self.lowest_peak_plan = min(baseline, key=lambda layout: layout.lower_bound)
        limit = MAX_BATCHED_ARENA_RATIO * self.lowest_peak_plan.lower_bound
        self.default = next(layout for layout in baseline if layout.lower_bound <= limit)

    @cached_property
    def searches(self) -> list[RecomputationSearch | IntervalSearch]:
        """A recurrence of medium length gets both kinds, since either can win."""
        short = [RecomputationSearch(each, self.lay_out) for each in self.baseline if not each.is_long_recurrence]
        large = (each for each in self.baseline if len(each.lowered.training) > MAX_FAST_SEARCH_GROUPS)
        return [
            *short,
            *(IntervalSearch(each, self.lay_out) for each in large if each.loops and each.lowered.is_recurrent),
        ]

    @cached_property
    def floor(self) -> int:
        """No arena is smaller, whatever it recomputes."""
        floors = {search.baseline: search.floor for search in reversed(self.searches)}  # The first is tighter.
        return min(baseline.permanent_bytes + floor for baseline, floor in floors.items())

    @cached_property
    def candidates(self) -> list[Layout]:
        layouts = (layout for search in self.searches for layout in search.candidate_plans)
        return sorted(layouts, key=lambda layout: layout.lower_bound)

    @cached_property
    def smallest(self) -> Layout:
        return self.find_smallest()

    def find_smallest(self) -> Layout:
        tied = (candidate for candidate in self.candidates if candidate.lower_bound <= self.candidates[0].arena_bytes)
        return min(tied, key=lambda layout: (layout.arena_bytes, layout.lowered.multiply_adds))

    def select_plan(self, ram: Budget) -> Layout:
        if ram is None or ram == "min":
            return self.smallest if ram else self.default
        if layout := self.find_plan(budget := parse_size(ram)):
            return layout
        raise BudgetError(self.smallest.arena_bytes, budget)

    def find_plan(self, budget: int) -> Layout | None:
        fitting = [layout for layout in self.baseline if fits_budget(layout, budget)][:1]
        fitting = fitting or [layout for search in self.searches for layout in search.list_fitting_plans(budget)]
        return min(fitting, key=lambda layout: layout.lowered.multiply_adds, default=None)

    def list_budgets(self) -> set[int]:
        return {candidate.arena_bytes for candidate in self.candidates}

    def compute_trade_offs(self) -> dict[int, int]:
        """Multiply-adds per sample by budget, from the smallest arena to the default one."""
        curve: dict[int, int] = {}
        for budget in sorted(self.list_budgets()):
            work = self.select_plan(budget).lowered.multiply_adds
            if all(work < more for more in curve.values()):
                curve[budget] = work
        return curve
