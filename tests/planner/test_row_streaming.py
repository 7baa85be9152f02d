"""Row streaming against the unstreamed program: every schedule must give the same bits."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import corpus, graphs, operators
from support.checks import prepare_session
from support.model_builder import SAME, ModelBuilder
from support.quantizer import quantize_model
from support.streaming import HEAD_ONLY, build_image_model, build_sequence_model

import micro
from micro.compiler.driver import Compiler
from micro.compiler.unit import Options
from micro.ir.verifier import verify
from micro.kernels.interpreter import ROW_LOOP_OPCODE, EntryIndex, Routine, RowLoopIndex
from micro.planner.budget import BudgetError
from micro.planner.row_schedule import RowPlanner
from micro.runtime.checkpoints import list_sections

ENDINGS = ["map", "MEAN", "SUM", "REDUCE_MAX", "AVERAGE_POOL_2D", "dense"]


def run_program(program):
    """Returns the state that a checkpoint holds, and the outputs, as bytes."""
    handler, generator = micro.OMTrainingHandler(micro.OMTrainingStorage(program)), np.random.default_rng(0)
    x, y = generator.random((3, handler.widths[0]), np.float32) * 2 - 1, np.zeros((3, handler.widths[1]), np.float32)
    outputs = np.zeros((3, handler.output_width), np.float32)
    try:
        handler.run_routine(Routine.FEED, x, y, flush=True)
        if program.info.store:
            handler.run_routine(Routine.STORE_SAMPLE, x, y)
            handler.run_routine(Routine.REPLAY, count=4, flush=True)
        handler.run_routine(Routine.PREDICT, x, outputs)
    except micro.MicroError as error:  # A generated model may overflow.
        assert error.status == micro.OMStatus.NOT_FINITE
        return str(error)
    return [section.get_view(handler.storage.arena).tobytes() for section in list_sections(program)], outputs.tobytes()


def add_padding(draw, builder, x):
    amounts = [[0, 0], *([draw(st.integers(0, 2)) for _ in range(2)] for _ in x.shape[2:]), [0, 0]]
    return builder.add_op("PAD", x, builder.add_ints(amounts))


def add_strided_residual(draw, builder, x):
    y = builder.add_depthwise(builder.add_conv(x, 4, (1, 1)), 1, (3, 3), padding=SAME, strides=(2, 2))
    return builder.add_op("ADD", y, builder.add_conv(x, 4, (1, 1), padding=SAME, strides=(2, 2)))


def add_ending(builder, x, ending):
    if ending == "AVERAGE_POOL_2D" and len(x.shape) == 4:
        x = builder.add_pool(ending, x, x.shape[1:3])
    elif ending in ("MEAN", "SUM", "REDUCE_MAX") and len(x.shape) > 2:
        x = builder.add_op(ending, x, builder.add_ints(range(1, len(x.shape) - 1)), keep_dims=False)
    x = builder.add_reshape(x, 1, -1)
    return builder.add_dense(x, 5, 1) if ending == "dense" else x


@st.composite
def draw_frozen_chains(draw):
    builder, channels = ModelBuilder(draw(operators.SEEDS)), draw(st.integers(1, 5))
    image_shapes = st.tuples(st.integers(4, 24), st.integers(1, 7))
    x = builder.add_input(*draw(image_shapes | st.tuples(st.integers(8, 60))), channels)
    for _ in range(draw(st.integers(1, 5))):
        extra = {
            4: [add_padding, add_strided_residual, graphs.draw_conv_then_pool],
            3: [add_padding, graphs.draw_conv_1d],
        }
        if x.size <= graphs.MAX_ELEMENTS:
            x = draw(st.sampled_from(extra.get(len(x.shape), []) * 2 + graphs.BLOCKS[len(x.shape)]))(draw, builder, x)
    return builder.build_model(builder.add_dense(add_ending(builder, x, draw(st.sampled_from(ENDINGS))), 2))


def select_random_loops(planner, generator):
    """Any valid loops, whether or not they save memory."""
    loops, start = [], 0
    while start < len(planner.stages):
        is_pushed = start == 0 and planner.input_block
        block_rows = generator.choice(planner.list_input_block_rows() if is_pushed else [1, 1, 2, 3, 4])
        options = [choice.loop for choice in planner.iterate_loops(start, block_rows)]
        loops += [generator.choice(options + options[-1:] * len(options))] if options else []
        start = loops[-1].stop if options else start + 1
    return tuple(loops)


@given(
    draw_frozen_chains(),
    st.sampled_from(["float32", "int8", "mixed_float16"]),
    st.sampled_from([0, 0, 1, 3, 4]),
    operators.SEEDS,
)
def test_any_row_loops_give_the_unstreamed_bits(builder, kind, input_rows, seed):
    assume(kind != "int8" or not any("LSTM" in operator.code for operator in builder.graph.operators))
    model, generator = quantize_model(builder) if kind == "int8" else builder.model, random.Random(seed)
    info = replace(HEAD_ONLY, batch_size=generator.choice([1, 2]), precision="float32" if kind == "int8" else kind)
    info = replace(info, store=generator.choice([0, 3]))
    expected = run_program(Compiler(model, info, Options("stored")).compile(None))
    input_rows *= len(model.main.inputs) == 1
    options = Options("stored", input_rows=input_rows or None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RowPlanner, "select_loops", lambda planner, limit: select_random_loops(planner, generator))
        compiler = Compiler(model, info, options)
        layout = compiler.default if input_rows else compiler.candidates.streamed.default
    assemble, _ = compiler.passes.output
    assert run_program(verify(assemble(layout))) == expected
    assert run_program(Compiler(model, info, options).compile("min")) == expected


@pytest.mark.parametrize("build_model", [build_image_model, build_sequence_model])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_budgets_between_the_smallest_and_the_default_arena_are_met(build_model, is_quantized):
    model = quantize_model(build_model()) if is_quantized else build_model().model
    compiler = Compiler(model, HEAD_ONLY, Options())
    default, smallest = compiler.compile(None), compiler.compile("min")
    assert not default.has_row_loops and smallest.arena_bytes < default.arena_bytes / 2
    budgets = np.linspace(smallest.arena_bytes, default.arena_bytes, 6).astype(int).tolist()
    programs = [compiler.compile(budget) for budget in budgets]
    assert all(program.arena_bytes <= budget for program, budget in zip(programs, budgets))
    assert len(programs[0].calls) > len(programs[-2].calls) > len(programs[-1].calls) and programs[-1] is default
    assert all(run_program(program) == run_program(default) for program in programs)
    with pytest.raises(BudgetError, match=f"at least {smallest.arena_bytes:,} bytes"):
        compiler.compile(smallest.arena_bytes - 200)


def test_neither_the_arena_nor_the_table_grows_with_the_height():
    short, tall = (prepare_session(build_image_model(height).model, HEAD_ONLY, ram="min").plan for height in (64, 256))
    assert (short.arena_bytes, short.table_bytes) == (tall.arena_bytes, tall.table_bytes)


def test_streaming_combines_with_recomputation():
    builder = ModelBuilder()
    x = builder.add_conv(builder.add_input(48, 8, 4), 32, (3, 3), 1, padding=SAME)
    x = builder.add_conv(x, 4, (3, 3), 1, padding=SAME, strides=(2, 2))
    for _ in range(6):
        x = builder.add_op("TANH", builder.add_conv(x, 8, (1, 1)))
    builder.build_model(builder.add_dense(add_ending(builder, x, "MEAN"), 2))
    compiler = Compiler(builder.model, replace(HEAD_ONLY, train_last=7), Options())
    smallest = compiler.compile("min")
    assert smallest.has_row_loops and smallest.plan.recomputed_multiply_adds
    assert run_program(smallest) == run_program(compiler.compile(None))


@pytest.mark.parametrize(
    ("name", "input_rows", "max_bytes"),
    [
        ("public/mlperf_kws_int8.tflite", None, 10_000),
        ("zoo/activity_int8.tflite", None, 150_000),
        ("public/mlperf_vww_int8.tflite", 1, 20_000),
        ("public/tflm_person_detect_int8.tflite", 7, 20_000),
        ("int8/mbv2_w035_128_int8.tflite", 1, 32_000),
    ],
)
def test_public_int8_models_stream_exactly(name, input_rows, max_bytes):
    path, info = corpus.get_shared_file(name), replace(HEAD_ONLY, loss=corpus.SPARSE, precision="int8")
    streamed = prepare_session(path, info, ram="min", input_rows=input_rows).program
    assert streamed.arena_bytes <= max_bytes
    assert run_program(streamed) == run_program(prepare_session(path, info).program)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (RowLoopIndex.ITERATION_COUNT, "invalid entry"),
        (RowLoopIndex.SCRATCH_ROW, "no buffer for its rows"),
        (RowLoopIndex.BLOCK_ROWS, "one block for each call"),
        (RowLoopIndex.ITERATION_ROWS, "one block for each call"),
        (RowLoopIndex.FIRST_ITERATION, "differs from its call"),
        (RowLoopIndex.PUSHED_ROWS, "overlaps the loop's scratch row"),
        (RowLoopIndex.COUNT + EntryIndex.LAST_ITERATION, "does not list the program's calls"),
    ],
)
def test_the_verifier_rejects_a_changed_row_loop(index, message):
    program = prepare_session(quantize_model(build_image_model()), HEAD_ONLY, input_rows=2).program
    table = program.table.copy()
    assert table[Routine.COUNT] == ROW_LOOP_OPCODE
    table[Routine.COUNT + index] -= 1
    with pytest.raises(micro.MicroError, match=message):
        verify(replace(program, table=table))


@pytest.mark.parametrize(("input_rows", "message"), [(0, "at least 1"), (1.5, "an integer"), (34, "expected 1 to 33")])
def test_invalid_input_rows_are_refused(input_rows, message):
    with pytest.raises(micro.MicroError, match=message):
        prepare_session(build_image_model().model, HEAD_ONLY, input_rows=input_rows)


def test_input_rows_require_one_input():
    builder = ModelBuilder()
    builder.build_model(builder.add_dense(builder.add_op("ADD", builder.add_input(4), builder.add_input(4)), 2))
    with pytest.raises(micro.MicroError, match="one input, and this one has 2"):
        prepare_session(builder.model, HEAD_ONLY, input_rows=1)
