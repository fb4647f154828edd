"""Matmuls with many rows. Each panel of the right operand is packed just before it is used, and then stays in cache.

Nothing packed outlives a task, so nothing can go stale. Meanwhile the next panel is prefetched, so that packing does
not wait for memory. The left operand is read in place, an element at a time, and so may have any strides.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from thunder_cpu.codegen.packing import Index, Panel, Source, pack
from thunder_cpu.codegen.routines import Routine
from thunder_cpu.llvm import dtypes, memory
from thunder_cpu.llvm.builder import Module, Value
from thunder_cpu.llvm.memory import CACHE_LINE, Lanes
from thunder_cpu.matmul_costs import Tile
from thunder_cpu.processor import Processor
from thunder_loops import Access, Buffer, Extent, Matmul
from thunder_loops.ir.extents import estimate, exact_quotient, numel

PANEL_BYTES = 32 << 10  # about the first-level cache
MAX_TERMS = 256  # that are added one after another, about as in a BLAS
MAX_PREFETCHES = 4  # for one term of a tile

COLUMNS = -2
DEPTH = -1


@dataclass(frozen=True)
class PackedMatmul:
    """A `Job` for one right matrix. All of the step's axes before its columns are rows.

    If a 16-bit left operand is dense along its depth, both are multiplied as pairs of bfloat16.
    """

    step: Matmul
    tile: Tile
    processor: Processor
    is_streamed: bool  # whether the right operand comes from memory
    may_raise = False

    @property
    def buffers(self) -> list[Buffer]:
        return [*(access.buffer for access in self.step.accesses), self.panel]

    @property
    def writes_input(self) -> bool:
        return self.step.result.buffer.is_input

    def structure(self, describe: Callable[[Access], Access]) -> Hashable:
        step = self.step
        return PackedMatmul, step.extents, step.taps, self.tile, self.is_streamed, *map(describe, step.accesses)

    def write(self, module: Module) -> Routine:
        function = Routine(module)
        _Writer(self, function).write()
        return function

    @property
    def dtype(self) -> torch.dtype:
        return self.step.result.buffer.dtype

    @property
    def lanes(self) -> int:
        return self.processor.vector_bytes // self.dtype.itemsize

    @property
    def width(self) -> int:
        return self.tile.vectors * self.lanes

    @property
    def terms_in_a_word(self) -> int:
        step = self.step
        is_narrow = step.left.buffer.dtype == step.right.buffer.dtype != self.dtype
        return 2 if is_narrow and step.left.strides[DEPTH] == 1 else 1

    @property
    def interleaves_taps(self) -> bool:
        """Whether the right operand has the taps of each term side by side, as a convolution's weights mostly do."""
        return len(self.step.taps) > 1 and self.step.right.strides[DEPTH] != 1

    @cached_property
    def taps_in_a_panel(self) -> int:
        """All or one."""
        taps = len(self.step.taps)
        return taps if self.interleaves_taps or taps * estimate(self.step.extents[DEPTH]) <= self._most_terms else 1

    @property
    def _most_terms(self) -> int:
        return min(PANEL_BYTES // (self.width * self.dtype.itemsize) * self.terms_in_a_word, MAX_TERMS)

    @cached_property
    def terms(self) -> int:
        """How much of the depth one panel has."""
        depth = self.step.extents[DEPTH]
        unit = self.lanes * self.terms_in_a_word
        most = max(self._most_terms // self.taps_in_a_panel // unit, 1) * unit
        if not isinstance(depth, int):
            return most
        if depth <= most or (self.taps_in_a_panel > 1 and not self.interleaves_taps):
            return depth
        return math.ceil(depth / math.ceil(depth / most) / unit) * unit

    @cached_property
    def panel(self) -> Buffer:
        """The scratch memory, with room for the rows that packing spoils."""
        rows = (self.terms // self.terms_in_a_word + self.lanes) * self.taps_in_a_panel
        return Buffer("panel", self.dtype, rows * self.width)


class _Writer:
    def __init__(self, job: PackedMatmul, function: Routine) -> None:
        self.job = job
        self.function = function
        self.step = job.step
        start = function.parameter(job.panel, "ptr")
        self.panel = Panel(start, job.lanes, job.tile.vectors, job.dtype, job.terms_in_a_word == 2)
        self.depth = function.extent(self.step.extents[DEPTH])
        self.columns = function.extent(self.step.extents[COLUMNS])
        self.rows = function.extent(numel(self.step.extents[:COLUMNS]))
        # Between the rows of two taps in a panel. Packing interleaved taps spoils rows after those of each.
        self.tap_pitch = job.terms // job.terms_in_a_word + (job.lanes if job.interleaves_taps else 0)

    def write(self) -> None:
        job = self.job
        tap_groups = len(self.step.taps) // job.taps_in_a_panel

        def for_columns(column: Value, carried: list[Value]) -> None:
            def for_taps(tap: Value, carried: list[Value]) -> None:
                self.function.loop(0, self.depth, lambda term, _: self._use_panel(column, tap, term), step=job.terms)

            self.function.loop(0, tap_groups, for_taps)

        self.function.loop(0, self.columns, for_columns, step=job.width)

    def _remaining(self, extent: Extent, first: Value, most: int) -> Index:
        if exact_quotient(extent, most) is not None:
            return most
        return (self.function.index(extent) - first).intrinsic("smin", most)

    def _tap_offset(self, operand: int, tap: Value) -> Index:
        offsets = [estimate(pair[operand]) for pair in self.step.taps]
        if len(offsets) == 1:
            return 0
        if all(offset == number * offsets[1] for number, offset in enumerate(offsets)):
            return tap * offsets[1]
        return self.function.pure("i64", 1, f"extractelement {self.function.constants(offsets)}, {tap}")

    def _right_at(self, column: Index, tap: Value, term: Index) -> Value:
        right = self.step.right
        pointer = self.function.start_of(right)
        offsets = (
            column * self.function.extent(right.strides[COLUMNS]),
            term * self.function.extent(right.strides[DEPTH]),
            self._tap_offset(1, tap),
        )
        for offset in offsets:
            pointer = _moved(pointer, right, offset)
        return pointer

    def _use_panel(self, column: Value, tap: Value, term: Value) -> None:
        job = self.job
        right = self.step.right
        columns = self._remaining(self.step.extents[COLUMNS], column, job.width)
        terms = self._remaining(self.step.extents[DEPTH], term, job.terms)
        taps = job.taps_in_a_panel
        unit = job.lanes * job.terms_in_a_word
        source = Source(
            self._right_at(column, tap, term),
            right.buffer.dtype,
            self.function.extent(right.strides[COLUMNS]),
            1 if job.interleaves_taps else self.function.extent(right.strides[DEPTH]),
            columns,
            terms * taps,
            all(exact_quotient(count * taps, unit) is not None for count in (self.step.extents[DEPTH], job.terms)),
        )
        if job.interleaves_taps:
            pack(source, self.panel, lambda n: n.binary("urem", taps) * self.tap_pitch + n.binary("udiv", taps))
        else:
            pack(source, self.panel, lambda n: n)
        following = self._following(column, tap, term) if job.is_streamed else None

        def multiply(rows: list[Value]) -> None:
            self._write_tile(rows, column, columns, tap, term, terms, following)

        self._for_tiles(multiply)

    def _following(self, column: Value, tap: Value, term: Value) -> Value:
        """Where the elements of the next panel start. After a task's last, that is a guess at the next task's first."""
        job = self.job
        last_tap = len(self.step.taps) // job.taps_in_a_panel - 1
        ends_tap = term + job.terms >= self.depth
        ends_columns = ends_tap & tap.equals(last_tap)
        next_tap = ends_columns.select(0, ends_tap.select(tap + 1, tap))
        return self._right_at(
            ends_columns.select(column + job.width, column), next_tap, ends_tap.select(0, term + job.terms)
        )

    def _for_tiles(self, body: Callable[[list[Value]], None]) -> None:
        function = self.function
        height = self.job.tile.height
        rows = self.rows
        rest = rows % height
        whole = rows - rest
        function.loop(0, whole, lambda first, _: body([first + n for n in range(height)]), step=height)
        if isinstance(rest, int):
            if rest:
                body([function.constant(row) for row in range(estimate(whole), estimate(rows))])  # type: ignore[arg-type]
            return
        # The last row is repeated, and stores the same results again.
        half = (height + 1) // 2
        last = function.index(numel(self.step.extents[:COLUMNS])) - 1
        function.loop(whole, rows, lambda i, _: body([(i + n).intrinsic("smin", last) for n in range(half)]), step=half)

    def _row_starts(self, access: Access, rows: Sequence[Value]) -> list[Value]:
        function = self.function
        *outer, (extent, stride) = _joined_axes(self.step.extents[:COLUMNS], access.strides[:COLUMNS])
        start = function.start_of(access)
        starts = []
        for row in rows:
            pointer = start
            for inner, inner_stride in reversed([*outer[1:], (extent, stride)] if outer else []):
                size = function.index(inner)
                pointer = _moved(pointer, access, row.binary("urem", size) * function.extent(inner_stride))
                row = row.binary("udiv", size)
            starts.append(_moved(pointer, access, row * function.extent(outer[0][1] if outer else stride)))
        return starts

    def _write_tile(
        self, rows: list[Value], column: Value, columns: Index, tap: Value, term: Value, terms: Index,
        following: Value | None,
    ) -> None:  # fmt: skip
        """Multiply some rows by the panel, and add that to the result, which has the earlier panels' sums."""
        job = self.job
        function = self.function
        left = self.step.left
        step = function.extent(left.strides[DEPTH])
        starts = [_moved(start, left, term * step) for start in self._row_starts(left, rows)]
        words = terms >> 1 if self.panel.has_pairs else terms
        prefetch = self._prefetcher(following, rows[0])

        def add_tap(number: Value, sums: list[Value]) -> list[Value]:
            shifted = [_moved(start, left, self._tap_offset(0, tap + number)) for start in starts]

            def add_term(word: Value, sums: list[Value]) -> list[Value]:
                row = number * self.tap_pitch + word
                prefetch(number * words + word)
                self._prefetch_next_rows(shifted, word)
                vectors = [self.panel.at(row, n).load(self.panel.type, job.lanes) for n in range(job.tile.vectors)]
                addends = iter(sums)
                results = []
                for start in shifted:
                    factor = self._factor(_moved(start, left, word * (step * job.terms_in_a_word)))
                    results += [self._multiply_add(vector, factor, next(addends)) for vector in vectors]
                return results

            return function.loop(0, words, add_term, sums)

        zeros = [function.constant(0, dtypes.memory_type(job.dtype), job.lanes)] * (len(rows) * job.tile.vectors)
        sums = function.loop(0, job.taps_in_a_panel, add_tap, zeros)
        is_one_panel = job.taps_in_a_panel == len(self.step.taps) and self.step.extents[DEPTH] == job.terms
        self._store(rows, column, columns, sums, None if is_one_panel else (tap + term) > 0)

    def _prefetch_next_rows(self, starts: Sequence[Value], word: Value) -> None:
        """Ask for the left operand of the next tile. Its runs are too short for the processor's own prefetcher.

        That needs room beside the panel. Without it the next rows evict the present ones, above all where the rows are
        a multiple of 4 KB apart, and so share one set of the cache.
        """
        left = self.step.left
        has_room = self.job.processor.first_cache_bytes > PANEL_BYTES
        if has_room and left.strides[DEPTH] == 1 and len(starts) == self.job.tile.height:
            row = (word & 7) + len(starts)
            ahead = row * self.function.extent(left.strides[-3]) + (word & -8) * self.job.terms_in_a_word
            memory.prefetch(_moved(starts[0], left, ahead), 1)

    def _factor(self, pointer: Value) -> Value:
        if self.panel.has_pairs:
            return pointer.load("i32").spread(self.job.lanes)
        dtype = self.step.left.buffer.dtype
        return dtypes.from_memory(pointer.load(dtypes.memory_type(dtype)), dtype).spread(self.job.lanes)

    def _multiply_add(self, vector: Value, factor: Value, addend: Value) -> Value:
        if not self.panel.has_pairs:
            return vector.times_plus(factor, addend)
        count = 2 * vector.lanes
        pairs = [self.function.pure("bfloat", count, f"bitcast {x} to <{count} x bfloat>") for x in (vector, factor)]
        return self.function.call(f"llvm.x86.avx512bf16.dpbf16ps.{16 * count}", [addend, *pairs], "float", vector.lanes)

    def _prefetcher(self, following: Value | None, first_row: Value) -> Callable[[Value], None]:
        """What asks for the next panel's elements during one term of a tile. The tiles share that work."""
        job = self.job
        right = self.step.right
        size = right.buffer.dtype.itemsize
        if following is None:
            return lambda word: None
        if right.strides[COLUMNS] == 1:  # a run is one cache line of every term
            runs = math.ceil(job.width * size / CACHE_LINE)
            run_stride: Index = CACHE_LINE // size
            term_stride = self.function.extent(right.strides[DEPTH])
        else:
            runs = job.width
            run_stride = self.function.extent(right.strides[COLUMNS])
            term_stride = 1
        tiles = max(estimate(numel(self.step.extents[:COLUMNS])) // job.tile.height, 1)
        count = min(math.ceil(runs / tiles), MAX_PREFETCHES)
        first = first_row.binary("udiv", job.tile.height) * count
        starts = [_moved(following, right, (first + n).intrinsic("smin", runs - 1) * run_stride) for n in range(count)]

        def prefetch(word: Value) -> None:
            for start in starts:
                memory.prefetch(_moved(start, right, word * (term_stride * job.terms_in_a_word)), 1, is_near=False)

        return prefetch

    def _store(self, rows: list[Value], column: Value, columns: Index, sums: list[Value], adds: Value | None) -> None:
        job = self.job
        result = self.step.result
        stride = self.function.extent(result.strides[COLUMNS])
        type = dtypes.memory_type(job.dtype)
        starts = [_moved(start, result, column * stride) for start in self._row_starts(result, rows)]
        for vector in range(job.tile.vectors):
            first = vector * job.lanes
            totals = sums[vector :: job.tile.vectors]
            targets = [_moved(start, result, first * stride) for start in starts]
            if isinstance(columns, int):
                self._store_vector(targets, totals, type, stride, Lanes(job.lanes, job.lanes), adds)
                continue
            with self.function.only_if(columns > first):
                lanes = Lanes(job.lanes, (columns - first).intrinsic("smin", job.lanes))
                self._store_vector(targets, totals, type, stride, lanes, adds)

    def _store_vector(
        self, targets: list[Value], totals: list[Value], type: str, stride: Index, lanes: Lanes, adds: Value | None
    ) -> None:
        if adds is not None:
            new = totals
            totals = self.function.update_if(
                adds, new, lambda: [total + memory.load(at, type, stride, lanes) for total, at in zip(new, targets)]
            )
        for target, total in zip(targets, totals):
            memory.store(target, total, stride, lanes)


def _moved(pointer: Value, access: Access, count: Index) -> Value:
    return pointer.offset(count, dtypes.memory_type(access.buffer.dtype))


def _joined_axes(extents: Sequence[Extent], strides: Sequence[Extent]) -> list[tuple[Extent, Extent]]:
    """The extent and the stride of each run of axes that one access walks as one."""
    runs: list[tuple[Extent, Extent]] = []
    for extent, stride in zip(extents, strides):
        if runs and runs[-1][1] == extent * stride:
            runs[-1] = runs[-1][0] * extent, stride
        elif extent != 1:
            runs.append((extent, stride))
    return runs or [(1, 0)]
