"""Cuts a nest of matmuls and loops into tasks. A task takes a block of rows and columns through all the steps."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch

from thunder_cpu.codegen.packed_matmul import PackedMatmul
from thunder_cpu.codegen.phases import BLOCK_HEIGHT, Phase, block_length, task_name
from thunder_cpu.codegen.prologues import prologue_in_task
from thunder_cpu.codegen.routines import Job
from thunder_cpu.codegen.tiling import WIDE_SUM, jobs_for
from thunder_cpu.matmul_costs import Tile, choose_tile
from thunder_cpu.processor import Processor
from thunder_cpu.target import iteration_cost
from thunder_loops import Access, Buffer, Extent, Loop, Matmul, MatmulNest, Unknown
from thunder_loops.ir.axes import coalesced, reordered
from thunder_loops.ir.extents import contiguous_strides, estimate, extent_of, numel

STREAMED_BYTES = 64 << 10  # a right operand that is larger is prefetched
CACHED_BYTES = 512 << 10  # of a task's left operand and temporaries, which then stay in the second-level cache
NEAR_BYTES = 24 << 10  # and in the first
PACKING_ROWS = 8  # packing a panel takes as long as multiplying this many rows by it
TASK_CYCLES = 500
WORTH_BALANCING = 1 << 23  # multiply-adds, beside which claiming the tasks costs little
IDLE_TURNS = 0.25  # cores differ in speed, so at the end one waits for about this much of another's task


class _Blocks(NamedTuple):
    """A task has one index of each axis before `axis`, `height` of that, and all of the later rows' axes."""

    axis: int
    height: int
    width: int | None  # of the columns, if the steps share them


def tile_matmul_nest(nest: MatmulNest, private: Collection[Buffer], processor: Processor) -> list[Phase]:
    """Give the nest's phase. `private` are the buffers that nothing else in the plan touches."""
    temporaries = [buffer for buffer in private if buffer.is_temporary and _row_size(buffer, nest) is not None]
    work = sum(numel(s.extents) * (iteration_cost(s) if isinstance(s, Loop) else len(s.taps)) for s in nest.steps)
    is_balanced = estimate(work) >= WORTH_BALANCING

    def busiest_threads_cycles(blocks: _Blocks) -> float:
        turns = math.ceil(_count_tasks(nest, blocks) / max(torch.get_num_threads(), 2))
        return _task_cycles(nest, blocks, temporaries, processor) * (turns + (IDLE_TURNS if is_balanced else 0))

    blocks = min(_candidates(nest, processor), key=busiest_threads_cycles)
    axis = blocks.axis
    box = [blocks.height, *nest.rows[axis + 1 :]]
    lengths = [block_length(nest.rows[axis], blocks.height, BLOCK_HEIGHT), *box[1:]]
    grid = list(nest.rows[: axis + 1])
    steps: list[Extent] = [*[1] * axis, blocks.height]
    grid_axes = list(range(axis + 1))
    if blocks.width is not None:
        box[-1] = blocks.width
        lengths[-1] = block_length(nest.rows[-1], blocks.width)
        steps.append(blocks.width)
        grid_axes.append(len(nest.rows) - 1)
    grid.append(1 if blocks.width is None else nest.rows[-1])
    scratch = {b: Buffer(b.name, b.dtype, numel(box) * (_row_size(b, nest) or 0)) for b in temporaries}

    def in_task(access: Access) -> Access:
        if access.buffer in scratch:
            row_size = access.strides[len(nest.rows) - 1]
            strides = (*(stride * row_size for stride in contiguous_strides(box)), *access.strides[len(nest.rows) :])
            return access._replace(buffer=scratch[access.buffer], strides=strides)
        tasks = (extent_of(Unknown(task_name(number), 0)) for number in range(len(steps)))
        start = sum(access.strides[along] * step * task for along, step, task in zip(grid_axes, steps, tasks))
        return access._replace(strides=access.strides[axis:], offset=access.offset + start)

    jobs: list[Job] = []
    memory = list(scratch.values())
    tasks = _count_tasks(nest, blocks)
    for step in nest.steps:
        part = step.readdressed((*lengths, *step.extents[len(nest.rows) :]), in_task)
        if isinstance(part, Loop):
            part = reordered(part, [axis for axis, extent in enumerate(part.extents) if extent != 1])
            jobs += jobs_for(coalesced(part), processor, tasks)
            continue
        assert isinstance(step, Matmul)
        if part.prologue:
            assert blocks.width is not None
            first_column = extent_of(Unknown(task_name(len(grid) - 1), 0)) * blocks.width
            part, prologue = prologue_in_task(part, first_column, blocks.width, processor)
            jobs += prologue
            memory.append(part.right.buffer)
        is_streamed = (
            not step.prologue and _weight_bytes(step) > STREAMED_BYTES and numel(step.extents[:-2]) == step.rows
        )
        job = PackedMatmul(part, _tile_for(step, nest, blocks, processor), processor, is_streamed)
        jobs.append(job)
        memory.append(job.panel)
    memory += dict.fromkeys(buffer for job in jobs for buffer in job.buffers if buffer.name == WIDE_SUM)
    width = blocks.width or 1
    return [Phase(jobs, work, tuple(grid), width, scratch=memory, outer_block=blocks.height, is_balanced=is_balanced)]


