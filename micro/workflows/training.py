"""`train_model`: from a model file and a data file to a trained model file."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from micro.base.errors import OMStatus, require
from micro.base.files import PathLike, read_file
from micro.formats.checkpoint import decode_checkpoint
from micro.formats.data_metadata import METADATA_NAME
from micro.formats.model_writer import is_circle_path
from micro.formats.onert_checkpoint import is_onert_checkpoint
from micro.formats.train_info import find_unsupported_settings
from micro.report.learning_curves import get_image_format, plot_curves
from micro.runtime.checkpoints import read_settings
from micro.runtime.epochs import Metrics, find_outliers
from micro.runtime.evaluator import Evaluator
from micro.runtime.run_checkpoints import RunCheckpoints, defer_stop_signals
from micro.runtime.samples import Samples
from micro.session import Session
from micro.workflows.checkpoints import restore_preprocessing
from micro.workflows.options import parse_options
from micro.workflows.task import (
    ModelSource,
    describe_trainable_layers,
    get_model_path,
    load_model,
    load_task,
    prepare_task,
)

logger = logging.getLogger(__name__)

OptionalPath = PathLike | None
JSON_PREFIXES = {"train": "", "validation": "validation_", "test": "test_"}


@dataclass(frozen=True)
class TrainingResult:
    session: Session
    metrics: dict[str, Metrics]  # of the model as saved, for each of "train", "validation" and "test" that exists
    history: list[dict[str, Any]]  # an entry for each epoch

    def as_json(self) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for split, metrics in self.metrics.items():
            result |= {JSON_PREFIXES[split] + key: value for key, value in metrics._asdict().items()}
        return result | {"arena_bytes": self.session.plan.arena_bytes, "history": self.history}


def train_model(
    model: ModelSource,
    data: PathLike,
    output: OptionalPath = None,
    *,
    shuffle: bool = True,
    validation_split: float = 0,
    patience: int | None = None,
    checkpoint: OptionalPath = None,
    resume: bool = False,
    plot: OptionalPath = None,
    embed_train_info: bool = True,
    force: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> TrainingResult:
    """The `fit` command. `options` are the fields of TrainingOptions and DataOptions.

    `on_progress` gets the number of samples that are done, and the total.
    """
    training, data_options = parse_options(options)
    model_path = get_model_path(model)
    check_output_paths([model_path, Path(data)], output, plot, checkpoint)
    checkpoint_path = Path(checkpoint or Path(output or model_path.name).with_suffix(".ckpt"))
    session, record, stored_info = load_model(model, training), {}, None
    if resume and not is_onert_checkpoint(content := read_file(checkpoint_path)):
        stored = decode_checkpoint(content)
        manifest, stored_info = stored.manifest, read_settings(stored)[1]
        if "data" in manifest or "is_pinned" in manifest:  # Release 0.1.0 chose scaling and class order by other rules.
            session = Session(restore_preprocessing(session.model, manifest), session.biases)
            record = {"scaling": manifest["scaling"], "is_pinned": True}
    task = load_task(session, data, training, data_options, validation_split, is_training=not record)
    session, train, holdout = task.session, task.train, task.splits.get("validation")
    prepare_task(task, training, stored_info)
    info = session.program.info
    logger.info(
        f"Training {describe_trainable_layers(session, training)} on {len(train):,} samples:"
        f" {', '.join(loss.name for loss in info.get_losses(1))},"
        f" {info.optimizer.name} at {info.optimizer.learning_rate:g}, batch {info.batch_size}"
    )
    record = {"notes": session.model.metadata[METADATA_NAME].decode(), **task.preprocessing.to_json(), **record}
    checkpoints, history = RunCheckpoints(checkpoint_path, checkpoint is not None, record), []

    def log_epoch(index: int, entry: dict[str, Any]) -> None:
        history.append({"epoch": index + 1, **entry})
        logger.info(f"epoch {index + 1:>{len(str(info.epochs))}}/{info.epochs}  {format_metrics(entry)}")

    def report_progress(_: int) -> None:
        if on_progress:
            on_progress(checkpoints.run.epoch * len(train) + checkpoints.run.epoch_position, info.epochs * len(train))

    try:
        fit = partial(session.fit, checkpoint=checkpoints, resume=resume, on_epoch_end=log_epoch)
        fit(train.x, train.y, None, shuffle, report_progress, (holdout.x, holdout.y) if holdout else None, patience)
        with checkpoints.preserve_progress(), defer_stop_signals():
            if not force:
                session.check_outcome(output)
            if output:
                save_model(session, output, embed_train_info)
    finally:  # The curves help to diagnose a failed run.
        if plot and history:
            plot_curves(history, plot)
    evaluator = Evaluator(session.trained_model(), info.get_losses(len(train.y)))
    splits = {name: task.splits[name] for name in JSON_PREFIXES if name in task.splits}
    if session.handler.outlier_count:  # As in the history, skipped samples do not count.
        is_outlier = find_outliers(session.handler, Samples(session.program, train.x, train.y))
        splits["train"] = train.select_rows((~is_outlier).nonzero()[0])
    metrics = {name: evaluator.evaluate(split.x, split.y) for name, split in splits.items()}
    return TrainingResult(session, metrics, history)


def check_output_paths(inputs: list[Path], output: OptionalPath, plot: OptionalPath, checkpoint: OptionalPath) -> None:
    """Runs before training, which may take long."""
    if output:
        is_circle_path(output)
    if plot:
        get_image_format(plot)
    for path in map(Path, filter(None, (output, plot, checkpoint))):
        is_writable = path.parent.is_dir() and os.access(path.parent, os.W_OK) and not path.is_dir()
        require(is_writable, f"cannot write {path}: it must be a file in a writable directory", OMStatus.FILE_ERROR)
    others = [Path(path).resolve() for path in (*inputs, output, plot) if path]
    require(not checkpoint or Path(checkpoint).resolve() not in others, "`checkpoint` needs a file of its own")


def save_model(session: Session, path: PathLike, embed_train_info: bool) -> None:
    session.save(path, embed_train_info, force=True)
    info = session.program.info
    logger.info(f"Saved {path}")
    if embed_train_info and (unsupported := find_unsupported_settings(info)):
        logger.info(f"It carries no training info, since Circle's cannot hold {' or '.join(unsupported)}")
    elif embed_train_info and is_circle_path(path) and info.get_losses(1)[0].is_sparse:
        logger.info("onert cannot load it with a sparse loss: for onert, train with `loss=categorical_crossentropy`")


def format_metrics(metrics: dict[str, Any]) -> str:
    formats = {name: ".4f" if name.endswith("accuracy") else "#.4g" for name in metrics if metrics[name] is not None}
    return "  ".join(f"{name.replace('_', ' ')} {metrics[name]:{spec}}" for name, spec in formats.items())
