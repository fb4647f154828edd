"""Guards the ranges of run-time numbers.

PyTorch rejects some numbers, such as one that a tensor's dtype cannot hold, but while tracing it sees only the example.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from thunder_core import BoundSymbol, FloatProxy, Size, Tag, Trace, current_builder, names_in, tensors_among
from thunder_core.ir.sizes import Condition
from thunder_prims import prims

_DEPENDING_ON_SIGN = (prims.pow, prims.div, prims.remainder, prims.fmod)
_ARITHMETIC = frozenset(side + name for name in ("add", "sub", "mul", "div", "truediv") for side in ("", "r", "i"))


def assume_same_ranges(
    trace: Trace, name: str, args: Sequence[Any], kwargs: dict[str, Any], lines: Sequence[BoundSymbol]
) -> None:
    """Keep each run-time number among an operator's arguments on the example's side of every such bound."""
    for leaf in (leaf for line in lines for leaf in line.leaves() if Tag.CREATION in leaf.tags):
        for tensor in tensors_among(leaf.flat_proxy_outs):
            for size in tensor.shape:
                _assume_outcome(size >= 0)
    takes_any_operand = name.strip("_") in _ARITHMETIC and len(args) == 2 and "rounding_mode" not in kwargs
    arguments = list(kwargs.values()) if takes_any_operand else [*args, *kwargs.values()]
    numbers = [argument for argument in arguments if isinstance(argument, (Size, FloatProxy))]
    leaves = [leaf for line in lines for leaf in line.leaves() if not leaf.is_view] if numbers else []
    for number in numbers:
        users = [leaf for leaf in leaves if _takes_as_a_value(leaf, number)]
        if not users:
            continue
        ends = (proxy for line in lines for proxy in (*line.flat_proxy_args, *line.flat_proxy_outs))
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors_among(ends)):
            _assume_range(trace, number, dtype)
        if isinstance(number, Size) and any(_depends_on_sign(leaf) for leaf in users):
            _assume_outcome(number > 0 or number == 0)


def _assume_outcome(comparison: bool) -> None:
    """Do nothing more: comparing a symbolic size has already recorded the outcome as an assumption."""


def _takes_as_a_value(leaf: BoundSymbol, number: Size | FloatProxy) -> bool:
    """Whether a line computes with the number, and does not just take it as a size in a tuple."""
    if isinstance(number, FloatProxy):
        return True
    return leaf.sym is not prims.iota and not names_in(number).isdisjoint(
        names_in([a for a in leaf.args if type(a) is Size])
    )


def _depends_on_sign(leaf: BoundSymbol) -> bool:
    return leaf.sym in _DEPENDING_ON_SIGN and not (leaf.output.is_floating_point() or leaf.output.is_complex())


def _assume_range(trace: Trace, number: Size | FloatProxy, dtype: torch.dtype) -> None:
    if dtype in (torch.bool, torch.float64, torch.complex128):
        return
    is_integral = not (dtype.is_floating_point or dtype.is_complex)
    limits = torch.iinfo(dtype) if is_integral else torch.finfo(dtype)
    low = limits.min
    high = limits.max
    if isinstance(number, Size):
        if high < 2**63 - 1:
            is_large_enough = number >= int(low) or number >= -int(high)  # an unsigned type takes -high
            _assume_outcome(is_large_enough and number <= int(high))
        return
    # A check on a computed float would stand between the updates of an optimizer, for a bound that none comes near.
    if high < 1e38 or number.name in names_in(trace.args):
        text = f"{low} <= {number.name} <= {high}"
        holds = low <= number.value <= high
        if not is_integral:
            text = f"not {high} < abs({number.name}) < 1e999"  # infinities and NaN convert
            holds = not high < abs(number.value) < math.inf
        current_builder().assume(Condition(f"({text})" if holds else f"not ({text})", [number]))  # type: ignore[list-item]
