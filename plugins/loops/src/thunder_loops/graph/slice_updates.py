"""A tensor that is filled or summed slice by slice, as `out[t] = h` in a loop and the gradient of `x[t]` are.

As nested values, each step would copy all that came before. A `SliceList` has the latest value of each slice instead.
"""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from thunder_core import BoundSymbol, TensorProxy
from thunder_core.ir.sizes import known_same_shape
from thunder_loops.graph.builders import apply, constant, joined, narrowed
from thunder_loops.graph.values import Value

MAX_SLICES_READ = 3  # by one slice. A wider one reads the whole, which is then kept in memory
_SLICES = ("slice", "slice_scatter")


class _Slice(NamedTuple):
    """Where one slice of a `SliceList` gets its elements."""

    source: Value
    start: int  # the place in the whole of the source's first element, which may lie before the slice
    is_sum: bool = False  # no element is -0.0, so adding a zero changes none


def _plus_zero(item: _Slice) -> _Slice:
    return item if item.is_sum else _Slice(apply("add", item.source, constant(0, item.source.dtype)), item.start, True)


@dataclass(frozen=True)
class SliceList:
    """A tensor as the values of its consecutive slices along one dimension."""

    dim: int
    bounds: tuple[int, ...]  # from 0 to the size
    items: tuple[_Slice, ...]
    is_sum: bool = False  # every slice is

    @staticmethod
    def of(value: Value, dim: int) -> SliceList:
        """A list with the whole value as its only slice."""
        size = value.shape[dim]
        assert isinstance(size, int)
        return SliceList(dim, (0, size), (_Slice(value, 0),))

    @cached_property
    def value(self) -> Value:
        """The whole tensor."""
        return self._between(0, self.bounds[-1])

    def part(self, start: int, stop: int) -> Value | None:
        """The elements from `start` to `stop`, or `None` if they lie in too many slices."""
        first, end = self._overlapped(start, stop)
        return self._between(start, stop) if end - first <= MAX_SLICES_READ else None

    def replaced(self, start: int, stop: int, source: Value, is_sum: bool = False) -> SliceList:
        """The list with `source` from `start` to `stop`."""
        first, end = self._overlapped(start, stop)
        before = first + (self.bounds[first] < start)
        after = end - (self.bounds[end] > stop)
        bounds = (*self.bounds[:before], start, stop, *self.bounds[after + 1 :])
        return SliceList(self.dim, bounds, (*self.items[:before], _Slice(source, start, is_sum), *self.items[after:]))

    def plus(self, start: int, stop: int, term: Value) -> SliceList | None:
        """The sum with a tensor that is `term` in this slice and zero elsewhere."""
        if (old := self.part(start, stop)) is None:
            return None
        is_sum = all(item.is_sum for item in self.items[slice(*self._overlapped(start, stop))])
        total = self if self.is_sum else dataclasses.replace(self, items=tuple(map(_plus_zero, self.items)))
        return dataclasses.replace(total.replaced(start, stop, apply("add", old, term), is_sum), is_sum=is_sum)

    def _overlapped(self, start: int, stop: int) -> tuple[int, int]:
        return bisect.bisect_right(self.bounds, start) - 1, bisect.bisect_left(self.bounds, stop)

    def _between(self, start: int, stop: int) -> Value:
        parts = []
        for number in range(*self._overlapped(start, stop)):
            low = max(self.bounds[number], start)
            high = min(self.bounds[number + 1], stop)
            item = self.items[number]
            parts.append(narrowed(item.source, self.dim, low - item.start, high - low))
        return joined(parts, self.dim)


class _Box(NamedTuple):
    """A slice along one dimension."""

    dim: int
    start: int
    stop: int


class SliceTranslator:
    """Translates the lines that change one slice of a tensor or read one back, where sizes are constants."""

    def __init__(self, lines: Sequence[BoundSymbol], values: dict[str, Value]) -> None:
        self._values = values
        self._slice_lists: dict[str, SliceList] = {}
        self._padded: dict[str, tuple[_Box, Value]] = {}  # short slices among zeros
        # What is read whole is kept in memory, and the next step starts from that.
        self._read_whole: set[str] = set()
        for line in lines:
            if line.sym.name != "add":
                operands = line.flat_proxy_args[1:] if line.sym.name in _SLICES else line.flat_proxy_args
                self._read_whole.update(operand.name for operand in operands)

    def value_of(self, name: str) -> Value:
        """The value of a proxy, joined from its slices if need be."""
        if name not in self._values:
            self._values[name] = self._slice_lists[name].value
        return self._values[name]

    def translate(self, line: BoundSymbol) -> bool:
        """Translate a line if it is of this kind, and say whether it was."""
        if line.sym.name == "pad":
            self._note_padding(line)
        if line.sym.name == "add":
            return self._add(line, *line.args) or self._add(line, *line.args[::-1])
        if line.sym.name not in _SLICES or (box := _only_slice(line.args[0].shape, *line.args[-3:])) is None:
            return False
        name = line.args[0].name
        if line.sym.name == "slice_scatter":
            source = self.value_of(line.args[1].name)
            self._slice_lists[line.output.name] = self._open(name, box.dim).replaced(box.start, box.stop, source)
            return True
        part = self._open(name, box.dim).part(box.start, box.stop) if name not in self._values else None
        if part is not None:
            self._values[line.output.name] = part
        return part is not None

    def _open(self, name: str, dim: int) -> SliceList:
        slices = self._slice_lists.get(name)
        if slices is None or slices.dim != dim or name in self._values or name in self._read_whole:
            return SliceList.of(self.value_of(name), dim)
        return slices

    def _note_padding(self, line: BoundSymbol) -> None:
        tensor, number, padding = line.args
        sizes = line.output.shape
        if repr(number) in ("0", "0.0") and all(
            type(count) is int and count >= 0 for pair in padding for count in pair
        ):
            starts = [before for before, _ in padding]
            stops = [size - after for size, (_, after) in zip(sizes, padding)]
            box = _only_slice(sizes, starts, stops, [1] * len(sizes))
            if box is not None and 4 * (box.stop - box.start) <= sizes[box.dim]:
                self._padded[line.output.name] = box, self.value_of(tensor.name)

    def _add(self, line: BoundSymbol, total: Any, term: Any) -> bool:
        if not (isinstance(total, TensorProxy) and isinstance(term, TensorProxy) and term.name in self._padded):
            return False
        box, value = self._padded[term.name]
        slices = self._open(total.name, box.dim).plus(box.start, box.stop, value)
        if slices is not None:
            self._slice_lists[line.output.name] = slices
        return slices is not None


def _only_slice(shape: Sequence[Any], starts: Sequence[Any], stops: Sequence[Any], steps: Sequence[Any]) -> _Box | None:
    """If the slice is whole along all dimensions but one, and along that is constant and has no gaps."""
    is_whole = (known_same_shape(given, (0, size, 1)) for size, *given in zip(shape, starts, stops, steps))
    partial = [dim for dim, whole in enumerate(is_whole) if not whole]
    if len(partial) != 1 or any(type(each[partial[0]]) is not int for each in (shape, starts, stops, steps)):
        return None
    box = _Box(partial[0], starts[partial[0]], stops[partial[0]])
    return box if steps[box.dim] == 1 and 0 <= box.start < box.stop <= shape[box.dim] else None
