"""Matches labels with a model's outputs: class names, the loss that they imply, and the encoding that it requires."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np

from micro.base.errors import MicroError, OMStatus, require
from micro.data.datasets import LazyArray, fits_float32, is_shape_compatible, require_all
from micro.data.labels import RowLocator, abbreviate_list, discover_classes, encode_labels, normalize_label
from micro.graph.model import Array, Shape
from micro.graph.training import LossInfo

SPARSE_LOSS, CATEGORICAL, BINARY = "sparse_categorical_crossentropy", "categorical_crossentropy", "binary_crossentropy"


class OutputSpec(NamedTuple):
    """One output of a model."""

    shape: Shape
    activation: str  # "softmax", "sigmoid", "linear" or "other"

    @property
    def class_count(self) -> int:
        return max(2, self.shape[-1])

    def takes_class_numbers(self, y: LazyArray) -> bool:
        return self.shape[-1] > 1 and math.prod(y.sample_shape) == math.prod(self.shape[:-1])


def is_text(y: LazyArray) -> bool:
    return y.dtype.kind in "US"


def decode_labels(y: LazyArray) -> Array:
    labels = y[:].ravel()
    return np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels


def resolve_class_names(y: LazyArray, known: Sequence[str], head: OutputSpec, locate: RowLocator) -> tuple[str, ...]:
    return validate_class_names(known or (discover_classes(decode_labels(y), locate) if is_text(y) else ()), head)


def validate_class_names(given: Sequence[str], head: OutputSpec) -> tuple[str, ...]:
    is_valid = isinstance(given, list | tuple) and all(isinstance(name, str) for name in given)
    require(is_valid, f"`class_names` must be a list of strings, not {given!r}")
    names = tuple(map(normalize_label, given))
    require(all(names) and len(set(names)) == len(names), "class names must be distinct, and none may be empty")
    message = f"there are {len(names)} classes ({abbreviate_list(names)}), and the model has only {head.class_count}"
    require(len(names) <= head.class_count, message, OMStatus.INVALID_DATA)
    return names


def encode_classes(y: LazyArray, names: Sequence[str], locate: RowLocator) -> LazyArray:
    """Names can be numbers themselves, as for labels that count from 1."""
    if not is_text(y):
        if not (names and all(name.lstrip("-").isdecimal() for name in names) and math.prod(y.sample_shape) == 1):
            return y
        y = LazyArray.from_array(np.char.mod("%.15g", y[:]))
    require(names, "text labels need a model with one output", OMStatus.INVALID_DATA)
    return LazyArray.from_array(encode_labels(decode_labels(y), names, locate).reshape(y.shape))


def infer_loss(head: OutputSpec, y: LazyArray | None, has_names: bool, from_logits: bool | None) -> str:
    """Infers the loss from the last layer and the labels. `y` is None when planning without data."""
    is_multiclass, is_classifier = head.shape[-1] > 1, has_names or from_logits
    if y is None:
        fallback = (SPARSE_LOSS if is_multiclass else BINARY) if is_classifier else "mse"
        return {"softmax": SPARSE_LOSS, "sigmoid": BINARY}.get(head.activation, fallback)
    if head.takes_class_numbers(y):
        if head.activation in ("softmax", "linear") or from_logits:
            return SPARSE_LOSS
        raise_ambiguous_loss("class numbers and no softmax", BINARY, f"{SPARSE_LOSS} `from_logits`")
    if head.activation == "softmax":
        return CATEGORICAL
    is_binary = all(np.isin(block, (0, 1)).all() for block in y.iterate_blocks())
    if head.activation == "sigmoid":
        return BINARY if is_binary else raise_ambiguous_loss("a sigmoid and labels other than 0 and 1", BINARY, "mse")
    if not is_binary:
        return "mse"
    loss = CATEGORICAL if is_multiclass and (y[:].sum(axis=-1) == 1).all() else BINARY
    return loss if is_classifier else raise_ambiguous_loss("labels of 0 and 1 and no softmax or sigmoid", loss, "mse")


def raise_ambiguous_loss(situation: str, *choices: str) -> NoReturn:
    raise MicroError(f"with {situation}, the loss could be {' or '.join(choices)}: choose with `loss`")


def encode_targets(y: LazyArray, head: OutputSpec, loss: LossInfo, locate: RowLocator) -> LazyArray:
    """Checks every label, and turns class numbers into one-hot rows or back as the loss requires."""
    classes, convert = head.shape[-1], y.convert
    per_label = replace(y, sample_shape=head.shape[:-1])  # without the class axis
    if loss.is_classification and head.takes_class_numbers(y):
        message = f"the label {{:g}} is not a class number from 0 to {classes - 1} (`class_names` lists other labels)"
        require_all(y, lambda labels: np.isin(labels, np.arange(classes)), message, locate)
        if loss.is_sparse:
            return per_label
        return replace(y, sample_shape=head.shape, convert=lambda rows: convert(rows)[..., None] == np.arange(classes))
    message = f"each label has the shape {y.sample_shape}, and {loss.name} on this model needs {head.shape}"
    require(is_shape_compatible(y.sample_shape, head.shape), message, OMStatus.INVALID_DATA)
    y = replace(y, sample_shape=head.shape)
    if not loss.is_classification:
        require_all(y, fits_float32, "the label {:g} is not a finite float32", locate)
        return y
    require_all(y, lambda labels: (labels >= 0) & (labels <= 1), "the label {:g} does not lie from 0 to 1", locate)
    if loss.is_sparse:
        maxima = replace(per_label, convert=lambda rows: convert(rows).reshape(-1, *head.shape).max(-1))
        require_all(maxima, lambda maximum: maximum == 1, f"the label is not one-hot: use `loss={CATEGORICAL}`", locate)
        return replace(maxima, convert=lambda rows: convert(rows).reshape(-1, *head.shape).argmax(-1))
    if loss.name == CATEGORICAL:
        sums = replace(per_label, convert=lambda rows: convert(rows).reshape(-1, *head.shape).sum(-1))
        message = f"the label adds up to {{:g}}, and {CATEGORICAL} needs 1"
        require_all(sums, lambda total: np.abs(total - 1.0) < 0.1, message, locate)
    return y


def get_class_indices(y: LazyArray, loss: LossInfo) -> Array | None:
    """Returns each sample's class, or None unless a sample has exactly one."""
    if not loss.is_classification or len(y.sample_shape) > 1 - loss.is_sparse:
        return None
    labels = y[:].reshape(len(y), -1)
    return np.asarray(labels.argmax(axis=1) if labels.shape[1] > 1 else labels[:, 0].astype(float).round(), np.intp)
