"""Computes a matmul's right operand a block of columns at a time, so that it never exists whole."""

from __future__ import annotations

import dataclasses

from thunder_cpu.codegen.streaming import with_weights_ahead
from thunder_cpu.codegen.tiling import LoopJob, jobs_for
from thunder_cpu.processor import Processor
from thunder_loops import Access, Buffer, Extent, Matmul
from thunder_loops.ir.axes import in_memory_order
from thunder_loops.ir.extents import exact_quotient

_HOT = 1 << 20  # repeats of a loop that is worth unrolling


def prologue_in_task(part: Matmul, first: Extent, block: int, processor: Processor) -> tuple[Matmul, list[LoopJob]]:
    """One task's part of a matmul as it reads from scratch memory, and the jobs that fill that.

    The task has up to `block` columns, from the column `first` on.
    """
    *_, count, depth = part.extents
    whole = part.right.buffer
    columns = part.prologue[0].extents[0]
    scratch = Buffer(whole.name, whole.dtype, depth * block)
    is_by_columns = part.right.strides[-1] == 1

    def narrowed(distance: Extent) -> Extent:
        """A distance in the whole operand, as one in the block."""
        rows = None if is_by_columns else exact_quotient(distance, columns)
        return distance if rows is None else rows * block

    def in_block(access: Access) -> Access:
        if access.buffer is whole:
            return Access(scratch, tuple(map(narrowed, access.strides)), narrowed(access.offset))
        return access._replace(offset=access.offset + first * access.strides[0])

    loops = (in_memory_order(loop.readdressed((count, *loop.extents[1:]), in_block)) for loop in part.prologue)
    jobs = [job for loop in loops for job in jobs_for(loop, processor, _HOT)]
    jobs = [dataclasses.replace(job, schedule=with_weights_ahead(job.schedule)) for job in jobs]
    right = Access(scratch, tuple(map(narrowed, part.right.strides)))
    return dataclasses.replace(part, right=right, prologue=()), jobs
