"""The int8 primitives as LLVM vector instructions."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from micro.backends.host.bindings import I8, I32, I64, Address, Int, Register
from micro.backends.host.float16 import I16
from micro.backends.host.target import Target
from micro.backends.host.vectors import Vectors, call_intrinsic, emit_min, is_vector, match_type, shuffle_lanes


class IntegerVectors(Vectors):
    def __init__(self, target: Target, lanes: int, rows: int) -> None:
        super().__init__(target, lanes, rows)
        self.has_vnni = self.has_masks and "+avx512vnni" in target.features.split(",")
        self.IntAccumulators = Register("IntAccumulators", ir.ArrayType(self.IntVector.shape, self.rows))

    def get_result_types(self) -> dict[str, Any]:
        return super().get_result_types() | {
            "multiply_high": lambda kind, *_: self.IntVector if kind != Int else Int,
            "sum_lanes": Int,
            "get_accumulator_row": self.IntVector,
            **dict.fromkeys(("splat_accumulators", "max_accumulators"), self.IntAccumulators),
            **dict.fromkeys(("add_int_dots", "add_int_products"), self.IntAccumulators),
        }

    splat_accumulators, get_accumulator_row = Vectors.splat_tile, Vectors.get_tile_row

    def sum_lanes(self, b: Any, v: Any) -> Any:
        return b.sext(call_intrinsic(b, f"vector.reduce.add.v{self.lanes}i32", I32, v), I64)

    def max_accumulators(self, b: Any, *operands: Any) -> Any:
        pairs = zip(*(cgutils.unpack_tuple(b, sums, self.rows) for sums in operands))
        return cgutils.pack_array(b, [b.select(b.icmp_signed(">", x, y), x, y) for x, y in pairs])

    def multiply_high(self, b: Any, *values: Any) -> Any:
        if not is_vector(values[0]):
            x, y, z = values
            return b.ashr(b.add(b.mul(x, y), z), I64(31))
        wide = match_type(values[0], I64)
        x, y, z = (b.sext(value, wide) for value in values)
        return b.trunc(b.ashr(b.add(b.mul(x, y), z), wide([31] * self.lanes)), self.IntVector.shape)

    def iterate_rows(self, b: Any, x: Address, stride: Any, count: Any) -> Iterator[Address]:
        """Yields the input address of each row. Rows from `count` on repeat row count - 1."""
        for j in range(self.rows):
            offset = b.mul(stride, emit_min(b, I64(j), b.sub(count, I64(1))))
            yield Address(b.gep(x.value, [offset]), x.kind)

    def emit_dot(self, b: Any, total: Any, inputs: Any, weights: Any) -> Any:
        """Adds to `total` the dot product of each lane's 4 uint8 `inputs` and 4 int8 `weights`."""
        if self.has_vnni:
            quads = (b.bitcast(words, ir.VectorType(I8, 4 * self.lanes)) for words in (inputs, weights))
            return call_intrinsic(b, "x86.avx512.vpdpbusd.512", total.type, total, *quads)
        pairs = ir.VectorType(I16, 2 * self.lanes)
        x, w, eight = b.bitcast(inputs, pairs), b.bitcast(weights, pairs), pairs([8] * pairs.count)
        for x_high, w_high in ((x, w), (b.shl(x, eight), b.shl(w, eight))):
            total = b.add(total, self.multiply_add_pairs(b, b.lshr(x_high, eight), b.ashr(w_high, eight)))
        return total

    def multiply_add_pairs(self, b: Any, x: Any, w: Any) -> Any:
        products = b.mul(b.sext(x, match_type(x, I32)), b.sext(w, match_type(w, I32)))
        return b.add(*(shuffle_lanes(b, products, products, range(first, 2 * self.lanes, 2)) for first in (0, 1)))

    def add_int_dots(
        self, b: Any, sums: Any, x: Address, index: Any, stride: Any, count: Any, w: Address, w_index: Any, n: Any
    ) -> Any:
        words = b.bitcast(b.gep(w.value, [w_index]), self.IntVector.shape.as_pointer())
        weights, rows = b.load(words, align=1), []
        for j, address in enumerate(self.iterate_rows(b, x, stride, count)):
            inputs = b.load(b.bitcast(b.gep(address.value, [index]), I32.as_pointer()), align=1)
            rows.append(self.emit_dot(b, b.extract_value(sums, j), self.splat(b, inputs), weights))
        return cgutils.pack_array(b, rows)

    def add_int_products(
        self, b: Any, sums: Any, x: Address, index: Any, stride: Any, count: Any, w: Address, w_index: Any, n: Any
    ) -> Any:
        """Unused integer lanes have no subnormal penalty, so the loads are unmasked."""
        weights, addresses = self.load(b, w, w_index, n := I64(self.lanes)), self.iterate_rows(b, x, stride, count)
        products = (b.mul(self.load(b, address, index, n), weights) for address in addresses)
        return cgutils.pack_array(b, [b.add(b.extract_value(sums, j), v) for j, v in enumerate(products)])
