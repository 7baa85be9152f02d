"""Integer training gives the same bits on every target, with no float in a step."""

import ast
import re

import pytest
from support.checks import prepare_session
from support.devices import STATUS, CTrainer, MicroPythonBoard, dump_checkpoint, generate_rows
from support.integer_graphs import generate_integer_problem

from micro import OptimizerInfo, Schedule
from micro.backends.sources import get_definition, sort_with_callees
from micro.compiler.assembly import ROUTINES
from micro.kernels.interpreter import Routine

SETTINGS = {
    4: {"store": 2},
    5: {"optimizer": OptimizerInfo("adamw", 0.01, schedule=Schedule(20, warmup_steps=2)), "batch_size": 2},
    7: {"optimizer": OptimizerInfo("sgd", 0.01, momentum=0.9), "master_weight_bits": 8},
}
SANITIZER_FLAGS = ["-DMICROTRAIN_WIDE", "-fsanitize=signed-integer-overflow", "-fsanitize-undefined-trap-on-error"]


@pytest.fixture(params=SETTINGS)
def session(request):
    problem = generate_integer_problem(request.param, **SETTINGS[request.param])
    return prepare_session(problem.model, problem.info, ram="min")


def test_c_has_the_same_bits(session, tmp_path):
    flags = SANITIZER_FLAGS if session.program.info.batch_size > 1 else []
    trainer, (x, y) = CTrainer(session, tmp_path, flags), generate_rows(session, 20)
    assert trainer.self_test() == STATUS["OK"]
    trainer.train(x, y)
    session.handler.feed(x, y)
    assert trainer.dump_checkpoint() == dump_checkpoint(session, tmp_path)


@pytest.mark.parametrize("native", [True, False])
def test_micropython_has_the_same_bits(session, native, tmp_path):
    x, y = generate_rows(session, 4)
    board = MicroPythonBoard(session, tmp_path, x, y, native)
    board.run_script(f"""
        assert model.NATIVE == {native}
        for x, y in zip(xs, ys):
            assert trainer.feed(x, y) == model.OK
        trainer.save("board.ckpt")
    """)
    session.handler.feed(x, y)
    assert board.read_file("board.ckpt") == dump_checkpoint(session, tmp_path)


def test_no_kernel_of_a_step_mentions_a_float(session):
    program = session.program
    segments = {*ROUTINES[Routine.FEED], *ROUTINES[Routine.REPLAY], *ROUTINES[Routine.STORE_SAMPLE]}
    calls = [call for segment in segments for call in program.calls[slice(*program.plan.segments[segment])]]
    for function in sort_with_callees({call.contract.function for call in calls}):
        definition = get_definition(function)
        statements = definition.body[bool(function.__doc__) :]
        source = "\n".join(map(ast.unparse, [definition.args, *statements]))
        assert not re.search(r"[fF]loat|ActivationPtr|\d\.\d| / ", source), function.__name__
