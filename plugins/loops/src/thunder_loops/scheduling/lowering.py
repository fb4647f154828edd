"""From a graph of values to one loop for each value that is stored."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

from thunder_loops.graph.values import (
    Gathered,
    Graph,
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
    Walk,
    in_topological_order,
    walked,
)
from thunder_loops.ir.extents import Extent, contiguous_strides, dense_strides, estimate, numel
from thunder_loops.ir.indices import (
    Axis,
    CutAxis,
    FactorAxis,
    Index,
    NotLinear,
    along,
    linear_combination,
    locate,
    reshaped_indices,
    reshaped_strides,
)
from thunder_loops.ir.loops import (
    POSITIONS,
    Access,
    Body,
    Buffer,
    Loop,
    Matmul,
    Step,
    Store,
    Sweep,
    copy_loop,
    placing_loop,
)
from thunder_loops.scheduling.checks import unreached_checks
from thunder_loops.scheduling.storing import choose_stored, dimension_order, estimated_numel, natural_strides
from thunder_loops.target import Target

__all__ = ["lower"]

MAX_PIECES = 27  # that a loop is cut into to read through `cat` and `pad`; past that, they are stored
MAX_INSTRUCTIONS = 1000  # in all the pieces


def lower(graph: Graph, target: Target) -> list[Step]:
    """Give each stored value the loops or the matmul that compute it, in an order that is valid."""
    sources = [value for value, _ in graph.outputs]
    sources += [value for write in graph.writes for value in (write.value, write.position) if value]
    values = in_topological_order(sources)
    # Each of these is computed once more, as a twin that nothing reads, so that no other loop has to wait for it.
    checks = [dataclasses.replace(check) for check in unreached_checks(values, sources, graph.checks)]
    if checks:
        sources = [*checks, *sources]
        values = in_topological_order(sources)
    lowering = _Lowering(values, target)
    destinations: dict[Value, list[Access]] = {}
    for value, access in graph.outputs:
        destinations.setdefault(value, []).append(access)
    stored = choose_stored(values, set(sources), target)
    for value in values:
        for access in destinations.get(value, ()):
            lowering.compute(value, access)
            lowering.memory.setdefault(value, access)
        if value in stored:
            lowering.keep(value)
    # Every new value is computed aside before any input changes. Merging removes the detour where that is safe.
    written = {write.destination.buffer.storage for write in graph.writes}
    staged = [lowering.keep(write.value, is_private=True) for write in graph.writes]
    indices = [lowering.keep_number(write.position, written) if write.position else None for write in graph.writes]
    for source, index, (value, destination, _) in zip(staged, indices, graph.writes):
        if 0 in value.shape:
            continue
        if index is None:
            lowering.steps.append(copy_loop(value.shape, source, destination))
        else:
            repeated = index._replace(strides=(0,) * len(value.shape))
            lowering.steps.append(placing_loop(value.shape, source, repeated, destination))
    graph.memory = lowering.memory
    return lowering.steps


class _Piece(NamedTuple):
    """A box of iterations, and the element of a value that each one computes."""

    axes: tuple[Axis, ...]
    indices: tuple[Index, ...]
    unrolled: tuple[tuple[Index, ...], ...] = ()  # the terms that each iteration adds up, if there are several

    def replacing(self, axis: Axis, axes: Sequence[Axis], index: Index) -> _Piece:
        place = self.axes.index(axis)
        indices, *unrolled = (
            tuple(old.substituted(axis, index) for old in each) for each in (self.indices, *self.unrolled)
        )
        return _Piece((*self.axes[:place], *axes, *self.axes[place + 1 :]), indices, tuple(unrolled))

    def unrolling(self, axis: Axis) -> _Piece:
        """Without a short axis of a sum, such as the one over the two halves of a byte of 4-bit weights."""
        fixed = [self.replacing(axis, (), Index((), position)) for position in range(estimate(axis.extent))]
        return fixed[0]._replace(unrolled=tuple(piece.indices for piece in fixed))

    def factored(self, need: FactorAxis) -> _Piece:
        outer = Axis(need.outer)
        inner = Axis(need.inner)
        return self.replacing(
            need.axis, (outer, inner), linear_combination([(along(outer), need.inner), (along(inner), 1)])
        )


class _NotAddressable(Exception):
    """The elements of `value` cannot be reached from the piece as it is."""

    def __init__(self, value: Value, reason: NotLinear) -> None:
        self.value = value
        self.reason = reason


class _Lowering:
    """The steps so far, and where each stored value is."""

    def __init__(self, values: list[Value], target: Target) -> None:
        self._unrolled_extents = range(2, target.unrolled_terms + 1)
        self.steps: list[Step] = []
        self.memory: dict[Value, Access] = {value: value.access for value in values if isinstance(value, Stored)}
        self._natural_strides = natural_strides(values)

    def keep(self, value: Value, is_private: bool = False) -> Access:
        """Put the value in memory if it is not there. With `is_private`, an input's memory will not do."""
        access = self.find(value)
        if access is None or (is_private and access.buffer.is_input) or access.buffer is POSITIONS:
            strides = dense_strides(value.shape, reversed(dimension_order(self._natural_strides[value])))
            access = Access(Buffer("temporary", value.dtype, numel(value.shape)), strides)
            self.compute(value, access)
        self.memory[value] = access
        return access

    def keep_number(self, value: Value, written: Container[Hashable]) -> Access:
        """Put a value with no dimensions where none of the writes to these storages changes it."""
        access = self.keep(value)
        return self.keep(value, is_private=True) if access.buffer.storage in written else access

    def find(self, value: Value) -> Access | None:
        """Where the value is, if it is in memory or a view of something that is."""
        if value in self.memory or not isinstance(value, Rearranged | Reshaped | Kept | Strided):
            return self.memory.get(value)
        (operand,) = value.operands
        if (base := self.find(operand)) is None:
            return None
        if isinstance(value, Strided):
            return base._replace(strides=value.strides)
        if isinstance(value, Kept):
            is_dense = all(
                n == 1 or a == b for n, a, b in zip(value.shape, base.strides, contiguous_strides(value.shape))
            )
            return base if is_dense or not value.is_row_major else None
        if isinstance(value, Rearranged):
            return walked(base, value.walks, len(value.shape))
        strides = reshaped_strides(operand.shape, base.strides, value.shape)
        return None if strides is None else base._replace(strides=tuple(strides))

    def compute(self, value: Value, destination: Access) -> None:
        if 0 in value.shape:
            return
        if self.find(value) is not None:
            self._add_loops(value, destination)
        elif isinstance(value, Reduced):
            (operand,) = value.operands
            kept = iter(destination.strides)
            strides = tuple(0 if dim in value.dims else next(kept) for dim in range(len(operand.shape)))
            self._add_loops(operand, destination._replace(strides=strides), value.combine)
        elif isinstance(value, MatmulValue):
            self._add_matmul(value, destination)
        elif isinstance(value, Scanned):
            self.steps.append(Sweep(value.shape, value.dim, self._in_memory(value.operands[0]), destination))
        elif isinstance(value, Scattered):
            self._add_scatter(value, destination)
        elif isinstance(value, Opaque):
            self.steps.append(value.step(list(map(self._in_memory, value.operands)), destination))
        elif isinstance(value, Kept):
            self.compute(value.operands[0], destination)
        elif isinstance(value, Joined):
            for part in value.operands:
                self.compute(part, destination)
                shift = part.shape[value.dim] * destination.strides[value.dim]
                destination = destination._replace(offset=destination.offset + shift)
        elif isinstance(value, Reshaped):
            self._compute_reshaped(value, destination)
        else:
            self._add_loops(value, destination)

    def _in_memory(self, value: Value) -> Access:
        """Keep a value, or only what it repeats."""
        self.keep(_what_is_repeated(value))
        return self.keep(value)

    def _add_scatter(self, value: Scattered, destination: Access) -> None:
        base, source, index = value.operands
        self.compute(base, destination)
        stride = destination.strides[value.dim]
        result = destination._replace(
            strides=tuple(0 if dim == value.dim else n for dim, n in enumerate(destination.strides))
        )
        operands = self._in_memory(source), result, self._in_memory(index)
        self.steps.append(Sweep(source.shape, value.dim, *operands, stride, value.adds))

    def _compute_reshaped(self, value: Reshaped, destination: Access) -> None:
        (operand,) = value.operands
        strides = reshaped_strides(value.shape, destination.strides, operand.shape)
        if strides is None:
            self._add_loops(value, destination)
        else:
            self.compute(operand, destination._replace(strides=tuple(strides)))

    def _add_matmul(self, value: MatmulValue, destination: Access) -> None:
        for operand in value.operands:
            self.keep(_what_is_repeated(operand))
        axes = tuple(Axis(extent) for extent in (*value.shape, value.operands[0].shape[-1]))
        piece = _Piece(axes, tuple(map(along, axes)))
        while True:
            expression = _Expression(self, piece.axes)
            *batch, row, column, depth = piece.indices
            places = (*batch, row, depth), (*batch, depth, column)
            try:
                loads = [expression.element(operand, place) for operand, place in zip(value.operands, places)]
                break
            except _NotAddressable as failure:
                if isinstance(failure.reason, FactorAxis) and failure.reason.axis in piece.axes[:-3]:
                    piece = piece.factored(failure.reason)
                else:
                    self.keep(failure.value)
        left, right = (expression.body.instructions[load].attribute for load in loads)
        result, _ = expression.address(destination, (*batch, row, column))
        extents = tuple(axis.extent for axis in piece.axes)
        self.steps.append(Matmul(extents, left, right, result, value.taps, value.slides_left))

    def _add_loops(self, value: Value, destination: Access, combine: str | None = None) -> None:
        while True:
            try:
                self.steps += self._build_loops(value, destination, combine)
                return
            except _NotAddressable as failure:
                self.keep(failure.value)

    def _build_loops(self, value: Value, destination: Access, combine: str | None) -> list[Loop]:
        """Reshape the iterations until every index is linear. Raises `_NotAddressable` if that fails."""
        axes = tuple(Axis(extent) for extent in value.shape)
        pending = [_Piece(axes, tuple(along(axis) for axis in axes))]
        loops: list[Loop] = []
        while pending:
            piece = pending.pop()
            expression = _Expression(self, piece.axes)
            target, _ = expression.address(destination, piece.indices)
            try:
                terms = [expression.element(value, indices) for indices in piece.unrolled or [piece.indices]]
                total = functools.reduce(lambda a, b: expression.body.add("add", value.dtype, (a, b)), terms)
                store = Store(target, total, combine)
                loops.append(expression.body.loop((axis.extent for axis in piece.axes), [store]))
            except _NotAddressable as failure:
                reason = failure.reason
                if isinstance(reason, FactorAxis):
                    pending.append(piece.factored(reason))
                    continue
                pieces = len(loops) + len(pending) + 2
                size = pieces * max((len(loop.instructions) for loop in loops), default=0)
                if not isinstance(reason, CutAxis) or pieces > MAX_PIECES or size > MAX_INSTRUCTIONS:
                    raise
                if combine and target.strides[piece.axes.index(reason.axis)] == 0:
                    if combine != "sum" or reason.axis.extent not in self._unrolled_extents or piece.unrolled:
                        raise  # a reduction is one loop
                    pending.append(piece.unrolling(reason.axis))
                    continue
                head = Axis(reason.position)
                tail = Axis(reason.axis.extent - reason.position)
                pending.append(piece.replacing(reason.axis, (tail,), along(tail)._replace(offset=reason.position)))
                pending.append(piece.replacing(reason.axis, (head,), along(head)))
        return loops


