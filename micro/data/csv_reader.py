"""Reads the selected columns of a CSV file into arrays, one block of lines at a time."""

import array
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress, groupby

import numpy as np

from micro.base.validation import FLOAT32_MAX
from micro.data.csv_numbers import infer_decimal_mark, parse_number, split_number
from micro.data.csv_rows import SUBTOTAL_MARKER, ExcludedLines, select_data_rows
from micro.data.csv_table import MONITOR_TIMESTAMP_LENGTH, CsvTable
from micro.data.csv_text import CsvRow, TextBlock, raise_data_error, split_rows
from micro.data.datasets import LazyArray
from micro.data.labels import abbreviate_list
from micro.data.timestamps import MAX_DATETIME_LENGTH, parse_datetimes
from micro.graph.model import Array

logger = logging.getLogger(__name__)

MAX_LABEL_LENGTH = 256
SWAP_MARKS = bytes.maketrans(b".,", b",.")


@dataclass(frozen=True)
class ColumnSelection:
    """Column indices, by the type that they are read as."""

    features: list[int]
    labels: list[int]
    has_text_label: bool = False
    reads_clocks: bool = False
    numeric_clocks: list[int] = field(default_factory=list)
    datetime_clocks: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class CsvData:
    features: LazyArray
    labels: LazyArray
    lines: Sequence[int]  # of each row
    numeric_clocks: list[Array]
    datetime_clocks: list[Array]  # as `parse_datetimes` returns them, with the serial monitor's timestamps last
    has_monitor_stamps: bool
    restarts: Array  # row indices that follow a repeated header


@dataclass(frozen=True)
class ParsedBlock:
    lines: Array
    numbers: Array  # one column for each of the table's; NaN where a cell is invalid
    texts: dict[int, Sequence[str]]  # by column index


def swap_marks(text: str) -> str:
    return text.encode().translate(SWAP_MARKS).decode()


