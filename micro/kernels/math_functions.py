"""Elementary functions, implemented as kernels because libm rounding differs between targets."""

from micro.kernels.contracts import inline, noinline
from micro.kernels.primitives import *

FLOAT32_MAX = 3.4028234e38  # FLT_MAX; as `low` or `high` of a clamp, it disables that bound
ROUNDING_BIAS = 12582912.0  # 1.5 * 2**23: adding it rounds to the nearest integer, held in the low mantissa bits
ROUNDING_BIAS_BITS = 0x4B400000
SQRT_HALF_BITS = 0x3F3504F3


@inline
def clamp(v: FloatVector, low: float, high: float) -> FloatVector:
    """Propagates NaN, so that a diverged layer is detectable in the loss."""
    if low > -FLOAT32_MAX:
        v = where(v < low, splat(low), v)
    if high < FLOAT32_MAX:
        v = where(v > high, splat(high), v)
    return v


@inline
def clear_sign(v: FloatVector) -> FloatVector:
    return from_bits(to_bits(v) & 0x7FFFFFFF)


@noinline
def exp(x: FloatVector) -> FloatVector:
    """Accurate to 2 ULP. `x` is clamped to [-87, 88]."""
    x = clamp(x, -87.0, 88.0)
    k = to_bits(fma(x, 1.44269504, ROUNDING_BIAS)) - ROUNDING_BIAS_BITS
    r = fma(to_float_vector(k), 2.12194440e-4, fma(to_float_vector(k), -0.693359375, x))
    p = fma(fma(fma(r, 1.3933642e-3, 8.3691484e-3), r, 4.1666466e-2), r, 0.16666505)
    return fma(fma(fma(p, r, 0.5), r, 1.0), r, 1.0) * from_bits((k + 127) << 23)


@inline
def exp_or_zero(x: FloatVector) -> FloatVector:
    """exp(x), flushed to zero for x < -44: products of smaller values would be subnormal, and slow."""
    return where(x < -44.0, splat(0.0), exp(x))


@noinline
def log(x: float) -> float:
    """Natural logarithm for x >= 1. Returns NaN for infinity and NaN."""
    k = ((to_bits(x) & 0x7FFFFFFF) - SQRT_HALF_BITS) >> 23
    m = from_bits((to_bits(x) & 0x7FFFFFFF) - k * 0x800000)
    s = (m - 1.0) / (m + 1.0)
    z = s * s
    p = fma(fma(fma(z, 0.29579949, 0.39988781), z, 0.66666685), z, 2.0)
    return fma(float(k), 0.69314718, s * p) + (x - x)


@inline
def logistic(x: FloatVector) -> FloatVector:
    e = exp_or_zero(0.0 - clear_sign(x))
    return where(x < 0.0, e, splat(1.0)) / (e + 1.0)


@inline
def tanh(x: FloatVector) -> FloatVector:
    z = x * x
    series = fma(fma(fma(fma(z, 0.021869489, -0.053968254), z, 0.13333334), z, -0.33333334) * z, x, x)
    return where(z < 0.09, series, 1.0 - 2.0 / (exp(x + x) + 1.0))  # the series avoids cancellation near 0
