"""Unit tests of the C translator. tests/export/test_c_trainer.py compares whole translated programs with the host."""

import ctypes
import importlib.util
import itertools

import numpy as np
import pytest
from support.programs import WARNING_FLAGS, require_program, run_program

from micro.backends.c.expressions import Definitions
from micro.backends.c.kernels import generate_c_kernels
from micro.backends.c.primitives import select_primitives
from micro.backends.c.statements import translate_function
from micro.backends.sources import SubsetError, sort_with_callees
from micro.kernels.contracts import ENTRY_POINTS, KERNELS

PREAMBLE = "from micro.kernels.contracts import inline\nfrom micro.kernels.primitives import *\n@inline\n"
ENTRY = "int entry(IntPtr table, BaseAddresses spaces) { return k_execute_routine(table, 0, spaces); }"


@pytest.fixture
def create_kernel(tmp_path):
    """Creates a kernel whose body starts at line 5 of its file."""
    before = set(KERNELS)

    def create(body, head="def example(p: FloatPtr, v: ActivationPtr, a: int, b: int, x: float) -> int:"):
        path = tmp_path / "example.py"
        path.write_text(PREAMBLE + head + "\n" + "".join(f"    {line}\n" for line in body.splitlines()))
        spec = importlib.util.spec_from_file_location("example", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.example

    yield create
    for function in set(KERNELS) - before:
        del KERNELS[function]


def compile_library(tmp_path, code, *flags):
    (tmp_path / "code.c").write_text(f"#define HALF 1\n{select_primitives(code)}\n{code}")
    run_program(require_program("cc"), "-O2", "-shared", "-fPIC", *flags, "code.c", "-o", "code.so", cwd=tmp_path)
    return ctypes.CDLL(str(tmp_path / "code.so"))


def test_every_kernel_is_in_the_subset():
    definitions = Definitions()
    for function in sort_with_callees(KERNELS):
        assert function not in KERNELS or f"k_{function.__name__}(" in translate_function(function, definitions)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("compiler", ["gcc -std=c99 -O1 -DMICROTRAIN_WIDE", "clang -x c++ -std=c++11 -fsyntax-only"])
def test_all_kernels_compile_without_warnings(tmp_path, compiler, half):
    name, *flags = compiler.split()
    (tmp_path / "all.c").write_text(generate_c_kernels({name: {} for name in ENTRY_POINTS}, half, ENTRY))
    assert run_program(require_program(name), *flags, *WARNING_FLAGS, "-c", "all.c", cwd=tmp_path) == ""


def test_only_the_kernels_in_use_are_translated():
    code = generate_c_kernels({"multiply_dense_row": {}}, False, ENTRY)
    assert "k_store_clamped(" in code
    assert not any(name in code for name in ("k_convolve", "k_sqrt", "k_load_columns"))


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("x = x * a", r"no float \* int"),
        ("x = x * 2", r"no float \* int"),
        ("a = a / b", "no int / int"),
        ("a = a**2", "outside the portable subset"),
        ("a = x", "expected float, found int"),
        ("y = [a, b]", "outside the portable subset"),
        ("a, b = b, a", "outside the portable subset"),
        ("x = v[0]", "found ActivationPtr"),
        ("a = 1 if 0 < a < b else 0", "outside the portable subset"),
        ("a = a or b", "expected Bool"),
        ("print(a)", "neither a kernel nor a primitive"),
        ("x = min(x, 1.0)", r"no min\(float, float\)"),
        ("store(p, 0, 1, x)", r"no store\(FloatPtr, int, int, float\)"),
        ("a = 1 << 2 if load(p, 0, 1) > x else 0", "found Mask"),
        ("a = 4294967296", "must fit an int32"),
        ("for a in range(b): b = 1", "assigned elsewhere"),
        ("raise ValueError", "outside the portable subset"),
        ("return x", "expected int, found float"),
    ],
)
def test_a_construct_outside_the_subset_is_rejected_with_its_line_number(create_kernel, statement, reason):
    with pytest.raises(SubsetError, match=rf"example\.py:6: .*{reason}"):
        translate_function(create_kernel(f"b = b + 1\n{statement}\nreturn b"), Definitions())


def test_recursion_is_rejected(create_kernel):
    with pytest.raises(SubsetError, match=r"example\.py:4: recursion"):
        sort_with_callees([create_kernel("return example(p, v, a, b, x)")])


