"""Fine-tuning quantized models, and what `save` makes of them."""

import json

import numpy as np
import pytest
from support.checks import get_constants, prepare_session, save_and_reload
from support.corpus import MODELS_DIRECTORY, SHARED_DIRECTORY, SPARSE, get_shared_file, to_list, unwrap_single
from support.litert import run_litert
from support.model_builder import NONE, RELU, RELU6, SAME, ModelBuilder
from support.quantizer import add_io_conversions, generate_inputs, quantize_array, quantize_model, quantize_weights
from support.reference import Reference

import micro
from micro import LossInfo, OptimizerInfo, TrainingInfo
from micro.formats.model_reader import read_model
from micro.graph.model import Operator, Tensor

INT8 = MODELS_DIRECTORY / "cnn_fashion_int8.tflite"
FAST_OPTIMIZER = OptimizerInfo("adam", 0.02)
UNSUPPORTED_MODELS = {
    "one_while_000": "CUSTOM:BatchMatMulV2",
    "tflm_audio_preprocessor_float": "CUSTOM:SignalWindow",
    "tflm_dtln_int8": "int8 UNIDIRECTIONAL_SEQUENCE_LSTM",
    "tflm_mnist_lstm_int8": "int8 UNIDIRECTIONAL_SEQUENCE_LSTM",
    "tflm_keyword_scrambled": "SVDF",
}
PUBLIC_MODELS = sorted(path.name for path in SHARED_DIRECTORY.glob("public/*") if path.suffix in (".tflite", ".circle"))


def to_real_values(tensor, stored):
    return tensor.quantization.dequantize(stored) if tensor.quantization else stored


@pytest.mark.parametrize("file", PUBLIC_MODELS)
def test_a_public_model_gives_its_outputs_and_fine_tunes_or_is_refused_by_name(file, tmp_path):
    path = get_shared_file(f"public/{file}")
    if path.stem in UNSUPPORTED_MODELS:
        with pytest.raises(micro.MicroError, match=UNSUPPORTED_MODELS[path.stem]):
            micro.Session(path)
        return
    arrays, session = dict(np.load(path.with_suffix(".expected.npz"))), micro.Session(path)
    inputs, expected = (
        [arrays[k] for k in sorted(arrays) if k[0] == "x"],
        arrays.get("outputs_dequantized", arrays["outputs"]),
    )
    x, output = unwrap_single(inputs), session.model.main.outputs[0]
    tolerance = 0 if output.quantization else 1e-5 * max(1, np.abs(expected).max())
    assert np.abs(session.predict(x).astype(float) - expected).max() <= tolerance
    classifies = session.final_activations == ["softmax"]
    y = expected.argmin(axis=1) if classifies else to_real_values(output, expected) + 1
    for train_last in (1, None):
        info = TrainingInfo(4, SPARSE if classifies else LossInfo(), OptimizerInfo("adam", 1e-6), train_last)
        if path.stem == "tflm_simple_add":
            with pytest.raises(micro.MicroError, match="no weights"):
                prepare_session(path, info)
            continue
        session = prepare_session(path, info, biases=None)
        losses = session.fit(x, y, epochs=3).loss
        assert losses[-1] < losses[0]
        session.save(tmp_path / "tuned.tflite", force=True)
        assert run_litert(tmp_path / "tuned.tflite", inputs)[0].shape == expected.shape


@pytest.mark.parametrize(("name", "kilobytes"), [("kws", 24), ("vww", 64)])
def test_mlperf_classifiers_fit_their_arenas(name, kilobytes):
    info = TrainingInfo(1, SPARSE, OptimizerInfo("sgd"), train_last=1)
    assert (
        prepare_session(get_shared_file(f"public/mlperf_{name}_int8.tflite"), info).plan.arena_bytes <= 1000 * kilobytes
    )


@pytest.mark.parametrize(("layers", "train_last"), [("last_layer", 1), ("all_layers", None)])
def test_the_saved_file_is_as_accurate_as_keras_in_float(layers, train_last, tmp_path):
    task, data = (
        json.loads(get_shared_file("int8/task.json").read_text()),
        np.load(get_shared_file("data/fashion_small.npz")),
    )
    x, x_test = (np.rot90(data[key] / np.float32(255), axes=(1, 2)) for key in ("x_train", "x_test"))
    session = prepare_session(INT8, TrainingInfo(8, SPARSE, train_last=train_last), biases=None)
    session.fit(x, data["y_train"], epochs=3, shuffle=False)
    session.save(tmp_path / "tuned.tflite")
    (actual,) = run_litert(
        tmp_path / "tuned.tflite", [quantize_array(x_test, session.model.main.inputs[0].quantization)]
    )
    assert np.mean(actual.argmax(axis=1) == data["y_test"]) >= task[f"keras_float_accuracy_{layers}"] - 0.015


