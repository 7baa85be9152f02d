# Streamed checkpoints and the self-test. Imported on first use. Written by microtrain.
import math
import os
import struct
from array import array

from . import NATIVE, _open_data, model

try:
    from binascii import crc32
except ImportError:  # ESP8266 and SAMD21

    def crc32(data, checksum=0):
        # In 16-bit halves, as larger integers allocate.
        high, low = checksum >> 16 ^ 0xFFFF, checksum & 0xFFFF ^ 0xFFFF
        for byte in data:
            low ^= byte
            for _ in range(8):
                mask = -(low & 1)
                low = (low >> 1 | (high & 1) << 15) ^ 0x8320 & mask
                high = high >> 1 ^ 0xEDB8 & mask
        return (high ^ 0xFFFF) << 16 | low ^ 0xFFFF


_EXPORT_ID = 0
_CHUNK = 256
_HEADER = "<4sIIII"  # magic, version, identity, sequence number, length
_HEADER_BYTES = 20


def _compute_digest(trainer):
    checksum = 0
    for _, offset, size, flags in model.SECTIONS:
        if not flags & model.IN_STORE:
            checksum = crc32(trainer.arena[offset : offset + size], checksum)
    return checksum


def run_self_test(trainer):
    rate = trainer.arena[model.RATE_OFFSET : model.RATE_OFFSET + 4]  # as bytes: on some ports a float has only 30 bits
    saved_rate, rate[:] = bytes(rate), model.FACTORY_RATE
    counters = trainer._counters
    saved_guard, counters.outlier_guard = counters.outlier_guard, model.DISABLED_GUARD
    unused = not trainer.pending() and _compute_digest(trainer) == model.FACTORY_DIGEST
    if unused:
        sample, target = (array("f", range(size)) for size in (model.TEST_SAMPLE_SIZE, model.TARGET_SIZE))
        with _open_data(model.TEST_OFFSET) as file:
            file.readinto(sample)
            file.readinto(target)
        try:
            counters.input_is_int8 = 0
            first, sample[0] = sample[0], float("nan")
            rejects_nan = trainer._call(model.FEED, sample, target) == model.BAD_SAMPLE
            sample[0] = first
            for _ in range(model.TEST_STEPS):
                trainer._call(model.FEED, sample, target)
                trainer.flush()
            close = abs(trainer.loss() - model.TEST_LOSS) <= model.TEST_TOLERANCE
            passed = rejects_nan and (_compute_digest(trainer) == model.TEST_DIGEST if NATIVE else close)
        finally:
            trainer.restore()
    rate[:], counters.outlier_guard = saved_rate, saved_guard
    return model.IN_USE if not unused else model.OK if passed else model.SELF_TEST_FAILED


def _iter_chunks(trainer, manifest):
    yield struct.pack(_HEADER, model.MAGIC, model.VERSION, model.IDENTITY, 0, model.CHECKPOINT_BYTES)
    while chunk := manifest.read(_CHUNK):
        yield chunk
    for tag, offset, size, _ in model.SECTIONS:
        yield struct.pack("<II", tag, size)
        yield trainer.arena[offset : offset + size]


def _exists(path):
    try:
        return bool(os.stat(path))
    except OSError:
        return False


def _is_intact(file):
    header = file.read(_HEADER_BYTES)
    if len(header) < _HEADER_BYTES or header[:4] != model.MAGIC:
        return False
    checksum, left = crc32(header), struct.unpack(_HEADER, header)[4] - _HEADER_BYTES - 4
    while left > 0 and (chunk := file.read(min(left, _CHUNK))):
        checksum, left = crc32(chunk, checksum), left - len(chunk)
    return left == 0 and file.read(4) == struct.pack("<I", checksum)


def _verify_file(path):
    with open(path, "rb") as file:
        return _is_intact(file)


def _finish_rename(path):
    # FAT removes the target before a rename, so a power cut can leave only a complete .new file.
    # An incomplete one is from an interrupted first save.
    if not _exists(path) and _exists(path + ".new") and _verify_file(path + ".new"):
        os.rename(path + ".new", path)


def save(trainer, path, manifest):
    if trainer.pending():
        raise ValueError("samples are pending: call flush()")
    for _, offset, size, flags in model.SECTIONS:
        for start in range(offset, offset + size if flags & model.MUST_BE_FINITE else offset, _CHUNK):
            chunk = bytes(trainer.arena[start : min(start + _CHUNK, offset + size)])
            if not all(map(math.isfinite, array("f", chunk))):
                raise ValueError("weights are not finite")
    _finish_rename(path)
    checksum = 0
    with open(path + ".new", "wb") as file:
        for chunk in _iter_chunks(trainer, manifest):
            file.write(chunk)
            checksum = crc32(chunk, checksum)
        file.write(struct.pack("<I", checksum))
    if not _verify_file(path + ".new"):
        raise OSError("checkpoint verification failed")
    os.rename(path + ".new", path)


def _read_store(trainer, file, extents):
    # Loads a store of any capacity, if the row sizes match.
    tag, _, row_bytes = model.STORE_TABLES[-1]
    capacity = extents.get(tag, (0, 0))[1] // row_bytes
    expected_sizes = [(tag, capacity * row_bytes + 3 & -4) for tag, _, row_bytes in model.STORE_TABLES]
    expected_sizes.append((model.STORED_COUNT_TAG, 4))
    if not all(tag in extents and extents[tag][1] == size for tag, size in expected_sizes):
        return
    file.seek(extents[model.STORED_COUNT_TAG][0])
    stored = struct.unpack("<I", file.read(4))[0]
    if stored > capacity:
        return
    row_count = max(stored, min(capacity, model.STORE_SIZE))
    for tag, offset, row_bytes in model.STORE_TABLES:
        kept = 0
        for row in range(row_count):
            # A golden-ratio sequence samples sorted and interleaved classes evenly.
            if (row * 633 & 1023) * (row_count - row) >> 10 < model.STORE_SIZE - kept:
                file.seek(extents[tag][0] + row * row_bytes)
                file.readinto(trainer.arena[offset + kept * row_bytes :][:row_bytes])
                kept += 1
    trainer._counters.stored_count = min(stored, model.STORE_SIZE)


def load(trainer, path):
    _finish_rename(path)
    with open(path, "rb") as file:
        if not _is_intact(file):
            raise ValueError("not a checkpoint, or a damaged one")
        file.seek(0)
        _, version, identity, _, length = struct.unpack(_HEADER, file.read(_HEADER_BYTES))
        extents, position = {}, _HEADER_BYTES
        while version == model.VERSION and position + 8 <= length - 4:
            file.seek(position)
            tag, size = struct.unpack("<II", file.read(8))
            extents[tag] = position + 8, size
            position += 8 + size
        valid = identity == model.IDENTITY and position == length - 4
        for tag, _, size, flags in model.SECTIONS:
            if not flags & model.IN_STORE:
                valid = valid and (extents[tag][1] == size if tag in extents else flags & model.IS_OPTIONAL)
        if not valid:
            raise ValueError("checkpoint is of another model or training settings")
        trainer._restore_sections(model.IS_OPTIONAL)
        for tag, offset, size, flags in model.SECTIONS:
            if tag in extents and not flags & model.IN_STORE:
                file.seek(extents[tag][0])
                file.readinto(trainer.arena[offset : offset + size])
        if model.STORE_SIZE:
            _read_store(trainer, file, extents)
