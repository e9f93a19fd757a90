"""The CPU that kernels are compiled for."""

from dataclasses import dataclass
from functools import cache

from llvmlite import binding as llvm


@dataclass(frozen=True, kw_only=True)
class Target:
    # LLVM's names for the processor and for its instruction sets, such as "avx2".
    cpu: str
    features: frozenset[str]
    # How many float32 values a vector register holds, and how many such registers there are.
    lanes: int
    registers: int
    # Whether products of bfloat16 values are summed by `dot_pairs`.
    bfloat16_dot: bool
    # Whether products of bytes are summed by `dot_bytes`.
    bytes_dot: bool

    @property
    def is_x86(self) -> bool:
        return "sse2" in self.features

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or not self.is_x86

    @property
    def multiplies_bytes(self) -> bool:
        return "avx2" in self.features

    @property
    def has_fast_subnormals(self) -> bool:
        """AMD's Zen multiplies them at full speed, where Intel's cores take a slow detour."""
        return self.cpu.startswith("znver")


def target_for(cpu: str, features: frozenset[str]) -> Target:
    if "avx512f" in features:
        lanes, registers = 16, 32
    elif "avx2" in features:
        lanes, registers = 8, 16
    else:
        lanes, registers = 4, 16 if "sse2" in features else 32
    return Target(
        cpu=cpu,
        features=features,
        lanes=lanes,
        registers=registers,
        bfloat16_dot="avx512bf16" in features,
        bytes_dot=("avx512vnni" if lanes == 16 else "avxvnni") in features,
    )


@cache
def host_target() -> Target:
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on Apple's CPUs, whose name implies them.
        features = {}
    present = frozenset(name for name, is_present in features.items() if is_present)
    return target_for(llvm.get_host_cpu_name(), present)