class CsvReader:
    def __init__(self, table: CsvTable, selection: ColumnSelection, decimal: str | None) -> None:
        self.table, self.selection = table, selection
        self.required_columns = selection.features + ([] if selection.has_text_label else selection.labels)
        self.numeric_columns = sorted({*self.required_columns, *selection.numeric_clocks})
        self.text_columns = selection.labels * selection.has_text_label + selection.datetime_clocks
        self.decimal = decimal or self.infer_decimal(table.sample_columns, table.sample_lines)
        self.label_codes: dict[str, int] = {}
        self.header_lines: set[int] = set()
        self.excluded_lines: ExcludedLines = defaultdict(list)
        first_lines = table.dialect.split_lines(table.blocks[0])
        self.header_texts = {first_lines[row.line - 1] for row in [table.header, *table.preamble] if row}
        self.ignored_texts = {"", table.dialect.delimiter * (table.cell_count - 1), *self.header_texts}
        self.record_type = self.build_record_type()

    def infer_decimal(self, columns: Sequence[Sequence[str]], lines: Sequence[int]) -> str | None:
        """Infers the mark from the selected columns, or from all numeric columns if those are ambiguous."""
        delimiter = self.table.dialect.delimiter
        mark, cell = infer_decimal_mark([columns[column] for column in self.required_columns], delimiter)
        if not mark:
            mark, _ = infer_decimal_mark(list(compress(columns, self.table.is_numeric)), delimiter)
        if cell and not mark:
            column = next(column for column in self.required_columns if cell in columns[column])
            cause = f"the separator in {cell!r} may mark decimals or thousands: set `decimal` to '.' or ','"
            self.table.raise_cell_error(lines[columns[column].index(cell)], column, cause)
        return mark

    def read(self) -> CsvData:
        table, selection = self.table, self.selection
        # Pages that are never written take no memory, so an upper bound on the row count is enough.
        capacity = table.blocks[-1].first_line + table.blocks[-1].text.count("\n")
        capacity = min(capacity, sum(len(block.text) + 1 for block in table.blocks) // table.column_count + 1)
        has_stamps = selection.reads_clocks and table.dialect.has_monitor_stamps
        features = np.empty((capacity, len(selection.features)), np.float32)
        is_text = selection.has_text_label
        labels = np.empty(capacity, np.int32) if is_text else np.empty((capacity, len(selection.labels)))
        numeric_clocks = np.empty((len(selection.numeric_clocks), capacity))
        datetime_clocks = np.empty((len(selection.datetime_clocks) + has_stamps, capacity, 2))
        lines = array.array("i")
        for block in table.blocks:
            parsed = self.parse_block(block)
            if not len(parsed.lines):
                continue
            rows = slice(len(lines), len(lines) + len(parsed.lines))
            lines.frombytes(parsed.lines.astype(np.intc).tobytes())
            features[rows] = parsed.numbers[:, selection.features]
            labels[rows] = self.encode_labels(parsed) if is_text else parsed.numbers[:, selection.labels]
            numeric_clocks[:, rows] = parsed.numbers[:, selection.numeric_clocks].T
            for clock, column in zip(datetime_clocks, selection.datetime_clocks):
                clock[rows] = parse_datetimes(parsed.texts[column])
            if has_stamps:
                stamps = np.array(block.split_lines(), f"U{MONITOR_TIMESTAMP_LENGTH - len(' -> ')}")
                datetime_clocks[-1, rows] = parse_datetimes(stamps[parsed.lines - block.first_line])
        if not (row_count := len(lines)):
            raise_data_error(table.path, "it has no rows of numbers")
        for reason, line_numbers in self.excluded_lines.items():
            logger.warning(f"{table.path}: left out line {abbreviate_list(sorted(line_numbers))} ({reason})")
        x, y = LazyArray.from_array(features[:row_count]), LazyArray.from_array(labels[:row_count])
        if is_text:
            y = replace(y, convert=np.array([*map(self.clean_label, self.label_codes)]).take)
        restarts = np.unique(np.searchsorted(lines, sorted(self.header_lines)))
        restarts = restarts[(restarts > 0) & (restarts < row_count)]
        clocks = list(numeric_clocks[:, :row_count]), list(datetime_clocks[:, :row_count])
        return CsvData(x, y, lines, *clocks, has_stamps, restarts)

    def parse_block(self, block: TextBlock) -> ParsedBlock:
        table = self.table
        lines = table.dialect.split_lines(block)[max(0, table.first_line - block.first_line) :]
        line_numbers = np.arange(len(lines)) + max(table.first_line, block.first_line)
        if not self.ignored_texts.isdisjoint(lines):
            self.header_lines.update(compress(line_numbers.tolist(), map(self.header_texts.__contains__, lines)))
            is_kept = [line not in self.ignored_texts for line in lines]
            lines, line_numbers = list(compress(lines, is_kept)), line_numbers[is_kept]
        is_last_block = block is table.blocks[-1]
        may_be_regular = lines and not is_last_block and SUBTOTAL_MARKER not in block.text
        if may_be_regular and (parsed := self.load_regular_lines(lines, line_numbers)):
            return parsed
        rows = []
        for row in split_rows(table.path, lines, line_numbers.tolist(), table.dialect.delimiter):
            if table.header and row.cells == table.header.cells:
                self.header_lines.add(row.line)
            else:
                rows.append(row)
        return self.convert_rows(select_data_rows(table, rows, is_last_block, self.header_lines, self.excluded_lines))

    @property
    def number_type(self) -> str:
        """While the decimal mark is unknown, the first number that is not an integer must fail to load."""
        return "f8" if self.decimal else "i8"

    def build_record_type(self) -> np.dtype[np.void]:
        """Each field is a run of columns of one type, and is named after the index of its first column."""
        types = ["U1"] * self.table.cell_count  # an unused column
        for column in self.numeric_columns:
            cells = self.table.sample_columns[column]
            is_plain = re.fullmatch(rf"[-+\deE\n{self.decimal or ''}]*", "\n".join(cells))
            types[column] = self.number_type if is_plain else "O"
        for column in self.text_columns:
            types[column] = f"U{MAX_DATETIME_LENGTH}" if column in self.selection.datetime_clocks else "O"
        runs = [list(run) for _, run in groupby(range(len(types)), types.__getitem__)]
        return np.dtype([(str(run[0]), types[run[0]], (len(run),)) for run in runs])

    def load_regular_lines(self, lines: list[str], line_numbers: Array) -> ParsedBlock | None:
        """Parses in C. Returns None unless every line is a valid sample; `convert_rows` then finds the cause."""
        delimiter, is_swapped = self.table.dialect.delimiter, self.decimal == ","
        if is_swapped:  # `loadtxt` knows only the decimal point
            lines, delimiter = swap_marks("\n".join(lines)).split("\n"), swap_marks(delimiter)
        try:
            separator = None if delimiter == " " else delimiter
            records = np.loadtxt(lines, self.record_type, comments=None, delimiter=separator, quotechar='"', ndmin=1)
        except ValueError:
            return None
        if len(records) != len(lines):
            return None
        numbers, texts = np.empty((len(records), self.table.cell_count)), dict[int, Sequence[str]]()
        for name in self.record_type.names or ():
            run, start = records[name], int(name)
            if run.dtype.kind in "if":
                numbers[:, start : start + run.shape[1]] = run
            elif run.dtype != "U1":
                texts.update(enumerate(run.T.tolist() if run.dtype == object else run.T, start))
        if self.table.cell_count > self.table.column_count and run[:, -1].any():
            return None  # a cell follows the trailing delimiter
        for column in texts.keys() & self.numeric_columns:
            numbers[:, column] = self.load_formatted_numbers(texts[column], column)
        if self.selection.has_text_label:
            labels = "\n".join(texts[self.selection.labels[0]])
            if '"' in labels:
                return None  # `loadtxt` keeps the quotes that follow a space
            if is_swapped and ("." in labels or "," in labels):
                texts[self.selection.labels[0]] = swap_marks(labels).split("\n")
        is_valid = (np.abs(numbers[:, self.required_columns]) <= FLOAT32_MAX).all()
        return ParsedBlock(line_numbers, numbers, texts) if is_valid else None

    def load_formatted_numbers(self, cells: Sequence[str], column: int) -> Array | Sequence[float] | float:
        """For cells from `loadtxt` that have an affix or thousands separators. NaN defers to `convert_rows`."""
        prefix, suffix = self.table.affixes[column]
        text = "\n" + "\n".join(cells) + "\n"
        if text.count("\n" + prefix) >= len(cells) <= text.count(suffix + "\n"):
            digits = text.replace("\n" + prefix, "\n").replace(suffix + "\n", "\n").split()
            with suppress(ValueError):
                if len(digits) == len(cells):
                    return np.loadtxt(digits, self.number_type, comments=None, ndmin=1)
        if not self.decimal:
            return np.nan
        return self.parse_numbers((swap_marks(text) if self.decimal == "," else text).split("\n")[1:-1], column)

    def parse_numbers(self, cells: Sequence[str], column: int) -> list[float]:
        affix, decimal = self.table.affixes[column], self.decimal or "."
        values = {cell: parse_number(cell.strip(), affix, decimal) for cell in set(cells)}
        return [*map(values.__getitem__, cells)]

    def convert_rows(self, rows: list[CsvRow]) -> ParsedBlock:
        lines = [row.line for row in rows]
        columns = list(zip(*(row.cells for row in rows))) or [()] * self.table.column_count
        if not self.decimal:
            self.decimal = self.infer_decimal(columns, lines)
            self.record_type = self.build_record_type()
        numbers = np.empty((len(rows), self.table.column_count))
        for column in self.numeric_columns:
            numbers[:, column] = self.parse_numbers(columns[column], column)
        for row, index in np.argwhere(~(np.abs(numbers[:, self.required_columns]) <= FLOAT32_MAX))[:1]:
            column = self.required_columns[index]
            self.table.raise_cell_error(lines[row], column, self.describe_invalid_number(columns[column][row], column))
        return ParsedBlock(np.array(lines, int), numbers, {column: columns[column] for column in self.text_columns})

    def describe_invalid_number(self, cell: str, column: int) -> str:
        parts, affix = split_number(cell), self.table.affixes[column]
        if not cell:
            return "the cell is empty"
        if parts and parts.affix != affix:
            expected = f"have {''.join(affix)!r}" if any(affix) else "have none"
            return f"{cell[:40]!r} has another unit or prefix than the other cells, which {expected}"
        if parts and np.isnan(self.parse_numbers([cell], column)[0]):
            return f"{cell[:40]!r} is not a number with the decimal mark {self.decimal or '.'!r} (`decimal` sets it)"
        return f"{cell[:40]!r} is not a finite number"

    def clean_label(self, cell: str) -> str:
        prefix = self.table.affixes[self.selection.labels[0]].prefix if self.table.dialect.has_field_names else ""
        return cell.strip().removeprefix(prefix)

    def encode_labels(self, parsed: ParsedBlock) -> Array:
        """Indices into `label_codes`, which take less memory than the text."""
        column = self.selection.labels[0]
        cells = list(parsed.texts[column])
        for cell in dict.fromkeys(cells):
            if cell not in self.label_codes:
                label, cause = self.clean_label(cell), ""
                if not label:
                    cause = "the cell is empty"
                elif re.search(r"[\x00-\x1f]", label):
                    cause = f"{label[:40]!r} contains a line break or a control character"
                elif len(label) > MAX_LABEL_LENGTH:
                    cause = f"the label {label[:40]!r} is longer than {MAX_LABEL_LENGTH} characters"
                if cause:
                    self.table.raise_cell_error(parsed.lines[cells.index(cell)], column, cause)
                self.label_codes[cell] = len(self.label_codes)
        return np.fromiter(map(self.label_codes.__getitem__, cells), np.int32, len(cells))
