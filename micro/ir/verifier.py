"""Checks a finished program, with code that shares nothing with the passes that made it.

It trusts only the kernels' contracts and the table's format. It does not check that the calls compute the right thing.
"""

import struct
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from itertools import chain, pairwise
from operator import itemgetter
from typing import Any

from micro.base.errors import MicroError, OMStatus
from micro.ir.calls import Buffer, Call
from micro.ir.program import Program
from micro.kernels.contracts import ENTRY_POINTS, Contract
from micro.kernels.interpreter import (
    LOOP_HEADER_WORDS,
    LOOP_OPCODE,
    ROW_LOOP_OPCODE,
    AddressSpace,
    EntryIndex,
    Routine,
    RowLoopIndex,
)
from micro.kernels.primitives import OVERREAD_BYTES
from micro.kernels.state import CounterIndex, StateIndex

type Operands = list[tuple[str, Buffer, int]]  # of one call: each pointer's parameter, buffer and offset

OPCODES = {contract: opcode for opcode, contract in enumerate(ENTRY_POINTS.values())}
READ_ONLY = (AddressSpace.FLASH, AddressSpace.SAMPLE)
NAMES = {"StateIndex": StateIndex, "CounterIndex": CounterIndex}  # that an extent may use beside the call's arguments


def create_error(cause: str) -> MicroError:
    return MicroError(f"the compiler made an invalid program, which is a bug: {cause}", OMStatus.UNKNOWN_ERROR)


def verify(program: Program) -> Program:
    operands = [list_operands(call) for call in program.calls]
    check_table(program)
    check_input_blocks(program, operands)
    check_extents(program, operands)
    check_placement(program)
    check_overlap(program, operands)
    check_order(program, operands)
    return program


def list_operands(call: Call) -> Operands:
    named = zip(call.contract.parameters, call.arguments)
    return [(name, argument[0], argument[1]) for name, argument in named if isinstance(argument, tuple)]


def iterate_rows(table: list[int], offset: int, end: int) -> Iterator[list[int]]:
    """Yields the rows as the interpreter runs them."""
    while offset < end:
        if table[offset] == LOOP_OPCODE:
            trip_count, length, body = table[offset + 1], table[offset + 2], offset + LOOP_HEADER_WORDS
            words, changes = table[body : body + length], table[body + length : body + 2 * length]
            moving = [(index, change) for index, change in enumerate(changes) if change]
            for iteration in range(trip_count):
                moved = words.copy()
                for index, change in moving:
                    moved[index] += (change >> 1) * (iteration & 1 if change & 1 else iteration)
                yield from iterate_rows(moved, 0, length)
            offset = body + 2 * length
        elif table[offset] == ROW_LOOP_OPCODE:
            yield from chain.from_iterable(decode_row_loop(table, offset))
            offset += table[offset + RowLoopIndex.LENGTH]
        else:
            if (width := table[offset] >> 8) < 1:
                raise create_error(f"the row at word {offset} has no width")
            yield table[offset : offset + width]
            offset += width


def decode_row_loop(table: list[int], offset: int) -> list[list[list[int]]]:
    """Returns the rows of each iteration."""
    iterations: list[list[list[int]]] = [[] for _ in range(table[offset + RowLoopIndex.ITERATION_COUNT])]
    entry, end = offset + RowLoopIndex.COUNT, offset + table[offset + RowLoopIndex.LENGTH]
    origin = table[offset + RowLoopIndex.FIRST_ITERATION]
    while entry < end:
        first, last, period, row_offset = table[entry : entry + EntryIndex.COUNT]
        pairs, start = table[entry + EntryIndex.COUNT : entry + row_offset], entry + row_offset
        entry = start + (table[start] >> 8)
        if not (0 <= first <= last < len(iterations) and period > 0 and row_offset > 0 and start < entry <= end):
            raise create_error(f"the row loop at word {offset} has an invalid entry")
        for execution, iteration in enumerate(range(first, last + 1, period)):
            iterations[iteration].append(row := table[start:entry])
            for index, stride in zip(pairs[::2], pairs[1::2]):
                row[index] += (iteration - origin if row[index] & 3 == AddressSpace.SAMPLE else execution) * stride
    return iterations


