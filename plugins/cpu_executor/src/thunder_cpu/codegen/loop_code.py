"""Writes one loop. Each instruction goes outside all the axes that it does not depend on."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from thunder_cpu.codegen.phases import is_bounded
from thunder_cpu.codegen.routines import Routine
from thunder_cpu.codegen.vectorizing import VectorLoop, axes_read
from thunder_cpu.llvm import dtypes, memory
from thunder_cpu.llvm.builder import Module, Value
from thunder_cpu.llvm.memory import SCALAR, Lanes
from thunder_cpu.math.operations import Context, emit_operation
from thunder_cpu.processor import Processor
from thunder_cpu.runtime.launcher import Status
from thunder_loops import POSITIONS, Access, Extent, Instruction, Store
from thunder_loops.graph.builders import PAIRWISE
from thunder_loops.ir.extents import estimate, numel, terms_of
from thunder_loops.ir.loops import identity_of

MAX_FLOAT_TERMS = 1024
"""Rounding errors grow with the terms that are added one after another. Longer float sums are kept in double."""


def is_long_sum(store: Store, dtype: torch.dtype, terms: Extent, lanes: int = 1) -> bool:
    """Whether a float32 sum has so many terms for each lane that it must be kept in float64."""
    is_long = not is_bounded(terms) or estimate(terms) > MAX_FLOAT_TERMS * lanes
    return is_long and (store.combine, dtype) == ("sum", torch.float32)


def write_loop(schedule: VectorLoop, accumulating: Sequence[Store], module: Module, processor: Processor) -> Routine:
    """Write a loop as a routine. The `accumulating` stores combine their value with what is in memory."""
    writer = _LoopWriter(schedule, accumulating, Routine(module), processor)
    writer.write_from(0, SCALAR, {})
    return writer.function


Accumulators = dict[Store, Value]


class _LoopWriter:
    """Writes the axes of one loop from the outside in."""

    def __init__(
        self, schedule: VectorLoop, accumulating: Sequence[Store], function: Routine, processor: Processor
    ) -> None:
        self.schedule, self.loop = schedule, schedule.loop
        self.accumulating = accumulating
        self.function = function
        self.processor = processor
        self.depths = [max(axes, default=-1) + 1 for axes in axes_read(self.loop)]
        self.values: dict[int, Value] = {}
        self.indices: list[Value] = []

    def write_from(self, depth: int, lanes: Lanes, accumulators: Accumulators) -> Accumulators:
        """Write all that lies inside the first `depth` axes, and return the accumulators as they are after it."""
        for number, instruction in enumerate(self.loop.instructions):
            if self.depths[number] == depth:
                self.values[number] = self._compute(instruction, lanes)
        finishing = [store for store in self.loop.stores if self.schedule.register_depth(store) == depth]
        if depth == len(self.loop.extents):
            for access in self.schedule.prefetches:
                memory.prefetch(self._address(access), lanes.width * access.buffer.dtype.itemsize)
            accumulators = {store: self._accumulate(store, old, lanes) for store, old in accumulators.items()}
            self._store_all({store: self.values[store.value] for store in finishing}, lanes)
            return accumulators
        started = {store: self._start(store, depth, lanes) for store in finishing}
        accumulators = self._write_axis(depth, lanes, accumulators | started)
        self._store_all({store: accumulators.pop(store) for store in finishing}, lanes)
        return accumulators

    def _write_axis(self, axis: int, lanes: Lanes, accumulators: Accumulators) -> Accumulators:
        def iteration(index: Value, carried: Sequence[Value], lanes: Lanes) -> list[Value]:
            self.indices.append(index)
            updated = self.write_from(axis + 1, lanes, dict(zip(accumulators, carried)))
            self.indices.pop()
            return list(updated.values())

        function = self.function
        extent = self.function.extent(self.loop.extents[axis])
        carried = list(accumulators.values())
        if axis != self.schedule.vector_axis:
            return dict(zip(accumulators, function.loop(0, extent, lambda i, c: iteration(i, c, lanes), carried)))
        width = self.schedule.lanes
        whole = extent & -width
        rest = extent & (width - 1)
        carried = function.loop(0, whole, lambda i, c: iteration(i, c, Lanes(width, width)), carried, width)
        start = function.constant(whole) if isinstance(whole, int) else whole
        if isinstance(rest, Value):
            carried = function.update_if(rest > 0, carried, lambda: iteration(start, carried, Lanes(width, rest)))
        elif rest:
            carried = iteration(start, carried, Lanes(2 ** math.ceil(math.log2(rest)), rest))
        return dict(zip(accumulators, carried))

    def _compute(self, instruction: Instruction, lanes: Lanes) -> Value:
        op, dtype, numbers, attribute = instruction
        operands = [self.values[number] for number in numbers]
        if op == "constant":
            return dtypes.rounded(self.function.constant(attribute, dtypes.register_type(dtype)), dtype)
        if op == "parameter":
            return self.function.parameter(attribute, dtypes.register_type(dtype))
        if op == "load":
            return self._load(attribute, lanes, operands)
        if op == "checked_index":
            is_outside = operands[0].compare("uge", self.function.extent(attribute))
            self.function.fail_if(is_outside, Status.BAD_INDEX)
            return is_outside.select(0, operands[0])
        source = self.loop.instructions[numbers[-1]].dtype
        if op == "cast":
            return dtypes.cast(operands[0], source, dtype)
        return emit_operation(op, dtype, operands, Context(source, self.processor, self.function.fail_if, attribute))

    def _stride(self, access: Access) -> int | Value:
        """The distance in memory from one lane's element to the next."""
        axis = self.schedule.vector_axis
        return 0 if axis is None or axis >= len(self.indices) else self.function.extent(access.strides[axis])

    def _steps(self, access: Access) -> list[Value]:
        pairs = ((index, stride) for index, stride in zip(self.indices, access.strides) if stride != 0)
        return [index if stride == 1 else index * self.function.extent(stride) for index, stride in pairs]

    def _address(self, access: Access) -> Value:
        """The address of lane 0. The constant part comes last, so that neighbours in a stencil share the rest."""
        constant = dict(terms_of(access.offset)).get((), 0)
        pointer = self.function.start_of(access._replace(offset=access.offset - constant))
        steps: list[Value | int] = [*self._steps(access), constant]
        for step in steps:
            pointer = pointer.offset(step, dtypes.memory_type(access.buffer.dtype))
        return pointer

    def _load(self, access: Access, lanes: Lanes, gathered: Sequence[Value] = ()) -> Value:
        stride = self._stride(access)
        is_uniform = isinstance(stride, int) and stride == 0
        offsets = [index * self.function.extent(step) for index, (step, _) in zip(gathered, access.gathered)]
        if access.buffer is POSITIONS:
            first = sum(self._steps(access) + offsets, start=self.function.index(access.offset))
            return first if is_uniform else lanes.numbers(first) * stride + first
        pointer = self._address(access)
        type = dtypes.memory_type(access.buffer.dtype)
        if any(offset.lanes > 1 for offset in offsets):
            loaded = memory.gather(pointer, type, sum(offsets, start=lanes.numbers(pointer) * stride))
        else:
            for offset in offsets:
                pointer = pointer.offset(offset, type)
            loaded = memory.load(pointer, type, stride, SCALAR if is_uniform else lanes)
        return dtypes.from_memory(loaded, access.buffer.dtype)

    def _dtype(self, store: Store, value: Value) -> torch.dtype:
        """The dtype of a value on its way to a store. A long sum has been widened."""
        return torch.float64 if value.type == "double" else self.loop.instructions[store.value].dtype

    def _identity(self, store: Store, like: Value) -> Value:
        assert store.combine
        return like.like(identity_of(store.combine, self._dtype(store, like)))

    def _combine(self, store: Store, old: Value, new: Value) -> Value:
        assert store.combine
        dtype = self._dtype(store, old)
        return emit_operation(
            PAIRWISE[store.combine], dtype, [old, new], Context(dtype, self.processor, self.function.fail_if)
        )

    def _start(self, store: Store, depth: int, lanes: Lanes) -> Value:
        is_across_lanes = self.schedule.vector_axis is not None and self.schedule.vector_axis >= depth
        width = self.schedule.lanes if is_across_lanes else lanes.width
        dtype = self.loop.instructions[store.value].dtype
        if is_long_sum(store, dtype, numel(self.loop.extents[depth:]), width if is_across_lanes else 1):
            dtype = torch.float64
        return self._identity(store, self.function.constant(0, dtypes.register_type(dtype), width))

    def _accumulate(self, store: Store, old: Value, lanes: Lanes) -> Value:
        new = self.values[store.value].convert("fpext", old.type).spread(lanes.width)
        if self._is_across_lanes(store) and self.schedule.register_depth(store) <= (self.schedule.vector_axis or 0):
            new = self._only_active(store, new, lanes, old.lanes)
        return self._combine(store, old, new)

    def _is_across_lanes(self, store: Store) -> bool:
        axis = self.schedule.vector_axis
        return store.combine is not None and axis is not None and store.access.strides[axis] == 0

    def _only_active(self, store: Store, value: Value, lanes: Lanes, width: int) -> Value:
        """The value at `width`, with the reduction's identity in the lanes that do not count."""
        identity = self._identity(store, value)
        if isinstance(lanes.active, Value):
            return lanes.mask().select(value, identity)
        return value.shuffle([lane if lane < lanes.active else value.lanes for lane in range(width)], identity)

    def _store_all(self, values: dict[Store, Value], lanes: Lanes) -> None:
        finished = {store.access: self._finish(store, value, lanes) for store, value in values.items()}
        for access, group in _interleaved(list(finished), self.schedule.vector_axis).items():
            if isinstance(lanes.active, int):
                memory.store_interleaved(self._address(access), [finished.pop(member) for member in group], lanes)
        for access, value in finished.items():
            stride = self._stride(access)
            if isinstance(stride, int) and stride == 0:
                self._address(access).store(value.lane(0))
            elif access in self.schedule.past_cache and lanes.active == self.schedule.lanes:
                memory.store_past_cache(self._address(access), value.spread(lanes.width))
            else:
                memory.store(self._address(access), value, stride, lanes)

    def _finish(self, store: Store, value: Value, lanes: Lanes) -> Value:
        """Turn a store's value into what is written to memory."""
        dtype = store.access.buffer.dtype
        if self._is_across_lanes(store):
            if len(self.indices) > (self.schedule.vector_axis or 0):
                value = self._only_active(store, value.spread(lanes.width), lanes, lanes.width)
            while (half := value.lanes // 2) > 0:
                value = self._combine(store, value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        value = dtypes.cast(value, self._dtype(store, value), dtype)
        if store in self.accumulating:
            value = self._combine(store, self._load(store.access, lanes), value)
        return dtypes.to_memory(value, dtype)


def _interleaved(accesses: list[Access], axis: int | None) -> dict[Access, list[Access]]:
    """The groups of strided stores that fill each other's gaps, by their first member."""
    groups: dict[Access, list[Access]] = {}
    free = set(accesses)
    if axis is None:
        return groups
    for first in accesses:
        stride = first.strides[axis]
        if isinstance(stride, int) and 1 < stride <= len(accesses):
            group = [first._replace(offset=first.offset + gap) for gap in range(stride)]
            if free.issuperset(group):
                groups[first] = group
                free.difference_update(group)
    return groups
