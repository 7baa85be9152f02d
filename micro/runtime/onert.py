"""Converts between a session and onert's training info and checkpoints."""

from dataclasses import replace

import numpy as np

from micro.base.errors import OMStatus, require
from micro.compiler.layers import find_layers, name_layers, select_layers
from micro.compiler.unit import CompilationUnit
from micro.formats import onert_checkpoint as file_format
from micro.formats.train_info import find_unsupported_settings
from micro.graph.model import Model
from micro.graph.training import TrainingInfo
from micro.ir.network import Network
from micro.ir.program import Program
from micro.kernels.optimizers import Optimizer
from micro.kernels.state import CounterIndex
from micro.runtime.handler import OMTrainingHandler
from micro.runtime.storage import OMTrainingStorage

MAX_STEPS = (1 << 30) - 1  # the limit of the arena's counters


def convert_train_info(network: Network, info: TrainingInfo, activations: list[str]) -> TrainingInfo | None:
    """`info` in the schema's terms, or None if it has a setting that the schema lacks.

    The operators run from the first that trains to the last of the model, which is all that onert-micro can follow.
    """
    if find_unsupported_settings(info):
        return None
    layers = find_layers(name_layers(CompilationUnit.from_network(network)))
    selected = select_layers(layers, info)
    trained = {node.position for layer in selected for node in layer.nodes}
    frozen = {node.position for layer in layers for node in layer.nodes} - trained
    operators = tuple(i for i in range(min(trained), len(network.model.main.operators)) if i not in frozen)
    loss = info.get_losses(1)[0]
    if loss.from_logits is None and len(kinds := {activation != "softmax" for activation in activations}) == 1:
        loss = replace(loss, from_logits=kinds.pop())
    return replace(info, loss=loss, trainable_ops=operators, train_last=None, freeze=())


def get_moment_scales(info: TrainingInfo) -> tuple[np.float32, np.float32]:
    """onert-micro's m and v are of a batch's summed gradient. Ours are of the loss's, which is usually a mean."""
    samples = info.batch_size if info.get_losses(1)[0].reduction == "mean" else 1
    return np.float32(samples), np.float32(samples * samples)


def get_parameter_indices(program: Program) -> list[int]:
    indices = {tensor: index for index, tensor in enumerate(program.model.main.tensors)}
    message = "onert-micro trains whole tensors, so its checkpoints cannot hold the fractions of `update_scheme`"
    require(not any(parameter.is_partial for parameter in program.parameters), message)
    require(program.optimizer != Optimizer.MOMENTUM, "onert-micro has no momentum, so its checkpoints cannot hold it")
    is_supported = all(p.tensor in indices and p.tensor.dtype == "float32" for p in program.parameters)
    message = "onert-micro's checkpoints hold only float32 weights outside loops"
    require(is_supported and not program.integer_state, message, OMStatus.UNSUPPORTED_TYPE)
    return [indices[parameter.tensor] for parameter in program.parameters]


def export_checkpoint(storage: OMTrainingStorage) -> bytes:
    program, graph = storage.program, storage.program.model.main
    trained = dict(zip(get_parameter_indices(program), program.parameters))
    indices = {tensor: index for index, tensor in enumerate(graph.tensors)}
    order: list[int] = []  # onert-micro expects every constant of a trained operator, last operator first
    for operator in reversed(graph.operators):
        constants = [indices[t] for t in operator.inputs if t and t.data is not None and t.dtype == "float32"]
        order += constants if trained.keys() & constants else []
    weights = {index: np.asarray(graph.tensors[index].data) for index in order}
    has_moments, scales = bool(program.parameters[0].variables and storage.step), get_moment_scales(program.info)
    moments = tuple({index: np.zeros_like(data) for index, data in weights.items()} for _ in range(2 * has_moments))
    for index, parameter in trained.items():
        weights[index] = storage.weights(parameter)
        for section, values, scale in zip(moments, storage.optimizer_variables(parameter), scales):
            section[index] = values * scale
    is_finite = all(np.isfinite(values).all() for section in (weights, *moments) for values in section.values())
    require(is_finite, "training diverged: the weights or their moments are not finite", OMStatus.NOT_FINITE)
    checkpoint = file_format.OnertCheckpoint(weights, moments, storage.step, int(storage.counters[CounterIndex.EPOCH]))
    return file_format.serialize_onert_checkpoint(checkpoint, len(graph.tensors))


def import_checkpoint(handler: OMTrainingHandler, content: bytes, source: Model) -> None:
    """Checks everything before it changes anything. `source` is the model before any biases were added to it."""
    program, storage = handler.program, handler.storage
    tensors = program.model.main.tensors
    is_for_source = file_format.read_tensor_count(content) != len(tensors)
    checkpoint = file_format.parse_onert_checkpoint(content, source.main.tensors if is_for_source else tensors)
    trained = dict(zip(get_parameter_indices(program), program.parameters))
    for index, parameter in trained.items():
        message = f"it lacks {parameter.tensor.name!r}, which trains here: see `biases` and `train_last`"
        file_format.check(index in checkpoint.weights, message)
    for index, values in checkpoint.weights.items():
        is_unchanged = np.array_equal(values, np.asarray(tensors[index].data))
        message = f"it has trained {tensors[index].name!r}, which is frozen here"
        file_format.check(index in trained or is_unchanged, message)
    is_sgd, scales = program.optimizer == Optimizer.SGD, get_moment_scales(program.info)
    file_format.check(not (checkpoint.moments and is_sgd), "it holds Adam's moments, and the optimizer is SGD")
    file_format.check(max(checkpoint.steps, checkpoint.epochs) <= MAX_STEPS, "its step count is out of range")

    handler.full_reset()
    for index, parameter in trained.items():
        weights = storage.weights(parameter)
        weights[...] = checkpoint.weights[index].reshape(weights.shape)
        for view, section, scale in zip(storage.optimizer_variables(parameter), checkpoint.moments, scales):
            view[...] = (section[index] / scale).reshape(view.shape)
    indices = [CounterIndex.STEP, CounterIndex.EPOCH, CounterIndex.EPOCH_POSITION]
    storage.counters[indices] = checkpoint.steps, checkpoint.epochs, 0
