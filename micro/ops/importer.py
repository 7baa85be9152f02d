"""Turns a model's operators into nodes.

Every real number in the model has an id, and a tensor is an array of ids. An operator that only moves data is then
its numpy function applied to ids: it costs nothing, and inverse permutations cancel. A copy is made only
when a kernel needs an order that memory does not have. Integer tensors hold their actual values instead, so shape
arithmetic and loop counters fold away as they are read.
"""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from micro.base import limits
from micro.base.errors import MicroError, OMStatus, require
from micro.formats.schema import get_default_options
from micro.graph.model import Array, Graph, Model, Operator, Shape, Tensor
from micro.graph.quantization import QuantizationParams, dequantize_constant
from micro.graph.signatures import get_port_names
from micro.ir.loop_nest import Dim, LoopNest, infer_loop_nests, memoize
from micro.ir.network import Network, Node, Port, Span, Value, Weights, remove_dead_nodes
from micro.ops.strided_sum import StridedSum, StridedTerm

ElementIds = Array  # uint64: the value's number << 32 | the element's offset
OFFSET_MASK = 0xFFFFFFFF
ID_TYPE = np.dtype(np.uint64)
IMPORTERS: dict[str, Callable[..., Array | list[Array]]] = {}


def register_importer[Function: Callable[..., Array | list[Array]]](*codes: str) -> Callable[[Function], Function]:
    """Registers `function(importer, *inputs)` for these operators. An absent input arrives as None."""

    def register(function: Function) -> Function:
        IMPORTERS.update(dict.fromkeys(codes, function))
        return function

    return register


def is_real(array: Array) -> bool:
    return bool(array.dtype == ID_TYPE)


def get_offsets(ids: ElementIds) -> Array:
    return (ids & OFFSET_MASK).astype(np.int64)


def is_contiguous(ids: ElementIds) -> bool:
    """Whether the elements are contiguous in one value, in row-major order."""
    first, stop = ids.item(0), ids.item(-1) + 1
    return stop - first == ids.size and ids.tobytes() == np.arange(first, stop, dtype=ids.dtype).tobytes()


def to_integers(array: Array) -> Any:
    """Converts an operand that must be known at import to Python numbers."""
    require(not is_real(array), "a shape, axis or index depends on the data", OMStatus.UNSUPPORTED_DYNAMIC_SHAPE_CASE)
    return array.tolist()


def validate_shape(shape: Iterable[int]) -> Shape:
    """Checks the limits, before an array of this shape is allocated."""
    return check_shape(tuple(map(int, shape)))


@memoize
def check_shape(sizes: Shape) -> Shape:
    limits.RANK.check(len(sizes))
    require(min(sizes, default=0) >= 0, f"the result would have the shape {sizes}")
    limits.TENSOR_ELEMENTS.check(math.prod(size or 1 for size in sizes))
    return sizes


def get_operator_name(operator: Operator) -> str:
    """A quantized recurrent operator has arithmetic of its own, so it counts as another operator."""
    is_recurrent = operator.code in ("UNIDIRECTIONAL_SEQUENCE_LSTM", "GRU")
    quantized = [tensor.dtype for tensor in operator.outputs if tensor.quantization]
    return f"{quantized[0]} {operator.code}" if is_recurrent and quantized else operator.code


def import_model(model: Model) -> Network:
    operators = [operator for graph in model.graphs for operator in graph.operators]
    unknown = sorted(set(map(get_operator_name, operators)) - set(IMPORTERS))
    require(not unknown, f"unsupported operators: {', '.join(unknown)}", OMStatus.UNSUPPORTED_OP)
    for operator in operators:  # Also in subgraphs that never run, since saving goes through them.
        is_valid = operator.outputs and all(0 < index < len(model.graphs) for index in operator.subgraphs)
        require(is_valid, f"a {operator.code} has no output, or names a missing subgraph", OMStatus.MODEL_NOT_IMPORT)
    return Importer(copy.deepcopy(model)).build_network()


