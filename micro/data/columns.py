"""Chooses which columns of a table are features, labels and clocks."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from micro.base.errors import MicroError, OMStatus, require
from micro.data.csv_numbers import infer_decimal_mark, is_bare_number, is_number, parse_number, split_number
from micro.data.csv_table import CsvTable
from micro.data.csv_text import raise_data_error
from micro.data.labels import LABEL_NAME, MISSING_VALUES, abbreviate_list, fold_case
from micro.data.timestamps import is_clock, match_datetime
from micro.graph.model import Array

TIME_NAME = r"((date)?[ _]?time(stamp)?|date|ts|millis|micros)([ _]?[(\[]?[mun\xb5\u03bc]?s(ec)?[)\]]?)?"
NON_FEATURE_NAME = re.compile(rf"{TIME_NAME}|index|id|unnamed: 0|")
CLOCK_NAME = re.compile(rf"{TIME_NAME}|t|t_[mun]?s|.*(time|elapsed|epoch|clock|tick).*|sec(ond)?s")
# Hexadecimal, a symbol in front, a trailing minus, or a decimal number among words.
UNSUPPORTED_NUMBER = re.compile(
    r"0x[\da-fA-F]+|[^\w#]{1,3}\d[\d.,]*|[\d.,]+-|(\D{1,8} )?-?\d+[.,]\d+( [^\d]+)?|\d+ [^\d]{1,8} \w"
)
MAX_AFFIXED_CLASS_COUNT = 20
MIN_CLOCK_ROW_COUNT = 20  # a measurement may rise for fewer rows by chance

type FeatureCountCheck = Callable[[int], bool]  # whether the model can take that many features
type ColumnEntries = tuple[Sequence[str], Sequence[str]]  # arguments of `find_columns`, for features and for labels
type ColumnGetter = Callable[[int], Array]  # from a column index to the values of consecutive rows


@dataclass(frozen=True)
class ColumnRoles:
    """Column indices in a table. `names` is empty without a header."""

    names: Sequence[str]
    features: list[int]
    labels: list[int]

    @property
    def has_unique_names(self) -> bool:
        counts = Counter(map(fold_case, self.names))
        used_names = [self.names[column] for column in self.features + self.labels if self.names]
        return all(name and counts[fold_case(name)] == 1 for name in used_names)

    def get_names(self, columns: list[int]) -> tuple[str, ...]:
        return tuple(self.names[column] if self.names and self.names[column] else str(column + 1) for column in columns)


def find_columns(entries: Sequence[str], names: Sequence[str], column_count: int) -> list[int]:
    """Each entry is a name, a position from 1 (or from -1, the last), or a range such as ax:gz or 2:7."""
    keys = [fold_case(name) for name in names]

    def find_column(entry: str) -> int:
        if (key := fold_case(entry)) in keys:
            require(keys.count(key) == 1, f"several columns are named {entry!r}: use the position of one")
            return keys.index(key)
        if re.fullmatch(r"-?\d{1,9}", entry) and 0 < abs(int(entry)) <= column_count:
            return int(entry) - 1 if int(entry) > 0 else column_count + int(entry)
        known = f"are {abbreviate_list(names)}" if any(names) else f"have only the positions 1 to {column_count}"
        message = f"the data has no column {entry!r}: its columns {known}. See `features` and `label`"
        raise MicroError(message, OMStatus.INVALID_DATA)

    columns: list[int] = []
    for entry in entries:
        bounds = entry.split(":", 1) if ":" in entry and fold_case(entry) not in keys else [entry]
        first, last = find_column(bounds[0]), find_column(bounds[-1])
        require(first <= last, f"the column range {entry!r} ends before it starts")
        columns += range(first, last + 1)
    return columns


def select_csv_columns(table: CsvTable, entries: ColumnEntries, fits_model: FeatureCountCheck) -> ColumnRoles:
    names = table.names
    numbers = {bound for entry in [*entries[0], *entries[1]] for bound in entry.split(":") if bound.isdecimal()}
    if not numbers <= set(names):  # under a header of 0, 1, 2, the entries are all names or all positions
        names = ["" if name.isdecimal() and int(name) <= table.column_count else name for name in names]
    features, labels = (find_columns(group, names, table.column_count) for group in entries)
    labels = labels or [infer_label_column(table, features)]
    if not features:
        others = [column for column in range(table.column_count) if column not in labels]
        features = [column for column in others if is_measurement(table, column) and not is_excluded(table, column)]
        if not any(re.fullmatch(TIME_NAME, fold_case(name)) for name in table.names):
            features = drop_leading_clocks(features, lambda column: parse_head(table, column), fits_model)
        require_no_substitute_clock(table, features, others)
    if not features:
        raise_data_error(table.path, "it has no column of numbers beside the label")
    return ColumnRoles(table.names, features, labels)


def require_no_substitute_clock(table: CsvTable, features: list[int], others: list[int]) -> None:
    """A leading clock or counter must not replace a feature that is missing, or is text such as True and False."""
    if len(features) < 2 or table.head_row_count < MIN_CLOCK_ROW_COUNT:
        return
    clock, cells = features[0], table.sample_columns
    texts = [column for column in others if column > clock and has_words(cells[column]) and len(set(cells[column])) > 1]
    name, *text_names = ColumnRoles(table.names, [], []).get_names([clock, *texts])
    if (texts or CLOCK_NAME.fullmatch(fold_case(name))) and is_clock(parse_head(table, clock), 0.95):
        detail = f", and column {text_names[0]!r} holds text" if texts else ""
        cause = f"column {name!r} increases like a clock{detail}: select the model's inputs with `features`"
        raise_data_error(table.path, cause)


def select_array_columns(table: Array, entries: ColumnEntries, fits_model: FeatureCountCheck) -> ColumnRoles:
    """For a 2-D array with its labels among its columns, by default in the last."""
    column_count, (feature_entries, label_entries) = table.shape[1], entries
    labels = find_columns(label_entries or ["-1"], [], column_count)
    if not label_entries:
        require_varying_label(table[:, -1])
    others = [column for column in range(column_count) if column not in labels]
    features = find_columns(feature_entries, [], column_count)
    return ColumnRoles([], features or drop_leading_clocks(others, lambda column: table[:, column], fits_model), labels)


def is_excluded(table: CsvTable, column: int) -> bool:
    """Whether the column's name marks it as a timestamp or an index."""
    if not table.names or (table.dialect.has_field_names and not table.names[column]):
        return False
    return bool(NON_FEATURE_NAME.fullmatch(fold_case(table.names[column])))


