"""Fits a backward pass under a memory limit by dropping forward results and computing them again when needed.

This is a beam search over which results are resident, a step at a time. On small networks the beam holds nearly every
choice, so the added work is the least possible or close to it. On large ones it narrows to the single choice that a
heuristic ranks first, which keeps the time bounded, and it gives up rather than let the table grow without limit.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from micro.ir.calls import Buffer, CallGroup, Lifetime

SEARCH_WORK = 64_000  # the beam's width, times the steps, times the results
MAX_EVICTION_CHOICES = 12  # tried at each eviction
# Above this candidate count, also evict 1/BULK_EVICTION_DIVISOR of them to amortize the sort.
BULK_EVICTION_THRESHOLD, BULK_EVICTION_DIVISOR = 32, 8
GROWTH, GROWTH_ALLOWANCE = 4, 2000  # at most this many extra steps for each original one, and this many more

History = tuple[int, "History"] | None  # the steps run so far, latest first


class State(NamedTuple):
    resident: frozenset[int]  # results, by number
    size: int
    cost: int
    length: int
    history: History


class Recomputer:
    def __init__(self, groups: list[CallGroup], live_out: set[Buffer]) -> None:
        """`live_out` are the buffers that later segments still need."""
        self.groups = groups
        uses: dict[Buffer, list[int]] = {}
        for time, group in enumerate(groups):
            for buffer in group.buffers:
                uses.setdefault(buffer, []).append(time)
        self.results = [b for b, (t, *_) in uses.items() if groups[t].is_pure and b in groups[t].written]
        self.width = max(1, SEARCH_WORK // (len(groups) * len(self.results)))
        number = {buffer: n for n, buffer in enumerate(self.results)}
        self.sizes = [buffer.footprint for buffer in self.results]
        self.uses = [uses[buffer] for buffer in self.results]
        self.producer = [times[0] for times in self.uses]
        operands = [[number[buffer] for buffer in group.buffers if buffer in number] for group in groups]
        self.outputs = [[n for n in results if self.producer[n] == time] for time, results in enumerate(operands)]
        self.inputs = [[n for n in results if self.producer[n] != time] for time, results in enumerate(operands)]
        # Moving bytes counts too, so that a step with no multiply-adds is not free.
        output_bytes = (sum(self.sizes[n] for n in produced) for produced in self.outputs)
        self.costs = [group.multiply_adds + size // 16 for group, size in zip(groups, output_bytes)]
        self.cost_before = [0, *accumulate(cost * group.is_pure for cost, group in zip(self.costs, groups))]
        self.last_use = self.find_last_uses(uses, number)
        self.find_fixed_bytes(uses, number, live_out)
        pairs = [[pair for call in group.calls for pair in call.find_overwritable_pairs()] for group in groups]
        overwritten = [[old for new, old in results if uses[new][0] == time] for time, results in enumerate(pairs)]
        self.overwrites = [[number[old] for old in results if old in number] for results in overwritten]
        for time, results in enumerate(overwritten):
            if dead := [
                old for old in results if old not in number and uses[old][-1] == time and not groups[time].is_pure
            ]:
                self.fixed_during[time] -= dead[0].footprint
                self.overwrites[time] = []

    def find_last_uses(self, uses: dict[Buffer, list[int]], number: dict[Buffer, int]) -> dict[Buffer, int]:
        """The last time at which each buffer can be used, directly or to recompute something else."""
        last_use = {buffer: times[-1] for buffer, times in uses.items()}
        for time in reversed(range(len(self.groups))):
            until = max((last_use[self.results[n]] for n in self.outputs[time]), default=time)
            for buffer in self.groups[time].buffers:
                if buffer not in number or self.producer[number[buffer]] != time:
                    last_use[buffer] = max(last_use[buffer], until)
        return last_use

    def find_fixed_bytes(self, uses: dict[Buffer, list[int]], number: dict[Buffer, int], live_out: set[Buffer]) -> None:
        """Counts what cannot be evicted, before each step and during it: gradients, and the inputs."""
        before, during = [0] * (len(self.groups) + 1), [0] * (len(self.groups) + 1)
        for buffer, (first, *_) in uses.items():
            if buffer not in number:
                is_new = buffer.lifetime == Lifetime.CALL and buffer in self.groups[first].written
                last = len(self.groups) - 1 if buffer in live_out else self.last_use[buffer]
                for changes, start in ((before, first + 1), (during, first)):
                    changes[start if is_new else 0] += buffer.footprint
                    changes[last + 1] -= buffer.footprint
        self.fixed_before, self.fixed_during = list(accumulate(before)), list(accumulate(during))

    def count_operand_bytes(self, group: int) -> int:
        overwritten = max((self.sizes[n] for n in self.overwrites[group]), default=0)
        return sum(self.sizes[n] for n in self.inputs[group] + self.outputs[group]) - overwritten

    def compute_floor(self) -> int:
        """Returns a lower bound for any schedule."""
        return max(self.fixed_during[time] + self.count_operand_bytes(time) for time in range(len(self.groups)))

    def compute_ceiling(self) -> int:
        """Returns the peak with no eviction."""
        changes = [0] * (len(self.groups) + 1)
        for size, times in zip(self.sizes, self.uses):
            changes[times[0]] += size
            changes[times[-1] + 1] -= size
        return max(map(sum, zip(accumulate(changes), self.fixed_during)))

    def find_schedule(self, limit: int) -> History:
        beam = [State(frozenset(), 0, 0, 0, None)]
        max_length = (1 + GROWTH) * len(self.groups) + GROWTH_ALLOWANCE
        for time in range(len(self.groups)):
            following = [after for state in beam for after in self.advance(state, time, limit)]
            beam = self.prune_beam([state for state in following if state.length <= max_length], time)
            if not beam:
                return None
        return min(beam, key=lambda state: state.cost).history

    def prune_beam(self, states: list[State], time: int) -> list[State]:
        """Each resident result that is needed later is worth at least what it cost."""
        if len(states) < 2:
            return states

        def estimate_cost(state: State) -> int:
            return state.cost - sum(self.costs[self.producer[n]] for n in state.resident if self.uses[n][-1] > time)

        cheapest: dict[frozenset[int], State] = {}
        for state in sorted(states, key=estimate_cost):
            cheapest.setdefault(state.resident, state)
        return list(cheapest.values())[: self.width]

    def advance(self, state: State, time: int, limit: int) -> list[State]:
        """Returns the states after one original group and the groups that recompute its inputs."""
        missing, pending = [n for n in self.inputs[time] if n not in state.resident], {time}
        while missing:
            if (producer := self.producer[missing.pop()]) not in pending:
                pending.add(producer)
                missing += (n for n in self.inputs[producer] if n not in state.resident)
        order = sorted(pending)
        last_need = {n: group for group in order for n in self.inputs[group]}
        states = [state]
        for group in order:
            available_bytes = limit - (self.fixed_during if group == time else self.fixed_before)[time]
            states = [new for old in states for new in self.run_group(old, group, time, available_bytes, last_need)]
            states = self.prune_beam(states, time)
        return states

    def run_group(
        self, state: State, group: int, time: int, available_bytes: int, last_need: dict[int, int]
    ) -> list[State]:
        produced = [n for n in self.outputs[group] if n not in state.resident]
        excess = state.size + sum(self.sizes[n] for n in self.outputs[group]) - available_bytes
        results = []
        for dropped in self.list_evictions(state.resident, excess, group, time, last_need):
            consumed = (n for n in (*self.inputs[group], *produced) if last_need.get(n, -1) <= group)
            freed_results = {*dropped, *(n for n in consumed if self.last_use[self.results[n]] <= time)}
            size = state.size + sum(self.sizes[n] for n in produced) - sum(self.sizes[n] for n in freed_results)
            resident = state.resident.union(produced).difference(freed_results)
            cost = state.cost + self.costs[group]
            results.append(State(resident, size, cost, state.length + 1, (group, state.history)))
        return results

    def list_evictions(
        self, resident: frozenset[int], excess: int, group: int, time: int, last_need: dict[int, int]
    ) -> list[list[int]]:
        """Sets of results whose dropping frees `excess` bytes. An input that the step can overwrite counts as one."""
        if excess <= 0:
            return [[]]
        overwritable = [n for n in self.overwrites[group] if last_need.get(n) == group][:1]
        ordered = sorted(resident)
        edges = [0, *(self.producer[n] + 1 for n in ordered), time + 1]
        eviction_costs = []
        for k, n in enumerate(ordered):
            if last_need.get(n, -1) < group or n in overwritable:
                # Dropping a result joins the spans on both sides of it, which must then be recomputed as one.
                span_cost = self.cost_before[edges[k + 2]] - self.cost_before[edges[k]]
                is_unused = self.last_use[self.results[n]] <= time
                distance = self.uses[n][-1] - time if self.uses[n][-1] > time else len(self.groups)
                eviction_costs.append((0 if is_unused else span_cost / (self.sizes[n] * distance), n))
        eviction_costs.sort()
        bulk_count = len(eviction_costs) // BULK_EVICTION_DIVISOR * (len(eviction_costs) > BULK_EVICTION_THRESHOLD)
        target_bytes = excess + sum(self.sizes[n] for _, n in eviction_costs[:bulk_count])
        unused = [n for eviction_cost, n in eviction_costs if not eviction_cost]
        others = [n for eviction_cost, n in eviction_costs if eviction_cost]
        choices = []
        for first in range(max(1, min(len(others), MAX_EVICTION_CHOICES, self.width))):
            chosen, freed = list(unused), sum(self.sizes[n] for n in unused)
            for n in others[first:] + others[:first]:
                if freed >= target_bytes:
                    break
                chosen.append(n)
                freed += self.sizes[n]
            if freed >= excess and chosen not in choices:
                choices.append(chosen)
        return choices

    def apply_schedule(self, history: History) -> list[CallGroup]:
        order = []
        while history:
            time, history = history
            order.append(time)
        return reorder_groups(self.groups, order[::-1], lambda time: [self.results[n] for n in self.outputs[time]])


def reorder_groups(
    groups: list[CallGroup], order: list[int], find_results: Callable[[int], list[Buffer]]
) -> list[CallGroup]:
    """Each rerun writes new buffers, so that every buffer still has one contiguous lifetime."""
    reordered, done, copies = [], set[int](), dict[Buffer, Buffer]()
    for time in order:
        if time in done:
            copies.update({buffer: replace(buffer, name=f"{buffer.name}, recomputed") for buffer in find_results(time)})
        done.add(time)
        reordered.append(groups[time].replace_buffers(copies))
    return remove_dead_groups(reordered)


def remove_dead_groups(groups: list[CallGroup]) -> list[CallGroup]:
    needed: set[Buffer] = set()
    kept = []
    for group in reversed(groups):
        if not group.is_pure or not needed.isdisjoint(group.written):
            needed.update(group.buffers)
            kept.append(group)
    return kept[::-1]
