"""Generates plain.py: the source of the kernels that one program uses, minimized for MicroPython."""

import ast
import copy
from collections.abc import Iterable
from enum import EnumType
from types import FunctionType

import numpy as np

from micro.backends import sources
from micro.backends.sources import get_contracts, get_definition, list_interpreter_kernels, sort_with_callees
from micro.kernels.interpreter import get_block_rows, push_rows, run_row_loop

DECODERS = {f"{name}Ptr": f"get_{name.lower()}_ptr" for name in ("Float", "Int", "Byte", "Int8")}  # in the template
DECODERS |= {"int": "get_int", "float": "get_float"}


class Pruner(ast.NodeTransformer):
    """Removes annotations, decorators and docstrings, and inlines constants, rounded to float32."""

    def __init__(self, function: FunctionType, has_row_loops: bool) -> None:
        self.has_row_loops = has_row_loops
        self.globals = {k: v for k, v in function.__globals__.items() if k not in function.__code__.co_varnames}

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.body = (node.body[1:] or [ast.Pass()]) if ast.get_docstring(node) else node.body
        node.decorator_list, node.type_params, node.returns = [], [], None
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        is_dead = not self.has_row_loops and ast.unparse(node.test).startswith("HAS_ROW_LOOPS")
        self.generic_visit(node)
        return node.orelse if is_dead else node

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        """Rounding with ROUNDING_BIAS reads the low mantissa bits, which MICROPY_OBJ_REPR_C's floats lack."""
        match node:
            case ast.BinOp(ast.Call(ast.Name("to_bits"), [total]), ast.Sub(), ast.Name("ROUNDING_BIAS_BITS")):
                value = ast.unparse(total).replace("ROUNDING_BIAS", "0.0")
                return self.generic_visit(ast.parse(f"round_to_int({value})", mode="eval").body)
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return ast.Constant(float(np.float32(node.value))) if isinstance(node.value, float) else node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        value = self.globals.get(node.id)
        return self.visit_Constant(ast.Constant(value + 0)) if isinstance(value, int | float) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner = self.globals.get(ast.unparse(node.value))
        return ast.Constant(int(getattr(owner, node.attr))) if isinstance(owner, EnumType) else self.generic_visit(node)


def generate_python_kernels(kernel_names: Iterable[str], half: bool, has_row_loops: bool = False) -> str:
    contracts = get_contracts(kernel_names)
    functions = sort_with_callees([*(contract.function for contract in contracts), *list_interpreter_kernels()])
    functions = [each for each in functions if has_row_loops or each not in (run_row_loop, get_block_rows, push_rows)]
    pruned = [ast.unparse(Pruner(each, has_row_loops).visit(copy.deepcopy(get_definition(each)))) for each in functions]
    decoders = DECODERS | {"ActivationPtr": "HalfPtr" if half else "get_float_ptr"}
    rows = (", ".join([c.name, *(decoders[kind] for kind in c.parameters.values())]) for c in contracts)
    table = "".join(f"    {contract.opcode}: ({row},),\n" for contract, row in zip(contracts, rows))
    return "\n\n".join([sources.read_template("plain.py").strip(), *pruned, f"ENTRY_POINTS = {{\n{table}}}\n"])
