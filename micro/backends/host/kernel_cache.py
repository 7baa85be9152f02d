"""Caches the kernels' object files on disk, keyed by a hash of all build inputs."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

import llvmlite

from micro.backends.host.target import Target
from micro.base.cache import find_cache_directory
from micro.base.errors import MicroError
from micro.base.files import write_file

PACKAGE_DIRECTORY = Path(__file__).parents[2]
BUILD_MODULE = "micro.backends.host.build"
IMPORT = re.compile(r"^ *(?:from (micro[\w.]*) import (\([^)]*\)|.*)|import (micro[\w.]*))", re.MULTILINE)
CHECKSUM_BYTES = hashlib.sha256().digest_size


def read_build_sources() -> dict[str, str]:
    """Maps module name to source for BUILD_MODULE, its transitive `micro` imports, and their packages.

    This runs at every start, where `ast` would be slow. The top package is excluded: it only lists the public names.
    """
    sources, visited, pending = {}, {"micro"}, [BUILD_MODULE]
    while pending:
        if (module := pending.pop()) in visited:
            continue
        visited.add(module)
        stem = PACKAGE_DIRECTORY.joinpath(*module.split(".")[1:])
        path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        if path.is_file():
            sources[module] = path.read_text(encoding="utf-8")
            pending.append(module.rpartition(".")[0])
            for parent, names, imported in IMPORT.findall(sources[module]):
                pending.append(parent or imported)
                if PACKAGE_DIRECTORY.joinpath(*parent.split(".")[1:]).is_dir():
                    pending += [f"{parent}.{name}" for name in re.findall(r"\w+", names)]
    return sources


class KernelCache:
    """Each file ends in a checksum, since LLVM crashes on a damaged object file."""

    def __init__(self, target: Target) -> None:
        inputs = target, llvmlite.__version__, sorted(read_build_sources().items())
        self.key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]
        root = os.environ.get("NUMBA_CACHE_DIR")
        directory = Path(root, "microtrain") if root else find_cache_directory("microtrain")
        self.directory = directory and directory / self.key

    def compute_checksum(self, precision: str, code: bytes) -> bytes:
        return hashlib.sha256(f"{self.key} {precision}".encode() + code).digest()

    def read_object(self, precision: str) -> bytes | None:
        """None if the file is missing or damaged."""
        with suppress(OSError):
            content = (self.directory / f"{precision}.o").read_bytes() if self.directory else b""
            code, checksum = content[:-CHECKSUM_BYTES], content[-CHECKSUM_BYTES:]
            if checksum == self.compute_checksum(precision, code):
                return code
        return None

    def write_object(self, precision: str, code: bytes) -> None:
        with suppress(OSError, MicroError):  # With no cache, the next run recompiles.
            if self.directory:
                self.directory.mkdir(parents=True, exist_ok=True)
                write_file(self.directory / f"{precision}.o", code + self.compute_checksum(precision, code))
