"""The processor that the kernels are compiled for."""

import os
from typing import Any, NamedTuple

import llvmlite.binding as llvm

FLOAT16_PROBE = """
define float @extend(half %x) {
  %y = fpext half %x to float
  ret float %y
}
"""


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    @staticmethod
    def detect_host() -> Target:
        """numba's environment variables override the detection, as in NUMBA_CPU_NAME=haswell for AVX2 alone."""
        cpu = os.environ.get("NUMBA_CPU_NAME")
        features = os.environ.get("NUMBA_CPU_FEATURES", "" if cpu else llvm.get_host_cpu_features().flatten())
        return Target(llvm.get_process_triple(), cpu or llvm.get_host_cpu_name(), features)

    @property
    def has_masks(self) -> bool:
        return "+avx512f" in self.features.split(",")

    @property
    def lane_count(self) -> int:
        """float32 lanes per vector. NEON uses two registers per vector, and has twice as many registers."""
        return 16 if self.has_masks else 8

    @property
    def register_count(self) -> int:
        return 32 if self.has_masks else 16

    @property
    def converts_float16(self) -> bool:
        """Whether LLVM emits a conversion instruction. `features` omits those that `cpu` implies, so this probes."""
        assembly = self.create_machine().emit_assembly(llvm.parse_assembly(FLOAT16_PROBE))
        return not any(name in assembly for name in ("extendhfsf2", "h2f"))

    def create_machine(self) -> Any:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(self.triple).create_target_machine(self.cpu, self.features, opt=3, jit=True)
