"""`precision="int8"` against the float reference and LiteRT."""

from dataclasses import replace

import numpy as np
import pytest
from support.checks import find_changed_constants, prepare_session
from support.command import run_command
from support.devices import dump_checkpoint
from support.executors import PythonExecutor
from support.graphs import OPTIMIZERS
from support.integer_graphs import compute_reference_gradients, generate_integer_problem, get_master_weights
from support.litert import run_litert
from support.model_builder import RELU, ModelBuilder
from support.quantizer import generate_inputs, quantize_model
from support.reference import Reference

import micro
import micro.examples
from micro import LossInfo, MicroError, OptimizerInfo, Schedule, TrainingInfo
from micro.formats.model_reader import read_model
from micro.graph.layers import Dense
from micro.graph.quantization import QuantizationParams
from micro.graph.requantization import LAYERS
from micro.kernels.interpreter import Routine
from micro.kernels.state import StateIndex

CLASSIFIER = TrainingInfo(1, LossInfo("sparse_categorical_crossentropy"), OptimizerInfo("sgd", 0.02), precision="int8")


def select_scheme(model):
    """Cycles through a fraction, a bias, a whole layer and a frozen one, from the last layer backward."""
    count = sum(operator.code in LAYERS for operator in model.main.operators)
    return {count - 1 - index: (0.5, 0.4, "bias", 1)[index % 5] for index in range(count) if index % 5 < 4}


@pytest.mark.parametrize("seed", range(40))
def test_gradients_match_the_float_reference(seed):
    problem = generate_integer_problem(seed, batch_size=(1, 1, 3)[seed % 3])
    model, info = quantize_model(problem.builder, per_channel=seed % 7 > 0), problem.info
    x, (target,) = 0.8 * problem.builder.probe[problem.model.main.inputs[0]], problem.generate_batch(seed, 1)[1]
    loss, gradients = compute_reference_gradients(model, info.loss, x, target)
    rate = 0.05 / max(np.abs(gradient).max() for gradient in gradients.values())
    scheme = select_scheme(model) if seed % 2 else None
    session = prepare_session(model, replace(info, optimizer=OptimizerInfo("sgd", rate), update_scheme=scheme))
    before = get_master_weights(session)
    assert session.train_step(x, target) == pytest.approx(loss, rel=0.02)
    after, tensors, checked_count = get_master_weights(session), {t.name: t for t in model.main.tensors}, 0
    for name, tensor in ((name, tensors[name]) for name in before):
        unit = tensor.quantization.dequantize(np.ones(tensor.shape))
        expected, actual = -rate * gradients[name] / unit, (after[name] - before[name]) / unit
        is_checked = (np.abs(tensor.data + expected) < 126) | (tensor.dtype == "int32")  # The others saturate.
        is_checked &= (actual != 0) | (scheme is None)
        error, size, unit_size = (np.linalg.norm((v * unit)[is_checked]) for v in (actual - expected, expected, 1))
        is_bias = tensor.dtype == "int32"  # Its terms mostly cancel, and their rounding errors do not.
        assert error <= (0.15 * size + 2 * unit_size if is_bias else 0.1 * size + unit_size / 128), name
        checked_count += size > 0
    assert checked_count >= 2


@pytest.mark.parametrize("seed", range(20))
def test_the_saved_file_predicts_what_training_saw_under_any_budget(seed, tmp_path):
    optimizer = replace(OPTIMIZERS[seed % 4], learning_rate=0.05)
    problem = generate_integer_problem(
        seed, optimizer=optimizer, batch_size=1 + seed % 3, master_weight_bits=8 << seed % 2
    )
    is_float = seed % 5 == 2
    model = problem.model if is_float else quantize_model(problem.builder, per_channel=seed % 7 > 0)
    info = replace(problem.info, update_scheme=select_scheme(model) if seed % 3 == 1 else None)
    (x,), (y,) = problem.generate_batch(seed, 24)
    sessions = [prepare_session(model, info, ram=ram) for ram in (None, "min")]
    for session in sessions:
        session.fit(x, y)
    assert dump_checkpoint(sessions[0], tmp_path) == dump_checkpoint(sessions[1], tmp_path)
    session.save(tmp_path / "trained.tflite", force=True)
    saved, inputs = read_model(tmp_path / "trained.tflite"), [x] if is_float else generate_inputs(model, 8)
    assert find_changed_constants(session.program.model, saved)
    assert all(op.inputs[1].dtype == "int8" for op in saved.main.operators if op.code in LAYERS)
    np.testing.assert_array_equal(session.predict(inputs[0]), run_litert(tmp_path / "trained.tflite", inputs)[0])


