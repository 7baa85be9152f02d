"""The compiler's output: a program that every target runs, and the plan of its arena."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from micro.formats.data_metadata import read_data_metadata
from micro.graph.model import Array, Model, Quantization, Shape, Tensor
from micro.graph.quantization import dequantize_constant
from micro.graph.training import TrainingInfo
from micro.ir.calls import Buffer, BufferKind, Call, Segment
from micro.ir.integer_state import IntegerState
from micro.ir.loop_nest import LoopNest
from micro.kernels.optimizers import Optimizer

OVERFLOW_CHECK = "overflow check"  # a phase


class Field(NamedTuple):
    """One input, target or output. The caller's buffer holds them consecutively, as float32."""

    name: str
    shape: Shape
    start: int  # elements
    quantization: Quantization | None = None  # if the file has it as int8 or uint8
    dtype: str = "float32"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_count(self) -> int:
        """The length of the first axis that is longer than 1: an image's height, or a sequence's time steps."""
        return next((length for length in self.shape if length > 1), 1)


class Fields(NamedTuple):
    inputs: tuple[Field, ...]
    targets: tuple[Field, ...]
    outputs: tuple[Field, ...]


class Phase(NamedTuple):
    """A range of calls, as reports name it."""

    name: str
    first: int
    last: int  # inclusive


class Placement(NamedTuple):
    """A range of the arena, shared by aliased buffers. Times are call indices."""

    name: str
    offset: int
    size: int
    first: int
    last: int  # inclusive
    kind: BufferKind
    layer: str
    also_holds: tuple[str, ...] = ()  # the names of the buffers that overwrite it


class LayerSummary(NamedTuple):
    name: str
    operator: str
    trainable: int  # parameters
    frozen: int


@dataclass(frozen=True)
class Plan:
    arena_bytes: int
    parameter_bytes: int  # trainable weights
    optimizer_bytes: int
    lower_bound_bytes: int  # the peak of live bytes
    table_bytes: int
    constant_bytes: int  # frozen weights, mostly
    multiply_adds: int  # to train on one sample
    recomputed_multiply_adds: int  # of those, the ones spent to meet a budget
    buffers: tuple[Placement, ...]
    layers: tuple[LayerSummary, ...]  # those with weights, in the order that `freeze` counts them
    segments: dict[Segment, tuple[int, int]]  # the first time of each, and the first after it
    phases: tuple[Phase, ...]

    def compute_live_bytes(self) -> Array:
        live = np.zeros(max(buffer.last for buffer in self.buffers) + 1, np.int64)
        for buffer in self.buffers:
            live[buffer.first : buffer.last + 1] += buffer.size
        return live

    @property
    def working_bytes(self) -> int:
        return self.arena_bytes - self.parameter_bytes - self.optimizer_bytes

    @property
    def flash_bytes(self) -> int:
        """The table, the constants, and the factory copy of the trainable weights. Kernel code comes on top."""
        return self.table_bytes + self.constant_bytes + self.parameter_bytes


class Parameter(NamedTuple):
    """A trainable tensor. Element i of each of its buffers is element `layout.indices()[i]` of the file's."""

    name: str
    layer: str
    tensor: Tensor  # with the shape, dtype and quantization that the file stores
    layout: LoopNest
    offset: int
    variables: tuple[int, ...]  # the offset of each of the optimizer's
    gradient: int | None  # the offset of its gradient, if that is kept from sample to sample

    @property
    def size(self) -> int:
        """Elements."""
        return self.layout.size

    @property
    def is_partial(self) -> bool:
        """Whether an update scheme leaves some of the tensor's input channels frozen."""
        return self.size < self.tensor.size

    @property
    def shape(self) -> Shape:
        """The tensor's, without its frozen channels."""
        if not self.is_partial:
            return self.tensor.shape
        shape = tuple(np.unique(axis).size for axis in np.unravel_index(self.layout.indices(), self.tensor.shape))
        return shape if math.prod(shape) == self.size else (self.size,)

    def from_storage(self, stored: Array) -> Array:
        natural = dequantize_constant(self.tensor).flatten() if self.is_partial else np.empty(self.size, np.float32)
        natural[self.layout.indices()] = stored
        return natural.reshape(self.tensor.shape)

    def to_storage(self, natural: Array) -> Array:
        return np.ravel(natural)[self.layout.indices()]


class Region(NamedTuple):
    offset: int
    size: int  # bytes


@dataclass(frozen=True, eq=False)
class Program:
    table: Array  # int32, in the format of micro.kernels.interpreter
    flash: bytes  # the constants, padded for reads past their end
    plan: Plan
    model: Model  # what was compiled, with any biases that were added
    info: TrainingInfo
    optimizer: Optimizer
    stores_gradients: bool
    inputs: tuple[Field, ...]
    targets: tuple[Field, ...]
    outputs: tuple[Field, ...]
    parameters: tuple[Parameter, ...]
    state: int  # offset of the floats that Slot indexes
    counters: int  # offset of the ints that Counter indexes
    regions: dict[str, Region]  # whatever else outlives a step, such as the sample store
    watched: tuple[Tensor, ...]  # the quantized activations whose ranges are one of those regions
    calls: list[Call]  # the table with its loops unrolled, and its pointers still by name
    has_loops: bool
    addresses: dict[Buffer, int]  # in the arena or in flash
    has_row_loops: bool = False
    input_rows: int = 0  # in each block that the device takes, or 0 if it takes whole samples
    integer_state: IntegerState | None = None  # of int8 training, whose weights are regions and not `parameters`

    @property
    def arena_bytes(self) -> int:
        return self.plan.arena_bytes

    @property
    def half(self) -> bool:
        """Whether the kernels' Values are float16."""
        return self.info.precision == "mixed_float16"

    @property
    def takes_int8(self) -> bool:
        """Whether samples may come already quantized."""
        return all(field.quantization for field in self.inputs)

    @property
    def block_size(self) -> int:
        """Elements of a sample that the device takes in one call."""
        size = sum(field.size for field in self.inputs)
        return size // self.inputs[0].row_count * self.input_rows or size

    @property
    def class_names(self) -> tuple[str, ...]:
        """Of the first output, if the model carries them."""
        return read_data_metadata(self.model).class_names

    @cached_property
    def kernels(self) -> set[str]:
        return {call.contract.name for call in self.calls}

    def initial_contents(self) -> list[tuple[int, bytes]]:
        """Offsets and bytes. The rest of the arena starts as zeros."""
        in_arena = ((address, b) for b, address in self.addresses.items() if b.kind != BufferKind.CONSTANT)
        return sorted((address, buffer.content) for address, buffer in in_arena if buffer.content)

    def initial_arena(self) -> Array:
        arena = np.zeros(self.arena_bytes, np.uint8)
        for offset, content in self.initial_contents():
            arena[offset : offset + len(content)] = np.frombuffer(content, np.uint8)
        return arena
