"""Connects integer training with models: calibration on samples, and writing the trained integers without rounding."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from micro.base.errors import OMStatus, require
from micro.compiler.calibration import flatten_ranges, measure_ranges
from micro.graph.conversion import is_float_model
from micro.graph.model import OFFLINE_PLAN_METADATA, Array, Model, Quantization, Tensor
from micro.graph.quantization import QuantizationParams
from micro.graph.requantization import get_bias, get_input_scale
from micro.ir.integer_state import ACTIVATION_EXPONENTS, IntegerParameters
from micro.ir.network import Network
from micro.ir.program import Program
from micro.runtime.evaluator import select_probe_indices
from micro.runtime.samples import SampleArrays
from micro.runtime.storage import OMTrainingStorage

MAX_INPUT_ERROR = 0.2  # of an input's standard deviation


def measure_sample_ranges(network: Network, x: SampleArrays) -> dict[Tensor, tuple[float, float]]:
    """Evaluates a probe of the samples, and those with the lowest and the highest input."""
    indices = set(select_probe_indices(x.count).tolist())
    for index in range(len(x.parts)):
        bounds = np.concatenate([np.stack([rows.min(1), -rows.max(1)], 1) for rows in iterate_matrices(x, index)])
        indices.update(bounds.argmin(axis=0).tolist())
    return measure_ranges(
        network, {t: part[np.array(sorted(indices))] for t, part in zip(network.model.main.inputs, x.parts)}
    )


def iterate_matrices(x: SampleArrays, index: int) -> Iterator[Array]:
    return (rows.reshape(len(rows), -1).astype(np.float32) for rows in x.iterate_chunks(index))


def calibrate_on_samples(network: Network, x: SampleArrays) -> tuple[float, ...]:
    return flatten_ranges(network, measure_sample_ranges(network, x))


def check_default_calibration(program: Program, network: Network, x: SampleArrays) -> None:
    """Refuses samples that the input range of a float model, which was assumed without data, cannot represent."""
    if not program.integer_state or program.info.activation_ranges or not is_float_model(network.model):
        return
    graph = program.model.main
    for operator in (op for op in graph.operators if op.code == "QUANTIZE" and op.inputs[0] in graph.inputs):
        params, index = QuantizationParams.from_tensor(operator.outputs[0]), graph.inputs.index(operator.inputs[0])  # type: ignore[arg-type]
        assert params
        real = np.asarray(x.parts[index][select_probe_indices(x.count)], np.float64)
        error = (params.quantize_values(real).astype(int) - params.zero_point) * params.scale - real
        require(
            np.sqrt(np.mean(error**2)) <= MAX_INPUT_ERROR * (real.std() or np.inf),
            f"x is from {real.min():.3g} to {real.max():.3g}, and the int8 input was assumed to be from"
            f" {params.low:.3g} to {params.high:.3g}: call calibrate(x) before prepare",
            OMStatus.INVALID_DATA,
        )


def double_scales(tensor: Tensor, exponents: Array) -> None:
    assert tensor.quantization
    scales = np.ldexp(tensor.quantization.scale, exponents.astype(np.int32))
    tensor.quantization = replace(tensor.quantization, scale=scales)


def get_weight_exponents(storage: OMTrainingStorage, layer: IntegerParameters, tensor: Tensor) -> Array:
    """Returns the doublings of each of the tensor's scales."""
    assert tensor.quantization
    exponents = np.zeros(tensor.quantization.scale.size, np.int64)
    stored = storage.view_region(layer.get_region_name("exponents"), np.uint8)[: exponents.size]
    exponents[: stored.size] = stored  # A partly frozen layer stores a single zero.
    return exponents


def store_integer_state(storage: OMTrainingStorage, model: Model, copies: dict[int, Any]) -> None:
    """Modifies `model`, a deep copy of the program's. `copies` is that copy's memo."""
    state, graph, activation_exponents = storage.program.integer_state, model.main, dict[Tensor | None, int]()
    assert state
    for group, exponent in zip(state.scale_groups, storage.view_region(ACTIVATION_EXPONENTS, np.uint8)[::2]):
        for tensor in (copies[id(member)] for member in group):
            activation_exponents[tensor] = int(exponent)
            double_scales(tensor, exponent)
    operators = {operator.outputs[0]: operator for operator in graph.operators}
    for layer in state.layers:
        operator = operators[copies[id(layer.output)]]
        weights, bias = operator.inputs[1], get_bias(operator)
        assert weights and weights.data is not None
        exponents = get_weight_exponents(storage, layer, weights)
        double_scales(weights, exponents)
        if (trained := storage.view_region(layer.get_region_name("weights"), np.int8)).size:
            weights.data = weights.data.copy()
            weights.data.flat[layer.indices] = trained[: layer.indices.size]
        if bias and weights.quantization:
            if sum(bias in other.inputs for other in graph.operators) > 1:
                bias = operator.inputs[2] = graph.add_tensor(replace(bias))
                model.metadata.pop(OFFLINE_PLAN_METADATA, None)
            trained = storage.view_region(layer.get_region_name("bias"), np.int32)
            values = (trained if trained.size else layer.initial_bias).astype(np.int64)
            shifts = np.minimum(exponents + activation_exponents.get(operator.inputs[0], 0), 32)
            bias.dtype, bias.data = "int32", ((2 * values >> shifts) + 1 >> 1).astype(np.int32).reshape(bias.shape)
            scales = weights.quantization.scale * np.float32(get_input_scale(operator))
            bias.quantization = Quantization(scales, np.zeros(scales.size, np.int64))
