"""What the graph passes work on: a network, its settings, and what earlier passes added."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from micro.base.validation import require_choice
from micro.graph.model import Model
from micro.graph.training import TrainingInfo
from micro.ir.calls import FLOAT16, FLOAT32, DType, MemoryOptimizations
from micro.ir.integer_state import IntegerState
from micro.ir.network import Network, Node, Value
from micro.ops.integer_nodes import ActivationScale
from micro.ops.losses import Loss

ALL_OPTIMIZATIONS = MemoryOptimizations()


def resolve_bias_mode(model: Model, biases: str | None) -> str:
    mode = biases or ("stored" if model.is_circle else "auto")
    require_choice("biases", mode, ("auto", "stored"))
    return mode


@dataclass(frozen=True)
class Options:
    biases: str | None = None  # "auto" or "stored"; None selects by the file's format
    optimizations: MemoryOptimizations = ALL_OPTIMIZATIONS
    store_gradients: bool = False
    redundant_biases: bool = False  # as release 0.1.0 read "auto"; only its checkpoints need that
    evaluation_only: bool = False  # nothing trains, so a quantized model stays quantized
    input_rows: int | None = None  # the device takes each sample this many rows at a time
    store_features: bool = False  # the store keeps the frozen prefix's results, even if the inputs are smaller


class BatchMode(StrEnum):
    WHOLE_BATCH = "whole batch"  # the backward pass runs on all samples at once, and updates as it goes
    PER_SAMPLE = "per sample"  # it runs on each sample, and the update follows the last
    STORED = "stored gradients"  # as PER_SAMPLE, with a buffer for every gradient so that users can read them


class TrainingGraph(NamedTuple):
    forward: list[Node]
    loss: list[Node]
    backward: list[Node]
    overflow_check: list[Node]  # a backward pass with no updates, which mixed precision may need first
    deferred: list[Node]  # the updates that follow a batch of single samples


@dataclass(frozen=True, eq=False, kw_only=True)
class CompilationUnit(Network):
    info: TrainingInfo
    options: Options
    has_losses: bool  # if not, the program only predicts
    layers: dict[str, str] = field(default_factory=dict)  # the operator code of each layer that has weights, in order
    losses: list[Loss] = field(default_factory=list)
    prefix_length: int = 0  # `nodes` begins with the frozen prefix, once `assign_dtypes` has run
    boundary: list[Value] = field(default_factory=list)  # what the prefix passes on: a batch and the store hold these
    training: TrainingGraph | None = None
    mode: BatchMode = BatchMode.PER_SAMPLE
    integer_state: IntegerState | None = None  # this and the next, once `assign_integer_dtypes` has run
    activation_scales: dict[Value, ActivationScale] = field(default_factory=dict)

    @staticmethod
    def from_network(
        network: Network, info: TrainingInfo | None = None, options: Options | None = None
    ) -> CompilationUnit:
        settings: dict[str, Any] = {"info": info or TrainingInfo(batch_size=1), "options": options or Options()}
        return CompilationUnit(**vars(network), **settings, has_losses=info is not None)

    @property
    def activation_dtype(self) -> DType:
        return FLOAT16 if self.info.precision == "mixed_float16" else FLOAT32

    @property
    def suffix(self) -> list[Node]:
        return self.nodes[self.prefix_length :]

    def list_batch_modes(self) -> list[BatchMode]:
        """Returns the possible modes, the faster first."""
        if self.options.store_gradients or self.info.batch_size == 1:
            return [BatchMode.STORED if self.options.store_gradients else BatchMode.WHOLE_BATCH]
        # Batching would reorder the sums of a shared weight's gradient, and of several losses.
        has_one_loss = len(self.losses) <= 1 and all(loss.x.is_whole for loss in self.losses)
        can_batch = has_one_loss and all(node.supports_batching for node in self.suffix)
        users = self.find_users() if can_batch else {}
        can_batch = can_batch and all(len(users[value]) == 1 for value in self.trainable)
        return [BatchMode.WHOLE_BATCH] * can_batch + [BatchMode.PER_SAMPLE]
