"""An outlier is skipped. The expected result is that of a trainer which never received it."""

import ctypes

import numpy as np
import pytest
from support.command import run_json_command
from support.corpus import SPARSE, get_shared_file
from support.devices import HOST_CPU_FLAGS, STATUS, CTrainer, MicroPythonBoard, dump_checkpoint

import micro
from micro import LossInfo, MicroError, OptimizerInfo, Schedule, TrainingInfo
from micro.formats.checkpoint import compute_tag, decode_checkpoint, encode_checkpoint
from micro.formats.data_metadata import DataMetadata, embed_data_metadata
from micro.graph.layers import Dense
from micro.graph.scaling import Preprocessing, Scaling
from micro.kernels.outliers import DISABLED_GUARD
from micro.kernels.state import CounterIndex

SGD, ADAM = OptimizerInfo("sgd", 0.01), OptimizerInfo("adam")
OPTIMIZERS = [SGD, OptimizerInfo("sgd", 0.01, momentum=0.9), ADAM, OptimizerInfo("adamw")]
OUTLIERS = [4294967295, 65535, 32767, -32768, 1e30, -1e9]
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(400, 3)).astype(np.float32)
Y = X @ np.float32([[1], [-0.5], [0.25]])
LABELS = (Y > 0).astype(np.float32)


def build_model(classes=0):
    """The first layer is wide enough for the host's lookahead."""
    return micro.sequential((3,), [Dense(32, "relu"), Dense(classes, "softmax") if classes else Dense(1)])


def build_scaled_model(scaling):
    return Preprocessing({0: scaling}).apply(build_model())


def create_session(optimizer=ADAM, batch_size=1, model=None, classes=0, options=None, **settings):
    session = micro.Session(model or build_model(classes))
    session.set_train_info(TrainingInfo(batch_size, SPARSE if classes else LossInfo("mse"), optimizer, **settings))
    session.prepare(**options or {})
    return session


def get_learned_state(session):
    storage = session.storage
    views = ((storage.weights(item), *storage.optimizer_variables(item)) for item in session.program.parameters)
    return storage.step, b"".join(view.tobytes() for group in views for view in group)


def feed_rows(session, x, y):
    """Returns the indices of the rejected rows."""
    messages = {}
    for index in range(len(x)):
        try:
            session.handler.feed(x[index : index + 1], y[index : index + 1])
        except MicroError as error:
            messages[index] = str(error)
    assert all("outlier" in message for message in messages.values()), messages
    return list(messages)


def insert_outliers(values, indices, outlier):
    values = values.copy()
    values[indices, 0] = outlier
    return values


def assert_skips(create, x, y, indices):
    session, expected = create(), create()
    assert feed_rows(session, x, y) == indices
    expected.handler.feed(np.delete(x, indices, 0), np.delete(y, indices, 0))
    assert get_learned_state(session) == get_learned_state(expected)


