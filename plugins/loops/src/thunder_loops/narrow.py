"""Rewrites for tensors whose last dimension is too short to fill a vector, such as points, boxes and pixels."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from thunder_loops.axes import in_memory_order, unrolled
from thunder_loops.extents import dense_strides, estimate, product
from thunder_loops.ir import POSITIONS, Access, Buffer, Loop, copy_loop

SHORT_AXIS = 4
MAX_COPIES = 9
MAX_UNROLLED_INSTRUCTIONS = 600
MIN_REUSE = 8


def without_short_inner_axes(loop: Loop) -> Loop:
    """Unroll them, so that vectors run along a long axis and the copies share their common work."""
    count, copies = 0, 1
    for axis in reversed(range(1, len(loop.extents))):
        extent = loop.extents[axis]
        if not isinstance(extent, int) or extent > SHORT_AXIS or any(a.strides[axis] == 0 for a in loop.writes):
            break
        if copies * extent > MAX_COPIES or copies * extent * len(loop.instructions) > MAX_UNROLLED_INSTRUCTIONS:
            break
        count, copies = count + 1, copies * extent
    if count == 0 or estimate(loop.extents[-1 - count]) <= SHORT_AXIS:
        return loop
    return in_memory_order(unrolled(loop, count))


def with_packed_loads(loop: Loop) -> Iterator[Loop]:
    """Copy strided elements that the loop reads many times to where they are neighbours, and then run the loop."""
    packed: dict[Access, Access] = {}
    for access in loop.reads:
        if not loop.extents or access.gathered or access.strides[-1] in (0, 1, -1) or access.buffer is POSITIONS:
            continue
        reuse = math.prod(estimate(extent) for extent, stride in zip(loop.extents, access.strides) if stride == 0)
        if reuse >= MIN_REUSE and estimate(loop.extents[-1]) > SHORT_AXIS:
            shape = tuple(1 if stride == 0 else extent for extent, stride in zip(loop.extents, access.strides))
            strides = tuple(0 if extent == 1 else stride for extent, stride in zip(shape, dense_strides(shape)))
            packed[access] = Access(Buffer("temporary", access.buffer.dtype, product(shape)), strides)
            yield in_memory_order(copy_loop(shape, access, packed[access]))
    if packed:
        loop = dataclasses.replace(loop.readdressed(loop.extents, lambda a: packed.get(a, a)), stores=loop.stores)
    yield loop
