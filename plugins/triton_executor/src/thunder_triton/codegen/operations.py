"""A loop's instructions as Triton expressions. 16-bit floats are computed on in float32."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from thunder_prims.dtypes import accumulation_dtype
from thunder_triton.schedule.simplification import rounded

DTYPES = {
    torch.bool: "tl.int1",
    **{
        dtype: f"tl.{str(dtype).removeprefix('torch.')}"
        for dtype in (
            torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
            torch.float16, torch.bfloat16, torch.float32, torch.float64,
        )
    },
}  # fmt: skip

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_PREDICATES = {name: f"{{0}} {operator} {{1}}" for name, operator in _COMPARISONS.items()}
_BITWISE = {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"}
_NUMBERS = _PREDICATES | {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "multiply_add": "{0} * {1} + {2}",
    "abs": "tl.abs({0})",
    "sign": "({0} > 0).to({dtype}) - ({0} < 0).to({dtype})",
}
# `tl.exp` loses digits as its argument grows, and `/` and `tl.sqrt` are approximate in float32.
_FROM_LIBDEVICE = """exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf
    erfc erfinv lgamma trunc"""
_FLOATS = _NUMBERS | {name: f"libdevice.{name}({{0}})" for name in _FROM_LIBDEVICE.split()}
_FLOATS |= {name: f"libdevice.{name}({{0}}, {{1}})" for name in ("pow", "atan2", "fmod", "copysign", "nextafter")}
_FLOATS |= {
    "neg": "{0} * -1",  # Triton's minus subtracts from zero, which loses the sign of a zero
    "div": "tl.div_rn({0}, {1})",
    "reciprocal": "tl.div_rn(1.0, {0})",
    "sqrt": "tl.sqrt_rn({0})",
    "rsqrt": "libdevice.rsqrt({0})",
    "floor": "tl.floor({0})",
    "ceil": "tl.ceil({0})",
    "round": "libdevice.rint({0})",
    "remainder": "floored(libdevice.fmod({0}, {1}), {1})",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "signbit": "{0}.to(tl.int32, bitcast=True) < 0",
}
# For results that are rounded to 16 bits. Each is within 1e-4, over the whole range of float32.
_FLOATS |= {f"approximate_{name}": f"approximate_{name}({{0}})" for name in ("exp", "tanh", "erf")}
_FLOATS |= {"approximate_div": "{0} / {1}", "approximate_reciprocal": "1.0 / {0}", "approximate_sqrt": "tl.sqrt({0})"}
_FLOATS |= {"fused_add": "tl.fma({1}, {2}, {0})", "fused_sub": "tl.fma({1} * -1, {2}, {0})"}
_FLOATS |= {"divide_by_large": "divide_by_large({0}, {1})"}
_DOUBLES = _FLOATS | {"div": "{0} / {1}", "reciprocal": "1.0 / {0}", "sqrt": "tl.sqrt({0})"}
_DOUBLES |= {"signbit": "{0}.to(tl.int64, bitcast=True) < 0"}
_INTEGERS = _NUMBERS | _BITWISE | dict.fromkeys(("ceil", "floor", "round", "trunc"), "{0}")
_INTEGERS |= {
    "neg": "-{0}",
    "div": "{0} // {1}",  # it truncates, and `%` has the sign of the dividend
    "fmod": "{0} % {1}",
    "remainder": "floored({0} % {1}, {1})",
    "pow": "integer_power({0}, {1})",
    "maximum": "tl.maximum({0}, {1})",
    "minimum": "tl.minimum({0}, {1})",
    "signbit": "{0} < 0",
    "bitwise_not": "-{0} - 1",
    "bitwise_left_shift": "tl.where(({1} >= 0) & ({1} < {bits}), {0} << {1}, 0)",
    "bitwise_right_shift": "tl.where(({1} >= 0) & ({1} < {bits}), {0} >> {1}, -({0} < 0).to({dtype}))",
}
_BOOLEANS = {name: f"{{0}}.to(tl.int8) {operator} {{1}}.to(tl.int8)" for name, operator in _COMPARISONS.items()}
_BOOLEANS |= _BITWISE | {"bitwise_not": "{0}.to(tl.int8) == 0"}
_BOOLEANS |= dict.fromkeys(("add", "maximum"), "{0} | {1}") | dict.fromkeys(("mul", "minimum"), "{0} & {1}")


def _table(dtype: torch.dtype) -> dict[str, str]:
    if dtype.is_floating_point:
        return _DOUBLES if dtype is torch.float64 else _FLOATS
    return _BOOLEANS if dtype is torch.bool else _INTEGERS


def supports(op: str, dtype: torch.dtype) -> bool:
    """Whether there is code for a pointwise primitive on operands of this dtype."""
    return op == "where" or (op in _table(dtype) and not (op == "nextafter" and dtype.itemsize == 2))


def constant(number: bool | int | float, dtype: torch.dtype) -> str:
    """A number as an expression of this dtype."""
    if dtype is torch.bool:
        return f"(tl.full((), {int(number)}, tl.int8) != 0)"
    if not dtype.is_floating_point:
        low = torch.iinfo(dtype).min
        span = 2 ** torch.iinfo(dtype).bits
        return f"tl.full((), {(int(number) - low) % span + low}, {DTYPES[dtype]})"
    wide = accumulation_dtype(dtype)
    number = rounded(number, dtype)
    text = f"tl.full((), {number if math.isfinite(number) else f'float({str(number)!r})'}, {DTYPES[wide]})"
    is_negative_zero = number == 0 and math.copysign(1, number) < 0  # Triton would write it as 0
    return cast(f"({text} * -1)" if is_negative_zero else text, wide, dtype)


def cast(value: str, source: torch.dtype, dtype: torch.dtype) -> str:
    """An expression converted to another dtype. `value` is a name, a call, or in parentheses."""
    if source == dtype:
        return value
    for end in (source, dtype):
        if (wide := accumulation_dtype(end)) != end and wide not in (source, dtype):
            return cast(cast(value, source, wide), wide, dtype)
    if source is torch.bfloat16:
        return f"widen({value})"
    if dtype is torch.bool:
        return f"({value} != 0)"
    if source.is_floating_point and not dtype.is_floating_point and dtype.itemsize < 4:
        value = f"{value}.to(tl.int64)"  # so that it wraps around, as in eager
    return f"{value}.to({DTYPES[dtype]})"


def apply(op: str, operands: Sequence[str], dtype: torch.dtype, result: torch.dtype) -> str:
    """A pointwise instruction as an expression. `dtype` is that of the last operand."""
    if op == "where":
        return f"tl.where({', '.join(operands)})"
    if op == "uniform_philox":  # `tl.randint` is the first word of Philox4x32-10
        return f"(tl.randint({operands[0]}, {operands[1]}).to(tl.uint32, bitcast=True) >> 8).to(tl.float32) * {2**-24}"
    if op == "approximate_tanh" and dtype is torch.bfloat16:
        return f"hardware_tanh(widen({operands[0]})).to(tl.bfloat16)"
    if op.startswith("narrow_"):
        return _NUMBERS[op.removeprefix("narrow_")].format(*operands)
    wide = accumulation_dtype(dtype)
    operands = [cast(operand, dtype, wide) for operand in operands]
    text = _table(dtype)[op].format(*operands, dtype=DTYPES[wide], bits=8 * dtype.itemsize)
    return text if wide == dtype or result is torch.bool else cast(f"({text})", wide, result)


def reduction_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which terms are reduced. Triton reduces nothing narrower than 32 bits."""
    return dtype if dtype.itemsize >= 4 else torch.float32 if dtype.is_floating_point else torch.int32
