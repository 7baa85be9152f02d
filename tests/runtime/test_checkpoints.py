import zlib
from dataclasses import replace

import numpy as np
import pytest
from support.corpus import MODELS_DIRECTORY, Golden
from support.devices import dump_checkpoint, generate_rows, prepare_device_session, prepare_tiny_session

import micro
from micro.formats.checkpoint import compute_tag, decode_checkpoint, encode_checkpoint
from micro.ir.calls import MemoryOptimizations
from micro.runtime.checkpoints import read_settings


def load_bytes(session, content, directory):
    (directory / "given.ckpt").write_bytes(content)
    session.load_checkpoint(directory / "given.ckpt")


@pytest.mark.parametrize(
    ("optimizer", "precision"),
    [
        (micro.OptimizerInfo("sgd", 0.1, momentum=0.9), "float32"),
        (micro.OptimizerInfo("adamw", schedule=micro.Schedule(20, warmup_steps=2)), "float32"),
        (micro.OptimizerInfo("adam"), "mixed_float16"),
    ],
)
def test_a_run_interrupted_within_an_epoch_continues_bit_for_bit(tmp_path, monkeypatch, optimizer, precision):
    whole, first, second = (prepare_tiny_session(optimizer=optimizer, precision=precision, seed=0) for _ in range(3))
    x, y = generate_rows(whole, 11)
    whole.fit(x, y, epochs=3)

    def interrupt(samples):
        if first.storage.step == 8:
            raise KeyboardInterrupt

    monkeypatch.setattr("micro.runtime.epochs.MAX_CHUNK_WORK", 1)
    with pytest.raises(KeyboardInterrupt):
        first.fit(x, y, epochs=3, on_progress=interrupt)
    second.handler.feed(x[:1], y[:1])  # dropped by the load
    load_bytes(second, dump_checkpoint(first, tmp_path), tmp_path)
    second.fit(x, y, epochs=2)
    assert dump_checkpoint(second, tmp_path) == dump_checkpoint(whole, tmp_path)
    assert read_settings(decode_checkpoint(dump_checkpoint(whole, tmp_path))) == (whole.biases, whole.program.info)


def test_it_is_independent_of_the_plan(tmp_path):
    roomy, tight = prepare_device_session("cnn_fashion"), micro.Session(MODELS_DIRECTORY / "cnn_fashion.tflite")
    tight.set_train_info(roomy.get_train_info())
    tight.prepare(
        "min",
        store_gradients=True,
        optimizations=MemoryOptimizations(*[False] * len(MemoryOptimizations.__annotations__)),
    )
    assert tight.plan.arena_bytes != roomy.plan.arena_bytes
    x, y = generate_rows(roomy, 16)
    roomy.handler.feed(x, y)
    load_bytes(tight, dump_checkpoint(roomy, tmp_path), tmp_path)
    for session in (roomy, tight):
        session.handler.feed(x, y)
    assert dump_checkpoint(tight, tmp_path) == dump_checkpoint(roomy, tmp_path)


def test_a_stored_checkpoint_of_format_1_still_loads():
    """It was saved after the six Adam steps that made the model's goldens."""
    session, golden = prepare_device_session("regress_tanh"), Golden.load("regress_tanh")
    session.load_checkpoint(MODELS_DIRECTORY / "regress_tanh.v1.ckpt")
    assert session.storage.step == 6
    np.testing.assert_allclose(session.predict(golden.x), golden.get_expected("adam")[1], atol=1e-5)


