"""Plots learning curves to an image file."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from micro.base.errors import OMStatus, require
from micro.base.files import PathLike, write_file

FORMATS = ("png", "svg", "pdf")
SERIES = {"": "training", "validation_": "validation"}


def get_image_format(path: PathLike) -> str:
    suffix = Path(path).suffix.lower().removeprefix(".")
    require(suffix in FORMATS, f"{path} must end in .png, .svg or .pdf", OMStatus.FILE_ERROR)
    return suffix


def plot_curves(epochs: Sequence[Mapping[str, float | None]], path: PathLike) -> None:
    """Each entry has `epoch`, `loss` and `accuracy`, and perhaps `validation_loss` and `validation_accuracy`."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    metrics = ["loss", "accuracy"] if any(epoch.get("accuracy") is not None for epoch in epochs) else ["loss"]
    figure = Figure(figsize=(5 * len(metrics), 3.6), dpi=120, layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics):
        for prefix, label in SERIES.items():
            points = [(epoch["epoch"], value) for epoch in epochs if (value := epoch.get(prefix + metric)) is not None]
            if points:
                axes.plot(*zip(*points), marker=".", label=label)
                axes.legend(frameon=False)
        axes.set(xlabel="epoch", ylabel=metric)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    image = io.BytesIO()
    figure.savefig(image, format=get_image_format(path))
    write_file(path, image.getvalue())
