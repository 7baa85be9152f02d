"""Runs and trains a Model in float64, with Keras's losses and optimizers."""

import copy

import autograd.numpy as anp
import numpy as np
from autograd import value_and_grad

from support.reference_ops import OPERATORS, compute_logistic, compute_softmax

WEIGHT_POSITIONS = {
    "FULLY_CONNECTED": range(1, 3),
    "CONV_2D": range(1, 3),
    "DEPTHWISE_CONV_2D": range(1, 3),
    "GRU": range(1, 5),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": range(1, 16),
}


def list_stored_weights(model):
    """The constants that train when every layer does and no bias is invented."""

    def trains(operator, position, tensor):
        if tensor is None or tensor.data is None:
            return False
        return tensor.size > 1 if operator.code == "ADD" else position in WEIGHT_POSITIONS.get(operator.code, ())

    operators = [operator for graph in model.graphs for operator in graph.operators]
    return list(dict.fromkeys(t for op in operators for at, t in enumerate(op.inputs) if trains(op, at, t)))


def promote_to_float64(array):
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def get_stored_value(tensor):
    return np.zeros(tensor.shape) if tensor.is_variable else promote_to_float64(tensor.data)


def run_graph(model, graph, inputs, weights):
    values = {None: None, **weights, **dict(zip(graph.inputs, inputs, strict=True))}
    for operator in graph.operators:
        arguments = [values[tensor] if tensor in values else get_stored_value(tensor) for tensor in operator.inputs]
        if operator.code == "WHILE":
            condition, body = (model.graphs[operator.options[f"{part}_subgraph_index"]] for part in ("cond", "body"))
            while run_graph(model, condition, arguments, weights)[0]:
                arguments = run_graph(model, body, arguments, weights)
            results = arguments
        else:
            results = OPERATORS[operator.code](*arguments, **operator.options)
        values.update(zip(operator.outputs, results if isinstance(results, list) else [results], strict=True))
    return [values[tensor] for tensor in graph.outputs]


def run_forward(model, inputs, weights=None):
    """Each output for a list of inputs. `weights` stands in for the data of some tensors."""
    results = []
    for sample in zip(*inputs):
        shaped = [promote_to_float64(x).reshape(tensor.shape) for x, tensor in zip(sample, model.main.inputs)]
        results.append(run_graph(model, model.main, shaped, weights or {}))
    return [anp.concatenate(output) for output in zip(*results)]


def compute_keras_loss(loss, y, target):
    """Like Keras, collapses the last axis and then reduces over all the others."""
    if loss.name == "mse":
        each = anp.mean(anp.square(y - target), axis=-1)
    elif loss.name == "mae":
        each = anp.mean(anp.abs(y - target), axis=-1)
    elif loss.name == "binary_crossentropy":
        p = compute_logistic(y) if loss.from_logits else y
        each = -anp.mean(target * anp.log(p) + (1 - target) * anp.log(1 - p), axis=-1)
    else:
        target = np.eye(y.shape[-1])[target.astype(int)] if loss.is_sparse else target
        each = -anp.sum(target * anp.log(compute_softmax(y) if loss.from_logits else y), axis=-1)
    return anp.mean(each) if loss.reduction == "mean" else anp.sum(each)


class Reference:
    """A trainer. `inputs` and `targets` are lists, with an array for each of the model's inputs and outputs."""

    def __init__(self, model, info, trainable=None):
        self.model, self.optimizer = model, info.optimizer
        self.losses = info.loss if isinstance(info.loss, tuple) else [info.loss] * len(model.main.outputs)
        self.weights = {
            t: get_stored_value(t) for t in (list_stored_weights(model) if trainable is None else trainable)
        }
        self.moments = dict.fromkeys(self.weights, (0.0, 0.0))
        self.steps = 0

    def perturb_weights(self, size):
        """A copy whose weights are off by about `size` of themselves."""
        twin, random = copy.copy(self), np.random.default_rng(0)
        twin.weights = {t: w * (1 + size * random.normal(size=w.shape)) for t, w in self.weights.items()}
        twin.moments = dict(self.moments)
        return twin

    def predict(self, inputs):
        return run_forward(self.model, inputs, self.weights)

    def compute_loss_and_gradients(self, inputs, targets):
        def total(values):
            outputs = run_forward(self.model, inputs, dict(zip(self.weights, values)))
            return sum(
                compute_keras_loss(loss, y, promote_to_float64(target))
                for loss, y, target in zip(self.losses, outputs, targets)
            )

        loss, gradients = value_and_grad(total)(list(self.weights.values()))
        return loss, dict(zip(self.weights, gradients))

    def train_step(self, inputs, targets):
        loss, gradients = self.compute_loss_and_gradients(inputs, targets)
        self.steps += 1
        for tensor, gradient in gradients.items():
            self.weights[tensor], self.moments[tensor] = self.update(
                self.weights[tensor], gradient, *self.moments[tensor]
            )
        return loss

    def update(self, w, g, m, v):
        info, rate = self.optimizer, self.optimizer.learning_rate
        if info.name == "sgd":
            m = info.momentum * m - rate * g
            return w + m, (m, v)
        if info.name == "adamw":
            w = w - w * info.weight_decay * rate
        m = m + (g - m) * (1 - info.beta_1)
        v = v + (g * g - v) * (1 - info.beta_2)
        size = rate * np.sqrt(1 - info.beta_2**self.steps) / (1 - info.beta_1**self.steps)
        return w - size * m / (np.sqrt(v) + info.epsilon), (m, v)
