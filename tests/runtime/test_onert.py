"""Against files that onert and onert-micro wrote, and against onert itself."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support import command
from support.corpus import get_shared_file
from support.mutations import generate_mutations
from support.onert import ONERT_PYTHON, ONERT_RUNS, train_with_onert

import micro
from micro import LossInfo, MicroError, OMStatus, OptimizerInfo, TrainingInfo, layers
from micro.formats.model_reader import read_model
from micro.formats.train_info import METADATA_NAME, TrainInfoBuilder, embed_train_info
from micro.graph.scaling import Preprocessing, Scaling

CATEGORICAL = LossInfo("categorical_crossentropy")
BOSTON = TrainingInfo(32, LossInfo("mse"), OptimizerInfo("adam", 0.1))
NUMBERS = TrainingInfo(1, CATEGORICAL, OptimizerInfo("sgd", 0.1))
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(6, 4, 6, 6, 1)), np.eye(3)[RANDOM.integers(3, size=(6, 4))]


def build_small_cnn():
    chain = [layers.Conv2D(2, 3, "relu"), layers.MaxPool2D(), layers.Flatten(), layers.Dense(5, "relu")]
    return micro.sequential((6, 6, 1), [*chain, layers.Dense(3, "softmax")], seed=1)


def create_session(model, info=None, **settings):
    session = micro.Session(model, **settings)
    if info:
        session.set_train_info(info)
    session.prepare()
    return session


def get_constant_arrays(model):
    return {index: tensor.data for index, tensor in enumerate(model.main.tensors) if tensor.data is not None}


def load_rows(name, *shape):
    return np.fromfile(get_shared_file(f"onert-micro/{name}.f32"), "<f4").reshape(-1, *shape)


@pytest.mark.parametrize("run", ONERT_RUNS)
def test_replays_onerts_run(run):
    directory = get_shared_file(f"onert/{run}")
    recorded = np.load(directory / "run.npz")
    session = create_session(directory / "initial.circle", micro.Session(directory / "trained.circle").get_train_info())

    def train_steps(count):
        return [session.train_step(recorded["inputs"][t % 2], recorded["targets"][t % 2]) for t in range(count)]

    np.testing.assert_allclose(train_steps(10), recorded["losses"], rtol=1e-5)
    for index, weights in get_constant_arrays(session.trained_model()).items():
        np.testing.assert_allclose(weights, recorded[f"weight_{index}"], rtol=0, atol=1e-5)
    np.testing.assert_allclose(train_steps(4), recorded["losses_after_resume"], rtol=1e-5)


@pytest.mark.skipif(not ONERT_PYTHON.exists(), reason="run python tools/fetch_onert.py")
@pytest.mark.parametrize(
    ("info", "reference"),
    [
        (TrainingInfo(4, CATEGORICAL, OptimizerInfo("adam", 0.01)), (2, 1, 2, -1)),
        (TrainingInfo(4, LossInfo("mse", reduction="sum"), OptimizerInfo("sgd", 0.1), train_last=2), (1, 2, 1, 3)),
    ],
)
def test_onert_trains_our_file_to_our_losses(tmp_path, info, reference):
    first = create_session(
        Preprocessing({0: Scaling(0.5, 1.0)}).apply(build_small_cnn()) if info.train_last else build_small_cnn(), info
    )
    first.train_step(X[0], Y[0])
    first.save(tmp_path / "saved.circle")
    local = create_session(tmp_path / "saved.circle")
    actual = train_with_onert(tmp_path / "saved.circle", X, Y)
    assert tuple(actual[name] for name in ("loss", "reduction", "optimizer", "trainable_ops")) == reference
    assert (actual["batch_size"], actual["learning_rate"]) == (4, np.float32(info.optimizer.learning_rate))
    np.testing.assert_allclose(actual["losses"], [local.train_step(x, y) for x, y in zip(X, Y)], rtol=1e-5)


def test_boston_meets_onert_micros_accuracy_threshold():
    session = create_session(get_shared_file("onert-micro/boston_housing.circle"), BOSTON)
    test = load_rows("boston_housing_test_input", 13), load_rows("boston_housing_test_target", 1)
    assert session.evaluate_metric("mae", *test) == pytest.approx(201.076187, rel=1e-5)
    session.fit(
        load_rows("boston_housing_train_input", 13)[:384], load_rows("boston_housing_train_target", 1)[:384], 30, False
    )
    assert session.evaluate_metric("mae", *test) <= 10


def test_numbers_follows_onert_micro_to_its_accuracy_threshold():
    session = create_session(get_shared_file("onert-micro/numbers.circle"), NUMBERS)
    x, y = load_rows("numbers_input", 11, 11, 1), load_rows("numbers_target", 2)
    for epoch in json.loads(get_shared_file("onert-micro/expected.json").read_text())["numbers"]["history"][1:]:
        session.fit(x, y, 1, shuffle=False)
        assert session.evaluate_metric("accuracy", x, y) == pytest.approx(epoch["accuracy"])
        assert session.evaluate_metric("cross_entropy", x, y) == pytest.approx(epoch["cross_entropy"], rel=1e-4)
    assert session.evaluate_metric(micro.OMMetrics.ACCURACY, x, y) == 1


@pytest.mark.parametrize(
    ("name", "info", "inputs", "steps"),
    [
        ("boston_housing", BOSTON, ("boston_housing_test_input", 13), 360),
        ("numbers", NUMBERS, ("numbers_input", 121), 200),
    ],
)
def test_onert_micros_checkpoint_loads_and_is_written_back_unchanged(tmp_path, name, info, inputs, steps):
    session, reference = (
        create_session(get_shared_file(f"onert-micro/{name}.circle"), info),
        get_shared_file(f"onert-micro/{name}_trained"),
    )
    session.load_checkpoint(reference.with_suffix(".ckpt"))
    expected = micro.Session(reference.with_suffix(".circle")).predict(load_rows(*inputs))
    np.testing.assert_array_equal(session.predict(load_rows(*inputs)), expected)
    assert session.storage.step == steps
    session.save_onert_checkpoint(tmp_path / "ours.ckpt")
    assert (tmp_path / "ours.ckpt").read_bytes() == reference.with_suffix(".ckpt").read_bytes()


def test_boston_resumes_with_the_step_that_onert_micro_would_take():
    """Its formulas, on its own moments: the gradient is summed, and epsilon lies under the root."""
    content = get_shared_file("onert-micro/boston_housing_trained.ckpt").read_bytes()
    (w2, w1), m, v = (
        [np.frombuffer(content, "<f4", n * 32, base + skip).reshape(shape).astype(float) for n, skip, shape in parts]
        for parts in [[(1, 20, (1, 32)), (13, 148, (32, 13))]]
        for base in (20, 1832, 3644)
    )
    x, y = load_rows("boston_housing_train_input", 13)[:32], load_rows("boston_housing_train_target", 1)[:32]
    hidden = np.maximum(x @ w1.T, 0)
    error = 2 * (hidden @ w2.T - y)
    gradients = error.T @ hidden, ((error @ w2) * (hidden > 0)).T @ x

    session = create_session(get_shared_file("onert-micro/boston_housing.circle"), BOSTON)
    session.load_checkpoint(get_shared_file("onert-micro/boston_housing_trained.ckpt"))
    session.train_step(x, y)
    after = get_constant_arrays(session.trained_model())
    for local, w, g, mean, square in zip((after[2], after[1]), (w2, w1), gradients, m, v):
        mean, square = (0.9 * mean + 0.1 * g) / (1 - 0.9**361), (0.999 * square + 0.001 * g * g) / (1 - 0.999**361)
        step = -0.1 * mean / np.sqrt(square + 1e-7)
        assert np.abs(step).max() > 1e-4
        np.testing.assert_allclose(local - w, step, rtol=1e-3, atol=1e-6)


def test_onert_micros_example_checkpoints():
    session = create_session(
        get_shared_file("onert-micro/checkpoint_example.circle"), replace(NUMBERS, loss=LossInfo("mse"))
    )
    path = get_shared_file("onert-micro/checkpoint_example.ckpt")
    kernel, bias = np.split(np.frombuffer(path.read_bytes(), "<f4", count=16, offset=36), [12])  # by its offset table
    x = np.arange(6, dtype=np.float32).reshape(1, 2, 3)
    expected = x @ kernel.reshape(4, 3).T + bias
    # The checkpoint may hold the model's own weights, so a step moves them away first.
    session.train_step(x, np.zeros((1, *session.output_shapes[0])))
    assert not np.allclose(session.predict(x).ravel(), expected.ravel(), atol=1e-3)
    session.load_checkpoint(path)
    assert session.storage.step == 0
    loaded = get_constant_arrays(session.trained_model())
    assert (loaded[1].tobytes(), loaded[2].tobytes()) == (kernel.tobytes(), bias.tobytes())
    np.testing.assert_allclose(session.predict(x).ravel(), expected.ravel(), rtol=1e-5)
    with pytest.raises(MicroError, match="magic") as caught:
        session.load_checkpoint(get_shared_file("onert-micro/checkpoint_example_bad_magic.ckpt"))
    assert caught.value.status == OMStatus.FAIL_READ_CHECKPOINT_FILE
    np.testing.assert_allclose(session.predict(x).ravel(), expected.ravel(), rtol=1e-5)


@pytest.mark.parametrize("run", ONERT_RUNS)
def test_onerts_own_checkpoint_is_recognised_and_refused(run):
    session = create_session(get_shared_file(f"onert/{run}/trained.circle"))
    with pytest.raises(MicroError, match=r"it is onert's.*order of its tensors"):
        session.load_checkpoint(get_shared_file(f"onert/{run}/trained.ckpt"))


@pytest.fixture
def checkpoint(tmp_path):
    """A session three steps in, and its checkpoint."""
    session = create_session(build_small_cnn(), TrainingInfo(4, CATEGORICAL, train_last=2))
    session.fit(X[:3].reshape(12, -1), Y[:3].reshape(12, -1), 1)
    session.save_onert_checkpoint(tmp_path / "run.ckpt")
    return session, tmp_path / "run.ckpt"


def test_apply_takes_the_weights(checkpoint, tmp_path):
    session, path = checkpoint
    micro.Session(build_small_cnn()).save(tmp_path / "fresh.circle")
    assert command.run_command("apply", tmp_path / "fresh.circle", path, "-o", tmp_path / "trained.circle").status == 0
    np.testing.assert_array_equal(micro.Session(tmp_path / "trained.circle").predict(X[0]), session.predict(X[0]))


def test_training_continues_from_our_own_export(checkpoint):
    session, path = checkpoint
    resumed = create_session(build_small_cnn(), session.get_train_info())
    resumed.load_checkpoint(path)
    local, reference = ([item.train_step(x, y) for x, y in zip(X, Y)] for item in (session, resumed))
    np.testing.assert_allclose(reference, local, rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"train_last": None}, "lacks 'conv2d/kernel', which trains here"),
        ({"train_last": 1}, "has trained 'dense/kernel', which is frozen here"),
        ({"optimizer": OptimizerInfo("sgd")}, "Adam's moments"),
        ({"optimizer": OptimizerInfo("sgd", momentum=0.9)}, "no momentum"),
    ],
)
def test_a_checkpoint_of_other_settings_is_refused(checkpoint, change, cause):
    session, path = checkpoint
    with pytest.raises(MicroError, match=cause):
        create_session(build_small_cnn(), replace(session.get_train_info(), **change)).load_checkpoint(path)


def test_a_damaged_checkpoint_loads_or_changes_nothing(checkpoint):
    (session, path), refused = checkpoint, 0
    for damaged in generate_mutations(path.read_bytes(), 1000):
        path.write_bytes(damaged)
        before = session.storage.arena.copy()
        try:
            session.load_checkpoint(path)
            assert all(np.isfinite(session.storage.weights(item)).all() for item in session.program.parameters)
        except MicroError:
            refused += 1
            assert np.array_equal(session.storage.arena, before)
    assert 500 < refused < 1000


def test_saved_info_names_what_trained(tmp_path):
    info = TrainingInfo(4, CATEGORICAL, freeze=("dense",), epochs=3)
    create_session(build_small_cnn(), info).save(tmp_path / "saved.tflite")
    expected = replace(info, loss=replace(CATEGORICAL, from_logits=False), freeze=(), trainable_ops=(0, 1, 2, 4, 5))
    assert micro.Session(tmp_path / "saved.tflite").get_train_info() == expected


def test_the_users_info_replaces_the_files_even_if_that_is_damaged():
    model = build_small_cnn()
    model.metadata[METADATA_NAME] = b"damaged"
    with pytest.raises(MicroError, match="training info is unusable"):
        create_session(model)
    assert create_session(model, NUMBERS).get_train_info() == NUMBERS


def test_info_that_the_schema_cannot_hold_leaves_no_stale_entry(tmp_path):
    model = embed_train_info(build_small_cnn(), replace(NUMBERS, trainable_ops=(0,)))
    create_session(model, replace(NUMBERS, optimizer=OptimizerInfo("adamw"))).save(tmp_path / "saved.circle")
    assert METADATA_NAME not in read_model(tmp_path / "saved.circle").metadata


@pytest.mark.parametrize("operators", [(), (1, 5), (99,)])
def test_embedded_info_that_trains_nothing_is_refused(operators):
    builder, model = TrainInfoBuilder(replace(NUMBERS, trainable_ops=(0,))), build_small_cnn()
    builder.operators = operators
    model.metadata[METADATA_NAME] = builder.pack()
    with pytest.raises(MicroError, match="trains nothing"):
        create_session(model)


def test_damaged_embedded_info_gives_a_program_or_a_refusal():
    model, refused = build_small_cnn(), 0
    for damaged in generate_mutations(TrainInfoBuilder(replace(NUMBERS, trainable_ops=(3, 4, 5))).build(), 200, seed=1):
        model.metadata[METADATA_NAME] = damaged
        try:
            assert create_session(model).program.parameters
        except MicroError:
            refused += 1
    assert 50 < refused < 200


def test_a_call_out_of_order_says_what_to_call_first(tmp_path):
    session = micro.Session(build_small_cnn())

    def assert_invalid_state(first, call, *arguments):
        with pytest.raises(MicroError, match=first) as caught:
            call(*arguments)
        assert caught.value.status == OMStatus.INVALID_STATE

    assert_invalid_state("call set_train_info first", session.get_train_info)
    assert_invalid_state("call set_train_info first", session.prepare)
    session.set_train_info(NUMBERS)
    for call in (session.train_step, session.fit, session.evaluate):
        assert_invalid_state("call prepare first", call, X[0], Y[0])
    (tmp_path / "run.ckpt").touch()
    for call in (session.save_onert_checkpoint, session.load_checkpoint):
        assert_invalid_state("call prepare first", call, tmp_path / "run.ckpt")
    session.prepare()
    assert_invalid_state("set_train_info before prepare", session.set_train_info, NUMBERS)
    assert_invalid_state("already prepared", session.prepare)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid", None])
def test_metrics_agree_with_the_compiled_losses(activation):
    x, labels = X.reshape(24, -1), Y.reshape(24, 3)
    model = micro.sequential((36,), [layers.Dense(3, activation)])
    entropy = "binary_crossentropy" if activation == "sigmoid" else "categorical_crossentropy"
    for metric, loss in {"mse": "mse", "mae": "mae", "cross_entropy": entropy}.items():
        session = create_session(model, TrainingInfo(loss=LossInfo(loss)))
        compiled = session.evaluate(x, labels)
        assert session.evaluate_metric(metric, x, labels.argmax(axis=1)) == pytest.approx(compiled.loss, rel=1e-5)
    assert session.evaluate_metric("accuracy", x, labels) == pytest.approx(compiled.accuracy)
