"""Emits the host's `dispatch`: a switch on a table row's opcode that calls the first applicable kernel variant."""

from functools import cache, reduce
from math import prod
from typing import Any

from llvmlite import ir

from micro.backends.host.bindings import F32, I32, I64, Address, Addresses
from micro.backends.host.int8_vectors import IntegerVectors
from micro.backends.host.lookahead_kernel import LOOKAHEAD_CONTRACT, LOOKAHEAD_OPCODE
from micro.backends.host.lowering import DISPATCH_TYPE, Lowering, call_function, resolve_pointer
from micro.backends.host.target import Target
from micro.backends.host.variants import DEFAULT_TILE, FIXED_LANES, SPECIALIZATIONS, Tile, Variant, list_variants
from micro.kernels.contracts import ENTRY_POINTS, Contract
from micro.kernels.state import Status

FLOAT_TRAINING_MODULES = ("convolution", "dense", "int8_operands", "lookahead_kernel", "losses", "pooling")
ROW_READER = ir.FunctionType(I64, [DISPATCH_TYPE.args[0], DISPATCH_TYPE.args[2]])


def load_argument(b: Any, contract: Contract, row: Any, parameter: str) -> Any:
    return b.sext(b.load(b.gep(row, [I64(1 + list(contract.parameters).index(parameter))])), I64)


class Dispatcher:
    def __init__(self, library: Any, module: Any, target: Target, precision: str) -> None:
        half, self.is_integer = precision == "float16", precision == "int8"
        self.module, self.lanes, self.max_accumulators = module, target.lane_count, target.register_count // 2
        self.variants = {} if self.is_integer else list_variants(target.lane_count, half)
        self.lowering = cache(
            lambda tile: Lowering(library, IntegerVectors(target, tile.registers * target.lane_count, tile.rows), half)
        )

    def includes_kernel(self, contract: Contract) -> bool:
        if self.is_integer:
            return contract.function.__module__.rpartition(".")[2] not in FLOAT_TRAINING_MODULES
        return not contract.is_integer_training

    def define_dispatch(self) -> None:
        function = ir.Function(self.module, DISPATCH_TYPE, "dispatch")
        table, index, spaces = function.args
        b = ir.IRBuilder(function.append_basic_block())
        row, default = b.gep(table, [index]), b.append_basic_block()
        switch = b.switch(b.and_(b.load(row), I32(0xFF)), default)
        for opcode, contract in (*enumerate(ENTRY_POINTS.values()), (LOOKAHEAD_OPCODE, LOOKAHEAD_CONTRACT)):
            if not self.includes_kernel(contract):
                continue
            b.position_at_end(b.append_basic_block())
            switch.add_case(opcode, b.block)
            for variant in self.variants.get(contract.name, ()):
                if prod(variant.tile) <= self.max_accumulators:
                    with b.if_then(self.emit_variant_guard(b, variant, contract, row)):
                        b.ret(b.call(self.define_row_reader(contract, variant.tile, variant.function), [row, spaces]))
            registers = FIXED_LANES.get(contract.name, self.lanes) // self.lanes
            tile = Tile(registers, DEFAULT_TILE.rows // registers)
            b.ret(b.call(self.define_row_reader(contract, tile), [row, spaces]))
        b.position_at_end(default)
        b.ret(I64(int(Status.BAD_PROGRAM)))

    def emit_variant_guard(self, b: Any, variant: Variant, contract: Contract, row: Any) -> Any:
        size, *lengths = (load_argument(b, contract, row, name) for name in (variant.axis, *variant.reduction_axes))
        unused = b.and_(b.neg(size), I64(variant.tile.registers * self.lanes - 1))
        is_full = b.icmp_signed("<", unused, I64(self.lanes))
        is_amortized = b.icmp_signed("<", b.mul(unused, I64(variant.lane_ratio)), size)
        fits_reduction = b.icmp_signed("<=", reduce(b.mul, lengths, I64(1)), I64(variant.max_reduction_length))
        return b.and_(b.or_(is_full, is_amortized), fits_reduction)

    def define_row_reader(self, contract: Contract, tile: Tile, replacement: Any = None) -> Any:
        """Defines a function that decodes a row and inlines the kernel, so no arguments are passed on the stack."""
        lowering, name = self.lowering(tile), f"{contract.name}.{tile.rows}x{tile.registers}"
        reader = ir.Function(self.module, ROW_READER, self.module.get_unique_name(name))
        reader.attributes.add("noinline")  # Register allocation is poor in a single large function.
        b, row, spaces = ir.IRBuilder(reader.append_basic_block()), reader.args[0], Address(reader.args[1], Addresses)

        def decode_argument(name: str, kind: str) -> Any:
            value = load_argument(b, contract, row, name)
            if kind == "float":
                return b.bitcast(b.trunc(value, I32), F32)
            return value if kind == "int" else resolve_pointer(lowering.types[kind], b, spaces, value)

        kernel = lowering.get_descriptor(replacement or contract.function)
        arguments = {name: decode_argument(name, kind) for name, kind in contract.parameters.items()}

        def emit_call(**constants: Any) -> None:
            status = call_function(kernel, b, *(arguments | constants).values())
            b.ret(status if contract.returns_status else I64(int(Status.OK)))

        if contract.name in SPECIALIZATIONS:
            name, value = SPECIALIZATIONS[contract.name]
            with b.if_then(b.icmp_signed("==", arguments[name], I64(int(value)))):
                emit_call(**{name: I64(int(value))})
        emit_call()
        return reader
