"""Loads the compiled kernels. They are model-independent, so they are built once per machine and cached."""

import ctypes
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm

from micro.backends.host.kernel_cache import BUILD_MODULE, PACKAGE_DIRECTORY, KernelCache
from micro.backends.host.target import Target
from micro.base.errors import MicroError, OMStatus, require

logger = logging.getLogger(__name__)

ARGUMENT_COUNTS = {"run_samples": 5, "fill_shuffled": 6}
PRECISIONS = ("float32", "float16")  # built together; the "int8" kernels are built when a program needs them
BUILD_LOCK = threading.Lock()


def compile_kernels(target: Target, precision: str) -> bytes:
    path = os.pathsep.join([str(PACKAGE_DIRECTORY.parent), *sys.path])
    environment = os.environ | {"NUMBA_OPT": "0", "NUMBA_DISABLE_JIT": "0", "PYTHONPATH": path}
    command = [sys.executable, "-P", "-m", BUILD_MODULE, precision, *target]
    process = subprocess.run(command, env=environment, capture_output=True, check=False)
    message = f"numba could not compile the kernels:\n{process.stderr.decode(errors='replace')}"
    require(process.returncode == 0, message, OMStatus.UNKNOWN_ERROR)
    return process.stdout


@cache
def load_object_files(target: Target, precisions: tuple[str, ...] = PRECISIONS) -> dict[str, bytes]:
    kernel_cache = KernelCache(target)
    objects = {precision: code for precision in precisions if (code := kernel_cache.read_object(precision))}
    if missing := [precision for precision in precisions if precision not in objects]:
        logger.info("Compiling the kernels with numba. This happens once, in under half a minute.")
        with ThreadPoolExecutor() as pool:
            for precision, code in zip(missing, pool.map(partial(compile_kernels, target), missing)):
                kernel_cache.write_object(precision, code)
                objects[precision] = code
    return objects


def link_object(code: bytes, target: Target, names: Iterable[str]) -> tuple[Any, Any]:
    """Returns the engine and the addresses of `names`, which both must outlive every call.

    ORC reports an unresolved symbol, where MCJIT would leave a call to address zero.
    """
    engine = llvm.create_lljit_compiler(target.create_machine())
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in names:
        builder.export_symbol(name)
    try:
        return engine, builder.link(engine, "kernels")
    except RuntimeError as error:
        message = f"cannot link the kernels for CPU {target.cpu!r}: a symbol is unresolved, which LLVM names on stderr"
        raise MicroError(message, OMStatus.UNKNOWN_ERROR) from error


class Library:
    """The functions of `driver`. ctypes releases the GIL while they run."""

    def __init__(self, precision: str) -> None:
        target = Target.detect_host()
        with BUILD_LOCK:
            code = load_object_files(target, PRECISIONS if precision in PRECISIONS else (precision,))[precision]
        self.engine, self.addresses = link_object(code, target, ARGUMENT_COUNTS)
        entries = (ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + n))(self.addresses[k]) for k, n in ARGUMENT_COUNTS.items())
        self.run_samples, self.fill_shuffled = entries


load_library = cache(Library)
