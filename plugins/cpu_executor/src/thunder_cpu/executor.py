"""The `cpu` executor. It loads LLVM when it is first asked about a line."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from thunder_core import BoundSymbol, Decline, FusionSpec, KernelExecutor, KernelSpec, Region, Tag
from thunder_core.executors.base import TimedFusion


class CpuExecutor(KernelExecutor):
    """Compiles fusion regions on the CPU to native code."""

    device_type = "cpu"

    def __init__(self) -> None:
        super().__init__("cpu", priority=200)

    def unavailable(self) -> str | None:
        if importlib.util.find_spec("llvmlite") is None:
            return "llvmlite is missing: pip install llvmlite"
        from thunder_cpu import platforms, settings
        from thunder_cpu.private import tensor_layout

        for read in (settings.pool_bytes, settings.vector_bits):
            read()  # a bad one raises here, and not later, where it would only leave the program unfused
        if tensor_layout() is None:
            return "this PyTorch lays out its tensors in a way that thunder-cpu does not know: upgrade thunder-cpu"
        return platforms.why_unsupported()

    def can_fuse(self, line: BoundSymbol) -> bool | Decline:
        from thunder_cpu.claims import can_fuse

        return can_fuse(line)

    def fuses_shape_only(self) -> bool:
        return True

    def region_key(self, region: Region) -> Hashable:
        from thunder_loops import structure_of

        return structure_of(region)

    def target(self) -> str:
        from thunder_cpu.llvm.linking import spec_for

        return repr(spec_for("").options)

    def lower(self, region: Region) -> FusionSpec | Decline:
        from thunder_cpu.claims import is_worth_compiling, needs_too_much_memory
        from thunder_cpu.lowering import lower, plan_for
        from thunder_loops import Unsupported

        if isinstance(verdict := is_worth_compiling(region), Decline):
            return verdict
        try:
            spec = lower(plan_for(region), len(region.inputs))
        except Unsupported as error:
            return Decline(str(error))
        # With no kernels, it is fused again without its matmuls. Its pieces then free their results as eager does.
        return FusionSpec(()) if needs_too_much_memory(region, spec.launch["temporary_bytes"]) else spec

    def build(self, kernel: KernelSpec) -> bytes:
        from thunder_cpu.llvm import linking

        return linking.build(kernel)

    def load(self, spec: FusionSpec, binaries: Sequence[bytes], region: Region) -> Callable[..., Any]:
        from thunder_cpu.fusion import in_pieces, load_fusion

        if not spec.kernels:
            return in_pieces(_WithoutMatmuls(), region)
        return load_fusion(self, _WithoutMatmuls(), spec, binaries, region)

    def timed(self, region: Region) -> TimedFusion | None:
        from thunder_cpu.timing import timed

        return timed(self, region)

    def without_pools(self) -> contextlib.AbstractContextManager[None]:
        from thunder_cpu.runtime.pool import pool

        return pool.bypassed()


class _WithoutMatmuls(CpuExecutor):
    """Fuses a region again whose matmuls are better left to PyTorch, for the sizes of a call or for their memory."""

    def can_fuse(self, line: BoundSymbol) -> bool | Decline:
        return Tag.MATMUL not in line.sym.tags and super().can_fuse(line)
