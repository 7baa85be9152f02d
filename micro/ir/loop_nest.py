"""Describes index arrays by strides, which is the only form that kernels can follow."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from micro.base import limits
from micro.graph.model import Array

memoize = lru_cache(maxsize=1024)  # Every time step of a recurrence has the same few nests.


class Dim(NamedTuple):
    length: int
    strides: tuple[int, ...]  # one for each operand


class LoopNest(NamedTuple):
    """A nest of loops that iterates over several operands together, outermost loop first."""

    starts: tuple[int, ...]
    dims: tuple[Dim, ...]

    @property
    @memoize
    def size(self) -> int:
        return math.prod(dim.length for dim in self.dims)

    @memoize
    def select(self, *operands: int) -> LoopNest:
        """Returns the nest over only these operands, in this order."""
        dims = tuple(Dim(length, tuple(strides[k] for k in operands)) for length, strides in self.dims)
        return LoopNest(tuple(self.starts[k] for k in operands), dims)

    @memoize
    def merged(self) -> LoopNest:
        """Returns the same iteration in as few loops as possible."""
        dims: list[Dim] = []
        for length, strides in self.dims:
            if dims and dims[-1].strides == tuple(length * stride for stride in strides):
                dims[-1] = Dim(dims[-1].length * length, strides)
            elif length > 1:
                dims.append(Dim(length, strides))
        return LoopNest(self.starts, tuple(dims))

    def split(self, operand: int) -> tuple[LoopNest, LoopNest]:
        """Splits into the loops in which `operand` has a nonzero stride, and the others, which start from zero."""
        moving = tuple(dim for dim in self.dims if dim.strides[operand])
        broadcast = tuple(dim for dim in self.dims if not dim.strides[operand])
        return LoopNest(self.starts, moving).merged(), LoopNest((0,) * len(self.starts), broadcast).merged()

    @memoize
    def is_flat(self) -> bool:
        dims = self.merged().dims
        return len(dims) <= 1 and all(set(dim.strides) == {1} for dim in dims)

    @memoize
    def repeats(self, operand: int) -> bool:
        return any(length > 1 and strides[operand] == 0 for length, strides in self.dims)

    @memoize
    def covers(self, operand: int, size: int) -> bool:
        """Whether the loops that move this operand visit each of its `size` elements exactly once."""
        reached = 1
        for stride, length in sorted((abs(dim.strides[operand]), dim.length) for dim in self.dims):
            if stride and length > 1:
                if stride != reached:
                    return False
                reached *= length
        return reached == size

    def indices(self, operand: int = 0) -> Array:
        offsets = np.array([self.starts[operand]])
        for length, strides in self.dims:
            offsets = (offsets[:, None] + np.arange(length) * strides[operand]).ravel()
        return offsets


def infer_loop_nests(*operands: Array) -> list[LoopNest]:
    """Returns nests that together visit every position of equally long index arrays. Affine indices give one."""
    nests: list[LoopNest] = []
    pending: list[tuple[Array, tuple[Dim, ...]]] = [(np.stack([indices.ravel() for indices in operands]), ())]
    while pending:
        limits.STRIDED_TERMS.check(len(nests) + len(pending))
        starts, inner = pending.pop()
        count = starts.shape[1]
        if count == 1:
            nests.append(LoopNest(tuple(starts[:, 0].tolist()), inner))
            continue
        steps = np.diff(starts)
        strides = tuple(steps[:, 0].tolist())
        breaks = np.flatnonzero((steps != steps[:, :1]).any(axis=0)) + 1
        run = int(breaks[0]) if breaks.size else count
        is_regular = count % run == 0 and not (breaks % run).any()
        firsts = np.arange(0, count, run) if is_regular else np.concatenate([[0], breaks])
        lengths = np.diff(firsts, append=count)
        for length in sorted(set(lengths.tolist()), reverse=True) if not is_regular else [run]:
            dims = (Dim(length, strides), *inner) if length > 1 else inner
            pending.append((starts[:, firsts[lengths == length]], dims))
        limits.RANK.check(len(inner) // 4)  # a scattered gather adds one short loop at a time
    return nests
