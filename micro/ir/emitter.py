"""Allocates virtual buffers and appends kernel calls during lowering."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from micro.graph.model import Array
from micro.ir.calls import (
    FLOAT32,
    Argument,
    Buffer,
    BufferKind,
    Call,
    CallGroup,
    DType,
    Lifetime,
    MemoryOptimizations,
    Pointer,
)
from micro.ir.network import Node, Span, Value, Weights
from micro.ir.persistent_buffers import PersistentBuffers
from micro.kernels.contracts import ENTRY_POINTS
from micro.kernels.memory import cast_from_float32


class Emitter:
    def __init__(
        self, persistent: PersistentBuffers, optimizations: MemoryOptimizations, large_layers: set[str]
    ) -> None:
        """In `large_layers`, such as recurrent ones, each buffer is named after its node."""
        self.persistent, self.optimizations, self.large_layers = persistent, optimizations, large_layers
        self.state, self.counters = Pointer(persistent.state), Pointer(persistent.counters)
        self.groups: list[CallGroup] = []
        self.open_group: CallGroup | None = None
        self.node = self.no_node = Node()  # the one being lowered, which names its buffers
        self.phase = ""
        self.begin_pass(1, {})

    def begin_pass(self, rows: int, bindings: dict[Value, Pointer]) -> None:
        """Starts lowering for `rows` samples at once, with only these values defined."""
        self.rows, self.bindings = rows, dict(bindings)

    def lower_nodes(self, nodes: Iterable[Node]) -> None:
        for self.node in nodes:
            self.node.lower(self)
        self.node = self.no_node

    def take_groups(self) -> list[CallGroup]:
        groups, self.groups = self.groups, []
        return groups

    @contextmanager
    def group_calls(self, is_pure: bool = False) -> Iterator[None]:
        """Has no effect inside another group."""
        if self.open_group is not None:
            yield
            return
        group = self.open_group = CallGroup([], is_pure, self.phase)
        yield
        self.open_group = None
        if group.calls:
            self.groups.append(group)

    def call(self, kernel: Callable[..., object], *records: Any, **arguments: Argument) -> None:
        """Each record is a named tuple, whose fields are further named arguments."""
        for record in records:
            arguments.update(zip(record._fields, record))
        call = Call.bind(ENTRY_POINTS[kernel.__name__], arguments)
        if self.open_group is None:
            self.groups.append(CallGroup([call], phase=self.phase))
        else:
            self.open_group.calls.append(call)

    def allocate(
        self, name: str, kind: BufferKind, size: int, dtype: DType, rows: int = 0, lifetime: Lifetime = Lifetime.CALL
    ) -> Pointer:
        """Allocates `size` elements for each row. `rows` defaults to that of the pass."""
        layer, byte_count = self.node.layer, (rows or self.rows) * size * dtype.itemsize
        return Pointer(Buffer(f"{layer}: {name}" if layer else name, kind, byte_count, dtype, size, layer, lifetime))

    def bind(self, value: Value, pointer: Pointer) -> Pointer:
        self.bindings[value] = pointer
        return pointer

    def define(self, value: Value, kind: BufferKind = BufferKind.ACTIVATION, name: str = "") -> Pointer:
        """Returns the buffer of a result, which is allocated unless it is bound already."""
        if value in self.bindings:
            return self.bindings[value]
        name = name or (f"{self.node.label} result" if self.node.layer in self.large_layers else "output")
        return self.bind(value, self.allocate(name, kind, value.size, value.dtype))

    def read(self, operand: Value | Span) -> Pointer:
        if isinstance(operand, Span):
            return self.read(operand.value).plus(operand.start)
        if operand.data is not None:
            with np.errstate(over="ignore"):
                return self.add_constant(operand.data.astype(self.persistent.activation_dtype))
        return self.bindings[operand]

    def read_weights(self, weights: Weights) -> Pointer:
        return self.assign_to_layer(self.persistent.get_weights(weights))

    def read_bias(self, bias: Weights | None, channels: int, dtype: DType = FLOAT32) -> Pointer:
        """An absent bias is zeros. A bias is stored as float32, so any other `dtype` takes a temporary copy."""
        stored = self.read_weights(bias) if bias else self.add_constant(np.zeros(channels, np.float32))
        if dtype == FLOAT32:
            return stored
        copy = self.allocate("float16 copy", BufferKind.SCRATCH, channels, dtype, rows=1)
        copy.buffer.row_stride = 0  # shared by all samples
        self.call(cast_from_float32, y=copy, x=stored, size=channels)
        return copy

    def add_constant(self, data: Array) -> Pointer:
        return self.assign_to_layer(self.persistent.add_constant(data))

    def assign_to_layer(self, buffer: Buffer) -> Pointer:
        """Reports count a constant for the first layer that uses it."""
        buffer.layer = buffer.layer or self.node.layer
        return Pointer(buffer)
