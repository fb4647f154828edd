"""Values: tensors that say how to compute any one of their elements from elements of their operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from thunder_loops.ir.extents import Extent
from thunder_loops.ir.loops import Access

__all__ = [
    "Graph",
    "Joined",
    "Kept",
    "MatmulValue",
    "Opaque",
    "Pointwise",
    "Rearranged",
    "Stored",
    "Strided",
    "Value",
    "Walk",
    "in_topological_order",
]


@dataclass(eq=False)
class Value:
    """A tensor in the graph. Its subclass says how it is computed."""

    shape: tuple[Extent, ...]
    dtype: torch.dtype
    operands: tuple[Value, ...]


@dataclass(eq=False)
class Stored(Value):
    """Elements that are in memory. The access has a stride for each dimension."""

    access: Access


@dataclass(eq=False)
class Pointwise(Value):
    """An instruction applied to operands of the same shape, or of no dimensions at all."""

    op: str
    attribute: Any = None


class Walk(NamedTuple):
    """An operand's index along one dimension: `start + step * index[dim]`, or just `start`."""

    dim: int | None
    step: Extent = 1
    start: Extent = 0


@dataclass(eq=False)
class Rearranged(Value):
    """A broadcast, transpose, slice, squeeze or flip, with a walk for each dimension of the operand."""

    walks: tuple[Walk, ...]


@dataclass(eq=False)
class Reshaped(Value):
    """The operand's elements in the same row-major order."""


@dataclass(eq=False)
class Joined(Value):
    """The operands, end to end."""

    dim: int


@dataclass(eq=False)
class Gathered(Value):
    """Elements of the first operand. The second has this value's shape, and holds checked indices.

    The walk that is `None` marks the dimension that they index.
    """

    walks: tuple[Walk | None, ...]


@dataclass(eq=False)
class Reduced(Value):
    """A reduction of the operand over `dims`."""

    combine: str
    dims: tuple[int, ...]


@dataclass(eq=False)
class MatmulValue(Value):
    """The matrix product of two operands with this value's batch dimensions.

    With several `taps`, it is a sum of products, for each of which the two operands lie further on in memory.
    """

    taps: tuple[tuple[Extent, Extent], ...] = ((0, 0),)
    slides_left: bool = False  # see `Matmul`


@dataclass(eq=False)
class Scanned(Value):
    """The operand's running sums along `dim`."""

    dim: int


@dataclass(eq=False)
class Scattered(Value):
    """The first operand, with the elements of the second written to it, or added.

    The third has the second's shape, and holds each element's checked index along `dim`.
    """

    dim: int
    adds: bool


@dataclass(eq=False)
class Opaque(Value):
    """The result of a step that only the target knows. `step` makes it, from the places of operands and result."""

    step: Callable[[Sequence[Access], Access], Any]


@dataclass(eq=False)
class Kept(Value):
    """The operand, which must be stored in memory."""

    is_row_major: bool


@dataclass(eq=False)
class Strided(Value):
    """A view of a value that is kept in row-major order."""

    strides: tuple[Extent, ...]


class Write(NamedTuple):
    """A write to an input. With a `position`, which is one index, the destination has a gathered stride for it."""

    value: Value
    destination: Access
    position: Value | None = None


@dataclass
class Graph:
    """A region's results and its writes to inputs, each with the place where it goes."""

    outputs: list[tuple[Value, Access]] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)  # to the inputs, in order, after all reads
    checks: list[Value] = field(default_factory=list)  # the values that may raise, whether or not anything reads them
    results: list[tuple[Value, ...]] = field(default_factory=list)  # of each primitive of the region
    memory: dict[Value, Access] = field(default_factory=dict)  # where lowering has put each stored value


def in_topological_order(roots: list[Value]) -> list[Value]:
    """The roots and all that they are computed from, operands first."""
    order: list[Value] = []
    seen: set[Value] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        value, is_finished = stack.pop()
        if is_finished:
            order.append(value)
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            stack += [(operand, False) for operand in reversed(value.operands)]
    return order


def walked(access: Access, walks: tuple[Walk, ...], rank: int) -> Access:
    """The access to a rearrangement, with `rank` dimensions, of stored elements."""
    strides: list[Extent] = [0] * rank
    offset = access.offset
    for stride, (dim, step, start) in zip(access.strides, walks):
        offset = offset + stride * start
        if dim is not None:
            strides[dim] = strides[dim] + stride * step
    return Access(access.buffer, tuple(strides), offset)
