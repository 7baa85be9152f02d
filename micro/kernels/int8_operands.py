"""Float kernels with one quantized operand, which they dequantize as they read it.

Each is bit-identical to `dequantize_tensor` followed by the float kernel. Weights are uint8, as activations are.
"""

from micro.kernels.contracts import entry_point, inline
from micro.kernels.convolution import store_clamped
from micro.kernels.primitives import (
    LANES,
    ActivationPtr,
    BytePtr,
    FloatPtr,
    FloatVector,
    fma,
    iterate_nonzero,
    load,
    load_scalar,
    splat,
    store,
    to_float_vector,
)

WEIGHT_ZERO_POINT = 128


@entry_point(
    writes="y[height * width * channels]",
    reads="x[channels, (height, x_stride_h), (width, x_stride_w)], scales[channels]",
)
def dequantize_slice(
    y: FloatPtr, x: BytePtr, scales: FloatPtr, zero_point: int, channels: int, height: int, width: int,
    x_stride_h: int, x_stride_w: int,
) -> None:  # fmt: skip
    """Gathers a strided slice of x into a contiguous y, with a scale for each channel."""
    for c in range(0, channels, LANES):
        n = channels - c
        scale = load(scales, c, n)
        for i in range(height):
            for j in range(width):
                levels = load(x, i * x_stride_h + j * x_stride_w + c, n)
                store(y, (i * width + j) * channels + c, n, to_float_vector(levels - zero_point) * scale)


@entry_point(writes="y[outputs]", reads="x[inputs], w[inputs * outputs], b[outputs]", work="inputs * outputs")
def multiply_row_int8_input(
    y: ActivationPtr, x: BytePtr, w: FloatPtr, b: FloatPtr, scale: float, zero_point: int, low: float, high: float,
    inputs: int, outputs: int,
) -> None:  # fmt: skip
    """`multiply_dense_row` for a quantized x."""
    paired_end = (outputs + LANES - 1) & -2 * LANES
    for o0 in range(0, paired_end, 2 * LANES):
        o1 = o0 + LANES
        acc0 = splat(0.0)
        acc1 = splat(0.0)
        for k in range(inputs):
            if x[k] != zero_point:
                value = float(x[k] - zero_point) * scale
                acc0 = fma(load(w, k * outputs + o0, outputs), value, acc0)
                acc1 = fma(load(w, k * outputs + o1, outputs), value, acc1)
        store_clamped(y, o0, outputs - o0, acc0 + load(b, o0, outputs - o0), low, high)
        store_clamped(y, o1, outputs - o1, acc1 + load(b, o1, outputs - o1), low, high)
    for o in range(paired_end, outputs, LANES):
        acc0 = splat(0.0)
        for k in range(inputs):
            if x[k] != zero_point:
                acc0 = fma(load(w, k * outputs + o, outputs), float(x[k] - zero_point) * scale, acc0)
        store_clamped(y, o, outputs - o, acc0 + load(b, o, outputs - o), low, high)


@inline
def load_weights(w: BytePtr, index: int, n: int, scales: FloatVector) -> FloatVector:
    return to_float_vector(load(w, index, n) - WEIGHT_ZERO_POINT) * scales


@entry_point(
    writes="y[outputs]", reads="x[inputs], w[inputs * outputs], scales[outputs], b[outputs]", work="inputs * outputs"
)
def multiply_row_int8_weights(
    y: ActivationPtr, x: ActivationPtr, w: BytePtr, scales: FloatPtr, b: FloatPtr, low: float, high: float,
    inputs: int, outputs: int,
) -> None:  # fmt: skip
    """`multiply_dense_row` for quantized weights."""
    for o in range(0, outputs, LANES):
        n = outputs - o
        scale = load(scales, o, n)
        acc = splat(0.0)
        for k in iterate_nonzero(x, inputs):
            acc = fma(load_weights(w, k * outputs + o, n, scale), load_scalar(x, k), acc)
        store_clamped(y, o, n, acc + load(b, o, n), low, high)


@entry_point(writes="dx[inputs]", reads="dy[outputs], w[inputs * outputs], scales[outputs]", work="inputs * outputs")
def backprop_row_int8_weights(
    dx: ActivationPtr, dy: ActivationPtr, w: BytePtr, scales: FloatPtr, accumulate: int, inputs: int, outputs: int
) -> None:
    """`backprop_dense_row` for quantized weights. Each sum is serial, so two rows share the loads of dy and scales."""
    for i0 in range(0, inputs, 2):
        i1 = min(i0 + 1, inputs - 1)
        total0 = load_scalar(dx, i0) if accumulate else 0.0
        total1 = load_scalar(dx, i1) if accumulate else 0.0
        for k in range(outputs):
            total0 = fma(float(w[i0 * outputs + k] - WEIGHT_ZERO_POINT) * scales[k], load_scalar(dy, k), total0)
            total1 = fma(float(w[i1 * outputs + k] - WEIGHT_ZERO_POINT) * scales[k], load_scalar(dy, k), total1)
        store(dx, i0, 1, splat(total0))
        store(dx, i1, 1, splat(total1))
