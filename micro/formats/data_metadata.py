"""Describes a model's training data, as JSON in its metadata, so that later runs read data the same way."""

import json
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from micro.base.errors import MicroError, OMStatus
from micro.graph.model import Model

METADATA_NAME = "MICROTRAIN_DATA"


@dataclass(frozen=True)
class DataMetadata:
    class_names: tuple[str, ...] = ()
    features: tuple[str, ...] = ()  # columns, in the order of the model's input
    labels: tuple[str, ...] = ()
    by_name: bool = False  # `features` and `labels` are header names, not positions
    losses: tuple[str, ...] = ()  # of each output; Circle's training info holds only some
    window: int = 0
    is_scaled: bool = False  # the model begins with the inserted scaling operators
    scaled_outputs: bool = False  # each float output of a regression ends in the inverse of a standardization
    largest: float = 0.0  # the maximum input magnitude in training; 0 if unknown


def read_data_metadata(model: Model) -> DataMetadata:
    try:
        stored = json.loads(model.metadata.get(METADATA_NAME, b"{}"))
        values: dict[str, Any] = {}
        for field in fields(DataMetadata):
            value = stored.get(field.name, field.default)
            if isinstance(value, list) and all(isinstance(item, str) and item.encode() for item in value):
                value = tuple(value)
            if type(value) is not type(field.default):
                raise TypeError(f"{field.name} has the wrong type: {type(value).__name__}")
            values[field.name] = value
        return DataMetadata(**values)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise MicroError(f"the model's {METADATA_NAME} entry is damaged: {error}", OMStatus.MODEL_NOT_IMPORT) from error


def embed_data_metadata(model: Model, metadata: DataMetadata) -> Model:
    return replace(model, metadata={**model.metadata, METADATA_NAME: json.dumps(asdict(metadata)).encode()})


def drop_class_metadata(model: Model) -> Model:
    """Returns a copy without the metadata that describes only the old classifier."""
    if METADATA_NAME not in model.metadata:
        return model
    metadata = read_data_metadata(model)
    labels = metadata.labels if len(metadata.labels) == 1 else ()
    return embed_data_metadata(model, replace(metadata, class_names=(), losses=(), labels=labels))
