"""A loop over the rows of a feature map, in which each call has its own range of iterations."""

from dataclasses import dataclass
from typing import NamedTuple

from micro.ir.calls import Call, CallGroup, Pointer


class ScheduledCall(NamedTuple):
    call: Call  # with the pointers of its first execution
    iterations: range
    strides: tuple[tuple[int, int], ...] = ()  # for each moving pointer: its argument index, and bytes per execution

    def get_execution(self, index: int) -> Call:
        if not (index and self.strides):
            return self.call
        arguments = list(self.call.arguments)
        for position, stride in self.strides:
            pointer = arguments[position]
            assert isinstance(pointer, Pointer)
            arguments[position] = Pointer(pointer.buffer, pointer.offset + index * stride)
        return Call(self.call.contract, tuple(arguments))


class InputBlocks(NamedTuple):
    """How a loop reads the caller's sample. The fields are those of `RowLoopIndex`."""

    block_rows: int = 0  # 0 if the loop runs in one call
    row_count: int = 0
    iteration_rows: int = 0
    first_iteration: int = 0  # Earlier iterations write only padding.


@dataclass(eq=False, kw_only=True)
class RowLoop(CallGroup):
    """`calls` is `body` unrolled. Only the assembler needs `body`."""

    body: list[ScheduledCall]
    iteration_count: int
    blocks: InputBlocks

    @staticmethod
    def from_body(body: list[ScheduledCall], blocks: InputBlocks, phase: str) -> RowLoop:
        iterations: list[list[Call]] = [[] for _ in range(max(entry.iterations[-1] for entry in body) + 1)]
        for entry in body:
            for index, iteration in enumerate(entry.iterations):
                iterations[iteration].append(entry.get_execution(index))
        calls = [call for iteration in iterations for call in iteration]
        loop = RowLoop(calls, phase=phase, body=body, iteration_count=len(iterations), blocks=blocks)
        loop.multiply_adds = sum(entry.call.multiply_adds() * len(entry.iterations) for entry in body)
        return loop
