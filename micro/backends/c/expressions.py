"""Translates kernel expressions to typed C expressions.

There is no type promotion: numba would compute float * int in float64, so it is an error here. The only implicit
conversion is the broadcast of a scalar operand.
"""

import ast
import builtins
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import EnumType, IntEnum
from types import FunctionType

import numpy as np

from micro.backends.c.primitives import Signature, load_overloads
from micro.backends.sources import SubsetError, get_definition
from micro.kernels import primitives
from micro.kernels.contracts import KERNELS

VECTOR_TYPES = {"float": "FloatVector", "int": "IntVector", "Bool": "Mask"}
SCALAR_TYPES = {vector: scalar for scalar, vector in VECTOR_TYPES.items()}
ELEMENT_TYPES = {"FloatPtr": "float", "IntPtr": "int", "BytePtr": "int", "Int8Ptr": "int"}
POINTER_TYPES = {*ELEMENT_TYPES, "ActivationPtr"}
C_TYPE_NAMES = {"None": "void", "bool": "Bool"}
RESERVED_IN_C = """auto case catch char const default delete do double enum explicit extern friend goto inline long new
    operator private public register restrict short signed sizeof static struct switch template this throw union
    unsigned using virtual void volatile""".split()  # noqa: SIM905


class Precedence(IntEnum):
    """The C precedence of an expression's outermost operator."""

    LOWEST = 0
    COMPARISON = 1
    SUM = 2
    PRODUCT = 3
    ATOM = 4


@dataclass(frozen=True)
class CExpr:
    text: str
    type_name: str
    precedence: Precedence = Precedence.ATOM

    def parenthesize(self, min_precedence: int) -> str:
        return self.text if self.precedence >= min_precedence else f"({self.text})"


@dataclass(frozen=True)
class Operator:
    name: str
    symbol: str
    precedence: Precedence
    kinds: tuple[str, ...] = ("int", "float")


OPERATORS: dict[type[ast.AST], Operator] = {
    ast.Add: Operator("add", "+", Precedence.SUM),
    ast.Sub: Operator("subtract", "-", Precedence.SUM),
    ast.Mult: Operator("multiply", "*", Precedence.PRODUCT),
    ast.Div: Operator("quotient", "/", Precedence.PRODUCT, ("float",)),
    ast.RShift: Operator("shift_right", ">>", Precedence.LOWEST, ("int",)),
    ast.BitAnd: Operator("and", "&", Precedence.LOWEST, ("int", "Bool")),
    ast.BitOr: Operator("or", "|", Precedence.LOWEST, ("int", "Bool")),
    ast.BitXor: Operator("xor", "^", Precedence.LOWEST, ("int", "Bool")),
    ast.Eq: Operator("equal", "==", Precedence.COMPARISON, ("int", "float", "Bool")),
    ast.NotEq: Operator("not_equal", "!=", Precedence.COMPARISON, ("int", "float", "Bool")),
    ast.Lt: Operator("less", "<", Precedence.COMPARISON),
    ast.LtE: Operator("less_equal", "<=", Precedence.COMPARISON),
    ast.Gt: Operator("greater", ">", Precedence.COMPARISON),
    ast.GtE: Operator("greater_equal", ">=", Precedence.COMPARISON),
}
# For negative operands, the C operators round toward zero or are undefined.
HELPERS: dict[type[ast.AST], str] = {ast.FloorDiv: "floor_divide", ast.Mod: "modulo", ast.LShift: "shift_left"}


@dataclass
class Definitions:
    """The constants and lanewise functions that translated code references, by name."""

    constants: dict[str, str] = field(default_factory=dict)
    lanewise: dict[str, str] = field(default_factory=dict)


def escape_identifier(name: str) -> str:
    return name + "_" if name in RESERVED_IN_C else name


def get_c_type(annotation: ast.expr) -> str:
    name = ast.unparse(annotation)
    return C_TYPE_NAMES.get(name, name)


def get_signature(function: FunctionType) -> Signature:
    node = get_definition(function)
    args = node.args
    kinds = [get_c_type(argument.annotation) for argument in args.args if argument.annotation]
    is_unsupported = args.defaults or args.kwonlyargs or args.posonlyargs or args.vararg or args.kwarg
    if is_unsupported or len(kinds) != len(args.args) or not node.returns:
        raise SubsetError(function, node, "a kernel needs annotated positional parameters and a return annotation")
    return Signature(f"k_{node.name}", tuple(kinds), get_c_type(node.returns))


def format_call(signature: Signature, values: Sequence[CExpr]) -> CExpr:
    return CExpr(f"{signature.symbol}({', '.join(value.text for value in values)})", signature.result)


