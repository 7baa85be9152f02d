"""Kernels in the portable subset of Python: numba compiles them, `backends.c` translates them to C, and MicroPython
runs their source. docs/architecture.md defines the subset.

Every reduction has a fixed order, usually index order within one lane, so results do not depend on LANES or ROWS.
"""

from micro.kernels import (
    activations,
    convolution,
    dense,
    elementwise,
    int8_convolution,
    int8_elementwise,
    int8_operands,
    integer_backward,
    integer_forward,
    integer_losses,
    integer_optimizers,
    integer_samples,
    integer_updates,
    interpreter,
    losses,
    memory,
    optimizers,
    outliers,
    pooling,
    quantization,
    samples,
    streaming,
)