class _Expression:
    """Builds the body of one loop."""

    def __init__(self, lowering: _Lowering, axes: tuple[Axis, ...]) -> None:
        self.body = Body()
        self.element = functools.cache(self._element)
        self._lowering = lowering
        self._axes = axes
        self._data_axis = functools.cache(Axis)

    def address(self, tensor: Access, indices: Sequence[Index]) -> tuple[Access, list[int]]:
        """The access to a tensor's element at `indices`, and the instructions that give its gathered indices."""
        flat = linear_combination(zip(indices, tensor.strides), tensor.offset)
        steps = dict(flat.terms)
        strides = tuple(steps.pop(axis, 0) for axis in self._axes)
        gathered = tuple((step, axis.extent) for axis, step in steps.items())
        instructions = [axis.instruction for axis in steps if axis.instruction is not None]
        return Access(tensor.buffer, strides, flat.offset, gathered), instructions

    def _element(self, value: Value, indices: tuple[Index, ...]) -> int:
        if (tensor := self._lowering.find(value)) is not None:
            access, gathered = self.address(tensor, indices)
            return self.body.add("load", value.dtype, gathered, access)
        if isinstance(value, Pointwise):
            operands = [self.element(operand, indices if operand.shape else ()) for operand in value.operands]
            return self.body.add(value.op, value.dtype, operands, value.attribute)
        if isinstance(value, Rearranged):
            return self.element(value.operands[0], tuple(_follow(walk, indices) for walk in value.walks))
        if isinstance(value, Gathered):
            source, positions = value.operands
            extent: Extent = source.shape[value.walks.index(None)]
            found = along(self._data_axis(extent, self.element(positions, indices)))
            return self.element(source, tuple(found if w is None else _follow(w, indices) for w in value.walks))
        try:
            if isinstance(value, Joined):
                number, index = locate(indices[value.dim], [part.shape[value.dim] for part in value.operands])
                operand = value.operands[number]
                indices = (*indices[: value.dim], index, *indices[value.dim + 1 :])
            else:
                (operand,) = value.operands
                indices = reshaped_indices(indices, value.shape, operand.shape)
        except NotLinear as reason:
            raise _NotAddressable(value, reason) from None
        return self.element(operand, indices)


def _what_is_repeated(value: Value) -> Value:
    """The value, or what it is a view of if the views repeat elements, as grouped queries do with their keys."""
    smallest = value
    while isinstance(value, Rearranged | Reshaped):
        (value,) = value.operands
        smallest = min(smallest, value, key=estimated_numel)
    return value if isinstance(value, Stored) else smallest


def _follow(walk: Walk, indices: Sequence[Index]) -> Index:
    if walk.dim is None:
        return Index((), walk.start)
    if walk.step == 1 and walk.start == 0:
        return indices[walk.dim]
    return linear_combination([(indices[walk.dim], walk.step)], walk.start)
