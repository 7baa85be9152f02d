"""What trains, and how batches are formed."""

import io
import json
import os
import pickle
import platform
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import corpus
from support.checks import (
    TOLERANCE,
    assert_trains_like_reference,
    compute_relative_error,
    find_changed_constants,
    get_constants,
    prepare_session,
)
from support.corpus import ROOT, Golden
from support.executors import pack_sample
from support.graphs import BATCH_SIZES, OPTIMIZERS, Problem
from support.model_builder import RELU, SAME, ModelBuilder
from support.reference import Reference, list_stored_weights

from micro import Board, LossInfo, MicroError, OptimizerInfo, Schedule, Session, TrainingInfo, layers, sequential
from micro.backends.host.library import load_object_files
from micro.backends.host.target import Target
from micro.compiler.driver import compile_model
from micro.formats.model_reader import read_model

SCHEDULES = ["mlp_digits", "cnn_fashion", "gru_seq", "two_inputs"]  # whole batches, single samples, loops, branches


def build_five_layer_model():
    """A model, and the kernel and bias of each layer."""
    builder = ModelBuilder()
    x = builder.add_conv(builder.add_input(7, 7, 2), 5, (2, 2), RELU)
    x = builder.add_pool("MAX_POOL_2D", x, (2, 2), strides=(2, 2))
    x = builder.add_op(
        "ADD", x, builder.add_conv(builder.add_depthwise(x, 1, (3, 3), RELU, padding=SAME), 5, (1, 1), RELU)
    )
    weights = list_stored_weights(
        builder.build_model(builder.add_dense(builder.add_dense(builder.add_reshape(x, 1, -1), 40, RELU), 3)).model
    )
    return builder, list(zip(weights[::2], weights[1::2]))


@given(
    st.none() | st.integers(1, 6), st.sets(st.integers(-5, 4)), st.booleans(), BATCH_SIZES, st.sampled_from(OPTIMIZERS)
)
def test_only_the_chosen_weights_train(train_last, freeze, biases_only, batch_size, optimizer):
    builder, pairs = build_five_layer_model()
    chosen = [pairs[index] for index in range(5)[-(train_last or 5) :] if not {index, index - 5} & freeze]
    info = TrainingInfo(
        batch_size, optimizer=optimizer, train_last=train_last, freeze=(*freeze,), biases_only=biases_only
    )
    problem = Problem(builder, info)
    if not chosen:
        with pytest.raises(MicroError, match="nothing is left to train"):
            prepare_session(problem.model, info)
    else:
        trainable = [tensor for pair in chosen for tensor in pair[biases_only:]]
        assert_trains_like_reference(problem, [problem.generate_batch(0), problem.generate_batch(1)], trainable)


def test_freezing_by_name():
    model = sequential((4,), [layers.Dense(5, "tanh"), layers.Dense(5, "tanh"), layers.Dense(2)])
    session = prepare_session(model, TrainingInfo(freeze=("dense_1",)))
    session.train_step(np.ones((1, 4)), np.ones((1, 2)))
    assert find_changed_constants(model, session.trained_model()) == {
        "dense/kernel",
        "dense/bias",
        "dense_2/kernel",
        "dense_2/bias",
    }
    with pytest.raises(MicroError, match=r"no layer 'conv'.*'dense', 1 'dense_1', 2 'dense_2'"):
        prepare_session(model, TrainingInfo(freeze=("conv",)))


@pytest.mark.parametrize(
    ("name", "recurrent"),
    [("gru_seq", 336), ("gru_seq_while", 336), ("lstm_seq", 416), ("lstm_seq_while", 416), ("lstm_seq_fused", 416)],
)
def test_a_recurrent_layer_counts_as_one(name, recurrent):
    plan = prepare_session(
        corpus.get_model_path(name), corpus.create_training_info(name, train_last=1), biases=None
    ).plan
    assert [(layer.trainable, layer.frozen) for layer in plan.layers] == [(0, recurrent), (27, 0)]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("name", ["mlp_digits", "conv1d_har", "lstm_seq_fused"])
def test_fit_trains_on_the_short_last_batch(name, reduction):
    golden, model = Golden.load(name), read_model(corpus.get_model_path(name))
    info = TrainingInfo(5, replace(corpus.SPARSE, reduction=reduction), OptimizerInfo("sgd", 0.01, momentum=0.5))
    session, reference = prepare_session(model, info), Reference(model, info)
    history = session.fit(golden.x[:12], golden.y[:12], epochs=2, shuffle=False)
    parts = [slice(0, 5), slice(5, 10), slice(10, 12)]
    losses = [[reference.train_step([golden.x[part]], [golden.y[part]]) for part in parts] for _ in range(2)]
    assert_allclose(history.loss, np.average(losses, axis=1, weights=[5, 5, 2]), rtol=TOLERANCE)
    weights = get_constants(session.trained_model())
    assert (
        compute_relative_error([weights[t.name] for t in reference.weights], list(reference.weights.values()))
        <= TOLERANCE
    )


