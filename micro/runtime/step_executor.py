"""Single steps from Python. Checking shapes and types takes longer than a small model's step, so it is done once."""

from typing import Any

import numpy as np

from micro.base.errors import MicroError, OMStatus
from micro.kernels.interpreter import Routine
from micro.runtime.context import CustomOptimizer, run_custom_step
from micro.runtime.handler import OMTrainingHandler
from micro.runtime.samples import SampleArrays, SampleData, Samples


class StagingBuffer:
    """The input or target rows of a step. They are reused for later arrays of the same shapes and dtypes."""

    def __init__(self, arrays: SampleArrays) -> None:
        self.rows, parts = arrays.get_rows().copy(), arrays.parts
        self.views = [self.rows[:, f.start : f.start + f.size].reshape(p.shape) for f, p in zip(arrays.fields, parts)]
        needs_decoding = any(flag and p.dtype != self.rows.dtype for flag, p in zip(arrays.quantized_flags, parts))
        self.dtypes = [] if needs_decoding else [part.dtype for part in parts]

    def try_copy(self, data: Any) -> bool:
        """Returns False, and leaves the rows undefined, unless `data` is ndarrays of the same shapes and dtypes."""
        parts = data if type(data) is list and len(self.views) > 1 else (data,)
        if len(parts) != len(self.dtypes):
            return False
        for view, dtype, part in zip(self.views, self.dtypes, parts):
            if type(part) is not np.ndarray or part.shape != view.shape or part.dtype != dtype:
                return False
            view[...] = part
        return True


class StepExecutor:
    def __init__(self, handler: OMTrainingHandler) -> None:
        self.handler = handler
        self.buffers: tuple[StagingBuffer, StagingBuffer] | None = None
        self.frame: tuple[int, ...] = ()

    def stage_batch(self, x: SampleData, y: SampleData) -> tuple[StagingBuffer, StagingBuffer]:
        with np.errstate(over="ignore"):  # The kernels refuse what overflows.
            if self.buffers and self.buffers[0].try_copy(x) and self.buffers[1].try_copy(y):
                return self.buffers
        samples = Samples(self.handler.program, x, y)
        self.require_capacity(samples.count)  # before anything large is copied
        self.buffers = StagingBuffer(samples.x), StagingBuffer(samples.y)
        self.frame = self.handler.build_call_frame(Routine.FEED, *(buffer.rows for buffer in self.buffers), flush=True)
        return self.buffers

    def require_capacity(self, count: int) -> None:
        capacity = self.handler.program.info.batch_size - self.handler.storage.pending
        if count > capacity:
            raise MicroError(f"a step takes at most {capacity} samples, not {count}: use fit", OMStatus.INVALID_DATA)

    def run_step(self, x: SampleData, y: SampleData, optimizer: CustomOptimizer | None) -> float:
        handler, (inputs, targets) = self.handler, self.stage_batch(x, y)
        self.require_capacity(len(inputs.rows))
        try:
            if optimizer:
                run_custom_step(handler, inputs.rows, targets.rows, optimizer)
            else:
                handler.execute_frame(self.frame)
        except MicroError:
            handler.reset()
            Samples(handler.program, x, y).check_values()  # Raises a more specific error, if a value is invalid.
            raise
        return handler.loss
