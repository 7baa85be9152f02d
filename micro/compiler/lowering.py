"""The pass from nodes to kernel calls, in segments: what runs for each sample, and what waits for the whole batch."""

from collections import Counter

from micro.compiler.dtypes import wrap_float32_nodes
from micro.compiler.integer_emitter import IntegerEmitter
from micro.compiler.io_lowering import IOLowering
from micro.compiler.layers import summarize_layers
from micro.compiler.ranges import get_observed_tensor
from micro.compiler.streaming import PrefixStreamer
from micro.compiler.unit import BatchMode, CompilationUnit, TrainingGraph
from micro.ir.calls import WORD, Pointer, Segment, Segments
from micro.ir.emitter import Emitter
from micro.ir.gradients import Update
from micro.ir.lowered_program import LoweredProgram
from micro.ir.network import Node
from micro.ir.persistent_buffers import RANGES, PersistentBuffers
from micro.ir.program import OVERFLOW_CHECK
from micro.kernels import optimizers, samples
from micro.kernels.memory import clear_buffer
from micro.kernels.outliers import SampleSource
from micro.kernels.quantization import merge_ranges
from micro.kernels.state import CounterIndex as CounterIndex
from micro.kernels.state import StateIndex, Status
from micro.planner.loops import MIN_TRIP_COUNT

MAX_SIMPLE_LAYER_NODES = 3


class Lowering:
    def __init__(self, unit: CompilationUnit) -> None:
        self.unit, self.info = unit, unit.info
        observed = dict.fromkeys(filter(None, map(get_observed_tensor, [] if unit.integer_state else unit.suffix)))
        self.persistent = PersistentBuffers(unit, unit.info, list(observed))
        node_counts = Counter(node.layer for node in unit.nodes if node.operator.outputs)
        large_layers = {layer for layer, count in node_counts.items() if count > MAX_SIMPLE_LAYER_NODES}
        emitter_class = IntegerEmitter if unit.integer_state else Emitter
        self.emitter = emitter_class(self.persistent, unit.options.optimizations, large_layers)
        self.rows = unit.info.batch_size if unit.mode == BatchMode.WHOLE_BATCH else 1
        self.io = IOLowering(self.emitter, unit, self.rows)
        self.prefix = PrefixStreamer(self.io, unit.nodes[: unit.prefix_length])
        self.segments: Segments = {}

    def end_segment(self, segment: Segment) -> None:
        self.segments[segment] = self.emitter.take_groups()

    def lower_phase(self, phase: str, nodes: list[Node]) -> None:
        self.emitter.phase = phase
        self.emitter.lower_nodes(nodes)

    def emit_inference_segments(self) -> None:
        emitter, io, unit = self.emitter, self.io, self.unit
        self.segments[Segment.INPUT] = self.prefix.input_groups
        io.emit_stored_input_read()
        self.end_segment(Segment.READ_STORED_INPUT)
        self.segments[Segment.SAMPLE] = self.prefix.unstreamed_groups
        io.emit_target_copy()
        self.end_segment(Segment.TARGET)
        io.emit_outlier_check(SampleSource.FEED)
        self.end_segment(Segment.CHECK_OUTLIER)
        io.emit_store_write()
        self.end_segment(Segment.WRITE_STORE)
        io.emit_store_read()
        self.end_segment(Segment.READ_STORE)
        emitter.begin_pass(1, io.sample)
        self.lower_phase("predict", unit.suffix)
        self.end_segment(Segment.INFER)
        io.emit_output_copy()
        self.end_segment(Segment.OUTPUT)
        if unit.losses:
            totals = emitter.state.plus(StateIndex.EVALUATION_LOSS)
            emitter.call(clear_buffer, y=totals, size=2 * WORD)
            losses = [loss.replace(totals=StateIndex.EVALUATION_LOSS) for loss in unit.losses]
            emitter.lower_nodes(wrap_float32_nodes([*losses]))
            emitter.call(samples.check_result, y=totals, size=1)
            self.end_segment(Segment.EVALUATE)

    def emit_training_segments(self, graph: TrainingGraph) -> None:
        emitter, pending = self.emitter, self.emitter.counters.plus(CounterIndex.PENDING_COUNT)
        emitter.phase = OVERFLOW_CHECK if graph.overflow_check else "forward"
        if self.info.batch_size > 1:  # Every sample reports the schedule's end, not only the one that fills a batch.
            self.emit_schedule()
        if self.unit.mode != BatchMode.WHOLE_BATCH:
            emitter.begin_pass(1, self.io.sample)
            emitter.lower_nodes(graph.forward)
            self.lower_phase("backward", graph.loss + graph.backward)
            emitter.call(samples.increment_counter, counter=pending)
            self.end_segment(Segment.TRAIN)
            emitter.phase = "update"
            self.emit_update_start()
            self.end_segment(Segment.BEGIN_UPDATE)
            emitter.lower_nodes(graph.deferred)
            self.end_segment(Segment.UPDATE)
            return
        self.io.emit_batch_write()
        emitter.call(samples.increment_counter, counter=pending)
        self.end_segment(Segment.TRAIN)
        emitter.begin_pass(self.rows, batch := self.io.emit_batch_padding())
        if graph.overflow_check:
            emitter.lower_nodes(graph.forward + graph.loss + graph.overflow_check)
            emitter.phase = "forward"
            self.emit_update_start()
            emitter.begin_pass(self.rows, batch)
        emitter.lower_nodes(graph.forward)
        self.lower_phase("backward and update", graph.loss)
        if not graph.overflow_check:
            self.emit_update_start()
        emitter.lower_nodes(graph.backward)
        self.end_segment(Segment.UPDATE)

    def emit_schedule(self) -> None:
        if schedule := self.info.optimizer.schedule:
            self.emitter.call(
                optimizers.apply_schedule, state=self.emitter.state, counters=self.emitter.counters,
                warmup=schedule.warmup_steps, decay=schedule.decay_steps or 1, final=float(schedule.final),
                cosine=schedule.shape == "cosine",
            )  # fmt: skip

    def emit_update_start(self) -> None:
        emitter, state = self.emitter, {"state": self.emitter.state, "counters": self.emitter.counters}
        self.emit_schedule()
        flags = {"mean": self.unit.losses[0].info.reduction == "mean", "scheduled": bool(self.info.optimizer.schedule)}
        emitter.call(optimizers.begin_update, optimizer=self.persistent.optimizer, **state, **flags)
        if size := 2 * len(self.persistent.observed_tensors):
            bounds = Pointer(self.persistent.regions[RANGES])
            emitter.call(merge_ranges, bounds=bounds, batch_bounds=bounds.plus(size), size=size)
        if self.persistent.is_mixed:
            emitter.call(optimizers.grow_loss_scale, **state)

    def emit_control_segments(self, gradients: list[Pointer]) -> None:
        emitter, state = self.emitter, {"state": self.emitter.state, "counters": self.emitter.counters}
        emitter.phase = "" if self.unit.mode == BatchMode.WHOLE_BATCH else "update"
        for segment, count in ((Segment.AWAIT_FULL, self.info.batch_size), (Segment.AWAIT_ANY, 1)):
            emitter.call(samples.require_pending_count, counters=emitter.counters, needed=count)
            self.end_segment(segment)
        emitter.phase = ""
        emitter.call(optimizers.reset_step, **state)
        for gradient in gradients:
            emitter.call(clear_buffer, y=gradient, size=gradient.buffer.size)
        if size := 2 * len(self.persistent.observed_tensors):
            emitter.call(clear_buffer, y=Pointer(self.persistent.regions[RANGES]).plus(size), size=size * WORD)
        self.end_segment(Segment.RESET)
        emitter.call(optimizers.reset_optimizer, loss_scale=self.persistent.first_loss_scale, **state)
        for buffer in self.persistent.list_optimizer_buffers():
            emitter.call(clear_buffer, y=Pointer(buffer), size=buffer.size)
        self.end_segment(Segment.FULL_RESET)
        for counter in (CounterIndex.STORED_COUNT, CounterIndex.EPOCH_POSITION):
            emitter.call(clear_buffer, y=emitter.counters.plus(counter), size=WORD)
        self.end_segment(Segment.CLEAR_STORE)
        if self.unit.mode != BatchMode.STORED:
            emitter.call(samples.return_status, status=Status.BAD_PROGRAM)
        self.end_segment(Segment.REQUIRE_GRADIENTS)


