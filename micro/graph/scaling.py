"""Inserts input and target scaling into a model as operators, so that every runtime applies it."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from micro.graph.model import OFFLINE_PLAN_METADATA, Array, Graph, Model, Operator, Tensor


@dataclass(frozen=True, eq=False)
class Scaling:
    """(x - mean) * factor. Each is one number, or broadcasts against one sample."""

    factor: Array | float
    mean: Array | float = 0.0

    def apply(self, x: Array) -> Array:
        return np.asarray((x - np.float32(self.mean)) * np.float32(self.factor), np.float32)


@dataclass(frozen=True)
class Preprocessing:
    """The edits that adapt a model to the units of a data set. `inputs` and `targets` are keyed by port index."""

    inputs: dict[int, Scaling] = field(default_factory=dict)
    targets: dict[int, Scaling] = field(default_factory=dict)  # the outputs get the inverse
    weight_factors: dict[int, float] = field(default_factory=dict)  # by tensor index: undoes a folded input scaling

    def apply(self, model: Model) -> Model:
        """Returns a copy. Scaled inputs become float32, and their operators come first in the graph."""
        if not (self.inputs or self.targets):
            return model
        model = copy.deepcopy(model)
        model.metadata.pop(OFFLINE_PLAN_METADATA, None)
        graph = model.main
        for index, factor in self.weight_factors.items():
            graph.tensors[index].data = np.asarray(graph.tensors[index].data) * np.float32(factor)
        body, graph.operators = graph.operators, []
        for index, scaling in self.inputs.items():
            scale_input(model, index, scaling)
        graph.operators += body
        for index, scaling in self.targets.items():
            unscale_output(model, index, scaling)
        return model

    def to_json(self) -> dict[str, Any]:
        """The keys are those of a checkpoint's manifest."""

        def list_scalings(scalings: dict[int, Scaling]) -> list[Any]:
            return [[index, np.array(s.factor).tolist(), np.array(s.mean).tolist()] for index, s in scalings.items()]

        optional = {"target_scaling": list_scalings(self.targets), "weight_factors": [*self.weight_factors.items()]}
        return {"scaling": list_scalings(self.inputs), **{key: value for key, value in optional.items() if value}}

    @staticmethod
    def from_json(entries: dict[str, Any]) -> Preprocessing:
        inputs, targets = (
            {index: Scaling(np.array(factor, float), np.array(mean, float)) for index, factor, mean in rows}
            for rows in (entries["scaling"], entries.get("target_scaling", []))
        )
        return Preprocessing(inputs, targets, dict(entries.get("weight_factors", [])))


def scale_input(model: Model, index: int, scaling: Scaling) -> None:
    graph, inner = model.main, model.main.inputs[index]
    x = graph.inputs[index] = graph.add_tensor(replace(inner, dtype="float32", quantization=None))
    replace_port(model, inner, x)
    name, inner.name = inner.name, f"{inner.name}/scaled"
    steps = [("SUB", "mean", scaling.mean)] if np.any(scaling.mean) else []
    for code, role, values in [*steps, ("MUL", "factor", scaling.factor)]:
        constant = graph.add_constant(f"{name}/{role}", np.array(values, np.float32, ndmin=1))
        is_last = code == "MUL" and inner.dtype == "float32"
        output = inner if is_last else graph.add_tensor(replace(x, name=f"{name}/{code}"))
        x = add_arithmetic(graph, code, x, constant, output)
    if x is not inner:
        graph.operators.append(Operator("QUANTIZE", [x], [inner]))


def unscale_output(model: Model, index: int, scaling: Scaling) -> None:
    graph, y = model.main, model.main.outputs[index]
    for code, role, values in (("MUL", "deviation", 1 / scaling.factor), ("ADD", "mean", scaling.mean)):
        constant = graph.add_constant(f"target/{role}", np.array(values, np.float32, ndmin=1))
        y = add_arithmetic(graph, code, y, constant, graph.add_tensor(replace(y, name=f"target/{code}")))
    replace_port(model, graph.outputs[index], y)
    graph.outputs[index] = y


def add_arithmetic(graph: Graph, code: str, x: Tensor, constant: Tensor, y: Tensor) -> Tensor:
    graph.operators.append(Operator(code, [x, constant], [y], {"fused_activation_function": 0}))
    return y


def replace_port(model: Model, old: Tensor, new: Tensor) -> None:
    for ports in (ports for signature in model.signatures for ports in (signature.inputs, signature.outputs)):
        ports.update({name: new for name, tensor in ports.items() if tensor is old})
