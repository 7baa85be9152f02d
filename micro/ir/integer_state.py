"""Which regions of the arena hold the state of integer training, and how they map to the model's tensors."""

from typing import NamedTuple

from micro.graph.model import Array, Tensor

ACTIVATION_EXPONENTS = "activation exponents"  # a region with (exponent, is_saturated) bytes for each scale group
MOMENTS_SUFFIX = ", moments"  # of the name of an optimizer's region


class IntegerParameters(NamedTuple):
    """The weights and the bias of one layer after the frozen prefix. A frozen part has no region."""

    layer: str
    key: str  # starts the names of its regions, and identifies its layout in a checkpoint
    output: Tensor  # identifies the operator
    indices: Array  # of each trained weight in the file's tensor, in storage order
    initial_bias: Array  # int32, in the units of the initial scales

    def get_region_name(self, role: str) -> str:
        """`role` is "weights", "exponents" or "bias"."""
        return f"{self.key} {role}"


class IntegerState(NamedTuple):
    layers: tuple[IntegerParameters, ...]
    scale_groups: tuple[tuple[Tensor, ...], ...]  # the activations whose scales double together
