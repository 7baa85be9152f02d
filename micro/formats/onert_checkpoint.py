"""onert-micro's checkpoints. onert's own have the same header and different contents, so they are rejected.

header    magic 429, version 1, a reserved byte; the offsets of m, of v and of the footer; the tensor count N
section   N offsets by tensor index, 0 for a tensor that is not stored; then float32 data. Weights, then m, then v.
footer    steps, epochs
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from micro.base.errors import OMStatus, require
from micro.graph.model import Array, Tensor

HEADER, FOOTER = struct.Struct("<HBxIIII"), struct.Struct("<II")
MAGIC, VERSION = 429, 1

Section = dict[int, Array]  # by tensor index, in the order of the data


@dataclass(frozen=True)
class OnertCheckpoint:
    weights: Section
    moments: tuple[Section, ...]  # Adam's m and v of gradients summed over the batch, or empty
    steps: int
    epochs: int


def check(condition: object, cause: str) -> None:
    require(condition, f"cannot load the checkpoint: {cause}", OMStatus.FAIL_READ_CHECKPOINT_FILE)


def is_onert_checkpoint(content: bytes) -> bool:
    return content[:2] == MAGIC.to_bytes(2, "little")


def read_tensor_count(content: bytes) -> int:
    return int.from_bytes(content[HEADER.size - 4 : HEADER.size], "little")


def serialize_onert_checkpoint(checkpoint: OnertCheckpoint, tensor_count: int) -> bytes:
    body, starts = bytearray(), []
    for section in (checkpoint.weights, *checkpoint.moments):
        starts.append(HEADER.size + len(body))
        offsets, data = np.zeros(tensor_count, "<u4"), bytearray()
        for index, values in section.items():
            offsets[index] = starts[-1] + offsets.nbytes + len(data)
            data += values.astype("<f4").tobytes()
        body += offsets.tobytes() + data
    header = HEADER.pack(MAGIC, VERSION, *(starts[1:] or (0, 0)), HEADER.size + len(body), tensor_count)
    return header + body + FOOTER.pack(checkpoint.steps, checkpoint.epochs)


def parse_onert_checkpoint(content: bytes, tensors: Sequence[Tensor]) -> OnertCheckpoint:
    """The format has no shapes and no checksum, so every byte must be accounted for by `tensors`."""
    check(is_onert_checkpoint(content), f"it does not begin with onert-micro's magic number, {MAGIC}")
    check(len(content) >= HEADER.size + FOOTER.size, "it is truncated")
    _, version, m_start, v_start, footer, tensor_count = HEADER.unpack_from(content)
    check(version == VERSION, f"its version is {version}, and only {VERSION} is known")
    cause = "it is onert's, not onert-micro's, and omits the order of its tensors. Load a model exported by onert"
    check(tensor_count != sum(tensor.data is not None for tensor in tensors), cause)
    check(tensor_count == len(tensors), f"it is for a model of {tensor_count} tensors, and this one has {len(tensors)}")
    check(len(content) == footer + FOOTER.size, f"it has {len(content)} bytes; expected {footer + FOOTER.size}")
    bounds = [HEADER.size, m_start, v_start, footer] if m_start or v_start else [HEADER.size, footer]
    check(bounds == sorted(bounds), "its sections are out of order")
    weights, *moments = (parse_section(content, *span, tensors) for span in pairwise(bounds))
    check(all(section.keys() == weights.keys() for section in moments), "its moments do not match its weights")
    check(not moments or all(np.all(v >= 0) for v in moments[1].values()), "a second moment is negative")
    return OnertCheckpoint(weights, tuple(moments), *FOOTER.unpack_from(content, footer))


def parse_section(content: bytes, start: int, end: int, tensors: Sequence[Tensor]) -> Section:
    data_start = start + 4 * len(tensors)
    check(data_start <= end, "a section is too short for its table")
    offsets = np.frombuffer(content, "<u4", len(tensors), start).tolist()
    stored = sorted((offset, index) for index, offset in enumerate(offsets) if offset)
    check(stored and stored[0][0] == data_start, "a section's data does not follow its table")
    section = {}
    for (offset, index), (stop, _) in zip(stored, [*stored[1:], (end, 0)]):
        tensor = tensors[index]
        matches = tensor.data is not None and tensor.dtype == "float32" and stop - offset == 4 * tensor.size
        check(matches and stop <= end, f"it is damaged or for another model: entry {index} is not {tensor.name!r}")
        section[index] = np.frombuffer(content, "<f4", tensor.size, offset).reshape(tensor.shape)
        check(np.isfinite(section[index]).all(), f"its values for {tensor.name!r} are not finite")
    return section
