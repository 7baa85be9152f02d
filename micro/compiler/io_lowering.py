"""Moves samples, targets and outputs between the caller and the arena, the batch and the store."""

import math
from itertools import accumulate

from micro.compiler.outlier_limits import select_outlier_limits
from micro.compiler.unit import CompilationUnit
from micro.ir.calls import FLOAT32, WORD, Argument, Buffer, BufferKind, Lifetime, Pointer
from micro.ir.emitter import Emitter
from micro.ir.network import Port, Value
from micro.ir.program import Field, Fields
from micro.kernels import samples
from micro.kernels.interpreter import AddressSpace
from micro.kernels.memory import cast_from_float32, copy_buffer
from micro.kernels.outliers import GuardIndex, SampleSource, reject_outlier
from micro.kernels.quantization import quantize_sample
from micro.kernels.state import CounterIndex, StateIndex, Status
from micro.ops.casts import Cast
from micro.ops.losses import get_target_range
from micro.ops.quantized import get_quantization


def build_fields(ports: list[Port]) -> tuple[Field, ...]:
    starts = accumulate((math.prod(port.shape) for port in ports), initial=0)
    return tuple(Field(p.name, p.shape, k, p.tensor.quantization, p.tensor.dtype) for p, k in zip(ports, starts))


def create_caller_pointer(space: AddressSpace, fields: tuple[Field, ...]) -> Pointer:
    size = sum(field.size for field in fields) * WORD
    return Pointer(Buffer("the caller's", BufferKind.SAMPLE, size, lifetime=Lifetime.ALWAYS, space=space))


def count_bytes(value: Value) -> int:
    return value.size * value.dtype.itemsize


