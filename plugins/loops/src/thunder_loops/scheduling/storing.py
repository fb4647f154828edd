"""Decide which values are kept in memory, and in what layout. The others are computed where they are read."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from thunder_loops.graph.values import (
    Gathered,
    Joined,
    Kept,
    MatmulValue,
    Opaque,
    Pointwise,
    Rearranged,
    Reduced,
    Reshaped,
    Scanned,
    Scattered,
    Stored,
    Strided,
    Value,
)
from thunder_loops.ir.extents import contiguous_strides, estimate
from thunder_loops.target import Target

__all__ = ["natural_strides"]

MAX_DEPTH = 64  # of an expression, so that building it stays far from Python's recursion limit
MAX_READERS = 64

_SUMS = Reduced | MatmulValue | Scanned | Scattered | Opaque


def choose_stored(values: list[Value], roots: set[Value], target: Target) -> set[Value]:
    """Choose the values to store: those that would cost more to compute for each reader.

    `values` come operands first.
    """
    stored = {value for value in values if value in roots or isinstance(value, _SUMS | Kept)}
    stored |= _shared_with_matmuls(values)
    costs: dict[Value, int] = {}
    depths: dict[Value, int] = {}
    levels: dict[Value, int] = {}  # how many reductions in a row have to finish first
    for value in values:
        inlined = [operand for operand in value.operands if operand not in stored]
        costs[value] = min(_cost(value, [costs[operand] for operand in inlined], target), 1000)
        depths[value] = 1 + max((depths[operand] for operand in inlined), default=0)
        if depths[value] > MAX_DEPTH:
            stored.add(value)
        levels[value] = max((levels[o] + isinstance(o, _SUMS) for o in value.operands), default=0)
    if target.max_loads is not None:
        _limit_loads(values, stored, target.max_loads)

    # Readers that are in the same level and come through the same views will share a loop, and count once.
    readers: dict[Value, dict[Hashable, float]] = defaultdict(dict)
    paths: dict[Hashable, int] = {}
    for value in reversed(values):
        size = estimated_numel(value)
        repeats = sum(readers[value].values()) - size
        if isinstance(value, Pointwise | Gathered) and _pays_to_store(
            size, repeats, costs[value], levels[value], target
        ):
            stored.add(value)
        if isinstance(value, Pointwise | Gathered | Joined) and len(readers[value]) > MAX_READERS:
            stored.add(value)
        reads = {("level", levels[value]): size} if value in stored else readers[value]
        for operand, start in zip(value.operands, _starts(value)):
            if isinstance(operand, Stored):
                continue
            for path, count in reads.items():
                if isinstance(value, Rearranged | Gathered):
                    path = paths.setdefault((path, value.walks, estimated_shape(value)), len(paths))
                elif isinstance(value, Joined):
                    path = paths.setdefault((path, start, estimated_shape(operand)), len(paths))
                    count = count * estimated_numel(operand) / max(size, 1)
                elif isinstance(value, _SUMS):
                    count = estimated_numel(operand)
                if estimated_numel(operand) == 1:
                    count = 1  # it is hoisted out of every loop
                readers[operand][path] = max(count, readers[operand].get(path, 0))
    return stored


def _shared_with_matmuls(values: list[Value]) -> set[Value]:
    """The values that a matmul needs in memory through a view, and that others then do better to read from there."""
    readers = Counter(operand for value in values for operand in set(value.operands))
    shared: set[Value] = set()
    for left in (value.operands[0] for value in values if isinstance(value, MatmulValue)):
        while isinstance(left, Rearranged | Reshaped | Kept | Strided):
            (left,) = left.operands
        if isinstance(left, Pointwise) and left.shape and readers[left] > 1:
            shared.add(left)
    return shared


def _starts(value: Value) -> Iterable[int]:
    """Where each operand begins in the value."""
    if not isinstance(value, Joined):
        return itertools.repeat(0)
    return itertools.accumulate((estimate(part.shape[value.dim]) for part in value.operands), initial=0)


def _pays_to_store(size: int, repeats: float, cost: int, level: int, target: Target) -> bool:
    """Whether storing a value costs less than computing `repeats` of its elements again.

    A value that follows a reduction needs no loop of its own, since it can join that of its readers.
    """
    if level == 0 and cost <= target.free_cost:
        return False
    overhead = target.loop_cost if level == 0 and cost <= target.storing_cost else 0
    return repeats * cost > size * target.storing_cost + overhead


def _limit_loads(values: list[Value], stored: set[Value], limit: int) -> None:
    """Store operands, those that read most first, until no expression reads more than `limit` buffers."""
    loads: dict[Value, set[Hashable]] = {}

    def read_by(value: Value) -> set[Hashable]:
        return set().union(*({operand} if operand in stored else loads[operand] for operand in value.operands))

    for value in values:
        loads[value] = {value.access.buffer} if isinstance(value, Stored) else read_by(value)
        if isinstance(value, Joined) and len(loads[value]) > limit:
            stored.add(value)  # each part then has a loop of its own
            continue
        for operand in sorted(value.operands, key=lambda operand: -len(loads[operand])):
            if len(loads[value]) > limit:
                stored.add(operand)
                loads[value] = read_by(value)


def _cost(value: Value, operand_costs: list[int], target: Target) -> int:
    if isinstance(value, Pointwise):
        return target.cost_of(value.op) + sum(operand_costs)
    if isinstance(value, Gathered):
        return 1 + sum(operand_costs)
    if isinstance(value, Rearranged) and estimated_numel(value) > estimated_numel(value.operands[0]):
        return 0  # what is broadcast will be stored itself, if it is costly
    return max(operand_costs, default=0)


def estimated_shape(value: Value) -> tuple[int, ...]:
    """A value's shape for the traced sizes."""
    return tuple(estimate(extent) for extent in value.shape)


def estimated_numel(value: Value) -> int:
    """A value's number of elements for the traced sizes."""
    return math.prod(estimated_shape(value))


def natural_strides(values: list[Value]) -> dict[Value, tuple[int, ...]]:
    """For each value, the strides of the memory that it mostly comes from. Stored alike, it needs no transposing."""
    strides: dict[Value, tuple[int, ...]] = {}
    for value in values:
        rank = len(value.shape)
        if isinstance(value, Stored):
            found = [abs(estimate(stride)) for stride in value.access.strides]
        elif isinstance(value, Pointwise | Joined | Scanned) or (isinstance(value, Kept) and not value.is_row_major):
            candidates = [strides[operand] for operand in value.operands if len(operand.shape) == rank]
            found = list(min(candidates, key=lambda candidate: candidate.count(0), default=[0] * rank))
        elif isinstance(value, Rearranged):
            found = [0] * rank
            for walk, stride in zip(value.walks, strides[value.operands[0]]):
                if walk.dim is not None:
                    found[walk.dim] = stride
        elif isinstance(value, Reduced):
            found = [stride for dim, stride in enumerate(strides[value.operands[0]]) if dim not in value.dims]
        else:
            found = [estimate(stride) for stride in contiguous_strides(value.shape)]
        strides[value] = tuple(0 if extent == 1 else stride for extent, stride in zip(value.shape, found))
    return strides


def dimension_order(strides: tuple[int, ...]) -> list[int]:
    """The dimensions by their strides, outermost first. One with no stride keeps its place."""
    strided = iter(sorted((dim for dim, stride in enumerate(strides) if stride), key=lambda dim: -strides[dim]))
    return [next(strided) if stride else dim for dim, stride in enumerate(strides)]
