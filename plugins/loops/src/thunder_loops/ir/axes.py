"""Changes to a loop's axes that keep what it computes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from thunder_loops.ir.extents import Extent, estimate, exact_quotient
from thunder_loops.ir.loops import POSITIONS, Access, AnyStep, Body, Loop, Store

__all__ = ["coalesced", "in_memory_order", "reordered", "split_to", "unrolled"]


def reordered(loop: Loop, order: Sequence[int]) -> Loop:
    """Keep the axes in `order`. One that is left out is fixed at index 0."""
    if list(order) == list(range(len(loop.extents))):
        return loop
    extents = (loop.extents[axis] for axis in order)
    return loop.readdressed(extents, lambda a: a._replace(strides=tuple(a.strides[axis] for axis in order)))


def in_memory_order(loop: Loop) -> Loop:
    """Put the axes with large strides outside, and join those that every access walks as one."""
    by_weight = sorted((a for a in loop.accesses if a.buffer is not POSITIONS), key=loop.footprint, reverse=True)

    def belongs_outside(axis: int, other: int) -> bool | None:
        for access in by_weight:
            stride = abs(estimate(access.strides[axis]))
            other_stride = abs(estimate(access.strides[other]))
            if stride and other_stride and stride != other_stride:
                return stride > other_stride
        return None

    # Some pairs have no order, which rules out an ordinary sort.
    order: list[int] = []
    for axis in (axis for axis, extent in enumerate(loop.extents) if extent != 1):
        place = len(order)
        for position in reversed(range(len(order))):
            verdict = belongs_outside(axis, order[position])
            if verdict is False:
                break
            if verdict:
                place = position
        order.insert(place, axis)
    return coalesced(reordered(loop, order))


def coalesced(loop: Loop, first: int = 0) -> Loop:
    """Join neighbouring axes, from `first` on, where the outer one continues the inner one in every access."""
    extents = list(loop.extents)
    kept = list(range(len(extents)))
    for outer in range(first, len(extents) - 1):
        inner = outer + 1
        if all(a.strides[outer] == a.strides[inner] * loop.extents[inner] for a in loop.accesses):
            extents[inner] = extents[inner] * extents[outer]
            kept.remove(outer)
    if len(kept) == len(extents):
        return loop
    return reordered(Loop(tuple(extents), loop.instructions, loop.stores), kept)


def common_prefix(first: Sequence[Extent], second: Sequence[Extent]) -> tuple[Extent, ...]:
    """The longest list of outer axes that both lists of extents can be split into."""
    left = list(reversed(first))
    right = list(reversed(second))
    prefix: list[Extent] = []
    while left and right:
        a = left.pop()
        b = right.pop()
        if a == b:
            prefix.append(a)
        elif (rest := exact_quotient(a, b)) is not None:
            prefix.append(b)
            left.append(rest)
        elif (rest := exact_quotient(b, a)) is not None:
            prefix.append(a)
            right.append(rest)
        else:
            break
    return tuple(prefix)


def split_to(loop: AnyStep, prefix: Sequence[Extent]) -> AnyStep:
    """Split the outer axes so that the loop starts with `prefix`, which `common_prefix` has found."""
    if loop.extents[: len(prefix)] == tuple(prefix):
        return loop
    pending = list(prefix)
    parts: list[tuple[int, Extent, Extent]] = []  # the old axis, the new extent, and its step in the old axis
    for axis, rest in enumerate(loop.extents):
        while pending and rest != 1:
            extent = pending.pop(0)
            quotient = exact_quotient(rest, extent)
            assert quotient is not None
            rest = quotient
            parts.append((axis, extent, rest))
        if rest != 1:
            parts.append((axis, rest, 1))
    return loop.readdressed(
        (extent for _, extent, _ in parts),
        lambda a: a._replace(strides=tuple(a.strides[axis] * step for axis, _, step in parts)),
    )


def unrolled(loop: Loop, count: int) -> Loop:
    """Replace the `count` innermost axes, which no store reduces over, by copies of the body."""
    depth = len(loop.extents) - count
    body = Body()
    stores: list[Store] = []
    for indices in itertools.product(*(range(estimate(extent)) for extent in loop.extents[depth:])):

        def fix(access: Access, indices: tuple[int, ...] = indices) -> Access:
            shift = sum(stride * index for stride, index in zip(access.strides[depth:], indices))
            return access._replace(strides=access.strides[:depth], offset=access.offset + shift)

        stores += body.extend(loop.readdressed(loop.extents[:depth], fix))
    return body.loop(loop.extents[:depth], stores)
