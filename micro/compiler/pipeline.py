"""The list of passes. Each is a pure function from one IR to the next, which `microtrain plan --dump-ir` prints."""

from collections.abc import Callable
from typing import Any, NamedTuple

from micro.compiler.assembly import assemble
from micro.compiler.autodiff import attach_losses, differentiate, standardize_gradients
from micro.compiler.calibration import quantize_float_model
from micro.compiler.dtypes import assign_dtypes, fold_input_quantization, insert_float32_casts, restore_clamps
from micro.compiler.fusion import fold_input_permutation, fuse_epilogues, fuse_pooling
from micro.compiler.int8_features import slice_int8_features
from micro.compiler.int8_weights import keep_int8_weights
from micro.compiler.integer_autodiff import differentiate_integer
from micro.compiler.integer_dtypes import assign_integer_dtypes
from micro.compiler.layers import name_layers
from micro.compiler.lowering import lower_nodes
from micro.compiler.masks import mask_activations
from micro.compiler.parameters import select_parameters
from micro.compiler.sparse import expand_partial_layers, split_weights
from micro.compiler.updates import insert_gradient_copies, place_updates
from micro.ir.verifier import verify
from micro.planner.layout import alias_buffers, analyze_liveness, reroll_loops

type Passes = list[Callable[[Any], Any]]


class Pipeline(NamedTuple):
    graph: Passes  # once for a model and its training info
    training: Passes  # again when a report tries another precision or switches off an optimization
    calls: Passes  # for each batch mode
    memory: Passes  # for each amount of recomputation that a budget's search tries
    output: Passes  # for the selected layout, whose offsets are packed on demand


def list_passes(precision: str = "float32") -> Pipeline:
    passes = Pipeline(
        graph=[
            name_layers,
            restore_clamps,
            select_parameters,
            fuse_epilogues,
            split_weights,
            fold_input_permutation,
            fuse_pooling,
            attach_losses,
            standardize_gradients,
            fold_input_quantization,
        ],
        training=[expand_partial_layers, assign_dtypes, differentiate],
        calls=[
            place_updates,
            insert_gradient_copies,
            insert_float32_casts,
            lower_nodes,
            mask_activations,
            slice_int8_features,
            keep_int8_weights,
        ],
        memory=[analyze_liveness, alias_buffers, reroll_loops],
        output=[assemble, verify],
    )
    if precision != "int8":
        return passes
    return passes._replace(
        graph=[quantize_float_model, *passes.graph],
        training=[assign_integer_dtypes, differentiate_integer],
        calls=[insert_gradient_copies, lower_nodes],
    )


def run_passes(passes: Passes, ir: Any, on_result: Callable[[str, Any], None] | None = None) -> Any:
    for run_pass in passes:
        ir = run_pass(ir)
        if on_result:
            on_result(run_pass.__name__, ir)
    return ir
