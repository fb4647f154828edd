"""Cuts a nest into tasks. A task runs all the nest's loops on one block of rows, which stays in cache meanwhile."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass

import torch

from thunder_cpu.codegen.loop_code import is_long_sum, write_loop
from thunder_cpu.codegen.phases import CHUNK, WORTH_THREADS, Phase, block_length, within_task
from thunder_cpu.codegen.routines import Routine
from thunder_cpu.codegen.streaming import with_prefetches, with_stores_past_cache, with_weights_ahead
from thunder_cpu.codegen.vectorizing import VectorLoop, vectorize
from thunder_cpu.llvm.builder import Module
from thunder_cpu.processor import Processor
from thunder_cpu.target import cost_of, iteration_cost
from thunder_loops import Access, Buffer, Extent, Loop, Nest, Store, Unknown
from thunder_loops.ir.axes import coalesced, in_memory_order, reordered
from thunder_loops.ir.extents import contiguous_strides, estimate, extent_of, numel
from thunder_loops.ir.loops import copy_loop, fill_loop, identity_of

SHARED_BLOCK_BYTES = 16 << 10  # for loops that share a block: within the first-level cache
LONE_BLOCK_BYTES = 128 << 10  # for a loop alone: enough to hide the cost of starting a task
PREFETCHED_BYTES = 1 << 20
MIN_TASKS = 16
MAX_CHUNKS = 32
WIDE_SUM = "wide_sum"


@dataclass(frozen=True)
class LoopJob:
    """A vectorized loop, as a `Job`."""

    schedule: VectorLoop
    processor: Processor
    accumulating: tuple[Store, ...] = ()

    @property
    def buffers(self) -> list[Buffer]:
        loop = self.schedule.loop
        return [access.buffer for access in loop.reads + loop.writes + self.schedule.prefetches]

    @property
    def may_raise(self) -> bool:
        return self.schedule.loop.may_raise

    @property
    def writes_input(self) -> bool:
        return any(access.buffer.is_input for access in self.schedule.loop.writes)

    def structure(self, describe: Callable[[Access], Access]) -> Hashable:
        loop = self.schedule.loop.readdressed(self.schedule.loop.extents, describe)
        constants = tuple(repr(i.attribute) for i in loop.instructions if i.op == "constant")  # 0.0 == -0.0
        accumulates = tuple(store in self.accumulating for store in self.schedule.loop.stores)
        vectors = self.schedule.vector_axis, self.schedule.lanes, *map(describe, self.schedule.prefetches)
        past_cache = tuple(map(describe, self.schedule.past_cache))
        return loop.extents, loop.instructions, loop.stores, constants, accumulates, vectors, past_cache

    def write(self, module: Module) -> Routine:
        return write_loop(self.schedule, self.accumulating, module, self.processor)


def tile_nest(nest: Nest, private: Collection[Buffer], processor: Processor) -> list[Phase]:
    """Cut a nest into tasks, and give its phases. `private` are the buffers that nothing else in the plan touches."""
    work = sum(numel(loop.extents) * iteration_cost(loop) for loop in nest.loops)
    if not nest.rows or (isinstance(work, int) and work < WORTH_THREADS):
        return [Phase([job for loop in nest.loops for job in jobs_for(coalesced(loop), processor)], work)]

    depth, block = _choose_block(nest)
    grid = nest.rows[:depth]
    tasks = math.prod(map(estimate, grid[:-1])) * -(-estimate(grid[-1]) // block)
    length = block_length(grid[-1], block)
    scratch = {
        buffer: small
        for buffer in private
        if buffer.is_temporary and (small := _scratch_for(buffer, nest, depth, block))
    }
    shared = [(loop, store) for loop in nest.loops for store in loop.stores if _spans_tasks(store, depth)]
    chunks = _count_chunks(shared, tasks if isinstance(work, int) else MAX_CHUNKS) if shared else 1
    partials = {store.access: _Partials(loop, store, chunks) for loop, store in shared}

    def in_task(access: Access) -> Access:
        if access.buffer in scratch:
            return access._replace(buffer=scratch[access.buffer], strides=access.strides[depth - 1 :])
        return within_task(partials[access].of_chunk if access in partials else access, depth, block)

    jobs: list[LoopJob] = []
    running_totals = {partial.of_chunk.buffer for partial in partials.values()}
    for loop in nest.loops:
        loop = loop.readdressed((length, *loop.extents[depth:]), in_task)
        loop = reordered(loop, [axis for axis, extent in enumerate(loop.extents) if extent != 1])
        jobs += jobs_for(coalesced(loop), processor, tasks, running_totals)
    jobs = _streaming(jobs, nest, private, processor)
    needs_fence = any(job.schedule.past_cache for job in jobs)
    starts = [job for partial in partials.values() for job in jobs_for(partial.start(), processor)]
    wide_sums = dict.fromkeys(buffer for job in jobs for buffer in job.buffers if buffer.name == WIDE_SUM)
    phases = [
        Phase(jobs, work, grid, block, chunks if shared else None, starts, [*scratch.values(), *wide_sums], needs_fence)
    ]
    for partial in partials.values():
        phases += tile_loop(partial.finish(), processor)
    return phases


def tile_loop(loop: Loop, processor: Processor) -> list[Phase]:
    """Cut a single loop into tasks. It may reduce over its last axis, which then stays within a task."""
    reduces = any(store.combine for store in loop.stores)
    return tile_nest(Nest(loop.extents[:-1] if reduces else loop.extents, (loop,)), (), processor)


def _streaming(jobs: list[LoopJob], nest: Nest, private: Collection[Buffer], processor: Processor) -> list[LoopJob]:
    schedules = [job.schedule for job in jobs]
    size = _bytes_touched(nest, 0)
    waits_for_memory = all(cost_of(i.op) < cost_of("exp") for loop in nest.loops for i in loop.instructions)
    if processor.is_x86 and waits_for_memory and size > 1.5 * processor.cache_bytes:
        read = {access.buffer for access in nest.reads}
        outputs = [buffer for buffer in private if buffer.role == "output" and buffer not in read]
        schedules = [with_stores_past_cache(schedule, outputs) for schedule in schedules]
    schedules = [with_weights_ahead(s) if any(store.combine for store in s.loop.stores) else s for s in schedules]
    if size > PREFETCHED_BYTES:
        schedules = with_prefetches(schedules)
    return [dataclasses.replace(job, schedule=schedule) for job, schedule in zip(jobs, schedules)]


def _choose_block(nest: Nest) -> tuple[int, int]:
    """How many of the row axes make up the grid, and how many indices of the last of them a task takes."""
    budget = LONE_BLOCK_BYTES if len(nest.loops) == 1 else SHARED_BLOCK_BYTES
    may_grow = any(not isinstance(extent, int) for loop in nest.loops for extent in loop.extents)
    budget = min(budget, max(_bytes_touched(nest, 0) // MIN_TASKS, 8192 if may_grow else 1024))
    depth = len(nest.rows)
    while depth > 1 and isinstance(nest.rows[depth - 1], int):
        # Whole rows are worth some overshoot. So is a transposed operand's axis, which brings whole cache lines.
        is_transposed = any(_shortest_block(nest, axis) > 1 for axis in range(depth - 1))
        if _bytes_touched(nest, depth - 1) > 2 * budget and not is_transposed:
            break
        depth -= 1
    extent = nest.rows[depth - 1]
    block = max(budget // _bytes_touched(nest, depth), _shortest_block(nest, depth - 1))
    if not isinstance(extent, int):
        return depth, 2 ** int(math.log2(block))
    if block >= extent:
        return depth, extent
    unit = next(unit for unit in (64, 16, 8, 1) if block >= unit)  # loops may run their vectors along the block
    block -= block % unit
    return depth, next((even for even in range(block, block // 2, -unit) if extent % even == 0), block)


def _bytes_touched(nest: Nest, depth: int) -> int:
    """Estimate the bytes that a nest touches for one index of its first `depth` axes."""
    touched: dict[tuple[Buffer, Extent], int] = {}
    for loop in nest.loops:
        for access in loop.reads + loop.writes:
            if depth == 0 or access.strides[depth - 1] != 0 or access.gathered:
                inner = zip(loop.extents[depth:], access.strides[depth:])
                count = math.prod(estimate(extent) for extent, stride in inner if stride != 0)
                key = access.buffer, access.offset
                touched[key] = max(touched.get(key, 0), count * access.buffer.dtype.itemsize)
    # Loops that reuse their operands, as pairwise sums do, are bounded by their iterations instead.
    iterations = max(math.prod(map(estimate, loop.extents[depth:])) for loop in nest.loops)
    return max(sum(touched.values()), iterations, 1)


def _shortest_block(nest: Nest, axis: int) -> int:
    """The fewest indices of an axis that a task may take: whole cache lines, if a large operand is dense along it."""
    for loop in nest.loops:
        for access in loop.reads + loop.writes:
            spreads = any(abs(estimate(stride)) > 1 for stride in access.strides[axis + 1 :])
            if access.strides[axis] == 1 and spreads and 2 * loop.footprint(access) > loop.iterations:
                return 64
    return 1


def _scratch_for(buffer: Buffer, nest: Nest, depth: int, block: int) -> Buffer | None:
    """A block's share of a temporary, if that is laid out row by row."""
    strides = {access.strides[:depth] for access in nest.reads + nest.writes if access.buffer is buffer}
    if len(strides) != 1 or not any(access.buffer is buffer for access in nest.reads):
        return None
    (row_strides,) = strides
    row_size = row_strides[-1]
    expected = tuple(stride * row_size for stride in contiguous_strides(nest.rows[:depth]))
    if row_strides != expected or buffer.size != row_size * numel(nest.rows[:depth]):
        return None
    return Buffer(buffer.name, buffer.dtype, row_size * block)


