"""Gives matmuls the loops around them: those that make the right operand, and those that share the result's rows."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from thunder_loops.ir.axes import coalesced, common_prefix, reordered, split_to
from thunder_loops.ir.extents import Extent, estimate, exact_quotient, numel
from thunder_loops.ir.loops import Access, Buffer, Loop, Matmul, Step
from thunder_loops.scheduling.clustering import cluster, conflicts
from thunder_loops.scheduling.nests import MAX_LOOPS, address_gives_index, independent_depth, with_kept_axes_outside
from thunder_loops.target import Target


@dataclass(frozen=True, eq=False)
class MatmulNest:
    """Matmuls and loops that all have `rows` as their outer axes, and depend on each other only at equal indices there.

    Those axes end with the matmuls' rows, as in attention, or with their columns, where the loops are an epilogue.
    No step reduces over them.
    """

    rows: tuple[Extent, ...]
    steps: tuple[Loop | Matmul, ...]

    @cached_property
    def matmuls(self) -> list[Matmul]:
        return [step for step in self.steps if isinstance(step, Matmul)]

    @property
    def shares_columns(self) -> bool:
        """Whether the last of `rows` is the matmuls' columns."""
        return len(self.matmuls[0].extents) == len(self.rows) + 1

    @cached_property
    def reads(self) -> tuple[Access, ...]:
        return tuple(access for step in self.steps for access in step.reads)

    @cached_property
    def writes(self) -> tuple[Access, ...]:
        return tuple(access for step in self.steps for access in step.writes)


def with_prologues(steps: Sequence[Step], target: Target) -> list[Step]:
    """Move into each matmul the loops that compute a large right operand for it alone."""
    readers = collections.Counter(buffer for step in steps for buffer in {access.buffer for access in step.reads})
    writers: dict[Buffer, list[Step]] = collections.defaultdict(list)
    for step in steps:
        for buffer in {access.buffer for access in step.writes}:
            writers[buffer].append(step)
    # A loop that moves later must not pass a write to what it reads.
    overwritten = {buffer.storage for buffer in writers if buffer.is_input}
    replaced: dict[Step, Matmul | None] = {}
    for matmul in (step for step in steps if isinstance(step, Matmul)):
        buffer = matmul.right.buffer
        is_large = target.prologue_elements is not None and estimate(buffer.size) > target.prologue_elements
        if not is_large or not buffer.is_temporary or readers[buffer] > 1 or matmul.left.buffer is buffer:
            continue
        if any(access.buffer.storage in overwritten for step in writers[buffer] for access in step.reads):
            continue
        prologue = [_by_columns(step, matmul) for step in writers[buffer]]
        if None not in prologue:
            replaced |= dict.fromkeys(writers[buffer])
            replaced[matmul] = dataclasses.replace(matmul, prologue=tuple(filter(None, prologue)))
    return list(filter(None, (replaced.get(step, step) for step in steps)))


def _by_columns(step: Step, matmul: Matmul) -> Loop | None:
    """A loop that writes the right operand, with the columns as its first axis. `None` if it has no such axis."""
    columns, depth = matmul.extents[-2:]
    *batch_strides, _, column_stride, depth_stride = matmul.right.strides
    is_one_matrix = len(matmul.taps) == 1 and not any(batch_strides) and matmul.right.buffer.size == columns * depth
    if not isinstance(step, Loop) or not is_one_matrix or matmul.right.offset != 0:
        return None
    if step.may_raise or any(store.combine or store.access.buffer is not matmul.right.buffer for store in step.stores):
        return None
    if (column_stride, depth_stride) == (depth, 1) and common_prefix([columns], step.extents) == (columns,):
        if len(step.extents) > 1 and exact_quotient(step.extents[0], columns) is None:
            return None
        loop = split_to(step, (columns,))
    elif (column_stride, depth_stride) == (1, columns) and (runs := exact_quotient(step.extents[-1], columns)):
        loop = split_to(step, (*step.extents[:-1], *([runs] if runs != 1 else []), columns))
        loop = reordered(loop, [len(loop.extents) - 1, *range(len(loop.extents) - 1)])
    else:
        return None
    is_by_columns = all(a.strides[0] == column_stride and address_gives_index(a, loop.extents, 0) for a in loop.writes)
    starts_at_its_column = column_stride != 1 or all(exact_quotient(a.offset, columns) is not None for a in loop.writes)
    return loop if is_by_columns and starts_at_its_column else None


def nest_around_matmuls(steps: Sequence[Step], target: Target) -> list[Step | MatmulNest]:
    """Put each matmul that the target tiles into a nest, with the steps that can share its tiles."""
    items: list[Any] = []
    for step in steps:
        if isinstance(step, Matmul) and target.tiles(joined := step.with_axes_joined()):
            items.append(MatmulNest(joined.extents[:-1], (joined,)))
        else:
            items.append(step)
    if not any(isinstance(item, MatmulNest) for item in items):
        return items
    return cluster(items, functools.partial(_joined, target))


def _joined(target: Target, first: Any, second: Any) -> MatmulNest | None:
    kinds = {type(first), type(second)}
    if MatmulNest not in kinds or not kinds <= {MatmulNest, Loop}:
        return None
    for early in _as_nests(first, second, target):
        for late in _as_nests(second, first, target):
            nest = _shared(early, late)
            if nest is not None and len(nest.steps) <= MAX_LOOPS and (nest.shares_columns or target.by_rows(nest)):
                return nest
    return None


def _as_nests(item: MatmulNest | Loop, other: MatmulNest | Loop, target: Target) -> Iterator[MatmulNest]:
    """A nest itself, or a loop with its axes in each order that might suit the other."""
    if isinstance(item, MatmulNest):
        yield item
        return
    loop = with_kept_axes_outside(item, target, walks_columns=False)
    yield MatmulNest(loop.extents, (loop,))
    for _, access in conflicts(other, loop):
        order = sorted(range(len(loop.extents)), key=lambda axis: -abs(estimate(access.strides[axis])))
        if order != sorted(order) and order[-1] == len(order) - 1:
            turned = coalesced(reordered(loop, order))
            yield MatmulNest(turned.extents, (turned,))


def _shared(first: MatmulNest, second: MatmulNest) -> MatmulNest | None:
    """The two as one nest, on as many axes as they can share. That must be all of their matmuls' rows."""
    matmuls = first.matmuls + second.matmuls
    rows = common_prefix(first.rows, second.rows)
    for depth in range(len(rows), 0, -1):
        count = numel(rows[:depth])
        by_rows = all(count == numel(matmul.extents[:-2]) for matmul in matmuls)
        by_columns = all(count == numel(m.extents[:-1]) and rows[depth - 1] == m.extents[-2] for m in matmuls)
        if not by_rows and not by_columns:
            continue
        early, late = ([split_to(step, rows[:depth]) for step in nest.steps] for nest in (first, second))  # type: ignore[type-var]
        pairs = [(a, x, b, y) for a in early for b in late for x, y in conflicts(a, b)]
        # A tap reads other rows than its own, and a prologue has other axes.
        if not pairs or any(_is_shifted(a, x) or _is_shifted(b, y) for a, x, b, y in pairs):
            return None
        reduces = any(0 in access.strides[:depth] for step in early + late for access in step.writes)
        if not reduces and independent_depth(depth, pairs) == depth:
            return MatmulNest(rows[:depth], (*early, *late))
    return None


def _is_shifted(step: Step, access: Access) -> bool:
    if not isinstance(step, Matmul) or access is step.result:
        return False
    return len(step.taps) > 1 or access is not step.left
