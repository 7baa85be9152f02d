"""Losses: whether one suits an output, and the kernels that check its targets and start the backward pass."""

from dataclasses import dataclass

from micro.base.errors import require
from micro.base.validation import FLOAT32_MAX
from micro.graph.training import LossInfo, TrainingInfo
from micro.ir.calls import Argument, BufferKind
from micro.ir.emitter import Emitter
from micro.ir.network import NO_CLAMP, Network, Node, Port, Span, Value
from micro.kernels.activations import ActivationFunction
from micro.kernels.losses import PointwiseLoss, compute_cross_entropy, compute_pointwise_loss
from micro.kernels.state import StateIndex
from micro.ops.activations import Activation, Softmax, Unary


def get_final_activation(node: Node | None) -> str:
    """What an output is, by the node that makes it: "softmax", "sigmoid", "linear" or "other"."""
    if node is not None and node.clamp != NO_CLAMP:
        return "other"
    if isinstance(node, Softmax):
        return "softmax"
    if isinstance(node, Activation) and node.function == ActivationFunction.LOGISTIC:
        return "sigmoid"
    return "other" if isinstance(node, Unary) else "linear"


def get_target_range(loss: LossInfo, classes: int) -> tuple[float, float]:
    return (0.0, classes - 1.0 if loss.is_sparse else 1.0) if loss.is_classification else (-FLOAT32_MAX, FLOAT32_MAX)


@dataclass(eq=False, kw_only=True)
class Loss(Node):
    """Adds the loss and the accuracy to two slots of the state. Its output is the gradient of `x`."""

    info: LossInfo
    x: Span  # for a cross-entropy, the logits before any softmax or sigmoid
    target: Value
    classes: int
    accuracy_weight: float
    totals: StateIndex = StateIndex.LOSS_SUM

    requires_float32 = True

    def lower(self, emitter: Emitter) -> None:
        """As in Keras, a sum reduction sums over every axis but the last."""
        size, positions = self.x.size, self.x.size // self.classes
        weight = 1 / positions if self.info.reduction == "mean" else 1.0
        arguments: dict[str, Argument] = {
            "dz": emitter.define(self.output, BufferKind.GRADIENT, "loss gradient"), "z": emitter.read(self.x),
            "targets": emitter.read(self.target), "totals": emitter.state.plus(self.totals), "state": emitter.state,
            "counters": emitter.counters, "rows": emitter.rows, "size": size,
        }  # fmt: skip
        if self.info.name.upper() in PointwiseLoss.__members__:
            arguments |= {"loss_weight": weight / self.classes, "accuracy_weight": self.accuracy_weight / size}
            emitter.call(compute_pointwise_loss, loss_type=PointwiseLoss[self.info.name.upper()], **arguments)
        else:
            arguments |= {"loss_weight": weight, "accuracy_weight": self.accuracy_weight / positions}
            emitter.call(compute_cross_entropy, classes=self.classes, sparse=self.info.is_sparse, **arguments)


def create_losses(network: Network, info: TrainingInfo) -> list[Loss]:
    infos, producers, losses = info.get_losses(len(network.outputs)), network.find_producers(), []
    message = f"the model has {len(network.outputs)} outputs, and there are {len(infos)} losses"
    require(len(infos) == len(network.outputs), message)
    require(len({loss.reduction for loss in infos}) == 1, "all losses must have the same reduction")
    weight = 1 / max(1, sum(loss.is_classification for loss in infos))
    for loss, port in zip(infos, network.outputs):
        x, output = find_loss_operand(loss, port, producers.get(port.value)), Value("loss gradient", port.shape)
        target = Value(port.name, port.shape[:-1] if loss.is_sparse else port.shape)
        classes = port.shape[-1]
        losses.append(Loss(output=output, info=loss, x=x, target=target, classes=classes, accuracy_weight=weight))
    return losses


def find_loss_operand(loss: LossInfo, port: Port, node: Node | None) -> Span:
    if not loss.is_classification:
        return port.value.to_span()
    actual, needed = get_final_activation(node), "sigmoid" if loss.name == "binary_crossentropy" else "softmax"
    misfit = f"{loss.name} does not suit the output {port.tensor.name!r}"
    require(needed == "sigmoid" or port.shape[-1] > 1, f"{misfit}, which has one class: use binary_crossentropy")
    if actual == needed:
        assert isinstance(node, Unary)
        require(not loss.from_logits, f"{misfit} with from_logits: the model already ends in {actual}")
        require(not isinstance(node, Softmax) or node.classes == port.shape[-1], f"{misfit}, reshaped after softmax")
        return node.x
    require(actual in ("linear", "other"), f"{misfit}, which ends in {actual} and not in {needed}")
    takes_logits = actual == "linear" if loss.from_logits is None else loss.from_logits
    require(takes_logits, f"{misfit}, which does not end in {needed}: if it gives logits, set from_logits")
    return port.value.to_span()
