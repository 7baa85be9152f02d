"""Compiles all kernels into one object file: `python -m micro.backends.host.build PRECISION TRIPLE CPU FEATURES`.

It runs in a subprocess with numba's optimizer disabled, and optimizes the linked module once.
"""

import gc
import re
import sys
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from micro.backends.host import driver
from micro.backends.host.bindings import I64
from micro.backends.host.dispatch import Dispatcher
from micro.backends.host.lowering import CONTEXT, Lowering, call_function, create_library
from micro.backends.host.target import Target
from micro.backends.host.variants import DEFAULT_TILE

ENTRIES = (driver.run_samples, driver.fill_shuffled)
LLVM_OPTIONS = (
    "-unroll-threshold=4000",  # A loop over a tile's rows must unroll, or the tile spills to memory.
    "-min-jump-table-entries=12",  # This keeps the optimizer switch cheap.
    "-unroll-runtime=0",  # Unrolling any other loop slows both it and the build.
    "-unroll-allow-partial=0",
)


def define_entry(module: Any, lowering: Lowering, function: Any) -> None:
    """Defines a wrapper of `function` with the C calling convention."""
    callee = lowering.get_descriptor(function)
    kind = ir.FunctionType(I64, [CONTEXT.get_value_type(kind) for kind in callee.argtypes])
    entry = ir.Function(module, kind, function.__name__)
    b = ir.IRBuilder(entry.append_basic_block())
    b.ret(call_function(callee, b, *entry.args))


def mark_state_noalias(assembly: str) -> str:
    """No other pointer writes an element that a kernel accesses via `state`, so hyperparameters stay in registers."""
    return re.sub(r"(?m)^(define .*micro7kernels.* ptr [^,%]*)(%arg\.state\b)", r"\1noalias \2", assembly)


def build_object(target: Target, precision: str) -> bytes:
    library, machine = create_library(), target.create_machine()
    wrapper_module = library.create_ir_module("wrappers")
    dispatcher = Dispatcher(library, wrapper_module, target, precision)
    dispatcher.define_dispatch()
    for function in ENTRIES:
        define_entry(wrapper_module, dispatcher.lowering(DEFAULT_TILE), function)
    library.add_ir_module(wrapper_module)
    module = llvm.parse_assembly(mark_state_noalias(library.get_llvm_str()))
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in {function.__name__ for function in ENTRIES}:
            symbol.linkage = "internal"
    for option in LLVM_OPTIONS:
        llvm.set_option("", option)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


if __name__ == "__main__":
    gc.disable()  # numba allocates millions of objects, and the process is short-lived.
    sys.stdout.buffer.write(build_object(Target(*sys.argv[2:]), sys.argv[1]))
