"""Decorators that register kernels, and the memory access contracts of entry points."""

import ast
from annotationlib import Format, get_annotations
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any, cast


@dataclass(frozen=True, eq=False)
class Contract:
    """The memory that one kernel call may access.

    `writes` and `reads` list each pointer with its extent in elements: `y[length, (count, stride), ...]` is `length`
    contiguous elements, repeated along each further dimension. A written pointer may also be read.
    """

    function: FunctionType
    writes: str
    reads: str
    overwrites: str  # inputs that may alias the first parameter exactly
    work: str  # an expression for the multiply-add count

    def __reduce__(self) -> tuple[object, ...]:
        """A contract is a singleton, so a pickle or a copy of a program refers to it by name."""
        return get_contract, (self.name,)

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def is_integer_training(self) -> bool:
        """Whether only programs with `precision="int8"` call it."""
        return self.function.__module__.startswith("micro.kernels.integer_")

    @cached_property
    def opcode(self) -> int:
        return list(ENTRY_POINTS).index(self.name)

    @cached_property
    def word_count(self) -> int:
        """The length of the kernel's row in the program table."""
        return 1 + len(self.parameters)

    @cached_property
    def header(self) -> int:
        """The first word of the row."""
        return self.opcode | self.word_count << 8

    @cached_property
    def parameters(self) -> dict[str, str]:
        """Maps each parameter name to its annotation string."""
        annotations = get_annotations(self.function, format=Format.STRING)
        return {name: type_name for name, type_name in annotations.items() if name != "return"}

    @cached_property
    def returns_status(self) -> bool:
        return bool(get_annotations(self.function, format=Format.STRING)["return"] != "None")

    @cached_property
    def written_parameters(self) -> frozenset[str]:
        return frozenset(parse_extents(self.writes))

    @cached_property
    def extents(self) -> dict[str, CodeType]:
        return parse_extents(self.writes) | parse_extents(self.reads)

    @cached_property
    def multiply_adds(self) -> CodeType:
        return compile(self.work, self.name, "eval")


def parse_extents(source: str) -> dict[str, CodeType]:
    subscripts = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Subscript))
    return {ast.unparse(node.value): compile(ast.Expression(node.slice), source, "eval") for node in subscripts}


ENTRY_POINTS: dict[str, Contract] = {}  # in opcode order
KERNELS: dict[FunctionType, str] = {}  # to "inline", "noinline" or "entry_point", in definition order


def get_contract(name: str) -> Contract:
    return ENTRY_POINTS[name]


def inline[F: Callable[..., Any]](function: F) -> F:
    """Registers a helper kernel that is inlined, so that its vectors stay in registers."""
    KERNELS[cast(FunctionType, function)] = "inline"
    return function


def noinline[F: Callable[..., Any]](function: F) -> F:
    """Registers a helper kernel that is not inlined in C, to save flash."""
    KERNELS[cast(FunctionType, function)] = "noinline"
    return function


def entry_point[F: Callable[..., Any]](
    writes: str = "", reads: str = "", overwrites: str = "", work: str = "0"
) -> Callable[[F], F]:
    """Registers a kernel that the program table can call. A status other than OK aborts the routine."""

    def register(function: F) -> F:
        kernel = cast(FunctionType, function)
        KERNELS[kernel] = "entry_point"
        ENTRY_POINTS[kernel.__name__] = Contract(kernel, writes, reads, overwrites, work)
        return function

    return register
