"""From loop nests to kernels: which axes are shared among programs, and the sizes of the blocks.

A kernel has *rows*, the outer axes of all its loops, and each program takes a block of them. A loop's other axes
are its *columns*. A store reduces over nothing, over all the columns, or over all the rows. Programs cannot wait
for each other, so a reduction that several of them share leaves partial results, which a further kernel combines.

The sizes below follow from how GPUs are built. None has been tuned by measurement.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from thunder_loops import POSITIONS, Access, Buffer, Extent, Loop, Nest, Plan, Store
from thunder_loops.axes import coalesced, in_memory_order, reordered
from thunder_loops.extents import dense_strides, estimate, product
from thunder_loops.ir import copy_loop
from thunder_triton.trimming import with_short_casts, with_stores

POINTWISE_BLOCK = 1024
BLOCK = 2048  # elements that a program works on at a time, if it reduces
LONGEST_HELD_ROW = 8192  # that stays in registers from one loop to the next
COALESCED_RUN = 64  # neighbouring elements, which are enough to read memory at full speed
ENOUGH_PROGRAMS = 256  # about two for each multiprocessor of a large GPU
ENOUGH_ROWS = 32  # for loops to share a kernel, in which a long row cannot be split among programs
FEW_STEPS = 16  # over the blocks of a row, which take less time than another launch
MAX_LOOPS = 12  # of single rows in one kernel
ROWS_A_PARTIAL = 16  # so that partial sums of columns are small beside what is summed


@dataclass(frozen=True)
class Kernel:
    rows: tuple[Extent, ...]
    loops: tuple[Loop, ...]
    row_block: int
    column_blocks: tuple[int, ...]  # for each loop
    splits: int = 1  # how many programs share the columns of a block of rows
    programs: int | None = None  # if it is given, each takes several blocks of rows, and reduces over them

    def columns(self, loop: Loop) -> tuple[Extent, ...]:
        return loop.extents[len(self.rows) :]

    @property
    def grid(self) -> int | None:
        """The number of programs, if it is the same on every call."""
        count = product(self.rows)
        return self.programs or (_blocks_in(count, self.row_block) * self.splits if isinstance(count, int) else None)

    @property
    def warps(self) -> int:
        elements = self.row_block * max(self.column_blocks)
        return max(min(elements // 32, 4), min(elements // 512, 16), 1)


def schedule(plan: Plan, lossy_casts: bool) -> list[Kernel]:
    kernels: list[Kernel] = []
    for rows, nest in _with_single_rows_joined(plan):
        loops = [with_short_casts(loop, lossy_casts) for loop in nest]
        shared = _sharing_rows(rows, loops) if len(loops) > 1 else None
        kernels += shared or _each_alone(loops)
    return kernels


def _with_single_rows_joined(plan: Plan) -> list[tuple[tuple[Extent, ...], tuple[Loop, ...]]]:
    """The rows and the loops of each nest. Loops that one program can hold, as a token's are, take turns in it."""
    nests: list[tuple[tuple[Extent, ...], tuple[Loop, ...]]] = []
    is_open = False
    for nest in plan.stages:
        assert isinstance(nest, Nest), "the executor takes no products"
        is_small = all(map(_is_one_row, nest.loops))
        if is_small and is_open and len(nests[-1][1]) + len(nest.loops) <= MAX_LOOPS:
            nests[-1] = (), nests[-1][1] + nest.loops
        else:
            nests.append((nest.rows, nest.loops))
        is_open = is_small
    return nests


def _is_one_row(loop: Loop) -> bool:
    count = product(loop.extents)
    is_short = isinstance(count, int) and count <= LONGEST_HELD_ROW
    return is_short and all(len(reduced_axes(store)) in (0, len(loop.extents)) for store in loop.stores)


def reduced_axes(store: Store) -> tuple[int, ...]:
    return tuple(axis for axis, stride in enumerate(store.access.strides) if stride == 0) if store.combine else ()


def _each_alone(loops: Iterable[Loop]) -> list[Kernel]:
    return [kernel for loop in loops for kernel in _alone(loop)]


def _alone(loop: Loop) -> list[Kernel]:
    """A kernel for each set of reduced axes. Plain stores come with the last, as they may overwrite what is read."""
    groups = collections.defaultdict(list)
    for store in loop.stores:
        groups[reduced_axes(store)].append(store)
    plain = groups.pop((), [])
    if not groups:
        return [_pointwise(in_memory_order(loop))]
    *others, last = groups.values()
    parts = [*(with_stores(loop, stores, keep_checks=False) for stores in others), with_stores(loop, last + plain)]
    return [kernel for part in parts for kernel in _reducing(in_memory_order(part))]


