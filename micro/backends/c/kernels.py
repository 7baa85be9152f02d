"""Generates C for the kernels that one program uses. The entry point is `k_execute_routine`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import FunctionType

from micro.backends.c.expressions import POINTER_TYPES, Definitions
from micro.backends.c.primitives import select_primitives
from micro.backends.c.statements import indent_lines, translate_function, wrap_line
from micro.backends.sources import get_contracts, list_interpreter_kernels, sort_with_callees
from micro.ir.calls import Pointer
from micro.ir.program import Program
from micro.kernels.contracts import KERNELS, Contract
from micro.kernels.primitives import to_bits

ConstantArguments = Mapping[str, int]  # maps a parameter to the word that every call of the kernel passes
SPACE_SUFFIX = ".space"  # after a pointer parameter's name: the key of its address space alone


def generate_program_kernels(program: Program, wrapper: str = "") -> str:
    """An argument with the same value in every call becomes a constant, so the C compiler can eliminate dead code."""
    seen: dict[str, dict[str, set[int]]] = {name: defaultdict(set) for name in program.kernels}
    for contract, arguments in program.calls:
        for (name, kind), value in zip(contract.parameters.items(), arguments):
            if not isinstance(value, Pointer):
                seen[contract.name][name].add(to_bits(value) if kind == "float" else int(value))
            elif contract.work == "0":  # With a shared base, the multiply-add kernels lose their post-indexed loads.
                address = program.addresses.get(value.buffer, 0) + value.offset
                seen[contract.name][name].add(address << 2 | value.buffer.space)
                seen[contract.name][name + SPACE_SUFFIX].add(int(value.buffer.space))
    kernels = {kernel: {name: min(v) for name, v in words.items() if len(v) == 1} for kernel, words in seen.items()}
    return generate_c_kernels(kernels, program.half, wrapper, program.has_row_loops, program.has_loops)


def generate_c_kernels(
    kernels: Mapping[str, ConstantArguments],
    half: bool,
    wrapper: str = "",
    has_row_loops: bool = True,
    has_loops: bool = True,
) -> str:
    """Every name is static. `wrapper` is the code that calls them, and may use the primitives too."""
    contracts, definitions = get_contracts(kernels), Definitions()

    def translate_all(roots: Iterable[FunctionType]) -> list[str]:
        return [translate_function(kernel, definitions) for kernel in sort_with_callees(roots) if kernel in KERNELS]

    functions = [*translate_all(contract.function for contract in contracts)]
    functions += [generate_call_decoder(contract, kernels[contract.name]) for contract in contracts]
    functions += [generate_dispatch(contracts), *translate_all(list_interpreter_kernels())]
    definitions.constants |= {"HAS_ROW_LOOPS": str(int(has_row_loops)), "HAS_LOOPS": str(int(has_loops))}
    constants = "\n".join(f"#define {name} {text}" for name, text in sorted(definitions.constants.items()))
    lanewise = "\n".join(line for _, text in sorted(definitions.lanewise.items()) for line in wrap_line(text))
    code = "\n\n".join(part for part in (constants, lanewise, *functions, wrapper) if part)
    switches = f"#define HALF {int(half)} /* whether activations are float16 */\n"
    switches += f"#define INTEGER_TRAINING {int(any(contract.is_integer_training for contract in contracts))}\n"
    return f"{switches}\n{select_primitives(code)}\n\n{code}\n"


def format_argument(kind: str, word: str, space: int | None) -> str:
    if space is not None:
        return f"({kind})(void *)(spaces[{space}] + ({word} >> 2))"
    if kind in POINTER_TYPES:
        return f"({kind})(void *)k_get_byte_ptr(spaces, {word})"
    return f"k_from_bits({word})" if kind == "float" else word


def generate_call_decoder(contract: Contract, constants: ConstantArguments) -> str:
    """The kernel is inlined here, so its arguments are not passed on the stack."""
    arguments = [
        f"\n        /* {name} */ "
        + format_argument(kind, str(constants.get(name, f"row[{i}]")), constants.get(name + SPACE_SUFFIX))
        for i, (name, kind) in enumerate(contract.parameters.items(), 1)
    ]
    call = f"k_{contract.name}({','.join(arguments)});"
    body = [f"return {call}"] if contract.returns_status else [call, "return STATUS_OK;"]
    signature = f"NOINLINE int row_{contract.name}(IntPtr row, BaseAddresses spaces)"
    return "\n".join([signature + " {", *indent_lines(["(void)row, (void)spaces;", *body]), "}"])


def generate_dispatch(contracts: Iterable[Contract]) -> str:
    """A program without loops has one call of it, which the C compiler inlines."""
    cases = "".join(f"    case {c.opcode}: return row_{c.name}(table + index, spaces);\n" for c in contracts)
    return f"""static int k_dispatch(IntPtr table, int index, BaseAddresses spaces) {{
    switch (table[index] & 0xFF) {{
{cases}    default: return STATUS_BAD_PROGRAM;
    }}
}}"""
