"""The processor architectures that exports support."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    name: str  # MicroPython's
    core: str
    mpy_number: int
    zig_target: str = ""  # empty if zig has none, so the user builds native.mpy with the MicroPython SDK
    zig_cpu: str = ""
    unicorn_cpu: str = ""  # empty if it is not emulated
    word_bytes: int = 4

    @property
    def cycles_per_instruction(self) -> float:
        """An estimate: an FPU's loads and fused multiply-adds take two or three cycles."""
        return 2.0 if self.zig_target.endswith("hf") else 1.4

    @property
    def is_thumb(self) -> bool:
        return self.zig_target.startswith("thumb")


ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture("x64", "x86-64 with AVX2", 2, "x86_64-freestanding", "x86_64_v3", word_bytes=8),
        Architecture("armv6m", "Cortex-M0+", 4, "thumb-freestanding-eabi", "cortex_m0plus", "M0"),
        Architecture("armv7m", "Cortex-M3", 5, "thumb-freestanding-eabi", "cortex_m3", "M3"),
        Architecture("armv7emsp", "Cortex-M4F", 7, "thumb-freestanding-eabihf", "cortex_m4+vfp4d16sp", "M4"),
        Architecture("armv7emdp", "Cortex-M7", 8, "thumb-freestanding-eabihf", "cortex_m7+fp_armv8d16", "M7"),
        Architecture("rv32imc", "RV32IMC", 11, "riscv32-freestanding", "generic_rv32+m+c", "RISCV32"),
        Architecture("xtensawin", "Xtensa LX6 or LX7", 10),
    )
}
BOARD_ARCHITECTURES = tuple(name for name, architecture in ARCHITECTURES.items() if architecture.word_bytes == 4)
EMULATED_ARCHITECTURES = tuple(name for name, architecture in ARCHITECTURES.items() if architecture.unicorn_cpu)
SDK_ARCHITECTURES = tuple(name for name, architecture in ARCHITECTURES.items() if not architecture.zig_target)
