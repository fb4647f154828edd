"""The `triton` executor. It loads its code generator when it is first asked about a CUDA tensor."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from thunder_core import (
    BoundSymbol,
    Decline,
    FusionSpec,
    KernelExecutor,
    KernelSpec,
    Region,
    get_compile_option,
    tensors_among,
)
from thunder_triton.library import why_unavailable

if TYPE_CHECKING:
    from thunder_triton.lowering import Variant

AUTOTUNE = "whether Triton's fusions time a few schedules on their first call"


class TritonExecutor(KernelExecutor):
    """Compiles fusion regions on CUDA devices to Triton kernels."""

    device_type = "cuda"

    def __init__(self) -> None:
        super().__init__("triton", priority=250)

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

    def region_key(self, region: Region) -> Hashable:
        """Regions share a fusion only within one compilation, because a fusion's slow path uses that one's options."""
        from thunder_loops import structure_of

        return structure_of(region), region.device, region.compilation

    def lower(self, region: Region) -> FusionSpec | Decline:
        from thunder_loops import Unsupported
        from thunder_triton.claims import why_not_worth_compiling
        from thunder_triton.lowering import lower
        from thunder_triton.tuning import stored_schedule

        if problem := why_not_worth_compiling(region):
            return Decline(problem)
        try:
            spec = lower(region, variant := _default_variant(region))
        except Unsupported as error:
            return Decline(str(error))
        tunes = get_compile_option("autotune")
        schedule = stored_schedule(spec, variant) if tunes else variant.schedule
        if schedule is not None and schedule != variant.schedule:
            spec = lower(region, dataclasses.replace(variant, schedule=schedule))
        return FusionSpec(spec.kernels, {**spec.launch, "schedule": schedule and dataclasses.asdict(schedule)})

    def build(self, kernel: KernelSpec) -> bytes:
        from thunder_triton.runtime import compiler

        return compiler.build(kernel).to_bytes()

    def load(self, spec: FusionSpec, binaries: Sequence[bytes], region: Region) -> Callable[..., Any]:
        from thunder_triton.fusion import Loader
        from thunder_triton.schedule.schedules import Schedule
        from thunder_triton.tuning import tuning

        loader = Loader(self, region)
        variant = _default_variant(region)
        if (schedule := spec.launch["schedule"]) is None:
            return tuning(loader, loader.load(spec, binaries, variant), variant)
        return loader.load(spec, binaries, dataclasses.replace(variant, schedule=Schedule(**schedule)))


def _default_variant(region: Region) -> Variant:
    from thunder_triton.lowering import Variant
    from thunder_triton.schedule import schedules

    device = schedules.device_of(region.device)
    lossy = get_compile_option("lossy_casts")
    return Variant(device, schedules.default_schedule(device), bool(lossy))


triton_executor = TritonExecutor()
