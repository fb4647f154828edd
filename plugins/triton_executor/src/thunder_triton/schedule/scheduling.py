"""From loop nests to kernels: which loops share one, and which reductions are split among programs."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from thunder_loops import Extent, Loop, Nest, Plan
from thunder_loops.ir.axes import coalesced, in_memory_order, reordered
from thunder_loops.ir.extents import estimate, numel
from thunder_loops.ir.loops import ONLINE
from thunder_loops.scheduling.merging import merge_loops
from thunder_loops.scheduling.nests import group_into_nests
from thunder_triton.schedule.attention import AttentionStep, attention_kernel
from thunder_triton.schedule.blocks import fastest_axis, pointwise_kernel, reducing_kernel, widest_access
from thunder_triton.schedule.grouping import MAX_BUFFERS
from thunder_triton.schedule.kernels import Kernel, blocks_in, count_of, power_of_two, reduced_axes
from thunder_triton.schedule.partials import with_partials
from thunder_triton.schedule.schedules import LINE_BYTES, WARP, Schedule, target_for
from thunder_triton.schedule.simplification import simplified, with_stores

MAX_LOOPS = 12  # of single rows in one kernel
TERMS_A_PARTIAL = 32  # so that partial results are small beside what is reduced


def schedule_kernels(plan: Plan, schedule: Schedule, lossy_casts: bool) -> list[Kernel]:
    """Turn a plan's nests into kernels.

    A reduction that is split leaves loops that combine its parts. Those are grouped again, with their readers.
    """
    target = target_for(schedule)
    steps: list[Nest | Kernel | Loop] = []
    for part in plan.parts:
        if isinstance(part, AttentionStep):
            kernel, finishing = attention_kernel(part, schedule.multiprocessors, target)
            steps += [kernel, *finishing]
        else:
            assert isinstance(part, Nest), "the executor's matmuls are reductions"
            steps.append(Nest(part.rows, tuple(simplified(loop, lossy_casts) for loop in part.loops)))
    scheduler = _Scheduler(schedule)
    while not all(isinstance(step, Kernel) for step in steps):
        has_loose_loops = any(isinstance(step, Loop) for step in steps)
        parts: Sequence[Any] = group_into_nests(merge_loops(steps, target), target) if has_loose_loops else steps
        steps = [*scheduler.run(parts)]
    return [step for step in steps if isinstance(step, Kernel)]


class _Scheduler:
    """Makes kernels of the nests whose inputs are ready."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.unfinished: set[object] = set()  # the memory that loops write which are not yet in a kernel

    def run(self, parts: Sequence[Nest | Kernel]) -> list[Kernel | Loop]:
        """Kernels for as many of the parts as are ready. The rest stay loops."""
        self.unfinished = set()
        steps: list[Kernel | Loop] = []
        for part in self.with_single_rows_joined(parts):
            if isinstance(part, Kernel):
                steps.append(part)
            elif self.can_wait(part.loops):
                steps += self.waiting(part.loops)
            else:
                shared = self.sharing_rows(part.rows, part.loops) if len(part.loops) > 1 else None
                steps += shared or self.each_alone(part.loops)
        return steps

    def can_wait(self, loops: Sequence[Loop]) -> bool:
        """Whether these loops are small and read what is not yet in a kernel, so that they may join it."""
        is_small = all(loop.iterations <= self.schedule.multiprocessors * self.schedule.block for loop in loops)
        return is_small and any(access.buffer.storage in self.unfinished for loop in loops for access in loop.reads)

    def waiting(self, loops: Iterable[Loop]) -> list[Kernel | Loop]:
        ordered = [in_memory_order(loop) for loop in loops]
        self.unfinished.update(access.buffer.storage for loop in ordered for access in loop.writes)
        return [*ordered]

    def with_single_rows_joined(self, parts: Sequence[Nest | Kernel]) -> list[Nest | Kernel]:
        """Join consecutive nests so small that one program holds them, as those for one token are."""
        joined: list[Nest | Kernel] = []
        is_open = False
        for part in parts:
            is_small = isinstance(part, Nest) and all(map(self.is_one_row, part.loops))
            if is_small and is_open and _is_within_limits(joined[-1].loops + part.loops):
                joined[-1] = Nest((), joined[-1].loops + part.loops)
            else:
                joined.append(part)
            is_open = is_small
        return joined

    def is_one_row(self, loop: Loop) -> bool:
        count = numel(loop.extents)
        is_short = isinstance(count, int) and count <= self.schedule.longest_held_row // 2
        return is_short and all(len(reduced_axes(store)) in (0, len(loop.extents)) for store in loop.stores)

    def each_alone(self, loops: Iterable[Loop]) -> list[Kernel | Loop]:
        steps: list[Kernel | Loop] = []
        for loop in loops:
            steps += self.waiting([loop]) if self.can_wait([loop]) else self.alone(loop)
        return steps

    def alone(self, loop: Loop) -> list[Kernel | Loop]:
        """A kernel for each set of reduced axes. Plain stores come last, as they may overwrite what is read."""
        groups = collections.defaultdict(list)
        for store in loop.stores:
            groups[reduced_axes(store)].append(store)
        plain = groups.pop((), [])
        if not groups:
            return [pointwise_kernel(in_memory_order(loop), self.schedule)]
        *others, last = groups.values()
        parts = [*(with_stores(loop, stores, keep_checks=False) for stores in others), with_stores(loop, last + plain)]
        return [step for part in parts for step in self.reducing(in_memory_order(part))]

    def reducing(self, loop: Loop) -> list[Kernel | Loop]:
        reduced = reduced_axes(next(store for store in loop.stores if store.combine))
        # As for groups of channels that are last: reduce each channel in whole runs now, and each group later.
        defers = _has_short_runs(loop, reduced) and loop.iterations > self.schedule.block**2 // 16
        columns = reduced[:-1] if defers else reduced
        order = [*(axis for axis in range(len(loop.extents)) if axis not in columns), *columns]

        def shared_by(programs: int) -> tuple[Loop, list[Loop]]:
            turned = reordered(loop, order)
            stores = [store for store in turned.stores if store.combine and (defers or programs > 1)]
            deferred = [order.index(reduced[-1])] if defers else []
            turned, finishing = with_partials(turned, stores, programs, target_for(self.schedule), deferred)
            return coalesced(turned), finishing

        whole, finishing = shared_by(1)
        kernel = reducing_kernel(_rows_of(whole), [whole], self.schedule)
        if (splits := self.splits_for(kernel)) > 1:
            part, finishing = shared_by(splits)
            kernel = dataclasses.replace(kernel, loops=(part,), rows=_rows_of(part), splits=splits)
        return [kernel, *self.waiting(finishing)]

    def splits_for(self, kernel: Kernel) -> int:
        """How many programs should share the columns of a block of rows."""
        lengths = [count_of(kernel.columns(loop)) for loop in kernel.loops]
        steps = max(map(blocks_in, lengths, kernel.column_blocks))
        programs = blocks_in(count_of(kernel.rows), kernel.row_block)
        wanted = self.schedule.programs_to_fill_device(kernel.warps) // programs
        if steps <= self.schedule.few_steps or wanted <= 2:
            return 1
        # Finishing a partial result costs as much as several steps, so more programs than keep all busy get many.
        busy = min(-(-2 * self.schedule.multiprocessors // programs), steps // 2)
        return max(min(wanted, max(busy, steps // self.schedule.few_steps), max(lengths) // TERMS_A_PARTIAL), 1)

    def summing_rows(self, kernel: Kernel) -> tuple[Kernel, int]:
        """For a kernel that also reduces across its rows: its blocks, and how many programs store a partial result."""
        count = count_of(kernel.rows)
        width = max(kernel.column_blocks)
        multiprocessors = self.schedule.multiprocessors
        if count < TERMS_A_PARTIAL * multiprocessors:
            if (row_block := power_of_two(count, self.schedule.block // width)) > kernel.row_block:
                kernel = dataclasses.replace(kernel, row_block=row_block, warps=self.schedule.warps)
            return kernel, min(blocks_in(count, 2 * kernel.row_block), multiprocessors)
        held = kernel.row_block * width // (WARP * kernel.warps)  # a thread, and they take registers
        wanted = min(self.schedule.programs_to_fill_device(kernel.warps * max(held // 8, 1)), count // TERMS_A_PARTIAL)
        return kernel, min(blocks_in(count, kernel.row_block), max(wanted // multiprocessors, 1) * multiprocessors)

    def sharing_rows(self, rows: tuple[Extent, ...], loops: Sequence[Loop]) -> list[Kernel | Loop] | None:
        """One kernel that runs all the loops on each block of rows, followed by the loops that do not fit in it."""
        kernel = reducing_kernel(rows, loops, self.schedule)
        largest = max(loops, key=lambda loop: loop.iterations)
        is_large = largest.iterations > self.schedule.block**2 // 16
        if self.splits_for(kernel) > 1 or (
            is_large and _has_short_runs(largest, range(len(rows), len(largest.extents)))
        ):
            return None
        count = count_of(rows)
        row_axes = tuple(range(len(rows)))
        programs = blocks_in(count, kernel.row_block)
        if any(reduced_axes(store) == row_axes for loop in loops if loop.extents != rows for store in loop.stores):
            kernel, programs = self.summing_rows(kernel)
        inside = []
        finishing = []
        detached = []
        for loop, column_block in zip(loops, kernel.column_blocks):
            columns = numel(loop.extents[len(rows) :])
            can_sum_rows = isinstance(columns, int) and columns <= column_block and max(kernel.column_blocks) > 1
            own = []
            across = []
            apart = []
            for store in loop.stores:
                if (reduced := reduced_axes(store)) in ((), tuple(range(len(rows), len(loop.extents)))):
                    own.append(store)
                elif reduced == row_axes and can_sum_rows and store.combine not in ONLINE:
                    across.append(store)
                elif reduced[0] in row_axes:  # no loop of the nest reads its result
                    apart.append(store)
                else:
                    return None
            if apart:
                detached.append(with_stores(loop, apart, keep_checks=False))
            loop = with_stores(loop, own + across)
            loop, more = with_partials(loop, loop.stores[len(own) :], programs, target_for(self.schedule))
            inside.append(loop)
            finishing += more
        if detached and any(access.buffer.is_input for loop in loops for access in loop.writes):
            return None  # they would read what has been overwritten
        kernel = dataclasses.replace(kernel, loops=tuple(inside), programs=programs if finishing else None)
        return [kernel, *self.waiting(finishing), *self.each_alone(detached)]


def _is_within_limits(loops: Sequence[Loop]) -> bool:
    buffers = {access.buffer for loop in loops for access in loop.reads + loop.writes}
    return len(loops) <= MAX_LOOPS and len(buffers) <= MAX_BUFFERS


def _rows_of(loop: Loop) -> tuple[Extent, ...]:
    """The kept extents of a reduction whose reduced axes are last."""
    return loop.extents[: len(loop.extents) - len(reduced_axes(next(store for store in loop.stores if store.combine)))]


def _has_short_runs(loop: Loop, reduced: Sequence[int]) -> bool:
    """Whether the terms of one result lie in runs of less than a cache line, between those of other results."""
    widest = widest_access(loop)
    if widest is None or len(reduced) < 2 or fastest_axis(widest) != reduced[-1] or reduced[-1] < len(loop.extents) - 1:
        return False
    run = estimate(loop.extents[-1])
    has_gaps = all(estimate(widest.strides[axis]) != run * estimate(widest.strides[-1]) for axis in reduced[:-1])
    return has_gaps and run * widest.buffer.dtype.itemsize < LINE_BYTES
