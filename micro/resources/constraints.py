"""Memory constraints (an arena budget, a board, or both), and the check of a plan against each board."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from micro.base.validation import parse_size, require_choice
from micro.compiler.driver import Compiler
from micro.hardware.boards import RUNTIMES, Board, find_board, load_boards
from micro.ir.program import Program
from micro.planner.budget import Budget, BudgetError
from micro.resources.footprint import estimate_board_footprint, estimate_footprint


def format_sizes(parts: dict[str, int]) -> str:
    return " + ".join(f"{name} {size:,}" for name, size in parts.items() if size)


@dataclass(frozen=True)
class MemoryConstraints:
    ram: Budget = None
    board: Board | None = None
    runtime: str = "c"

    @classmethod
    def from_options(cls, ram: Budget, board: Board | str | None, runtime: str) -> MemoryConstraints:
        require_choice("runtime", runtime, tuple(RUNTIMES))
        return cls(ram, board if board is None or isinstance(board, Board) else find_board(str(board)), runtime)

    @property
    def budget(self) -> int | None:
        return None if self.ram is None or self.ram == "min" else parse_size(self.ram)

    def get_arena_budget(self, program: Program) -> int | None:
        """Returns the largest arena size that leaves enough RAM for the rest of the program's footprint."""
        if not self.board:
            return self.budget
        overhead = estimate_footprint(program, self.board.arch, self.runtime).ram_bytes - program.arena_bytes
        limit = max(0, self.board.get_ram_bytes(self.runtime) - overhead)
        return limit if self.budget is None else min(limit, self.budget)

    def find_violation(self, program: Program) -> BudgetError | None:
        if self.budget is not None and program.arena_bytes > self.budget:
            return BudgetError(program.arena_bytes, self.budget)
        if not self.board:
            return None
        footprint = estimate_board_footprint(program, self.board, self.runtime)
        flash_location = "the board" if self.runtime == "c" else "its file system"
        for memory, parts, available, location in (
            ("RAM", footprint.ram, self.board.get_ram_bytes(self.runtime), "its largest block"),
            ("flash", footprint.flash, self.board.get_flash_bytes(self.runtime), flash_location),
        ):
            if (needed := sum(parts.values())) > available:
                subject = f"training on {self.board.label} in {RUNTIMES[self.runtime]}"
                requirement = f"{needed:,} bytes of {memory} ({format_sizes(parts)})"
                message = f"{subject} needs at least {requirement}, and {location} has {available:,}"
                return BudgetError(needed, available, message)
        return None

    def is_floor_within_budget(self, compiler: Compiler) -> bool:
        """Whether the lower bound on every plan's arena size is within the arena budget."""
        return compiler.candidates.floor <= (self.get_arena_budget(compiler.compile(None)) or 0)

    def compile_within_budget(self, compiler: Compiler, compile_for_limit: Callable[[int], Program]) -> Program:
        """Returns a program whose arena fits, or raises BudgetError."""
        if self.ram == "min":
            return compiler.smallest
        program = compiler.compile(None) if self.budget is None else compile_for_limit(self.budget)
        # Recomputation lengthens the table, which under MicroPython lowers the arena budget again.
        while (limit := self.get_arena_budget(program)) is not None and program.arena_bytes > limit:
            program = compile_for_limit(limit)
        return program

    def compile_program(self, compiler: Compiler) -> Program:
        """Compiles with the least recomputation that fits. A BudgetError has the sizes of the smallest arena."""
        try:
            program = self.compile_within_budget(compiler, compiler.compile)
        except BudgetError as error:
            if not self.board:
                raise error from None
            program = compiler.smallest
        if violation := self.find_violation(program):
            raise violation
        return program

    def try_compile(self, compiler: Compiler) -> Program | None:
        """Returns the result of `compile_program`, or None if that fails or needs a slow search."""
        program = self.try_fit_arena(compiler)
        return None if program is None or self.find_violation(program) else program

    def try_fit_arena(self, compiler: Compiler) -> Program | None:
        """As `try_compile`, but the program may exceed the flash."""
        try:
            if self.ram == "min" and not (self.is_floor_within_budget(compiler) and compiler.is_search_fast):
                return None
            return self.compile_within_budget(compiler, compiler.compile_without_long_search)
        except BudgetError:
            return None


class Outcome(StrEnum):
    FITS = "fits"
    REPLANNED = "fits with --board"  # this plan does not, but the one made for the board does
    UNDECIDED = "try --board"  # only a slow search could tell
    NO_RAM = "too little RAM"
    NO_FLASH = "too little flash"


@dataclass(frozen=True)
class BoardCheck:
    board: str
    title: str
    runtime: str
    outcome: Outcome
    fits: bool  # without replanning
    ram_needed: int
    ram_available: int
    flash_needed: int
    flash_available: int
    ram: dict[str, int]  # the components of ram_needed
    flash: dict[str, int]


def check_board(compiler: Compiler, program: Program, board: Board, runtime: str) -> BoardCheck:
    constraints, ram_bytes = MemoryConstraints(None, board, runtime), board.get_ram_bytes(runtime)
    footprint = estimate_board_footprint(program, board, runtime)
    if not constraints.find_violation(program):
        outcome = Outcome.FITS
    elif replanned := constraints.try_fit_arena(compiler):
        outcome = Outcome.NO_FLASH if constraints.find_violation(replanned) else Outcome.REPLANNED
        footprint = estimate_board_footprint(replanned, board, runtime)
    elif footprint.ram_bytes <= ram_bytes:
        outcome = Outcome.NO_FLASH
    elif not compiler.is_search_fast and constraints.is_floor_within_budget(compiler):
        outcome = Outcome.UNDECIDED
    else:
        outcome = Outcome.NO_RAM
    return BoardCheck(
        board=board.name,
        title=board.label,
        runtime=runtime,
        outcome=outcome,
        fits=outcome == Outcome.FITS,
        ram_needed=footprint.ram_bytes,
        ram_available=ram_bytes,
        flash_needed=footprint.flash_bytes,
        flash_available=board.get_flash_bytes(runtime),
        ram=footprint.ram,
        flash=footprint.flash,
    )


def check_boards(compiler: Compiler, program: Program, selected: Board | None) -> Iterator[BoardCheck]:
    """`selected` comes first, and replaces a known board of the same name."""
    first = {selected.name: selected} if selected else {}
    for board in (first | load_boards() | first).values():
        yield from (check_board(compiler, program, board, runtime) for runtime in board.runtimes)
