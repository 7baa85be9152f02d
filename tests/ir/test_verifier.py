"""The verifier must catch each way in which a compiler could go wrong."""

from dataclasses import replace

import pytest
from support import corpus

from micro import MicroError
from micro.compiler.driver import compile_model
from micro.formats.model_reader import read_model
from micro.ir.calls import BufferKind, Call, Pointer
from micro.ir.verifier import verify
from micro.kernels.contracts import ENTRY_POINTS
from micro.kernels.interpreter import LOOP_HEADER_WORDS, LOOP_OPCODE, Routine
from micro.kernels.primitives import to_bits


def compile_bundled_model(name):
    return compile_model(read_model(corpus.get_model_path(name)), corpus.create_training_info(name, "sgd", 1))


@pytest.fixture
def program():
    return compile_bundled_model("mlp_digits")


def rebuild_program(program, **changes):
    """A changed program whose table says the same, so that only the change is at fault. Rows keep their total size."""
    program = replace(program, table=program.table.copy(), **changes)

    def word(argument, kind):
        if isinstance(argument, Pointer):
            return (program.addresses.get(argument.buffer, 0) + argument.offset) << 2 | argument.buffer.space
        return to_bits(argument) if kind == "float" else int(argument)

    words = []
    for contract, arguments in program.calls:
        words.append(list(ENTRY_POINTS).index(contract.name) | (1 + len(arguments)) << 8)
        words += map(word, arguments, contract.parameters.values(), strict=False)
    program.table[Routine.COUNT :][: len(words)] = words
    return program


def get_arguments(program, kernel):
    """Of its first call."""
    call = next(call for call in program.calls if call.contract.name == kernel)
    return dict(zip(call.contract.parameters, call.arguments))


def replace_arguments(program, kernel, **changes):
    calls, time = list(program.calls), [call.contract.name for call in program.calls].index(kernel)
    calls[time] = Call(calls[time].contract, tuple((get_arguments(program, kernel) | changes).values()))
    return rebuild_program(program, calls=calls)


def move_buffer(program, pointer, address):
    return rebuild_program(program, addresses=program.addresses | {pointer.buffer: address})


def assert_rejected(program, cause):
    with pytest.raises(MicroError, match=cause):
        verify(program)


def test_rebuilding_alone_changes_nothing(program):
    assert rebuild_program(program).table.tolist() == program.table.tolist()
    verify(rebuild_program(program))


@pytest.mark.parametrize("other", ["x", "w"])
@pytest.mark.parametrize("shift", [0, 4])
def test_live_buffers_that_overlap(program, other, shift):
    dense = get_arguments(program, "multiply_dense_row")
    assert_rejected(move_buffer(program, dense["y"], program.addresses[dense[other].buffer] + shift), "overlaps")


def test_any_buffer_laid_over_weights(program):
    weights = program.parameters[0].offset
    temporary = [buffer for buffer in program.addresses if buffer.is_temporary]
    assert temporary
    for buffer in temporary:
        assert_rejected(move_buffer(program, Pointer(buffer), weights + 64), "overlaps")


def test_an_extent_that_is_too_long(program):
    assert_rejected(replace_arguments(program, "multiply_dense_row", outputs=33), "reaches outside")


@pytest.mark.parametrize("elements", [-1, 1])
def test_a_pointer_that_is_off_by_one(program, elements):
    x = get_arguments(program, "multiply_dense_row")["x"]
    assert_rejected(replace_arguments(program, "multiply_dense_row", x=x.plus(elements)), "reaches outside")


@pytest.mark.parametrize("stride", [-4, 10_000])
def test_a_stride_that_leaves_the_buffer(stride):
    assert_rejected(
        replace_arguments(compile_bundled_model("fresh_zero_bias"), "convolve", x_stride_h=stride), "reaches outside"
    )


def test_a_misaligned_buffer(program):
    y = get_arguments(program, "multiply_dense_row")["y"]
    assert_rejected(move_buffer(program, y, program.addresses[y.buffer] + 2), "misaligned")


def test_a_number_for_a_pointer(program):
    assert_rejected(replace_arguments(program, "multiply_dense_row", b=0), "a number for a pointer")


def test_a_write_to_the_callers_sample(program):
    assert_rejected(
        replace_arguments(program, "multiply_dense_row", y=get_arguments(program, "copy_buffer")["x"]), "read-only"
    )


def test_a_buffer_with_no_padding_after_it(program):
    y = get_arguments(program, "multiply_dense_row")["y"]
    assert_rejected(move_buffer(program, y, program.arena_bytes - y.buffer.size), "no padding")


def test_a_read_before_any_write(program):
    gradient = next(buffer for buffer in program.addresses if buffer.kind == BufferKind.GRADIENT and buffer.size >= 128)
    assert_rejected(replace_arguments(program, "multiply_dense_row", b=Pointer(gradient)), "before anything writes it")


def test_weights_read_after_their_update(program):
    calls = list(program.calls)

    def weights(call, written):
        pointers = [p for name, p in call.pointers() if (name in call.contract.written_parameters) == written]
        return {pointer.buffer for pointer in pointers if pointer.buffer.kind == BufferKind.WEIGHTS}

    time = next(t for t in range(1, len(calls)) if weights(calls[t - 1], False) & weights(calls[t], True))
    calls[time - 1 : time + 1] = calls[time], calls[time - 1]
    assert_rejected(rebuild_program(program, calls=calls), "after its update")


def list_undetected_changes(program, words):
    def is_caught(at):
        table = program.table.copy()
        table[at] += 4
        try:
            verify(replace(program, table=table))
        except MicroError:
            return True
        return False

    return [at for at in words if not is_caught(at)]


def test_a_change_to_any_word_of_the_table(program):
    assert list_undetected_changes(program, range(len(program.table))) == []


def test_a_change_to_a_loop():
    program = compile_bundled_model("lstm_seq_fused")
    at = program.table.tolist().index(LOOP_OPCODE, Routine.COUNT)
    changes = at + LOOP_HEADER_WORDS + program.table[at + 2]
    assert list_undetected_changes(program, [*range(at, at + 12), *range(changes, changes + 8)]) == []