def build_branching_model(per_channel=True):
    """Has each kind of tie between scales, and ends in a linear output."""
    builder = ModelBuilder()
    x = builder.add_conv(builder.add_input(6, 6, 2), 4, (3, 3), RELU, padding=SAME)
    y = builder.add_op("ADD", x, builder.add_depthwise(x, 1, (3, 3), padding=SAME))
    y = builder.add_pool("MAX_POOL_2D", builder.add_conv(y, 4, (1, 1), RELU), (2, 2), strides=(2, 2))
    y = builder.add_op("CONCATENATION", y, builder.add_pool("AVERAGE_POOL_2D", x, (2, 2), strides=(2, 2)), axis=3)
    y = builder.add_op(
        "TANH",
        builder.add_dense(builder.add_reshape(y, 1, -1), weights=builder.add_dense_weights(72, 8, has_bias=False)),
    )
    y = builder.add_op(
        "ADD", builder.add_dense(y, weights=builder.add_dense_weights(8, 3, has_bias=False)), builder.add_bias(3)
    )
    return quantize_model(builder.build_model(y), per_channel)


def create_regression_data(model, count=30):
    """Targets well outside the output's range."""
    (x,) = generate_inputs(model, count)
    return x, np.random.default_rng(0).normal(4, 1, (count, *model.main.outputs[0].shape[1:])).astype(np.float32)


@pytest.mark.parametrize(
    "settings", [{}, {"train_last": 1}, {"train_last": 3}, {"freeze": (2, 3)}, {"biases_only": True}]
)
@pytest.mark.parametrize("per_channel", [True, False])
def test_the_saved_file_computes_what_training_did_and_keeps_the_runtimes_rules(settings, per_channel):
    model = build_branching_model(per_channel)
    session, (x, y) = (
        prepare_session(model, TrainingInfo(4, optimizer=FAST_OPTIMIZER, **settings), "auto"),
        create_regression_data(model),
    )
    session.fit(x, y, epochs=20)
    saved = save_and_reload(session)
    (actual,), (source,), (output,) = run_litert(saved, [x]), saved.main.inputs, saved.main.outputs
    expected = session.predict(to_real_values(source, x))
    assert expected.max() > 3 > to_real_values(model.main.outputs[0], np.array([127]))
    assert np.abs(to_real_values(output, actual) - expected).mean() < 0.02 * np.abs(expected).mean()
    assert np.array_equal(session.predict(x), quantize_array(expected, output.quantization))
    assert get_quantization(source) == get_quantization(model.main.inputs[0])
    for operator in saved.main.operators:
        first, *others = operator.inputs
        if operator.code in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESHAPE", "CONCATENATION"):
            assert len({get_quantization(t) for t in operator.inputs + operator.outputs if t.dtype == "int8"}) == 1
        elif operator.code == "TANH":
            assert get_quantization(operator.outputs[0]) == (1 / 128, 0)
        elif len(others) == 2 and others[1]:
            weights, bias = others
            assert (weights.dtype, bias.dtype, weights.data.min() >= -127) == ("int8", "int32", True)
            assert np.allclose(bias.quantization.scale, first.quantization.scale * weights.quantization.scale, 1e-6, 0)


@pytest.mark.parametrize("partner", ["input", "TANH"])
def test_a_range_can_widen_beside_one_that_cannot(partner):
    builder = ModelBuilder()
    x = builder.add_input(4)
    other = x if partner == "input" else builder.add_op(partner, x)
    model = quantize_model(builder.build_model(builder.add_op("CONCATENATION", builder.add_dense(x, 3), other, axis=1)))
    session, (x, y) = prepare_session(model, TrainingInfo(4, optimizer=FAST_OPTIMIZER)), create_regression_data(model)
    session.fit(x, y, epochs=40)
    saved = save_and_reload(session)
    expected = session.predict(to_real_values(saved.main.inputs[0], x))
    assert get_quantization(saved.main.inputs[0]) == get_quantization(model.main.inputs[0])
    assert expected.max() > 3
    assert np.abs(to_real_values(saved.main.outputs[0], run_litert(saved, [x])[0]) - expected).max() < 0.1


def get_quantization(tensor):
    return tensor.quantization.scale.item(), tensor.quantization.zero_point.item()


def test_saving_before_any_step_changes_nothing():
    before = read_model(INT8)
    after = save_and_reload(prepare_session(before, TrainingInfo(8, SPARSE), "auto"))
    for old, new in zip(before.main.tensors, after.main.tensors, strict=True):
        assert np.array_equal(old.data, new.data)
        assert not old.quantization or np.array_equal(old.quantization.scale, new.quantization.scale)


