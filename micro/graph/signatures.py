"""Selects a model's signature, and resolves the names of its inputs and outputs."""

import copy
import logging
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from micro.base.errors import OMStatus, require
from micro.graph.model import OFFLINE_PLAN_METADATA, Graph, Model, Operator, Tensor

logger = logging.getLogger(__name__)

DEFAULT_SIGNATURE = "serving_default"
TRAINING_METADATA = ("MICROTRAIN_DATA", "CIRCLE_TRAINING")  # metadata that describes subgraph 0


def select_signature(model: Model, key: str | None = None) -> Model:
    """Puts that signature's subgraph first. The default is the one that was trained before, if any."""
    graphs = {signature.key: signature.graph for signature in model.signatures}
    if key is None:
        if set(graphs.values()) <= {model.main} or model.metadata.keys() & TRAINING_METADATA:
            return model
        key = next(iter(graphs)) if len(graphs) == 1 else DEFAULT_SIGNATURE
    require(key in graphs, f"the model has no signature {key!r}: set `signature` to one of {list(graphs)}")
    if graphs[key] is model.main:
        return model
    selected = reorder_graphs(model, [graphs[key], *(graph for graph in model.graphs if graph is not graphs[key])])
    selected.metadata = {name: entry for name, entry in selected.metadata.items() if name not in TRAINING_METADATA}
    return selected


def reorder_graphs(model: Model, graphs: list[Graph]) -> Model:
    """Returns a copy that has only these subgraphs, in this order."""
    new_indices = {model.graphs.index(graph): index for index, graph in enumerate(graphs)}
    signatures = [signature for signature in model.signatures if signature.graph in graphs]
    model = copy.deepcopy(replace(model, graphs=graphs, signatures=signatures))
    model.metadata.pop(OFFLINE_PLAN_METADATA, None)
    for operator in (operator for graph in model.graphs for operator in graph.operators):
        for name in [name for name in operator.options if name.endswith("subgraph_index")]:
            operator.options[name] = new_indices.get(operator.options[name], -1)
    return model


def get_port_names(model: Model, tensors: list[Tensor]) -> list[str]:
    """Names inputs or outputs as the main graph's signature does, or else by their tensors."""
    ports = [port for each in reversed(model.signatures) for port in (*each.outputs.items(), *each.inputs.items())]
    names = {tensor: name for name, tensor in ports}
    return [names.get(tensor, tensor.name) for tensor in tensors]


class Ports(NamedTuple):
    """A model's inputs, or its outputs."""

    names: list[str]
    swappable: list[str]  # ports of equal size, which only a name distinguishes

    @staticmethod
    def describe(model: Model, tensors: list[Tensor]) -> Ports:
        """Converters reorder a signature's ports. Names such as args_0 and args_1, in order, show that one did not."""
        names, sizes = get_port_names(model, tensors), [tensor.size for tensor in tensors]
        stems = {name.rstrip("0123456789").rstrip("_") for name in names}
        numbers = [int((re.findall(r"\d{1,9}$", name) or [-1])[0]) for name in names]
        is_ordered = not model.signatures or (len(stems) == 1 and numbers == sorted(numbers))
        return Ports(names, [] if is_ordered else [name for name, size in zip(names, sizes) if sizes.count(size) > 1])

    def require_unambiguous(self, hint: str) -> None:
        cause = f"{', '.join(map(repr, self.swappable))} have the same size, and the converter may have reordered them"
        require(not self.swappable, f"{cause}: {hint}", OMStatus.INVALID_DATA)


UNNAMED = Ports([], []), Ports([], [])  # inputs and outputs, for reading data without a model


def update_other_signatures(trained: Model, original: Model, has_scaling: bool) -> Model:
    """Copies the trained layers to the other signatures that share them, or removes those if that cannot be exact."""
    used = [trained.main]
    for graph in used:
        used += {trained.graphs[index] for operator in graph.operators for index in operator.subgraphs} - {*used}
    others = [graph for graph in trained.graphs if graph not in used]
    keys = [signature.key for signature in trained.signatures if signature.graph in others]
    if not keys:
        return trained
    if has_scaling or len(used) > 1 or any(tensor.dtype not in ("float32", "int32") for tensor in trained.main.tensors):
        logger.warning(f"the saved model omits the signatures {keys}, which cannot take the trained weights")
        return reorder_graphs(trained, used)
    layers = {key: new for old, new in zip(original.main.operators, trained.main.operators) if (key := hash_layer(old))}
    for graph in others:
        for operator in graph.operators:
            if (key := hash_layer(operator)) and (source := layers.get(key)):
                operator.inputs[1:] = [tensor and graph.add_tensor(replace(tensor)) for tensor in source.inputs[1:]]
    return trained


def hash_layer(operator: Operator) -> tuple[str, bytes] | None:
    """Identifies a layer by its constants. Constants that are all equal, as in a new bias, identify nothing."""
    constants = [tensor and tensor.data for tensor in operator.inputs[1:] if tensor]
    if not constants or any(data is None or data.dtype != np.float32 for data in constants):
        return None
    return (operator.code, np.asarray(constants[0]).tobytes()) if np.ptp(np.asarray(constants[0])) else None
