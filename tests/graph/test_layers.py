import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import corpus
from support.litert import run_litert
from support.reference import list_stored_weights

from micro.base.errors import MicroError
from micro.formats.model_reader import read_model
from micro.formats.model_writer import serialize_model
from micro.graph import layers
from micro.graph.layers import Conv1D, Conv2D, Dense, Flatten, MaxPool2D, sequential

KERAS_EQUIVALENTS = {
    "regress_tanh": ((5,), [Dense(16, "tanh"), Dense(12, "sigmoid"), Dense(3)]),
    "cnn_fashion": (
        (28, 28, 1),
        [Conv2D(8, 3, "relu"), MaxPool2D(), Conv2D(16, 3, "relu"), MaxPool2D(), Flatten(), Dense(10, "softmax")],
    ),
    "conv1d_har": (
        (128, 6),
        [
            Conv1D(16, 5, "relu"),
            layers.MaxPool1D(),
            Conv1D(24, 3, "relu"),
            layers.GlobalAveragePool(),
            Dense(6, "softmax"),
        ],
    ),
    "dscnn": (
        (49, 10, 1),
        [
            Conv2D(64, (10, 4), "relu", strides=2, padding="same"),
            *[layers.DepthwiseConv2D(3, "relu", padding="same"), Conv2D(64, 1, "relu")] * 4,
            *[layers.AveragePool2D((25, 5)), Flatten(), Dense(12, "softmax")],
        ],
    ),
}


@pytest.mark.parametrize("name", KERAS_EQUIVALENTS)
def test_outputs_match_keras_with_the_same_weights(name):
    model, golden = sequential(*KERAS_EQUIVALENTS[name]), corpus.Golden.load(name)
    for tensor, expected in zip(
        list_stored_weights(model), list_stored_weights(read_model(corpus.get_model_path(name))), strict=True
    ):
        assert tensor.shape == expected.shape
        tensor.data = expected.data
    assert_allclose(run_litert(model, golden.inputs)[0], golden.arrays["outputs"], rtol=0, atol=1e-5)


def test_weights_start_glorot_uniform_and_biases_at_zero():
    kernel, bias = list_stored_weights(sequential((8, 8, 20), [Conv2D(30, 3)]))
    limit = np.sqrt(6 / (9 * 20 + 9 * 30))
    assert_allclose(np.quantile(kernel.data, [0, 0.25, 0.5, 0.75, 1]) / limit, [-1, -0.5, 0, 0.5, 1], atol=0.05)
    assert not bias.data.any()


def test_the_seed_determines_the_weights():
    first, again, other = (serialize_model(sequential((4,), [Dense(3)], seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_layers_are_named_as_in_keras():
    model = sequential((4,), [Dense(3), Dense(2)])
    assert [t.name for t in list_stored_weights(model)] == [
        "dense/kernel",
        "dense/bias",
        "dense_1/kernel",
        "dense_1/bias",
    ]


@pytest.mark.parametrize(
    ("shape", "layer", "cause"),
    [
        ((0,), Dense(3), "each dimension of the input"),
        ((4,), Dense(0), "the width of dense"),
        ((4,), Dense(3, "gelu"), "unknown activation 'gelu'"),
        ((4,), Conv2D(3, 3), r"needs \(height, width, channels\)"),
        ((4, 4, 1), Conv1D(3, 3), r"needs \(time steps, channels\)"),
        ((4, 4, 1), Conv2D(3, 5), "larger than its input"),
        ((4, 4, 1), Conv2D(3, 3, strides=0), "window and strides"),
        ((4, 4, 1), Conv2D(3, 3, padding="full"), "unknown padding"),
        ((4,), layers.GlobalAveragePool(), "needs an image or a sequence"),
    ],
)
def test_a_layer_that_cannot_be_built_is_refused(shape, layer, cause):
    with pytest.raises(MicroError, match=cause):
        sequential(shape, [layer])
