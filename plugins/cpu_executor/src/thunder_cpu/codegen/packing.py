"""Copies a part of a matmul's right operand into a panel: rows of whole vectors, one row for each term of the sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from thunder_cpu.llvm import dtypes, memory
from thunder_cpu.llvm.builder import Value
from thunder_cpu.llvm.memory import Lanes

Index = int | Value


@dataclass(frozen=True)
class Panel:
    """Where a panel is, and what it holds. With `has_pairs`, each 32-bit word is two terms in bfloat16."""

    start: Value
    lanes: int
    vectors: int
    dtype: torch.dtype
    has_pairs: bool

    @property
    def type(self) -> str:
        return "i32" if self.has_pairs else dtypes.memory_type(self.dtype)

    def at(self, term: Index, vector: Index) -> Value:
        return self.start.offset(term * (self.vectors * self.lanes), self.type).offset(vector * self.lanes, self.type)


@dataclass(frozen=True)
class Source:
    """The elements to pack: `terms` for each of `columns` columns. Past the last column, a panel repeats that."""

    start: Value
    dtype: torch.dtype
    column_stride: Index
    term_stride: Index
    columns: Index
    terms: Index
    has_whole_vectors: bool  # of terms

    def at(self, column: Index, term: Index) -> Value:
        type = dtypes.memory_type(self.dtype)
        return self.start.offset(column * self.column_stride, type).offset(term * self.term_stride, type)


def pack(source: Source, panel: Panel, row_of: Callable[[Value], Value]) -> None:
    """Fill a panel. `row_of` gives the panel's row for a term or a pair. Up to a vector of further rows is spoilt."""
    if _is(source.term_stride, 1) and not _is(source.column_stride, 1):
        _pack_transposed(source, panel, row_of)
    else:
        _pack_rows(source, panel, row_of)


def _is(index: Index, number: int) -> bool:
    return isinstance(index, int) and index == number


def _load(pointer: Value, source: Source, panel: Panel, stride: Index, lanes: Lanes) -> Value:
    loaded = memory.load(pointer, dtypes.memory_type(source.dtype), stride, lanes)
    return dtypes.cast(dtypes.from_memory(loaded, source.dtype), source.dtype, panel.dtype)


def _pack_rows(source: Source, panel: Panel, row_of: Callable[[Value], Value]) -> None:
    """For an operand whose columns are neighbours, or whose elements are not."""
    function = source.start.function
    is_whole = _is(source.columns, panel.vectors * panel.lanes)
    columns = function.constant(source.columns) if isinstance(source.columns, int) else source.columns

    def copy_row(row: Value, carried: list[Value]) -> None:
        for vector in range(panel.vectors):
            first: Index = vector * panel.lanes
            lanes = Lanes(panel.lanes, panel.lanes)
            if not is_whole:
                first = (columns - 1).intrinsic("smin", first)
                lanes = Lanes(panel.lanes, (columns - first).intrinsic("smin", panel.lanes))
            if panel.has_pairs:
                low, high = (
                    memory.load(source.at(first, row * 2 + half), "i16", source.column_stride, lanes) for half in (0, 1)
                )
                value = low.convert("zext", "i32") | (high.convert("zext", "i32") << 16)
            else:
                value = _load(source.at(first, row), source, panel, source.column_stride, lanes)
            panel.at(row_of(row), vector).store(value)

    function.loop(0, _rows(source, panel), copy_row)


def _rows(source: Source, panel: Panel) -> Index:
    return source.terms >> 1 if panel.has_pairs else source.terms


def _pack_transposed(source: Source, panel: Panel, row_of: Callable[[Value], Value]) -> None:
    """For an operand whose terms are neighbours, as a linear layer's weights are."""
    function = source.start.function
    count = _rows(source, panel)
    is_whole = _is(source.columns, panel.vectors * panel.lanes)

    def transpose_vector(vector: Value, carried: list[Value]) -> None:
        columns = [vector * panel.lanes + lane for lane in range(panel.lanes)]
        if not is_whole:
            columns = [column.intrinsic("smin", source.columns - 1) for column in columns]

        def transpose_block(first: Value, carried: list[Value]) -> None:
            active = panel.lanes if source.has_whole_vectors else (count - first).intrinsic("smin", panel.lanes)
            lanes = Lanes(panel.lanes, active)
            if panel.has_pairs:
                block = [memory.load(source.at(column, first * 2), "i32", 1, lanes) for column in columns]
            else:
                block = [_load(source.at(column, first), source, panel, 1, lanes) for column in columns]
            for term, value in enumerate(_transposed(block)):
                panel.at(row_of(first + term), vector).store(value)

        function.loop(0, count, transpose_block, step=panel.lanes)

    function.loop(0, panel.vectors, transpose_vector)


def _transposed(block: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors, by swapping the corners of ever larger squares in it."""
    rows = list(block)
    count = len(rows)
    for distance in (1 << power for power in range(count.bit_length() - 1)):
        upper = [count + lane - distance if lane & distance else lane for lane in range(count)]
        lower = [count + lane if lane & distance else lane + distance for lane in range(count)]
        for top in (row for row in range(count) if not row & distance):
            first = rows[top]
            second = rows[top + distance]
            rows[top] = first.shuffle(upper, second)
            rows[top + distance] = first.shuffle(lower, second)
    return rows