@pytest.mark.parametrize("per_channel", [True, False])
def test_training_that_moves_each_weight_less_than_half_a_step_survives_saving(per_channel):
    builder = ModelBuilder()
    model = quantize_model(builder.build_model(builder.add_dense(builder.add_input(200), 3)), per_channel)
    before = model.main.operators[0].inputs[1]
    step = before.quantization.scale.min()
    session = prepare_session(model, TrainingInfo(1, optimizer=OptimizerInfo("adam", 0.3 * step)))
    session.train_step(np.ones((1, 200), np.float32), np.full((1, 3), 100, np.float32))  # every weight rises
    after = save_and_reload(session).main.operators[0].inputs[1]
    moved = after.quantization.dequantize(after.data) - before.quantization.dequantize(before.data)
    assert (np.abs(moved.sum(axis=1) - 200 * 0.3 * step) <= 0.51 * after.quantization.scale).all()


def dequantize_model(model):
    for tensor in model.main.tensors:
        if tensor.quantization:
            tensor.data = None if tensor.data is None else to_real_values(tensor, tensor.data)
            tensor.dtype, tensor.quantization = "float32", None
    return model


def test_training_all_layers_is_float_training_from_the_dequantized_weights():
    model, info = read_model(INT8), TrainingInfo(4, SPARSE, OptimizerInfo("sgd", 0.01))
    session, reference = prepare_session(model, info), Reference(dequantize_model(read_model(INT8)), info)
    (x,), y = generate_inputs(model, 4), np.arange(4)
    for _ in range(3):
        expected = reference.train_step([to_real_values(model.main.inputs[0], x)], [y])
        assert session.train_step(x, y) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("activation", [RELU, RELU6])
def test_a_relu_that_only_the_quantized_range_applies_is_kept(activation):
    builder = ModelBuilder()
    weights = builder.add_floats(8 * builder.random.normal(size=(16, 5))), None
    model = quantize_model(
        builder.build_model(builder.add_dense(builder.add_dense(builder.add_input(5), None, activation, weights), 3))
    )
    x = to_real_values(model.main.inputs[0], generate_inputs(model, 8)[0])
    expected = prepare_session(model, TrainingInfo()).predict(x)
    model.main.operators[0].options["fused_activation_function"] = NONE
    assert np.array_equal(prepare_session(model, TrainingInfo()).predict(x), expected)


def test_a_dead_channel_has_range_for_its_trained_bias():
    builder = ModelBuilder()
    model = quantize_model(builder.build_model(builder.add_dense(builder.add_input(5), 3)))
    _, weights, bias = model.main.operators[0].inputs
    weights.quantization.scale[0] = bias.quantization.scale[0] = 1e-12
    session, (x, y) = (
        prepare_session(model, TrainingInfo(4, optimizer=FAST_OPTIMIZER, biases_only=True)),
        create_regression_data(model),
    )
    session.fit(x, y, epochs=20)
    assert np.abs(run_litert(save_and_reload(session), [x])[0].astype(int) - session.predict(x)).max() <= 1


def build_dense_model():
    builder = ModelBuilder()
    return quantize_model(
        builder.build_model(
            builder.add_dense(builder.add_dense(builder.add_dense(builder.add_input(9), 40, RELU), 40), 3)
        )
    )


def get_checkpoint_bytes(session, directory):
    session.save_checkpoint(directory / "run.ckpt")
    return (directory / "run.ckpt").read_bytes()


@pytest.mark.parametrize("precision", ["float32", "mixed_float16"])
@pytest.mark.parametrize("build", [build_branching_model, build_dense_model])
def test_no_plan_changes_weights_or_ranges_even_after_a_dropped_batch(build, precision, tmp_path):
    model, actual = build(), set()
    x, y = create_regression_data(model)
    for planning in ({}, {"ram": "min"}, {"ram": "1M"}, {"store_gradients": True}):
        session = prepare_session(model, TrainingInfo(4, optimizer=FAST_OPTIMIZER, precision=precision), **planning)
        session.handler.feed(np.full((3, x[0].size), 127, np.int8), y[:3])
        session.handler.reset()
        assert not np.any(list(session.storage.get_ranges().values()))
        session.fit(x, y, epochs=3)
        actual.add(get_checkpoint_bytes(session, tmp_path))
    assert len(actual) == 1


def test_ranges_are_those_of_the_steps_and_a_checkpoint_holds_them(tmp_path):
    model, info = build_dense_model(), TrainingInfo(30, optimizer=FAST_OPTIMIZER)
    session, resumed, (x, y) = prepare_session(model, info), prepare_session(model, info), create_regression_data(model)
    before = session.predict(to_real_values(model.main.inputs[0], x))
    session.train_step(x, y)
    session.evaluate(x, y)
    assert session.storage.get_ranges()[session.program.model.main.outputs[0]] == (before.min(), before.max())
    session.save_checkpoint(tmp_path / "run.ckpt")
    resumed.load_checkpoint(tmp_path / "run.ckpt")
    assert list(resumed.storage.get_ranges().values()) == list(session.storage.get_ranges().values())


