"""From files and options to a session: `open_session` without data, and `load_task` with it."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from micro.base.errors import MicroError, OMStatus, require
from micro.base.files import PathLike
from micro.data import inputs, targets
from micro.data.datasets import LazyArray, Split, extract_windows, split_holdout
from micro.data.labels import abbreviate_list
from micro.data.options import DataOptions
from micro.data.sources import DataSource, read_source
from micro.data.targets import OutputSpec
from micro.formats.data_metadata import DataMetadata, embed_data_metadata, read_data_metadata
from micro.formats.train_info import read_train_info
from micro.graph.model import Model
from micro.graph.scaling import Preprocessing, Scaling
from micro.graph.training import LossInfo, TrainingInfo
from micro.graph.update_scheme import AUTO
from micro.session import Session
from micro.workflows.options import TrainingOptions
from micro.workflows.probe import BASELINE_LOSS_RATIO, ModelProbe
from micro.workflows.scaling import ScalingSelector, check_split_units, remove_outliers

logger = logging.getLogger(__name__)

ModelSource = PathLike | Model


@dataclass(frozen=True)
class Task:
    session: Session  # with its training info set, and not yet prepared
    info: TrainingInfo  # as it was set
    splits: dict[str, Split]  # validated, and in the form that the session takes
    preprocessing: Preprocessing  # what was added to the model

    @property
    def train(self) -> Split:
        return get_training_split(self.splits)


def get_training_split(splits: dict[str, Split]) -> Split:
    require("train" in splits, "the data has no x_train and y_train", OMStatus.INVALID_DATA)
    return splits["train"]


def get_model_path(model: object) -> Path:
    return Path(model if isinstance(model, str | os.PathLike) else "model")


def load_model(model: ModelSource, options: TrainingOptions, class_names: Sequence[str] = ()) -> Session:
    classes, seed, signature = options.classes, options.seed or 0, options.signature
    return Session(model, options.biases, classes=classes, seed=seed, signature=signature, class_names=class_names)


def get_heads(session: Session) -> list[OutputSpec]:
    return [OutputSpec(*output) for output in zip(session.output_shapes, session.final_activations)]


def get_losses(info: TrainingInfo, output_count: int) -> list[LossInfo]:
    losses = info.get_losses(output_count)
    require(len(losses) == output_count, f"the model has {output_count} outputs, and there are {len(losses)} losses")
    return losses


def select_train_info(
    session: Session, options: TrainingOptions, metadata: DataMetadata, labels: Sequence[LazyArray | None]
) -> TrainingInfo:
    """Options come first, then the model's metadata, then what its last layer and the labels imply."""
    if not options.ignore_train_info and (embedded := read_train_info(session.model)):
        logger.info("Using the model's own training info for the settings that were not given")
        return options.apply_to(embedded)
    if options.loss:
        return options.apply_to(TrainingInfo())
    names = () if options.ignore_train_info else metadata.losses
    if names:
        logger.info(f"Loss: {', '.join(names)}, as in the model's last training")
    else:
        pairs = zip(get_heads(session), labels)
        names = tuple(targets.infer_loss(*pair, bool(metadata.class_names), options.from_logits) for pair in pairs)
        reason = "the model's last layer" + ("" if labels[0] is None else " and the labels")
        logger.info(f"Loss: {', '.join(names)}, chosen from {reason} (`loss` sets another)")
    return options.apply_to(TrainingInfo(loss=tuple(map(LossInfo, names))))


def open_session(model: ModelSource, options: TrainingOptions, class_names: Sequence[str] = ()) -> Session:
    """Returns a session with its training info set, and not yet prepared."""
    session = load_model(model, options, class_names)
    labels = [None] * len(session.output_shapes)
    session.set_train_info(select_train_info(session, options, read_data_metadata(session.model), labels))
    return session


def describe_trainable_layers(session: Session, options: TrainingOptions) -> str:
    """For a prepared session. Frozen layers may come from the file, which the user cannot see."""
    layers, info = session.plan.layers, session.program.info
    trainable = [layer.name for layer in layers if layer.trainable]
    text = f"{sum(layer.trainable for layer in layers):,} parameters in {len(trainable)} of {len(layers)} layers"
    if len(trainable) == len(layers):
        return text
    given = [f"`{name}`" for name in ("train_last", "freeze", "biases_only") if getattr(options, name)]
    origins = given + ["the model's own training info: `train_all` trains every layer"] * bool(info.trainable_ops)
    if info.update_scheme:
        embedded = "the model's update scheme: `train_all` trains every layer"
        origins.append("`update_scheme`" if options.update_scheme else embedded)
    return f"{text} ({abbreviate_list(trainable)}; the others are frozen by {' and '.join(origins)})"


