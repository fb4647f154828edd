"""Groups loops that depend on each other only within a row, so that each row is read from memory once."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from thunder_loops.ir.axes import coalesced, common_prefix, reordered, split_to
from thunder_loops.ir.extents import Extent, estimate, exact_quotient, known_at_most, span
from thunder_loops.ir.loops import Access, Loop, Step
from thunder_loops.scheduling.clustering import TouchesMemory, cluster, conflicts
from thunder_loops.target import Target

__all__ = ["LoopGroup", "group_into_nests"]

MAX_LOOPS = 24


@dataclass(frozen=True, eq=False)
class LoopGroup:
    """Loops that all have `rows` as their outer axes."""

    rows: tuple[Extent, ...]
    loops: tuple[Loop, ...]

    @cached_property
    def reads(self) -> tuple[Access, ...]:
        """The accesses of all the loops' loads."""
        return tuple(access for loop in self.loops for access in loop.reads)

    @cached_property
    def writes(self) -> tuple[Access, ...]:
        """The accesses of all the loops' stores."""
        return tuple(access for loop in self.loops for access in loop.writes)


class Nest(LoopGroup):
    """Loops that depend on each other only within a row, and so can run back to back on a block of rows.

    A loop may reduce over the rows. Only later nests read its result.
    """


Other = TypeVar("Other", bound=TouchesMemory)


def group_into_nests(steps: Sequence[Loop | Other], target: Target) -> list[Nest | Other]:
    """Put each loop into a nest, with others where that saves reading memory again.

    Other steps only keep their order.
    """
    alone: list[Any] = []
    for step in steps:
        if isinstance(step, Loop):
            alone.append(_alone(with_kept_axes_outside(step, target, walks_columns=False)))
        else:
            alone.append(step)
    return cluster(alone, functools.partial(_joined, target))


def _alone(loop: Loop) -> Nest:
    return Nest(loop.extents, (loop,))


def with_kept_axes_outside(loop: Loop, target: Target, walks_columns: bool) -> Loop:
    """Move a reduction's kept axes outside, so that each result belongs to one row, unless that reads long columns."""
    results = [store.access for store in loop.stores if store.combine]
    reduced = [axis for axis in range(len(loop.extents)) if any(a.strides[axis] == 0 for a in results)]
    kept = [axis for axis in range(len(loop.extents)) if axis not in reduced]
    if not reduced or not kept:
        return loop
    turned = coalesced(reordered(loop, kept + reduced))
    rows = math.prod(estimate(loop.extents[axis]) for axis in kept)
    return turned if walks_columns or (rows >= target.enough_rows and _can_walk(loop, kept, target)) else loop


def _can_walk(loop: Loop, outer: Sequence[int], target: Target) -> bool:
    """Whether a loop in memory order is still kind to the cache with the `outer` axes moved outside the others."""
    inner = [axis for axis in range(len(loop.extents)) if axis not in outer]
    jumps = math.prod(estimate(loop.extents[axis]) for axis in inner if axis < max(outer))
    run = math.prod(estimate(loop.extents[axis]) for axis in inner if axis > max(outer))
    return jumps <= target.short_column or run >= target.long_run


def _joined(target: Target, first: Any, second: Any) -> Nest | None:
    if not (isinstance(first, Nest) and isinstance(second, Nest)) or len(first.loops + second.loops) > MAX_LOOPS:
        return None
    if target.max_loads is not None and len({a.buffer for a in first.reads + second.reads}) > 3 * target.max_loads // 2:
        return None
    best: Nest | None = None
    for early, late in _alignments(first, second, target):
        rows = common_prefix(early.rows, late.rows)
        rows = rows[: _shared_depth(rows, _split(early, rows), _split(late, rows))]
        if _count(rows) > (_count(best.rows) if best else 1):
            best = Nest(rows, _split(early, rows).loops + _split(late, rows).loops)
    if best is None or _count(best.rows) < min(target.enough_rows, _count(first.rows), _count(second.rows)):
        return None
    if target.reduces_whole_rows and any(_keeps_columns(loop, len(best.rows), target) for loop in best.loops):
        return None
    return best


