"""Scatters and scans. Threads share the other axes, so equal indices are applied in order, as in eager."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

from thunder_cpu.codegen.phases import WORTH_THREADS, Phase, block_length, within_task
from thunder_cpu.codegen.routines import Routine
from thunder_cpu.llvm import dtypes, memory
from thunder_cpu.llvm.builder import Module, Value
from thunder_cpu.llvm.memory import SCALAR, Lanes
from thunder_cpu.math.operations import Context, emit_operation
from thunder_cpu.processor import Processor
from thunder_loops import Access, Buffer, Sweep
from thunder_loops.ir.extents import estimate, numel

_COST = 4  # of one element, in additions
_TASK_ELEMENTS = 1 << 14


def tile_sweep(sweep: Sweep, processor: Processor) -> list[Phase]:
    """Cut a sweep into tasks along its longest free axis."""
    work = numel(sweep.extents) * _COST
    free = [axis for axis, extent in enumerate(sweep.extents) if axis != sweep.axis and extent != 1]
    if not free or (isinstance(work, int) and work < WORTH_THREADS):
        return [Phase([_SweepJob(sweep, processor)], work)]
    axis = max(free, key=lambda axis: estimate(sweep.extents[axis]))
    extent = sweep.extents[axis]
    block = max(_TASK_ELEMENTS * estimate(extent) // max(estimate(numel(sweep.extents)), 1), 1)
    if sweep.result.strides[axis] == 1:
        block = -(-block // 64) * 64  # so that no two threads write to one cache line

    def in_task(access: Access) -> Access:
        return within_task(access._replace(strides=(access.strides[axis],)), 1, block)._replace(strides=access.strides)

    extents = [block_length(extent, block) if other == axis else size for other, size in enumerate(sweep.extents)]
    return [Phase([_SweepJob(sweep.readdressed(extents, in_task), processor)], work, (extent,), block)]


@dataclass(frozen=True)
class _SweepJob:
    sweep: Sweep
    processor: Processor
    may_raise = False
    writes_input = False

    @property
    def buffers(self) -> list[Buffer]:
        return [access.buffer for access in self.sweep.accesses]

    def structure(self, describe: Callable[[Access], Access]) -> Hashable:
        sweep = self.sweep
        return Sweep, sweep.extents, sweep.axis, sweep.index_stride, sweep.adds, *map(describe, sweep.accesses)

    def write(self, module: Module) -> Routine:
        function = Routine(module)
        sweep = self.sweep
        axes = list(range(len(sweep.extents)))
        if sweep.index is None:  # the running sum stays in a register
            axes.append(axes.pop(sweep.axis))
        self._nest(function, axes, {}, SCALAR)
        return function

    @property
    def _vector_axis(self) -> int | None:
        sweep = self.sweep
        last = len(sweep.extents) - 1
        is_uniform = sweep.index is None or sweep.index.strides[last] == 0
        return last if last != sweep.axis and is_uniform and sweep.result.strides[last] == 1 else None

    def _nest(self, function: Routine, axes: Sequence[int], indices: dict[int, Value], lanes: Lanes) -> None:
        if not axes:
            self._scatter(function, indices, lanes)
            return
        axis, *inner = axes
        extent = function.extent(self.sweep.extents[axis])
        if self.sweep.index is None and not inner:
            self._scan(function, indices, lanes)
        elif axis != self._vector_axis:
            function.loop(0, extent, lambda index, _: self._nest(function, inner, indices | {axis: index}, lanes))
        else:
            width = self.processor.vector_bytes // max(self.sweep.result.buffer.dtype.itemsize, 4)
            whole = extent & -width

            def run(start: int | Value, stop: int | Value, part: Lanes) -> None:
                function.loop(
                    start, stop, lambda i, _: self._nest(function, inner, indices | {axis: i}, part), (), width
                )

            run(0, whole, Lanes(width, width))
            run(whole, extent, Lanes(width, extent & (width - 1)))

    def _at(self, function: Routine, access: Access, indices: dict[int, Value]) -> Value:
        pointer = function.start_of(access)
        for axis, index in indices.items():
            pointer = pointer.offset(
                index * function.extent(access.strides[axis]), dtypes.memory_type(access.buffer.dtype)
            )
        return pointer

    def _load(self, function: Routine, access: Access, pointer: Value, lanes: Lanes) -> Value:
        dtype = access.buffer.dtype
        stride = 1 if lanes is SCALAR else function.extent(access.strides[-1])
        return dtypes.from_memory(memory.load(pointer, dtypes.memory_type(dtype), stride, lanes), dtype)

    def _add(self, dtype: torch.dtype, old: Value, new: Value) -> Value:
        assert isinstance(old.function, Routine)
        return emit_operation("add", dtype, [old, new], Context(dtype, self.processor, old.function.fail_if))

    def _scatter(self, function: Routine, indices: dict[int, Value], lanes: Lanes) -> None:
        sweep = self.sweep
        assert sweep.index is not None
        dtype = sweep.result.buffer.dtype
        index = self._at(function, sweep.index, indices).load("i64")
        target = self._at(function, sweep.result, indices)
        target = target.offset(index * function.extent(sweep.index_stride), dtypes.memory_type(dtype))
        value = self._load(function, sweep.source, self._at(function, sweep.source, indices), lanes)
        if sweep.adds:
            value = self._add(dtype, self._load(function, sweep.result, target, lanes), value)
        memory.store(target, dtypes.to_memory(value, dtype), 1, lanes)

    def _scan(self, function: Routine, indices: dict[int, Value], lanes: Lanes) -> None:
        sweep = self.sweep
        dtype = sweep.result.buffer.dtype
        wide = torch.float64 if dtype.is_floating_point else dtype

        def add_term(index: Value, carried: list[Value]) -> list[Value]:
            place = indices | {sweep.axis: index}
            term = self._load(function, sweep.source, self._at(function, sweep.source, place), lanes)
            total = self._add(wide, carried[0], dtypes.cast(term, dtype, wide))
            stored = dtypes.to_memory(dtypes.cast(total, wide, dtype), dtype)
            memory.store(self._at(function, sweep.result, place), stored, 1, lanes)
            return [total]

        zero = function.constant(0, dtypes.register_type(wide), lanes.width)
        function.loop(0, function.extent(sweep.extents[sweep.axis]), add_term, [zero])