def load_task(
    session: Session,
    data: PathLike,
    options: TrainingOptions,
    data_options: DataOptions,
    validation_split: float = 0,
    is_training: bool = True,
) -> Task:
    """Reads and validates `data`, and returns a new session whose model takes it as it is."""
    heads, shapes, ports = get_heads(session), session.input_shapes, (session.input_ports, session.output_ports)
    source = read_source(Path(data), data_options, read_data_metadata(session.model), shapes, ports)
    for samples in source.dataset.splits.values():
        message = f"the model has {len(shapes)} inputs and {len(heads)} outputs: use an .npz file"
        require((len(samples.x), len(samples.y)) == (len(shapes), len(heads)), message, OMStatus.INVALID_DATA)
    require(source.metadata.window or not data_options.stride, "`stride` needs `window`")
    names, is_order_guessed = select_class_names(source, data_options, heads[0])
    metadata = replace(source.metadata, class_names=names)
    info = select_train_info(session, options, metadata, next(iter(encode_split_labels(source, names).values())).y)
    losses = get_losses(info, len(heads))
    build_for_classes = partial(build_splits, session, source, losses, data_options, validation_split, is_training)
    splits, max_magnitudes = build_for_classes(names)
    if source.metadata.window:
        logger.info(f"Cut {sum(map(len, splits.values())):,} windows of {source.metadata.window} rows")

    first = next(iter(splits.values()))
    probe = ModelProbe(session.model, first, losses, heads, is_order_guessed)
    selector = ScalingSelector(probe, first, data_options, metadata)
    preprocessing = selector.select_preprocessing(max_magnitudes, is_training)
    if is_order_guessed:
        ordered = infer_class_order(probe, preprocessing.inputs, names)
        origin = " (the order that the model predicts)" if ordered != names else ""
        logger.info(f"Classes, from 0: {', '.join(ordered)}{origin}")
        if ordered != names:
            names, splits = ordered, build_for_classes(ordered)[0]
    for tensor in (session.model.main.inputs[index] for index in preprocessing.inputs):
        if tensor.quantization:
            logger.info(f"To scale it, the model's input becomes float32 instead of {tensor.dtype}")
    metadata = replace(
        metadata,
        class_names=names,
        losses=tuple(loss.name for loss in losses),
        is_scaled=metadata.is_scaled or bool(preprocessing.inputs),
        scaled_outputs=metadata.scaled_outputs or bool(preprocessing.targets),
        largest=max(max_magnitudes.values(), default=0.0),
    )
    model = embed_data_metadata(preprocessing.apply(session.model), metadata)
    if info.trainable_ops:
        added = len(model.main.operators) - len(session.model.main.operators) - 2 * len(preprocessing.targets)
        info = replace(info, trainable_ops=tuple(position + added for position in info.trainable_ops))
    session = Session(model, session.biases)
    session.set_train_info(info)
    if info.precision == "int8" and "train" in splits:
        info = replace(info, activation_ranges=session.calibrate(splits["train"].x))
    return Task(session, info, splits, preprocessing)


def prepare_task(task: Task, options: TrainingOptions, stored: TrainingInfo | None = None) -> None:
    """Prepares the task's session. A run that resumes keeps the scheme of its `stored` settings."""
    session = task.session
    if options.update_scheme == AUTO and stored and stored.update_scheme:
        session.set_train_info(replace(task.info, update_scheme=stored.update_scheme))
    elif options.update_scheme == AUTO:
        logger.info("Selecting an update scheme from the data")
        scheme = session.select_update_scheme(task.train.x, task.train.y, options.ram, **options.planning)
        logger.info(f"Update scheme: {json.dumps(scheme, ensure_ascii=False)}")
    session.prepare(options.ram, **options.planning)


def select_class_names(source: DataSource, options: DataOptions, head: OutputSpec) -> tuple[tuple[str, ...], bool]:
    """From the options, else the model, else the data. Also returns whether their order is only alphabetical."""
    dataset, stored = source.dataset, source.metadata.class_names
    split, first = next(iter(dataset.splits.items()))
    is_consistent = options.class_names or not (stored and dataset.class_names) or stored == dataset.class_names
    message = "the data's class_names are not the model's: `class_names` says which to use"
    require(is_consistent, message, OMStatus.INVALID_DATA)
    known = options.class_names or stored or dataset.class_names
    names = targets.resolve_class_names(first.y[0], known, head, partial(source.locate_row, split))
    if not known and 0 < len(names) < head.class_count:
        message = f"the data names {len(names)} of the model's {head.class_count} classes: list all with `class_names`"
        raise MicroError(message, OMStatus.INVALID_DATA)
    return names, bool(names and not known)


