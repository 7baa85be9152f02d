"""The file-level representation of a model: tensors, and operators under their TFLite names."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

OFFLINE_PLAN_METADATA = "OfflineMemoryAllocation"  # TFLite Micro's metadata, with an entry for each tensor


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale * (stored - zero_point), for the whole tensor or for each index along `axis`."""

    scale: Array
    zero_point: Array
    axis: int = 0

    def dequantize(self, stored: Array) -> Array:
        shape = [-1 if axis == self.axis else 1 for axis in range(stored.ndim)]
        offsets = stored.astype(np.int64) - self.zero_point.reshape(shape)
        return np.asarray(offsets * self.scale.reshape(shape), np.float32)


@dataclass(eq=False)
class Tensor:
    name: str
    shape: Shape
    dtype: str = "float32"  # the schema's type in lower case, which is numpy's name wherever numpy has the type
    data: Array | None = None  # constants only
    quantization: Quantization | None = None
    signature: Shape | None = None  # the shape with -1 where it may vary
    is_variable: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Operator:
    code: str  # such as "CONV_2D", or "CUSTOM:Name"
    inputs: list[Tensor | None]  # None is an absent optional input
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)  # the schema's fields in snake case, enums as numbers
    version: int = 1
    intermediates: list[Tensor] = field(default_factory=list)

    @property
    def subgraphs(self) -> list[int]:
        """The indices in `Model.graphs` of the subgraphs that this operator calls."""
        return [index for name, index in self.options.items() if name.endswith("subgraph_index")]


@dataclass(eq=False)
class Graph:
    """One subgraph. `tensors` keeps the file's order, because onert's checkpoints refer to tensors by index."""

    tensors: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    name: str = "main"

    def add_input(self, name: str, shape: Shape) -> Tensor:
        self.inputs.append(self.add_tensor(Tensor(name, shape)))
        return self.inputs[-1]

    def add_constant(self, name: str, data: Array) -> Tensor:
        return self.add_tensor(Tensor(name, data.shape, data.dtype.name, data))

    def add_operator(self, code: str, inputs: list[Tensor | None], name: str, shape: Shape, **options: Any) -> Tensor:
        """Appends an operator with one float output, and returns that output."""
        output = self.add_tensor(Tensor(name, shape))
        self.operators.append(Operator(code, inputs, [output], options))
        return output

    def add_tensor(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor)
        return tensor


@dataclass(eq=False)
class Signature:
    """The names of a graph's inputs and outputs in LiteRT's signature runner."""

    key: str
    graph: Graph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


@dataclass(eq=False)
class Model:
    graphs: list[Graph]  # the first is the model; the others are bodies and conditions of its loops
    metadata: dict[str, bytes] = field(default_factory=dict)
    signatures: list[Signature] = field(default_factory=list)
    description: str = "microtrain"
    is_circle: bool = False

    @property
    def main(self) -> Graph:
        return self.graphs[0]
