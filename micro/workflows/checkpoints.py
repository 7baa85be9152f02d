"""`apply_checkpoint`: turns a checkpoint into a model file."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from micro.base.errors import MicroError, OMStatus
from micro.base.files import PathLike, read_file
from micro.formats.checkpoint import READ_ERROR, Checkpoint, decode_checkpoint
from micro.formats.data_metadata import METADATA_NAME
from micro.formats.model_reader import read_model
from micro.formats.model_writer import is_circle_path, write_model
from micro.formats.onert_checkpoint import is_onert_checkpoint, parse_onert_checkpoint
from micro.formats.update_scheme import embed_update_scheme
from micro.graph.head import drop_head_metadata
from micro.graph.model import Model
from micro.graph.scaling import Preprocessing
from micro.runtime.checkpoints import read_head_settings, read_settings
from micro.runtime.run_checkpoints import get_best_path
from micro.session import Session
from micro.workflows.options import split_list

logger = logging.getLogger(__name__)


def apply_checkpoint(
    model: PathLike, checkpoint: PathLike, output: PathLike, *, class_names: str | Sequence[str] = ()
) -> int:
    """The `apply` command. `model` is the file that the run began from. Returns the weights' step count."""
    is_circle_path(output)
    path, content, original = Path(checkpoint), read_file(checkpoint), read_model(model)
    if is_onert_checkpoint(content):  # It holds weights by tensor index, and needs no settings.
        stored = parse_onert_checkpoint(content, original.main.tensors)
        for index, weights in stored.weights.items():
            original.main.tensors[index].data = weights
        write_model(Session(original, class_names=split_list(class_names)).model, output)
        return stored.steps
    decoded = decode_checkpoint(content)
    if get_best_path(path).is_file() and decode_checkpoint(read_file(get_best_path(path))).manifest == decoded.manifest:
        path = get_best_path(path)
        logger.info(f"Using {path}, the epoch with the lowest validation loss")
    if decoded.manifest.get("has_failed") and Path(output).exists():
        message = f"{checkpoint} is from a run that failed, so it does not replace {output}: name a new file"
        raise MicroError(message, OMStatus.TRAINING_FAILED)
    errors = []
    for signature in [None, *(signature.key for signature in original.signatures if len(original.signatures) > 1)]:
        try:
            session = restore_session(model, signature, decoded, split_list(class_names))
            session.load_checkpoint(path)
        except MicroError as error:
            errors.append(error)
        else:
            session.save(output)
            return session.storage.step
    raise errors[0]


def restore_session(model: PathLike, signature: str | None, checkpoint: Checkpoint, names: Sequence[str]) -> Session:
    """Prepares a session as the checkpoint's run or export did. `names` overrides its class names."""
    biases, info = read_settings(checkpoint)
    edited = Session(model, biases, signature=signature, **read_head_settings(checkpoint)).model
    edited = restore_preprocessing(edited, checkpoint.manifest)
    edited = drop_head_metadata(edited)  # Release 0.1.0 let a run freeze its new head, which is now refused.
    try:
        edited = embed_update_scheme(edited, None)  # `info` has the run's scheme, or the run had none.
        session = Session(edited, biases, class_names=names or checkpoint.manifest.get("class_names", ()))
        session.set_train_info(info)
        session.prepare()
    except MicroError as error:
        raise MicroError(f"the checkpoint is of another model: with its settings, {error}", READ_ERROR) from error
    return session


def restore_preprocessing(model: Model, manifest: Mapping[str, Any]) -> Model:
    """Repeats the edits that `train_model` recorded. A device's checkpoint records none."""
    if "notes" not in manifest:
        return model
    try:
        model = Preprocessing.from_json(dict(manifest)).apply(model)
        return replace(model, metadata=model.metadata | {METADATA_NAME: manifest["notes"].encode()})
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise MicroError(f"the checkpoint is of another model, or damaged: {error}", READ_ERROR) from error
