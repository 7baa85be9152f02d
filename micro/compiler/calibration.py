"""Measures the range of a float model's activations, and the pass that converts the model to int8 with them.

It evaluates the graph in NumPy, so that planning needs no compiled kernels.
"""

from collections.abc import Mapping

import numpy as np

from micro.base.errors import OMStatus, require
from micro.compiler.unit import CompilationUnit
from micro.formats.data_metadata import read_data_metadata
from micro.graph.conversion import convert_to_int8, find_entry_tensors, is_float_model, list_float_activations
from micro.graph.model import Array, Tensor
from micro.ir.network import Network, Node, Span, Value
from micro.kernels.elementwise import Operation
from micro.ops import import_model
from micro.ops.activations import ClampOnly, Unary
from micro.ops.convolution import ConvolutionBase, Depthwise
from micro.ops.dense import Dense
from micro.ops.elementwise import A, B, Binary, Y
from micro.ops.pooling import MaxPool
from micro.ops.strided_sum import StridedSum
from micro.ops.windows import Axis

DEFAULT_INPUT_LIMIT = 4.0  # with no data: covers standardized values, and those from 0 to 1 in 32 levels
SYNTHETIC_SAMPLE_COUNT = 16
CHUNK_SIZE = 16  # samples evaluated together
RANGE_BITS = 8  # Rounding a range to this precision hides the differences between machines' matrix products.
OPERATIONS = {Operation.ADD: np.add, Operation.SUB: np.subtract, Operation.MUL: np.multiply, Operation.DIV: np.divide}


def list_taps(x: Array, vertical: Axis, horizontal: Axis, padding: float) -> list[Array]:
    """Returns [samples][height][width][channels] for each tap of the window."""
    images = x.reshape(len(x), vertical.inputs, horizontal.inputs, -1)
    margins = [(0, 0), (vertical.before, vertical.after), (horizontal.before, horizontal.after), (0, 0)]
    images = np.pad(images, margins, constant_values=padding)
    rows, columns = (
        [slice(start, start + (axis.outputs - 1) * axis.stride + 1, axis.stride) for start in starts]
        for axis in (vertical, horizontal)
        for starts in [range(0, axis.taps * axis.dilation, axis.dilation)]
    )
    return [images[:, row, column] for row in rows for column in columns]


def evaluate_node(node: Node, values: Mapping[Value, Array], sample_count: int) -> Array:
    """Returns a row for each sample, before the clamp."""

    def read(operand: Value | Span) -> Array:
        if isinstance(operand, Span):
            return read(operand.value)[:, operand.start : operand.start + operand.size]
        return values[operand] if operand.data is None else np.broadcast_to(operand.data, (sample_count, operand.size))

    y = np.zeros((sample_count, node.output.size))
    match node:
        case Dense():
            y = read(node.x).reshape(-1, node.inputs) @ node.weights.to_array().reshape(node.shape)
        case ConvolutionBase():
            taps = list_taps(read(node.x), node.vertical, node.horizontal, 0)
            pairs = zip(taps, node.weights.to_array().reshape(len(taps), -1, node.channels))
            y = np.asarray(sum(x * w if isinstance(node, Depthwise) else x @ w for x, w in pairs))
        case MaxPool():
            return np.asarray(np.max(list_taps(read(node.x), node.vertical, node.horizontal, -np.inf), axis=0))
        case StridedSum():
            for source, nest, scale in node.terms:
                y[:, nest.indices(0)] = 0
                np.add.at(y.T, nest.indices(0), scale * read(source).T[nest.indices(1)])
            return y
        case Binary():
            a, b = read(node.a)[:, node.nest.indices(A)], read(node.b)[:, node.nest.indices(B)]
            y[:, node.nest.indices(Y)] = OPERATIONS[node.operation](a, b)
            return y
        case ClampOnly():
            return read(node.x)
        case _:  # The conversion refuses every other function, whatever its range.
            assert isinstance(node, Unary)
            if node.operator.code == "SOFTMAX":
                powers = np.exp((x := read(node.x).reshape(-1, node.output.shape[-1])) - x.max(axis=1, keepdims=True))
                return np.asarray(powers / powers.sum(axis=1, keepdims=True))
            is_logistic = node.operator.code == "LOGISTIC"
            return np.asarray(0.5 + 0.5 * np.tanh(read(node.x) / 2) if is_logistic else np.tanh(read(node.x)))
    return y + node.bias.to_array() if node.bias else y


