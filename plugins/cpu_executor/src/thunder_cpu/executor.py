"""The `cpu` executor. It loads LLVM when it is first asked about a line."""

from __future__ import annotations

import importlib.util
import platform
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from thunder_core import BoundSymbol, Decline, FusionExecutor, Region


class CpuExecutor(FusionExecutor):
    device_type = "cpu"

    def __init__(self) -> None:
        super().__init__("cpu", priority=200)
        self._fusions: weakref.WeakValueDictionary[Hashable, Callable[..., Any]] = weakref.WeakValueDictionary()

    def unavailable(self) -> str | None:
        if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
            return f"it generates code for Linux on x86-64 and Arm64, not for {sys.platform} on {platform.machine()}"
        if importlib.util.find_spec("llvmlite") is None:
            return "llvmlite is missing: pip install llvmlite"
        from thunder_cpu.torch_private import tensor_layout

        if tensor_layout() is None:
            return "this PyTorch lays out its tensors in a way that thunder-cpu does not know: upgrade thunder-cpu"
        return None

    def can_fuse(self, line: BoundSymbol) -> bool | Decline:
        from thunder_cpu.claims import can_fuse

        return can_fuse(line)

    def fuses_shape_only(self) -> bool:
        return True

    def compile_region(self, region: Region) -> Callable[..., Any] | Decline:
        from thunder_cpu.claims import is_worth_compiling
        from thunder_cpu.fusion import compile_fusion
        from thunder_loops import Unsupported, structure_of

        if not (verdict := is_worth_compiling(region)):
            assert isinstance(verdict, Decline)
            return verdict
        structure = structure_of(region)  # the layers of a model share their kernels
        if (fusion := self._fusions.get(structure)) is None:
            try:
                fusion = self._fusions[structure] = compile_fusion(region)
            except Unsupported as error:
                return Decline(str(error))
        return fusion
