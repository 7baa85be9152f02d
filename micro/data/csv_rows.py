"""Separates the samples of a CSV file from its other rows: comments, summaries, footers and truncated lines."""

import re
from collections.abc import Container, Sequence

from micro.data.csv_numbers import infer_decimal_mark, is_number, parse_number, split_number
from micro.data.csv_table import CsvTable
from micro.data.csv_text import CsvRow, raise_data_error
from micro.data.labels import fold_case
from micro.data.timestamps import match_datetime

SUMMARY = re.compile(
    r"((grand|overall|column) )?(totals?|sum|summe|gesamt(ergebnis|summe)?|average|avg|mean|mittelwert|median"
    r"|min(imum)?|max(imum)?|count|std|std\.? ?dev|all|summary)( (result|general|g\xe9n\xe9ral|\(.*\)))?:?",
    re.IGNORECASE,
)
SUBTOTAL_MARKER = "otal"  # in the cells that spreadsheets write: "walk Total", "Subtotal", "Grand Total"
MIN_FORMAT_ROW_COUNT, MIN_RANGE_ROW_COUNT = 3, 20  # rows that show a fixed number of decimals, or of digits
MIN_SUM_ROW_COUNT = 8  # among fewer rows, the last may be their sum by chance

type ExcludedLines = dict[str, list[int]]  # by reason


def select_data_rows(
    table: CsvTable, rows: list[CsvRow], is_last_block: bool, header_lines: Container[int], excluded: ExcludedLines
) -> list[CsvRow]:
    """Adds the other rows to `excluded`. Raises for a sample with the wrong number of cells."""
    selected = []
    for row in rows:
        if is_summary_row(table, row):
            excluded["a summary row"].append(row.line)
        elif is_text_row(table, row):
            excluded["text without data"].append(row.line)
        elif len(row.cells) < table.column_count and row.line + 1 in header_lines:
            excluded["truncated"].append(row.line)
        else:
            selected.append(row)
    if is_last_block:
        while len(selected) > 1 and (is_trailing_summary(selected) or ends_with_sums(table, selected)):
            excluded["a summary row"].append(selected.pop().line)
        if len(selected) > 1 and selected[-1] is rows[-1] and is_truncated(table, selected):
            excluded["truncated"].append(selected.pop().line)
    for line, cells in selected:
        if len(cells) < table.column_count or any(cells[table.column_count :]):
            cause = f"line {line} has {len(cells)} cells, and the other rows have {table.column_count}"
            raise_data_error(table.path, cause)
    return selected


def get_first_cell(row: CsvRow) -> tuple[int, str]:
    """Returns the column index and the text of the first non-empty cell."""
    return next((column, cell) for column, cell in enumerate(row.cells) if cell)


def can_be_label(table: CsvTable, column: int) -> bool:
    """Whether the column holds text other than timestamps."""
    is_text = column < table.column_count and not table.is_numeric[column]
    return is_text and not match_datetime(table.sample_columns[column][0])


def is_summary_row(table: CsvTable, row: CsvRow) -> bool:
    for cell, sampled_cells in zip(row.cells, table.sample_columns):
        if cell.endswith("ubtotal") or (cell.endswith(" Total") and sampled_cells.count(cell) < 2):
            return True
    column, cell = get_first_cell(row)
    return bool(SUMMARY.fullmatch(cell)) and not can_be_label(table, column)


def is_trailing_summary(rows: Sequence[CsvRow]) -> bool:
    """In a column of labels, a word such as "average" is a class if another row has it too."""
    column, cell = get_first_cell(rows[-1])
    if not SUMMARY.fullmatch(cell):  # "Total" may stand in the label column, after the sums
        totals = [pair for pair in enumerate(rows[-1].cells) if re.fullmatch(r"(?i)(grand )?totals?:?", pair[1])]
        if not totals:
            return False
        column, cell = totals[0]
    return not any(row.cells[column : column + 1] == [cell] for row in rows[:-1])


