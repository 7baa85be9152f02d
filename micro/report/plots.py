"""Plots the arena as offset against time, and RAM against recomputation."""

import io
import warnings
from typing import Any
from xml.etree import ElementTree

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.patches import ConnectionPatch, Patch, Rectangle
from matplotlib.ticker import EngFormatter, MaxNLocator, StrMethodFormatter

from micro.ir.calls import BufferKind
from micro.ir.program import Placement
from micro.report.summary import BUFFER_KINDS, Report
from micro.report.tables import escape_controls, format_buffer_name

COLORS = {
    BufferKind.WEIGHTS: "#7d8ca3",
    BufferKind.OPTIMIZER: "#c3ccd9",
    BufferKind.WEIGHT_GRADIENT: "#c9a6d8",
    BufferKind.FACTOR: "#e9b3cf",
    BufferKind.STORE: "#5fae9c",
    BufferKind.SAMPLE: "#9bd3ae",
    BufferKind.ACTIVATION: "#94c0ea",
    BufferKind.MASK: "#f2dc6d",
    BufferKind.GRADIENT: "#f5ac72",
    BufferKind.SCRATCH: "#cdb79e",
    BufferKind.STATE: "#4a5568",
}
TEXT_COLOR, GUIDE_COLOR, ACCENT_COLOR = "#1f2937", "#9aa3b0", "#c62f3e"
WIDTH, HEIGHT = 11.0, 5.2  # inches
MAP_BOX = (0.16, 0.17, 0.76, 0.75)  # left, bottom, width and height, as fractions of the figure
LABEL_POINTS = 7.5
LEGEND_COLUMNS = 7
LEGEND_SPACING: dict[str, Any] = {"handlelength": 1, "columnspacing": 1.2, "borderaxespad": 0}
LABEL_BOX = {"color": "white", "pad": 0}
SVG = "http://www.w3.org/2000/svg"
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.color": TEXT_COLOR,
    "text.parse_math": False,  # names may hold dollar signs
    "axes.edgecolor": GUIDE_COLOR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "microtrain",
}


def set_byte_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(6, integer=True))
    axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def plot_arena(report: Report) -> Figure:
    """Weights dominate the arena, so the reused address range is enlarged next to a column with the whole arena."""
    plan, end = report.program.plan, report.phases[-1].last + 1
    transient = [buffer for buffer in plan.buffers if buffer.last < end]
    low, high = min(b.offset for b in transient), max(b.offset + b.size for b in transient)
    figure = Figure(figsize=(WIDTH, HEIGHT))
    whole, detail = figure.add_axes((0.085, MAP_BOX[1], 0.035, MAP_BOX[3])), figure.add_axes(MAP_BOX)
    whole.set(xlim=(0, 1), ylim=(0, plan.arena_bytes), xticks=[], ylabel="offset in the arena, bytes")
    whole.set_title("whole arena\nat the peak", fontsize=9)
    detail.set(xlim=(0, end), ylim=(low, high), xlabel="kernel calls, in program order")
    detail.yaxis.tick_right()
    detail.spines["right"].set_visible(True)
    detail.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in (whole, detail):
        set_byte_ticks(axes.yaxis)
    for index, buffer in enumerate(plan.buffers):
        box = {"height": buffer.size, "facecolor": COLORS[buffer.kind]}
        if buffer.first <= report.peak_time <= buffer.last:
            whole.add_artist(Rectangle((0, buffer.offset), 1, gid=f"peak-{index}", **box))  # type: ignore[arg-type]
        if low <= buffer.offset < high:
            draw_buffer(detail, buffer, f"buffer-{index}")
    for address in (low, high):
        ends = (1, address), (0, address), whole.transData, detail.transData
        figure.add_artist(ConnectionPatch(*ends, color=GUIDE_COLOR, linewidth=0.6, linestyle=":", zorder=-1))
    draw_phases(detail, report)
    kinds = [kind for kind in BUFFER_KINDS if any(buffer.kind == kind for buffer in plan.buffers)]
    legend = [Patch(facecolor=COLORS[kind], label=BUFFER_KINDS[kind]) for kind in kinds]
    figure.legend(handles=legend, loc="lower center", ncols=LEGEND_COLUMNS, frameon=False, **LEGEND_SPACING)
    return figure


def convert_to_points(axes: Axes, calls: float, size: float) -> tuple[float, float]:
    """Returns the width of `calls` and the height of `size` bytes, in points."""
    (left, right), (low, high) = axes.get_xlim(), axes.get_ylim()
    return calls / (right - left) * MAP_BOX[2] * WIDTH * 72, size / (high - low) * MAP_BOX[3] * HEIGHT * 72


