"""Rejects a sample whose magnitude is far above that of all earlier ones, before it enters the batch or the store.

A peak is the bits of the largest magnitude in a sample's features, or in its targets. A level is a peak on a
logarithmic scale that fits a byte: 0 for zero, 1 up to 1.125, and OCTAVE more for each doubling.
"""

from enum import IntEnum

from micro.kernels.contracts import entry_point, inline
from micro.kernels.primitives import *
from micro.kernels.state import CounterIndex, Status

ONE_BITS = 0x3F800000
LEVELS_PER_OCTAVE = 8
INT16_LEVEL = 15 * LEVELS_PER_OCTAVE - 1  # up to 30,720: the last level below that of 32,767
MAX_LEVEL = 31 * LEVELS_PER_OCTAVE  # below 2**31
MIN_HEADROOM = 5 * LEVELS_PER_OCTAVE
UNSTABLE_HEADROOM = 2 * LEVELS_PER_OCTAVE
INTEGER_LIMIT_HEADROOM = 3 * LEVELS_PER_OCTAVE
RETRACTION_HEADROOM = 10 * LEVELS_PER_OCTAVE
MIN_REJECTIONS = 32  # before a level shift is accepted
MAX_REJECTIONS = 250


class GuardIndex(IntEnum):
    """Indexes the bytes of CounterIndex.OUTLIER_GUARD. The first two also index the peaks."""

    FEATURES = 0  # the highest level accepted so far
    TARGETS = 1
    REJECTIONS = 2  # minus the samples accepted since
    CONFIRMED = 3  # one bit per level, set once more than one sample supports it
    COUNT = 4


class SampleSource(IntEnum):
    FEED = 0
    STORE_SAMPLE = 1
    REPLAY = 2


DISABLED_GUARD = MAX_LEVEL | MAX_LEVEL << 8 | 3 << 24  # the word with which every level is accepted


@inline
def get_level(peak: int) -> int:
    return max(1, ((peak - ONE_BITS) >> 20) + 1) if peak else 0


@inline
def get_limit(level: int, headroom: int) -> int:
    """The highest level that may follow `level`. A quiet sensor may become active, up to the range of an int16."""
    return min(level + headroom, max(INT16_LEVEL, level + MIN_HEADROOM))


@inline
def is_integer_limit(peak: int) -> int:
    """Whether `peak` is 2**n or 2**n - 1, from 32,767 up: typical of a failed read or a saturated ADC."""
    return 1 if peak >= 0x46FFFE00 and (peak + 0x200) & 0x7FFFFF <= 0x200 else 0


@entry_point(writes="guard[4]", reads="peaks[2], input_peak[1], counters[CounterIndex.COUNT]")
def reject_outlier(
    guard: BytePtr, peaks: IntPtr, input_peak: IntPtr, counters: IntPtr, source: int, start: int, stop: int,
    headroom: int, feature_levels: int, target_levels: int,
) -> int:  # fmt: skip
    """Checks peaks[start:stop]. `input_peak` is the features' peak in the caller's sample, before any frozen prefix.

    `feature_levels` and `target_levels` hold three bytes each, lowest first: the level that is always accepted, the
    limit while the guard has no level, and the level above which one update can make training diverge.
    """
    required_rejections = 0  # before this sample is accepted as a level shift
    for group in range(start, stop):
        level = get_level(peaks[group])
        if level > guard[group]:
            levels = target_levels if group == GuardIndex.TARGETS else feature_levels
            limit = levels >> 8 & 0xFF
            if guard[group]:
                limit = min(get_limit(guard[group], headroom), max(levels >> 16, guard[group] + UNSTABLE_HEADROOM))
            if level > MAX_LEVEL:
                return Status.OUTLIER
            is_suspect = guard[group] == 0 or level > guard[group] + INTEGER_LIMIT_HEADROOM
            peak = peaks[group] if group == GuardIndex.TARGETS else input_peak[0]
            if level > levels & 0xFF and is_suspect and is_integer_limit(peak) == 1:
                required_rejections = MAX_REJECTIONS
            elif level > max(limit, levels & 0xFF):
                required_rejections = max(required_rejections, min(MIN_REJECTIONS + level - limit, MAX_REJECTIONS))
    if source == SampleSource.REPLAY:  # Stored samples do not indicate the sensor's current level.
        if required_rejections:
            return Status.OUTLIER
    elif guard[GuardIndex.REJECTIONS] < required_rejections:
        guard[GuardIndex.REJECTIONS] += 1
        return Status.OUTLIER
    elif guard[GuardIndex.REJECTIONS]:
        guard[GuardIndex.REJECTIONS] = 0 if required_rejections else guard[GuardIndex.REJECTIONS] - 1
    status = Status.OK
    for index in range(start, stop):
        level = get_level(peaks[index])
        if guard[GuardIndex.CONFIRMED] >> index & 1 == 0 and level > 0 and guard[index] > 0:
            guard[GuardIndex.CONFIRMED] = guard[GuardIndex.CONFIRMED] | 1 << index
            if guard[index] > max(INT16_LEVEL, level + RETRACTION_HEADROOM):  # The first sample was the outlier.
                guard[index] = level
                if source == SampleSource.FEED:
                    status = Status.RETRACT_BATCH if counters[CounterIndex.PENDING_COUNT] else Status.RETRACT_STEP
        if level > guard[index]:
            guard[index] = level
    return status
