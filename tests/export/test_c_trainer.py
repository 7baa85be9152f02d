import ctypes
import re

import numpy as np
import pytest
from support.devices import (
    HOST_CPU_FLAGS,
    STATUS,
    CTrainer,
    MockFlash,
    dump_checkpoint,
    generate_rows,
    prepare_device_session,
    prepare_tiny_session,
)
from support.programs import WARNING_FLAGS, require_program, run_program

import micro
from micro.examples import DIGITS
from micro.export.folder import export_c
from micro.formats.checkpoint import compute_tag, decode_checkpoint
from micro.formats.data_metadata import DataMetadata, embed_data_metadata
from micro.graph.scaling import Preprocessing, Scaling

M4F = "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"
EXACT_BUFFERS = """
#include <stdlib.h>
#include "model.h"
int main(void) {
    void *arena = malloc(MODEL_ARENA_BYTES);
    float *x = calloc(MODEL_INPUT_SIZE, 4), *y = calloc(MODEL_TARGET_SIZE, 4), *out = calloc(MODEL_OUTPUT_SIZE, 4);
    model_trainer *t = model_create_in(arena, MODEL_ARENA_BYTES);
    int failed = model_self_test(t);
    for (int i = 0; i < MODEL_INPUT_SIZE; i++) x[i] = (float)(i % 5 - 2);
    for (int i = 0; i < MODEL_STORE_SIZE; i++) failed |= model_remember(t, x, y);
    for (int i = 0; i < MODEL_STORE_SIZE; i++) failed |= model_replay(t) | model_feed(t, x, y);
    failed |= model_predict(t, x, out) | model_evaluate(t, x, y) | model_flush(t);
    free(arena), free(x), free(y), free(out);
    return failed;
}
"""


@pytest.fixture(scope="module")
def compiled_trainer(tmp_path_factory):
    return CTrainer(prepare_tiny_session(store=5), tmp_path_factory.mktemp("c"))


@pytest.fixture
def trainer(compiled_trainer):
    compiled_trainer.create_in(ctypes.c_size_t(len(compiled_trainer.arena)))
    return compiled_trainer


@pytest.fixture
def host():
    return prepare_tiny_session(store=5)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cnn")
    export_c(prepare_device_session("cnn_fashion", batch_size=2, store=2), directory)
    return directory


@pytest.mark.parametrize("compiler", ["gcc -O0", "gcc -O3", "clang -O2", "g++ -x c++ -Os"])
def test_the_example_passes_its_self_test_under_default_floating_point_flags(exported, compiler):
    """With fma instructions available, these compilers contract a * b + c unless the source disables it."""
    name, *flags = compiler.split()
    run_program(
        require_program(name),
        *flags,
        *HOST_CPU_FLAGS,
        *WARNING_FLAGS,
        "model.c",
        "model_example.c",
        "-o",
        "example",
        cwd=exported,
    )
    assert run_program(exported / "example").startswith("self-test passed")


@pytest.mark.parametrize(
    "compiler",
    [
        f"arm-none-eabi-gcc -std=c99 -Os {M4F}",
        f"arm-none-eabi-g++ -x c++ -O0 {M4F}",
        "arm-none-eabi-gcc -Os -mcpu=cortex-m0plus -mthumb",
        f"clang -O1 --target=arm-none-eabi -ffreestanding {M4F}",
    ],
)
def test_an_embedded_build_needs_no_library_and_has_no_mutable_globals(exported, compiler):
    name, *flags = compiler.split()
    run_program(require_program(name), *flags, *WARNING_FLAGS, "-DMODEL_NO_OWN_ARENA", "-c", "model.c", cwd=exported)
    symbols = [
        line.split()[-2:]
        for line in run_program(require_program("arm-none-eabi-nm"), exported / "model.o").splitlines()
    ]
    assert all(re.fullmatch(r"__(aeabi|gnu)_\w+|mem(cpy|set)", name) for kind, name in symbols if kind == "U")
    assert all(name.startswith("model_") for kind, name in symbols if kind in "TR")
    assert not [name for kind, name in symbols if kind in "bBdDC"]


