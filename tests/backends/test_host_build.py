"""Building, caching and linking the host's kernels, and the cache of the C compiler."""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from micro import MicroError
from micro.backends.c.toolchain import get_zig_command, link_image
from micro.backends.host import kernel_cache, library
from micro.backends.host.float16 import F32, I16, extend_float16, round_to_float16
from micro.backends.host.kernel_cache import PACKAGE_DIRECTORY, KernelCache, read_build_sources
from micro.backends.host.target import Target
from micro.base.cache import find_cache_directory
from micro.hardware.architectures import ARCHITECTURES

HOST = Target.detect_host()
# The top package is replaced by an empty one, since it imports everything.
LIST_BUILD_MODULES = """
import sys, types
sys.modules["micro"] = types.ModuleType("micro")
sys.modules["micro"].__path__ = [sys.argv[1]]
import micro.backends.host.build
print(*(name for name in sys.modules if name.startswith("micro.")))
"""


def convert_compiled(emit_conversion, values, source_type, result_dtype):
    module, pointer = ir.Module(), ir.PointerType()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer, pointer]), "convert")
    b = ir.IRBuilder(function.append_basic_block())
    vector = b.load(function.args[0], typ=ir.VectorType(source_type, 64), align=1)
    b.store(emit_conversion(b, vector), function.args[1], align=1)
    b.ret_void()
    code = HOST.create_machine().emit_object(llvm.parse_assembly(str(module)))
    _engine, addresses = library.link_object(code, HOST, ["convert"])
    convert = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(addresses["convert"])
    results = np.empty(len(values), result_dtype)
    for start in range(0, len(values), 64):
        convert(values[start:].ctypes.data, results[start:].ctypes.data)
    return results


def assert_same_floats(actual, expected):
    is_nan = np.isnan(expected)
    assert np.array_equal(np.isnan(actual), is_nan)
    assert actual[~is_nan].tobytes() == expected[~is_nan].tobytes()


def test_every_float16_is_extended_as_numpy_does():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        assert_same_floats(convert_compiled(extend_float16, halves, I16, np.float32), halves.astype(np.float32))


def test_every_rounding_boundary_of_float16_is_as_in_numpy():
    multiples = np.arange(1 << 20, dtype=np.uint32) << 12  # every float16, and every tie between two
    floats = np.concatenate([multiples - 1, multiples, multiples + 1]).view(np.float32)
    with np.errstate(all="ignore"):
        assert_same_floats(convert_compiled(round_to_float16, floats, F32, np.float16), floats.astype(np.float16))


def test_an_unresolved_symbol_is_an_error(capfd):
    module = llvm.parse_assembly("declare void @absent()\ndefine void @entry() {\ncall void @absent()\nret void\n}")
    with pytest.raises(MicroError, match="a symbol is unresolved"):
        library.link_object(HOST.create_machine().emit_object(module), HOST, ["entry"])
    assert "absent" in capfd.readouterr().err


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content[:5],
        lambda content: b"?" + content[1:],
    ],
)
def test_a_damaged_cache_file_is_rebuilt(tmp_path, monkeypatch, corrupt):
    builds = []

    def record_build(target, precision):
        builds.append(precision)
        return precision.encode() * 20

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(library, "compile_kernels", record_build)
    load_objects = library.load_object_files.__wrapped__
    expected = load_objects(HOST)
    (path,) = tmp_path.rglob("float16.o")
    path.write_bytes(corrupt(path.read_bytes()))
    assert load_objects(HOST) == load_objects(HOST) == expected
    assert builds[2:] == ["float16"]


def test_the_cache_key_covers_every_module_that_the_build_imports():
    imported = subprocess.check_output([sys.executable, "-c", LIST_BUILD_MODULES, PACKAGE_DIRECTORY], text=True).split()
    assert set(read_build_sources()) == set(imported)


def test_the_cache_key_follows_imports_into_any_directory(tmp_path, monkeypatch):
    package = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "micro", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(kernel_cache, "PACKAGE_DIRECTORY", package)
    with (package / "kernels/dense.py").open("a") as file:
        file.write("from micro.moved.nested import constants\n")
    (package / "moved/nested").mkdir(parents=True)
    (package / "moved/nested/constants.py").write_text("SIZE = 1")
    key = KernelCache(HOST).key
    (package / "cli/__init__.py").write_text("")
    assert KernelCache(HOST).key == key
    (package / "moved/nested/constants.py").write_text("SIZE = 2")
    assert KernelCache(HOST).key != key


@pytest.fixture
def unusable_home(tmp_path, monkeypatch):
    if os.name != "posix":
        pytest.skip("HOME is POSIX's")
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "ZIG_GLOBAL_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)


def test_kernels_are_cached_with_an_unusable_home(unusable_home):
    KernelCache(HOST).write_object("float32", b"code")
    assert KernelCache(HOST).read_object("float32") == b"code"


def test_a_temporary_directory_that_others_can_write_is_no_cache(unusable_home):
    find_cache_directory("microtrain").parent.chmod(0o777)
    KernelCache(HOST).write_object("float32", b"code")
    assert find_cache_directory("microtrain") is KernelCache(HOST).read_object("float32") is None


def test_zig_compiles_with_an_unusable_home(unusable_home):
    pytest.importorskip("ziglang")
    image = link_image(
        {"entry.c": "int entry(void) { return 7; }"}, get_zig_command(ARCHITECTURES["armv7m"]), ["entry"]
    )
    assert image.content[:4] == bytes.fromhex("0720 7047")  # movs r0, #7; bx lr
