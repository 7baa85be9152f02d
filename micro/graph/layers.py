"""Builds a model from a list of layers, with Keras's initialization and without TensorFlow."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from micro.base.errors import require
from micro.base.validation import require_choice, require_integer
from micro.graph.model import Graph, Model, Shape, Tensor

FUSED_ACTIVATIONS = {None: 0, "relu": 1, "relu6": 3}
UNFUSED_ACTIVATIONS = {"tanh": "TANH", "sigmoid": "LOGISTIC", "softmax": "SOFTMAX"}
PADDINGS = ("same", "valid")  # in the schema's order

Pair = int | tuple[int, int]


class Layer:
    kind: ClassVar[str]

    def build(self, builder: LayerBuilder, x: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass
class LayerBuilder:
    """Adds the tensors and operators of one layer to `graph`, with `name` as their prefix."""

    graph: Graph
    name: str
    rng: np.random.Generator

    def add_operator(self, code: str, inputs: list[Tensor | None], shape: Shape, **options: Any) -> Tensor:
        return self.graph.add_operator(code, inputs, f"{self.name}/{code}", shape, **options)

    def add_integers(self, *values: int) -> Tensor:
        return self.graph.add_constant(f"{self.name}/{values}", np.array(values, np.int32))

    def add_reshape(self, x: Tensor, *shape: int) -> Tensor:
        return self.add_operator("RESHAPE", [x, self.add_integers(*shape)], shape)

    def add_weighted(
        self, code: str, x: Tensor, kernel: Shape, fan_sum: int, shape: Shape, activation: str | None, **options: Any
    ) -> Tensor:
        """Adds an operator with Glorot-uniform weights, a zero bias and an activation."""
        require_integer(f"the width of {self.name}", shape[-1], 1)
        if activation is not None:
            require_choice("activation", activation, ("relu", "relu6", *UNFUSED_ACTIVATIONS))
        limit = math.sqrt(6 / fan_sum)
        initial = self.rng.uniform(-limit, limit, kernel).astype(np.float32)
        weights = self.graph.add_constant(f"{self.name}/kernel", initial)
        bias = self.graph.add_constant(f"{self.name}/bias", np.zeros(shape[-1], np.float32))
        options = {"fused_activation_function": FUSED_ACTIVATIONS.get(activation, 0), **options}
        y = self.add_operator(code, [x, weights, bias], shape, **options)
        if activation not in UNFUSED_ACTIVATIONS:
            return y
        options = {"beta": 1.0} if activation == "softmax" else {}
        return self.add_operator(UNFUSED_ACTIVATIONS[activation], [y], shape, **options)

    def resolve_window(self, x: Tensor, window: Pair, strides: Pair, padding: str) -> tuple[Shape, dict[str, int]]:
        """Returns the output's first three dimensions, and the operator's padding and stride options."""
        require(len(x.shape) == 4, f"{self.name} needs (height, width, channels), not {x.shape[1:]}")
        require_choice("padding", padding, PADDINGS)
        window, strides = to_pair(window), to_pair(strides)
        for number in (*window, *strides):
            require_integer(f"the window and strides of {self.name}", number, 1)
        extents = (1, 1) if padding == "same" else window
        sizes = [(size - extent) // stride + 1 for size, extent, stride in zip(x.shape[1:3], extents, strides)]
        require(min(sizes) > 0, f"the window of {self.name} is larger than its input, {x.shape[1:3]}")
        return (1, *sizes), {"padding": PADDINGS.index(padding), "stride_h": strides[0], "stride_w": strides[1]}


def to_pair(value: Pair) -> tuple[int, int]:
    return value if isinstance(value, tuple) else (value, value)


@dataclass(frozen=True)
class Dense(Layer):
    kind = "dense"
    units: int
    activation: str | None = None

    def build(self, builder: LayerBuilder, x: Tensor) -> Tensor:
        kernel, shape = (self.units, x.shape[-1]), (*x.shape[:-1], self.units)
        options = {"keep_num_dims": len(shape) > 2}
        return builder.add_weighted("FULLY_CONNECTED", x, kernel, sum(kernel), shape, self.activation, **options)


@dataclass(frozen=True)
class Conv2D(Layer):
    kind = "conv2d"
    filters: int
    kernel_size: Pair
    activation: str | None = None
    strides: Pair = 1
    padding: str = "valid"

    def build(self, builder: LayerBuilder, x: Tensor) -> Tensor:
        shape, options = builder.resolve_window(x, self.kernel_size, self.strides, self.padding)
        window, inputs = to_pair(self.kernel_size), x.shape[3]
        kernel, fan_sum = (self.filters, *window, inputs), math.prod(window) * (inputs + self.filters)
        return builder.add_weighted("CONV_2D", x, kernel, fan_sum, (*shape, self.filters), self.activation, **options)


@dataclass(frozen=True)
class DepthwiseConv2D(Layer):
    kind = "depthwise_conv2d"
    kernel_size: Pair
    activation: str | None = None
    strides: Pair = 1
    padding: str = "valid"

    def build(self, builder: LayerBuilder, x: Tensor) -> Tensor:
        shape, options = builder.resolve_window(x, self.kernel_size, self.strides, self.padding)
        window, channels = to_pair(self.kernel_size), x.shape[3]
        kernel, fan_sum = (1, *window, channels), math.prod(window) * (channels + 1)
        shape, options["depth_multiplier"] = (*shape, channels), 1
        return builder.add_weighted("DEPTHWISE_CONV_2D", x, kernel, fan_sum, shape, self.activation, **options)


@dataclass(frozen=True)
class MaxPool2D(Layer):
    kind = "max_pooling2d"
    code: ClassVar[str] = "MAX_POOL_2D"
    pool_size: Pair = 2
    strides: Pair | None = None
    padding: str = "valid"

    def build(self, builder: LayerBuilder, x: Tensor) -> Tensor:
        shape, options = builder.resolve_window(x, self.pool_size, self.strides or self.pool_size, self.padding)
        options = dict(zip(("filter_height", "filter_width"), to_pair(self.pool_size))) | options
        return builder.add_operator(self.code, [x], (*shape, x.shape[3]), **options)


class AveragePool2D(MaxPool2D):
    kind = "average_pooling2d"
    code = "AVERAGE_POOL_2D"


def add_over_time(layer: Layer, builder: LayerBuilder, x: Tensor) -> Tensor:
    """Applies a 2-D layer to a sequence, as an image of height 1."""
    require(len(x.shape) == 3, f"{builder.name} needs (time steps, channels), not {x.shape[1:]}")
    y = layer.build(builder, builder.add_reshape(x, 1, *x.shape))
    return builder.add_reshape(y, *y.shape[1:])


@dataclass(frozen=True)
class Conv1D(Layer):
    kind = "conv1d"
    filters: int
    kernel_size: int
    activation: str | None = None
    strides: int = 1
    padding: str = "valid"

    def build(self, builder: LayerBuilder, x: Tensor) -> Tensor:
        layer = Conv2D(self.filters, (1, self.kernel_size), self.activation, (1, self.strides), self.padding)
        return add_over_time(layer, builder, x)


@dataclass(frozen=True)
class MaxPool1D(Layer):
    kind = "max_pooling1d"
    pool_size: int = 2

    def build(self, builder: LayerBuilder, x: Tensor) -> Tensor:
        return add_over_time(MaxPool2D((1, self.pool_size)), builder, x)


class GlobalAveragePool(Layer):
    kind = "global_average_pooling"

    def build(self, builder: LayerBuilder, x: Tensor) -> Tensor:
        require(len(x.shape) > 2, f"{builder.name} needs an image or a sequence, not {x.shape[1:]}")
        axes = builder.add_integers(*range(1, len(x.shape) - 1))
        return builder.add_operator("MEAN", [x, axes], (1, x.shape[-1]), keep_dims=False)


class Flatten(Layer):
    kind = "flatten"

    def build(self, builder: LayerBuilder, x: Tensor) -> Tensor:
        return builder.add_reshape(x, 1, x.size)


def sequential(input_shape: Sequence[int], layers: Sequence[Layer], seed: int = 0) -> Model:
    """Builds a chain of layers. `input_shape` is one sample's, with no batch dimension."""
    require(not isinstance(input_shape, int), f"input_shape must be a tuple, such as ({input_shape},)")
    for size in input_shape:
        require_integer("each dimension of the input", size, 1)
    graph, rng, counts = Graph(), np.random.default_rng(seed), Counter[str]()
    x = graph.add_input("input", (1, *input_shape))
    for layer in layers:
        name = f"{layer.kind}_{counts[layer.kind]}" if counts[layer.kind] else layer.kind
        counts[layer.kind] += 1
        x = layer.build(LayerBuilder(graph, name, rng), x)
    graph.outputs.append(x)
    return Model([graph])