@pytest.mark.parametrize("outlier", OUTLIERS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("batch_size", [1, 8])
def test_first_consecutive_and_recurring_outliers_are_skipped(batch_size, optimizer, outlier):
    indices = [0, 1, 2, *range(50, 80), *range(200, 400, 3)]
    for x, y in ((insert_outliers(X, indices, outlier), Y), (X, insert_outliers(Y, indices, outlier))):
        assert_skips(lambda: create_session(optimizer, batch_size), x, y, indices)
    x = insert_outliers(X, indices, outlier)
    assert_skips(lambda: create_session(optimizer, batch_size, classes=2), x, LABELS, indices)


@pytest.mark.parametrize(
    "settings",
    [
        {"options": {"ram": "min"}},
        {"options": {"store_gradients": True}},
        {"train_last": 1},
        {"precision": "mixed_float16"},
        {"precision": "mixed_float16", "train_last": 1},
        {"model": build_scaled_model(Scaling(0.5))},
    ],
)
def test_every_plan_skips_the_outlier(settings):
    assert_skips(lambda: create_session(ADAM, 8, **settings), insert_outliers(X, [13, 99], 32767), Y, [13, 99])


@pytest.mark.parametrize("side", ["x", "y"])
@pytest.mark.parametrize(("rate", "momentum", "batch_size"), [(0.01, 0, 1), (0.05, 0, 1), (0.01, 0, 8), (0.01, 0.9, 8)])
def test_no_glitch_makes_sgd_diverge(rate, momentum, batch_size, side):
    x, y = np.tile(X / 3, (batch_size, 1)), np.tile(Y / 3, (batch_size, 1))
    for glitch in (10, -20, 40, 100, -255, 600, 1023):
        session = create_session(OptimizerInfo("sgd", rate, momentum=momentum), batch_size)
        data = {"x": x, "y": y}
        session.fit(**data | {side: insert_outliers(data[side], 100 * batch_size, glitch)}, epochs=1, shuffle=False)
        assert session.evaluate(x, y).loss < y.var() / 2, glitch


def test_an_outlier_is_checked_after_the_models_scaling():
    model = build_scaled_model(Scaling(0.1, 101325))
    assert_skips(lambda: create_session(SGD, 1, model), insert_outliers(X * 10 + 101325, [0, 70], 0), Y, [0, 70])


def test_an_integer_limit_is_rejected_at_a_lower_ratio():
    assert_skips(create_session, insert_outliers(X * 100 + 3500, [0, 70], 65535), Y, [0, 70])
    model = build_scaled_model(Scaling(1 / 255))
    assert_skips(lambda: create_session(model=model), insert_outliers(X * 80, [0, 70], 32767), Y, [0, 70])


def test_the_metadata_limits_the_first_sample():
    model = embed_data_metadata(build_model(), DataMetadata(largest=3.0))
    assert_skips(lambda: create_session(model=model), insert_outliers(X, [0], 50000), Y, [0])


def test_a_first_outlier_that_passed_is_retracted_by_the_next_sample():
    x, session, expected = insert_outliers(X, [0, 100], 123456), create_session(ADAM, 8), create_session(ADAM, 8)
    assert feed_rows(session, x, Y) == [1, 100]
    expected.handler.feed(np.delete(X, [0, 1, 100], 0), np.delete(Y, [0, 1, 100], 0))
    assert get_learned_state(session) == get_learned_state(expected)
    single = create_session(ADAM, 1)
    assert feed_rows(single, x[:2], Y) == [1]
    assert not any(v.any() for p in single.program.parameters for v in single.storage.optimizer_variables(p))


@pytest.mark.parametrize(
    ("optimizer", "x", "y"),
    [
        (ADAM, X * 100 + 101325, Y * 1e6),
        (OptimizerInfo("sgd", 1e-12), X * 1e5, Y),
        (ADAM, np.r_[X[:200] * 1e-4, X[200:] * 100], Y),
        (ADAM, np.r_[X[:200] * 10, X[200:] * 5000], np.r_[Y[:200] * 0, Y[200:] * 1e4]),
        (ADAM, np.r_[X[:200] * 0, X[200:] * 1e5], Y),
        (ADAM, np.r_[X[:1] * 1e5, X[1:200] * 0, X[200:] * 1e5], Y),
        (SGD, np.r_[X[:200] * 1e-6, X[200:]], Y),
    ],
)
def test_ordinary_data_trains_as_without_the_guard(optimizer, x, y):
    session, expected = create_session(optimizer), create_session(optimizer)
    expected.storage.counters[CounterIndex.OUTLIER_GUARD] = DISABLED_GUARD
    for item in (session, expected):
        item.handler.feed(x, y)
    assert get_learned_state(session) == get_learned_state(expected)


def test_the_models_target_scaling_admits_large_targets():
    model = Preprocessing(targets={0: Scaling(1e-7, 1e8)}).apply(build_model())
    model = embed_data_metadata(model, DataMetadata(scaled_outputs=True))
    assert feed_rows(create_session(SGD, 1, model), X, Y * 1e7 + 1e8) == []


def test_a_level_shift_is_accepted_after_a_delay():
    rejected = feed_rows(create_session(), np.r_[X[:100], (X[100:] + 10) * 1e4], Y)
    assert 32 <= len(rejected) < 100
    assert rejected == list(range(100, 100 + len(rejected)))


def test_adams_moments_do_not_overflow_on_a_stuck_sensor():
    session = create_session()
    session.storage.counters[CounterIndex.OUTLIER_GUARD] = DISABLED_GUARD
    before = get_learned_state(session)
    with pytest.raises(MicroError, match="overflow"):
        session.train_step(np.full((1, 3), 2e9), np.full((1, 1), -2e9))
    assert get_learned_state(session) == before


@pytest.mark.parametrize(("optimizer", "batch_size"), [(SGD, 1), (ADAM, 8)])
def test_fit_skips_outliers_and_warns_once(optimizer, batch_size, caplog):
    indices = [0, 7, 8, 399]
    session, expected = create_session(optimizer, batch_size), create_session(optimizer, batch_size)
    assert (session.handler.lookahead is not None) == (optimizer is SGD)
    history = session.fit(insert_outliers(X, indices, 4294967295), Y, epochs=2, shuffle=False)
    assert history == expected.fit(np.delete(X, indices, 0), np.delete(Y, indices, 0), epochs=2, shuffle=False)
    assert get_learned_state(session) == get_learned_state(expected)
    assert [record.args for record in caplog.records] == [(8,)]


@pytest.mark.parametrize("outlier", [65535, 1e30])
def test_a_skipped_outlier_does_not_keep_the_model_from_being_saved(outlier, tmp_path, caplog):
    session = create_session(SGD)
    session.fit(insert_outliers(X[:200], [7], outlier), Y[:200], epochs=6)
    caplog.clear()
    session.save(tmp_path / "model.tflite")
    assert not caplog.records
    np.testing.assert_allclose(micro.Session(tmp_path / "model.tflite").predict(X[:7]), Y[:7], atol=0.2)


def test_the_fit_command_reports_the_loss_of_the_samples_that_it_trained_on(tmp_path):
    np.savez(tmp_path / "data.npz", x=insert_outliers(X, [50], 1e30), y=Y)
    model = get_shared_file("cases/regressor.tflite")
    report = run_json_command(
        "fit", model, tmp_path / "data.npz", "--lr", 0.01, "--epochs", 5, "-o", tmp_path / "out.tflite"
    )
    outputs = micro.Session(tmp_path / "out.tflite").predict(np.delete(X, 50, 0))
    assert report["loss"] == pytest.approx(np.mean((outputs - np.delete(Y, 50, 0)) ** 2), rel=1e-4)


def test_fit_fails_if_most_samples_are_rejected():
    with pytest.raises(MicroError, match="300 of 400 samples were rejected"):
        create_session().fit(insert_outliers(X, range(300), 1e30), Y)


def test_train_step_raises_and_changes_nothing():
    session = create_session(ADAM, 8)
    session.train_step(X[:8], Y[:8])
    before = get_learned_state(session)
    with pytest.raises(MicroError, match="outlier"):
        session.train_step(insert_outliers(X[:8], [5], 65535), Y[:8])
    assert (get_learned_state(session), session.storage.pending) == (before, 0)


def test_the_store_neither_keeps_nor_replays_an_outlier():
    session = create_session(store=10)
    session.remember(insert_outliers(X[:5], [0], 123456), Y[:5])  # the guard has no history yet
    with pytest.raises(MicroError, match="outlier"):
        session.remember(insert_outliers(X[:1], [0], 65535), Y[:1])
    session.replay(5 * 300)
    assert (session.storage.step, session.handler.outlier_count) == (4 * 300, 300)


def test_the_guard_is_in_the_checkpoint_and_optional(tmp_path):
    session, x = create_session(), insert_outliers(X, [0], 50000)
    session.handler.feed(X, Y)
    checkpoint = decode_checkpoint(dump_checkpoint(session, tmp_path))
    (loaded := create_session()).load_checkpoint(tmp_path / "host.ckpt")
    assert feed_rows(loaded, x, Y) == [0]
    for name in ("outlier_guard", "rate_step"):
        del checkpoint.sections[compute_tag(name)]
    (tmp_path / "old.ckpt").write_bytes(encode_checkpoint(checkpoint))
    loaded.load_checkpoint(tmp_path / "old.ckpt")
    assert loaded.storage.counters[CounterIndex.OUTLIER_GUARD] == 0
    assert feed_rows(loaded, insert_outliers(X, [0], 65535), Y) == [0]


def test_a_result_that_is_not_finite_is_reported_and_keeps_the_batch(tmp_path):
    session = create_session(ADAM, 8)
    trainer, output = CTrainer(session, tmp_path), np.zeros(1, np.float32)
    trainer.train(X[:3], Y[:3])
    huge = np.full(3, 3.4e38, np.float32)
    assert trainer.evaluate(huge, Y[0]) == STATUS["NOT_FINITE"]
    assert (trainer.predict(X[0], output), trainer.pending()) == (STATUS["OK"], 3)
    session.storage.weights(session.program.parameters[-1])[...] = np.nan
    with pytest.raises(MicroError, match="output is not finite"):
        session.predict(X)
    with pytest.raises(MicroError, match="loss is not finite"):
        session.evaluate(X, Y)


@pytest.mark.parametrize("classes", [0, 2])
@pytest.mark.parametrize(("compiler", "flag"), [("clang", "-fno-honor-nans"), ("gcc", "-Ofast")])
def test_nan_is_refused_even_if_the_compiler_assumes_none(compiler, flag, classes, tmp_path):
    session = create_session(SGD, classes=classes)
    trainer = CTrainer(session, tmp_path, [*HOST_CPU_FLAGS, flag, "-w"], compiler)
    nan, output = np.full(3, np.nan, np.float32), np.zeros(2, np.float32)
    assert trainer.self_test() == STATUS["OK"]
    assert trainer.feed(nan, LABELS[0]) == STATUS["BAD_SAMPLE"]
    assert trainer.feed(X[0], nan) == STATUS["BAD_TARGET"]
    assert trainer.set_learning_rate(ctypes.c_float(np.nan)) == STATUS["BAD_RATE"]
    last = session.program.parameters[-1]
    trainer.arena[last.offset :][: 4 * last.size].view(np.float32)[-1] = np.nan
    statuses = trainer.predict(X[0], output), trainer.evaluate(X[0], LABELS[0]), trainer.feed(X[0], LABELS[0])
    assert statuses == (STATUS["NOT_FINITE"],) * 3


def test_an_export_keeps_the_history_and_passes_its_self_test(tmp_path):
    session = create_session(model=build_scaled_model(Scaling(1.0, 101325)), store=2)
    session.fit(X + 101325, Y)
    trainer = CTrainer(session, tmp_path)
    assert trainer.remember(X[0] + 106325, Y[0]) == STATUS["OUTLIER"]
    assert trainer.self_test() == STATUS["OK"]
    assert trainer.feed(X[0] + 106325, Y[0]) == STATUS["OUTLIER"]


@pytest.mark.parametrize(("optimizer", "batch_size"), [(SGD, 1), (ADAM, 8)])
def test_devices_reject_the_same_samples_as_the_host(optimizer, batch_size, tmp_path):
    session = create_session(optimizer, batch_size, get_shared_file("cases/regressor.tflite"))
    x, y = insert_outliers(X, [0, 1, 9, 20, 33, 40], OUTLIERS), insert_outliers(Y, [60, 61], 65535)
    trainer, board = CTrainer(session, tmp_path), MicroPythonBoard(session, tmp_path, x, y)
    rejected = feed_rows(session, x, y)
    assert rejected == [0, 1, 9, 20, 33, 40, 60, 61]
    expected = [STATUS["OUTLIER" if index in rejected else "OK"] for index in range(len(x))]
    assert [trainer.feed(*pair) for pair in zip(x, y)] == expected
    assert decode_checkpoint(trainer.dump_checkpoint()) == decode_checkpoint(dump_checkpoint(session, tmp_path))
    script = "print([trainer.feed(x, y) for x, y in zip(xs, ys)]); trainer.save('board.ckpt')"
    assert board.run_script(script) == [str(expected)]
    assert decode_checkpoint(board.read_file("board.ckpt")) == decode_checkpoint(trainer.dump_checkpoint())
    (tmp_path / "plain").mkdir()
    assert MicroPythonBoard(create_session(optimizer, batch_size), tmp_path / "plain", x, y, False).run_script(
        script
    ) == [str(expected)]


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_new_rate_resumes_learning_after_the_schedule(batch_size, tmp_path):
    optimizer = OptimizerInfo("sgd", 0.01, schedule=Schedule(3, warmup_steps=2))
    session, count = create_session(optimizer, batch_size), 5 * batch_size
    trainer, board = CTrainer(session, tmp_path), MicroPythonBoard(session, tmp_path, X, Y)
    session.learning_rate = 0.01  # Before the end, the schedule still scales it.
    session.handler.feed(X[:count], Y[:count])
    before = get_learned_state(session)
    with pytest.raises(MicroError, match="schedule has ended"):
        session.handler.feed(X[:1], Y[:1])
    assert (get_learned_state(session), session.storage.pending) == (before, 0)

    constant = create_session(OptimizerInfo("sgd", 0.005), batch_size, session.trained_model())
    session.learning_rate = 0.005
    session.save_checkpoint(tmp_path / "resumed.ckpt")
    (resumed := create_session(optimizer, batch_size)).load_checkpoint(tmp_path / "resumed.ckpt")
    for item in (resumed, constant):
        item.handler.feed(X, Y)
    assert get_learned_state(resumed)[1] == get_learned_state(constant)[1]

    trainer.train(X[:count], Y[:count])
    assert trainer.feed(X[0], Y[0]) == STATUS["SCHEDULE_ENDED"]
    assert trainer.set_learning_rate(ctypes.c_float(0.005)) == STATUS["OK"]
    trainer.train(X, Y)
    script = f"""
        for i in range({count}):
            trainer.feed(xs[i], ys[i])
        print(trainer.feed(xs[0], ys[0]) == model.SCHEDULE_ENDED)
        trainer.set_learning_rate(0.005)
        for x, y in zip(xs, ys):
            trainer.feed(x, y)
        trainer.save("board.ckpt")
    """
    assert board.run_script(script) == ["True"]
    assert (
        decode_checkpoint(board.read_file("board.ckpt"))
        == decode_checkpoint(trainer.dump_checkpoint())
        == decode_checkpoint(dump_checkpoint(resumed, tmp_path))
    )
