"""A report's tables and sentences, shared by the text and HTML renderers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from micro.hardware.boards import RUNTIMES
from micro.ir.calls import BufferKind
from micro.ir.program import Placement
from micro.report.summary import Report
from micro.resources.constraints import BoardCheck, format_sizes
from micro.resources.timing import format_milliseconds

Cell = str | int
MAX_LISTED_BUFFERS = 8


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""

    @property
    def is_numeric(self) -> list[bool]:
        """For each column."""
        return [any(isinstance(cell, int) or cell.endswith("%") for cell in column) for column in zip(*self.rows)]


def escape_controls(text: str) -> str:
    """Replaces unprintable characters with escape sequences."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_cell(cell: Cell) -> str:
    return escape_controls(cell) if isinstance(cell, str) else f"{cell:,}" if cell else "-"


def format_settings(report: Report) -> str:
    info, plan = report.program.info, report.program.plan
    in_int8 = sum(layer.runs_in_int8 and layer.frozen_parameters > 0 for layer in report.layers)
    parts = [
        " + ".join(dict.fromkeys(loss.name for loss in info.get_losses(1))),
        info.optimizer.name + " with momentum" * bool(info.optimizer.momentum),
        f"batch {info.batch_size}",
        "mixed precision" * report.program.half,
        f"int8 with {info.master_weight_bits}-bit master weights" * (info.precision == "int8"),
        f"room for {info.store:,} samples" * bool(info.store),
        f"{sum(layer.trainable > 0 for layer in plan.layers)} of {len(plan.layers)} layers train",
        "by an update scheme" * bool(info.update_scheme),
        f"{in_int8} frozen in int8" * bool(in_int8),
    ]
    return ", ".join(filter(None, parts))


def format_work(report: Report) -> str:
    plan = report.program.plan
    extras = {"recompute": plan.recomputed_multiply_adds, "check for float16 overflow": report.checking_multiply_adds}
    parts = [f"{count:,} ({count / plan.multiply_adds:.0%}) {purpose}" for purpose, count in extras.items() if count]
    return f"of which {' and '.join(parts)}" if parts else "none of them recomputed"


def list_time_rows(report: Report) -> Iterator[tuple[Cell, ...]]:
    if estimate := report.time_estimate:
        step = f"per step of batch {report.program.info.batch_size}, estimated for a {estimate.core}"
        step += " with native kernels" * (report.constraints.runtime != "c")
        if (milliseconds := estimate.milliseconds_per_step) is None:
            yield "time", estimate.instructions_per_step, "instructions", f"{step}; the board has no mhz"
        else:
            yield "time", format_milliseconds(milliseconds), "ms", f"{step} at {estimate.mhz} MHz"


def tabulate_totals(report: Report) -> Table:
    plan = report.program.plan
    arena = {"weights": plan.parameter_bytes, "optimizer": plan.optimizer_bytes, "working": plan.working_bytes}
    flash = {"initial weights": plan.parameter_bytes, "frozen": plan.constant_bytes, "table": plan.table_bytes}
    gap = plan.arena_bytes - plan.lower_bound_bytes
    comparison = f"the arena is {gap:,} more" if gap else "the arena meets it"
    rows = [
        ("arena", plan.arena_bytes, "bytes", format_sizes(arena)),
        ("lower bound", plan.lower_bound_bytes, "bytes", f"live at the peak; {comparison}"),
        ("flash", plan.flash_bytes, "bytes", f"{format_sizes(flash)}, before code"),
        ("work", plan.multiply_adds, "multiply-adds", f"per sample, {format_work(report)}"),
    ]
    return Table("", (), [*rows, *list_time_rows(report)])


def tabulate_kinds(report: Report) -> Table:
    arena_bytes = report.program.arena_bytes
    rows = [(label, size, f"{size / arena_bytes:.1%}") for label, size in report.peak_bytes_by_kind.items()]
    return Table("Bytes by kind, at the peak", ("kind", "bytes", "share"), rows)


def tabulate_layers(report: Report) -> Table:
    rows = []
    for layer in report.layers:
        position = "" if layer.position is None else str(layer.position)
        operator = layer.operator.removeprefix("UNIDIRECTIONAL_SEQUENCE_")
        parameter_count = layer.trainable_parameters + layer.frozen_parameters
        sizes = layer.parameter_bytes, layer.optimizer_bytes, layer.working_bytes, layer.constant_bytes
        rows.append((position, layer.name, operator, layer.state, parameter_count, *sizes))
    headers = ("#", "layer", "operator", "state", "parameters", "weights", "optimizer", "working", "constants")
    note = "Working bytes are those live at the peak. Constants are in flash. --freeze takes indices or names."
    return Table("Bytes by layer", headers, rows, note)


