"""The passes that give each value its dtype: int8 in the frozen prefix of a quantized model, and else a float."""

import math
from dataclasses import replace

from micro.compiler.unit import CompilationUnit, TrainingGraph
from micro.ir.calls import FLOAT32, UINT8, BufferKind, DType
from micro.ir.network import NO_CLAMP, Clamp, Node, Value
from micro.ops.activations import Activation, Requantize, Softmax, Unary
from micro.ops.casts import Cast
from micro.ops.elementwise import Binary
from micro.ops.losses import Loss
from micro.ops.parameterized import ParameterizedNode


def restore_clamps(unit: CompilationUnit) -> CompilationUnit:
    """Converters drop a ReLU or ReLU6 that the quantized range already applies. In float, it must be explicit."""
    logits = {port.value for port in unit.outputs}
    logits.update(node.x.value for node in unit.nodes if isinstance(node, Softmax | Activation))

    def restore_clamp(node: Node) -> Node:
        levels = node.output.quantization
        can_clamp = isinstance(node, ParameterizedNode | Binary) and node.clamp == NO_CLAMP
        if not (levels and can_clamp) or levels.zero_point or node.output in logits:
            return node
        return node.replace(clamp=Clamp(0.0, 6.0) if math.isclose(levels.high, 6, rel_tol=1e-4) else Clamp(low=0.0))

    return unit.replace(nodes=list(map(restore_clamp, unit.nodes)))


def fold_input_quantization(unit: CompilationUnit) -> CompilationUnit:
    """A float input that only a QUANTIZE reads is quantized as it is copied in, so the arena holds no float copy."""
    inputs, outputs = list(unit.inputs), {port.value for port in unit.outputs}
    nodes = unit.nodes
    for index, port in enumerate(inputs):
        match [node for node in nodes if port.value in node.sources]:
            case [Requantize() as only] if (
                not port.value.quantization and only.x.is_whole and port.value not in outputs
            ):
                inputs[index], nodes = port._replace(value=only.output), [node for node in nodes if node is not only]
    return unit.replace(inputs=inputs, nodes=nodes)


def assign_dtypes(unit: CompilationUnit) -> CompilationUnit:
    """Also puts the frozen prefix first. Its results stay quantized in a batch and in the store."""
    (prefix, suffix), dtype = unit.split_prefix(), unit.activation_dtype
    frozen = [port.value for port in unit.inputs] + [node.output for node in prefix]
    typed = {value: replace(value, dtype=UINT8) for value in frozen if value.quantization}
    if dtype != FLOAT32:
        floats = (value for value in frozen + [node.output for node in (*suffix, *unit.losses)] if value not in typed)
        typed |= {value: replace(value, dtype=dtype) for value in floats}
    defined = {node.output for node in suffix}
    used = [value for node in suffix for value in node.sources]
    used += [port.value for port in unit.outputs] + [loss.x.value for loss in unit.losses]
    boundary = {value: typed.get(value, value) for value in used if value not in defined and value.data is None}
    casts = {value: Cast.from_operand(new.to_span(), dtype) for value, new in boundary.items() if new.is_quantized}
    in_suffix = typed | {value: cast.output for value, cast in casts.items()}
    if typed:
        prefix = [each for node in prefix for each in dequantize_if_needed(node.substitute(typed), dtype)]
        suffix = [*casts.values(), *(node.substitute(in_suffix) for node in suffix)]
    return unit.replace(
        inputs=[port._replace(value=typed.get(port.value, port.value)) for port in unit.inputs],
        outputs=[port._replace(value=in_suffix.get(port.value, port.value)) for port in unit.outputs],
        losses=[loss.substitute(in_suffix) for loss in unit.losses],
        nodes=prefix + suffix,
        prefix_length=len(prefix),
        boundary=list(boundary.values()),
    )


def dequantize_if_needed(node: Node, dtype: DType) -> list[Node]:
    """A node with a float operand or no quantized form runs in float, between casts."""
    if node.output.is_quantized and node.has_quantized_form:
        return [node]
    quantized = (value for value in dict.fromkeys(node.sources) if value.is_quantized)
    casts = [Cast.from_operand(value.to_span(), dtype, node.layer) for value in quantized]
    floats = {cast.x.value: cast.output for cast in casts}
    if not node.output.is_quantized:
        return [*casts, node.substitute(floats)]
    result = node.output.derive(node.output.name, dtype)
    quantize = Cast(output=node.output, x=result.to_span(), layer=node.layer, operator=node.operator)
    return [*casts, node.substitute(floats | {node.output: result}), quantize]


def insert_float32_casts(unit: CompilationUnit) -> CompilationUnit:
    """Follows `differentiate`, since the gradient of a float32 node works on the float16 values around it."""
    if unit.activation_dtype == FLOAT32:
        return unit
    prefix = wrap_float32_nodes(unit.nodes[: unit.prefix_length])
    training = unit.training and TrainingGraph(*map(wrap_float32_nodes, unit.training))
    return unit.replace(nodes=prefix + wrap_float32_nodes(unit.suffix), prefix_length=len(prefix), training=training)


def wrap_float32_nodes(nodes: list[Node]) -> list[Node]:
    wrapped: list[Node] = []
    for node in nodes:
        if not node.requires_float32 or node.output.dtype in (FLOAT32, UINT8):
            wrapped.append(node)
            continue
        assert isinstance(node, Unary | Loss)
        is_loss, result = isinstance(node, Loss), Value("float32 copy", node.output.shape)
        widen = Cast.from_operand(node.x, FLOAT32, node.layer).replace(is_pure=not is_loss)
        x = result.to_span()
        narrow = Cast(output=node.output, x=x, layer=node.layer, operator=node.operator, is_pure=not is_loss)
        narrow = narrow.replace(kind=BufferKind.GRADIENT, name=node.output.name) if is_loss else narrow
        wrapped += [widen, node.replace(x=widen.output.to_span(), output=result), narrow]
    return wrapped
