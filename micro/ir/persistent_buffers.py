"""The buffers that outlive a step: trainable weights, optimizer variables and state, and the constants in flash."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from micro.base.errors import OMStatus, require
from micro.base.validation import require_choice
from micro.graph.model import Array, Tensor
from micro.graph.training import OptimizerInfo, TrainingInfo
from micro.ir.calls import FLOAT16, FLOAT32, WORD, Buffer, BufferKind, Lifetime
from micro.ir.network import Network, Value, Weights
from micro.kernels.interpreter import AddressSpace
from micro.kernels.optimizers import INITIAL_LOSS_SCALE, Optimizer
from micro.kernels.state import CounterIndex, StateIndex

RANGES = "activation ranges"  # the name of a region
UNNAMED = (Optimizer.MOMENTUM, Optimizer.COUNT)  # Users ask for momentum as an option of sgd.
VARIABLES = {Optimizer.SGD: (), Optimizer.MOMENTUM: ("velocity",)}
MOMENTS = ("first moment", "second moment")  # what any other optimizer keeps


def select_optimizer(info: OptimizerInfo) -> Optimizer:
    names = tuple(optimizer.name.lower() for optimizer in Optimizer if optimizer not in UNNAMED)
    require_choice("optimizer", info.name, names)
    return Optimizer.MOMENTUM if info.momentum else Optimizer[info.name.upper()]


class ParameterBuffers(NamedTuple):
    weights: Weights
    buffer: Buffer
    variables: tuple[Buffer, ...]


class PersistentBuffers:
    def __init__(self, network: Network, info: TrainingInfo, observed_tensors: list[Tensor]) -> None:
        self.optimizer = select_optimizer(info.optimizer)
        self.is_mixed = info.precision == "mixed_float16"
        self.activation_dtype = FLOAT16 if self.is_mixed else FLOAT32
        self.first_loss_scale = INITIAL_LOSS_SCALE if self.is_mixed else 1.0
        self.state = self.create_buffer("hyperparameters", BufferKind.STATE, self.build_initial_state(info.optimizer))
        counters = np.zeros(CounterIndex.COUNT, np.int32)
        counters[CounterIndex.SEED] = info.seed
        self.counters = self.create_buffer("counters", BufferKind.STATE, counters)
        self.regions: dict[str, Buffer] = {}  # whatever else a checkpoint must hold, under a stable name
        self.observed_tensors = observed_tensors
        if observed_tensors:  # Each has a low and a high bound, for the run and for the batch.
            size = 4 * len(observed_tensors) * WORD
            self.regions[RANGES] = Buffer(RANGES, BufferKind.STATE, size, lifetime=Lifetime.ALWAYS)
        self.constants: dict[tuple[bytes, int], Buffer] = {}
        self.frozen: dict[Weights, Buffer] = {}
        self.parameters: dict[Value, ParameterBuffers] = {}
        for node in network.nodes:
            for weights in node.constants:
                if weights.value in network.trainable and info.precision != "int8":  # Integer layers add regions.
                    self.add_parameter(weights, node.layer, "bias" if weights is node.bias else "weights")

    def build_initial_state(self, optimizer: OptimizerInfo) -> Array:
        state = np.zeros(StateIndex.COUNT, np.float32)
        state[StateIndex.LEARNING_RATE] = optimizer.learning_rate
        state[StateIndex.BETA_1] = optimizer.momentum or 1 - optimizer.beta_1
        state[StateIndex.BETA_2] = 1 - optimizer.beta_2
        state[StateIndex.EPSILON] = optimizer.epsilon
        state[StateIndex.WEIGHT_DECAY] = optimizer.weight_decay
        state[StateIndex.LOSS_SCALE] = self.first_loss_scale
        return state

    @staticmethod
    def create_buffer(name: str, kind: BufferKind, initial: Array, layer: str = "") -> Buffer:
        return Buffer(name, kind, initial.nbytes, layer=layer, lifetime=Lifetime.ALWAYS, content=initial.tobytes())

    def add_parameter(self, weights: Weights, layer: str, role: str) -> None:
        value, name = weights.value, f"{layer}: {role}"
        if value in self.parameters:
            message = f"{value.name!r} is used in two different layouts, so it cannot train: freeze {layer}"
            require(self.parameters[value].weights == weights, message, OMStatus.UNSUPPORTED_OP)
            return
        initial = weights.to_array()
        require(np.isfinite(initial).all(), f"{value.name!r} is not finite", OMStatus.NOT_FINITE)
        create_variable = partial(Buffer, kind=BufferKind.OPTIMIZER, size=value.size * WORD, lifetime=Lifetime.ALWAYS)
        variables = tuple(create_variable(f"{name}, {v}", layer=layer) for v in VARIABLES.get(self.optimizer, MOMENTS))
        buffer = self.create_buffer(name, BufferKind.WEIGHTS, initial, layer)
        self.parameters[value] = ParameterBuffers(weights, buffer, variables)

    def get_weights(self, weights: Weights) -> Buffer:
        if weights.value in self.parameters:
            return self.parameters[weights.value].buffer
        if weights not in self.frozen:
            self.frozen[weights] = self.add_constant(weights.to_array())
        return self.frozen[weights]

    def add_constant(self, data: Array) -> Buffer:
        """Equal constants share their flash."""
        key = (data.tobytes(), data.itemsize)
        if key not in self.constants:
            buffer = Buffer("constant", BufferKind.CONSTANT, data.nbytes, data.dtype, lifetime=Lifetime.ALWAYS)
            self.constants[key] = replace(buffer, space=AddressSpace.FLASH, content=key[0])
        return self.constants[key]

    def list_optimizer_buffers(self) -> list[Buffer]:
        return [buffer for buffer in self.list_buffers() if buffer.kind == BufferKind.OPTIMIZER]

    def list_buffers(self) -> list[Buffer]:
        """Those in the arena, with the state last."""
        trained = [buffer for entry in self.parameters.values() for buffer in (entry.buffer, *entry.variables)]
        return [*trained, *self.regions.values(), self.state, self.counters]
