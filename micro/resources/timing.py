"""Estimates the time of a training step on a board, without compiling or emulating anything.

A call's instructions are a linear function of its sizes. tools/fit_instruction_counts.py fits the coefficients to the
emulator, for each kernel and core.
"""

import math
import tomllib
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from micro.compiler.assembly import ROUTINES
from micro.hardware.architectures import ARCHITECTURES
from micro.hardware.boards import Board
from micro.ir.calls import WORD, BufferKind, Call, Pointer, Segment, count_table_bytes
from micro.ir.program import Program
from micro.kernels.contracts import Contract
from micro.kernels.interpreter import Routine
from micro.kernels.optimizers import ACCUMULATE_GRADIENT, Optimizer
from micro.kernels.state import CounterIndex, StateIndex

COEFFICIENTS_PATH = Path(__file__).with_suffix(".toml")
SUBSTITUTE_ARCHITECTURE = "armv7emsp"  # for Xtensa, which has an FPU too and cannot be emulated
LOOP_KEY = "loop_word"  # instructions to build one word of a loop's row
TILE_SIZE = 4  # lanes, and rows, of a tile in C
VECTOR_PARAMETERS = ("channels", "outputs", "row_length", "contiguous_length")
REDUCTION_PARAMETERS = ("depth", "inputs", "row_length")

type Scalars = tuple[float | None, ...]  # a call's arguments, with None for each pointer


@dataclass(frozen=True)
class TimeEstimate:
    core: str  # whose instructions were counted
    instructions_per_sample: int  # with its share of the update
    instructions_per_step: int
    cycles_per_instruction: float
    mhz: int | None
    milliseconds_per_step: float | None  # None if the board has no `mhz`


@cache
def load_coefficients() -> dict[str, Any]:
    return tomllib.loads(COEFFICIENTS_PATH.read_text())


def count_elements(contract: Contract, parameter: str, arguments: dict[str, Any]) -> int:
    names = {"StateIndex": StateIndex, "CounterIndex": CounterIndex}
    extent = eval(contract.extents[parameter], names, arguments)
    length, *dims = extent if isinstance(extent, tuple) else (extent,)
    return int(length * math.prod(count for count, _ in dims))


def round_to_tile(length: int) -> int:
    return length + -length % TILE_SIZE


def compute_features(contract: Contract, scalars: Scalars, reads_sample: bool) -> dict[str, float]:
    """The sizes that a call's instructions depend on. Unlike the result of a ReLU, a sample has no zeros to skip."""
    arguments: dict[str, Any] = dict(zip(contract.parameters, scalars))
    padded = arguments | {name: round_to_tile(arguments[name]) for name in VECTOR_PARAMETERS if name in arguments}
    is_int8 = contract.name.endswith("_int8")  # The frozen prefix's kernels neither pad rows nor skip zeros.
    position_count = max(1, arguments.get("height", 1) * arguments.get("width", 1))
    row_padding = round_to_tile(position_count) / position_count if "height" in arguments and not is_int8 else 1
    work, padded_work = (eval(contract.multiply_adds, {}, each) for each in (arguments, padded))
    reduction_length = max(1, next((padded[name] for name in REDUCTION_PARAMETERS if name in padded), 1))
    counts = [count_elements(contract, name, padded) for name in contract.parameters if name in contract.extents]
    result_count = counts[0] if counts else 0
    optimizer = arguments.get("optimizer", ACCUMULATE_GRADIENT)
    return {
        "call": 1,
        "work": work * row_padding,
        "tile_work": padded_work * row_padding,
        "sample_work": work * (reads_sample and not is_int8),
        "taps": padded_work * row_padding / reduction_length,
        "results": result_count * row_padding,
        "outputs": arguments.get("y_size", 0),
        "depthwise_work": work * arguments.get("is_depthwise", 0),
        "elements": 0 if work else max(counts, default=0),
        "updates": result_count * (optimizer != ACCUMULATE_GRADIENT),
        "momentum_updates": result_count * (optimizer == Optimizer.MOMENTUM),
        "adam_updates": result_count * (optimizer in (Optimizer.ADAM, Optimizer.ADAMW)),
    }


def get_signature(call: Call) -> tuple[Contract, Scalars, bool]:
    """Returns the arguments of `compute_features`."""
    kinds = [argument.buffer.kind for argument in call.arguments if type(argument) is Pointer]
    scalars = tuple([None if isinstance(argument, Pointer) else argument for argument in call.arguments])
    return call.contract, scalars, BufferKind.SAMPLE in kinds


def get_kernel_key(contract: Contract, half: bool) -> str:
    return f"{contract.name}-float16" if half and "ActivationPtr" in contract.parameters.values() else contract.name


def list_feed_calls(program: Program, completes_batch: bool) -> list[Call]:
    segments = (*(Segment.ROWS,) * bool(program.input_rows), *ROUTINES[Routine.FEED])
    segments = segments if completes_batch else segments[: segments.index(Segment.AWAIT_FULL) + 1]
    return [call for segment in segments for call in program.calls[slice(*program.plan.segments[segment])]]


def count_loop_words(program: Program, calls: list[Call]) -> float:
    """Approximately: of the words of `calls`, the share by which loops have shortened the table.

    Row loops copy their rows unchanged, which costs little, so a streamed prefix is left out.
    """
    if not program.has_loops:
        return 0
    prefix_length = program.plan.segments[Segment.SAMPLE][1] if program.has_row_loops else 0
    table_bytes = WORD * int(program.table[Routine.FEED] - Routine.COUNT)
    share = max(0, 1 - table_bytes / count_table_bytes(program.calls[prefix_length:]))
    return share * count_table_bytes(calls[prefix_length:]) / WORD


def estimate_instructions(program: Program, arch: str) -> int:
    """For one step: a full batch and its update."""
    coefficients, total = load_coefficients()[arch], 0.0
    for completes_batch, sample_count in ((False, program.info.batch_size - 1), (True, 1)):
        calls = list_feed_calls(program, completes_batch) if sample_count else []
        total += sample_count * coefficients[LOOP_KEY] * count_loop_words(program, calls)
        for (contract, scalars, reads_sample), call_count in Counter(map(get_signature, calls)).items():
            keys = get_kernel_key(contract, program.half), contract.name, "default"
            weights = next(coefficients[key] for key in keys if key in coefficients)
            features = compute_features(contract, scalars, reads_sample)
            total += sample_count * call_count * sum(weight * features[name] for name, weight in weights.items())
    return round(total)


def format_milliseconds(milliseconds: float) -> str:
    return f"{milliseconds:,.0f}" if milliseconds >= 10 else f"{milliseconds:.2g}"


def estimate_step_time(program: Program, board: Board) -> TimeEstimate | None:
    """Returns None if the board has no `arch`, since cores differ by a factor of 50."""
    if board.arch is None:
        return None
    architecture = ARCHITECTURES[board.arch if ARCHITECTURES[board.arch].unicorn_cpu else SUBSTITUTE_ARCHITECTURE]
    instructions, cycles = estimate_instructions(program, architecture.name), architecture.cycles_per_instruction
    return TimeEstimate(
        core=architecture.core,
        instructions_per_sample=round(instructions / program.info.batch_size),
        instructions_per_step=instructions,
        cycles_per_instruction=cycles,
        mhz=board.mhz,
        milliseconds_per_step=instructions * cycles / board.mhz / 1000 if board.mhz else None,
    )
