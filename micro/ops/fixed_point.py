"""The constants of the int8 kernels. Each formula follows LiteRT's reference kernels, down to its precision."""

import math
from collections.abc import Callable

import numpy as np

from micro.graph.model import Array
from micro.graph.quantization import MAX_LEVEL, QuantizationParams, round_half_away
from micro.kernels.activations import ActivationFunction

ALL_LEVELS = np.arange(MAX_LEVEL + 1)
DISTANCE_BITS = 26  # below the point, in the argument of a softmax's exponential

IN_FLOAT: dict[ActivationFunction, Callable[[Array], Array]] = {
    ActivationFunction.TANH: np.tanh,
    ActivationFunction.EXP: np.exp,
    ActivationFunction.SQRT: np.sqrt,
    ActivationFunction.RSQRT: lambda x: 1 / np.sqrt(x),
}


def quantize_multiplier(scale: Array | float) -> tuple[Array, Array]:
    """The multiplier and the shift that `rescale` takes."""
    mantissa, shift = np.frexp(np.asarray(scale, np.float64))
    multiplier = round_half_away(mantissa * 2.0**31).astype(np.int64)
    carry, vanishes = multiplier >> 31, shift < -31
    return np.where(vanishes, 0, multiplier >> carry), np.where(vanishes, -31, np.minimum(shift + carry, 30))


def quantize_multiplier_62bit(scale: Array | float) -> tuple[Array, Array, Array]:
    """The same for `rescale_once`. Half a unit more makes a product reach a tie that float64 would round up to."""
    mantissa, shift = np.frexp(np.asarray(scale, np.float64))
    bits = np.where(shift < -31, 0, (mantissa * 2.0**62).astype(np.int64) + 256)
    return bits >> 31, bits & 0x7FFFFFFF, np.clip(shift, -31, 29)


def divide_in_float32(a: float, b: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.clip(np.float32(a) / np.float32(b), -1e30, 1e30))


def multiply_fractions(a: Array | int, b: Array | int, bits: int = 31) -> Array:
    """Returns the rounded product of two fixed-point fractions."""
    return np.asarray((np.asarray(a, np.int64) * b + (1 << bits - 1)) >> bits)


def shift_rounded(x: Array, bits: int) -> Array:
    """Shifts right with rounding, or left if `bits` is negative."""
    return round_half_away(x / 2.0**bits).astype(np.int64)


def rescale_integers(x: Array, scale: float) -> Array:
    multiplier, shift = map(int, quantize_multiplier(abs(scale)))
    once = multiply_fractions(np.clip(x << max(shift, 0), -(1 << 31), 1 << 31), multiplier)
    return np.asarray(shift_rounded(once, max(-shift, 0)) * (-1 if scale < 0 else 1))


def tabulate_linear(x: QuantizationParams, y: QuantizationParams, slope_below_zero: float) -> Array:
    """This and the next two give the result for each level, in steps from its zero."""
    steps, below = ALL_LEVELS - x.zero_point, float(np.float32(x.scale) * np.float32(slope_below_zero))
    negative, positive = (rescale_integers(steps, divide_in_float32(scale, y.scale)) for scale in (below, x.scale))
    return np.where(steps < 0, negative, positive)


def tabulate_hard_swish(x: QuantizationParams, y: QuantizationParams) -> Array:
    """In 16 bits throughout."""

    def quantize_multiplier_16bit(scale: float) -> tuple[int, int]:
        multiplier, shift = map(int, quantize_multiplier(divide_in_float32(x.scale / 128, scale)))
        return min((multiplier + 0x8000) >> 16, 0x7FFF), shift

    to_output, output_shift = quantize_multiplier_16bit(y.scale)
    to_gate, gate_shift = quantize_multiplier_16bit(3 / 32768)
    value = (ALL_LEVELS - x.zero_point) << 7
    gate = multiply_fractions(np.clip(value << max(gate_shift - 1, 0), -0x8000, 0x7FFF), to_gate, 15)
    gate = (np.clip(shift_rounded(gate, -min(gate_shift, 1)), -0x8000, 0x7FFF) + 0x8000) >> 1
    return shift_rounded(np.trunc(gate * multiply_fractions(value, to_output, 15) / 0x8000), -output_shift)


def tabulate_function(
    function: ActivationFunction, alpha: float, x: QuantizationParams, y: QuantizationParams
) -> Array:
    if function in (ActivationFunction.LEAKY_RELU, ActivationFunction.ABS):
        return tabulate_linear(x, y, alpha)
    if function == ActivationFunction.HARD_SWISH:
        return tabulate_hard_swish(x, y)
    real = (np.float32(x.scale) * (ALL_LEVELS - x.zero_point).astype(np.float32)).astype(np.float64)
    with np.errstate(all="ignore"):  # numpy's float32 functions differ between processors, so these round float64's
        if function == ActivationFunction.LOGISTIC:
            result = 1 / (1 + np.exp(-real).astype(np.float32))
        else:
            result = IN_FLOAT[function](real).astype(np.float32)
        return round_half_away(np.nan_to_num(result * (1 / np.float32(y.scale))))


def build_exp_table(scale: float) -> Array:
    """exp(-scale * distance) as 31-bit fractions: a series for the part below a quarter, and a factor for each bit."""
    multiplier, shift = map(int, quantize_multiplier(min(scale * 2**DISTANCE_BITS, 2.0**30 - 1)))
    quarter, shift = 1 << DISTANCE_BITS - 2, max(shift, 0)
    argument = multiply_fractions(-ALL_LEVELS << shift, multiplier)
    rest = (argument & quarter - 1) - quarter
    x = (rest << 31 - DISTANCE_BITS) + (1 << 28)  # from -1/8
    square = multiply_fractions(x, x)
    fourth, cube = multiply_fractions(square, square), multiply_fractions(square, x)
    higher = multiply_fractions(shift_rounded(fourth, 2) + cube, round(2**31 / 3))
    middle = round(math.exp(-1 / 8) * 2**31)
    result = middle + multiply_fractions(x + shift_rounded(higher + square, 1), middle)
    for bit in range(7):
        factor = round(math.exp(-(2**bit) / 4) * 2**31)
        result = np.where((rest - argument) & quarter << bit, multiply_fractions(result, factor), result)
    counts = np.less_equal(ALL_LEVELS << shift, 31 << DISTANCE_BITS)
    return np.where(argument == 0, 0x7FFFFFFF, result * counts).astype(np.int32)
