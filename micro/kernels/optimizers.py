"""The optimizers, and `apply_optimizer`, which every update calls. The formulas are Keras's.

Gradients arrive summed over the batch and multiplied by the loss scale. GRADIENT_SCALE undoes both, so a sample can
be processed before the size of its batch is known.
"""

from enum import IntEnum

from micro.kernels.contracts import entry_point, inline, noinline
from micro.kernels.math_functions import FLOAT32_MAX
from micro.kernels.primitives import *
from micro.kernels.state import CounterIndex, StateIndex, Status


class Optimizer(IntEnum):
    SGD = 0
    ADAM = 1
    MOMENTUM = 2
    ADAMW = 3
    COUNT = 4


ACCUMULATE_GRADIENT = -1  # a pseudo-optimizer: the destination is a gradient accumulation buffer

# With zero gradients the moments would decay to subnormals, which are slow. The floors are too small to alter a weight.
GRADIENT_FLOOR = 1e-25
SQUARE_FLOOR = 1e-30
MAX_ADAM_LOSS = 1e18  # A gradient can be as large as the loss, and Adam's second moment holds its square.

INITIAL_LOSS_SCALE = 1024.0
SCALE_GROWTH_INTERVAL = 2000


@inline
def step_momentum(state: FloatPtr, w: FloatVector, m: FloatPtr, i: int, n: int, g: FloatVector) -> FloatVector:
    velocity = fma(load(m, i, n), state[StateIndex.BETA_1], fma(g, state[StateIndex.STEP_SIZE], GRADIENT_FLOOR))
    store(m, i, n, velocity)
    return w + velocity


@inline
def step_adam(state: FloatPtr, w: FloatVector, m: FloatPtr, v: FloatPtr, i: int, n: int, g: FloatVector) -> FloatVector:
    g = fma(g, state[StateIndex.GRADIENT_SCALE], GRADIENT_FLOOR)
    mean = load(m, i, n)
    square = load(v, i, n)
    mean = fma(g - mean, state[StateIndex.BETA_1], mean)
    square = fma(fma(g, g, SQUARE_FLOOR) - square, state[StateIndex.BETA_2], square)
    w = fma(mean / (sqrt(square) + state[StateIndex.EPSILON]), state[StateIndex.STEP_SIZE], w)
    store(m, i, n, mean)
    store(v, i, n, square)
    return w


@inline
def step_adamw(
    state: FloatPtr, w: FloatVector, m: FloatPtr, v: FloatPtr, i: int, n: int, g: FloatVector
) -> FloatVector:
    decayed = fma(w, -state[StateIndex.SCHEDULED_RATE] * state[StateIndex.WEIGHT_DECAY], w)
    return step_adam(state, decayed, m, v, i, n, g)


@noinline
def apply_optimizer(
    optimizer: int, state: FloatPtr, w: FloatPtr, m: FloatPtr, v: FloatPtr, index: int, n: int, g: FloatVector
) -> None:
    """Updates w with `optimizer`. m and v are its moments; an optimizer does not access those that it lacks."""
    weights = load(w, index, n)
    if optimizer == Optimizer.SGD:
        weights = fma(g, state[StateIndex.STEP_SIZE], weights)
    elif optimizer == Optimizer.ADAM:
        weights = step_adam(state, weights, m, v, index, n, g)
    elif optimizer == Optimizer.MOMENTUM:
        weights = step_momentum(state, weights, m, index, n, g)
    elif optimizer == Optimizer.ADAMW:
        weights = step_adamw(state, weights, m, v, index, n, g)
    elif optimizer == ACCUMULATE_GRADIENT:
        weights = g
    store(w, index, n, weights)


@entry_point(writes="w[size], m[size], v[size]", reads="state[StateIndex.COUNT], g[size]")
def apply_gradient(
    w: FloatPtr, m: FloatPtr, v: FloatPtr, state: FloatPtr, optimizer: int, g: FloatPtr, size: int
) -> None:
    for i in range(0, size, LANES):
        apply_optimizer(optimizer, state, w, m, v, i, size - i, load(g, i, size - i))


@entry_point(writes="state[StateIndex.COUNT]", reads="counters[CounterIndex.COUNT]")
def apply_schedule(state: FloatPtr, counters: IntPtr, warmup: int, decay: int, final: float, cosine: int) -> int:
    """A schedule that decays to zero ends. A rate that is set after its end applies unscaled."""
    step = counters[CounterIndex.STEP]
    if step < warmup:
        fraction = float(step) / float(warmup)
    elif step - warmup >= decay and final == 0.0:
        if counters[CounterIndex.RATE_STEP] < warmup + decay:
            return Status.SCHEDULE_ENDED
        fraction = 1.0
    else:
        remaining = 1.0 - float(min(step - warmup, decay)) / float(decay)
        if cosine:  # (1 + cos(pi * x)) / 2 is the square of sin(pi / 2 * (1 - x))
            z = remaining * remaining
            sine = fma(fma(fma(fma(z, 1.5148419e-4, -4.6737656e-3), z, 7.9689679e-2), z, -0.64596371), z, 1.5707963)
            remaining = sine * sine * z
        fraction = fma(remaining, 1.0 - final, final)
    state[StateIndex.SCHEDULED_RATE] = state[StateIndex.LEARNING_RATE] * fraction
    return Status.OK