def fits_label(text: str, length: float) -> bool:
    return (len(text) + 1) * 0.58 * LABEL_POINTS <= length


def draw_buffer(axes: Axes, buffer: Placement, identifier: str) -> None:
    calls = min(buffer.last + 1, axes.get_xlim()[1]) - buffer.first
    width, height = convert_to_points(axes, calls, buffer.size)
    outline = 0.5 if min(width, height) > 2 else 0
    corner, color = (buffer.first, buffer.offset), COLORS[buffer.kind]
    axes.add_artist(Rectangle(corner, calls, buffer.size, fc=color, ec="white", lw=outline, gid=identifier))
    for text in map(escape_controls, (buffer.name, buffer.layer)):
        for angle, along, across in ((0, width, height), (90, height, width)):
            if text and fits_label(text, along) and across > LABEL_POINTS + 1:
                center = buffer.first + calls / 2, buffer.offset + buffer.size / 2
                axes.text(*center, text, size=LABEL_POINTS, ha="center", va="center", rotation=angle)
                return


def draw_phases(axes: Axes, report: Report) -> None:
    above = axes.get_xaxis_transform()
    for phase in report.phases:
        calls = phase.last + 1 - phase.first
        axes.axvline(phase.first, ymax=1.035, color=GUIDE_COLOR, linewidth=0.6, clip_on=False, zorder=0)
        if fits_label(phase.name, convert_to_points(axes, calls, 0)[0]):
            axes.text(phase.first + calls / 2, 1.015, phase.name, size=8, ha="center", transform=above, bbox=LABEL_BOX)
    peak = report.peak_time + 0.5
    axes.axvline(peak, ymax=1.055, color=ACCENT_COLOR, linewidth=1.2, linestyle="--", clip_on=False)
    label = f"peak: {report.program.plan.compute_live_bytes()[report.peak_time]:,} bytes live"
    side = ("left", "center", "right")[min(2, int(3 * peak / axes.get_xlim()[1]))]
    axes.text(peak, 1.065, label, color=ACCENT_COLOR, weight="bold", ha=side, transform=above)


def plot_trade_offs(report: Report) -> Figure:
    plan = report.program.plan
    figure = Figure(figsize=(5.4, 3.0), layout="constrained")
    axes = figure.add_subplot(xlabel="RAM for the arena, bytes", ylabel="multiply-adds per sample")
    # A budget between two plans gets the smaller, so the curve is a staircase.
    axes.step(list(report.trade_offs), list(report.trade_offs.values()), "o-", where="post", color="#3973b5", ms=4)
    point = plan.arena_bytes, plan.multiply_adds
    axes.plot(*point, "o", color=ACCENT_COLOR, ms=9, mfc="none", mew=1.6, label="this plan")
    axes.set_ylim(0, 1.2 * max(*report.trade_offs.values(), plan.multiply_adds, 1))
    set_byte_ticks(axes.xaxis)
    axes.locator_params("x", nbins=4)
    axes.yaxis.set_major_formatter(EngFormatter())
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="lower left")
    return figure


def render_inline_svg(figure: Figure, tooltips: dict[str, str]) -> str:
    """Returns SVG to embed in HTML. `tooltips` maps element ids to their hover text."""
    stream = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in fonts of its own
        figure.savefig(stream, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    ElementTree.register_namespace("", SVG)
    ElementTree.register_namespace("xlink", "http://www.w3.org/1999/xlink")
    root = ElementTree.fromstring(stream.getvalue())
    for group in root.findall(".//*[@id]"):
        if tooltip := tooltips.get(group.attrib["id"]):
            ElementTree.SubElement(group, f"{{{SVG}}}title").text = tooltip
    return ElementTree.tostring(root, "unicode")


def render_arena_svg(report: Report) -> str:
    tooltips = {}
    for index, buffer in enumerate(report.program.plan.buffers):
        text = f"{escape_controls(format_buffer_name(buffer))}\n{buffer.size:,} bytes at 0x{buffer.offset:x}"
        tooltips[f"peak-{index}"] = tooltips[f"buffer-{index}"] = text
    with rc_context(STYLE):
        return render_inline_svg(plot_arena(report), tooltips)


def render_trade_off_svg(report: Report) -> str:
    with rc_context(STYLE):
        return render_inline_svg(plot_trade_offs(report), {})
