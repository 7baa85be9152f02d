"""The node behind every copy, sum, mean and average pool: each output element is a scaled sum of input elements."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from micro.ir.emitter import Emitter
from micro.ir.gradients import GradientBuilder, TransferGradient
from micro.ir.loop_nest import LoopNest
from micro.ir.network import NO_CLAMP, Clamp, Node, Value
from micro.ir.strided_calls import emit_transfer
from micro.kernels.elementwise import Operation
from micro.kernels.int8_elementwise import Reduction
from micro.ops.fixed_point import quantize_multiplier, quantize_multiplier_62bit
from micro.ops.quantized import emit_quantized_combine, emit_quantized_reduction, get_quantization, read_quantized

INT8_ZERO = 128  # as the arena holds it


class StridedTerm(NamedTuple):
    source: Value
    nest: LoopNest  # over the output and the source
    scale: float = 1


@dataclass(eq=False, kw_only=True)
class StridedSum(Node):
    terms: list[StridedTerm]  # A later term overwrites an earlier one, which only constant padding relies on.
    rounding: Literal["average_pool", "mean", "sum", ""] = ""  # the int8 operator whose rounding it follows

    @property
    def sources(self) -> list[Value]:
        return list(dict.fromkeys(term.source for term in self.terms))

    @property
    def is_linear(self) -> bool:
        return True

    @property
    def supports_batching(self) -> bool:
        return True

    @property
    def is_quantized_copy(self) -> bool:
        return self.clamp == NO_CLAMP and all(
            not nest.repeats(0) and (source.data is not None or source.quantization == self.output.quantization)
            for source, nest, _ in self.terms
        )

    @property
    def has_quantized_form(self) -> bool:
        source, nest, _ = self.terms[0]
        if self.is_quantized_copy or not (self.rounding and source.is_quantized):
            return self.is_quantized_copy
        if self.rounding == "average_pool":
            return source.quantization == self.output.quantization
        return len(nest.split(0)[1].dims) <= 2

    def substitute(self, values: Mapping[Value, Value]) -> Self:
        terms = [term._replace(source=values.get(term.source, term.source)) for term in self.terms]
        return super().substitute(values).replace(terms=terms)

    def differentiate(self, builder: GradientBuilder, dy: Value) -> None:
        for source, nest, scale in self.terms:
            is_partial, transposed = not nest.covers(1, source.size), nest.select(1, 0)
            fields = {"dy": dy, "nest": transposed, "scale": scale, "is_partial": is_partial}
            builder.accumulate_gradient(source, TransferGradient, **fields)

    def lower_float(self, emitter: Emitter) -> None:
        y = emitter.define(self.output)
        for source, nest, scale in self.terms:
            emit_transfer(emitter, y, emitter.read(source), nest, False, scale)

    def lower_quantized(self, emitter: Emitter) -> None:
        y, result, is_copy = emitter.define(self.output), get_quantization(self.output), self.is_quantized_copy
        for source, nest, _ in self.terms:
            count = nest.split(0)[1].size
            if is_copy:  # The kernel then ignores the scales and the clamp.
                x = read_quantized(emitter, source, result)
                copy_nest = nest.select(0, 1, 1)
                emit_quantized_combine(emitter, (y, x, x), copy_nest, Operation.COPY, emitter.counters, Clamp(0, 0))
            elif self.rounding == "average_pool":  # Halves round away from the int8 zero, not from the real zero.
                high, low, shift = map(int, quantize_multiplier_62bit(1 / count))
                rescaling = {"multiplier": high, "multiplier_low": low, "shift": shift}
                rescaling |= {"initial_value": -INT8_ZERO * count, "zero_point": INT8_ZERO}
                emit_quantized_reduction(emitter, self, nest, Reduction.AVERAGE, **rescaling)
            else:
                scale, zero_point = get_quantization(source)
                multiplier, shift = map(int, quantize_multiplier(scale / result.scale))
                if self.rounding == "mean":
                    bits = min(count.bit_length() - 1, 31 + shift)
                    multiplier, shift = (multiplier << bits) // count, shift - bits
                rescaling = {"multiplier": multiplier, "shift": shift, "zero_point": result.zero_point}
                initial = -zero_point * count
                emit_quantized_reduction(emitter, self, nest, Reduction.SUM, initial_value=initial, **rescaling)
