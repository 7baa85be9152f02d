"""Takes float samples and targets in with integer instructions only, with the results of the float kernels."""

from micro.kernels.contracts import entry_point
from micro.kernels.integer_reals import MAGNITUDE_MASK, convert_to_fixed, get_exponent, make_real
from micro.kernels.primitives import BytePtr, IntPtr
from micro.kernels.rescaling import MAX_UINT8
from micro.kernels.samples import INFINITY_BITS
from micro.kernels.state import CounterIndex, Status


@entry_point(writes="y[size]", reads="x[size], x_int8[size], counters[CounterIndex.COUNT], thresholds[255]")
def quantize_sample_integer(
    y: BytePtr, x: IntPtr, x_int8: BytePtr, counters: IntPtr, thresholds: IntPtr, multiplier: int, shift: int,
    zero_point: int, size: int,
) -> int:  # fmt: skip
    """A product underestimates each level. thresholds[k], the least magnitude above level k, makes it exact."""
    if counters[CounterIndex.INPUT_IS_INT8]:
        for i in range(size):
            y[i] = x_int8[i] ^ 128
        return Status.OK
    for i in range(size):
        magnitude = x[i] & MAGNITUDE_MASK
        if magnitude >= INFINITY_BITS:
            return Status.BAD_SAMPLE
        level = (magnitude >> 9 & 0x3FFF | 0x4000) * multiplier >> max(0, min(shift - get_exponent(magnitude), 31))
        while level < MAX_UINT8 and magnitude >= thresholds[level]:
            level += 1
        y[i] = max(0, zero_point - level) if x[i] < 0 else min(zero_point + level, MAX_UINT8)
    return Status.OK


@entry_point(reads="t[size]")
def check_class_targets_integer(t: IntPtr, size: int, highest: int, whole: int) -> int:
    for i in range(size):
        magnitude = t[i] & MAGNITUDE_MASK
        if magnitude > (0 if t[i] < 0 else highest):
            return Status.BAD_TARGET
        if whole != 0 and make_real(convert_to_fixed(magnitude, 0), 0) != magnitude:
            return Status.BAD_TARGET
    return Status.OK


@entry_point(writes="peak[1]", reads="t[size]")
def check_real_targets_integer(peak: IntPtr, t: IntPtr, size: int, accumulate: int) -> int:
    bits = peak[0] if accumulate else 0
    for i in range(size):
        bits = max(bits, t[i] & MAGNITUDE_MASK)
    peak[0] = bits
    return Status.BAD_TARGET if bits >= INFINITY_BITS else Status.OK
