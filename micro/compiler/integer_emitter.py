"""Replaces the float kernels that take a sample in and control a step with their integer forms."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from micro.graph.model import Array
from micro.graph.quantization import MAX_LEVEL, QuantizationParams
from micro.ir.calls import Argument
from micro.ir.emitter import Emitter
from micro.kernels import integer_optimizers, integer_samples, optimizers, samples
from micro.kernels.integer_reals import MANTISSA_OFFSET, MAX_REAL
from micro.kernels.primitives import to_bits
from micro.kernels.quantization import quantize_sample

INTEGER_FORMS: dict[Callable[..., object], Callable[..., object]] = {
    quantize_sample: integer_samples.quantize_sample_integer,
    samples.check_class_targets: integer_samples.check_class_targets_integer,
    samples.check_real_targets: integer_samples.check_real_targets_integer,
    optimizers.apply_schedule: integer_optimizers.apply_integer_schedule,
    optimizers.begin_update: integer_optimizers.begin_integer_update,
    optimizers.reset_step: integer_optimizers.reset_integer_step,
}


@cache
def find_level_thresholds(scale: float) -> Array:
    """Returns the bits of the least float32 above each level, by bisection."""
    low, high = np.zeros(MAX_LEVEL, np.int32), np.full(MAX_LEVEL, MAX_REAL, np.int32)
    while (low < high).any():
        middle = low + (high - low) // 2
        is_above = QuantizationParams(scale, 0).quantize_values(middle.view(np.float32)) > np.arange(MAX_LEVEL)
        low, high = np.where(is_above, low, middle + 1), np.where(is_above, middle, high)
    return high


class IntegerEmitter(Emitter):
    def call(self, kernel: Callable[..., object], *records: Any, **arguments: Argument) -> None:
        if kernel is quantize_sample:
            scale = arguments.pop("scale")
            assert isinstance(scale, float)
            mantissa, exponent = np.frexp(1 / scale)
            arguments["multiplier"] = int(mantissa * 2**15)
            arguments["shift"] = MANTISSA_OFFSET - 9 + 15 - int(exponent)
            arguments["thresholds"] = self.add_constant(find_level_thresholds(scale))
        if kernel in INTEGER_FORMS:
            arguments = {name: to_bits(item) if isinstance(item, float) else item for name, item in arguments.items()}
        super().call(INTEGER_FORMS.get(kernel, kernel), *records, **arguments)
