"""Lowers a region to a spec: a module of Triton source for each launch, and the Python that launches them."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Mapping
from dataclasses import dataclass

from thunder_core import FusionSpec, KernelSpec, NumberProxy, Region
from thunder_loops import Buffer, Extent, Plan, plan_region
from thunder_loops.ir.extents import estimate, numel
from thunder_triton.codegen.attention_code import AttentionWriter
from thunder_triton.codegen.kernel_code import KernelWriter
from thunder_triton.codegen.launch_code import write_launch
from thunder_triton.codegen.module_code import Module, write_module
from thunder_triton.runtime import compiler
from thunder_triton.schedule.attention import AttentionKernel
from thunder_triton.schedule.grouping import group_into_launches
from thunder_triton.schedule.kernels import Kernel
from thunder_triton.schedule.schedules import MAX_REGISTERS, VECTOR_BYTES, WARP, Device, Schedule, target_for
from thunder_triton.schedule.scheduling import schedule_kernels
from thunder_triton.schedule.traffic import traffic_of

NARROW_LIMIT = 2**30  # of counts and addresses in 32 bits, with room for the lanes past the end of a block
MOST_GROWTH = 32
ALWAYS_SHORT = 1 << 14  # elements, for which no schedule takes much longer than a launch


@dataclass(frozen=True)
class Variant:
    """All that a region's code depends on besides the region."""

    device: Device
    schedule: Schedule
    lossy_casts: bool = False
    unaligned: frozenset[str] = frozenset()  # the addresses and sizes that have been seen not to be multiples of 16
    examples: Mapping[str, int] = dataclasses.field(default_factory=dict)  # sizes to schedule for, if not those traced

    def relaxed(self, aligned: Mapping[str, int], sizes: Mapping[str, int]) -> Variant:
        """A variant that also suits a call with these sizes, and these values for what was taken as aligned."""
        unaligned = self.unaligned | {name for name, value in aligned.items() if value % VECTOR_BYTES}
        return dataclasses.replace(self, unaligned=unaligned, examples=sizes)


def lower(region: Region, variant: Variant) -> FusionSpec:
    """Plan a region's loops, schedule its kernels, and write their source and their launches."""
    plan = plan_region(region, target=target_for(variant.schedule), examples=variant.examples)
    kernels = schedule_kernels(plan, variant.schedule, variant.lossy_casts)
    buffers = list(dict.fromkeys(access.buffer for kernel in kernels for access in kernel.reads + kernel.writes))
    iterations = (numel(loop.extents) for kernel in kernels for loop in kernel.loops)
    counts: list[Extent] = list(dict.fromkeys([*(buffer.size for buffer in buffers), *iterations]))
    is_wide = any(estimate(count) >= NARROW_LIMIT for count in counts)

    loaded = set[Buffer]().union(*(_writer(kernel, is_wide).loaded for kernel in kernels))
    unread = {buffer for buffer in buffers if buffer.is_temporary} - loaded
    for number, buffer in enumerate(buffer for buffer in buffers if buffer.is_temporary and buffer in loaded):
        buffer.name = f"t{number}"
    floats = {number.name for number in plan.signature.numbers.values() if number.is_float}
    groups = group_into_launches(kernels, variant.schedule)
    modules = [write_module([_writer(k, is_wide, unread) for k in group], floats, is_wide) for group in groups]

    unaligned = variant.unaligned | _unaligned_examples(region, plan)
    limits = [f"{count} >= {_limit(count, is_wide)}" for count in counts if not isinstance(count, int)]
    written = {access.buffer for kernel in kernels for access in kernel.writes}
    launch = write_launch(plan.signature, len(region.inputs), modules, written, unaligned, limits)
    launch["traffic"] = [[traffic_of(kernel, unread)._asdict() for kernel in group] for group in groups]
    return FusionSpec(tuple(_spec_of(module, floats, unaligned, variant) for module in modules), launch)


def _writer(kernel: Kernel, is_wide: bool, unread: Container[Buffer] = ()) -> KernelWriter | AttentionWriter:
    if isinstance(kernel, AttentionKernel):
        return AttentionWriter(kernel, is_wide)
    return KernelWriter(kernel, is_wide, unread)


def _limit(count: Extent, is_wide: bool) -> int:
    """The count from which a call needs another variant: a schedule is slow and inexact far beyond its own size."""
    limit = max(MOST_GROWTH * estimate(count), ALWAYS_SHORT)
    return limit if is_wide else min(limit, NARROW_LIMIT)


def _unaligned_examples(region: Region, plan: Plan) -> set[str]:
    examples = {f"a{n}": proxy.value for n, proxy in enumerate(region.inputs) if isinstance(proxy, NumberProxy)}
    integers = (number for number in plan.signature.numbers.values() if not number.is_float)
    return {number.name for number in integers if eval(number.expression, examples) % VECTOR_BYTES}


def _spec_of(module: Module, floats: set[str], unaligned: frozenset[str], variant: Variant) -> KernelSpec:
    types = [compiler.pointer_to(buffer.dtype) for buffer in module.buffers]
    types += ["fp64" if name in floats else "i64" for name in module.numbers]
    names = [*(buffer.name for buffer in module.buffers), *(n if n in module.sizes else None for n in module.numbers)]
    options = {
        "name": module.name,
        "types": types,
        "aligned": [position for position, name in enumerate(names) if name is not None and name not in unaligned],
        "warps": module.warps,
        "checks_indices": module.checks_indices,
        "registers": _register_limit(module, variant),
        "capability": variant.device.capability,
        "triton": compiler.version(),
    }
    return KernelSpec(module.source, options)


def _register_limit(module: Module, variant: Variant) -> int | None:
    """The registers that a thread may use, if the launch has few programs.

    With no limit the assembler may spill so that more programs fit at a time, which helps only if there are many.
    """
    if not module.grid.isdigit() or int(module.grid) > variant.schedule.programs_to_fill_device(module.warps) // 4:
        return None
    return min(variant.device.registers_per_multiprocessor // (module.warps * WARP), MAX_REGISTERS)
