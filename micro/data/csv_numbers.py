"""The notation of numbers in a CSV file: the decimal mark, thousands separators, units and currencies."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

CURRENCY = r"[A-Z]{0,2}[$\xa2-\xa5\u20a0-\u20c0]|USD|EUR|GBP|CHF|JPY|CNY|INR"
FIELD_NAME = r"[^\W\d][\w .()/\[\]-]{0,40}(?<! \d\d)(?<! \d)[:=]"  # the Serial Plotter's ax:1.0, not Mar 1 10:00
UNIT = r"[^\d\s.,:/_+(-][^\d\s]{0,11}(?:(?<=[ms^-])[123])?"
GROUP_SEPARATORS = " '\u2019\xa0\u202f"
NUMBER = re.compile(
    rf"(?P<open>\()?(?P<sign>[+-]?)(?P<prefix>{CURRENCY}|{FIELD_NAME}|[(\[{{<]|)\s*"
    rf"(?P<digits>[+-]?(?:\d{{1,3}}(?:[.,{GROUP_SEPARATORS}]\d{{2,3}})*[.,{GROUP_SEPARATORS}]\d{{3}}(?:[.,]\d+)?"
    rf"|\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?)\s*(?P<suffix>{UNIT}|)(?(open)\))"
)
AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
MAX_NUMBER_LENGTH = 200


class Affix(NamedTuple):
    prefix: str = ""
    suffix: str = ""


class NumberParts(NamedTuple):
    affix: Affix
    digits: str
    is_negated: bool  # by a sign in front of the prefix, or by accounting parentheses


@lru_cache(1 << 14)
def split_number(cell: str) -> NumberParts | None:
    match = len(cell) <= MAX_NUMBER_LENGTH and NUMBER.fullmatch(cell.replace("\N{MINUS SIGN}", "-"))
    if not match:
        return None
    affix = Affix(match["prefix"], match["suffix"])
    return NumberParts(affix, match["digits"], bool(match["open"]) or match["sign"] == "-")


def is_number(cell: str) -> bool:
    return split_number(cell) is not None


def is_bare_number(cell: str) -> bool:
    parts = split_number(cell)
    return parts is not None and not any(parts.affix)


def find_affix(cells: Sequence[str]) -> Affix:
    """Returns the most common affix in `cells`."""
    counts = Counter(parts.affix for parts in map(split_number, cells) if parts)
    return counts.most_common(1)[0][0] if counts else Affix()


def get_other_mark(mark: str) -> str:
    return "," if mark == "." else "."


@cache
def compile_grouped_pattern(decimal: str) -> re.Pattern[str]:
    separator = f"[{get_other_mark(decimal)}{GROUP_SEPARATORS}]"
    groups = rf"(?:(?:{separator}\d{{3}})*|(?:,\d\d)*){separator}\d{{3}}"  # the second form is the Indian one
    return re.compile(rf"[+-]?[1-9]\d{{0,2}}{groups}(?:[{decimal}]\d+)?")


def parse_number(cell: str, affix: Affix, decimal: str) -> float:
    """Returns NaN unless the cell is a number with exactly this affix and decimal mark."""
    parts = split_number(cell)
    if not parts or parts.affix != affix:
        return math.nan
    digits, separator = parts.digits, get_other_mark(decimal)
    if compile_grouped_pattern(decimal).fullmatch(digits):
        digits = re.sub(f"[{separator}{GROUP_SEPARATORS}]", "", digits)
    try:
        value = float(digits.replace(separator, "?").replace(decimal, "."))
    except ValueError:
        return math.nan
    return -value if parts.is_negated else value


def infer_decimal_mark(columns: Sequence[Sequence[str]], delimiter: str) -> tuple[str | None, str | None]:
    """Returns the mark, or a cell such as 1.203 that is ambiguous, or neither if all numbers are integers."""
    votes: Counter[str] = Counter()
    ambiguous_cells: list[tuple[str, str, bool]] = []
    for cells in columns:
        numbers = {cell: parts.digits for cell in cells if (parts := split_number(cell))}
        integers = [digits for digits in numbers.values() if digits.lstrip("+-").isdecimal()]
        is_ungrouped = any(len(digits.lstrip("+-")) > 3 for digits in integers)
        for cell, digits in numbers.items():
            if not (marks := re.findall("[.,]", digits)):
                continue
            if AMBIGUOUS_NUMBER.fullmatch(digits) and not is_ungrouped:
                ambiguous_cells.append((cell, marks[0], bool(integers)))
            else:  # a mark that repeats, as in 1.234.567, is the thousands separator
                votes[marks[-1] if marks.count(marks[-1]) == 1 else get_other_mark(marks[-1])] += 1
    if votes:
        return max(".,", key=votes.__getitem__), None
    usual_mark = "," if delimiter == ";" else "."
    for cell, mark, is_beside_integers in ambiguous_cells:
        if mark != usual_mark or (is_beside_integers and delimiter != ","):
            return None, cell
    return (usual_mark if ambiguous_cells else None), None
