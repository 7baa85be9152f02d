"""Keeps a max pool's argmax indices for the backward pass, in as few bits as its window needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from micro.ir.calls import UINT8, BufferKind, Pointer
from micro.ir.emitter import Emitter
from micro.ir.gradients import GradientBuilder, GradientNode
from micro.ir.network import Node, Value
from micro.kernels.memory import pack_bits, unpack_bits

NAME = "argmax indices"


@dataclass(eq=False, kw_only=True)
class UnpackBits(GradientNode):
    x: Value
    bits: int

    def lower(self, emitter: Emitter) -> None:
        y = emitter.define(self.output, BufferKind.MASK, NAME)
        emitter.call(unpack_bits, y=y, x=emitter.read(self.x), size=self.output.size, bits=self.bits)


@dataclass(eq=False, kw_only=True)
class ArgmaxNode(Node):
    window_size: int
    argmax: Value | None = None  # a second output, in a training pass
    argmax_bits: int = 8

    def prepare_training(self, builder: GradientBuilder) -> Self:
        widths = (1, 2, 4, 8) if builder.optimizations.masks else (8,)
        bits = next((width for width in widths if self.window_size <= 1 << width), 8)
        argmax = Value(NAME if bits == 8 else f"packed {NAME}", ((self.output.size * bits + 7) // 8,), dtype=UINT8)
        return self.replace(argmax=argmax, argmax_bits=bits)

    @contextmanager
    def record_argmax(self, emitter: Emitter) -> Iterator[Pointer]:
        """Yields a byte for each output element. With no `argmax`, the kernel must not write to the pointer."""
        if self.argmax is None or self.argmax_bits == 8:
            yield emitter.define(self.argmax, BufferKind.MASK, NAME) if self.argmax else emitter.read(self.output)
            return
        yield (indices := emitter.allocate(NAME, BufferKind.MASK, self.output.size, UINT8))
        packed = emitter.define(self.argmax, BufferKind.MASK, self.argmax.name)
        emitter.call(pack_bits, y=packed, x=indices, size=self.output.size, bits=self.argmax_bits)

    def unpack_argmax(self, builder: GradientBuilder) -> Value:
        assert self.argmax
        if self.argmax_bits == 8:
            return self.argmax
        output = self.output.derive(NAME, UINT8)
        return builder.add_node(UnpackBits, output=output, x=self.argmax, bits=self.argmax_bits)
