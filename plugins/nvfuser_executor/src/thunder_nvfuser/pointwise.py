"""Pointwise primitives as nvFuser's operators. 16-bit floats are widened by the caller."""

from __future__ import annotations

from typing import Any

import torch

from thunder_nvfuser.program import Builder, Value

PREDICATES = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "signbit"})
SHIFTS = frozenset({"bitwise_left_shift", "bitwise_right_shift"})

_ROUNDING = {"ceil", "floor", "round", "trunc"}
_ARITHMETIC = {"abs", "neg", "sign", "add", "sub", "mul", "div", "fmod", "remainder", "pow", "maximum", "minimum"}
_FUNCTIONS = """reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh
    asinh acosh atanh erf erfc erfinv lgamma atan2 nextafter"""
_ON_BOOLEANS = dict.fromkeys(("add", "maximum", "bitwise_or"), "logical_or")
_ON_BOOLEANS |= dict.fromkeys(("mul", "minimum", "bitwise_and"), "logical_and")
_ON_BOOLEANS |= {"bitwise_not": "logical_not"}
_FOR_BOOLEANS = {*_ON_BOOLEANS, *PREDICATES, "bitwise_xor", "where"}
_FOR_INTEGERS = {*_FOR_BOOLEANS, *_ARITHMETIC, *_ROUNDING, *SHIFTS}
_FOR_FLOATS = {*PREDICATES, *_ARITHMETIC, *_ROUNDING, *_FUNCTIONS.split(), "where"}


def supports(name: str, dtype: torch.dtype) -> bool:
    """Whether nvFuser has a pointwise primitive for operands of this dtype."""
    if dtype.is_floating_point:
        return name in _FOR_FLOATS and not (name == "nextafter" and dtype.itemsize == 2)
    return name in (_FOR_BOOLEANS if dtype is torch.bool else _FOR_INTEGERS)


def apply(builder: Builder, name: str, dtype: torch.dtype, *operands: Any) -> Value:
    """Add the calls for a pointwise primitive.

    Its operands are numbers and values of `dtype`, or `where`'s condition.
    """
    if dtype is torch.bool and name in _ON_BOOLEANS:
        return builder.pointwise(_ON_BOOLEANS[name], *operands)
    if dtype is torch.bool and name != "where":
        operands = tuple(builder.cast(x, torch.int32) if isinstance(x, Value) else x for x in operands)
        name = "ne" if name == "bitwise_xor" else name
    if name in _ROUNDING and not dtype.is_floating_point:
        return operands[0]
    if name == "abs" and dtype.is_floating_point:  # nvFuser's is `a > 0 ? a : -a`, which makes -0.0 of 0.0
        is_zero = apply(builder, "eq", dtype, operands[0], 0)
        return apply(builder, "where", dtype, is_zero, 0.0, builder.pointwise("abs", *operands))
    if name == "sign":  # 0 for NaN, as in eager
        above, below = (builder.cast(apply(builder, side, dtype, operands[0], 0), dtype) for side in ("gt", "lt"))
        return builder.pointwise("sub", above, below)
    if name == "pow" and dtype.is_floating_point and not isinstance(operands[1], Value):
        return _power(builder, *operands)
    return builder.pointwise(name, *operands, dtype=torch.bool if name in PREDICATES else dtype)


def _power(builder: Builder, base: Value, exponent: float) -> Value:
    """A power with a constant exponent. It uses eager's formulas, which differ from `pow` at zeros and infinities."""
    if exponent in (0.5, -0.5):
        return builder.pointwise("sqrt" if exponent > 0 else "rsqrt", base)
    if exponent in (-1, -2):
        return builder.pointwise("reciprocal", _power(builder, base, -exponent))
    if exponent in (2, 3):
        return builder.pointwise("mul", _power(builder, base, exponent - 1), base)
    return base if exponent == 1 else builder.pointwise("pow", base, exponent)