def measure_ranges(network: Network, samples: Mapping[Tensor, Array]) -> dict[Tensor, tuple[float, float]]:
    """`samples` has the inputs, or tensors after them, with a row for each sample."""
    ranges: dict[Tensor, tuple[float, float]] = {}
    starts = [port.value for port in network.inputs] + [node.output for node in network.nodes]
    given = {value: samples[value.tensor] for value in starts if value.tensor in samples and value.tensor}
    for start in range(0, len(next(iter(given.values()))), CHUNK_SIZE):
        values = {v: np.reshape(x[start : start + CHUNK_SIZE], (-1, v.size)).astype(float) for v, x in given.items()}
        count = len(next(iter(values.values())))
        for node in network.nodes:
            if node.output not in given and all(value in values or value.data is not None for value in node.sources):
                with np.errstate(all="ignore"):
                    values[node.output] = np.clip(evaluate_node(node, values, count), *node.clamp).reshape(count, -1)
        for tensor, y in ((value.tensor, y) for value, y in values.items() if value.tensor):
            require(np.isfinite(y).all(), f"{tensor.name!r} is not finite in calibration", OMStatus.NOT_FINITE)
            low, high = ranges.get(tensor, (0.0, 0.0))
            ranges[tensor] = min(low, float(y.min())), max(high, float(y.max()))
    return ranges


def flatten_ranges(network: Network, ranges: Mapping[Tensor, tuple[float, float]]) -> tuple[float, ...]:
    """Returns the form of `TrainingInfo.activation_ranges`."""
    bounds = np.ravel([ranges.get(tensor, (0.0, 0.0)) for tensor in list_float_activations(network.model.main)])
    mantissas, exponents = np.frexp(bounds)
    return tuple(np.ldexp(np.round(mantissas * 2**RANGE_BITS), exponents - RANGE_BITS).tolist())


def calibrate_on_weights(network: Network) -> tuple[float, ...]:
    """Propagates noise: half of the samples are from 0 to 1, and half are standardized."""
    metadata, random = read_data_metadata(network.model), np.random.default_rng(0)
    is_known = metadata.largest and not metadata.is_scaled  # An earlier training has recorded the largest input.
    limit, samples = metadata.largest if is_known else DEFAULT_INPUT_LIMIT, {}
    for tensor in find_entry_tensors(network.model.main, metadata.scaled_outputs):
        size = next(value.size for value in network.find_users() if value.tensor is tensor)
        uniform = random.random((SYNTHETIC_SAMPLE_COUNT, size))
        uniform[::2] = (uniform[::2] - 0.5) * 12**0.5
        samples[tensor] = uniform * limit / DEFAULT_INPUT_LIMIT
    return flatten_ranges(network, measure_ranges(network, samples) | dict.fromkeys(samples, (-limit, limit)))


def quantize_float_model(unit: CompilationUnit) -> CompilationUnit:
    """Nodes keep the positions that their operators have in the float model."""
    if not is_float_model(unit.model):
        return unit
    graph, bounds = unit.model.main, unit.info.activation_ranges or calibrate_on_weights(unit)
    indices = {tensor: index for index, tensor in enumerate(graph.tensors)}
    activations = [indices[tensor] for tensor in list_float_activations(graph)]
    message = f"`activation_ranges` has {len(bounds)} numbers; expected {2 * len(activations)} for this model"
    require(len(bounds) == 2 * len(activations), message)
    ranges = dict(zip(activations, zip(bounds[::2], bounds[1::2])))
    network = import_model(convert_to_int8(unit.model, ranges, read_data_metadata(unit.model).scaled_outputs))
    is_added = [operator.code in ("QUANTIZE", "DEQUANTIZE") for operator in network.model.main.operators]
    nodes = [node.replace(position=node.position - sum(is_added[: node.position])) for node in network.nodes]
    return unit.replace(model=network.model, inputs=network.inputs, outputs=network.outputs, nodes=nodes)
