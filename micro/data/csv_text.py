"""Decodes a CSV file into blocks of lines, and splits lines into cells."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

from micro.base.errors import MicroError, OMStatus
from micro.base.files import PathLike, read_file

DELIMITERS = (",", ";", "\t", "|", " ")
BLOCK_CHARACTERS = 1 << 17
SNIFF_LINE_COUNT, SNIFF_CHARACTERS = 200, 1 << 15  # enough to outnumber the title lines, and quick to sniff
MAX_QUOTED_LINE_COUNT = 100


class CsvRow(NamedTuple):
    line: int
    cells: list[str]


class TextBlock(NamedTuple):
    """Whole lines. Parsing one block at a time bounds the temporary memory."""

    first_line: int
    text: str

    def split_lines(self) -> list[str]:
        return self.text.removesuffix("\n").split("\n")


def raise_data_error(path: PathLike, cause: str) -> NoReturn:
    raise MicroError(f"{path}: {cause}", OMStatus.INVALID_DATA)


def read_blocks(path: PathLike, encoding: str) -> list[TextBlock]:
    blocks: list[TextBlock] = []
    line, hint = 1, "save the file as CSV UTF-8 or set `encoding`"
    try:
        stream = io.TextIOWrapper(io.BytesIO(read_file(path)), encoding, errors="surrogateescape")
        while text := stream.read(BLOCK_CHARACTERS) + stream.readline():
            is_in_quotes = '"' in text and text.count('"') % 2 == 1
            for _ in range(MAX_QUOTED_LINE_COUNT if is_in_quotes else 0):
                text += (continuation := stream.readline())
                if continuation.count('"') % 2:
                    break
            text = text.rstrip("\0")  # power loss can leave NUL padding at the end of a file
            if (not text.isascii() or "\0" in text) and (invalid := re.search("[\0\udc80-\udcff]", text)):
                line += text.count("\n", 0, invalid.start())
                if invalid[0] == "\0":
                    raise_data_error(path, f"line {line} has a NUL byte: it is damaged, or needs `encoding=utf-16`")
                raise UnicodeError
            blocks.append(TextBlock(line, text.replace("\ufeff", "")))  # each concatenated file has a byte-order mark
            line += text.count("\n")
    except LookupError:
        raise_data_error(path, f"`encoding` must name a text encoding, not {encoding!r}")
    except UnicodeError:
        raise_data_error(path, f"line {line} is not {encoding.removesuffix('-sig')} text: {hint}")
    if len(blocks) > 1:  # the last line is compared with the lines before it, in the same block
        blocks[-2:] = [TextBlock(blocks[-2].first_line, blocks[-2].text + blocks[-1].text)]
    return blocks


def sniff_delimiter(lines: Sequence[str]) -> str:
    lines = [line.rstrip("; ") for line in lines[:SNIFF_LINE_COUNT] if re.search(r"\d", line)]
    text = "\n".join(lines[: max(2, SNIFF_CHARACTERS // max(map(len, lines), default=1))])[: 4 * SNIFF_CHARACTERS]
    for delimiters in (DELIMITERS[:-1], DELIMITERS):  # a space is the delimiter only if nothing else is
        common = [each for each in delimiters if 2 * sum(each in line for line in lines) >= len(lines)]
        if len(common) == 1:  # saves importing CleverCSV, which takes longer than reading most files
            return common[0]
        import clevercsv

        dialect = common and clevercsv.Sniffer().sniff(text, common)
        if dialect and dialect.delimiter:
            return str(dialect.delimiter)
    return ","


def split_rows(path: PathLike, lines: Sequence[str], line_numbers: Sequence[int], delimiter: str) -> Iterator[CsvRow]:
    """Yields the rows that are not blank."""
    terminated = ((line.strip() if delimiter == " " else line) + "\n" for line in lines)
    reader = csv.reader(terminated, delimiter=delimiter, skipinitialspace=True)
    index = 0
    try:
        for raw_cells in reader:
            if any(cells := [cell.strip() for cell in raw_cells]):
                yield CsvRow(line_numbers[index], cells)
            index = reader.line_num
    except csv.Error as error:
        raise_data_error(path, f"line {line_numbers[index]} opens a quote that never closes ({error})")
