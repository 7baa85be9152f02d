"""Maps arena regions to named checkpoint sections. No section name depends on the memory plan."""

import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from micro.base.errors import MicroError, OMStatus, require
from micro.formats.checkpoint import READ_ERROR, Checkpoint, compute_tag
from micro.graph.head import HEAD_METADATA
from micro.graph.model import Array, Model, Tensor
from micro.graph.training import LossInfo, OptimizerInfo, Schedule, TrainingInfo
from micro.ir.calls import WORD, BufferKind
from micro.ir.loop_nest import Dim, LoopNest
from micro.ir.program import Program
from micro.kernels.state import CounterIndex, StateIndex

# Section names are part of the file format: never change one.
SLOT_SECTIONS = {
    "rate": StateIndex.LEARNING_RATE,
    "beta_1": StateIndex.BETA_1,
    "beta_2": StateIndex.BETA_2,
    "epsilon": StateIndex.EPSILON,
    "weight_decay": StateIndex.WEIGHT_DECAY,
    "loss_scale": StateIndex.LOSS_SCALE,
    "loss": StateIndex.LOSS,
}
COUNTER_SECTIONS = {
    "step": CounterIndex.STEP,
    "calm_steps": CounterIndex.STEPS_SINCE_SCALE_CHANGE,
    "seed": CounterIndex.SEED,
    "epoch": CounterIndex.EPOCH,
    "cursor": CounterIndex.EPOCH_POSITION,
    "outlier_guard": CounterIndex.OUTLIER_GUARD,
    "rate_step": CounterIndex.RATE_STEP,
}
STORED_COUNT_SECTION = "stored"
OPTIONAL_SECTIONS = frozenset({"outlier_guard", "rate_step"})  # names that older checkpoints lack


class Section(NamedTuple):
    name: str
    offset: int  # in the arena
    size: int
    must_be_finite: bool = False
    in_store: bool = False  # the sample store never decides whether a checkpoint is compatible

    @property
    def tag(self) -> int:
        return compute_tag(self.name)

    @property
    def is_optional(self) -> bool:
        """Whether it takes its initial value when a checkpoint lacks it."""
        return self.name in OPTIONAL_SECTIONS

    def get_view(self, arena: Array) -> Array:
        return arena[self.offset : self.offset + self.size]


def index_tensors(model: Model) -> dict[Tensor | None, int]:
    tensors = [None, *(tensor for graph in model.graphs for tensor in graph.tensors)]
    return {tensor: index for index, tensor in enumerate(tensors, -1)}


def format_layout(layout: LoopNest) -> str:
    """The first element's index in the file's tensor, then each loop's length and stride: "0 64:1 32:64"."""
    (start,), dims = layout.merged()
    return " ".join([str(start), *(f"{length}:{stride}" for length, (stride,) in dims)])


def parse_layout(text: str, size: int) -> LoopNest:
    start, *loops = text.split()
    dims = (Dim(int(length), (int(stride),)) for length, stride in (loop.split(":") for loop in loops))
    layout = LoopNest((int(start),), tuple(dims))
    min_index = int(start) + sum(min(0, (length - 1) * stride) for length, (stride,) in layout.dims)
    has_valid_size = all(dim.length >= 1 for dim in layout.dims) and layout.size == size
    if not has_valid_size or min_index or not layout.covers(0, size):
        raise ValueError(f"{text!r} is not a permutation of {size} elements")
    return layout


def format_layouts(program: Program) -> dict[str, str]:
    indices = index_tensors(program.model)
    return {str(indices[parameter.tensor]): format_layout(parameter.layout) for parameter in program.parameters}


def list_sections(program: Program, layouts: Mapping[str, str] | None = None) -> list[Section]:
    sections = [Section(name, program.state + 4 * slot, 4) for name, slot in SLOT_SECTIONS.items()]
    sections += [Section(name, program.counters + 4 * counter, 4) for name, counter in COUNTER_SECTIONS.items()]
    if program.info.store:
        offset = program.counters + 4 * CounterIndex.STORED_COUNT
        sections.append(Section(STORED_COUNT_SECTION, offset, 4, in_store=True))
    for parameter, (index, default_layout) in zip(program.parameters, format_layouts(program).items()):
        # A device cannot convert a layout. With the layout in the name, it finds no section that it would misread.
        layout = layouts[index] if layouts else default_layout
        roles = ["weights", *(f"variable {i}" for i in range(len(parameter.variables)))]
        for role, offset in zip(roles, (parameter.offset, *parameter.variables)):
            sections.append(Section(f"tensor {index} {role} as {layout}", offset, 4 * parameter.size, True))
    sections += [Section(name, *region, in_store=name.startswith("store")) for name, region in program.regions.items()]
    return sections


