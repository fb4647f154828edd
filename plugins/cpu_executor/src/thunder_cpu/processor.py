"""The processor that code is generated for."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm
import torch

from thunder_cpu.settings import vector_bits


@dataclass(frozen=True)
class Processor:
    """A processor's instruction set, vector registers and cache."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    first_cache_bytes: int = 32 << 10  # of the first level, for data
    cache_bytes: int = 32 << 20  # of the last level

    @property
    def is_x86(self) -> bool:
        """Whether it is an x86-64 processor."""
        return self.triple.startswith("x86_64")

    @property
    def fuses_multiply_add(self) -> bool:
        """Whether it has a multiply-add that rounds once."""
        return not self.is_x86 or "+fma" in self.features.split(",")

    @property
    def packs_well(self) -> bool:
        """Whether the kernels for large matmuls have been measured on its kind: x86-64 with AVX2 or AVX-512."""
        return self.is_x86 and self.fuses_multiply_add and "+avx2" in self.features.split(",")

    def has_matrix_units_for(self, dtype: torch.dtype) -> bool:
        """Whether it multiplies this 16-bit float with instructions that only PyTorch uses, such as AMX."""
        features = {"+amx-bf16", "+bf16"} if dtype == torch.bfloat16 else {"+amx-fp16", "+avx512fp16", "+fullfp16"}
        return not features.isdisjoint(self.features.split(","))

    @property
    def multiplies_bfloat16_pairs(self) -> bool:
        """Whether it has AVX-512's dot product of bfloat16 pairs."""
        return "+avx512bf16" in self.features.split(",")

    @property
    def converts_float16(self) -> bool:
        """Whether it has instructions that convert to and from float16."""
        return not self.is_x86 or "+f16c" in self.features.split(",")


@functools.cache
def host() -> Processor:
    """Describe this machine's processor. `THUNDER_CPU_VECTOR_BITS` narrows its vectors."""
    triple = llvm.get_process_triple()
    features = llvm.get_host_cpu_features()
    bits = 512 if features.get("avx512bw") else 256 if features.get("avx2") else 128
    registers = 32 if bits == 512 or triple.startswith(("aarch64", "arm64")) else 16
    caches = _cache_sizes()
    return Processor(
        triple,
        llvm.get_host_cpu_name(),
        features.flatten(),
        min(bits, vector_bits()) // 8,
        registers,
        *caches[:1],
        *caches[-1:],
    )


def _cache_sizes() -> list[int]:
    """Ask Linux, which lists the first level's data cache first and the last level last.

    Only code for x86-64 depends on the sizes, and that runs on no other system.
    """
    try:
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return [int(file.read_text().strip().removesuffix("K")) << 10 for file in sorted(files)]
    except (OSError, ValueError):
        return []
