"""Prefetches and non-temporal stores, for nests that are too large for the cache."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from thunder_cpu.codegen.phases import differs_between_tasks
from thunder_cpu.codegen.vectorizing import VectorLoop
from thunder_cpu.llvm.memory import CACHE_LINE
from thunder_cpu.target import iteration_cost
from thunder_loops import Access, Buffer, Extent
from thunder_loops.ir.extents import contiguous_strides, exact_quotient, numel

BYTES_AHEAD = 8 << 10


def with_stores_past_cache(schedule: VectorLoop, outputs: Collection[Buffer]) -> VectorLoop:
    """Make the stores to `outputs` non-temporal where they fill whole cache lines.

    An ordinary store first reads its cache line, which is a third of the traffic of `y = f(x)`.
    """
    axis = schedule.vector_axis

    def fills_cache_lines(access: Access) -> bool:
        if axis != len(access.strides) - 1 or access.strides[-1] != 1:
            return False
        steps = (schedule.lanes, access.offset, *access.strides[:-1])  # PyTorch aligns each tensor that it allocates
        return all(exact_quotient(step * access.buffer.dtype.itemsize, CACHE_LINE) is not None for step in steps)

    stores = (store.access for store in schedule.loop.stores if not store.combine and store.access.buffer in outputs)
    return dataclasses.replace(schedule, past_cache=tuple(filter(fills_cache_lines, stores)))


def with_prefetches(schedules: Sequence[VectorLoop]) -> list[VectorLoop]:
    """Let the loops that compute on cached rows fetch what the others will need next."""
    schedules = list(schedules)
    streams: dict[Buffer, tuple[int, Access]] = {}  # each with the first loop that touches it
    for number, schedule in enumerate(schedules):
        loop = schedule.loop
        for access in loop.reads + loop.writes:
            is_dense = not access.gathered and access.strides == contiguous_strides(loop.extents)
            is_fetched = not access.buffer.is_temporary and access not in schedule.past_cache
            if is_dense and is_fetched and differs_between_tasks(access):
                streams.setdefault(access.buffer, (number, access))
    for first, access in streams.values():
        size = numel(schedules[first].loop.extents)
        helpers = [number for number, other in enumerate(schedules) if number != first and _walks(other, size)]
        if helpers:
            number = max(helpers, key=lambda n: iteration_cost(schedules[n].loop) / (1 + len(schedules[n].prefetches)))
            helper = schedules[number]
            ahead = Access(
                access.buffer, contiguous_strides(helper.loop.extents), access.offset + size * (number > first)
            )
            schedules[number] = dataclasses.replace(helper, prefetches=(*helper.prefetches, ahead))
    return schedules


def with_weights_ahead(schedule: VectorLoop) -> VectorLoop:
    """Let a loop that widens 8-bit weights fetch those of the next tasks.

    It has one stream, and so many instructions for a cache line that the processor looks too few lines ahead.
    """
    loop = schedule.loop
    dense = (a for a in loop.reads if a.buffer.is_input and a.strides == contiguous_strides(loop.extents))
    streams = [a for a in dense if a.buffer.dtype.itemsize == 1 and not a.gathered and differs_between_tasks(a)]
    if schedule.vector_axis != len(loop.extents) - 1:
        return schedule
    ahead = (access._replace(offset=access.offset + BYTES_AHEAD) for access in streams)
    return dataclasses.replace(schedule, prefetches=(*schedule.prefetches, *ahead))


def _walks(schedule: VectorLoop, size: Extent) -> bool:
    return numel(schedule.loop.extents) == size and schedule.vector_axis == len(schedule.loop.extents) - 1
