"""The losses of integer training, for one sample. They take int8 logits or predictions z and write their gradient dz.

`scale`, the weights, the targets and the totals are reals. Probabilities and powers of two have 15 fraction bits.
"""

from micro.kernels.contracts import entry_point, inline, noinline
from micro.kernels.integer_backward import fit_gradient_shift, saturate_gradient
from micro.kernels.integer_reals import (
    MAGNITUDE_MASK,
    MANTISSA_OFFSET,
    REAL_ONE,
    add_reals,
    convert_to_fixed,
    get_exponent,
    get_short_mantissa,
    make_real,
    multiply_reals,
    negate_real,
    scale_real,
    shift_rounded,
)
from micro.kernels.primitives import BytePtr, Int8Ptr, IntPtr

ONE_Q15 = 0x8000
REAL_LOG2_E = 0x3FB8AA3B
REAL_LN_2 = 0x3F317218
WRITES = "dz[size + 1], totals[2]"
READS = "z[size], exponent[1]"


@noinline
def compute_negative_power(distance: int, log2_scale: int) -> int:
    """Returns 2**(-distance * log2_scale), by a cubic for the fraction. `distance` is from 0 to 255."""
    shift = MANTISSA_OFFSET - 24 - get_exponent(log2_scale)
    if shift < -7:
        return 0 if distance else ONE_Q15
    power = shift_rounded(distance * get_short_mantissa(log2_scale), shift)
    fraction = power & 0x7FFF
    value = ONE_Q15 - (fraction * (22663 - (fraction * (7582 - (fraction * 1303 >> 15)) >> 15)) >> 15)
    return shift_rounded(value, power >> 15)


@noinline
def compute_integer_log(value: int) -> int:
    """Returns the natural logarithm of value / 2**15 as a real. `value` is at least 2**15."""
    log2 = 0
    while value >= 2 * ONE_Q15:
        value = value >> 1
        log2 += 1
    value -= ONE_Q15  # the fraction, whose square fits an int32
    for _ in range(14):
        value += value + ((value * value + 0x4000) >> 15)
        log2 += log2
        if value >= ONE_Q15:
            value = (value - ONE_Q15) >> 1
            log2 += 1
    return multiply_reals(make_real(log2, -14), REAL_LN_2)


@inline
def append_gradient(dz: Int8Ptr, index: int, value: int, shift: int) -> int:
    shift = fit_gradient_shift(dz, index, max(value, -value), shift)
    dz[index] = shift_rounded(value, shift)
    return shift


@inline
def append_probability_error(dz: Int8Ptr, index: int, error: int, loss_weight: int, shift: int) -> int:
    """The stored gradient is in units of 2**get_error_exponent(loss_weight)."""
    return append_gradient(dz, index, max(-ONE_Q15, min(error, ONE_Q15)) * get_short_mantissa(loss_weight), shift)


@inline
def get_error_exponent(loss_weight: int) -> int:
    return get_exponent(loss_weight) - MANTISSA_OFFSET + 9 - 15


@entry_point(writes=WRITES, reads=f"{READS}, targets[size // (classes if sparse else 1)]")
def compute_cross_entropy_integer(
    dz: Int8Ptr, z: BytePtr, exponent: BytePtr, targets: IntPtr, totals: IntPtr, scale: int, size: int,
    loss_weight: int, accuracy_weight: int, classes: int, sparse: int,
) -> None:  # fmt: skip
    scale = scale_real(scale, exponent[0])
    log2_scale = multiply_reals(scale, REAL_LOG2_E)
    shift = 0
    group = 0
    for start in range(0, size, classes):
        predicted = start
        label = start + max(0, min(convert_to_fixed(targets[group], 0), classes - 1)) if sparse else start
        for i in range(start, start + classes):
            predicted = i if z[i] > z[predicted] else predicted
            if sparse == 0 and targets[i] > targets[label]:
                label = i
        maximum = int(z[predicted])
        total = 0
        target_sum = ONE_Q15 if sparse else 0
        target_distance = make_real(maximum - z[label], 0) if sparse else 0
        for i in range(start, start + classes):
            total += compute_negative_power(maximum - z[i], log2_scale)
            if sparse == 0:
                target_sum += convert_to_fixed(targets[i], 15)
                target_distance = add_reals(target_distance, multiply_reals(targets[i], make_real(maximum - z[i], 0)))
        loss = multiply_reals(compute_integer_log(total), make_real(target_sum, -15))
        loss = add_reals(loss, multiply_reals(target_distance, scale))
        totals[0] = add_reals(totals[0], multiply_reals(loss, loss_weight))
        if predicted == label:
            totals[1] = add_reals(totals[1], accuracy_weight)
        for i in range(start, start + classes):
            error = (compute_negative_power(maximum - z[i], log2_scale) * min(target_sum, 0xFFFF)) // total
            error -= (ONE_Q15 if i == label else 0) if sparse else convert_to_fixed(targets[i], 15)
            shift = append_probability_error(dz, i, error, loss_weight, shift)
        group += 1
    dz[size] = saturate_gradient(get_error_exponent(loss_weight) + shift)


