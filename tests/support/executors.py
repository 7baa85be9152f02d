"""Runs a program one kernel call at a time, and poisons each buffer of the arena as the plan says it dies."""

from dataclasses import replace

import numpy as np

from micro import OMTrainingHandler, OMTrainingStorage
from micro.compiler.assembly import ROUTINES
from micro.ir.calls import Pointer
from micro.ir.verifier import iterate_rows
from micro.kernels.interpreter import AddressSpace, Routine
from micro.kernels.state import CounterIndex, StateIndex, Status

POISON = 0xFF  # NaN as a float of either width


def pack_sample(arrays, row):
    """One sample of several arrays, as the caller's buffer holds it."""
    return np.concatenate([np.ravel(array[row]) for array in arrays], dtype=np.float32)


class PoisoningExecutor:
    def __init__(self, program):
        self.program, self.arena = program, program.initial_arena()
        self.flash = np.frombuffer(program.flash, np.uint8)
        self.dying = [[] for _ in program.calls]
        for buffer in program.plan.buffers:
            if buffer.last < len(program.calls) - 1:
                self.dying[buffer.last].append(slice(buffer.offset, buffer.offset + buffer.size))
        for time in range(len(program.calls)):
            self.poison(time)

    def poison(self, time):
        for byte_range in self.dying[time]:
            self.arena[byte_range] = POISON

    def execute_call(self, time, sample, target):
        raise NotImplementedError

    def execute_routine(self, routine, sample, target):
        for segment in ROUTINES[routine]:
            for time in range(*self.program.plan.segments[segment]):
                status = self.execute_call(time, sample, target)
                self.poison(time)
                if status:
                    return Status.OK if status == Status.DONE else Status(status)
        return Status.OK

    def train_step(self, inputs, targets):
        for row in range(len(inputs[0])):
            assert self.execute_routine(Routine.FEED, pack_sample(inputs, row), pack_sample(targets, row)) == Status.OK
        assert self.execute_routine(Routine.FLUSH, pack_sample(inputs, 0), pack_sample(targets, 0)) == Status.OK
        return self.arena[self.program.state :][: 4 * StateIndex.COUNT].view(np.float32)[StateIndex.LOSS]

    def predict(self, inputs, row=0):
        outputs = np.zeros(sum(field.size for field in self.program.outputs), np.float32)
        assert self.execute_routine(Routine.PREDICT, pack_sample(inputs, row), outputs) == Status.OK
        return outputs


class CheckedPointer:
    """Allows exactly the elements that a contract lists, which is stricter than the span that the verifier checks."""

    def __init__(self, name, elements, start, extent, is_written):
        run, *dimensions = extent if isinstance(extent, tuple) else (extent,)
        allowed = np.arange(run)
        for count, stride in dimensions:
            allowed = np.add.outer(np.arange(count) * stride, allowed)
        self.name, self.elements, self.start = name, elements, start
        self.allowed, self.is_written = set(allowed.ravel().tolist()), is_written

    def __getitem__(self, at):
        assert at in self.allowed, f"{self.name} is read at {at}, outside its contract"
        return self.elements.item(self.start + at)

    def __setitem__(self, at, value):
        assert self.is_written and at in self.allowed, f"{self.name} is written at {at}, outside its contract"
        self.elements[self.start + at] = value


class PythonExecutor(PoisoningExecutor):
    """Runs the kernels' own source in CPython, on checked pointers."""

    def execute_call(self, time, sample, target):
        contract, arguments = self.program.calls[time]
        named = dict(zip(contract.parameters, arguments))
        memory = {
            AddressSpace.ARENA: self.arena,
            AddressSpace.FLASH: self.flash,
            AddressSpace.SAMPLE: sample,
            AddressSpace.TARGET: target,
        }
        types = {
            "FloatPtr": "f4",
            "ActivationPtr": "f2" if self.program.half else "f4",
            "IntPtr": "i4",
            "BytePtr": "u1",
            "Int8Ptr": "i1",
        }

        def passed(name, argument):
            kind = contract.parameters[name]
            if not isinstance(argument, Pointer):
                return {"int": int, "float": float}[kind](argument)
            elements = memory[argument.buffer.space].view(types[kind])
            start = (self.program.addresses.get(argument.buffer, 0) + argument.offset) // elements.itemsize
            extent = eval(contract.extents[name], {"StateIndex": StateIndex, "CounterIndex": CounterIndex}, named)
            return CheckedPointer(
                f"{name} of {contract.name}", elements, start, extent, name in contract.written_parameters
            )

        return contract.function(*map(passed, named, arguments, strict=False))


class CompiledExecutor(PythonExecutor):
    """Trains with the host's kernels, from a table in which FEED is one row of the program's at a time."""

    ROW = Routine.COUNT + 3

    def __init__(self, program):
        super().__init__(program)
        words = program.table.tolist()
        self.rows = list(iterate_rows(words, Routine.COUNT, min(words[: Routine.COUNT])))
        self.table = np.zeros(self.ROW + max(map(len, self.rows)), np.int32)
        self.table[: Routine.COUNT] = self.ROW - 1  # an empty list
        self.table[[Routine.FEED, Routine.COUNT]] = Routine.COUNT, self.ROW
        storage = OMTrainingStorage(replace(program, table=self.table))
        storage.arena[:] = self.arena
        self.arena, self.handler = storage.arena, OMTrainingHandler(storage)

    def execute_call(self, time, sample, target):
        if self.program.calls[time].contract.name == "require_pending_count":  # the handler would hide its status
            return super().execute_call(time, sample, target)
        end = self.table[Routine.COUNT + 1] = self.ROW + len(self.rows[time])
        self.table[self.ROW : end] = self.rows[time]
        self.handler.feed(sample[None], target[None])
        return Status.OK
