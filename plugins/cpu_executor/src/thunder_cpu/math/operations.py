"""The pointwise instructions, with eager's results.

Nothing is contracted or reassociated. A value that is computed in two loops then comes out the same in both, which
`x - x.amax()` and `x == x.amax()` rely on.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from thunder_cpu.llvm import dtypes
from thunder_cpu.llvm.builder import Value, bits_of
from thunder_cpu.math import special_functions, vector_math
from thunder_cpu.math.library_math import call_library
from thunder_cpu.math.philox import uniform_philox
from thunder_cpu.processor import Processor
from thunder_cpu.runtime.launcher import Status


@dataclass(frozen=True)
class Context:
    """What an operation may need besides its operands."""

    dtype: torch.dtype  # of the operands
    processor: Processor
    fail_if: Callable[[Value, Status], None]
    attribute: Any = None


Operation = Callable[..., Value]

_EXACT = frozenset(("where", "abs", "neg", "sign", "maximum", "minimum", "copysign"))  # these need no rounding


def emit_operation(op: str, dtype: torch.dtype, operands: list[Value], context: Context) -> Value:
    """Write a pointwise operation, and round its result to `dtype`."""
    result = _operations(context.dtype)[op](context, *operands)
    return result if op in _EXACT else dtypes.rounded(result, dtype)


def supports(op: str, dtype: torch.dtype) -> bool:
    """Whether there is code for a pointwise primitive on operands of this dtype."""
    return op in _operations(dtype) and not (op == "nextafter" and dtype in dtypes.HALVES)


def _operations(dtype: torch.dtype) -> dict[str, Operation]:
    return _FOR_FLOATS if dtype.is_floating_point else _FOR_BOOLS if dtype == torch.bool else _FOR_INTEGERS


def _plain(function: Callable[..., Value]) -> Operation:
    return lambda context, *operands: function(*operands)


def _intrinsic(name: str) -> Operation:
    return lambda context, first, *others: first.intrinsic(name, *others)


def _from_library(name: str, context: Context, *operands: Value) -> Value:
    return call_library(name, context.processor, *operands)


def _ordering(name: str, context: Context, a: Value, b: Value) -> Value:
    return a.compare(("o" if a.is_float else "s" if context.dtype.is_signed else "u") + name, b)


def _float_extreme(name: str, context: Context, a: Value, b: Value) -> Value:
    if not context.processor.is_x86:
        return a.intrinsic(name, b)
    # x86's instruction drops one operand's NaN. A lane of all ones is a NaN too, and cheap to mix in.
    if a.lanes < b.lanes:
        a, b = b, a  # then the test is of a scalar, and moves out of the loop
    chosen = (a.at_least(b) if name == "maximum" else a.at_most(b)).bits()
    chosen |= b.differs(b).convert("sext", chosen.type)
    return chosen.convert("bitcast", a.type)


def _integer_extreme(name: str, context: Context, a: Value, b: Value) -> Value:
    return a.intrinsic(("s" if context.dtype.is_signed else "u") + name, b)


def _sign(context: Context, a: Value) -> Value:
    is_positive, is_negative = (_ordering(name, context, a, a.like(0)) for name in ("gt", "lt"))
    return is_positive.select(1, is_negative.select(-1, a.like(0)))


def _toward_divisor_sign(rest: Value, divisor: Value) -> Value:
    return (rest.differs(0) & ((rest < 0) ^ (divisor < 0))).select(rest + divisor, rest)


def _float_remainder(context: Context, a: Value, b: Value) -> Value:
    return _toward_divisor_sign(_from_library("fmod", context, a, b), b)


def _erf(context: Context, a: Value) -> Value:
    return vector_math.erf(a) if a.type == "float" else _from_library("erf", context, a)


def _float_power(context: Context, base: Value, exponent: Value) -> Value:
    number = exponent.number
    if base.type == "float" and context.processor.fuses_multiply_add and number and abs(number) < 8 and number % 1:
        return vector_math.fractional_power(base, number)
    return _from_library("pow", context, base, exponent)


def _trigonometric(name: str, context: Context, a: Value) -> Value:
    if a.type != "float" or not context.processor.fuses_multiply_add:
        return _from_library(name, context, a)
    near = vector_math.sine(a, quarter_turns=int(name == "cos"))
    is_far = abs(a) > vector_math.SINE_LIMIT
    return a.function.update_if(is_far.any(), [near], lambda: [is_far.select(_from_library(name, context, a), near)])[0]


def _divide_integers(name: str, context: Context, a: Value, b: Value) -> Value:
    if b.number not in (None, 0, -1) and abs(b.number or 0) < 2 ** (bits_of(b.type) - 1):
        return a.binary(("s" if context.dtype.is_signed else "u") + name, b)  # which LLVM turns into a multiplication
    is_zero = b.equals(0)
    context.fail_if(is_zero, Status.ZERO_DIVISOR)
    if not context.dtype.is_signed:
        return a.binary(f"u{name}", is_zero.select(1, b))
    negates = b.equals(-1)  # the processor traps on the least integer over -1
    result = a.binary(f"s{name}", (is_zero | negates).select(1, b))
    return negates.select(-a, result) if name == "div" else result


def _integer_remainder(context: Context, a: Value, b: Value) -> Value:
    rest = _divide_integers("rem", context, a, b)
    return _toward_divisor_sign(rest, b) if context.dtype.is_signed else rest


def _integer_power(context: Context, base: Value, exponent: Value) -> Value:
    def square_and_multiply(bit: Value, state: list[Value]) -> list[Value]:
        result, factor, rest = state
        return [(rest & 1).differs(0).select(result * factor, result), factor * factor, rest >> 1]

    lanes = max(base.lanes, exponent.lanes)
    start = [value.spread(lanes) for value in (base.like(1), base, exponent)]
    result, _, _ = base.function.loop(0, bits_of(base.type), square_and_multiply, start)
    if not context.dtype.is_signed:
        return result
    return ((exponent < 0) & base.differs(1) & base.differs(-1)).select(0, result)


def _shift(name: str, context: Context, a: Value, count: Value) -> Value:
    last = bits_of(a.type) - 1
    shifted = a.binary("ashr" if name == "lshr" and context.dtype.is_signed else name, count.intrinsic("umin", last))
    return shifted if name == "lshr" and context.dtype.is_signed else count.compare("ugt", last).select(0, shifted)


_FOR_ALL: dict[str, Operation] = {
    "where": _plain(Value.select),
    "eq": _plain(Value.equals),
    "ne": _plain(Value.differs),
    **{name: functools.partial(_ordering, name) for name in ("lt", "le", "gt", "ge")},
}
_ARITHMETIC: dict[str, Operation] = {
    **{name: _plain(getattr(operator, name)) for name in ("add", "sub", "mul", "neg")},
    "sign": _sign,
}
_BITWISE: dict[str, Operation] = {
    "bitwise_and": _plain(operator.and_),
    "bitwise_or": _plain(operator.or_),
    "bitwise_xor": _plain(operator.xor),
    "bitwise_not": _plain(operator.invert),
    "signbit": lambda context, a: _ordering("lt", context, a, a.like(0)),
}
_LIBRARY_FUNCTIONS = """exp2 expm1 log2 log10 tan asin acos atan sinh cosh asinh acosh atanh erfc lgamma
    fmod atan2 nextafter"""
_FOR_FLOATS: dict[str, Operation] = {
    **_FOR_ALL,
    **_ARITHMETIC,
    **{name: _intrinsic(name) for name in ("ceil", "floor", "trunc", "sqrt", "copysign")},
    **{name: _plain(getattr(vector_math, name)) for name in ("exp", "log", "log1p", "tanh")},
    **{name: functools.partial(_from_library, name) for name in _LIBRARY_FUNCTIONS.split()},
    **{name: functools.partial(_float_extreme, name) for name in ("maximum", "minimum")},
    **{name: functools.partial(_trigonometric, name) for name in ("sin", "cos")},
    "abs": _plain(abs),
    "div": _plain(operator.truediv),
    "erf": _erf,
    "multiply_add": _plain(Value.times_plus),
    "pow": _float_power,
    "reciprocal": lambda context, a: 1 / a,
    "remainder": _float_remainder,
    "round": _intrinsic("roundeven"),
    "rsqrt": lambda context, a: 1 / a.intrinsic("sqrt"),
    "signbit": lambda context, a: a.bits() < 0,
    "digamma": lambda context, a: special_functions.digamma(a, context.processor),
    "erfinv": lambda context, a: special_functions.erfinv(a, context.processor),
    "polygamma": lambda context, a: special_functions.polygamma(context.attribute, a, context.processor),
    "zeta": lambda context, a, b: special_functions.zeta(a, b, context.processor),
}
_FOR_INTEGERS: dict[str, Operation] = {
    **_FOR_ALL,
    **_ARITHMETIC,
    **_BITWISE,
    **dict.fromkeys(("ceil", "floor", "round", "trunc"), _plain(lambda a: a)),
    "abs": lambda context, a: abs(a) if context.dtype.is_signed else a,
    "bitwise_left_shift": functools.partial(_shift, "shl"),
    "bitwise_right_shift": functools.partial(_shift, "lshr"),
    "div": functools.partial(_divide_integers, "div"),
    "fmod": functools.partial(_divide_integers, "rem"),
    "maximum": functools.partial(_integer_extreme, "max"),
    "minimum": functools.partial(_integer_extreme, "min"),
    "pow": _integer_power,
    "remainder": _integer_remainder,
    "uniform_philox": _plain(uniform_philox),
}
_FOR_BOOLS: dict[str, Operation] = {
    **_FOR_ALL,
    **_BITWISE,
    **dict.fromkeys(("add", "maximum"), _plain(operator.or_)),
    **dict.fromkeys(("mul", "minimum"), _plain(operator.and_)),
    **dict.fromkeys(("abs", "sign"), _plain(lambda a: a)),
}
