"""Computes buffer lifetimes, and aliases results with dead inputs."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from micro.graph.model import Array
from micro.ir.calls import Buffer, Call, Lifetime, Pointer
from micro.kernels.interpreter import AddressSpace


@dataclass(eq=False, slots=True)
class Block:
    """The unit of packing. Times are call indices, and `last` is inclusive."""

    size: int
    first: int
    last: int
    members: dict[Buffer, int] = field(default_factory=dict)  # with the offset of each in the block

    @property
    def lead(self) -> Buffer:
        return next(iter(self.members))

    def absorb(self, other: Block, offset: int, blocks: dict[Buffer, Block]) -> None:
        self.size = max(self.size, offset + other.size)
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)
        for buffer, inner in other.members.items():
            self.members[buffer], blocks[buffer] = offset + inner, self


Blocks = dict[Buffer, Block]


def find_lifetimes(calls: list[Call], permanent: Iterable[Buffer]) -> Blocks:
    end = len(calls) - 1
    blocks = {buffer: Block(buffer.footprint, 0, end, {buffer: 0}) for buffer in permanent}
    for time, call in enumerate(calls):
        for argument in call.arguments:
            if type(argument) is Pointer:
                buffer = argument.buffer
                if buffer in blocks:
                    blocks[buffer].last = time if buffer.is_temporary else end
                elif buffer.space == AddressSpace.ARENA:
                    first, last = time if buffer.lifetime == Lifetime.CALL else 0, time if buffer.is_temporary else end
                    blocks[buffer] = Block(buffer.footprint, first, last, {buffer: 0})
    return blocks


def overwrite_dead_inputs(calls: list[Call], blocks: Blocks) -> Blocks:
    """Lets a result overwrite an input that dies at its call. The oldest input goes first, so that a
    recurrent state keeps one address."""
    blocks = copy_blocks(blocks)
    for time in sorted({block.first for block in blocks.values()} & {block.last for block in blocks.values()}):
        pairs = [(blocks[new], blocks[old]) for new, old in calls[time].find_overwritable_pairs()]
        if pairs := [(new, old) for new, old in pairs if new.first == time == old.last and new is not old]:
            new, old = min(pairs, key=lambda pair: pair[1].first)
            old.absorb(new, 0, blocks)
    return blocks


def copy_blocks(blocks: Blocks) -> Blocks:
    copies = {block: Block(block.size, block.first, block.last, dict(block.members)) for block in list_blocks(blocks)}
    return {buffer: copies[block] for buffer, block in blocks.items()}


def list_blocks(blocks: Blocks) -> list[Block]:
    return list(dict.fromkeys(blocks.values()))


def compute_live_bytes(blocks: list[Block]) -> Array:
    """Returns the live bytes at each time. Their peak is a lower bound for any packing."""
    changes = np.zeros(max(block.last for block in blocks) + 2, np.int64)
    for block in blocks:
        changes[block.first] += block.size
        changes[block.last + 1] -= block.size
    return changes.cumsum()[:-1]
