"""The pass that makes every activation int8, for `precision="int8"`, and refuses what has no integer form.

A trained activation can outgrow its range, and then its scale doubles. The operands and the result of an operator
without weights double together, as a scale group, so that operator's constants and its frozen kernel stay valid.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from micro.base.errors import OMStatus, require
from micro.compiler.dtypes import dequantize_if_needed
from micro.compiler.unit import CompilationUnit
from micro.graph.conversion import group_tensors
from micro.graph.model import Array, Tensor
from micro.graph.requantization import FIXED_OUTPUTS, LAYERS
from micro.ir.calls import FLOAT32, UINT8
from micro.ir.integer_state import IntegerState
from micro.ir.network import NO_CLAMP, Clamp, Node, Span, Value, remove_dead_nodes
from micro.kernels.elementwise import Operation
from micro.ops.activations import ClampOnly, Requantize, Unary
from micro.ops.elementwise import A, B, Binary, Y
from micro.ops.integer_layers import IntegerLayer, LayerConstants
from micro.ops.integer_nodes import ActivationScale, DequantizeResult, IntegerLoss, create_gradient
from micro.ops.losses import Loss
from micro.ops.parameterized import ParameterizedNode
from micro.ops.pooling import MaxPool
from micro.ops.strided_sum import StridedSum

MAX_TERM_COUNT = 1 << 15  # of a sum of 15-bit products, which must leave an int32 room for a bias


def require_integer_form(condition: object, node: Node, subject: str = "") -> None:
    name = f"operator {node.position} ({node.operator.code})"
    message = f"{name}{f' with {subject}' if subject else ''} has no integer form, which `precision=int8` needs"
    advice = "freeze the layers before it, or use another `precision`"
    require(condition, f"{message}: {advice}", OMStatus.UNSUPPORTED_OP)


def check_prefix_node(node: Node) -> None:
    """Only the scaling of a float sample may run in float."""
    is_conversion = isinstance(node, Binary | Requantize) and not any(value.is_quantized for value in node.sources)
    message = f"operator {node.position} ({node.operator.code}) has no integer form, which `precision=int8` needs"
    is_quantized = node.output.is_quantized and node.has_quantized_form
    require(is_conversion or is_quantized, f"{message}: use another `precision`", OMStatus.UNSUPPORTED_OP)


def check_trained_node(node: Node, unit: CompilationUnit, variables: set[Value], use_counts: Counter[Value]) -> None:
    is_sum = isinstance(node, Binary) and node.operation in (Operation.ADD, Operation.SUB)
    require_integer_form(is_sum or isinstance(node, ParameterizedNode | MaxPool | StridedSum | ClampOnly), node)
    without_bias = node.replace(bias=None)  # A restored bias is float zeros.
    require_integer_form(node.output.is_quantized and without_bias.has_quantized_form, node, "these tensor types")
    require_integer_form(node.clamp.low <= 0 <= node.clamp.high, node, "a range that excludes zero")
    is_shared = any(use_counts[weights.value] > 1 for weights in node.constants if weights.value in unit.trainable)
    require_integer_form(not is_shared, node, "shared trainable weights")
    if isinstance(node, Binary):
        require_integer_form(not unit.is_trainable(node), node, "a trainable bias")
        repeats = (node.nest.repeats(side) for side, value in ((A, node.a), (B, node.b)) if value in variables)
        require_integer_form(not any(repeats), node, "broadcasting")
    elif isinstance(node, ParameterizedNode):
        term_count = max(node.weights.value.size, node.output.size) // node.channels
        require_integer_form(term_count <= MAX_TERM_COUNT, node, f"more than {MAX_TERM_COUNT:,} terms in a sum")


def split_output_scaling(loss: Loss, producers: dict[Value, Node]) -> tuple[Span, Array]:
    """Returns the operand of a final float z * deviation + mean, if any, and the rows of `IntegerLoss.scaling`."""
    shift = producers.get(loss.x.value)
    scale = producers.get(shift.a) if isinstance(shift, Binary) and shift.operation == Operation.ADD else None
    if not (isinstance(shift, Binary) and isinstance(scale, Binary) and scale.gradient_factor):
        return loss.x, np.array([[1.0, 0.0, 1.0]])
    rows = np.empty((loss.x.size, 3))
    for column, (node, value) in enumerate(((scale, scale.b), (shift, shift.b), (scale, scale.gradient_factor))):
        assert value.data is not None
        rows[node.nest.indices(Y), column] = value.data[node.nest.indices(B)]
    groups = rows.reshape(-1, loss.classes, 3)
    return scale.a.to_span(), groups[0] if (groups == groups[0]).all() else rows


def find_scale_groups(
    unit: CompilationUnit, body: list[Node]
) -> tuple[dict[Value, ActivationScale], tuple[tuple[Tensor, ...], ...]]:
    """Returns each value's scale, and the file's tensors in each group whose scale can change."""
    graph, trained_outputs = unit.model.main, {node.operator.outputs[0] for node in body}
    groups = group_tensors(graph, (*LAYERS, *FIXED_OUTPUTS), lambda tensor: tensor.dtype in ("int8", "uint8"))
    fixed = {*graph.inputs, *(tensor for tensor in groups if tensor.data is not None)}
    for operator in graph.operators:
        is_source = operator.code in (*LAYERS, *FIXED_OUTPUTS) or not any(t in groups for t in operator.inputs)
        fixed.update(operator.outputs if is_source and operator.outputs[0] not in trained_outputs else ())
    members: dict[Value, Tensor | None] = {}
    for node in body:
        inherited = (members[value] for value in node.sources if value in members)
        members[node.output] = node.output.tensor or next(inherited, None)
        # Only a layer's kernel can move a bound other than zero, and only one that the file has too.
        has_own_clamp = isinstance(node, ParameterizedNode) and node.operator.options.get("fused_activation_function")
        if node.clamp not in (NO_CLAMP, Clamp(low=0.0)) and not has_own_clamp and (tensor := members[node.output]):
            fixed.add(tensor)
    free = list(dict.fromkeys(groups[t] for t in members.values() if t in groups and fixed.isdisjoint(groups[t])))
    indices: dict[Tensor | None, int] = {tensor: index for index, group in enumerate(free) for tensor in group}
    return {value: ActivationScale(indices.get(tensor), len(free)) for value, tensor in members.items()}, tuple(free)


def assign_integer_dtypes(unit: CompilationUnit) -> CompilationUnit:
    """Also puts the frozen prefix first. What follows a loss's operand only converts a result, and runs in float."""
    require(not unit.options.store_gradients, "`store_gradients` has no integer form: use a float `precision`")
    (prefix, suffix), producers = unit.split_prefix(), unit.find_producers()
    operands = [split_output_scaling(loss, producers) for loss in unit.losses]
    needed = set(remove_dead_nodes(suffix, {x.value for x, _ in operands}))
    body, tail = [node for node in suffix if node in needed], [node for node in suffix if node not in needed]
    values = [port.value for port in unit.inputs] + [node.output for node in prefix + body]
    typed = {value: replace(value, dtype=UINT8) for value in values if value.quantization}
    prefix, body = ([node.substitute(typed) for node in nodes] for nodes in (prefix, body))
    variables = {node.output for node in body}
    use_counts = Counter(weights.value for node in unit.nodes for weights in node.constants)
    for node in prefix:
        check_prefix_node(node)
    for node in body:
        check_trained_node(node, unit, variables, use_counts)
    for node in tail:
        require_integer_form(isinstance(node, Unary | Binary) and not unit.is_trainable(node), node)
    for x, _ in operands:
        require(
            x.value in typed, f"{x.value.name!r} is not int8, which `precision=int8` needs", OMStatus.UNSUPPORTED_OP
        )
    scales, groups = find_scale_groups(unit, body)

    def get_scale(value: Value) -> ActivationScale:
        return scales.get(value, ActivationScale(None, len(groups)))

    def convert_layer(node: ParameterizedNode) -> IntegerLayer:
        trains_bias = bool(node.bias and node.bias.value in unit.trainable)
        shared = LayerConstants(
            node, node.weights.value in unit.trainable, trains_bias, unit.info.master_weight_bits,
            get_scale(node.x.value), get_scale(node.output),
        )  # fmt: skip
        return IntegerLayer(
            output=node.output, clamp=node.clamp, bias=node.bias, operator=node.operator, position=node.position,
            layer=node.layer, x=node.x, shared=shared, window_size=shared.windows.window_size,
        )  # fmt: skip

    body = [convert_layer(node) if isinstance(node, ParameterizedNode) else node for node in body]
    losses: list[Loss] = []
    for loss, (x, scaling) in zip(unit.losses, operands):
        fields: dict[str, Any] = {
            "output": create_gradient(x.size, loss.output.name),
            "x": x._replace(value=typed[x.value]),
        }
        losses.append(IntegerLoss(**vars(loss) | fields, scale=get_scale(typed[x.value]), scaling=scaling.tolist()))
    results = [value for node in tail for value in node.sources] + [port.value for port in unit.outputs]
    casts = {
        value: DequantizeResult(output=value.derive(value.name), x=typed[value], scale=get_scale(typed[value]))
        for value in results
        if value in typed
    }
    floats = {value: cast.output for value, cast in casts.items()}
    suffix = [*body, *casts.values(), *(node.substitute(floats) for node in tail)]
    used = [value for node in suffix for value in node.sources] + [loss.x.value for loss in losses]
    defined = {node.output for node in suffix}
    prefix = [each for node in prefix for each in dequantize_if_needed(node, FLOAT32)]
    return unit.replace(
        inputs=[port._replace(value=typed.get(port.value, port.value)) for port in unit.inputs],
        outputs=[port._replace(value=floats.get(port.value, port.value)) for port in unit.outputs],
        losses=losses,
        nodes=prefix + suffix,
        prefix_length=len(prefix),
        boundary=list(dict.fromkeys(value for value in used if value not in defined and value.data is None)),
        activation_scales=scales,
        integer_state=IntegerState(tuple(n.shared.parameters for n in body if isinstance(n, IntegerLayer)), groups),
    )
