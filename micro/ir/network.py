"""The graph IR: nodes over typed values. Passes never modify a node or a value; they build new ones."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from micro.base.errors import OMStatus, require
from micro.graph.model import Array, Model, Operator, Shape, Tensor
from micro.graph.quantization import QuantizationParams
from micro.ir.calls import FLOAT32, UINT8, DType
from micro.ir.loop_nest import LoopNest, infer_loop_nests
from micro.kernels.activations import clamp_values
from micro.kernels.math_functions import FLOAT32_MAX

if TYPE_CHECKING:
    from micro.ir.emitter import Emitter
    from micro.ir.gradients import GradientBuilder


@dataclass(eq=False, slots=True)
class Value:
    """A tensor of one sample, or a constant."""

    name: str
    shape: Shape
    data: Array | None = None  # of a constant: flat float32, in the file's order
    tensor: Tensor | None = None  # the file's tensor with these elements, if any
    quantization: QuantizationParams | None = None  # as the file has it, even where `dtype` is a float
    dtype: DType = FLOAT32  # in the arena
    channels: int = 0  # nonzero for a layer's result before any nonlinearity, which a bias may follow
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)

    @property
    def is_quantized(self) -> bool:
        return self.dtype is UINT8 and self.quantization is not None

    def derive(self, name: str, dtype: DType | None = None) -> Value:
        """Returns a new, unquantized value of the same shape."""
        return Value(name, self.shape, dtype=dtype or self.dtype)

    def to_span(self) -> Span:
        return Span(self, 0, self.size)


class Span(NamedTuple):
    """Contiguous elements of a value."""

    value: Value
    start: int
    size: int

    @property
    def is_whole(self) -> bool:
        return self.size == self.value.size


class Weights(NamedTuple):
    """A constant in a kernel's storage order. `layout` gives each stored element's index in the file's order."""

    value: Value
    layout: LoopNest

    @staticmethod
    def from_order(value: Value, order: Array) -> Weights:
        nests = infer_loop_nests(order)
        is_permutation = len(nests) == 1 and nests[0].covers(0, value.size) and order.size == value.size
        require(is_permutation, f"the weights are only a part of {value.name!r}", OMStatus.UNSUPPORTED_OP)
        return Weights(value, nests[0])

    def to_array(self) -> Array:
        assert self.value.data is not None
        return self.value.data[self.layout.indices()]


class Clamp(NamedTuple):
    low: float = -FLOAT32_MAX
    high: float = FLOAT32_MAX

    def round_to(self, dtype: DType) -> Clamp:
        """Returns the bounds as stored, which is how the backward pass recognizes a clamped element."""
        largest = float(np.finfo(dtype).max)
        return Clamp(*(float(dtype.type(bound)) if abs(bound) <= largest else bound for bound in self))


NO_CLAMP = Clamp()
NO_VALUE = Value("", (0,))


