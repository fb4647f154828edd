"""Lets a kernel's temporaries share memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from thunder_cpu.codegen.phases import Phase
from thunder_loops import Buffer, Extent
from thunder_loops.ir.extents import estimate, known_at_most


def bytes_of(buffer: Buffer) -> Extent:
    """A buffer's size."""
    return buffer.size * buffer.dtype.itemsize


def share_memory(phases: Sequence[Phase]) -> list[list[Buffer]]:
    """Group the temporaries that are never needed at the same time. The first of a group is the largest."""
    lifetimes = _lifetimes(phases)
    sizes = {buffer: bytes_of(buffer) for buffer in lifetimes}
    fits = functools.cache(known_at_most)  # the layers of a model ask about the same few sizes
    groups: list[list[Buffer]] = []
    busy: list[int] = []  # for each group, a bit for each phase
    for buffer in sorted(lifetimes, key=lambda buffer: -estimate(sizes[buffer])):
        during = (1 << lifetimes[buffer].stop) - (1 << lifetimes[buffer].start)
        free = (at for at, group in enumerate(groups) if not busy[at] & during and fits(sizes[buffer], sizes[group[0]]))
        if (position := next(free, len(groups))) == len(groups):
            groups.append([])
            busy.append(0)
        groups[position].append(buffer)
        busy[position] |= during
    return groups


def _lifetimes(phases: Sequence[Phase]) -> dict[Buffer, range]:
    """The phases during which each temporary is needed, in order of first use."""
    lifetimes: dict[Buffer, range] = {}
    for number, phase in enumerate(phases):
        for buffer in (buffer for job in phase.jobs for buffer in job.buffers):
            if buffer.is_temporary and buffer not in phase.scratch:
                lifetimes[buffer] = range(lifetimes[buffer].start if buffer in lifetimes else number, number + 1)
    return lifetimes
