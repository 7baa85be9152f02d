"""Scales, rates and losses as a mantissa and an exponent, computed with integer instructions only.

A "real" is an int with the bit layout of a float32, so the state and the targets have one format in every precision.
Products and quotients keep 15 bits. Results saturate instead of becoming infinite, and small ones become zero.
"""

from micro.kernels.contracts import inline, noinline

MAGNITUDE_MASK = 0x7FFFFFFF
MAX_REAL = 0x7F7FFFFF
REAL_ONE = 0x3F800000
MAX_FIXED = 0x3FFFFFFF
MANTISSA_OFFSET = 150  # real = get_mantissa(real) * 2**(get_exponent(real) - MANTISSA_OFFSET)


@inline
def get_exponent(real: int) -> int:
    return real >> 23 & 0xFF


@inline
def get_mantissa(real: int) -> int:
    """24 bits, with no sign."""
    return real & 0x7FFFFF | 0x800000 if get_exponent(real) else 0


@inline
def get_short_mantissa(real: int) -> int:
    """15 bits, rounded. `real` must not be zero."""
    return ((real & 0x7FFFFF) + 0x800100) >> 9


@inline
def negate_real(real: int) -> int:
    return real & MAGNITUDE_MASK if real < 0 else real - MAGNITUDE_MASK - 1


@inline
def shift_rounded(value: int, shift: int) -> int:
    """value * 2**-shift. Ties round up."""
    return ((value >> min(shift - 1, 31)) + 1) >> 1 if shift > 0 else value << -shift


@noinline
def make_real(value: int, exponent: int) -> int:
    """Returns value * 2**exponent, truncated to 24 bits."""
    magnitude = max(value, -value)
    if magnitude == 0:
        return 0
    while magnitude < 0x4000000:
        magnitude = magnitude << 5
        exponent -= 5
    while magnitude < 0x40000000:
        magnitude += magnitude
        exponent -= 1
    exponent += MANTISSA_OFFSET + 7
    if exponent < 1:
        return 0
    real = MAX_REAL if exponent > 254 else exponent << 23 | magnitude >> 7 & 0x7FFFFF
    return negate_real(real) if value < 0 else real


@noinline
def convert_to_fixed(real: int, fraction_bits: int) -> int:
    """Returns real * 2**fraction_bits, rounded, and limited to MAX_FIXED in magnitude."""
    shift = MANTISSA_OFFSET - get_exponent(real) - fraction_bits
    magnitude = MAX_FIXED if shift < -6 else shift_rounded(get_mantissa(real), shift)
    return -magnitude if real < 0 else magnitude


@inline
def scale_real(real: int, exponent: int) -> int:
    """Returns real * 2**exponent."""
    if get_exponent(real) == 0 or get_exponent(real) + exponent < 1:
        return 0
    return real + min(exponent, 254 - get_exponent(real)) * 0x800000


@noinline
def multiply_reals(a: int, b: int) -> int:
    if get_exponent(a) == 0 or get_exponent(b) == 0:
        return 0
    product = get_short_mantissa(a) * get_short_mantissa(b)  # from 2**28 to 2**30
    exponent = get_exponent(a) + get_exponent(b) - 127
    if product >= 0x20000000:
        product = product >> 1
        exponent += 1
    if exponent < 1:
        return 0
    real = MAX_REAL if exponent > 253 else ((exponent - 1) << 23) + (product >> 5)
    return negate_real(real) if a ^ b < 0 else real


@noinline
def divide_reals(a: int, b: int) -> int:
    """Both are nonnegative. A zero `b` gives zero."""
    if get_exponent(b) == 0:
        return 0
    return make_real((get_mantissa(a) << 7) // get_short_mantissa(b), get_exponent(a) - get_exponent(b) - 16)


@noinline
def add_reals(a: int, b: int) -> int:
    exponent = max(get_exponent(a), get_exponent(b))
    first = get_mantissa(a) << 5 >> min(exponent - get_exponent(a), 31)
    second = get_mantissa(b) << 5 >> min(exponent - get_exponent(b), 31)
    return make_real((-first if a < 0 else first) + (-second if b < 0 else second), exponent - MANTISSA_OFFSET - 5)


@noinline
def compute_real_root(real: int) -> int:
    """The square root, by Newton's method from an estimate that halves the exponent."""
    root = (real >> 1) + (REAL_ONE >> 1)
    for _ in range(3):
        root = scale_real(add_reals(root, divide_reals(real, root)), -1)
    return root