@pytest.mark.parametrize("seed", range(6))
def test_kernels_keep_their_contracts_on_a_poisoned_arena(seed):
    problem = generate_integer_problem(seed, optimizer=OPTIMIZERS[seed % 4], batch_size=1 + seed % 2)
    info = replace(problem.info, update_scheme=select_scheme(problem.model) if seed > 3 else None)
    session = prepare_session(problem.model, info, ram="min")
    executor, (inputs, targets) = PythonExecutor(session.program), problem.generate_batch()
    assert executor.train_step(inputs, targets) == session.train_step(inputs[0], targets[0])
    for offset, size in session.program.regions.values():
        np.testing.assert_array_equal(executor.arena[offset:][:size], session.storage.arena[offset:][:size])
    np.testing.assert_array_equal(executor.predict(inputs), session.predict(inputs[0])[0])


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: f"{optimizer.name}-{optimizer.momentum}")
def test_optimizers_follow_the_float_reference(optimizer, batch_size):
    builder, random = ModelBuilder(), np.random.default_rng(0)
    model = builder.build_model(builder.add_dense(builder.add_input(20), 6)).model
    info = TrainingInfo(batch_size, LossInfo("mse"), optimizer, precision="int8")
    x, y = (random.normal(1, size=(40, batch_size, size)).astype(np.float32) for size in (20, 6))
    session = micro.Session(model, biases="stored")
    session.set_train_info(info)
    session.calibrate(x.reshape(-1, 20))
    session.prepare()
    reference, before = Reference(model, info), get_master_weights(session)
    for batch, targets in zip(x, y):
        assert session.train_step(batch, targets) == pytest.approx(reference.train_step([batch], [targets]), 0.1, 0.05)
    for tensor, weights in reference.weights.items():
        actual, expected = get_master_weights(session)[tensor.name] - before[tensor.name], weights - tensor.data
        assert np.linalg.norm(actual - expected) <= 0.06 * np.linalg.norm(expected)


@pytest.mark.parametrize("schedule", [Schedule(9, 0.1, 3), Schedule(12, shape="linear")])
def test_schedules_match_float_training(schedule):
    model, rates = micro.sequential((3,), [Dense(2, "softmax")]), []
    for precision in ("float32", "int8"):
        info = replace(CLASSIFIER, optimizer=OptimizerInfo("sgd", 0.1, schedule=schedule), precision=precision)
        session = prepare_session(model, info)
        for _ in range(12):
            session.train_step(np.ones((1, 3)), [0])
            rates.append(session.storage.state[StateIndex.SCHEDULED_RATE])
    np.testing.assert_allclose(rates[12:], rates[:12], rtol=1e-3)


@pytest.mark.parametrize("master_weight_bits", [16, 8])
def test_a_fresh_float_model_learns_digits_and_its_scales_grow(master_weight_bits):
    data = np.load(micro.examples.DIGITS)
    model = micro.sequential((64,), [Dense(32, "relu"), Dense(10, "softmax")])
    session = prepare_session(model, replace(CLASSIFIER, master_weight_bits=master_weight_bits), "auto")
    session.fit(data["x_train"], data["y_train"], 5)
    assert session.evaluate(data["x_test"], data["y_test"]).accuracy > 0.94
    assert session.storage.view_region("activation exponents", np.uint8).any()
    assert session.plan.parameter_bytes == (64 * 32 + 32 * 10) * master_weight_bits // 8 + (32 + 10) * 4
    (expected,) = run_litert(session.trained_model(), [data["x_test"]])
    np.testing.assert_allclose(session.predict(data["x_test"]), expected, atol=1.5 / 256)  # the file's softmax is int8


def test_float_samples_are_quantized_as_in_float():
    builder = ModelBuilder()
    model = quantize_model(builder.build_model(builder.add_dense(builder.add_input(1200), 2)))
    params = QuantizationParams.from_tensor(model.main.inputs[0])
    ties = ((np.arange(-200, 200) + 0.5) * params.scale).astype(np.float32)
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])[None]
    x[0, :4] = 0, 1e-42, 3e38, -3e38
    session = prepare_session(model, TrainingInfo(1, precision="int8", store=1))
    session.handler.run_routine(Routine.STORE_SAMPLE, x, np.zeros((1, 2), np.float32))
    np.testing.assert_array_equal(session.storage.view_region("store 0", np.uint8), params.quantize_values(x[0]))


