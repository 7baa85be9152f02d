"""Builds test models one operator at a time, with random weights. The reference supplies each output's shape."""

import math

import numpy as np

from micro.graph.model import Graph, Model, Operator, Tensor
from support.reference import get_stored_value
from support.reference_ops import OPERATORS

NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)
SAME, VALID = 0, 1


class ModelBuilder:
    def __init__(self, seed=0):
        self.graph = Graph()
        self.random = np.random.default_rng(seed)
        self.probe = {}  # each computed tensor's value on one sample

    def __repr__(self):
        """What hypothesis prints for a failing example."""

        def show(tensor):
            is_index = tensor and tensor.data is not None and (tensor.dtype == "int32" or tensor.size == 1)
            return tensor and (str(tensor.data.tolist()) if is_index else f"{tensor.name}{list(tensor.shape)}")

        lines = [
            f"{', '.join(map(show, op.outputs))} = ({', '.join(str(show(t)) for t in op.inputs)}) {op.options}"
            for op in self.graph.operators
        ]
        return "\n".join(["", *lines, f"outputs: {[tensor.name for tensor in self.graph.outputs]}"])

    @property
    def model(self):
        return Model([self.graph])

    def build_model(self, *outputs):
        self.graph.outputs = list(outputs)
        return self

    def make_name(self, kind):
        return f"{kind.lower()}_{len(self.graph.tensors)}"

    def add_input(self, *shape):
        tensor = self.graph.add_input(self.make_name("input"), (1, *shape))
        self.probe[tensor] = self.random.normal(size=tensor.shape)
        return tensor

    def add_ints(self, values):
        return self.graph.add_constant(self.make_name("ints"), np.array(values, np.int32))

    def add_floats(self, values, kind="constant"):
        return self.graph.add_constant(self.make_name(kind), np.array(values, np.float32))

    def add_kernel(self, shape, fan_in):
        return self.add_floats(self.random.normal(size=shape) / math.sqrt(fan_in), "kernel")

    def add_bias(self, size):
        return self.add_floats(self.random.uniform(-0.5, 0.5, size), "bias")

    def add_state(self, size):
        return self.graph.add_tensor(Tensor(self.make_name("state"), (1, size), is_variable=True))

    def add_multi_output_op(self, code, *inputs, **options):
        """Appends an operator, and returns all its outputs."""
        values = [t and (self.probe[t] if t in self.probe else get_stored_value(t)) for t in inputs]
        results = OPERATORS[code](*values, **options)
        outputs = []
        for result in results if isinstance(results, list) else [results]:
            dtype = "float32" if result.dtype.kind == "f" else "int32"
            outputs.append(self.graph.add_tensor(Tensor(self.make_name(code), result.shape, dtype)))
            self.probe[outputs[-1]] = result
        self.graph.operators.append(Operator(code, list(inputs), outputs, options))
        return outputs

    def add_op(self, code, *inputs, **options):
        (output,) = self.add_multi_output_op(code, *inputs, **options)
        return output

    def add_reshape(self, x, *shape):
        return self.add_op("RESHAPE", x, self.add_ints(shape))

    def add_transpose(self, x, *order):
        return self.add_op("TRANSPOSE", x, self.add_ints(order))

    def add_dense_weights(self, inputs, units, has_bias=True):
        return self.add_kernel((units, inputs), inputs), self.add_bias(units) if has_bias else None

    def add_dense(self, x, units=None, activation=NONE, weights=None):
        weights = weights or self.add_dense_weights(x.shape[-1], units)
        keep = len(x.shape) > 2
        return self.add_op("FULLY_CONNECTED", x, *weights, fused_activation_function=activation, keep_num_dims=keep)

    def add_conv(self, x, filters, window, activation=NONE, weights=None, **sliding):
        shape = (filters, *window, x.shape[3])
        weights = weights or (self.add_kernel(shape, math.prod(shape[1:])), self.add_bias(filters))
        return self.add_op(
            "CONV_2D", x, *weights, fused_activation_function=activation, **make_window_options(**sliding)
        )

    def add_depthwise(self, x, multiplier, window, activation=NONE, **sliding):
        filters = x.shape[3] * multiplier
        weights = self.add_kernel((1, *window, filters), math.prod(window)), self.add_bias(filters)
        options = make_window_options(**sliding) | {
            "depth_multiplier": multiplier,
            "fused_activation_function": activation,
        }
        return self.add_op("DEPTHWISE_CONV_2D", x, *weights, **options)

    def add_pool(self, code, x, window, activation=NONE, **sliding):
        options = make_window_options(**sliding) | {"filter_height": window[0], "filter_width": window[1]}
        return self.add_op(code, x, fused_activation_function=activation, **options)

    def add_lstm(self, x, units, **options):
        """The fused operator, with the state at every step."""
        kernels = [self.add_kernel((units, size), size) for size in [x.shape[2]] * 4 + [units] * 4]
        biases, states = [self.add_bias(units) for _ in range(4)], [self.add_state(units) for _ in range(2)]
        inputs = [*kernels, *[None] * 3, *biases, None, None, *states, *[None] * 4]
        return self.add_op("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *inputs, fused_activation_function=TANH, **options)

    def add_gru(self, x, units, has_bias=True):
        """Circle's operator, with the last state."""
        weights = [
            tensor for size in (x.shape[2], units) for tensor in self.add_dense_weights(size, 3 * units, has_bias)
        ]
        start = self.add_floats(self.random.uniform(-0.5, 0.5, (1, units)))
        return self.add_reshape(
            self.add_op("GRU", self.add_transpose(x, 1, 0, 2), *weights, start, time_major=True), 1, units
        )

    def add_unrolled_rnn(self, cell, x, units):
        """A recurrence as Keras writes it with unroll=True: the state at every step."""
        gates = {"rnn": 1, "gru": 3, "lstm": 4}[cell]
        direct, recurrent = (self.add_dense_weights(size, gates * units) for size in (x.shape[2], units))
        h = c = self.add_op("FILL", self.add_ints([1, units]), self.add_floats(0))
        one, states = self.add_floats(1), []

        def split(both):
            return self.add_multi_output_op("SPLIT", self.add_ints(1), both, num_splits=gates)

        for now in self.add_multi_output_op("UNPACK", self.add_transpose(x, 1, 0, 2), num=x.shape[1], axis=0):
            a, b = self.add_dense(now, weights=direct), self.add_dense(h, weights=recurrent)
            if cell == "rnn":
                h = self.add_op("TANH", self.add_op("ADD", a, b))
            elif cell == "gru":
                (a_z, a_r, a_n), (b_z, b_r, b_n) = split(a), split(b)
                z, r = (self.add_op("LOGISTIC", self.add_op("ADD", *pair)) for pair in ((a_z, b_z), (a_r, b_r)))
                n = self.add_op("TANH", self.add_op("ADD", a_n, self.add_op("MUL", r, b_n)))
                h = self.add_op("ADD", self.add_op("MUL", z, h), self.add_op("MUL", self.add_op("SUB", one, z), n))
            else:
                squashes = ("LOGISTIC", "LOGISTIC", "TANH", "LOGISTIC")
                i, f, g, o = map(self.add_op, squashes, split(self.add_op("ADD", a, b)), strict=False)
                c = self.add_op("ADD", self.add_op("MUL", f, c), self.add_op("MUL", i, g))
                h = self.add_op("MUL", o, self.add_op("TANH", c))
            states.append(h)
        return states


def make_window_options(padding=VALID, strides=(1, 1), dilation=None):
    dilated = {"dilation_h_factor": dilation[0], "dilation_w_factor": dilation[1]} if dilation else {}
    return {"padding": padding, "stride_h": strides[0], "stride_w": strides[1], **dilated}
