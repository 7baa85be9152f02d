"""Measures the bytes that each memory optimization saves, by planning again without it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from micro.compiler.driver import Compiler
from micro.ir.calls import BufferKind, Lifetime
from micro.ir.program import Program
from micro.ops.pooled_convolution import PooledConvolution
from micro.planner.layout import Layout
from micro.planner.liveness import compute_live_bytes, list_blocks
from micro.planner.streaming import count_reserved_bytes

OPTIMIZATIONS = {
    "no_gradient_buffers": ("no gradient buffers", "weight gradients go straight into the update"),
    "fused_pooling": ("fused pooling", "a pooled convolution never keeps its full map"),
    "masks": ("masks", "a ReLU's gradient keeps one bit of each value"),
    "aliases": ("aliases", "a result overwrites an input that is no longer needed"),
    "pruned_backward": ("pruned backward pass", "no gradients that lead to no trainable weight"),
    "packing": ("packing", "buffers that are never live together share addresses"),
}


@dataclass(frozen=True)
class Saving:
    name: str
    bytes: int  # by which the arena would grow without it; savings overlap, so they do not add up
    how: str


def compute_per_sample_saving(layout: Layout) -> int:
    """Compares with a batched pass, which holds every sample's buffers but no gradient accumulators."""
    batch_size = layout.lowered.info.batch_size
    if layout.lowered.rows == batch_size:
        return 0
    start, stop = layout.bounds[layout.lowered.training_segment]
    blocks = list_blocks(layout.blocks)
    per_sample = [block for block in blocks if block.lead.lifetime == Lifetime.CALL]
    accumulator_kinds = BufferKind.WEIGHT_GRADIENT, BufferKind.FACTOR
    accumulator_bytes = sum(block.size for block in blocks if block.lead.kind in accumulator_kinds)
    return max(0, (batch_size - 1) * int(compute_live_bytes(per_sample)[start:stop].max()) - accumulator_bytes)


def measure_saving(compiler: Compiler, optimization: str) -> int:
    default, options = compiler.default, compiler.options
    if optimization == "packing":
        return max(0, default.unpacked_bytes - default.arena_bytes)
    is_used = {  # Planning again takes time, so that is done only where it can matter.
        "fused_pooling": any(isinstance(node, PooledConvolution) for node in compiler.unit.nodes),
        "masks": any(buffer.kind == BufferKind.MASK for buffer in default.blocks),
    }
    if not is_used.get(optimization, True):
        return 0
    options = replace(options, optimizations=replace(options.optimizations, **{optimization: False}))
    without = compiler.build_candidates(options=options)[1].default
    return max(0, without.arena_bytes - default.arena_bytes)


def measure_streaming_saving(compiler: Compiler, program: Program) -> int:
    layout = compiler.candidates.lowest_peak_plan
    return max(0, layout.lowered.prefix.unstreamed_bytes + count_reserved_bytes(layout) - program.arena_bytes)


def measure_savings(compiler: Compiler, program: Program) -> Iterator[Saving]:
    default = compiler.default
    baseline = compiler.candidates.lowest_peak_plan if program.arena_bytes < default.arena_bytes else default
    how = "activations are kept for one sample, not for the batch"
    yield Saving("one sample at a time", compute_per_sample_saving(baseline), how)
    is_fast = not (default.is_long_recurrence or default.row_loops)
    for optimization, (name, how) in OPTIMIZATIONS.items():
        if optimization == "packing" or is_fast:  # Each of the others takes a whole plan.
            size = measure_saving(compiler, optimization)
            if size or not program.integer_state:  # Integer training cannot switch off its masks or fused updates.
                yield Saving(name, size, how)
    if program.integer_state and is_fast:
        info = replace(compiler.info, precision="float32", master_weight_bits=16, activation_ranges=None)
        in_float32 = Compiler(compiler.network, info, compiler.options).default
        yield Saving(
            "int8 training", in_float32.arena_bytes - default.arena_bytes, "integer weights, activations and gradients"
        )
    if default.lowered.slice_table_bytes and is_fast:
        how = "trained layers read int8 features with no whole float copy"
        yield Saving("int8 operands", measure_saving(compiler, "int8_operands"), how)
    if program.half and is_fast:
        in_float32 = compiler.build_candidates(info=replace(compiler.info, precision="float32"))[1].default
        how = "float16 activations and gradients"
        yield Saving("mixed precision", in_float32.arena_bytes - default.arena_bytes, how)
    if program.has_row_loops:
        yield Saving("row streaming", measure_streaming_saving(compiler, program), "frozen layers keep only a few rows")
    is_smaller = program.arena_bytes < baseline.arena_bytes and not program.has_row_loops
    if program.plan.recomputed_multiply_adds or is_smaller:
        how = "activations are dropped, and computed again when needed"
        yield Saving("recomputation", baseline.arena_bytes - program.arena_bytes, how)
