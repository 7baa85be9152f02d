"""The passes that merge a node with its producer. They depend on the network alone, never on a budget."""

from collections.abc import Callable

import numpy as np

from micro.compiler.unit import CompilationUnit
from micro.ir.loop_nest import infer_loop_nests
from micro.ir.network import NO_CLAMP, Node, Weights
from micro.ops.activations import ClampOnly
from micro.ops.convolution import Convolution
from micro.ops.dense import Dense
from micro.ops.elementwise import Bias
from micro.ops.parameterized import ParameterizedNode
from micro.ops.pooled_convolution import can_fuse_pool, compute_padded_size, fuse_pool
from micro.ops.pooling import MaxPool
from micro.ops.strided_sum import StridedSum

type Rule = Callable[[Node, Node], list[Node] | None]  # from a producer and its consumer to their replacement


def merge_pairs(
    unit: CompilationUnit, consumer_class: type[Node] | tuple[type[Node], ...], rule: Rule, moves_weights: bool
) -> CompilationUnit:
    """Applies `rule` where a consumer is the only user of its one source. `moves_weights` excludes shared weights."""
    producers = unit.find_producers()
    if not any(isinstance(node, consumer_class) for node in unit.nodes):
        return unit
    users, outputs = unit.find_users(), {port.value for port in unit.outputs}
    prefix = set(unit.split_prefix()[0] if any(value.quantization for value in (*users, *outputs)) else ())
    nodes: dict[Node, None] = {}  # an ordered set
    for node in unit.nodes:
        nodes[node] = None
        if not isinstance(node, consumer_class) or not (producer := producers.get(source := node.sources[0])):
            continue
        is_exact = isinstance(node, MaxPool) and source.quantization == node.output.quantization
        rounds = node in prefix and (source.quantization or node.output.quantization) and not is_exact  # as int8 does
        is_shared = moves_weights and any(len(users[w.value]) > 1 for w in producer.constants[:1] + node.constants[:1])
        is_private = len(users[source]) == 1 and source not in outputs
        if is_private and not (rounds or is_shared) and (merged := rule(producer, node)):
            origin = node if isinstance(node, ParameterizedNode) else producer
            merged = [n.replace(operator=origin.operator, position=origin.position, layer=origin.layer) for n in merged]
            del nodes[producer], nodes[node]
            nodes.update(dict.fromkeys(merged))
            producers[node.output] = merged[-1]
    return unit.replace(nodes=list(nodes))


def fuse_epilogues(unit: CompilationUnit) -> CompilationUnit:
    """Fuses a bias or a ReLU that the converter left as a separate operator."""

    def fuse(producer: Node, node: Node) -> list[Node] | None:
        if producer.clamp != NO_CLAMP or node.output.size != producer.output.size or producer.output.quantization:
            return None
        if isinstance(node, Bias):
            lacks_bias = isinstance(producer, ParameterizedNode) and not producer.bias
            can_fuse = lacks_bias and node.nest.select(0, 1).is_flat()
        else:
            can_fuse = producer.can_fuse_clamp(node.clamp)
        bias = node.bias or producer.bias
        return [producer.replace(output=node.output, clamp=node.clamp, bias=bias)] if can_fuse else None

    return merge_pairs(unit, (Bias, ClampOnly), fuse, moves_weights=False)


def fold_input_permutation(unit: CompilationUnit) -> CompilationUnit:
    """A dense layer can take its inputs in any order, as after PyTorch's flatten: its weights are permuted instead."""

    def fold(producer: Node, node: Node) -> list[Node] | None:
        if not (isinstance(producer, StridedSum) and isinstance(node, Dense) and producer.clamp == NO_CLAMP):
            return None
        (source, nest, scale), *others = producer.terms
        is_permutation = not others and scale == 1 and nest.size == source.size and nest.covers(1, source.size)
        if node.frozen_weights or not (is_permutation and node.inputs == source.size == producer.output.size):
            return None
        order = node.weights.layout.indices().reshape(node.inputs, -1)[nest.indices(0)[np.argsort(nest.indices(1))]]
        if len(infer_loop_nests(order)) > 1:
            return None
        return [node.replace(x=source.to_span(), weights=Weights.from_order(node.weights.value, order))]

    return merge_pairs(unit, Dense, fold, moves_weights=True)


def fuse_pooling(unit: CompilationUnit) -> CompilationUnit:
    """In the frozen prefix, fusion must not cost a padded copy that is larger than the map it saves."""

    def fuse(producer: Node, node: Node) -> list[Node] | None:
        if not (isinstance(producer, Convolution) and isinstance(node, MaxPool) and node.x.is_whole):
            return None
        if producer.frozen_weights:  # `expand_partial_layers` fuses it.
            return None
        is_larger = compute_padded_size(producer) > producer.output.size and node in unit.split_prefix()[0]
        return fuse_pool(producer, node) if not is_larger and can_fuse_pool(producer, node) else None

    return merge_pairs(unit, MaxPool, fuse, moves_weights=True)
