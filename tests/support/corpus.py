"""The small models in tests/models, and the larger corpus that may lie beside the checkout."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from micro.graph.training import LossInfo, OptimizerInfo, TrainingInfo

ROOT = Path(__file__).resolve().parents[2]
MODELS_DIRECTORY = ROOT / "tests" / "models"
SHARED_DIRECTORY = ROOT.parent / "shared" / "corpus"

SPARSE = LossInfo("sparse_categorical_crossentropy", from_logits=False)
LOGITS = LossInfo("sparse_categorical_crossentropy", from_logits=True)
LOSSES = {
    "autoencoder": LossInfo("mse"),
    "binary_sigmoid": LossInfo("binary_crossentropy", from_logits=False),
    "cnn_fashion": SPARSE,
    "conv1d_har": SPARSE,
    "dscnn": SPARSE,
    "fresh_zero_bias": SPARSE,
    "fresh_zero_bias_mlp": SPARSE,
    "gru_seq": SPARSE,
    "gru_seq_while": SPARSE,
    "logits_head": LOGITS,
    "lstm_seq": SPARSE,
    "lstm_seq_fused": SPARSE,
    "lstm_seq_while": SPARSE,
    "mlp_digits": SPARSE,
    "mlp_fashion": SPARSE,
    "regress_tanh": LossInfo("mse"),
    "resnet8": SPARSE,
    "torch_cnn": LOGITS,
    "torch_mlp": LOGITS,
    "two_inputs": SPARSE,
}
MODEL_NAMES = list(LOSSES)
OPTIMIZERS = {"sgd": OptimizerInfo("sgd", 0.01), "adam": OptimizerInfo("adam", 0.001)}


def get_shared_file(relative):
    """A file of the larger corpus. Skips the test if that is absent."""
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip(f"needs {SHARED_DIRECTORY}")
    return SHARED_DIRECTORY / relative


def get_model_path(name):
    file = name + (".circle" if name.startswith("torch") else ".tflite")
    return MODELS_DIRECTORY / file if (MODELS_DIRECTORY / file).exists() else get_shared_file(f"models/{file}")


def create_training_info(name, optimizer="adam", batch_size=8, **settings):
    """The settings that made the model's goldens, with `changes` applied."""
    return TrainingInfo(batch_size, LOSSES[name], OPTIMIZERS[optimizer], **settings)


@dataclass
class Golden:
    """tests/models/README.md describes the arrays."""

    arrays: dict

    @classmethod
    def load(cls, name):
        return cls(dict(np.load(get_model_path(name).with_suffix(".golden.npz"))))

    @property
    def inputs(self):
        return [self.arrays[key] for key in sorted(self.arrays) if key.startswith("x")]

    @property
    def x(self):
        return unwrap_single(self.inputs)

    @property
    def y(self):
        return self.arrays["y"]

    def list_batches(self):
        """The inputs, as a list, and the target of each of the six steps."""
        return [([x[at : at + 8] for x in self.inputs], self.y[at : at + 8]) for at in (0, 8, 16) * 2]

    def get_expected(self, optimizer, variant=""):
        """The losses of those steps, and the outputs that follow."""
        if f"{optimizer}_losses_keras_epsilon" in self.arrays:
            variant = "_keras_epsilon"
        return self.arrays[f"{optimizer}_losses{variant}"], self.arrays[f"{optimizer}_outputs{variant}"]


def unwrap_single(arrays):
    """Session takes and gives a list only for several inputs or outputs."""
    return arrays[0] if len(arrays) == 1 else list(arrays)


def to_list(arrays):
    return list(arrays) if isinstance(arrays, list | tuple) else [arrays]
