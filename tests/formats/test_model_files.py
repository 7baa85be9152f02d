"""The model reader and writer, compared with LiteRT and its own copy of the schema."""

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_array_equal, assert_equal
from support import corpus
from support.graphs import draw_problems
from support.litert import run_litert
from support.model_builder import ModelBuilder

from micro.base.errors import MicroError, OMStatus
from micro.examples import MLP_DIGITS
from micro.formats.model_reader import parse_model, read_model
from micro.formats.model_writer import serialize_model, write_model
from micro.formats.schema import get_default_options
from micro.graph.model import Quantization


def describe_model(model):
    """Returns all fields of a model as plain values."""

    def describe_tensor(t):
        return vars(t) | {"quantization": t.quantization and vars(t.quantization)}

    def describe_graph(g):
        def get_indices(tensors):
            return [t and g.tensors.index(t) for t in tensors]

        operators = [
            (
                op.code,
                op.version,
                get_indices(op.inputs),
                get_indices(op.outputs),
                get_default_options(op.code) | op.options,
            )
            for op in g.operators
        ]
        return g.name, [describe_tensor(t) for t in g.tensors], operators, get_indices(g.inputs), get_indices(g.outputs)

    signatures = [(s.key, list(s.inputs), list(s.outputs)) for s in model.signatures]
    return [describe_graph(g) for g in model.graphs], model.metadata, signatures


@pytest.mark.parametrize("name", corpus.MODEL_NAMES)
def test_reader_matches_litert(name):
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    path = corpus.get_model_path(name)
    expected_model, model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0), read_model(path)
    assert model.is_circle == (path.suffix == ".circle")
    for graph, entry in zip(model.graphs, expected_model.subgraphs, strict=True):
        for tensor, stored in zip(graph.tensors, entry.tensors, strict=True):
            content = expected_model.buffers[stored.buffer].data
            assert (tensor.name, tensor.shape) == (stored.name.decode(), tuple(stored.shape))
            assert (b"" if tensor.data is None else tensor.data.tobytes()) == (
                b"" if content is None else bytes(content)
            )
        for operator, stored in zip(graph.operators, entry.operators, strict=True):
            assert (
                getattr(schema.BuiltinOperator, operator.code)
                == expected_model.operatorCodes[stored.opcodeIndex].builtinCode
            )
            assert operator.inputs == [graph.tensors[index] if index >= 0 else None for index in stored.inputs]


@pytest.mark.parametrize("suffix", [".tflite", ".circle"])
@pytest.mark.parametrize("name", corpus.MODEL_NAMES)
def test_round_trip_keeps_everything(name, suffix, tmp_path):
    model, path = read_model(corpus.get_model_path(name)), tmp_path / f"copy{suffix}"
    write_model(model, path)
    copy = read_model(path)
    assert copy.is_circle == (suffix == ".circle")
    assert_equal(describe_model(copy), describe_model(model))


@given(draw_problems())
def test_round_trip_keeps_generated_models(problem):
    assert_equal(
        describe_model(parse_model(serialize_model(problem.model, as_circle=True))), describe_model(problem.model)
    )


@pytest.mark.parametrize("name", corpus.MODEL_NAMES)
def test_litert_runs_the_rewritten_file(name):
    golden = corpus.Golden.load(name)
    (outputs,) = run_litert(read_model(corpus.get_model_path(name)), [x[:4] for x in golden.inputs])
    np.testing.assert_allclose(outputs, golden.arrays["outputs"][:4], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["mlperf_kws_int8", "tflm_mnist_lstm_int8", "tflm_person_detect_int8"])
def test_rewritten_int8_file_gives_the_same_integers(name):
    """LiteRT refuses person_detect as published, for its biases' quantized dimension."""
    expected = np.load(corpus.get_shared_file(f"public/{name}.expected.npz"))
    (outputs,) = run_litert(read_model(corpus.get_shared_file(f"public/{name}.tflite")), [expected["x"]])
    assert_array_equal(outputs, expected["outputs"])


def test_constants_are_aligned():
    content = serialize_model(read_model(corpus.get_model_path("conv1d_har")))
    weights = [t.data for t in parse_model(content).main.tensors if t.data is not None and t.size > 4]
    assert {content.index(data.tobytes()) % 16 for data in weights} == {0}


def test_a_bias_with_the_weights_quantized_dimension_is_repaired():
    builder = ModelBuilder()
    builder.add_ints([1, 2, 3]).quantization = Quantization(np.array([0.5, 1, 2]), np.zeros(3), axis=3)
    (bias,) = parse_model(serialize_model(builder.model)).main.tensors
    assert_array_equal(bias.quantization.dequantize(bias.data), [0.5, 2, 6])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: b"", "not a .tflite or .circle"),
        (lambda content: b"x,y\n1,2\n3,4\n", "not a .tflite or .circle"),
        (lambda content: content[:8], "truncated"),
        (lambda content: content[: len(content) // 2], "truncated"),
        (lambda content: b"\xff\xff\xff\x7f" + content[4:], "damaged"),
    ],
)
def test_damaged_file_is_refused_by_name(damage, cause, tmp_path):
    path = tmp_path / "broken.tflite"
    path.write_bytes(damage(corpus.get_model_path("mlp_digits").read_bytes()))
    with pytest.raises(MicroError, match=f"broken.tflite .*{cause}") as error:
        read_model(path)
    assert error.value.status == OMStatus.MODEL_NOT_IMPORT


@pytest.mark.parametrize("name", ["absent.tflite", "."])
def test_unreadable_path_is_refused(name, tmp_path):
    with pytest.raises(MicroError, match="cannot read"):
        read_model(tmp_path / name)


def test_refused_write_leaves_the_old_file(tmp_path):
    builder, path = ModelBuilder(), tmp_path / "model.tflite"
    builder.build_model(builder.add_gru(builder.add_input(3, 2), 4))
    path.write_bytes(b"old")
    with pytest.raises(MicroError, match=r"TFLite has no GRU: save as \.circle"):
        write_model(builder.model, path)
    with pytest.raises(MicroError, match="must end in"):
        write_model(builder.model, tmp_path / "model.onnx")
    with pytest.raises(MicroError, match="cannot write"):
        write_model(builder.model, tmp_path / "absent" / "model.circle")
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("model.tflite", b"old")]


@pytest.mark.parametrize("code", ["CUSTOM:Rfft", "OPERATOR_9999"])
def test_an_unknown_operator_is_not_serialized(code):
    model = read_model(MLP_DIGITS)
    model.main.operators[0].code = code
    with pytest.raises(MicroError, match=code) as caught:
        serialize_model(model)
    assert caught.value.status == OMStatus.UNSUPPORTED_OP
