"""Builds a region's kernel once more, with a clock between its parts, for a profile."""

from __future__ import annotations

from typing import Any

import torch

from thunder_core import KernelExecutor, Region
from thunder_core.executors.base import TimedFusion, TimedPart
from thunder_cpu.codegen.kernel_code import CLOCKS
from thunder_cpu.lowering import lower, plan_for
from thunder_loops import Matmul, MatmulNest, Nest
from thunder_loops.ir.extents import estimate, numel
from thunder_loops.planning import Part


def timed(executor: KernelExecutor, region: Region) -> TimedFusion:
    """A function like the region's fusion, which also says what each part has taken."""
    plan = plan_for(region)
    fusion: Any = executor.compile_spec(lower(plan, len(region.inputs), is_timed=True), region)
    clocks = torch.zeros(len(plan.parts) + 1, 2, dtype=torch.int64)
    fusion.__globals__[CLOCKS] = clocks.data_ptr()
    origins = plan.origins()

    def run(*arguments: Any) -> tuple[Any, list[TimedPart]]:
        clocks.zero_()
        results = fusion(*arguments)
        seconds = ((clocks[:, 0] * 10**9 + clocks[:, 1]).diff() / 1e9).tolist()
        if not clocks.any():  # a variant has run in its place
            return results, []
        parts = zip(plan.parts, seconds, origins)
        return results, [TimedPart(positions, time, _bytes(part), _flops(part)) for part, time, positions in parts]

    return run


def _steps(part: Part) -> list[Any]:
    return list(part.loops if isinstance(part, Nest) else part.steps if isinstance(part, MatmulNest) else [part])


def _flops(part: Part) -> int:
    return sum(2 * estimate(numel(step.extents)) * len(step.taps) for step in _steps(part) if isinstance(step, Matmul))


def _bytes(part: Part) -> int:
    """What a part reads and writes, less what it passes from one of its steps to another."""
    passed = {access.buffer for access in part.reads} & {access.buffer for access in part.writes}
    touched: dict[Any, int] = {}
    for step in _steps(part):
        prologue = step.prologue if isinstance(step, Matmul) else ()
        for each in (step, *prologue):
            for access in each.accesses:
                buffer = access.buffer
                if (buffer.is_temporary and buffer in passed) or (prologue and buffer is step.right.buffer):
                    continue
                walked = numel(n for n, stride in zip(each.extents, access.strides) if stride != 0 or access.gathered)
                count = min(touched.get(buffer, 0) + estimate(walked), estimate(buffer.size))
                touched[buffer] = count
    return sum(count * buffer.dtype.itemsize for buffer, count in touched.items())
