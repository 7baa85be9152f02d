import os
import shutil

import numpy as np
import pytest
from support.devices import (
    MicroPythonBoard,
    dump_checkpoint,
    generate_rows,
    prepare_device_session,
    prepare_tiny_session,
)
from support.programs import require_program, run_program

import micro
from micro.export.folder import export_micropython


@pytest.fixture
def host():
    return prepare_tiny_session(store=5)


@pytest.fixture(params=["native", "plain"])
def board(request, host, tmp_path):
    return MicroPythonBoard(host, tmp_path, *generate_rows(host, 6), native=request.param == "native")


@pytest.fixture
def native(host, tmp_path):
    return MicroPythonBoard(host, tmp_path, *generate_rows(host, 6))


def get_weights(session):
    return np.concatenate([session.storage.weights(parameter).ravel() for parameter in session.program.parameters])


def test_the_example_passes_its_self_test(board):
    lines = run_program(board.interpreter, "model_example.py", cwd=board.directory).splitlines()
    assert lines[1] == "self-test passed"
    assert (board.directory / "model_example.ckpt").exists()


@pytest.mark.parametrize(
    ("model", "settings", "tolerance"),
    [
        ("fresh_zero_bias", {}, 1e-6),
        ("gru_seq", {"ram": "min"}, 1e-6),
        ("two_inputs", {"optimizer": "adam"}, 1e-5),
        ("mlp_digits", {"precision": "mixed_float16"}, 1e-4),
    ],
)
def test_plain_kernels_agree_with_the_host_to_rounding(tmp_path, model, settings, tolerance):
    host, copy = (prepare_device_session(model, **{"optimizer": "sgd", "batch_size": 2, **settings}) for _ in range(2))
    x, y = generate_rows(host, 4)
    MicroPythonBoard(host, tmp_path, x, y, native=False).run_script("""
        for x, y in zip(xs, ys):
            trainer.feed(x, y)
        trainer.save("board.ckpt")
    """)
    host.handler.feed(x, y)
    assert np.abs(get_weights(copy) - get_weights(host)).max() > 10 * tolerance
    copy.load_checkpoint(tmp_path / "board.ckpt")
    np.testing.assert_allclose(get_weights(copy), get_weights(host), rtol=0, atol=tolerance)


def test_invalid_arguments_raise_and_change_nothing(board):
    assert board.run_script("""
        trainer.feed(xs[0], 1)
        before = bytes(trainer.arena)
        for sample in (xs[0][:3], array("i", range(4)), array("d", range(4)), bytes(16), [0.0] * 4, None):
            print(raised(trainer.feed, sample, 0))
        for label in (3, -1, float("nan"), array("f", [0, 1]), array("i", [0]), [0]):
            print(raised(trainer.feed, xs[0], label))
        print(raised(trainer.predict, xs[0], array("f", [0, 0])))
        print(raised(trainer.set_learning_rate, 1e-60))
        print(raised(trainer.save, "board.ckpt"))
        print(raised(model.Trainer, bytearray(10)).replace(str(model.ARENA_BYTES), "N"))
        print(raised(model.Trainer, memoryview(bytearray(model.ARENA_BYTES + 1))[1:]))
        assert raised(model.Trainer, bytes(model.ARENA_BYTES)) and raised(trainer.feed, xs[0], "cat")
        assert raised(trainer.set_learning_rate, 0)
        assert bytes(trainer.arena) == before
        print(raised(trainer.feed, xs[0], 0.5), trainer.pending())
    """) == [
        "ValueError: sample must have 4 values, not 3",
        *["TypeError: sample must be an array('f')"] * 5,
        *(f"ValueError: label must be from 0 to 2, not {label}" for label in (3, -1, "nan")),
        "ValueError: target must have 1 values, not 2",
        *["TypeError: target must be an array('f')"] * 2,
        "ValueError: output must have 3 values, not 2",
        "ValueError: rate must be positive and finite",
        "ValueError: samples are pending: call flush()",
        "ValueError: arena has 10 bytes; expected N",
        "ValueError: arena must be 4-byte aligned",
        "ValueError: target is out of range 1",
    ]


def test_the_whole_interface_runs_in_the_callers_buffer_with_the_heap_locked(native, host, tmp_path):
    x, y = generate_rows(host, 6)
    host.remember(x[:5], y[:5])
    host.replay(6)
    (tmp_path / "start.ckpt").write_bytes(dump_checkpoint(host, tmp_path))
    native.run_script("""
        trainer = model.Trainer(array("i", [-1] * (model.ARENA_BYTES // 4 + 1)))
        gc.collect()
        trainer.load("start.ckpt")
        output, rate, label, view = array("f", [0] * 3), 0.125, int(ys[5][0]), memoryview(array("f", [9]) + xs[5])[1:]

        def call_interface():
            trainer.set_learning_rate(rate)
            for _ in range(8):
                assert trainer.replay() == trainer.predict(view, output) == trainer.evaluate(view, label) == model.OK
            assert trainer.remember(view, label) == trainer.status == model.STORE_FULL
            assert trainer.feed(view, label) == trainer.flush() == model.OK
            assert trainer.steps() == 8 and trainer.stored() == 5

        micropython.heap_lock()
        call_interface()
        micropython.heap_unlock()
        trainer.save("board.ckpt")
    """)
    host.learning_rate = 0.125
    host.replay(8)
    host.train_step(x[5:], y[5:])
    assert native.read_file("board.ckpt") == dump_checkpoint(host, tmp_path)


