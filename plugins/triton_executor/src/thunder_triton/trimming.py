"""Rewrites of one loop's body."""

from __future__ import annotations

from collections.abc import Iterable

from thunder_loops import Loop, Store
from thunder_loops.ir import Body
from thunder_prims.dtypes import can_skip_cast


def with_stores(loop: Loop, stores: Iterable[Store], keep_checks: bool = True) -> Loop:
    """The loop with only these stores, and the instructions that they need."""
    stores = list(stores)
    needed = {store.value for store in stores}
    for number, instruction in reversed(list(enumerate(loop.instructions))):
        if number in needed or (keep_checks and instruction.op == "checked_index"):
            needed.update((number, *instruction.operands))
    body = Body()
    numbers: dict[int, int] = {}
    for number in sorted(needed):
        op, dtype, operands, attribute = loop.instructions[number]
        numbers[number] = body.add(op, dtype, [numbers[operand] for operand in operands], attribute)
    return body.loop(loop.extents, [store._replace(value=numbers[store.value]) for store in stores])


def with_short_casts(loop: Loop, lossy: bool) -> Loop:
    """Collapse chains of casts. One that rounds stays, unless `lossy`."""
    body = Body()
    numbers: list[int] = []
    for op, dtype, old_operands, attribute in loop.instructions:
        operands = [numbers[operand] for operand in old_operands]
        while op == "cast" and (middle := body.instructions[operands[0]]).op == "cast":
            if not can_skip_cast(body.instructions[middle.operands[0]].dtype, middle.dtype, dtype, lossy):
                break
            operands = list(middle.operands)
        is_idle = op == "cast" and body.instructions[operands[0]].dtype == dtype
        numbers.append(operands[0] if is_idle else body.add(op, dtype, operands, attribute))
    stores = [store._replace(value=numbers[store.value]) for store in loop.stores]
    return with_stores(body.loop(loop.extents, stores), stores)
