"""Translates a kernel to a C function."""

import ast
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType

from micro.backends.c.expressions import CExpr, Definitions, ExpressionTranslator, Precedence, escape_identifier
from micro.backends.sources import get_definition
from micro.kernels.contracts import KERNELS

INDENT = "    "
NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"


def indent_lines(lines: Iterable[str]) -> list[str]:
    return [INDENT + line for line in lines]


def collect_names(nodes: Sequence[ast.AST], context: type[ast.expr_context]) -> set[str]:
    descendants = (node for root in nodes for node in ast.walk(root))
    return {node.id for node in descendants if isinstance(node, ast.Name) and isinstance(node.ctx, context)}


def wrap_line(line: str) -> list[str]:
    """Breaks code only after a comma or an operator."""
    margin = " " * (len(line) - len(line.lstrip())) + (" * " if line.startswith("/*") else 2 * INDENT)
    protected = line if line.startswith("/*") else re.sub(r"(?<=[\w)\]]) ", NO_BREAK_SPACE, line)
    parts = textwrap.wrap(protected, 120, subsequent_indent=margin, break_long_words=False, break_on_hyphens=False)
    return [part.replace(NO_BREAK_SPACE, " ") for part in parts]


def translate_function(function: FunctionType, definitions: Definitions) -> str:
    """Raises SubsetError, with the line number, for any construct outside the portable subset."""
    lines = StatementTranslator(function, definitions).emit_function()
    return "\n".join(part for line in lines for part in wrap_line(line))


class StatementTranslator(ExpressionTranslator):
    def emit_function(self) -> list[str]:
        node = get_definition(self.function)
        parameters = dict(zip((argument.arg for argument in node.args.args), self.signature.parameters))
        self.variables = dict(parameters)
        docstring = ast.get_docstring(node)
        body = self.emit_block(node.body[1:] if docstring else node.body)
        by_kind: dict[str, list[str]] = {}
        for name, kind in self.variables.items():
            if name not in parameters:
                by_kind.setdefault(kind, []).append(escape_identifier(name))
        unread = sorted(self.variables.keys() - collect_names(node.body, ast.Load))
        storage = "NOINLINE" if KERNELS[self.function] == "noinline" else "INLINE"
        parameter_list = ", ".join(f"{kind} {escape_identifier(name)}" for name, kind in parameters.items())
        return [
            *([f"/* {' '.join(docstring.split()).replace('*/', '* /').replace('/*', '/ *')} */"] if docstring else []),
            f"{storage} {self.signature.result} {self.signature.symbol}({parameter_list or 'void'}) {{",
            *indent_lines(f"{kind} {', '.join(names)};" for kind, names in by_kind.items()),
            *indent_lines(f"(void){escape_identifier(name)};" for name in unread),
            *body,
            "}",
        ]

    def emit_block(self, nodes: Sequence[ast.stmt]) -> list[str]:
        return indent_lines(line for node in nodes for line in self.emit_statement(node))

    def emit_statement(self, node: ast.stmt) -> list[str]:
        match node:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                return [self.emit_assignment(target, self.emit_value(value))]
            case ast.AugAssign(target, operator, value):
                result = self.emit_binary(value, operator, self.emit_value(target), self.emit_value(value))
                return [self.emit_assignment(target, result)]
            case ast.Expr(ast.Call() as call):
                return [f"{self.emit_value(call).text};"]
            case ast.Return(None) if self.signature.result == "void":
                return ["return;"]
            case ast.Return(ast.expr() as value):
                return [f"return {self.emit_typed(value, self.signature.result).text};"]
            case ast.If(test, body, orelse):
                return [f"if ({self.emit_condition(test).text}) {{", *self.emit_block(body), *self.emit_else(orelse)]
            case ast.While(test, body, []):
                return [f"while ({self.emit_condition(test).text}) {{", *self.emit_block(body), "}"]
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), limits, []), _, []) if 1 <= len(limits) <= 3:
                return self.emit_loop(node, name, limits)
            case ast.For(ast.Name(name), ast.Call(ast.Name("iterate_nonzero"), [values, size, *optional], []), _, []):
                return self.emit_loop(node, name, [size], lambda: self.emit_zero_guard(node, name, values, optional))
            case ast.Break():
                return ["break;"]
            case ast.Continue():
                return ["continue;"]
        raise self.create_error(node)

    def emit_assignment(self, target: ast.expr, value: CExpr) -> str:
        if isinstance(target, ast.Name) and value.type_name != "void":
            self.variables.setdefault(target.id, value.type_name)
        return f"{self.emit_typed(target, value.type_name).text} = {value.text};"

    def emit_else(self, nodes: Sequence[ast.stmt]) -> list[str]:
        if len(nodes) == 1 and isinstance(nodes[0], ast.If):
            first, *rest = self.emit_statement(nodes[0])
            return [f"}} else {first}", *rest]
        return ["} else {", *self.emit_block(nodes), "}"] if nodes else ["}"]

    def emit_zero_guard(self, node: ast.For, name: str, values: ast.expr, include_zeros: list[ast.expr]) -> list[str]:
        operands = [self.emit_value(values), CExpr(escape_identifier(name), "int")]
        conditions = *map(self.emit_condition, include_zeros), self.emit_primitive(node.iter, "is_nonzero", operands)
        tests = [condition.parenthesize(Precedence.COMPARISON) for condition in conditions]
        return [f"if (!LIKELY({' || '.join(tests)})) continue;"]

    def emit_loop(
        self, node: ast.For, name: str, limits: Sequence[ast.expr], guard: Callable[[], list[str]] = list
    ) -> list[str]:
        """A step that is not a negative literal must be positive. The loop variable is scoped to the loop."""
        assigned = collect_names(node.body, ast.Store)
        if name in self.variables or name in assigned:
            raise self.create_error(node, f"loop variable {name} is also assigned elsewhere")
        bounds = [ast.Constant(0), *limits, ast.Constant(1)] if len(limits) == 1 else [*limits, ast.Constant(1)][:3]
        counter, declared, texts = escape_identifier(name), [], []
        for role, bound in zip(("start", "stop", "step"), bounds):
            text = self.emit_typed(bound, "int").parenthesize(Precedence.SUM)
            is_computed = any(isinstance(part, ast.Call | ast.Subscript) for part in ast.walk(bound))
            if role != "start" and (is_computed or collect_names([bound], ast.Load) & assigned):
                # Python evaluates a range's bounds only once.
                declared.append(f", {name}_{role} = {text}")
                text = f"{name}_{role}"
            texts.append(text)
        start, stop, step = texts
        self.variables[name] = "int"
        body = [*indent_lines(guard()), *self.emit_block(node.body)]
        del self.variables[name]
        has_jump = any(isinstance(part, ast.Break | ast.Continue) for part in ast.walk(node))
        if texts == ["0", "ROWS", "1"] and not has_jump and guard is list:
            return [f"EACH_ROW({counter},", *body, ")"]
        test = f"{counter} {'>' if step.startswith('-') else '<'} {stop}"
        advance = f"{counter}++" if step == "1" else f"{counter} += {step}"
        return [f"for (int {counter} = {start}{''.join(declared)}; {test}; {advance}) {{", *body, "}"]
