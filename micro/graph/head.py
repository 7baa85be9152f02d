"""Replaces a model's classifier with one for a different number of classes."""

import copy
import json
import math
from dataclasses import replace

import numpy as np

from micro.base import limits
from micro.base.errors import MicroError, OMStatus, require
from micro.base.validation import require_integer
from micro.graph.model import OFFLINE_PLAN_METADATA, Graph, Model, Operator, Quantization, Tensor
from micro.graph.quantization import QuantizationParams, store_weights
from micro.graph.requantization import store_bias

HEAD_METADATA = "MICROTRAIN_NEW_HEAD"  # its classes and seed, from which checkpoints can recreate the head
STALE_METADATA = ("TFLITE_METADATA", OFFLINE_PLAN_METADATA)  # these describe the old outputs and tensors
PROBABILITY_OPS = ("SOFTMAX", "LOGISTIC")
POOLING_OPS = ("MEAN", "REDUCE_MAX", "AVERAGE_POOL_2D", "MAX_POOL_2D")
TAIL_OPS = (*PROBABILITY_OPS, *POOLING_OPS, "RESHAPE", "SQUEEZE", "TRANSPOSE", "QUANTIZE", "DEQUANTIZE")
INITIAL_LOGIT_PARAMS = QuantizationParams.from_range(-8, 8)  # Training widens this range as needed.


def replace_head(model: Model, classes: int, seed: int = 0) -> Model:
    """Returns a copy in which the last layer before the first output is reinitialized, as in Keras."""
    require_integer("classes", classes, 1)
    require_integer("seed", seed, 0)
    model = copy.deepcopy(model)
    graph = model.main
    layer, *tail = find_head(graph)
    old_count = layer.outputs[0].shape[-1]
    for operator in tail:
        require(classes > 1 or operator.code != "SOFTMAX", f"a softmax needs at least 2 classes, not {classes}")
        if operator.code == "LOGISTIC" and old_count == 1 < classes:
            operator.code, operator.options = "SOFTMAX", {"beta": 1.0}
    reinitialize_weights(graph, layer, classes, np.random.default_rng(seed))
    kept = [operator for operator in tail if operator.code != "ADD"]  # The layer has a bias of its own now.
    chain = [layer, *kept]
    chain[-1].outputs = [graph.outputs[0]]
    for previous, operator in zip(chain, kept):
        operator.inputs[0] = previous.outputs[0]
    is_logits = True
    for operator in chain:
        is_logits = is_logits and operator.code not in PROBABILITY_OPS
        resize_output(graph, operator, old_count, classes, is_logits)
    graph.operators = [operator for operator in graph.operators if operator in chain or operator not in tail]
    remove_dead_operators(graph)
    results = {operator.outputs[0] for operator in chain}
    consumers = [operator for operator in graph.operators if operator not in chain and results & set(operator.inputs)]
    is_shared = consumers or results & set(graph.outputs[1:])
    require(not is_shared, "the classifier also feeds another output, so it cannot be replaced")
    model.metadata = {name: entry for name, entry in model.metadata.items() if name not in STALE_METADATA}
    model.metadata[HEAD_METADATA] = json.dumps({"classes": int(classes), "seed": int(seed)}).encode()
    return model


def find_head(graph: Graph) -> list[Operator]:
    """Returns the classifier, followed by the operators between it and the output."""
    producers = {tensor: operator for operator in graph.operators for tensor in operator.outputs}
    chain: list[Operator] = []
    operator = producers.get(graph.outputs[0])
    while operator and operator not in chain:
        chain.insert(0, operator)
        computed = [tensor for tensor in operator.inputs if tensor and not is_constant(tensor, producers)]
        weights = operator.inputs[1] if len(operator.inputs) > 1 else None
        is_pointwise = operator.code == "CONV_2D" and weights and weights.shape[1:3] == (1, 1)
        if is_pointwise or operator.code == "FULLY_CONNECTED":
            if operator.outputs[0].shape[-1:] == graph.outputs[0].shape[-1:]:
                return chain
            break
        if not computed or not (operator.code in TAIL_OPS or (operator.code == "ADD" and len(computed) == 1)):
            break
        operator = producers.get(computed[0])
    actual = ", ".join(operator.code for operator in chain) or "its input"
    message = f"a new head replaces a last dense layer or 1x1 convolution with a unit for each class, not {actual}"
    raise MicroError(message, OMStatus.UNSUPPORTED_OP)


def is_constant(tensor: Tensor, producers: dict[Tensor, Operator]) -> bool:
    producer = producers.get(tensor)
    source = producer.inputs[0] if producer and producer.code == "DEQUANTIZE" else tensor
    return source is not None and source.data is not None


def reinitialize_weights(graph: Graph, layer: Operator, classes: int, rng: np.random.Generator) -> None:
    x, old, *_ = layer.inputs
    assert x and old
    shape, limit = (classes, *old.shape[1:]), math.sqrt(6 / (classes + old.shape[-1]))
    limits.TENSOR_ELEMENTS.check(math.prod(shape))
    values, zeros = rng.uniform(-limit, limit, shape).astype(np.float32), np.zeros(classes, np.float32)
    weights, bias = graph.add_constant("head/kernel", values), graph.add_constant("head/bias", zeros)
    layer.inputs = [x, weights, bias]
    if QuantizationParams.from_tensor(x) and old.quantization:
        scale_count = classes if old.quantization.scale.size > 1 else 1
        weights.dtype, weights.quantization = "int8", Quantization(np.ones(scale_count), np.zeros(scale_count))
        store_weights(weights, values)
        store_bias(graph, layer, zeros)


def resize_output(graph: Graph, operator: Operator, old_count: int, classes: int, is_logits: bool) -> None:
    y = operator.outputs[0]
    require(old_count in y.shape, f"cannot replace the head: {operator.code} mixes the classes with another axis")
    axis = len(y.shape) - 1 - y.shape[::-1].index(old_count)
    y.shape = (*y.shape[:axis], classes, *y.shape[axis + 1 :])
    y.signature = y.signature and (*y.signature[:axis], classes, *y.signature[axis + 1 :])
    if is_logits and QuantizationParams.from_tensor(y):
        y.quantization = INITIAL_LOGIT_PARAMS.to_quantization(y.dtype)
    if operator.code == "RESHAPE":
        sizes = np.array((-1, *y.shape[1:]) if axis else y.shape, np.int32)
        operator.inputs[1:], operator.options = [graph.add_constant(f"head/{y.shape}", sizes)], {}


def remove_dead_operators(graph: Graph) -> None:
    live: set[Tensor | None] = {*graph.inputs, *graph.outputs}
    kept = []
    for operator in reversed(graph.operators):
        if live & set(operator.outputs):
            live.update(operator.inputs, operator.outputs, operator.intermediates)
            kept.append(operator)
    graph.operators, graph.tensors = kept[::-1], [tensor for tensor in graph.tensors if tensor in live]


def drop_head_metadata(model: Model) -> Model:
    """Returns a copy without HEAD_METADATA, which a saved model no longer needs."""
    return replace(model, metadata={name: entry for name, entry in model.metadata.items() if name != HEAD_METADATA})
