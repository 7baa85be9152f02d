"""`update_scheme=auto`, and update schemes through the commands and on devices."""

import numpy as np
import pytest
from support.checks import get_constants, prepare_session
from support.command import run_command, run_failing_command, run_json_command
from support.corpus import SPARSE, get_model_path
from support.devices import CTrainer, MicroPythonBoard, dump_checkpoint, generate_rows
from support.model_builder import ModelBuilder

import micro
from micro import MicroError, OptimizerInfo, TrainingInfo, examples
from micro.formats.model_reader import read_model
from micro.formats.update_scheme import read_update_scheme

FIT = ("fit", examples.MLP_DIGITS, examples.DIGITS)
AUTO = ("--update-scheme", "auto", "--ram", "20k")


def load_digits():
    data = np.load(examples.DIGITS)
    return np.float32(data["x_train"] / data["x_train"].max()), data["y_train"]


def select_scheme(model, x, y, ram=None, board=None, **settings):
    session = micro.Session(model)
    session.set_train_info(TrainingInfo(**{"batch_size": 1, "loss": SPARSE} | settings))
    scheme = session.select_update_scheme(x, y, ram, board=board)
    session.prepare(ram, board=board)
    assert session.program.info.update_scheme == scheme
    return scheme, session.plan


@pytest.mark.parametrize("settings", [{}, {"precision": "mixed_float16", "batch_size": 8, "store": 10}])
def test_more_memory_trains_more(settings):
    counts = []
    for budget in (12_000, 20_000, 30_000, 100_000):
        scheme, plan = select_scheme(examples.MLP_DIGITS, *load_digits(), budget, **settings)
        assert plan.arena_bytes <= budget
        assert scheme[plan.layers[-1].name] == 1
        counts.append(sum(layer.trainable for layer in plan.layers))
    assert counts == sorted(set(counts))
    assert not any(layer.frozen for layer in plan.layers)


def test_selection_respects_a_board_and_frozen_layers():
    scheme, plan = select_scheme(examples.MLP_DIGITS, *load_digits(), board="ram=24k,flash=512k")
    assert 0 < plan.layers[0].trainable < 64 * 32
    scheme, plan = select_scheme(examples.MLP_DIGITS, *load_digits(), 30_000, freeze=(0,))
    assert plan.layers[0].name not in scheme


@pytest.mark.parametrize("informative", [0, 1])
def test_selection_follows_the_data(informative):
    """Two equal branches compete for memory. The input of one is large but constant, which a bias can learn."""
    builder = ModelBuilder()
    branches = [builder.add_dense(builder.add_input(32), 32) for _ in range(2)]
    logits = builder.add_dense(builder.add_op("ADD", *branches), 2)
    model = builder.build_model(builder.add_op("SOFTMAX", logits, beta=1.0)).model
    varying = np.random.default_rng(0).normal(size=(200, 32)).astype(np.float32)
    x = [np.full_like(varying, 3), varying][:: 1 if informative else -1]
    named = dict(zip(micro.Session(model).input_ports.names, x))
    _, plan = select_scheme(model, named, varying[:, 0] > 0, 6_000, optimizer=OptimizerInfo("sgd"))
    assert plan.layers[informative].trainable >= 32 * 24
    assert plan.layers[1 - informative].trainable <= 32 * 8  # only what is left over


def test_selection_needs_a_budget_and_says_when_nothing_fits():
    for ram in (None, "min"):
        with pytest.raises(MicroError, match="give `ram` a size"):
            select_scheme(examples.MLP_DIGITS, *load_digits(), ram)
    with pytest.raises(micro.NoRoom, match="at least"):
        select_scheme(examples.MLP_DIGITS, *load_digits(), 200)


def test_auto_is_deterministic_saved_and_exported(tmp_path):
    paths = [tmp_path / name for name in ("first.tflite", "second.tflite")]
    first, _ = (run_json_command(*FIT, *AUTO, "--epochs", 8, "-o", path) for path in paths)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert first["arena_bytes"] <= 20 * 1024
    assert first["test_accuracy"] > 0.8
    for flags in (AUTO, AUTO[2:]):
        plan = run_json_command("plan", paths[0], *flags)
        assert plan["arena_bytes"] == first["arena_bytes"]
    assert f"{plan['layers'][0]['trained_channels']} channels train" in run_command("plan", paths[0]).stdout
    assert micro.export_c(paths[0], tmp_path / "c", ram="20k").program.arena_bytes == first["arena_bytes"]
    whole = run_json_command("plan", examples.MLP_DIGITS)["parameter_bytes"]
    assert run_json_command("plan", paths[0], "--train-all")["parameter_bytes"] == whole


