"""Conversions between float16 and float32 in integer instructions, for CPUs without float16 instructions.

LLVM would call its compiler runtime instead, which a Python process lacks. The results have the same bits as F16C's.
"""

from typing import Any

from llvmlite import ir

F32, I16, I32 = ir.FloatType(), ir.IntType(16), ir.IntType(32)
MANTISSA_SHIFT = 13  # 23 - 10 bits
BIAS_DIFFERENCE = (127 - 15) << 23


def get_types(value: Any) -> list[Any]:
    """float32, int16 and int32, with as many lanes as `value`."""
    is_vector = isinstance(value.type, ir.VectorType)
    return [ir.VectorType(element, value.type.count) if is_vector else element for element in (F32, I16, I32)]


def extend_float16(b: Any, stored: Any) -> Any:
    """`stored` holds the bits of float16 values."""
    floats, _, ints = get_types(stored)
    bits = b.zext(stored, ints)
    magnitude, sign = b.and_(bits, ints(0x7FFF)), b.shl(b.and_(bits, ints(0x8000)), ints(16))
    shifted = b.shl(magnitude, ints(MANTISSA_SHIFT))
    subnormal = b.bitcast(b.fmul(b.sitofp(magnitude, floats), floats(2.0**-24)), ints)
    result = b.select(b.icmp_signed("<", magnitude, ints(0x400)), subnormal, b.add(shifted, ints(BIAS_DIFFERENCE)))
    result = b.select(b.icmp_signed("==", magnitude, ints(0x7C00)), ints(0x7F800000), result)
    result = b.select(b.icmp_signed(">", magnitude, ints(0x7C00)), b.or_(shifted, ints(0x7FC00000)), result)
    return b.bitcast(b.or_(result, sign), floats)


def round_to_float16(b: Any, value: Any) -> Any:
    """Returns the bits. Ties round to even."""
    floats, shorts, ints = get_types(value)
    bits = b.bitcast(value, ints)
    magnitude, sign = b.and_(bits, ints(0x7FFFFFFF)), b.and_(b.lshr(bits, ints(16)), ints(0x8000))
    truncated = b.lshr(magnitude, ints(MANTISSA_SHIFT))
    increment = b.add(b.and_(truncated, ints(1)), ints(0xFFF - BIAS_DIFFERENCE))
    normal = b.lshr(b.add(magnitude, increment), ints(MANTISSA_SHIFT))
    # The last bit of 0.5 is worth 2**-24, so this addition rounds to a multiple of float16's smallest subnormal.
    subnormal = b.sub(b.bitcast(b.fadd(b.bitcast(magnitude, floats), floats(0.5)), ints), ints(0x3F000000))
    nan = b.or_(b.and_(truncated, ints(0x3FF)), ints(0x7E00))
    result = b.select(b.icmp_signed("<", magnitude, ints(0x38800000)), subnormal, normal)  # below 2**-14
    result = b.select(b.icmp_signed(">=", magnitude, ints(0x47800000)), ints(0x7C00), result)  # from 2**16
    result = b.select(b.icmp_signed(">", magnitude, ints(0x7F800000)), nan, result)
    return b.trunc(b.or_(result, sign), shorts)
