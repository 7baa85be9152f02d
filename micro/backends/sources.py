"""Loads the inputs of code generation: the kernels' syntax trees and the templates."""

import ast
from collections.abc import Iterable
from functools import cache
from importlib import resources
from pathlib import Path
from string import Template
from types import FunctionType

from micro.base.errors import MicroError
from micro.kernels import interpreter, primitives
from micro.kernels.contracts import ENTRY_POINTS, KERNELS, Contract


class SubsetError(MicroError):
    """A kernel uses a construct outside the portable subset."""

    def __init__(self, function: FunctionType, node: ast.stmt | ast.expr | ast.arg, reason: str) -> None:
        code = ast.unparse(node).splitlines()[0]
        super().__init__(f"{function.__code__.co_filename}:{node.lineno}: {reason}: {code}")


@cache
def parse_file(path: str) -> ast.Module:
    return ast.parse(Path(path).read_text(encoding="utf-8"))


def get_definition(function: FunctionType) -> ast.FunctionDef:
    """Returns the syntax tree, with the source file's line numbers. It is cached, so copy it before mutating it."""
    nodes = parse_file(function.__code__.co_filename).body
    return next(node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == function.__name__)


def list_callees(function: FunctionType) -> list[FunctionType]:
    """The kernels and primitives that a function calls."""
    calls = (node.func for node in ast.walk(get_definition(function)) if isinstance(node, ast.Call))
    targets = (function.__globals__.get(ast.unparse(call)) for call in calls)
    return [f for f in targets if isinstance(f, FunctionType) and (f in KERNELS or f.__module__ == primitives.__name__)]


def sort_with_callees(roots: Iterable[FunctionType]) -> list[FunctionType]:
    """Returns `roots` and their transitive callees in topological order, callees first."""
    ordered: dict[FunctionType, None] = {}

    def visit(function: FunctionType, callers: tuple[FunctionType, ...]) -> None:
        if function in callers:
            raise SubsetError(function, get_definition(function), "recursion would leave the stack unbounded")
        if function not in ordered:
            for callee in list_callees(function):
                visit(callee, (*callers, function))
            ordered[function] = None

    for root in roots:
        visit(root, ())
    by_name: dict[str, FunctionType] = {}
    for function in ordered:
        if by_name.setdefault(function.__name__, function) is not function:
            raise SubsetError(function, get_definition(function), "duplicate name in the exports' single namespace")
    return list(ordered)


def get_contracts(names: Iterable[str]) -> list[Contract]:
    return sorted({ENTRY_POINTS[name] for name in names}, key=lambda contract: contract.opcode)


def list_interpreter_kernels() -> list[FunctionType]:
    return [function for function in KERNELS if function.__module__ == interpreter.__name__]


def read_template(name: str) -> str:
    return (resources.files("micro.backends") / "templates" / name).read_text(encoding="utf-8")


def render_template(name: str, /, **values: object) -> str:
    return Template(read_template(name)).substitute(values)
