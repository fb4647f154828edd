"""Functions that C's library lacks. They are computed in double, whatever the operands are."""

from __future__ import annotations

import math

from thunder_cpu.llvm.builder import Value
from thunder_cpu.math import vector_math
from thunder_cpu.math.library_math import call_library
from thunder_cpu.processor import Processor

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B(2), B(4), ...
_LARGE = 10  # from here on, the asymptotic series with those terms are as exact as a double


def _widened(x: Value) -> Value:
    return x.convert("fpext", "double")


def _is_pole(x: Value) -> Value:
    return (x <= 0) & x.equals(x.intrinsic("floor"))


def digamma(argument: Value, processor: Processor) -> Value:
    """The derivative of the logarithm of the gamma function."""
    x = _widened(argument)
    positive = (x < 0).select(1 - x, x)
    (steps,) = x.function.loop(
        0, _LARGE, lambda k, sum: [sum[0] + 1 / (positive + k.convert("sitofp", "double"))], [x.like(0)]
    )
    large = positive + _LARGE
    inverse_square = 1 / (large * large)
    series = vector_math.polynomial(inverse_square, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    result = vector_math.log(large) - 0.5 / large - series * inverse_square - steps
    reflected = result - math.pi / call_library("tan", processor, (x - x.intrinsic("trunc")) * math.pi)
    result = (x < 0).select(_is_pole(x).select(math.nan, reflected), result)
    return x.equals(0).select(-1 / x, result).convert("fptrunc", argument.type)


def erfinv(argument: Value, processor: Processor) -> Value:
    """The inverse of the error function."""
    y = abs(_widened(argument))
    # Winitzki's formula has three digits, and each step of Halley's method triples them.
    logarithm = vector_math.log1p(-y) + vector_math.log1p(y)
    middle = logarithm * 0.5 + 2 / (math.pi * 0.147)
    guess = ((middle * middle - logarithm / 0.147).intrinsic("sqrt") - middle).intrinsic("sqrt")

    def improve(step: Value, estimate: list[Value]) -> list[Value]:
        (x,) = estimate
        error = (y < 0.5).select(call_library("erf", processor, x) - y, (1 - y) - call_library("erfc", processor, x))
        newton = error * vector_math.exp(x * x) * (math.sqrt(math.pi) / 2)
        return [x - newton / (1 + x * newton)]

    (x,) = y.function.loop(0, 3, improve, [(y < 0.01).select(y * (math.sqrt(math.pi) / 2), guess)])
    return y.equals(1).select(math.inf, x).convert("fptrunc", argument.type).intrinsic("copysign", argument)


def zeta(exponent: Value, start: Value, processor: Processor) -> Value:
    """The Hurwitz zeta function."""
    lanes = max(exponent.lanes, start.lanes)
    s = _widened(exponent).spread(lanes)
    q = _widened(start).spread(lanes)
    result = _hurwitz(s, q, processor)
    result = ((q <= 0) & s.differs(s.intrinsic("floor"))).select(math.nan, result)
    result = (s < 1).select(math.nan, _is_pole(q).select(math.inf, result))
    return s.equals(1).select(math.inf, result).convert("fptrunc", exponent.type)


def polygamma(n: int, argument: Value, processor: Processor) -> Value:
    """The `n`th derivative of `digamma`."""
    x = _widened(argument)
    if n == 1:  # by reflection, as eager does: next to the poles that is large, and not infinite
        reflects = x < 0.5
        result = _hurwitz(x.like(2), reflects.select(1 - x, x), processor)
        ratio = math.pi / call_library("sin", processor, x * math.pi)
        return reflects.select(ratio * ratio - result, result).convert("fptrunc", argument.type)
    scale = (-1) ** (n + 1) * (math.factorial(n) if n <= 170 else math.inf)
    return (zeta(x.like(n + 1), x, processor) * scale).convert("fptrunc", argument.type)


def _hurwitz(s: Value, q: Value, processor: Processor) -> Value:
    """The sum of `(q + k) ** -s`: term by term until `q + k` is large, and the rest by Euler and Maclaurin."""

    def add_term(k: Value, total: list[Value]) -> list[Value]:
        term = call_library("pow", processor, q + k.convert("sitofp", "double"), -s)
        return [total[0] + (k.convert("sitofp", "double") < count).select(term, 0)]

    # Below -2**23 a float is a whole number, and so a pole.
    count = ((q < 0) & (q > -(2.0**23)) & ~_is_pole(q)).select((-q).intrinsic("ceil"), 0) + _LARGE
    most = count.lane(0)
    for lane in range(1, count.lanes):
        most = most.at_least(count.lane(lane))
    (total,) = q.function.loop(0, most.convert("fptosi", "i64"), add_term, [q.like(0)])
    large = q + count
    power = call_library("pow", processor, large, -s)
    tail = large / (s - 1) + 0.5
    factor = s / large
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        tail += factor * (bernoulli / math.factorial(2 * k))
        factor *= (s + (2 * k - 1)) * (s + 2 * k) / (large * large)
    return total + power.equals(0).select(0, power * tail)
