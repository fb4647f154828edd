"""A kernel as Triton source.

`x` numbers the rows of a block and `r` its columns. Each value has only the axes along which it varies, so what is the
same for a whole row is computed once, ahead of the loop over the row's blocks.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import NamedTuple

import torch

from thunder_loops import POSITIONS, Access, Buffer, Extent, Instruction, Loop, Store
from thunder_loops.ir.extents import numel
from thunder_triton.codegen import operations, reductions
from thunder_triton.codegen.indexing import INDENT, Axes, Parameters
from thunder_triton.codegen.reductions import Reduction, Terms
from thunder_triton.schedule.kernels import Kernel, reduced_axes
from thunder_triton.schedule.schedules import VECTOR_BYTES

_MOMENTS = ("count", "mean", "squared_deviations")


class _Value(NamedTuple):
    """An expression, and the axes along which it varies."""

    text: str
    by_row: bool = False
    by_column: bool = False


class KernelWriter:
    """Writes a kernel's body into `lines`, which read the variable `program`.

    With `is_wide`, addresses are computed in 64 bits. Stores to `unread` buffers are left out, since every reader of
    those gets the value in a register.
    """

    def __init__(self, kernel: Kernel, is_wide: bool, unread: Container[Buffer] = ()) -> None:
        self.kernel, self.parameters, self.loaded = kernel, Parameters(), set[Buffer]()
        self.checks_indices = False
        self._is_wide = is_wide
        self._unread = unread
        self._serial = itertools.count()
        self._before: list[str] = []  # the loop over blocks of rows, if there is one
        self._lines: list[str] = []
        self._after: list[str] = []
        self._held: dict[tuple[Buffer, Hashable], _Value] = {}  # the elements that are in registers, by address
        self._computed: dict[str, _Value] = {}  # the values that later loops can use, by expression
        self._held_columns: dict[tuple[Extent, ...], Axes] = {}
        self._unflushed: set[Hashable] = set()  # the memory that has been written since the last barrier
        self._streamed: set[Buffer] = set()
        self._rows = self._number_rows()
        for number, (loop, block) in enumerate(zip(kernel.loops, kernel.column_blocks)):
            self._read_later = {access.buffer for later in kernel.loops[number + 1 :] for access in later.reads}
            self._write_loop(loop, block)
        self.lines = self._assembled()

    def _number_rows(self) -> Axes:
        kernel = self.kernel
        is_flat = not any(map(kernel.columns, kernel.loops))
        lanes = f"tl.arange(0, {kernel.row_block}){'' if is_flat else '[:, None]'}"
        # With no rows there is one all the same, whose index gives addresses the shape of a block.
        return Axes("x", kernel.rows or (1,), "first", lanes, kernel.row_block, self.parameters)

    def _assembled(self) -> list[str]:
        kernel = self.kernel
        inner = [*self._rows.lines, *self._lines]
        start = [f"split = program % {kernel.splits}"] if kernel.splits > 1 else []
        start += [line for axes in self._held_columns.values() for line in axes.lines]
        block_number = f"program // {kernel.splits}" if kernel.splits > 1 else "program"
        first = f"{block_number} * {kernel.row_block}"
        if kernel.programs is None:
            return [*start, f"first = {first}", *inner]
        header = (
            f"for first in range({first}, {self._bound(numel(kernel.rows))}, {kernel.programs * kernel.row_block}):"
        )
        return [*start, *self._before, header, *_indented(inner), *self._after]

    def _bound(self, extent: Extent) -> str:
        """An extent as the bound of a loop. Triton would take a literal between 2**31 and 2**32 as unsigned."""
        is_literal = self._is_wide and isinstance(extent, int)
        return f"tl.full((), {extent}, tl.int64)" if is_literal else self.parameters.size(extent)

    def _write_loop(self, loop: Loop, block: int) -> None:
        columns = self.kernel.columns(loop)
        splits = self.kernel.splits
        count = numel(columns)
        self._loop = loop
        self._block = block
        self._is_held = isinstance(count, int) and count <= block * splits
        self._body = self._lines if self._is_held else []
        self._finish: list[str] = []
        self._reductions: dict[Hashable, Reduction] = {}
        self._first_column = f"split * {block}" if splits > 1 else "0"
        self._lanes = f"tl.arange(0, {block})[None, :]"
        if self._is_wide:
            self._lanes += ".to(tl.int64)"
        name = f"r{next(self._serial)}"
        if self._is_held:
            # Programs past the end of a row have no columns at all.
            covered = block * splits if count != block * splits and splits > 1 else block
            axes = Axes(name, columns, self._first_column, self._lanes, covered, self.parameters)
            self._columns = self._held_columns.setdefault(columns, axes)
        else:
            self._columns = Axes(name, columns, "start", self._lanes, block, self.parameters)

        values: list[_Value] = []
        for instruction in loop.instructions:
            values.append(self._instruction(instruction, [values[number] for number in instruction.operands]))
        if any(access.buffer.is_input for access in loop.writes):
            self._body.append("tl.debug_barrier()")  # another thread may not yet have read the old value
        for store in loop.stores:
            _, dtype, operands, _ = loop.instructions[store.value]
            self._store(store, values[store.value], dtype, [values[index] for index in operands[1:]])
        if not self._is_held:
            self._lines.append(f"for start in range({self._first_column}, {self._bound(count)}, {splits * block}):")
            self._lines += _indented([*self._columns.lines, *self._body])
            self._streamed.update(access.buffer for access in loop.reads)
        self._lines += self._finish
        self._unflushed.update(access.buffer.storage for access in loop.writes)

    def _assign(self, expression: str, by_row: bool = False, by_column: bool = False) -> _Value:
        if expression in self._computed:
            return self._computed[expression]
        value = _Value(f"v{next(self._serial)}", by_row, by_column)
        (self._body if by_column else self._lines).append(f"{value.text} = {expression}")
        if (self._is_held or not by_column) and not expression.startswith("tl.load"):  # memory may change
            self._computed[expression] = value
        return value

    def _instruction(self, instruction: Instruction, operands: list[_Value]) -> _Value:
        op, dtype, numbers, attribute = instruction
        if op == "load":
            return self._load(attribute, operands)
        texts = [operand.text for operand in operands]
        varies = any(operand.by_row for operand in operands), any(operand.by_column for operand in operands)
        if op == "constant":
            return self._assign(operations.constant(attribute, dtype))
        if op == "parameter":
            return self._assign(f"tl.cast({self.parameters.value(attribute)}, {operations.DTYPES[dtype]})")
        if op == "checked_index":
            return self._checked(operands[0], attribute)
        if op == "place":
            return operands[0]
        source = self._loop.instructions[numbers[-1]].dtype
        text = operations.cast(texts[0], source, dtype) if op == "cast" else operations.apply(op, texts, source, dtype)
        return self._assign(text, *varies)

    def _checked(self, index: _Value, extent: Extent) -> _Value:
        """Assert on the device that an index is in range, as eager does.

        A bad one becomes 0, so that nothing else is read.
        """
        self.checks_indices = True
        is_valid = self._assign(f"({index.text} >= 0) & ({index.text} < {self.parameters.size(extent)})", *index[1:])
        mask = self._mask(*index[1:])
        condition = is_valid.text if mask is None else f"{is_valid.text} | (({mask}) == 0)"
        (self._body if index.by_column else self._lines).append(f'tl.device_assert({condition}, "index out of range")')
        return self._assign(f"tl.where({is_valid.text}, {index.text}, 0)", *index[1:])

    def _mask(self, by_row: bool, by_column: bool) -> str | None:
        masks = [mask for mask, used in ((self._rows.mask, by_row), (self._columns.mask, by_column)) if mask and used]
        return " & ".join(masks) or None

    def _terms(self, access: Access) -> tuple[list[tuple[str, Extent]], bool, bool]:
        """The indices that an address depends on with their strides, and whether any is a row's, and a column's."""
        count = len(self.kernel.rows)
        of_rows = self._rows.terms(access.strides[:count])
        of_columns = self._columns.terms(access.strides[count:])
        return of_rows + of_columns, bool(of_rows), bool(of_columns)

    def _key(self, access: Access) -> tuple[Buffer, Hashable]:
        count = len(self.kernel.rows)
        columns = (access.strides[count:], self._columns.extents) if self._terms(access)[2] else None
        return access.buffer, (access.strides[:count], access.offset, columns)

    def _address(self, access: Access, terms: Sequence[tuple[str, Extent]]) -> str:
        size = self.parameters.size
        parts = [index if stride == 1 else f"{index} * {size(stride)}" for index, stride in terms]
        if access.offset != 0:
            parts.append(size(access.offset))
        offset = f" + ({' + '.join(parts)})" if len(parts) > 1 else "".join(f" + {part}" for part in parts)
        return self.parameters.pointer(access.buffer) + offset

    def _load(self, access: Access, gathered: list[_Value]) -> _Value:
        terms, by_row, by_column = self._terms(access)
        terms += [(value.text, stride) for value, (stride, _) in zip(gathered, access.gathered)]
        by_row = by_row or any(v.by_row for v in gathered)
        by_column = by_column or any(v.by_column for v in gathered)
        if access.buffer is POSITIONS:
            spell = self.parameters.wide_size
            steps = (f"tl.cast({index}, tl.int64) * {spell(stride)}" for index, stride in terms)
            return self._assign(
                " + ".join([f"tl.full((), {spell(access.offset)}, tl.int64)", *steps]), by_row, by_column
            )
        if not gathered and (held := self._held.get(self._key(access))) is not None:
            return held
        if access.buffer.storage in self._unflushed:
            self._lines.append("tl.debug_barrier()")  # another thread of the program may have written it
            self._unflushed.clear()
        self.loaded.add(access.buffer)
        arguments = self._address(access, terms), self._mask(by_row, by_column), self._eviction(access, by_column)
        value = self._assign(f"tl.load({', '.join(filter(None, arguments))})", by_row, by_column)
        if not gathered and (self._is_held or not by_column):
            self._held[self._key(access)] = value
        return value

    def _eviction(self, access: Access, by_column: bool) -> str | None:
        """The eviction policy of a load, such that the cache keeps a row until its last pass."""
        if by_column and not self._is_held and access.buffer in self._read_later:
            return 'eviction_policy="evict_last"'
        is_whole = self._loop.footprint(access) == self._loop.iterations
        return 'eviction_policy="evict_first"' if by_column and is_whole and access.buffer in self._streamed else None

    def _store(self, store: Store, value: _Value, dtype: torch.dtype, indices: Sequence[_Value]) -> None:
        """`indices` count only for a gathered store, whose value is a `place`."""
        access = store.access
        reduced = reduced_axes(store)
        terms, _, by_column = self._terms(access)
        terms += [(index.text, stride) for index, (stride, _) in zip(indices, access.gathered)]
        if access.buffer.is_input:
            storage = access.buffer.storage
            self._held = {key: held for key, held in self._held.items() if key[0].storage != storage}
        if reduced and reduced[0] < len(self.kernel.rows):
            self._store_across_rows(store, value, dtype, terms)
            return
        lines = self._body
        if reduced:
            value = self._reduce_columns(store, value, dtype)
            lines = self._finish
            if self.kernel.splits > 1:
                terms.append(("split", numel(self.kernel.rows)))
        if access.buffer not in self._unread:
            address = self._address(access, terms if self.kernel.rows else [*terms, ("x", 1)])
            lines.append(f"tl.store({', '.join(filter(None, (address, value.text, self._mask(True, by_column))))})")
        if (self._is_held or not by_column) and not access.gathered:
            self._held[self._key(access)] = value

    def _terms_of(self, value: _Value, dtype: torch.dtype, mask: str | None, is_single: bool) -> Terms:
        wide = operations.reduction_dtype(dtype)
        return Terms(
            operations.cast(value.text, dtype, wide), wide, (self.kernel.row_block, self._block), mask, is_single
        )

    def _reduce_columns(self, store: Store, value: _Value, dtype: torch.dtype) -> _Value:
        assert store.combine is not None
        kind = "moments" if store.combine in _MOMENTS else store.combine
        if kind == "amax" and any(s.combine == "shifted_exp_sum" and s.value == store.value for s in self._loop.stores):
            kind = "shifted_exp_sum"
        terms = self._terms_of(value, dtype, self._columns.mask, self._is_held)
        if not value.by_row:  # such as the norm of the row that a matrix is multiplied by
            terms = terms._replace(shape=(1, self._block))
        if (reduction := self._reductions.get((store.value, kind))) is None:
            reduction = self._reductions[store.value, kind] = self._start_reduction(kind, terms, dtype)
            self._lines += reduction.start
            self._body += reduction.step
            self._finish += reduction.finish
        result = _Value(f"v{next(self._serial)}", value.by_row)
        text = operations.cast(reduction.results[store.combine], terms.dtype, store.access.buffer.dtype)
        self._finish.append(f"{result.text} = {text}")
        return result

    def _start_reduction(self, kind: str, terms: Terms, source: torch.dtype) -> Reduction:
        name = f"s{next(self._serial)}"
        if kind == "shifted_exp_sum":  # a thread's own elements need no shuffle to share a maximum
            narrowest = min((access.buffer.dtype.itemsize for access in self._loop.reads), default=4)
            group = VECTOR_BYTES // max(narrowest, 2) if self.kernel.row_block == 1 else 1
            return reductions.exp_sum(name, terms, min(group, self._block))
        if kind != "moments":
            return reductions.plain(name, kind, terms, source, axis=1)
        count = numel(self._columns.extents)
        dtype = operations.DTYPES[terms.dtype]
        step = self._block * self.kernel.splits
        if self._is_held and self.kernel.splits == 1:
            counts = f"{terms.mask}.to({dtype})" if terms.mask else terms.constant(1)
        else:
            counts = (
                f"(({self._bound(count)} + {step - 1} - {self._first_column} - {self._lanes}) // {step}).to({dtype})"
            )
        total = f"tl.full((), {self.parameters.size(count)}, {dtype})" if self.kernel.splits == 1 else None
        return reductions.moments(name, terms, counts, total)

    def _store_across_rows(self, store: Store, value: _Value, dtype: torch.dtype, at: list[tuple[str, Extent]]) -> None:
        assert store.combine is not None
        terms = self._terms_of(value, dtype, self._rows.mask, is_single=False)
        reduction = reductions.plain(f"s{next(self._serial)}", store.combine, terms, dtype, axis=0)
        self._before += reduction.start
        self._lines += reduction.step
        result = operations.cast(reduction.results[store.combine], terms.dtype, store.access.buffer.dtype)
        at = [("program", numel(self._columns.extents)), *(at or [("tl.zeros((1, 1), tl.int32)", 1)])]
        arguments = self._address(store.access, at), result, self._columns.mask
        self._after.append(f"tl.store({', '.join(filter(None, arguments))})")


def _indented(lines: Iterable[str]) -> list[str]:
    return [INDENT + line for line in lines]