@noinline
def compute_bias_correction(one_minus_beta: float, steps: int) -> float:
    """1 - beta**steps, by squaring. Working on the complement avoids subtracting two nearly equal numbers."""
    total = 0.0
    doubled = one_minus_beta
    while steps:
        if steps & 1:
            total = fma(doubled, 1.0 - total, total)
        doubled = fma(doubled, 1.0 - doubled, doubled)
        steps = steps >> 1
    return total


@entry_point(writes="state[StateIndex.COUNT], counters[CounterIndex.COUNT]")
def begin_update(state: FloatPtr, counters: IntPtr, optimizer: int, mean: int, scheduled: int) -> int:
    """Computes the step size. It runs after the batch's loss and before any weight update, so it can skip the step."""
    loss_bits = to_bits(state[StateIndex.LOSS_SUM]) & 0x7FFFFFFF  # read before any arithmetic that may assume no NaN
    sample_count = float(counters[CounterIndex.PENDING_COUNT]) if mean else 1.0
    state[StateIndex.LOSS] = state[StateIndex.LOSS_SUM] / sample_count
    state[StateIndex.CORRECT_COUNT] = state[StateIndex.CORRECT_SUM]
    is_sgd = optimizer == Optimizer.SGD or optimizer == Optimizer.MOMENTUM
    if loss_bits > to_bits(FLOAT32_MAX if is_sgd else MAX_ADAM_LOSS):
        return Status.NOT_FINITE
    if counters[CounterIndex.OVERFLOWED]:
        state[StateIndex.LOSS_SCALE] *= 0.5 if state[StateIndex.LOSS_SCALE] > 1e-7 else 1.0
        counters[CounterIndex.STEPS_SINCE_SCALE_CHANGE] = 0
        return Status.SCALE_LOWERED
    steps = max(0, min(counters[CounterIndex.STEP], 0x3FFFFFFE)) + 1
    rate = state[StateIndex.SCHEDULED_RATE] if scheduled else state[StateIndex.LEARNING_RATE]
    state[StateIndex.SCHEDULED_RATE] = rate
    state[StateIndex.GRADIENT_SCALE] = 1.0 / (sample_count * state[StateIndex.LOSS_SCALE])
    if optimizer < 0 or optimizer >= Optimizer.COUNT:
        return Status.UNKNOWN_OPTIMIZER
    if is_sgd:
        state[StateIndex.STEP_SIZE] = -rate * state[StateIndex.GRADIENT_SCALE]
    else:
        root = sqrt(compute_bias_correction(state[StateIndex.BETA_2], steps))
        state[StateIndex.STEP_SIZE] = -rate * root / compute_bias_correction(state[StateIndex.BETA_1], steps)
    counters[CounterIndex.STEP] = steps
    return Status.OK


@entry_point(writes="counters[CounterIndex.COUNT]", reads="x[size]")
def check_overflow(counters: IntPtr, x: ActivationPtr, size: int) -> None:
    for i in range(0, size, LANES):
        if not is_finite(load(x, i, size - i), size - i):
            counters[CounterIndex.OVERFLOWED] = 1


@entry_point(writes="state[StateIndex.COUNT], counters[CounterIndex.COUNT]")
def grow_loss_scale(state: FloatPtr, counters: IntPtr) -> None:
    counters[CounterIndex.STEPS_SINCE_SCALE_CHANGE] += 1
    if counters[CounterIndex.STEPS_SINCE_SCALE_CHANGE] >= SCALE_GROWTH_INTERVAL:
        counters[CounterIndex.STEPS_SINCE_SCALE_CHANGE] = 0
        state[StateIndex.LOSS_SCALE] *= 2.0 if state[StateIndex.LOSS_SCALE] < 1e7 else 1.0


@entry_point(writes="state[StateIndex.COUNT], counters[CounterIndex.COUNT]")
def reset_step(state: FloatPtr, counters: IntPtr) -> None:
    state[StateIndex.LOSS_SUM] = 0.0
    state[StateIndex.CORRECT_SUM] = 0.0
    counters[CounterIndex.PENDING_COUNT] = 0
    counters[CounterIndex.OVERFLOWED] = 0


@entry_point(writes="state[StateIndex.COUNT], counters[CounterIndex.COUNT]")
def reset_optimizer(state: FloatPtr, counters: IntPtr, loss_scale: float) -> None:
    state[StateIndex.LOSS_SCALE] = loss_scale
    counters[CounterIndex.STEP] = 0
    counters[CounterIndex.RATE_STEP] = 0
    counters[CounterIndex.STEPS_SINCE_SCALE_CHANGE] = 0
