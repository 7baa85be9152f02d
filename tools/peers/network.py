"""A model reduced to what both peers need: batched float operators that end in logits."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from micro.graph.model import Array, Model, Operator, Tensor
from micro.graph.training import LossInfo

Epoch = Callable[[], list[float]]
Layer = Callable[..., Any]

WEIGHTED_OPS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D")
RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
FUSED = {1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6", 4: "TANH"}
LOSS_AFTER = {"SOFTMAX": "sparse_categorical_crossentropy", "LOGISTIC": "binary_crossentropy"}


class UnsupportedError(Exception):
    """The peers have no version of this model."""


def select_loss(model: Model) -> LossInfo:
    return LossInfo(LOSS_AFTER.get(model.main.operators[-1].code, "mse"))


def get_operands(operator: Operator) -> list[Tensor]:
    """Axes and shapes are omitted: they are known when the layer is built."""
    return [tensor for tensor in operator.inputs if tensor and tensor.dtype != "int32"]


def get_padding(operator: Operator) -> list[tuple[int, int]]:
    """The zeros before and after the rows, and the columns."""
    sizes, outputs = operator.inputs[0].shape[1:3], operator.outputs[0].shape[1:3]
    spans = zip(sizes, outputs, get_window(operator), get_strides(operator), get_dilation(operator))
    totals = [
        max(0, (count - 1) * step + (taps - 1) * dilation + 1 - size) for size, count, taps, step, dilation in spans
    ]
    return [(total // 2, total - total // 2) for total in totals]


def get_window(operator: Operator) -> tuple[int, ...]:
    if operator.code in WEIGHTED_OPS:
        return operator.inputs[1].shape[1:3]
    return operator.options["filter_height"], operator.options["filter_width"]


def get_strides(operator: Operator) -> tuple[int, int]:
    return operator.options["stride_h"], operator.options["stride_w"]


def get_dilation(operator: Operator) -> tuple[int, int]:
    return operator.options.get("dilation_h_factor", 1), operator.options.get("dilation_w_factor", 1)


def count_multiply_adds(model: Model) -> int:
    """Of one forward pass, roughly."""
    operators = [operator for graph in model.graphs for operator in graph.operators if operator.code in WEIGHTED_OPS]
    return sum(operator.inputs[1].size * math.prod(operator.outputs[0].shape[:-1]) for operator in operators)


@dataclass
class Network:
    operators: list[Operator]
    inputs: list[Tensor]
    logits: Tensor

    @classmethod
    def from_model(cls, model: Model) -> Network:
        graph = model.main
        operators = [operator for operator in graph.operators if operator.outputs[0].dtype != "int32"]
        results = [tensor for operator in operators for tensor in operator.outputs]
        if any(tensor.dtype != "float32" for operator in operators for tensor in get_operands(operator)):
            raise UnsupportedError("the model is quantized")
        if len(graph.outputs) > 1 or any(tensor.shape[:1] != (1,) for tensor in results):
            raise UnsupportedError("the model has several outputs, or a tensor that does not start with the batch")
        if operators[-1].code in LOSS_AFTER:  # both peers have a faster, fused loss for logits
            operators.pop()
        return cls(operators, graph.inputs, operators[-1].outputs[0])

    def list_constants(self) -> dict[Tensor, Operator]:
        """Each float constant, with an operator that reads it."""
        return {t: operator for operator in self.operators for t in get_operands(operator) if t.data is not None}

    def split_constants(self, convert: Callable[[Array, str], Any]) -> tuple[dict[Tensor, Any], dict[Tensor, Any]]:
        """Returns the trainable and the frozen constants, each converted to its operator's layout."""
        trainable, frozen = {}, {}
        for tensor, operator in self.list_constants().items():
            is_trainable = operator.code in WEIGHTED_OPS or (operator.code == "ADD" and tensor.size > 1)
            (trainable if is_trainable else frozen)[tensor] = convert(tensor.data.copy(), operator.code)
        return trainable, frozen

    def compose_forward(
        self, builders: Mapping[str, Callable[[Operator], Layer]]
    ) -> Callable[[dict[Tensor, Any]], Any]:
        """The forward pass. Lookups are precomputed, to minimize an eager peer's overhead."""
        steps = []
        for operator in self.operators:
            code = "RESHAPE" if operator.code in RESHAPES else operator.code
            if code not in builders:
                raise UnsupportedError(f"no {code}")
            output = operator.outputs[0]
            steps.append((builders[code](operator), get_operands(operator), output))
            if activation := FUSED.get(operator.options.get("fused_activation_function", 0)):
                steps.append((builders[activation](operator), [output], output))

        def forward(values: dict[Tensor, Any]) -> Any:
            for layer, inputs, output in steps:
                values[output] = layer(*[values[tensor] for tensor in inputs])
            return values[self.logits]

        return forward
