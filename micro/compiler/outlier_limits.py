"""What the model and its settings imply about plausible magnitudes, as arguments of `reject_outlier`."""

import math
from typing import NamedTuple

from micro.compiler.unit import CompilationUnit
from micro.formats.data_metadata import read_data_metadata
from micro.ir.network import Network
from micro.kernels.outliers import INT16_LEVEL, LEVELS_PER_OCTAVE, MAX_LEVEL, get_level, get_limit
from micro.kernels.primitives import to_bits
from micro.ops.elementwise import Binary


class Levels(NamedTuple):
    """For the features or for the targets."""

    usual: int = 0  # accepted whatever came before
    first: int = 24 * LEVELS_PER_OCTAVE  # Adam trains on data in any unit, so the first sample proves little.
    unstable: int = MAX_LEVEL  # above which one update can make training diverge

    def pack_bytes(self) -> int:
        return int.from_bytes(bytes(min(level, MAX_LEVEL) for level in self), "little")


class OutlierLimits(NamedTuple):
    headroom: int
    feature_levels: int
    target_levels: int


def to_level(magnitude: float) -> int:
    return get_level(to_bits(min(magnitude, 2.0**31)))


def scales_inputs(network: Network) -> bool:
    """Whether every input meets a constant first, as in Keras's Rescaling and Normalization layers."""
    binaries = [node for node in network.nodes if isinstance(node, Binary)]
    scaled = {value for node in binaries if any(v.data is not None for v in node.sources) for value in node.sources}
    return all(port.value in scaled for port in network.inputs)


def measure_output_scaling(network: Network) -> float:
    """The largest constant of the arithmetic that ends an output, such as the mean of standardized targets."""
    producers, largest = network.find_producers(), 0.0
    for port in network.outputs:
        node = producers.get(port.value)
        while isinstance(node, Binary) and node.b.data is not None:
            largest, node = max(largest, float(abs(node.b.data).max())), producers.get(node.a)
    return largest


def select_outlier_limits(network: CompilationUnit, has_prefix: bool) -> OutlierLimits:
    info, losses = network.info, network.losses
    headroom = 11 * LEVELS_PER_OCTAVE
    usual_features, first_features, unstable_features = Levels()
    _, first_targets, unstable_targets = Levels()
    if info.optimizer.name == "sgd":  # Its step grows with the data, so data far above 1 / sqrt(rate) diverges.
        rate = info.optimizer.learning_rate
        sample_rate = rate / (info.batch_size * (1 - info.optimizer.momentum))  # one sample's weight in all updates
        first_features, unstable_features = to_level(max(256, math.sqrt(1e5 / rate))), to_level(10 / sample_rate)
        if any(loss.info.name == "mse" for loss in losses):
            headroom = min(headroom, to_level(max(64, math.sqrt(1e3 / rate))))
            unstable_features = to_level(math.sqrt(4 / sample_rate))
        else:
            first_features = max(first_features, INT16_LEVEL)
        if sum(map(network.is_trainable, network.nodes)) > 1:  # A single layer converges on targets of any magnitude.
            first_targets = min(first_targets, max(INT16_LEVEL, to_level(2e3 / rate)))
            unstable_targets = to_level(2 / sample_rate)
    output_scaling = measure_output_scaling(network)
    first_targets = max(first_targets, get_limit(to_level(output_scaling), headroom))
    targets = Levels(to_level(32 * output_scaling), first_targets, unstable_targets)
    largest = read_data_metadata(network.model).largest
    if has_prefix and scales_inputs(network):
        headroom, first_features = min(headroom, 8 * LEVELS_PER_OCTAVE), min(first_features, INT16_LEVEL)
    elif not has_prefix and largest > 0:
        # `largest` may itself be an outlier of the training data, so it lifts the later limits only so far.
        usual_features = min(to_level(largest) + LEVELS_PER_OCTAVE, INT16_LEVEL)
        first_features = get_limit(to_level(largest), headroom)
    features = Levels(usual_features, first_features, unstable_features)
    return OutlierLimits(headroom, features.pack_bytes(), targets.pack_bytes())
