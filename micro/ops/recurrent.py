"""Recurrent layers. Every form is unrolled into the other operators; the compiler rolls the calls back into loops."""

from functools import partial
from itertools import count

import numpy as np

from micro.base import limits
from micro.base.errors import OMStatus, require
from micro.graph.model import Array
from micro.ir.network import NO_CLAMP, Clamp
from micro.kernels.activations import ActivationFunction
from micro.kernels.elementwise import Operation
from micro.ops.activations import FUSED, add_activation, add_clamp, apply_fused_activation
from micro.ops.dense import add_dense
from micro.ops.elementwise import add_binary_node
from micro.ops.importer import ElementIds, Importer, is_real, register_importer

ADD, SUB, MUL = Operation.ADD, Operation.SUB, Operation.MUL


@register_importer("WHILE")
def import_while(importer: Importer, *carried: Array) -> list[Array]:
    require(len(importer.operator.subgraphs) == 2, "it does not name its condition and its body")
    condition, body = (importer.model.graphs[importer.get_option(f"{k}_subgraph_index")] for k in ("cond", "body"))
    state = list(carried)
    for iteration in count():
        limits.TIME_STEPS.check(iteration)
        (should_continue,) = importer.import_graph(condition, state)
        require(not is_real(should_continue), "the loop's length depends on the data", OMStatus.UNSUPPORTED_OP)
        if not should_continue.item():
            break
        state = importer.import_graph(body, state)
    return state


def split_time_steps(x: ElementIds, time_major: bool) -> ElementIds:
    require(x.ndim == 3, f"x.shape is {x.shape}; expected a sequence of 3 dimensions")
    steps = x if time_major else x.swapaxes(0, 1)
    limits.TIME_STEPS.check(len(steps))
    return steps


@register_importer("UNIDIRECTIONAL_SEQUENCE_LSTM")
def import_lstm(importer: Importer, x: ElementIds, *operands: ElementIds) -> ElementIds:
    """The gates come in the order input, forget, cell, output."""
    input_weights, state_weights, biases, (h, c) = operands[:4], operands[4:8], operands[11:15], operands[17:19]
    extras = (*operands[8:11], *operands[15:17], *operands[19:])
    is_plain = all(extra is None for extra in extras) and input_weights[0] is not None
    message = "peepholes, projections, layer normalisation and coupled gates are unsupported"
    require(is_plain, message, OMStatus.UNSUPPORTED_OP)
    require(importer.get_option("fused_activation_function") != FUSED.index("NONE"), "it has no activation")
    limit = importer.get_option("cell_clip")

    def apply_cell_activation(z: ElementIds) -> ElementIds:
        return apply_fused_activation(importer, lambda clamp: add_clamp(importer, z, clamp))

    def add_gate(k: int, x_t: ElementIds, h: ElementIds) -> ElementIds:
        from_input = add_dense(importer, x_t, input_weights[k], biases[k], bias_input=12 + k)
        z = add_binary_node(importer, ADD, from_input, add_dense(importer, h, state_weights[k], None, bias_input=None))
        return apply_cell_activation(z) if k == 2 else add_activation(importer, z, ActivationFunction.LOGISTIC)

    outputs = []
    for x_t in split_time_steps(x, importer.get_option("time_major")):
        input_gate, forget_gate, candidate, output_gate = (add_gate(k, x_t, h) for k in range(4))
        terms = add_binary_node(importer, MUL, forget_gate, c), add_binary_node(importer, MUL, input_gate, candidate)
        c = add_binary_node(importer, ADD, *terms, Clamp(-limit, limit) if limit > 0 else NO_CLAMP)
        h = add_binary_node(importer, MUL, output_gate, apply_cell_activation(c))
        outputs.append(h)
    return np.stack(outputs, 0 if importer.get_option("time_major") else 1)


@register_importer("GRU")
def import_gru(
    importer: Importer, x: Array, w: Array, w_bias: Array | None, u: Array, u_bias: Array | None, state: Array
) -> ElementIds:
    """Circle's GRU, with time first regardless of its options, as onert-micro runs it. The gate order is z, r, n."""
    combine, activate = partial(add_binary_node, importer), partial(add_activation, importer)
    h, outputs = state.reshape(1, -1), []
    for x_t in split_time_steps(x, time_major=x.ndim == 3 and x.shape[1] == 1):
        from_input = np.split(add_dense(importer, x_t, w, w_bias), 3, axis=1)
        from_state = np.split(add_dense(importer, h, u, u_bias, bias_input=4), 3, axis=1)
        z, r = (activate(combine(ADD, from_input[k], from_state[k]), ActivationFunction.LOGISTIC) for k in (0, 1))
        n = activate(combine(ADD, from_input[2], combine(MUL, r, from_state[2])), ActivationFunction.TANH)
        h = combine(ADD, n, combine(MUL, z, combine(SUB, h, n)))
        outputs.append(h)
    declared = importer.operator.outputs[0]
    return (h if declared.size == h.size else np.stack(outputs)).reshape(declared.shape)
