"""Names, sizes and indices, as a kernel's source spells them."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

from thunder_loops import Buffer, Extent
from thunder_loops.ir.extents import exact_quotient, numel, terms_of

INDENT = "    "


class Parameters:
    """The parameters of a Triton function. Buffers are named in order of use, so equal kernels have equal text."""

    def __init__(self) -> None:
        self.buffers: dict[Buffer, str] = {}
        self.sizes: dict[str, None] = {}  # the integers in addresses and bounds, which may have 32 bits
        self.values: dict[str, None] = {}  # the numbers that are computed on, which have 64

    def pointer(self, buffer: Buffer) -> str:
        """The name of a buffer's pointer."""
        return self.buffers.setdefault(buffer, f"p{len(self.buffers)}")

    def size(self, extent: Extent) -> str:
        """An extent as an expression, for an address or a bound."""
        self.sizes.update(dict.fromkeys(_unknowns(extent)))
        return _parenthesized(extent)

    def value(self, name: str) -> str:
        """The name of a run-time number that is computed on."""
        self.values[name] = None
        return f"{name}_value"

    def wide_size(self, extent: Extent) -> str:
        """An extent as an expression in 64 bits. It is for a position, which may be larger than any tensor."""
        return re.sub(r"n\d+", lambda name: self.value(name[0]), _parenthesized(extent))

    @property
    def names(self) -> list[str]:
        """The names of all the parameters, in order."""
        return [*self.buffers.values(), *self.sizes, *(f"{name}_value" for name in self.values)]


class Axes:
    """Several axes that are numbered together, a block at a time. It adds the lines that it needs to `lines`."""

    def __init__(
        self, name: str, extents: Sequence[Extent], first: str, lanes: str, block: int, parameters: Parameters
    ) -> None:
        self.name, self.extents = name, tuple(extents)
        self.lines = [f"{name} = {lanes}" if first == "0" else f"{name} = {first} + {lanes}"] if extents else []
        self._first = first
        self._block = block
        self._parameters = parameters
        self._indices: dict[tuple[int, int], str] = {(0, len(extents)): name}
        self.mask = None
        if extents and exact_quotient(count := numel(extents), block) is None:
            self.mask = f"{name}_mask"
            self.lines.append(f"{self.mask} = {name} < {parameters.size(count)}")

    def terms(self, strides: Sequence[Extent]) -> list[tuple[str, Extent]]:
        """Indices and their strides. Axes that follow each other in memory share an index, which saves divisions."""
        runs = collections.deque[tuple[int, int]]()
        for axis in reversed([axis for axis, stride in enumerate(strides) if stride != 0]):
            follows = runs and runs[0][0] == axis + 1 and strides[axis] == strides[axis + 1] * self.extents[axis + 1]
            runs.appendleft((axis, runs.popleft()[1] if follows else axis + 1))
        return [(self._index(start, end), strides[end - 1]) for start, end in runs]

    def _index(self, start: int, end: int) -> str:
        if (start, end) not in self._indices:
            step = numel(self.extents[end:])
            size = self._parameters.size
            is_uniform = step != 1 and self._first != "0" and exact_quotient(step, self._block) is not None
            index = (self._first if is_uniform else self.name) + (f" // {size(step)}" if step != 1 else "")
            self._indices[start, end] = f"{self.name}_{start}_{end}"
            wrapped = f" % {size(numel(self.extents[start:end]))}" if start else ""
            self.lines.append(f"{self._indices[start, end]} = {index}{wrapped}")
        return self._indices[start, end]


def _unknowns(extent: Extent) -> list[str]:
    return [unknown.name for monomial, _ in terms_of(extent) for unknown in monomial]


def _parenthesized(extent: Extent) -> str:
    text = str(extent)
    return text if text.isalnum() or text.startswith("(") else f"({text})"
