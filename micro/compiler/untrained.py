"""Finds weights that are still random. A setting that freezes them can leave a model unable to learn."""

import math

import numpy as np

from micro.base.errors import require
from micro.compiler.layers import Layer
from micro.graph.head import HEAD_METADATA, find_head
from micro.ir.network import Network, Value

MIN_WEIGHT_COUNT = 32  # Fewer say too little about their distribution.


def find_new_head_weights(network: Network) -> set[Value]:
    if HEAD_METADATA not in network.model.metadata:
        return set()
    tensor = find_head(network.model.main)[0].inputs[1]
    return {weights.value for node in network.nodes for weights in node.constants if weights.value.tensor is tensor}


def require_trainable_head(network: Network) -> None:
    message = (
        "the new head's weights are random, and these settings freeze them:"
        " remove `biases_only`, and let `train_last`, `freeze`, `update_scheme` and `trainable_ops` train the head"
    )
    require(find_new_head_weights(network) <= network.trainable, message)


def is_freshly_initialized(value: Value) -> bool:
    """Whether a kernel is uniform up to the exact bound of a usual initializer. Training soon crosses that bound."""
    if value.tensor is None or value.data is None or len(value.tensor.shape) < 2 or value.size < MIN_WEIGHT_COUNT:
        return False
    fan_in, fan_out = value.size / value.tensor.shape[0], value.size / value.tensor.shape[-1]
    magnitudes = np.abs(value.data)
    largest, mean = float(magnitudes.max()), float(magnitudes.mean(dtype=np.float64))
    squared_bounds = (6 / (fan_in + fan_out), 6 / fan_in, 3 / fan_in, 1 / fan_in)  # Glorot, He, LeCun, PyTorch
    # The 0.002 allows for float16, and for a fresh batch normalization that was folded in.
    tolerance, bounds = 0.002 + value.size**-0.5, map(math.sqrt, squared_bounds)
    return any(0.998 - 8 / value.size <= largest / b <= 1.002 and abs(mean / b - 0.5) <= tolerance for b in bounds)


def find_untrained_layers(network: Network, layers: list[Layer]) -> set[Layer]:
    head = find_new_head_weights(network)
    return {layer for layer in layers if layer.tensors & head or any(map(is_freshly_initialized, layer.tensors))}


def find_output_layers(network: Network, layers: list[Layer]) -> set[Layer]:
    """Those with no other layer between them and an output."""
    owners = {node: layer for layer in layers for node in layer.nodes}
    reaching_output, output_layers = {port.value for port in network.outputs}, set()
    for node in reversed(network.nodes):
        if node.output in reaching_output and node in owners:
            output_layers.add(owners[node])
        elif node.output in reaching_output:
            reaching_output.update(node.sources)
    return output_layers