def _keeps_columns(loop: Loop, depth: int, target: Target) -> bool:
    """Whether a large loop reduces within each of the `depth` outer axes' rows, but to more than one result."""
    results = (store.access.strides for store in loop.stores if store.combine)
    is_partial = any(0 not in strides[:depth] and any(stride != 0 for stride in strides[depth:]) for strides in results)
    return is_partial and _count(loop.extents[depth:]) > target.longest_cached_row


def _alignments(first: Nest, second: Nest, target: Target) -> Iterator[tuple[Nest, Nest]]:
    """The pairs of axis orders in which two nests might share rows. Only a lone loop can change its order."""

    def orders(nest: Nest) -> list[Nest]:
        (loop, *others) = nest.loops
        if others or not target.walks_columns:
            return [nest]
        turned = with_kept_axes_outside(loop, target, walks_columns=True)
        return [nest] if turned is loop else [nest, _alone(turned)]

    for early in orders(first):
        yield from ((early, late) for late in orders(second))
        yield from ((early, late) for late in _following(early, second, target))


def _following(first: Nest, second: Nest, target: Target) -> Iterator[Nest]:
    """A lone loop with its axes in the order that the data of the earlier nest suggests."""
    loop = second.loops[0]
    if len(second.loops) > 1 or any(store.combine for store in loop.stores):
        return
    if all(4 * other.iterations < loop.iterations for other in first.loops):
        return  # it would gain too little to give up its own order
    for access in dict.fromkeys(late for _, late in conflicts(first, second)):
        order = sorted(range(len(loop.extents)), key=lambda axis: -abs(estimate(access.strides[axis])))
        outer = [axis for axis in order if access.strides[axis] != 0]
        can_turn = bool(outer) and (target.walks_columns or _can_walk(loop, outer, target))
        if can_turn and (turned := reordered(loop, order)) is not loop:
            yield _alone(turned)


def _count(rows: Sequence[Extent]) -> int:
    return math.prod(estimate(extent) for extent in rows)


def _split(nest: Nest, rows: tuple[Extent, ...]) -> Nest:
    return Nest(rows, tuple(split_to(loop, rows) for loop in nest.loops))


def _shared_depth(rows: Sequence[Extent], first: Nest, second: Nest) -> int:
    """Count the outer axes along which two nests touch common memory only at equal indices."""
    loop_pairs = [(early, late) for early in first.loops for late in second.loops]
    pairs = [(early, a, late, b) for early, late in loop_pairs for a, b in conflicts(early, late)]
    if not pairs:  # then any depth is safe, and they gain as far as they walk the same large tensor together
        large = {a.buffer: a for early in first.loops for a in early.reads if 2 * early.footprint(a) > early.iterations}
        a, b = next(((large[b.buffer], b) for b in second.reads if b.buffer in large), (None, None))
        if a is None or b is None:
            return 0
        return next((axis for axis in range(len(rows)) if a.strides[axis] != b.strides[axis]), len(rows))
    return independent_depth(len(rows), pairs)


def independent_depth(most: int, pairs: Sequence[tuple[Step, Access, Step, Access]]) -> int:
    """Count the outer axes along which each pair of steps' accesses meets only at equal indices."""
    for axis in range(most):
        for early, a, late, b in pairs:
            is_same_walk = a.buffer is b.buffer and a.strides[axis] == b.strides[axis]
            if not (
                is_same_walk
                and address_gives_index(a, early.extents, axis)
                and address_gives_index(b, late.extents, axis)
            ):
                return axis
    return most


def address_gives_index(access: Access, extents: Sequence[Extent], axis: int) -> bool:
    """Whether the index along `axis` is `address // stride % extent`, so that the address alone tells it."""
    stride = access.strides[axis]
    if not known_at_most(1, stride):
        return False
    period = stride * extents[axis]
    others = [term for other, term in enumerate(zip(access.strides, extents)) if other != axis]
    minor = [term for term in (*others, *access.gathered) if exact_quotient(term[0], period) is None]
    if (bounds := span(minor, access.offset)) is None:
        return False
    low, high = bounds
    if isinstance(low, int) and isinstance(period, int):
        low, high = low % period, high - low // period * period
    elif exact_quotient(low, period) is not None:
        low, high = 0, high - low
    return known_at_most(0, low) and known_at_most(high + 1, stride)
