"""Which biases `biases="auto"` restores where the results of layers are summed."""

import numpy as np
import pytest
from support.checks import TOLERANCE, compute_relative_error, prepare_session
from support.corpus import MODELS_DIRECTORY, ROOT
from support.graphs import Problem
from support.model_builder import RELU, ModelBuilder
from support.reference import Reference

from micro.formats.model_reader import read_model
from micro.graph.training import LossInfo, OptimizerInfo, TrainingInfo

SIMPLE_RNN = ROOT / "tests" / "compatibility" / "released" / "simple_rnn.tflite"
INFO = TrainingInfo(1, LossInfo("mse"), OptimizerInfo("sgd", 0.05))
UNITS = 4


def test_simple_rnn_matches_keras():
    keras, session = (
        np.load(ROOT / "tests" / "cases" / "simple_rnn_bias_a.keras.npz"),
        prepare_session(SIMPLE_RNN, INFO, None),
    )
    losses = [session.train_step(keras["x"][row : row + 1], keras["y"][row : row + 1]) for row in range(8)]
    np.testing.assert_allclose(losses, keras["losses"], rtol=1e-5)
    assert session.plan.layers[0].trainable == 28


@pytest.mark.parametrize(
    ("path", "parameter_count"),
    [
        (SIMPLE_RNN, 28),
        (MODELS_DIRECTORY / "lstm_seq_while.tflite", 416),
        (MODELS_DIRECTORY / "gru_seq_while.tflite", 336),
    ],
)
def test_fresh_while_loop_has_the_parameter_count_of_keras(path, parameter_count):
    model = read_model(path)
    for operator in model.graphs[-1].operators:
        if operator.code == "FULLY_CONNECTED":
            operator.inputs[2] = None
        elif operator.code == "ADD" and (bias := operator.inputs[1]).data is not None and bias.size > 1:
            bias.data = np.zeros_like(bias.data)
    assert prepare_session(model, INFO, "auto").plan.layers[0].trainable == parameter_count


class Builder(ModelBuilder):
    """Builds a model as its author wrote it or, with `is_converted`, as the converter stores it."""

    def __init__(self, is_converted, keeps_zero_biases):
        super().__init__()
        self.is_converted, self.keeps_zero_biases = is_converted, keeps_zero_biases

    def create_weights(self, inputs, bias, units=UNITS):
        """`bias` is "trained", "zero" or None."""
        kernel, trained = self.add_dense_weights(inputs, units)
        has_zero_bias = self.keeps_zero_biases if self.is_converted else bias == "zero"
        return kernel, trained if bias == "trained" else self.add_floats(np.zeros(units)) if has_zero_bias else None

    def add_biased_dense(self, x, bias, units=UNITS, **options):
        return self.add_dense(x, weights=self.create_weights(x.shape[-1], bias, units), **options)


def build_sum(builder, *biases, code="ADD"):
    x = builder.add_input(3)
    total, *terms = (builder.add_biased_dense(x, bias) for bias in biases)
    for term in terms:
        total = builder.add_op(code, total, term)
    return builder.add_op("TANH", total)


def build_residual(builder, stem_bias):
    stem = builder.add_biased_dense(builder.add_input(3), stem_bias)
    return builder.add_op(
        "ADD", stem, builder.add_biased_dense(builder.add_biased_dense(stem, "zero", activation=RELU), "zero")
    )


def build_reused_addend(builder):
    x = builder.add_input(3)
    addend = builder.add_biased_dense(x, "zero")
    return builder.add_op("MUL", builder.add_op("ADD", addend, builder.add_biased_dense(x, "trained")), addend)


def build_scalar_addend(builder):
    x = builder.add_input(3)
    return builder.add_op("ADD", builder.add_biased_dense(x, "zero"), builder.add_biased_dense(x, "trained", units=1))


def build_recurrence(builder, cell, input_bias, step_count=3, depth=1):
    """Unrolled. "gru" resets the state's product, and has two biases. "gru_reset_before" has one."""
    sequence = list(builder.add_multi_output_op("UNPACK", builder.add_input(step_count, 3), num=step_count, axis=1))
    gate_count = 1 if cell == "rnn" else 2

    def split_gates(x):
        return builder.add_multi_output_op("SPLIT", builder.add_ints(1), x, num_splits=2)

    for _ in range(depth):
        input_weights = builder.create_weights(sequence[0].shape[1], input_bias, gate_count * UNITS)
        if cell == "gru":
            state_weights = builder.create_weights(UNITS, "zero", 2 * UNITS)
        else:
            state_weights = [builder.create_weights(UNITS, None) for _ in range(gate_count)]
        state = builder.add_op("FILL", builder.add_ints([1, UNITS]), builder.add_floats(0))
        for index, x in enumerate(sequence):
            from_input = builder.add_dense(x, weights=input_weights)
            if cell == "rnn":
                from_state = builder.add_dense(state, weights=state_weights[0])
            elif cell == "gru":
                (gate, from_input), products = split_gates(from_input), builder.add_dense(state, weights=state_weights)
                state_gate, candidate = split_gates(products)
                from_state = builder.add_op(
                    "MUL", builder.add_op("LOGISTIC", builder.add_op("ADD", gate, state_gate)), candidate
                )
            else:
                gate, from_input = split_gates(from_input)
                reset = builder.add_op(
                    "LOGISTIC", builder.add_op("ADD", gate, builder.add_dense(state, weights=state_weights[0]))
                )
                from_state = builder.add_dense(builder.add_op("MUL", reset, state), weights=state_weights[1])
            state = sequence[index] = builder.add_op("TANH", builder.add_op("ADD", from_input, from_state))
    return state


CASES = {
    "bias on the left": lambda builder: build_sum(builder, "trained", None),
    "bias on the right": lambda builder: build_sum(builder, None, "trained"),
    "difference": lambda builder: build_sum(builder, None, "trained", code="SUB"),
    "three addends": lambda builder: build_sum(builder, None, None, "trained"),
    "two fresh branches": lambda builder: build_sum(builder, "zero", "zero"),
    "product": lambda builder: build_sum(builder, "zero", "trained", code="MUL"),
    "fresh residual block": lambda builder: build_residual(builder, "zero"),
    "fresh residual block on a trained stem": lambda builder: build_residual(builder, "trained"),
    "reused addend": build_reused_addend,
    "scalar addend": build_scalar_addend,
} | {
    f"{cell}, {bias} bias, {step_count} steps, depth {depth}": (
        lambda builder, settings=(cell, bias, step_count, depth): build_recurrence(builder, *settings)
    )
    for cell in ("rnn", "gru", "gru_reset_before")
    for bias in ("trained", "zero")
    for step_count, depth in ((3, 1), (3, 2), (1, 1))
    if step_count > 1 or cell == "rnn"
}


@pytest.mark.parametrize("keeps_zero_biases", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_converted_model_trains_like_the_original(case, keeps_zero_biases):
    original, converted = (Builder(is_converted, keeps_zero_biases) for is_converted in (False, True))
    for builder in (original, converted):
        builder.build_model(CASES[case](builder))
    session, reference = prepare_session(converted.model, INFO, "auto"), Reference(original.model, INFO)
    assert session.plan.parameter_bytes == 4 * sum(tensor.size for tensor in reference.weights)
    for seed in range(3):
        inputs, targets = Problem(original, INFO).generate_batch(seed)
        session.train_step(inputs[0], targets[0])
        reference.train_step(inputs, targets)
    assert compute_relative_error([session.predict(inputs[0])], reference.predict(inputs)) <= TOLERANCE
