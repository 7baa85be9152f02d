"""The call IR: kernel calls over buffers that have no address yet."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from micro.kernels.contracts import ENTRY_POINTS, Contract
from micro.kernels.interpreter import AddressSpace

type DType = np.dtype[Any]

WORD = 4
FLOAT32, FLOAT16, UINT8 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(np.uint8)
CACHE_LINE = 64  # the host loses up to 40% of its speed on buffers that straddle these


class BufferKind(StrEnum):
    WEIGHTS = "weights"  # the trainable ones
    OPTIMIZER = "optimizer"
    STATE = "state"  # counters, hyperparameters and whatever else outlives a step
    STORE = "store"
    SAMPLE = "sample"  # inputs and targets
    ACTIVATION = "activation"
    MASK = "mask"
    GRADIENT = "gradient"
    WEIGHT_GRADIENT = "weight gradient"
    FACTOR = "factor"
    SCRATCH = "scratch"
    CONSTANT = "constant"


class Lifetime(StrEnum):
    CALL = "call"  # from its first use to its last, within one call of a routine
    BATCH = "batch"  # fills up over several calls, so nothing else may use it before its last use
    ALWAYS = "always"


@dataclass(eq=False, slots=True)
class Buffer:
    name: str
    kind: BufferKind
    size: int  # bytes
    dtype: DType = FLOAT32
    row_stride: int = 0  # elements from one sample of a batch to the next
    layer: str = ""
    lifetime: Lifetime = Lifetime.CALL
    space: AddressSpace = AddressSpace.ARENA
    content: bytes = b""  # at the start; zeros if empty
    footprint: int = field(init=False)  # bytes, in whole words
    is_temporary: bool = field(init=False)

    def __post_init__(self) -> None:
        self.footprint = -(-self.size // WORD) * WORD
        self.is_temporary = self.space == AddressSpace.ARENA and self.lifetime != Lifetime.ALWAYS


class Pointer(NamedTuple):
    buffer: Buffer
    offset: int = 0  # bytes

    def plus(self, elements: int) -> Pointer:
        return Pointer(self.buffer, self.offset + elements * self.buffer.dtype.itemsize) if elements else self


Argument = Pointer | int | float


class Call(NamedTuple):
    contract: Contract
    arguments: tuple[Argument, ...]

    @staticmethod
    def bind(contract: Contract, arguments: dict[str, Argument]) -> Call:
        if arguments.keys() != contract.parameters.keys():
            raise TypeError(f"{contract.name} takes {list(contract.parameters)}, not {list(arguments)}")
        return Call(contract, tuple(map(arguments.__getitem__, contract.parameters)))

    @property
    def named_arguments(self) -> dict[str, Any]:
        return dict(zip(self.contract.parameters, self.arguments))

    def pointers(self) -> list[tuple[str, Pointer]]:
        named = zip(self.contract.parameters, self.arguments)
        return [(name, argument) for name, argument in named if type(argument) is Pointer]

    def replace_arguments(self, **changes: Argument) -> Call:
        return Call.bind(self.contract, self.named_arguments | changes)

    def replace_buffers(self, buffers: dict[Buffer, Buffer]) -> Call:
        arguments = (
            Pointer(buffers[a.buffer], a.offset) if isinstance(a, Pointer) and a.buffer in buffers else a
            for a in self.arguments
        )
        return Call(self.contract, tuple(arguments))

    def multiply_adds(self) -> int:
        if self.contract.work == "0":
            return 0
        return int(eval(self.contract.multiply_adds, {}, self.named_arguments))

    def find_overwritable_pairs(self) -> list[tuple[Buffer, Buffer]]:
        """Pairs the result with each input that it may overwrite, if that input is dead afterwards."""
        if not self.contract.overwrites:
            return []
        (_, (result, start)), *others = self.pointers()
        if start or not result.is_temporary:
            return []
        allowed = self.contract.overwrites.split()
        inputs: dict[Buffer, bool] = {}  # whether every use of it allows that
        for name, (buffer, offset) in others:
            if buffer.size == result.size and buffer.is_temporary and buffer is not result:
                inputs[buffer] = inputs.get(buffer, True) and name in allowed and not offset
        return [(result, buffer) for buffer, is_allowed in inputs.items() if is_allowed]


def create_call(kernel: Callable[..., object], **arguments: Argument) -> Call:
    return Call.bind(ENTRY_POINTS[kernel.__name__], arguments)


@dataclass(eq=False)
class CallGroup:
    """Calls that stay together. A pure group writes only buffers of its own, so it can be run again."""

    calls: list[Call]
    is_pure: bool = False
    phase: str = ""  # as reports name it; "" continues the previous one

    @cached_property
    def buffers(self) -> list[Buffer]:
        """The temporary buffers that it uses, in order."""
        referenced = {a.buffer: None for call in self.calls for a in call.arguments if type(a) is Pointer}
        return [buffer for buffer in referenced if buffer.is_temporary]

    @cached_property
    def written(self) -> set[Buffer]:
        return {p.buffer for c in self.calls for name, p in c.pointers() if name in c.contract.written_parameters}

    @cached_property
    def multiply_adds(self) -> int:
        return sum(map(Call.multiply_adds, self.calls))

    def replace_buffers(self, buffers: dict[Buffer, Buffer]) -> CallGroup:
        if buffers.keys().isdisjoint(self.buffers):
            return self
        return CallGroup([call.replace_buffers(buffers) for call in self.calls], self.is_pure, self.phase)


class Segment(StrEnum):
    """The ranges of calls in a program, in schedule order. A routine runs a subset of them."""

    ROWS = "push rows"  # the row loop that takes the input in blocks, if there is one
    REQUIRE_GRADIENTS = "check that gradients are stored"
    INPUT = "copy the input"  # if the store holds inputs; otherwise SAMPLE does
    READ_STORED_INPUT = "read the stored input"  # likewise
    SAMPLE = "copy the sample"  # and run whatever depends on no trainable weight
    TARGET = "copy the target"
    CHECK_OUTLIER = "reject an outlier"
    WRITE_STORE = "write to the store"
    READ_STORE = "read from the store"
    INFER = "infer"
    OUTPUT = "copy the output"
    EVALUATE = "evaluate"
    TRAIN = "train on the sample"
    AWAIT_FULL = "await a full batch"
    AWAIT_ANY = "await any sample"
    BEGIN_UPDATE = "begin the update"  # empty if the update holds the whole forward pass
    UPDATE = "update"
    RESET = "reset"
    FULL_RESET = "reset the optimizer"
    CLEAR_STORE = "clear the store"


Segments = dict[Segment, list[CallGroup]]


def count_table_bytes(calls: Iterable[Call]) -> int:
    """With no loops."""
    return WORD * sum(call.contract.word_count for call in calls)


def list_calls(groups: Iterable[CallGroup]) -> list[Call]:
    return [call for group in groups for call in group.calls]


@dataclass(frozen=True)
class MemoryOptimizations:
    """Optimizations that change no bit. Reports and tests switch them off one at a time."""

    no_gradient_buffers: bool = True
    fused_pooling: bool = True  # in mixed precision, turning it off rounds the full map to float16
    masks: bool = True
    aliases: bool = True
    pruned_backward: bool = True
    packing: bool = True
    int8_operands: bool = True  # float layers read int8 features and frozen weights with no whole float copy
