"""Data sets in `.npz` and `.npy` files, and zero-copy views of them. Pickles are never loaded."""

import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from micro.base import limits
from micro.base.errors import MicroError, OMStatus, require
from micro.base.files import PathLike, translate_os_errors
from micro.data.labels import RowLocator
from micro.graph.model import Array, Shape
from micro.graph.signatures import UNNAMED, Ports

BLOCK_ELEMENTS = 1 << 20


@dataclass(frozen=True, eq=False)
class LazyArray:
    """Samples that are fetched only when indexed, so that windows, splits and a mapped file cost no memory."""

    source: Array
    sample_shape: Shape
    index: Array | None = None  # row indices into `source`; None selects all rows
    convert: Callable[[Array], Array] = np.asarray

    @staticmethod
    def from_array(array: Array) -> LazyArray:
        return LazyArray(array, array.shape[1:])

    @property
    def shape(self) -> Shape:
        return (len(self), *self.sample_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self[:0].dtype

    def __len__(self) -> int:
        return len(self.source if self.index is None else self.index)

    def __getitem__(self, indices: slice | Array) -> Array:
        fetched = self.source[indices if self.index is None else self.index[indices]]
        return self.convert(fetched).reshape(len(fetched), *self.sample_shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self[:], dtype, copy=copy)

    def select_rows(self, indices: Array) -> LazyArray:
        return replace(self, index=indices if self.index is None else self.index[indices])

    def iterate_blocks(self) -> Iterator[Array]:
        step = max(1, BLOCK_ELEMENTS // math.prod(self.sample_shape))
        return (self[start : start + step] for start in range(0, len(self), step))


@dataclass(frozen=True, eq=False)
class Split:
    x: list[LazyArray]  # one for each input of the model
    y: list[LazyArray]  # one for each output

    def __post_init__(self) -> None:
        counts = [len(rows) for rows in self.x + self.y]
        message = f"inputs and labels must have equal sample counts, not {' and '.join(map(str, counts))}"
        require(len(set(counts)) == 1, message, OMStatus.INVALID_DATA)
        require(all(math.prod(rows.shape) for rows in self.x + self.y), "there are no samples", OMStatus.INVALID_DATA)

    def __len__(self) -> int:
        return len(self.x[0])

    def select_rows(self, indices: Array) -> Split:
        return Split([rows.select_rows(indices) for rows in self.x], [rows.select_rows(indices) for rows in self.y])


@dataclass(frozen=True, eq=False)
class Dataset:
    splits: dict[str, Split]  # of "train", "validation" and "test", those that are present
    class_names: tuple[str, ...] = ()


def is_shape_compatible(actual: Shape, expected: Shape) -> bool:
    """Ignores dimensions of 1. A flat sample is compatible with any shape of its size, and the reverse."""
    first, second = ([size for size in shape if size != 1] for shape in (actual, expected))
    return first == second or (min(len(first), len(second)) == 1 and math.prod(first) == math.prod(second))


def fits_float32(values: Array) -> Array:
    return np.asarray(np.abs(values) <= np.finfo(np.float32).max)


def require_all(rows: LazyArray, is_valid: Callable[[Array], Array], message: str, locate: RowLocator) -> None:
    """Raises for the first invalid value, which is formatted into `message`."""
    start = 0
    for block in rows.iterate_blocks():
        flat = block.reshape(len(block), -1)
        for row, column in np.argwhere(~is_valid(flat))[:1]:
            raise MicroError(f"{locate(start + row)}: {message.format(flat[row, column])}", OMStatus.INVALID_DATA)
        start += len(block)


@contextmanager
def translate_read_errors(path: PathLike) -> Iterator[None]:
    try:
        with translate_os_errors("read", path):
            yield
    except (
        ValueError, TypeError, EOFError, OverflowError, MemoryError, RuntimeError, SyntaxError,
        tokenize.TokenError, zipfile.BadZipFile, zlib.error,
    ) as error:  # fmt: skip
        has_objects = "pickle" in str(error) or "Python objects" in str(error)
        cause = "holds Python objects, and pickles are never loaded" if has_objects else f"is damaged: {error}"
        raise MicroError(f"{path} {cause}", OMStatus.INVALID_DATA) from error


def validate_array(array: object, name: str, kinds: str = "biufUS") -> Array:
    if not isinstance(array, np.ndarray) or not array.ndim or array.dtype.kind not in kinds:
        found = f"has the type {array.dtype} and the shape {array.shape}" if isinstance(array, np.ndarray) else "is not"
        raise MicroError(f"{name} must be an array of numbers, one row per sample, and {found}", OMStatus.INVALID_DATA)
    return array


def read_npy(path: PathLike, kinds: str = "biufUS") -> Array:
    """Maps the file, so it may be larger than memory."""
    with translate_read_errors(path):
        return validate_array(np.lib.format.open_memmap(Path(path), mode="r"), str(path), kinds)


def read_npz(path: PathLike, ports: tuple[Ports, Ports] = UNNAMED) -> Dataset:
    """Reads x and y, or x_train and y_train, with optional _val and _test.

    Several inputs or outputs have the names of `ports` in place of x or y, or are x0, x1 and so on.
    """
    with translate_read_errors(path), Path(path).open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
        assert archive.zip is not None
        limits.ARCHIVE_BYTES.check(sum(member.file_size for member in archive.zip.infolist()))

        def read_arrays(side: str, ports: Ports, suffix: str, kinds: str) -> list[LazyArray]:
            def find_keys(pattern: str) -> list[str]:
                return [key for key in archive.files if re.fullmatch(pattern + suffix, key, re.IGNORECASE)]

            named = [find_keys(f"({side}_)?{re.escape(name)}") for name in ports.names]
            keys = [matches[0] for matches in named if len(matches) == 1]
            if not keys or len(keys) < len(named):
                keys = sorted(find_keys(rf"{side}\d*"), key=lambda key: (len(key), key))
                hint = f"name the arrays in {path} {', '.join(ports.names)}"
                if keys or any(named):
                    message = f"{path} has {len(keys)} {side} arrays, and the model takes {len(named)}: {hint}"
                    require(len(named) in (0, len(keys)), message, OMStatus.INVALID_DATA)
                    ports.require_unambiguous(hint)
            return [LazyArray.from_array(validate_array(archive[key], f"{key} in {path}", kinds)) for key in keys]

        splits = {}
        for name, suffix in (("train", "(_train)?"), ("validation", "_val(id|idation)?"), ("test", "_test")):
            x, y = read_arrays("x", ports[0], suffix, "biuf"), read_arrays("y", ports[1], suffix, "biufUS")
            require(bool(x) == bool(y), f"{path} has only one of x and y for its {name} data", OMStatus.INVALID_DATA)
            if x:
                splits[name] = Split(x, y)
        found = ", ".join(archive.files[:12]) or "nothing"
        require(splits, f"{path} must hold x and y, or x_train and y_train, and holds {found}", OMStatus.INVALID_DATA)
        names = archive["class_names"].astype(str).ravel().tolist() if "class_names" in archive else []
        return Dataset(splits, tuple(names))


def split_holdout(samples: Split, fraction: float, classes: Array | None) -> tuple[Split, Split]:
    """Splits off the last `fraction` of each class: logs are often sorted by class, and adjacent rows correlate."""
    require(0 < fraction < 1, f"`validation_split` must lie between 0 and 1, not {fraction}")
    groups = np.zeros(len(samples)) if classes is None else classes
    is_validation = np.zeros(len(samples), bool)
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        is_validation[members[max(1, round(len(members) * (1 - fraction))) :]] = True
    message = f"{len(samples)} samples are too few for a validation split of {fraction}"
    require(is_validation.any(), message, OMStatus.INVALID_DATA)
    return samples.select_rows(np.flatnonzero(~is_validation)), samples.select_rows(np.flatnonzero(is_validation))


def extract_windows(
    recording: Split, length: int, stride: int, within_labels: bool, breaks: Sequence[int] = ()
) -> Split:
    """Each window takes the label of its last row.

    No window spans a row index in `breaks` or, with `within_labels`, a change of label.
    """
    (x,), (y,) = recording.x, recording.y
    require(length > 0 and stride > 0, f"`window` and `stride` must be at least 1, not {length} and {stride}")
    assert x.index is None
    is_boundary = np.zeros(len(x) + 1, bool)
    if within_labels:
        labels = y[:].reshape(len(y), -1)
        is_boundary[1:-1] = (labels[1:] != labels[:-1]).any(axis=1)
    is_boundary[[0, len(x), *breaks]] = True
    bounds = np.flatnonzero(is_boundary)
    runs = np.flatnonzero(np.diff(bounds) >= length)
    subject = "no label lasts" if within_labels else "the recording does not last"
    detail = " between the gaps and restarts of its clock" if len(breaks) else ""
    require(len(runs), f"{subject} for a whole window of {length} rows{detail}", OMStatus.INVALID_DATA)
    starts = np.concatenate([np.arange(bounds[run], bounds[run + 1] - length + 1, stride) for run in runs])
    windows = np.moveaxis(np.lib.stride_tricks.sliding_window_view(x.source, length, axis=0), -1, 1)
    samples = LazyArray(windows, (length, *x.sample_shape), starts, x.convert)
    return Split([samples], [y.select_rows(starts + length - 1)])
