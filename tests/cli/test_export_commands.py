import importlib.util
import shutil

import numpy as np
import pytest
from support.command import run_command, run_failing_command, run_json_command
from support.corpus import MODELS_DIRECTORY
from support.devices import STATUS, CTrainer, MockFlash, dump_checkpoint, generate_rows, prepare_device_session

import micro
from micro.examples import CNN_FASHION, DIGITS, MLP_DIGITS
from micro.export.emulator import EmulatedTrainer
from micro.export.folder import GENERATED_MARKER


def test_a_board_chooses_the_architecture_and_the_heap_is_counted(tmp_path):
    status, out, _ = run_command(
        "export", CNN_FASHION, "--to", "micropython", "--board", "pico", "--train-last", 1, "-o", tmp_path
    )
    native, plan = (
        (tmp_path / "cnn_fashion/native.mpy").read_bytes(),
        prepare_device_session("cnn_fashion", train_last=1).plan,
    )
    assert (status, native[2] >> 2) == (0, 4)
    sizes = [int(line.split()[0].replace(",", "")) for line in out.splitlines()[1:6]]
    assert sizes == [plan.arena_bytes, len(native), plan.constant_bytes, plan.table_bytes, sum(sizes[:4])]


def test_export_counts_the_self_tests_sample_and_reports_the_end_of_the_schedule(tmp_path):
    command = ("export", CNN_FASHION, "--to", "c", "--decay-steps", 90, "--warmup-steps", 10, "-o", tmp_path)
    _, out, err = run_command(*command)
    assert f"{4 * (28 * 28 + 1):,} for the self-test" in out
    assert "The schedule ends after 100 steps" in err
    assert "schedule ends" not in run_command(*command, "--decay-to", 0.1).stderr


def test_an_esp32_gets_plain_kernels_and_a_directory_to_build(tmp_path):
    status, _, err = run_command("export", MLP_DIGITS, "--to", "micropython", "--board", "esp32", "-o", tmp_path)
    assert status == 0
    assert f"run make in {tmp_path}/mlp_digits_native" in err
    assert {path.name for path in (tmp_path / "mlp_digits_native").iterdir()} == {"Makefile", "native.c"}


def test_exporting_again_keeps_the_users_own_files(tmp_path):
    command = ("export", MLP_DIGITS, "--to", "c", "--name", "digits", "-o", tmp_path)
    assert run_command(*command).status == 0
    (tmp_path / "digits_example.c").write_text("edited")
    assert run_command(*command, "--batch-size", 3).status == 0
    assert "DIGITS_BATCH_SIZE 3" in (tmp_path / "digits.h").read_text()
    (tmp_path / "digits.c").write_text("user content")
    status, _, err = run_command(*command)
    assert (status, "digits.c is not from an export" in err) == (1, True)
    assert [(tmp_path / name).read_text() for name in ("digits.c", "digits_example.c")] == ["user content", "edited"]
    assert "DIGITS_BATCH_SIZE 3" in (tmp_path / "digits.h").read_text()


@pytest.mark.parametrize("user_file", ["net/model.py", "net/checkpoint.py", "net/data.bin", "net_native/Makefile"])
def test_a_package_does_not_replace_the_files_of_a_directory_with_its_name(tmp_path, user_file):
    command = ("export", MLP_DIGITS, "--to", "micropython", "--name", "net", "-o", tmp_path)
    (tmp_path / user_file).parent.mkdir()
    (tmp_path / user_file).write_text("user content")
    assert "is not from an export" in run_failing_command(*command)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["user content"]
    (tmp_path / user_file).unlink()
    assert run_command(*command).status == run_command(*command, "--batch-size", 3).status == 0
    assert all(GENERATED_MARKER in path.read_text() for path in tmp_path.glob("*/*") if path.name != "data.bin")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--to rust", "choose from c, micropython"),
        ("--to c --arch armv6m", "--arch requires --to micropython"),
        ("--to micropython --arch avr", "unknown architecture"),
        ("--to c --ram 1k", "1,024"),
    ],
)
def test_a_refused_export_writes_nothing(tmp_path, flags, message):
    status, _, err = run_command("export", MLP_DIGITS, *flags.split(), "-o", tmp_path / "out")
    assert (status, message in err, (tmp_path / "out").exists()) == (1, True, False)