@pytest.mark.parametrize("name", SCHEDULES)
def test_evaluate_gives_the_loss_and_accuracy_of_the_outputs(name):
    golden = Golden.load(name)
    outputs, session = (
        golden.arrays["outputs"],
        prepare_session(corpus.get_model_path(name), corpus.create_training_info(name)),
    )
    loss, accuracy = session.evaluate(golden.x, golden.y)
    assert_allclose(loss, -np.log(outputs[np.arange(len(outputs)), golden.y]).mean(), rtol=TOLERANCE)
    assert_allclose(accuracy, np.mean(outputs.argmax(axis=1) == golden.y))


@pytest.mark.parametrize("train_last", [None, 1])
@pytest.mark.parametrize("ram", [None, "min"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_predicting_in_mid_batch_disturbs_nothing(name, ram, train_last):
    golden, info = Golden.load(name), corpus.create_training_info(name, batch_size=5, train_last=train_last)
    calm, disturbed = (prepare_session(corpus.get_model_path(name), info, ram=ram) for _ in range(2))
    for row in range(12):
        for session in (calm, disturbed):
            session.handler.feed(pack_sample(golden.inputs, row)[None], pack_sample([golden.y], row)[None])
        disturbed.predict(golden.x)
        disturbed.evaluate(golden.x, golden.y)
    for session in (calm, disturbed):
        session.handler.update_weights()
    assert calm.storage.step == disturbed.storage.step == 3
    assert calm.handler.loss == disturbed.handler.loss
    assert not find_changed_constants(calm.trained_model(), disturbed.trained_model())


@pytest.mark.parametrize(
    ("last", "name", "target"), [("softmax", corpus.SPARSE.name, [1]), ("sigmoid", "binary_crossentropy", [[0, 1]])]
)
def test_cross_entropy_is_taken_from_the_logits(last, name, target):
    """The probability of the right answer rounds to zero here, and the loss and gradient must not mind."""
    model = sequential((1,), [layers.Dense(2, last)])
    kernel, _ = list_stored_weights(model)
    kernel.data = np.array([[500], [-500]], np.float32)
    session = prepare_session(model, TrainingInfo(1, LossInfo(name), OptimizerInfo("sgd", 1)))
    loss, step = (1000, 1) if last == "softmax" else (500, 0.5)
    assert session.train_step(np.ones((1, 1)), np.array(target)) == loss
    assert_array_equal(get_constants(session.trained_model())[kernel.name], [[500 - step], [step - 500]])


COUNT_ALLOCATIONS = """
import ctypes, json, sys
import numpy as np
from support import corpus
from support.checks import prepare_session
from support.executors import pack_sample

counter, results = ctypes.CDLL(None), {}

def count_allocations(function, *arguments):
    return counter.count_allocations(function, *map(ctypes.c_int64, arguments))

for name in sys.argv[1:]:
    for precision in ("float32", "mixed_float16"):
        info = corpus.create_training_info(name, batch_size=2, precision=precision)
        session = prepare_session(corpus.get_model_path(name), info)
        golden, counts, library = corpus.Golden.load(name), [], session.handler.library
        x, y = (np.stack([pack_sample(side, row) for row in range(24)]) for side in (golden.inputs, [golden.y]))
        run_samples = library.run_samples
        library.run_samples = lambda *arguments: counts.append(count_allocations(run_samples, *arguments))
        session.handler.feed(x, y)
        library.run_samples = run_samples
        results[f"{name} {precision}"] = counts, session.storage.step > 0
control = count_allocations(counter.strdup, ctypes.addressof(text := ctypes.create_string_buffer(b"x")), 0, 0, 0, 0)
print(json.dumps([control, results]))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or not shutil.which("gcc"), reason="needs glibc and gcc")
def test_steps_allocate_nothing(tmp_path):
    """A preloaded library counts calls of the allocator inside the compiled loop. strdup shows that it sees them."""
    tests_directory, counter = ROOT / "tests", tmp_path / "counter.so"
    subprocess.run(["gcc", "-shared", "-fPIC", tests_directory / "support/allocations.c", "-o", counter], check=True)
    search_path = os.pathsep.join(map(str, (tests_directory.parent, tests_directory)))
    environment = os.environ | {"LD_PRELOAD": str(counter), "PYTHONPATH": search_path}
    output = subprocess.check_output([sys.executable, "-c", COUNT_ALLOCATIONS, *SCHEDULES], env=environment)
    control_count, results = json.loads(output)
    assert control_count == 1
    assert list(results.values()) == [[[0], True]] * 2 * len(SCHEDULES)


def test_the_compiled_kernels_cannot_reach_an_allocator():
    """They call nothing outside themselves but what copies or multiplies, so no allocation hides from Python."""
    elf = pytest.importorskip("elftools.elf.elffile")
    for code in load_object_files(Target.detect_host()).values():
        if not code.startswith(b"\x7fELF"):
            pytest.skip("the host's objects are not ELF")
        symbols = elf.ELFFile(io.BytesIO(code)).get_section_by_name(".symtab").iter_symbols()
        outside = {symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF" and symbol.name}
        assert outside <= {
            "memcpy",
            "memmove",
            "memset",
            "fmaf",
            "_GLOBAL_OFFSET_TABLE_",
        }


def test_weights_that_are_also_a_plain_operand_are_refused_unless_frozen():
    builder = ModelBuilder()
    weights = builder.add_dense_weights(3, 3)
    hidden = builder.add_op("MUL", builder.add_dense(builder.add_input(3), weights=weights), weights[1])
    model = builder.build_model(builder.add_dense(hidden, 2)).model
    with pytest.raises(MicroError, match="plain operand of MUL"):
        compile_model(model, TrainingInfo())
    assert len(compile_model(model, TrainingInfo(train_last=1)).parameters) == 2


@pytest.mark.parametrize("name", ["mlp_digits", "two_inputs"])
def test_a_step_takes_arrays_of_any_form_after_any_other(name):
    """Steps reuse what they know of the last one's shapes and types."""
    golden, info = Golden.load(name), corpus.create_training_info(name, batch_size=2)
    stepped, fitted = (prepare_session(corpus.get_model_path(name), info) for _ in range(2))
    forms = [np.asarray, np.asfortranarray, np.float64, np.ndarray.tolist, list, np.asarray]
    index = 0
    for form, count in [(form, 2) for form in forms] + [(np.asarray, 1)]:
        for _ in range(2):
            rows = np.arange(index, index := index + count) % len(golden.y)
            x, y = [part[rows] for part in golden.inputs], golden.y[rows]
            given = [form(part) for part in x]
            loss = stepped.train_step(given if len(given) > 1 else given[0], form(y))
            assert loss == fitted.fit(x, y, shuffle=False).loss[0]
    assert_array_equal(*(session.predict(golden.inputs) for session in (stepped, fitted)))


def test_a_repeated_step_still_names_a_bad_value():
    session = prepare_session(corpus.get_model_path("mlp_digits"), corpus.create_training_info("mlp_digits"))
    x, y = np.zeros((2, 64)), np.array([1, 2])
    session.train_step(x, y)
    with pytest.raises(MicroError, match="sample 1 of y: the value 10 is not an integer label from 0 to 9"):
        session.train_step(x, y + 8)
    with pytest.raises(MicroError, match=r"sample 0 of x: the value 1e\+300 is not a finite float32"):
        session.train_step(x + 1e300, y)
    assert session.storage.step == 1


@pytest.mark.parametrize(
    ("invalid_call", "cause"),
    [
        (lambda s: TrainingInfo(loss="mse"), "loss takes a micro.LossInfo"),
        (lambda s: TrainingInfo(optimizer="adam"), "optimizer takes a micro.OptimizerInfo"),
        (lambda s: TrainingInfo(trainable_ops=2), "must be a tuple"),
        (lambda s: sequential(64, []), "must be a tuple"),
        (lambda s: Session(b"TFL3"), "takes a model file's path"),
        (lambda s: OptimizerInfo(schedule="cosine"), "schedule takes a micro.Schedule"),
        (lambda s: Session(s.model).set_train_info({"batch_size": 4}), "takes a micro.TrainingInfo"),
        (lambda s: Board("mine", "112K", "384K"), "numbers of bytes"),
        (lambda s: s.fit(np.ones((4, 2)), np.ones((4, 2)), validation=0.2), "a pair"),
        (lambda s: s.evaluate_metric("accuracy", np.ones((4, 2)), np.eye(2)), "the targets have the shape"),
        (lambda s: s.evaluate_metric("accuracy", np.ones((2, 2)), ["sit", "walk"]), "must hold numbers"),
    ],
)
def test_invalid_calls_are_refused(invalid_call, cause):
    session = Session(sequential((2,), [layers.Dense(2)]))
    session.set_train_info(TrainingInfo())
    session.prepare()
    with pytest.raises(MicroError, match=cause):
        invalid_call(session)


def test_settings_may_be_numpys_integers():
    def train_with_type(integer_type):
        optimizer = OptimizerInfo(schedule=Schedule(integer_type(30), warmup_steps=integer_type(1)))
        session = Session(sequential((2,), [layers.Dense(64, "relu"), layers.Dense(2)]))
        session.set_train_info(
            TrainingInfo(integer_type(4), optimizer=optimizer, store=integer_type(99), seed=integer_type(1))
        )
        session.prepare()
        return session.fit(np.ones((9, 2)), np.ones((9, 2)), epochs=integer_type(3)).loss

    assert train_with_type(np.int64) == train_with_type(np.int8) == train_with_type(int)


def test_an_error_can_cross_between_processes():
    with pytest.raises(MicroError) as error:
        prepare_session(corpus.get_model_path("mlp_digits"), corpus.create_training_info("mlp_digits"), ram=12_000)
    copy = pickle.loads(pickle.dumps(error.value))
    assert (type(copy), str(copy), vars(copy)) == (type(error.value), str(error.value), vars(error.value))


@pytest.mark.skipif(os.name == "nt", reason="needs Unix permissions")
def test_saving_over_a_private_file_keeps_it_private(tmp_path):
    (path := tmp_path / "model.tflite").touch(0o600)
    Session(corpus.get_model_path("mlp_digits")).save(path)
    assert path.stat().st_mode & 0o777 == 0o600
