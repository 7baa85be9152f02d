"""Reads a data file in any supported format."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from micro.base.errors import OMStatus, require
from micro.data import columns
from micro.data.csv_reader import ColumnSelection, CsvData, CsvReader
from micro.data.csv_table import read_csv
from micro.data.datasets import Dataset, LazyArray, Split, read_npy, read_npz
from micro.data.labels import abbreviate_list
from micro.data.options import DataOptions
from micro.data.timestamps import find_clock_breaks, find_datetime_breaks
from micro.formats.data_metadata import DataMetadata
from micro.graph.model import Array, Shape
from micro.graph.signatures import UNNAMED, Ports

logger = logging.getLogger(__name__)

CLOCK_SAMPLE_ROW_COUNT = 1 << 16
BINARY_SUFFIX = re.compile(r"\.(pkl|pickle|pt|h5|mat|parquet|xlsx?|ods|zip|gz|tflite)")


@dataclass(frozen=True)
class DataSource:
    """A file's data as it is stored, before it is matched with a model."""

    path: Path
    dataset: Dataset
    metadata: DataMetadata  # the model's, updated with the columns and the window in use
    lines: Sequence[int] = ()  # of each sample, in a CSV file
    breaks: Sequence[int] = ()  # row indices where a new contiguous run of a recording starts

    def locate_row(self, split: str, index: int) -> str:
        if self.lines:
            return f"{self.path}: line {self.lines[index]}"
        return f"{self.path}: sample {index}" + (f" of the {split} data" if len(self.dataset.splits) > 1 else "")


def read_source(
    path: Path, options: DataOptions, metadata: DataMetadata, inputs: list[Shape], ports: tuple[Ports, Ports] = UNNAMED
) -> DataSource:
    suffix = path.suffix.lower()
    require(not BINARY_SUFFIX.fullmatch(suffix), f"{path} is not an .npz, .npy or CSV file", OMStatus.INVALID_DATA)
    require(suffix == ".npy" or not options.labels_file, "`labels_file` requires an .npy file")
    if suffix != ".npz" and not options.labels_file:
        require(len(inputs) == 1, f"the model has {len(inputs)} inputs: pass an .npz file with an array for each")
        return (read_array_table if suffix == ".npy" else read_csv_table)(path, options, metadata, inputs[0])
    require(not (options.label or options.features), "`label` and `features` require a CSV or .npy table")
    if options.labels_file:
        x, y = read_npy(path, "biuf"), read_npy(options.labels_file)
        dataset = Dataset({"train": Split([LazyArray.from_array(x)], [LazyArray.from_array(y)])})
    else:
        dataset = read_npz(path, ports)
    stored = next(iter(dataset.splits.values())).x
    is_recording = metadata.window * math.prod(stored[0].sample_shape) == math.prod(inputs[0])
    window = options.window or (metadata.window if is_recording else 0)
    return DataSource(path, dataset, replace(metadata, window=window))


def infer_window(feature_count: int, shape: Shape, stated_window: int) -> int:
    """Returns the number of rows in one sample, or 0 if no window fits `shape`. A (time, channels) shape implies it."""
    sizes = [size for size in shape if size > 1]
    is_sequence = len(shape) > 1 and sizes and sizes[1:] == [feature_count] * (feature_count > 1)
    length = stated_window or (sizes[0] if is_sequence else 0)
    return length if length * feature_count == math.prod(shape) else 0


def fits_input(shape: Shape, stated_window: int, feature_count: int) -> bool:
    return feature_count == math.prod(shape) or bool(infer_window(feature_count, shape, stated_window))


def get_column_entries(options: DataOptions, metadata: DataMetadata, has_header: bool) -> columns.ColumnEntries:
    """Returns features and labels from `options`, else as in training if both files have a header or neither has."""
    known = metadata if metadata.by_name == has_header else DataMetadata()
    return options.features or known.features, options.label or known.labels


