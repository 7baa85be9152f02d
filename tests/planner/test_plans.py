"""No plan changes a bit of the result: not a budget, not a saving, and not what dead bytes of the arena hold."""

from dataclasses import fields, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import corpus
from support.checks import prepare_session
from support.corpus import unwrap_single
from support.executors import CompiledExecutor
from support.graphs import Problem, draw_problems
from support.model_builder import ModelBuilder

from micro import MicroError, TrainingInfo
from micro.ir.calls import MemoryOptimizations

NO_OPTIMIZATIONS = MemoryOptimizations(**{field.name: False for field in fields(MemoryOptimizations)})
MEMORY_OPTIMIZATIONS = st.builds(
    MemoryOptimizations, **{field.name: st.booleans() for field in fields(MemoryOptimizations)}
)


def collect_bits(train_step, arena, program, batches):
    """The bits of each loss, and of all weights and optimizer variables at the end."""
    bits = {"losses": np.array([train_step(*batch) for batch in batches], np.float32).tobytes()}
    for parameter in program.parameters:
        for index, offset in enumerate((parameter.offset, *parameter.variables)):
            stored = arena[offset : offset + 4 * parameter.size].view(np.float32)
            assert np.isfinite(stored).all()
            bits[parameter.name, parameter.tensor.name, index] = parameter.from_storage(stored).tobytes()
    return bits


def train_and_collect_bits(session, batches):
    def train_step(inputs, targets):
        return session.train_step(unwrap_single(inputs), unwrap_single(targets))

    return collect_bits(train_step, session.storage.arena, session.program, batches)


def assert_outcome(expected, session, batches):
    """Both as the device runs it, loops and all, and a call at a time with each buffer poisoned as it dies."""
    stepper = CompiledExecutor(session.program)
    for actual in (
        train_and_collect_bits(session, batches),
        collect_bits(stepper.train_step, stepper.arena, session.program, batches),
    ):
        assert actual.keys() == expected.keys()
        assert [key for key in expected if actual[key] != expected[key]] == []


@st.composite
def draw_frozen_layers(draw):
    problem = draw(draw_problems())
    count = len(prepare_session(problem.model, problem.info, optimizations=NO_OPTIMIZATIONS).plan.layers)
    frozen = draw(st.just(()) | st.sets(st.integers(0, count - 1), max_size=count - 1).map(tuple))
    precision = draw(st.sampled_from(["float32", "float32", "mixed_float16"]))
    problem.info = replace(problem.info, freeze=frozen, precision=precision)
    return problem


def restrict_optimizations(optimizations, info):
    """Without fused pooling, mixed precision rounds one more tensor. No budget disables that optimization."""
    return optimizations if info.precision == "float32" else replace(optimizations, fused_pooling=True)


def generate_batches(problem):
    return [
        problem.generate_batch(0),
        problem.generate_batch(1, samples=(problem.info.batch_size + 1) // 2),
        problem.generate_batch(2),
    ]


@given(draw_frozen_layers(), st.floats(0, 1))
def test_every_budget_gives_the_bits_of_the_plain_plan(problem, share):
    model, info, batches = problem.model, problem.info, generate_batches(problem)
    default, smallest = prepare_session(model, info), prepare_session(model, info, ram="min")
    low, high = smallest.plan.arena_bytes, default.plan.arena_bytes
    budget = low + int(share * (high - low))
    fitted = prepare_session(model, info, ram=budget)
    assert fitted.plan.arena_bytes <= budget <= high
    assert default.plan.recomputed_multiply_adds == 0
    expected = train_and_collect_bits(
        prepare_session(model, info, optimizations=restrict_optimizations(NO_OPTIMIZATIONS, info)), batches
    )
    for session in (
        default,
        smallest,
        fitted,
        prepare_session(model, info, ram="100M"),
    ):  # a larger budget may allow a faster schedule
        assert_outcome(expected, session, batches)


@settings(max_examples=settings().max_examples * 2)
@given(draw_frozen_layers(), MEMORY_OPTIMIZATIONS, st.sampled_from([None, "min"]))
def test_any_set_of_optimizations_gives_the_bits_of_the_plain_plan(problem, optimizations, ram):
    model, info, batches = problem.model, problem.info, generate_batches(problem)
    expected = train_and_collect_bits(
        prepare_session(model, info, optimizations=restrict_optimizations(NO_OPTIMIZATIONS, info)), batches
    )
    assert_outcome(
        expected,
        prepare_session(model, info, optimizations=restrict_optimizations(optimizations, info), ram=ram),
        batches,
    )


@pytest.mark.parametrize(("optimizer", "batch_size"), [("sgd", 1), ("adam", 3)])
@pytest.mark.parametrize("name", corpus.MODEL_NAMES)
def test_plans_of_converted_models_agree(name, optimizer, batch_size):
    path, info, golden = (
        corpus.get_model_path(name),
        corpus.create_training_info(name, optimizer, batch_size),
        corpus.Golden.load(name),
    )
    rows = [slice(at, min(at + batch_size, 4)) for at in range(0, 4, batch_size)]
    batches = [([x[part] for x in golden.inputs], [golden.y[part]]) for part in rows]
    expected = train_and_collect_bits(prepare_session(path, info, biases=None, optimizations=NO_OPTIMIZATIONS), batches)
    for ram in (None, "min"):
        assert_outcome(expected, prepare_session(path, info, biases=None, ram=ram), batches)


def test_several_losses_are_summed_in_one_order():
    builder = ModelBuilder()
    x = builder.add_dense(builder.add_input(40), 40)
    problem = Problem(builder.build_model(builder.add_dense(x, 7), builder.add_dense(x, 3)), TrainingInfo(32))
    batches = [problem.generate_batch(seed) for seed in range(5)]
    default, smallest, roomy = (prepare_session(problem.model, problem.info, ram=ram) for ram in (None, "min", "1M"))
    assert (
        train_and_collect_bits(default, batches)
        == train_and_collect_bits(smallest, batches)
        == train_and_collect_bits(roomy, batches)
    )


@pytest.mark.parametrize("batch_size", [32, 256])
def test_the_default_takes_a_little_more_memory_to_train_on_whole_batches(batch_size):
    path, info = corpus.get_model_path("mlp_digits"), corpus.create_training_info("mlp_digits", "adam", batch_size)
    default, whole, single = (prepare_session(path, info, ram=ram).plan for ram in (None, "1M", "45K"))
    assert not single.recomputed_multiply_adds
    assert default.arena_bytes == (whole if batch_size == 32 else single).arena_bytes
    assert single.arena_bytes < whole.arena_bytes


def test_poison_shows_a_buffer_that_dies_too_soon():
    program = prepare_session(
        corpus.get_model_path("regress_tanh"), corpus.create_training_info("regress_tanh", "sgd", 1)
    ).program
    hasty = tuple(b._replace(last=b.first) if b.kind == "activation" else b for b in program.plan.buffers)
    stepper = CompiledExecutor(replace(program, plan=replace(program.plan, buffers=hasty)))
    with pytest.raises(MicroError, match="not finite"):
        stepper.train_step([np.ones((1, 5))], [np.ones((1, 3))])
