"""Each pass, on printed IR."""

import re

import pytest
from support.command import run_command
from support.corpus import get_model_path
from support.model_builder import RELU, ModelBuilder
from support.quantizer import quantize_model

from micro.compiler.pipeline import list_passes, run_passes
from micro.compiler.printer import format_ir
from micro.compiler.unit import BatchMode, CompilationUnit
from micro.formats.model_reader import read_model
from micro.formats.model_writer import serialize_model
from micro.graph.training import OptimizerInfo, TrainingInfo
from micro.ops import import_model

PASSES = [run_pass for stage in list_passes() for run_pass in stage]
SGD = TrainingInfo(1, optimizer=OptimizerInfo("sgd"))


def print_passes(model, info, mode=BatchMode.WHOLE_BATCH):
    texts, unit = {}, CompilationUnit.from_network(import_model(model), info).replace(mode=mode)
    run_passes(PASSES, unit, lambda name, ir: texts.update({name: format_ir(ir)}))
    return texts


def list_nodes(text, section):
    (body,) = re.findall(rf"^{section}:\n((?:  .*\n?)+)", text, re.MULTILINE)
    return re.findall(r"^  (?:.*? = )?(\w+)\(", body, re.MULTILINE)


def build_mlp(width=8):
    builder = ModelBuilder()
    return builder.build_model(
        builder.add_dense(builder.add_op("RELU", builder.add_dense(builder.add_input(40), 64)), width)
    )


def test_fuse_epilogues_moves_a_relu_into_its_layer():
    texts = print_passes(build_mlp().model, SGD)
    assert list_nodes(texts["select_parameters"], "inference") == ["Dense", "ClampOnly", "Dense"]
    assert list_nodes(texts["fuse_epilogues"], "inference") == ["Dense", "Dense"]
    assert "%1: float32[1, 64] = Dense(clamp=(0, " in texts["fuse_epilogues"]


def test_differentiate_builds_a_backward_graph_and_prunes_it():
    layer = ["WeightGradient", "Update", "BiasGradient", "Update"]
    for train_last, expected in ((None, ["InputGradient", *layer, "ClampGradient", *layer]), (1, layer)):
        text = print_passes(build_mlp().model, TrainingInfo(train_last=train_last))["differentiate"]
        assert list_nodes(text, "backward") == expected


def test_place_updates_fuses_the_backward_pass_of_plain_sgd():
    nodes = list_nodes(print_passes(build_mlp(48).model, SGD)["place_updates"], "backward")
    assert nodes == ["DenseBackward", "BiasGradient", "ClampGradient", "WeightGradient", "BiasGradient"]


def test_place_updates_defers_updates_and_keeps_factors_for_single_samples():
    text = print_passes(build_mlp(1).model, TrainingInfo(8), BatchMode.PER_SAMPLE)["place_updates"]
    assert list_nodes(text, "deferred") == ["UpdateFromFactors", "Update", "Update"]
    assert list_nodes(text, "backward").count("SaveFactor") == 2


def test_a_gradient_that_two_branches_share_is_copied_before_it_changes():
    builder = ModelBuilder()
    x = builder.add_dense(builder.add_input(4), 4)
    texts = print_passes(builder.build_model(builder.add_op("ADD", builder.add_dense(x, 4, RELU), x)).model, SGD)
    assert "CopyGradient" not in texts["place_updates"]
    assert list_nodes(texts["insert_gradient_copies"], "backward")[:2] == ["CopyGradient", "ClampGradient"]


def test_assign_dtypes_keeps_the_frozen_prefix_quantized():
    text = print_passes(quantize_model(build_mlp()), TrainingInfo(train_last=1))["assign_dtypes"]
    prefix, suffix = text.split("inference:")
    assert "uint8[1, 64](scale=" in prefix and "float32" not in prefix
    assert list_nodes(text, "inference") == ["Cast", "Dense"] and "uint8" not in suffix


def test_mixed_precision_casts_around_the_loss_and_checks_for_overflow_first():
    text = print_passes(build_mlp().model, TrainingInfo(1, precision="mixed_float16"))["insert_float32_casts"]
    assert list_nodes(text, "loss") == ["Cast", "Loss", "Cast"]
    assert "float16[1, 64] = Dense" in text
    assert set(list_nodes(text, "overflow_check")) == {"CheckOverflow", "InputGradient"}


def test_mask_activations_replaces_a_saved_activation():
    texts = print_passes(build_mlp().model, TrainingInfo(1, biases_only=True))
    assert "backprop_clamp(" in texts["lower_nodes"] and "backprop_clamp(" not in texts["mask_activations"]
    assert "apply_gradient_mask(dy=gradient#" in texts["mask_activations"]


@pytest.mark.parametrize("name", ["fresh_zero_bias", "lstm_seq", "cnn_fashion_int8", "torch_cnn"])
@pytest.mark.parametrize("precision", ["float32", "mixed_float16"])
def test_no_pass_changes_its_input(name, precision):
    network = import_model(read_model(get_model_path(name)))
    content, unit = (
        serialize_model(network.model),
        CompilationUnit.from_network(network, TrainingInfo(2, precision=precision)),
    )
    results = [(unit, format_ir(unit))]
    run_passes(PASSES, unit, lambda _, ir: results.append((ir, format_ir(ir))))
    assert [format_ir(ir) for ir, _ in results] == [text for _, text in results]
    assert serialize_model(network.model) == content


def test_dump_ir_prints_every_pass():
    status, output, _ = run_command("plan", get_model_path("cnn_fashion"), "--dump-ir", "--ram", "min")
    names = [name for name in re.findall(r"^== (\w+) ==$", output, re.MULTILINE) if name != "rematerialize"]
    assert (status, names) == (0, ["import_model", *(run_pass.__name__ for run_pass in PASSES)])