def _row_size(buffer: Buffer, nest: MatmulNest) -> Extent | None:
    """The elements of a temporary for one index of the nest's axes, if it is laid out in their order."""
    depth = len(nest.rows)
    accesses = [access for access in nest.reads + nest.writes if access.buffer is buffer]
    if any(matmul.right.buffer is buffer for matmul in nest.matmuls) or len({a.strides[:depth] for a in accesses}) != 1:
        return None
    strides = accesses[0].strides[:depth]
    is_in_order = strides == tuple(stride * strides[-1] for stride in contiguous_strides(nest.rows))
    return strides[-1] if is_in_order and buffer.size == strides[-1] * numel(nest.rows) else None


def _weight_bytes(matmul: Matmul) -> int:
    return estimate(numel(matmul.extents[-2:])) * len(matmul.taps) * matmul.right.buffer.dtype.itemsize


def _row_extents(nest: MatmulNest) -> Sequence[Extent]:
    return nest.rows[:-1] if nest.shares_columns else nest.rows


def _candidates(nest: MatmulNest, processor: Processor) -> Iterator[_Blocks]:
    rows = _row_extents(nest)
    widths: list[int | None] = [None]
    if nest.shares_columns:
        lanes = processor.vector_bytes // nest.matmuls[0].result.buffer.dtype.itemsize
        columns = estimate(nest.rows[-1])
        widths = [lanes * vectors for vectors in (1, 2, 3, 4, 6, 8, 9, 12, 16) if lanes * vectors < columns]
        if columns <= 16 * lanes:
            widths.append(columns if isinstance(nest.rows[-1], int) else 16 * lanes)
    for axis in range(max(matmul.row_axes.start for matmul in nest.matmuls), len(rows)):
        if not all(isinstance(extent, int) for extent in rows[axis + 1 :]):
            continue
        extent = max(estimate(rows[axis]), 1)
        heights = {math.ceil(extent / parts) for parts in (1, 2, 3, 4, 6, 8, 16)}
        heights |= {height for height in (1, 2, 3, 4, 6, 8, 12, 24, 48, 96, 192, 384, 768) if height < extent}
        if not isinstance(rows[axis], int):  # a later call may have many more
            heights = {height for height in heights if height < extent} | {max(extent, 192)}
        yield from (_Blocks(axis, height, width) for height in sorted(heights) for width in widths)


def _task_rows(nest: MatmulNest, blocks: _Blocks) -> int:
    rows = _row_extents(nest)
    return min(blocks.height, max(estimate(rows[blocks.axis]), 1)) * estimate(numel(rows[blocks.axis + 1 :]))


def _count_tasks(nest: MatmulNest, blocks: _Blocks) -> int:
    count = estimate(numel(nest.rows[: blocks.axis])) * math.ceil(estimate(nest.rows[blocks.axis]) / blocks.height)
    return max(count if blocks.width is None else count * math.ceil(estimate(nest.rows[-1]) / blocks.width), 1)


def _tile_for(matmul: Matmul, nest: MatmulNest, blocks: _Blocks, processor: Processor) -> Tile:
    lanes = processor.vector_bytes // matmul.result.buffer.dtype.itemsize
    return choose_tile(_task_rows(nest, blocks), blocks.width or max(estimate(matmul.extents[-2]), 1), lanes, processor)


def _task_cycles(nest: MatmulNest, blocks: _Blocks, temporaries: Sequence[Buffer], processor: Processor) -> float:
    """Estimate how long one task takes."""
    rows = _task_rows(nest, blocks)
    held = rows * (blocks.width or 1) * sum(estimate(_row_size(b, nest) or 0) * b.dtype.itemsize for b in temporaries)
    total = TASK_CYCLES + (held / 32 if held > NEAR_BYTES else 0) + (held / 8 if held > CACHED_BYTES else 0)
    for matmul in nest.matmuls:
        size = matmul.result.buffer.dtype.itemsize
        tile = _tile_for(matmul, nest, blocks, processor)
        panels = math.ceil(
            (blocks.width or estimate(matmul.extents[-2])) * size / processor.vector_bytes / tile.vectors
        )
        terms = estimate(matmul.extents[-1]) * len(matmul.taps)
        packing = PACKING_ROWS * (3 if matmul.prologue else 1) * tile.vectors / 2
        total += panels * (terms * (tile.cycles(rows) + packing) + rows * tile.vectors)
        left = rows * estimate(matmul.extents[-1]) * matmul.left.buffer.dtype.itemsize
        total += panels * left / (16 if left + held > CACHED_BYTES else 128)  # each panel reads it again
    return total
