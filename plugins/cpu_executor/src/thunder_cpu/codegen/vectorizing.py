"""Chooses the order of a loop's axes, the one that vectors run along, and how wide they are."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from thunder_cpu.codegen.phases import is_bounded
from thunder_cpu.llvm.memory import MAX_SHUFFLED_STRIDE
from thunder_cpu.processor import Processor
from thunder_cpu.target import cost_of, iteration_cost
from thunder_loops import POSITIONS, Access, Loop, Store
from thunder_loops.ir.axes import reordered
from thunder_loops.ir.extents import estimate

LOOP_OVERHEAD = 2  # in the units of `cost_of`
HORIZONTAL_REDUCTION = 8
WORTH_UNROLLING = 2048  # iterations; with fewer, compiling more code costs more than it can save


@dataclass(frozen=True)
class VectorLoop:
    """A loop with its axes in their final order, and the axis and the width of its vectors."""

    loop: Loop
    vector_axis: int | None
    lanes: int
    prefetches: tuple[Access, ...] = ()  # memory that another loop will need
    past_cache: tuple[Access, ...] = ()  # stores that go straight to memory

    def register_depth(self, store: Store) -> int:
        """How many axes lie outside the innermost ones that a store reduces over. Along those it stays in registers."""
        depth = len(self.loop.extents)
        while store.combine and depth and store.access.strides[depth - 1] == 0:
            depth -= 1
        return depth

    def updates_in_memory(self, store: Store) -> list[int]:
        """The axes along which a reduction has to read back what it has stored."""
        return [axis for axis in range(self.register_depth(store)) if store.combine and store.access.strides[axis] == 0]


def axes_read(loop: Loop) -> list[frozenset[int]]:
    """For each instruction, the axes that its value depends on."""
    axes: list[frozenset[int]] = []
    for instruction in loop.instructions:
        strides = instruction.attribute.strides if instruction.op == "load" else ()
        own = frozenset(axis for axis, stride in enumerate(strides) if stride != 0)
        axes.append(own.union(*(axes[operand] for operand in instruction.operands)))
    return axes


def vectorize(loop: Loop, processor: Processor, repeats: int = 1) -> VectorLoop:
    """Choose a loop's vector axis, width and order of axes. `repeats` is about how often a kernel runs it."""
    if not loop.extents:
        return VectorLoop(loop, None, 1)
    dependencies = axes_read(loop)
    varying = [instruction for instruction, axes in zip(loop.instructions, dependencies) if axes]
    native = processor.vector_bytes // _element_bytes([instruction.dtype for instruction in varying] or [torch.float32])
    axes = range(len(loop.extents))
    axis = min(reversed(axes), key=lambda axis: _cost(loop, dependencies, axis, native))
    inner = _axes_inside_vectors(loop, axis, native)
    order = [*(other for other in axes if other != axis and other not in inner), axis, *inner]
    is_hot = loop.iterations * repeats >= WORTH_UNROLLING or not all(map(is_bounded, loop.extents))
    lanes = native * (_unrolling(loop, axis, processor) if is_hot else 1)
    if isinstance(extent := loop.extents[axis], int):
        lanes = min(lanes, max(native, 2 ** int(math.log2(extent))), 2 ** math.ceil(math.log2(extent)))
    return VectorLoop(reordered(loop, order), order.index(axis), lanes)


def _element_bytes(dtypes: list[torch.dtype]) -> int:
    floats = [max(dtype.itemsize, 4) for dtype in dtypes if dtype.is_floating_point]
    return min(floats) if floats else min(max(dtype.itemsize for dtype in dtypes), 4)


def _access_cost(access: Access, axis: int, lanes: int) -> int:
    stride = access.strides[axis]
    if access.buffer is POSITIONS or stride in (0, 1):
        return 0
    return 2 * abs(stride) if isinstance(stride, int) and abs(stride) <= MAX_SHUFFLED_STRIDE else 2 * lanes


def _cost(loop: Loop, dependencies: list[frozenset[int]], axis: int, lanes: int) -> float:
    """Estimate the cost of one element, if vectors run along `axis`."""
    each_vector = 1
    each_run = LOOP_OVERHEAD
    for instruction, axes in zip(loop.instructions, dependencies):
        if axis not in axes:
            each_run += cost_of(instruction.op)
        elif instruction.op == "load" and any(axis in dependencies[index] for index in instruction.operands):
            each_vector += 3 * lanes
        else:
            each_vector += cost_of(instruction.op)
    each_vector += sum(_access_cost(access, axis, lanes) for access in loop.accesses)
    each_run += HORIZONTAL_REDUCTION * sum(access.strides[axis] == 0 for access in loop.writes)
    extent = max(estimate(loop.extents[axis]), 1 if is_bounded(loop.extents[axis]) else 4 * lanes)
    return (each_vector * math.ceil(extent / lanes) + each_run) / extent


def _axes_inside_vectors(loop: Loop, axis: int, lanes: int) -> list[int]:
    others = [other for other in range(len(loop.extents)) if other != axis]
    if any(access.strides[axis] == 0 for access in loop.writes):
        return [other for other in others if other > axis and all(a.strides[other] == 0 for a in loop.writes)]
    # A transposed operand is read a cache line at a time only if its own axis is innermost.
    for access in loop.reads + loop.writes:
        if _access_cost(access, axis, lanes) >= 2 * lanes and 1 in access.strides:
            return [access.strides.index(1)]
    # Reducing in registers walks across rows, which pays if the caller has asked for it or the rows are short.
    reduced = [other for other in others if all(access.strides[other] == 0 for access in loop.writes)]
    return [other for other in reduced if other > axis or estimate(loop.extents[axis]) <= 4 * lanes]


def _unrolling(loop: Loop, axis: int, processor: Processor) -> int:
    """How many registers a vector spans. Each is a chain of its own, which hides the latency of the others."""
    accumulators = sum(store.combine is not None for store in loop.stores)
    if any(instruction.op == "load" and instruction.operands for instruction in loop.instructions):
        return 1
    is_long = isinstance(loop.extents[axis], int) or estimate(loop.extents[axis]) >= 256  # or the tail would dominate
    has_long_chains = any(cost_of(instruction.op) >= cost_of("exp") for instruction in loop.instructions)
    if (
        is_long
        and accumulators <= 2
        and (iteration_cost(loop) <= 80 if has_long_chains else iteration_cost(loop) <= 8 and accumulators)
    ):
        return 4
    return (
        2
        if accumulators <= 4 and iteration_cost(loop) <= (200 if has_long_chains else 3 * processor.vector_registers)
        else 1
    )