@dataclass(eq=False, kw_only=True)
class Node:
    """Computes `output`, then clamps it. An operator defines `lower_float` and `differentiate`."""

    output: Value = NO_VALUE
    clamp: Clamp = NO_CLAMP
    bias: Weights | None = None
    operator: Operator = Operator("", [], [])  # the file's, which may be in a loop's body  # noqa: RUF009
    position: int = 0  # in the main graph's operator list
    layer: str = ""

    applies_clamp: ClassVar[bool] = False  # `lower_float` applies `clamp` itself
    requires_float32: ClassVar[bool] = False  # for `x` and `output`, in any precision

    @property
    def sources(self) -> list[Value]:
        """The operands, except for weights. Hot nodes override this, to skip the reflection."""
        operands = (item for name, item in vars(self).items() if name != "output" and type(item) in (Value, Span))
        return [item.value if type(item) is Span else item for item in operands]

    @property
    def constants(self) -> list[Weights]:
        """The weights and bias, which can be trained."""
        return [self.bias] if self.bias else []

    @property
    def is_linear(self) -> bool:
        """Whether adding a constant to a source adds a constant to the result, before the clamp."""
        return False

    @property
    def supports_batching(self) -> bool:
        """Whether a whole batch at once gives the same bits as one sample at a time."""
        return False

    @property
    def has_quantized_form(self) -> bool:
        """Whether `lower_quantized` applies, given that the output is quantized."""
        return False

    @property
    def label(self) -> str:
        """Names the result in a report, within a layer of many nodes."""
        return type(self).__name__.lower()

    def can_fuse_clamp(self, clamp: Clamp) -> bool:
        """Whether `differentiate` stays correct if `output` is clamped."""
        return True

    def replace(self, **changes: Any) -> Self:
        """As `dataclasses.replace`, and several times faster."""
        node = object.__new__(type(self))
        node.__dict__ = vars(self) | changes
        return node

    def substitute(self, values: Mapping[Value, Value]) -> Self:
        """Returns a copy in which each operand and the output are mapped through `values`."""
        fields = vars(self).items()
        changes: dict[str, Any] = {name: values.get(item, item) for name, item in fields if type(item) is Value}
        spans = ((name, item) for name, item in fields if type(item) is Span and item.value in values)
        return self.replace(**changes, **{name: Span(values[span.value], *span[1:]) for name, span in spans})

    def prepare_training(self, builder: GradientBuilder) -> Self:
        """Returns the node for a training pass, which may save more values for `differentiate`."""
        return self

    def differentiate(self, builder: GradientBuilder, dy: Value) -> None:
        """Adds the nodes that take `dy`, the gradient before the clamp, to the sources and the weights."""
        raise NotImplementedError

    def lower_float(self, emitter: Emitter) -> None:
        raise NotImplementedError

    def lower_quantized(self, emitter: Emitter) -> None:
        raise NotImplementedError

    def lower(self, emitter: Emitter) -> None:
        with emitter.group_calls(is_pure=True):
            if self.output.is_quantized:
                self.lower_quantized(emitter)
                return
            self.lower_float(emitter)
            if self.clamp != NO_CLAMP and not self.applies_clamp:
                y = emitter.read(self.output)
                emitter.call(clamp_values, self.clamp, y=y, x=y, size=emitter.rows * self.output.size)


class Port(NamedTuple):
    """An input or output of the model."""

    tensor: Tensor
    shape: Shape  # of one sample, with no batch dimension
    value: Value
    name: str  # the signature's, or else the tensor's


@dataclass(frozen=True, eq=False)
class Network:
    model: Model  # a private copy, which is what `save` writes
    inputs: list[Port]
    outputs: list[Port]
    nodes: list[Node]  # in topological order
    trainable: frozenset[Value] = frozenset()

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def find_producers(self) -> dict[Value, Node]:
        return {node.output: node for node in self.nodes}

    def find_users(self) -> defaultdict[Value, list[Node]]:
        """Lists a node once for each use, of a value or of a constant."""
        users = defaultdict[Value, list[Node]](list)
        for node in self.nodes:
            for value in node.sources:
                users[value].append(node)
            for weights in node.constants:
                users[weights.value].append(node)
        return users

    def is_trainable(self, node: Node) -> bool:
        return any(weights.value in self.trainable for weights in node.constants)

    def split_prefix(self) -> tuple[list[Node], list[Node]]:
        """Returns the frozen prefix, which depends on no trainable weight, and the other nodes."""
        prefix: list[Node] = []
        suffix: dict[Value, Node] = {}
        for node in self.nodes:
            if not suffix.keys().isdisjoint(node.sources) or self.is_trainable(node):
                suffix[node.output] = node
            else:
                prefix.append(node)
        return prefix, list(suffix.values())


def remove_dead_nodes(nodes: list[Node], results: set[Value]) -> list[Node]:
    """Keeps the nodes that `results` depend on. NO_VALUE among them keeps the nodes that have only an effect."""
    needed, kept = set(results), []
    for node in reversed(nodes):
        if node.output in needed:
            needed.update(node.sources)
            kept.append(node)
    return kept[::-1]
