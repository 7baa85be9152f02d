"""The contents of a report, as data. The terminal, JSON and HTML forms are views of it."""

from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from micro.compiler.driver import Compiler
from micro.ir.calls import BufferKind
from micro.ir.program import OVERFLOW_CHECK, Phase, Placement, Program
from micro.ops.parameterized import ParameterizedNode
from micro.report.savings import Saving, measure_savings
from micro.resources.constraints import BoardCheck, MemoryConstraints, check_boards
from micro.resources.suggestions import NoRoom, compile_with_suggestions
from micro.resources.timing import TimeEstimate, estimate_step_time

BUFFER_KINDS = {
    BufferKind.WEIGHTS: "trainable weights",
    BufferKind.OPTIMIZER: "optimizer state",
    BufferKind.WEIGHT_GRADIENT: "weight gradients",
    BufferKind.FACTOR: "gradient factors",
    BufferKind.STORE: "stored samples",
    BufferKind.SAMPLE: "inputs and targets",
    BufferKind.ACTIVATION: "activations",
    BufferKind.MASK: "masks",
    BufferKind.GRADIENT: "activation gradients",
    BufferKind.SCRATCH: "scratch",
    BufferKind.STATE: "counters and settings",
}
GAPS = "gaps and alignment"
NO_LAYER = "(samples, settings)"


@dataclass(frozen=True)
class LayerBytes:
    name: str
    position: int | None  # as `freeze` counts; None if it has no weights
    operator: str
    runs_in_int8: bool
    trainable_parameters: int
    frozen_parameters: int
    parameter_bytes: int
    optimizer_bytes: int
    working_bytes: int  # at the peak
    constant_bytes: int  # in flash: frozen weights, mostly
    trained_channels: int = 0  # of its input, if an update scheme trains only some

    @property
    def state(self) -> str:
        if self.trained_channels:
            return f"{self.trained_channels} {'channel trains' if self.trained_channels == 1 else 'channels train'}"
        if self.trainable_parameters:
            return "biases train" if self.frozen_parameters else "trains"
        return ("frozen" * bool(self.frozen_parameters) + " int8" * self.runs_in_int8).strip()


