"""Settings for reading a data file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from micro.base.errors import require
from micro.base.files import PathLike
from micro.base.validation import require_positive


@dataclass(frozen=True)
class DataOptions:
    label: Sequence[str] = ()  # column names, positions from 1, or ranges such as "2:7"
    features: Sequence[str] = ()
    labels_file: PathLike | None = None  # the labels of an .npy file
    class_names: Sequence[str] = ()  # in the order of the model's outputs
    window: int | None = None  # rows per sample
    stride: int | None = None  # rows between the starts of windows
    scale: float | None = None
    standardize: bool = False
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"

    def __post_init__(self) -> None:
        require(self.decimal in (None, ".", ","), f"`decimal` must be '.' or ',', not {self.decimal!r}")
        is_valid = self.delimiter is None or re.fullmatch(r'tab|[^"\r\n]', self.delimiter)
        require(is_valid, f"`delimiter` must be one character or 'tab', not {self.delimiter!r}")
        if self.scale is not None:
            require_positive("`scale`", self.scale)
        require(self.scale is None or not self.standardize, "`scale` and `standardize` are mutually exclusive")
