"""Groups nodes into the layers that users see, and selects those that train."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache

from micro.base.errors import MicroError, require
from micro.compiler.unit import CompilationUnit
from micro.graph.training import TrainingInfo
from micro.graph.update_scheme import BIAS, UpdateScheme
from micro.ir.network import Network, Node, Value
from micro.ir.program import LayerSummary
from micro.ops.elementwise import Bias

INNER_SCOPES = re.compile(
    r"while|convolution|depthwise|Tensordot|BiasAdd|MatMul|ReadVariableOp|\w+_cell(_\d+)?|(Max|Avg)Pool1d"
)
EPILOGUES = re.compile(r"(activation|re_lu|batch_normalization)(_\d+)?")  # fused into the layer that users think of
PLAIN_NAMES = {"FULLY_CONNECTED": "dense", "UNIDIRECTIONAL_SEQUENCE_LSTM": "lstm"}


@dataclass(eq=False)
class Layer:
    """Nodes with weights that belong together: one, or all the time steps of a recurrent layer."""

    name: str
    nodes: list[Node] = field(default_factory=list)

    @property
    def tensors(self) -> set[Value]:
        return {weights.value for node in self.nodes for weights in node.constants}


@lru_cache(maxsize=256)  # Every time step of a recurrence repeats the names.
def find_scope(tensor_name: str) -> str | None:
    """Converters name a tensor model/layer/Operation, and join the names of fused ones with semicolons."""
    paths = ([s for s in part.split("/")[:-1] if not INNER_SCOPES.fullmatch(s)] for part in tensor_name.split(";"))
    fused = [path[-1] for path in paths if path and path[-1]]
    return next((scope for scope in fused if not EPILOGUES.fullmatch(scope)), fused[0]) if fused else None


def get_scope_name(node: Node) -> str:
    for name in (node.output.name, *(weights.value.name for weights in node.constants)):
        if scope := find_scope(name):
            return scope
    return PLAIN_NAMES.get(node.operator.code, node.operator.code.lower())


def name_layers(unit: CompilationUnit) -> CompilationUnit:
    """The pass that gives each node its `layer`."""
    layers: dict[object, Layer] = {}  # by each weight tensor and operator in it
    latest: dict[Value, Layer] = {}  # the layer that a value came from most directly
    users, name_counts, nodes = unit.find_users(), Counter[str](), []
    for node in unit.nodes:
        previous, name = next((latest[value] for value in node.sources if value in latest), None), get_scope_name(node)
        if node.constants:
            weights = node.constants[0].value
            layer = layers.get(weights) or layers.get(node.operator) or (previous if isinstance(node, Bias) else None)
            if layer is None and layers and is_interleaved(node, last := next(reversed(layers.values())), users):
                layer = last
            if layer is None:
                name_counts[name] += 1
                layer = Layer(f"{name}#{name_counts[name]}" if name_counts[name] > 1 else name)
            layer.nodes.append(node)
            layers[weights] = layers[node.operator] = latest[node.output] = layer
            name = layer.name
        elif previous:
            latest[node.output] = previous
        nodes.append(node.replace(layer=name))
    codes = {layer.name: unit.model.main.operators[layer.nodes[0].position].code for layer in layers.values()}
    return unit.replace(nodes=nodes, layers=codes)


def find_layers(unit: CompilationUnit) -> list[Layer]:
    layers = {name: Layer(name) for name in unit.layers}
    for node in unit.nodes:
        if node.constants:
            layers[node.layer].nodes.append(node)
    return list(layers.values())


def is_interleaved(node: Node, layer: Layer, users: dict[Value, list[Node]]) -> bool:
    """An unrolled recurrent layer uses its input weights and its state weights alternately."""
    node_users, layer_users = users[node.constants[0].value], users[layer.nodes[0].constants[0].value]
    return len(node_users) > 1 and layer_users[-1] not in layer.nodes


def find_layer_name(names: list[str], key: str | int, purpose: str) -> str:
    is_known = key in names if isinstance(key, str) else -len(names) <= key < len(names)
    listing = "" if is_known else ", ".join(f"{position} {name!r}" for position, name in enumerate(names))
    require(is_known, f"there is no layer {key!r} {purpose}; the layers are {listing}")
    return key if isinstance(key, str) else names[key]


def resolve_update_scheme(names: list[str], info: TrainingInfo) -> UpdateScheme:
    """Returns the scheme by layer name. It is empty if `info` has none."""
    scheme, resolved = info.update_scheme or {}, dict[str | int, str | float]()
    if isinstance(scheme, str):
        raise MicroError(
            "`update_scheme=auto` needs data, and the model carries no update scheme: give a scheme, or train with"
            " `update_scheme=auto` (in a Session, call select_update_scheme) and use the saved model"
        )
    for key, share in scheme.items():
        name = find_layer_name(names, key, "for `update_scheme`")
        require(name not in resolved, f"`update_scheme` lists layer {name!r} twice")
        resolved[name] = share
    return resolved


def index_update_scheme(network: Network, info: TrainingInfo) -> UpdateScheme:
    """Returns the scheme by position, since saving can change a layer's name, and as other settings restrict it."""
    if not info.update_scheme:
        return {}
    layers = find_layers(name_layers(CompilationUnit.from_network(network)))
    scheme = resolve_update_scheme([layer.name for layer in layers], info)
    selected = select_layers(layers, info)
    return {layers.index(layer): BIAS if info.biases_only else scheme[layer.name] for layer in selected}


def select_layers(layers: list[Layer], info: TrainingInfo) -> list[Layer]:
    require(layers, "the model has no weights to train")
    names = [layer.name for layer in layers]
    frozen = set(layers[: -info.train_last] if info.train_last else ())
    frozen.update(layers[names.index(find_layer_name(names, key, "to freeze"))] for key in info.freeze)
    if scheme := resolve_update_scheme(names, info):
        frozen.update(layer for layer in layers if layer.name not in scheme)
    if info.trainable_ops is not None:
        listed = set(info.trainable_ops)
        has_weights = any(node.position in listed for layer in layers for node in layer.nodes)
        message = f"the training info trains nothing: none of its trainable_ops {sorted(listed)} has weights"
        require(has_weights, message)
        frozen.update(layer for layer in layers if not any(node.position in listed for node in layer.nodes))
    require(len(frozen) < len(layers), "nothing is left to train: every layer with weights is frozen")
    return [layer for layer in layers if layer not in frozen]


def summarize_layers(unit: CompilationUnit) -> tuple[LayerSummary, ...]:
    summaries = []
    for layer in find_layers(unit):
        trainable = sum(value.size for value in layer.tensors & unit.trainable)
        # The parts of a partly trained tensor are smaller than the file's, which they share.
        total = sum({value.tensor or value: (value.tensor or value).size for value in layer.tensors}.values())
        summaries.append(LayerSummary(layer.name, unit.layers[layer.name], trainable, total - trainable))
    return tuple(summaries)