@pytest.mark.parametrize(
    ("model", "settings"),
    [("cnn_fashion", {"ram": "min"}), ("logits_head", {"train_last": 1, "precision": "mixed_float16"})],
)
def test_sanitizers_find_nothing_in_buffers_of_the_exact_size(tmp_path, model, settings):
    export_c(prepare_device_session(model, batch_size=4, store=3, **settings), tmp_path)
    (tmp_path / "main.c").write_text(EXACT_BUFFERS)
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DMICROTRAIN_WIDE"]
    run_program(require_program("gcc"), *flags, "model.c", "main.c", cwd=tmp_path)
    assert run_program(tmp_path / "a.out") == ""


def test_two_models_link_together_and_class_names_stay_text(tmp_path):
    names = ('a"b\\', "*/ ??/\n%s", "é1")
    named = micro.Session(embed_data_metadata(prepare_tiny_session().model, DataMetadata(class_names=names)))
    named.set_train_info(prepare_tiny_session().get_train_info())
    named.prepare()
    export_c(named, tmp_path, "left")
    export_c(prepare_device_session("regress_tanh", "sgd", 1), tmp_path, "right")
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "left.h"
        #include "right.h"
        int main(void) {
            const char *names[] = LEFT_CLASS_NAMES;
            printf("%s|%s|%s", names[0], names[1], names[2]);
            return (int)left_self_test(left_create()) | (int)right_self_test(right_create());
        }
    """)
    run_program(require_program("cc"), "-std=c99", *WARNING_FLAGS, "main.c", "left.c", "right.c", cwd=tmp_path)
    assert run_program(tmp_path / "a.out") == "|".join(names)


@pytest.mark.parametrize("name", ["", "9lives", "a-b", "Model", "../up", "class", "math", "status"])
def test_a_name_that_would_not_compile_or_import_is_rejected(tmp_path, host, name):
    with pytest.raises(micro.MicroError, match="cannot name"):
        export_c(host, tmp_path / "out", name)
    assert not (tmp_path / "out").exists()


def test_export_takes_the_current_weights_and_does_not_modify_the_session(tmp_path, host):
    x, y = generate_rows(host, 5)
    host.handler.feed(x, y)
    before, output = host.storage.arena.copy(), np.empty(3, np.float32)
    trainer = CTrainer(host, tmp_path)
    assert np.array_equal(host.storage.arena, before)
    trainer.predict(x[0], output)
    assert np.array_equal(output, host.predict(x)[0])
    assert (trainer.steps(), trainer.pending(), trainer.self_test()) == (0, 0, STATUS["OK"])


def test_a_model_for_readings_far_from_the_self_tests_sample_is_exported(tmp_path):
    def prepare_barometer_session(**settings):
        layers = [micro.layers.Dense(16, "relu"), micro.layers.Dense(16, "relu"), micro.layers.Dense(1)]
        session = micro.Session(Preprocessing({0: Scaling(1 / 300, 101_325)}).apply(micro.sequential((8,), layers)))
        session.set_train_info(micro.TrainingInfo(optimizer=micro.OptimizerInfo("sgd", 0.01), **settings))
        session.prepare()
        return session

    assert CTrainer(prepare_barometer_session(), tmp_path).self_test() == STATUS["OK"]
    with pytest.raises(micro.MicroError, match="overflows: disable mixed precision"):
        export_c(prepare_barometer_session(precision="mixed_float16"), tmp_path)


def test_a_short_or_misaligned_arena_is_rejected(trainer):
    buffer, create_in = np.zeros(len(trainer.arena) + 4, np.uint8), trainer.library.model_create_in
    assert create_in(buffer.ctypes, ctypes.c_size_t(len(trainer.arena) - 1)) is None
    assert create_in(buffer[1:].ctypes, ctypes.c_size_t(len(trainer.arena))) is None
    assert create_in(None, ctypes.c_size_t(len(buffer))) is None


def test_queries_and_bad_samples_in_the_middle_of_a_batch_have_no_effect(trainer, host, tmp_path):
    (x, y), output = generate_rows(host, 7), np.empty(3, np.float32)
    for sample, target in zip(x, y):
        assert trainer.feed(sample, target) == trainer.predict(x[0], output) == trainer.evaluate(x[1], y[1]) == 0
        assert trainer.feed(sample * np.float32("inf"), target) == STATUS["BAD_SAMPLE"]
        assert trainer.feed(sample, target + 3) == trainer.feed(sample, target + 0.5) == STATUS["BAD_TARGET"]
    assert (trainer.steps(), trainer.pending()) == (3, 1)
    assert trainer.save(MockFlash(trainer.slot_bytes)) == STATUS["MID_BATCH"]
    assert trainer.set_learning_rate(ctypes.c_float(0.25)) == trainer.flush() == STATUS["OK"]
    assert trainer.set_learning_rate(ctypes.c_float(np.nan)) == STATUS["BAD_RATE"]
    host.handler.feed(x, y)
    host.learning_rate = 0.25
    host.handler.update_weights()
    assert trainer.dump_checkpoint() == dump_checkpoint(host, tmp_path)
    trainer.evaluate(x[1], y[1])
    expected = (host.handler.loss, host.evaluate(x[1:2], y[1:2]).loss, 0.25)
    assert (trainer.loss(), trainer.score(), trainer.learning_rate()) == expected


def test_the_self_test_preserves_trained_weights_and_restore_resets_them(trainer, host):
    x, y = generate_rows(host, 4)
    trainer.remember(x[0], y[0])
    factory = trainer.dump_checkpoint()
    assert trainer.self_test() == STATUS["OK"]
    assert trainer.dump_checkpoint() == factory
    for sample, target in zip(x, y):
        trainer.feed(sample, target)
        before = trainer.arena.copy()
        assert trainer.self_test() == STATUS["IN_USE"]
        assert np.array_equal(trainer.arena, before)
    trainer.feed(x[0], y[0])
    trainer.restore()
    restored, expected = decode_checkpoint(trainer.dump_checkpoint()), decode_checkpoint(factory)
    expected.sections[compute_tag("outlier_guard")] = bytes(4)  # `remember` had given it a history
    assert restored == expected


def test_the_self_test_detects_different_rounding(tmp_path, host):
    export_c(host, tmp_path)
    source = (tmp_path / "model.c").read_text()
    (tmp_path / "model.c").write_text(source.replace("return k_fma_general(a, b, c);", "return a * b + c;"))
    run_program(require_program("cc"), "model.c", "model_example.c", cwd=tmp_path)
    with pytest.raises(AssertionError, match="self-test failed"):
        run_program(tmp_path / "a.out")


def test_a_run_moves_between_host_and_device_with_its_store_and_shuffle(trainer, host, tmp_path):
    x, y = generate_rows(host, 5)
    assert trainer.replay() == STATUS["STORE_EMPTY"]
    host.remember(x, y)
    host.replay(8)
    assert trainer.load(MockFlash(trainer.slot_bytes, dump_checkpoint(host, tmp_path))) == STATUS["OK"]
    assert (trainer.stored(), trainer.remember(x[0], y[0])) == (5, STATUS["STORE_FULL"])
    assert [trainer.replay() for _ in range(14)] == [STATUS["OK"]] * 14
    host.replay(14)
    assert trainer.dump_checkpoint() == dump_checkpoint(host, tmp_path)
    trainer.forget()
    assert trainer.stored() == 0


def test_samples_recorded_class_by_class_train_as_well_as_shuffled_ones(tmp_path):
    data = np.load(DIGITS)
    x, y = data["x_train"].astype(np.float32), data["y_train"].astype(np.float32)
    shuffled, recorded = prepare_device_session("mlp_digits"), prepare_device_session("mlp_digits", store=len(x))
    shuffled.fit(x, y, epochs=8)
    trainer = CTrainer(recorded, tmp_path)
    for i in np.argsort(y, kind="stable"):
        trainer.remember(x[i], y[i : i + 1])
    for _ in range(8 * len(x)):
        trainer.replay()
    trainer.flush()
    (tmp_path / "device.ckpt").write_bytes(trainer.dump_checkpoint())
    recorded.load_checkpoint(tmp_path / "device.ckpt")
    accuracy, shuffled_accuracy = (
        session.evaluate(data["x_test"], data["y_test"]).accuracy for session in (recorded, shuffled)
    )
    assert accuracy >= shuffled_accuracy - 0.02 > 0.9


@pytest.mark.parametrize("erases_backwards", [False, True])
def test_a_power_cut_at_any_byte_of_a_save_leaves_a_checkpoint(trainer, host, erases_backwards):
    flash, arenas, losses = MockFlash(trainer.slot_bytes), [], []
    flash.erases_backwards = erases_backwards
    for _ in range(3):  # so that the slot to be erased holds an older checkpoint
        before = [bytes(slot) for slot in flash.slots]
        trainer.train(*generate_rows(host, 2))
        assert trainer.save(flash) == STATUS["OK"]
        arenas.append(trainer.arena.copy())
        losses.append(trainer.loss())
    steps = []
    for budget in range((1 if erases_backwards else 2) * trainer.slot_bytes):
        trainer.arena[:], flash.slots, flash.budget = arenas[2], [bytearray(slot) for slot in before], budget
        assert trainer.save(flash) == STATUS["STORAGE_FAILED"]
        flash.budget = float("inf")
        trainer.restore()
        assert trainer.load(flash) == STATUS["OK"]
        steps.append(trainer.steps())
        assert trainer.loss() == losses[steps[-1] - 1]
    assert steps == sorted(steps)
    assert set(steps) <= {2, 3}
    assert not flash.misused


def test_an_incompatible_or_corrupt_checkpoint_changes_nothing(trainer, host, tmp_path):
    trainer.train(*generate_rows(host, 3))
    valid, before = dump_checkpoint(host, tmp_path), trainer.arena.copy()
    others = [
        prepare_tiny_session(seed=1, store=5),
        prepare_tiny_session(train_last=1),
        prepare_tiny_session(optimizer=micro.OptimizerInfo("sgd")),
    ]
    for other in others:
        assert trainer.load(MockFlash(4096, dump_checkpoint(other, tmp_path))) == STATUS["WRONG_MODEL"]
    damaged = STATUS["DAMAGED_CHECKPOINT"], STATUS["SLOT_TOO_SMALL"]  # the second, if the length is what changed
    for offset in range(0, len(valid), 3):
        flash = MockFlash(trainer.slot_bytes, valid[:offset] + bytes([valid[offset] ^ 0x10]) + valid[offset + 1 :])
        assert trainer.load(flash) in ([STATUS["NO_CHECKPOINT"]] if offset < 4 else damaged)
        assert not flash.misused
    assert np.array_equal(trainer.arena, before)
    without_store = dump_checkpoint(prepare_tiny_session(), tmp_path)
    assert trainer.load(MockFlash(4096, without_store)) == STATUS["OK"]


def test_weights_that_are_not_finite_and_slots_that_are_too_small_are_not_written(trainer, host):
    assert trainer.save(MockFlash(trainer.slot_bytes - 1)) == STATUS["SLOT_TOO_SMALL"]
    trainer.arena[host.program.parameters[1].offset :][:4] = 0xFF
    flash = MockFlash(trainer.slot_bytes, b"old")
    assert trainer.save(flash) == STATUS["NOT_FINITE"]
    assert flash.slots[0].startswith(b"old")
