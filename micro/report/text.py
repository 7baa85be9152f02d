"""Renders a report as plain text."""

import textwrap
from collections.abc import Iterator

from micro.report import tables
from micro.report.summary import Report
from micro.report.tables import Table, escape_controls, format_cell

WIDTH = 110


def format_table(table: Table) -> Iterator[str]:
    rows = [[format_cell(cell) for cell in row] for row in (table.headers, *table.rows) if row]
    widths = [max(map(len, column)) for column in zip(*rows)]
    aligners = [str.rjust if is_numeric else str.ljust for is_numeric in table.is_numeric]
    if table.title:
        yield table.title
    for row in rows:
        yield "  " + "  ".join(pad(cell, width) for cell, width, pad in zip(row, widths, aligners)).rstrip()
    yield from textwrap.wrap(table.note, WIDTH, initial_indent="  ", subsequent_indent="  ")


def render_text(report: Report, with_trade_offs: bool = False) -> str:
    sections = [tables.tabulate_totals, tables.tabulate_kinds, tables.tabulate_layers, tables.tabulate_largest]
    sections += [tables.tabulate_savings, *[tables.tabulate_trade_offs] * with_trade_offs, tables.tabulate_boards]
    heading = escape_controls(f"{report.name}: {tables.format_settings(report)}")
    bodies = ("\n".join(format_table(section(report))) for section in sections)
    parts = [heading, *bodies, textwrap.fill(tables.format_conclusion(report), WIDTH)]
    return "\n\n".join(filter(None, parts))
