"""Indices that are linear in a loop's axes, and what must be done to the axes to keep them so."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from thunder_loops.ir.extents import Extent, contiguous_strides, exact_quotient, known_at_most, span


@dataclass(eq=False, slots=True)
class Axis:
    """One axis of a loop, from 0 to `extent`. With an `instruction`, it is instead an index that was read from data."""

    extent: Extent
    instruction: int | None = None


class Index(NamedTuple):
    """A sum of axes, each times a step, and an offset."""

    terms: tuple[tuple[Axis, Extent], ...] = ()
    offset: Extent = 0

    def bounds(self) -> tuple[Extent, Extent] | None:
        """Its least and greatest value, if those are known."""
        return span(((step, axis.extent) for axis, step in self.terms), self.offset)

    def is_within(self, start: Extent, stop: Extent) -> bool:
        """Whether it is at least `start` and below `stop` on every call."""
        bounds = self.bounds()
        return bounds is not None and known_at_most(start, bounds[0]) and known_at_most(bounds[1] + 1, stop)

    def substituted(self, axis: Axis, replacement: Index) -> Index:
        """This index with another in the place of an axis."""
        parts = ((replacement if term is axis else along(term), step) for term, step in self.terms)
        return linear_combination(parts, self.offset)


def along(axis: Axis) -> Index:
    """The index that follows an axis."""
    return Index() if axis.extent == 1 else Index(((axis, 1),))


def linear_combination(parts: Iterable[tuple[Index, Extent]], offset: Extent = 0) -> Index:
    """The sum of indices, each times a factor, and an offset."""
    steps: dict[Axis, Extent] = {}
    for index, factor in parts:
        offset = offset + index.offset * factor
        for axis, step in index.terms:
            steps[axis] = steps.get(axis, 0) + step * factor
    return Index(tuple((axis, step) for axis, step in steps.items() if step != 0), offset)


class NotLinear(Exception):
    """No linear index reaches these elements."""


class FactorAxis(NotLinear):
    """The index would be linear if `axis` were two nested axes."""

    def __init__(self, axis: Axis, outer: Extent, inner: Extent) -> None:
        self.axis = axis
        self.outer = outer
        self.inner = inner


class CutAxis(NotLinear):
    """The index would be linear if the iterations of `axis` before `position` had a loop of their own."""

    def __init__(self, axis: Axis, position: Extent) -> None:
        self.axis = axis
        self.position = position


def matching_dims(old: Sequence[Extent], new: Sequence[Extent]) -> Iterator[tuple[list[int], list[int]]]:
    """Pair the shortest runs of dimensions of two shapes that hold the same elements, leaving out sizes of 1."""
    old_dims = [dim for dim, extent in enumerate(old) if extent != 1]
    new_dims = [dim for dim, extent in enumerate(new) if extent != 1]
    while old_dims or new_dims:
        old_sizes = list(itertools.accumulate((old[dim] for dim in old_dims), operator.mul))
        new_sizes = list(itertools.accumulate((new[dim] for dim in new_dims), operator.mul))
        matches = ((count, new_sizes.index(size) + 1) for count, size in enumerate(old_sizes, 1) if size in new_sizes)
        # With no match, a guard knows that the rest is equal, though the polynomials do not show it.
        old_count, new_count = next(matches, (len(old_dims), len(new_dims)))
        yield old_dims[:old_count], new_dims[:new_count]
        del old_dims[:old_count], new_dims[:new_count]


def reshaped_strides(old: Sequence[Extent], strides: Sequence[Extent], new: Sequence[Extent]) -> list[Extent] | None:
    """The strides of a view with the `new` shape, if there is one."""
    result: list[Extent] = [0] * len(new)
    for old_dims, new_dims in matching_dims(old, new):
        if any(strides[outer] != strides[inner] * old[inner] for outer, inner in itertools.pairwise(old_dims)):
            return None
        step = strides[old_dims[-1]] if old_dims else 0
        for dim in reversed(new_dims):
            result[dim], step = step, step * new[dim]
    return result


def reshaped_indices(indices: Sequence[Index], shape: Sequence[Extent], old: Sequence[Extent]) -> tuple[Index, ...]:
    """Where the element at `indices` was before it was reshaped from `old` to `shape`."""
    result = [Index()] * len(old)
    for old_dims, dims in matching_dims(old, shape):
        steps = contiguous_strides(tuple(shape[dim] for dim in dims))
        flat = linear_combination(zip((indices[dim] for dim in dims), steps))
        for dim in reversed(old_dims[1:]):
            flat, result[dim] = _divided(flat, old[dim])
        if old_dims:
            result[old_dims[0]] = flat
    return tuple(result)


def _divided(index: Index, divisor: Extent) -> tuple[Index, Index]:
    """The quotient and the remainder."""
    whole = []
    rest = []
    for axis, step in index.terms:
        if (quotient := exact_quotient(step, divisor)) is None:
            rest.append((axis, step))
        else:
            whole.append((axis, quotient))
    if isinstance(index.offset, int) and isinstance(divisor, int):
        carry: Extent = index.offset // divisor
    else:
        carry = exact_quotient(index.offset, divisor) or 0
    remainder = Index(tuple(rest), index.offset - carry * divisor)
    if remainder.is_within(0, divisor):
        return Index(tuple(whole), carry), remainder
    for axis, step in rest:
        inner = exact_quotient(divisor, step if known_at_most(0, step) else -step)
        outer = None if inner is None else exact_quotient(axis.extent, inner)
        if inner is not None and outer is not None and outer != 1 and axis.instruction is None:
            raise FactorAxis(axis, outer, inner)
    raise NotLinear


def locate(index: Index, extents: Sequence[Extent]) -> tuple[int, Index]:
    """Which of several parts, laid end to end, the index falls into, and where in that part."""
    start: Extent = 0
    for number, extent in enumerate(extents):
        stop = start + extent
        if index.is_within(start, stop):
            return number, Index(index.terms, index.offset - start)
        start = stop
    if len(index.terms) == 1 and index.terms[0][0].instruction is None:
        ((axis, step),) = index.terms
        boundary: Extent = 0
        for extent in extents[:-1]:
            boundary = boundary + extent
            position = _first_past(boundary - index.offset, step)
            if position is not None and known_at_most(1, position) and known_at_most(position + 1, axis.extent):
                raise CutAxis(axis, position)
    raise NotLinear


def _first_past(distance: Extent, step: Extent) -> Extent | None:
    """The first iteration that is on the other side of a boundary at `distance` from where the index starts."""
    if isinstance(distance, int) and isinstance(step, int):
        return -(-distance // step) if step > 0 else -distance // -step + 1
    return distance if step == 1 else None
