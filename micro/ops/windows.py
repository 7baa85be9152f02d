"""Sliding windows. Along one axis, tap k of output o reads input i = o * stride + k * dilation - before.

A region is a range of results that all have the same valid terms, so that a kernel needs no test for padding.
"""

from collections.abc import Callable, Iterator
from itertools import groupby, product
from typing import NamedTuple

from micro.base import limits
from micro.base.errors import require
from micro.ir.loop_nest import memoize
from micro.ops.importer import ElementIds, Importer

SAME = 0  # in the schema's Padding


class AffineIndex(NamedTuple):
    """One of i, o and k within a region: start + result * step + term * term_step."""

    start: int
    step: int
    term_step: int


class AxisRegion(NamedTuple):
    length: int  # results
    term_count: int  # summed into each
    input: AffineIndex
    output: AffineIndex
    tap: AffineIndex


def group_by_terms(indices: range, get_terms: Callable[[int], range]) -> Iterator[tuple[int, int, range]]:
    """Yields the first index, the count and the terms of each range of indices with equal terms."""
    for terms, group in groupby(indices, get_terms):
        members = list(group)
        yield members[0], len(members), terms or range(0)


def find_valid_range(count: int, start: int, step: int, size: int) -> range:
    """Returns the n below `count` for which start + n * step lies in range(size)."""
    return range(max(0, -(start // step)), min(count, (size - 1 - start) // step + 1))


class Axis(NamedTuple):
    inputs: int
    outputs: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def after(self) -> int:
        return max(0, self.get_input_index(self.outputs - 1, self.taps - 1) + 1 - self.inputs)

    def get_input_index(self, o: int, k: int) -> int:
        return o * self.stride + k * self.dilation - self.before

    @memoize
    def split_by_output(self) -> list[AxisRegion]:
        """For the forward pass: each output sums over taps."""

        def get_taps(o: int) -> range:
            return find_valid_range(self.taps, self.get_input_index(o, 0), self.dilation, self.inputs)

        regions = []
        for o, length, taps in group_by_terms(range(self.outputs), get_taps):
            i = AffineIndex(self.get_input_index(o, taps.start) if taps else 0, self.stride, self.dilation)
            regions.append(AxisRegion(length, len(taps), i, AffineIndex(o, 1, 0), AffineIndex(taps.start, 0, 1)))
        return regions

    def split_by_tap(self) -> list[AxisRegion]:
        """For the weight gradient: each tap sums over outputs. Outputs and taps swap roles."""
        swapped = self._replace(outputs=self.taps, taps=self.outputs, stride=self.dilation, dilation=self.stride)
        return [region._replace(output=region.tap, tap=region.output) for region in swapped.split_by_output()]

    def split_by_input(self) -> list[AxisRegion]:
        """For the input gradient: each input sums over the taps that reach it, which repeat with the stride."""
        regions = []
        for phase in range(min(self.stride, self.inputs)):
            aligned = [k for k in range(self.taps) if (phase - self.get_input_index(0, k)) % self.stride == 0]
            k0, k_step = aligned[0] if aligned else 0, aligned[1] - aligned[0] if len(aligned) > 1 else self.stride
            o_step = k_step * self.dilation // self.stride

            def get_terms(i: int, count: int = len(aligned), k0: int = k0, o_step: int = o_step) -> range:
                last_to_first = self.outputs - 1 - (i - self.get_input_index(0, k0)) // self.stride
                return find_valid_range(count, last_to_first, o_step, self.outputs)

            for i, length, terms in group_by_terms(range(phase, self.inputs, self.stride), get_terms):
                k = k0 + terms.start * k_step
                o = (i - self.get_input_index(0, k)) // self.stride if terms else 0
                indices = AffineIndex(i, self.stride, 0), AffineIndex(o, 1, -o_step), AffineIndex(k, 0, k_step)
                regions.append(AxisRegion(length, len(terms), *indices))
        return regions


def pair_regions(rows: list[AxisRegion], columns: list[AxisRegion]) -> Iterator[tuple[AxisRegion, AxisRegion]]:
    limits.STRIDED_TERMS.check(len(rows) * len(columns))
    return product(rows, columns)


class OperandStrides(NamedTuple):
    """A rectangle in one operand's memory, in elements."""

    start: int
    h: int  # between results
    w: int
    kh: int  # between the terms of one result
    kw: int

    @staticmethod
    def from_indices(y: AffineIndex, x: AffineIndex, row: int, pixel: int) -> OperandStrides:
        start = y.start * row + x.start * pixel
        return OperandStrides(start, y.step * row, x.step * pixel, y.term_step * row, x.term_step * pixel)


class ConvolutionGeometry(NamedTuple):
    """Each of height x width x channels results sums over kernel_height x kernel_width x depth terms."""

    depth: int
    channels: int
    height: int
    width: int
    y_stride_h: int
    y_stride_w: int
    x_stride_h: int
    x_stride_w: int
    kernel_height: int = 1
    kernel_width: int = 1
    x_stride_kh: int = 0
    x_stride_kw: int = 0
    w_stride_kh: int = 0
    w_stride_kw: int = 0


def import_axes(
    importer: Importer, x: ElementIds, window: tuple[int, ...], dilations: tuple[int, int] = (1, 1)
) -> tuple[Axis, Axis]:
    """The vertical and the horizontal axis of an operator with the usual padding and stride options."""
    require(x.ndim == 4, f"x.shape is {x.shape}; expected an image of 4 dimensions")
    axes = []
    strides = importer.get_option("stride_h"), importer.get_option("stride_w")
    for size, taps, stride, dilation in zip(x.shape[1:], window, strides, dilations):
        require(min(taps, stride, dilation) > 0, "its window, strides and dilations must be positive")
        extent = (taps - 1) * dilation + 1
        limits.TENSOR_ELEMENTS.check(extent)
        if importer.get_option("padding") == SAME:
            outputs = -(-size // stride)
            before = max(0, (outputs - 1) * stride + extent - size) // 2
        else:
            outputs, before = (size - extent) // stride + 1, 0
        require(outputs > 0, f"its window is larger than its input, {x.shape[1:3]}")
        axes.append(Axis(size, outputs, taps, min(stride, size + before), dilation, before))
    return axes[0], axes[1]
