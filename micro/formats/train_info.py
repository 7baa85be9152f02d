"""onert's training info: the `CTR0` flatbuffer, alone in a `.circletr` file or inside a model's metadata."""

import struct
from dataclasses import replace
from enum import IntEnum
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import number_types as types

from micro.base import limits
from micro.base.errors import MicroError, OMStatus, require
from micro.graph.model import Model
from micro.graph.training import LossInfo, OptimizerInfo, TrainingInfo

IDENTIFIER = b"CTR0"
METADATA_NAME = "CIRCLE_TRAINING"

# In the schema's order. Each one's options table has the union tag one higher.
OPTIMIZERS = ("sgd", "adam")
LOSSES = ("sparse_categorical_crossentropy", "categorical_crossentropy", "mse")
REDUCTIONS = ("mean", "sum")
OPTIMIZER_FIELDS = {"sgd": ("learning_rate",), "adam": ("learning_rate", "beta_1", "beta_2", "epsilon")}


class Field(IntEnum):
    """The slots of the root table, `ModelTraining`."""

    VERSION = 0
    OPTIMIZER = 1
    OPTIMIZER_TAG = 2
    OPTIMIZER_OPTIONS = 3
    LOSS = 4
    LOSS_TAG = 5
    LOSS_OPTIONS = 6
    EPOCHS = 7
    BATCH_SIZE = 8
    REDUCTION = 9
    TRAINABLE_OPS = 10


def find_unsupported_settings(info: TrainingInfo) -> list[str]:
    """Lists the settings of `info` that CTR0 has no field or value for. Layer selections are not checked."""
    losses = set(info.get_losses(1))
    is_used = {
        **{f"the {loss.name} loss": loss.name not in LOSSES for loss in losses},
        "a different loss for each output": len(losses) > 1,
        f"the {info.optimizer.name} optimizer": info.optimizer.name not in OPTIMIZERS,
        "a beta of 0, which reads as unset": not (info.optimizer.beta_1 and info.optimizer.beta_2),
        "momentum": info.optimizer.momentum,
        "a learning-rate schedule": info.optimizer.schedule,
        "training biases only": info.biases_only,
        "an update scheme": info.update_scheme,
        "mixed precision": info.precision == "mixed_float16",
        "int8 precision": info.precision == "int8",
    }
    return [setting for setting, is_set in is_used.items() if is_set]


class TrainInfoBuilder:
    """Writes `info` as CTR0, with every field explicit, and reads the result back to verify it."""

    def __init__(self, info: TrainingInfo, version: int = 0) -> None:
        unsupported = find_unsupported_settings(info)
        require(not unsupported, f"Circle's training info cannot hold {' or '.join(unsupported)}")
        message = "Circle's training info selects layers by operator position: set trainable_ops, or use Session.save"
        require(info.trainable_ops and info.train_last is None and not info.freeze, message)
        self.info, self.version = info, version
        self.loss = info.get_losses(1)[0]
        self.operators = tuple(sorted(set(info.trainable_ops or ())))
        require(self.operators[0] >= 0, f"trainable_ops holds the negative position {self.operators[0]}")
        limits.OPERATORS.check(self.operators[-1])
        require(0 <= version < 1 << 32, f"version must fit 32 bits, not {version}")

    def build(self) -> bytes:
        content = self.pack()
        read_back = TrainInfoBuilder(parse_train_info(content), self.version)
        require(read_back.pack() == content, "the training info does not read back as written", OMStatus.UNKNOWN_ERROR)
        return content

    def pack(self) -> bytes:
        info, builder = self.info, flatbuffers.Builder()
        builder.ForceDefaults(True)
        operators = builder.CreateNumpyVector(np.array(self.operators, "<i4"))

        names = OPTIMIZER_FIELDS[info.optimizer.name]
        builder.StartObject(len(names))
        for slot, name in enumerate(names):
            builder.PrependFloat32Slot(slot, getattr(info.optimizer, name), 0)
        optimizer_options = builder.EndObject()

        builder.StartObject(1)
        if self.loss.is_classification and self.loss.from_logits is not None:
            builder.PrependBoolSlot(0, self.loss.from_logits, False)
        loss_options = builder.EndObject()

        optimizer, loss = OPTIMIZERS.index(info.optimizer.name), LOSSES.index(self.loss.name)
        builder.StartObject(len(Field))
        builder.PrependUint32Slot(Field.VERSION, self.version, 0)
        builder.PrependInt8Slot(Field.OPTIMIZER, optimizer, 0)
        builder.PrependUint8Slot(Field.OPTIMIZER_TAG, optimizer + 1, 0)
        builder.PrependUOffsetTRelativeSlot(Field.OPTIMIZER_OPTIONS, optimizer_options, 0)
        builder.PrependInt8Slot(Field.LOSS, loss, 0)
        builder.PrependUint8Slot(Field.LOSS_TAG, loss + 1, 0)
        builder.PrependUOffsetTRelativeSlot(Field.LOSS_OPTIONS, loss_options, 0)
        builder.PrependInt32Slot(Field.EPOCHS, info.epochs, 0)
        builder.PrependInt32Slot(Field.BATCH_SIZE, info.batch_size, 0)
        builder.PrependInt8Slot(Field.REDUCTION, REDUCTIONS.index(self.loss.reduction), 0)
        builder.PrependUOffsetTRelativeSlot(Field.TRAINABLE_OPS, operators, 0)
        builder.Finish(builder.EndObject(), IDENTIFIER)
        return bytes(builder.Output())


