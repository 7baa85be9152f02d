"""Writes `.tflite` and `.circle` files that LiteRT, TFLite Micro, onert and onert-micro all load."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from circle_schema import circle

from micro.base.errors import OMStatus, require
from micro.base.files import PathLike, write_file
from micro.formats import schema
from micro.formats.schema import make_table
from micro.graph.model import Graph, Model, Operator, Signature, Tensor

TFLITE_VERSION = 3
BUFFER_ALIGNMENT = 16  # the schema requires it, and its Python bindings do not provide it


def is_circle_path(path: PathLike) -> bool:
    suffix = Path(path).suffix.lower()
    require(suffix in (".tflite", ".circle"), f"{path} must end in .tflite or .circle", OMStatus.FILE_ERROR)
    return suffix == ".circle"


def write_model(model: Model, path: PathLike) -> None:
    write_file(path, serialize_model(model, is_circle_path(path)))


def serialize_model(model: Model, as_circle: bool = False) -> bytes:
    builder = flatbuffers.Builder()
    root = ModelWriter(model, as_circle).build_root()
    builder.Finish(root.Pack(builder), schema.CIRCLE_IDENTIFIER if as_circle else schema.TFLITE_IDENTIFIER)
    return bytes(builder.Output())


@dataclass
class AlignedBuffer:
    content: bytes

    def Pack(self, builder: Any) -> Any:
        if self.content:  # onert-micro treats even an empty vector as a constant
            builder.Prep(BUFFER_ALIGNMENT, len(self.content))
            data = builder.CreateByteVector(self.content)
        circle.Buffer.BufferStart(builder)
        if self.content:
            circle.Buffer.BufferAddData(builder, data)
        return circle.Buffer.BufferEnd(builder)


class ModelWriter:
    def __init__(self, model: Model, as_circle: bool) -> None:
        self.model, self.as_circle = model, as_circle
        self.buffers = [AlignedBuffer(b"")]
        self.codes: dict[tuple[str, int], int] = {}
        self.index = {tensor: index for graph in model.graphs for index, tensor in enumerate(graph.tensors)}

    def build_root(self) -> Any:
        model, metadata = self.model, self.model.metadata.items()
        version = 0 if self.as_circle else TFLITE_VERSION
        root = make_table("Model", version=version, description=model.description, buffers=self.buffers)
        root.subgraphs = [self.build_graph(graph) for graph in model.graphs]
        root.metadata = [make_table("Metadata", name=name, buffer=self.add_buffer(data)) for name, data in metadata]
        root.operatorCodes = [self.build_code(*key) for key in self.codes]
        root.signatureDefs = [self.build_signature(signature) for signature in model.signatures]
        return root

    def add_buffer(self, content: bytes) -> int:
        self.buffers.append(AlignedBuffer(content))
        return len(self.buffers) - 1

    def get_indices(self, tensors: list[Tensor] | list[Tensor | None]) -> list[int]:
        return [-1 if tensor is None else self.index[tensor] for tensor in tensors]

    def build_code(self, name: str, version: int) -> Any:
        require(name in schema.OPERATOR_NUMBERS, f"cannot save the unknown operator {name}", OMStatus.UNSUPPORTED_OP)
        number = schema.OPERATOR_NUMBERS[name]
        require(number >= 0 or self.as_circle, f"TFLite has no {name}: save as .circle", OMStatus.UNSUPPORTED_OP)
        deprecated = min(number, schema.MAX_DEPRECATED_CODE)  # onert reads this field, and onert-micro the other
        return make_table("OperatorCode", deprecatedBuiltinCode=deprecated, builtinCode=number, version=version)

    def build_ports(self, ports: dict[str, Tensor]) -> list[Any]:
        return [make_table("TensorMap", name=name, tensorIndex=self.index[tensor]) for name, tensor in ports.items()]

    def build_signature(self, signature: Signature) -> Any:
        graph_index = self.model.graphs.index(signature.graph)
        entry = make_table("SignatureDef", signatureKey=signature.key, subgraphIndex=graph_index)
        entry.inputs, entry.outputs = self.build_ports(signature.inputs), self.build_ports(signature.outputs)
        return entry

    def build_graph(self, graph: Graph) -> Any:
        entry = make_table("SubGraph", name=graph.name, tensors=[self.build_tensor(tensor) for tensor in graph.tensors])
        entry.operators = [self.build_operator(operator) for operator in graph.operators]
        entry.inputs, entry.outputs = self.get_indices(graph.inputs), self.get_indices(graph.outputs)
        return entry

    def build_operator(self, operator: Operator) -> Any:
        entry = make_table("Operator", intermediates=self.get_indices(operator.intermediates) or None)
        entry.opcodeIndex = self.codes.setdefault((operator.code, operator.version), len(self.codes))
        entry.inputs, entry.outputs = self.get_indices(operator.inputs), self.get_indices(operator.outputs)
        if operator.options and (table := schema.get_option_table(operator.code)):
            names = schema.get_option_fields(table)
            entry.builtinOptionsType = schema.OPTION_NUMBERS[table]
            entry.builtinOptions = make_table(table, **{names[name]: value for name, value in operator.options.items()})
        return entry

    def build_tensor(self, tensor: Tensor) -> Any:
        entry = make_table("Tensor", name=tensor.name, type=schema.TYPE_NUMBERS[tensor.dtype], hasRank=True)
        entry.shape, entry.shapeSignature = list(tensor.shape), tensor.signature and list(tensor.signature)
        entry.buffer = self.add_buffer(b"" if tensor.data is None else tensor.data.astype(tensor.dtype).tobytes())
        entry.isVariable = tensor.is_variable
        if quantization := tensor.quantization:
            entry.quantization = make_table("QuantizationParameters", quantizedDimension=quantization.axis)
            entry.quantization.scale = quantization.scale.astype(np.float32)
            entry.quantization.zeroPoint = quantization.zero_point.astype(np.int64)
        return entry
