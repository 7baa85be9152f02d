"""The optimizer switch for integer weights, with the formulas of `optimizers`, and the start of an integer update.

A row of gradients is int32 values, at most 2**15 in magnitude, times one real. Every rounding of a weight or of a
moment is stochastic. Its 30-bit dither starts at a hash of the step, and advances by a constant for each element.

Momentum keeps an int16 per weight. Adam keeps two: the first moment, and a 10-bit second moment with a 6-bit exponent
that scales both. Each int16 is two bytes of `moments`, the low byte first.
"""

from micro.kernels.contracts import entry_point, inline, noinline
from micro.kernels.integer_reals import (
    MANTISSA_OFFSET,
    REAL_ONE,
    add_reals,
    compute_real_root,
    convert_to_fixed,
    divide_reals,
    get_exponent,
    make_real,
    multiply_reals,
    negate_real,
    scale_real,
    shift_rounded,
)
from micro.kernels.optimizers import Optimizer
from micro.kernels.primitives import BytePtr, IntPtr, multiply_high
from micro.kernels.samples import mix_bits
from micro.kernels.state import CounterIndex, StateIndex, Status

MAX_INT16 = 0x7FFF
DITHER_MASK = 0x3FFFFFFF
DITHER_STEP = 0x278DDE6D  # 2**30 divided by the golden ratio
MAX_MULTIPLIER = 0x4000
MIN_MOMENT_EXPONENT = -44  # The first moment's unit is 2**(stored exponent + MIN_MOMENT_EXPONENT).
SQUARE_SHIFT = 12  # The stored second moment omits this many bits.
RATIO_BITS = 10  # fraction bits of Adam's m / sqrt(v)


@inline
def advance_dither(dither: int) -> int:
    return (dither + DITHER_STEP) & DITHER_MASK


@noinline
def hash_dither(a: int, b: int) -> int:
    low = mix_bits(mix_bits(a, a >> 15), b)
    return mix_bits(mix_bits(low, b >> 15), a + 0x1234) << 15 | low


@inline
def get_multiplier_shift(factor: int) -> int:
    return max(0, min(MANTISSA_OFFSET - 10 - get_exponent(factor), 30))


@inline
def get_multiplier(factor: int, shift: int) -> int:
    """Returns factor * 2**shift in 14 bits and a sign."""
    return max(-MAX_MULTIPLIER, min(convert_to_fixed(factor, shift), MAX_MULTIPLIER))


@inline
def load_int16(moments: BytePtr, index: int) -> int:
    return ((moments[index + 1] ^ 128) - 128) * 256 + moments[index]


@inline
def store_int16(moments: BytePtr, index: int, value: int) -> None:
    moments[index] = value & 0xFF
    moments[index + 1] = value >> 8 & 0xFF


@noinline
def update_velocities(
    state: IntPtr, gradients: IntPtr, count: int, factor: int, moments: BytePtr, index: int, dither: int
) -> None:
    """Replaces each gradient with its velocity. `factor` converts a gradient into the velocity's units."""
    beta = convert_to_fixed(state[StateIndex.BETA_1], 15)
    shift = get_multiplier_shift(factor)
    multiplier = get_multiplier(factor, shift)
    for k in range(count):
        dither = advance_dither(dither)
        velocity = (load_int16(moments, 2 * (index + k)) * beta + (dither & MAX_INT16)) >> 15
        velocity += (gradients[k] * multiplier + (dither >> (30 - shift))) >> shift
        gradients[k] = max(-MAX_INT16, min(velocity, MAX_INT16))
        store_int16(moments, 2 * (index + k), gradients[k])


@noinline
def update_adam_moments(
    state: IntPtr, gradients: IntPtr, count: int, scale: int, moments: BytePtr, index: int, dither: int
) -> None:
    """Replaces each gradient with m / (sqrt(v) + epsilon), which has RATIO_BITS fraction bits."""
    beta_1 = convert_to_fixed(state[StateIndex.BETA_1], 14)
    beta_2 = convert_to_fixed(state[StateIndex.BETA_2], 30)
    scale_shift = MANTISSA_OFFSET - 10 - get_exponent(scale)
    multiplier = get_multiplier(scale, scale_shift)
    for k in range(count):
        dither = advance_dither(dither)
        mean = load_int16(moments, 4 * (index + k))
        exponent = load_int16(moments, 4 * (index + k) + 2) >> 10 & 63
        square = (load_int16(moments, 4 * (index + k) + 2) & 1023) << SQUARE_SHIFT
        gradient = gradients[k] * multiplier
        if gradient:
            shift = exponent + MIN_MOMENT_EXPONENT + scale_shift
            while shift < 0 or max(gradient, -gradient) >> min(shift, 31) >= MAX_INT16:
                shift += 1
                exponent += 1
                mean = mean >> 1
                square = square >> 2
            gradient = shift_rounded(gradient, shift)
        mean += ((gradient - mean) * beta_1 + (dither >> 16)) >> 14
        square = max(0, square + 2 * multiply_high(gradient * gradient - square, beta_2, 0x40000000))
        while square >= 1024 << SQUARE_SHIFT:
            exponent += 1
            mean = mean >> 1
            square = square >> 2
        while square < 256 << SQUARE_SHIFT and exponent > 0 and max(mean, -mean) < 0x4000:
            exponent -= 1
            mean += mean
            square = square << 2
        square = min((square + (dither & 0xFFF)) >> SQUARE_SHIFT, 1023)
        store_int16(moments, 4 * (index + k), mean)
        store_int16(moments, 4 * (index + k) + 2, min(exponent, 63) << 10 | square)
        square = max(square, 256)
        root = 556 + (square * (2057 - (square * 569 >> 10)) >> 10)  # sqrt(square << SQUARE_SHIFT), within 1.1%
        root += convert_to_fixed(state[StateIndex.EPSILON], -exponent - MIN_MOMENT_EXPONENT)
        ratio = ((max(mean, -mean) << RATIO_BITS) + (root >> 1)) // root
        gradients[k] = -ratio if mean < 0 else ratio