def test_a_checkpoint_resumes_bit_for_bit_and_brings_its_calibration(tmp_path):
    problem = generate_integer_problem(3, optimizer=OPTIMIZERS[2], batch_size=2, store=4)
    (x,), (y,) = problem.generate_batch(samples=8)
    first = micro.Session(problem.model, biases="stored")
    first.set_train_info(problem.info)
    first.calibrate(x)
    first.prepare()
    first.remember(x[:4], y[:4])
    first.replay(6)
    first.save_checkpoint(path := tmp_path / "run.ckpt")
    second = prepare_session(problem.model, problem.info, ram="min")
    second.load_checkpoint(path)
    for session in (first, second):
        session.replay(6)
    assert dump_checkpoint(first, tmp_path) == dump_checkpoint(second, tmp_path)
    for changes in ({"master_weight_bits": 8}, {"train_last": 1}, {"precision": "float32"}):
        with pytest.raises(MicroError, match="the checkpoint"):
            prepare_session(problem.model, replace(problem.info, **changes)).load_checkpoint(path)


def test_train_model_scales_calibrates_and_applies_its_checkpoint(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal([100, 0, -3], [30, 0.01, 1], (600, 3))
    y = 5000 + 10 * x[:, :1] + 20000 * x[:, 1:2]
    np.savez(data := tmp_path / "data.npz", x_train=x, y_train=y)
    micro.Session(micro.sequential((3,), [Dense(16, "relu"), Dense(1)])).save(model := tmp_path / "model.tflite")
    trained, checkpoint, applied = (tmp_path / name for name in ("trained.tflite", "run.ckpt", "applied.tflite"))
    result = micro.train_model(
        model, data, trained, precision="int8", epochs=8, lr=0.01, checkpoint=checkpoint, standardize=True
    )
    assert result.metrics["train"].loss < 0.02 * y.var()
    assert result.session.evaluate(x, y).loss == pytest.approx(result.metrics["train"].loss, rel=0.01)
    micro.apply_checkpoint(model, checkpoint, applied)
    assert not find_changed_constants(read_model(trained), read_model(applied))


def test_data_outside_the_assumed_input_range_is_refused():
    session = prepare_session(micro.sequential((3,), [Dense(2, "softmax")]), CLASSIFIER)
    with pytest.raises(MicroError, match=r"call calibrate\(x\)"):
        session.fit(np.arange(30.0).reshape(10, 3), np.arange(10) % 2)
    with pytest.raises(MicroError, match=r"call calibrate\(x\)"):
        session.train_step([[10.0, 20.0, 30.0]], [1])


@pytest.mark.parametrize(
    ("code", "message"),
    [("TANH", r"\(TANH\) has no integer form"), ("MUL", r"\(MUL\) has no integer form"), ("EXP", "cannot convert EXP")],
)
def test_operators_without_an_integer_form_are_refused_by_name(code, message):
    builder = ModelBuilder()
    x = builder.add_dense(builder.add_input(4), 4, RELU)
    model = builder.build_model(builder.add_dense(builder.add_op(code, *[x] * (1 + (code == "MUL"))), 2)).model
    with pytest.raises(MicroError, match=message):
        prepare_session(model, TrainingInfo(precision="int8"))
    if code != "EXP":  # The frozen int8 kernels have them.
        prepare_session(model, TrainingInfo(precision="int8", train_last=1))


def test_the_plan_command_prints_the_integer_passes():
    outcome = run_command("plan", micro.examples.CNN_FASHION, "--precision", "int8", "--dump-ir")
    assert outcome.status == 0
    assert "== differentiate_integer ==" in outcome.stdout
    assert "IntegerLoss(" in outcome.stdout


def test_invalid_settings_are_refused():
    with pytest.raises(MicroError, match="expected 16 or 8"):
        TrainingInfo(precision="int8", master_weight_bits=12)
    with pytest.raises(MicroError, match="needs `precision=int8`"):
        TrainingInfo(master_weight_bits=8)
    with pytest.raises(MicroError, match="`store_gradients` has no integer form"):
        prepare_session(micro.sequential((3,), [Dense(2, "softmax")]), CLASSIFIER, store_gradients=True)