@entry_point(writes=WRITES, reads=f"{READS}, targets[size]")
def compute_binary_loss_integer(
    dz: Int8Ptr, z: BytePtr, exponent: BytePtr, targets: IntPtr, totals: IntPtr, scale: int, size: int,
    loss_weight: int, accuracy_weight: int, zero_point: int,
) -> None:  # fmt: skip
    scale = scale_real(scale, exponent[0])
    log2_scale = multiply_reals(scale, REAL_LOG2_E)
    shift = 0
    for i in range(size):
        logit = z[i] - zero_point
        target = convert_to_fixed(targets[i], 15)
        denominator = ONE_Q15 + compute_negative_power(max(logit, -logit), log2_scale)
        linear_term = multiply_reals(make_real(logit * ((ONE_Q15 if logit > 0 else 0) - target), -15), scale)
        loss = add_reals(linear_term, compute_integer_log(denominator))
        totals[0] = add_reals(totals[0], multiply_reals(loss, loss_weight))
        if (logit > 0) == (2 * target > ONE_Q15):
            totals[1] = add_reals(totals[1], accuracy_weight)
        probability = ONE_Q15 * ONE_Q15 // denominator
        error = (probability if logit > 0 else ONE_Q15 - probability) - target
        shift = append_probability_error(dz, i, error, loss_weight, shift)
    dz[size] = saturate_gradient(get_error_exponent(loss_weight) + shift)


@entry_point(writes=WRITES, reads=f"{READS}, targets[size], scaling[3 * scaling_size]")
def compute_regression_loss_integer(
    dz: Int8Ptr, z: BytePtr, exponent: BytePtr, targets: IntPtr, totals: IntPtr, scaling: IntPtr, scaling_size: int,
    scale: int, size: int, loss_weight: int, zero_point: int, is_squared: int,
) -> None:  # fmt: skip
    """The prediction is z * deviation + mean. `scaling` repeats (deviation, mean, the factor of the gradient)."""
    scale = scale_real(scale, exponent[0])
    total = 0
    largest = 0
    for is_writing in range(2):  # The first pass finds the exponent.
        k = 0
        for i in range(size):
            error = multiply_reals(multiply_reals(make_real(z[i] - zero_point, 0), scale), scaling[k])
            error = add_reals(error, add_reals(scaling[k + 1], negate_real(targets[i])))
            slope = error if is_squared != 0 or error == 0 else REAL_ONE if error > 0 else negate_real(REAL_ONE)
            gradient = multiply_reals(slope, scaling[k + 2])
            if is_writing:
                dz[i] = saturate_gradient(convert_to_fixed(gradient, 133 - largest))
                total = add_reals(total, multiply_reals(error, error) if is_squared else error & MAGNITUDE_MASK)
            else:
                largest = max(largest, get_exponent(gradient))
            k = k + 3 if k + 3 < 3 * scaling_size else 0
    totals[0] = add_reals(totals[0], multiply_reals(total, loss_weight))
    dz[size] = saturate_gradient(largest - 133)