def format_buffer_name(buffer: Placement) -> str:
    if not buffer.also_holds:
        return buffer.name
    *others, last = buffer.also_holds
    return f"{buffer.name}; later {last}" + f" and {len(others)} more" * bool(others)


def tabulate_largest(report: Report) -> Table:
    sizes: dict[str, list[int]] = {}
    for buffer in report.peak_buffers:
        if buffer.kind not in (BufferKind.WEIGHTS, BufferKind.OPTIMIZER):
            sizes.setdefault(buffer.name, []).append(buffer.size)
    ranked = sorted(sizes.items(), key=lambda item: -sum(item[1]))[:MAX_LISTED_BUFFERS]
    rows = [(name + f" ({len(group)} buffers)" * (len(group) > 1), sum(group)) for name, group in ranked]
    note = f"The peak comes at call {report.peak_time:,} ({report.get_phase(report.peak_time)})."
    return Table("Largest working buffers at the peak", ("buffer", "bytes"), rows, note)


def tabulate_buffers(report: Report) -> Table:
    buffers = report.program.plan.buffers
    rows = [(format_buffer_name(b), f"0x{b.offset:06x}", b.size, f"{b.first} to {b.last}") for b in buffers]
    return Table("Every buffer", ("buffer", "offset", "bytes", "live during calls"), rows)


def tabulate_savings(report: Report) -> Table:
    rows = [(saving.name, saving.bytes, saving.how) for saving in report.savings]
    note = "Each is the growth of the arena without that optimization. They overlap, so they do not add up."
    if report.compiler.default.is_long_recurrence:
        note += " For a recurrence this long, the savings that take another plan to measure are left out."
    return Table("What each saving gained", ("saving", "bytes", "how"), rows, note)


def tabulate_trade_offs(report: Report) -> Table:
    minimum = min(report.trade_offs.values())
    rows = [(size, count, f"+{count / max(1, minimum) - 1:.1%}") for size, count in report.trade_offs.items()]
    note = "Every budget trains to the same bits."
    return Table("RAM against recomputation", ("RAM budget", "multiply-adds per sample", "added"), rows, note)


def group_by_board(report: Report) -> dict[str, dict[str, BoardCheck]]:
    grouped: dict[str, dict[str, BoardCheck]] = {}
    for check in report.board_checks:
        grouped.setdefault(check.board, {})[check.runtime] = check
    return grouped


BOARDS_NOTE = (
    "RAM is the arena and the stack, and in MicroPython also code, table and frozen weights, against the largest"
    " block. MicroPython's flash is its file system, with the package and two checkpoints. Figures are for this"
    " plan, or for the board's own where that fits. The rest of your firmware needs memory too."
)


def tabulate_boards(report: Report) -> Table:
    rows = []
    for name, checks in group_by_board(report).items():
        row: list[Cell] = [name]
        for check in checks.values():
            row += [check.outcome, check.ram_needed, check.ram_available]
        row += ["heap not given", 0, 0] * (len(RUNTIMES) - len(checks))
        rows.append([*row, f"{max(c.flash_needed / c.flash_available for c in checks.values()):.0%}"])
    headers = ("board", "C", "needs", "of", "MicroPython", "needs", "of", "flash")
    return Table("Boards", headers, rows, BOARDS_NOTE)


def format_conclusion(report: Report) -> str:
    """States whether the plan fits the requested board or budget, if there is one."""
    if report.error:
        return f"Does not fit: {report.error.reason}."
    if check := report.selected_board_check:
        return (
            f"Fits {check.title} in {RUNTIMES[check.runtime]}: {check.ram_needed:,} of {check.ram_available:,}"
            f" bytes of RAM ({format_sizes(check.ram)}), and {check.flash_needed:,} of {check.flash_available:,}"
            f" bytes of flash. That leaves {check.ram_available - check.ram_needed:,} bytes of this block for the"
            " rest of the firmware."
        )
    if (budget := report.constraints.budget) is not None:
        return f"Fits the budget of {budget:,} bytes, with {budget - report.program.arena_bytes:,} to spare."
    return ""
