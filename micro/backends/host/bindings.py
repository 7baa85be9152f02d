"""Defines the kernels' numba types, and binds Python functions and operators to LLVM instructions."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AbstractTemplate, Signature, infer_global
from numba.extending import models, register_model

F32, I1, I8, I32, I64 = ir.FloatType(), ir.IntType(1), ir.IntType(8), ir.IntType(32), ir.IntType(64)
Int, Float, Void = types.int64, types.float32, types.none
ELEMENT_TYPES = Float, types.uint16, types.int32, types.uint8, types.int8, Int
FloatPtr, HalfPtr, IntPtr, BytePtr, Int8Ptr, Addresses = map(types.CPointer, ELEMENT_TYPES)


class Register(types.Type):  # type: ignore[misc]
    """A type that is opaque to numba and has the LLVM type `shape`."""

    def __init__(self, name: str, shape: Any) -> None:
        self.shape = shape
        super().__init__(f"{name} {shape}")


@register_model(Register)
class RegisterModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Register) -> None:
        super().__init__(manager, kind, kind.shape)


class Address(NamedTuple):
    """A pointer argument with its numba type, since LLVM integer types have no signedness."""

    value: Any
    kind: Any


def bind_function(function: Callable[..., Any], result: Any, emit: Callable[..., Any]) -> None:
    """In compiled code, `function(*values)` becomes `emit(builder, *values)`.

    `result` is a type, or a function from the argument types to one, or to None where the binding does not apply.
    It may also be a full signature, to which the arguments are converted.
    """

    class Typing(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, argument_types: tuple[Any, ...], _: object) -> Any:
            if isinstance(result, Signature):
                return result
            kinds = [Int if isinstance(kind, types.Integer | types.Boolean) else kind for kind in argument_types]
            result_type = result if isinstance(result, types.Type) else result(*kinds)
            return None if result_type is None else result_type(*kinds)

    def lower(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        typed = (Address(v, kind) if isinstance(kind, types.CPointer) else v for v, kind in zip(values, signature.args))
        value = emit(builder, *typed)
        return context.get_dummy_value() if signature.return_type == Void else value

    infer_global(function, types.Function(Typing))
    if function.__module__ == "_operator":
        for operands in ((Register, Register), (Register, types.Number), (types.Number, Register)):
            lower_builtin(function, *operands)(lower)
    else:
        lower_builtin(function, types.VarArg(types.Any))(lower)


def create_intrinsic(result: Any, emit: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that is available only in compiled code."""

    def placeholder(*_: object) -> None: ...

    bind_function(placeholder, result, emit)
    return placeholder
