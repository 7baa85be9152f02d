"""Contiguous and strided elementwise arithmetic. Also implements broadcasting, axis reductions and data movement."""

from enum import IntEnum

from micro.kernels.contracts import entry_point, inline
from micro.kernels.primitives import *

Y_EXTENT = "y[contiguous_length, (height, y_stride_h), (width, y_stride_w)]"
A_EXTENT = "a[1, (contiguous_length, a_stride), (height, a_stride_h), (width, a_stride_w)]"
B_EXTENT = "b[1, (contiguous_length, b_stride), (height, b_stride_h), (width, b_stride_w)]"
X_TAPS = "(kernel_height, x_stride_kh), (kernel_width, x_stride_kw)"


class Operation(IntEnum):
    COPY = 0  # returns the first operand
    ADD = 1
    SUB = 2
    MUL = 3
    DIV = 4


@inline
def apply_operation(operation: int, a: FloatVector, b: FloatVector) -> FloatVector:
    if operation == Operation.ADD:
        a = a + b
    elif operation == Operation.MUL:
        a = a * b
    elif operation == Operation.SUB:
        a = a - b
    elif operation == Operation.DIV:
        a = divide(a, b)
    return a


@inline
def store_or_accumulate(y: ActivationPtr, index: int, n: int, v: FloatVector, accumulate: int) -> None:
    store(y, index, n, load(y, index, n) + v if accumulate else v)


@entry_point(writes="y[size]", reads="a[size], b[size]", overwrites="a b")
def apply_binary(
    y: ActivationPtr, a: ActivationPtr, b: ActivationPtr, operation: int, accumulate: int, size: int
) -> None:
    """y (+)= operation(a, b)"""
    for i in range(0, size, LANES):
        result = apply_operation(operation, load(a, i, size - i), load(b, i, size - i))
        store_or_accumulate(y, i, size - i, result, accumulate)


@entry_point(writes=Y_EXTENT, reads=f"{A_EXTENT}, {B_EXTENT}")
def apply_binary_strided(
    y: ActivationPtr, a: ActivationPtr, b: ActivationPtr, operation: int, accumulate: int, scale: float,
    contiguous_length: int, a_stride: int, b_stride: int, height: int, y_stride_h: int, a_stride_h: int,
    b_stride_h: int, width: int, y_stride_w: int, a_stride_w: int, b_stride_w: int,
) -> None:  # fmt: skip
    """y (+)= scale * operation(a, b). The innermost strides `a_stride` and `b_stride` are 1, or 0 to broadcast."""
    for i in range(height):
        for j in range(width):
            a_index = i * a_stride_h + j * a_stride_w
            b_index = i * b_stride_h + j * b_stride_w
            for k in range(0, contiguous_length, LANES):
                lhs = load(a, a_index + k, contiguous_length - k) if a_stride else splat(load_scalar(a, a_index))
                rhs = load(b, b_index + k, contiguous_length - k) if b_stride else splat(load_scalar(b, b_index))
                v = apply_operation(operation, lhs, rhs) * scale
                store_or_accumulate(y, i * y_stride_h + j * y_stride_w + k, contiguous_length - k, v, accumulate)


@entry_point(
    writes="y[contiguous_length, (width, y_stride_w)]", reads=f"x[contiguous_length, (width, x_stride_w), {X_TAPS}]"
)
def sum_strided(
    y: ActivationPtr, x: ActivationPtr, accumulate: int, scale: float, contiguous_length: int, width: int,
    y_stride_w: int, x_stride_w: int, kernel_height: int, x_stride_kh: int, kernel_width: int, x_stride_kw: int,
) -> None:  # fmt: skip
    """y (+)= scale * the sum of x over `kernel_height` by `kernel_width` positions, accumulated in float32."""
    for p in range(width):
        for k in range(0, contiguous_length, LANES):
            total = splat(0.0)
            for i in range(kernel_height):
                for j in range(kernel_width):
                    index = p * x_stride_w + i * x_stride_kh + j * x_stride_kw + k
                    total = total + load(x, index, contiguous_length - k)
            store_or_accumulate(y, p * y_stride_w + k, contiguous_length - k, total * scale, accumulate)
