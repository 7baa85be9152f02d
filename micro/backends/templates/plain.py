# The kernels in plain Python, for any port. They match the native ones up to rounding, and allocate floats.
# Written by microtrain.
import math
import struct

import uctypes

_EXPORT_ID = 0


def cast_ptr(address, element):
    return uctypes.struct(address, {"all": (uctypes.ARRAY, element | 0x3FFFFFF)}).all


def make_decoder(element):
    return lambda spaces, pointer: cast_ptr(spaces[pointer & 3] + (pointer >> 2), element)


get_float_ptr, get_int_ptr = make_decoder(uctypes.FLOAT32), make_decoder(uctypes.INT32)
get_byte_ptr, get_int8_ptr = make_decoder(uctypes.UINT8), make_decoder(uctypes.INT8)


class HalfPtr:
    # Not through struct's "e", which on many ports rounds and overflows wrongly.

    def __init__(self, spaces, pointer):
        self.words = cast_ptr(spaces[pointer & 3] + (pointer >> 2), uctypes.UINT16)

    def __getitem__(self, i):
        word = self.words[i]
        exponent, mantissa = word >> 10 & 31, word & 1023
        if exponent == 31:
            size = float("nan" if mantissa else "inf")
        else:
            size = math.ldexp(mantissa + 1024 if exponent else mantissa, max(exponent, 1) - 25)
        return -size if word >> 15 else size

    def __setitem__(self, i, value):
        size = abs(value)
        if size < 65520:
            exponent = math.frexp(max(size, 2.0**-14))[1]
            word = (exponent + 13 << 10) + round(math.ldexp(size, 11 - exponent))
        else:
            word = 0x7C00 if size == size else 0x7E00
        self.words[i] = word | 0x8000 if value < 0 else word


def round_to_int(value):
    return round(value) if math.isfinite(value) else 0


def get_int(spaces, word):
    return word


def get_float(spaces, word):
    return struct.unpack("<f", struct.pack("<i", word))[0]


def dispatch(table, index, spaces):
    entry = ENTRY_POINTS[table[index] & 0xFF]
    return entry[0](*[entry[i](spaces, table[index + i]) for i in range(1, len(entry))]) or 0


def get_layout(buffer):
    view = memoryview(buffer)
    width = len(bytes(view[:1]))
    code = "f" if width == 4 and isinstance(view[0], float) else "b" if repr(buffer[:0]) == "array('b')" else "?"
    return len(view) * width << 8 | ord(code)


def call_routine(routine, table, *buffers):
    spaces = [uctypes.addressof(buffer) for buffer in buffers]
    return execute_routine(cast_ptr(uctypes.addressof(table), uctypes.INT32), routine, spaces)
