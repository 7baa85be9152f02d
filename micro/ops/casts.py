"""Conversions between dtypes."""

from dataclasses import dataclass

from micro.ir.calls import FLOAT32, BufferKind, DType
from micro.ir.emitter import Emitter
from micro.ir.network import Node, Span, Value
from micro.kernels.memory import cast_from_float32, cast_to_float32
from micro.kernels.quantization import dequantize_tensor, quantize_tensor
from micro.ops.quantized import get_quantization


@dataclass(eq=False, kw_only=True)
class Cast(Node):
    x: Span
    kind: BufferKind = BufferKind.ACTIVATION
    name: str = ""  # of the buffer
    is_pure: bool = True

    @staticmethod
    def from_operand(x: Span, dtype: DType, layer: str = "") -> Cast:
        name = "dequantized features" if x.value.is_quantized else "float32 copy"
        kind = BufferKind.ACTIVATION if x.value.is_quantized else BufferKind.SCRATCH
        shape = x.value.shape if x.is_whole else (x.size,)
        return Cast(output=Value(name, shape, dtype=dtype), x=x, kind=kind, name=name, layer=layer)

    @property
    def supports_batching(self) -> bool:
        return True

    def lower(self, emitter: Emitter) -> None:
        y, x, size = emitter.define(self.output, self.kind, self.name), emitter.read(self.x), emitter.rows * self.x.size
        with emitter.group_calls(self.is_pure):
            if quantized := next((value for value in (self.x.value, self.output) if value.is_quantized), None):
                kernel = quantize_tensor if quantized is self.output else dequantize_tensor
                scale, zero_point = get_quantization(quantized)
                emitter.call(kernel, y=y, x=x, scale=scale, zero_point=zero_point, size=size)
            else:
                cast = cast_to_float32 if self.output.dtype == FLOAT32 else cast_from_float32
                emitter.call(cast, y=y, x=x, size=size)
