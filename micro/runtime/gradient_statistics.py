"""Estimates from a few batches how much each parameter could reduce the loss. No weight changes."""

from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from micro.base.errors import MicroError
from micro.compiler.driver import Compiler
from micro.compiler.unit import CompilationUnit
from micro.graph.model import Array, Tensor
from micro.ops.convolution import Depthwise
from micro.ops.parameterized import ParameterizedNode
from micro.runtime.context import run_custom_step
from micro.runtime.handler import OMTrainingHandler
from micro.runtime.samples import Samples
from micro.runtime.storage import OMTrainingStorage

BATCH_COUNT, MAX_BATCH_SIZE = 32, 8


class ParameterScores(NamedTuple):
    """The first-order decrease of the loss that a step on one tensor gives, up to a factor common to all tensors."""

    layer: str
    size: int  # elements
    scores: Array  # one for each input channel of weights, and one in all for a bias
    input_size: int | None  # elements that the backward pass saves for all channels; None for a bias


class GradientMoments:
    """Sums over batches, by tensor and in storage order."""

    def __init__(self, unit: CompilationUnit) -> None:
        layers = (node for node in unit.nodes if isinstance(node, ParameterizedNode))
        self.nodes = defaultdict[Tensor | None, list[ParameterizedNode]](list)
        for node in layers:
            self.nodes[node.weights.value.tensor].append(node)
        self.squares: dict[Tensor | None, Array] = {}
        self.products: dict[Tensor | None, Array] = {}  # of each weight's gradient and that of its channel's bias

    def get_bias(self, tensor: Tensor | None) -> Tensor | None:
        bias = self.nodes[tensor][0].bias if tensor in self.nodes else None
        return bias.value.tensor if bias else None

    def add_gradients(self, gradients: dict[Tensor | None, Array]) -> None:
        for tensor, stored in gradients.items():
            gradient = self.nodes[tensor][0].to_channels_last(stored) if tensor in self.nodes else stored
            self.squares[tensor] = self.squares.get(tensor, 0) + gradient**2
            if (bias := self.get_bias(tensor)) in gradients:
                self.products[tensor] = self.products.get(tensor, 0) + gradient * gradients[bias]

    def compute_residual(self, tensor: Tensor) -> Array:
        """Returns the squares, less what a regression on the bias's gradient explains.

        That part comes from the mean of the input. It can be most of a gradient, and the bias learns it as well.
        """
        if tensor not in self.products:
            return self.squares[tensor]
        explained = self.products[tensor] ** 2 / (self.squares[self.get_bias(tensor)] + np.finfo(float).tiny)
        return np.asarray(np.maximum(self.squares[tensor] - explained, 0))


def measure_scores(compiler: Compiler, samples: Samples) -> list[ParameterScores]:
    """`compiler` trains every candidate in float32, stores its gradients, and has the batch size MAX_BATCH_SIZE."""
    assert samples.y is not None
    program, moments = samples.program, GradientMoments(compiler.fused)
    handler = OMTrainingHandler(OMTrainingStorage(program))
    gradients: list[Array] = []
    indices = np.random.default_rng(program.info.seed).permutation(samples.count)[: BATCH_COUNT * MAX_BATCH_SIZE]
    moments.add_gradients({parameter.tensor: np.zeros(parameter.size) for parameter in program.parameters})
    for batch in np.array_split(indices, min(BATCH_COUNT, len(indices))):
        x, y = samples.x.get_rows(batch), samples.y.get_rows(batch)
        gradients.clear()
        with suppress(MicroError):  # Training skips an outlier too, and reports a loss that is not finite.
            run_custom_step(handler, x, y, lambda context: gradients.append(context.gradient.astype(np.float64)))
        moments.add_gradients({p.tensor: p.to_storage(g) for p, g in zip(program.parameters, gradients)})
    results = []
    for parameter in program.parameters:
        # An SGD step is proportional to the gradient, and an Adam step has the same size for every element.
        scores = moments.compute_residual(parameter.tensor) ** (1 if program.info.optimizer.name == "sgd" else 0.5)
        if parameter.tensor not in moments.nodes:
            results.append(ParameterScores(parameter.layer, parameter.size, scores.sum(keepdims=True), None))
            continue
        node, input_size = moments.nodes[parameter.tensor][0], sum(n.x.size for n in moments.nodes[parameter.tensor])
        shape = (-1, node.inputs, 1 if isinstance(node, Depthwise) else node.channels)
        file_order = np.argsort(node.to_channels_last(parameter.layout.indices()).reshape(shape)[0, :, 0])
        by_channel = scores.reshape(shape).sum(axis=(0, 2))[file_order]
        results.append(ParameterScores(parameter.layer, parameter.size, by_channel, input_size))
    return results
