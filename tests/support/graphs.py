"""Strategies for whole models, with their training settings and data."""

from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

from micro.graph.training import LOSSES, LossInfo, OptimizerInfo, TrainingInfo
from support import operators
from support.model_builder import NONE, RELU, SAME, VALID, ModelBuilder
from support.operators import FUSED, NARROW, SEEDS, WIDTHS, create_pair_strategy, draw_shape

MAX_ELEMENTS = 3000  # elements in a tensor, beyond which a model goes on to its head
BATCH_SIZES = st.sampled_from([1, 2, 3, 5, 8, 9])
OPTIMIZERS = [
    OptimizerInfo("sgd", 0.01),
    OptimizerInfo("sgd", 0.01, momentum=0.9),
    OptimizerInfo("adam", 0.001),
    OptimizerInfo("adamw", 0.001, beta_1=0.8, beta_2=0.99, epsilon=1e-4, weight_decay=0.1),
]


def draw_same_shape_layer(draw, builder, x, weights=None):
    if len(x.shape) == 4:
        return builder.add_conv(x, x.shape[3], draw(create_pair_strategy(3)), draw(FUSED), weights, padding=SAME)
    return builder.add_dense(x, x.shape[-1], draw(FUSED), weights)


def draw_residual(draw, builder, x):
    y = x
    for _ in range(draw(st.integers(1, 2))):
        y = draw_same_shape_layer(draw, builder, y)
    return builder.add_op("ADD", *draw(st.permutations([x, y])), fused_activation_function=draw(FUSED))


def draw_branches(draw, builder, x):
    a, b = (draw_same_shape_layer(draw, builder, x) for _ in range(2))
    if draw(st.booleans()):
        return builder.add_op("CONCATENATION", a, x, b, axis=-1)
    return builder.add_op(draw(st.sampled_from(["MUL", "SUB", "ADD"])), a, builder.add_op("LOGISTIC", b))


def draw_shared_weights(draw, builder, x):
    y = draw_same_shape_layer(draw, builder, x)
    weights = builder.graph.operators[-1].inputs[1:]
    return draw_same_shape_layer(draw, builder, builder.add_op("TANH", y), weights)


def draw_separate_bias(draw, builder, x):
    units = max(2, draw(WIDTHS))
    y = builder.add_dense(x, weights=builder.add_dense_weights(x.shape[-1], units, has_bias=False))
    return builder.add_op(
        "ADD", *draw(st.permutations([y, builder.add_bias(units)])), fused_activation_function=draw(FUSED)
    )


def draw_layer_normalization(draw, builder, x):
    def mean(of):
        return builder.add_op("MEAN", of, builder.add_ints([-1]), keep_dims=True)

    centre = mean(x)
    variance = builder.add_op("ADD", mean(builder.add_op("SQUARED_DIFFERENCE", x, centre)), builder.add_floats(0.1))
    return builder.add_op("MUL", builder.add_op("SUB", x, centre), builder.add_op("RSQRT", variance))


def draw_conv_then_pool(draw, builder, x):
    y = draw(st.sampled_from([operators.draw_conv, operators.draw_conv, operators.draw_depthwise]))(draw, builder, x)
    if draw(st.integers(0, 3)) == 3:
        y = builder.add_op(draw(st.sampled_from(["RELU", "TANH"])), y)
    if draw(st.booleans()):
        window = tuple(
            min(size, taps) for size, taps in zip(y.shape[1:], draw(st.just((2, 2)) | create_pair_strategy(4)))
        )
        return builder.add_pool("MAX_POOL_2D", y, window, strides=window, padding=VALID)
    return operators.draw_pool(draw(st.sampled_from(["MAX_POOL_2D", "AVERAGE_POOL_2D"])), draw, builder, y)


def draw_channels_first(draw, builder, x):
    """Convolutions as they come from PyTorch, each between two transposes."""
    x = builder.add_transpose(x, 0, 3, 1, 2)
    for _ in range(draw(st.integers(1, 2))):
        y = builder.add_transpose(x, 0, 2, 3, 1)
        if draw(st.booleans()):
            y = builder.add_op("PAD", y, builder.add_ints([[0, 0], [1, 1], [1, 1], [0, 0]]))
        y = builder.add_conv(y, draw(NARROW), **operators.draw_window(draw, y))
        y = builder.add_op(draw(st.sampled_from(["RELU", "TANH"])), builder.add_transpose(y, 0, 3, 1, 2))
        x = builder.add_op("ADD", x, y) if x.shape == y.shape else y
    return x


def draw_squeeze_and_excite(draw, builder, x):
    summary = builder.add_op("MEAN", x, builder.add_ints([1, 2]), keep_dims=True)
    return builder.add_op("MUL", x, builder.add_op("LOGISTIC", builder.add_conv(summary, x.shape[3], (1, 1))))


