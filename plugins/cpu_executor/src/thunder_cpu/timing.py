"""Builds a region's kernel once more, with a clock between its parts, for a profile."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from thunder_core import FusionSpec, KernelExecutor, Region
from thunder_core.executors.base import TimedFusion, TimedPart
from thunder_cpu.claims import needs_too_much_memory
from thunder_cpu.codegen.kernel_code import CLOCKS
from thunder_cpu.lowering import lower, plan_for
from thunder_loops import Extent, Matmul, MatmulNest, Nest, Plan
from thunder_loops.ir.extents import numel, value_of
from thunder_loops.planning import Part

_Evaluate = Callable[[Extent], int]


def timed(executor: KernelExecutor, region: Region) -> TimedFusion | None:
    """A function like the region's fusion, which also says what each part has taken."""
    plan = plan_for(region)
    spec = lower(plan, len(region.inputs), is_timed=True)
    if needs_too_much_memory(region, spec.launch["temporary_bytes"]):
        return None  # it runs in pieces, which a profile sees one by one
    return _Timed(executor, region, plan, spec)


class _Timed:
    """A plan's kernel with clocks. Where other sizes need other tiles, that kernel gets clocks too."""

    def __init__(self, executor: KernelExecutor, region: Region, plan: Plan, spec: FusionSpec) -> None:
        self._executor = executor
        self._region = region
        self._plan = plan
        self._origins = plan.origins()
        self._temporary_bytes = spec.launch["temporary_bytes"]
        self._clocks = torch.zeros(len(plan.parts) + 1, 2, dtype=torch.int64, device="cpu")
        self._fusion: Any = executor.compile_spec(spec, region)
        scope = self._fusion.__globals__
        scope[CLOCKS] = self._clocks.data_ptr()
        scope["recover"].retuned = self._run_retuned
        parameters = ", ".join(f"a{position}" for position in range(len(region.inputs)))
        numbers = ", ".join(f"{each.name!r}: {each.expression}" for each in plan.signature.numbers.values())
        self._numbers = eval(f"lambda {parameters}: {{{numbers}}}", scope)
        self._retuned: dict[Hashable, _Timed] = {}
        self._parts_of_variant: Iterator[TimedPart] | None = None
        self._work: dict[Hashable, list[tuple[int, int]]] = {}  # the bytes and flops of each part, by the sizes

    def __call__(self, *arguments: Any) -> tuple[Any, Iterator[TimedPart]]:
        self._parts_of_variant = None
        results = self._fusion(*arguments)
        return results, self._parts_of_variant or self._parts(self._numbers(*arguments))

    def _run_retuned(self, reasons: Hashable, numbers: Sequence[Any], *arguments: Any) -> Any:
        if reasons not in self._retuned:
            plan = plan_for(self._region, examples={f"n{position}": n for position, n in enumerate(numbers)})
            spec = lower(plan, len(arguments), is_retuned=True, is_timed=True)
            self._retuned[reasons] = _Timed(self._executor, self._region, plan, spec)
        results, self._parts_of_variant = self._retuned[reasons](*arguments)
        return results

    def _parts(self, numbers: dict[str, Any]) -> Iterator[TimedPart]:
        times = [whole * 10**9 + nanoseconds for whole, nanoseconds in self._clocks.tolist()]
        self._clocks.zero_()
        if not all(times):  # code for other strides has run in its place
            return
        key = tuple(value for value in numbers.values() if isinstance(value, int))
        if key not in self._work:
            evaluate = functools.partial(value_of, values=numbers)
            self._work[key] = [(_bytes(part, evaluate), _flops(part, evaluate)) for part in self._plan.parts]
        for positions, (start, end), work in zip(self._origins, itertools.pairwise(times), self._work[key]):
            yield TimedPart(positions, (end - start) / 1e9, *work, self._temporary_bytes)


def _steps(part: Part) -> list[Any]:
    return list(part.loops if isinstance(part, Nest) else part.steps if isinstance(part, MatmulNest) else [part])


def _flops(part: Part, evaluate: _Evaluate) -> int:
    return sum(2 * evaluate(numel(step.extents)) * len(step.taps) for step in _steps(part) if isinstance(step, Matmul))


def _bytes(part: Part, evaluate: _Evaluate) -> int:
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
                count = min(touched.get(buffer, 0) + evaluate(walked), evaluate(buffer.size))
                touched[buffer] = count
    return sum(count * buffer.dtype.itemsize for buffer, count in touched.items())