def compute_model_checksum(model: Model) -> int:
    """CRC-32 of the operators and constants. Names, metadata and unset options are excluded."""
    indices = index_tensors(model)
    operators = []
    for operator in (operator for graph in model.graphs for operator in graph.operators):
        options = {name: np.ravel(value).tolist() for name, value in operator.options.items() if np.any(value)}
        operators.append((operator.code, [indices[t] for t in (*operator.inputs, *operator.outputs)], options))
    tensors = [tensor for tensor in indices if tensor]
    structure = [operators, [(tensor.dtype, tensor.shape) for tensor in tensors]]
    checksum = zlib.crc32(json.dumps(structure, sort_keys=True, default=str).encode())
    for tensor in tensors:
        quantization = (tensor.quantization.scale, tensor.quantization.zero_point) if tensor.quantization else ()
        for array in (tensor.data, *quantization):
            checksum = checksum if array is None else zlib.crc32(array.tobytes(), checksum)
    return checksum


def build_manifest(program: Program, biases: str) -> dict[str, Any]:
    training = json.loads(json.dumps(asdict(program.info), default=np.generic.item))
    if not program.info.update_scheme:
        del training["update_scheme"]
    partial = [index for index, parameter in zip(format_layouts(program), program.parameters) if parameter.is_partial]
    if not program.integer_state:
        del training["master_weight_bits"], training["activation_ranges"]
    regions = sorted(name for name in program.regions if program.integer_state and not name.startswith("store"))
    head = program.model.metadata.get(HEAD_METADATA)
    return {
        **({"head": json.loads(head)} if head else {}),
        **({"class_names": list(program.class_names)} if program.class_names else {}),
        **({"partial": partial} if partial else {}),
        **({"integer_regions": compute_tag(" ".join(regions))} if regions else {}),
        "model": compute_model_checksum(program.model),
        "optimizer": program.optimizer.name.lower(),
        "layouts": format_layouts(program),
        "biases": biases,
        "training": training,
    }


def compute_identity(manifest: Mapping[str, Any]) -> int:
    parts = sorted(f"{index} as {manifest['layouts'][index]}" for index in manifest.get("partial", ()))
    parts += [str(manifest["integer_regions"])] if "integer_regions" in manifest else []
    return compute_tag(" ".join([str(manifest["model"]), manifest["optimizer"], *sorted(manifest["layouts"]), *parts]))


def require_finite(contents: Iterable[tuple[Section, Array]], message: str) -> None:
    finite = all(np.isfinite(content.view(np.float32)).all() for section, content in contents if section.must_be_finite)
    require(finite, message, OMStatus.NOT_FINITE)


def capture_checkpoint(program: Program, biases: str, arena: Array) -> Checkpoint:
    pending = arena[program.counters :][: 4 * CounterIndex.COUNT].view(np.int32)[CounterIndex.PENDING_COUNT]
    message = f"cannot save a checkpoint with {pending} of batch_size={program.info.batch_size} samples pending"
    require(not pending, f"{message}: call handler.update_weights() first", OMStatus.INVALID_STATE)
    contents = [(section, section.get_view(arena)) for section in list_sections(program)]
    require_finite(contents, "training diverged: the weights are not finite, so no checkpoint was written")
    manifest = build_manifest(program, biases)
    return Checkpoint(compute_identity(manifest), manifest, {section.tag: data.tobytes() for section, data in contents})