class Table:
    """Reads the fields of a flatbuffer table by slot. An absent field is None."""

    def __init__(self, content: bytes, pointer: int) -> None:
        self.raw = flatbuffers.Table(content, pointer + struct.unpack_from("<I", content, pointer)[0])

    def get_offset(self, slot: int) -> int:
        return int(self.raw.Offset(4 + 2 * slot))

    def read_scalar(self, slot: int, number_type: Any) -> Any:
        return self.raw.Get(number_type, self.raw.Pos + self.get_offset(slot)) if self.get_offset(slot) else None

    def read_table(self, slot: int) -> Table | None:
        return Table(self.raw.Bytes, self.raw.Pos + self.get_offset(slot)) if self.get_offset(slot) else None

    def read_integers(self, slot: int) -> list[int] | None:
        if not self.get_offset(slot):
            return None
        limits.OPERATORS.check(self.raw.VectorLen(self.get_offset(slot)))
        return list(self.raw.GetVectorAsNumpy(types.Int32Flags, self.get_offset(slot)).tolist())

    def read_choice(self, slot: Field, choices: tuple[str, ...]) -> str:
        number = self.read_scalar(slot, types.Int8Flags) or 0
        require(0 <= number < len(choices), f"its {slot.name.lower()} is number {number}, which the schema lacks")
        return choices[number]


def parse_train_info(content: bytes) -> TrainingInfo:
    try:
        require(content[4:8] == IDENTIFIER, "it lacks the identifier CTR0")
        return unpack_train_info(Table(content, 0))
    except MicroError as error:
        raise MicroError(f"the training info is unusable: {error}", error.status) from error
    except (struct.error, TypeError, ValueError) as error:  # how flatbuffers reports a bad offset
        raise MicroError(f"the training info is damaged or truncated: {error}") from error


def unpack_train_info(root: Table) -> TrainingInfo:
    operators = root.read_integers(Field.TRAINABLE_OPS)
    loss = LossInfo(root.read_choice(Field.LOSS, LOSSES), reduction=root.read_choice(Field.REDUCTION, REDUCTIONS))
    if loss.is_classification and (options := root.read_table(Field.LOSS_OPTIONS)):
        loss = replace(loss, from_logits=options.read_scalar(0, types.BoolFlags))  # onert omits it, even for logits
    batch_size, optimizer = root.read_scalar(Field.BATCH_SIZE, types.Int32Flags) or 0, unpack_optimizer(root)
    epochs = root.read_scalar(Field.EPOCHS, types.Int32Flags) or 1
    trainable_ops = None if operators is None else tuple(sorted(set(operators)))
    return TrainingInfo(batch_size, loss, optimizer, trainable_ops=trainable_ops, epochs=epochs)


def unpack_optimizer(root: Table) -> OptimizerInfo:
    name, options = root.read_choice(Field.OPTIMIZER, OPTIMIZERS), root.read_table(Field.OPTIMIZER_OPTIONS)
    if options is None or root.read_scalar(Field.OPTIMIZER_TAG, types.Uint8Flags) != OPTIMIZERS.index(name) + 1:
        raise MicroError(f"it has no options for {name}, and so no learning rate")
    values: dict[str, Any] = {"learning_rate": 0.0}
    for slot, field in enumerate(OPTIMIZER_FIELDS[name]):
        if value := options.read_scalar(slot, types.Float32Flags):  # onert writes 0 for Adam's defaults
            values[field] = float(str(np.float32(value)))  # 0.001 as it was typed, not 0.0010000000474974513
    return OptimizerInfo(name, **values)


def read_train_info(model: Model) -> TrainingInfo | None:
    content = model.metadata.get(METADATA_NAME)
    return None if content is None else parse_train_info(content)


def embed_train_info(model: Model, info: TrainingInfo | None) -> Model:
    """Returns a copy with `info` in its metadata. None removes the existing entry, which would be stale."""
    metadata = {name: content for name, content in model.metadata.items() if name != METADATA_NAME}
    if info is not None:
        metadata[METADATA_NAME] = TrainInfoBuilder(info).build()
    return replace(model, metadata=metadata)
