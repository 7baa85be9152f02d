import json
import struct
from dataclasses import replace

import pytest
from support.corpus import get_shared_file
from support.mutations import generate_mutations
from support.onert import ONERT_RUNS

from micro.base.errors import MicroError
from micro.formats.model_reader import read_model
from micro.formats.train_info import TrainInfoBuilder, parse_train_info, read_train_info
from micro.graph.training import LossInfo, OptimizerInfo, Schedule, TrainingInfo

INFO = TrainingInfo(
    batch_size=5,
    loss=LossInfo("categorical_crossentropy", from_logits=True, reduction="sum"),
    optimizer=OptimizerInfo("adam", 0.003, beta_1=0.8, beta_2=0.99, epsilon=1e-5),
    trainable_ops=(1, 2, 3),
    epochs=7,
)


def find_field_offset(content, pointer, slot):
    """Computes the offset of a table's field from the flatbuffer format, without the library."""
    table = pointer + struct.unpack_from("<I", content, pointer)[0]
    vtable = table - struct.unpack_from("<i", content, table)[0]
    (offset,) = struct.unpack_from("<H", content, vtable + 4 + 2 * slot)
    assert offset
    return table + offset


def test_every_field_is_in_its_schema_slot():
    content = TrainInfoBuilder(replace(INFO, trainable_ops=(3, 1, 2, 1)), version=9).build()

    def read_scalar(pointer, slot, format_code):
        return struct.unpack_from("<" + format_code, content, find_field_offset(content, pointer, slot))[0]

    assert content[4:8] == b"CTR0"
    format_codes = {0: "I", 1: "b", 2: "B", 4: "b", 5: "B", 7: "i", 8: "i", 9: "b"}
    assert [read_scalar(0, slot, format_code) for slot, format_code in format_codes.items()] == [9, 1, 2, 1, 2, 7, 5, 1]
    assert [read_scalar(find_field_offset(content, 0, 3), slot, "f") for slot in range(4)] == pytest.approx(
        [0.003, 0.8, 0.99, 1e-5]
    )
    assert read_scalar(find_field_offset(content, 0, 6), 0, "?") is True
    assert struct.unpack_from("<4i", content, find_field_offset(content, 0, 10) + read_scalar(0, 10, "I")) == (
        3,
        1,
        2,
        3,
    )


@pytest.mark.parametrize("optimizer", [INFO.optimizer, OptimizerInfo("sgd", 0.1)])
@pytest.mark.parametrize("loss", [INFO.loss, LossInfo("mse"), LossInfo("sparse_categorical_crossentropy", False)])
def test_round_trip(loss, optimizer):
    info = replace(INFO, loss=loss, optimizer=optimizer)
    assert parse_train_info(TrainInfoBuilder(info).build()) == info


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"loss": LossInfo("mae")}, "mae loss"),
        ({"loss": LossInfo("binary_crossentropy")}, "binary_crossentropy loss"),
        ({"loss": (LossInfo("mse"), INFO.loss)}, "each output"),
        ({"optimizer": OptimizerInfo("adamw")}, "adamw"),
        ({"optimizer": OptimizerInfo("adam", beta_1=0)}, "beta of 0"),
        ({"optimizer": OptimizerInfo("sgd", momentum=0.9)}, "momentum"),
        ({"optimizer": OptimizerInfo(schedule=Schedule(10))}, "schedule"),
        ({"biases_only": True}, "biases"),
        ({"precision": "mixed_float16"}, "mixed precision"),
        ({"train_last": 1}, "by operator position"),
        ({"trainable_ops": ()}, "by operator position"),
    ],
)
def test_unsupported_settings_are_rejected(change, cause):
    with pytest.raises(MicroError, match=cause):
        TrainInfoBuilder(replace(INFO, **change)).build()


@pytest.mark.parametrize("run", ONERT_RUNS)
def test_reads_training_info_written_by_onert(run):
    settings = json.loads(get_shared_file(f"onert/{run}/run.json").read_text())
    info = read_train_info(read_model(get_shared_file(f"onert/{run}/trained.circle")))
    assert info.optimizer == OptimizerInfo(settings["optimizer"], settings["learning_rate"])  # zeros are the defaults
    assert info.batch_size == settings["batch_size"]
    assert (info.loss.reduction == "sum") == (settings["reduction"] == "sum")
    assert list(info.trainable_ops) == settings["embedded_training_info"]["trainable_ops"]


def test_damaged_info_is_read_or_refused():
    outcomes = set()
    for damaged in generate_mutations(TrainInfoBuilder(INFO).build(), 4000):
        try:
            outcomes.add(type(parse_train_info(damaged)))
        except MicroError:
            outcomes.add(MicroError)
    assert outcomes == {TrainingInfo, MicroError}