def infer_class_order(probe: ModelProbe, scalings: dict[int, Scaling], names: tuple[str, ...]) -> tuple[str, ...]:
    """A model that was trained elsewhere shows its class order in its predictions."""
    if probe.is_untrained:
        return names
    metrics, order, confusion = probe.run_trial(scalings)
    if order is None or confusion is None:
        return names
    correct = confusion[np.arange(len(order)), order]
    is_better = correct.sum() - confusion.trace() >= max(2, 0.05 * confusion.sum())
    if not (is_better and probe.baseline.is_beaten_by(metrics, BASELINE_LOSS_RATIO)):
        return names
    ordered = tuple(names[index] for index in np.argsort(order))
    require(
        (2 * correct > confusion.sum(axis=1)).sum() >= len(order) - (len(order) > 2),  # the last follows by elimination
        f"the model's class order is unknown. It scores {confusion.trace() / confusion.sum():.0%} in sorted order, and"
        f" {correct.sum() / confusion.sum():.0%} with `class_names={','.join(ordered)}`: pass the order of its outputs",
        OMStatus.INVALID_DATA,
    )
    return ordered


def encode_split_labels(source: DataSource, names: Sequence[str]) -> dict[str, Split]:
    splits = {}
    for name, samples in source.dataset.splits.items():
        labels = targets.encode_classes(samples.y[0], names, partial(source.locate_row, name))
        splits[name] = Split(samples.x, [labels, *samples.y[1:]])
    is_numeric = not any(targets.is_text(y) for samples in splits.values() for y in samples.y)
    require(is_numeric, "only the first output can have text labels", OMStatus.INVALID_DATA)
    return splits


def build_splits(
    session: Session,
    source: DataSource,
    losses: list[LossInfo],
    options: DataOptions,
    validation_split: float,
    is_training: bool,
    names: Sequence[str],
) -> tuple[dict[str, Split], dict[int, float]]:
    """Also returns the first split's largest magnitude, for each input that is not quantized already."""
    splits, magnitudes = {}, []
    for name, samples in encode_split_labels(source, names).items():
        locate = partial(source.locate_row, name)
        magnitudes.append([inputs.validate_values(x, locate) for x in samples.x])
        outputs = zip(samples.y, get_heads(session), losses)
        samples = Split(samples.x, [targets.encode_targets(*output, locate) for output in outputs])
        if source.metadata.window:
            samples = window_recording(samples, source, options.stride, losses[0], names)
        ports = zip(samples.x, session.input_shapes, session.input_ports.names)
        splits[name] = Split([inputs.reshape_samples(*port) for port in ports], samples.y)
        if is_training and (kept := remove_outliers(splits[name], losses, name)):
            splits[name], magnitudes[-1] = kept, [inputs.validate_values(x, locate) for x in kept.x]
    max_magnitudes = dict(enumerate(magnitudes[0]))
    for index, tensor in enumerate(session.model.main.inputs):
        for samples in splits.values():
            if not options.standardize and inputs.is_already_quantized(samples.x[index], tensor, options.scale):
                samples.x[index] = inputs.dequantize_samples(samples.x[index], tensor)
                max_magnitudes.pop(index, None)
    check_split_units(splits)
    if validation_split:
        require("validation" not in splits, "the data has validation samples of its own: omit `validation_split`")
        train = get_training_split(splits)
        classes = targets.get_class_indices(train.y[0], losses[0])
        splits["train"], splits["validation"] = split_holdout(train, validation_split, classes)
    return splits, max_magnitudes


def window_recording(
    recording: Split, source: DataSource, stride: int | None, loss: LossInfo, names: Sequence[str]
) -> Split:
    window = source.metadata.window
    require(len(recording.x) == len(recording.y) == 1, "windows need a model with one input and one output")
    windows = extract_windows(recording, window, stride or window, loss.is_classification, source.breaks)
    before, after = (targets.get_class_indices(samples.y[0], loss) for samples in (recording, windows))
    if before is not None and after is not None:
        lost = [repr(names[index]) if index < len(names) else str(index) for index in np.setdiff1d(before, after)]
        require(
            not lost,
            f"{source.path}: class {', '.join(lost)} is shorter than a window of {window} rows, so it has no sample:"
            " record it for longer, or use a model with a shorter `window`",
            OMStatus.INVALID_DATA,
        )
    return windows