@inline
def apply_integer_optimizer(
    optimizer: int, state: IntPtr, gradients: IntPtr, count: int, scale: int, reciprocal: int, velocity_bits: int,
    moments: BytePtr, index: int, dither: int,
) -> int:  # fmt: skip
    """The switch. Rewrites `gradients`, and returns the real that turns them into the weights' increments.

    `scale` is the gradients' unit, and `reciprocal` one over the weights'. A velocity has `velocity_bits` more bits.
    """
    factor = multiply_reals(state[StateIndex.STEP_SIZE], reciprocal)
    if optimizer == Optimizer.SGD:
        return multiply_reals(factor, scale)
    dither = hash_dither(dither, index)
    if optimizer == Optimizer.MOMENTUM:
        factor = scale_real(multiply_reals(factor, scale), velocity_bits)
        update_velocities(state, gradients, count, factor, moments, index, dither)
        return scale_real(REAL_ONE, -velocity_bits)
    scale = multiply_reals(scale, state[StateIndex.GRADIENT_SCALE])
    update_adam_moments(state, gradients, count, scale, moments, index, dither)
    return scale_real(factor, -RATIO_BITS)


@inline
def get_decay_factor(state: IntPtr) -> int:
    return negate_real(multiply_reals(state[StateIndex.SCHEDULED_RATE], state[StateIndex.WEIGHT_DECAY]))


@entry_point(writes="state[StateIndex.COUNT]", reads="counters[CounterIndex.COUNT]")
def apply_integer_schedule(state: IntPtr, counters: IntPtr, warmup: int, decay: int, final: int, cosine: int) -> int:
    """As `apply_schedule`. `final` is a real."""
    step = counters[CounterIndex.STEP]
    if step < warmup:
        share = divide_reals(make_real(step, 0), make_real(warmup, 0))
    elif step - warmup >= decay and final == 0:
        if counters[CounterIndex.RATE_STEP] < warmup + decay:
            return Status.SCHEDULE_ENDED
        share = REAL_ONE
    else:
        share = divide_reals(make_real(decay - min(step - warmup, decay), 0), make_real(decay, 0))
        if cosine:
            square = convert_to_fixed(multiply_reals(share, share), 15)
            series = 51472 - (square * (21165 - (square * (2603 - (square * 142 >> 15)) >> 15)) >> 15)
            share = multiply_reals(share, make_real(series, -15))  # sin(pi / 2 * share)
            share = multiply_reals(share, share)
        share = add_reals(multiply_reals(share, add_reals(REAL_ONE, negate_real(final))), final)
    state[StateIndex.SCHEDULED_RATE] = multiply_reals(state[StateIndex.LEARNING_RATE], share)
    return Status.OK


@noinline
def compute_integer_correction(one_minus_beta: int, steps: int) -> int:
    """As `bias_correction`, on reals."""
    total = 0
    while steps:
        if steps & 1:
            total = add_reals(total, multiply_reals(one_minus_beta, add_reals(REAL_ONE, negate_real(total))))
        complement = add_reals(REAL_ONE, negate_real(one_minus_beta))
        one_minus_beta = add_reals(one_minus_beta, multiply_reals(one_minus_beta, complement))
        steps = steps >> 1
    return total


@entry_point(writes="state[StateIndex.COUNT], counters[CounterIndex.COUNT]")
def begin_integer_update(state: IntPtr, counters: IntPtr, optimizer: int, mean: int, scheduled: int) -> int:
    """As `begin_update`. An integer loss is always finite, so no step is dropped."""
    if optimizer < 0 or optimizer >= Optimizer.COUNT:
        return Status.UNKNOWN_OPTIMIZER
    state[StateIndex.LOSS] = state[StateIndex.LOSS_SUM]
    state[StateIndex.CORRECT_COUNT] = state[StateIndex.CORRECT_SUM]
    state[StateIndex.GRADIENT_SCALE] = REAL_ONE
    if mean != 0 and counters[CounterIndex.PENDING_COUNT] > 1:
        sample_count = make_real(counters[CounterIndex.PENDING_COUNT], 0)
        state[StateIndex.LOSS] = divide_reals(state[StateIndex.LOSS_SUM], sample_count)
        state[StateIndex.GRADIENT_SCALE] = divide_reals(REAL_ONE, sample_count)
    steps = max(0, min(counters[CounterIndex.STEP], 0x3FFFFFFE)) + 1
    rate = state[StateIndex.SCHEDULED_RATE] if scheduled else state[StateIndex.LEARNING_RATE]
    state[StateIndex.SCHEDULED_RATE] = rate
    factor = state[StateIndex.GRADIENT_SCALE]
    if optimizer == Optimizer.ADAM or optimizer == Optimizer.ADAMW:
        root = compute_real_root(compute_integer_correction(state[StateIndex.BETA_2], steps))
        factor = divide_reals(root, compute_integer_correction(state[StateIndex.BETA_1], steps))
    state[StateIndex.STEP_SIZE] = negate_real(multiply_reals(rate, factor))
    counters[CounterIndex.STEP] = steps
    return Status.OK


@entry_point(writes="state[StateIndex.COUNT], counters[CounterIndex.COUNT]")
def reset_integer_step(state: IntPtr, counters: IntPtr) -> None:
    state[StateIndex.LOSS_SUM] = 0
    state[StateIndex.CORRECT_SUM] = 0
    counters[CounterIndex.PENDING_COUNT] = 0
