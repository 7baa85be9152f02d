"""Recognizes clock columns, and finds the gaps and restarts of a recording in them."""

import calendar
import re
from collections.abc import Sequence

import numpy as np

from micro.graph.model import Array

SECONDS_PER_DAY = 86400
MIN_GAP_PERIODS, MAX_JITTER_PERIODS = 2.5, 20
MAX_DATETIME_LENGTH = 48
MONTHS = [month.name[:3].lower() for month in calendar.Month]  # English in every locale
DATETIME = re.compile(
    r"[\s\[]*(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?:(?P<first>\d{1,4}|[a-z]{3,9})[-/. ]+(?P<second>\d\d?|[a-z]{3,9})(?:[-/. ]+|, )(?P<third>\d{1,4})(?![\d:]))?"
    r"[t_, ]*(?:(?P<hours>\d{1,4}):(?P<minutes>\d\d)(?::(?P<seconds>\d\d))?(?:[.,:](?P<fraction>\d{1,9}))?"
    r"\s*(?P<meridiem>[ap]m)?\s*(?:z|utc|gmt|[a-z]{1,3}t)?"
    r"(?:(?P<zone_sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?)?[\s\]]*",
    re.IGNORECASE,
)


def match_datetime(text: str) -> re.Match[str] | None:
    match = DATETIME.fullmatch(text) if len(text) <= MAX_DATETIME_LENGTH else None
    if not match or not (match["first"] or match["hours"]):
        return None
    words = [field for field in match.group("first", "second") if field and field.isalpha()]
    return match if all(word[:3].lower() in MONTHS for word in words) else None


def parse_datetimes(cells: Sequence[str] | Array) -> Array:
    """Seconds, in two columns: with 01/02 read day first, and month first. NaN for a cell that is no date or time."""
    texts = np.ascontiguousarray(cells, str)
    codes = texts.view(np.uint32).reshape(len(texts), texts.itemsize // 4).astype(np.uint8)
    digits = codes - np.uint8(ord("0"))
    # Cells that differ only in their digits have their fields at the same offsets, so one match serves them all.
    layouts = (codes - digits * (digits < 10)).view(f"S{codes.shape[1]}").ravel()
    seconds, remaining = np.full((len(texts), 2), np.nan), np.arange(len(texts))
    while len(remaining):
        is_same = layouts[remaining] == layouts[remaining[0]]
        if match := match_datetime(str(texts[remaining[0]])):
            seconds[remaining[is_same]] = compute_seconds(match, digits[remaining[is_same]])
        remaining = remaining[~is_same]
    return seconds


def compute_seconds(match: re.Match[str], digits: Array) -> Array:
    def get_field(name: str) -> Array:
        start, end = match.span(name)
        if match[name] and match[name].isalpha():
            return np.full(len(digits), MONTHS.index(match[name][:3].lower()) + 1)
        return np.asarray(digits[:, start:end] @ 10 ** np.arange(end - start)[::-1])

    def count_days(year: str, month: str, day: str) -> Array:
        months = (get_field(year) + (2000 if len(match[year]) <= 2 else 0) - 1970) * 12 + get_field(month) - 1
        return np.asarray(months.astype("datetime64[M]").astype("datetime64[D]").astype(int) + get_field(day) - 1)

    hours = get_field("hours")
    if match["meridiem"]:
        hours = hours % 12 + 12 * (match["meridiem"].lower() == "pm")
    zone_minutes = (get_field("zone_hours") * 60 + get_field("zone_minutes")) * (-1 if match["zone_sign"] == "-" else 1)
    seconds = (hours * 60 + get_field("minutes") - zone_minutes) * 60 + get_field("seconds")
    seconds = (seconds + get_field("fraction") / 10 ** len(match["fraction"] or ""))[:, None]
    if not match["first"]:
        return np.asarray(seconds)
    orders = [("third", "second", "first"), ("third", "first", "second")]
    if match["first"].isdecimal() and len(match["first"]) == 4:
        orders = [("first", "second", "third")]
    return np.asarray(seconds + np.stack([count_days(*order) for order in orders], axis=1) * SECONDS_PER_DAY)


def is_clock(values: Array, min_rising_fraction: float = 0) -> bool:
    """Rarely decreasing: a logger's clock may repeat a value, and restarts with the logger."""
    steps = np.diff(values[np.isfinite(values)].astype(float))
    rise_count, fall_count = int((steps > 0).sum()), int((steps < 0).sum())
    is_rarely_falling = fall_count < 0.05 * len(steps) or 6 * fall_count <= rise_count
    return rise_count > max(fall_count, min_rising_fraction * len(steps)) and is_rarely_falling


def find_clock_breaks(clock: Array, is_time_of_day: bool = False) -> Array:
    """The row indices at which the clock jumps backward, or forward by more than its jitter."""
    rows = np.flatnonzero(np.isfinite(clock))
    steps = np.diff(clock[rows].astype(float, copy=False))
    if is_time_of_day:
        steps[steps < -SECONDS_PER_DAY / 2] += SECONDS_PER_DAY
    if (steps < 0).sum() > (steps > 0).sum():  # the newest row comes first
        steps = -steps
    if not (steps > 0).any():
        return rows[:0]
    # Repeated values do not count, so the period of a coarse clock is its resolution.
    period, long_step = np.quantile(steps[steps > 0], [0.5, 0.9], method="lower")
    max_step = np.clip(2 * long_step, MIN_GAP_PERIODS * period, MAX_JITTER_PERIODS * period)
    indices = np.flatnonzero((steps < 0) | (steps > max_step))
    row_counts = rows[indices + 1] - rows[indices]  # more than 1 across rows without a timestamp
    is_break = (steps[indices] < 0) | (steps[indices] > max_step + (row_counts - 1) * period)
    return np.asarray(rows[indices[is_break] + 1])


def find_datetime_breaks(columns: Sequence[Array]) -> Array:
    """For results of `parse_datetimes`. A column of dates and a column of times of day make one clock."""
    dates = [column for column in columns if not (column[:1000] % SECONDS_PER_DAY > 0).any()]
    times = [column for column in columns if not any(column is date for date in dates)]
    clock = (times or dates)[0]
    is_time_of_day = not (clock >= SECONDS_PER_DAY).any()
    if dates and times and is_time_of_day:
        clock, is_time_of_day = clock + dates[0], False
    readings = clock.T[:1] if np.array_equal(clock[:, 0], clock[:, 1]) else clock.T
    return min((find_clock_breaks(reading, is_time_of_day) for reading in readings), key=len)
