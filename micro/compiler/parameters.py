"""The pass that selects the trainable tensors."""

from micro.base.errors import MicroError, OMStatus, require
from micro.compiler.biases import restore_biases
from micro.compiler.layers import find_layers, resolve_update_scheme, select_layers
from micro.compiler.unit import CompilationUnit, resolve_bias_mode
from micro.compiler.untrained import require_trainable_head
from micro.graph.update_scheme import BIAS


def select_parameters(unit: CompilationUnit) -> CompilationUnit:
    if not unit.has_losses or unit.options.evaluation_only:
        return unit
    layers = {layer.name for layer in select_layers(find_layers(unit), unit.info)}
    if resolve_bias_mode(unit.model, unit.options.biases) == "auto":
        unit = restore_biases(unit, layers)
    scheme = resolve_update_scheme(list(unit.layers), unit.info)
    bias_layers = layers if unit.info.biases_only else {name for name in scheme if scheme[name] == BIAS}
    selected = ((node, weights) for node in unit.nodes if node.layer in layers for weights in node.constants)
    trainable = frozenset(w.value for node, w in selected if w is node.bias or node.layer not in bias_layers)
    require(trainable, "nothing is left to train: the selected layers have no biases")
    for node in unit.nodes:
        for value in trainable.intersection(node.sources):
            message = f"{value.name!r} is both a layer's weights and a plain operand of {node.operator.code}"
            raise MicroError(f"{message}, so it cannot train: freeze that layer", OMStatus.UNSUPPORTED_OP)
    unit = unit.replace(trainable=trainable)
    require_trainable_head(unit)
    return unit
