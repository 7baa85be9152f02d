"""Update schemes: frozen layers, biases alone, and fractions of the input channels."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import corpus
from support.checks import assert_agree, get_constants, prepare_session, save_and_reload
from support.graphs import draw_problems
from support.litert import run_litert
from support.reference import Reference, list_stored_weights

import micro
from micro import LossInfo, MicroError, OptimizerInfo, TrainingInfo
from micro.formats.model_reader import read_model
from micro.graph import layers
from micro.graph.quantization import dequantize_constant

LOSS = LossInfo("sparse_categorical_crossentropy")
SCHEME = {"conv2d": "bias", "conv2d_1": 0.5, "depthwise_conv2d": 0.25, "dense": 0.3, -1: 1}
OPTIMIZERS = [
    OptimizerInfo("sgd", 0.05),
    OptimizerInfo("sgd", 0.05, momentum=0.9),
    OptimizerInfo("adam", 0.01, epsilon=1e-3),
    OptimizerInfo("adamw", 0.01, epsilon=1e-3, weight_decay=0.5),
]


def build_model():
    body = [layers.Conv2D(6, 3, "tanh"), layers.Conv2D(8, 3, "relu", padding="same"), layers.MaxPool2D()]
    body += [layers.DepthwiseConv2D(3, "relu", padding="same"), layers.Conv2D(5, 1), layers.Flatten()]
    return layers.sequential((8, 8, 2), [*body, layers.Dense(12, "relu"), layers.Dense(3, "softmax")])


def generate_batch(seed, sample_count=4):
    random = np.random.default_rng(seed)
    return random.normal(size=(sample_count, 8, 8, 2)).astype(np.float32), random.integers(0, 3, sample_count)


def prepare_sparse_session(scheme=SCHEME, optimizer=OPTIMIZERS[2], batch_size=4, precision="float32", **planning):
    info = TrainingInfo(batch_size, LOSS, optimizer, precision=precision, update_scheme=scheme)
    return prepare_session(build_model(), info, **planning)


class MaskedReference(Reference):
    """Only the first channels on the last axis of each tensor train. In a file, that axis has the input channels."""

    def __init__(self, model, info, fractions):
        super().__init__(model, info, list(fractions))
        counts = {tensor: max(1, round(fraction * tensor.shape[-1])) for tensor, fraction in fractions.items()}
        self.masks = {tensor: np.arange(tensor.shape[-1]) < count for tensor, count in counts.items()}

    def train_step(self, inputs, targets):
        before, loss = dict(self.weights), super().train_step(inputs, targets)
        self.weights = {t: np.where(self.masks[t], new, before[t]) for t, new in self.weights.items()}
        return loss


def list_fractions(model, shares):
    """`shares` has an item for each dense or convolution operator: None, "bias" or a fraction."""
    operators = [op for op in model.main.operators if op.code in ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D")]
    fractions = {}
    for operator, share in zip(operators, shares, strict=True):
        _, weights, bias = operator.inputs
        fractions |= {bias: 1} if share else {}
        fractions |= {weights: share} if share and share != "bias" else {}
    return fractions


def assert_trains_like_masked_reference(session, model, fractions, batches):
    start = MaskedReference(model, session.program.info, fractions)
    found = {"losses": [session.train_step(*map(corpus.unwrap_single, batch)) for batch in batches]}
    trained, initial = get_constants(save_and_reload(session)), get_constants(model)
    found["weights"] = [trained[tensor.name] for tensor in start.weights]
    masks = {tensor.name: mask for tensor, mask in start.masks.items()}
    for name, data in initial.items():
        frozen = (..., ~masks[name]) if name in masks else ...
        assert_array_equal(trained[name][frozen], data[frozen])

    def compute_expected(reference):
        losses = [reference.train_step(*batch) for batch in batches]
        return {"losses": losses, "weights": list(reference.weights.values())}

    assert_agree(found, compute_expected, start)


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_scheme_trains_like_the_masked_reference(optimizer, batch_size):
    model, session = build_model(), prepare_sparse_session(SCHEME, optimizer, batch_size)
    batches = [tuple([array] for array in generate_batch(seed, batch_size)) for seed in range(3)]
    fractions = list_fractions(model, ["bias", 0.5, 0.25, None, 0.3, 1])
    assert_trains_like_masked_reference(session, model, fractions, batches)


@settings(max_examples=settings().max_examples // 2)
@given(draw_problems(), st.data())
def test_generated_model_trains_like_the_masked_reference(problem, data):
    """The compiler only says which tensors form a layer."""
    model, whole = problem.model, prepare_session(problem.model, problem.info).program
    shares = {layer.name: data.draw(st.sampled_from([0.5, 0.3, 1, "bias", None])) for layer in whole.plan.layers}
    tensors, fractions = {tensor.name: tensor for tensor in list_stored_weights(model)}, {}
    for parameter in whole.parameters:
        share, tensor = shares[parameter.layer], tensors[parameter.tensor.name]
        if share and parameter.name.endswith("bias"):
            fractions[tensor] = 1
        elif share and share != "bias":
            fractions[tensor] = share
    # A depthwise operator with one input channel is a convolution, which then trains whole.
    for operator in (op for op in model.main.operators if op.code == "DEPTHWISE_CONV_2D"):
        if operator.inputs[0].shape[-1] == 1 and operator.inputs[1] in fractions:
            fractions[operator.inputs[1]] = 1
    assume(fractions)
    session = prepare_session(model, replace(problem.info, update_scheme={k: v for k, v in shares.items() if v}))
    assert_trains_like_masked_reference(session, model, fractions, [problem.generate_batch(seed) for seed in range(2)])


@pytest.mark.parametrize("precision", ["float32", "mixed_float16"])
def test_budget_and_stored_gradients_change_no_bit(precision):
    results = []
    for planning in ({}, {"ram": "min"}, {"store_gradients": True}):
        session = prepare_sparse_session(precision=precision, **planning)
        session.fit(*generate_batch(0, 14), epochs=2)
        results.append([session.storage.weights(parameter).tobytes() for parameter in session.program.parameters])
    assert results[0] == results[1] == results[2]


def test_mixed_precision_follows_float32():
    sessions = [prepare_sparse_session(SCHEME, OPTIMIZERS[0], precision=p) for p in ("float32", "mixed_float16")]
    for session in sessions:
        session.fit(*generate_batch(0, 12))
    assert sessions[1].storage.step == 3
    expected, found = (get_constants(session.trained_model()) for session in sessions)
    for name in expected:
        assert_allclose(found[name], expected[name], atol=1e-3)


def test_arena_holds_only_the_trained_part_and_its_inputs():
    chain = [layers.Conv2D(32, 1) for _ in range(8)]
    model = layers.sequential((8, 8, 32), [*chain, layers.GlobalAveragePool(), layers.Dense(3, "softmax")])
    plans = {
        share: prepare_session(model, TrainingInfo(1, LOSS, update_scheme=dict.fromkeys(range(8), share))).plan
        for share in (1, 0.125, "bias")
    }
    assert [plan.parameter_bytes for plan in plans.values()] == [8 * 4 * 32 * (count + 1) for count in (32, 4, 0)]
    assert all(plan.optimizer_bytes == 2 * plan.parameter_bytes for plan in plans.values())
    map_bytes = 8 * 8 * 32 * 4
    assert plans[1].working_bytes > 8 * map_bytes
    assert plans[0.125].working_bytes < 3.5 * map_bytes
    assert plans["bias"].working_bytes < 3.1 * map_bytes  # the sample, and one layer's input and output


def test_custom_optimizer_gets_the_trained_channels():
    session, (x, y) = prepare_sparse_session(store_gradients=True), generate_batch(0)
    reference = Reference(build_model(), session.program.info)
    expected = {tensor.name: g for tensor, g in reference.compute_loss_and_gradients([x], [y])[1].items()}
    names, shapes = {parameter.name: parameter.tensor.name for parameter in session.program.parameters}, {}

    def check_gradient(context):
        shapes[context.name] = context.weight.shape
        assert_allclose(context.gradient, expected[names[context.name]][..., : context.weight.shape[-1]], atol=1e-6)
        context.weight[...] = 7

    session.train_step(x, y, check_gradient)
    assert shapes["conv2d_1: weights"] == (8, 3, 3, 3)
    assert shapes["depthwise_conv2d: weights"] == (1, 3, 3, 2)
    assert shapes["dense: weights"] == (12, 14)
    weights = get_constants(session.trained_model())[names["conv2d_1: weights"]]
    assert_array_equal(weights == 7, np.broadcast_to(np.arange(6) < 3, weights.shape))


def test_checkpoint_resumes_and_refuses_other_channels(tmp_path):
    first, second = prepare_sparse_session(), prepare_sparse_session(ram="min")
    first.train_step(*generate_batch(0))
    first.save_checkpoint(tmp_path / "run.ckpt")
    second.load_checkpoint(tmp_path / "run.ckpt")
    for seed in (1, 2):
        assert first.train_step(*generate_batch(seed)) == second.train_step(*generate_batch(seed))
    for fraction in (0.7, 1):
        with pytest.raises(MicroError, match="other channels"):
            prepare_sparse_session(SCHEME | {"dense": fraction}).load_checkpoint(tmp_path / "run.ckpt")
    with pytest.raises(MicroError, match="whole tensors"):
        first.save_onert_checkpoint(tmp_path / "onert.ckpt")


def test_int8_file_keeps_its_frozen_integers(tmp_path):
    path = corpus.get_model_path("cnn_fashion_int8")
    model, random = read_model(path), np.random.default_rng(0)
    x, y = random.random((16, 28, 28, 1), np.float32), random.integers(0, 10, 16)
    session = prepare_session(
        path, TrainingInfo(4, LOSS, OptimizerInfo("adam", 0.002), update_scheme={1: 0.5, 2: 0.25})
    )
    session.fit(x, y)
    session.save(tmp_path / "trained.tflite", force=True)
    saved = read_model(tmp_path / "trained.tflite")
    for parameter in (parameter for parameter in session.program.parameters if parameter.is_partial):
        old, new = (next(t for t in each.main.tensors if t.name == parameter.tensor.name) for each in (model, saved))
        count, scale = parameter.shape[-1], new.quantization.scale.reshape(-1, *[1] * (len(new.shape) - 1))
        keeps_scale = np.isclose(old.quantization.scale, new.quantization.scale, rtol=1e-6, atol=0)
        assert keeps_scale.any()
        assert_array_equal(new.data[keeps_scale][..., count:], old.data[keeps_scale][..., count:])
        assert (np.abs(dequantize_constant(new) - dequantize_constant(old))[..., count:] <= scale).all()
        assert (np.abs(dequantize_constant(new)[..., :count] - session.storage.weights(parameter)) <= scale).all()
        assert (new.data[..., :count] != old.data[..., :count]).any()
    quantized = np.rint(x * 255 - 128).astype(np.int8)
    assert np.abs(run_litert(saved, [quantized])[0].astype(int) - session.predict(quantized)).mean() < 2


def test_saved_scheme_is_the_default(tmp_path):
    session, path = prepare_sparse_session(), tmp_path / "trained.tflite"
    session.save(path)

    def count_trainable(**settings):
        return [layer.trainable for layer in prepare_session(path, TrainingInfo(4, LOSS, **settings)).plan.layers]

    expected, whole = [6, 8 * 9 * 3 + 8, 9 * 2 + 8, 0, 12 * 14 + 12, 39], [114, 440, 80, 45, 552, 39]
    assert count_trainable() == count_trainable(update_scheme="auto") == expected
    assert count_trainable(freeze=(0,)) == [0, *expected[1:]]
    assert count_trainable(update_scheme="all") == whole
    assert count_trainable(train_last=3) == [0, 0, 0, *whole[3:]]
    assert count_trainable(update_scheme={"3": 1}) == [0, 0, 0, 45, 0, 0]
    stored = json.loads(read_model(path).metadata["MICROTRAIN_UPDATE_SCHEME"])
    assert stored == {"0": "bias", "1": 0.5, "2": 0.25, "4": 0.3, "5": 1}
    prepare_session(path, TrainingInfo(4, LOSS, update_scheme="all")).save(path)
    assert count_trainable() == whole


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({}, "at least one layer"),
        ("half", "at least one layer"),
        ([0.5], "at least one layer"),
        *(({0: share}, "or a fraction in") for share in (0, 1.5, -1, float("nan"), 10**400, "all", True, None)),
        ({1.5: 1}, "name or position"),
        ({0: 1, "0": 1}, "layer 0 twice"),
        ({0: 1, "conv2d": 1}, "layer 'conv2d' twice"),
        ({6: 1}, "no layer 6 for `update_scheme`; the layers are 0 'conv2d'"),
        ({"head": 1}, "no layer 'head'"),
        ("auto", "needs data"),
    ],
    ids=lambda item: str(item)[:30],
)
def test_bad_scheme_is_refused(scheme, message):
    with pytest.raises(MicroError, match=message):
        prepare_sparse_session(scheme)


@pytest.mark.parametrize("share", [0.5, "bias"])
def test_new_head_must_train_whole(share):
    session = micro.Session(build_model(), classes=4)
    session.set_train_info(TrainingInfo(4, LOSS, update_scheme={-1: share}))
    with pytest.raises(MicroError, match="new head"):
        session.prepare()