def _pointwise(loop: Loop) -> Kernel:
    """Tensors that run along different axes are worked on in tiles, so that each is read in runs."""
    last = len(loop.extents) - 1
    large = (access for access in loop.accesses if not access.gathered and loop.footprint(access) == loop.iterations)
    other = next((axis for access in large if (axis := _fastest_axis(access)) not in (None, last)), None)
    if other is None:
        return Kernel(loop.extents, (loop,), _block(loop.iterations, POINTWISE_BLOCK), (1,))
    loop = reordered(loop, [*(axis for axis in range(last) if axis != other), other, last])
    rows, length = loop.extents[:-1], estimate(loop.extents[-1])
    column_block = _block(length, COALESCED_RUN)
    row_block = _block(_count(rows), BLOCK // column_block)
    return Kernel(rows, (loop,), row_block, (column_block,), splits=_blocks_in(length, column_block))


def _reducing(loop: Loop) -> list[Kernel]:
    reduced = reduced_axes(loop.stores[0])
    kept = [axis for axis in range(len(loop.extents)) if axis not in reduced]
    loop = coalesced(reordered(loop, [*kept, *reduced]))
    rows = loop.extents[: len(loop.extents) - len(reduced_axes(loop.stores[0]))]
    row_block, (column_block,) = _blocks(rows, [loop])
    wanted = _blocks_in(2 * ENOUGH_PROGRAMS, _blocks_in(_count(rows), row_block))
    steps = _count(loop.extents[len(rows) :]) // column_block
    splits = min(wanted, steps // 2)
    if wanted <= 2 or steps <= FEW_STEPS:
        return [Kernel(rows, (loop,), row_block, (column_block,))]
    loop, finishing = _with_partials(loop, [store for store in loop.stores if store.combine], splits)
    return [Kernel(rows, (loop,), row_block, (column_block,), splits), *_each_alone(finishing)]


def _sharing_rows(rows: tuple[Extent, ...], loops: Sequence[Loop]) -> list[Kernel] | None:
    """One kernel in which the loops take turns on a block of rows, and those for what does not fit in it."""
    count, row_axes = _count(rows), tuple(range(len(rows)))
    if count < ENOUGH_ROWS and max(loop.iterations for loop in loops) > 2 * LONGEST_HELD_ROW * count:
        return None
    row_block, column_blocks = _blocks(rows, loops)
    programs = _blocks_in(count, row_block)
    if any(reduced_axes(store) == row_axes for loop in loops if loop.extents != rows for store in loop.stores):
        programs = min(programs, max(count // ROWS_A_PARTIAL, ENOUGH_PROGRAMS))
    inside, finishing, detached = [], [], []
    for loop, column_block in zip(loops, column_blocks):
        columns = product(loop.extents[len(rows) :])
        is_held = isinstance(columns, int) and columns <= column_block
        own, across, apart = [], [], []
        for store in loop.stores:
            if (reduced := reduced_axes(store)) in ((), tuple(range(len(rows), len(loop.extents)))):
                own.append(store)
            elif reduced == row_axes and is_held and max(column_blocks) > 1:
                across.append(store)
            elif reduced[0] in row_axes:  # no loop of the nest reads its result
                apart.append(store)
            else:
                return None
        detached += [with_stores(loop, apart, keep_checks=False)] if apart else []
        loop = with_stores(loop, own + across)
        loop, more = _with_partials(loop, loop.stores[len(own) :], programs)
        inside.append(loop)
        finishing += more
    if detached and any(access.buffer.is_input for loop in loops for access in loop.writes):
        return None  # they would read what has been overwritten
    kernel = Kernel(rows, tuple(inside), row_block, column_blocks, programs=programs if finishing else None)
    return [kernel, *_each_alone([*finishing, *detached])]


def _with_partials(loop: Loop, stores: Sequence[Store], parts: int) -> tuple[Loop, list[Loop]]:
    """The loop with these stores going to the first of `parts` dense buffers, and the loops that combine those."""
    changed: dict[Store, Store] = {}
    finishing = []
    for store in stores:
        kept = [axis for axis in range(len(loop.extents)) if axis not in reduced_axes(store)]
        shape = (parts, *(loop.extents[axis] for axis in kept))
        partials = Access(Buffer("partials", store.access.buffer.dtype, product(shape)), dense_strides(shape))
        steps = dict(zip(kept, partials.strides[1:]))
        strides = tuple(steps.get(axis, 0) for axis in range(len(loop.extents)))
        changed[store] = store._replace(access=Access(partials.buffer, strides))
        result = store.access._replace(strides=(0, *(store.access.strides[axis] for axis in kept)))
        finishing.append(in_memory_order(copy_loop(shape, partials, result, store.combine)))
    return Loop(loop.extents, loop.instructions, tuple(changed.get(store, store) for store in loop.stores)), finishing


def _blocks(rows: tuple[Extent, ...], loops: Sequence[Loop]) -> tuple[int, tuple[int, ...]]:
    count, lengths = _count(rows), [product(loop.extents[len(rows) :]) for loop in loops]
    largest = max(loops, key=lambda loop: loop.iterations)
    widest = max(largest.reads + largest.writes, key=largest.footprint, default=None)
    if widest is not None and _fastest_axis(widest) in range(len(rows)):  # neighbours in memory are in different rows
        longest = max(map(estimate, lengths))
        row_block = _block(count, max(COALESCED_RUN, min(BLOCK // _block(longest, BLOCK), POINTWISE_BLOCK)))
        return row_block, tuple(_block(estimate(length), BLOCK // row_block) for length in lengths)
    column_blocks = tuple(
        _block(estimate(length), LONGEST_HELD_ROW if isinstance(length, int) and length <= LONGEST_HELD_ROW else BLOCK)
        for length in lengths
    )
    row_block = _block(count, max(BLOCK // max(column_blocks), 1))
    while row_block * max(column_blocks) > BLOCK // 4 and row_block > 1 and count < ENOUGH_PROGRAMS * row_block:
        row_block //= 2
    return row_block, column_blocks


def _fastest_axis(access: Access) -> int | None:
    strided = [axis for axis, stride in enumerate(access.strides) if stride != 0 and access.buffer is not POSITIONS]
    return min(strided, key=lambda axis: abs(estimate(access.strides[axis])), default=None)


def _block(length: int, limit: int) -> int:
    """The power of two that covers `length`, up to `limit`."""
    return min(1 << max(length - 1, 0).bit_length(), limit)


def _blocks_in(length: int, block: int) -> int:
    return max(-(-length // block), 1)


def _count(extents: Iterable[Extent]) -> int:
    return estimate(product(extents))
