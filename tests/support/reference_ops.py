"""TFLite's float operators in float64, written from their definitions and differentiated by `autograd`.

Each function takes the operator's inputs in order, then its options. None of this is shared with the product.
"""

import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval

SAME = 0
REFLECT = 0


def apply_clamp(x, low=-np.inf, high=np.inf):
    """The gradient is zero at both limits, as in TensorFlow."""
    value = getval(x)
    inside = (low < value) & (value < high)
    return x * inside + np.clip(value, low, high) * ~inside


def compute_logistic(x, **_):
    return 0.5 + 0.5 * anp.tanh(0.5 * x)


ACTIVATIONS = [
    lambda x: x,
    lambda x: apply_clamp(x, 0),
    lambda x: apply_clamp(x, -1, 1),
    lambda x: apply_clamp(x, 0, 6),
    anp.tanh,
]


def with_fused_activation(function):
    def activated(*inputs, fused_activation_function=0, **options):
        return ACTIVATIONS[fused_activation_function](function(*inputs, **options))

    return activated


def create_movement(rearrange):
    """An operator that only moves elements: numpy moves their indices, and -1 stands for padding."""

    def operator(x, *inputs, **options):
        flat = anp.concatenate([anp.ravel(x), np.zeros(1, anp.result_type(x))])
        return flat[rearrange(np.arange(anp.size(x)).reshape(anp.shape(x)), *inputs, **options)]

    return operator