class Importer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.values: list[Value] = []
        self.nodes: list[Node] = []
        self.constants: dict[Tensor, Array] = {}
        self.weights: dict[object, tuple[Weights, ElementIds]] = {}  # Holding the ids keeps their address unique.
        self.scalars: dict[float, ElementIds] = {}
        self.operator = Operator("", [], [])
        self.position = self.depth = self.operator_count = self.element_count = 0
        self.file_batch = 1

    def build_network(self) -> Network:
        graph = self.model.main
        require(graph.inputs and graph.outputs, "the model needs an input and an output", OMStatus.MODEL_NOT_IMPORT)
        samples = [self.import_input(tensor) for tensor in graph.inputs]
        results = self.import_graph(graph, samples)
        inputs = [self.create_port(tensor, ids) for tensor, ids in zip(graph.inputs, samples)]
        outputs = [self.create_port(tensor, ids) for tensor, ids in zip(graph.outputs, results)]
        return Network(self.model, inputs, outputs, remove_dead_nodes(self.nodes, {port.value for port in outputs}))

    def import_input(self, tensor: Tensor) -> ElementIds:
        self.require_real(tensor)
        has_batch = len(tensor.shape) > 1
        self.file_batch = max(self.file_batch, tensor.shape[0] if has_batch else 1)
        value, ids = self.create_value((1, *tensor.shape[1:]) if has_batch else tensor.shape, tensor.name)
        value.tensor, value.quantization = tensor, QuantizationParams.from_tensor(tensor)
        return ids

    def create_port(self, tensor: Tensor, ids: Array) -> Port:
        self.require_real(tensor)
        is_per_sample = self.file_batch == 1 or ids.size * self.file_batch == tensor.size
        message = f"the model is fixed at batch {self.file_batch} and mixes its samples: convert it at batch 1"
        require(is_per_sample, message, OMStatus.UNSUPPORTED_DYNAMIC_SHAPE_CASE)
        self.operator = Operator("OUTPUT", [], [tensor])  # names the copy, if one is needed
        span = self.get_span(ids)
        require(span.value.data is None, f"the output {tensor.name!r} is a constant")
        value = span.value if span.is_whole else self.get_source(self.materialize_tensor(ids))
        shape = (ids.shape[1:] if ids.shape[:1] == (1,) else ids.shape) or (1,)
        return Port(tensor, shape, value, *get_port_names(self.model, [tensor]))

    def require_real(self, tensor: Tensor) -> None:
        if tensor.dtype != "float32" and not QuantizationParams.from_tensor(tensor):
            message = f"tensor {tensor.name!r} has the unsupported type {tensor.dtype}"
            raise MicroError(message, OMStatus.UNSUPPORTED_TYPE)

    def import_graph(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        """Imports a graph's operators in order. A loop calls this once for each iteration."""
        require(len(inputs) == len(graph.inputs) and self.depth < 8, "a loop does not match its body")
        defined = dict(zip(graph.inputs, inputs))
        caller, self.depth = self.operator, self.depth + 1
        for position, operator in enumerate(graph.operators):
            self.operator, self.position = operator, position if self.depth == 1 else self.position
            try:
                operands = [self.look_up_tensor(tensor, defined) if tensor else None for tensor in operator.inputs]
                defined.update(zip(operator.outputs, self.import_operator(operands), strict=True))
            except (MicroError, ValueError, IndexError, TypeError, AttributeError, ArithmeticError) as error:
                # numpy has already checked shapes and axes for us, and says what is wrong with them.
                status = error.status if isinstance(error, MicroError) else OMStatus.MODEL_NOT_IMPORT
                raise MicroError(f"operator {position} ({operator.code}): {error}", status) from error
        self.operator, self.depth = caller, self.depth - 1
        return [self.look_up_tensor(tensor, defined) for tensor in graph.outputs]

    def import_operator(self, operands: list[Array | None]) -> list[Array]:
        self.operator_count += 1
        limits.UNROLLED_OPERATORS.check(self.operator_count)
        first_index = len(self.values)
        result = IMPORTERS[self.operator.code](self, *operands)
        results = [np.asarray(array) for array in (result if isinstance(result, list) else [result])]
        for tensor, array in zip(self.operator.outputs, results):
            if array.flags.owndata:
                self.count_elements(array.size)
            if is_real(array):
                self.require_real(tensor)
                if array.size and (number := array.item(0) >> 32) >= first_index:
                    self.values[number].tensor = self.values[number].tensor or tensor
                if (levels := QuantizationParams.from_tensor(tensor)) and len(self.values) > first_index:
                    value_indices = np.flatnonzero(np.bincount((array.ravel() >> 32).astype(np.int64))[first_index:])
                    for value in (self.values[first_index + number] for number in value_indices):
                        value.quantization = levels if value.data is None else None
        return results

    def look_up_tensor(self, tensor: Tensor, defined: dict[Tensor, Array]) -> Array:
        if tensor in defined:
            return defined[tensor]
        if tensor not in self.constants:
            self.constants[tensor] = self.import_constant(tensor)
        return self.constants[tensor]

    def import_constant(self, tensor: Tensor) -> Array:
        if tensor.is_variable or not tensor.size:  # A recurrent state starts every sample at zero.
            self.require_real(tensor)
            shape = (tensor.shape[0] // self.file_batch, *tensor.shape[1:]) if tensor.shape else ()
            return np.broadcast_to(self.get_scalar(0.0), shape)
        if tensor.data is None:
            raise MicroError(f"nothing computes tensor {tensor.name!r}", OMStatus.MODEL_NOT_IMPORT)
        if tensor.quantization is None and tensor.dtype in ("int32", "int64", "bool"):
            return tensor.data
        if tensor.dtype != "float16" and not (tensor.quantization and tensor.dtype in ("int8", "int32")):
            message = f"tensor {tensor.name!r} has the unsupported type {tensor.dtype}"
            require(tensor.dtype == "float32", message, OMStatus.UNSUPPORTED_TYPE)
        require(not np.isnan(tensor.data).any(), f"tensor {tensor.name!r} holds NaN", OMStatus.NOT_FINITE)
        value, ids = self.create_value(tensor.shape, tensor.name)
        value.data, value.tensor = dequantize_constant(tensor).ravel(), tensor
        value.quantization = QuantizationParams.from_tensor(tensor)
        return ids

    def count_elements(self, elements: int) -> None:
        self.element_count += elements
        limits.TOTAL_ELEMENTS.check(self.element_count)

    def get_option(self, name: str) -> Any:
        options = self.operator.options
        return options[name] if name in options else get_default_options(self.operator.code)[name]

    def create_value(self, shape: Iterable[int], name: str | None = None) -> tuple[Value, ElementIds]:
        sizes = validate_shape(shape)
        if 0 in sizes:
            raise MicroError(f"a tensor has the empty shape {sizes}")
        value = Value(self.operator.outputs[0].name if name is None else name, sizes)
        self.count_elements(value.size)
        first = len(self.values) << 32
        self.values.append(value)
        return value, np.arange(first, first + value.size, dtype=np.uint64).reshape(sizes)

    def create_value_like(self, ids: ElementIds) -> tuple[Value, ElementIds]:
        """A value whose memory order follows that of `ids`, so that a transpose can pass through its node."""
        value, new_ids = self.create_value(ids.shape)
        flat = ids.ravel()
        if (flat[1:] < flat[:-1]).any():
            new_ids.flat[np.argsort(flat, kind="stable")] = new_ids.ravel().copy()
        return value, new_ids

    def get_scalar(self, number: float) -> ElementIds:
        if number not in self.scalars:
            value, self.scalars[number] = self.create_value((), str(number))
            value.data = np.array([number], np.float32)
        return self.scalars[number]

    def add_node(self, node: Node) -> None:
        node.operator, node.position = self.operator, self.position
        self.nodes.append(node)
        limits.UNROLLED_OPERATORS.check(len(self.nodes))

    def get_source(self, ids: ElementIds) -> Value:
        """The value that holds the first of these elements."""
        require(is_real(ids) and ids.size, "an operand is empty, or holds integers", OMStatus.UNSUPPORTED_TYPE)
        return self.values[int(ids.item(0)) >> 32]

    def has_one_source(self, ids: ElementIds) -> bool:
        return int(ids.min()) >> 32 == int(ids.max()) >> 32

    def get_data(self, ids: ElementIds) -> Array | None:
        """Returns the elements' values, if they all belong to one constant."""
        data = self.get_source(ids).data
        return data[get_offsets(ids)] if data is not None and self.has_one_source(ids) else None

    def get_span(self, ids: ElementIds) -> Span:
        """Returns these elements as a contiguous span, copying them if necessary."""
        value = self.get_source(ids)
        if not is_contiguous(ids):
            return Span(self.get_source(self.materialize_tensor(ids)), 0, ids.size)
        return Span(value, ids.item(0) & OFFSET_MASK, ids.size)

    def get_weights(self, ids: ElementIds) -> Weights:
        view = (ids.ctypes.data, ids.shape, ids.strides)  # Every time step of a recurrence asks for the same.
        if view not in self.weights:
            value = self.get_source(ids)
            is_constant = value.data is not None and value.tensor and self.has_one_source(ids)
            require(is_constant, "the weights are not a constant", OMStatus.UNSUPPORTED_OP)
            self.count_elements(ids.size)
            self.weights[view] = Weights.from_order(value, get_offsets(ids)), ids
        return self.weights[view][0]

    def materialize_tensor(self, ids: ElementIds) -> ElementIds:
        output, new_ids = self.create_value(ids.shape)
        value_indices, offsets = (ids >> 32).astype(np.int64).ravel(), get_offsets(ids).ravel()
        order = np.argsort(value_indices, kind="stable")
        terms: list[StridedTerm] = []
        has_padding = False
        for indices in np.split(order, np.flatnonzero(np.diff(value_indices[order])) + 1):
            source = self.values[value_indices[indices[0]]]
            output.channels = max(output.channels, source.channels)
            if source.size == 1 and source.data is not None and not has_padding:
                # Padding has an irregular shape, so it fills the output and later terms overwrite it.
                terms.insert(0, StridedTerm(source, LoopNest((0, 0), (Dim(output.size, (1, 0)),))))
                has_padding = True
            else:
                terms += [StridedTerm(source, nest) for nest in infer_loop_nests(indices, offsets[indices])]
            limits.STRIDED_TERMS.check(len(terms))
        levels = {source.quantization for source, _, _ in terms if source is not self.get_source(self.get_scalar(0.0))}
        output.quantization = levels.pop() if len(levels) == 1 else None
        self.add_node(StridedSum(output=output, terms=terms))
        return new_ids