def is_measurement(table: CsvTable, column: int) -> bool:
    """Also true for mostly missing or invalid numbers, which must raise an error so that no column replaces them."""
    if table.is_numeric[column]:
        return True
    cells = set(table.sample_columns[column]) - {""}
    numbers = {*filter(is_number, cells), *filter(MISSING_VALUES.fullmatch, cells)}
    numbers.update(filter(UNSUPPORTED_NUMBER.fullmatch, cells))
    return 2 * len(numbers) > len(cells)


def parse_head(table: CsvTable, column: int) -> Array:
    cells = table.sample_columns[column][: table.head_row_count]
    decimal = infer_decimal_mark([cells], table.dialect.delimiter)[0] or "."
    return np.array([parse_number(cell, table.affixes[column], decimal) for cell in cells])


def is_identifier(values: Array) -> bool:
    """Integers that rarely change, such as the number of a subject or of a session."""
    return bool((values == np.round(values)).all() and (values[1:] != values[:-1]).sum() <= len(values) / 5)


def drop_leading_clocks(columns: list[int], get_column: ColumnGetter, fits_model: FeatureCountCheck) -> list[int]:
    """Drops surplus columns if they come first, and are a clock with any identifiers and counters beside it."""
    has_clock = False
    if fits_model(len(columns)):
        return columns
    for count, column in enumerate(columns):
        values = get_column(column)
        if fits_model(len(columns) - count):
            # If the first feature is a clock too, the count fits only because a measurement is missing.
            is_second_clock = len(values) >= MIN_CLOCK_ROW_COUNT and is_clock(values, min_rising_fraction=0.95)
            return columns[count:] if has_clock and not is_second_clock else columns
        if is_clock(values, min_rising_fraction=0.5 if column else 0):
            has_clock = True
        elif not is_identifier(values):
            break
    return columns


