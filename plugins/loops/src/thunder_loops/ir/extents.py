"""Sizes, strides and offsets: integers, or polynomials in numbers that are known only at run time.

The core's `Size` cannot serve here. Comparing or hashing one leaves a guard, and planning does both all the time, also
with unknowns that are not in the trace, such as the number of a task. An extent compares by structure.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from thunder_core.ir import layout

__all__ = [
    "Extent", "contiguous_strides", "dense_strides", "estimate", "exact_quotient", "extent_of", "known_at_most",
    "numel", "terms_of", "value_of",
]  # fmt: skip

_REMEMBERED = 4096  # results of arithmetic. A program has few distinct sizes, and planning combines them often


class Unknown(NamedTuple):
    """An integer that a kernel receives at run time."""

    name: str
    example: int  # for heuristics only
    is_positive: bool = False


Monomial: TypeAlias = tuple[Unknown, ...]


@dataclass(frozen=True, slots=True)
class Polynomial:
    """A sum of monomials with integer coefficients. It is never constant: arithmetic then gives an `int`."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Extent) -> Extent:
        return _sum(self, other)

    def __mul__(self, other: Extent) -> Extent:
        return _product(self, other)

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __str__(self) -> str:
        def spell(monomial: Monomial, coefficient: int) -> str:
            factors = [unknown.name for unknown in monomial]
            return "*".join(factors if factors and coefficient == 1 else [str(coefficient), *factors])

        text = " + ".join(spell(*term) for term in self.terms)
        return text if len(self.terms) == 1 else f"({text})"


Extent: TypeAlias = int | Polynomial


def extent_of(unknown: Unknown) -> Polynomial:
    """An unknown as a polynomial."""
    return Polynomial((((unknown,), 1),))


def terms_of(extent: Extent) -> tuple[tuple[Monomial, int], ...]:
    """The monomials of an extent, with their coefficients."""
    return extent.terms if isinstance(extent, Polynomial) else (((), extent),)


@functools.lru_cache(_REMEMBERED)
def _sum(a: Polynomial, b: Extent) -> Extent:
    return _collect([*a.terms, *terms_of(b)])


@functools.lru_cache(_REMEMBERED)
def _product(a: Polynomial, b: Extent) -> Extent:
    pairs = itertools.product(a.terms, terms_of(b))
    return _collect((tuple(sorted(left + right)), m * n) for (left, m), (right, n) in pairs)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Extent:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = sorted(term for term in sums.items() if term[1])
    return Polynomial(tuple(kept)) if any(monomial for monomial, _ in kept) else sums.get((), 0)


def numel(extents: Iterable[Extent]) -> Extent:
    """The number of elements in a shape."""
    result: Extent = 1
    for extent in extents:
        result = result * extent
    return result


def estimate(extent: Extent) -> int:
    """The value at trace time. It may steer a heuristic, and never a proof."""
    if isinstance(extent, int):
        return extent
    return sum(c * math.prod(unknown.example for unknown in monomial) for monomial, c in extent.terms)


def value_of(extent: Extent, values: Mapping[str, int]) -> int:
    """Evaluate an extent for these values of its unknowns."""
    return sum(c * math.prod(values[unknown.name] for unknown in monomial) for monomial, c in terms_of(extent))


def known_at_most(low: Extent, high: Extent) -> bool:
    """Whether `low <= high` on every call."""
    gap = high - low
    if isinstance(gap, int):
        return gap >= 0
    if not all(unknown.is_positive for monomial, _ in gap.terms for unknown in monomial):
        return False
    # Write each positive unknown as 1 + x: a polynomial in such x with no negative coefficient is not negative.
    shifted: Extent = 0
    for monomial, coefficient in gap.terms:
        shifted = shifted + coefficient * math.prod(extent_of(unknown) + 1 for unknown in monomial)
    return all(coefficient >= 0 for _, coefficient in terms_of(shifted))


def exact_quotient(dividend: Extent, divisor: Extent) -> Extent | None:
    """`dividend / divisor` if it is whole on every call."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor and dividend % divisor == 0 else None
    if divisor == 0:
        return None
    lead, lead_coefficient = _leading_term(divisor)
    quotient: Extent = 0
    while dividend != 0:
        monomial, coefficient = _leading_term(dividend)
        rest = list(monomial)
        for unknown in lead:
            if unknown not in rest:
                return None
            rest.remove(unknown)
        if coefficient % lead_coefficient:
            return None
        step = _collect([(tuple(rest), coefficient // lead_coefficient)])
        quotient = quotient + step
        dividend = dividend - step * divisor
    return quotient


def _leading_term(extent: Extent) -> tuple[Monomial, int]:
    return max(terms_of(extent), key=lambda term: (len(term[0]), term[0]))


def span(terms: Iterable[tuple[Extent, Extent]], offset: Extent) -> tuple[Extent, Extent] | None:
    """The least and greatest `offset + sum(stride * i)` for `(stride, extent)` terms, if every sign is known."""
    low = high = offset
    for stride, extent in terms:
        if known_at_most(0, stride):
            high = high + stride * (extent - 1)
        elif known_at_most(stride, 0):
            low = low + stride * (extent - 1)
        else:
            return None
    return low, high


def dense_strides(shape: Sequence[Extent], order: Iterable[int]) -> tuple[Extent, ...]:
    """The core's `dense_strides` for extents: no gaps, and the axes lie in `order`, innermost first."""
    sizes: Any = shape
    strides: Any = layout.dense_strides(sizes, list(order))
    return tuple(strides)


def contiguous_strides(shape: Sequence[Extent]) -> tuple[Extent, ...]:
    """Row-major strides."""
    return dense_strides(shape, reversed(range(len(shape))))
