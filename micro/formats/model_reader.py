"""Reads `.tflite` and `.circle` files. This checks the container; `micro.ops` checks operator semantics."""

import math
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from circle_schema import circle

from micro.base import limits
from micro.base.errors import MicroError, OMStatus, require
from micro.base.files import PathLike, read_file
from micro.base.limits import Limit
from micro.formats import schema
from micro.graph.model import Array, Graph, Model, Operator, Quantization, Shape, Signature, Tensor

ARRAY_TYPES = ("float32", "float16", "float64", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64", "bool")
MAX_SCALE = 1e15  # so that any stored integer times its scale fits a float32
MAX_NAME_BYTES = 4096  # many tensors can point at one huge string


def read_model(path: PathLike) -> Model:
    return parse_model(read_file(path), str(path))


def parse_model(content: bytes, name: str = "the file") -> Model:
    is_model = content[4:8] in (schema.CIRCLE_IDENTIFIER, schema.TFLITE_IDENTIFIER)
    require(is_model, f"{name} is not a .tflite or .circle model", OMStatus.MODEL_NOT_IMPORT)
    try:
        return ModelReader(content).build_model()
    except (struct.error, IndexError, KeyError, TypeError, ValueError, OverflowError) as error:
        # flatbuffers has no verifier in Python: a bad offset shows up as one of these.
        raise MicroError(f"{name} is damaged or truncated: {error}", OMStatus.MODEL_NOT_IMPORT) from error


def decode_text(raw: bytes | None) -> str:
    return (raw or b"")[:MAX_NAME_BYTES].decode(errors="replace")


def read_vector(table: Any, field: str) -> Array:
    """Returns a numeric vector as a view of the file. The generated accessors return 0 for an absent one."""
    return np.asarray(getattr(table, field + "AsNumpy")() if getattr(table, field + "Length")() else ())


def get_item[T](items: Sequence[T], index: int) -> T:
    if not 0 <= index < len(items):
        raise IndexError(f"index {index} is out of range for {len(items)} items")
    return items[index]


class ModelReader:
    def __init__(self, content: bytes) -> None:
        self.content = content
        self.root = circle.Model.Model.GetRootAs(content, 0)
        self.totals: Counter[Limit] = Counter()

    def add_to_total(self, limit: Limit, amount: int) -> None:
        """Limits apply to totals, since a small file can list one long vector many times."""
        self.totals[limit] += amount
        limit.check(self.totals[limit])

    def read_list[T](self, table: Any, field: str, read: Callable[[Any], T], limit: Limit = limits.OPERANDS) -> list[T]:
        length = getattr(table, field + "Length")()
        self.add_to_total(limit, length)
        return [read(getattr(table, field)(index)) for index in range(length)]

    def build_model(self) -> Model:
        self.codes = self.read_list(self.root, "OperatorCodes", self.read_code)
        graphs = self.read_list(self.root, "Subgraphs", self.read_graph)
        require(graphs, "the model has no graph", OMStatus.MODEL_NOT_IMPORT)
        metadata = dict(self.read_list(self.root, "Metadata", self.read_metadata))
        signatures = self.read_list(self.root, "SignatureDefs", partial(self.read_signature, graphs=graphs))
        is_circle = self.content[4:8] == schema.CIRCLE_IDENTIFIER
        return Model(graphs, metadata, signatures, decode_text(self.root.Description()), is_circle)

    def read_code(self, entry: Any) -> tuple[str, int]:
        deprecated_code = entry.DeprecatedBuiltinCode()
        number = entry.BuiltinCode() if deprecated_code in (0, schema.MAX_DEPRECATED_CODE) else deprecated_code
        name = schema.OPERATOR_NAMES.get(number, f"OPERATOR_{number}")
        return f"CUSTOM:{decode_text(entry.CustomCode())}" if name == "CUSTOM" else name, entry.Version()

    def read_buffer(self, index: int) -> Array:
        entry = self.root.Buffers(get_item(range(self.root.BuffersLength()), index))
        if entry.Offset() > 1:  # the bytes lie after the flatbuffer
            return np.frombuffer(self.content, np.uint8, entry.Size(), entry.Offset())
        return read_vector(entry, "Data")

    def read_metadata(self, entry: Any) -> tuple[str, bytes]:
        content = self.read_buffer(entry.Buffer())
        self.add_to_total(limits.FILE_BYTES, content.size)
        return decode_text(entry.Name()), content.tobytes()

    def read_signature(self, entry: Any, graphs: list[Graph]) -> Signature:
        graph = get_item(graphs, entry.SubgraphIndex())

        def read_port(item: Any) -> tuple[str, Tensor]:
            return decode_text(item.Name()), get_item(graph.tensors, item.TensorIndex())

        inputs, outputs = (dict(self.read_list(entry, side, read_port)) for side in ("Inputs", "Outputs"))
        return Signature(decode_text(entry.SignatureKey()), graph, inputs, outputs)

    def read_graph(self, entry: Any) -> Graph:
        tensors = self.read_list(entry, "Tensors", self.read_tensor, limits.TENSORS)
        operators = self.read_list(entry, "Operators", partial(self.read_operator, tensors=tensors), limits.OPERATORS)
        inputs, outputs = (self.read_list(entry, side, partial(get_item, tensors)) for side in ("Inputs", "Outputs"))
        return Graph(tensors, operators, inputs, outputs, decode_text(entry.Name()))

    def read_operator(self, entry: Any, tensors: list[Tensor]) -> Operator:
        code, version = get_item(self.codes, entry.OpcodeIndex())
        table, options = schema.get_option_table(code), {}
        if table and entry.BuiltinOptions() is not None and entry.BuiltinOptionsType() == schema.OPTION_NUMBERS[table]:
            unpacked = circle.BuiltinOptions.BuiltinOptionsCreator(entry.BuiltinOptionsType(), entry.BuiltinOptions())
            options = schema.unpack_options(table, unpacked)
        inputs = self.read_list(entry, "Inputs", lambda index: None if index == -1 else get_item(tensors, index))
        outputs = self.read_list(entry, "Outputs", partial(get_item, tensors))
        intermediates = self.read_list(entry, "Intermediates", partial(get_item, tensors))
        return Operator(code, inputs, outputs, options, version, intermediates)

    def read_shape(self, entry: Any, field: str) -> Shape:
        sizes = read_vector(entry, field)
        limits.RANK.check(sizes.size)
        return tuple(sizes.tolist())

    def read_tensor(self, entry: Any) -> Tensor:
        name, shape = decode_text(entry.Name()), self.read_shape(entry, "Shape")
        dtype = schema.TYPE_NAMES.get(entry.Type(), f"type {entry.Type()}")
        tensor = Tensor(name, shape, dtype, is_variable=entry.IsVariable())
        tensor.signature = self.read_shape(entry, "ShapeSignature") or None
        require(min(shape, default=0) >= 0, f"tensor {name!r} has the shape {shape}", OMStatus.MODEL_NOT_IMPORT)
        limits.TENSOR_ELEMENTS.check(math.prod(size or 1 for size in shape))
        tensor.quantization = self.read_quantization(entry.Quantization(), tensor)
        content = self.read_buffer(entry.Buffer())
        if content.size and dtype in ARRAY_TYPES:
            is_encoded = entry.Sparsity() is not None or entry.CompressionType()
            require(not is_encoded, f"tensor {name!r} is sparse or compressed", OMStatus.UNSUPPORTED_TYPE)
            self.add_to_total(limits.TOTAL_ELEMENTS, tensor.size)
            tensor.data = content.view(dtype).reshape(shape)
        return tensor

    def read_quantization(self, entry: Any, tensor: Tensor) -> Quantization | None:
        if entry is None or not entry.ScaleLength() or tensor.dtype.startswith("float"):
            return None
        scale, zero_point = read_vector(entry, "Scale"), read_vector(entry, "ZeroPoint")
        self.add_to_total(limits.TOTAL_ELEMENTS, scale.size)
        # Old converters copy the weights' axis to the bias, which has only one.
        axis = 0 if scale.size == 1 or len(tensor.shape) == 1 else entry.QuantizedDimension()
        is_valid = scale.size == 1 or get_item(tensor.shape, axis) == scale.size
        if not (is_valid and zero_point.size in (1, scale.size) and 0 <= scale.min() <= scale.max() < MAX_SCALE):
            message = f"tensor {tensor.name!r} has invalid quantization scales"
            raise MicroError(message, OMStatus.UNSUPPORTED_QUANTIZATION_TYPE)
        return Quantization(scale, np.resize(zero_point, scale.size), axis)
