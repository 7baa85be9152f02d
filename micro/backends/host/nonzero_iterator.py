"""The `iterate_nonzero` primitive as a numba iterator. It iterates over a bit mask to avoid a branch per element."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl, lower_builtin
from numba.extending import models, register_model

from micro.backends.host.bindings import I1, I32, I64, Address, Int, create_intrinsic
from micro.backends.host.vectors import call_intrinsic, emit_min

BLOCK_SIZE = 32  # elements per mask; the last block reads past the end of the array


class NonzeroIterator(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self, pointer: Any) -> None:
        self.pointer = pointer
        super().__init__(f"scan of {pointer}", Int)


@register_model(NonzeroIterator)
class NonzeroIteratorModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, iterator_type: NonzeroIterator) -> None:
        variable = types.EphemeralPointer(Int)
        fields = {"values": iterator_type.pointer, "size": Int, "include_zeros": Int}
        fields |= dict.fromkeys(("block_start", "mask", "next_mask"), variable)
        super().__init__(manager, iterator_type, list(fields.items()))


def create_iterator(b: Any, p: Address, size: Any, include_zeros: Any = None) -> Any:
    include_zeros = include_zeros or I64(0)
    variables = (I64(-BLOCK_SIZE), I64(0), compute_mask(b, p.value, size, include_zeros))
    slots = [cgutils.alloca_once_value(b, v) for v in variables]
    return cgutils.make_anonymous_struct(b, [p.value, size, include_zeros, *slots])


def compute_mask(b: Any, address: Any, count: Any, include_zeros: Any) -> Any:
    """Returns a mask with one bit set for each element to yield among the first min(count, BLOCK_SIZE)."""
    block_type = ir.VectorType(I32 if address.type.pointee == ir.FloatType() else address.type.pointee, BLOCK_SIZE)
    is_nonzero = b.icmp_unsigned("!=", b.load(b.bitcast(address, block_type.as_pointer()), align=1), block_type(None))
    in_range = b.sub(b.shl(I64(1), emit_min(b, count, I64(BLOCK_SIZE))), I64(1))
    is_unfiltered = cgutils.is_true(b, include_zeros)
    return b.select(is_unfiltered, in_range, b.and_(in_range, b.zext(b.bitcast(is_nonzero, I32), I64)))


@lower_builtin("iternext", NonzeroIterator)  # type: ignore[untyped-decorator]
@iternext_impl(RefType.UNTRACKED)  # type: ignore[untyped-decorator]
def advance_iterator(context: Any, b: Any, signature: Any, arguments: list[Any], result: Any) -> None:
    values, size, include_zeros, block_start, mask, next_mask = cgutils.unpack_tuple(b, arguments[0], 6)
    check, advance, scan, emit, done = (b.append_basic_block() for _ in range(5))
    result.set_exhausted()
    b.branch(check)
    with b.goto_block(check):
        b.cbranch(cgutils.is_true(b, remaining := b.load(mask)), emit, advance).set_weights([15, 1])
    with b.goto_block(advance):
        b.store(start := b.add(b.load(block_start), I64(BLOCK_SIZE)), block_start)
        b.cbranch(b.icmp_signed("<", start, size), scan, done)
    with b.goto_block(scan):
        b.store(b.load(next_mask), mask)
        next_start = b.add(start, I64(BLOCK_SIZE))
        with b.if_then(b.icmp_signed("<", next_start, size)):
            b.store(compute_mask(b, b.gep(values, [next_start]), b.sub(size, next_start), include_zeros), next_mask)
        b.branch(check)
    with b.goto_block(emit):
        b.store(b.and_(remaining, b.sub(remaining, I64(1))), mask)
        result.set_valid()
        result.yield_(b.add(b.load(block_start), call_intrinsic(b, "cttz.i64", I64, remaining, I1(1))))
        b.branch(done)
    b.position_at_end(done)


iterate_nonzero = create_intrinsic(lambda pointer, *_: NonzeroIterator(pointer), create_iterator)
