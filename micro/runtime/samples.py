"""Validates arrays against a program, and converts them to the float32 or int8 rows that it takes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from micro.base.errors import MicroError, OMStatus
from micro.data.datasets import LazyArray, is_shape_compatible, require_all
from micro.graph.model import Array
from micro.graph.signatures import Ports
from micro.ir.program import Field, Program
from micro.ops.losses import get_target_range

SampleData = ArrayLike | Sequence[ArrayLike] | Mapping[str, ArrayLike]  # several ports, by position or by name
CHUNK_ELEMENTS = 1 << 17  # small enough to stay in the CPU cache between the passes of a range check


def create_data_error(message: str) -> MicroError:
    return MicroError(message, OMStatus.INVALID_DATA)


def order_arrays(data: SampleData, ports: Ports, name: str) -> SampleData:
    """Sorts named arrays into port order. A LazyArray comes from a file reader, which has sorted it already."""
    if isinstance(data, dict) or (len(ports.names) > 1 and isinstance(data, Mapping)):
        if data.keys() != set(ports.names):
            raise create_data_error(f"{name} has the keys {list(data)}; expected {ports.names}")
        return [data[key] for key in ports.names] if len(data) > 1 else data[ports.names[0]]
    if ports.swappable and not (isinstance(data, list) and data and isinstance(data[0], LazyArray)):
        ports.require_unambiguous(f"pass {name} as a dict with the keys {ports.names}")
    return data


class SampleArrays:
    """The inputs or the targets of a data set. Large arrays are never copied whole."""

    def __init__(self, name: str, data: SampleData, fields: tuple[Field, ...]) -> None:
        self.name, self.fields = name, fields
        if data is None:
            raise create_data_error(f"{name} is missing")
        parts: Sequence[Any] = [data]
        if isinstance(data, list | tuple) and len(data) == len(fields):
            is_one_sample = len(fields) == 1 and np.ndim(data[0]) <= len(fields[0].shape)
            parts = parts if is_one_sample else data
        if len(parts) != len(fields):
            raise create_data_error(f"{name} must be a list of {len(fields)} arrays: {[f.name for f in fields]}")
        self.parts = [self.validate_array(part, field) for part, field in zip(parts, fields)]
        first, self.count = self.parts[0], len(self.parts[0])
        self.quantized_flags = [f.quantization and part.dtype == f.dtype for part, f in zip(self.parts, fields)]
        self.is_quantized = all(self.quantized_flags)
        is_contiguous = len(fields) == 1 and isinstance(first, np.ndarray) and first.flags.c_contiguous
        self.is_zero_copy = is_contiguous and first.dtype == (np.int8 if self.is_quantized else np.float32)
        if any(len(part) != self.count for part in self.parts):
            raise create_data_error(f"the arrays of {name} have different lengths: {list(map(len, self.parts))}")

    def validate_array(self, part: ArrayLike, field: Field) -> Array | LazyArray:
        try:
            array = part if isinstance(part, LazyArray) else np.asarray(part)
        except ValueError as error:
            raise create_data_error(f"{self.name} is not a rectangular array: {error}") from error
        if array.dtype.kind not in "fiub":
            raise create_data_error(f"{self.name} must hold numbers, not {array.dtype}")
        if not array.ndim or (array.shape[1:] != field.shape and not is_shape_compatible(array.shape[1:], field.shape)):
            expected = ", ".join(map(str, ("samples", *field.shape)))
            raise create_data_error(f"{self.name} has the shape {array.shape}, and {field.name!r} needs ({expected})")
        if not len(array):
            raise create_data_error(f"{self.name} has no samples")
        return array

    def get_rows(self, indices: slice | Array = slice(None)) -> Array:
        if self.is_zero_copy:
            return self.parts[0][indices].reshape(-1, self.fields[0].size)
        converted = (self.convert_rows(index, part[indices]) for index, part in enumerate(self.parts))
        flat = [rows.reshape(-1, field.size) for rows, field in zip(converted, self.fields)]
        return flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)

    def convert_rows(self, index: int, rows: Array) -> Array:
        """An array with a quantized tensor's dtype holds quantized values. Any other array holds real values."""
        if self.is_quantized:
            return np.ascontiguousarray(rows ^ np.uint8(128) if rows.dtype == np.uint8 else rows).view(np.int8)
        if (quantization := self.fields[index].quantization) and self.quantized_flags[index]:
            rows = quantization.dequantize(rows)
        with np.errstate(over="ignore"):  # check_range reports an overflow, with the sample index.
            return np.asarray(rows, np.float32, "C")

    def iterate_chunks(self, index: int) -> Iterator[Array]:
        step = max(1, CHUNK_ELEMENTS // self.fields[index].size)
        return (self.parts[index][start : start + step] for start in range(0, self.count, step))

    def check_range(self, index: int, low: float, high: float, expected: str, is_integer: bool = False) -> None:
        """Tests each chunk's extremes, which is fast. Only after a failure does `require_all` locate the value."""

        def is_valid(values: Array) -> Array:
            values = values.astype(np.float64)
            return np.asarray((values >= low) & (values <= high) & ((values == np.rint(values)) | (not is_integer)))

        for chunk in self.iterate_chunks(index):
            has_fraction = is_integer and chunk.dtype.kind == "f" and (chunk != np.rint(chunk)).any()
            if has_fraction or not (low <= float(chunk.min()) and float(chunk.max()) <= high):
                rows = part if isinstance(part := self.parts[index], LazyArray) else LazyArray.from_array(part)
                require_all(rows, is_valid, "the value {} is not " + expected, lambda i: f"sample {i} of {self.name}")


def check_inputs(program: Program, x: SampleArrays) -> None:
    limits = np.finfo(np.float16 if program.half else np.float32)
    for index in range(len(x.fields)):
        x.check_range(index, float(limits.min), float(limits.max), f"a finite {limits.dtype}")


class Samples:
    def __init__(self, program: Program, x: SampleData, y: SampleData) -> None:
        self.x, self.y = SampleArrays("x", x, program.inputs), SampleArrays("y", y, program.targets)
        self.program, self.count = program, self.x.count
        if self.y.count != self.count:
            raise create_data_error(f"x has {self.count} samples, and y has {self.y.count}")

    def check_values(self) -> None:
        """Reports the first invalid value. The kernels reject one too, but only when they reach it."""
        check_inputs(self.program, self.x)
        losses = self.program.info.get_losses(len(self.program.outputs))
        for index, (loss, output) in enumerate(zip(losses, self.program.outputs)):
            low, high = get_target_range(loss, output.shape[-1])
            expected = f"{'an integer label' if loss.is_sparse else 'a target'} from {low:g} to {high:g}"
            self.y.check_range(index, low, high, expected if loss.is_classification else "finite", loss.is_sparse)
