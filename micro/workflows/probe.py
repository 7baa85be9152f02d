"""Evaluates the stored model under candidate scalings and class orders, to infer which ones it expects."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from micro.base.errors import MicroError
from micro.data.datasets import LazyArray, Split
from micro.data.targets import OutputSpec, encode_targets, get_class_indices
from micro.graph.model import Array, Graph, Model, Tensor
from micro.graph.scaling import Scaling
from micro.graph.training import LossInfo
from micro.ops import import_model
from micro.ops.parameterized import ParameterizedNode
from micro.runtime.epochs import Metrics
from micro.runtime.evaluator import Evaluator, compute_baseline, select_probe_indices

ARITHMETIC_OPERATORS = ("MUL", "DIV", "ADD", "SUB")
BASELINE_LOSS_RATIO = 0.9  # of the baseline's loss, below which a model was evidently trained for this data


class InputPath(NamedTuple):
    """From one input to the first layers that it reaches."""

    layers: list[ParameterizedNode]
    normalized: Tensor | None  # the result of the model's own arithmetic with constants, as in Keras's Normalization


class Trial(NamedTuple):
    metrics: Metrics
    class_order: Array | None = None  # the output index that best matches each class, if the order is inferred
    confusion: Array | None = None  # sample counts, by class and predicted index


class ModelProbe:
    def __init__(
        self, model: Model, samples: Split, losses: list[LossInfo], heads: list[OutputSpec], is_order_guessed: bool
    ) -> None:
        self.model, self.losses, self.heads, self.head = model, losses, heads, heads[0]
        probe = samples.select_rows(select_probe_indices(len(samples)))
        self.x, self.y = [np.asarray(x[:], np.float32) for x in probe.x], [y[:] for y in probe.y]
        self.classes = get_class_indices(probe.y[0], losses[0]) if is_order_guessed else None
        self.baseline = compute_baseline(self.y, losses, [head.shape for head in heads])
        self.network = import_model(model)

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.network, self.losses)

    @cached_property
    def is_untrained(self) -> bool:
        """Whether the last layer lies within the bounds of Keras's or PyTorch's default initializer."""
        layer = next((node for node in reversed(self.network.nodes) if isinstance(node, ParameterizedNode)), None)
        if layer is None:
            return False
        weights, bias = np.abs(layer.weights.to_array()).max(), np.abs(layer.bias.to_array()).max() if layer.bias else 0
        fan_in = layer.weights.value.size // layer.channels
        is_keras = not bias and weights <= 1.01 * math.sqrt(6 / (fan_in + layer.channels))
        return bool(is_keras or max(weights, bias) <= 1.01 / math.sqrt(fan_in))

    def run_trial(self, scalings: dict[int, Scaling]) -> Trial:
        """Scores the samples with these scalings, in the best-matching class order."""
        x = [scalings[index].apply(x) if index in scalings else x for index, x in enumerate(self.x)]
        try:
            if self.classes is None:
                return Trial(self.evaluator.evaluate(x, self.y))
            outputs = self.evaluator.predict(x)[0].reshape(len(self.classes), -1)
            threshold = 0.5 if self.head.activation == "sigmoid" else 0.0
            predicted = outputs.argmax(axis=1) if outputs.shape[1] > 1 else (outputs[:, 0] > threshold).astype(int)
            confusion = np.zeros((self.head.class_count,) * 2, int)
            np.add.at(confusion, (self.classes, predicted), 1)
            order = match_classes(confusion)
            labels = encode_targets(LazyArray.from_array(order[self.classes]), self.head, self.losses[0], str)[:]
            return Trial(self.evaluator.evaluate(x, [labels, *self.y[1:]]), order, confusion)
        except MicroError:  # A wrong scaling can overflow.
            return Trial(Metrics(math.inf, None))

    def fits_data(self, scalings: dict[int, Scaling]) -> bool:
        """By the loss alone: a ReLU network keeps its accuracy on inputs that are 255 times too large."""
        max_loss = BASELINE_LOSS_RATIO * self.baseline.loss
        return not self.is_untrained and self.run_trial(scalings).metrics.loss < max_loss

    def trace_input(self, index: int) -> InputPath:
        reached, layers, normalized = {self.network.inputs[index].value}, [], None
        for node in self.network.nodes:
            if reached.isdisjoint(node.sources):
                continue
            if isinstance(node, ParameterizedNode):
                layers.append(node)
            elif all(value in reached or value.data is not None for value in node.sources):
                reached.add(node.output)
                operator = self.model.main.operators[node.position]
                normalized = operator.outputs[0] if operator.code in ARITHMETIC_OPERATORS and not layers else normalized
        return InputPath(layers, normalized)

    def measure_signal(self, index: int, scaling: Scaling | None) -> float:
        """Estimates the standard deviation of the first layer's pre-activations. Initializers aim at about 1."""
        layers, normalized = self.trace_input(index)
        if not layers:
            return 1.0
        x = [scaling.apply(x) if scaling and position == index else x for position, x in enumerate(self.x)]
        values = x[index]
        if normalized:
            graph = self.model.main
            count = next(position for position, op in enumerate(graph.operators, 1) if normalized in op.outputs)
            prefix = Graph(graph.tensors, graph.operators[:count], graph.inputs, [normalized])
            values = Evaluator(replace(self.model, graphs=[prefix, *self.model.graphs[1:]])).predict(x)[0]
        deviation = math.sqrt(np.var(values, axis=0, dtype=np.float64).mean()) or float(np.std(values))
        return deviation * float(np.linalg.norm(layers[0].weights.to_array())) / math.sqrt(layers[0].channels)


def match_classes(confusion: Array) -> Array:
    """The column for each row that greedily maximizes recall. Ties keep the identity."""
    recall = confusion / np.maximum(confusion.sum(axis=1, keepdims=True), 1) + 1e-9 * np.eye(len(confusion))
    order = np.zeros(len(confusion), int)
    for _ in range(len(confusion)):
        row, column = np.unravel_index(recall.argmax(), recall.shape)
        order[row] = column
        recall[row, :] = recall[:, column] = -1
    return order
