"""The interface through which a node computes a range of its output rows."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from micro.ir.emitter import Emitter
from micro.ir.network import Value


class Window(NamedTuple):
    """Row r reads the source elements from r * stride + start to r * stride + stop. Padding lies outside the source."""

    stride: int
    start: int
    stop: int


@dataclass(eq=False, kw_only=True)
class RowSlicer:
    """A row is any run of `row_size` output elements: an image row, a time step, or one element."""

    row_count: int
    row_size: int  # 0 for a reduction, whose rows are those of its source and whose output is complete after the last
    windows: dict[Value, Window]  # Any other source is read whole by every row.
    has_spatial_rows: bool = False  # if not, the consumer's row size determines the block size
    state_bytes: int = 0  # that a reduction keeps between rows

    def get_signature(self, rows: range) -> Hashable:
        """Ranges of equal length and signature lower to the same calls, except for pointer offsets."""
        return None

    def lower_rows(self, emitter: Emitter, rows: range) -> None:
        """The emitter binds each value to the address that its element 0 would have."""
        raise NotImplementedError
