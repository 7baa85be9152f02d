"""The real onert, through its C API. It can crash, so it runs in a process of its own.

Its wheel needs Python 3.12, which tools/fetch_onert.py installs in .onert. This file runs there too.

.onert/bin/python onert.py MODEL BATCHES.npz prints the model's training info and the loss of each step, as JSON.
"""

import ctypes
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

ONERT_RUNS = [
    "mlp_mse_adam",
    "mlp_mse_sgd_sum",
    "mlp_logits_cce_sgd",
    "mlp_softmax_cce_adam_last2",
    "cnn_softmax_cce_adam",
]
ONERT_PYTHON = Path(__file__).parents[2] / ".onert/bin/python"


class TrainInfo(ctypes.Structure):
    _fields_ = (
        ("learning_rate", ctypes.c_float),
        ("batch_size", ctypes.c_uint32),
        ("loss", ctypes.c_int),
        ("reduction", ctypes.c_int),
        ("optimizer", ctypes.c_int),
        ("trainable_ops", ctypes.c_int32),
    )


def train_with_onert(model, x, y):
    """x and y hold one batch for each step."""
    batches = model.with_suffix(".npz")
    np.savez(batches, x=x.astype(np.float32), y=y.astype(np.float32))
    command = [ONERT_PYTHON, "-I", __file__, model, batches]  # -I keeps this file from hiding the package
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def train_with_microtrain(model, x, y):
    package = Path(importlib.util.find_spec("onert").origin).parent
    library, session = ctypes.CDLL(str(package / "native" / "libonert.so")), ctypes.c_void_p()
    library.nnfw_create_session(ctypes.byref(session))

    def call(name, *arguments):
        status = getattr(library, "nnfw_" + name)(session, *arguments)
        assert status == 0, f"nnfw_{name} returned {status}"

    info, loss, losses, output = TrainInfo(), ctypes.c_float(), [], np.zeros_like(y[0])
    call("load_model_from_file", model.encode())
    call("set_available_backends", b"train")
    call("train_get_traininfo", ctypes.byref(info))
    call("train_prepare")
    for inputs, targets in zip(x, y):
        call("train_set_input", 0, ctypes.c_void_p(inputs.ctypes.data), None)
        call("train_set_expected", 0, ctypes.c_void_p(targets.ctypes.data), None)
        call("train_set_output", 0, 0, ctypes.c_void_p(output.ctypes.data), ctypes.c_size_t(output.nbytes))
        call("train", ctypes.c_bool(True))
        call("train_get_loss", 0, ctypes.byref(loss))
        losses.append(loss.value)
    return {"losses": losses, **{name: getattr(info, name) for name, _ in TrainInfo._fields_}}


if __name__ == "__main__":
    print(json.dumps(train_with_microtrain(sys.argv[1], **np.load(sys.argv[2]))))