@dataclass(frozen=True, eq=False)
class Report:
    compiler: Compiler
    program: Program
    constraints: MemoryConstraints
    error: NoRoom | None = None  # if there is one, `program` has the smallest arena
    name: str = "model"

    @property
    def phases(self) -> tuple[Phase, ...]:
        return self.program.plan.phases

    @cached_property
    def peak_time(self) -> int:
        return int(self.program.plan.compute_live_bytes().argmax())

    def get_phase(self, time: int) -> str:
        return next(phase.name for phase in reversed(self.phases) if phase.first <= time)

    @cached_property
    def peak_buffers(self) -> list[Placement]:
        """The largest first."""
        live = (buffer for buffer in self.program.plan.buffers if buffer.first <= self.peak_time <= buffer.last)
        return sorted(live, key=lambda buffer: -buffer.size)

    @cached_property
    def peak_bytes_by_kind(self) -> dict[str, int]:
        """Bytes at the peak. They add up to the arena."""
        buffers = self.peak_buffers
        sizes = {label: sum(b.size for b in buffers if b.kind == kind) for kind, label in BUFFER_KINDS.items()}
        sizes[GAPS] = self.program.arena_bytes - sum(sizes.values())
        return {label: size for label, size in sizes.items() if size}

    @cached_property
    def layers(self) -> list[LayerBytes]:
        """In the model's order. Those with no weights are listed only if they hold memory."""
        weights, optimizer, working, constants = (Counter[str]() for _ in range(4))
        totals = {BufferKind.WEIGHTS: weights, BufferKind.OPTIMIZER: optimizer}
        for placement in self.peak_buffers:
            totals.get(placement.kind, working)[placement.layer] += placement.size
        for buffer in (buffer for buffer in self.program.addresses if buffer.kind == BufferKind.CONSTANT):
            constants[buffer.layer] += buffer.footprint
        summaries = {layer.name: (position, layer) for position, layer in enumerate(self.program.plan.layers)}
        nodes = {node.layer: node for node in self.compiler.unit.nodes if node.operator.code}
        channels = {
            n.layer: n.trained_channels
            for n in self.compiler.fused.nodes
            if isinstance(n, ParameterizedNode) and n.trained_channels
        }
        rows = []
        for name in dict.fromkeys([*nodes, *summaries, *working, *constants]):
            sizes = weights[name], optimizer[name], working[name], constants[name]
            is_int8 = name in nodes and any(value.is_quantized for value in (nodes[name].output, *nodes[name].sources))
            if name in summaries:
                position, layer = summaries[name]
                rows.append(
                    LayerBytes(
                        name,
                        position,
                        layer.operator,
                        is_int8,
                        layer.trainable,
                        layer.frozen,
                        *sizes,
                        channels.get(name, 0),
                    )
                )
            elif any(sizes):
                operator = nodes[name].operator.code if name in nodes else ""
                rows.append(LayerBytes(name or NO_LAYER, None, operator, is_int8, 0, 0, *sizes))
        return rows

    @cached_property
    def checking_multiply_adds(self) -> int:
        """For each sample. Mixed precision needs a pass of its own to rule out overflow, if updates are in place."""
        calls = (self.program.calls[first : last + 1] for name, first, last in self.phases if name == OVERFLOW_CHECK)
        return sum(call.multiply_adds() for call in next(calls, [])) // self.program.info.batch_size

    def dump_ir(self) -> str:
        return self.compiler.dump_ir(self.program)

    @cached_property
    def savings(self) -> list[Saving]:
        return sorted(measure_savings(self.compiler, self.program), key=lambda saving: -saving.bytes)

    @cached_property
    def board_checks(self) -> list[BoardCheck]:
        return list(check_boards(self.compiler, self.program, self.constraints.board))

    @cached_property
    def selected_board_check(self) -> BoardCheck | None:
        """The check for the board and the runtime of `constraints`."""
        checks = (check for check in self.board_checks if check.runtime == self.constraints.runtime)
        return next(checks) if self.constraints.board else None

    @cached_property
    def time_estimate(self) -> TimeEstimate | None:
        return estimate_step_time(self.program, self.constraints.board) if self.constraints.board else None

    @cached_property
    def trade_offs(self) -> dict[int, int]:
        """Multiply-adds per sample, by budget. It takes several searches."""
        return self.compiler.candidates.compute_trade_offs()

    def as_json(self, with_trade_offs: bool = False) -> dict[str, Any]:
        plan, info = self.program.plan, self.program.info
        totals = ("arena", "parameter", "optimizer", "working", "lower_bound", "flash", "table", "constant")
        result = {
            "model": self.name,
            "fits": self.error is None,
            **{f"{total}_bytes": getattr(plan, f"{total}_bytes") for total in totals},
            "multiply_adds": plan.multiply_adds,
            "recomputed_multiply_adds": plan.recomputed_multiply_adds,
            "checking_multiply_adds": self.checking_multiply_adds,
            "training": asdict(replace(info, loss=tuple(info.get_losses(len(self.program.targets))))),
            "peak_time": self.peak_time,
            "phases": [phase._asdict() for phase in self.phases],
            "kinds": self.peak_bytes_by_kind,
            "layers": [asdict(layer) for layer in self.layers],
            "savings": [asdict(saving) for saving in self.savings],
            "boards": [asdict(check) for check in self.board_checks],
            "buffers": [buffer._asdict() for buffer in plan.buffers],
        }
        if self.time_estimate:
            result["time_estimate"] = asdict(self.time_estimate)
        if with_trade_offs:
            result["trade_offs"] = [{"budget_bytes": b, "multiply_adds": m} for b, m in self.trade_offs.items()]
        if error := self.error:
            keys = ("flags", "arena_bytes", "effect", "same_result")
            suggestions = [{key: getattr(item, key) for key in keys} for item in error.suggestions]
            sizes = {"needed_bytes": error.needed, "available_bytes": error.available}
            result["refusal"] = {"reason": error.reason, **sizes, "suggestions": suggestions}
        return result


def build_report(compiler: Compiler, constraints: MemoryConstraints) -> Report:
    try:
        return Report(compiler, compile_with_suggestions(compiler, constraints), constraints)
    except NoRoom as error:
        return Report(compiler, compiler.smallest, constraints, error)