def test_float_int8_and_uint8_samples_train_alike():
    model, info = build_branching_model(), TrainingInfo(4, optimizer=FAST_OPTIMIZER, train_last=2)
    (x, y), wrapped = create_regression_data(model), add_io_conversions(model, "uint8")
    cases = [
        (model, x),
        (model, to_real_values(model.main.inputs[0], x)),
        (wrapped, (x.astype(int) + 128).astype(np.uint8)),
    ]
    first, *others = (prepare_session(item, info).fit(samples, y, epochs=2).loss for item, samples in cases)
    assert others == [first, first]


def test_a_sample_that_is_not_finite_is_refused_wherever_it_lies():
    session = prepare_session(build_branching_model(), TrainingInfo(1))
    for index in (0, 71):
        x = np.where(np.arange(72) == index, np.float32(np.nan), np.float32(0))[None]
        with pytest.raises(micro.MicroError, match="NaN"):
            session.handler.feed(x, np.zeros((1, 3), np.float32))


def test_the_store_holds_quantized_values():
    session = prepare_session(INT8, TrainingInfo(8, SPARSE, train_last=1, store=10))
    assert sum(size for name, (_, size) in session.program.regions.items() if "store" in name) == 10 * (400 + 4)


def test_the_padding_of_a_trained_pooled_convolution_is_laid_in_int8():
    builder = ModelBuilder()
    x = builder.add_pool(
        "MAX_POOL_2D", builder.add_conv(builder.add_input(4, 4, 2), 3, (3, 3), padding=SAME), (2, 2), strides=(2, 2)
    )
    model = quantize_model(builder.build_model(x))
    session, x = (
        prepare_session(model, TrainingInfo()),
        to_real_values(model.main.inputs[0], generate_inputs(model, 4)[0]),
    )
    assert "apply_binary_int8" in session.program.kernels
    assert np.array_equal(session.predict(x), prepare_session(dequantize_model(model), TrainingInfo()).predict(x))


def test_a_frozen_output_beside_a_trained_one_keeps_its_loss():
    builder = ModelBuilder()
    x = builder.add_input(5)
    model = quantize_model(
        builder.build_model(*(builder.add_op("SOFTMAX", builder.add_dense(x, 3), beta=1.0) for _ in range(2)))
    )
    session, inputs = (
        prepare_session(model, TrainingInfo(4, SPARSE, FAST_OPTIMIZER, train_last=1)),
        generate_inputs(model, 4),
    )
    losses = session.fit(inputs[0], [np.arange(4) % 3] * 2, epochs=5).loss
    assert losses[-1] < losses[0]
    assert np.array_equal(to_list(session.predict(inputs[0]))[0], run_litert(model, inputs)[0])


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_small_weights_under_float_activations_train_and_are_saved_as_small(dtype):
    builder = ModelBuilder()
    model = builder.build_model(builder.add_dense(builder.add_input(20), 3)).model
    graph, layer = model.main, model.main.operators[0]
    stored = layer.inputs[1]
    layer.inputs[1] = graph.add_tensor(Tensor("dequantized", stored.shape))
    graph.operators.insert(0, Operator("DEQUANTIZE", [stored], [layer.inputs[1]], version=3))
    if dtype == "int8":
        quantize_weights(stored, 0, per_channel=False)
    else:
        stored.dtype, stored.data = dtype, stored.data.astype(dtype)
    x, y = builder.random.normal(size=(16, 20)).astype(np.float32), np.ones((16, 3), np.float32)
    session = prepare_session(model, TrainingInfo(4, optimizer=FAST_OPTIMIZER))
    assert np.allclose(session.predict(x), run_litert(model, [x])[0], atol=1e-5)
    session.fit(x, y, epochs=5)
    saved = save_and_reload(session)
    assert get_constants(saved)[stored.name].dtype == dtype
    assert np.allclose(session.predict(x), run_litert(saved, [x])[0], atol=0.03 if dtype == "int8" else 0.002)


@pytest.mark.parametrize(("position", "dtype"), [(0, "int16"), (1, "uint8"), (1, "int16")])
def test_other_quantized_types_are_refused_by_name(position, dtype):
    model = build_dense_model()
    model.main.operators[0].inputs[position].dtype = dtype
    with pytest.raises(micro.MicroError, match=f"unsupported type {dtype}"):
        micro.Session(model)
