"""Irregular shapes, which the benchmark models lack."""

import micro
from micro.graph.layers import (
    AveragePool2D,
    Conv1D,
    Conv2D,
    Dense,
    DepthwiseConv2D,
    Flatten,
    GlobalAveragePool,
    Layer,
    MaxPool2D,
)
from micro.graph.model import Model


def build_classifier(shape: tuple[int, ...], *layers: Layer) -> Model:
    return micro.sequential(shape, [*layers, Flatten(), Dense(7, "softmax")])


SHAPES = {
    "wide dense": build_classifier((1000,), Dense(1000, "relu")),
    "narrow dense": build_classifier((5,), *[Dense(3, "tanh")] * 4),
    "odd dense": build_classifier((123,), Dense(77, "relu"), Dense(45, "relu")),
    "odd channels": build_classifier(
        (21, 21, 3), *[Conv2D(n, 3, "relu", padding="same") for n in (13, 27)], AveragePool2D(7)
    ),
    "one channel": build_classifier((40, 40, 1), Conv2D(24, 5, "relu"), GlobalAveragePool()),
    "stride 2": build_classifier((33, 33, 3), *[Conv2D(n, 3, "relu", 2, "same") for n in (16, 24, 40)]),
    "wide pooled": build_classifier(
        (32, 32, 3), *[x for n in (32, 64) for x in (Conv2D(n, 3, "relu", 1, "same"), MaxPool2D())]
    ),
    "overlapping pool": build_classifier((24, 24, 2), Conv2D(20, 3, "relu"), MaxPool2D(3, 2), Conv2D(20, 3, "relu")),
    "depthwise 5x5": build_classifier(
        (20, 20, 40), *[DepthwiseConv2D(5, "relu6", n, "same") for n in (1, 2)], AveragePool2D(5)
    ),
    "long Conv1D": build_classifier((500, 3), Conv1D(18, 9, "relu", 2), Conv1D(30, 5, "relu"), GlobalAveragePool()),
}
