# Checks a buffer that the caller provides as an arena. Imported on first use. Written by microtrain.
import sys

import uctypes

_EXPORT_ID = 0


def claim_buffer(buffer, arena_bytes):
    # Returns the arena's address range, a list that is emptied when any package's trainer claims an overlapping one.
    view = memoryview(buffer)
    size, start = len(view) * len(bytes(view[:1])), uctypes.addressof(buffer)
    if size < arena_bytes:
        raise ValueError("arena has %d bytes; expected %d" % (size, arena_bytes))
    if start & 3:
        raise ValueError("arena must be 4-byte aligned")
    view[0] = view[0]  # raises if the buffer is read-only
    ranges = sys.modules.setdefault("_microtrain_arenas", [])  # addresses only, so it keeps no buffer alive
    for other in ranges[:]:
        if start < other[1] and other[0] < start + arena_bytes:
            ranges.remove(other)
            other.clear()
    ranges.append([start, start + arena_bytes])
    return ranges[-1]
