"""The primitives as LLVM vector instructions. numba cannot auto-vectorize a reduction with a fixed order."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from micro.backends.host import bindings
from micro.backends.host.bindings import F32, I1, I32, I64, Address, Float, FloatPtr, HalfPtr, Int, Int8Ptr, Register
from micro.backends.host.float16 import extend_float16, round_to_float16
from micro.backends.host.target import Target
from micro.kernels.samples import INFINITY_BITS

F16 = ir.HalfType()
ARITHMETIC = {  # (float instruction, integer instruction)
    operator.add: ("fadd", "add"),
    operator.sub: ("fsub", "sub"),
    operator.mul: ("fmul", "mul"),
    operator.truediv: ("fdiv", None),
    operator.and_: (None, "and_"),
    operator.or_: (None, "or_"),
    operator.xor: (None, "xor"),
    operator.lshift: (None, "shl"),
    operator.rshift: (None, "ashr"),
}
COMPARISONS = {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">=", operator.eq: "=="}


def is_vector(value: Any) -> bool:
    return isinstance(value.type, ir.VectorType)


def match_type(value: Any, element: Any) -> Any:
    return ir.VectorType(element, value.type.count) if is_vector(value) else element


def call_intrinsic(b: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.{name}"), values)


def emit_min(b: Any, x: Any, y: Any) -> Any:
    """Uses llvm.smin, because a select would make LLVM unswitch the enclosing loops."""
    return call_intrinsic(b, "smin.i64", I64, x, y)


def mangle_type(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{mangle_type(kind.element)}"
    return {F32: "f32", F16: "f16"}.get(kind, str(kind))


def emit_fence(b: Any, v: Any) -> Any:
    """An optimization barrier for floats. Without it LLVM folds load, select and store into a masked store."""
    is_float = v.type.element in (F16, F32)
    return call_intrinsic(b, f"arithmetic.fence.{mangle_type(v.type)}", v.type, v) if is_float else v


def shuffle_lanes(b: Any, x: Any, y: Any, order: Sequence[int]) -> Any:
    return b.shuffle_vector(x, y, ir.VectorType(I32, len(order))(list(order)))


def broadcast(b: Any, x: Any, lanes: int) -> Any:
    if is_vector(x):
        return x
    x = b.trunc(x, I32) if x.type == I64 else x
    first = b.insert_element(ir.VectorType(x.type, lanes)(None), x, I32(0))
    return shuffle_lanes(b, first, first, [0] * lanes)


def broadcast_all(b: Any, *values: Any) -> list[Any]:
    lanes = max(value.type.count if is_vector(value) else 0 for value in values)
    return [broadcast(b, value, lanes) if lanes else value for value in values]


def emit_arithmetic(instructions: tuple[str | None, str | None], b: Any, x: Any, y: Any) -> Any:
    x, y = broadcast_all(b, x, y)
    return getattr(b, instructions[x.type.element != F32] or "")(x, y)


def emit_comparison(predicate: str, b: Any, x: Any, y: Any) -> Any:
    x, y = broadcast_all(b, x, y)
    return (b.fcmp_ordered if x.type.element == F32 else b.icmp_signed)(predicate, x, y)


class Vectors:
    """A method named after a primitive emits that primitive. `b` is the IR builder."""

    def __init__(self, target: Target, lanes: int, rows: int) -> None:
        self.lanes, self.rows, self.register, self.has_masks = lanes, rows, target.lane_count, target.has_masks
        self.converts_float16 = target.converts_float16
        vector = ir.VectorType(F32, self.lanes)
        self.FloatVector = Register("FloatVector", vector)
        self.IntVector = Register("IntVector", ir.VectorType(I32, self.lanes))
        self.Mask = Register("Mask", ir.VectorType(I1, self.lanes))
        self.Tile = Register("Tile", ir.ArrayType(vector, self.rows))
        self.ColumnBlock = Register("ColumnBlock", ir.ArrayType(vector, 4))
        self.RowOffsets = Register("RowOffsets", ir.ArrayType(I64, self.rows))

    def get_result_types(self) -> dict[str, Any]:
        """Maps each primitive's name to its result type, in the form that `bind_function` accepts."""
        FloatVector, IntVector = self.FloatVector, self.IntVector
        return {
            "fma": lambda *kinds: FloatVector if FloatVector in kinds else Float,
            "sqrt": lambda kind: kind,
            "divide": lambda *kinds: FloatVector if FloatVector in kinds else Float,
            "to_bits": lambda kind: IntVector if kind == FloatVector else Int,
            "from_bits": lambda kind: FloatVector if kind == IntVector else Float,
            "splat": lambda kind: FloatVector if kind == Float else IntVector,
            "where": lambda _, kind, __: kind,
            "load": lambda pointer, *_: FloatVector if pointer in (FloatPtr, HalfPtr) else IntVector,
            "is_finite": types.boolean,
            "make_row_offsets": self.RowOffsets,
            "get_row_offset": Int,
            "update_peak": Int,
            "load_columns": self.ColumnBlock,
            **dict.fromkeys(("get_first_lane", "reduce_max", "reduce_add", "load_scalar"), Float),
            **dict.fromkeys(("to_float_vector", "get_tile_row", "get_column"), FloatVector),
            **dict.fromkeys(("store", "copy_bytes", "clear_bytes"), bindings.Void),
            **dict.fromkeys(("splat_tile", "load_tile", "add_outer", "add_lanewise"), self.Tile),
        }

    def bind_primitives(self) -> dict[str, Any]:
        """Binds the operators, and returns the compiled-code value of each name in `primitives`."""
        for function, instructions in ARITHMETIC.items():
            bindings.bind_function(function, self.infer_vector_type, partial(emit_arithmetic, instructions))
        for comparison, predicate in COMPARISONS.items():
            emit = partial(emit_comparison, predicate)
            bindings.bind_function(comparison, lambda *kinds: self.infer_vector_type(*kinds) and self.Mask, emit)
        result_types = self.get_result_types()
        intrinsics = {name: bindings.create_intrinsic(kind, getattr(self, name)) for name, kind in result_types.items()}
        return {"LANES": self.lanes, "ROWS": self.rows, "INT_ROWS": self.rows, **intrinsics}

    def infer_vector_type(self, *kinds: Any) -> Any:
        """There is no type promotion: FloatVector combines only with Float, and IntVector only with Int."""
        pairs = ((self.FloatVector, Float), (self.IntVector, Int))
        return next((wide for wide, scalar in pairs if wide in kinds and set(kinds) <= {wide, scalar}), None)

    def splat(self, b: Any, x: Any) -> Any:
        return broadcast(b, x, self.lanes)

    def fma(self, b: Any, *values: Any) -> Any:
        x, y, z = broadcast_all(b, *values)
        return call_intrinsic(b, f"fma.{mangle_type(x.type)}", x.type, x, y, z)

    def sqrt(self, b: Any, x: Any) -> Any:
        return call_intrinsic(b, f"sqrt.{mangle_type(x.type)}", x.type, x)

    def divide(self, b: Any, x: Any, y: Any) -> Any:
        return b.fdiv(*broadcast_all(b, x, y))

    def to_bits(self, b: Any, x: Any) -> Any:
        bits = b.bitcast(x, match_type(x, I32))
        return bits if is_vector(x) else b.sext(bits, I64)

    def from_bits(self, b: Any, x: Any) -> Any:
        return b.bitcast(x if is_vector(x) else b.trunc(x, I32), match_type(x, F32))

    def get_first_lane(self, b: Any, v: Any) -> Any:
        return b.extract_element(v, I32(0))

    def reduce_max(self, b: Any, v: Any) -> Any:
        return call_intrinsic(b, f"vector.reduce.fmax.{mangle_type(v.type)}", F32, v)

    def reduce_add(self, b: Any, total: Any, v: Any) -> Any:
        return call_intrinsic(b, f"vector.reduce.fadd.{mangle_type(v.type)}", F32, total, v)

    def to_float_vector(self, b: Any, v: Any) -> Any:
        return b.sitofp(v, match_type(v, F32))

    def where(self, b: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
        return b.select(condition, if_true, if_false)

    def mask_lanes(self, b: Any, n: Any) -> Any:
        return b.icmp_signed("<", self.IntVector.shape(list(range(self.lanes))), self.splat(b, n))

    def is_finite(self, b: Any, v: Any, n: Any) -> Any:
        exponent = self.splat(b, I32(INFINITY_BITS))
        non_finite = b.and_(b.icmp_signed("==", b.and_(self.to_bits(b, v), exponent), exponent), self.mask_lanes(b, n))
        return b.icmp_unsigned("==", b.bitcast(non_finite, ir.IntType(self.lanes)), ir.IntType(self.lanes)(0))

    def update_peak(self, b: Any, peak: Any, v: Any, n: Any) -> Any:
        bits = b.and_(self.to_bits(b, v), self.splat(b, I32(0x7FFFFFFF)))
        masked = b.select(self.mask_lanes(b, n), bits, bits.type(None))
        maximum = call_intrinsic(b, f"vector.reduce.smax.{mangle_type(masked.type)}", I32, masked)
        return call_intrinsic(b, "smax.i64", I64, peak, b.sext(maximum, I64))

    def extend_loaded(self, b: Any, p: Address, stored: Any) -> Any:
        if p.kind == HalfPtr and not self.converts_float16:
            return extend_float16(b, stored)
        if p.kind == HalfPtr:
            return b.fpext(b.bitcast(stored, match_type(stored, F16)), match_type(stored, F32))
        extend = b.sext if p.kind == Int8Ptr else b.zext
        return stored if p.kind == FloatPtr else extend(stored, match_type(stored, I32))

    def load_scalar(self, b: Any, p: Address, index: Any) -> Any:
        return self.extend_loaded(b, p, b.load(b.gep(p.value, [index])))

    def load(self, b: Any, p: Address, index: Any, n: Any) -> Any:
        kind, address = ir.VectorType(p.value.type.pointee, self.lanes), b.gep(p.value, [index])
        # Masking keeps adjacent subnormals, which are slow, out of unused lanes. In wider tiles it is a net loss.
        if self.has_masks and self.lanes == self.register:
            mask = self.mask_lanes(b, n)
            stored = call_intrinsic(b, f"masked.load.{mangle_type(kind)}.p0", kind, address, I32(1), mask, kind(None))
        else:
            stored = b.load(b.bitcast(address, kind.as_pointer()), align=1)
        return self.extend_loaded(b, p, stored)

    def store(self, b: Any, p: Address, index: Any, n: Any, v: Any) -> None:
        kind, address = ir.VectorType(p.value.type.pointee, self.lanes), b.gep(p.value, [index])
        if p.kind == HalfPtr:
            v = b.bitcast(b.fptrunc(v, match_type(v, F16)), kind) if self.converts_float16 else round_to_float16(b, v)
        elif v.type != kind:
            v = b.trunc(v, kind)
        if self.has_masks:
            mask = self.mask_lanes(b, n)
            call_intrinsic(b, f"masked.store.{mangle_type(kind)}.p0", ir.VoidType(), v, address, I32(1), mask)
            return
        # Without hardware masks, blend and store all lanes. This is safe because vector stores target only the arena.
        vector = b.bitcast(address, kind.as_pointer())
        with b.if_else(b.icmp_signed(">=", n, I64(self.lanes)), likely=True) as (full, partial_store):
            with full:
                b.store(emit_fence(b, v), vector, align=1)
            with partial_store:
                b.store(emit_fence(b, b.select(self.mask_lanes(b, n), v, b.load(vector, align=1))), vector, align=1)

    def copy_bytes(self, b: Any, y: Address, y_index: Any, x: Address, index: Any, size: Any) -> None:
        cgutils.raw_memmove(b, b.gep(y.value, [y_index]), b.gep(x.value, [index]), size, 1)

    def clear_bytes(self, b: Any, y: Address, index: Any, size: Any) -> None:
        cgutils.memset(b, b.gep(y.value, [index]), size, 0)

    def make_row_offsets(self, b: Any, first: Any, count: Any, width: Any, stride_h: Any, stride_w: Any) -> Any:
        column = b.urem(first, width)
        offsets = [b.add(b.mul(b.udiv(first, width), stride_h), b.mul(column, stride_w))]
        wrap_stride = b.sub(stride_h, b.mul(b.sub(width, I64(1)), stride_w))
        for j in range(1, self.rows):
            column = b.add(column, I64(1))
            wraps = b.icmp_signed("==", column, width)
            column = b.select(wraps, I64(0), column)
            in_range = b.icmp_signed("<", b.add(first, I64(j)), count)
            offsets.append(b.add(offsets[-1], b.select(in_range, b.select(wraps, wrap_stride, stride_w), I64(0))))
        return cgutils.pack_array(b, offsets)

    def get_tile_row(self, b: Any, array: Any, j: Any) -> Any:
        """Selects element `j` of `array`. The selects fold away once the loop over rows is unrolled."""
        selected = b.extract_value(array, 0)
        for i in range(1, array.type.count):
            selected = b.select(b.icmp_signed("==", j, I64(i)), b.extract_value(array, i), selected)
        return selected

    get_row_offset = get_column = get_tile_row

    def splat_tile(self, b: Any, v: Any) -> Any:
        return cgutils.pack_array(b, [v] * self.rows)

    def locate_rows(self, b: Any, p: Address, rows: Any) -> list[Address]:
        return [Address(b.gep(p.value, [offset]), p.kind) for offset in cgutils.unpack_tuple(b, rows, self.rows)]

    def load_tile(self, b: Any, p: Address, rows: Any, index: Any, n: Any) -> Any:
        return cgutils.pack_array(b, [self.load(b, row, index, n) for row in self.locate_rows(b, p, rows)])

    def add_products(self, b: Any, tile: Any, factors: list[Any], v: Any) -> Any:
        return cgutils.pack_array(b, [self.fma(b, x, v, b.extract_value(tile, j)) for j, x in enumerate(factors)])

    def load_broadcast(self, b: Any, p: Address, index: Any) -> Any:
        """Broadcasts p[index]. A float16 is broadcast before it is extended, which saves an instruction."""
        if p.kind != HalfPtr or not self.converts_float16:
            return self.load_scalar(b, p, index)
        halves = emit_fence(b, broadcast(b, b.bitcast(b.load(b.gep(p.value, [index])), F16), self.register))
        wide = b.fpext(halves, match_type(halves, F32))
        return shuffle_lanes(b, wide, wide, [lane % self.register for lane in range(self.lanes)])

    def add_outer(self, b: Any, tile: Any, a: Address, rows: Any, index: Any, v: Any) -> Any:
        return self.add_products(b, tile, [self.load_broadcast(b, p, index) for p in self.locate_rows(b, a, rows)], v)

    def add_lanewise(self, b: Any, tile: Any, a: Address, rows: Any, index: Any, n: Any, v: Any) -> Any:
        return self.add_products(b, tile, [self.load(b, p, index, n) for p in self.locate_rows(b, a, rows)], v)

    def load_columns(self, b: Any, p: Address, index: Any, stride: Any, n: Any) -> Any:
        """Loads 4 floats per row and transposes each 4x4 block. Rows from `n` on repeat row n - 1."""
        origin, last = b.gep(p.value, [index]), b.sub(n, I64(1))

        def load_quad(i: int) -> Any:
            offset = b.mul(emit_min(b, I64(i), last), stride)
            return b.load(b.bitcast(b.gep(origin, [offset]), ir.VectorType(F32, 4).as_pointer()), align=4)

        def concat(parts: list[Any]) -> Any:
            if not (mid := len(parts) // 2):
                return parts[0]
            return shuffle_lanes(b, concat(parts[:mid]), concat(parts[mid:]), range(4 * len(parts)))

        def interleave(x: Any, y: Any, pattern: tuple[int, ...]) -> Any:
            groups = range(0, self.lanes, 4)
            return shuffle_lanes(b, x, y, [group + i % 4 + i // 4 * self.lanes for group in groups for i in pattern])

        quads = [concat([load_quad(i) for i in range(j, self.lanes, 4)]) for j in range(4)]
        transposed = []
        for pairs in ((0, 4, 1, 5), (2, 6, 3, 7)):
            upper, lower = interleave(quads[0], quads[1], pairs), interleave(quads[2], quads[3], pairs)
            transposed += [interleave(upper, lower, halves) for halves in ((0, 1, 4, 5), (2, 3, 6, 7))]
        return cgutils.pack_array(b, transposed)
