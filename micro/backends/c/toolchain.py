"""Cross-compiles with the `ziglang` wheel, and reads the linked ELF image."""

import importlib.util
import io
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from micro.base.cache import find_cache_directory
from micro.base.errors import require
from micro.hardware.architectures import Architecture

FLAGS = ("-O2", "-g0", "-ffreestanding", "-fomit-frame-pointer", "-fno-unroll-loops", "-fno-unwind-tables")
# With these, inner loops use post-indexed loads.
THUMB_FLAGS = ("-mllvm", "-lsr-preferred-addressing-mode=postindexed", "-mllvm", "-lsr-insns-cost=true")
LINKER_SCRIPT = """
ENTRY(%s)
SECTIONS {
    .text 0 : { KEEP(*(.text.entry)) *(.text*) }
    .rodata : { *(.rodata*) *(.srodata*) }
    .data : { *(.data*) *(.sdata*) *(.got*) *(.bss*) *(.sbss*) }
    /DISCARD/ : { *(.ARM.exidx*) *(.ARM.extab*) *(.eh_frame*) }
}
"""


class Image(NamedTuple):
    """A linked program, based at address 0: code, then constants."""

    content: bytes
    addresses: Mapping[str, int]
    sizes: Mapping[str, int]


def require_extra(extra: str, *modules: str) -> None:
    missing = [module for module in modules if not importlib.util.find_spec(module)]
    require(not missing, f"missing {' and '.join(missing)}: in microtrain's checkout, pip install '.[{extra}]'")


def get_zig_command(architecture: Architecture) -> list[str]:
    require_extra("native", "ziglang", "elftools")
    target = "-target", architecture.zig_target, f"-mcpu={architecture.zig_cpu}"
    return [sys.executable, "-m", "ziglang", "cc", *target, *FLAGS, *(THUMB_FLAGS if architecture.is_thumb else ())]


def link_image(source: Mapping[str, str], command: Sequence[str], keep: Sequence[str]) -> Image:
    """Compiles the files of `source` that end in .c. Code unreachable from the symbols in `keep` is discarded."""
    with tempfile.TemporaryDirectory() as directory:
        for name, text in {**source, "layout.ld": LINKER_SCRIPT % keep[0] + f"EXTERN({' '.join(keep)})"}.items():
            Path(directory, name).write_text(text, encoding="utf-8")
        command = [*command, "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections", "-Wl,-T,layout.ld"]
        command += [*(name for name in source if name.endswith(".c")), "-o", "image.elf"]
        environment = {"ZIG_GLOBAL_CACHE_DIR": str(find_cache_directory("zig") or directory), **os.environ}
        result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        require(result.returncode == 0, f"the C compiler failed:\n{result.stderr[-2000:]}")
        return read_image(Path(directory, "image.elf").read_bytes())


def read_image(content: bytes) -> Image:
    from elftools.elf.elffile import ELFFile

    sections = {section.name: section for section in ELFFile(io.BytesIO(content)).iter_sections()}
    require(".data" not in sections or not sections[".data"].data_size, "the compiled code has writable data")
    image = bytearray(sections[".text"].data())
    if ".rodata" in sections:
        image += bytes(sections[".rodata"]["sh_addr"] - len(image)) + sections[".rodata"].data()
    symbols = list(sections[".symtab"].iter_symbols())
    return Image(bytes(image), {s.name: s["st_value"] for s in symbols}, {s.name: s["st_size"] for s in symbols})
