"""Trains the exported C on an emulated core, and compares the result with the host's."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from micro.backends.c.toolchain import get_zig_command, link_image
from micro.export.bundle import ExportBundle
from micro.export.c_trainer import collect_array_data, generate_c_files
from micro.export.emulated_cpu import EmulatedCpu
from micro.graph.model import Array
from micro.hardware.architectures import Architecture
from micro.kernels.state import CounterIndex

INTERFACE = """create_in feed flush predict evaluate remember replay forget loss score steps pending stored
    learning_rate set_learning_rate restore self_test save load""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Emulation:
    instructions_per_sample: int  # over the last batch, its update included
    stack_bytes: int
    code_bytes: int  # kernels, interpreter and the whole interface; excluding the model's weights and tables
    matches_host: bool
    steps: int


class EmulatedTrainer:
    """The exported C, linked for one core and initialized on its emulator."""

    def __init__(self, bundle: ExportBundle, architecture: Architecture, compiler: Sequence[str] = ()) -> None:
        self.bundle = bundle
        files = generate_c_files(bundle)
        del files[f"{bundle.name}_example.c"]
        exported_symbols = [f"{bundle.name}_{function}" for function in INTERFACE]
        command = [*(compiler or get_zig_command(architecture)), f"-D{bundle.name.upper()}_NO_OWN_ARENA"]
        self.image = link_image(files, command, exported_symbols)
        self.cpu = EmulatedCpu(architecture, self.image.content)
        self.trainer = self.cpu.allocate_buffer(bytes(bundle.sizes["ARENA_BYTES"]))
        self.sample = self.cpu.allocate_buffer(bytes(4 * bundle.sizes["INPUT_SIZE"]))
        self.target = self.cpu.allocate_buffer(bytes(4 * bundle.sizes["TARGET_SIZE"]))
        self.call_function("create_in", bundle.sizes["ARENA_BYTES"])

    def call_function(self, function: str, *arguments: int) -> int:
        return self.cpu.call_function(self.image.addresses[f"{self.bundle.name}_{function}"], self.trainer, *arguments)

    def feed(self, sample: Array, target: Array) -> int:
        self.cpu.write_memory(self.sample, sample.tobytes())
        self.cpu.write_memory(self.target, target.tobytes())
        return self.call_function("feed", self.sample, self.target)

    @property
    def arena(self) -> Array:
        """The unmarked arena. Between calls, its first word is saved in a counter (see mark_arena in trainer.c)."""
        content = self.cpu.read_memory(self.trainer, self.bundle.sizes["ARENA_BYTES"])
        first_word = content[self.bundle.program.counters + 4 * CounterIndex.INPUT_IS_INT8 :][:4]
        return np.frombuffer(first_word + content[4:], np.uint8)

    @property
    def code_bytes(self) -> int:
        data_symbols = *collect_array_data(self.bundle), "sections", "store_tables"
        return len(self.image.content) - sum(self.image.sizes.get(name, 0) for name in data_symbols)


def run_emulation(trainer: EmulatedTrainer, samples: Array, targets: Array, steps: int) -> Emulation:
    """`samples` and `targets` have one float32 row for each sample. They are fed in order, cyclically."""
    bundle = trainer.bundle
    host, batch_size = bundle.create_handler(), bundle.sizes["BATCH_SIZE"]
    for step in range(steps):
        with trainer.cpu.count_instructions() if step == steps - 1 else nullcontext():
            for i in range(step * batch_size, (step + 1) * batch_size):
                host.feed(samples[i % len(samples)][None], targets[i % len(samples)][None])
                trainer.feed(samples[i % len(samples)], targets[i % len(samples)])
    matches_host = bundle.get_persistent_state(trainer.arena) == bundle.get_persistent_state(host.storage.arena)
    instructions = round(trainer.cpu.instruction_count.total() / batch_size)
    return Emulation(instructions, trainer.cpu.stack_bytes, trainer.code_bytes, matches_host, steps)