def lower_nodes(unit: CompilationUnit) -> LoweredProgram:
    lowering, gradients, training_segment = Lowering(unit), {}, Segment.INFER
    lowering.emit_inference_segments()
    if graph := unit.training:
        lowering.emit_training_segments(graph)
        updates = (node for node in graph.deferred if isinstance(node, Update))
        gradients = {node.parameter.value: lowering.emitter.read(node.gradient) for node in updates}
        lowering.emit_control_segments(list(gradients.values()))
        lowering.segments = {segment: lowering.segments.get(segment, []) for segment in Segment}
        training_segment = Segment.UPDATE if unit.mode == BatchMode.WHOLE_BATCH else Segment.TRAIN
    use_counts = Counter(node.constants[0].value for node in unit.nodes if node.constants)
    return LoweredProgram(
        model=unit.model, info=unit.info, optimizations=unit.options.optimizations, layers=summarize_layers(unit),
        stores_gradients=unit.options.store_gradients, fields=lowering.io.fields, persistent=lowering.persistent,
        segments=lowering.segments, training_segment=training_segment, rows=lowering.rows if graph else 1,
        integer_state=unit.integer_state,
        gradient_buffers={value: pointer.buffer for value, pointer in gradients.items()},
        is_recurrent=max(use_counts.values(), default=0) >= MIN_TRIP_COUNT, prefix=lowering.prefix,
    )  # fmt: skip
