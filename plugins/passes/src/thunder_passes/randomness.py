"""Turns draws of random numbers into a pure function of a seed, which fusers can take and backward can repeat."""

from __future__ import annotations

import math
from typing import Any

import torch

from thunder_core import BoundSymbol, Compilation, FusionExecutor, Tag, TensorProxy, Trace, names_in, transform
from thunder_core.ir.sizes import example
from thunder_core.pipeline.claiming import can_fuse
from thunder_prims import clang, prims


def _uniform(shape: Any, low: Any, high: Any, *, device: torch.device, dtype: torch.dtype) -> TensorProxy:
    unit: TensorProxy = prims.uniform_philox(tuple(shape), prims.philox_seed(device))
    return unit if (low, high) == (0.0, 1.0) else clang.add(clang.mul(unit, high - low), low)


def _normal(shape: Any, *, device: torch.device, dtype: torch.dtype) -> TensorProxy:
    """Draw from the normal distribution, by the Box-Muller transform."""
    first, second = (_uniform(shape, 0.0, 1.0, device=device, dtype=dtype) for _ in range(2))
    radius = clang.sqrt(clang.mul(clang.log(clang.sub(1.0, first)), -2.0))
    return clang.mul(radius, clang.cos(clang.mul(second, 2 * math.pi)))


_COUNTER_BASED: dict[Any, Any] = {prims.uniform: _uniform, prims.randn: _normal}


@transform(stage="functionalize", after=["functionalize"])
def seed_random_numbers(trace: Trace, compilation: Compilation) -> Trace:
    """Compute random numbers from a seed, where a fusion reads them or a checkpoint repeats them."""
    body = trace.body
    if trace.is_imperative or not any(Tag.RANDOM in line.tags for line in body):
        return trace
    fusers = [executor for executor in compilation.executors if isinstance(executor, FusionExecutor)]

    # Numbers that no fusion reads gain nothing, and may as well be eager's.
    leaves = [leaf for line in body for leaf in line.leaves()]
    fused_reads: set[str] = set()
    for leaf in reversed(leaves):
        if Tag.POINTWISE in leaf.tags or (Tag.SHAPE in leaf.tags and not fused_reads.isdisjoint(names_in(leaf.output))):
            fused_reads |= names_in(leaf.flat_proxy_args)

    def seeded(line: BoundSymbol) -> list[BoundSymbol]:
        if Tag.RANDOM not in line.tags:
            return [line]
        if line.subsymbols:
            parts = [new for part in line.subsymbols for new in seeded(part)]
            return [line] if parts == list(line.subsymbols) else parts
        if line.sym not in _COUNTER_BASED or line.output.dtype is not torch.float32 or example(line.output.numel()) < 2:
            return [line]
        lines = trace.rewrite(line, _COUNTER_BASED[line.sym])
        draw = next(new for new in lines if new.sym is prims.uniform_philox)
        taker = next((fuser for fuser in fusers if can_fuse(fuser, line) or can_fuse(fuser, draw)), None)
        is_recomputed = any(not isinstance(mark, str) for mark in line.marks)  # a checkpoint's mark is no tag
        gains = taker is not None and not can_fuse(taker, line) and line.output.name in fused_reads
        return lines if is_recomputed or gains else [line]

    # A check must see the numbers that it saw while tracing, which were eager's.
    start = max((index + 1 for index, line in enumerate(body) if Tag.CHECK in line.tags), default=0)
    lines = body[:start] + [new for line in body[start:] for new in seeded(line)]
    return trace if lines == body else trace.with_body(lines)
