"""Sample validation, batch buffering, and the replay store with its shuffle."""

from micro.kernels.contracts import entry_point, noinline
from micro.kernels.primitives import *
from micro.kernels.state import CounterIndex, Status

INFINITY_BITS = 0x7F800000  # Finiteness is tested on bits, since a C compiler may assume that no float is NaN.
SHUFFLE_ROUNDS = 8


@entry_point(writes="peak[1]", reads="x[size]")
def check_sample(peak: IntPtr, x: ActivationPtr, size: int, accumulate: int, failure: int) -> int:
    """Writes the bits of the largest magnitude to `peak`, and returns the status `failure` if that is not finite."""
    bits = peak[0] if accumulate else 0
    for i in range(0, size, LANES):
        bits = update_peak(bits, load(x, i, size - i), size - i)
    peak[0] = bits
    return failure if bits >= INFINITY_BITS else Status.OK


@entry_point(writes="peak[1]", reads="t[size]")
def check_real_targets(peak: IntPtr, t: FloatPtr, size: int, accumulate: int) -> int:
    """As `check_sample`, for values that are float32 in every precision."""
    bits = peak[0] if accumulate else 0
    for i in range(0, size, LANES):
        bits = update_peak(bits, load(t, i, size - i), size - i)
    peak[0] = bits
    return Status.BAD_TARGET if bits >= INFINITY_BITS else Status.OK


@entry_point(reads="t[size]")
def check_class_targets(t: IntPtr, size: int, highest: float, whole: int) -> int:
    """`t` holds the bits of floats, which must be in [0, `highest`]."""
    for i in range(size):
        magnitude = t[i] & 0x7FFFFFFF
        if magnitude > (0 if t[i] < 0 else to_bits(highest)):
            return Status.BAD_TARGET
        if whole != 0 and float(int(from_bits(magnitude))) != from_bits(magnitude):
            return Status.BAD_TARGET
    return Status.OK


@entry_point(reads="y[size]")
def check_result(y: IntPtr, size: int) -> int:
    """`y` holds the bits of floats."""
    for i in range(size):
        if y[i] & INFINITY_BITS == INFINITY_BITS:
            return Status.NOT_FINITE
    return Status.OK


@entry_point(writes="table[rows * size]", reads="x[size], index[1]")
def write_row(table: BytePtr, x: BytePtr, index: IntPtr, rows: int, size: int) -> int:
    if index[0] < 0 or index[0] >= rows:
        return Status.STORE_FULL
    copy_bytes(table, index[0] * size, x, 0, size)
    return Status.OK


@entry_point(writes="y[size]", reads="table[rows * size], index[1]")
def read_row(y: BytePtr, table: BytePtr, index: IntPtr, rows: int, size: int) -> int:
    if index[0] < 0 or index[0] >= rows:
        return Status.STORE_EMPTY
    copy_bytes(y, 0, table, index[0] * size, size)
    return Status.OK


@entry_point(writes="counter[1]")
def increment_counter(counter: IntPtr) -> None:
    counter[0] += 1


@entry_point(reads="counters[CounterIndex.COUNT]")
def require_pending_count(counters: IntPtr, needed: int) -> int:
    return Status.DONE if counters[CounterIndex.PENDING_COUNT] < needed else Status.OK


@entry_point(writes="table[rows * size]", reads="counters[CounterIndex.COUNT]")
def pad_partial_batch(table: BytePtr, counters: IntPtr, rows: int, size: int, repeat: int) -> None:
    """Later kernels run on all rows. Zero rows add no gradient; copies of row 0 keep the forward pass finite."""
    for r in range(max(1, counters[CounterIndex.PENDING_COUNT]), rows):
        if repeat:
            copy_bytes(table, r * size, table, 0, size)
        else:
            clear_bytes(table, r * size, size)


@noinline
def mix_bits(x: int, key: int) -> int:
    """Mixes 15 bits. No product exceeds 2**30, so C, numba and MicroPython's small integers all agree."""
    x = ((x ^ key) & 0x7FFF) * 0x5A35 & 0x7FFF
    x = (x ^ x >> 7) * 0x2C1B & 0x7FFF
    return x ^ x >> 8


@noinline
def permute_index(position: int, size: int, seed: int, epoch: int) -> int:
    """Returns the sample index at `position` of an epoch. A Feistel network needs no memory for the permutation."""
    bits = 2
    while (size - 1) >> bits >> bits:
        bits += 1
    mask = (1 << bits) - 1
    low_key = mix_bits(mix_bits(seed, seed >> 15), epoch)
    high_key = mix_bits(mix_bits(epoch, epoch >> 15), seed + 0x1234)
    sample = size
    while sample >= size:  # Cycle walking: the network's domain is a power of four, so repeat until in range.
        left = position >> bits
        right = position & mask
        for round_index in range(SHUFFLE_ROUNDS):
            mixed = left ^ mix_bits(right + low_key, high_key + round_index * 0x0F1D) & mask
            left = right
            right = mixed
        position = left << bits | right
        sample = position
    return sample


@noinline
def advance_position(counters: IntPtr, epoch_size: int) -> None:
    counters[CounterIndex.EPOCH_POSITION] += 1
    if counters[CounterIndex.EPOCH_POSITION] >= epoch_size:
        counters[CounterIndex.EPOCH_POSITION] = 0
        counters[CounterIndex.EPOCH] = (counters[CounterIndex.EPOCH] + 1) & 0x3FFFFFFF


@entry_point(writes="picked[1], counters[CounterIndex.COUNT]")
def select_stored_sample(picked: IntPtr, counters: IntPtr) -> int:
    stored = counters[CounterIndex.STORED_COUNT]
    if stored < 1:
        return Status.STORE_EMPTY
    if counters[CounterIndex.EPOCH_POSITION] < 0 or counters[CounterIndex.EPOCH_POSITION] >= stored:
        counters[CounterIndex.EPOCH_POSITION] = 0
    position = counters[CounterIndex.EPOCH_POSITION]
    picked[0] = permute_index(position, stored, counters[CounterIndex.SEED], counters[CounterIndex.EPOCH])
    advance_position(counters, stored)
    return Status.OK


@entry_point()
def return_status(status: int) -> int:
    """Replaces a routine that the program does not support."""
    return status
