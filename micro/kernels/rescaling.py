"""Requantizes int32 accumulators, with the same rounding as LiteRT's reference kernels.

Quantized activations are stored as uint8: the int8 value plus 128. A scale is multiplier / 2**31 * 2**shift.
"""

from micro.kernels.contracts import inline
from micro.kernels.primitives import *

MAX_UINT8 = 255
ROUND_HIGH = 0x40000000  # the addend with which multiply_high rounds to nearest


@inline
def clamp_nonnegative(v: IntVector) -> IntVector:
    return where(v > 0, v, splat(0))


@inline
def rescale_down(v: IntVector, multiplier: IntVector, shift: IntVector) -> IntVector:
    """Requires shift < 0. Rounds twice: ties up after the product, and ties away from zero after the shift."""
    doubled = (multiply_high(v, multiplier, splat(ROUND_HIGH)) + (v >> 31)) >> ((-1 - shift) & 31)
    return (doubled + 1) >> 1


@inline
def rescale(v: IntVector, multiplier: IntVector, shift: IntVector) -> IntVector:
    left_shifted = multiply_high(v << clamp_nonnegative(shift), multiplier, splat(ROUND_HIGH))
    return where(shift < 0, rescale_down(v, multiplier, shift), left_shifted)


@inline
def rescale_once(v: IntVector, multiplier: IntVector, multiplier_low: IntVector, shift: IntVector) -> IntVector:
    """Emulates a float64 product with one rounding. `multiplier_low` extends `multiplier` by 31 low-order bits."""
    sign = v >> 31
    left_shift = clamp_nonnegative(shift + 1)
    v_abs = (v ^ sign) - sign
    limit = splat(0x7FFFFFFF) >> left_shift  # larger magnitudes saturate
    v_abs = where(v_abs > limit, limit, v_abs) << left_shift
    low_product = multiply_high(v_abs, multiplier_low, splat(0))
    doubled = multiply_high(v_abs, multiplier, low_product) >> (left_shift - shift - 1)
    return (((doubled + 1) >> 1) ^ sign) - sign


@inline
def saturate(v: IntVector, low: int, high: int) -> IntVector:
    """Clamps to [low, high]. The [0, 255] clamp is separate because a Cortex-M applies it in one instruction."""
    if low > 0 or high < MAX_UINT8:
        v = where(v < low, splat(low), where(v > high, splat(high), v))
    return clamp_nonnegative(where(v > MAX_UINT8, splat(MAX_UINT8), v))
