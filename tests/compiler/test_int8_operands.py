"""Float layers that read int8 features and frozen int8 weights, against the same training on whole float copies."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checks import prepare_session
from support.devices import generate_rows
from support.model_builder import NONE, RELU, SAME, VALID, ModelBuilder
from support.quantizer import build_wide_model, generate_inputs, quantize_model

from micro import OptimizerInfo, TrainingInfo
from micro.export.bundle import ExportBundle
from micro.export.emulator import EmulatedTrainer, run_emulation
from micro.hardware.architectures import ARCHITECTURES
from micro.ir.calls import MemoryOptimizations

SGD = TrainingInfo(1, optimizer=OptimizerInfo("sgd", 1e-5))
ADAM = TrainingInfo(3)
WHOLE_COPIES = MemoryOptimizations(int8_operands=False)


def train_and_predict(session):
    (x,) = generate_inputs(session.model, 5)
    y = np.random.default_rng(0).random((5, *session.output_shapes[0]), np.float32)
    for start in range(0, 5, batch_size := session.program.info.batch_size):
        session.train_step(x[start : start + batch_size], y[start : start + batch_size])
    return ExportBundle(session).get_persistent_state(session.storage.arena), session.predict(x).tobytes()


def assert_same_bits(model, info, ram=None):
    """Returns the plans with int8 operands and with whole copies."""
    direct, copied = prepare_session(model, info, ram=ram), prepare_session(model, info, optimizations=WHOLE_COPIES)
    assert train_and_predict(direct) == train_and_predict(copied)
    return direct.plan, copied.plan


@st.composite
def draw_quantized_model(draw):
    builder = ModelBuilder()
    shape = draw(st.sampled_from([(21, 6, 9), (1, 70, 13), (3, 3, 70), (26, 25, 1), (9, 1, 40)]))
    x = builder.add_input(*shape)
    for _ in range(2):
        window = tuple(draw(st.integers(1, min(3, size))) for size in x.shape[1:3])
        sliding = {"padding": draw(st.sampled_from([SAME, VALID])), "strides": (draw(st.integers(1, 2)),) * 2}
        filters, activation = draw(st.sampled_from([3, 21, 50])), draw(st.sampled_from([NONE, RELU]))
        match draw(st.sampled_from(["convolution", "dilated", "depthwise", "pooled", "dense", "residual"])):
            case "convolution":
                x = builder.add_conv(x, filters, window, activation, **sliding)
            case "dilated":
                x = builder.add_conv(x, filters, window, activation, padding=SAME, dilation=(4, 2))
            case "depthwise":
                x = builder.add_depthwise(x, 1, window, activation, **sliding)
            case "pooled":
                x = builder.add_conv(x, filters, window, activation)
                window = tuple(min(2, size) for size in x.shape[1:3])
                x = builder.add_pool("MAX_POOL_2D", x, window, strides=window)
            case "dense":
                x = builder.add_dense(x, filters, activation)
            case "residual":
                x = builder.add_op("ADD", x, builder.add_conv(x, x.shape[3], window, activation, padding=SAME))
    builder.build_model(builder.add_dense(builder.add_reshape(x, 1, -1), draw(st.sampled_from([3, 19]))))
    return quantize_model(builder, per_channel=draw(st.booleans()))


@settings(max_examples=settings().max_examples // 2)
@given(
    draw_quantized_model(),
    st.sampled_from([SGD, ADAM]),
    st.sampled_from([{}, {"train_last": 1}, {"biases_only": True}, {"freeze": (1, 2)}]),
    st.sampled_from(["float32", "mixed_float16"]),
    st.sampled_from([None, "min"]),
)
def test_int8_operands_change_no_bit(model, info, selection, precision, ram):
    assert_same_bits(model, replace(info, precision=precision, **selection), ram)


@pytest.mark.parametrize("info", [SGD, ADAM])
@pytest.mark.parametrize("train_last", [None, 4, 2])
def test_a_trained_layer_has_no_float_copy_of_its_features(info, train_last):
    direct, copied = assert_same_bits(build_wide_model(), replace(info, train_last=train_last))
    (copy_bytes,) = {max(b.size for b in copied.buffers if b.name == "dequantized features")}
    assert max(b.size for b in direct.buffers if "dequantized" in b.name) <= copy_bytes // 2
    assert direct.arena_bytes < copied.arena_bytes


@pytest.mark.parametrize("info", [SGD, ADAM])
def test_frozen_weights_after_a_trained_layer_stay_int8(info):
    direct, copied = assert_same_bits(build_wide_model(), replace(info, freeze=(1, 2, 3, 4)))
    frozen_count = sum(layer.frozen for layer in direct.layers)
    assert direct.constant_bytes < 1.25 * frozen_count
    assert direct.flash_bytes < copied.flash_bytes - 2.5 * frozen_count


@pytest.mark.parametrize("core", ["armv7emsp", "rv32imc"])
@pytest.mark.parametrize("selection", [{"freeze": (1, 2, 3, 4)}, {"train_last": 2, "batch_size": 2}])
def test_emulated_cores_match_the_host(core, selection):
    session = prepare_session(build_wide_model(), replace(SGD, **selection))
    chip = EmulatedTrainer(ExportBundle(session), ARCHITECTURES[core])
    assert run_emulation(chip, *generate_rows(session, 2), steps=2).matches_host
