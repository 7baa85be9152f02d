"""`plan_training`, `export_c`, `export_micropython` and `emulate_training`: the deployment commands."""

import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from micro.base.errors import require
from micro.base.files import PathLike, write_file
from micro.hardware.architectures import ARCHITECTURES, EMULATED_ARCHITECTURES
from micro.hardware.boards import Board, find_board
from micro.ir.program import Program
from micro.report.summary import Report
from micro.runtime.samples import Samples
from micro.session import Session
from micro.workflows.options import parse_options
from micro.workflows.task import (
    ModelSource,
    describe_trainable_layers,
    get_model_path,
    load_model,
    load_task,
    open_session,
    prepare_task,
)

logger = logging.getLogger(__name__)

DEFAULT_MHZ = 64


@dataclass(frozen=True)
class Export:
    name: str
    paths: list[Path]
    program: Program
    arch: str | None = None


def plan_training(model: ModelSource, *, to: str = "c", html: PathLike | None = None, **options: Any) -> Report:
    """The `plan` command. If the training does not fit, the report's `error` has the reason."""
    training, _ = parse_options(options)
    path = get_model_path(model)
    require(not html or Path(html).resolve() != path.resolve(), "`html` would overwrite the model")
    report = open_session(model, training).report(training.ram, runtime=to, **training.planning)
    report = replace(report, name=path.name)
    if html:
        from micro.report.html import render_html  # matplotlib takes longer to import than a plan takes to make

        write_file(html, render_html(report))
        logger.info(f"Wrote {html}")
    return report


def export_c(
    model: ModelSource | Session, output_directory: PathLike, name: str | None = None, **options: Any
) -> Export:
    """The `export --to c` command. A prepared session is exported with its current weights, and takes no options."""
    from micro.export import folder

    session, name = prepare_export(model, name, "c", options)
    return Export(name, folder.export_c(session, output_directory, name), session.program)


def export_micropython(
    model: ModelSource | Session,
    output_directory: PathLike,
    name: str | None = None,
    arch: str | None = None,
    **options: Any,
) -> Export:
    """The `export --to micropython` command. With no `arch` and no `board`, the kernels are plain Python."""
    from micro.export import folder

    session, name = prepare_export(model, name, "micropython", options)
    board = resolve_board(options.get("board"))
    arch = arch or (board.arch if board else None)
    return Export(name, folder.export_micropython(session, output_directory, name, arch), session.program, arch)


def resolve_board(board: Board | str | None) -> Board | None:
    return find_board(board) if isinstance(board, str) else board


def prepare_export(
    model: ModelSource | Session, name: str | None, runtime: str, options: dict[str, Any]
) -> tuple[Session, str]:
    from micro.export.bundle import derive_export_name

    name = derive_export_name(get_model_path(model).stem) if name is None else name
    if isinstance(model, Session):
        require(not options, f"a prepared session has its settings already, so it takes no {', '.join(options)}")
        return model, name
    training, data_options = parse_options(options)
    session = open_session(model, training, data_options.class_names)
    session.prepare(training.ram, runtime=runtime, **training.planning)
    logger.info(f"The trainer trains {describe_trainable_layers(session, training)}")
    if (schedule := session.program.info.optimizer.schedule) and schedule.decay_steps and not schedule.final:
        message = f"The schedule ends after {schedule.warmup_steps + schedule.decay_steps:,} steps"
        logger.info(f"{message}. set_learning_rate resumes learning, and `decay_to` keeps a rate")
    return session, name


def emulate_training(
    model: ModelSource,
    data: PathLike,
    *,
    steps: int = 10,
    arch: str | None = None,
    mhz: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """The `emulate` command. Returns what it prints as JSON."""
    from micro.backends.c.toolchain import require_extra
    from micro.export import emulator
    from micro.export.bundle import ExportBundle

    require_extra("emulate", "unicorn", "ziglang", "elftools")
    training, data_options = parse_options(options)
    board = resolve_board(training.board)
    arch, mhz = arch or (board and board.arch) or "armv7emsp", mhz or (board and board.mhz) or DEFAULT_MHZ
    choices = ", ".join(EMULATED_ARCHITECTURES)
    require(arch in EMULATED_ARCHITECTURES, f"{arch!r} cannot be emulated: set `arch` to one of {choices}")
    require(steps > 0 and mhz > 0, f"`steps` and `mhz` must be positive, not {steps} and {mhz}")
    task, architecture = load_task(load_model(model, training), data, training, data_options), ARCHITECTURES[arch]
    session = task.session
    prepare_task(task, training)
    subset = task.train.select_rows(np.arange(min(len(task.train), steps * session.program.info.batch_size)))
    samples = Samples(session.program, subset.x, subset.y)
    logger.info(f"Compiling for {architecture.core}, and training {steps:,} steps on it")
    trainer = emulator.EmulatedTrainer(ExportBundle(session), architecture)
    result = emulator.run_emulation(trainer, samples.x.get_rows(), samples.y.get_rows(), steps)
    cycles_per_sample = result.instructions_per_sample * architecture.cycles_per_instruction
    return {
        **asdict(result),
        "arena_bytes": session.plan.arena_bytes,
        "flash_bytes": session.plan.flash_bytes,
        "core": architecture.core,
        "mhz": mhz,
        "cycles_per_instruction": architecture.cycles_per_instruction,
        "estimated_milliseconds_per_sample": cycles_per_sample / mhz / 1000,
    }