def find_numeric_clocks(columns: ColumnRoles, candidates: Sequence[int], get_column: ColumnGetter) -> list[int]:
    """Returns the columns that are named like a clock, and increase or decrease; else the unused ones that increase."""
    candidates = [column for column in candidates if column not in columns.labels]
    keys = {column: fold_case(columns.names[column]) for column in candidates if columns.names}
    named = [column for column, key in keys.items() if CLOCK_NAME.fullmatch(key)]
    named = [column for column in named if column not in columns.features or is_clock(get_column(column), 0.5)]
    if clocks := [column for column in named if re.fullmatch(TIME_NAME, keys[column]) or is_clock(get_column(column))]:
        return clocks
    unused = [column for column in candidates if column not in columns.features]
    return [column for column in unused if is_clock(get_column(column), 0 if column < min(columns.features) else 0.9)]


def find_datetime_clocks(table: CsvTable, columns: ColumnRoles) -> list[int]:
    heads = {column: cells[:100] for column, cells in enumerate(table.sample_columns) if not table.is_numeric[column]}
    dates = [column for column, cells in heads.items() if 2 * len([*filter(match_datetime, cells)]) > len(cells)]
    return [column for column in dates if column not in columns.features + columns.labels]


def infer_label_column(table: CsvTable, features: list[int]) -> int:
    """Returns the column that is named like a label, else the only one with words, else the last."""
    unused = sorted(set(range(table.column_count)) - set(features))
    if not unused:
        raise_data_error(table.path, "`features` selects every column, so none is left for the label")
    keys, cells = [fold_case(name) for name in table.names], table.sample_columns
    named = [column for column in unused if keys and LABEL_NAME.fullmatch(keys[column])]
    named_y = [column for column in unused if keys and keys[column] == "y" and "x" not in keys]  # so not an axis
    unused = [column for column in unused if table.is_numeric[column] or not match_datetime(cells[column][0])] or unused
    unused = [column for column in unused if not identifies_rows(table, column)] or unused
    textual = [column for column in unused if has_words(cells[column]) and not is_measurement(table, column)]
    varying = [column for column in textual if len(set(cells[column])) > 1]
    if not (candidates := named or varying or named_y):
        candidates = sorted({unused[-1], *(column for column in textual if may_vary_outside_sample(table, column))})
    if len(candidates) > 1:
        choices = abbreviate_list(ColumnRoles(table.names, [], []).get_names(candidates))
        raise_data_error(table.path, f"the label could be any of the columns {choices}: select one with `label`")
    return candidates[0]


def identifies_rows(table: CsvTable, column: int) -> bool:
    """Whether the column is a numeric timestamp, or text that never repeats, such as file names."""
    cells = table.sample_columns[column]
    if not table.is_numeric[column]:
        return len(set(cells)) == len(cells) >= MIN_CLOCK_ROW_COUNT and not is_measurement(table, column)
    is_named = table.names and re.fullmatch(TIME_NAME, fold_case(table.names[column]))
    return bool(is_named and is_clock(parse_head(table, column)))


def has_words(cells: Sequence[str]) -> bool:
    return 2 * sum(cell[:1].isalpha() for cell in cells) >= len(cells)


def may_vary_outside_sample(table: CsvTable, column: int) -> bool:
    """The sample of a large file can miss a rare class."""
    cell = table.sample_columns[column][0]
    return any(block.text.count(cell) < block.text.count("\n") for block in table.blocks[1:])


def is_named_like_label(table: CsvTable, column: int) -> bool:
    return bool(table.names and (LABEL_NAME.fullmatch(key := fold_case(table.names[column])) or key == "y"))


def require_varying_label(last_column: Array) -> None:
    """Image tables often have the label first. A constant last pixel, taken as the label, would be fit perfectly."""
    message = "the last column never changes, so it may not be the label: select one with `label`"
    require(len(last_column) < 2 or (last_column != last_column[0]).any(), message, OMStatus.INVALID_DATA)


def has_text_label(table: CsvTable, labels: list[int], class_names: Sequence[str]) -> bool:
    """Numbers with a unit are class names, such as 5kg and 10kg, if a few integers repeat."""
    if len(labels) > 1:
        return False
    cells = table.sample_columns[labels[0]]
    distinct_cells, class_keys = set(cells), set(map(fold_case, class_names))
    has_class_name = any(not is_bare_number(cell) and fold_case(cell) in class_keys for cell in distinct_cells)
    if has_class_name or not table.is_numeric[labels[0]]:
        return True
    has_unit = bool(re.search(r"[\w%]", table.affixes[labels[0]].suffix))
    is_integer = all(parts.digits.isdecimal() for parts in map(split_number, distinct_cells) if parts)
    return has_unit and is_integer and len(distinct_cells) <= min(MAX_AFFIXED_CLASS_COUNT, len(cells) // 2)
