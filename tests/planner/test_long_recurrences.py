"""Recurrences too long to search for recomputation, which are cut into intervals instead."""

import numpy as np
import pytest
from support.checks import get_constants, prepare_session, save_and_reload
from support.graphs import Problem
from support.model_builder import RELU, ModelBuilder

from micro.compiler.driver import Compiler
from micro.compiler.unit import Options
from micro.graph.training import LossInfo, OptimizerInfo, TrainingInfo
from micro.ir.calls import MemoryOptimizations
from micro.planner import budget, layout
from micro.report import savings
from micro.report.summary import build_report
from micro.resources.constraints import MemoryConstraints

MSE = LossInfo("mse")
INFOS = {
    "adam": TrainingInfo(2, MSE),
    "sgd": TrainingInfo(1, MSE, OptimizerInfo("sgd", 0.01)),
    "overflow check": TrainingInfo(1, MSE, precision="mixed_float16"),
}


def take_last_state(builder, states):
    return builder.add_op("GATHER", states, builder.add_ints(states.shape[1] - 1), axis=1)


def add_relu_recurrence(builder, x):
    """Wide enough for ReLU masks."""
    input_weights, state_weights = builder.add_dense_weights(3, 32), builder.add_dense_weights(32, 32)
    state = builder.add_floats(np.zeros((1, 32)))
    for row in builder.add_multi_output_op("UNPACK", x, num=x.shape[1], axis=1):
        terms = builder.add_dense(row, weights=input_weights), builder.add_dense(state, weights=state_weights)
        state = builder.add_op("ADD", *terms, fused_activation_function=RELU)
    return state


LAYERS = {
    "lstm": lambda builder, x: take_last_state(builder, builder.add_lstm(x, 8, cell_clip=10.0)),
    "gru": lambda builder, x: builder.add_gru(x, 8),
    "relu": add_relu_recurrence,
    "stacked": lambda builder, x: builder.add_gru(builder.add_lstm(x, 8), 8),
    "dense, lstm, mean": lambda builder, x: builder.add_op(
        "MEAN", builder.add_lstm(builder.add_dense(x, 2), 8), builder.add_ints([1]), keep_dims=False
    ),
}


def build_problem(layers, step_count, info):
    builder = ModelBuilder()
    return Problem(
        builder.build_model(builder.add_dense(LAYERS[layers](builder, builder.add_input(step_count, 3)), 2)), info
    )


@pytest.mark.parametrize(
    ("layers", "info"), [*zip(LAYERS, ["adam", "overflow check", "sgd", "adam", "sgd"], strict=True), ("gru", "sgd")]
)
def test_every_budget_gives_the_same_weights(monkeypatch, layers, info):
    monkeypatch.setattr(layout, "LONG_RECURRENCE_STEPS", budget.MAX_FAST_SEARCH_GROUPS)
    problem = build_problem(layers, 100 if layers == "relu" else 48, INFOS[info])
    default, smallest = (prepare_session(problem.model, problem.info, ram=ram) for ram in (None, "min"))
    limit = (default.plan.arena_bytes + smallest.plan.arena_bytes) // 2
    sessions = [default, smallest, prepare_session(problem.model, problem.info, ram=limit)]
    assert smallest.plan.arena_bytes <= sessions[2].plan.arena_bytes <= limit < default.plan.arena_bytes
    for session in sessions:
        for seed in range(3):
            session.train_step(*(arrays[0] for arrays in problem.generate_batch(seed)))
    expected, *others = (get_constants(save_and_reload(session)) for session in sessions)
    for weights in others:
        np.testing.assert_equal(weights, expected)


def test_report_of_a_long_lstm_schedules_it_once(monkeypatch):
    problem = build_problem("lstm", 300, INFOS["adam"])
    planner = Compiler(problem.model, problem.info, Options())
    monkeypatch.delattr(Compiler, "build_candidates")
    report = build_report(planner, MemoryConstraints("min")).as_json()
    default = planner.compile(None).plan
    assert report["working_bytes"] < default.working_bytes / 5
    assert report["recomputed_multiply_adds"] < default.multiply_adds / 2


@pytest.mark.parametrize("layers", LAYERS)
def test_packing_gain_equals_that_of_a_plan_without_packing(layers):
    problem = build_problem(layers, 6, INFOS["adam"])
    planner = Compiler(problem.model, problem.info, Options())
    unpacked = prepare_session(problem.model, problem.info, "auto", optimizations=MemoryOptimizations(packing=False))
    assert savings.measure_saving(planner, "packing") == unpacked.plan.arena_bytes - planner.default.arena_bytes
