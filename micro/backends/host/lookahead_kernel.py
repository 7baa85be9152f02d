"""The compiled part of `lookahead`. It is separate so that the kernel build does not depend on `micro.compiler`."""

from enum import IntEnum

from micro.kernels.contracts import Contract
from micro.kernels.interpreter import LOOP_OPCODE
from micro.kernels.math_functions import clamp
from micro.kernels.primitives import *
from micro.kernels.samples import INFINITY_BITS
from micro.kernels.state import Status

LOOKAHEAD_LANES = 32
LOOKAHEAD_OPCODE = LOOP_OPCODE - 1


class LookaheadRoutine(IntEnum):
    """The routines of a lookahead table. Each sample runs STEP or REMAINDER, and then FUSED_UPDATE."""

    STEP = 0  # a training step without the first layer's update
    REMAINDER = 1  # STEP without that layer's forward pass
    FUSED_UPDATE = 2  # the update. It returns DONE if it has run the next sample's forward pass too.


def update_and_forward(
    y: FloatPtr, next_x: FloatPtr, w: FloatPtr, b: FloatPtr, low: float, high: float, inputs: int, outputs: int,
    factor: FloatPtr, x: FloatPtr, dy: FloatPtr,
) -> int:  # fmt: skip
    """Fuses `update_dense_row` for x with `multiply_dense_row` for the next sample, unless x has zeros."""
    for i in range(0, inputs, LANES):
        is_zero = to_bits(load(x, i, inputs - i)) == 0
        if not is_finite(where(is_zero, splat(from_bits(INFINITY_BITS)), splat(0.0)), inputs - i):
            return Status.OK
    for o in range(0, outputs, LANES):
        n = outputs - o
        g = load(dy, o, n) * factor[0]
        total = splat(0.0)
        for i in range(inputs):
            weights = fma(g, x[i], load(w, i * outputs + o, n))
            store(w, i * outputs + o, n, weights)
            total = fma(weights, next_x[i], total)
        store(y, o, n, clamp(total + load(b, o, n), low, high))
    return Status.DONE


LOOKAHEAD_CONTRACT = Contract(update_and_forward, "", "", "", "")  # type: ignore[arg-type]
