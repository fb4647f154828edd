"""A matmul with very few rows as reductions, which fuse with what makes their operands and what reads their results.

Such a matmul is bound by reading its right operand, so it needs no tiles.
"""

from __future__ import annotations

import dataclasses
import functools

from thunder_loops.graph import builders
from thunder_loops.graph.values import Kept, Pointwise, Rearranged, Reduced, Stored, Value, Walk
from thunder_loops.ir.extents import Extent, numel

MAX_DEPTH = 24  # of the operations that each column of the result repeats, which is enough for any norm


class FewRows:
    """Writes the matmuls of one region. Those with the same left operand and width share its expression."""

    def __init__(self, repeats_norms: bool) -> None:
        self._repeats_norms = repeats_norms
        self._repeated: dict[tuple[Value, Extent], Value] = {}
        self._statistics: dict[Value, int] = {}
        self._kept = functools.cache(_kept)
        self._products: set[Value] = set()

    def matmul(self, a: Value, b: Value) -> Value:
        """`a @ b` in at least float32, as a matrix. `b` is one, and all but the last dimension of `a` are its rows."""
        depth, width = b.shape
        count = numel(a.shape[:-1])
        assert isinstance(count, int)
        terms = (width, depth)
        weights = builders.widened(builders.rearranged(b, terms, [Walk(1), Walk(0)]))
        if count == 1 and self._repeats_norms:
            rows = [builders.reshaped(self._for_each_column(a, width), terms)]
        else:
            kept = builders.reshaped(self._kept(a), (count, depth))
            rows = [builders.rearranged(kept, terms, [Walk(None, 1, row), Walk(1)]) for row in range(count)]
        sums = [builders.reduced("sum", builders.apply("mul", builders.widened(row), weights), [1]) for row in rows]
        self._products.update(sums)
        return builders.joined([builders.reshaped(total, (1, width)) for total in sums], 0)

    def _for_each_column(self, value: Value, width: Extent) -> Value:
        """The value with a new first dimension, along which it repeats.

        A norm of the row is computed again for each column. That costs less than a pass of its own, which all the
        columns would have to wait for.
        """
        if (value, width) not in self._repeated:
            shape = (width, *value.shape)
            if not self._is_repeated(value):
                repeated = builders.broadcast(self._kept(value), shape, range(1, len(shape)))
            else:
                is_number = (isinstance(value, Pointwise) and not operand.shape for operand in value.operands)
                operands = tuple(
                    operand if stays and not self._depth(operand) else self._spread(operand, value, width)
                    for operand, stays in zip(value.operands, is_number)
                )
                repeated = _with_first_dimension(dataclasses.replace(value, shape=shape, operands=operands))
            self._repeated[value, width] = repeated
        return self._repeated[value, width]

    def _spread(self, operand: Value, reader: Value, width: Extent) -> Value:
        repeated = self._for_each_column(operand, width)
        is_single = isinstance(reader, Pointwise) and not operand.shape
        return builders.broadcast(repeated, (width, *reader.shape), [0]) if is_single else repeated

    def _is_repeated(self, value: Value) -> bool:
        """Whether a value follows a statistic closely, or is so cheap that it needs no memory of its own."""
        if 0 < self._depth(value) <= MAX_DEPTH:
            return True
        tensors = {operand for operand in value.operands if operand.shape}
        is_cheap = isinstance(value, Rearranged) or (isinstance(value, Pointwise) and value.op in ("cast", "mul"))
        if not value.shape or not is_cheap or len(tensors) > 1 or self._depth(value):
            return False
        return not any(self._narrows(operand, value) for operand in tensors)

    def _narrows(self, operand: Value, value: Value) -> bool:
        return value.dtype.itemsize < operand.dtype.itemsize  # it is then the better one to keep

    def _depth(self, value: Value, allowance: int = MAX_DEPTH) -> int:
        """How many operations lead from the farthest statistic to the value, or 0 if none does within the allowance."""
        if value not in self._statistics:
            if not allowance or value in self._products or not isinstance(value, Pointwise | Rearranged | Reduced):
                return 0
            deepest = max((self._depth(operand, allowance - 1) for operand in value.operands), default=0)
            is_statistic = isinstance(value, Reduced) and numel(value.shape) == 1
            follows = deepest > 0 and not isinstance(value, Reduced)
            self._statistics[value] = deepest + 1 if is_statistic or follows else 0
        return self._statistics[value]


def _kept(value: Value) -> Value:
    if isinstance(value, Stored | Kept) or (isinstance(value, Pointwise) and not value.operands):
        return value
    return Kept(value.shape, value.dtype, (value,), is_row_major=False)


def _with_first_dimension(value: Value) -> Value:
    """Renumber the dimensions that a value refers to, now that it and its operands have one more in front."""
    if isinstance(value, Reduced):
        value.dims = tuple(dim + 1 for dim in value.dims)
    elif isinstance(value, Rearranged):
        value.walks = (
            Walk(0),
            *(walk if walk.dim is None else walk._replace(dim=walk.dim + 1) for walk in value.walks),
        )
    return value
