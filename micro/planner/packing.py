"""Gives each block an offset in the arena.

Blocks go one at a time to the lowest offset that is free throughout their lifetime. Some order always gives the best
packing, but finding it is NP-hard. So a few natural orders are tried, then seeded changes to the best, until the
lower bound is met or a fixed amount of work is spent. The result is reproducible, and not always optimal.
"""

import random
from collections.abc import Callable
from itertools import accumulate

import numpy as np

from micro.graph.model import Array
from micro.ir.calls import CACHE_LINE, WORD
from micro.planner.liveness import Block, compute_live_bytes

MIN_ALIGNED_BYTES = 1024  # bytes; smaller blocks are not worth a gap
MAX_PLACEMENTS = 12_000  # the work limit of one search

ORDERS: tuple[Callable[[Block], tuple[int, ...]], ...] = (
    lambda block: (-block.size, block.first - block.last),
    lambda block: (block.first - block.last, -block.size),
    lambda block: (block.size % CACHE_LINE > 0, -block.last, block.first),
    lambda block: (-block.size * (block.last - block.first + 1),),
)


class Packer:
    def __init__(self, blocks: list[Block]) -> None:
        self.blocks = blocks
        self.sizes, self.firsts, self.lasts = np.array([(b.size, b.first, b.last) for b in blocks], np.int64).T
        self.lower_bound = int(compute_live_bytes(blocks).max())

    def pack_first_fit(self, order: list[int], alignment: int) -> Array:
        sizes, firsts, lasts = self.sizes[order], self.firsts[order], self.lasts[order]
        starts = np.zeros(len(order), np.int64)
        for k, size in enumerate(sizes.tolist()):
            others = np.flatnonzero((firsts[:k] <= lasts[k]) & (lasts[:k] >= firsts[k]))
            if others.size:
                others = others[starts[others].argsort()]
                unit = alignment if size >= MIN_ALIGNED_BYTES else WORD
                free = -(-np.maximum.accumulate(starts[others] + sizes[others]) // unit) * unit
                if starts[others[0]] < size:
                    gaps = np.flatnonzero(starts[others[1:]] - free[:-1] >= size)
                    starts[k] = free[gaps[0] if gaps.size else -1]
        return starts[np.argsort(order)]

    def compute_arena_size(self, offsets: Array) -> int:
        return int((offsets + self.sizes).max())

    def search_orders(self, alignment: int, goal: int, attempts: int) -> Array:
        best: tuple[int, list[int], Array] | None = None
        generator = random.Random(0)
        for attempt in range(max(attempts, len(ORDERS))):
            if best is None or attempt < len(ORDERS):
                order = sorted(range(len(self.blocks)), key=lambda k: ORDERS[attempt](self.blocks[k]))
            else:
                order = self.perturb_order(best[1], best[2], generator)
            offsets = self.pack_first_fit(order, alignment)
            if best is None or self.compute_arena_size(offsets) <= best[0]:
                best = self.compute_arena_size(offsets), order, offsets
            if best[0] <= goal:
                break
        assert best is not None
        return best[2]

    def perturb_order(self, order: list[int], offsets: Array, generator: random.Random) -> list[int]:
        """Moves a block that exceeds the lower bound, or one that is live with it, earlier in the order."""
        order = list(order)
        for _ in range(generator.randint(1, 3)):
            k = generator.choice(np.flatnonzero(offsets + self.sizes > self.lower_bound).tolist())
            if generator.random() < 0.5:
                is_live = (self.firsts <= self.lasts[k]) & (self.lasts >= self.firsts[k])
                k = generator.choice(np.flatnonzero(is_live).tolist())
            position = order.index(k)
            order.insert(generator.randint(0, position), order.pop(position))
        return order

    def pack(self, max_placements: int) -> list[int]:
        alignment_budget = self.lower_bound // 512
        attempts = max_placements // len(self.blocks)
        aligned = self.search_orders(CACHE_LINE, self.lower_bound + alignment_budget, attempts // 8)
        if self.compute_arena_size(aligned) > self.lower_bound + alignment_budget:
            tight = self.search_orders(WORD, self.lower_bound + alignment_budget, attempts)
            aligned = min(aligned, tight, key=self.compute_arena_size)
        return [int(offset) for offset in aligned]


def pack_blocks(blocks: list[Block], packed: bool, max_placements: int = MAX_PLACEMENTS) -> dict[Block, int]:
    """Permanent blocks of whole cache lines go first, so that they and the temporary ones start aligned at no cost.

    The other permanent ones go last. They end with the state, which no kernel reads by lanes, so it also serves as
    the padding that a read past the end of any other block needs.
    """
    temporary = [block for block in blocks if block.lead.is_temporary]
    permanent = [block for block in blocks if not block.lead.is_temporary]
    below = [block for block in permanent if block.size % CACHE_LINE == 0]
    above = [block for block in permanent if block.size % CACHE_LINE]
    offsets = stack_blocks(below, 0)
    base = sum(block.size for block in below)
    if packed:
        offsets |= {block: base + offset for block, offset in zip(temporary, Packer(temporary).pack(max_placements))}
    else:
        offsets |= stack_blocks(temporary, base)
    return offsets | stack_blocks(above, max(offset + block.size for block, offset in offsets.items()))


def stack_blocks(blocks: list[Block], base: int) -> dict[Block, int]:
    return dict(zip(blocks, accumulate((block.size for block in blocks), initial=base)))
