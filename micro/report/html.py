"""A report as one HTML page, with no scripts and nothing to fetch."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from micro.hardware.boards import RUNTIMES
from micro.report import plots, tables
from micro.report.summary import BUFFER_KINDS, Report
from micro.resources.constraints import format_sizes


def render_html(report: Report) -> str:
    whitespace: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    loader = PackageLoader("micro.report", "")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, **whitespace)
    environment.filters.update(cell=tables.format_cell, sizes=format_sizes)
    return environment.get_template("page.html").render(
        report=report,
        tables=tables,
        runtimes=RUNTIMES,
        colors={label: plots.COLORS[kind] for kind, label in BUFFER_KINDS.items()},
        arena_svg=plots.render_arena_svg(report),
        trade_off_svg=plots.render_trade_off_svg(report),
    )
