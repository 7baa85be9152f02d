"""LiteRT's reference kernels, as a second opinion on what a file computes."""

from pathlib import Path

import numpy as np
import pytest

from micro.formats.model_writer import serialize_model
from micro.graph.model import Model


def run_litert(model, inputs):
    """Each output for a list of inputs, one sample at a time from a fresh state. Takes a Model or a path."""
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    content = serialize_model(model) if isinstance(model, Model) else Path(model).read_bytes()
    kernels = litert.OpResolverType.BUILTIN_REF
    interpreter = litert.Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    results = []
    for sample in zip(*inputs):
        interpreter.reset_all_variables()
        for port, x in zip(interpreter.get_input_details(), sample, strict=True):
            interpreter.set_tensor(port["index"], x.reshape(port["shape"]))
        interpreter.invoke()
        results.append([interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()])
    return [np.concatenate(output) for output in zip(*results)]
