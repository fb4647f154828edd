"""A kernel as Triton source.

`x` numbers the rows of a block and `r` its columns. Each value has only the axes along which it varies, so what is the
same for a whole row is computed once, ahead of the loop over the row's blocks.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import torch

from thunder_loops import POSITIONS, Access, Buffer, Extent, Instruction, Loop, Store
from thunder_loops.extents import product
from thunder_loops.ir import identity_of
from thunder_triton import operations
from thunder_triton.scheduling import Kernel, reduced_axes

_INDENT = "    "


class Line(NamedTuple):
    """A store names its buffer, since it is dropped if every reader of a temporary got the value in a register."""

    text: str
    stores_to: Buffer | None = None


class _Value(NamedTuple):
    text: str
    by_row: bool = False
    by_column: bool = False


class _Axes(NamedTuple):
    """The index on each of several axes that are numbered together, and which lanes are within them."""

    indices: tuple[str, ...]
    mask: str | None


class KernelWriter:
    """With `is_wide`, addresses are computed in 64 bits."""

    def __init__(self, kernel: Kernel, is_wide: bool) -> None:
        self.kernel, self.loaded = kernel, set[Buffer]()
        self.checks_indices = False
        self._is_wide = is_wide
        self._serial = itertools.count()
        self._before: list[Line] = []  # the loop over blocks of rows, if there is one
        self._lines: list[Line] = []
        self._after: list[Line] = []
        self._held: dict[tuple[Buffer, Hashable], _Value] = {}  # the elements that are in registers, by address
        self._computed: dict[str, _Value] = {}  # the values that later loops can use, by expression
        self._held_columns: dict[tuple[Extent, ...], _Axes] = {}
        self._unflushed: set[Hashable] = set()  # the memory that has been written since the last barrier
        self._is_flat = not any(map(kernel.columns, kernel.loops))
        self._start()
        for loop, block in zip(kernel.loops, kernel.column_blocks):
            self._write_loop(loop, block)

    def body(self, buffers: Collection[Buffer]) -> list[str]:
        """It reads the variable `program`. Stores to buffers that are not listed are left out."""
        inner = [Line(_INDENT * (self.kernel.programs is not None) + text, buffer) for text, buffer in self._lines]
        return [text for text, buffer in (*self._before, *inner, *self._after) if buffer is None or buffer in buffers]

    def _start(self) -> None:
        kernel, count = self.kernel, product(self.kernel.rows)
        first = f"program * {kernel.row_block}"
        if kernel.splits > 1:
            self._before.append(Line(f"split = program % {kernel.splits}"))
            first = f"program // {kernel.splits} * {kernel.row_block}"
        if kernel.programs is not None:
            step = kernel.programs * kernel.row_block
            self._before.append(Line(f"for first in range({first}, {self._bound(count)}, {step}):"))
            first = "first"
        lanes = f"tl.arange(0, {kernel.row_block}){'' if self._is_flat else '[:, None]'}"
        self._rows = self._number_axes(self._lines, "x", f"{first} + {lanes}", kernel.rows, kernel.row_block)

    def _bound(self, extent: Extent) -> str:
        """Triton takes a literal between 2**31 and 2**32 as unsigned."""
        return f"tl.full((), {extent}, tl.int64)" if self._is_wide and isinstance(extent, int) else _spell(extent)

    def _number_axes(self, lines: list[Line], name: str, flat: str, extents: Sequence[Extent], block: int) -> _Axes:
        lines.append(Line(f"{name} = {flat}"))
        count, indices = product(extents), []
        for axis, extent in enumerate(extents if len(extents) > 1 else ()):
            step = product(extents[axis + 1 :])
            index = name + f" // {_spell(step)}" * (step != 1) + f" % {_spell(extent)}" * (axis > 0)
            indices.append(f"{name}_{axis}")
            lines.append(Line(f"{indices[-1]} = {index}"))
        if isinstance(count, int) and count % block == 0:
            return _Axes(tuple(indices or [name][: len(extents)]), None)
        lines.append(Line(f"{name}_mask = {name} < {_spell(count)}"))
        return _Axes(tuple(indices or [name][: len(extents)]), f"{name}_mask")

    def _write_loop(self, loop: Loop, block: int) -> None:
        columns = self.kernel.columns(loop)
        count = product(columns)
        self._block, self._column_extents = block, columns
        self._is_held = isinstance(count, int) and count <= block and self.kernel.splits == 1
        self._body = self._lines if self._is_held else []
        self._finish: list[Line] = []
        lanes = f"tl.arange(0, {block})[None, :]{'.to(tl.int64)' * self._is_wide}"
        name = f"r{next(self._serial)}"
        if not columns:
            self._columns = _Axes((), None)
        elif not self._is_held:
            self._columns = self._number_axes(self._body, name, f"start + {lanes}", columns, block)
        elif columns in self._held_columns:
            self._columns = self._held_columns[columns]
        else:
            ahead: list[Line] = []  # of the loop over rows, since a reduction across them is stored after it
            self._columns = self._held_columns[columns] = self._number_axes(ahead, name, lanes, columns, block)
            self._hoist(ahead)

        values: list[_Value] = []
        for instruction in loop.instructions:
            operands = [values[number] for number in instruction.operands]
            values.append(self._instruction(instruction, operands, loop))
        if any(access.buffer.is_input for access in loop.writes):
            self._body.append(Line("tl.debug_barrier()"))  # another thread may not yet have read the old value
        for store in loop.stores:
            self._store(store, values[store.value], loop.instructions[store.value].dtype)
        if not self._is_held:
            first = f"split * {block}" if self.kernel.splits > 1 else 0
            self._lines.append(
                Line(f"for start in range({first}, {self._bound(count)}, {self.kernel.splits * block}):")
            )
            self._lines += (Line(_INDENT + text, buffer) for text, buffer in self._body)
        self._lines += self._finish
        self._unflushed.update(access.buffer.storage for access in loop.writes)

    def _hoist(self, lines: list[Line]) -> None:
        place = len(self._before) - (self.kernel.programs is not None)
        self._before[place:place] = lines

    def _assign(self, expression: str, by_row: bool = False, by_column: bool = False) -> _Value:
        if expression in self._computed:
            return self._computed[expression]
        value = _Value(f"v{next(self._serial)}", by_row, by_column)
        (self._body if by_column else self._lines).append(Line(f"{value.text} = {expression}"))
        if (self._is_held or not by_column) and not expression.startswith("tl.load"):  # memory may change
            self._computed[expression] = value
        return value

    def _instruction(self, instruction: Instruction, operands: list[_Value], loop: Loop) -> _Value:
        op, dtype, numbers, attribute = instruction
        if op == "load":
            return self._load(attribute, operands)
        texts = [operand.text for operand in operands]
        varies = any(operand.by_row for operand in operands), any(operand.by_column for operand in operands)
        if op == "constant":
            return self._assign(operations.constant(attribute, dtype))
        if op == "parameter":
            return self._assign(f"tl.full((), {attribute}, {operations.DTYPES[dtype]})")
        if op == "checked_index":
            return self._checked(operands[0], attribute)
        source = loop.instructions[numbers[-1]].dtype
        text = operations.cast(texts[0], source, dtype) if op == "cast" else operations.apply(op, texts, source, dtype)
        return self._assign(text, *varies)

    def _checked(self, index: _Value, extent: Extent) -> _Value:
        """A bad index stops the device, as it does in eager. Until then it is 0, so that nothing else is read."""
        self.checks_indices = True
        is_valid = self._assign(f"({index.text} >= 0) & ({index.text} < {_spell(extent)})", *index[1:])
        mask = self._mask(*index[1:])
        condition = is_valid.text if mask is None else f"{is_valid.text} | (({mask}) == 0)"
        lines = self._body if index.by_column else self._lines
        lines.append(Line(f'tl.device_assert({condition}, "index out of range")'))
        return self._assign(f"tl.where({is_valid.text}, {index.text}, 0)", *index[1:])

    def _mask(self, by_row: bool, by_column: bool) -> str | None:
        masks = [mask for mask, used in ((self._rows.mask, by_row), (self._columns.mask, by_column)) if mask and used]
        return " & ".join(masks) or None

    def _terms(self, access: Access) -> tuple[list[tuple[str, Extent]], bool, bool]:
        """The indices that an address depends on with their strides, and whether any is a row's, and a column's."""
        count = len(self.kernel.rows)
        pairs = zip((*self._rows.indices, *self._columns.indices), access.strides, strict=True)
        by_row, by_column = (any(s != 0 for s in some) for some in (access.strides[:count], access.strides[count:]))
        return [(index, stride) for index, stride in pairs if stride != 0], by_row, by_column

    def _key(self, access: Access) -> tuple[Buffer, Hashable]:
        count = len(self.kernel.rows)
        columns = (access.strides[count:], self._column_extents) if self._terms(access)[2] else None
        return access.buffer, (access.strides[:count], access.offset, columns)

    def _load(self, access: Access, gathered: list[_Value]) -> _Value:
        terms, by_row, by_column = self._terms(access)
        terms += [(value.text, stride) for value, (stride, _) in zip(gathered, access.gathered)]
        by_row, by_column = by_row or any(v.by_row for v in gathered), by_column or any(v.by_column for v in gathered)
        if access.buffer is POSITIONS:
            first = f"tl.full((), {_spell_wide(access.offset)}, tl.int64)"
            steps = (f"{index}.to(tl.int64) * {_spell_wide(stride)}" for index, stride in terms)
            return self._assign(" + ".join([first, *steps]), by_row, by_column)
        if not gathered and (held := self._held.get(self._key(access))) is not None:
            return held
        if access.buffer.storage in self._unflushed:
            self._lines.append(Line("tl.debug_barrier()"))  # another thread of the program may have written it
            self._unflushed.clear()
        self.loaded.add(access.buffer)
        arguments = filter(None, (_address(access, terms), self._mask(by_row, by_column)))
        value = self._assign(f"tl.load({', '.join(arguments)})", by_row, by_column)
        if not gathered and (self._is_held or not by_column):
            self._held[self._key(access)] = value
        return value

    def _store(self, store: Store, value: _Value, dtype: torch.dtype) -> None:
        access, reduced = store.access, reduced_axes(store)
        terms, _, by_column = self._terms(access)
        if not self.kernel.rows:
            terms.append(("x", 1))  # it is 0, and gives the address the shape of a block
        if access.buffer.is_input:
            storage = access.buffer.storage
            self._held = {key: held for key, held in self._held.items() if key[0].storage != storage}
        if reduced and reduced[0] < len(self.kernel.rows):
            self._store_across_rows(store, value, dtype, terms)
            return
        lines = self._body
        if reduced:
            value, lines = self._reduce_columns(store, value, dtype), self._finish
            terms += [("split", product(self.kernel.rows))] * (self.kernel.splits > 1)
        arguments = filter(None, (_address(access, terms), value.text, self._mask(True, by_column)))
        lines.append(Line(f"tl.store({', '.join(arguments)})", access.buffer))
        if self._is_held or not by_column:
            self._held[self._key(access)] = value

    def _term(self, store: Store, value: _Value, dtype: torch.dtype, mask: str | None) -> tuple[str, str, torch.dtype]:
        """What a block adds to a reduction, the block that adds nothing, and their dtype."""
        assert store.combine is not None
        wide, shape = operations.reduction_dtype(dtype), (self.kernel.row_block, self._block)
        identity = operations.constant(identity_of(store.combine, dtype), wide)
        term = operations.cast(value.text, dtype, wide)
        term = term if mask is None else f"tl.where({mask}, {term}, {identity})"
        term = term if value.by_row and value.by_column else f"tl.broadcast_to({term}, {shape})"
        return term, f"tl.broadcast_to({identity}, {shape})", wide

    def _reduce_columns(self, store: Store, value: _Value, dtype: torch.dtype) -> _Value:
        assert store.combine is not None
        block, empty, wide = self._term(store, value, dtype, self._columns.mask)
        name = f"v{next(self._serial)}"
        if not self._is_held:
            self._lines.append(Line(f"{name}_so_far = {empty}"))
            total = operations.combined(store.combine, f"{name}_so_far", block, wide)
            self._body.append(Line(f"{name}_so_far = {total}"))
            block = f"{name}_so_far"
        result = operations.cast(operations.reduced(store.combine, block, 1, wide), wide, store.access.buffer.dtype)
        self._finish.append(Line(f"{name} = {result}"))
        return _Value(name, by_row=True)

    def _store_across_rows(
        self, store: Store, value: _Value, dtype: torch.dtype, terms: list[tuple[str, Extent]]
    ) -> None:
        assert store.combine is not None
        block, empty, wide = self._term(store, value, dtype, self._rows.mask)
        name = f"v{next(self._serial)}_so_far"
        self._hoist([Line(f"{name} = {empty}")])
        self._lines.append(Line(f"{name} = {operations.combined(store.combine, name, block, wide)}"))
        result = operations.cast(operations.reduced(store.combine, name, 0, wide), wide, store.access.buffer.dtype)
        terms = [("program", product(self._column_extents)), *(terms or [("tl.zeros((1, 1), tl.int32)", 1)])]
        arguments = filter(None, (_address(store.access, terms), result, self._columns.mask))
        self._after.append(Line(f"tl.store({', '.join(arguments)})", store.access.buffer))


def _address(access: Access, terms: Sequence[tuple[str, Extent]]) -> str:
    parts = [index if stride == 1 else f"{index} * {_spell(stride)}" for index, stride in terms]
    parts += [] if access.offset == 0 else [_spell(access.offset)]
    return access.buffer.name + (f" + ({' + '.join(parts)})" if len(parts) > 1 else "".join(f" + {p}" for p in parts))


def _spell(extent: Extent) -> str:
    text = str(extent)
    return text if text.isalnum() or text.startswith("(") else f"({text})"


def _spell_wide(extent: Extent) -> str:
    """A position is a value, and may be of any size, whatever the sizes of the tensors."""
    return re.sub(r"\bn\d+\b", r"tl.cast(\g<0>, tl.int64)", _spell(extent))
