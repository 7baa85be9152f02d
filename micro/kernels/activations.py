"""Unary operators and softmax. Each gradient kernel overwrites dy with dx."""

from enum import IntEnum

from micro.kernels.contracts import entry_point, inline, noinline
from micro.kernels.math_functions import FLOAT32_MAX, clamp, exp, exp_or_zero, logistic, tanh
from micro.kernels.primitives import *


class ActivationFunction(IntEnum):
    """The derivative is computed from the output for members before LEAKY_RELU, and from the input for the others."""

    TANH = 0
    LOGISTIC = 1
    EXP = 2
    SQRT = 3
    RSQRT = 4
    LEAKY_RELU = 5
    HARD_SWISH = 6
    ABS = 7


@entry_point(writes="y[size]", reads="x[size]", overwrites="x")
def apply_activation(y: ActivationPtr, x: ActivationPtr, size: int, function: int, alpha: float) -> None:
    for i in range(0, size, LANES):
        v = load(x, i, size - i)
        if function == ActivationFunction.TANH:
            v = tanh(v)
        elif function == ActivationFunction.LOGISTIC:
            v = logistic(v)
        elif function == ActivationFunction.EXP:
            v = exp(v)
        elif function == ActivationFunction.SQRT:
            v = sqrt(v)
        elif function == ActivationFunction.RSQRT:
            v = divide(splat(1.0), sqrt(v))
        elif function == ActivationFunction.HARD_SWISH:
            v = v * clamp(fma(v, 0.16666667, 0.5), 0.0, 1.0)
        else:
            v = where(v > 0.0, v, v * alpha)
        store(y, i, size - i, v)


@entry_point(writes="dy[size]", reads="saved[size]")
def backprop_activation(dy: ActivationPtr, saved: ActivationPtr, size: int, function: int, alpha: float) -> None:
    for i in range(0, size, LANES):
        v = load(saved, i, size - i)
        if function == ActivationFunction.TANH:
            derivative = fma(0.0 - v, v, 1.0)
        elif function == ActivationFunction.LOGISTIC:
            derivative = v * (1.0 - v)
        elif function == ActivationFunction.EXP:
            derivative = v
        elif function == ActivationFunction.SQRT:
            derivative = divide(splat(0.5), v)
        elif function == ActivationFunction.RSQRT:
            derivative = v * v * v * -0.5
        elif function == ActivationFunction.HARD_SWISH:
            derivative = where(v > -3.0, where(v < 3.0, fma(v, 0.33333334, 0.5), splat(1.0)), splat(0.0))
        else:
            slope_at_zero = splat(alpha if function == ActivationFunction.LEAKY_RELU else 0.0)
            derivative = where(v > 0.0, splat(1.0), where(v < 0.0, splat(alpha), slope_at_zero))
        store(dy, i, size - i, load(dy, i, size - i) * derivative)


@entry_point(writes="y[size]", reads="x[size]", overwrites="x")
def clamp_values(y: ActivationPtr, x: ActivationPtr, size: int, low: float, high: float) -> None:
    """y = clamp(x, low, high), which implements ReLU, ReLU6 and the other bounded ReLUs."""
    for i in range(0, size, LANES):
        store(y, i, size - i, clamp(load(x, i, size - i), low, high))


@inline
def zero_if_clamped(y: FloatVector, low: float, high: float, v: FloatVector) -> FloatVector:
    if high < FLOAT32_MAX:
        v = where(y < high, v, splat(0.0))
    return where(y > low, v, splat(0.0))


@entry_point(writes="dy[size]", reads="y[size]")
def backprop_clamp(dy: ActivationPtr, y: ActivationPtr, size: int, low: float, high: float) -> None:
    for i in range(0, size, LANES):
        store(dy, i, size - i, zero_if_clamped(load(y, i, size - i), low, high, load(dy, i, size - i)))


@entry_point(writes="mask[(size + 7) // 8]", reads="y[size]")
def compute_clamp_mask(mask: BytePtr, y: ActivationPtr, size: int, low: float, high: float) -> None:
    """Sets bit k of mask[i] if low < y[k * mask_size + i] < high. This layout needs no cross-lane operation."""
    mask_size = (size + 7) >> 3
    for i in range(0, mask_size, LANES):
        bits = splat(0)
        for k in range(8):
            index = k * mask_size + i
            if index < size:
                unclamped = zero_if_clamped(load(y, index, min(mask_size - i, size - index)), low, high, splat(1.0))
                bits = where(unclamped > 0.0, bits | (1 << k), bits)
        store(mask, i, mask_size - i, bits)


@entry_point(writes="dy[size]", reads="mask[(size + 7) // 8]")
def apply_gradient_mask(dy: ActivationPtr, mask: BytePtr, size: int) -> None:
    mask_size = (size + 7) >> 3
    for k in range(8):
        length = min(mask_size, size - k * mask_size)
        for i in range(0, length, LANES):
            g = load(dy, k * mask_size + i, length - i)
            store(dy, k * mask_size + i, length - i, where(load(mask, i, length - i) & (1 << k) == 0, splat(0.0), g))


@noinline
def find_argmax(x: FloatPtr, start: int, size: int) -> int:
    argmax = 0
    maximum = x[start]
    for i in range(1, size):
        argmax = i if x[start + i] > maximum else argmax
        maximum = x[start + i] if x[start + i] > maximum else maximum
    return argmax


@noinline
def store_shifted_exp(y: FloatPtr, x: FloatPtr, start: int, size: int, maximum: float) -> float:
    """Stores y = exp(x - maximum) and returns the sum of y."""
    for i in range(0, size, LANES):
        store(y, start + i, size - i, exp_or_zero(load(x, start + i, size - i) - maximum))
    total = 0.0
    for i in range(size):
        total = total + y[start + i]
    return total


@noinline
def scale_in_place(y: FloatPtr, start: int, size: int, factor: float) -> None:
    for i in range(0, size, LANES):
        store(y, start + i, size - i, load(y, start + i, size - i) * factor)


@entry_point(writes="y[rows * size]", reads="x[rows * size]", overwrites="x")
def compute_softmax(y: FloatPtr, x: FloatPtr, rows: int, size: int) -> None:
    for start in range(0, rows * size, size):
        total = store_shifted_exp(y, x, start, size, x[start + find_argmax(x, start, size)])
        scale_in_place(y, start, size, 1.0 / total)


@entry_point(writes="dy[rows * size]", reads="y[rows * size]")
def backprop_softmax(dy: ActivationPtr, y: ActivationPtr, rows: int, size: int) -> None:
    for start in range(0, rows * size, size):
        dot = 0.0
        for i in range(size):
            dot = fma(load_scalar(dy, start + i), load_scalar(y, start + i), dot)
        for i in range(0, size, LANES):
            store(dy, start + i, size - i, (load(dy, start + i, size - i) - dot) * load(y, start + i, size - i))
