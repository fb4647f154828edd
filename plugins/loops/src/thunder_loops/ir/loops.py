"""Loops over flat buffers.

A loop's body is straight-line code, and each address in it is a stride for every axis plus an offset. So
reordering, splitting or joining axes touches only strides, and the body has neither branches nor divisions.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import torch

from thunder_loops.ir.extents import Extent, estimate, numel

__all__ = ["ONLINE", "POSITIONS", "Access", "Body", "Buffer", "Loop", "copy_loop", "fill_loop", "identity_of"]


@dataclass(eq=False)
class Buffer:
    """Flat memory: a tensor that the caller passes, or a temporary."""

    name: str
    dtype: torch.dtype
    size: Extent
    role: Literal["input", "output", "temporary"] = "temporary"
    storage: Hashable = field(default_factory=object)  # buffers with equal storage may overlap in any way

    @property
    def is_input(self) -> bool:
        """Whether it is an argument of the region."""
        return self.role == "input"

    @property
    def is_temporary(self) -> bool:
        """Whether only the loops use it."""
        return self.role == "temporary"


class Access(NamedTuple):
    """The element at `offset + sum(stride * index)`, over the axes of a loop."""

    buffer: Buffer
    strides: tuple[Extent, ...]
    offset: Extent = 0
    gathered: tuple[tuple[Extent, Extent], ...] = ()  # a (stride, extent) for each index that is read from data


POSITIONS = Buffer("position", torch.int64, 0, "input")
"""A buffer that takes no memory: element `i` is `i`."""


class Instruction(NamedTuple):
    """One scalar operation. Its operands are earlier instructions, by number.

    Besides the pointwise primitives, which go by their own names, `op` is one of:

    ==============  =================  ==================================================================
    op              attribute          result
    ==============  =================  ==================================================================
    constant        a Python number    that number
    parameter       a name             a run-time number
    load            an `Access`        an element; each operand is one of its gathered indices
    cast                               the operand as `dtype`
    checked_index   an extent          the operand; if that is out of range 0, and the kernel raises
    place                              the first operand, for a store whose gathered index is the second
    multiply_add                       `a * b + c`, perhaps rounded only once
    uniform_philox                     a number in [0, 1) for the operands seed and position
    ==============  =================  ==================================================================
    """

    op: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()
    attribute: Any = None


def can_raise(op: str, dtype: torch.dtype) -> bool:
    """Whether an instruction checks an index or divides integers."""
    return op == "checked_index" or (op in ("div", "fmod", "remainder") and not dtype.is_floating_point)


class Store(NamedTuple):
    """Write a value. With `combine` (sum, prod, amax, amin or one of `ONLINE`), reduce it over the axes of stride 0."""

    access: Access
    value: int
    combine: str | None = None


ONLINE = ("mean", "squared_deviations", "shifted_exp_sum")
"""Reductions that keep more than one running value: of `x`, `(x - mean(x)) ** 2` and `exp(x - finite(amax(x)))`."""


def identity_of(combine: str, dtype: torch.dtype) -> bool | int | float:
    """The value that a reduction starts from."""
    if combine in ("sum", "prod"):
        return int(combine == "prod")
    if dtype == torch.bool:
        return combine == "amin"
    if dtype.is_floating_point:
        return math.inf if combine == "amin" else -math.inf
    return torch.iinfo(dtype).max if combine == "amin" else torch.iinfo(dtype).min


@dataclass(frozen=True, eq=False)
class Loop:
    """A box of iterations, outermost axis first, that may run in any order. Each loads before it stores."""

    extents: tuple[Extent, ...]
    instructions: tuple[Instruction, ...]
    stores: tuple[Store, ...]

    @cached_property
    def reads(self) -> tuple[Access, ...]:
        """The accesses of its loads from memory."""
        loads = (instruction.attribute for instruction in self.instructions if instruction.op == "load")
        return tuple(access for access in loads if access.buffer is not POSITIONS)

    @cached_property
    def writes(self) -> tuple[Access, ...]:
        """The accesses of its stores."""
        return tuple(store.access for store in self.stores)

    @cached_property
    def accesses(self) -> tuple[Access, ...]:
        """Every address, those of `POSITIONS` too; stores first."""
        return self.writes + tuple(i.attribute for i in self.instructions if i.op == "load")

    @cached_property
    def iterations(self) -> int:
        """An estimate of the number of iterations."""
        return math.prod(estimate(extent) for extent in self.extents)

    @cached_property
    def may_raise(self) -> bool:
        """Whether it checks an index or divides integers."""
        return any(can_raise(instruction.op, instruction.dtype) for instruction in self.instructions)

    def footprint(self, access: Access) -> int:
        """About how many different elements the access touches."""
        if access.gathered:
            return self.iterations
        return math.prod(estimate(e) for e, stride in zip(self.extents, access.strides) if stride != 0)

    def readdressed(self, extents: Iterable[Extent], change: Callable[[Access], Access]) -> Loop:
        """The same body over other extents, with `change` applied to every access."""
        instructions = (i._replace(attribute=change(i.attribute)) if i.op == "load" else i for i in self.instructions)
        stores = (store._replace(access=change(store.access)) for store in self.stores)
        return Loop(tuple(extents), tuple(instructions), tuple(stores))


@dataclass(frozen=True, eq=False)
class Matmul:
    """`result = left @ right`, over the axes `(*batch, rows, columns, depth)`.

    It is summed over the `taps`, each of which adds its two offsets to the operands'. So a convolution is one too.
    The loops of the `prologue` compute `right`, such as by dequantizing it. The first axis of each is the columns, so
    a target may compute just the columns that it is about to read.
    """

    extents: tuple[Extent, ...]
    left: Access
    right: Access
    result: Access
    taps: tuple[tuple[Extent, Extent], ...] = ((0, 0),)
    slides_left: bool = False  # whether `left` is the image that the taps move over, and `right` the weights
    prologue: tuple[Loop, ...] = ()

    @property
    def reads(self) -> tuple[Access, ...]:
        """The accesses to the operands, or to what the prologue makes one from."""
        return self.left, *([access for loop in self.prologue for access in loop.reads] or [self.right])

    @property
    def writes(self) -> tuple[Access, ...]:
        """The access to the result."""
        return (self.result,)

    @property
    def accesses(self) -> tuple[Access, ...]:
        """The accesses along its own axes."""
        return self.result, self.left, self.right

    def readdressed(self, extents: Iterable[Extent], change: Callable[[Access], Access]) -> Matmul:
        """The same product over other extents, with `change` applied to every access along them."""
        left, right, result = map(change, (self.left, self.right, self.result))
        return replace(self, extents=tuple(extents), left=left, right=right, result=result)

    def with_axes_joined(self) -> Matmul:
        """Drop the batch axes of one index, and join neighbours, up to the rows, that every access walks as one."""
        extents = list(self.extents)
        kept = [axis for axis, extent in enumerate(extents) if extent != 1 or axis >= len(extents) - 3]
        for outer, inner in list(itertools.pairwise(kept[:-2])):
            if all(a.strides[outer] == a.strides[inner] * self.extents[inner] for a in self.accesses):
                extents[inner] = extents[inner] * extents[outer]
                kept.remove(outer)
        return self.readdressed(
            (extents[axis] for axis in kept), lambda a: a._replace(strides=tuple(a.strides[axis] for axis in kept))
        )

    @property
    def row_axes(self) -> range:
        """The rows, and the batch axes before them along which `right` stays the same. Those are more rows."""
        first = stop = len(self.extents) - 2
        while first > 0 and self.right.strides[first - 1] == 0:
            first -= 1
        return range(first, stop)

    @property
    def rows(self) -> Extent:
        """How many rows meet one matrix of `right`."""
        return numel(self.extents[axis] for axis in self.row_axes)


@dataclass(frozen=True, eq=False)
class Sweep:
    """A box of iterations that must run in order along `axis`, and may in any order along the others.

    Without an `index`, it is a scan: `result` gets the running sums of `source`. With one, it is a scatter into a
    result that holds its other elements already: each element of `source` is written there, or with `adds` added, at
    `index * index_stride` further on. The indices have been checked.
    """

    extents: tuple[Extent, ...]
    axis: int
    source: Access
    result: Access
    index: Access | None = None
    index_stride: Extent = 0
    adds: bool = True

    @property
    def reads(self) -> tuple[Access, ...]:
        """The accesses that read. A scatter counts as reading its result, so that it follows what fills that."""
        return (self.source,) if self.index is None else (self.source, self.index, self.result)

    @property
    def writes(self) -> tuple[Access, ...]:
        """The access to the result."""
        return (self.result,)

    @property
    def accesses(self) -> tuple[Access, ...]:
        """Every access."""
        return tuple(dict.fromkeys(self.writes + self.reads))

    def readdressed(self, extents: Iterable[Extent], change: Callable[[Access], Access]) -> Sweep:
        """The same over other extents of the same axes, with `change` applied to every access."""
        index = None if self.index is None else change(self.index)
        return replace(
            self, extents=tuple(extents), source=change(self.source), result=change(self.result), index=index
        )


Step: TypeAlias = Loop | Matmul | Sweep
AnyStep = TypeVar("AnyStep", Loop, Matmul)


class Body:
    """Collects instructions, each distinct one once."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._numbers: dict[Hashable, int] = {}

    def add(self, op: str, dtype: torch.dtype, operands: Sequence[int] = (), attribute: Any = None) -> int:
        """Add an instruction unless it is there, and give its number."""
        instruction = Instruction(op, dtype, tuple(operands), attribute)
        key = (dtype, repr(attribute)) if op == "constant" else instruction  # 0.0 == -0.0, but they differ
        number = self._numbers.setdefault(key, len(self.instructions))
        if number == len(self.instructions):
            self.instructions.append(instruction)
        return number

    def load(self, access: Access) -> int:
        """Add a load, and give its number."""
        return self.add("load", access.buffer.dtype, (), access)

    def extend(self, loop: Loop, known: dict[Access, int] | None = None) -> list[Store]:
        """Add a loop's instructions and return its stores. A load of a `known` element is replaced by its value."""
        numbers: list[int] = []
        for op, dtype, operands, attribute in loop.instructions:
            if known and op == "load" and attribute in known:
                numbers.append(known[attribute])
            else:
                numbers.append(self.add(op, dtype, [numbers[operand] for operand in operands], attribute))
        return [store._replace(value=numbers[store.value]) for store in loop.stores]

    def loop(self, extents: Iterable[Extent], stores: Iterable[Store]) -> Loop:
        """Make a loop with this body."""
        return Loop(tuple(extents), tuple(self.instructions), tuple(stores))


def copy_loop(extents: Iterable[Extent], source: Access, destination: Access, combine: str | None = None) -> Loop:
    """A loop that copies elements, or reduces them by `combine`."""
    body = Body()
    value = body.load(source)
    if source.buffer.dtype != destination.buffer.dtype and combine is None:
        value = body.add("cast", destination.buffer.dtype, [value])
    return body.loop(extents, [Store(destination, value, combine)])


def placing_loop(extents: Iterable[Extent], source: Access, index: Access, destination: Access) -> Loop:
    """A loop that copies elements to a destination with one gathered index, which it checks."""
    body = Body()
    ((_, extent),) = destination.gathered
    checked = body.add("checked_index", torch.int64, [body.load(index)], extent)
    return body.loop(
        extents, [Store(destination, body.add("place", source.buffer.dtype, [body.load(source), checked]))]
    )


def fill_loop(extents: Iterable[Extent], destination: Access, number: bool | int | float) -> Loop:
    """A loop that stores one number everywhere."""
    body = Body()
    return body.loop(extents, [Store(destination, body.add("constant", destination.buffer.dtype, (), number))])
