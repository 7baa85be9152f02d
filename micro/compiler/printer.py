"""Formats each IR as text."""

from collections.abc import Iterator
from dataclasses import fields
from enum import Enum

from micro.compiler.unit import CompilationUnit
from micro.ir.calls import Call, Pointer
from micro.ir.lowered_program import LoweredProgram
from micro.ir.network import NO_VALUE, Clamp, Node, Span, Value, Weights
from micro.ir.program import Program
from micro.planner.layout import Layout
from micro.planner.liveness import list_blocks

HIDDEN_FIELDS = ("output", "operator", "position", "layer")


class Printer:
    def __init__(self, trainable: frozenset[Value] = frozenset()) -> None:
        self.trainable, self.numbers = trainable, dict[object, int]()

    def format_operand(self, operand: object) -> str | None:
        """None for what is not worth printing, such as geometry."""
        match operand:
            case Value(data=None):
                return f"%{self.numbers.setdefault(operand, len(self.numbers))}"
            case Value():
                return f"{'trainable' if operand in self.trainable else 'constant'}{list(operand.shape)}"
            case Weights(value) | Span(value, is_whole=True):
                return self.format_operand(value)
            case Span(value, start, size):
                return f"{self.format_operand(value)}[{start}:{start + size}]"
            case Pointer(buffer, offset):
                index = self.numbers.setdefault(buffer, len(self.numbers))
                return f"{buffer.kind.name.lower()}#{index}" + (f"+{offset}" if offset else "")
            case Clamp(low, high):
                return f"({low:g}, {high:g})"
            case Enum():
                return operand.name
        if isinstance(operand, float):
            return f"{operand:g}"
        return repr(operand) if isinstance(operand, int | str | None) else None

    def format_definition(self, value: Value) -> str:
        quantization = "(scale={:g}, zero_point={})".format(*value.quantization) if value.quantization else ""
        return f"{self.format_operand(value)}: {value.dtype}{list(value.shape)}{quantization}"

    def format_node(self, node: Node) -> str:
        items = ((f.name, getattr(node, f.name), f.default) for f in fields(node) if f.name not in HIDDEN_FIELDS)
        texts = {name: self.format_operand(item) for name, item, default in items if item != default}
        named = [f"{name}={text}" for name, text in texts.items() if text]
        sources = [str(self.format_operand(value)) for value in node.sources] if "terms" in texts else []
        result = "" if node.output is NO_VALUE else f"{self.format_definition(node.output)} = "
        comment = f"  # {node.layer!r}" if node.layer else ""
        return f"  {result}{type(node).__name__}({', '.join(sources + named)}){comment}"

    def format_call(self, call: Call) -> str:
        arguments = (f"{name}={self.format_operand(argument)}" for name, argument in call.named_arguments.items())
        return f"  {call.contract.name}({', '.join(arguments)})"


def iterate_lines(ir: object) -> Iterator[str]:
    printer = Printer(ir.trainable) if isinstance(ir, CompilationUnit) else Printer()
    if isinstance(ir, CompilationUnit):
        yield from (f"input {port.name!r} {printer.format_definition(port.value)}" for port in ir.inputs)
        sections = {"frozen prefix": ir.nodes[: ir.prefix_length], "inference": ir.suffix}
        for name, nodes in (sections | (ir.training._asdict() if ir.training else {"loss": ir.losses})).items():
            yield from [f"{name}:", *map(printer.format_node, nodes)] * bool(nodes)
        yield from (f"output {port.name!r} {printer.format_operand(port.value)}" for port in ir.outputs)
    elif isinstance(ir, LoweredProgram):
        for segment, groups in ir.segments.items():
            yield from [f"{segment}:"] if groups else []
            yield from (printer.format_call(call) for group in groups for call in group.calls)
    elif isinstance(ir, Layout):
        yield from map(str, ir.loops)
        for block in list_blocks(ir.blocks):
            yield f"  {block.size} bytes, calls {block.first} to {block.last}: {[each.name for each in block.members]}"
    elif isinstance(ir, Program):
        yield f"arena: {ir.arena_bytes} bytes; table: {ir.table.nbytes} bytes; constants: {len(ir.flash)} bytes"
        yield from (f"  offset {buffer.offset}, {buffer.size} bytes: {buffer.name!r}" for buffer in ir.plan.buffers)


def format_ir(ir: object) -> str:
    return "\n".join(iterate_lines(ir))
