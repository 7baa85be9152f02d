"""An update scheme as JSON: in a file of its own, or in a model's metadata."""

import json
from dataclasses import replace

from micro.base.errors import MicroError, require
from micro.graph.model import Model
from micro.graph.training import TrainingInfo
from micro.graph.update_scheme import ALL, AUTO, UpdateScheme, validate_update_scheme

METADATA_NAME = "MICROTRAIN_UPDATE_SCHEME"


def parse_update_scheme(content: bytes, source: str) -> UpdateScheme:
    def build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
        require(len(dict(pairs)) == len(pairs), "`update_scheme` lists a layer twice")
        return dict(pairs)

    try:
        return validate_update_scheme(json.loads(content, object_pairs_hook=build_object))
    except (MicroError, ValueError, RecursionError) as error:
        raise MicroError(f"{source} is not a valid update scheme: {error}") from error


def read_update_scheme(model: Model) -> UpdateScheme | None:
    content = model.metadata.get(METADATA_NAME)
    return None if content is None else parse_update_scheme(content, f"the model's {METADATA_NAME} entry")


def embed_update_scheme(model: Model, scheme: UpdateScheme | None) -> Model:
    """None removes the entry."""
    metadata = {name: content for name, content in model.metadata.items() if name != METADATA_NAME}
    return replace(model, metadata=metadata | ({METADATA_NAME: json.dumps(scheme).encode()} if scheme else {}))


def apply_embedded_scheme(info: TrainingInfo, model: Model) -> TrainingInfo:
    """The model's scheme replaces "auto". It is also the default, unless `info` selects layers in another way."""
    if info.update_scheme == ALL:
        return replace(info, update_scheme=None)
    is_default = info.update_scheme is None and info.train_last is None and info.trainable_ops is None
    scheme = read_update_scheme(model) if is_default or info.update_scheme == AUTO else None
    return replace(info, update_scheme=scheme) if scheme else info
