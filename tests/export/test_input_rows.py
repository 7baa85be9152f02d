"""`input_rows` on the devices: pushing rows gives the checkpoint that whole samples give on the host."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support.checks import prepare_session
from support.devices import STATUS, CTrainer, MicroPythonBoard, dump_checkpoint, generate_rows
from support.quantizer import quantize_model
from support.streaming import HEAD_ONLY, build_image_model, build_sequence_model

import micro
from micro.formats.model_writer import write_model
from micro.kernels.interpreter import Routine

INFO = replace(HEAD_ONLY, batch_size=2, store=2)
CASES = {
    "float image": lambda: (build_image_model().model, INFO),
    "int8 image": lambda: (quantize_model(build_image_model()), INFO),
    "float16 sequence": lambda: (build_sequence_model().model, replace(INFO, precision="mixed_float16")),
    "int8 sequence": lambda: (quantize_model(build_sequence_model()), INFO),
    "integer training": lambda: (quantize_model(build_image_model()), replace(INFO, precision="int8")),
    "no frozen prefix": lambda: (build_image_model().model, replace(INFO, train_last=None)),
}
INPUT_ROWS = 4  # divides neither model's row count


def train_on_host(model, info, directory):
    """Returns the samples, the targets, and the results of the calls that each device makes too."""
    host = prepare_session(model, info)
    x, y = generate_rows(host, 5)
    host.handler.feed(x[:3], y[:3])
    host.handler.run_routine(Routine.STORE_SAMPLE, x[3:4], y[3:4])
    host.handler.run_routine(Routine.REPLAY)
    sample = x[4:].reshape(1, *host.input_shapes[0])
    return x, y, dump_checkpoint(host, directory), host.predict(sample)[0], host.evaluate(sample, y[4:]).loss


def push_sample(device, rows):
    return {device.push_rows(first, rows[first:]) for first in range(0, len(rows), INPUT_ROWS)}


@pytest.mark.parametrize("case", CASES)
def test_c_gives_the_results_of_whole_samples(case, tmp_path):
    model, info = CASES[case]()
    x, y, checkpoint, expected_output, expected_loss = train_on_host(model, info, tmp_path)
    session = prepare_session(model, info, input_rows=INPUT_ROWS)
    device, images = CTrainer(session, tmp_path), x.reshape(len(x), session.input_shapes[0][0], -1)
    output, statuses = np.zeros(2, np.float32), {device.self_test(), device.feed(x[0], y[0])}
    for index, function in enumerate([device.feed_pushed] * 2 + [device.remember_pushed], 1):
        statuses |= push_sample(device, images[index]) | {function(y[index])}
    statuses |= {device.replay()} | push_sample(device, images[4]) | {device.predict_pushed(output)}
    assert device.dump_checkpoint()[20:-4] == checkpoint[20:-4]
    statuses |= push_sample(device, images[4]) | {device.evaluate_pushed(y[4])}
    assert statuses == {STATUS["OK"]}
    assert np.array_equal(output, expected_output) and device.score() == expected_loss


def test_c_reports_calls_out_of_order_and_takes_int8(tmp_path):
    session = prepare_session(quantize_model(build_image_model()), INFO, input_rows=INPUT_ROWS)
    device, output = CTrainer(session, tmp_path), np.zeros(2, np.float32)
    image = np.random.default_rng(0).integers(-128, 128, (33, 6, 3), np.int8)
    ok, out_of_order, incomplete = (STATUS[name] for name in ("OK", "ROWS_OUT_OF_ORDER", "INCOMPLETE_SAMPLE"))

    session.handler.run_routine(Routine.PREDICT, image.reshape(1, -1), expected := np.zeros((1, 2), np.float32))

    def push(*first_rows):
        return [device.push_rows_int8(first_row, image[first_row % 33 :]) for first_row in first_rows]

    assert [device.predict_pushed(output), *push(4, -1, 33)] == [incomplete, *[out_of_order] * 3]
    assert push(0, 4, 12, 8) == [ok, ok, out_of_order, out_of_order]  # A dropped block discards the sample.
    assert [*push(0, 4), device.feed_pushed(output), *push(8)] == [ok, ok, incomplete, out_of_order]
    assert [*push(0), device.flush(), *push(4)] == [ok, ok, out_of_order]
    not_finite = np.full((INPUT_ROWS, 6, 3), np.nan, np.float32)
    assert [*push(0), device.push_rows(4, not_finite), *push(8)] == [ok, STATUS["BAD_SAMPLE"], out_of_order]
    assert device.pending() == 0
    assert {*push(0, 4), *push(*range(0, 33, 4)), device.predict_pushed(output)} == {ok}
    assert np.array_equal(output, expected[0])
    assert device.predict_pushed(output) == incomplete
    assert device.predict_int8(image, whole := np.zeros(2, np.float32)) == ok and np.array_equal(whole, output)


@pytest.mark.parametrize(("case", "native"), [("int8 image", True), ("float16 sequence", True), ("int8 image", False)])
def test_micropython_gives_the_results_of_whole_samples(case, native, tmp_path):
    model, info = CASES[case]()
    x, y, checkpoint, expected_output, _ = train_on_host(model, info, tmp_path)
    board = MicroPythonBoard(prepare_session(model, info, input_rows=INPUT_ROWS), tmp_path, x, y, native)
    *lines, output = board.run_script("""
        def split_sample(x):
            size = model.ROW_SIZE
            starts = range(0, model.ROW_COUNT, model.INPUT_ROWS)
            return [(row, x[row * size : (row + model.INPUT_ROWS) * size]) for row in starts]

        def push_sample(x):
            return sum(trainer.push_rows(*block) for block in split_sample(x))

        output, blocks = array("f", [0, 0]), split_sample(xs[1])
        print(trainer.self_test(), trainer.feed(xs[0], ys[0]))
        print(trainer.push_rows(*blocks[1]) == model.ROWS_OUT_OF_ORDER, trainer.feed_pushed(ys[1]))
        print(raised(trainer.push_rows, 0, array("f", [0])), raised(trainer.push_rows, -1, blocks[0][1]))
        first_row = status = None  # A new global would allocate.
        if model.NATIVE:
            micropython.heap_lock()
        for first_row, rows in blocks:
            trainer.push_rows(first_row, rows)
        status = trainer.feed_pushed(ys[1])
        if model.NATIVE:
            micropython.heap_unlock()
        print(status, push_sample(xs[2]), trainer.feed_pushed(ys[2]))
        print(push_sample(xs[3]), trainer.remember_pushed(ys[3]), trainer.replay())
        trainer.save("board.ckpt")
        print(push_sample(xs[4]), trainer.evaluate_pushed(ys[4]), push_sample(xs[4]), trainer.predict_pushed(output))
        print(list(output))
    """)
    assert lines[:2] == ["0 0", f"True {STATUS['INCOMPLETE_SAMPLE']}"]
    assert "ValueError: rows must have" in lines[2] and "ValueError: first_row must be from 0" in lines[2]
    assert lines[3:] == ["0 0 0", "0 0 0", "0 0 0 0"]
    example = board.run_script("del trainer\nimport model_example")
    assert example[1] == "self-test passed" and len(example) == 6
    assert json.loads(output) == pytest.approx(expected_output, abs=1e-5)
    assert not native or board.read_file("board.ckpt")[20:-4] == checkpoint[20:-4]


def test_emulation_pushes_rows_on_a_core_with_no_divide_instruction(tmp_path):
    builder = build_image_model()
    write_model(quantize_model(builder), tmp_path / "model.tflite")
    generator = np.random.default_rng(0)
    np.savez(tmp_path / "data.npz", x=generator.normal(size=(4, 33, 6, 3)), y=generator.normal(size=(4, 2)))
    settings = {"loss": "mse", "train_last": 1, "batch_size": 1, "input_rows": 1, "arch": "armv6m", "steps": 2}
    assert micro.emulate_training(tmp_path / "model.tflite", tmp_path / "data.npz", **settings)["matches_host"]
