"""Switches a session to the program that a checkpoint needs to load whole. The run then continues bit for bit.

Release 0.1.0's `biases="auto"` gave a bias to both operands of a sum such as x W + h U. One bias cannot always absorb
the other, which may be frozen or shared. Its store always held features, from which no input can be recovered.
"""

from dataclasses import replace

from micro.base.errors import MicroError
from micro.compiler.driver import Compiler
from micro.compiler.unit import Options, resolve_bias_mode
from micro.formats.checkpoint import Checkpoint, compute_tag
from micro.ir.network import Network
from micro.ir.program import Program
from micro.kernels.state import CounterIndex
from micro.runtime.checkpoints import STORED_COUNT_SECTION, read_settings, read_store, resolve_sections
from micro.runtime.handler import OMTrainingHandler
from micro.runtime.storage import OMTrainingStorage


def find_compiler(network: Network, current: Program, options: Options, checkpoint: Checkpoint) -> Compiler | None:
    """Returns a compiler whose programs load more of `checkpoint` than `current` does, if there is one."""
    biases = resolve_bias_mode(network.model, options.biases)

    def accepts_checkpoint(program: Program) -> bool:
        try:
            resolve_sections(program, biases, checkpoint)
        except MicroError:
            return False
        return True

    def drops_samples(program: Program) -> bool:
        has_samples = any(checkpoint.sections.get(compute_tag(STORED_COUNT_SECTION), b""))
        return has_samples and program.info.store > 0 and not read_store(program, checkpoint)

    compiler = None
    if current.integer_state:  # A float model's checkpoint brings the calibration that its integers are relative to.
        info = replace(current.info, activation_ranges=read_settings(checkpoint)[1].activation_ranges)
        if info != current.info and "integer_regions" in checkpoint.manifest:
            compiler = Compiler(network, info, options)
    elif biases == "auto" and not accepts_checkpoint(current):
        compiler = Compiler(network, current.info, replace(options, redundant_biases=not options.redundant_biases))
    if compiler:
        options, current = compiler.options, compiler.compile(None)
        if not accepts_checkpoint(current):
            return None
    if drops_samples(current) and accepts_checkpoint(current):
        other = Compiler(network, current.info, replace(options, store_features=not options.store_features))
        return compiler if drops_samples(other.compile(None)) else other
    return compiler


def replace_program(handler: OMTrainingHandler, program: Program) -> None:
    """Moves `handler` and its storage to a new arena in place, since callers hold both. The sample store is kept."""
    old, new = handler.storage, OMTrainingStorage(program)
    new.counters[:] = old.counters
    for name, (offset, size) in program.regions.items():
        if (region := old.program.regions.get(name)) and region.size == size:  # Otherwise the checkpoint has it.
            new.arena[offset:][:size] = old.arena[region.offset :][:size]
    if program.info.activation_ranges != old.program.info.activation_ranges:  # Stored samples have the old scales.
        new.counters[CounterIndex.STORED_COUNT] = 0
    old.__dict__ = vars(new)
    handler.__dict__ = vars(OMTrainingHandler(old))
