"""Bytes as tested behaviour: the working memory of the benchmark models, packing, and the size of the table."""

from itertools import combinations

import pytest
from support import corpus
from support.model_builder import RELU, SAME, ModelBuilder
from support.quantizer import quantize_model

from micro import MicroError, TrainingInfo
from micro.compiler.driver import compile_model
from micro.formats.model_reader import read_model

SETTINGS = [("sgd", 1), ("sgd", 8), ("adam", 8)]
MOST_WORKING_BYTES = {  # at batch 1, and at batch 8
    "mlp_digits": (800, 5_000),
    "mlp_fashion": (3_650, 28_000),
    "cnn_fashion": (16_000, 31_000),
    "autoencoder": (12_500, 97_000),
}


def create_plan(name, optimizer="sgd", batch_size=1, ram=None, **settings):
    info = corpus.create_training_info(name, optimizer, batch_size, **settings)
    return compile_model(read_model(corpus.get_model_path(name)), info, ram).plan


def assert_packed(plan):
    assert 0 <= plan.arena_bytes - plan.lower_bound_bytes <= max(64, plan.lower_bound_bytes / 100)


@pytest.mark.parametrize(("optimizer", "batch_size"), SETTINGS)
@pytest.mark.parametrize("name", MOST_WORKING_BYTES)
def test_working_memory_of_the_default_plan(name, optimizer, batch_size):
    assert create_plan(name, optimizer, batch_size).working_bytes <= MOST_WORKING_BYTES[name][batch_size > 1]


@pytest.mark.parametrize(("name", "most"), [("dscnn", 104_000), ("resnet8", 215_000)])
def test_working_memory_of_the_smallest_plan(name, most):
    plan = create_plan(name, ram="min")
    assert plan.working_bytes <= most
    assert_packed(plan)


def test_a_budget_costs_little_arithmetic():
    default = create_plan("dscnn")
    fitted = create_plan("dscnn", ram=default.parameter_bytes + 135_000)
    assert fitted.working_bytes <= 135_000
    assert default.multiply_adds < fitted.multiply_adds <= 1.35 * default.multiply_adds
    assert fitted.recomputed_multiply_adds == fitted.multiply_adds - default.multiply_adds


@pytest.mark.parametrize("name", ["autoencoder", "dscnn", "resnet8"])
def test_more_memory_never_costs_more_arithmetic(name):
    least, most = create_plan(name, ram="min").arena_bytes, create_plan(name).arena_bytes
    work = [create_plan(name, ram=least + (most - least) * share // 11).multiply_adds for share in range(12)]
    assert work == sorted(work, reverse=True)
    assert work[0] > work[-1]


@pytest.mark.parametrize(("optimizer", "batch_size"), [("sgd", 1), ("adam", 8)])
@pytest.mark.parametrize("name", corpus.MODEL_NAMES)
def test_packing_ends_near_the_lower_bound(name, optimizer, batch_size):
    plan = create_plan(name, optimizer, batch_size)
    assert_packed(plan)
    live = (sum(b.size for b in plan.buffers if b.first <= birth.first <= b.last) for birth in plan.buffers)
    assert max(live) == plan.lower_bound_bytes
    for a, b in combinations(plan.buffers, 2):
        assert a.last < b.first or b.last < a.first or a.offset + a.size <= b.offset or b.offset + b.size <= a.offset


@pytest.mark.parametrize(("name", "parameters"), [("cnn_fashion", 5258), ("gru_seq", 363), ("fresh_zero_bias", 1884)])
def test_weights_and_moments_are_those_keras_counts(name, parameters):
    plan = create_plan(name, "adam", 8)
    assert (plan.parameter_bytes, plan.optimizer_bytes) == (4 * parameters, 8 * parameters)


def test_frozen_weights_move_to_flash():
    everything, last = create_plan("cnn_fashion"), create_plan("cnn_fashion", train_last=1)
    assert last.parameter_bytes == 4 * (400 * 10 + 10)
    assert last.constant_bytes >= everything.parameter_bytes - last.parameter_bytes
    assert last.working_bytes < everything.working_bytes


@pytest.mark.parametrize("ram", [None, "min"])
def test_plans_are_reproducible(ram):
    assert create_plan("conv1d_har", "adam", 8, ram) == create_plan("conv1d_har", "adam", 8, ram)


def test_refusal_gives_both_numbers():
    smallest = create_plan("conv1d_har", ram="min").arena_bytes
    assert create_plan("conv1d_har", ram=smallest).arena_bytes == smallest
    with pytest.raises(MicroError, match=f"{smallest:,}.*{smallest - 4:,}"):
        create_plan("conv1d_har", ram=smallest - 4)


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("keeps_every_step", [False, True])
@pytest.mark.parametrize("cell", ["rnn", "gru", "lstm", "fused lstm"])
def test_table_does_not_grow_with_time_steps(cell, keeps_every_step, batch_size):
    def table_bytes(steps):
        builder = ModelBuilder()
        x = builder.add_input(steps, 3)
        if cell == "fused lstm":
            states = builder.add_multi_output_op("UNPACK", builder.add_lstm(x, 5), num=steps, axis=1)
        else:
            states = builder.add_unrolled_rnn(cell, x, 5)
        y = builder.add_op("CONCATENATION", *states, axis=1) if keeps_every_step else states[-1]
        return compile_model(
            builder.build_model(builder.add_dense(y, 2)).model, TrainingInfo(batch_size)
        ).plan.table_bytes

    assert table_bytes(64) <= table_bytes(16)


def test_a_thousand_operators_are_planned_and_packed():
    builder = ModelBuilder()
    x = builder.add_input(16)
    for block in range(334):
        x = builder.add_op("ADD", x, builder.add_dense(builder.add_dense(x, 8 + block % 7, RELU), 16))
    assert_packed(compile_model(builder.build_model(x).model, TrainingInfo(1)).plan)


@pytest.mark.parametrize(("inputs", "channels", "most_bytes"), [(32, 8, 41_600), (3, 16, 8_600)])
def test_a_frozen_convolution_joins_its_pool_only_to_save_memory(inputs, channels, most_bytes):
    """Apart, it holds the input and the full map: 40,960 bytes and 19,456. Joined, with its copy: 69,760 and 7,564."""
    builder = ModelBuilder()
    x = builder.add_conv(builder.add_input(32, 32, inputs), channels, (3, 3), RELU, padding=SAME)
    x = builder.add_op(
        "MEAN", builder.add_pool("MAX_POOL_2D", x, (2, 2), strides=(2, 2)), builder.add_ints([1, 2]), keep_dims=False
    )
    model = quantize_model(builder.build_model(builder.add_dense(x, 3)))
    assert compile_model(model, TrainingInfo(8, train_last=1)).plan.arena_bytes <= most_bytes
