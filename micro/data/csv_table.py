"""Infers the layout of a CSV file from a sample of its lines: the delimiter, the header and the type of each column."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from micro.base.files import PathLike
from micro.data.csv_numbers import FIELD_NAME, Affix, find_affix, is_bare_number, is_number
from micro.data.csv_text import CsvRow, TextBlock, raise_data_error, read_blocks, sniff_delimiter, split_rows
from micro.data.labels import LABEL_NAME

HEAD_ROW_COUNT = 200
SAMPLE_CHARACTERS = 1 << 16  # of the lines that are sampled after the first block
MONITOR_TIMESTAMP = re.compile(r"^\d\d:\d\d:\d\d\.\d{3} -> ", re.MULTILINE)  # the Arduino serial monitor's
MONITOR_TIMESTAMP_LENGTH = len("00:00:00.000 -> ")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    has_monitor_stamps: bool
    has_terminator: bool  # each row ends with a semicolon that is not the delimiter
    has_field_names: bool  # as in ax:1.0,ay:2.0

    def split_lines(self, block: TextBlock) -> list[str]:
        """Returns the lines without timestamps, row terminators or padding after field names."""
        text = block.text
        if self.has_terminator:
            text = text.replace(";\n", "\n") if "; " not in text else re.sub(r"; *\n", "\n", text)
            text = text.removesuffix(";")
        if self.has_field_names:
            text = remove_field_name_padding(text)
        lines = TextBlock(block.first_line, text).split_lines()
        if self.has_monitor_stamps:
            end = MONITOR_TIMESTAMP_LENGTH
            return [line[end:] if line[end - 4 : end - 1] == " ->" else line for line in lines]
        return lines


@dataclass(frozen=True)
class CsvTable:
    path: str
    blocks: list[TextBlock]
    dialect: Dialect
    names: list[str]  # empty without a header or field names
    header: CsvRow | None
    preamble: list[CsvRow]  # the other rows above the data
    first_line: int  # of the data
    cell_count: int  # of a row, with the empty cells that trailing delimiters make
    sample_columns: list[tuple[str, ...]]  # the first `head_row_count` rows, then rows from all over the file
    sample_lines: list[int]
    head_row_count: int
    is_numeric: list[bool]
    affixes: list[Affix]

    @property
    def column_count(self) -> int:
        return len(self.sample_columns)

    def raise_cell_error(self, line: int, column: int, cause: str) -> NoReturn:
        name = repr(self.names[column]) if self.names and self.names[column] else column + 1
        raise_data_error(self.path, f"line {line}, column {name}: {cause}")


def read_csv(path: PathLike, delimiter: str | None = None, encoding: str = "utf-8-sig") -> CsvTable:
    blocks = read_blocks(path, encoding) or [TextBlock(1, "")]
    dialect = infer_dialect(blocks[0], delimiter)

    def split_block(block: TextBlock) -> list[CsvRow]:
        lines = dialect.split_lines(block)
        return list(split_rows(path, lines, range(block.first_line, block.first_line + len(lines)), dialect.delimiter))

    rows = split_block(blocks[0])
    later_rows = [row for block in sample_later_lines(blocks) for row in split_block(block)]
    numeric_rows = [row for row in rows[:HEAD_ROW_COUNT] + later_rows if any(map(is_number, row.cells))]
    if not numeric_rows:
        raise_data_error(path, "it has no rows of numbers")
    # Ties go to later rows, since a preamble comes first. The last row may be truncated, so it ranks last.
    lengths = [len(row.cells) for row in [*reversed(numeric_rows[:-1]), numeric_rows[-1]]]
    cell_count = Counter(lengths).most_common(1)[0][0] if len(lengths) > 2 else max(lengths)
    typical_rows = [row.cells for row in numeric_rows if len(row.cells) == cell_count]
    is_numeric = [2 * sum(map(is_number, cells)) >= len(cells) for cells in zip(*typical_rows)]
    header, first_index = find_header(rows, is_numeric, dialect.has_field_names)
    data_rows = [row for row in rows[first_index:] + later_rows if not header or row.cells != header.cells]
    if not data_rows:
        raise_data_error(path, "it has no rows of numbers")
    sample = [row for row in data_rows if len(row.cells) == cell_count and any(map(is_number, row.cells))]
    sample = sample or [CsvRow(data_rows[0].line, typical_rows[0])]
    columns = list(zip(*(row.cells for row in sample)))
    names = [*header.cells, *[""] * cell_count][:cell_count] if header else []
    while not any(columns[-1]) and not any(names[len(columns) - 1 : len(columns)]):
        columns.pop()  # each line ends with a delimiter
    affixes = [find_affix(cells) if numeric else Affix() for cells, numeric in zip(columns, is_numeric)]
    if dialect.has_field_names:
        fields = [re.match(f"{FIELD_NAME}|", cells[0]) for cells in columns]
        affixes = [affix._replace(prefix=field[0]) for affix, field in zip(affixes, fields) if field]
        names = names or [affix.prefix[:-1].strip() for affix in affixes]
    return CsvTable(
        path=str(path),
        blocks=blocks,
        dialect=dialect,
        names=names[: len(columns)],
        header=header,
        preamble=[row for row in rows[:first_index] if row is not header],
        first_line=data_rows[0].line,
        cell_count=cell_count,
        sample_columns=columns,
        sample_lines=[row.line for row in sample],
        head_row_count=sum(row.line <= rows[-1].line for row in sample) if rows else 0,
        is_numeric=is_numeric[: len(columns)],
        affixes=affixes,
    )


def remove_field_name_padding(text: str) -> str:
    return re.sub(r"([:=])[ \t]+", r"\1", text)


def infer_dialect(block: TextBlock, delimiter: str | None) -> Dialect:
    text, stamp_count = MONITOR_TIMESTAMP.subn("", block.text)
    lines = [line for line in text.split("\n") if re.search(r"\d", line)][:HEAD_ROW_COUNT]

    def is_in_most_lines(pattern: str) -> bool:
        return 2 * sum(bool(re.search(pattern, line[:100] + line[100:][-100:])) for line in lines) > len(lines)

    field = rf"{FIELD_NAME}\s*[+-]?\d[\d.eE+-]*"
    has_field_names = is_in_most_lines(rf"^\s*{field}([,;\t| ]|$)|{field}[^,;\t|:=]{{0,12}}[,;\t| ]\s*{field}")
    delimiter = delimiter or sniff_delimiter(list(map(remove_field_name_padding, lines)) if has_field_names else lines)
    return Dialect(delimiter, stamp_count > 0, delimiter != ";" and is_in_most_lines(r"; *$"), has_field_names)


def sample_later_lines(blocks: Sequence[TextBlock]) -> list[TextBlock]:
    """The first lines of blocks that are evenly spaced over the file."""
    lines = [TextBlock(block.first_line, block.text[: block.text.find("\n") + 1]) for block in blocks[1:]]
    return lines[:: 1 + sum(len(line.text) for line in lines) // SAMPLE_CHARACTERS]


def find_header(rows: list[CsvRow], is_numeric: list[bool], has_field_names: bool) -> tuple[CsvRow | None, int]:
    """Returns the header, if there is one, and the index of the first row of data."""
    width, columns = len(is_numeric), [column for column, numeric in enumerate(is_numeric) if numeric]
    full_rows = [row.cells for row in rows[:HEAD_ROW_COUNT] if len(row.cells) == width]
    affixes = [find_affix(cells) for cells in zip(*full_rows)] or [Affix()] * width

    def count_numbers(row: CsvRow) -> int:
        """A name such as 410nm does not count as a number if its column has no unit."""
        cells = [(row.cells[column], affixes[column]) for column in columns if column < len(row.cells)]
        return sum(is_number(cell) if any(affix) else is_bare_number(cell) for cell, affix in cells)

    def is_data(index: int) -> bool:
        row = rows[index]
        if len(row.cells) < width - 1 or 2 * count_numbers(row) <= len(columns):
            return False
        if len(row.cells) < width and (not full_rows or any(cells[-1] for cells in full_rows)):
            return False
        later_rows = [cells for _, cells in rows[index + 1 : index + HEAD_ROW_COUNT] if len(cells) >= len(row.cells)]
        return not is_numeric_header(row.cells, later_rows, count_numbers(row) < len(columns))

    first_index = next(filter(is_data, range(len(rows))), len(rows))
    # A title, export details, units and group names all have fewer distinct cells than the header.
    name_counts = [len({*cells} - {""}) for _, cells in rows[:first_index]]
    candidates = [i for i, count in enumerate(name_counts) if 2 * count > width and len(rows[i].cells) >= width - 1]
    if has_field_names or not candidates:
        return None, first_index
    header_index = max(candidates, key=name_counts.__getitem__)  # the first, on a tie
    header = rows[header_index]
    if header_index == 0 and len(header.cells) < width and count_numbers(header):
        return None, first_index  # the log starts in the middle of a line
    first_index = next((i for i in range(header_index + 1, first_index) if count_numbers(rows[i])), first_index)
    return header, first_index


def is_numeric_header(cells: list[str], later_rows: list[list[str]], has_name_above_numbers: bool) -> bool:
    """pandas names columns 0, 1, 2 and so on. Such a row is a sample only if it resembles the later rows."""
    numbered = [column for column, cell in enumerate(cells) if is_number(cell)]
    numbers = [cells[column] for column in numbered]
    if len(cells) > 2 and len(later_rows) > 4 and cells == [str(n + 1) for n in range(len(cells))]:
        return all(re.search("[.,]", cell) for row in later_rows for cell in row[:-1])  # numbered from 1
    texts = [(column, cell) for column, cell in enumerate(cells) if cell and column not in numbered]
    has_label_name = any(LABEL_NAME.fullmatch(cell.casefold()) for _, cell in texts)
    is_ascending = len(numbers) > 2 and all(map(str.isdecimal, numbers)) and numbers == sorted({*numbers}, key=int)
    is_named_by_values = is_ascending and has_label_name  # such as wavelengths: 410,435,460,label
    # `concat` numbers the columns of each frame from 0.
    restart = numbers.index("0", 3) if "0" in numbers[3:] else len(numbers)
    is_numbered = numbers and numbers == [str(n) for n in [*range(restart), *range(len(numbers) - restart)]]
    if not (is_numbered or is_named_by_values):
        return False
    if (is_numbered and restart >= 8) or (has_name_above_numbers and (len(numbers) > 1 or not cells[0])):
        return True
    later_rows = [row for row in later_rows if row != cells] or later_rows
    if not later_rows or any(row[column] == cell for column, cell in texts for row in later_rows):
        return False
    if has_label_name:
        return True
    if len(numbers) < 2:
        return False
    decimal_counts = [sum(bool(re.search("[.,]", row[column])) for row in later_rows) for column in numbered]
    if 2 * sum(decimal_counts) >= len(later_rows) * len(numbered):
        return True
    is_sequence_data = [later_rows[0][column] for column in numbered[:-1]] == numbers[1:]
    if texts or restart < len(numbers) or is_sequence_data:
        return False
    match_counts = [sum(row[column] == cells[column] for row in later_rows) for column in numbered]
    return math.prod((count + 0.5) / (len(later_rows) + 1) for count in match_counts) < 0.01
