"""Loss kernels. Each computes the loss and its gradient dz from the logits or predictions z.

Of the `rows` samples, only the first CounterIndex.PENDING_COUNT are valid; the others get a zero gradient. The loss
times `loss_weight` is added to totals[0], and `accuracy_weight` per correct prediction to totals[1].
"""

from enum import IntEnum

from micro.kernels.activations import find_argmax, scale_in_place, store_shifted_exp
from micro.kernels.contracts import entry_point, inline
from micro.kernels.math_functions import exp_or_zero, log, logistic
from micro.kernels.primitives import *
from micro.kernels.state import CounterIndex, StateIndex


class PointwiseLoss(IntEnum):
    MSE = 0
    MAE = 1
    BINARY_CROSSENTROPY = 2


READS = "state[StateIndex.COUNT], counters[CounterIndex.COUNT], z[rows * size]"
WRITES = "dz[rows * size], totals[2]"


@inline
def clear_unused_rows(dz: FloatPtr, counters: IntPtr, rows: int, size: int) -> int:
    """Zeroes dz for the rows after the pending samples. Returns the number of valid elements."""
    valid_size = max(1, min(rows, counters[CounterIndex.PENDING_COUNT])) * size
    for i in range(valid_size, rows * size):
        dz[i] = 0.0
    return valid_size


@entry_point(writes=WRITES, reads=f"{READS}, targets[rows * size // (classes if sparse else 1)]", overwrites="z")
def compute_cross_entropy(
    dz: FloatPtr, z: FloatPtr, targets: FloatPtr, totals: FloatPtr, state: FloatPtr, counters: IntPtr, rows: int,
    size: int, loss_weight: float, accuracy_weight: float, classes: int, sparse: int,
) -> None:  # fmt: skip
    """Per group of `classes` logits, `targets` holds one class index if `sparse`, otherwise class probabilities."""
    scale = loss_weight * state[StateIndex.LOSS_SCALE]
    for group in range(clear_unused_rows(dz, counters, rows, size) // classes):
        start = group * classes
        predicted = find_argmax(z, start, classes)
        maximum = z[start + predicted]
        # Clamp the label: one restored from a checkpoint has bypassed input validation.
        label = max(0, min(int(targets[group]), classes - 1)) if sparse else find_argmax(targets, start, classes)
        target_sum = 1.0
        target_dot = z[start + label] - maximum
        if not sparse:
            target_sum = 0.0
            target_dot = 0.0
            for c in range(start, start + classes):
                target_sum = target_sum + targets[c]
                target_dot = fma(targets[c], z[c] - maximum, target_dot)
        total = store_shifted_exp(dz, z, start, classes, maximum)
        totals[0] = fma(fma(target_sum, log(total), -target_dot), loss_weight, totals[0])
        totals[1] = totals[1] + (accuracy_weight if predicted == label else 0.0)
        scale_in_place(dz, start, classes, target_sum * scale / total)
        if sparse:
            dz[start + label] = dz[start + label] - scale
        else:
            for c in range(start, start + classes):
                dz[c] = fma(targets[c], -scale, dz[c])


@entry_point(writes=WRITES, reads=f"{READS}, targets[rows * size]", overwrites="z")
def compute_pointwise_loss(
    dz: FloatPtr, z: FloatPtr, targets: FloatPtr, totals: FloatPtr, state: FloatPtr, counters: IntPtr, rows: int,
    size: int, loss_weight: float, accuracy_weight: float, loss_type: int,
) -> None:  # fmt: skip
    scale = loss_weight * state[StateIndex.LOSS_SCALE]
    for start in range(0, clear_unused_rows(dz, counters, rows, size), size):
        total = 0.0
        if loss_type == PointwiseLoss.MSE:
            for i in range(start, start + size):
                error = z[i] - targets[i]
                total = total + error * error  # An add has half the latency of a fused multiply-add.
                dz[i] = error * (scale + scale)
        elif loss_type == PointwiseLoss.MAE:
            for i in range(start, start + size):
                error = z[i] - targets[i]
                sign = 1.0 if error > 0.0 else -1.0 if error < 0.0 else 0.0
                total = fma(error, sign, total)
                dz[i] = sign * scale
        else:
            for i in range(start, start + size):
                logit = z[i]
                exp_term = get_first_lane(exp_or_zero(splat(-logit if logit > 0.0 else logit)))
                rounded = 1.0 + exp_term
                softplus = log(rounded) + (exp_term - (rounded - 1.0)) / rounded  # compensates for the rounding error
                total = total + fma(logit, (1.0 if logit > 0.0 else 0.0) - targets[i], softplus)
                totals[1] = totals[1] + (accuracy_weight if (logit > 0.0) == (targets[i] > 0.5) else 0.0)
                dz[i] = (get_first_lane(logistic(splat(logit))) - targets[i]) * scale
        totals[0] = fma(total, loss_weight, totals[0])
