"""Alternative tile shapes and implementations of kernels on the host. All are bit-identical to the default."""

from collections.abc import Callable
from typing import NamedTuple

from micro.backends.host import panels
from micro.backends.host.lookahead_kernel import LOOKAHEAD_LANES
from micro.kernels.dense import PARTIAL_SUMS
from micro.kernels.optimizers import Optimizer


class Tile(NamedTuple):
    registers: int  # per row
    rows: int


# Eight accumulators saturate two multiply-add units of latency 4; sixteen need fewer loads.
DEFAULT_TILE, WIDE, LONG, LARGE, SHORT = Tile(1, 8), Tile(2, 4), Tile(4, 1), Tile(4, 4), Tile(1, 4)
FIXED_LANES = {"backprop_update_dense_row": PARTIAL_SUMS, "update_and_forward": LOOKAHEAD_LANES}
# Kernels that are specialized for one argument value. Specializing for every optimizer would double the build time.
SPECIALIZATIONS = {"update_dense_weights": ("optimizer", Optimizer.ADAM)}

# Values of `Variant.lane_ratio`, named after the benefit of the wider tile.
FEWER_LOADS = 4
HIDDEN_LATENCY = 1  # A single accumulator is latency-bound, so unused lanes add no cost.
LONGER_ACCESSES = 10  # longer contiguous memory accesses


class Variant(NamedTuple):
    """Applies if the unused lanes fill less than one register, or unused lanes * `lane_ratio` < the axis length."""

    tile: Tile
    axis: str  # the kernel parameter that gives the length of the vectorized axis
    lane_ratio: int
    reduction_axes: tuple[str, ...] = ()  # the kernel parameters whose product must not exceed `max_reduction_length`
    max_reduction_length: int = 1
    function: Callable[..., object] | None = None  # replaces the kernel


def list_tiled(axis: str, lane_ratio: int, *tiles: Tile) -> list[Variant]:
    return [Variant(tile, axis, lane_ratio) for tile in tiles]


def list_packed(function: Callable[..., object], axes: tuple[str, ...], lanes: int, *tiles: Tile) -> list[Variant]:
    limits = {tile: panels.get_max_terms(tile.registers * lanes) for tile in tiles}
    return [Variant(tile, "channels", FEWER_LOADS, axes, limit, function) for tile, limit in limits.items()]


def list_variants(lanes: int, half: bool) -> dict[str, list[Variant]]:
    """The dispatcher selects the first applicable variant, and omits tiles that exceed the register file."""
    unsplit_axes = ("kernel_height", "kernel_width", "depth") if half else ()  # float16 would round the partial sums.
    return {
        "convolve": list_tiled("channels", FEWER_LOADS, LARGE, WIDE),
        "convolve_transposed_weights": list_packed(
            panels.convolve_transposed_weights, unsplit_axes, lanes, LARGE, WIDE, DEFAULT_TILE
        ),
        "convolve_pool": list_packed(panels.convolve_pool, ("kernel_height", "row_length"), lanes, WIDE, DEFAULT_TILE),
        "update_conv_weights": list_tiled("channels", FEWER_LOADS, LARGE, WIDE),
        "update_pooled_weights": [
            *list_tiled("row_length", FEWER_LOADS, WIDE),
            Variant(SHORT, "row_length", FEWER_LOADS, ("kernel_height", "row_length"), 32),  # typical of a first layer
        ],
        "backprop_pooled_input": list_tiled("row_length", LONGER_ACCESSES, LONG, WIDE),
        "convolve_depthwise": list_tiled("channels", FEWER_LOADS, WIDE),
        "update_depthwise_weights": list_tiled("channels", HIDDEN_LATENCY, LONG, WIDE),
        "update_bias": list_tiled("channels", HIDDEN_LATENCY, LONG),
        "multiply_dense_row": list_tiled("outputs", HIDDEN_LATENCY, WIDE),
        "update_dense_row": list_tiled("outputs", FEWER_LOADS, WIDE),
        "update_dense_weights": [
            *list_tiled("outputs", LONGER_ACCESSES, LARGE),
            # With a small batch the optimizer dominates the time, and it is fastest along one row.
            Variant(LONG, "outputs", LONGER_ACCESSES, reduction_axes=("rows",), max_reduction_length=8),
            *list_tiled("outputs", LONGER_ACCESSES, WIDE),
        ],
        "check_sample": list_tiled("size", FEWER_LOADS, LONG),
        "check_real_targets": list_tiled("size", FEWER_LOADS, LONG),
        "check_overflow": list_tiled("size", FEWER_LOADS, LONG),
    }
