"""JAX, both with one compiled step and with a whole epoch as one `lax.scan`."""

import math
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from micro.graph.model import Array, Operator
from micro.graph.training import OptimizerInfo, TrainingInfo
from peers.network import Epoch, Layer, Network, get_dilation, get_padding, get_strides, get_window

VERSION = jax.__version__


def convert_constant(data: Array, code: str) -> Array:
    """Kernels get the output channel last, as in Flax."""
    return np.moveaxis(data, 0, -1) if code in ("FULLY_CONNECTED", "CONV_2D") and data.ndim > 1 else data


def build_dense(operator: Operator) -> Layer:
    shape = (-1, *operator.outputs[0].shape[1:-1], operator.inputs[1].shape[1])
    return lambda x, w, *bias: sum(bias, x.reshape(shape) @ w)


def build_convolution(operator: Operator) -> Layer:
    convolve = partial(
        lax.conv_general_dilated,
        window_strides=get_strides(operator),
        padding=get_padding(operator),
        rhs_dilation=get_dilation(operator),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return lambda x, w, *bias: sum(bias, convolve(x, w))


def slice_taps(operator: Operator, x: jax.Array, fill: float = 0.0) -> list[jax.Array]:
    """Returns the strided slice of the input for each tap of the window."""
    x = jnp.pad(x, [(0, 0), *get_padding(operator), (0, 0)], constant_values=fill)
    axes = list(zip(get_dilation(operator), get_strides(operator), operator.outputs[0].shape[1:3]))
    return [
        x[
            :,
            *(
                slice(i * dilation, i * dilation + (count - 1) * step + 1, step)
                for i, (dilation, step, count) in zip(tap, axes)
            ),
        ]
        for tap in np.ndindex(*get_window(operator))
    ]


def build_depthwise(operator: Operator) -> Layer:
    """As shifted products, because XLA's gradient of a grouped convolution is many times slower on a CPU."""

    def layer(x: jax.Array, w: jax.Array, *bias: jax.Array) -> jax.Array:
        views = slice_taps(operator, jnp.repeat(x, w.shape[3] // x.shape[3], axis=3))
        return sum(bias, reduce(jnp.add, map(jnp.multiply, views, w.reshape(len(views), -1), strict=False)))

    return layer


def build_pool(operator: Operator) -> Layer:
    (height, width), (rows, columns) = get_window(operator), operator.outputs[0].shape[1:3]
    is_max = operator.code == "MAX_POOL_2D"
    if get_window(operator) == get_strides(operator) and not np.any(get_padding(operator)):  # A reshape is faster.

        def split_blocks(x: jax.Array) -> jax.Array:
            return x[:, : rows * height, : columns * width].reshape(len(x), rows, height, columns, width, -1)

        return lambda x: (jnp.max if is_max else jnp.mean)(split_blocks(x), axis=(2, 4))
    reduce_window = partial(
        lax.reduce_window,
        window_dimensions=(1, height, width, 1),
        window_strides=(1, *get_strides(operator), 1),
        padding=[(0, 0), *get_padding(operator), (0, 0)],
    )
    if is_max:
        return lambda x: reduce_window(x, -math.inf, lax.max)
    return lambda x: reduce_window(x, 0.0, lax.add) / reduce_window(jnp.ones_like(x[:1, :, :, :1]), 0.0, lax.add)


BUILDERS = {
    "FULLY_CONNECTED": build_dense,
    "CONV_2D": build_convolution,
    "DEPTHWISE_CONV_2D": build_depthwise,
    "MAX_POOL_2D": build_pool,
    "AVERAGE_POOL_2D": build_pool,
    "MEAN": lambda op: partial(jnp.mean, axis=op.inputs[1].data.ravel().tolist(), keepdims=op.options["keep_dims"]),
    "RESHAPE": lambda op: partial(jnp.reshape, shape=(-1, *op.outputs[0].shape[1:])),
    "TRANSPOSE": lambda op: partial(jnp.transpose, axes=op.inputs[1].data.tolist()),
    "PAD": lambda op: partial(jnp.pad, pad_width=op.inputs[1].data),
    "CONCATENATION": lambda op: lambda *parts: jnp.concatenate(parts, op.options["axis"]),
    "ADD": lambda op: jnp.add,
    "SUB": lambda op: jnp.subtract,
    "MUL": lambda op: jnp.multiply,
    "SOFTMAX": lambda op: lambda x: jax.nn.softmax(x * op.options["beta"]),
    "RELU": lambda op: jax.nn.relu,
    "RELU6": lambda op: jax.nn.relu6,
    "RELU_N1_TO_1": lambda op: jax.nn.hard_tanh,
    "LEAKY_RELU": lambda op: partial(jax.nn.leaky_relu, negative_slope=op.options["alpha"]),
    "HARD_SWISH": lambda op: jax.nn.hard_swish,
    "TANH": lambda op: jnp.tanh,
    "LOGISTIC": lambda op: jax.nn.sigmoid,
}
LOSSES = {
    "mse": lambda z, y: jnp.square(z - y),
    "binary_crossentropy": lambda z, y: jax.nn.softplus(z) - y * z,
    "sparse_categorical_crossentropy": lambda z, y: -(jax.nn.log_softmax(z) * jax.nn.one_hot(y, z.shape[-1])).sum(-1),
}


def apply_optimizer(info: OptimizerInfo, state: Any, gradients: list[jax.Array]) -> Any:
    if info.name == "sgd":
        return ([w - info.learning_rate * g for w, g in zip(state[0], gradients)],)
    weights, first, second, step = *state[:3], state[3] + 1
    first = [m + (g - m) * (1 - info.beta_1) for m, g in zip(first, gradients)]
    second = [v + (g * g - v) * (1 - info.beta_2) for v, g in zip(second, gradients)]
    size = info.learning_rate * jnp.sqrt(1 - info.beta_2**step) / (1 - info.beta_1**step)
    return [w - size * m / (jnp.sqrt(v) + info.epsilon) for w, m, v in zip(weights, first, second)], first, second, step


def create_trainers(network: Network, info: TrainingInfo, inputs: list[Array], target: Array) -> dict[str, Epoch]:
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # on one core, a second thread only adds overhead
    forward, loss_function = network.compose_forward(BUILDERS), LOSSES[info.loss.name]
    trainable, frozen = network.split_constants(convert_constant)

    def compute_loss(weights: list[jax.Array], batch: list[jax.Array]) -> jax.Array:
        values = frozen | dict(zip(trainable, weights)) | dict(zip(network.inputs, batch))
        return loss_function(forward(values), batch[-1]).mean()

    def step(state: Any, batch: list[jax.Array]) -> tuple[Any, jax.Array]:
        value, gradients = jax.value_and_grad(compute_loss)(state[0], batch)
        return apply_optimizer(info.optimizer, state, gradients), value

    def create_state() -> Any:
        weights = [jnp.array(w) for w in trainable.values()]
        first, second = ([jnp.zeros_like(w) for w in weights] for _ in range(2))
        return (weights,) if info.optimizer.name == "sgd" else (weights, first, second, jnp.float32(0))

    stacked = [array.reshape(-1, info.batch_size, *array.shape[1:]) for array in (*inputs, target)]
    batches, epoch_data = jax.device_put([list(batch) for batch in zip(*stacked)]), jax.device_put(stacked)
    one_step, all_steps = jax.jit(step, donate_argnums=0), jax.jit(partial(lax.scan, step), donate_argnums=0)
    states = {"step": create_state(), "scan": create_state()}

    def run_steps() -> list[float]:
        losses = []
        for batch in batches:
            states["step"], value = one_step(states["step"], batch)
            losses.append(value)
        jax.block_until_ready(states["step"])
        return losses

    def run_scan() -> list[float]:
        states["scan"], losses = all_steps(states["scan"], epoch_data)
        return losses.block_until_ready()

    return {"step": run_steps, "scan": run_scan}
