"""Recomputation for a recurrence too long to search: the forward pass is cut into intervals of equal length.

Only the results that cross a cut are kept. Every interval but the last runs again just before its backward pass, so the
added work is under one forward pass, the time to plan is linear, and each interval still rolls into loops.
"""

from itertools import accumulate
from math import sqrt

from micro.ir.calls import Buffer, BufferKind, CallGroup

CUT_WINDOW = 64  # steps, more than one time step has; a cut goes where the fewest bytes cross


class IntervalRecomputer:
    def __init__(self, groups: list[CallGroup]) -> None:
        self.groups = groups
        self.first_uses: dict[Buffer, int] = {}  # the time of the first step that mentions each buffer
        self.last_forward_use: dict[Buffer, int] = {}  # of each result
        self.needed_by_backward: set[Buffer] = set()
        self.passes: list[range] = []  # the long runs of steps with no gradient: one, or two with an overflow check
        start = 0
        for time, group in enumerate(groups):
            for buffer in group.buffers:
                first_use = self.first_uses.setdefault(buffer, time)
                if buffer in self.last_forward_use and first_use < start:
                    self.needed_by_backward.add(buffer)
                elif buffer in self.last_forward_use or (
                    first_use == time and group.is_pure and buffer in group.written
                ):
                    self.last_forward_use[buffer] = time
            if time == len(groups) - 1 or any(buffer.kind == BufferKind.GRADIENT for buffer in group.buffers):
                self.passes += [range(start, time)] * (time - start > CUT_WINDOW)
                start = time + 1
        self.passes = self.passes or [range(1)]  # too short to cut
        changes = [0] * (len(groups) + 1)
        for buffer, last in self.last_forward_use.items():
            changes[self.first_uses[buffer] + 1] += buffer.footprint
            changes[last + 1] -= buffer.footprint
        self.crossing_bytes = list(accumulate(changes))  # at a cut before each step

    def find_cuts(self, forward: range, length: int) -> list[int]:
        """The first step of each interval, and the end. The first interval takes the remainder."""
        ends = range(forward.stop - length, forward.start + CUT_WINDOW, -length)
        cuts = {min(range(end - CUT_WINDOW, end + 1), key=self.crossing_bytes.__getitem__) for end in ends}
        return [forward.start, *sorted(cuts), forward.stop]

    def estimate_bytes(self) -> tuple[float, float]:
        """What the backward pass needs of each forward step, and what one cut keeps."""
        total = sum(buffer.footprint for buffer in self.needed_by_backward)
        forward = self.passes[0]
        windows = (self.crossing_bytes[start : start + CUT_WINDOW] for start in forward[CUT_WINDOW::CUT_WINDOW])
        return max(1, total) / sum(map(len, self.passes)), max(1, min(map(min, windows), default=1))

    def find_best_length(self) -> int:
        """In steps. It minimizes the bytes of one interval plus those of all cuts."""
        step_bytes, cut_bytes = self.estimate_bytes()
        return max(2 * CUT_WINDOW, round(sqrt(len(self.passes[0]) * cut_bytes / step_bytes)))

    def find_length(self, bytes_to_save: int) -> int:
        """The longest interval that is estimated to save this much, or 0."""
        (step_bytes, cut_bytes), count = self.estimate_bytes(), len(self.passes[0])
        lengths = range(count - CUT_WINDOW, self.find_best_length(), -CUT_WINDOW // 4)
        return next((n for n in lengths if (count - n) * step_bytes - count // n * cut_bytes >= bytes_to_save), 0)

    def schedule(self, length: int) -> tuple[list[int], set[Buffer]]:
        """The steps to run, by their time, and the results that are kept across a cut."""
        interval_at: dict[int, range] = {}
        for forward in self.passes:
            cuts = self.find_cuts(forward, length)
            for interval in map(range, cuts[:-2], cuts[1:-1], strict=True):
                interval_at.update(dict.fromkeys(interval, interval))
        results = ((buffer, interval_at.get(self.first_uses[buffer])) for buffer in self.last_forward_use)
        intervals = {buffer: interval for buffer, interval in results if interval}
        kept = {buffer for buffer, interval in intervals.items() if self.last_forward_use[buffer] >= interval.stop}
        order, repeated = list[int](), set[range]()
        for time, group in enumerate(self.groups):
            for buffer in group.buffers:
                is_dropped = buffer in intervals and buffer not in kept and time > self.last_forward_use[buffer]
                if is_dropped and intervals[buffer] not in repeated:
                    repeated.add(intervals[buffer])
                    order += (earlier for earlier in intervals[buffer] if self.groups[earlier].is_pure)
            order.append(time)
        return order, kept

    def find_results(self, time: int) -> list[Buffer]:
        return [b for b in self.groups[time].buffers if b in self.last_forward_use and self.first_uses[b] == time]
