"""Uses numba only for type inference and for lowering the kernels to LLVM IR.

`njit` would also link each callee into each caller and generate machine code for all, which doubles the build time.
"""

from annotationlib import Format, get_annotations
from enum import EnumType
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, compiler
from numba.core.registry import cpu_target

from micro.backends.host import bindings, nonzero_iterator
from micro.backends.host.bindings import F32, I32, I64, Address, Addresses, Float, Int, IntPtr, Void, create_intrinsic
from micro.backends.host.panels import PANEL_FLOATS
from micro.backends.host.vectors import Vectors, call_intrinsic, emit_min
from micro.kernels import interpreter
from micro.kernels.contracts import KERNELS

CONTEXT = cpu_target.target_context
DISPATCH_TYPE = ir.FunctionType(I64, [CONTEXT.get_value_type(kind) for kind in (IntPtr, Int, Addresses)])


def create_library() -> Any:
    return CONTEXT.codegen().create_library("kernels")


def cast_to_pointer(kind: Any, b: Any, address: Any) -> Any:
    return b.inttoptr(address, CONTEXT.get_value_type(kind))


def resolve_pointer(kind: Any, b: Any, spaces: Address, word: Any) -> Any:
    base = b.load(b.gep(spaces.value, [b.and_(word, I64(3))]))
    return cast_to_pointer(kind, b, b.add(base, b.ashr(word, I64(2))))


def prefetch(b: Any, address: Any) -> None:
    call_intrinsic(b, "prefetch.p0", ir.VoidType(), cast_to_pointer(IntPtr, b, address), I32(0), I32(2), I32(1))


def new_panel(b: Any) -> Any:
    with b.goto_entry_block():
        slot = b.alloca(F32, PANEL_FLOATS)
    slot.align = 64
    return slot


def unwrap_addresses(values: tuple[Any, ...]) -> list[Any]:
    return [value.value if isinstance(value, Address) else value for value in values]


def call_function(callee: Any, b: Any, *values: Any) -> Any:
    """Calls `callee` with numba's ABI: a result pointer, then an exception pointer (null, as kernels never raise)."""
    function = CONTEXT.declare_function(b.module, callee)
    result, exception = (slot.type.pointee for slot in function.args[:2])
    with b.goto_entry_block():
        slot = b.alloca(result)
    b.call(function, [slot, exception.as_pointer()(None), *unwrap_addresses(values)])
    return b.load(slot)


def call_dispatch(b: Any, *values: Any) -> Any:
    return b.call(cgutils.get_or_insert_function(b.module, DISPATCH_TYPE, "dispatch"), unwrap_addresses(values))


class Lowering:
    """Lowers kernels and their callees into `library`, for one tile shape and precision."""

    def __init__(self, library: Any, vectors: Vectors, half: bool) -> None:
        self.library = library
        self.types = {
            **{name: getattr(bindings, name) for name in ("FloatPtr", "IntPtr", "BytePtr", "Int8Ptr", "Addresses")},
            **{name: kind for name, kind in vars(vectors).items() if isinstance(kind, bindings.Register)},
            **{"int": Int, "float": Float, "None": types.none, "BaseAddresses": Addresses},
            "ActivationPtr": bindings.HalfPtr if half else bindings.FloatPtr,
            "Doubles": types.CPointer(types.float64),
        }
        self.names = {
            **vectors.bind_primitives(),
            "float": create_intrinsic(Float, lambda b, x: b.sitofp(x, F32)),
            "int": create_intrinsic(Int, lambda b, x: b.fptosi(x, I64)),
            "min": create_intrinsic(Int, emit_min),
            "max": create_intrinsic(Int, lambda b, x, y: call_intrinsic(b, "smax.i64", I64, x, y)),
            "iterate_nonzero": nonzero_iterator.iterate_nonzero,
            "new_panel": create_intrinsic(bindings.FloatPtr, new_panel),
            "prefetch": create_intrinsic(Void, prefetch),
            "dispatch": create_intrinsic(Int, call_dispatch),
            "get_int_ptr": create_intrinsic(IntPtr, partial(resolve_pointer, IntPtr)),
            "cast_to_int_ptr": create_intrinsic(IntPtr, partial(cast_to_pointer, IntPtr)),
        }
        self.descriptors: dict[FunctionType, Any] = {}

    def lower_value(self, value: object) -> Any:
        """Converts a constant or global for compiled code. numba would otherwise type a Python float as float64."""
        if isinstance(value, FunctionType) and (value in KERNELS or value.__module__.startswith(__package__)):
            callee = self.get_descriptor(value)
            return create_intrinsic(callee.restype(*callee.argtypes), partial(call_function, callee))
        if isinstance(value, EnumType):
            members = ModuleType(value.__name__)
            vars(members).update({name: int(member) for name, member in value.__members__.items()})  # type: ignore[var-annotated]
            return members
        return np.float32(value) if isinstance(value, float) else value

    def get_descriptor(self, function: FunctionType) -> Any:
        if function not in self.descriptors:
            self.descriptors[function] = self.lower_function(function)
        return self.descriptors[function]

    def lower_function(self, function: FunctionType) -> Any:
        code, namespace = function.__code__, function.__globals__
        global_names = (name for name in code.co_names if name in namespace and name not in self.names)
        scope = {name: self.lower_value(namespace[name]) for name in global_names}
        constants = tuple(self.lower_value(constant) for constant in code.co_consts)
        clone = FunctionType(code.replace(co_consts=constants), scope | self.names | {"__name__": function.__module__})
        *parameters, result = (self.types[name] for name in get_annotations(function, format=Format.STRING).values())
        flags = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
        flags.error_model = "numpy"
        flags.forceinline = function.__module__ != interpreter.__name__
        contexts = (cpu_target.typing_context, CONTEXT)
        return compiler.compile_extra(*contexts, clone, tuple(parameters), result, flags, {}, self.library).fndesc
