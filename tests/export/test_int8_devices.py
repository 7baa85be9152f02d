"""Quantized programs in C, on emulated cores and on MicroPython, against the host."""

import numpy as np
import pytest
from support.checks import prepare_session
from support.command import run_command
from support.corpus import SPARSE, get_shared_file
from support.devices import HOST_CPU_FLAGS, STATUS, CTrainer, MicroPythonBoard, dump_checkpoint, generate_rows
from support.programs import WARNING_FLAGS, require_program, run_program
from support.quantizer import build_all_kernels_model, generate_inputs

import micro
from micro import OptimizerInfo, TrainingInfo
from micro.export.bundle import ExportBundle
from micro.export.emulator import EmulatedTrainer, run_emulation
from micro.export.folder import export_c
from micro.formats.model_writer import write_model
from micro.hardware.architectures import ARCHITECTURES

M4F = "-mthumb -mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi=hard"
EXACT_SAMPLES = """
#include <stdlib.h>
#include "model.h"
int main(void) {
    void *arena = malloc(MODEL_ARENA_BYTES);
    model_trainer *trainer = model_create_in(arena, MODEL_ARENA_BYTES);
    float *real = malloc(4 * MODEL_INPUT_SIZE), target[MODEL_TARGET_SIZE] = {0};
    int8_t *raw = malloc(MODEL_INPUT_SIZE);
    int status = 0;
    for (int step = 0; step < 4; step++) {
        for (int i = 0; i < MODEL_INPUT_SIZE; i++) real[i] = (raw[i] = (int8_t)rand()) * (step ? 0.02f : 1e36f);
        status |= model_feed(trainer, real, target) | model_feed_int8(trainer, raw, target);
    }
    free(arena), free(real), free(raw);
    return status;
}
"""


def prepare_int8_session(train_last=1, **settings):
    """The first output stays frozen, so that every int8 kernel runs."""
    return prepare_session(
        build_all_kernels_model(), TrainingInfo(2, SPARSE, OptimizerInfo("adam", 0.01), train_last, **settings)
    )


def generate_samples(session, count):
    x, y = generate_rows(session, count)
    return 6 * x - 3, y


@pytest.mark.parametrize("flags", [HOST_CPU_FLAGS, []], ids=["four lanes", "one lane"])
@pytest.mark.parametrize("settings", [{}, {"train_last": None, "precision": "mixed_float16"}])
def test_c_takes_float_and_int8_samples(flags, settings, tmp_path):
    session = prepare_int8_session(store=4, **settings)
    trainer, (x, y) = CTrainer(session, tmp_path, flags), generate_samples(session, 20)
    quantized = generate_inputs(session.model, 20)[0].reshape(x.shape)
    for k in range(20):
        statuses = {trainer.feed(x[k], y[k]), trainer.feed_int8(quantized[k], y[k])}
        assert statuses <= {STATUS["OK"], STATUS["SCALE_LOWERED"]}
        session.handler.feed(x[k : k + 1], y[k : k + 1])
        session.handler.feed(quantized[k : k + 1], y[k : k + 1])
    assert trainer.remember_int8(quantized[0], y[0]) == trainer.replay() == trainer.flush() == STATUS["OK"]
    session.remember(quantized[:1], list(y[:1].T))
    session.replay(1)
    session.handler.update_weights()
    assert trainer.dump_checkpoint() == dump_checkpoint(session, tmp_path)


@pytest.mark.parametrize(
    ("core", "gcc"), [("armv7emsp", ""), ("armv7emsp", "-O0"), ("armv7emsp", "-Os"), ("armv6m", ""), ("rv32imc", "")]
)
def test_emulated_cores(core, gcc):
    session = prepare_int8_session()
    compiler = [require_program("arm-none-eabi-gcc"), gcc, "-nostartfiles", *M4F.split(), *WARNING_FLAGS] if gcc else ()
    trainer = EmulatedTrainer(ExportBundle(session), ARCHITECTURES[core], compiler)
    assert run_emulation(trainer, *generate_samples(session, 10), steps=5).matches_host


