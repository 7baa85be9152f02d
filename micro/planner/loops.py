"""Rolls the calls of an unrolled recurrence back into loops, so that the table does not grow with the time steps.

A loop can advance a pointer by a fixed stride in each iteration, or alternate it between two addresses. So the blocks
that one operand uses in successive iterations form a chain, and each chain becomes one block: one slot if their
lifetimes are disjoint, two if only consecutive ones overlap, and otherwise an array.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice, pairwise
from typing import NamedTuple

from micro.ir.calls import Buffer, Call, Pointer
from micro.planner.liveness import Block, Blocks

MIN_TRIP_COUNT = 3  # a loop costs two copies of its body
MIN_LOOP_CALLS = 12
MAX_BODY_CALLS = 512
MAX_PERIOD_ATTEMPTS = 24


class Loop(NamedTuple):
    first: int  # call
    period: int
    trip_count: int


Links = dict[Block, Block]


class LoopReroller:
    def __init__(self, calls: list[Call], blocks: Blocks, pinned: set[Block]) -> None:
        self.blocks = blocks
        ids: dict[object, int] = {}
        self.signatures: list[int] = []  # what must be the same in every iteration
        self.pointers: list[tuple[Block | None, int]] = []  # of all pointers, call after call
        self.starts = [0]  # each call's index in `pointers`
        for contract, arguments in calls:
            signature: list[object] = [contract, *arguments]
            for index, argument in enumerate(arguments, 1):
                if type(argument) is Pointer:
                    buffer, offset = argument
                    block = blocks.get(buffer)
                    self.pointers.append((block, offset))
                    identity = block if block in pinned else buffer.footprint
                    signature[index] = identity if buffer.is_temporary else buffer
            self.signatures.append(ids.setdefault(tuple(signature), len(ids)))
            self.starts.append(len(self.pointers))
        self.successors: Links = {}
        self.predecessors: Links = {}

    def find_in_range(self, start: int, stop: int) -> list[Loop]:
        occurrences = defaultdict[int, list[int]](list)
        for time in reversed(range(start, stop)):
            occurrences[self.signatures[time]].append(time)
        loops, time = [], start
        while time < stop:
            upcoming = occurrences[self.signatures[time]]
            while upcoming and upcoming[-1] <= time:
                upcoming.pop()
            best, links = Loop(time, 1, 0), Links()
            for period in (occurrence - time for occurrence in islice(reversed(upcoming), MAX_PERIOD_ATTEMPTS)):
                if period > MAX_BODY_CALLS or (best.trip_count >= MIN_TRIP_COUNT and period % best.period == 0):
                    continue
                loop, required = self.find_longest_loop(time, period, stop)
                if loop.trip_count >= MIN_TRIP_COUNT and loop.trip_count * period > best.trip_count * best.period:
                    best, links = loop, required
            if best.trip_count * best.period >= MIN_LOOP_CALLS:
                loops.append(best)
                self.successors.update(links)
                self.predecessors.update({after: before for before, after in links.items()})
            time += best.trip_count * best.period if loops and loops[-1] is best else 1
        return loops

    def find_longest_loop(self, first: int, period: int, stop: int) -> tuple[Loop, Links]:
        body, trip_count = self.signatures[first : first + period], 1
        successors, predecessors, expected_deltas = Links(), Links(), None
        while (end := first + (trip_count + 1) * period) <= stop and self.signatures[end - period : end] == body:
            before, middle, after = self.starts[end - 2 * period : end + 1 : period]
            deltas: list[tuple[int, int]] = []  # for each pointer, its direction in the chain and its change of offset
            needed = []
            for (a, i), (b, j) in zip(self.pointers[before:middle], self.pointers[middle:after]):
                if a is b or not a or not b:
                    deltas.append((0, j - i))
                elif i != j:
                    return Loop(first, period, trip_count), successors
                else:
                    deltas.append((1 if a.first < b.first else -1, 0))
                    needed.append((a, b) if a.first < b.first else (b, a))
            if deltas != (expected_deltas or deltas):
                break
            if not self.add_links(needed, successors, predecessors):
                break
            expected_deltas, trip_count = deltas, trip_count + 1
        return Loop(first, period, trip_count), successors

    def add_links(self, pairs: list[tuple[Block, Block]], successors: Links, predecessors: Links) -> bool:
        """Adds the links, unless a block would then have two successors or two predecessors."""
        forward, backward = Links(), Links()
        for before, after in dict.fromkeys(pairs):
            successor = forward.setdefault(before, successors.get(before) or self.successors.get(before) or after)
            predecessor = backward.setdefault(after, predecessors.get(after) or self.predecessors.get(after) or before)
            if successor is not after or predecessor is not before or before.first == after.first:
                return False
        successors.update(forward)
        predecessors.update(backward)
        return True

    def merge_chains(self) -> None:
        for head in [block for block in self.successors if block not in self.predecessors]:
            chain = [head]
            while chain[-1] in self.successors:
                chain.append(self.successors[chain[-1]])
            size = head.size
            counts = (n for n in (1, 2) if all(have_disjoint_lifetimes(chain[k::n]) for k in range(n)))
            slot_count = next(counts, len(chain))
            for index, block in enumerate(chain[1:], 1):
                head.absorb(block, index % slot_count * size, self.blocks)


def have_disjoint_lifetimes(blocks: list[Block]) -> bool:
    return all(before.last < after.first for before, after in pairwise(blocks))


def find_loops(
    calls: list[Call], bounds: list[tuple[int, int]], blocks: Blocks, pinned: Iterable[Buffer]
) -> list[Loop]:
    """Finds loops within each range of calls, and merges the blocks that they iterate over."""
    reroller = LoopReroller(calls, blocks, {blocks[buffer] for buffer in pinned if buffer in blocks})
    loops = [loop for start, stop in bounds for loop in reroller.find_in_range(start, stop)]
    reroller.merge_chains()
    return loops
