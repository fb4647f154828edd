"""Rewrites for tensors whose last dimension is too short to fill a vector, such as points, boxes and pixels."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from thunder_loops.ir.axes import coalesced, in_memory_order, reordered, split_to, unrolled
from thunder_loops.ir.extents import Extent, contiguous_strides, estimate, exact_quotient, numel
from thunder_loops.ir.loops import POSITIONS, Access, Buffer, Loop, copy_loop

SHORT_AXIS = 4
MAX_COPIES = 9
MAX_UNROLLED_INSTRUCTIONS = 600
MIN_REUSE = 8
SHORT_RUN = 32
MIN_JOINING_REUSE = 64


def without_short_axes(loop: Loop) -> list[Loop]:
    """Rewrite a loop so that its innermost axis is long enough for vectors."""
    return [without_short_inner_axes(part) for part in with_long_inner_axis(loop)]


def with_long_inner_axis(loop: Loop) -> list[Loop]:
    """Join a short inner axis with the one outside it, if only small operands stand in the way.

    Those that are read are spread over both axes beforehand, and those that are reduced into are folded afterwards.
    """
    if len(loop.extents) < 2 or not isinstance(short := loop.extents[-1], int) or short >= SHORT_RUN:
        return [loop]
    if short in (16, 24):  # a few channels, which fill their vectors well enough
        return [loop]
    if all(access.strides[-2] == 0 for access in _in_the_way(loop)):
        repeats = next((n for n in (32, 16, 8) if exact_quotient(loop.extents[-2], n) not in (None, 1)), None)
        if repeats is not None:
            outer = exact_quotient(loop.extents[-2], repeats)
            assert outer is not None
            return _with_inner_axes_joined(split_to(loop, (*loop.extents[:-2], outer, repeats))) or [loop]
    return _with_inner_axes_joined(loop) or [loop]


def _in_the_way(loop: Loop) -> list[Access]:
    return [access for access in loop.accesses if access.strides[-2] != access.strides[-1] * loop.extents[-1]]


def _with_inner_axes_joined(loop: Loop) -> list[Loop] | None:
    spread: dict[Access, Access] = {}
    before: list[Loop] = []
    after: list[Loop] = []
    combines = {store.access: store.combine for store in loop.stores}
    for access in _in_the_way(loop):
        shape = (*_used_extents(loop, access)[:-2], *loop.extents[-2:])
        if (
            access.gathered
            or access.buffer is POSITIONS
            or estimate(numel(shape)) * MIN_JOINING_REUSE > loop.iterations
        ):
            return None
        spread[access] = _temporary(access, shape)
        if access in combines:
            after.append(in_memory_order(copy_loop(shape, spread[access], access, combines[access])))
        else:
            before.append(in_memory_order(copy_loop(shape, access, spread[access])))
    return [*before, coalesced(loop.readdressed(loop.extents, lambda access: spread.get(access, access))), *after]


def _used_extents(loop: Loop, access: Access) -> tuple[Extent, ...]:
    return tuple(1 if stride == 0 else extent for extent, stride in zip(loop.extents, access.strides))


def _temporary(like: Access, shape: tuple[Extent, ...]) -> Access:
    strides = tuple(0 if extent == 1 else stride for extent, stride in zip(shape, contiguous_strides(shape)))
    return Access(Buffer("temporary", like.buffer.dtype, numel(shape)), strides)


def without_short_inner_axes(loop: Loop) -> Loop:
    """Unroll short inner axes, so that vectors run along a long one and the copies share their common work."""
    count = 0
    copies = 1
    for axis in reversed(range(1, len(loop.extents))):
        extent = loop.extents[axis]
        if not isinstance(extent, int) or extent > SHORT_AXIS or any(a.strides[axis] == 0 for a in loop.writes):
            break
        if copies * extent > MAX_COPIES or copies * extent * len(loop.instructions) > MAX_UNROLLED_INSTRUCTIONS:
            break
        count += 1
        copies *= extent
    if count == 0 or estimate(loop.extents[-1 - count]) <= SHORT_AXIS:
        return loop
    return in_memory_order(unrolled(loop, count))


def _reuse(loop: Loop, access: Access) -> int:
    return math.prod(estimate(extent) for extent, stride in zip(loop.extents, access.strides) if stride == 0)


def _with_short_sum_outside(loop: Loop) -> Loop:
    """Move a short reduced axis outside the axis of the results, so that no sum crosses a vector's lanes."""
    if len(loop.extents) < 2 or estimate(loop.extents[-1]) > 2 * SHORT_RUN or estimate(loop.extents[-2]) < 16:
        return loop
    if any(access.strides[-2:] != (1, 0) for access in loop.writes):
        return loop
    if any(a.gathered or (a.strides[-2] not in (0, 1) and _reuse(loop, a) < MIN_REUSE) for a in loop.reads):
        return loop
    return reordered(loop, [*range(len(loop.extents) - 2), len(loop.extents) - 1, len(loop.extents) - 2])


def with_packed_loads(loop: Loop) -> Iterator[Loop]:
    """Copy strided elements that the loop reads many times to where they are neighbours, and then run the loop."""
    loop = _with_short_sum_outside(loop)
    packed: dict[Access, Access] = {}
    for access in loop.reads:
        if not loop.extents or access.gathered or access.strides[-1] in (0, 1, -1) or access.buffer is POSITIONS:
            continue
        if _reuse(loop, access) >= MIN_REUSE and estimate(loop.extents[-1]) > SHORT_AXIS:
            shape = _used_extents(loop, access)
            packed[access] = _temporary(access, shape)
            yield in_memory_order(copy_loop(shape, access, packed[access]))
    if packed:
        loop = dataclasses.replace(loop.readdressed(loop.extents, lambda a: packed.get(a, a)), stores=loop.stores)
    yield loop