def list_tap_indices(size, count, stride, dilation, padding):
    """For each output position along one axis, the input positions under the window. Some lie outside."""
    reach = (count - 1) * dilation + 1
    outputs = -(-size // stride) if padding == SAME else (size - reach) // stride + 1
    before = max(0, (outputs - 1) * stride + reach - size) // 2 if padding == SAME else 0
    return np.arange(outputs)[:, None] * stride + np.arange(count) * dilation - before


def extract_windows(x, height, width, padding, stride_h, stride_w, dilation_h_factor=1, dilation_w_factor=1, **_):
    """x as (batch, row, column, tap, channel) with zeros for padding, and which taps are real."""
    rows = list_tap_indices(x.shape[1], height, stride_h, dilation_h_factor, padding)[:, None, :, None]
    columns = list_tap_indices(x.shape[2], width, stride_w, dilation_w_factor, padding)[None, :, None, :]
    real = (rows >= 0) & (rows < x.shape[1]) & (columns >= 0) & (columns < x.shape[2])
    shape = (*real.shape[:2], height * width)
    cells = np.where(real, rows * x.shape[2] + columns, 0).reshape(shape)
    real = real.reshape(*shape, 1)
    return anp.reshape(x, (x.shape[0], -1, x.shape[3]))[:, cells] * real, real


def add_bias(y, bias):
    return y if bias is None else y + bias


def compute_fully_connected(x, w, bias=None, keep_num_dims=False, **_):
    y = add_bias(anp.dot(anp.reshape(x, (-1, w.shape[1])), w.T), bias)
    return anp.reshape(y, (*x.shape[:-1], -1)) if keep_num_dims else y


def compute_conv_2d(x, w, bias=None, **options):
    patches, _ = extract_windows(x, *w.shape[1:3], **options)
    flat = anp.reshape(patches, (*patches.shape[:3], -1))
    return compute_fully_connected(flat, anp.reshape(w, (w.shape[0], -1)), bias, keep_num_dims=True)


def compute_depthwise_conv_2d(x, w, bias=None, **options):
    patches, _ = extract_windows(x, *w.shape[1:3], **options)
    sources = np.arange(w.shape[3]) // (w.shape[3] // x.shape[3])
    return add_bias(anp.sum(patches[..., sources] * anp.reshape(w, (-1, w.shape[3])), axis=3), bias)


def compute_max_pool_2d(x, filter_height, filter_width, **options):
    patches, real = extract_windows(x, filter_height, filter_width, **options)
    first = np.where(real, getval(patches), -np.inf).argmax(axis=3, keepdims=True)
    return anp.sum(patches * (np.arange(patches.shape[3])[:, None] == first), axis=3)


def compute_average_pool_2d(x, filter_height, filter_width, **options):
    patches, real = extract_windows(x, filter_height, filter_width, **options)
    return anp.sum(patches, axis=3) / real.sum(axis=2)


def create_reduction(function):
    def reduce(x, axes, keep_dims=False):
        return function(x, axis=tuple({int(axis) % x.ndim for axis in np.ravel(axes)}), keepdims=keep_dims)

    return reduce


def compute_softmax(x, beta=1.0):
    powers = anp.exp(beta * (x - getval(x).max(axis=-1, keepdims=True)))
    return powers / anp.sum(powers, axis=-1, keepdims=True)


def compute_l2_normalization(x):
    return x / anp.sqrt(apply_clamp(anp.sum(x * x, axis=-1, keepdims=True), 1e-12))


def apply_squeeze(x, squeeze_dims=None):
    return anp.squeeze(x, tuple(squeeze_dims) if squeeze_dims is not None and len(squeeze_dims) else None)


@create_movement
def apply_pad(x, paddings):
    return np.pad(x, paddings, constant_values=-1)


def apply_pad_v2(x, paddings, value):
    return apply_pad(x, paddings) + np.pad(np.zeros(x.shape), paddings, constant_values=value.item())


def apply_split_v(x, sizes, axis, **_):
    sizes = np.where(sizes < 0, x.shape[axis.item()] - sizes.sum() - 1, sizes)
    ends = np.cumsum(sizes)
    return [apply_gather(x, np.arange(end - size, end), axis=axis.item()) for size, end in zip(sizes, ends)]


def apply_split(axis, x, num_splits):
    return apply_split_v(x, np.full(num_splits, x.shape[axis.item()] // num_splits), axis)


@create_movement
def apply_gather(x, indices, axis=0, **_):
    return np.take(x, indices, axis)


@create_movement
def apply_slice(x, begin, size):
    return x[tuple(slice(start, None if count < 0 else start + count) for start, count in zip(begin, size))]


@create_movement
def apply_strided_slice(
    x, begin, end, strides, begin_mask=0, end_mask=0, ellipsis_mask=0, new_axis_mask=0, shrink_axis_mask=0, **_
):
    def index(axis):
        bit = 1 << axis
        if ellipsis_mask & bit:
            return ...
        if new_axis_mask & bit:
            return None
        if shrink_axis_mask & bit:
            return begin[axis]
        return slice(None if begin_mask & bit else begin[axis], None if end_mask & bit else end[axis], strides[axis])

    return x[tuple(index(axis) for axis in range(len(begin)))]


@create_movement
def apply_space_to_batch_nd(x, block, paddings):
    padded = np.pad(x, [(0, 0), *paddings, (0, 0)], constant_values=-1)
    return np.concatenate([padded[phase] for phase in list_phases(block)])


@create_movement
def apply_batch_to_space_nd(x, block, crops):
    parts = np.split(x, np.prod(block))
    whole = np.empty((len(parts[0]), *(x.shape[1:-1] * block), x.shape[-1]), int)
    for phase, part in zip(list_phases(block), parts):
        whole[phase] = part
    return whole[:, *(slice(first, size - last) for (first, last), size in zip(crops, whole.shape[1:]))]


def list_phases(block):
    """An index for each of the interleaved grids that a block divides an image into."""
    return [(slice(None), *(slice(at, None, step) for at, step in zip(phase, block))) for phase in np.ndindex(*block)]


def compute_lstm(x, *inputs, fused_activation_function, cell_clip=0.0, time_major=False, **_):
    """Gates are in the order input, forget, cell, output. No peepholes, projection or normalisation."""
    kernels, recurrent, biases, (h, c) = inputs[0:4], inputs[4:8], inputs[11:15], inputs[17:19]
    assert all(extra is None for extra in (*inputs[8:11], *inputs[15:17], *inputs[19:]))
    activation, time, states = ACTIVATIONS[fused_activation_function], 0 if time_major else 1, []
    for t in range(x.shape[time]):
        now = x[t] if time_major else x[:, t]
        i, f, g, o = (anp.dot(now, w.T) + anp.dot(h, u.T) + b for w, u, b in zip(kernels, recurrent, biases))
        c = compute_logistic(f) * c + compute_logistic(i) * activation(g)
        c = apply_clamp(c, -cell_clip, cell_clip) if cell_clip else c
        h = compute_logistic(o) * activation(c)
        states.append(h)
    return anp.stack(states, axis=time)


def compute_gru(x, kernel, bias, recurrent, recurrent_bias, h, **_):
    """Circle's GRU as onert-micro runs it: time comes first, and the output is the last state."""
    h = anp.reshape(h, (1, -1))
    for t in range(len(x)):
        a_z, a_r, a_n = anp.split(compute_fully_connected(x[t], kernel, bias), 3, axis=1)
        c_z, c_r, c_n = anp.split(compute_fully_connected(h, recurrent, recurrent_bias), 3, axis=1)
        z, r = compute_logistic(a_z + c_z), compute_logistic(a_r + c_r)
        h = z * h + (1 - z) * anp.tanh(a_n + r * c_n)
    return h[None]


OPERATORS = {
    "ABS": lambda x: x * np.sign(getval(x)),
    "ADD": with_fused_activation(lambda a, b, **_: a + b),
    "AVERAGE_POOL_2D": with_fused_activation(compute_average_pool_2d),
    "BATCH_TO_SPACE_ND": apply_batch_to_space_nd,
    "CONCATENATION": with_fused_activation(lambda *parts, axis=0: anp.concatenate(parts, axis % parts[0].ndim)),
    "CONV_2D": with_fused_activation(compute_conv_2d),
    "DEPTHWISE_CONV_2D": with_fused_activation(compute_depthwise_conv_2d),
    "DIV": with_fused_activation(lambda a, b: a / b),
    "EXP": anp.exp,
    "EXPAND_DIMS": lambda x, axis: anp.expand_dims(x, axis.item()),
    "FILL": np.full,
    "FULLY_CONNECTED": with_fused_activation(compute_fully_connected),
    "GATHER": apply_gather,
    "GRU": compute_gru,
    "HARD_SWISH": lambda x: x * apply_clamp(x + 3, 0, 6) / 6,
    "L2_NORMALIZATION": with_fused_activation(compute_l2_normalization),
    "LEAKY_RELU": lambda x, alpha: x * np.where(getval(x) > 0, 1, alpha),
    "LESS": np.less,
    "LOGICAL_AND": np.logical_and,
    "LOGISTIC": compute_logistic,
    "MAXIMUM": anp.maximum,
    "MAX_POOL_2D": with_fused_activation(compute_max_pool_2d),
    "MEAN": create_reduction(anp.mean),
    "MINIMUM": anp.minimum,
    "MIRROR_PAD": create_movement(
        lambda x, paddings, mode: np.pad(x, paddings, "reflect" if mode == REFLECT else "symmetric")
    ),
    "MUL": with_fused_activation(lambda a, b: a * b),
    "NEG": anp.negative,
    "PACK": lambda *parts, axis=0, **_: anp.stack(parts, axis),
    "PAD": apply_pad,
    "PADV2": apply_pad_v2,
    "REDUCE_MAX": create_reduction(anp.max),
    "RELU": ACTIVATIONS[1],
    "RELU6": ACTIVATIONS[3],
    "RELU_N1_TO_1": ACTIVATIONS[2],
    "RELU_0_TO_1": lambda x: ACTIVATIONS[3](6 * x) / 6,
    "RESHAPE": lambda x, shape=None, new_shape=None: anp.reshape(x, tuple(new_shape if shape is None else shape)),
    "REVERSE_V2": create_movement(lambda x, axes: np.flip(x, tuple(axes))),
    "RSQRT": lambda x: 1 / anp.sqrt(x),
    "SHAPE": lambda x, **_: np.array(x.shape),
    "SLICE": apply_slice,
    "SOFTMAX": compute_softmax,
    "SPACE_TO_BATCH_ND": apply_space_to_batch_nd,
    "SPLIT": apply_split,
    "SPLIT_V": apply_split_v,
    "SQRT": anp.sqrt,
    "SQUARE": anp.square,
    "SQUARED_DIFFERENCE": lambda a, b: anp.square(a - b),
    "SQUEEZE": apply_squeeze,
    "STRIDED_SLICE": apply_strided_slice,
    "SUB": with_fused_activation(lambda a, b, **_: a - b),
    "SUM": create_reduction(anp.sum),
    "TANH": anp.tanh,
    "TILE": create_movement(np.tile),
    "TRANSPOSE": create_movement(np.transpose),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": compute_lstm,
    "UNPACK": lambda x, num, axis=0: [apply_gather(x, index, axis=axis) for index in range(num)],
}
