"""The primitives that kernels call. Each target implements them; this pure Python version is the specification.

Here a FloatVector is one float. The host uses a vector register, and C four scalar registers. Operators and comparisons
are lanewise, and a scalar operand is broadcast. `n` is the number of active lanes: the others load unspecified values,
from up to OVERREAD_BYTES bytes past the data, and are never stored.

Pure Python has no fused multiply-add and may compute in float64, so it matches the other targets only up to rounding.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any, Protocol

LANES = 1
ROWS = 4
INT_ROWS = 1
OVERREAD_BYTES = 64


class Pointer[T](Protocol):
    def __getitem__(self, index: int, /) -> T: ...
    def __setitem__(self, index: int, value: T, /) -> None: ...


FloatPtr = Pointer[float]
ActivationPtr = Pointer[float]  # activations and their gradients: float32, or float16 in mixed precision
IntPtr = Pointer[int]
BytePtr = Pointer[int]
Int8Ptr = Pointer[int]
BaseAddresses = Any  # one for each AddressSpace

FloatVector = float
IntVector = int
Tile = tuple[float, ...]  # ROWS of FloatVector
IntAccumulators = int  # INT_ROWS of IntVector
RowOffsets = Sequence[int]  # an offset for each row of a Tile
ColumnBlock = tuple[FloatPtr, int]  # four columns of LANES rows


def fma(a: float, b: float, c: float) -> float:
    """a * b + c, rounded once. For scalars and FloatVector."""
    return a * b + c


def sqrt(x: float) -> float:
    return math.sqrt(x) if x >= 0 else float("nan")


def divide(a: float, b: float) -> float:
    """a / b where b may be zero, without raising ZeroDivisionError."""
    return a / b if b else a * math.copysign(float("inf"), b)


def to_bits(x: float) -> int:
    return int(struct.unpack("<i", struct.pack("<f", x))[0])


def from_bits(x: int) -> float:
    return float(struct.unpack("<f", struct.pack("<I", x & 0xFFFFFFFF))[0])


def splat[T](x: T) -> T:
    """FloatVector from a float, IntVector from an int."""
    return x


def get_first_lane(v: FloatVector) -> float:
    return v


def reduce_max(v: FloatVector) -> float:
    return v


def sum_lanes(v: IntVector) -> int:
    return v


def reduce_add(total: float, v: FloatVector) -> float:
    """Adds the lanes of v to `total`, in order."""
    return total + v


def to_float_vector(v: IntVector) -> FloatVector:
    return float(v)


def where[T](condition: bool, if_true: T, if_false: T) -> T:
    return if_true if condition else if_false


def is_finite(v: FloatVector, n: int) -> bool:
    """Whether the first n lanes are all finite."""
    return math.isfinite(v)


def update_peak(peak: int, v: FloatVector, n: int) -> int:
    """The largest of `peak` and the bits of the first n lanes' magnitudes. Those of NaN are above infinity's."""
    return max(peak, to_bits(v) & 0x7FFFFFFF)


def load_scalar(p: ActivationPtr, index: int) -> float:
    """Activations may be float16, so kernels never index them directly."""
    return p[index]


def iterate_nonzero(p: ActivationPtr, size: int, include_zeros: int = 0) -> list[int]:
    """For a `for` loop: the indices at which p is not +0, or all indices if `include_zeros`."""
    return [index for index in range(size) if include_zeros or p[index]]


def load[T](p: Pointer[T], index: int, n: int) -> T:
    """FloatVector from FloatPtr and ActivationPtr, IntVector from the other pointers. n is at least 1."""
    return p[index]


def store[T](p: Pointer[T], index: int, n: int, v: T) -> None:
    p[index] = v


def copy_bytes(y: BytePtr, y_index: int, x: BytePtr, index: int, size: int) -> None:
    """Never overreads, so it is safe on the caller's buffers. The two ranges must be disjoint or identical."""
    for i in range(size):
        y[y_index + i] = x[index + i]


def clear_bytes(y: BytePtr, index: int, size: int) -> None:
    for i in range(size):
        y[index + i] = 0


def make_row_offsets(first: int, count: int, width: int, stride_h: int, stride_w: int) -> RowOffsets:
    """Offsets of the row-major grid positions first, first + 1, ... Positions from `count` on repeat the last one."""
    positions = [min(first + j, count - 1) for j in range(ROWS)]
    return [position // width * stride_h + position % width * stride_w for position in positions]


def get_row_offset(rows: RowOffsets, j: int) -> int:
    return rows[j]


def splat_tile(v: FloatVector) -> Tile:
    return v, v, v, v


def get_tile_row(t: Tile, j: int) -> FloatVector:
    return t[j]


def load_tile(p: FloatPtr, rows: RowOffsets, index: int, n: int) -> Tile:
    """From FloatPtr or ActivationPtr."""
    return p[index + rows[0]], p[index + rows[1]], p[index + rows[2]], p[index + rows[3]]


def add_outer(t: Tile, a: ActivationPtr, rows: RowOffsets, index: int, v: FloatVector) -> Tile:
    """Adds a[index + rows[j]] * v to each row j."""
    return (
        a[index + rows[0]] * v + t[0],
        a[index + rows[1]] * v + t[1],
        a[index + rows[2]] * v + t[2],
        a[index + rows[3]] * v + t[3],
    )


def add_lanewise(t: Tile, a: FloatPtr, rows: RowOffsets, index: int, n: int, v: FloatVector) -> Tile:
    """Adds load(a, index + rows[j], n) * v to each row j. `a` is a FloatPtr or an ActivationPtr."""
    return add_outer(t, a, rows, index, v)


def load_columns(p: FloatPtr, index: int, stride: int, n: int) -> ColumnBlock:
    """Transposes in registers: lane i of column j is p[index + i * stride + j], for i < n and j < 4."""
    return p, index


def get_column(block: ColumnBlock, j: int) -> FloatVector:
    return block[0][block[1] + j]


def multiply_high(a: int, b: int, c: int) -> int:
    """(a * b + c) >> 31, in 64 bits. For three ints or three IntVector."""
    return (a * b + c) >> 31


def splat_accumulators(v: IntVector) -> IntAccumulators:
    return v


def get_accumulator_row(t: IntAccumulators, j: int) -> IntVector:
    return t


def max_accumulators(a: IntAccumulators, b: IntAccumulators) -> IntAccumulators:
    """The lanewise maximum."""
    return max(a, b)


def add_int_dots(
    t: IntAccumulators, x: BytePtr, index: int, stride: int, count: int, w: Int8Ptr, w_index: int, n: int
) -> IntAccumulators:
    """Adds to lane i the dot product of x[index:][:4] and w[w_index + 4 * i:][:4]. `w_index` is a multiple of 4.

    Row j < `count` reads x at a further offset of j * `stride`. Where the weight is zero, x may be out of bounds.
    """
    for k in range(4):
        if w[w_index + k]:
            t += x[index + k] * w[w_index + k]
    return t


def add_int_products(
    t: IntAccumulators, x: BytePtr, index: int, stride: int, count: int, w: Int8Ptr, w_index: int, n: int
) -> IntAccumulators:
    """Adds x[index + i] * w[w_index + i] to lane i, with rows as in add_int_dots."""
    return t + x[index] * w[w_index]
