"""Decide which values are kept in memory, and in what layout. The others are computed where they are read."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable

from thunder_loops.extents import dense_strides, estimate
from thunder_loops.ir import cost_of
from thunder_loops.values import (
    Convolved,
    Gathered,
    Joined,
    Kept,
    Multiplied,
    Pointwise,
    Rearranged,
    Reduced,
    Stored,
    Value,
)

STORING_COST = 4  # of writing an element and reading it back, in the units of `cost_of`
MAX_DEPTH = 64  # of an expression, so that building it stays far from Python's recursion limit
MAX_READERS = 64

_SUMS = Reduced | Multiplied | Convolved


def choose_stored(values: list[Value], roots: set[Value]) -> set[Value]:
    """Store a value if computing it for each of its readers would cost more. The values come operands first."""
    stored = {value for value in values if value in roots or isinstance(value, _SUMS | Kept)}
    costs: dict[Value, int] = {}
    depths: dict[Value, int] = {}
    stages: dict[Value, int] = {}  # how many reductions in a row have to finish first
    for value in values:
        inlined = [operand for operand in value.operands if operand not in stored]
        costs[value] = min(_cost(value, [costs[operand] for operand in inlined]), 1000)
        depths[value] = 1 + max((depths[operand] for operand in inlined), default=0)
        if depths[value] > MAX_DEPTH:
            stored.add(value)
        stages[value] = max((stages[o] + isinstance(o, _SUMS) for o in value.operands), default=0)

    # Readers that are in the same stage and come through the same views will share a loop, and count once.
    readers: dict[Value, dict[Hashable, float]] = defaultdict(dict)
    paths: dict[Hashable, int] = {}
    for value in reversed(values):
        size = numel(value)
        repeats = sum(readers[value].values()) - size
        if isinstance(value, Pointwise | Gathered) and (
            repeats * costs[value] > size * STORING_COST or len(readers[value]) > MAX_READERS
        ):
            stored.add(value)
        reads = {("stage", stages[value]): size} if value in stored else readers[value]
        for operand in value.operands:
            if isinstance(operand, Stored):
                continue
            for path, count in reads.items():
                if isinstance(value, Rearranged | Gathered):
                    path = paths.setdefault((path, value.walks, estimate_shape(value)), len(paths))
                elif isinstance(value, Joined):
                    path = paths.setdefault((path, estimate_shape(operand)), len(paths))
                    count = count * numel(operand) / max(size, 1)
                elif isinstance(value, _SUMS):
                    count = numel(operand)
                if numel(operand) == 1:
                    count = 1  # it is hoisted out of every loop
                readers[operand][path] = max(count, readers[operand].get(path, 0))
    return stored


def _cost(value: Value, operand_costs: list[int]) -> int:
    if isinstance(value, Pointwise):
        return cost_of(value.op) + sum(operand_costs)
    if isinstance(value, Gathered):
        return 1 + sum(operand_costs)
    if isinstance(value, Rearranged) and numel(value) > numel(value.operands[0]):
        return 0  # what is broadcast will be stored itself, if it is costly
    return max(operand_costs, default=0)


def estimate_shape(value: Value) -> tuple[int, ...]:
    return tuple(estimate(extent) for extent in value.shape)


def numel(value: Value) -> int:
    return math.prod(estimate_shape(value))


def natural_strides(values: list[Value]) -> dict[Value, tuple[int, ...]]:
    """For each value, the strides of the memory that it mostly comes from. Stored alike, it needs no transposing."""
    strides: dict[Value, tuple[int, ...]] = {}
    for value in values:
        rank = len(value.shape)
        if isinstance(value, Stored):
            found = [abs(estimate(stride)) for stride in value.access.strides]
        elif isinstance(value, Pointwise | Joined) or (isinstance(value, Kept) and not value.is_row_major):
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
            found = [estimate(stride) for stride in dense_strides(value.shape)]
        strides[value] = tuple(0 if extent == 1 else stride for extent, stride in zip(value.shape, found))
    return strides


def dimension_order(strides: tuple[int, ...]) -> list[int]:
    """Outermost first. A dimension with no stride keeps its place."""
    strided = iter(sorted((dim for dim, stride in enumerate(strides) if stride), key=lambda dim: -strides[dim]))
    return [next(strided) if stride else dim for dim, stride in enumerate(strides)]
