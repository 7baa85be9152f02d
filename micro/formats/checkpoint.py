"""The checkpoint file, which the host, C and MicroPython all read and write. docs/checkpoints.md has its layout."""

import json
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from micro.base.errors import MicroError, OMStatus, require

MAGIC = b"MTCK"
VERSION = 1
HEADER = struct.Struct("<4sIIII")  # magic, version, identity, sequence number, total length
SECTION_HEADER = struct.Struct("<II")  # a section's tag and size
CHECKSUM = struct.Struct("<I")
READ_ERROR = OMStatus.FAIL_READ_CHECKPOINT_FILE


def compute_tag(name: str) -> int:
    return zlib.crc32(name.encode())


MANIFEST = compute_tag("manifest")
PREFIX_LENGTH_TAG = compute_tag("prefix length")
PREFIX_CHECKSUM = compute_tag("prefix checksum")
WORD_SECTION = struct.Struct("<III")  # a section header and one word
RUN_RECORD_KEYS = {"checksums", "data", "shuffle", "notes", "scaling"}  # keys that `fit` adds to the manifest


@dataclass(frozen=True)
class Checkpoint:
    identity: int  # of the model and of its trainable parameters
    manifest: Mapping[str, Any]  # used only by the host: devices write it, and never read it
    sections: Mapping[int, bytes]  # by tag; a reader ignores those it does not know


def encode_manifest(manifest: Mapping[str, Any]) -> bytes:
    text = json.dumps(manifest, separators=(",", ":")).encode()
    return SECTION_HEADER.pack(MANIFEST, len(text)) + text


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    """The run record has no size limit, so it goes last, after a checksummed prefix that is all a device reads."""
    manifest = encode_manifest(checkpoint.manifest)
    sections = b"".join(SECTION_HEADER.pack(tag, len(data)) + data for tag, data in checkpoint.sections.items())

    def pack_header(body_bytes: int) -> bytes:
        return HEADER.pack(MAGIC, VERSION, checkpoint.identity, 0, HEADER.size + body_bytes + CHECKSUM.size)

    if RUN_RECORD_KEYS.isdisjoint(checkpoint.manifest):
        return append_checksum(pack_header(len(manifest) + len(sections)) + manifest + sections)
    prefix_body_bytes = len(sections) + 2 * WORD_SECTION.size
    prefix = pack_header(prefix_body_bytes + len(manifest))
    prefix += WORD_SECTION.pack(PREFIX_LENGTH_TAG, 4, HEADER.size + prefix_body_bytes)
    prefix += sections + SECTION_HEADER.pack(PREFIX_CHECKSUM, CHECKSUM.size)
    return append_checksum(append_checksum(prefix) + manifest)


def append_checksum(content: bytes) -> bytes:
    return content + CHECKSUM.pack(zlib.crc32(content))


def decode_checkpoint(content: bytes) -> Checkpoint:
    """Ignores bytes after the checksum, so `content` may be a dump of a whole flash slot."""
    require(content.startswith(MAGIC), "this is not a microtrain checkpoint: wrong magic number", READ_ERROR)
    require(len(content) >= HEADER.size, "the checkpoint is truncated", READ_ERROR)
    _, version, identity, _, length = HEADER.unpack_from(content)
    require(version == VERSION, f"the checkpoint has format {version}, and this release reads {VERSION}", READ_ERROR)
    require(len(content) >= length, f"the checkpoint is truncated: {len(content):,} of {length:,} bytes", READ_ERROR)
    end = length - CHECKSUM.size
    is_intact = end >= HEADER.size and content[end:length] == CHECKSUM.pack(zlib.crc32(content[:end]))
    require(is_intact, "the checkpoint is damaged: its checksum is wrong", READ_ERROR)
    sections, offset = {}, HEADER.size
    while offset + SECTION_HEADER.size <= end:
        tag, size = SECTION_HEADER.unpack_from(content, offset)
        offset += SECTION_HEADER.size + size
        if tag not in (PREFIX_LENGTH_TAG, PREFIX_CHECKSUM):
            sections[tag] = content[offset - size : offset]
    require(offset == end, "the checkpoint is damaged: its section sizes do not match its length", READ_ERROR)
    try:
        return Checkpoint(identity, dict(json.loads(sections.pop(MANIFEST))), sections)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise MicroError("the checkpoint is damaged: it has no readable manifest", READ_ERROR) from error
