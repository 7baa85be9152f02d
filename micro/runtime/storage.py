"""The arena on the host, and typed views of its regions."""

import numpy as np

from micro.graph.model import Array, Tensor
from micro.ir.calls import CACHE_LINE
from micro.ir.persistent_buffers import RANGES
from micro.ir.program import Parameter, Program
from micro.kernels.state import CounterIndex, StateIndex

MAX_LOAD_BYTES = 256  # bytes: the host's wider tiles reach further past the end than the padding that a chip needs


def copy_aligned(content: Array) -> Array:
    allocation = np.empty(content.size + CACHE_LINE + MAX_LOAD_BYTES, np.uint8)
    copy = allocation[-allocation.ctypes.data % CACHE_LINE :][: content.size]
    copy[:] = content
    return copy


class OMTrainingStorage:
    """Owns the one arena. Weights, optimizer variables and counters are views of it, laid out before the first step."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.arena = copy_aligned(program.initial_arena())
        self.state = self.view_floats(program.state, StateIndex.COUNT)
        self.counters = self.view_floats(program.counters, CounterIndex.COUNT).view(np.int32)

    def view_floats(self, offset: int, count: int) -> Array:
        return self.arena[offset : offset + 4 * count].view(np.float32)

    def view_region(self, name: str, dtype: type[np.generic]) -> Array:
        """Includes the padding to a whole word. It is empty if the program has no such region."""
        offset, size = self.program.regions.get(name, (0, 0))
        return self.arena[offset : offset + size].view(dtype)

    def weights(self, parameter: Parameter) -> Array:
        return self.view_in_file_order(parameter, parameter.offset)

    def optimizer_variables(self, parameter: Parameter) -> tuple[Array, ...]:
        """None for SGD, the velocity for momentum, and the two moments for Adam."""
        return tuple(self.view_in_file_order(parameter, offset) for offset in parameter.variables)

    def view_in_file_order(self, parameter: Parameter, offset: int) -> Array:
        """A view with the shape of the file's tensor or, if no strides can give that, with one of its axes split."""
        dims = parameter.layout.dims
        stored = self.view_floats(offset, parameter.size).reshape([dim.length for dim in dims] or 1)
        stored = np.flip(stored, tuple(axis for axis, dim in enumerate(dims) if dim.strides[0] < 0))
        view = stored.transpose(np.argsort([-abs(dim.strides[0]) for dim in dims] or [0]))
        shaped = view.reshape(parameter.shape)
        return shaped if np.may_share_memory(shaped, view) else view

    def get_ranges(self) -> dict[Tensor, tuple[float, float]]:
        """The lowest and highest value that training has seen in each quantized activation that runs in float."""
        watched = self.program.watched
        extents = self.view_floats(self.program.regions[RANGES].offset, 2 * len(watched)).tolist() if watched else []
        return {tensor: (-below, above) for tensor, below, above in zip(watched, extents[::2], extents[1::2])}

    def set_learning_rate(self, rate: float) -> None:
        self.state[StateIndex.LEARNING_RATE] = rate
        self.counters[CounterIndex.RATE_STEP] = self.counters[CounterIndex.STEP]

    @property
    def step(self) -> int:
        """Updates applied so far."""
        return int(self.counters[CounterIndex.STEP])

    @property
    def pending(self) -> int:
        """Samples in the batch so far."""
        return int(self.counters[CounterIndex.PENDING_COUNT])
