"""Records the range of each quantized tensor that trains in float, so that `save` can widen its scale.

A batch has bounds of its own, which count only once its update is applied. Batch modes differ in when they run a
sample, and so in what a dropped batch would leave behind.
"""

from dataclasses import dataclass

from micro.graph.model import Tensor
from micro.graph.requantization import FIXED_OUTPUTS
from micro.ir.calls import Pointer
from micro.ir.emitter import Emitter
from micro.ir.network import Node, Value
from micro.ir.persistent_buffers import RANGES
from micro.kernels.quantization import observe_range


@dataclass(eq=False, kw_only=True)
class ObserveRange(Node):
    x: Value

    def lower(self, emitter: Emitter) -> None:
        tensors = emitter.persistent.observed_tensors
        bounds = Pointer(emitter.persistent.regions[RANGES]).plus(2 * (len(tensors) + tensors.index(self.x.tensor)))  # type: ignore[arg-type]
        emitter.call(observe_range, bounds=bounds, x=emitter.read(self.x), size=emitter.rows * self.x.size)


def get_observed_tensor(node: Node) -> Tensor | None:
    return node.output.tensor if node.output.quantization and node.operator.code not in FIXED_OUTPUTS else None


def insert_range_observers(nodes: list[Node]) -> list[Node]:
    observers = {node: [ObserveRange(x=node.output)] for node in nodes if get_observed_tensor(node)}
    return [each for node in nodes for each in (node, *observers.get(node, ()))]
