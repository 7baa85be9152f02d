"""Decides which layers get back a bias that the converter dropped.

Converters drop, merge and invent all-zero biases, so those say nothing about the model that the user wrote. Each such
layer gets a bias of its own, unless another bias already shifts its result.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import reduce
from itertools import chain
from operator import and_, or_

import numpy as np

from micro.compiler.unit import CompilationUnit
from micro.graph.model import OFFLINE_PLAN_METADATA, Model, Operator, Tensor
from micro.ir.network import NO_CLAMP, Network, Node, Value, Weights
from micro.kernels.elementwise import Operation
from micro.ops.elementwise import A, B, Bias, Binary
from micro.ops.parameterized import ParameterizedNode

Groups = dict[Value, list[ParameterizedNode]]  # the nodes that share each weight tensor
Masks = defaultdict[Value, int]  # sets as bit masks: MODEL_INPUT, and one bit for each layer
MODEL_INPUT = 1


def has_real_bias(node: Node) -> bool:
    return isinstance(node, Bias) or (node.bias is not None and bool(np.any(node.bias.to_array())))


def restore_biases(network: CompilationUnit, layers: set[str]) -> CompilationUnit:
    """With the option `redundant_biases`, each operand of a sum gets one, as in release 0.1.0."""
    biased = {node for node in network.nodes if has_real_bias(node)}
    groups = defaultdict[Value, list[ParameterizedNode]](list)
    for node in network.nodes:
        if isinstance(node, ParameterizedNode) and node.layer in layers and node.bias_input and node not in biased:
            groups[node.weights.value].append(node)
    if not groups:
        return network
    reaches_bias: set[Value] = set()
    for each in reversed(network.nodes):
        if each.is_linear and (each in biased or (each.clamp == NO_CLAMP and each.output in reaches_bias)):
            reaches_bias.update(each.sources)
    before_bias = {node for node in network.nodes if node.clamp == NO_CLAMP and node.output in reaches_bias}
    unbiased = {weights: group for weights, group in groups.items() if not before_bias.issuperset(group)}
    restored = unbiased if network.options.redundant_biases else drop_biased_addends(network, unbiased, biased)
    users, biases = network.find_users(), dict[ParameterizedNode, Weights | None]()
    for weights, group in groups.items():
        biases |= dict.fromkeys(group, create_bias(group, users) if weights in restored else None)
    replacements: dict[Node, Node] = {node: node.replace(bias=bias) for node, bias in biases.items()}
    nodes = [replacements.get(node, node) for node in network.nodes]
    return network.replace(model=add_bias_tensors(network.model, biases), nodes=nodes)


def drop_biased_addends(network: Network, groups: Groups, biased: set[Node]) -> Groups:
    """Removes the groups whose result is only ever added to a result that has a bias.

    In a recurrence, x W + h U has one bias, stored or not. Elsewhere only a stored bias of a parallel branch counts:
    two branches with none each had their own, and so had a layer that a skip connection bypasses.
    """
    owners = {node: node.constants[0].value for node in chain(biased, *groups.values())}
    node_counts = Counter(owners.values())
    bits = {weights: 2 << index for index, weights in enumerate(node_counts)}
    own_biases = {node: bits[weights] for node, weights in owners.items()}
    added_biases = find_added_biases(network, own_biases)
    ancestors = Masks(int, {port.value: MODEL_INPUT for port in network.inputs})
    for node in network.nodes:
        ancestors[node.output] = reduce(or_, (ancestors[source] for source in node.sources), own_biases.get(node, 0))
    stored = reduce(or_, (own_biases[node] for node in biased), 0)
    shared = sum(bits[weights] for weights, count in node_counts.items() if count > 1)
    restored, dropped = {}, 0
    for weights, group in groups.items():
        upstream = reduce(or_, (ancestors[node.x.value] for node in group))
        # A state depends on the input weights of earlier time steps. With a single time step, it is a constant.
        recurrent = upstream & shared if upstream & MODEL_INPUT else -1
        partners = (recurrent | (stored & ~upstream)) & ~dropped & ~bits[weights]
        if all(node.clamp == NO_CLAMP and added_biases[node.output] & partners for node in group):
            dropped |= bits[weights]
        else:
            restored[weights] = group
    return restored


def find_added_biases(network: Network, own_biases: dict[Node, int]) -> Masks:
    """For each value, the biases that are added to it on every path to a nonlinearity, a layer or an output."""

    def passes_bias(node: Node) -> bool:
        return node.is_linear and node.clamp == NO_CLAMP and not isinstance(node, ParameterizedNode)

    def find_addend_biases(node: Node) -> int:
        if not (isinstance(node, Binary) and node.operation in (Operation.ADD, Operation.SUB)):
            return 0
        # An operand that is broadcast across the channels has no bias for each of them.
        last_dims = node.nest.dims[-1:]
        sides = (value for side, value in ((A, node.a), (B, node.b)) if all(dim.strides[side] for dim in last_dims))
        return reduce(or_, (contained[value] for value in sides), 0)

    contained = Masks(int)
    for node in network.nodes:
        if passes_bias(node):
            variables = (contained[source] for source in node.sources if source.data is None)
            contained[node.output] = find_addend_biases(node) | reduce(and_, list(variables) or [0])
        if node.clamp == NO_CLAMP:
            contained[node.output] |= own_biases.get(node, 0)
    added = Masks(int, {port.value: 0 for port in network.outputs})
    for node in reversed(network.nodes):
        bias_mask = find_addend_biases(node) | (added[node.output] if passes_bias(node) else 0)
        for source in node.sources:
            added[source] = added.get(source, -1) & bias_mask
    return added


def create_bias(group: list[ParameterizedNode], users: dict[Value, list[Node]]) -> Weights:
    first = group[0]
    if first.bias and users[first.bias.value] == group:
        return first.bias
    tensor = Tensor(f"{first.layer}/bias", (first.channels,), data=np.zeros(first.channels, np.float32))
    return Weights.from_order(Value(tensor.name, tensor.shape, tensor.data, tensor), np.arange(tensor.size))


def add_bias_tensors(model: Model, biases: dict[ParameterizedNode, Weights | None]) -> Model:
    """Returns a model whose operators have the new biases as inputs. It shares its other tensors with `model`."""
    inputs: dict[Operator, list[Tensor | None]] = {}
    for node, bias in biases.items():
        if bias and bias is not node.bias:
            operands, index = inputs.setdefault(node.operator, list(node.operator.inputs)), node.bias_input or 0
            operands += [None] * (index + 1 - len(operands))
            operands[index] = bias.value.tensor
    if not inputs:
        return model
    graphs = {}
    for graph in model.graphs:
        operators = set(graph.operators)
        added = (bias.value.tensor for node, bias in biases.items() if bias and node.operator in operators)
        rewired = [replace(op, inputs=inputs[op]) if op in inputs else op for op in graph.operators]
        tensors = list(dict.fromkeys([*graph.tensors, *filter(None, added)]))
        graphs[graph] = replace(graph, tensors=tensors, operators=rewired)
    metadata = {name: entry for name, entry in model.metadata.items() if name != OFFLINE_PLAN_METADATA}
    signatures = [replace(signature, graph=graphs[signature.graph]) for signature in model.signatures]
    return replace(model, graphs=list(graphs.values()), metadata=metadata, signatures=signatures)
