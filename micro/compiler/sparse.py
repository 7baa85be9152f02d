"""The passes for layers that an update scheme trains in part."""

from micro.base.errors import OMStatus, require
from micro.compiler.fusion import merge_pairs
from micro.compiler.layers import resolve_update_scheme
from micro.compiler.unit import CompilationUnit
from micro.compiler.untrained import require_trainable_head
from micro.graph.update_scheme import count_trained_channels
from micro.ir.network import Node, Value, Weights
from micro.ops.convolution import Convolution, Depthwise
from micro.ops.dense import Dense
from micro.ops.parameterized import ParameterizedNode
from micro.ops.partial_layers import expand_partial_layer, split_layer_weights
from micro.ops.partial_pooled import fuse_partial_pool
from micro.ops.pooled_convolution import can_fuse_pool
from micro.ops.pooling import MaxPool


def split_weights(unit: CompilationUnit) -> CompilationUnit:
    """Where a fraction of a layer trains, its `weights` become that part, and its `frozen_weights` the rest."""
    scheme = resolve_update_scheme(list(unit.layers), unit.info) if unit.trainable else None
    if not scheme:
        return unit
    parts: dict[Weights, tuple[Weights, Weights]] = {}  # The time steps of a recurrence share them.
    replacements: dict[Node, Node] = {}
    for node in unit.nodes:
        if isinstance(node, ParameterizedNode) and node.weights.value in unit.trainable:
            count = count_trained_channels(float(scheme[node.layer]), node.inputs)
            if count < node.inputs:
                trained, frozen = parts[node.weights] = parts.get(node.weights) or split_layer_weights(node, count)
                replacements[node] = node.replace(weights=trained, frozen_weights=frozen, trained_channels=count)
    users, whole_values = unit.find_users(), set[Value]()
    for weights in parts:
        message = f"{weights.value.name!r} is used in two different layouts, so `update_scheme` cannot split it"
        is_split = all(node in replacements for node in users[weights.value])
        require(is_split and weights.value not in whole_values, message, OMStatus.UNSUPPORTED_OP)
        whole_values.add(weights.value)
    trainable = unit.trainable - whole_values | {trained.value for trained, _ in parts.values()}
    require_trainable_head(unit.replace(trainable=trainable))
    return unit.replace(nodes=[replacements.get(node, node) for node in unit.nodes], trainable=trainable)


def expand_partial_layers(unit: CompilationUnit) -> CompilationUnit:
    """Integer kernels must sum both parts before they round, so they take the layer as it is."""
    if unit.info.precision == "int8" or not unit.info.update_scheme:
        return unit

    def fuse(producer: Node, node: Node) -> list[Node] | None:
        if isinstance(producer, Convolution) and producer.frozen_weights and isinstance(node, MaxPool):
            return fuse_partial_pool(producer, node) if node.x.is_whole and can_fuse_pool(producer, node) else None
        return None

    nodes: list[Node] = []
    for node in merge_pairs(unit, MaxPool, fuse, moves_weights=True).nodes:
        if isinstance(node, Convolution | Dense | Depthwise) and node.frozen_weights:
            nodes += expand_partial_layer(node)
        else:
            nodes.append(node)
    return unit.replace(nodes=nodes)
