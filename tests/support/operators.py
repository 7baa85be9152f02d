"""Strategies for single operators, on generated shapes and options.

A rule takes hypothesis's `draw`, a Sketch and a tensor whose first dimension is 1. It returns such a tensor.
"""

import math
from functools import partial

import numpy as np
from hypothesis import strategies as st

from support.model_builder import NONE, RELU, RELU6, RELU_N1_TO_1, SAME, VALID, ModelBuilder

# Both sides of the widths at which kernels take another branch: a tile in C, a vector, a block of vectors.
NARROW = st.sampled_from([3, 1, 2, 4, 5, 7, 8, 15, 16, 17])
WIDTHS = NARROW | st.sampled_from([3, 5, 17, 31, 33, 127, 128, 129])
FUSED = st.sampled_from([NONE, RELU, RELU, RELU6, RELU_N1_TO_1])
SEEDS = st.integers(0, 2**16)


def create_pair_strategy(maximum):
    return st.tuples(st.integers(1, maximum), st.integers(1, maximum))


def draw_inner_axis(draw, x):
    """Any axis but the batch, counted from either end."""
    return draw(st.integers(1, len(x.shape) - 1)) - draw(st.sampled_from([0, len(x.shape)]))


def draw_window(draw, x, dilates=True):
    """A window, and how it moves."""
    window, strides = (
        draw(create_pair_strategy(3) | create_pair_strategy(5)),
        draw(st.just((1, 1)) | create_pair_strategy(3)),
    )
    dilation = draw(st.just((1, 1)) | create_pair_strategy(3)) if dilates else (1, 1)
    fits = all((taps - 1) * gap < size for taps, gap, size in zip(window, dilation, x.shape[1:]))
    padding = draw(st.sampled_from([VALID, SAME])) if fits else SAME
    return {"window": window, "strides": strides, "padding": padding, **({"dilation": dilation} if dilates else {})}


def draw_dense(draw, builder, x):
    weights = builder.add_dense_weights(x.shape[-1], draw(WIDTHS), has_bias=draw(st.booleans()))
    return builder.add_dense(x, activation=draw(FUSED), weights=weights)


def draw_conv(draw, builder, x):
    return builder.add_conv(x, draw(WIDTHS), activation=draw(FUSED), **draw_window(draw, x))


def draw_depthwise(draw, builder, x):
    return builder.add_depthwise(x, draw(st.sampled_from([1, 1, 2, 3])), activation=draw(FUSED), **draw_window(draw, x))


def draw_pool(code, draw, builder, x):
    options = draw_window(draw, x, dilates=False)
    if draw(st.booleans()):
        options["strides"] = options["window"]
    return builder.add_pool(code, x, activation=draw(st.just(NONE) | FUSED), **options)


