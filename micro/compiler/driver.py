"""Runs the pipeline for one network and its settings, and shares the work between budgets."""

from functools import cached_property, partial
from typing import Any

from micro.compiler.pipeline import list_passes, run_passes
from micro.compiler.printer import format_ir
from micro.compiler.unit import BatchMode, CompilationUnit, Options
from micro.graph.model import Model
from micro.graph.training import TrainingInfo
from micro.ir.network import Network
from micro.ir.program import Program
from micro.ops import import_model
from micro.planner.budget import MAX_FAST_SEARCH_GROUPS, Budget, BudgetError, PlanCandidates
from micro.planner.layout import Layout
from micro.planner.streaming import StreamingCandidates


def compile_model(
    model: Model | Network, info: TrainingInfo | None, ram: Budget = None, options: Options | None = None
) -> Program:
    return Compiler(model, info, options or Options()).compile(ram)


class Compiler:
    def __init__(self, model: Model | Network, info: TrainingInfo | None, options: Options) -> None:
        """With no `info`, the program only predicts."""
        self.network = import_model(model) if isinstance(model, Model) else model
        self.source = CompilationUnit.from_network(self.network, info, options)
        self.info, self.options, self.passes = self.source.info, options, list_passes(self.source.info.precision)
        self.fused: CompilationUnit = run_passes(self.passes.graph, self.source)
        self.unit, self.candidates = self.build_candidates()
        self.default = self.candidates.default
        self.programs: dict[Layout, Program] = {}

    def build_candidates(self, **changes: Any) -> tuple[CompilationUnit, PlanCandidates]:
        """`changes` replace fields of the unit that the graph passes do not depend on."""
        unit: CompilationUnit = run_passes(self.passes.training, self.fused.replace(**changes))
        lowered = [run_passes(self.passes.calls, unit.replace(mode=mode)) for mode in unit.list_batch_modes()]
        return unit, StreamingCandidates(lowered, partial(run_passes, self.passes.memory))

    def compile(self, ram: Budget) -> Program:
        layout = self.candidates.select_plan(ram)
        if layout not in self.programs:
            self.programs[layout] = run_passes(self.passes.output, layout)
        return self.programs[layout]

    @cached_property
    def smallest(self) -> Program:
        return self.compile("min")

    @property
    def is_search_fast(self) -> bool:
        return len(self.default.lowered.training) <= MAX_FAST_SEARCH_GROUPS

    def compile_without_long_search(self, budget: int) -> Program:
        """As `compile`, but raises at once where a search would be slow or cannot succeed."""
        if self.default.arena_bytes > budget and (self.candidates.floor > budget or not self.is_search_fast):
            raise BudgetError(self.candidates.floor, budget)
        return self.compile(budget)

    def dump_ir(self, program: Program) -> str:
        """Returns the IR after each pass that led to `program`."""
        sections, previous = [], ""

        def add_section(name: str, ir: object) -> None:
            nonlocal previous
            text = format_ir(ir)
            sections.append(f"== {name} ==\n{'(unchanged)' if text == previous else text}")
            previous = text

        lowered = next(layout for layout in self.programs if self.programs[layout] is program).lowered
        modes = self.unit.list_batch_modes()
        mode = BatchMode.PER_SAMPLE if lowered.rows == 1 and len(modes) > 1 else modes[0]
        add_section("import_model", self.source)
        passes = self.passes.graph + self.passes.training + self.passes.calls
        run_passes(passes, self.source.replace(mode=mode), add_section)
        add_section("rematerialize", lowered)
        run_passes(self.passes.memory + self.passes.output, lowered, add_section)
        return "\n\n".join(sections)
