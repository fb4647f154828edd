"""The bytes that a kernel moves between the multiprocessors and memory, as its loops give them."""

from __future__ import annotations

from collections.abc import Container, Hashable
from typing import NamedTuple

from thunder_loops import Access, Buffer, Loop
from thunder_loops.ir.extents import estimate
from thunder_triton.schedule.attention import AttentionKernel
from thunder_triton.schedule.kernels import Kernel, blocks_in, count_of


class Traffic(NamedTuple):
    """The bytes that a kernel reads and writes, and how it shares out its work."""

    read: int
    written: int
    programs: int
    block_steps: int  # how many blocks a program works on in its longest loop, over rows or columns


def traffic_of(kernel: Kernel, unread: Container[Buffer]) -> Traffic:
    """Count a kernel's bytes for the traced sizes.

    An element that is read twice counts twice, unless it stays in registers.
    """
    if isinstance(kernel, AttentionKernel):
        return _traffic_of_attention(kernel)
    read = written = steps = 0
    held: set[Hashable] = set()
    row_blocks = blocks_in(count_of(kernel.rows), kernel.row_block)
    has_partials = kernel.splits > 1 or kernel.programs is not None
    for loop, block in zip(kernel.loops, kernel.column_blocks):
        column_steps = blocks_in(count_of(kernel.columns(loop)), block * kernel.splits)
        steps = max(steps, column_steps * blocks_in(row_blocks, kernel.programs or row_blocks))
        reads = {(access.buffer, access.offset): _bytes(loop, access) for access in loop.reads}
        for buffer in {buffer for buffer, _ in reads if buffer not in unread}:
            total = sum(size for key, size in reads.items() if key[0] is buffer and key not in held)
            read += min(total, _size(buffer))  # neighbours share the cache
        for store in (store for store in loop.stores if store.access.buffer not in unread):
            is_partial = has_partials and store.combine is not None
            written += _size(store.access.buffer) if is_partial else _bytes(loop, store.access)
        for access in loop.reads + loop.writes:
            if column_steps == 1 or all(stride == 0 for stride in access.strides[len(kernel.rows) :]):
                held.add((access.buffer, access.offset))
    return Traffic(read, written, kernel.programs or row_blocks * kernel.splits, steps)


def _traffic_of_attention(kernel: AttentionKernel) -> Traffic:
    step = kernel.step
    *heads, queries, columns = step.shape
    matrices = [(queries, step.features), (step.keys, step.features), (step.keys, columns), (queries, step.keys)]
    read = sum(_bytes(Loop((*heads, *matrix), (), ()), access) for matrix, access in zip(matrices, step.reads))
    written = sum(_size(access.buffer) for access in kernel.writes)
    steps = blocks_in(estimate(step.keys), kernel.column_blocks[0] * kernel.splits)
    return Traffic(read, written, count_of(heads) * kernel.splits, steps)


def _size(buffer: Buffer) -> int:
    return estimate(buffer.size) * buffer.dtype.itemsize


def _bytes(loop: Loop, access: Access) -> int:
    return loop.footprint(access) * access.buffer.dtype.itemsize
