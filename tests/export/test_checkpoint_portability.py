"""Checkpoints that another firmware, another release or `fit` wrote, loaded on the host, in C and in MicroPython."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from support.devices import (
    STATUS,
    CTrainer,
    MicroPythonBoard,
    MockFlash,
    dump_checkpoint,
    generate_rows,
    prepare_tiny_session,
)
from support.programs import run_program

import micro
from micro import examples
from micro.formats.checkpoint import compute_tag, decode_checkpoint, encode_checkpoint
from micro.runtime.checkpoints import read_settings, select_rows
from micro.workflows.checkpoints import restore_preprocessing


@pytest.fixture(params=["host", "c", "micropython"])
def reload_checkpoint(request, tmp_path):
    """Trains one step, loads `content`, and returns the checkpoint that the target then saves."""

    def reload(session, content):
        x, y = generate_rows(session, 2)
        (tmp_path / "input.ckpt").write_bytes(content)
        if request.param == "host":
            session.handler.feed(x, y)
            session.load_checkpoint(tmp_path / "input.ckpt")
            return decode_checkpoint(dump_checkpoint(session, tmp_path))
        if request.param == "c":
            trainer = CTrainer(session, tmp_path)
            trainer.train(x, y)
            assert trainer.load(MockFlash(len(content), content)) == STATUS["OK"]
            return decode_checkpoint(trainer.dump_checkpoint())
        board = MicroPythonBoard(session, tmp_path, x, y, native=False)
        board.run_script("""
            for x, y in zip(xs, ys):
                trainer.feed(x, y)
            trainer.load("input.ckpt")
            trainer.save("output.ckpt")
        """)
        return decode_checkpoint(board.read_file("output.ckpt"))

    return reload


def test_a_missing_optional_section_takes_its_factory_value(reload_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("micro.runtime.checkpoints.OPTIONAL_SECTIONS", {"rate", "epsilon", "step", "loss"})
    source = prepare_tiny_session()
    factory = decode_checkpoint(dump_checkpoint(source, tmp_path))
    source.learning_rate = 0.5
    source.handler.feed(*generate_rows(source, 6))
    trained, missing_tags = (
        decode_checkpoint(dump_checkpoint(source, tmp_path)),
        {compute_tag("epsilon"), compute_tag("step")},
    )
    sections = {tag: content for tag, content in trained.sections.items() if tag not in missing_tags}
    loaded = reload_checkpoint(prepare_tiny_session(), encode_checkpoint(replace(trained, sections=sections)))
    assert loaded.sections == sections | {tag: factory.sections[tag] for tag in missing_tags}


def record_samples(labels, **settings):
    """A session with a full store, whose sample i has i as its first feature."""
    session = prepare_tiny_session(store=len(labels), **settings)
    x = generate_rows(session, len(labels))[0]
    x[:, 0] = np.arange(len(labels))
    session.remember(x, np.float32(labels)[:, None])
    session.replay(4)
    return session, x


def get_non_store_sections(checkpoint):
    store_tags = {compute_tag(name) for name in ("stored", "store 0", "store 1")}
    return {tag: content for tag, content in checkpoint.sections.items() if tag not in store_tags}


@pytest.mark.parametrize("capacity", [100, 59, 20])
@pytest.mark.parametrize("labels", [np.arange(60) // 20, np.arange(60) % 3], ids=["runs", "cycles"])
def test_a_store_loads_into_another_capacity(reload_checkpoint, tmp_path, labels, capacity):
    source, x = record_samples(labels)
    content = dump_checkpoint(source, tmp_path)
    loaded, count = reload_checkpoint(prepare_tiny_session(store=capacity), content), min(60, capacity)
    assert get_non_store_sections(loaded) == get_non_store_sections(decode_checkpoint(content))
    assert loaded.sections[compute_tag("stored")] == np.int32(count).tobytes()
    samples = np.frombuffer(loaded.sections[compute_tag("store 0")], np.float32).reshape(-1, 4)[:count]
    indices = samples[:, 0].astype(int)
    assert list(indices) == sorted(set(indices)) == select_rows(60, capacity)
    assert np.array_equal(samples, x[indices])
    assert np.array_equal(np.frombuffer(loaded.sections[compute_tag("store 1")], np.float32)[:count], labels[indices])
    assert np.abs(np.bincount(labels[indices]) - count / 3).max() < 2


@pytest.mark.parametrize("capacity", [3, 6, 12])
def test_weights_load_when_stored_rows_have_another_size(reload_checkpoint, tmp_path, capacity):
    content = dump_checkpoint(record_samples([0, 1, 2] * 2)[0], tmp_path)
    loaded = reload_checkpoint(prepare_tiny_session(store=capacity, precision="mixed_float16"), content)
    assert get_non_store_sections(loaded) == get_non_store_sections(decode_checkpoint(content))
    assert loaded.sections[compute_tag("stored")] == bytes(4)


@pytest.mark.parametrize("capacity", [2, 9])
def test_stored_rows_need_not_be_whole_words(reload_checkpoint, tmp_path, capacity):
    def create_session(store):
        layers = [micro.layers.Dense(5, "relu"), micro.layers.Dense(3, "softmax")]
        session = micro.Session(micro.sequential((3,), layers, 0))
        session.set_train_info(replace(prepare_tiny_session().get_train_info(), store=store, precision="mixed_float16"))
        session.prepare()
        return session

    source = create_session(5)
    x, y = generate_rows(source, 5)
    source.remember(x, y)
    loaded = reload_checkpoint(create_session(capacity), dump_checkpoint(source, tmp_path))
    assert loaded.sections[compute_tag("store 0")].startswith(x[select_rows(5, capacity)].astype(np.float16).tobytes())


def test_a_checkpoint_with_a_run_record_loads(reload_checkpoint, tmp_path):
    source = prepare_tiny_session()
    source.handler.feed(*generate_rows(source, 4))
    checkpoint = decode_checkpoint(dump_checkpoint(source, tmp_path))
    recorded = replace(checkpoint, manifest={**checkpoint.manifest, "notes": "x" * 5000})
    assert decode_checkpoint(encode_checkpoint(recorded)) == recorded
    assert reload_checkpoint(prepare_tiny_session(), encode_checkpoint(recorded)).sections == checkpoint.sections


def test_a_slot_needs_only_the_prefix_and_reports_truncation(tmp_path):
    source, trainer = prepare_tiny_session(), CTrainer(prepare_tiny_session(), tmp_path)
    source.handler.feed(*generate_rows(source, 4))
    plain = dump_checkpoint(source, tmp_path)
    content = encode_checkpoint(
        replace(decode_checkpoint(plain), manifest={**decode_checkpoint(plain).manifest, "notes": "x" * 100_000})
    )
    for image in (plain, content):
        assert trainer.load(MockFlash(512, image[:512])) == STATUS["SLOT_TOO_SMALL"]
        assert trainer.load(MockFlash(trainer.slot_bytes, image[:512])) == STATUS["DAMAGED_CHECKPOINT"]
    assert trainer.load(MockFlash(trainer.slot_bytes)) == STATUS["NO_CHECKPOINT"]
    flash = MockFlash(trainer.slot_bytes, content[: trainer.slot_bytes])
    assert trainer.load(flash) == STATUS["OK"]
    assert trainer.dump_checkpoint() == plain
    assert trainer.save(flash) == STATUS["OK"]
    assert flash.slots[0] == content[: trainer.slot_bytes]
    assert not flash.misused


@pytest.mark.parametrize("scaling", [[], ["--standardize"]])
def test_a_checkpoint_from_fit_loads_into_the_export_of_its_model(tmp_path, scaling):
    path, model_path = tmp_path / "fit.ckpt", examples.MLP_DIGITS
    flags = ["--epochs", "1", "--checkpoint", path, "-o", tmp_path / "trained.tflite", *scaling]
    run_program(sys.executable, "-m", "micro", "fit", model_path, examples.DIGITS, *flags)
    content = path.read_bytes()
    biases, info = read_settings(checkpoint := decode_checkpoint(content))
    original = micro.Session(model_path, biases)
    changed = micro.Session(restore_preprocessing(original.model, checkpoint.manifest), biases)
    for session, expected in ((changed, "OK"), (original, "WRONG_MODEL" if scaling else "OK")):
        session.set_train_info(info)
        session.prepare()
        trainer = CTrainer(session, tmp_path / str(id(session)))
        assert trainer.load(MockFlash(trainer.slot_bytes, content[: trainer.slot_bytes])) == STATUS[expected]
        assert (decode_checkpoint(trainer.dump_checkpoint()).sections == checkpoint.sections) == (expected == "OK")