def test_other_layouts_are_converted_and_unknown_sections_ignored(tmp_path):
    session = prepare_tiny_session()
    session.handler.feed(*generate_rows(session, 4))
    original = dump_checkpoint(session, tmp_path)
    checkpoint = decode_checkpoint(original)
    layouts, sections = dict(checkpoint.manifest["layouts"]), {7: b"from a later release", **checkpoint.sections}
    for (number, layout), parameter in zip(list(layouts.items()), session.program.parameters):
        layouts[number] = f"{parameter.size - 1} {parameter.size}:-1"
        arrays = (session.storage.weights(parameter), *session.storage.optimizer_variables(parameter))
        for role, array in zip(("weights", "variable 0", "variable 1"), arrays):
            del sections[compute_tag(f"tensor {number} {role} as {layout}")]
            sections[compute_tag(f"tensor {number} {role} as {layouts[number]}")] = array.ravel()[::-1].tobytes()
    later, fresh = (
        replace(checkpoint, manifest={**checkpoint.manifest, "layouts": layouts}, sections=sections),
        prepare_tiny_session(),
    )
    load_bytes(fresh, encode_checkpoint(later) + b"\xff" * 100, tmp_path)
    assert dump_checkpoint(fresh, tmp_path) == original


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seed": 1}, "is of another model"),
        ({"train_last": 1}, "other layers"),
        ({"optimizer": micro.OptimizerInfo("sgd")}, "made with sgd, and this session uses adam"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_before_anything_changes(tmp_path, settings, message):
    session, other = prepare_tiny_session(store=3), prepare_tiny_session(**settings)
    other.handler.feed(*generate_rows(other, 2))
    before = session.storage.arena.copy()
    with pytest.raises(micro.MicroError, match=message):
        load_bytes(session, dump_checkpoint(other, tmp_path), tmp_path)
    assert np.array_equal(session.storage.arena, before)


def test_every_cut_and_every_changed_byte_is_detected(tmp_path):
    good = dump_checkpoint(prepare_tiny_session(), tmp_path)
    for offset in range(len(good)):
        for content in (good[:offset], good[:offset] + bytes([good[offset] ^ 1]) + good[offset + 1 :]):
            with pytest.raises(micro.MicroError, match="checkpoint"):
                decode_checkpoint(content)


def test_a_later_format_is_named(tmp_path):
    body = bytearray(dump_checkpoint(prepare_tiny_session(), tmp_path)[:-4])
    body[4] = 2
    with pytest.raises(micro.MicroError, match="format 2, and this release reads 1"):
        decode_checkpoint(bytes(body) + zlib.crc32(body).to_bytes(4, "little"))


@pytest.mark.parametrize("layout", ["0 20:2", "5 20:1", "0 -4:1 -5:4", "", None])
def test_a_layout_that_is_not_a_permutation_of_the_tensor_is_refused(tmp_path, layout):
    checkpoint = decode_checkpoint(dump_checkpoint(prepare_tiny_session(), tmp_path))
    checkpoint.manifest["layouts"][next(iter(checkpoint.manifest["layouts"]))] = layout
    with pytest.raises(micro.MicroError, match="layouts are unusable"):
        load_bytes(prepare_tiny_session(), encode_checkpoint(checkpoint), tmp_path)


def test_a_partial_batch_and_diverged_weights_never_replace_a_checkpoint(tmp_path):
    session = prepare_tiny_session()
    good = dump_checkpoint(session, tmp_path)
    session.handler.feed(*generate_rows(session, 1))
    with pytest.raises(micro.MicroError, match="samples pending"):
        dump_checkpoint(session, tmp_path)
    session.handler.reset()
    session.storage.weights(session.program.parameters[0])[0, 0] = np.inf
    with pytest.raises(micro.MicroError, match="not finite"):
        dump_checkpoint(session, tmp_path)
    assert (tmp_path / "host.ckpt").read_bytes() == good


def test_a_stored_label_out_of_range_reaches_no_other_memory(tmp_path):
    recorded = prepare_tiny_session(store=2)
    recorded.remember(*generate_rows(recorded, 2))
    checkpoint, results = decode_checkpoint(dump_checkpoint(recorded, tmp_path)), []
    for labels in ([0, 2], [-1e9, 1e9]):
        session, sections = (
            prepare_tiny_session(store=2),
            {**checkpoint.sections, compute_tag("store 1"): np.float32(labels).tobytes()},
        )
        load_bytes(session, encode_checkpoint(replace(checkpoint, sections=sections)), tmp_path)
        session.replay(2)
        results.append(session.storage.weights(session.program.parameters[0]))
    assert np.array_equal(*results)
