"""Layers that train only their first input channels: the split of their weights, and their form in float."""

from micro.base.errors import OMStatus, require
from micro.ir.loop_nest import Dim, LoopNest, infer_loop_nests
from micro.ir.network import NO_CLAMP, Node, Value, Weights
from micro.kernels.elementwise import Operation
from micro.ops.convolution import Depthwise
from micro.ops.elementwise import Bias, Binary
from micro.ops.parameterized import ParameterizedNode
from micro.ops.strided_sum import StridedSum, StridedTerm


def split_layer_weights(node: ParameterizedNode, trained_channels: int) -> tuple[Weights, Weights]:
    """Returns the weights of the first `trained_channels` input channels, and the others."""
    value, outputs = node.weights.value, 1 if isinstance(node, Depthwise) else node.channels
    indices, parts = node.weights.layout.indices().reshape(-1, node.inputs, outputs), []
    for order in (indices[:, :trained_channels], indices[:, trained_channels:]):
        layout, *others = infer_loop_nests(order)
        message = f"the input channels of {value.name!r} have no regular stride: in `update_scheme`, give"
        require(not others, f'{message} layer {node.layer!r} 1 or "bias"', OMStatus.UNSUPPORTED_OP)
        parts.append(Weights(Value(value.name, order.shape, value.data, value.tensor, value.quantization), layout))
    return parts[0], parts[1]


def slice_channels(node: ParameterizedNode, start: int, stop: int) -> StridedSum:
    """Returns a node that copies these channels of the layer's input."""
    x, positions, count = node.x.value, node.x.size // node.inputs, stop - start
    output = Value(x.name, (positions, count), quantization=x.quantization, dtype=x.dtype)
    nest = LoopNest((0, node.x.start + start), (Dim(positions, (count, node.inputs)), Dim(count, (1, 1))))
    terms = [StridedTerm(x, nest)]
    return StridedSum(output=output, terms=terms, operator=node.operator, position=node.position, layer=node.layer)


def expand_partial_layer(node: ParameterizedNode) -> list[Node]:
    """Returns a trained and a frozen layer, each on a copy of its input channels, and the nodes that join them.

    The backward pass then needs only the first copy.
    """
    assert node.frozen_weights
    is_depthwise, positions = isinstance(node, Depthwise), node.output.size // node.channels
    ranges = {node.frozen_weights: (node.trained_channels, node.inputs), node.weights: (0, node.trained_channels)}
    copies = [slice_channels(node, *bounds) for bounds in ranges.values()]
    layers = []
    for (weights, (start, stop)), copy in zip(ranges.items(), copies):
        channels = stop - start if is_depthwise else node.channels
        layers.append(
            node.replace(
                output=Value(node.output.name, (positions, channels)), x=copy.output.to_span(),
                weights=weights, bias=node.bias if start == 0 and not is_depthwise else None, clamp=NO_CLAMP,
                inputs=stop - start, channels=channels, frozen_weights=None, trained_channels=0,
            )
        )  # fmt: skip
    joining: list[Node]
    if is_depthwise:
        terms = []
        for layer, (start, _) in zip(layers, ranges.values()):
            dims = Dim(positions, (node.channels, layer.channels)), Dim(layer.channels, (1, 1))
            terms.append(StridedTerm(layer.output, LoopNest((start, 0), dims)))
        joining = [StridedSum(output=node.output.derive(node.output.name), terms=terms)]
        if bias := node.bias:
            channels_last = Dim(positions, (node.channels, node.channels, 0)), Dim(node.channels, (1, 1, 1))
            nest, a = LoopNest((0, 0, 0), channels_last), joining[0].output
            joining.append(Bias(operation=Operation.ADD, a=a, b=bias.value, nest=nest, bias=bias))
    else:
        nest = LoopNest((0, 0, 0), (Dim(node.output.size, (1, 1, 1)),))
        joining = [Binary(operation=Operation.ADD, a=layers[0].output, b=layers[1].output, nest=nest)]
    joining[-1] = joining[-1].replace(output=node.output, clamp=node.clamp)
    origin = {"operator": node.operator, "position": node.position, "layer": node.layer}
    return [*copies, *layers, *(each.replace(**origin) for each in joining)]
