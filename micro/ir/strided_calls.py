"""Emits the kernel calls that follow a LoopNest. Operand 0 of the nest is always the destination."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from micro.base import limits
from micro.ir.calls import Pointer
from micro.ir.emitter import Emitter
from micro.ir.loop_nest import Dim, LoopNest, memoize
from micro.kernels.elementwise import Operation, apply_binary, apply_binary_strided, sum_strided


class CombineLoops(NamedTuple):
    contiguous_length: int
    a_stride: int
    b_stride: int
    height: int
    y_stride_h: int
    a_stride_h: int
    b_stride_h: int
    width: int
    y_stride_w: int
    a_stride_w: int
    b_stride_w: int


class ReductionLoops(NamedTuple):
    contiguous_length: int
    width: int
    y_stride_w: int
    x_stride_w: int
    kernel_height: int
    x_stride_kh: int
    kernel_width: int
    x_stride_kw: int


def add_batch_loop(emitter: Emitter, nest: LoopNest, pointers: Sequence[Pointer]) -> LoopNest:
    if emitter.rows == 1:
        return nest.merged()
    rows = Dim(emitter.rows, tuple(pointer.buffer.row_stride for pointer in pointers))
    return LoopNest(nest.starts, (rows, *nest.dims)).merged()


def unroll_loops(starts: tuple[int, ...], dims: Sequence[Dim], pointers: Sequence[Pointer]) -> Iterator[list[Pointer]]:
    """Yields the operands at each iteration of the loops that a kernel has no parameters for."""
    if not dims:
        yield [pointer.plus(start) for pointer, start in zip(pointers, starts)]
        return
    outer = LoopNest(starts, tuple(dims))
    limits.STRIDED_TERMS.check(outer.size)
    for offsets in zip(*(outer.indices(k).tolist() for k in range(len(pointers)))):
        yield [pointer.plus(offset) for pointer, offset in zip(pointers, offsets)]


def split_inner_loops(dims: Sequence[Dim], count: int, operand_count: int) -> tuple[list[Dim], list[Dim]]:
    """Returns the outer loops, and exactly `count` inner ones."""
    padded = [Dim(1, (0,) * operand_count)] * (count - len(dims)) + list(dims)
    return padded[:-count], padded[-count:]


@memoize
def split_combine_loops(nest: LoopNest) -> tuple[list[Dim], CombineLoops]:
    """Returns the loops to unroll, and those that a kernel with three operands runs."""
    dims = list(nest.dims)
    is_contiguous = dims and dims[-1].strides[0] == 1 and set(dims[-1].strides) <= {0, 1}
    length, (_, *strides) = dims.pop() if is_contiguous else Dim(1, (1, 0, 0))
    outer, (rows, columns) = split_inner_loops(dims, 2, 3)
    return outer, CombineLoops._make((length, *strides, rows.length, *rows.strides, columns.length, *columns.strides))


def split_reduction_loops(kept: LoopNest, reduced: LoopNest) -> tuple[list[Dim], list[Dim], ReductionLoops]:
    """Returns the kept and the reduced loops to unroll, and those that a kernel runs."""
    dims = list(kept.dims)
    length = dims.pop().length if dims and dims[-1].strides == (1, 1) else 1
    outer, (columns,) = split_inner_loops(dims, 1, 2)
    outer_reduced, inner_reduced = split_inner_loops(reduced.dims, 2, 2)
    window = (number for dim in inner_reduced for number in (dim.length, dim.strides[1]))
    return outer, outer_reduced, ReductionLoops._make((length, columns.length, *columns.strides, *window))


def emit_combine(
    emitter: Emitter,
    operands: Sequence[Pointer],
    nest: LoopNest,
    operation: Operation,
    accumulate: bool = False,
    scale: float = 1,
) -> None:
    """y (+)= scale * operation(a, b), for the operands y, a and b."""
    nest = add_batch_loop(emitter, nest, operands)
    if scale == 1 and nest.is_flat():
        y, a, b = map(Pointer.plus, operands, nest.starts)
        emitter.call(apply_binary, y=y, a=a, b=b, operation=operation, accumulate=accumulate, size=nest.size)
        return
    outer, loops = split_combine_loops(nest)
    with emitter.group_calls():
        for y, a, b in unroll_loops(nest.starts, outer, operands):
            pointers = {"y": y, "a": a, "b": b}
            emitter.call(
                apply_binary_strided, loops, operation=operation, accumulate=accumulate, scale=scale, **pointers
            )


def emit_transfer(emitter: Emitter, y: Pointer, x: Pointer, nest: LoopNest, accumulate: bool, scale: float = 1) -> None:
    """y (+)= scale * x, summed over the loops in which y has stride 0."""
    if not nest.repeats(0):
        emit_combine(emitter, (y, x, x), nest.select(0, 1, 1), Operation.COPY, accumulate, scale)
        return
    kept, reduced = nest.split(0)
    outer, outer_reduced, loops = split_reduction_loops(add_batch_loop(emitter, kept, (y, x)), reduced)
    with emitter.group_calls():
        for operands in unroll_loops(nest.starts, outer, (y, x)):
            for index, (y_part, x_part) in enumerate(unroll_loops((0, 0), outer_reduced, operands)):
                emitter.call(sum_strided, loops, y=y_part, x=x_part, accumulate=accumulate or index > 0, scale=scale)
