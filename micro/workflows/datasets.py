"""`load_dataset`: reads a data file into the arrays that `Session.fit` takes."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from micro.base.errors import require
from micro.base.files import PathLike
from micro.data import columns, inputs, targets
from micro.data.csv_table import read_csv
from micro.data.datasets import LazyArray, extract_windows, read_npy
from micro.data.labels import discover_classes
from micro.data.options import DataOptions
from micro.data.sources import read_source
from micro.formats.data_metadata import DataMetadata, read_data_metadata
from micro.graph.model import Shape
from micro.session import Session
from micro.workflows.options import TrainingOptions, parse_options
from micro.workflows.task import ModelSource, encode_split_labels, load_model, load_task


class LoadedDataset(NamedTuple):
    splits: dict[str, tuple[Any, Any]]  # (x, y), for each of "train", "validation" and "test" that exists
    class_names: tuple[str, ...]
    session: Session | None = None  # not yet prepared; its model includes the scaling that `train_model` would add


def load_dataset(path: PathLike, model: ModelSource | None = None, **options: Any) -> LoadedDataset:
    """With a `model`, the splits are those of `train_model`. Without one, the samples keep their stored shape."""
    validation_split = options.pop("validation_split", 0)
    training, data_options = parse_options(options)
    if model is None:
        is_scaled = data_options.standardize or data_options.scale is not None
        message = "`scale`, `standardize`, `validation_split` and the training options need `model`"
        require(training == TrainingOptions() and not is_scaled and not validation_split, message)
        return load_without_model(Path(path), data_options)
    task = load_task(load_model(model, training), path, training, data_options, validation_split)
    x_names, y_names = task.session.input_ports.names, task.session.output_ports.names
    splits = {name: (load_arrays(s.x, x_names), load_arrays(s.y, y_names)) for name, s in task.splits.items()}
    return LoadedDataset(splits, read_data_metadata(task.session.model).class_names, task.session)


def load_arrays(arrays: list[LazyArray], port_names: Sequence[str] = ()) -> Any:
    """Returns the only array, or else a dict by port name, or a list if there are no names."""
    loaded = [np.array(array[:]) for array in arrays]
    return loaded[0] if len(loaded) == 1 else dict(zip(port_names, loaded)) or loaded


def infer_sample_shape(path: Path, options: DataOptions) -> Shape:
    """The table readers need an input shape. Without a model, it follows from the feature columns."""
    if path.suffix.lower() == ".npz" or options.labels_file:
        return ()
    if path.suffix.lower() == ".npy":
        require((array := read_npy(path, "biuf")).ndim == 2, f"{path} holds no labels: give them with `labels_file`")
        roles = columns.select_array_columns(array, (options.features, options.label), lambda _: True)
    else:
        table = read_csv(path, "\t" if options.delimiter == "tab" else options.delimiter, options.encoding)
        roles = columns.select_csv_columns(table, (options.features, options.label), lambda _: True)
    return (options.window, len(roles.features)) if options.window else (len(roles.features),)


def load_without_model(path: Path, options: DataOptions) -> LoadedDataset:
    require(options.window or not options.stride, "`stride` needs `window`")
    source = read_source(path, options, DataMetadata(), [infer_sample_shape(path, options)])
    first_name, first = next(iter(source.dataset.splits.items()))
    names = tuple(options.class_names or source.dataset.class_names)
    if not names and targets.is_text(first.y[0]):
        names = discover_classes(targets.decode_labels(first.y[0]), partial(source.locate_row, first_name))
    splits = {}
    for name, split in encode_split_labels(source, names).items():
        for array in split.x + split.y:
            inputs.validate_values(array, partial(source.locate_row, name))
        if window := options.window:
            require(len(split.x) == len(split.y) == 1, "`window` needs data with one input and one output")
            split = extract_windows(split, window, options.stride or window, bool(names), source.breaks)
        splits[name] = load_arrays(split.x), load_arrays(split.y)
    return LoadedDataset(splits, names)