@pytest.mark.parametrize("command", [("plan",), ("export", "--to", "c", "-o", "unused")])
def test_auto_is_refused_without_data(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "--update-scheme auto needs data" in run_failing_command(*command, examples.MLP_DIGITS, *AUTO)


def test_resumed_run_keeps_its_scheme_under_another_budget(tmp_path):
    checkpoint, paths = ("--checkpoint", tmp_path / "run.ckpt"), [tmp_path / f"{name}.tflite" for name in "abc"]
    run_json_command(*FIT, *AUTO, "--epochs", 3, "-o", paths[0])
    run_json_command(*FIT, *AUTO, "--epochs", 1, *checkpoint)
    run_json_command(*FIT, *AUTO[:3], "100k", "--epochs", 3, *checkpoint, "--resume", "-o", paths[1])
    micro.apply_checkpoint(examples.MLP_DIGITS, checkpoint[1], paths[2])
    assert paths[0].read_bytes() == paths[1].read_bytes() == paths[2].read_bytes()


def test_apply_does_not_impose_the_scheme_of_the_model(tmp_path):
    start, checkpoint = tmp_path / "start.tflite", tmp_path / "run.ckpt"
    prepare_session(examples.MLP_DIGITS, TrainingInfo(8, SPARSE, update_scheme={0: 0.5}), None).save(start)
    run_json_command(
        "fit", start, examples.DIGITS, "--train-all", "--checkpoint", checkpoint, "-o", tmp_path / "a.tflite"
    )
    micro.apply_checkpoint(start, checkpoint, tmp_path / "b.tflite")
    assert (tmp_path / "a.tflite").read_bytes() == (tmp_path / "b.tflite").read_bytes()
    assert read_update_scheme(read_model(tmp_path / "b.tflite")) is None


@pytest.mark.parametrize("content", ["", "[1]", '{"0": 2}', '{"0": 1, "0": "bias"}', "[" * 100_000, "\xff"], ids=len)
def test_bad_scheme_file_is_refused(content, tmp_path):
    (path := tmp_path / "scheme.json").write_bytes(content.encode("latin-1"))
    assert "is not a valid update scheme" in run_failing_command("plan", examples.MLP_DIGITS, "--update-scheme", path)


@pytest.mark.parametrize(("model", "precision"), [("cnn_fashion", "float32"), ("cnn_fashion_int8", "mixed_float16")])
def test_devices_match_the_host_and_their_checkpoint_applies(model, precision, tmp_path):
    scheme = {0: "bias", 1: 0.4, 2: 0.25}
    session = prepare_session(
        get_model_path(model), TrainingInfo(2, SPARSE, update_scheme=scheme, precision=precision), None
    )
    x, y = generate_rows(session, 8)
    trainer, board = CTrainer(session, tmp_path), MicroPythonBoard(session, tmp_path, x, y)
    trainer.train(x, y)
    board.run_script("""
        for x, y in zip(xs, ys):
            trainer.feed(x, y)
        trainer.save("board.ckpt")
    """)
    session.handler.feed(x, y)
    assert session.storage.step
    assert trainer.dump_checkpoint() == board.read_file("board.ckpt") == dump_checkpoint(session, tmp_path)
    micro.apply_checkpoint(get_model_path(model), tmp_path / "board.ckpt", tmp_path / "applied.tflite")
    applied = read_model(tmp_path / "applied.tflite")
    np.testing.assert_equal(get_constants(applied), get_constants(session.trained_model()))
    assert read_update_scheme(applied) == scheme


def test_auto_trains_a_float_model_in_integers_and_resumes(tmp_path):
    flags = ("--precision", "int8", "--optimizer", "sgd", "--lr", 0.02, "--batch-size", 1, *AUTO[:3], "4k")
    checkpoint, paths = ("--checkpoint", tmp_path / "run.ckpt"), [tmp_path / f"{name}.tflite" for name in "ab"]
    result = run_json_command(*FIT, *flags, "--epochs", 3, "-o", paths[0])
    run_json_command(*FIT, *flags, "--epochs", 1, *checkpoint)
    run_json_command(*FIT, *flags, "--epochs", 3, *checkpoint, "--resume", "-o", paths[1])
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert result["test_accuracy"] > 0.8
    plan = run_json_command("plan", paths[0], *flags)
    assert plan["arena_bytes"] <= 4096
    first = next(layer for layer in plan["layers"] if layer["position"] == 0)
    assert first["frozen_parameters"] == (64 - first["trained_channels"]) * 32 < 64 * 32
    whole = run_json_command("fit", paths[0], examples.DIGITS, *flags[:-4], "--train-all")
    assert whole["arena_bytes"] > 2 * 64 * 32 + 2 * 32 * 16