def read_array_table(path: Path, options: DataOptions, metadata: DataMetadata, shape: Shape) -> DataSource:
    table = read_npy(path, "biuf")
    is_table = table.ndim == 2 and (table.shape[1] != math.prod(shape) or options.label)
    require(is_table, f"{path} contains no labels: pass them with `labels_file`", OMStatus.INVALID_DATA)
    fits_model = partial(fits_input, shape, options.window or metadata.window)
    roles = columns.select_array_columns(table, get_column_entries(options, metadata, has_header=False), fits_model)
    metadata = record_columns(path, roles, options, metadata, shape)
    x = LazyArray(table, (len(roles.features),), convert=partial(np.take, indices=roles.features, axis=-1))
    y = LazyArray(table, (len(roles.labels),), convert=partial(np.take, indices=roles.labels, axis=-1))
    candidates = range(table.shape[1] if metadata.window else 0)
    clocks = columns.find_numeric_clocks(roles, candidates, lambda column: table[:CLOCK_SAMPLE_ROW_COUNT, column])
    breaks = merge_breaks([find_clock_breaks(table[:, column]) for column in clocks])
    return DataSource(path, Dataset({"train": Split([x], [y])}), metadata, breaks=breaks)


def read_csv_table(path: Path, options: DataOptions, metadata: DataMetadata, shape: Shape) -> DataSource:
    table = read_csv(path, "\t" if options.delimiter == "tab" else options.delimiter, options.encoding)
    if table.preamble:
        logger.info(f"Skipped above the data: line {abbreviate_list([row.line for row in table.preamble])}")
    feature_entries, label_entries = get_column_entries(options, metadata, bool(table.names))
    fits_model = partial(fits_input, shape, options.window or metadata.window)
    roles = columns.select_csv_columns(table, (feature_entries, label_entries), fits_model)
    is_text = columns.has_text_label(table, roles.labels, options.class_names or metadata.class_names)
    selection = ColumnSelection(roles.features, roles.labels, is_text)
    if infer_window(len(roles.features), shape, options.window or metadata.window):
        numeric_columns = [column for column, is_numeric in enumerate(table.is_numeric) if is_numeric]
        clocks = columns.find_numeric_clocks(roles, numeric_columns, partial(columns.parse_head, table))
        datetime_clocks = columns.find_datetime_clocks(table, roles)
        selection = replace(selection, reads_clocks=True, numeric_clocks=clocks, datetime_clocks=datetime_clocks)
    data = CsvReader(table, selection, options.decimal).read()
    if not (label_entries or is_text or columns.is_named_like_label(table, roles.labels[0])):
        columns.require_varying_label(data.labels[:])
    del table  # frees the text
    metadata = record_columns(path, roles, options, metadata, shape)
    dataset = Dataset({"train": Split([data.features], [data.labels])})
    return DataSource(path, dataset, metadata, data.lines, find_csv_breaks(data))


def find_csv_breaks(data: CsvData) -> list[int]:
    breaks = [find_clock_breaks(clock) for clock in data.numeric_clocks]
    # The serial monitor's timestamps show when a line arrived, so the device's own clock takes precedence.
    datetime_clocks = data.datetime_clocks[: -1 if data.has_monitor_stamps and breaks else None]
    if datetime_clocks:
        breaks.append(find_datetime_breaks(datetime_clocks))
    return merge_breaks([*breaks, data.restarts])


def merge_breaks(breaks: Sequence[Array]) -> list[int]:
    return sorted({index for indices in breaks for index in indices.tolist()})


def record_columns(
    path: Path, roles: columns.ColumnRoles, options: DataOptions, metadata: DataMetadata, shape: Shape
) -> DataMetadata:
    """Checks that the features fit the input's `shape`, and returns `metadata` with the columns and the window."""
    features, labels = roles.get_names(roles.features), roles.get_names(roles.labels)
    window = infer_window(len(features), shape, options.window or metadata.window)
    actual = f"{path} gives {len(features)} features (columns {abbreviate_list(features)})"
    actual += f" in each of {options.window} rows" if options.window else ""
    message = f"{actual}, and the model takes {shape}: see `features`, `label` and `window`"
    require(window or (len(features) == math.prod(shape) and not options.window), message, OMStatus.INVALID_DATA)
    logger.info(f"Features: columns {abbreviate_list(features)}. Label: column {abbreviate_list(labels)}")
    if roles.has_unique_names:
        metadata = replace(metadata, features=features, labels=labels, by_name=bool(roles.names))
    return replace(metadata, window=window)
