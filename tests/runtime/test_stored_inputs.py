"""A store that keeps samples and replays the frozen prefix, against one that keeps the prefix's features."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.checks import get_constants, prepare_session
from support.command import run_json_command
from support.devices import STATUS, CTrainer, MicroPythonBoard, dump_checkpoint, generate_rows
from support.model_builder import RELU, SAME, ModelBuilder
from support.quantizer import quantize_model

import micro
from micro import TrainingInfo
from micro.export.bundle import ExportBundle

RELEASED = Path(__file__).parents[1] / "compatibility" / "released"
INFO = TrainingInfo(2, train_last=1, store=6)
INPUT_SIZE, FEATURE_SIZE, TARGET_SIZE = 16 * 5, 16 * 5 * 2, 3


def build_expanding_model(is_quantized=False):
    builder = ModelBuilder()
    x = builder.add_conv(builder.add_input(16, 5, 1), 24, (3, 3), RELU, padding=SAME)
    x = builder.add_conv(x, 2, (3, 3), RELU, padding=SAME)
    builder.build_model(builder.add_dense(builder.add_reshape(x, 1, -1), TARGET_SIZE))
    return quantize_model(builder) if is_quantized else builder.model


def count_store_bytes(session):
    return sum(size for name, (_, size) in session.program.regions.items() if name.startswith("store"))


def remember_and_replay(session):
    x, y = generate_rows(session, 5)
    session.remember(x, y)
    session.replay(12)
    return get_state(session)


def get_state(session):
    return ExportBundle(session).get_persistent_state(session.storage.arena)


@pytest.mark.parametrize("ram", [None, "min"])
@pytest.mark.parametrize(
    ("is_quantized", "precision", "item_bytes"),
    [(False, "float32", 4), (False, "mixed_float16", 2), (True, "float32", 1)],
)
def test_replay_from_samples_gives_the_same_bits(is_quantized, precision, item_bytes, ram):
    model, info = build_expanding_model(is_quantized), replace(INFO, precision=precision)
    samples, features = (prepare_session(model, info, ram=ram, store_features=flag) for flag in (False, True))
    assert count_store_bytes(samples) == 6 * (item_bytes * INPUT_SIZE + 4 * TARGET_SIZE)
    assert count_store_bytes(features) == 6 * (item_bytes * FEATURE_SIZE + 4 * TARGET_SIZE)
    assert samples.program.has_row_loops == (ram == "min")
    assert remember_and_replay(samples) == remember_and_replay(features)


def test_an_input_that_bypasses_the_prefix_is_stored_too():
    builder = ModelBuilder()
    a, b = builder.add_input(2), builder.add_input(5)
    builder.build_model(builder.add_op("ADD", builder.add_dense(builder.add_dense(a, 20), 5), b))
    sessions = [prepare_session(builder.model, INFO, store_features=flag) for flag in (False, True)]
    for session in sessions:
        x, y = generate_rows(session, 5)
        session.remember([x[:, :2], x[:, 2:]], y)
        session.replay(12)
    assert count_store_bytes(sessions[0]) == 6 * 4 * (2 + 5 + 5)
    assert get_state(sessions[0]) == get_state(sessions[1])


@pytest.mark.parametrize("saved_features", [True, False])
def test_a_checkpoint_of_the_other_kind_loads_whole(saved_features, tmp_path):
    model = build_expanding_model()
    saved, loaded = (prepare_session(model, INFO, store_features=flag) for flag in (saved_features, not saved_features))
    remember_and_replay(saved)
    saved.save_checkpoint(tmp_path / "run.ckpt")
    loaded.load_checkpoint(tmp_path / "run.ckpt")
    for session in (saved, loaded):
        session.replay(8)
    assert dump_checkpoint(loaded, tmp_path) == dump_checkpoint(saved, tmp_path)


def test_a_released_store_of_features_continues_bit_for_bit():
    session = prepare_session(RELEASED / "stored_features.tflite", INFO, biases=None, store_features=False)
    assert count_store_bytes(session) == 6 * 4 * (3 + 2)
    session.load_checkpoint(RELEASED / "stored_features.ckpt")
    session.replay(12)
    expected = micro.Session(RELEASED / "stored_features.resumed.tflite").model
    np.testing.assert_equal(get_constants(session.trained_model()), get_constants(expected))


def test_default_firmware_loads_a_released_store_whole(tmp_path):
    session = prepare_session(RELEASED / "stored_features.tflite", INFO, biases=None)
    board = MicroPythonBoard(session, tmp_path / "board", *generate_rows(session, 1), native=False)
    board.run_script(f"""
        trainer.load({str(RELEASED / "stored_features.ckpt")!r})
        trainer.save("board.ckpt")
    """)
    session.load_checkpoint(RELEASED / "stored_features.ckpt")
    assert board.read_file("board.ckpt") == dump_checkpoint(session, tmp_path)


def test_samples_are_stored_on_request_or_where_features_do_not_fit():
    flags = ("plan", RELEASED / "stored_features.tflite", "--train-last", "1", "--store", "10")
    default, smaller = run_json_command(*flags), run_json_command(*flags, "--store-smaller")
    assert default["kinds"]["stored samples"] == 10 * 4 * (12 + 2)
    assert smaller["kinds"]["stored samples"] == 10 * 4 * (3 + 2)
    assert run_json_command(*flags, "--ram", smaller["arena_bytes"])["kinds"] == smaller["kinds"]


@pytest.mark.parametrize("is_quantized", [False, True])
def test_c_and_micropython_replay_from_samples(is_quantized, tmp_path):
    session = prepare_session(build_expanding_model(is_quantized), INFO, ram="min", store_features=False)
    x, y = generate_rows(session, 5)
    trainer, board = CTrainer(session, tmp_path / "c"), MicroPythonBoard(session, tmp_path / "board", x, y)
    statuses = [trainer.remember(*row) for row in zip(x, y)] + [trainer.replay() for _ in range(12)]
    assert set(statuses) == {STATUS["OK"]}
    board.run_script("""
        for x, y in zip(xs, ys):
            trainer.remember(x, y)
        for _ in range(12):
            trainer.replay()
        trainer.save("board.ckpt")
    """)
    remember_and_replay(session)
    assert trainer.dump_checkpoint() == board.read_file("board.ckpt") == dump_checkpoint(session, tmp_path)


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_sample_that_arrives_by_rows_is_stored_whole(is_quantized, precision):
    model, info = build_expanding_model(is_quantized), replace(INFO, precision=precision)
    rows, whole = prepare_session(model, info, input_rows=2), prepare_session(model, info, store_features=False)
    assert count_store_bytes(rows) == count_store_bytes(whole)
    assert remember_and_replay(rows) == remember_and_replay(prepare_session(model, info, store_features=True))