def format_infix(operator: Operator, a: CExpr, b: CExpr) -> CExpr:
    if operator.precedence >= Precedence.SUM:
        left, right = a.parenthesize(operator.precedence), b.parenthesize(operator.precedence + 1)
    else:  # These have another precedence in C than in Python, and compilers warn when they are mixed.
        minimum = Precedence.SUM if operator.precedence == Precedence.COMPARISON else Precedence.ATOM
        left, right = a.parenthesize(minimum), b.parenthesize(minimum)
    kind = "Bool" if operator.precedence == Precedence.COMPARISON else a.type_name
    return CExpr(f"{left} {operator.symbol} {right}", kind, operator.precedence)


def format_wrapping(operator: Operator, a: CExpr, b: CExpr) -> CExpr:
    """Uses unsigned arithmetic, since unused lanes hold arbitrary values and signed overflow is undefined."""
    return CExpr(f"(int)((unsigned){a.text} {operator.symbol} (unsigned){b.text})", "int")


class ExpressionTranslator:
    def __init__(self, function: FunctionType, definitions: Definitions) -> None:
        self.function, self.definitions, self.signature = function, definitions, get_signature(function)
        self.variables: dict[str, str] = {}

    def create_error(self, node: ast.stmt | ast.expr, reason: str = "outside the portable subset") -> SubsetError:
        return SubsetError(self.function, node, reason)

    def emit_typed(self, node: ast.expr, *kinds: str) -> CExpr:
        value = self.emit_value(node)
        if value.type_name not in kinds:
            raise self.create_error(node, f"expected {' or '.join(kinds)}, found {value.type_name}")
        return value

    def emit_condition(self, node: ast.expr) -> CExpr:
        value = self.emit_typed(node, "Bool", "int")
        compound = value.type_name == "int" and value.precedence != Precedence.ATOM
        return format_infix(OPERATORS[ast.NotEq], value, CExpr("0", "int")) if compound else value

    def emit_value(self, node: ast.expr) -> CExpr:
        match node:
            case ast.Constant(number):
                return self.emit_literal(node, number)
            case ast.Name(name) if name in self.variables:
                return CExpr(escape_identifier(name), self.variables[name])
            case ast.Name(name) if name in self.function.__globals__:
                return self.emit_constant(node, name, self.function.__globals__[name])
            case ast.Attribute(ast.Name(name), member) if isinstance(self.function.__globals__.get(name), EnumType):
                prefix = re.sub(r"\B(?=[A-Z])", "_", name).upper()
                return self.emit_constant(node, f"{prefix}_{member}", getattr(self.function.__globals__[name], member))
            case ast.Subscript(pointer, index):
                base = self.emit_typed(pointer, *ELEMENT_TYPES)
                return CExpr(f"{base.text}[{self.emit_typed(index, 'int').text}]", ELEMENT_TYPES[base.type_name])
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return self.emit_binary(node, operator, self.emit_value(left), self.emit_value(right))
            case ast.UnaryOp(ast.USub(), operand):
                return self.emit_negation(self.emit_typed(operand, "int", "float", "FloatVector"))
            case ast.UnaryOp(ast.Not(), operand):
                condition = self.emit_condition(operand).parenthesize(Precedence.ATOM)
                return CExpr(f"!{condition}", "Bool", Precedence.COMPARISON)
            case ast.BoolOp(operator, operands):
                texts = [self.emit_typed(operand, "Bool").parenthesize(Precedence.COMPARISON) for operand in operands]
                separator = " && " if isinstance(operator, ast.And) else " || "
                return CExpr(separator.join(texts), "Bool", Precedence.LOWEST)
            case ast.IfExp(test, body, orelse):
                if_true = self.emit_value(body)
                parts = self.emit_condition(test), if_true, self.emit_typed(orelse, if_true.type_name)
                texts = [part.parenthesize(Precedence.COMPARISON) for part in parts]
                return CExpr("{} ? {} : {}".format(*texts), if_true.type_name, Precedence.LOWEST)
            case ast.Call(ast.Name(name), arguments, []):
                return self.emit_call(node, name, [self.emit_value(argument) for argument in arguments])
        raise self.create_error(node)

    def emit_literal(self, node: ast.expr, number: object) -> CExpr:
        if isinstance(number, bool):
            return CExpr(str(int(number)), "Bool")
        if isinstance(number, int) and abs(number) < 1 << 31:
            return CExpr(f"0x{number:X}" if number > 9999 else str(int(number)), "int")
        if isinstance(number, float) and np.isfinite(np.float32(number)):
            return CExpr(str(np.float32(number)) + "f", "float")
        raise self.create_error(node, "a constant must fit an int32 or a float32")

    def emit_constant(self, node: ast.expr, name: str, number: object) -> CExpr:
        value = self.emit_literal(node, number)
        text = f"({value.text})" if value.text.startswith("-") else value.text
        if name not in ("LANES", "ROWS", "INT_ROWS") and self.definitions.constants.setdefault(name, text) != text:
            raise self.create_error(node, "conflicting values for a constant in the exports' single namespace")
        return CExpr(name, value.type_name)

    def emit_negation(self, value: CExpr) -> CExpr:
        if value.type_name == "FloatVector":
            return self.emit_lanewise("negate", [value], self.emit_negation)
        operand = f"({value.text})" if value.text.startswith("-") else value.parenthesize(Precedence.ATOM)
        return CExpr(f"-{operand}", value.type_name)

    def emit_binary(self, node: ast.expr, symbol: ast.AST, a: CExpr, b: CExpr) -> CExpr:
        if type(symbol) in HELPERS:
            return self.emit_primitive(node, HELPERS[type(symbol)], [a, b])
        if type(symbol) not in OPERATORS:
            raise self.create_error(node)
        operator, kind = OPERATORS[type(symbol)], SCALAR_TYPES.get(a.type_name, a.type_name)
        if kind != SCALAR_TYPES.get(b.type_name, b.type_name) or kind not in operator.kinds:
            raise self.create_error(node, f"there is no {a.type_name} {operator.symbol} {b.type_name}")
        if a.type_name == b.type_name == kind:
            return format_infix(operator, a, b)
        apply = format_wrapping if kind == "int" and operator.precedence >= Precedence.SUM else format_infix
        return self.emit_lanewise(operator.name, [a, b], lambda x, y: apply(operator, x, y))

    def emit_call(self, node: ast.expr, name: str, values: list[CExpr]) -> CExpr:
        callee = self.function.__globals__.get(name, getattr(builtins, name, None))
        kinds = tuple(value.type_name for value in values)
        if name in self.variables:
            raise self.create_error(node, f"{name} is a variable here")
        if callee in (int, float) and len(values) == 1 and kinds[0] in VECTOR_TYPES:
            return CExpr(f"({name}){values[0].parenthesize(Precedence.ATOM)}", name)
        if callee in (min, max, abs) or callee is getattr(primitives, name, self) or name == "get_int_ptr":
            return self.emit_primitive(node, name, values)
        if not isinstance(callee, FunctionType) or not (callee in KERNELS or name == "dispatch"):
            raise self.create_error(node, f"{name} is neither a kernel nor a primitive")
        signature = get_signature(callee)
        if kinds != signature.parameters:
            raise self.create_error(node, f"{name} takes ({', '.join(signature.parameters)}), not ({', '.join(kinds)})")
        return format_call(signature, values)

    def emit_primitive(self, node: ast.expr, name: str, values: list[CExpr]) -> CExpr:
        kinds = tuple(value.type_name for value in values)
        signatures = {signature.parameters: signature for signature in load_overloads().get(name, [])}
        if kinds in signatures:
            return format_call(signatures[kinds], values)
        scalar = signatures.get(tuple(SCALAR_TYPES.get(kind, kind) for kind in kinds))
        if not scalar or not {scalar.result, *scalar.parameters} <= VECTOR_TYPES.keys():
            raise self.create_error(node, f"primitives.h has no {name}({', '.join(kinds)})")
        return self.emit_lanewise(name, values, lambda *lanes: format_call(scalar, lanes))

    def emit_lanewise(self, name: str, values: Sequence[CExpr], apply: Callable[..., CExpr]) -> CExpr:
        """Defines the function that applies a scalar operation to each lane, and calls it."""
        kinds = [SCALAR_TYPES.get(value.type_name, value.type_name) for value in values]
        lane = apply(*(CExpr(f"{letter}.v[i]", kind) for letter, kind in zip("abcdefgh", kinds)))
        symbol, result = f"{VECTOR_TYPES[kinds[-1]]}_{name}", VECTOR_TYPES[lane.type_name]
        parameters = ", ".join(f"{VECTOR_TYPES[kind]} {letter}" for letter, kind in zip("abcdefgh", kinds))
        body = f"RETURN_LANES({result}, {lane.text});"
        self.definitions.lanewise[symbol] = f"INLINE {result} {symbol}({parameters}) {{ {body} }}"
        args = (f"k_splat_{v.type_name.title()}({v.text})" if v.type_name in VECTOR_TYPES else v.text for v in values)
        return CExpr(f"{symbol}({', '.join(args)})", result)