def ends_with_sums(table: CsvTable, rows: Sequence[CsvRow]) -> bool:
    """A spreadsheet's row of sums may have no caption. Each of its numbers is then the sum of the column above it."""
    if len(rows) < MIN_SUM_ROW_COUNT or any(len(row.cells) < table.column_count for row in rows):
        return False
    exceeds_others = []
    for column in (column for column, numeric in enumerate(table.is_numeric) if numeric):
        if is_number(rows[-1].cells[column]):
            cells = [row.cells[column] for row in rows]
            decimal = infer_decimal_mark([cells], table.dialect.delimiter)[0] or "."
            *values, total = (parse_number(cell, table.affixes[column], decimal) for cell in cells)
            if not abs(sum(values) - total) <= 1e-3 * sum(map(abs, values)):  # The cells may be rounded.
                return False
            exceeds_others.append(abs(total) > max(map(abs, values)))
    return len(exceeds_others) > 1 and any(exceeds_others)


def is_text_row(table: CsvTable, row: CsvRow) -> bool:
    """Whether `row` is a comment, a log message or a footer."""
    first_cell = row.cells[0]
    if first_cell.startswith(("#", "//")) and not can_be_label(table, 0):
        return not re.fullmatch(r"#[A-Z/0]+[!?]?", first_cell)  # a spreadsheet's error value, such as #N/A
    if any(map(is_number, row.cells)) or match_datetime(first_cell) or not first_cell[:1].isprintable():
        return False
    is_incomplete = len(row.cells) < table.column_count or not any(row.cells[1:])
    return is_incomplete and bool(first_cell) and first_cell not in table.sample_columns[0]


def is_truncated(table: CsvTable, rows: Sequence[CsvRow]) -> bool:
    """Whether the logger stopped while it wrote the last of `rows`."""
    column, text = table.column_count - 1, table.blocks[-1].text
    if len(rows[-1].cells) != table.column_count:
        return len(rows[-1].cells) < table.column_count
    if text.endswith("\n") or (table.dialect.has_terminator and text.endswith(";")):
        return False
    cell = rows[-1].cells[column]
    others = [row.cells[column] for row in rows[:-1] if len(row.cells) > column]
    if not cell:
        return all(others)
    if not table.is_numeric[column]:
        sampled = [each for each, line in zip(table.sample_columns[column], table.sample_lines) if line < rows[-1].line]
        labels = set(map(fold_case, {*others, *sampled}))
        return fold_case(cell) not in labels and any(label.startswith(fold_case(cell)) for label in labels)
    parts, affix = split_number(cell), table.affixes[column]
    if not parts:
        return affix.prefix.startswith(cell) or bool(re.fullmatch(r"[-+\d.,eE]*", cell.removeprefix(affix.prefix)))
    if parts.affix != affix:
        return affix.suffix.startswith(parts.affix.suffix) or parts.affix.suffix in ("e", "e-", "e+", "E", "E-", "E+")
    other_digits = [each.digits for each in map(split_number, others) if each]
    decimal_counts = set(map(count_decimals, other_digits))
    if len(decimal_counts) != 1 or len(other_digits) < MIN_FORMAT_ROW_COUNT:
        return table.dialect.has_terminator or parts.digits.endswith((".", ","))
    if decimal_counts != {0}:
        return count_decimals(parts.digits) < min(decimal_counts)
    # An integer that lost a digit is a tenth of its value.
    magnitudes = [int(re.sub(r"\D", "", digits)) for digits in [parts.digits, *other_digits]]
    is_out_of_range = len(other_digits) >= MIN_RANGE_ROW_COUNT and max(9, 5 * magnitudes[0]) < min(magnitudes[1:])
    return table.dialect.has_terminator or is_out_of_range


def count_decimals(digits: str) -> int:
    """Counts the characters after the last mark, including any exponent."""
    _, *fractions = re.split("[.,]", digits)
    return len(fractions[-1]) if fractions else 0
