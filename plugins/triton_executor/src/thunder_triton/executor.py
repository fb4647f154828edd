"""The `triton` executor. It loads its code generator when it is first asked about a CUDA tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from thunder_core import BoundSymbol, Decline, FusionExecutor, Region, get_compile_option
from thunder_core.handover import Handover
from thunder_core.symbol import tensors_among
from thunder_triton.library import why_unavailable


class TritonExecutor(FusionExecutor):
    device_type = "cuda"

    def __init__(self) -> None:
        super().__init__("triton", priority=250)
        self._kernels: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def unavailable(self) -> str | None:
        return why_unavailable()

    def can_fuse(self, line: BoundSymbol) -> bool | Decline:
        for tensor in tensors_among((*line.flat_proxy_args, *line.flat_proxy_outs)):
            if tensor.device.type != self.device_type:
                return Decline(f"it runs on CUDA devices, and {tensor.name} is on {tensor.device}")
        from thunder_triton.claims import can_fuse

        return can_fuse(line)

    def fuses_shape_only(self) -> bool:
        return True

    def compile_region(self, region: Region) -> Callable[..., Any] | Decline:
        from thunder_loops import Unsupported, structure_of
        from thunder_triton.claims import why_not_worth_compiling
        from thunder_triton.fusion import Kernels, make_fusion
        from thunder_triton.module_code import write_code

        if problem := why_not_worth_compiling(region):
            return Decline(problem)
        lossy = get_compile_option("lossy_casts", "whether a narrowing cast between two wider ones may be dropped")
        key = structure_of(region), region.device, bool(lossy)  # the layers of a model share their kernels
        if (kernels := self._kernels.get(key)) is None:
            try:
                code = write_code(region, bool(lossy))
            except Unsupported as error:
                return Decline(str(error))
            kernels = self._kernels[key] = Kernels(code, region.device)
        return make_fusion(region.name, kernels, Handover(self, region))


triton_executor = TritonExecutor()
