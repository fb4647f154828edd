"""Functions that build values, and simplify them on the way."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from thunder_loops.graph.values import (
    Joined,
    Kept,
    Pointwise,
    Rearranged,
    Reduced,
    Reshaped,
    Stored,
    Value,
    Walk,
    walked,
)
from thunder_loops.ir.extents import Extent, contiguous_strides, estimate, numel
from thunder_loops.ir.indices import reshaped_strides
from thunder_loops.ir.loops import POSITIONS, Access, identity_of

__all__ = [
    "PAIRWISE", "Shape", "apply", "broadcast", "cast", "constant", "filled", "joined", "narrowed", "padded",
    "rearranged", "reduced", "reshaped", "resized", "row_major", "unreduced", "widened",
]  # fmt: skip

Shape = tuple[Extent, ...]

MAX_MULTIPLIED_POWER = 12  # each multiplication adds half an ulp of error
MAX_WRITTEN_OUT_TERMS = 9  # of a reduction that needs no loop
PAIRWISE = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_PREDICATES = frozenset(("eq", "ne", "lt", "le", "gt", "ge", "signbit"))


def constant(number: bool | int | float, dtype: torch.dtype) -> Value:
    """A number, with no dimensions."""
    kind = bool if dtype == torch.bool else float if dtype.is_floating_point else int
    return Pointwise((), dtype, (), "constant", kind(number))


def positions(shape: Shape, strides: Sequence[Extent], start: Extent = 0) -> Value:
    """An int64 tensor whose element is `start + sum(stride * index)`."""
    return Stored(shape, torch.int64, (), Access(POSITIONS, tuple(strides), start))


def row_major_positions(shape: Shape) -> Value:
    """Each element's position in row-major order."""
    return positions(shape, contiguous_strides(shape))


def scalar(extent: Extent, dtype: torch.dtype) -> Value:
    """An extent as a value with no dimensions."""
    return constant(extent, dtype) if isinstance(extent, int) else cast(positions((), (), extent), dtype)


def apply(op: str, *operands: Value, dtype: torch.dtype | None = None, attribute: Any = None) -> Value:
    """A pointwise instruction. Its dtype is the last operand's, or bool for a comparison, unless it is given."""
    shape = max((operand.shape for operand in operands), key=len)
    return Pointwise(shape, dtype or (torch.bool if op in _PREDICATES else operands[-1].dtype), operands, op, attribute)


def cast(value: Value, dtype: torch.dtype) -> Value:
    """The value in another dtype."""
    return value if value.dtype == dtype else apply("cast", value, dtype=dtype)


def widened(value: Value) -> Value:
    """The value in at least float32."""
    return cast(value, torch.promote_types(value.dtype, torch.float32))


def row_major(value: Value) -> Value:
    """The value, stored in row-major order."""
    return Kept(value.shape, value.dtype, (value,), is_row_major=True)


def power(base: Value, exponent: bool | int | float) -> Value:
    """A power with a constant exponent. It uses eager's formulas, which differ from `pow` at zeros and infinities."""
    is_float = base.dtype.is_floating_point
    if exponent == 0:
        return filled(base.shape, constant(1, base.dtype))
    if exponent in range(1, MAX_MULTIPLIED_POWER + 1):
        return _whole_power(base, int(exponent))
    if is_float and -exponent in range(1, MAX_MULTIPLIED_POWER + 1):
        return apply("reciprocal", _whole_power(base, int(-exponent)))
    if is_float and exponent in (0.5, -0.5):
        return apply("sqrt" if exponent > 0 else "rsqrt", base)
    return apply("pow", base, constant(exponent, base.dtype))


