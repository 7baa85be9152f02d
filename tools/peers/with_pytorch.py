"""Eager PyTorch with fused optimizers. Images have its NCHW shape, with channels-last memory format."""

import itertools
from functools import partial

import torch
from torch.nn import functional

from micro.graph.model import Array, Operator
from micro.graph.training import TrainingInfo
from peers.network import Epoch, Layer, Network, UnsupportedError, get_dilation, get_padding, get_strides, get_window

VERSION = torch.__version__
TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


def to_nchw(x: torch.Tensor) -> torch.Tensor:
    return x.permute(TO_NCHW) if x.dim() == 4 else x


def to_nhwc(x: torch.Tensor) -> torch.Tensor:
    return x.permute(TO_NHWC) if x.dim() == 4 else x


def wrap_nhwc(layer: Layer) -> Layer:
    return lambda *inputs: to_nchw(layer(*map(to_nhwc, inputs)))


def convert_constant(data: Array, code: str) -> torch.Tensor:
    tensor = torch.from_numpy(data)
    if tensor.dim() < 4:
        return tensor
    tensor = tensor.permute(3, 0, 1, 2) if code == "DEPTHWISE_CONV_2D" else to_nchw(tensor)
    return torch.empty(tensor.shape, memory_format=torch.channels_last).copy_(tensor)


def add_padding(operator: Operator, function: Layer, fill: float = 0.0, **options: object) -> Layer:
    """PyTorch's own padding is symmetric, so asymmetric padding needs a separate call."""
    (top, bottom), (left, right) = get_padding(operator)
    function = partial(function, stride=get_strides(operator), **options)
    if (top, left) == (bottom, right):
        return partial(function, padding=(top, left))
    return lambda x, *weights: function(functional.pad(x, (left, right, top, bottom), value=fill), *weights)


def build_convolution(operator: Operator) -> Layer:
    groups = operator.inputs[0].shape[3] if operator.code == "DEPTHWISE_CONV_2D" else 1
    return add_padding(operator, functional.conv2d, dilation=get_dilation(operator), groups=groups)


def build_average_pool(operator: Operator) -> Layer:
    if any(before != after for before, after in get_padding(operator)):
        raise UnsupportedError("no AVERAGE_POOL_2D with uneven padding")
    return add_padding(operator, functional.avg_pool2d, kernel_size=get_window(operator), count_include_pad=False)


def build_dense(operator: Operator) -> Layer:
    x, weights = operator.inputs[:2]
    if len(x.shape) < 4 and x.shape[-1] == weights.shape[1]:
        return functional.linear
    shape = (-1, *operator.outputs[0].shape[1:-1], weights.shape[1])
    return wrap_nhwc(lambda x, *weights: functional.linear(x.reshape(shape), *weights))


def build_arithmetic(function: Layer, operator: Operator) -> Layer:
    ranks = {len(tensor.shape) for tensor in operator.inputs if tensor.size > 1}
    return wrap_nhwc(function) if 4 in ranks and len(ranks) > 1 else function


def get_integer_operand(operator: Operator) -> list[int]:
    return operator.inputs[1].data.ravel().tolist()


BUILDERS = {
    "FULLY_CONNECTED": build_dense,
    "CONV_2D": build_convolution,
    "DEPTHWISE_CONV_2D": build_convolution,
    "MAX_POOL_2D": lambda op: add_padding(op, functional.max_pool2d, -torch.inf, kernel_size=get_window(op)),
    "AVERAGE_POOL_2D": build_average_pool,
    "MEAN": lambda op: wrap_nhwc(partial(torch.mean, dim=get_integer_operand(op), keepdim=op.options["keep_dims"])),
    "RESHAPE": lambda op: wrap_nhwc(partial(torch.reshape, shape=(-1, *op.outputs[0].shape[1:]))),
    "TRANSPOSE": lambda op: wrap_nhwc(partial(torch.permute, dims=get_integer_operand(op))),
    "PAD": lambda op: wrap_nhwc(partial(functional.pad, pad=op.inputs[1].data[::-1].ravel().tolist())),
    "CONCATENATION": lambda op: wrap_nhwc(lambda *parts: torch.cat(parts, op.options["axis"])),
    "ADD": partial(build_arithmetic, torch.add),
    "SUB": partial(build_arithmetic, torch.sub),
    "MUL": partial(build_arithmetic, torch.mul),
    "SOFTMAX": lambda op: wrap_nhwc(lambda x: torch.softmax(x * op.options["beta"], -1)),
    "RELU": lambda op: torch.relu if op.code == "RELU" else torch.relu_,
    "RELU6": lambda op: functional.relu6,
    "RELU_N1_TO_1": lambda op: functional.hardtanh,
    "LEAKY_RELU": lambda op: partial(functional.leaky_relu, negative_slope=op.options["alpha"]),
    "HARD_SWISH": lambda op: functional.hardswish,
    "TANH": lambda op: torch.tanh,
    "LOGISTIC": lambda op: torch.sigmoid,
}
LOSSES = {
    "mse": functional.mse_loss,
    "binary_crossentropy": functional.binary_cross_entropy_with_logits,
    "sparse_categorical_crossentropy": functional.cross_entropy,
}


def create_trainers(network: Network, info: TrainingInfo, inputs: list[Array], target: Array) -> dict[str, Epoch]:
    torch.set_num_threads(1)
    forward, loss_function = network.compose_forward(BUILDERS), LOSSES[info.loss.name]
    trainable, frozen = network.split_constants(convert_constant)
    weights, rate = [tensor.requires_grad_() for tensor in trainable.values()], info.optimizer.learning_rate
    if info.optimizer.name == "adam":
        optimizer = torch.optim.Adam(weights, rate, fused=True)
    else:
        optimizer = torch.optim.SGD(weights, rate, fused=True)
    columns = [to_nchw(torch.from_numpy(array)).split(info.batch_size) for array in (*inputs, target)]
    batches = [(trainable | frozen | dict(zip(network.inputs, xs)), y) for *xs, y in zip(*columns)]

    steps, (settings,) = itertools.count(1), optimizer.param_groups

    def train_epoch() -> list[float]:
        torch.set_flush_denormal(True)
        losses = []
        for values, y in batches:
            optimizer.zero_grad()
            loss = loss_function(forward(values.copy()), y)
            loss.backward()
            # Keras's Adam adds epsilon before the bias correction, and PyTorch's after it.
            settings["eps"] = info.optimizer.epsilon / (1 - info.optimizer.beta_2 ** next(steps)) ** 0.5
            optimizer.step()
            losses.append(loss.item())
        torch.set_flush_denormal(False)  # the setting belongs to the thread, which the others share
        return losses

    return {"eager": train_epoch}
