"""The `nvfuser` executor. It loads nvFuser only where there is a device to run it on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunder_core import BoundSymbol, Decline, FusionExecutor, Region, Tag, get_compile_option, tensors_among
from thunder_core.executors.base import Implementation
from thunder_core.pipeline.handover import Handover
from thunder_nvfuser import attention, claims
from thunder_nvfuser.boundary import close
from thunder_nvfuser.fusion import make_fusion
from thunder_nvfuser.library import why_unavailable
from thunder_nvfuser.options import execution_options, option
from thunder_nvfuser.translation import Translation

__all__ = ["nvfuser_executor"]


class NvFuserExecutor(FusionExecutor):
    """Compiles fusion regions on CUDA devices with nvFuser."""

    device_type = "cuda"

    def __init__(self) -> None:
        super().__init__("nvfuser", priority=300)
        self.register_implementation(attention.ATTENTION)

    def unavailable(self) -> str | None:
        return why_unavailable()

    def implementation(self, line: BoundSymbol) -> Implementation | None:
        is_attention = line.sym.id == attention.ATTENTION
        return attention.implementation_for(line) if is_attention else super().implementation(line)

    def can_fuse(self, line: BoundSymbol) -> bool | Decline:
        return claims.can_fuse(line, self.device_type)

    def fuses_shape_only(self) -> bool:
        return bool(option("nv_enable_shape_only_fusion"))

    def compile_region(self, region: Region) -> Callable[..., Any] | Decline:
        outside = {tensor.storage for tensor in tensors_among(region.inputs)}
        if any(tensor.storage not in outside for line in region.primitives for tensor in line.written):
            return Decline("its region writes to a tensor that it makes itself")
        if all(Tag.WRITE in line.tags or line.is_view for line in region.primitives):
            return Decline("its region only copies")
        lossy = get_compile_option("lossy_casts")
        trusting = get_compile_option("disable_inplace_copy_check")
        translation = Translation(region, lossy_casts=bool(lossy))
        options = execution_options()
        if any(line.sym.name in ("add", "sub") for line in translation.exact_lines):
            options["_disable_options"] = list(dict.fromkeys([*options["_disable_options"], "fma"]))
        return make_fusion(region, close(region, translation, bool(trusting)), options, Handover(self, region))


nvfuser_executor = NvFuserExecutor()
