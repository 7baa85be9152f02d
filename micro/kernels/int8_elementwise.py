"""Int8 kernels for operators without weights."""

from enum import IntEnum

from micro.kernels.contracts import entry_point, inline, noinline
from micro.kernels.elementwise import A_EXTENT, B_EXTENT, X_TAPS, Y_EXTENT, Operation
from micro.kernels.primitives import *
from micro.kernels.rescaling import MAX_UINT8, ROUND_HIGH, rescale, rescale_once, saturate

ADDEND_BITS = 20  # left shift of each ADD or SUB operand before rescaling
SUM_BITS = 12  # integer bits of the softmax accumulator
ONE_Q29 = 0x20000000  # 1.0 with 2 integer bits and 29 fractional bits, the format of the Newton-Raphson iteration
NEWTON_INTERCEPT, NEWTON_SLOPE = 1515870810, -1010580540  # 48/17 and -32/17


class ScaleIndex(IntEnum):
    """Field offsets within one record of `scales`. The records are ordered y, a, b."""

    ZERO_POINT = 0
    MULTIPLIER = 1
    SHIFT = 2
    COUNT = 3


class Reduction(IntEnum):
    MAX = 0
    SUM = 1
    AVERAGE = 2  # a sum that is rescaled with a single rounding


@entry_point(writes="y[size]", reads="x[size], table[256]", overwrites="x")
def apply_lookup_table(y: BytePtr, x: BytePtr, table: BytePtr, size: int) -> None:
    for i in range(size):
        y[i] = table[x[i]]


@inline
def apply_scale(v: IntVector, scales: IntPtr, index: int) -> IntVector:
    return rescale(v, splat(scales[index + ScaleIndex.MULTIPLIER]), splat(scales[index + ScaleIndex.SHIFT]))


@inline
def apply_int8_operation(operation: int, a: IntVector, b: IntVector, scales: IntPtr) -> IntVector:
    a = a - scales[ScaleIndex.COUNT + ScaleIndex.ZERO_POINT]
    b = b - scales[2 * ScaleIndex.COUNT + ScaleIndex.ZERO_POINT]
    if operation == Operation.MUL:
        a = a * b
    else:
        a = apply_scale(a << ADDEND_BITS, scales, ScaleIndex.COUNT)
        b = apply_scale(b << ADDEND_BITS, scales, 2 * ScaleIndex.COUNT)
        a = a + b if operation == Operation.ADD else a - b
    return apply_scale(a, scales, 0) + scales[ScaleIndex.ZERO_POINT]


@entry_point(writes=Y_EXTENT, reads=f"{A_EXTENT}, {B_EXTENT}, scales[9 if operation else 0]")
def apply_binary_int8(
    y: BytePtr, a: BytePtr, b: BytePtr, operation: int, scales: IntPtr, low: int, high: int, contiguous_length: int,
    a_stride: int, b_stride: int, height: int, y_stride_h: int, a_stride_h: int, b_stride_h: int, width: int,
    y_stride_w: int, a_stride_w: int, b_stride_w: int,
) -> None:  # fmt: skip
    """y = operation(a, b). The innermost strides `a_stride` and `b_stride` are 1, or 0 to broadcast."""
    for i in range(height):
        for j in range(width):
            a_index = i * a_stride_h + j * a_stride_w
            b_index = i * b_stride_h + j * b_stride_w
            for k in range(0, contiguous_length, LANES):
                v = load(a, a_index + k, contiguous_length - k) if a_stride else splat(a[a_index])
                if operation != Operation.COPY:
                    rhs = load(b, b_index + k, contiguous_length - k) if b_stride else splat(b[b_index])
                    v = saturate(apply_int8_operation(operation, v, rhs, scales), low, high)
                store(y, i * y_stride_h + j * y_stride_w + k, contiguous_length - k, v)


@entry_point(writes=Y_EXTENT, reads=f"x[contiguous_length, (height, x_stride_h), (width, x_stride_w), {X_TAPS}]")
def reduce_int8(
    y: BytePtr, x: BytePtr, reduction: int, initial_value: int, multiplier: int, multiplier_low: int, shift: int,
    zero_point: int, low: int, high: int, contiguous_length: int, height: int, y_stride_h: int, x_stride_h: int,
    width: int, y_stride_w: int, x_stride_w: int, kernel_height: int, x_stride_kh: int, kernel_width: int,
    x_stride_kw: int,
) -> None:  # fmt: skip
    for py in range(height):
        for px in range(width):
            for k in range(0, contiguous_length, LANES):
                total = splat(initial_value)
                for i in range(kernel_height):
                    for j in range(kernel_width):
                        index = py * x_stride_h + px * x_stride_w + i * x_stride_kh + j * x_stride_kw + k
                        v = load(x, index, contiguous_length - k)
                        total = where(v > total, v, total) if reduction == Reduction.MAX else total + v
                if reduction == Reduction.SUM:
                    total = rescale(total, splat(multiplier), splat(shift))
                elif reduction == Reduction.AVERAGE:
                    total = rescale_once(total, splat(multiplier), splat(multiplier_low), splat(shift))
                index = py * y_stride_h + px * y_stride_w + k
                store(y, index, contiguous_length - k, saturate(total + zero_point, low, high))


@noinline
def compute_reciprocal(divisor: int) -> int:
    """Returns 0.5 / divisor in Q31, for a Q31 `divisor` in [0.5, 1), using three Newton-Raphson iterations."""
    x = NEWTON_INTERCEPT + multiply_high(divisor, NEWTON_SLOPE, ROUND_HIGH)
    for _ in range(3):
        x += 4 * multiply_high(x, ONE_Q29 - multiply_high(divisor, x, ROUND_HIGH), ROUND_HIGH)
    return 2 * x if x < 2 * ONE_Q29 else 0x7FFFFFFF


@entry_point(writes="y[rows * classes]", reads="x[rows * classes], exp_table[256]", overwrites="x")
def compute_softmax_int8(y: BytePtr, x: BytePtr, exp_table: IntPtr, rows: int, classes: int) -> None:
    """`exp_table[d]` is the Q31 exponential of an input d below the row maximum. The scale of y is 1/256."""
    for start in range(0, rows * classes, classes):
        maximum = 0
        for i in range(start, start + classes):
            maximum = max(maximum, x[i])
        total = 0
        for i in range(start, start + classes):
            total += ((exp_table[maximum - x[i]] >> (SUM_BITS - 1)) + 1) >> 1
        shift = 33
        while total < 2 * ONE_Q29:
            total *= 2
            shift -= 1
        scale = compute_reciprocal(total)
        for i in range(start, start + classes):
            probability = multiply_high(scale, exp_table[maximum - x[i]], ROUND_HIGH)
            y[i] = min(((probability >> min(shift, 31)) + 1) >> 1, MAX_UINT8)