class IOLowering:
    def __init__(self, emitter: Emitter, unit: CompilationUnit, rows: int) -> None:
        self.emitter, self.unit, self.rows, self.capacity = emitter, unit, rows, unit.info.store
        starts = accumulate((loss.target.size for loss in unit.losses), initial=0)
        targets = tuple(Field(loss.target.name, loss.target.shape, start) for loss, start in zip(unit.losses, starts))
        self.fields = Fields(build_fields(unit.inputs), targets, build_fields(unit.outputs))
        self.has_prefix = set(unit.boundary) != {port.value for port in unit.inputs}
        self.float_inputs = [port.value for port in unit.inputs if not port.value.is_quantized]
        has_own_peak = self.has_prefix and self.float_inputs
        self.input_peak = emitter.state.plus(StateIndex.INPUT_PEAK if has_own_peak else StateIndex.PEAKS)
        self.sample: dict[Value, Pointer] = {}  # the boundary and the targets: all that training needs of a sample
        self.inputs = [port.value for port in unit.inputs]
        can_store_inputs = self.capacity and not unit.options.store_features
        self.stores_inputs = bool(can_store_inputs) and sum(map(count_bytes, self.inputs)) < sum(
            map(count_bytes, unit.boundary)
        )

    def allocate_sample_buffer(self, value: Value, name: str, kind: BufferKind) -> Pointer:
        """In a batch, a sample arrives in the last row, which stays free until the batch is full."""
        lifetime = Lifetime.BATCH if self.rows > 1 else Lifetime.CALL
        table = self.emitter.allocate(name, kind, value.size, value.dtype, self.rows, lifetime)
        self.sample[value] = self.emitter.bind(value, table.plus((self.rows - 1) * value.size))
        return self.sample[value]

    def list_sample_buffers(self) -> list[tuple[Pointer, int]]:
        """Returns each part of a sample, with its size in bytes."""
        return [(pointer, count_bytes(value)) for value, pointer in self.sample.items()]

    def emit_input_copy(self) -> None:
        emitter, caller = self.emitter, create_caller_pointer(AddressSpace.SAMPLE, self.fields.inputs)
        names = {port.value: "input" if len(self.unit.inputs) == 1 else port.value.name for port in self.unit.inputs}
        for value in self.unit.boundary:
            kind = BufferKind.SAMPLE if value in names else BufferKind.ACTIVATION
            self.allocate_sample_buffer(value, names.get(value, "frozen features"), kind)
        for (value, name), field in zip(names.items(), self.fields.inputs):
            y, accumulate = emitter.define(value, BufferKind.SAMPLE, name), value in self.float_inputs[1:]
            self.emit_input_range(value, y, caller, field.start, value.size, self.input_peak, accumulate)

    def emit_input_range(
        self, value: Value, y: Pointer, caller: Pointer, start: int, size: int, peak: Pointer, accumulate: bool
    ) -> None:
        """Copies `size` elements of the input `value` to `y`, from element `start` of the caller's buffer."""
        emitter, x = self.emitter, caller.plus(start)
        if value.is_quantized:
            (scale, zero_point), x_int8 = get_quantization(value), Pointer(caller.buffer, start)
            operands = {"y": y, "x": x, "x_int8": x_int8, "counters": emitter.counters}
            emitter.call(quantize_sample, scale=scale, zero_point=zero_point, size=size, **operands)
            return
        kernel, count = (copy_buffer, size * WORD) if value.dtype == FLOAT32 else (cast_from_float32, size)
        emitter.call(kernel, y=y, x=x, size=count)
        emitter.call(samples.check_sample, peak=peak, x=y, size=size, accumulate=accumulate, failure=Status.BAD_SAMPLE)

    def emit_peak(self, peak: Pointer, value: Value, accumulate: bool, failure: Status) -> None:
        x = self.emitter.read(value)
        self.emitter.call(samples.check_sample, peak=peak, x=x, size=value.size, accumulate=accumulate, failure=failure)

    def emit_target_copy(self) -> None:
        caller = create_caller_pointer(AddressSpace.TARGET, self.fields.targets)
        for loss, field in zip(self.unit.losses, self.fields.targets):
            target = self.allocate_sample_buffer(loss.target, "target", BufferKind.SAMPLE)
            self.emitter.call(copy_buffer, y=target, x=caller.plus(field.start), size=field.size * WORD)
            if loss.info.is_classification:
                highest, is_sparse = get_target_range(loss.info, loss.classes)[1], loss.info.is_sparse
                size = field.size
                self.emitter.call(samples.check_class_targets, t=target, size=size, highest=highest, whole=is_sparse)
        self.emit_target_peak()

    def emit_target_peak(self) -> None:
        peak = self.emitter.state.plus(StateIndex.PEAKS + GuardIndex.TARGETS)
        for index, target in enumerate(loss.target for loss in self.unit.losses if not loss.info.is_classification):
            t = self.sample[target]
            self.emitter.call(samples.check_real_targets, peak=peak, t=t, size=target.size, accumulate=index > 0)

    def emit_outlier_check(self, source: SampleSource) -> None:
        """Checks the boundary, which is what the trainable layers see. Quantized values and classes are bounded."""
        emitter, peaks = self.emitter, self.emitter.state.plus(StateIndex.PEAKS)
        features = [value for value in self.unit.boundary if not value.is_quantized]
        if self.has_prefix or source == SampleSource.REPLAY:  # Otherwise the check of the inputs has left their peak.
            for index, value in enumerate(features):
                self.emit_peak(peaks.plus(GuardIndex.FEATURES), value, index > 0, Status.OK)
        if source == SampleSource.REPLAY:
            self.emit_target_peak()
        start = GuardIndex.FEATURES if features else GuardIndex.TARGETS
        stop = GuardIndex.TARGETS + any(not loss.info.is_classification for loss in self.unit.losses)
        if start < stop and self.unit.trainable:
            emitter.call(
                reject_outlier, select_outlier_limits(self.unit, self.has_prefix), peaks=peaks, source=source,
                guard=emitter.counters.plus(CounterIndex.OUTLIER_GUARD), counters=emitter.counters, start=start,
                stop=stop, input_peak=peaks if source == SampleSource.REPLAY else self.input_peak,
            )  # fmt: skip

    def emit_output_copy(self) -> None:
        emitter, caller = self.emitter, create_caller_pointer(AddressSpace.TARGET, self.fields.outputs)
        for (_, _, value, _), field in zip(self.unit.outputs, self.fields.outputs):
            if value.dtype != FLOAT32:
                emitter.lower_nodes([cast := Cast.from_operand(value.to_span(), FLOAT32)])
                value = cast.output
            emitter.call(copy_buffer, y=caller.plus(field.start), x=emitter.read(value), size=field.size * WORD)
            emitter.call(samples.check_result, y=emitter.read(value), size=field.size)

    def emit_batch_write(self) -> None:
        index = self.emitter.counters.plus(CounterIndex.PENDING_COUNT)
        for part, size in self.list_sample_buffers() if self.rows > 1 else ():
            table = Pointer(part.buffer)
            self.emitter.call(samples.write_row, table=table, x=part, index=index, rows=self.rows, size=size)

    def emit_batch_padding(self) -> dict[Value, Pointer]:
        """Fills a short batch. Returns the whole batch's boundary and targets."""
        for part, size in self.list_sample_buffers() if self.rows > 1 else ():
            operands = {"table": Pointer(part.buffer), "counters": self.emitter.counters}
            self.emitter.call(samples.pad_partial_batch, rows=self.rows, size=size, repeat=True, **operands)
        return {value: Pointer(part.buffer) for value, part in self.sample.items()}

    def list_stored_values(self) -> list[Value]:
        """The smaller of the inputs and the boundary, then the targets."""
        return [*self.inputs, *(loss.target for loss in self.unit.losses)] if self.stores_inputs else list(self.sample)

    def get_store_operands(self, value: Value) -> dict[str, Argument]:
        """A table of inputs has a name of its own, so that a checkpoint's features are never read as inputs."""
        is_input = self.stores_inputs and value in self.inputs
        name = f"store {'input ' * is_input}{self.list_stored_values().index(value)}"
        label, size = f"store: {self.emitter.read(value).buffer.name}", count_bytes(value)
        table = Buffer(label, BufferKind.STORE, self.capacity * size, lifetime=Lifetime.ALWAYS)
        return {
            "table": Pointer(self.emitter.persistent.regions.setdefault(name, table)),
            "rows": self.capacity,
            "size": size,
        }

    def emit_store_write(self) -> None:
        emitter, index = self.emitter, self.emitter.counters.plus(CounterIndex.STORED_COUNT)
        if not self.capacity:
            emitter.call(samples.return_status, status=Status.STORE_FULL)
            return
        self.emit_outlier_check(SampleSource.STORE_SAMPLE)
        caller = create_caller_pointer(AddressSpace.SAMPLE, self.fields.inputs)
        for value in self.list_stored_values():
            x = emitter.read(value)
            # A second copy, so that the first need not outlive the prefix. Rows that were pushed cannot be read again.
            if value not in self.sample and not self.unit.options.input_rows:
                x = emitter.allocate("input to store", BufferKind.SAMPLE, value.size, value.dtype)
                start = self.fields.inputs[self.inputs.index(value)].start
                self.emit_input_range(value, x, caller, start, value.size, self.input_peak, accumulate=False)
            emitter.call(samples.write_row, x=x, index=index, **self.get_store_operands(value))
        emitter.call(samples.increment_counter, counter=index)

    def emit_row_reads(self, values: list[Value], selects_row: bool) -> None:
        emitter, index = self.emitter, self.emitter.state.plus(StateIndex.REPLAY_INDEX)
        if selects_row:
            emitter.call(samples.select_stored_sample, picked=index, counters=emitter.counters)
        for value in values:
            emitter.call(samples.read_row, y=emitter.read(value), index=index, **self.get_store_operands(value))

    def emit_stored_input_read(self) -> None:
        """Precedes the frozen prefix, if the store holds inputs."""
        if self.stores_inputs:
            self.emit_row_reads(self.inputs, selects_row=True)

    def emit_store_read(self) -> None:
        if not self.capacity:
            self.emitter.call(samples.return_status, status=Status.STORE_EMPTY)
            return
        values = self.list_stored_values()[len(self.inputs) * self.stores_inputs :]
        self.emit_row_reads(values, selects_row=not self.stores_inputs)
        self.emit_outlier_check(SampleSource.REPLAY)
