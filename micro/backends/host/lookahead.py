"""Plain SGD at batch 1 is memory-bound, and a model's first dense layer often has most of the weights.

The host knows the next sample, so it fuses that layer's update with its next forward pass. Results are bit-identical.
"""

import numpy as np

from micro.backends.host.lookahead_kernel import LOOKAHEAD_CONTRACT, LOOKAHEAD_LANES, LOOKAHEAD_OPCODE, LookaheadRoutine
from micro.graph.model import Array
from micro.ir.calls import WORD, Segment
from micro.ir.program import Program
from micro.kernels.contracts import ENTRY_POINTS
from micro.kernels.interpreter import AddressSpace, Routine

INPUT_CONTRACTS = (ENTRY_POINTS["copy_buffer"], ENTRY_POINTS["check_sample"])
FORWARD, UPDATE, BIAS = (ENTRY_POINTS[name] for name in ("multiply_dense_row", "update_dense_row", "update_bias"))


def supports_lookahead(program: Program) -> bool:
    """Whether a step begins with a dense layer on the unprocessed sample, and ends with that layer's updates."""
    bounds = (program.plan.segments.get(segment, (0, 0)) for segment in (Segment.SAMPLE, Segment.UPDATE))
    input_calls, step = (program.calls[start:stop] for start, stop in bounds)
    step = step[:-1] if step and step[-1].contract is BIAS else step
    if [call.contract for call in (*input_calls, *step[:1], *step[-1:])] != [*INPUT_CONTRACTS, FORWARD, UPDATE]:
        return False
    (sample, _, size), (_, x, w, *_, inputs, outputs) = input_calls[0].arguments, step[0].arguments
    assert isinstance(inputs, int) and isinstance(outputs, int)
    uses = [call for call in step if w in call.arguments]
    return (x, WORD * inputs) == (sample, size) and uses == [step[0], step[-1]] and outputs >= LOOKAHEAD_LANES


def build_lookahead_table(program: Program) -> Array | None:
    """Returns a copy of the program table with the routines of `LookaheadRoutine`, or None if unsupported."""
    if program.info.batch_size > 1 or not supports_lookahead(program):
        return None
    words = program.table.tolist()
    *input_segments, start, end, reset_start, reset_end = words[words[Routine.FEED] : words[Routine.FLUSH] - 1]
    has_bias = program.calls[program.plan.segments[Segment.UPDATE][1] - 1].contract is BIAS
    head, tail = start + FORWARD.word_count, end - has_bias * BIAS.word_count - UPDATE.word_count
    if (words[start], words[tail]) != (FORWARD.header, UPDATE.header):  # The calls are inside loops.
        return None
    (y, _, *layer), (factor, x, dy) = words[start + 1 : head], words[tail + 2 : tail + 5]
    if 0 < (y - dy) >> 2 < WORD * layer[-1]:  # The new outputs would overwrite live gradients.
        return None
    row = [LOOKAHEAD_OPCODE | LOOKAHEAD_CONTRACT.word_count << 8, y, AddressSpace.SAMPLE, *layer, factor, x, dy]
    final_segments = [tail, tail + UPDATE.word_count, end, reset_start, reset_end]
    routines = {
        LookaheadRoutine.STEP: [*input_segments, start, *final_segments],
        LookaheadRoutine.REMAINDER: [*input_segments, head, *final_segments],
        LookaheadRoutine.FUSED_UPDATE: [len(words), len(words) + len(row), tail, tail + UPDATE.word_count],
    }
    words += row
    for routine, segments in routines.items():
        words[routine] = len(words)
        words += [*segments, 0]
    return np.array(words, np.int32)
