"""The verifier trusts the kernels' contracts. Here the kernels run as plain Python, with every access checked."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import corpus
from support.checks import TOLERANCE, compute_relative_error, prepare_session
from support.corpus import to_list, unwrap_single
from support.executors import CheckedPointer, PythonExecutor, pack_sample
from support.graphs import Problem, draw_problems
from support.integer_graphs import generate_integer_problem
from support.model_builder import RELU, SAME, ModelBuilder
from support.operators import RULES, draw_single_operator
from support.quantizer import build_wide_model, quantize_model
from support.streaming import HEAD_ONLY, build_image_model, build_sequence_model

from micro import OptimizerInfo, TrainingInfo
from micro.graph.training import Schedule
from micro.kernels.contracts import ENTRY_POINTS
from micro.kernels.interpreter import Routine
from micro.kernels.state import Status

MAX_ELEMENTS = 8_000  # over all tensors; plain Python is slow


def assume_small(problem):
    assume(sum(tensor.size for tensor in problem.model.main.tensors) <= MAX_ELEMENTS)
    return problem


def assert_satisfies_contracts(problem):
    """Also compares with the compiled kernels, since the plain primitives are their specification."""
    session = prepare_session(problem.model, problem.info)
    executor, (inputs, targets) = (
        PythonExecutor(session.program),
        problem.generate_batch(samples=min(2, problem.info.batch_size)),
    )
    expected = [
        pack_sample(to_list(session.predict(unwrap_single(inputs))), 0),
        session.train_step(unwrap_single(inputs), unwrap_single(targets)),
    ]
    assert (
        compute_relative_error([executor.predict(inputs), executor.train_step(inputs, targets)], expected) <= TOLERANCE
    )
    assert np.isfinite(executor.predict(inputs)).all()


@pytest.mark.parametrize("code", RULES)
def test_kernels_of_operator(code):
    @settings(max_examples=settings().max_examples // 10)
    @given(draw_single_operator(code), st.sampled_from([2, 1]))
    def check(builder, batch_size):
        assert_satisfies_contracts(assume_small(Problem(builder, TrainingInfo(batch_size))))

    check()


@given(draw_problems(max_blocks=2))
def test_kernels_of_model(problem):
    assert_satisfies_contracts(assume_small(problem))


def build_all_kernels_model():
    builder = ModelBuilder()
    x = builder.add_op("L2_NORMALIZATION", builder.add_dense(builder.add_input(9, 9, 2), 2))
    x = builder.add_conv(x, 3, (2, 2), RELU, padding=SAME)
    x = builder.add_op(
        "ADD", x, builder.add_depthwise(builder.add_op("RELU6", builder.add_op("TANH", x)), 1, (3, 3), padding=SAME)
    )
    x = builder.add_pool("MAX_POOL_2D", builder.add_conv(x, 5, (2, 2), RELU), (2, 2), strides=(2, 2))
    x = builder.add_pool("AVERAGE_POOL_2D", builder.add_pool("MAX_POOL_2D", x, (2, 2)), (2, 2), padding=SAME)
    x = builder.add_op(
        "MUL",
        x,
        builder.add_op("SOFTMAX", builder.add_op("MEAN", x, builder.add_ints([1, 2]), keep_dims=True), beta=1.0),
    )
    x = builder.add_dense(builder.add_dense(builder.add_reshape(x, 1, -1), 50, RELU), 7, RELU)
    return builder.build_model(builder.add_op("SOFTMAX", builder.add_dense(x, 3), beta=1.0))


def test_every_kernel_is_run():
    """A new kernel that these programs do not use needs a case here."""
    builder, executed_kernels = build_all_kernels_model(), set()
    adam = TrainingInfo(2, corpus.SPARSE, OptimizerInfo(schedule=Schedule(10)), store=3)
    sgd = TrainingInfo(1, optimizer=OptimizerInfo("sgd"))
    cases = [
        (builder.model, adam),
        (builder.model, sgd),
        (builder.model, replace(adam, precision="mixed_float16")),
        (builder.model, replace(sgd, freeze=(1, 2, 3, 4, 5))),
        (quantize_model(builder), replace(adam, train_last=1)),
        (quantize_model(builder), replace(sgd, train_last=3)),
    ]
    routines = [Routine.FEED, *(routine for routine in Routine if routine != Routine.COUNT)]

    class Recorder(PythonExecutor):
        def execute_call(self, time, sample, target):
            executed_kernels.add(self.program.calls[time].contract.name)
            return super().execute_call(time, sample, target)

    for model, info in cases:
        executor, (inputs, targets) = (
            Recorder(prepare_session(model, info).program),
            Problem(builder, info).generate_batch(),
        )
        for routine in routines:
            target = np.zeros(3, np.float32) if routine == Routine.PREDICT else pack_sample(targets, 0)
            assert executor.execute_routine(routine, pack_sample(inputs, 0), target) not in (
                Status.NOT_FINITE,
                Status.BAD_SAMPLE,
            )
    for builder in (build_image_model(), build_sequence_model()):
        for model in (builder.model, quantize_model(builder)):
            program = prepare_session(model, HEAD_ONLY, ram="min").program
            Recorder(program).predict(Problem(builder, HEAD_ONLY).generate_batch()[0])
    for seed in range(5):
        problem = generate_integer_problem(seed, optimizer=(sgd, adam)[seed % 2].optimizer, batch_size=1 + seed % 2)
        executor = Recorder(prepare_session(problem.model, problem.info).program)
        executor.train_step(*problem.generate_batch())
        executor.predict(problem.generate_batch()[0])
    for info in (replace(sgd, train_last=2), replace(sgd, freeze=(1, 2, 3, 4))):  # for the kernels with int8 operands
        program = prepare_session(build_wide_model(), info).program
        sample, target = (np.ones(fields[0].size, np.float32) for fields in (program.inputs, program.targets))
        assert Recorder(program).execute_routine(Routine.FEED, sample, target) == Status.OK
    assert set(ENTRY_POINTS) - executed_kernels == set()


def test_a_checked_pointer_detects_a_read_in_a_gap_and_a_write():
    pointer = CheckedPointer("x", np.arange(9), 1, (2, (2, 4)), is_written=False)
    assert [pointer[index] for index in (0, 1, 4, 5)] == [1, 2, 5, 6]
    with pytest.raises(AssertionError, match="read at 2"):
        pointer[2]
    with pytest.raises(AssertionError, match="written at 0"):
        pointer[0] = 0
