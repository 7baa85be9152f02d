"""Copying, zeroing, float16 conversion and bit packing."""

from micro.kernels.contracts import entry_point
from micro.kernels.primitives import *


@entry_point(writes="y[size]", reads="x[size]", overwrites="x")
def copy_buffer(y: BytePtr, x: BytePtr, size: int) -> None:
    copy_bytes(y, 0, x, 0, size)


@entry_point(writes="y[size]")
def clear_buffer(y: BytePtr, size: int) -> None:
    clear_bytes(y, 0, size)


@entry_point(writes="y[size]", reads="x[size]")
def cast_from_float32(y: ActivationPtr, x: FloatPtr, size: int) -> None:
    """Converts float32 to the activation type. Never reads past the end of x, which may be a caller's buffer."""
    for i in range(0, size & -LANES, LANES):
        store(y, i, LANES, load(x, i, LANES))
    for i in range(size & -LANES, size):
        store(y, i, 1, splat(x[i]))


@entry_point(writes="y[size]", reads="x[size]")
def cast_to_float32(y: FloatPtr, x: ActivationPtr, size: int) -> None:
    for i in range(0, size, LANES):
        store(y, i, size - i, load(x, i, size - i))


@entry_point(writes="y[(size * bits + 7) // 8]", reads="x[size]")
def pack_bits(y: BytePtr, x: BytePtr, size: int, bits: int) -> None:
    """Packs the low `bits` (1, 2 or 4) of x[k * packed_size + i] into field k of y[i], so lanes stay independent."""
    packed_size = (size * bits + 7) >> 3
    for i in range(0, packed_size, LANES):
        fields = splat(0)
        index = i
        for shift in range(0, 8, bits):
            if index < size:
                fields = fields | (load(x, index, min(packed_size - i, size - index)) & ((1 << bits) - 1)) << shift
            index += packed_size
        store(y, i, packed_size - i, fields)


@entry_point(writes="y[size]", reads="x[(size * bits + 7) // 8]")
def unpack_bits(y: BytePtr, x: BytePtr, size: int, bits: int) -> None:
    packed_size = (size * bits + 7) >> 3
    index = 0
    for shift in range(0, 8, bits):
        length = min(packed_size, size - index)
        for i in range(0, length, LANES):
            store(y, index + i, length - i, load(x, i, length - i) >> shift & ((1 << bits) - 1))
        index += packed_size