def test_an_export_from_the_middle_of_a_batch_passes_its_self_test(tmp_path):
    session = prepare_int8_session(train_last=None)
    session.handler.feed(*generate_samples(session, 3))
    assert CTrainer(session, tmp_path).self_test() == STATUS["OK"]


def test_a_keyword_spotter_takes_three_instructions_for_each_multiply_add_on_a_cortex_m4():
    info = TrainingInfo(1, SPARSE, OptimizerInfo("sgd"), train_last=1)
    session = prepare_session(get_shared_file("public/mlperf_kws_int8.tflite"), info)
    actual = run_emulation(
        EmulatedTrainer(ExportBundle(session), ARCHITECTURES["armv7emsp"]), *generate_samples(session, 1), steps=1
    )
    assert actual.matches_host
    assert actual.instructions_per_sample <= 3 * session.plan.multiply_adds
    assert actual.stack_bytes <= 512


def test_sanitizers_find_nothing_in_samples_of_the_exact_size(tmp_path):
    export_c(prepare_int8_session(), tmp_path)
    (tmp_path / "main.c").write_text(EXACT_SAMPLES)
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DMICROTRAIN_WIDE"]
    run_program(require_program("gcc"), *flags, "model.c", "main.c", cwd=tmp_path)
    assert run_program(tmp_path / "a.out") == ""


@pytest.mark.parametrize("native", [True, False], ids=["native", "plain"])
def test_micropython_and_apply(native, tmp_path):
    write_model(build_all_kernels_model(), tmp_path / "first.tflite")
    session = prepare_session(tmp_path / "first.tflite", prepare_int8_session().get_train_info())
    (x, y), quantized = generate_samples(session, 4), generate_inputs(session.model, 1)[0].reshape(1, -1)
    board = MicroPythonBoard(session, tmp_path, x, y, native)
    board.run_script(f"""
        assert trainer.self_test() == model.OK
        for x, y in zip(xs, ys):
            assert trainer.feed(x, y) == trainer.feed(array("b", {quantized[0].tolist()}), y) == model.OK
        assert raised(trainer.feed, array("b", [0] * 3), y) == "ValueError: sample must have 105 values, not 3"
        trainer.save("board.ckpt")
    """)
    for k in range(4):
        session.handler.feed(x[k : k + 1], y[k : k + 1])
        session.handler.feed(quantized, y[k : k + 1])
    assert not native or board.read_file("board.ckpt") == dump_checkpoint(session, tmp_path)
    assert (
        run_command("apply", tmp_path / "first.tflite", tmp_path / "board.ckpt", "-o", tmp_path / "t.tflite").status
        == 0
    )
    actual, expected = (
        micro.Session(model).predict(quantized) for model in (tmp_path / "t.tflite", session.trained_model())
    )
    assert np.abs(np.subtract(actual, expected, dtype=int)).max() <= (0 if native else 1)


def test_repeated_steps_on_int8_and_float_samples_are_those_of_the_device(tmp_path):
    session = prepare_int8_session()
    trainer, (x, y) = CTrainer(session, tmp_path), generate_samples(session, 8)
    levels = np.random.default_rng(0).integers(-128, 128, x.shape, np.int8)
    labels = [y[:, field.start : field.start + field.size] for field in session.program.targets]
    for start, samples in zip(range(0, 8, 2), (levels, levels, x, x)):
        inputs = [
            samples[start : start + 2, field.start : field.start + field.size] for field in session.program.inputs
        ]
        session.train_step(inputs if len(inputs) > 1 else inputs[0], [part[start : start + 2] for part in labels])
        feed = trainer.feed if samples is x else trainer.feed_int8
        assert [feed(samples[i], y[i]) for i in (start, start + 1)] == [STATUS["OK"]] * 2
    assert trainer.dump_checkpoint() == dump_checkpoint(session, tmp_path)