def resolve_sections(program: Program, biases: str, checkpoint: Checkpoint) -> list[tuple[Section, Array]]:
    """Validates `checkpoint`, and returns the bytes to copy into each section, converted to the program's layouts."""
    current, stored = build_manifest(program, biases), checkpoint.manifest
    if checkpoint.identity != compute_identity(current):
        raise MicroError(f"the checkpoint {describe_difference(current, stored)}", READ_ERROR)
    try:
        texts = (stored["layouts"][index] for index in current["layouts"])
        layouts = [
            (p, p.layout if p.is_partial else parse_layout(text, p.size)) for p, text in zip(program.parameters, texts)
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise MicroError(f"the checkpoint's layouts are unusable: {error}", READ_ERROR) from error
    by_offset = {offset: (p, layout) for p, layout in layouts for offset in (p.offset, *p.variables)}
    contents = []
    for section in list_sections(program, stored["layouts"]):
        if section.in_store:
            continue
        if section.is_optional and section.tag not in checkpoint.sections:
            contents.append((section, section.get_view(program.initial_arena())))
            continue
        content = np.frombuffer(checkpoint.sections.get(section.tag, b""), np.uint8)
        message = f"the checkpoint has {content.size} bytes of {section.name!r}, not {section.size}"
        require(content.size == section.size, message, READ_ERROR)
        if section.offset in by_offset:
            parameter, layout = by_offset[section.offset]
            in_file_order = parameter._replace(layout=layout).from_storage(content.view(np.float32))
            content = parameter.to_storage(in_file_order).view(np.uint8)
        contents.append((section, content))
    require_finite(contents, "the checkpoint's weights are not finite")
    return contents + read_store(program, checkpoint)


class StoreTable(NamedTuple):
    """One part of every stored sample."""

    tag: int
    offset: int  # in the arena
    row_bytes: int


def list_store_tables(program: Program) -> list[StoreTable]:
    """The last table holds targets. Its rows are whole words, so it has no padding and its size gives the capacity."""
    sizes = {offset: buffer.size for buffer, offset in program.addresses.items() if buffer.kind == BufferKind.STORE}
    offsets = {name: offset for name, (offset, _) in program.regions.items() if name.startswith("store ")}
    return [StoreTable(compute_tag(name), start, sizes[start] // program.info.store) for name, start in offsets.items()]


def select_rows(row_count: int, capacity: int) -> list[int]:
    """Selection sampling on a golden-ratio sequence, which is even over both runs and cycles of classes."""
    selected: list[int] = []
    for row in range(row_count):
        if (row * 633 & 1023) * (row_count - row) >> 10 < capacity - len(selected):
            selected.append(row)
    return selected


def resize_store(program: Program, sections: Mapping[int, bytes], stored_count: int) -> dict[int, Array]:
    """Returns each table's bytes by arena offset, for any capacity. The exported checkpoint code has the same rules.

    The result is empty if the checkpoint has no store, or one with rows of another size.
    """
    tables, capacity = list_store_tables(program), program.info.store
    source_capacity = len(sections.get(tables[-1].tag, b"")) // tables[-1].row_bytes
    if stored_count > source_capacity:
        return {}
    rows = select_rows(max(stored_count, min(source_capacity, capacity)), capacity)
    contents = {}
    for tag, offset, row_bytes in tables:
        table, used_bytes = np.frombuffer(sections.get(tag, b""), np.uint8), source_capacity * row_bytes
        if not rows or table.size != used_bytes + -used_bytes % WORD:
            return {}
        contents[offset] = table[:used_bytes].reshape(-1, row_bytes)[rows].ravel()
    return contents


def read_store(program: Program, checkpoint: Checkpoint) -> list[tuple[Section, Array]]:
    count_bytes = checkpoint.sections.get(compute_tag(STORED_COUNT_SECTION), b"")
    if not program.info.store or len(count_bytes) != 4:
        return []
    stored_count = int.from_bytes(count_bytes, "little")
    if contents := resize_store(program, checkpoint.sections, stored_count):
        kept_count = np.array([min(stored_count, program.info.store)], np.int32)
        contents[program.counters + 4 * CounterIndex.STORED_COUNT] = kept_count.view(np.uint8)
    sections = (section for section in list_sections(program) if section.offset in contents)
    return [(section._replace(size=contents[section.offset].size), contents[section.offset]) for section in sections]


def describe_difference(current: Mapping[str, Any], stored: Mapping[str, Any]) -> str:
    if ("integer_regions" in stored) != ("integer_regions" in current):
        return f"was made {'with' if 'integer_regions' in stored else 'without'} `precision=int8`, unlike this session"
    if stored.get("model") != current["model"] and stored.get("scaling"):
        return "is of another model: its run added input scaling, so it fits only the model with that scaling"
    if stored.get("model") != current["model"]:
        return "is of another model, or of other layers or biases of this one"
    if stored.get("optimizer") != current["optimizer"]:
        return f"was made with {stored.get('optimizer')}, and this session uses {current['optimizer']}"
    if "integer_regions" in current:
        return "trains other layers or channels of this model, or has other `master_weight_bits`"
    return "trains other layers of this model" + ", or other channels" * ("partial" in current or "partial" in stored)


def read_settings(checkpoint: Checkpoint) -> tuple[str, TrainingInfo]:
    """Returns the `biases` mode and the training info that the manifest records."""

    def build_dataclass(kind: Any, values: Mapping[str, Any], **parts: Any) -> Any:
        arguments = {field.name: values[field.name] for field in fields(kind) if field.name in values}
        tuples: dict[str, Any] = {name: tuple(value) for name, value in arguments.items() if isinstance(value, list)}
        return kind(**arguments | tuples | parts)

    try:
        training = checkpoint.manifest["training"]
        loss, optimizer, schedule = training["loss"], training["optimizer"], training["optimizer"]["schedule"]
        build_loss = partial(build_dataclass, LossInfo)
        loss = tuple(map(build_loss, loss)) if isinstance(loss, list) else build_loss(loss)
        optimizer = build_dataclass(OptimizerInfo, optimizer, schedule=schedule and build_dataclass(Schedule, schedule))
        return checkpoint.manifest["biases"], build_dataclass(TrainingInfo, training, loss=loss, optimizer=optimizer)
    except (KeyError, TypeError) as error:
        raise MicroError(f"the checkpoint's training info is unusable: {error}", READ_ERROR) from error


def read_head_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the `classes` and the `seed` of the replaced head, if the manifest records one."""
    head = checkpoint.manifest.get("head", {})
    is_valid = isinstance(head, dict) and head.keys() <= {"classes", "seed"}
    require(is_valid, f"the checkpoint's head is unusable: {head!r}", READ_ERROR)
    return dict(head)
