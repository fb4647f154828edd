"""Rewrites that make one loop's body cheaper."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from thunder_loops import Instruction, Loop, Store
from thunder_loops.ir.loops import Body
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


def simplified(loop: Loop, lossy_casts: bool) -> Loop:
    """The loop with cheaper instructions for the same results."""
    body = Body()
    numbers: list[int] = []
    for old in loop.instructions:
        new = old._replace(operands=tuple(numbers[operand] for operand in old.operands))
        new = _cheap_sigmoid(body, new)
        new = _short_cast(body, new, lossy_casts)
        new = _in_16_bits(body, new)
        new = _exact_product_added(body, new)
        is_idle = new.op == "cast" and body.instructions[new.operands[0]].dtype == new.dtype
        numbers.append(new.operands[0] if is_idle else body.add(*new))
    stores = [store._replace(value=numbers[store.value]) for store in loop.stores]
    return with_stores(body.loop(loop.extents, stores), stores)


def rounded(number: bool | int | float, dtype: torch.dtype) -> float:
    """A number, rounded to a dtype."""
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def _short_cast(body: Body, cast: Instruction, lossy: bool) -> Instruction:
    """Collapse a chain of casts. One that rounds stays, unless `lossy`."""
    while cast.op == "cast" and (middle := body.instructions[cast.operands[0]]).op == "cast":
        if not can_skip_cast(body.instructions[middle.operands[0]].dtype, middle.dtype, cast.dtype, lossy):
            break
        cast = cast._replace(operands=middle.operands)
    return cast


def _in_16_bits(body: Body, cast: Instruction) -> Instruction:
    """Add or multiply 16-bit floats directly.

    That gives the same bits as by way of float32, and the GPU does two at once.
    """
    if cast.op != "cast" or cast.dtype not in (torch.bfloat16, torch.float16):
        return cast
    op, dtype, wide_operands, _ = body.instructions[cast.operands[0]]
    if op not in ("add", "sub", "mul", "neg") or dtype is not torch.float32:
        return cast
    operands = []
    for wide in map(body.instructions.__getitem__, wide_operands):
        if wide.op == "cast" and body.instructions[wide.operands[0]].dtype is cast.dtype:
            operands.append(wide.operands[0])
        elif wide.op == "constant" and rounded(wide.attribute, cast.dtype) == wide.attribute:
            operands.append(body.add("constant", cast.dtype, (), wide.attribute))
        else:
            return cast
    if op == "neg":
        op = "mul"
        operands = [*operands, body.add("constant", cast.dtype, (), -1)]
    return Instruction(f"narrow_{op}", cast.dtype, tuple(operands))


def _exact_product_added(body: Body, total: Instruction) -> Instruction:
    """Use a fused multiply-add for a product of 16-bit floats. Float32 holds that exactly, so no bit changes."""
    if total.op not in ("add", "sub") or total.dtype is not torch.float32:
        return total
    op, _, factors, _ = body.instructions[total.operands[1]]
    sources = (
        body.instructions[cast.operands[0]] for cast in map(body.instructions.__getitem__, factors) if cast.op == "cast"
    )
    if op != "mul" or sum(source.dtype in (torch.bfloat16, torch.float16) for source in sources) != 2:
        return total
    return Instruction(f"fused_{total.op}", total.dtype, (total.operands[0], *factors))


def _cheap_sigmoid(body: Body, division: Instruction) -> Instruction:
    """Use a cheaper division where the divisor is `1 + exp(x)`, which cannot be tiny and so needs no scaling."""
    if division.op not in ("approximate_div", "approximate_reciprocal"):
        return division
    divisor = body.instructions[division.operands[-1]]
    terms = {(body.instructions[number].op, body.instructions[number].attribute) for number in divisor.operands}
    if divisor.op != "add" or terms != {("constant", 1), ("approximate_exp", None)}:
        return division
    one = body.add("constant", division.dtype, (), 1)
    operands = (one, *division.operands) if division.op == "approximate_reciprocal" else division.operands
    return Instruction("divide_by_large", division.dtype, operands)