@pytest.mark.parametrize("stem", ["float", "features", "range", "esp32"])
def test_a_file_name_does_not_shadow_a_header_a_function_or_a_firmware_module(tmp_path, stem):
    model = shutil.copy(MLP_DIGITS, tmp_path / f"{stem}.tflite")
    assert f"Wrote model_{stem}.h" in run_command("export", model, "--to", "c", "-o", tmp_path).stdout


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "ziglang" else find_spec(name))
    assert (
        ".[native]" in run_command("export", MLP_DIGITS, "--to", "micropython", "--arch", "x64", "-o", tmp_path).stderr
    )
    assert ".[emulate]" in run_command("emulate", MLP_DIGITS, DIGITS).stderr


def test_apply_needs_only_the_model_and_a_dump_of_the_slot(tmp_path):
    session = prepare_device_session("fresh_zero_bias", "sgd", 3, train_last=2, store=2)
    trainer, (x, y) = CTrainer(session, tmp_path), generate_rows(session, 9)
    flash, output = MockFlash(1 << 16), np.empty(session.output_shapes[0], np.float32)
    trainer.train(x, y)
    trainer.save(flash)
    trainer.predict(x[0], output)
    (tmp_path / "slot.bin").write_bytes(flash.slots[0])
    status, out, _ = run_command(
        "apply", MODELS_DIRECTORY / "fresh_zero_bias.tflite", tmp_path / "slot.bin", "-o", tmp_path / "t.tflite"
    )
    assert (status, "after 3 steps" in out) == (0, True)
    assert np.array_equal(micro.Session(tmp_path / "t.tflite").predict(x[:1])[0], output)


def test_apply_refuses_what_is_not_this_models_checkpoint(tmp_path):
    dump_checkpoint(prepare_device_session("logits_head"), tmp_path)
    for checkpoint, message in {tmp_path / "host.ckpt": "another model", DIGITS: "not a microtrain"}.items():
        status, _, err = run_command("apply", MLP_DIGITS, checkpoint, "-o", tmp_path / "t.tflite")
        assert (status, message in err, (tmp_path / "t.tflite").exists()) == (1, True, False)


@pytest.mark.parametrize("flags", ["--optimizer sgd --batch-size 1", "--optimizer adam --batch-size 8"])
def test_digits_stay_within_their_instructions_code_and_stack(flags):
    result = run_json_command("emulate", MLP_DIGITS, DIGITS, *flags.split(), "--steps", 3)
    assert result["matches_host"] is True
    assert 2 * 6112 < result["instructions_per_sample"] <= 25_000  # 6,112 multiply-adds, and their loads
    assert result["code_bytes"] < 12 * 1024
    assert result["stack_bytes"] < 512


def test_emulate_labels_its_estimate_and_reports_a_difference(monkeypatch):
    feed = EmulatedTrainer.feed
    monkeypatch.setattr(EmulatedTrainer, "feed", lambda trainer, x, y: feed(trainer, np.nextafter(x, np.float32(2)), y))
    status, out, _ = run_command("emulate", MLP_DIGITS, DIGITS, "--board", "pico", "--batch-size", 1, "--steps", 2)
    assert (status, "an estimate, at 125 MHz" in out, "DIFFERS" in out) == (1, True, True)
    assert "cannot be emulated" in run_command("emulate", MLP_DIGITS, DIGITS, "--board", "esp32").stderr


def test_a_checkpoint_from_fit_resumes_in_c(tmp_path):
    path = tmp_path / "run.ckpt"
    run_json_command("fit", MLP_DIGITS, DIGITS, "--checkpoint", path)
    session = prepare_device_session("mlp_digits")
    trainer = CTrainer(session, tmp_path)
    session.load_checkpoint(path)
    written, resaved = path.read_bytes(), dump_checkpoint(session, tmp_path)
    assert len(resaved) <= trainer.slot_bytes
    assert trainer.load(MockFlash(len(written), written)) == STATUS["OK"]
    assert trainer.dump_checkpoint() == resaved