def _spans_tasks(store: Store, depth: int) -> bool:
    return store.combine is not None and 0 in store.access.strides[:depth]


def _count_chunks(shared: Sequence[tuple[Loop, Store]], tasks: int) -> int:
    affordable = min(loop.iterations // (8 * max(estimate(store.access.buffer.size), 1)) for loop, store in shared)
    return 2 ** int(math.log2(max(min(MAX_CHUNKS, tasks, max(affordable, 2)), 1)))


class _Partials:
    """Each chunk's own results of a reduction across tasks."""

    def __init__(self, loop: Loop, store: Store, chunks: int) -> None:
        assert store.combine
        self._combine, self._result, self._chunks = store.combine, store.access, chunks
        self._extents = _kept_extents(loop, store)
        terms = numel(extent for extent, stride in zip(loop.extents, store.access.strides) if stride == 0)
        dtype = store.access.buffer.dtype
        is_long = is_long_sum(store, dtype, terms, chunks)
        self._step = store.access.buffer.size + 32  # so that no two chunks share a cache line
        self._buffer = Buffer("partial", torch.float64 if is_long else dtype, self._step * chunks)
        offset = store.access.offset + self._step * extent_of(Unknown(CHUNK, 0))
        self.of_chunk = store.access._replace(buffer=self._buffer, offset=offset)

    def start(self) -> Loop:
        return in_memory_order(fill_loop(self._extents, self.of_chunk, identity_of(self._combine, self._buffer.dtype)))

    def finish(self) -> Loop:
        source = Access(self._buffer, (*self._result.strides, self._step), self._result.offset)
        result = self._result._replace(strides=(*self._result.strides, 0))
        loop = copy_loop((*self._extents, self._chunks), source, result, self._combine)
        kept = [axis for axis, extent in enumerate(self._extents) if extent != 1]
        return reordered(loop, [*kept, len(self._extents)])


def _kept_extents(loop: Loop, store: Store) -> tuple[Extent, ...]:
    return tuple(1 if stride == 0 else extent for extent, stride in zip(loop.extents, store.access.strides))


def jobs_for(
    loop: Loop, processor: Processor, repeats: int = 1, running_totals: Collection[Buffer] = ()
) -> list[LoopJob]:
    """Vectorize a loop, and add loops that initialize its reductions before it and narrow its long sums after it."""
    schedule = vectorize(loop, processor, repeats)
    loop = schedule.loop
    before: list[Loop] = []
    after: list[Loop] = []
    stores = []
    accumulating = []
    for store in loop.stores:
        axes = schedule.updates_in_memory(store)
        if axes and store.combine and store.access.buffer not in running_totals:
            extents = _kept_extents(loop, store)
            result = store.access
            if is_long_sum(store, result.buffer.dtype, numel(loop.extents[axis] for axis in axes)):
                strides = tuple(0 if n == 1 else stride for n, stride in zip(extents, contiguous_strides(extents)))
                store = store._replace(access=Access(Buffer(WIDE_SUM, torch.float64, numel(extents)), strides))
                after.append(copy_loop(extents, store.access, result))
            before.append(fill_loop(extents, store.access, identity_of(store.combine or "", store.access.buffer.dtype)))
        stores.append(store)
        if axes or store.access.buffer in running_totals:
            accumulating.append(store)
    schedule = dataclasses.replace(schedule, loop=dataclasses.replace(loop, stores=tuple(stores)))
    first, last = (
        [LoopJob(vectorize(in_memory_order(x), processor), processor) for x in some] for some in (before, after)
    )
    return [*first, LoopJob(schedule, processor, tuple(accumulating)), *last]
