"""Rebuilds arena_plans/ and docs/arena.png from the bundled models."""

import io
import json
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from micro import LossInfo, OptimizerInfo, Session, TrainingInfo, examples
from micro.base.files import write_file
from micro.report.summary import Report
from micro.report.text import render_text

ROOT = Path(__file__).resolve().parents[1]
PLANS_DIRECTORY, IMAGE_PATH = ROOT / "arena_plans", ROOT / "docs" / "arena.png"
SETTINGS = (("sgd", 1), ("adam", 8))
IMAGE_PLAN = "cnn_fashion-sgd-1"

INTRODUCTION = """# Plans of the bundled models

Each plan is what `microtrain plan MODEL --optimizer NAME --batch-size N` reports for a model in `micro/examples`, as
text and as JSON. [Reports](../docs/reports.md) explains them. `python tools/rebuild_plans.py` rebuilds these files, and
a test fails when it is stale, so a change in any size shows in review.

Sizes are in bytes, and multiply-adds are for one sample.

| Plan | Arena | Weights | Optimizer | Working | Lower bound | With `--ram min` | Flash | Multiply-adds |
|---|--:|--:|--:|--:|--:|--:|--:|--:|
"""


def build_bundled_reports() -> dict[str, Report]:
    reports = {}
    for path in sorted(examples.DIRECTORY.glob("*.tflite")):
        for optimizer, batch_size in SETTINGS:
            session, loss = Session(path), LossInfo("sparse_categorical_crossentropy")
            session.set_train_info(TrainingInfo(batch_size, loss, OptimizerInfo(optimizer)))
            reports[f"{path.stem}-{optimizer}-{batch_size}"] = replace(session.report(), name=path.name)
    return reports


def format_json_rows(result: dict[str, Any]) -> str:
    """A line for each buffer, layer or board, so that differences are easy to read."""

    def format_value(value: Any) -> str:
        if not isinstance(value, list):
            return json.dumps(value)
        return "[\n" + ",\n".join(f"    {json.dumps(row)}" for row in value) + "\n  ]"

    return "{\n" + ",\n".join(f'  "{key}": {format_value(value)}' for key, value in result.items()) + "\n}\n"


def format_table_row(name: str, report: Report) -> str:
    plan = report.program.plan
    figures = (
        *(plan.arena_bytes, plan.parameter_bytes, plan.optimizer_bytes, plan.working_bytes, plan.lower_bound_bytes),
        *(report.compiler.smallest.arena_bytes, plan.flash_bytes, plan.multiply_adds),
    )
    return f"| [{name}]({name}.txt) ([JSON]({name}.json)) | {' | '.join(f'{figure:,}' for figure in figures)} |\n"


def render_plan_files(reports: dict[str, Report]) -> dict[str, str]:
    return {
        "README.md": INTRODUCTION + "".join(format_table_row(*item) for item in reports.items()),
        **{f"{name}.txt": render_text(report) + "\n" for name, report in reports.items()},
        **{f"{name}.json": format_json_rows(report.as_json()) for name, report in reports.items()},
    }


def compute_image_stamp(report: Report) -> str:
    """Identifies the plan that an image shows. Its pixels vary with matplotlib's version."""
    return f"plan {zlib.crc32(json.dumps(report.program.plan.buffers).encode()):08x}"


def render_arena_image(report: Report) -> bytes:
    from matplotlib import rc_context

    from micro.report.plots import STYLE, plot_arena

    buffer = io.BytesIO()
    with rc_context(STYLE):
        plot_arena(report).savefig(buffer, format="png", dpi=110, metadata={"Comment": compute_image_stamp(report)})
    return buffer.getvalue()


def main() -> None:
    reports = build_bundled_reports()
    files = render_plan_files(reports)
    PLANS_DIRECTORY.mkdir(exist_ok=True)
    for path in [*PLANS_DIRECTORY.glob("*.txt"), *PLANS_DIRECTORY.glob("*.json")]:
        if path.name not in files:
            path.unlink()
    for name, text in files.items():
        write_file(PLANS_DIRECTORY / name, text)
    write_file(IMAGE_PATH, render_arena_image(reports[IMAGE_PLAN]))
    print(f"Wrote {len(files)} files in {PLANS_DIRECTORY}, and {IMAGE_PATH}")


if __name__ == "__main__":
    main()