def check_input_blocks(program: Program, operands: list[Operands]) -> None:
    """Each iteration must read exactly its own rows, so that `push_rows` stays within the caller's block."""
    if not program.input_rows:
        return
    table, field = program.table.tolist(), program.inputs[0]
    header = table[Routine.COUNT + RowLoopIndex.SCRATCH_ROW : Routine.COUNT + RowLoopIndex.COUNT]
    scratch_row, block_rows, row_count, iteration_rows, first_iteration, counter = header
    iterations = [index for index, rows in enumerate(decode_row_loop(table, Routine.COUNT)) for _ in rows]
    reads = []
    for time, call in enumerate(program.calls):
        for name, buffer, offset in operands[time]:
            if buffer.space == AddressSpace.SAMPLE and name == "x":
                size = call.named_arguments["size"] // (4 if call.contract.parameters[name] == "BytePtr" else 1)
                reads.append((iterations[time] if time < len(iterations) else -1, offset // 4, size))
    step = max(1, iteration_rows * field.size // field.row_count)
    starts = enumerate(range(0, field.size, step), first_iteration)
    is_regular = reads == [(iteration, start, min(step, field.size - start)) for iteration, start in starts]
    if (
        not is_regular
        or (block_rows, row_count) != (program.input_rows, field.row_count)
        or block_rows % iteration_rows
    ):
        raise create_error("the input loop does not read one block for each call of push_rows")
    row_bytes = (counter - scratch_row) // 4
    if row_bytes < 4 * max(contract.word_count for contract in OPCODES if not contract.is_integer_training):
        raise create_error("the count of pushed rows overlaps the loop's scratch row")
    check_loop_rows(program, {scratch_row: row_bytes // 4 + 1})


def check_routines(program: Program, table: list[int], times: dict[int, int]) -> None:
    """Their lists fill the end of the table, and name whole segments. `times` gives the call that starts at a word."""
    for first, following in pairwise([*table[: Routine.COUNT], len(table)]):
        listed = table[first:following]
        ranges = {(times.get(start), times.get(end)) for start, end in zip(listed[::2], listed[1::2])}
        if listed[-1:] != [0] or len(listed) % 2 == 0 or not ranges <= set(program.plan.segments.values()):
            raise create_error("a routine does not list whole segments")


def check_loop_rows(program: Program, widths: dict[int, int]) -> None:
    """The interpreter writes each row of a loop to a buffer of its own. `widths` has the widest row by its pointer."""
    for pointer, widest in widths.items():
        buffers = (b for b, start in program.addresses.items() if start * 4 == pointer and b.kind == "state")
        if not any(b.lifetime == "always" and not b.content and b.size >= 4 * widest for b in buffers):
            raise create_error("a loop has no buffer for its rows")


def check_table(program: Program) -> None:
    """The words must say exactly what the calls do, since the other checks look only at the calls."""
    table, offset = program.table.tolist(), int(Routine.COUNT)
    decoded: list[list[int]] = []
    times, widths = {offset: 0}, defaultdict[int, int](int)
    while offset < min(table[Routine.FEED], len(table)):
        is_loop = table[offset] == LOOP_OPCODE
        end = offset + (LOOP_HEADER_WORDS + 2 * table[offset + 2] if is_loop else max(1, table[offset] >> 8))
        if table[offset] == ROW_LOOP_OPCODE:
            is_loop, end = True, offset + max(1, table[offset + RowLoopIndex.LENGTH])
        rows = list(iterate_rows(table, offset, end))
        if is_loop:
            widths[table[offset + 3]] = max([widths[table[offset + 3]], *map(len, rows)])
        decoded += rows
        offset, times[end] = end, len(decoded)
    check_loop_rows(program, widths)
    if len(decoded) != len(program.calls):
        raise create_error("the table does not list the program's calls")
    check_routines(program, table, times)
    for row, call in zip(decoded, program.calls):
        expected = [OPCODES[call.contract] | len(row) << 8]
        for kind, argument in zip(call.contract.parameters.values(), call.arguments):
            if isinstance(argument, tuple):
                buffer, offset = argument
                expected.append((program.addresses.get(buffer, 0) + offset) * 4 + buffer.space)
            else:
                expected.append(struct.unpack("i", struct.pack("f", argument))[0] if kind == "float" else int(argument))
        if row != expected or len(row) != 1 + len(call.contract.parameters):
            raise create_error(f"a row of {call.contract.name} differs from its call")


def compute_span(extent: Any) -> range:
    """The elements that an extent spans, relative to its pointer."""
    run, *dims = extent if isinstance(extent, tuple) else (extent,)
    if run <= 0 or any(count <= 0 for count, _ in dims):
        return range(0)
    moves = [(count - 1) * stride for count, stride in dims]
    return range(sum(move for move in moves if move < 0), run + sum(move for move in moves if move > 0))


def find_extents(contract: Contract, numbers: tuple[float | None, ...], half: bool) -> list[tuple[int, int, int]]:
    """For each pointer, the bytes of an element, and the first and the end byte that the call reaches through it.

    `numbers` are the call's arguments, with None for each pointer.
    """
    sizes = {"FloatPtr": 4, "IntPtr": 4, "ActivationPtr": 2 if half else 4, "BytePtr": 1, "Int8Ptr": 1}
    arguments = dict(zip(contract.parameters, numbers))
    pointers = {name: sizes[kind] for name, kind in contract.parameters.items() if kind in sizes}
    if {name for name, number in arguments.items() if number is None} != pointers.keys():
        raise create_error(f"{contract.name} gets a number for a pointer, or a pointer for a number")
    used = ((size, compute_span(eval(contract.extents[name], NAMES, arguments))) for name, size in pointers.items())
    return [(size, elements.start * size, elements.stop * size) for size, elements in used]


def check_extents(program: Program, operands: list[Operands]) -> None:
    find_cached_extents = cache(partial(find_extents, half=program.half))
    for (contract, arguments), pointers in zip(program.calls, operands):
        extents = find_cached_extents(contract, tuple([None if isinstance(a, tuple) else a for a in arguments]))
        for (name, buffer, offset), (size, start, stop) in zip(pointers, extents):
            if start == stop:
                continue
            if offset + start < 0 or offset + stop > buffer.size:
                raise create_error(f"{contract.name} reaches outside {buffer.name!r} through {name}")
            if (program.addresses.get(buffer, 0) + offset) % size or size not in (1, buffer.dtype.itemsize):
                raise create_error(f"{contract.name} takes {buffer.name!r} as the wrong type, or misaligned")
            if buffer.space in READ_ONLY and name in contract.written_parameters:
                raise create_error(f"{contract.name} writes to read-only memory")


def check_placement(program: Program) -> None:
    for buffer, address in program.addresses.items():
        capacity = len(program.flash) if buffer.space == AddressSpace.FLASH else program.arena_bytes
        is_state = buffer.space == AddressSpace.ARENA and address in (program.state, program.counters)
        if address < 0 or address + buffer.size + (0 if is_state else OVERREAD_BYTES) > capacity:
            raise create_error(f"{buffer.name!r} lies outside its memory, or has no padding after it")


def check_overlap(program: Program, operands: list[Operands]) -> None:
    """Sweeps through time with the live buffers sorted by address."""
    first = {b: -1 for b in program.addresses if b.space == AddressSpace.ARENA and b.lifetime != "call"}
    last: dict[Buffer, int] = {}
    for time, call in enumerate(program.calls):
        for name, buffer, _ in operands[time]:
            if buffer not in first and buffer.space == AddressSpace.ARENA:
                if name not in call.contract.written_parameters:
                    raise create_error(f"{call.contract.name} reads {buffer.name!r} before anything writes it")
                first[buffer] = time
            last[buffer] = time
    last |= {buffer: len(program.calls) for buffer in first if buffer.lifetime == "always" or buffer not in last}
    events = [(time, False, buffer) for buffer, time in first.items()]
    events += [(last[buffer], True, buffer) for buffer in first]
    live: list[tuple[int, int, int]] = []
    names = {id(buffer): buffer for buffer in first}
    for time, dies, buffer in sorted(events, key=itemgetter(0)):  # Stable, so allocations precede frees.
        address = program.addresses[buffer]
        entry = (address, address + buffer.size, id(buffer))
        index = bisect_left(live, entry)
        if dies:
            del live[index]
            continue
        for start, stop, key in live[max(0, index - 2) : index + 2]:
            if start < entry[1] and address < stop:
                other = names[key]
                is_overwrite = last[other] == time and start == address
                if not (is_overwrite and may_overwrite(program.calls[time].contract, operands[time], buffer, other)):
                    raise create_error(f"{buffer.name!r} overlaps {other.name!r} at time {time}")
        live.insert(index, entry)


def may_overwrite(contract: Contract, pointers: Operands, new: Buffer, old: Buffer) -> bool:
    (_, result, start), *others = pointers
    allowed = contract.overwrites.split()
    return result is new and all(name in allowed and offset == start for name, b, offset in others if b is old)


def check_order(program: Program, operands: list[Operands]) -> None:
    """Within a step, every kernel must see the old weights."""
    updated: set[Buffer] = set()
    for call, pointers in zip(program.calls, operands):
        for name, buffer, _ in pointers:
            if buffer in updated and name not in call.contract.written_parameters:
                raise create_error(f"{call.contract.name} reads {buffer.name!r} after its update")
            if buffer.kind == "weights" and name in call.contract.written_parameters:
                updated.add(buffer)