def test_the_self_test_preserves_trained_weights_and_restore_resets_them(board, host, tmp_path):
    board.run_script("""
        assert trainer.self_test() == model.OK
        for x, y in zip(xs, ys):
            trainer.feed(x, y)
            before = bytes(trainer.arena)
            assert trainer.self_test() == model.IN_USE and bytes(trainer.arena) == before
        assert trainer.feed(array("f", [0, 0, 0, float("inf")]), 0) == model.BAD_SAMPLE
        trainer.restore()
        trainer.save("board.ckpt")
    """)
    assert board.read_file("board.ckpt") == dump_checkpoint(host, tmp_path)


def test_an_incompatible_or_corrupt_checkpoint_changes_nothing(native, host, tmp_path):
    valid = dump_checkpoint(host, tmp_path)
    files = [
        dump_checkpoint(prepare_tiny_session(seed=1), tmp_path),
        dump_checkpoint(prepare_tiny_session(train_last=1), tmp_path),
    ]
    for i, content in enumerate([*files, valid[:-1], valid[:-9] + b"x" + valid[-8:], b""]):
        (tmp_path / f"{i}.ckpt").write_bytes(content)
    assert native.run_script(f"""
        trainer.feed(xs[0], ys[0])
        before = bytes(trainer.arena)
        for i in range(5):
            print(raised(trainer.load, "%d.ckpt" % i))
        assert bytes(trainer.arena) == before
        trainer.flush()
        trainer.arena[{host.program.parameters[0].offset}:][:4] = b"\\xff" * 4
        print(raised(trainer.save, "host.ckpt"))
    """) == [
        *["ValueError: checkpoint is of another model or training settings"] * 2,
        *["ValueError: not a checkpoint, or a damaged one"] * 3,
        "ValueError: weights are not finite",
    ]


def test_a_power_cut_at_any_byte_of_a_save_leaves_a_checkpoint(native):
    native.run_script("""
        import io, os
        from model import checkpoint

        class FailingFile(io.IOBase):
            def __init__(self, path, mode):
                self.file = open(path, mode)
            def __enter__(self):
                return self
            def __exit__(self, *error):
                self.file.close()
            def write(self, data):
                global budget
                self.file.write(data[:budget])
                budget -= len(data)
                if budget < 0:
                    raise OSError("power cut")

        checkpoint.open = lambda path, mode: (FailingFile if mode == "wb" else open)(path, mode)
        budget = 100
        assert raised(trainer.save, "run.ckpt") == "OSError: power cut"
        assert "ENOENT" in raised(trainer.load, "run.ckpt")  # as on any first start
        budget = model.CHECKPOINT_BYTES
        trainer.save("run.ckpt")
        for cut in range(model.CHECKPOINT_BYTES):
            trainer.feed(xs[0], ys[0])
            trainer.flush()
            budget = cut
            assert raised(trainer.save, "run.ckpt") == "OSError: power cut"
            trainer.load("run.ckpt")
            assert trainer.steps() == 0
        os.rename("run.ckpt", "run.ckpt.new")  # as FAT leaves it in the middle of a rename
        trainer.load("run.ckpt")
    """)


def test_importing_takes_little_more_than_the_arena_the_code_and_the_frozen_weights(tmp_path):
    session = prepare_device_session("cnn_fashion", train_last=1)
    board = MicroPythonBoard(session, tmp_path, *generate_rows(session, 1))
    needed = session.plan.arena_bytes + session.plan.constant_bytes  # this port maps native code outside its heap
    script = "import model; assert model.NATIVE; model.Trainer()"
    assert run_program(board.interpreter, "-X", f"heapsize={needed + 44_000}", "-c", script, cwd=tmp_path) == ""


def test_saving_works_after_a_change_of_directory(native, host, tmp_path):
    """With -c, as on a board, the package is found by a relative path."""
    (tmp_path / "card").mkdir()
    script = "import model, os; trainer = model.Trainer(); os.chdir('card'); trainer.restore(); trainer.save('a.ckpt')"
    run_program(native.interpreter, "-c", script, cwd=tmp_path)
    assert native.read_file("card/a.ckpt") == dump_checkpoint(host, tmp_path)


def test_files_left_by_another_export_are_detected(native, tmp_path):
    export_micropython(prepare_tiny_session(optimizer=micro.OptimizerInfo("sgd")), tmp_path / "other", arch="armv6m")
    export_micropython(prepare_device_session("regress_tanh"), tmp_path / "third", arch="x64")
    for other, reason in {"other": "incompatible .mpy arch", "third": "it is from another export"}.items():
        shutil.copy(tmp_path / other / "model/native.mpy", tmp_path / "model")
        warning, result = native.run_script("print(model.NATIVE, trainer.self_test())")
        assert (warning.split(": ")[-1], result) == (reason, "False 0")
    shutil.copy(tmp_path / "third/model/data.bin", tmp_path / "model")
    with pytest.raises(AssertionError, match=r"data\.bin is from another export"):
        native.run_script("")


def test_an_unknown_architecture_is_rejected(host, tmp_path):
    with pytest.raises(micro.MicroError, match=r"unknown architecture 'avr'.*armv6m"):
        export_micropython(host, tmp_path, arch="avr")


@pytest.mark.skipif("MPY_DIR" not in os.environ, reason="MPY_DIR does not name a checkout of MicroPython")
def test_micropythons_own_build_accepts_the_xtensa_directory(host, tmp_path):
    """Built for x64 instead, so that it can run."""
    x, y = generate_rows(host, 6)
    board = MicroPythonBoard(host, tmp_path, x, y, native=False)
    run_program(require_program("make"), "ARCH=x64", cwd=tmp_path / "model_native")
    shutil.copy(tmp_path / "model_native/native.mpy", tmp_path / "model")
    assert board.run_script("print(model.NATIVE, trainer.self_test())") == ["True 0"]