def draw_space_to_batch(draw, builder, x):
    """A dilated convolution as TensorFlow writes it."""
    block, window, same = draw(create_pair_strategy(3)), draw(create_pair_strategy(3)), draw(st.booleans())
    paddings, crops = [], []
    for size, gap, taps in zip(x.shape[1:], block, window):
        border = (taps - 1) * gap if same or (taps - 1) * gap >= size else 0
        extra = -(size + border) % gap
        paddings.append([border // 2, border - border // 2 + extra])
        crops.append([0, extra])
    parts = builder.add_op("SPACE_TO_BATCH_ND", x, builder.add_ints(block), builder.add_ints(paddings))
    parts = (
        builder.add_conv(parts, draw(NARROW), window)
        if draw(st.booleans())
        else builder.add_depthwise(parts, 1, window)
    )
    return builder.add_op("BATCH_TO_SPACE_ND", parts, builder.add_ints(block), builder.add_ints(crops))


def draw_reduction(code, draw, builder, x):
    axes = {draw_inner_axis(draw, x) % len(x.shape) for _ in range(draw(st.integers(1, 3)))}
    keep = len(axes) == len(x.shape) - 1 or draw(st.booleans())
    return builder.add_op(
        code, x, builder.add_ints([axis - draw(st.sampled_from([0, len(x.shape)])) for axis in axes]), keep_dims=keep
    )


def draw_unary(code, draw, builder, x):
    if code in ("RELU6", "HARD_SWISH"):
        x = builder.add_op("MUL", x, builder.add_floats(4))  # to reach the upper bend
    if code == "L2_NORMALIZATION" and x.shape[-1] == 1:
        x = builder.add_dense(x, 2)  # One channel becomes its sign, whose gradient is nothing but rounding.
    return builder.add_op(code, add_positive_transform(builder, x) if code in ("SQRT", "RSQRT") else x)


def add_positive_transform(builder, x):
    return builder.add_op("ADD", builder.add_op("SQUARE", x), builder.add_floats(0.5))


def draw_binary(code, draw, builder, x):
    """With itself, or with a second input or a constant of any lower rank, broadcast along any axes, on either side."""
    kind = draw(st.sampled_from(["input", "input", "constant", "itself"]))
    shape = [draw(st.sampled_from([size, 1] if size > 1 else [1, 3])) for size in x.shape[1:]]
    shape = shape[draw(st.integers(0, len(shape) - 1)) :]
    if kind == "constant":
        is_scalar = code == "ADD" or draw(st.booleans())  # any other constant in an ADD could be a bias
        other = builder.add_floats(builder.random.uniform(0.5, 1.5, () if is_scalar else shape))
    else:
        other = x if kind == "itself" else add_source_layer(builder, shape)
    if other.data is None and 1 < len(other.shape) < len(x.shape):
        other = builder.add_reshape(other, *shape)
    a, b = draw(st.permutations([x, other]))
    if code == "DIV" and b.data is None:
        b = add_positive_transform(builder, b)
    return builder.add_op(
        code, a, b, **({} if code == "SQUARED_DIFFERENCE" else {"fused_activation_function": draw(FUSED)})
    )


def draw_bound(code, draw, builder, x):
    return builder.add_op(code, *draw(st.permutations([x, builder.add_floats(draw(st.sampled_from([0.25, 0, -0.5])))])))


def draw_concatenation(draw, builder, x):
    axis, parts = draw_inner_axis(draw, x), [x]
    for _ in range(draw(st.integers(1, 2))):
        shape = list(x.shape)
        shape[axis] = draw(st.integers(1, 5))
        parts.append(x if draw(st.booleans()) else add_source_layer(builder, shape[1:]))
    return builder.add_op("CONCATENATION", *draw(st.permutations(parts)), axis=axis)


def draw_reshape(draw, builder, x):
    rows = draw(st.sampled_from([count for count in range(1, 8) if x.size % count == 0]))
    return builder.add_reshape(x, *draw(st.sampled_from([(1, -1), (1, rows, -1), (-1, x.size // rows, rows)])))


def draw_expand_and_squeeze(draw, builder, x):
    axis = draw(st.integers(1, len(x.shape)))
    wider = builder.add_op("TANH", builder.add_op("EXPAND_DIMS", x, builder.add_ints(axis)))
    return builder.add_op("SQUEEZE", wider, squeeze_dims=[axis])


def draw_transpose(draw, builder, x):
    return builder.add_transpose(x, 0, *draw(st.permutations(range(1, len(x.shape)))))


def draw_pad(code, draw, builder, x):
    options = {"mode": draw(st.integers(0, 1))} if code == "MIRROR_PAD" else {}
    maximum = [min(3, size - 1 + options["mode"]) if options else 3 for size in x.shape[1:]]
    paddings = builder.add_ints([[0, 0], *([draw(st.integers(0, bound)) for _ in range(2)] for bound in maximum)])
    return builder.add_op(code, x, paddings, *([builder.add_floats(-0.75)] if code == "PADV2" else []), **options)


def draw_subset(draw, parts):
    """Shuffled, and with some unused."""
    return draw(st.permutations(parts))[: draw(st.integers(1, len(parts)))]


def draw_split(draw, builder, x):
    axis = draw_inner_axis(draw, x)
    count = draw(st.sampled_from([count for count in (3, 2, 4, 5, 1) if x.shape[axis] % count == 0]))
    parts = builder.add_multi_output_op("SPLIT", builder.add_ints(axis), x, num_splits=count)
    return builder.add_op("CONCATENATION", *draw_subset(draw, parts), axis=draw_inner_axis(draw, x))


def draw_split_v(draw, builder, x):
    axis = draw_inner_axis(draw, x)
    cuts = draw(st.sets(st.integers(0, x.shape[axis]), max_size=3)) | {0, x.shape[axis]}
    sizes = np.diff(sorted(cuts))
    if draw(st.booleans()):
        sizes[draw(st.integers(0, len(sizes) - 1))] = -1
    parts = builder.add_multi_output_op(
        "SPLIT_V", x, builder.add_ints(sizes), builder.add_ints(axis), num_splits=len(sizes)
    )
    return builder.add_op("CONCATENATION", *draw_subset(draw, parts), axis=axis)


def draw_unpack_and_pack(draw, builder, x):
    axis = draw_inner_axis(draw, x)
    parts = builder.add_multi_output_op("UNPACK", x, num=x.shape[axis], axis=axis)
    parts = draw_subset(draw, parts[:6])
    return builder.add_op("PACK", *parts, values_count=len(parts), axis=draw_inner_axis(draw, x))


def draw_slice(draw, builder, x):
    begin = [draw(st.integers(0, size - 1)) for size in x.shape]
    sizes = [draw(st.just(-1) | st.integers(1, size - start)) for size, start in zip(x.shape, begin)]
    return builder.add_op("SLICE", x, builder.add_ints(begin), builder.add_ints(sizes))


def draw_strided_slice(draw, builder, x):
    rows, masks = [(0, 1, 1)], {"begin_mask": 0, "end_mask": 0, "shrink_axis_mask": 0}
    shrunk = draw(st.integers(0, len(x.shape) - 1)) if len(x.shape) > 2 else 0
    for axis, size in enumerate(x.shape[1:], 1):
        low = draw(st.integers(0, size - 1))
        if axis == shrunk:
            masks["shrink_axis_mask"] = 1 << axis
            rows.append((low - draw(st.sampled_from([0, size])), low + 1, 1))
            continue
        high, stride = draw(st.integers(low, size - 1)), draw(st.sampled_from([1, 1, 2, 3, -1, -2]))
        rows.append((low, high + 1, stride) if stride > 0 else (high - size, low - 1 - size, stride))
        for mask in ("begin_mask", "end_mask"):
            masks[mask] |= draw(st.booleans()) << axis
    if not shrunk and len(x.shape) < 4 and draw(st.booleans()):
        masks["new_axis_mask"] = 1 << len(rows)
        rows.append((0, 0, 1))
    return builder.add_op("STRIDED_SLICE", x, *map(builder.add_ints, zip(*rows)), **masks)


def draw_gather(draw, builder, x):
    axis = draw_inner_axis(draw, x)
    index = st.integers(0, x.shape[axis] - 1)
    indices = st.lists(index, min_size=1, max_size=6)
    return builder.add_op(
        "GATHER", x, builder.add_ints(draw(indices | index if len(x.shape) > 2 else indices)), axis=axis
    )


def draw_reverse(draw, builder, x):
    return builder.add_op("REVERSE_V2", x, builder.add_ints([draw_inner_axis(draw, x) % len(x.shape)]))


def draw_tile(draw, builder, x):
    return builder.add_op("TILE", x, builder.add_ints([1, *(draw(st.integers(1, 3)) for _ in x.shape[1:])]))


def draw_fill(draw, builder, x):
    filled = builder.add_op(
        "FILL", builder.add_op("SHAPE", x, out_type=2), builder.add_floats(draw(st.sampled_from([0.5, 0])))
    )
    return builder.add_op("CONCATENATION", filled, x, axis=draw_inner_axis(draw, x))


def draw_lstm(draw, builder, x):
    options = {"cell_clip": draw(st.sampled_from([0.0, 10.0, 0.5])), "time_major": draw(st.booleans())}
    if not options["time_major"]:
        return builder.add_lstm(x, draw(NARROW), **options)
    return builder.add_transpose(builder.add_lstm(builder.add_transpose(x, 1, 0, 2), draw(NARROW), **options), 1, 0, 2)


def draw_gru(draw, builder, x):
    return builder.add_gru(x, draw(NARROW), has_bias=draw(st.booleans()))


def bind_codes(rule, codes):
    return {code: partial(rule, code) for code in codes.split()}


IMAGE_RULES = {
    "CONV_2D": draw_conv,
    "DEPTHWISE_CONV_2D": draw_depthwise,
    "SPACE_TO_BATCH_ND": draw_space_to_batch,
    **bind_codes(draw_pool, "MAX_POOL_2D AVERAGE_POOL_2D"),
}
SEQUENCE_RULES = {"UNIDIRECTIONAL_SEQUENCE_LSTM": draw_lstm, "GRU": draw_gru}
ANY_RULES = {
    "FULLY_CONNECTED": draw_dense,
    **bind_codes(draw_reduction, "MEAN SUM REDUCE_MAX"),
    **bind_codes(draw_unary, "RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 TANH LOGISTIC HARD_SWISH"),
    **bind_codes(draw_unary, "EXP SQRT RSQRT SQUARE NEG ABS L2_NORMALIZATION"),
    "LEAKY_RELU": lambda draw, builder, x: builder.add_op(
        "LEAKY_RELU", x, alpha=draw(st.sampled_from([0.25, 0, 1.5, -0.5]))
    ),
    "SOFTMAX": lambda draw, builder, x: builder.add_op("SOFTMAX", x, beta=draw(st.sampled_from([1.0, 0.5]))),
    **bind_codes(draw_binary, "ADD SUB MUL DIV SQUARED_DIFFERENCE"),
    **bind_codes(draw_bound, "MAXIMUM MINIMUM"),
    "CONCATENATION": draw_concatenation,
    "RESHAPE": draw_reshape,
    "SQUEEZE": draw_expand_and_squeeze,
    "TRANSPOSE": draw_transpose,
    **bind_codes(draw_pad, "PAD PADV2 MIRROR_PAD"),
    "SPLIT": draw_split,
    "SPLIT_V": draw_split_v,
    "UNPACK": draw_unpack_and_pack,
    "SLICE": draw_slice,
    "STRIDED_SLICE": draw_strided_slice,
    "GATHER": draw_gather,
    "REVERSE_V2": draw_reverse,
    "TILE": draw_tile,
    "FILL": draw_fill,
}
RULES = IMAGE_RULES | SEQUENCE_RULES | ANY_RULES


def add_source_layer(builder, shape):
    """A new input behind a dense layer, whose weights show the gradient that reaches it."""
    return builder.add_dense(builder.add_input(*shape[:-1], 3), shape[-1])


@st.composite
def draw_shape(draw, rank):
    """One sample's. `rank` counts the batch too."""
    outer = [draw(st.integers(1, 9 if rank == 4 else 7)) for _ in range(rank - 2)]
    return (*outer, draw(WIDTHS if math.prod(outer) < 30 else NARROW))


@st.composite
def draw_single_operator(draw, code):
    builder = ModelBuilder(draw(SEEDS))
    rank = 4 if code in IMAGE_RULES else 3 if code in SEQUENCE_RULES else draw(st.integers(2, 4))
    return builder.build_model(RULES[code](draw, builder, add_source_layer(builder, draw(draw_shape(rank)))))
