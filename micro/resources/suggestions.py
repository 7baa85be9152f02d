"""Suggests settings for a model that does not fit, ranked by how little they change the result."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

from micro.base.errors import MicroError
from micro.compiler.driver import Compiler
from micro.compiler.layers import Layer, find_layers, name_layers, select_layers
from micro.compiler.untrained import find_output_layers, find_untrained_layers
from micro.graph.training import TrainingInfo
from micro.graph.update_scheme import BIAS
from micro.hardware.boards import load_boards
from micro.ir.calls import WORD
from micro.ir.program import Plan, Program
from micro.planner.budget import BudgetError
from micro.resources.constraints import MemoryConstraints
from micro.resources.timing import estimate_step_time, format_milliseconds

MAX_CHANGES = 5  # of those that change the result
MAX_PREFERRED_CHANGES = 3  # of int8 and update schemes, which come before those
MAX_SCHEME_LAYERS = 6
MAX_SLOW_CHANGES = 2  # in all, for a model that takes about a second to plan
C_RUNTIME_EFFECT = "in C, not MicroPython"


@dataclass(frozen=True)
class Suggestion:
    flags: str  # to add to the command
    arena_bytes: int
    effect: str
    same_result: bool
    info: TrainingInfo  # for `set_train_info`
    constraints: MemoryConstraints  # for `prepare`
    input_rows: int | None = None  # for `prepare`


class NoRoom(BudgetError):
    """A BudgetError with suggestions. The message lists one on each line."""

    def __init__(self, error: BudgetError, suggestions: list[Suggestion]) -> None:
        self.reason, self.suggestions = str(error), suggestions
        super().__init__(error.needed, error.available, "\n".join([self.reason, *format_suggestions(suggestions)]))


def format_suggestions(suggestions: list[Suggestion]) -> Iterator[str]:
    width = max((len(f"{suggestion.arena_bytes:,}") for suggestion in suggestions), default=0)
    if suggestions:
        yield "These would fit, best first. Add the flags to the command:"
    for rank, item in enumerate(suggestions, 1):
        yield f"  {rank}. arena {item.arena_bytes:>{width},} bytes: {item.flags}  ({item.effect})"
    if all(suggestion.same_result for suggestion in suggestions):
        yield "No training setting was found that fits in this much memory."


def compile_with_suggestions(compiler: Compiler, constraints: MemoryConstraints) -> Program:
    try:
        return constraints.compile_program(compiler)
    except BudgetError as error:
        settings = suggest_settings(compiler, constraints) or suggest_settings_in_c(compiler, constraints)
        suggestions = [*suggest_constraints(compiler, constraints, error), *settings]
        rows = compiler.options.input_rows
        suggestions = [replace(item, input_rows=item.input_rows or rows) for item in suggestions]
        raise NoRoom(error, sorted(suggestions, key=lambda item: not item.same_result)) from None


def suggest_constraints(compiler: Compiler, constraints: MemoryConstraints, error: BudgetError) -> Iterator[Suggestion]:
    """Suggests larger memory constraints for the same training info."""

    def find_first_fit(choices: dict[str, MemoryConstraints], effect: str) -> Iterator[Suggestion]:
        for flags, other in choices.items():
            if program := other.try_compile(compiler):
                yield Suggestion(flags, program.arena_bytes, f"same result; {effect}", True, compiler.info, other)
                return

    if not constraints.board:
        size, effect = error.needed, "same result; the smallest budget that fits"
        yield Suggestion(f"--ram {size}", size, effect, True, compiler.info, replace(constraints, ram=size))
        return
    if constraints.budget is not None:
        size = compiler.smallest.arena_bytes
        yield from find_first_fit({f"--ram {size}": replace(constraints, ram=size)}, "the smallest budget that fits")
    if constraints.runtime != "c":
        yield from find_first_fit({"--to c": replace(constraints, runtime="c")}, C_RUNTIME_EFFECT)
    boards = sorted(load_boards().values(), key=lambda board: board.get_ram_bytes(constraints.runtime))
    choices = {f"--board {board.name}": replace(constraints, board=board) for board in boards}
    yield from find_first_fit(choices, "the smallest known board that fits")


class Change(NamedTuple):
    flags: str
    effect: str
    fields: tuple[tuple[str, Any], ...]  # of TrainingInfo


Changes = tuple[Change, ...]
Pairs = Iterable[tuple[list[Change], list[Change]]]  # what a sequence's items share, and what each adds one of
INPUT_ROWS = Change("--input-rows 1", "the firmware pushes each sample by rows", ())


def make_change(flags: str, effect: str, **fields: Any) -> Change:
    return Change(flags, effect, tuple(fields.items()))


def apply_changes(changes: Changes, info: TrainingInfo) -> TrainingInfo:
    fields = dict(field for change in changes for field in change.fields)
    if "update_scheme" in fields:  # A Change holds it as pairs, which are hashable.
        fields["update_scheme"] = dict(fields["update_scheme"])
    return replace(info, **fields)


def list_scheme_changes(compiler: Compiler) -> list[Change]:
    """Returns schemes that need no data, the largest first: the last layer, and a part of each layer before it."""
    layers, changes = compiler.compile(None).plan.layers, []
    *hidden, last = [position for position, layer in enumerate(layers) if layer.trainable][-MAX_SCHEME_LAYERS:]
    if not hidden or compiler.info.update_scheme or compiler.info.biases_only:
        return []
    for count, share in ((len(hidden), 0.5), *((count, 0.25) for count in range(len(hidden), 0, -1)), (1, BIAS)):
        scheme = (*((position, share) for position in hidden[-count:]), (last, 1))
        flags = "--update-scheme " + ",".join(f"{position}:{value}" for position, value in scheme)
        part = "the bias" if share == BIAS else f"{share:.0%}"
        effect = f"trains the last layer and {part} of {count} more; fit can search with --update-scheme auto"
        changes.append(make_change(flags, effect, update_scheme=scheme, trainable_ops=None))
    return changes


def list_change_sequences(compiler: Compiler) -> tuple[list[list[Changes]], list[list[Changes]]]:
    """Returns the preferred sequences of changes, and the others. Sequences and items are in order of rising effect."""
    info, layers = compiler.info, compiler.compile(None).plan.layers
    float16 = make_change("--mixed-precision", "float16 rounding", precision="mixed_float16")
    half = [float16] if info.precision == "float32" else []
    sizes = [info.batch_size >> halvings for halvings in range(1, info.batch_size.bit_length())]
    batches = [make_change(f"--batch-size {size}", "smaller batches", batch_size=size) for size in sizes]
    plain = replace(info.optimizer, name="sgd", momentum=0.0)
    sgd_flags = "--momentum 0" if info.optimizer.momentum else "--optimizer sgd"
    sgd_change = make_change(sgd_flags, "plain SGD, which needs its own rate", optimizer=plain)
    sgd = [sgd_change] if plain != info.optimizer else []
    counts = [info.store * sixteenths // 16 for sixteenths in range(15, -1, -1) if info.store]
    stores = [make_change(f"--store {n}", "fewer stored samples", store=n) for n in dict.fromkeys(counts)]
    first_trained = next(position for position, layer in enumerate(layers) if layer.trainable)
    last_layers = [
        make_change(f"--train-last {n}", f"trains {n} of {len(layers)} layers", train_last=n, trainable_ops=None)
        for n in range(len(layers) - first_trained - 1, 0, -1)
        if not info.update_scheme  # `train_last` would restrict a given scheme, but replace the model's.
    ]
    biases = [make_change("--biases-only", "trains only biases", biases_only=True)] * (not info.biases_only)
    reduced = sgd + batches[-1:]
    minimal = reduced + half + stores[-1:]
    effect = "integer arithmetic and an int8 model, usually within a point of float's accuracy"
    effect += "; in place of --mixed-precision" * (info.precision == "mixed_float16")
    int8 = [make_change("--precision int8", effect, precision="int8")] * (info.precision != "int8")
    narrow = make_change("--master-weight-bits 8", "coarser weight updates", master_weight_bits=8)
    schemes, rows = list_scheme_changes(compiler), [INPUT_ROWS] * (compiler.options.input_rows is None)
    preferred: Pairs = (
        ([], rows * bool(compiler.unit.prefix_length)),
        ([], int8),
        (int8, rows * bool(compiler.unit.prefix_length)),
        (int8, [narrow] * (info.master_weight_bits > 8)),
        ([], schemes),
        (int8, schemes),
        (int8 + sgd, (batches or sgd) * bool(int8)),
        (int8 + reduced, schemes),
        (int8 + reduced, last_layers * bool(int8)),
    )
    others: Pairs = (
        ([], stores),
        ([], half),
        ([], batches),
        ([], sgd),
        (half, batches),
        (sgd, batches),
        ([], last_layers),
        (sgd + half, batches or sgd),
        (reduced, last_layers),
        ([], biases),
        (reduced, biases),
        (minimal, last_layers or minimal),
        (minimal, biases),
        (minimal + biases, last_layers),
    )
    return expand_sequences(preferred), expand_sequences(others)


def expand_sequences(pairs: Pairs) -> list[list[Changes]]:
    return [[tuple(dict.fromkeys([*fixed, last])) for last in varied] for fixed, varied in pairs if varied]


def compute_min_bytes(plan: Plan, info: TrainingInfo) -> int:
    """A lower bound on the bytes of weights and optimizer state under `info`, to prune candidates."""
    if info.biases_only or info.update_scheme:
        return 0
    if info.precision == "int8":
        return sum(layer.trainable for layer in plan.layers[-(info.train_last or 0) :])
    variables = 0 if info.optimizer.name == "sgd" else plan.optimizer_bytes // plan.parameter_bytes
    return sum(layer.trainable for layer in plan.layers[-(info.train_last or 0) :]) * WORD * (1 + variables)


class FreezeAnalysis:
    """Finds the trainable, randomly initialized layers that a change would freeze."""

    def __init__(self, compiler: Compiler) -> None:
        network = name_layers(compiler.source)
        self.info, self.layers = compiler.info, find_layers(network)
        self.untrained = find_untrained_layers(network, self.layers) & set(select_layers(self.layers, self.info))
        self.output_layers = find_output_layers(network, self.layers)

    def find_frozen_untrained_layers(self, changes: Changes) -> set[Layer]:
        info = apply_changes(changes, self.info)
        frozen = set(self.layers[: -info.train_last] if info.train_last else ())
        if info.update_scheme != self.info.update_scheme and isinstance(scheme := info.update_scheme, dict):
            frozen.update(layer for index, layer in enumerate(self.layers) if scheme.get(index, BIAS) == BIAS)
        return self.untrained & frozen

    def can_learn(self, changes: Changes) -> bool:
        """A layer can learn from random features. Biases alone cannot, nor can a frozen random output layer."""
        if self.untrained and apply_changes(changes, self.info).biases_only and not self.info.biases_only:
            return False
        return not self.find_frozen_untrained_layers(changes) & self.output_layers

    def describe_effect(self, changes: Changes) -> str:
        count = len(self.find_frozen_untrained_layers(changes))
        warnings = [f"leaves {count} untrained {'layer' if count == 1 else 'layers'} random"] if count else []
        return "; ".join([*(change.effect for change in changes), *warnings])


def describe_time(program: Program, constraints: MemoryConstraints) -> str:
    estimate = estimate_step_time(program, constraints.board) if constraints.board else None
    if not (estimate and estimate.milliseconds_per_step):
        return ""
    return f"; about {format_milliseconds(estimate.milliseconds_per_step / program.info.batch_size)} ms per sample"


def suggest_settings(compiler: Compiler, constraints: MemoryConstraints) -> list[Suggestion]:
    """Binary-searches each sequence for the first changes that fit. Skips supersets of changes already found."""

    @cache
    def try_changes(changes: Changes) -> Suggestion | None:
        info, rows = apply_changes(changes, compiler.info), 1 if INPUT_ROWS in changes else compiler.options.input_rows
        try:
            program = constraints.try_compile(
                Compiler(compiler.network, info, replace(compiler.options, input_rows=rows))
            )
        except MicroError:  # as when it leaves nothing to train, or a layer has no integer form
            return None
        if not program:
            return None
        flags, is_same = " ".join(change.flags for change in changes), changes == (INPUT_ROWS,)
        effect = "same result; " * is_same + freezing.describe_effect(changes) + describe_time(program, constraints)
        return Suggestion(flags, program.arena_bytes, effect, is_same, info, constraints, rows)

    def is_new(changes: Changes) -> bool:
        return not any(set(changes) >= set(subset) for subset in fitting)

    def is_viable(changes: Changes) -> bool:
        min_bytes = compute_min_bytes(default.plan, apply_changes(changes, compiler.info))
        return min_bytes <= limit and freezing.can_learn(changes)

    fitting: list[Changes] = []
    default, freezing = compiler.compile(None), FreezeAnalysis(compiler)
    limit = constraints.board.get_ram_bytes(constraints.runtime) if constraints.board else constraints.budget or 0
    counts = (MAX_PREFERRED_CHANGES, MAX_CHANGES) if compiler.is_search_fast else (1, MAX_SLOW_CHANGES)
    for sequences, total in zip(list_change_sequences(compiler), counts):
        total += len(fitting) * compiler.is_search_fast
        for sequence in sequences:
            steps = list(filter(is_viable, takewhile(is_new, sequence)))
            if steps and try_changes(steps[-1]):
                fitting.append(steps[bisect_left(steps, True, hi=len(steps) - 1, key=lambda s: bool(try_changes(s)))])
            if len(fitting) == total:
                break
    minimal = (changes for changes in fitting if not any(set(changes) > set(subset) for subset in fitting))
    return [suggestion for changes in minimal if (suggestion := try_changes(changes))]


def suggest_settings_in_c(compiler: Compiler, constraints: MemoryConstraints) -> list[Suggestion]:
    """FreezeAnalysis gains less under MicroPython, where frozen weights take RAM too."""
    in_c = replace(constraints, runtime="c")
    if not constraints.board or constraints == in_c or in_c.try_compile(compiler):
        return []
    fitting = suggest_settings(compiler, in_c)
    return [
        replace(item, flags=f"--to c {item.flags}", effect=f"{C_RUNTIME_EFFECT}; {item.effect}") for item in fitting
    ]
