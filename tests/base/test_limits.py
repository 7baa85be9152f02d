"""Damaged and oversized models are refused with a MicroError, under memory and time limits."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support import corpus
from support.model_builder import ModelBuilder

from micro import MicroError, Session
from micro.base import limits
from micro.base.errors import OMStatus
from micro.formats.model_reader import read_model
from micro.formats.model_writer import write_model
from micro.graph.model import Graph, Operator

needs_rlimit = pytest.mark.skipif(sys.platform != "linux", reason="the memory limit needs Linux")


def run_fuzzer(output_directory, *arguments):
    """Returns the count of each outcome."""
    command = [sys.executable, corpus.ROOT / "tools" / "fuzz.py", "--keep", output_directory, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(corpus.ROOT)})
    assert result.returncode == 0, result.stdout + result.stderr
    return {name: int(count) for count, name in map(str.split, result.stdout.splitlines()[-1].split(","))}


def build_single_operator(code, shape, *operands, **options):
    """Written without the reference, which would try to compute it. The output's declared shape is small."""
    builder = ModelBuilder()
    x = builder.graph.add_input("input", shape)
    constants = [
        builder.add_ints(operand) if isinstance(operand, list) else builder.add_floats(operand) for operand in operands
    ]
    return builder.build_model(builder.graph.add_operator(code, [x, *constants], "output", (1, 4), **options)).model


def build_chain(length, size):
    builder = ModelBuilder()
    x = builder.graph.add_input("input", (1, size))
    for _ in range(length):
        x = builder.graph.add_operator("TANH", [x], "", x.shape)
    return builder.build_model(x).model


def build_many_operands():
    model = build_chain(1, 4)
    graph = model.main
    graph.operators = [Operator("CONCATENATION", graph.inputs * (limits.OPERANDS.maximum + 1), graph.outputs)]
    return model


def build_long_recurrence():
    model = read_model(corpus.get_model_path("lstm_seq_fused"))
    model.main.inputs[0].shape = (1, 100_000, 4)
    return model


def build_infinite_loop():
    model = read_model(corpus.get_model_path("gru_seq_while"))
    for operator in model.graphs[2].operators:
        if operator.outputs[0].dtype == "int32":
            operator.inputs[1].data = np.int32(0)  # the counters never increment
    return model


OVERSIZED = {
    "huge tensor": lambda: build_single_operator("TANH", (1, 2**15, 2**15)),
    "high rank": lambda: build_single_operator("TANH", (1,) * 9),
    "huge padding": lambda: build_single_operator("PAD", (1, 4), [[0, 0], [0, 2**30]]),
    "huge tiling": lambda: build_single_operator("TILE", (1, 4), [2**20, 2**20]),
    "huge broadcast": lambda: build_single_operator("MUL", (1, 2**20, 1), np.ones(2**12)),
    "huge dense output": lambda: build_single_operator("FULLY_CONNECTED", (1, 2**20, 1), np.ones((2**12, 1))),
    "ragged gather": lambda: build_single_operator(
        "GATHER", (1, 999), np.random.default_rng(0).integers(999, size=50_000).tolist(), axis=1
    ),
    "many operators": lambda: build_chain(limits.OPERATORS.maximum + 1, 4),
    "many large tensors": lambda: build_chain(1000, limits.TENSOR_ELEMENTS.maximum),
    "many operands": build_many_operands,
    "long recurrence": build_long_recurrence,
    "endless loop": build_infinite_loop,
}


@needs_rlimit
def test_mutants_train_or_are_refused(tmp_path):
    outcome_counts = run_fuzzer(tmp_path, "--count", "600")
    assert outcome_counts["trained"] > 50 and outcome_counts["refused"] > 50


@needs_rlimit
def test_oversized_models_are_refused_under_a_memory_limit(tmp_path):
    paths = [tmp_path / f"{name}.tflite" for name in OVERSIZED]
    for path, build in zip(paths, OVERSIZED.values()):
        write_model(build(), path)
    assert run_fuzzer(tmp_path, "--replay", *paths) == {
        "trained": 0,
        "over-limit": len(paths),
        "refused": 0,
        "failed": 0,
    }


def test_oversized_file_is_refused_unread(tmp_path):
    path = tmp_path / "huge.tflite"
    with path.open("wb") as file:
        file.truncate(limits.FILE_BYTES.maximum + 1)
    with pytest.raises(MicroError, match=f"the limit is {limits.FILE_BYTES.maximum:,}") as error:
        Session(path)
    assert error.value.status == OMStatus.LIMIT_EXCEEDED


def test_damage_in_a_subgraph_that_never_runs_is_refused():
    model = build_chain(1, 4)
    model.graphs.append(unused := Graph())
    unused.operators.append(Operator("TANH", [unused.add_input("x", (1, 4))], []))
    with pytest.raises(MicroError, match="TANH has no output"):
        Session(model)


@pytest.mark.parametrize(
    ("options", "cause"), [({}, "does not name"), ({"cond_subgraph_index": 0, "body_subgraph_index": 9}, "missing")]
)
def test_a_loop_must_name_its_subgraphs(options, cause):
    model = read_model(corpus.get_model_path("gru_seq_while"))
    next(operator for operator in model.main.operators if operator.code == "WHILE").options = options
    with pytest.raises(MicroError, match=cause):
        Session(model)


def test_a_variable_is_not_treated_as_a_bias():
    model = read_model(corpus.get_model_path("binary_sigmoid"))
    model.main.operators[2].inputs[2].is_variable = True
    with pytest.raises(MicroError, match="not a constant"):
        Session(model)


def test_all_unsupported_operators_are_named_at_once():
    model = build_chain(3, 4)
    model.main.operators[0].code, model.main.operators[2].code = "SVDF", "TOPK_V2"
    with pytest.raises(MicroError, match="SVDF, TOPK_V2"):
        Session(model)
