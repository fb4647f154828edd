"""Reductions that depend on another over the same terms: a variance on its mean, a softmax's sum on its maximum."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from thunder_loops.graph.builders import (
    MAX_WRITTEN_OUT_TERMS,
    apply,
    constant,
    rearranged,
    reduced,
    resized,
    scalar,
    unreduced,
)
from thunder_loops.graph.values import Pointwise, Rearranged, Reduced, Stored, Value, Walk
from thunder_loops.ir.extents import estimate, numel
from thunder_loops.target import Target

__all__ = ["combined_exp_sums", "combined_moments"]


def mean_and_squared_deviations(x: Value, dims: Sequence[int], target: Target) -> tuple[Value, Value]:
    """The mean, and the sum of the squared distances from it.

    If all terms are equal, those are exactly that term and 0.
    """
    terms = numel(x.shape[dim] for dim in dims)
    if target.has_online_reductions and not (isinstance(terms, int) and terms <= MAX_WRITTEN_OUT_TERMS):
        return _online("mean", x, dims), _online("squared_deviations", x, dims)
    sample = None if _has_spare_digits(x) else _sample(x, dims, target)
    centre = _finite_or_zero(_first_term(x, dims))
    if sample is not None:
        count = scalar(numel(sample.shape[dim] for dim in dims), x.dtype)
        centre = apply("add", centre, apply("div", reduced("sum", _minus(sample, centre, dims), dims), count))
    if sample is x:
        deviation = _minus(x, centre, dims)
        return centre, reduced("sum", apply("mul", deviation, deviation), dims)
    centre = _finite_or_zero(centre)  # or an infinite mean would become NaN
    deviation = _minus(x, centre, dims)
    total = reduced("sum", deviation, dims)
    shift = apply("div", total, scalar(terms, x.dtype))
    squares = apply("sub", reduced("sum", apply("mul", deviation, deviation), dims), apply("mul", total, shift))
    return apply("add", centre, shift), apply("maximum", squares, constant(0, x.dtype))


def combined_moments(counts: Value, means: Value, squares: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    """`mean_and_squared_deviations` of a whole from those of its parts. Any part but the first may be empty."""
    first = _finite_or_zero(_first_term(means, dims))
    weighted = reduced("sum", apply("mul", counts, _minus(means, first, dims)), dims)
    mean = apply("add", first, apply("div", weighted, reduced("sum", counts, dims)))
    distance = _minus(means, mean, dims)
    between = apply("mul", apply("mul", counts, distance), distance)
    return mean, reduced("sum", apply("add", squares, between), dims)


def online_exp_sum(terms: Value, dims: Sequence[int], target: Target) -> Value | None:
    """Rewrite a long sum of `exp(x - shift)` to run in the same pass that finds the shift.

    Gives `None` for other sums.
    """
    if not target.has_online_reductions or estimate(numel(terms.shape[d] for d in dims)) <= target.longest_cached_row:
        return None
    if not _is(terms, "exp", "approximate_exp") or not _is(difference := terms.operands[0], "sub"):
        return None
    x, shift = difference.operands
    if not isinstance(shift, Rearranged) or any(walk.dim in dims for walk in shift.walks) or not _awaits(shift, x):
        return None
    kept = [dim for dim in range(len(x.shape)) if dim not in dims]
    walks = [walk if walk.dim is None else walk._replace(dim=kept.index(walk.dim)) for walk in shift.walks]
    row_shift = rearranged(shift.operands[0], tuple(x.shape[dim] for dim in kept), walks)
    correction = apply("exp", apply("sub", _clamped_to_finite(_online("amax", x, dims)), row_shift))
    return apply("mul", _online("shifted_exp_sum", x, dims), correction)


def combined_exp_sums(maxima: Value, sums: Value, dims: Sequence[int]) -> Value:
    """The `shifted_exp_sum` of a whole from those of its parts."""
    shift = _clamped_to_finite(reduced("amax", maxima, dims))
    return reduced("sum", apply("mul", sums, apply("exp", _minus(_clamped_to_finite(maxima), shift, dims))), dims)


def _online(combine: str, x: Value, dims: Sequence[int]) -> Value:
    shape = tuple(size for dim, size in enumerate(x.shape) if dim not in dims)
    return Reduced(shape, x.dtype, (x,), combine, tuple(dims))


def _is(value: Value, *ops: str) -> bool:
    return isinstance(value, Pointwise) and value.op in ops


def _awaits(shift: Value, x: Value, depth: int = 8) -> bool:
    """Whether `shift` is a few steps from a reduction of `x`."""
    if isinstance(shift, Reduced):
        return shift.operands[0] is x
    return depth > 0 and any(_awaits(operand, x, depth - 1) for operand in shift.operands)


def _minus(x: Value, statistic: Value, dims: Sequence[int]) -> Value:
    return apply("sub", x, unreduced(statistic, x.shape, dims))


def _finite_or_zero(x: Value) -> Value:
    return apply("where", apply("lt", apply("abs", x), constant(math.inf, x.dtype)), x, constant(0, x.dtype))


def _clamped_to_finite(x: Value) -> Value:
    largest = torch.finfo(x.dtype).max
    return apply("minimum", apply("maximum", x, constant(-largest, x.dtype)), constant(largest, x.dtype))


def _first_term(x: Value, dims: Sequence[int]) -> Value:
    if 0 in x.shape:
        return reduced("sum", x, dims)
    kept = [dim for dim in range(len(x.shape)) if dim not in dims]
    walks = [Walk(None if dim in dims else kept.index(dim)) for dim in range(len(x.shape))]
    return rearranged(x, tuple(x.shape[dim] for dim in kept), walks)


def _has_spare_digits(x: Value) -> bool:
    """Whether `x` is a narrower float in float64. Any term will then do as the centre, and one pass is enough."""
    return x.dtype is torch.float64 and _is(x, "cast") and x.operands[0].dtype.is_floating_point


def _sample(x: Value, dims: Sequence[int], target: Target) -> Value:
    """The terms whose mean is the centre: all of them if they stay in cache for a second pass, or else every few.

    That centre is within `sqrt(step)` standard deviations of the mean for any data, so little precision is lost.
    """
    count = estimate(numel(x.shape[dim] for dim in dims))
    are_rows = min(dims, default=0) == len(x.shape) - len(dims)
    if isinstance(x, Stored) and are_rows:
        are_rows = sum(estimate(x.access.strides[dim] * (x.shape[dim] - 1)) for dim in dims) < 2 * count
    dim = next((dim for dim in sorted(dims) if isinstance(x.shape[dim], int) and estimate(x.shape[dim]) >= 16), None)
    longest = target.longest_cached_row if are_rows else target.longest_cached_column
    is_cached = estimate(numel(x.shape)) < target.cached_elements or count < longest
    if dim is None or is_cached:
        return x
    step = min(estimate(x.shape[dim]) // 2, 32)
    walks = [Walk(other, step if other == dim else 1) for other in range(len(x.shape))]
    return rearranged(x, resized(x.shape, dim, estimate(x.shape[dim]) // step), walks)
