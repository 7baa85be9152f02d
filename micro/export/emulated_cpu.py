"""An emulated processor that calls C functions, counts their instructions and measures their stack usage."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from micro.backends.c.toolchain import require_extra
from micro.base.errors import MicroError, require
from micro.hardware.architectures import Architecture

PAGE_BYTES = 0x1000
STACK_ADDRESS, STACK_BYTES = 0x1F00_0000, 2 * PAGE_BYTES
RAM_ADDRESS = 0x2000_0000
RETURN_ADDRESS = 0x1E00_0000  # emulation stops when a call returns here
STACK_FILL = b"\xa5"


def pad_to_pages(size: int) -> int:
    return (size // PAGE_BYTES + 1) * PAGE_BYTES


class EmulatedCpu:
    """Code is read-only and unmapped pages separate the buffers, so an out-of-bounds access stops the emulation."""

    def __init__(self, architecture: Architecture, code: bytes, code_address: int = 0) -> None:
        require_extra("emulate", "unicorn")
        import unicorn
        from unicorn import arm_const, riscv_const

        self.is_thumb = architecture.is_thumb
        self.engine: Any
        if self.is_thumb:
            self.engine = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB)
            self.engine.ctl_set_cpu_model(getattr(arm_const, f"UC_CPU_ARM_CORTEX_{architecture.unicorn_cpu}"))
            registers = [getattr(arm_const, f"UC_ARM_REG_{name}") for name in ("SP", "LR", "R0", "R1", "R2", "R3")]
        else:
            require(architecture.unicorn_cpu, f"{architecture.name} is not emulated: run it on the unix port")
            self.engine = unicorn.Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32)
            registers = [getattr(riscv_const, f"UC_RISCV_REG_{name}") for name in ("SP", "RA", "A0", "A1", "A2", "A3")]
        self.stack_pointer, self.link_register, *self.arguments = registers
        executable = unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC
        self.writable = unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE
        self.engine.mem_map(code_address // PAGE_BYTES * PAGE_BYTES, pad_to_pages(len(code) + PAGE_BYTES), executable)
        self.engine.mem_map(RETURN_ADDRESS, PAGE_BYTES, executable)
        self.engine.mem_map(STACK_ADDRESS, STACK_BYTES, self.writable)
        self.write_memory(code_address, code)
        self.write_memory(STACK_ADDRESS, STACK_FILL * STACK_BYTES)
        self.next_address = RAM_ADDRESS
        self.instruction_count = Counter[int]()  # by basic block address

    def allocate_buffer(self, content: bytes) -> int:
        """The buffer ends at a page boundary, up to its 4-byte alignment."""
        size = pad_to_pages(len(content))
        self.engine.mem_map(self.next_address, size, self.writable)
        address = (self.next_address + size - max(len(content), 1)) & -4
        self.next_address += size + PAGE_BYTES
        self.write_memory(address, content)
        return address

    def read_memory(self, address: int, size: int) -> bytes:
        return bytes(self.engine.mem_read(address, size))

    def write_memory(self, address: int, content: bytes) -> None:
        self.engine.mem_write(address, content)

    def call_function(self, function: int, *arguments: int) -> int:
        from unicorn import UcError

        for register, value in zip(self.arguments, arguments):
            self.engine.reg_write(register, value)
        self.engine.reg_write(self.stack_pointer, STACK_ADDRESS + STACK_BYTES)
        self.engine.reg_write(self.link_register, RETURN_ADDRESS | self.is_thumb)
        try:
            self.engine.emu_start(function | self.is_thumb, RETURN_ADDRESS)
        except UcError as error:
            raise MicroError(f"the emulated core faulted: {error}") from error
        return int(self.engine.reg_read(self.arguments[0]))

    @property
    def stack_bytes(self) -> int:
        """The peak stack usage of all calls so far."""
        return -(-len(self.read_memory(STACK_ADDRESS, STACK_BYTES).lstrip(STACK_FILL)) // 4) * 4

    @contextmanager
    def count_instructions(self) -> Iterator[None]:
        """Adds to `instruction_count`. A conditional instruction counts whether or not it takes effect."""
        from unicorn import UC_HOOK_BLOCK

        blocks: Counter[tuple[int, int]] = Counter()

        def record_block(engine: object, address: int, size: int, data: None) -> None:
            blocks[address, size] += 1

        hook = self.engine.hook_add(UC_HOOK_BLOCK, record_block)
        self.engine.ctl_flush_tb()  # blocks that were translated without the hook would not call it
        yield
        self.engine.hook_del(hook)
        self.engine.ctl_flush_tb()
        for (address, size), count in blocks.items():
            self.instruction_count[address] += count * self.count_block_instructions(self.read_memory(address, size))

    def count_block_instructions(self, code: bytes) -> int:
        """Instructions are 2 or 4 bytes long in both Thumb and RISC-V."""
        offset = count = 0
        while offset < len(code):
            is_long = code[offset + 1] >= 0xE8 if self.is_thumb else code[offset] & 3 == 3
            offset, count = offset + (4 if is_long else 2), count + 1
        return count