def draw_conv_1d(draw, builder, x):
    image = builder.add_op("EXPAND_DIMS", x, builder.add_ints(-3))
    y = builder.add_conv(image, draw(NARROW), (1, draw(st.integers(1, 5))), RELU, padding=SAME)
    y = builder.add_reshape(y, *y.shape[1:])
    if y.shape[1] > 1 and draw(st.booleans()):
        y = builder.add_pool(
            "MAX_POOL_2D", builder.add_op("EXPAND_DIMS", y, builder.add_ints(-3)), (1, 2), strides=(1, 2)
        )
        y = builder.add_reshape(y, *y.shape[1:])
    return y


def draw_recurrence(draw, builder, x):
    if x.shape[1] > 9:
        x = builder.add_op("SLICE", x, builder.add_ints([0, 0, 0]), builder.add_ints([1, 9, -1]))
    cell = draw(st.sampled_from(["rnn", "gru", "lstm", "fused"]))
    if cell == "fused":
        return operators.draw_lstm(draw, builder, x)
    states = builder.add_unrolled_rnn(cell, x, draw(NARROW))
    return builder.add_op("PACK", *states, values_count=len(states), axis=1) if draw(st.booleans()) else states[-1]


def draw_any_operator(draw, builder, x):
    # Unbounded growth would make long chains overflow.
    code = draw(st.sampled_from([code for code in operators.ANY_RULES if code not in ("EXP", "SQUARE")]))
    return operators.ANY_RULES[code](draw, builder, x)


ANY_BLOCKS = [
    operators.draw_dense,
    draw_residual,
    draw_branches,
    draw_shared_weights,
    draw_separate_bias,
    draw_layer_normalization,
    draw_any_operator,
]
IMAGE_BLOCKS = [
    draw_conv_then_pool,
    operators.draw_conv,
    operators.draw_depthwise,
    draw_channels_first,
    draw_squeeze_and_excite,
]
BLOCKS = {
    2: ANY_BLOCKS,
    3: [draw_recurrence, draw_conv_1d] * 2 + ANY_BLOCKS,
    4: [draw_conv_then_pool, *IMAGE_BLOCKS, *ANY_BLOCKS],
}


def draw_flatten(draw, builder, x):
    if len(x.shape) > 2 and draw(st.booleans()):
        return builder.add_op("MEAN", x, builder.add_ints(range(1, len(x.shape) - 1)), keep_dims=False)
    return builder.add_reshape(x, 1, -1) if len(x.shape) > 2 else x


def draw_head(draw, builder, x, loss):
    """Ends the model as `loss` needs."""
    is_categorical = "categorical" in loss.name
    y = builder.add_dense(x, max(1 + is_categorical, draw(NARROW)), NONE)
    if loss.is_classification and not loss.from_logits:
        return builder.add_op("SOFTMAX", y, beta=1.0) if is_categorical else builder.add_op("LOGISTIC", y)
    return y


@st.composite
def draw_losses(draw):
    name = draw(st.sampled_from(LOSSES))
    from_logits = draw(st.booleans()) if name.endswith("crossentropy") else None
    return LossInfo(name, from_logits, draw(st.sampled_from(["mean", "sum"])))


@dataclass
class Problem:
    builder: ModelBuilder
    info: TrainingInfo

    @property
    def model(self):
        return self.builder.model

    def generate_batch(self, seed=0, samples=None):
        """Lists of inputs and targets."""
        random, samples = np.random.default_rng(seed), samples or self.info.batch_size
        graph, loss = self.model.main, self.info.loss
        inputs = [random.normal(size=(samples, *x.shape[1:])).astype(np.float32) for x in graph.inputs]
        each = loss if isinstance(loss, tuple) else [loss] * len(graph.outputs)
        return inputs, [generate_target(random, loss, (samples, *y.shape[1:])) for loss, y in zip(each, graph.outputs)]


def generate_target(random, loss, shape):
    if loss.is_sparse:
        return random.integers(0, shape[-1], shape[:-1])
    if loss.name == "categorical_crossentropy":
        return random.dirichlet(np.ones(shape[-1]), shape[:-1]).astype(np.float32)
    return (random.integers(0, 2, shape) if loss.is_classification else random.normal(size=shape)).astype(np.float32)


@st.composite
def draw_problems(draw, max_blocks=4):
    """A model of a few blocks, with one or more inputs and outputs. Every layer trains."""
    builder = ModelBuilder(draw(SEEDS))
    trail = [builder.add_input(*draw(draw_shape(draw(st.sampled_from([4, 2, 3, 4])))))]
    for _ in range(draw(st.integers(1, max_blocks))):
        x = trail[-1]
        if x.size > MAX_ELEMENTS:
            break
        trail.append(draw(st.sampled_from(BLOCKS[len(x.shape)]))(draw, builder, x))
    ends = [trail[-1], *draw(st.lists(st.sampled_from(trail), max_size=1))]
    each = [draw(draw_losses()) for _ in ends]
    each = tuple(replace(loss, reduction=each[0].reduction) for loss in each)
    builder.build_model(
        *(draw_head(draw, builder, draw_flatten(draw, builder, x), loss) for x, loss in zip(ends, each))
    )
    return Problem(
        builder, TrainingInfo(draw(BATCH_SIZES), each if len(each) > 1 else each[0], draw(st.sampled_from(OPTIMIZERS)))
    )
