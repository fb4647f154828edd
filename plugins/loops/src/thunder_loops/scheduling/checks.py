"""Finds the instructions that may raise for elements which no loop would compute.

Eager checks every index of a gather, also if the program then keeps only a part of the result.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from thunder_loops.graph.values import Gathered, Pointwise, Rearranged, Strided, Value
from thunder_loops.ir.loops import can_raise


def unreached_checks(values: Sequence[Value], roots: Iterable[Value], candidates: Iterable[Value]) -> list[Value]:
    """The `candidates` that may raise, and of which computing the `roots` may skip an element.

    `values` are the roots and all that they are computed from, operands first.
    """
    checks = [value for value in candidates if _may_raise(value)]
    if not checks:
        return []
    # For each value, the sets of dimensions along which some reader takes every combination of indices.
    covered: dict[Value, set[frozenset[int]]] = {root: {_all_dims(root)} for root in roots}
    for value in reversed(values):
        for dims in covered.get(value, ()):
            for position, operand in enumerate(value.operands):
                covered.setdefault(operand, set()).add(_covered_dims(value, dims, position))
    return [check for check in checks if _all_dims(check) not in covered.get(check, ())]


def _may_raise(value: Value) -> bool:
    if not isinstance(value, Pointwise) or not can_raise(value.op, value.dtype) or 0 in value.shape:
        return False
    if value.op == "checked_index":
        return True
    divisor = value.operands[-1]
    return not (isinstance(divisor, Pointwise) and divisor.op == "constant" and divisor.attribute != 0)


def _all_dims(value: Value) -> frozenset[int]:
    return frozenset(range(len(value.shape)))


def _covered_dims(value: Value, dims: frozenset[int], position: int) -> frozenset[int]:
    """The dimensions of one operand that are read whole, if `dims` of the value are."""
    operand = value.operands[position]
    if isinstance(value, Rearranged):
        return frozenset(
            dim
            for dim, (walk, size) in enumerate(zip(value.walks, operand.shape))
            if size == 1 or (walk.dim is not None and walk.dim in dims and value.shape[walk.dim] == size)
        )
    if isinstance(value, Strided) or (isinstance(value, Gathered) and position == 0):
        return frozenset()
    if isinstance(value, Pointwise | Gathered):
        return dims & _all_dims(operand)
    return _all_dims(operand) if dims == _all_dims(value) else frozenset()
