"""Exposes gradients to a user-defined optimizer on the host. The interface follows NNTrainer's."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from micro.base.errors import OMStatus, require
from micro.graph.model import Array
from micro.kernels.interpreter import Routine
from micro.kernels.state import CounterIndex, StateIndex
from micro.runtime.handler import OMTrainingHandler


@dataclass(eq=False)
class RunOptimizerContext:
    """One weight at one update. Its arrays are views of the arena, in the order of the file's tensor."""

    name: str
    weight: Array
    gradient: Array  # of the batch's loss, times `loss_scale`
    optimizer_variables: tuple[Array, ...]  # those of the configured optimizer: for Adam, m and v
    iteration: int  # from 0
    learning_rate: float  # after any schedule
    loss_scale: float
    is_mixed_precision: bool
    ready_to_use: bool = True  # until its step ends

    @property
    def weight_fp32(self) -> Array:
        """The master copy. Kernels read it directly even in mixed precision, so it is `weight` itself."""
        return self.weight

    def apply_loss_scale(self, gradient: Array) -> None:
        """Divides the loss scale out of `gradient`, in place. In float32 that changes nothing."""
        gradient /= np.float32(self.loss_scale)

    def apply_gradient(self, learning_rate: float, gradient: Array | None = None) -> None:
        """weight -= learning_rate * gradient. The default is the weight's own gradient, with the loss scale undone."""
        require(self.ready_to_use, "the context has expired: use the next step's", OMStatus.INVALID_STATE)
        step = self.gradient / np.float32(self.loss_scale) if gradient is None else gradient
        updated = self.weight - np.float32(learning_rate) * step
        require(np.isfinite(updated).all(), f"the update of {self.name} is not finite", OMStatus.NOT_FINITE)
        self.weight[...] = updated


CustomOptimizer = Callable[[RunOptimizerContext], None]


def run_custom_step(handler: OMTrainingHandler, x: Array, y: Array, optimizer: CustomOptimizer) -> None:
    """Runs the compiled step with `optimizer` instead of the built-in update. A skipped step never calls it."""
    storage, program = handler.storage, handler.program
    require(program.stores_gradients, "call prepare(store_gradients=True) first", OMStatus.INVALID_STATE)
    iteration, loss_scale = storage.step, float(storage.state[StateIndex.LOSS_SCALE])
    contexts = []
    try:
        handler.run_routine(Routine.ACCUMULATE, x, y)
        handler.run_routine(Routine.BEGIN_UPDATE)
        if not storage.counters[CounterIndex.PENDING_COUNT]:
            return
        for parameter in program.parameters:
            assert parameter.gradient is not None
            gradient = storage.view_in_file_order(parameter, parameter.gradient)
            gradient *= storage.state[StateIndex.GRADIENT_SCALE] * np.float32(loss_scale)
            variables, rate = storage.optimizer_variables(parameter), float(storage.state[StateIndex.SCHEDULED_RATE])
            views = (storage.weights(parameter), gradient, variables)
            contexts.append(RunOptimizerContext(parameter.name, *views, iteration, rate, loss_scale, program.half))
        for context in contexts:
            optimizer(context)
    finally:
        for context in contexts:
            context.ready_to_use = False
        handler.reset()
