"""The sizes of a kernel's blocks, and its warps."""

from __future__ import annotations

from collections.abc import Sequence

from thunder_loops import POSITIONS, Access, Extent, Loop
from thunder_loops.ir.axes import reordered
from thunder_loops.ir.extents import estimate, numel
from thunder_triton.schedule.kernels import Kernel, blocks_in, count_of, power_of_two, reduced_axes
from thunder_triton.schedule.schedules import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, Schedule

MAX_WARPS = 16  # more would leave a thread only 64 registers
MOST_IDLE = 1.15  # lanes in all, for each one that is within a row


def pointwise_kernel(loop: Loop, schedule: Schedule) -> Kernel:
    """Choose the blocks of a loop with no reduction.

    They are flat, or tiles if that reads every tensor in runs or loads a broadcast one for several rows.
    """
    itemsize = _itemsize(loop)
    block = power_of_two(loop.iterations, schedule.block if itemsize == 2 else schedule.block // 2)
    shortest = WARP * VECTOR_BYTES // itemsize
    while block > shortest and loop.iterations < 2 * schedule.multiprocessors * block:
        block //= 2
    warps = max(min(block // shortest, schedule.warps), 1)

    last = len(loop.extents) - 1
    large = (access for access in loop.accesses if not access.gathered and loop.footprint(access) == loop.iterations)
    other = next((axis for access in large if (axis := fastest_axis(access)) not in (None, last)), None)
    if other is not None:
        loop = reordered(loop, [*(axis for axis in range(last) if axis != other), other, last])
        depth = last
        column_block = power_of_two(estimate(loop.extents[-1]), min(LINE_BYTES // itemsize, block))
    else:
        widest = min(warps * shortest, block)
        tiles = ((depth, _even_block(loop.extents[depth:], itemsize, widest)) for depth in range(last, 0, -1))
        depth, column_block = next(((depth, block) for depth, block in tiles if block), (0, 0))
    if not column_block:
        return Kernel(loop.extents, (loop,), block, (1,), warps)
    rows = loop.extents[:depth]
    row_block = power_of_two(count_of(rows), block // column_block)
    splits = blocks_in(count_of(loop.extents[depth:]), column_block)
    return Kernel(rows, (loop,), row_block, (column_block,), warps, splits)


def _even_block(extents: Sequence[Extent], itemsize: int, widest: int) -> int:
    """The largest block of a cache line or more that covers these axes with few idle lanes, or 0."""
    length = count_of(extents)
    block = widest
    while block * itemsize >= LINE_BYTES:
        if blocks_in(length, block) * block <= MOST_IDLE * length:
            return block
        block //= 2
    return 0


def reducing_kernel(rows: tuple[Extent, ...], loops: Sequence[Loop], schedule: Schedule) -> Kernel:
    """A kernel in which one program walks all the columns of its rows."""
    lengths = [numel(loop.extents[len(rows) :]) for loop in loops]
    largest = max(loops, key=lambda loop: (loop.iterations, max(map(loop.footprint, loop.reads), default=0)))
    widest = widest_access(largest)
    if widest is not None and fastest_axis(widest) in range(len(rows)) and max(map(estimate, lengths)) > 1:
        return _kernel_over_columns(rows, loops, lengths, widest.buffer.dtype.itemsize, schedule)

    if widest is not None and _multiplies_by_vectors(rows, loops, largest):
        return _kernel_for_vectors(rows, loops, lengths, largest, widest.buffer.dtype.itemsize, schedule)

    count = count_of(rows)
    pressure = _values_held(rows, loops)
    longest = min(schedule.longest_held_row, schedule.registers // pressure)
    is_held = [isinstance(length, int) and power_of_two(length) <= longest for length in lengths]
    streaming_block = min(schedule.block * (4 if count < schedule.programs_to_fill_device(8) else 1), longest)
    column_blocks = tuple(
        power_of_two(estimate(length), longest if held else streaming_block) for length, held in zip(lengths, is_held)
    )
    width = max(column_blocks)
    per_thread = schedule.elements_per_thread
    if all(is_held):
        per_thread = power_of_two(2 * per_thread, max(schedule.registers_per_thread // pressure, 8))
        while WARP * per_thread < width <= 1024 and per_thread * pressure <= 3 * schedule.registers_per_thread // 2:
            per_thread *= 2  # in a short row, more registers cost less than the barriers between more warps
        if count < 2 * schedule.multiprocessors:  # the time of one row is what counts
            per_thread = min(per_thread, 8)
    if width >= WARP * per_thread:  # with one warp to a row, a reduction needs no shared memory
        return Kernel(rows, tuple(loops), 1, column_blocks, min(width // (WARP * per_thread), MAX_WARPS))
    if width * _itemsize(largest) > WARP * VECTOR_BYTES:  # Triton would lay several warps along the row
        return Kernel(rows, tuple(loops), power_of_two(count, WARP * per_thread // width), column_blocks, 1)
    row_block = power_of_two(count, schedule.warps * WARP * min(per_thread, schedule.elements_per_thread) // width)
    while row_block * width > WARP * 4 and row_block > 1 and count < 2 * schedule.multiprocessors * row_block:
        row_block //= 2
    return Kernel(rows, tuple(loops), row_block, column_blocks, _warps_for(row_block * width, schedule))


def _multiplies_by_vectors(rows: Sequence[Extent], loops: Sequence[Loop], largest: Loop) -> bool:
    """Whether the loops only sum long rows, each with the help of vectors that are the same for all of them."""
    depth = len(rows)
    sums = [store.combine == "sum" for store in largest.stores]
    shares = any(not any(a.strides[:depth]) and any(a.strides[depth:]) for a in largest.reads)
    writes_columns = any(any(access.strides[depth:]) for loop in loops for access in loop.writes)
    return depth > 0 and all(sums) and shares and not writes_columns and count_of(largest.extents[depth:]) >= 8 * WARP


def _kernel_for_vectors(
    rows: tuple[Extent, ...], loops: Sequence[Loop], lengths: Sequence[Extent], largest: Loop, itemsize: int,
    schedule: Schedule,
) -> Kernel:  # fmt: skip
    """Choose blocks in which a thread reads 16 bytes of each of several rows, which share its work on the vectors."""
    run = max(VECTOR_BYTES // itemsize, 1)
    width = power_of_two(count_of(largest.extents[len(rows) :]), schedule.warps * WARP * run)
    row_block = power_of_two(count_of(rows), schedule.registers_per_thread // (run * len(largest.stores)))
    while row_block > 1 and count_of(rows) < schedule.multiprocessors * row_block:
        row_block //= 2
    column_blocks = tuple(power_of_two(estimate(length), width) for length in lengths)
    return Kernel(rows, tuple(loops), row_block, column_blocks, max(width // (WARP * run), 1))


def _kernel_over_columns(
    rows: tuple[Extent, ...], loops: Sequence[Loop], lengths: Sequence[Extent], itemsize: int, schedule: Schedule
) -> Kernel:
    """Choose blocks of many rows and few columns, for when neighbours in memory are in different rows."""
    count = count_of(rows)
    longest = max(map(estimate, lengths))
    line = min(LINE_BYTES // itemsize, schedule.block)
    row_block = power_of_two(count, max(line, schedule.block // power_of_two(longest, schedule.block)))
    # With few programs, narrower runs give more of them. Long columns are split among programs instead.
    narrowest = max(SECTOR_BYTES // itemsize, 1)
    if longest * narrowest <= schedule.few_steps * schedule.block:
        while row_block > narrowest and count < schedule.multiprocessors * row_block:
            row_block //= 2
    column_blocks = tuple(power_of_two(estimate(length), schedule.block // row_block) for length in lengths)
    return Kernel(rows, tuple(loops), row_block, column_blocks, _warps_for(row_block * max(column_blocks), schedule))


def _warps_for(elements: int, schedule: Schedule) -> int:
    return max(min(elements // (4 * WARP), schedule.warps), 1)


def _values_held(rows: Sequence[Extent], loops: Sequence[Loop]) -> int:
    """About how many registers each element of a row takes: one for each buffer that is live between two loops."""
    spans: dict[object, list[int]] = {}
    running_totals = 0
    for number, loop in enumerate(loops):
        for access in loop.reads + loop.writes:
            if any(stride != 0 for stride in access.strides[len(rows) :]):
                spans.setdefault((access.buffer, access.offset), []).append(number)
        if len(loop.extents) > len(rows):
            running_totals += sum(reduced_axes(store) == tuple(range(len(rows))) for store in loop.stores)
    live = (sum(uses[0] <= number < uses[-1] for uses in spans.values()) for number in range(len(loops)))
    return max(*live, 1) + running_totals + 1


def _itemsize(loop: Loop) -> int:
    """The element size of the narrowest large tensor, which decides how many neighbouring elements a thread takes."""
    large = (access for access in loop.reads + loop.writes if 2 * loop.footprint(access) > loop.iterations)
    return max(min((access.buffer.dtype.itemsize for access in large), default=4), 2)


def widest_access(loop: Loop) -> Access | None:
    """The access that touches the most elements."""
    return max(loop.reads + loop.writes, key=loop.footprint, default=None)


def fastest_axis(access: Access) -> int | None:
    """The axis along which an access has its smallest stride."""
    strided = [axis for axis, stride in enumerate(access.strides) if stride != 0 and access.buffer is not POSITIONS]
    return min(strided, key=lambda axis: abs(estimate(access.strides[axis])), default=None)