@pytest.mark.parametrize(
    "body",
    [
        "return a // b * 100 + a % b",
        "return a - (b - a) - -a * -(b + 1)",
        "return a ^ b & 6 | a << 2 >> 1",
        "return 1 if a & 2 == 0 and not (a > b or b == 3) else 2 if a * b else 3",
        "t = 0\nfor i in range(a, b):\n    b = b - 1\n    t = t * 3 + i\nreturn t",
        "t = 0\nfor i in range(b, a, -2):\n    if i == 1:\n        continue\n    t += i\nreturn t",
        "new = 0\nfor r in range(ROWS):\n    if r == b:\n        break\n    new += a\nreturn new",
    ],
)
def test_integer_code_gives_the_same_result_in_c_and_python(create_kernel, tmp_path, body):
    function = create_kernel(body, "def example(a: int, b: int) -> int:")
    code = translate_function(function, Definitions()) + "\nint entry(int a, int b) { return k_example(a, b); }"
    compiled = compile_library(tmp_path, code, *WARNING_FLAGS).entry
    for a, b in itertools.product(range(-7, 8), (-3, -1, 2, 3, 7)):
        assert compiled(a, b) == function(a, b)


def evaluate_in_c(tmp_path, expression, *operands, flags=()):
    """The bits of a C expression in a, b and c, built without FPU instructions for fma and sqrt."""
    code = "void entry(int n, int *y, float *x) { for (int i = 0; i < n; i++) {"
    code += "".join(f"float {name} = x[i + {k} * n];" for k, name in enumerate("abc"[: len(operands)]))
    entry = compile_library(tmp_path, code + f"y[i] = {expression}; }} }}", *flags).entry
    x = np.ascontiguousarray(operands, np.float32)
    y = np.empty(x.shape[1], np.uint32)
    entry(len(y), y.ctypes, x.ctypes)
    return y


def generate_edge_case_floats(rng, size):
    """All exponents, with short mantissas that make ties, and with zeros."""
    bits = rng.integers(1 << 32, size=size, dtype=np.uint32)
    moderate = bits & 0x807FFFFF | rng.integers(110, 145, size, np.uint32) << 23
    bits = np.where(rng.random(size) < 0.5, moderate, bits) & 0xFFFFFFFF << rng.integers(24, size=size, dtype=np.uint32)
    return np.where(rng.random(size) < 0.02, bits & 0x80000000, bits).view(np.float32)


def assert_same_floats(actual, expected):
    numbers = ~np.isnan(expected)
    assert np.isnan(actual[~numbers]).all()
    assert actual[numbers].tobytes() == expected[numbers].tobytes()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
class TestRounding:
    @pytest.mark.parametrize("flags", [[], ["-D__ARM_ARCH_ISA_THUMB=1"]], ids=["wide multiply", "Cortex-M0"])
    def test_fma_rounds_once(self, tmp_path, flags):
        rng = np.random.default_rng(0)
        a, b, c = (generate_edge_case_floats(rng, 2_000_000) for _ in range(3))
        c[::2] = ((-a * b).view(np.int32) + rng.integers(-2, 3, len(a), np.int32)).view(np.float32)[::2]
        c[1::4] = np.ldexp(np.frexp(c)[0], np.frexp(a * b)[1] + rng.integers(-2, 28, len(a)))[1::4]  # overlapping
        product = a.astype(np.float64) * b  # exact
        total = product + c
        error = (product - (total - (total - product))) + (c - (total - product))
        is_even = total.view(np.int64) & 1 == 0  # rounding to odd first makes the second rounding harmless
        odd = np.where(is_even & (np.abs(error) > 0), np.nextafter(total, error * np.inf), total)
        actual = evaluate_in_c(tmp_path, "k_to_bits(k_fma(a, b, c))", a, b, c, flags=flags)
        assert_same_floats(actual.view(np.float32), odd.astype(np.float32))

    def test_sqrt(self, tmp_path):
        a = np.append(generate_edge_case_floats(np.random.default_rng(1), 1_000_000), np.float32([np.inf, -np.inf]))
        assert_same_floats(evaluate_in_c(tmp_path, "k_to_bits(k_sqrt(a))", a).view(np.float32), np.sqrt(a))

    def test_to_float16(self, tmp_path):
        a = np.append(
            generate_edge_case_floats(np.random.default_rng(2), 1_000_000), np.float32([65519.996, 65520, np.inf])
        )
        assert_same_floats(evaluate_in_c(tmp_path, "k_to_half(a)", a).astype(np.uint16).view(np.float16), a.astype("e"))

    def test_from_float16(self, tmp_path):
        all_bits = np.arange(1 << 16, dtype=np.uint16)
        actual = evaluate_in_c(tmp_path, "k_to_bits(k_from_half((int)a))", all_bits).view(np.float32)
        assert_same_floats(actual, all_bits.view(np.float16).astype(np.float32))