def _whole_power(base: Value, exponent: int) -> Value:
    if exponent == 1:
        return base
    root = _whole_power(base, exponent // 2)
    square = apply("mul", root, root)
    return apply("mul", square, base) if exponent % 2 else square


def rearranged(value: Value, shape: Shape, walks: Sequence[Walk]) -> Value:
    """A view of a value, with a walk for each of its dimensions."""
    if isinstance(value, Stored):
        return Stored(shape, value.dtype, (), walked(value.access, tuple(walks), len(shape)))
    if shape == value.shape and all(walk == Walk(dim) or shape[dim] == 1 for dim, walk in enumerate(walks)):
        return value
    return Rearranged(shape, value.dtype, (value,), tuple(walks))


def broadcast(value: Value, shape: Shape, dims: Sequence[int]) -> Value:
    """A value repeated to `shape`. Its own dimensions become `dims`."""
    # Where a symbolic size is 1 and the other is not the same, the trace has a guard that it stays 1.
    repeats = (size == 1 or (size != shape[dim] and estimate(size) == 1) for size, dim in zip(value.shape, dims))
    return rearranged(value, shape, [Walk(None if is_repeated else dim) for is_repeated, dim in zip(repeats, dims)])


def filled(shape: Shape, number: Value) -> Value:
    """A tensor with `number` in every element."""
    return broadcast(number, shape, ())


def narrowed(value: Value, dim: int, start: Extent, length: Extent) -> Value:
    """A slice of `length` elements along one dimension."""
    walks = [Walk(other, 1, start if other == dim else 0) for other in range(len(value.shape))]
    return rearranged(value, resized(value.shape, dim, length), walks)


def resized(shape: Shape, dim: int, length: Extent) -> Shape:
    """A shape with one size replaced."""
    return (*shape[:dim], length, *shape[dim + 1 :])


def reshaped(value: Value, shape: Shape) -> Value:
    """The same elements in another shape."""
    if isinstance(value, Reshaped):
        (value,) = value.operands
    if 0 in shape:
        return filled(shape, constant(0, value.dtype))
    if [size for size in shape if size != 1] == [size for size in value.shape if size != 1]:
        dims = (dim for dim, size in enumerate(shape) if size != 1)
        return rearranged(value, shape, [Walk(None if size == 1 else next(dims)) for size in value.shape])
    if isinstance(value, Stored) and (strides := reshaped_strides(value.shape, value.access.strides, shape)):
        return Stored(shape, value.dtype, (), value.access._replace(strides=tuple(strides)))
    return Reshaped(shape, value.dtype, (value,))


def joined(parts: Sequence[Value], dim: int) -> Value:
    """Concatenate values along a dimension."""
    kept = tuple(part for part in parts if part.shape[dim] != 0) or (parts[0],)
    if len(kept) == 1:
        return kept[0]
    return Joined(resized(kept[0].shape, dim, sum(part.shape[dim] for part in kept)), kept[0].dtype, kept, dim)


def padded(value: Value, padding: Sequence[tuple[Extent, Extent]], number: Value) -> Value:
    """Surround a value with `number`. `padding` has the counts before and after, for each dimension."""
    for dim, counts in reversed(list(enumerate(padding))):
        before, after = (filled(resized(value.shape, dim, count), number) for count in counts)
        value = joined([before, value, after], dim)
    return value


def scattered(part: Value, source: Value, dim: int, start: Extent, step: Extent) -> Value:
    """`part`, with `source` in place of a slice along one dimension."""
    count = source.shape[dim]
    size = part.shape[dim]
    if step != 1 and count not in (0, 1):
        # Take the elements in groups of `step`, placed so that they end within the tensor.
        place = max(estimate(start + step * count - size), 0)
        if place > estimate(start):
            part = scattered(part, narrowed(source, dim, 0, count - 1), dim, start, step)
            return scattered(part, narrowed(source, dim, count - 1, 1), dim, start + step * (count - 1), 1)
        start = start - place
        grouped = (*part.shape[:dim], count, step, *part.shape[dim + 1 :])
        groups = reshaped(narrowed(part, dim, start, count * step), grouped)
        groups = scattered(groups, reshaped(source, resized(grouped, dim + 1, 1)), dim + 1, place, 1)
        source = reshaped(groups, resized(part.shape, dim, count * step))
        count = count * step
    return joined(
        [narrowed(part, dim, 0, start), source, narrowed(part, dim, start + count, size - start - count)], dim
    )


def reduced(combine: str, value: Value, dims: Sequence[int]) -> Value:
    """Reduce over `dims` by `combine`. With very few terms it is written out as pointwise instructions."""
    kept = [dim for dim in range(len(value.shape)) if dim not in dims]
    shape = tuple(value.shape[dim] for dim in kept)
    sizes = [value.shape[dim] for dim in dims]
    if 0 in sizes:
        return filled(shape, constant(identity_of(combine, value.dtype), value.dtype))
    if combine in ("sum", "prod") and value.dtype in (torch.float16, torch.bfloat16):
        return cast(reduced(combine, cast(value, torch.float32), dims), value.dtype)
    if not all(isinstance(size, int) and size <= 4 for size in sizes) or estimate(numel(sizes)) > MAX_WRITTEN_OUT_TERMS:
        return Reduced(shape, value.dtype, (value,), combine, tuple(dims))
    # So few terms make no loop worth having. Written out, the reduction is pointwise and needs no memory.
    terms = [constant(0, value.dtype)] if combine == "sum" and value.dtype.is_floating_point else []  # -0.0 sums to 0.0
    for indices in itertools.product(*(range(estimate(size)) for size in sizes)):
        fixed = dict(zip(dims, indices))
        walks = [Walk(None, 1, fixed[d]) if d in fixed else Walk(kept.index(d)) for d in range(len(value.shape))]
        terms.append(rearranged(value, shape, walks))
    return functools.reduce(functools.partial(apply, PAIRWISE[combine]), terms)


def unreduced(value: Value, shape: Shape, dims: Sequence[int]) -> Value:
    """Broadcast a reduction's result back over the dimensions that it dropped."""
    return broadcast(value, shape, [dim for dim in range(len(shape)) if dim not in dims])
