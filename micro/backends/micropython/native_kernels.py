"""The kernels as a native .mpy, written without the MicroPython SDK.

The module defines one viper function, `native`, whose body is position-independent code. Its only interpreter
dependency is mp_get_buffer, which the loader relocates. It allocates nothing, so it runs with the heap locked.
"""

import zlib

from micro.backends.c.kernels import generate_program_kernels
from micro.backends.c.toolchain import get_zig_command, link_image
from micro.backends.sources import read_template, render_template
from micro.hardware.architectures import Architecture
from micro.ir.program import Program

MPY_VERSION, MPY_SUBVERSION = 6, 3  # MicroPython 1.23 and later
SMALL_INT_BITS = 31
BYTECODE, VIPER, HAS_CHILDREN = 0, 2, 4
HAS_RELOCATIONS = 0x10
FIRST_FUNCTION_TABLE_ENTRY = 9  # among the relocation types
GET_BUFFER = 65  # its index in mp_fun_table, which the .mpy version fixes
MODULE_BODY = bytes.fromhex("000201 3200 1602 51 63")  # prelude; make function 0; store it as name 2; return None


class NativeKernels:
    def __init__(self, program: Program) -> None:
        self.kernels = generate_program_kernels(program)
        # A module left on the board by an earlier export has another fingerprint, and is not used.
        self.fingerprint = zlib.crc32((self.kernels + read_template("native_call.c")).encode()) >> 3

    def generate_source(self, entry: str) -> str:
        native_call = render_template("native_call.c", fingerprint=self.fingerprint)
        return "\n".join([self.kernels, native_call, read_template(entry)])

    def generate_sdk_files(self) -> dict[str, str]:
        """Returns the input files for MicroPython's native-module build."""
        return {"native.c": self.generate_source("native_sdk.c"), "Makefile": read_template("native_sdk.mk")}

    def build_mpy(self, architecture: Architecture) -> bytes:
        command = [*get_zig_command(architecture), "-fPIC", "-fvisibility=hidden", "-fno-jump-tables"]
        image = link_image({"native.c": self.generate_source("native_viper.c")}, command, ["entry"])
        word = image.addresses["get_buffer_address"] // architecture.word_bytes
        relocations = bytes([(FIRST_FUNCTION_TABLE_ENTRY + GET_BUFFER) << 1 | 1]) + encode_varint(word << 1) + b"\xff"
        names = ("native.py", "<module>", "native")
        return (
            bytes([ord("M"), MPY_VERSION, architecture.mpy_number << 2 | MPY_SUBVERSION, SMALL_INT_BITS])
            + (encode_varint(len(names)) + encode_varint(0))
            + b"".join(encode_varint(len(name) << 1) + name.encode() + b"\0" for name in names)
            + (encode_varint(len(MODULE_BODY) << 3 | HAS_CHILDREN | BYTECODE) + MODULE_BODY + encode_varint(1))
            + (encode_varint(len(image.content) << 3 | VIPER) + image.content)
            + (encode_varint(HAS_RELOCATIONS) + relocations)
        )


def encode_varint(number: int) -> bytes:
    digits = [number & 0x7F]
    while number := number >> 7:
        digits.insert(0, 0x80 | number & 0x7F)
    return bytes(digits)
