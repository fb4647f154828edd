"""The schedule of attention for a few queries: programs share a head's keys, and loops combine their results."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from thunder_loops import Access, Buffer, Extent, Loop, Target
from thunder_loops.graph import builders
from thunder_loops.graph.builders import Shape, apply
from thunder_loops.graph.values import Graph, Opaque, Stored, Value
from thunder_loops.ir.axes import in_memory_order
from thunder_loops.ir.extents import contiguous_strides, estimate, numel
from thunder_loops.scheduling.lowering import lower
from thunder_triton.schedule.kernels import Kernel, blocks_in, count_of, power_of_two

LEAST_BLOCK = 16  # along each axis of a product on tensor cores
KEY_BYTES = 8 << 10  # of one block of keys
FEW_BLOCKS = 4  # which one program reads in less time than another launch takes


@dataclass(frozen=True, eq=False)
class AttentionStep:
    """Attention between tensors in memory. Each access has the axes batch, head, position and feature."""

    shape: Shape  # of the result
    keys: Extent
    features: Extent
    scale: float
    query: Access
    key: Access
    value: Access
    mask: Access | None  # its last two axes are the queries and the keys
    result: Access

    @property
    def reads(self) -> tuple[Access, ...]:
        """The accesses to the operands."""
        return self.query, self.key, self.value, *([self.mask] if self.mask else [])

    @property
    def writes(self) -> tuple[Access, ...]:
        """The access to the result."""
        return (self.result,)


def attention_rule(
    shapes: Sequence[Shape], query: Value, key: Value, value: Value, mask: Value | None, scale: float
) -> Value:
    """The value for the primitive `attend`."""

    def step(operands: Sequence[Access], result: Access) -> AttentionStep:
        q, k, v, *masks = operands
        return AttentionStep(shapes[0], key.shape[2], key.shape[3], scale, q, k, v, next(iter(masks), None), result)

    return Opaque(shapes[0], query.dtype, (query, key, value, *([mask] if mask else [])), step)


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionKernel(Kernel):
    """Its rows are the heads of all batches, and its one column block is of keys. It has no loops.

    With several splits it stores `partials` in place of the result: for each query and split the largest score, the
    sum of the weights, and the weighted sum of the values.
    """

    step: AttentionStep
    partials: tuple[Access, ...] = ()

    @cached_property
    def reads(self) -> tuple[Access, ...]:
        return self.step.reads

    @cached_property
    def writes(self) -> tuple[Access, ...]:
        return self.partials or self.step.writes


def attention_kernel(step: AttentionStep, multiprocessors: int, target: Target) -> tuple[AttentionKernel, list[Loop]]:
    """The kernel, and the loops that must follow it if it is split."""
    heads = step.shape[:2]
    width = max(padded(step.features), padded(step.shape[3])) * step.key.buffer.dtype.itemsize
    block = max(power_of_two(estimate(step.keys), KEY_BYTES // width), LEAST_BLOCK)
    blocks = blocks_in(estimate(step.keys), block)
    splits = min(blocks, max(2 * multiprocessors // count_of(heads), 1)) if blocks > FEW_BLOCKS else 1
    kernel = AttentionKernel(heads, (), 1, (block,), warps=4, splits=splits, step=step)
    if splits == 1:
        return kernel, []
    shape = (*step.shape[:3], splits, step.shape[3])
    largest, totals, sums = (_partial(shape, has_features) for has_features in (False, False, True))
    graph = Graph(outputs=[(builders.cast(_combined(largest, totals, sums), step.result.buffer.dtype), step.result)])
    finishing = [in_memory_order(loop) for loop in lower(graph, target) if isinstance(loop, Loop)]
    return dataclasses.replace(kernel, partials=(largest.access, totals.access, sums.access)), finishing


def padded(extent: Extent) -> int:
    """The size of the block that holds all of an axis."""
    return max(power_of_two(estimate(extent)), LEAST_BLOCK)


def _partial(shape: Shape, has_features: bool) -> Stored:
    """What has no features repeats along them, so that all three are combined in the same rows."""
    own = shape if has_features else shape[:-1]
    strides = (*contiguous_strides(own), 0)[: len(shape)]
    return Stored(shape, torch.float32, (), Access(Buffer("partials", torch.float32, numel(own)), strides))


def _combined(largest: Value, totals: Value, sums: Value) -> Value:
    """The splits' results, each weighted by its share. A query that attends to nothing gives zeros."""
    shift = builders.unreduced(builders.reduced("amax", largest, [3]), largest.shape, [3])
    shares = apply("exp", apply("sub", largest, shift))
    total, weighted = (builders.reduced("sum", apply("mul", shares, terms), [3]) for terms in (totals, sums))
    zero, one = (builders.constant(number, torch.float32) for number in (0, 1))
    return apply("div", weighted, apply("where", apply("eq", total, zero), one, total))
