"""OMTrainingStorage and OMTrainingHandler, and the compiled kernels behind them."""

import os
import platform
import subprocess
import sys
import threading
from functools import cache

import numpy as np
import pytest
from support.checks import prepare_session
from support.corpus import ROOT, Golden, create_training_info, get_model_path

import micro
from micro.backends.host.library import compile_kernels
from micro.backends.host.target import Target
from micro.kernels.contracts import ENTRY_POINTS
from micro.kernels.optimizers import Optimizer


def create_session(name, optimizer="adam", batch_size=8, **settings):
    return prepare_session(get_model_path(name), create_training_info(name, optimizer, batch_size, **settings), None)


def load_rows(name):
    golden = Golden.load(name)
    return golden.x.reshape(24, -1), golden.y.reshape(24, -1).astype(np.float32)


def list_optimizer_variables(session):
    storage = session.storage
    return [view for parameter in session.program.parameters for view in storage.optimizer_variables(parameter)]


def get_weight_bytes(session):
    return b"".join(session.storage.weights(parameter).tobytes() for parameter in session.program.parameters)


def test_the_storage_is_views_of_one_arena_of_the_reported_size():
    session = create_session("cnn_fashion")
    storage = session.storage
    assert storage.arena.nbytes == session.plan.arena_bytes
    assert sum(view.nbytes for view in list_optimizer_variables(session)) == session.plan.optimizer_bytes
    for parameter in session.program.parameters:
        np.testing.assert_array_equal(storage.weights(parameter), parameter.tensor.data)
        views = (storage.weights(parameter), *storage.optimizer_variables(parameter))
        assert all(np.shares_memory(view, storage.arena) for view in views)


@pytest.mark.parametrize("name", ["mlp_digits", "cnn_fashion"])
def test_reset_drops_the_batch_and_keeps_the_moments(name):
    (x, y), plain, interrupted = load_rows(name), create_session(name), create_session(name)
    for session in (plain, interrupted):
        session.handler.feed(x[:8], y[:8])
    interrupted.handler.feed(x[16:19], y[16:19])
    assert interrupted.storage.pending == 3
    interrupted.handler.reset()
    assert (interrupted.storage.pending, interrupted.storage.step) == (0, 1)
    for session in (plain, interrupted):
        session.handler.feed(x[8:16], y[8:16])
    assert get_weight_bytes(interrupted) == get_weight_bytes(plain)


def test_full_reset_starts_the_optimizer_again_on_the_trained_weights():
    (x, y), session = load_rows("mlp_digits"), create_session("mlp_digits")
    session.handler.feed(x[:11], y[:11])
    assert all(view.any() for view in list_optimizer_variables(session))
    session.handler.full_reset()
    assert session.storage.step == 0
    assert not any(view.any() for view in list_optimizer_variables(session))
    fresh = micro.Session(session.trained_model())
    fresh.set_train_info(session.get_train_info())
    fresh.prepare()
    for item in (session, fresh):
        item.handler.feed(x, y)
    assert get_weight_bytes(session) == get_weight_bytes(fresh)


def test_an_unknown_optimizer_is_an_error_and_changes_no_weight():
    (x, y), session = load_rows("mlp_digits"), create_session("mlp_digits")
    table, before = session.program.table, get_weight_bytes(session)
    begin = list(ENTRY_POINTS).index("begin_update") | (1 + len(ENTRY_POINTS["begin_update"].parameters)) << 8
    index = (
        int(np.flatnonzero(table == begin)[-1]) + 1 + list(ENTRY_POINTS["begin_update"].parameters).index("optimizer")
    )
    assert table[index] == Optimizer.ADAM == session.handler.optimizer
    table[index] = 99
    with pytest.raises(micro.MicroError, match="unknown optimizer"):
        session.handler.feed(x[:8], y[:8])
    assert get_weight_bytes(session) == before
    assert session.storage.pending == 0


def test_the_handler_refuses_rows_that_compiled_code_would_misread():
    (x, y), handler = load_rows("mlp_digits"), create_session("mlp_digits").handler
    for bad in ((x[:, :-1], y), (x.astype(np.float64), y), (x, y[:-1]), (np.asfortranarray(x), y)):
        with pytest.raises(micro.MicroError, match="contiguous float32"):
            handler.feed(*bad)


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 1000, 70_000])
def test_each_epoch_is_a_new_permutation(size):
    session = create_session("mlp_digits")
    first = session.handler.get_shuffled_indices(0, size, size)
    np.testing.assert_array_equal(np.sort(first), np.arange(size))
    session.fit(*load_rows("mlp_digits"))
    second = session.handler.get_shuffled_indices(0, size, size)
    if size >= 1000:
        for order in (np.arange(size), second, np.roll(first, 1)):
            assert abs(np.corrcoef(first, order)[0, 1]) < 4 / np.sqrt(size)


def test_trainers_in_two_threads_do_not_disturb_each_other():
    data, (alone, *pair) = load_rows("cnn_fashion"), [create_session("cnn_fashion") for _ in range(3)]
    alone.fit(*data, epochs=20)
    threads = [threading.Thread(target=session.fit, args=(*data, 20)) for session in pair]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [get_weight_bytes(session) for session in pair] == [get_weight_bytes(alone)] * 2


DIGESTS = """
import hashlib
from support.checks import prepare_session
from support.corpus import SPARSE, Golden, create_training_info, get_model_path
from support.devices import generate_rows
from support.quantizer import build_all_kernels_model
from micro import OptimizerInfo, TrainingInfo

def hash_weights(session):
    weights = map(session.storage.weights, session.program.parameters)
    return hashlib.sha256(b"".join(array.tobytes() for array in weights)).hexdigest()

for name in ("mlp_digits", "cnn_fashion", "fresh_zero_bias", "conv1d_har", "gru_seq", "regress_tanh"):
    for setting in (("sgd", 1), ("adam", 8)):
        for precision in ("float32", "mixed_float16"):
            info, golden = create_training_info(name, *setting, precision=precision), Golden.load(name)
            session = prepare_session(get_model_path(name), info, None)
            session.fit(golden.x.reshape(24, -1), golden.y.reshape(24, -1).astype("float32"), epochs=2)
            print(name, setting, precision, hash_weights(session))
session = prepare_session(build_all_kernels_model(), TrainingInfo(2, SPARSE, OptimizerInfo("adam", 0.01), 1))
x, y = generate_rows(session, 20)
session.handler.feed(6 * x - 3, y)
print("int8", hash_weights(session))
"""


@cache
def compute_digests(**settings):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests"))), **settings}
    return subprocess.run([sys.executable, "-c", DIGESTS], env=environment, capture_output=True, check=True).stdout


@pytest.mark.skipif(not Target.detect_host().triple.startswith("x86_64"), reason="runs x86-64 code")
@pytest.mark.parametrize("cpu", ["haswell", "x86-64-v2", "x86-64"])  # The last two have neither F16C nor FMA.
def test_a_build_for_an_older_cpu_gives_the_same_bits(cpu):
    if cpu == "haswell" and not Target.detect_host().has_masks:
        pytest.skip("needs AVX-512, to have a wider build to compare with")
    expected = compute_digests()
    assert expected.count(b"\n") == 25
    assert compute_digests(NUMBA_CPU_NAME=cpu) == expected


@pytest.mark.skipif(platform.system() != "Linux", reason="reads an ELF header")
def test_the_kernels_compile_for_aarch64():
    code = compile_kernels(Target("aarch64-unknown-linux-gnu", "cortex-a72", ""), "float32")
    assert (code[:4], int.from_bytes(code[18:20], "little")) == (b"\x7fELF", 183)
