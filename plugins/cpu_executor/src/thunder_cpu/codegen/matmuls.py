"""Matmuls with few rows, for which a BLAS library spends more time rearranging the weights than multiplying.

The weights are read in place, once. A packed copy of them could go stale.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

from thunder_cpu.codegen.phases import WORTH_THREADS, Phase, block_length, task_name, within_task
from thunder_cpu.codegen.prologues import prologue_in_task
from thunder_cpu.codegen.routines import Routine
from thunder_cpu.codegen.tiling import tile_loop
from thunder_cpu.llvm import dtypes, memory
from thunder_cpu.llvm.builder import Module, Value
from thunder_cpu.llvm.memory import SCALAR, Lanes
from thunder_cpu.processor import Processor
from thunder_loops import Access, Buffer, Extent, Matmul, Unknown
from thunder_loops.ir.axes import in_memory_order
from thunder_loops.ir.extents import dense_strides, estimate, exact_quotient, extent_of, numel
from thunder_loops.ir.loops import copy_loop

CACHED_BYTES = 128 << 10  # weights that are larger probably come from memory
SHORT_ROW = 512  # the processor's own prefetcher needs longer ones to get going
ROWS = -3
COLUMNS = -2
DEPTH = -1
LAYER = 512  # terms that are added one after another, before their sum is added to the result


def tile_matmul(step: Matmul, processor: Processor) -> list[Phase]:
    """Choose how a matmul is vectorized and shared among threads, and give its phases."""
    lanes = processor.vector_bytes // step.result.buffer.dtype.itemsize
    if step.prologue:
        return _with_prologue(step, processor)
    if len(step.taps) > 1:  # its columns are dense
        return [_shared_among_threads(step, _OuterProducts, COLUMNS, processor)]
    is_narrow = step.right.buffer.dtype != step.result.buffer.dtype  # then only vectors of it widen cheaply
    if estimate(step.extents[COLUMNS]) < min(estimate(step.extents[ROWS]), lanes):
        step = _transposed(step)  # so that the few are the rows
    rows = estimate(step.extents[ROWS])
    phases: list[Phase] = []
    job_type: type[_Tiles]
    if step.right.strides[COLUMNS] == 1:
        job_type = _OuterProducts
        shared_axis = COLUMNS
    elif step.right.strides[DEPTH] == 1 and (rows <= lanes // 2 or is_narrow):
        job_type = _DotProducts
        shared_axis = COLUMNS
        if step.left.strides[DEPTH] != 1:
            step = Matmul(step.extents, _packed(step, step.left, DEPTH, processor, phases), step.right, step.result)
    else:
        # Vectors run along the rows of a transposed copy of the small operand, and the weights are broadcast.
        job_type = _OuterProducts
        shared_axis = ROWS
        left = step.left if step.left.strides[ROWS] == 1 else _packed(step, step.left, ROWS, processor, phases)
        step = _transposed(Matmul(step.extents, left, step.right, step.result))
    return [*phases, _shared_among_threads(step, job_type, shared_axis, processor)]


def _with_prologue(step: Matmul, processor: Processor) -> list[Phase]:
    """Make tasks that compute a few columns of the right operand, and use them while they are in the nearest cache."""
    phases: list[Phase] = []
    *batch, rows, columns, depth = step.extents
    job_type: type[_Tiles] = _DotProducts if step.right.strides[DEPTH] == 1 else _OuterProducts
    if job_type is _DotProducts and step.left.strides[DEPTH] != 1:
        step = dataclasses.replace(step, left=_packed(step, step.left, DEPTH, processor, phases))
    block = 4 if job_type is _DotProducts else 64
    task = extent_of(Unknown(task_name(len(batch)), 0))

    def in_task(access: Access) -> Access:
        as_grid = access._replace(strides=(*access.strides[:ROWS], access.strides[COLUMNS]))
        return within_task(as_grid, len(batch) + 1, block)._replace(strides=access.strides[ROWS:])

    part = step.readdressed((rows, block_length(columns, block), depth), in_task)
    part, jobs = prologue_in_task(part, task * block, block, processor)
    work = numel(step.extents) + 4 * numel(batch) * columns * depth
    product = job_type(part, processor, None)
    return [*phases, Phase([*jobs, product], work, (*batch, columns), block, scratch=[part.right.buffer])]


def _transposed(step: Matmul) -> Matmul:
    def swap(items: tuple[Extent, ...]) -> tuple[Extent, ...]:
        return (*items[:ROWS], items[COLUMNS], items[ROWS], items[DEPTH])

    right, left, result = (access._replace(strides=swap(access.strides)) for access in step.reads + step.writes)
    return Matmul(swap(step.extents), left, right, result)


def pitch_for(length: Extent) -> Extent:
    """A temporary's row stride, such that no vector straddles cache lines and all cache sets are used."""
    pitch = -(-length // 8) * 8 if isinstance(length, int) and length > 4 else length
    return pitch + 16 if estimate(pitch) % 32 == 0 else pitch


def _packed(step: Matmul, operand: Access, axis: int, processor: Processor, phases: list[Phase]) -> Access:
    """A copy of the left operand that is dense along `axis`."""
    rank = len(step.extents)
    shape = (*step.extents[:COLUMNS], 1, step.extents[DEPTH])
    order = sorted(range(rank), key=lambda other: other == rank + axis)
    padded = list(shape)
    padded[axis] = pitch_for(shape[axis])
    dense = dense_strides(padded, reversed(order))
    strides = tuple(0 if other == rank + COLUMNS else stride for other, stride in enumerate(dense))
    packed = Access(Buffer("packed", operand.buffer.dtype, numel(padded)), strides)
    phases += tile_loop(in_memory_order(copy_loop(shape, operand, packed)), processor)
    return packed


def _shared_among_threads(step: Matmul, job_type: type[_Tiles], axis: int, processor: Processor) -> Phase:
    """Make a phase whose tasks split the batch, and the weights along `axis`, so that no two read the same weights."""
    batch = step.extents[:ROWS]
    extent = step.extents[axis]
    weights = extent * step.extents[DEPTH]
    work = numel(step.extents) * len(step.taps) + 4 * numel(batch) * weights
    is_large = estimate(weights) * step.result.buffer.dtype.itemsize > CACHED_BYTES
    job = job_type(step, processor, axis if is_large and len(step.taps) == 1 else None)
    if not batch and isinstance(work, int) and work < 2 * WORTH_THREADS:
        return Phase([job], work)
    block = job.block_along(axis)
    if isinstance(extent, int) and (extent <= block or (math.prod(map(estimate, batch)) >= 8 and not is_large)):
        block = extent
    extents = list(step.extents[ROWS:])
    extents[axis] = block_length(extent, block)

    def in_task(access: Access) -> Access:
        as_grid = access._replace(strides=(*access.strides[:ROWS], access.strides[axis]))
        return within_task(as_grid, len(batch) + 1, block)._replace(strides=access.strides[ROWS:])

    part = Matmul(tuple(extents), in_task(step.left), in_task(step.right), in_task(step.result), step.taps)
    return Phase([dataclasses.replace(job, step=part)], work, (*batch, extent), block)


def _moved(pointer: Value, access: Access, count: int | Value) -> Value:
    return pointer.offset(count, dtypes.memory_type(access.buffer.dtype))


def _load(pointer: Value, access: Access, lanes: Lanes = SCALAR) -> Value:
    dtype = access.buffer.dtype
    return dtypes.from_memory(memory.load(pointer, dtypes.memory_type(dtype), 1, lanes), dtype)


@dataclass(frozen=True)
class _Tiles:
    """A matmul without batch axes, computed in tiles whose sums stay in registers."""

    step: Matmul
    processor: Processor
    streamed_axis: int | None  # along which the weights come from memory, and so are prefetched
    may_raise = False

    @property
    def buffers(self) -> list[Buffer]:
        return [access.buffer for access in self.step.reads + self.step.writes]

    @property
    def writes_input(self) -> bool:
        return self.step.result.buffer.is_input

    @property
    def type(self) -> str:
        return dtypes.memory_type(self.step.result.buffer.dtype)

    @property
    def lanes(self) -> int:
        return self.processor.vector_bytes // self.step.result.buffer.dtype.itemsize

    def structure(self, describe: Callable[[Access], Access]) -> Hashable:
        accesses = map(describe, self.step.reads + self.step.writes)
        return type(self).__name__, self.step.extents, self.step.taps, self.streamed_axis, *accesses

    def block_along(self, axis: int) -> int:
        raise NotImplementedError

    def write(self, module: Module) -> Routine:
        function = Routine(module)
        self._write_matmul(function)
        return function

    def _write_matmul(self, function: Routine) -> None:
        raise NotImplementedError

    def _at(self, function: Routine, access: Access, *indices: int | Value) -> Value:
        """The address for a row, a column and a depth."""
        pointer = function.start_of(access)
        for index, stride in zip(indices, access.strides[ROWS:]):
            if stride != 0:
                pointer = _moved(pointer, access, index * function.extent(stride))
        return pointer

    def _for_groups(self, function: Routine, axis: int, size: int, body: Callable[[list[Value]], None]) -> None:
        """Call `body` with the indices of each group of about `size` along an axis."""
        extent = function.extent(self.step.extents[axis])
        if isinstance(extent, Value):  # the last group repeats its last index, and stores the same results again
            last = extent - 1
            function.loop(
                0, extent, lambda i, _: body([(i + n).intrinsic("smin", last) for n in range(size)]), step=size
            )
            return
        size = -(-extent // -(-extent // size))  # as even as can be
        whole = extent - extent % size
        function.loop(0, whole, lambda first, _: body([first + n for n in range(size)]), step=size)
        if whole < extent:
            body([function.constant(index) for index in range(whole, extent)])

    def _for_vectors(
        self,
        function: Routine,
        axis: int,
        width: int,
        body: Callable[[Value, list[Value], Lanes], Sequence[Value] | None],
        carried: Sequence[Value] = (),
    ) -> list[Value]:
        extent = function.extent(self.step.extents[axis])
        whole = extent & -width
        rest = extent & (width - 1)
        state = function.loop(0, whole, lambda first, state: body(first, state, Lanes(width, width)), carried, width)
        first = function.constant(whole) if isinstance(whole, int) else whole
        if isinstance(rest, Value):
            return function.update_if(rest > 0, state, lambda: body(first, state, Lanes(width, rest)) or ())
        return list(body(first, state, Lanes(width, rest)) or ()) if rest else state


class _OuterProducts(_Tiles):
    """Broadcasts elements of `left` against vectors of `right`, which is dense along its columns."""

    @property
    def tile(self) -> tuple[int, int]:
        """Rows and columns: as many sums as leave registers for the operands."""
        sums = 3 * self.processor.vector_registers // 4
        rows = max(estimate(self.step.extents[ROWS]), 1)
        vectors = 2 if rows > 3 or self.streamed_axis == COLUMNS else 8 if rows == 1 else 4
        vectors = min(vectors, 2 ** math.ceil(math.log2(max(estimate(self.step.extents[COLUMNS]) / self.lanes, 1))))
        return min(sums // vectors, 8), vectors * self.lanes

    @property
    def streams(self) -> int:
        """How many rows of streamed weights are read side by side, between two updates of the result."""
        return 8 if self.tile[0] <= 3 else 32

    def block_along(self, axis: int) -> int:
        rows, columns = self.tile
        extent = max(estimate(self.step.extents[axis]), 1)
        if axis == ROWS:
            return 4 * rows if extent >= 32 * rows else rows
        if self.streamed_axis is None:
            return columns
        tasks = torch.get_num_threads()  # the longer the runs of neighbouring weights, the faster they come
        cached = CACHED_BYTES // (4 * max(estimate(self.step.extents[ROWS]), 1) * columns)  # of the result
        return max(min(-(-extent // (tasks * columns)), cached), 1) * columns

    def _write_matmul(self, function: Routine) -> None:
        height, width = self.tile
        depth = function.extent(self.step.extents[DEPTH])

        def layer(start: int | Value, stop: int | Value) -> None:
            def panel(column: Value, carried: list[Value], lanes: Lanes) -> None:
                if isinstance(lanes.active, int):
                    lanes = Lanes(max(self.lanes, 2 ** math.ceil(math.log2(lanes.active))), lanes.active)
                self._for_groups(
                    function, ROWS, height, lambda rows: self._write_tile(rows, column, lanes, start, stop)
                )

            self._for_vectors(function, COLUMNS, width, panel)

        step = self.streams if self.streamed_axis == COLUMNS else LAYER
        if self.streamed_axis != COLUMNS and isinstance(depth, int) and depth <= 2 * LAYER:
            layer(0, depth)
        else:
            function.loop(0, depth, lambda start, _: layer(start, (start + step).intrinsic("smin", depth)), step=step)

    def _write_tile(
        self, rows: list[Value], column: Value, lanes: Lanes, start: int | Value, stop: int | Value
    ) -> None:
        """Add the terms from `start` to `stop` along the depth. The earlier ones are in the result already."""
        function = column.function
        type = self.type
        assert isinstance(function, Routine)
        left = self.step.left
        right = self.step.right
        result = self.step.result
        row_starts = [self._at(function, left, row) for row in rows]
        targets = [self._at(function, result, row, column) for row in rows]
        panel = self._at(function, right, 0, column)
        next_rows = self._at(function, left, rows[-1] + 1)
        result_stride = function.extent(result.strides[COLUMNS])

        def add_outer_product(depth: Value, sums: list[Value]) -> list[Value]:
            source = _moved(panel, right, depth * function.extent(right.strides[DEPTH]))
            if self.streamed_axis == COLUMNS and len(rows) > 3:
                memory.prefetch(_moved(source, right, 4 * lanes.width), lanes.width * right.buffer.dtype.itemsize)
            elif self.streamed_axis == ROWS:
                memory.prefetch(_moved(next_rows, left, depth * len(rows)), 1)
            factors = [_moved(start, left, depth * function.extent(left.strides[DEPTH])) for start in row_starts]
            for left_shift, right_shift in self.step.taps:
                vector = _load(_moved(source, right, function.extent(right_shift)), right, lanes)
                shifted = (_moved(factor, left, function.extent(left_shift)) for factor in factors)
                sums = [vector.times_plus(_load(factor, left), total) for factor, total in zip(shifted, sums)]
            return sums

        sums = [function.constant(0, type, lanes.width)] * len(rows)
        is_short = self.streamed_axis == COLUMNS and exact_quotient(self.step.extents[DEPTH], self.streams)
        if isinstance(start, Value) and len(rows) <= 3 and is_short:
            for term in range(self.streams):  # too few for a loop
                sums = add_outer_product(start + term, sums)
        else:
            sums = function.loop(start, stop, add_outer_product, sums)
        if isinstance(start, Value):  # added last, since one long chain of additions drops its small terms
            layer = sums
            sums = function.update_if(
                start > 0,
                layer,
                lambda: [s + memory.load(t, type, result_stride, lanes) for s, t in zip(layer, targets)],
            )
        for address, total in zip(targets, sums):
            memory.store(address, total, result_stride, lanes)


class _DotProducts(_Tiles):
    """Takes a dot product for each result. It is for very few rows, with both operands dense along their depth."""

    def block_along(self, axis: int) -> int:
        return 16

    def _write_matmul(self, function: Routine) -> None:
        height = min(max(estimate(self.step.extents[ROWS]), 1), 3)

        def each_row(columns: list[Value]) -> None:
            self._for_groups(function, ROWS, height, lambda rows: self._write_tile(function, rows, columns))

        self._for_groups(function, COLUMNS, 4, each_row)

    def _write_tile(self, function: Routine, rows: list[Value], columns: list[Value]) -> None:
        width = self.lanes * (2 if len(rows) == 1 else 1)
        starts = [self._at(function, self.step.left, row) for row in rows]
        weights = [self._at(function, self.step.right, 0, column) for column in columns]
        next_weights = self._at(function, self.step.right, 0, columns[-1] + 1)

        def add_products(depth: Value, sums: list[Value], lanes: Lanes) -> list[Value]:
            def load(start: Value, access: Access) -> Value:
                vector = _load(_moved(start, access, depth), access, lanes)
                if isinstance(lanes.active, Value):
                    return lanes.mask().select(vector, 0)
                return vector.shuffle(
                    [min(n, width) if n < lanes.active else width for n in range(width)], vector.like(0)
                )

            if self.streamed_axis is not None and estimate(self.step.extents[DEPTH]) <= SHORT_ROW:
                size = width * len(columns) * self.step.right.buffer.dtype.itemsize
                memory.prefetch(_moved(next_weights, self.step.right, depth * len(columns)), size)
            lefts = [load(start, self.step.left) for start in starts]
            rights = [load(start, self.step.right) for start in weights]
            pairs = ((left, right) for left in lefts for right in rights)
            return [left.times_plus(right, total) for (left, right), total in zip(pairs, sums)]

        zeros = [function.constant(0, self.type, width)] * (len(rows) * len(columns))
        sums = iter(self._for_vectors(function, DEPTH, width, add_products, zeros))
        for row in rows:
            for column in columns:
                total = next(sums)
                while (half := total.lanes // 2) > 0:
                    total = total.shuffle(range(half)) + total.shuffle(range(half, 2 * half))
                self._at(function, self.step.result, row, column).store(total)
