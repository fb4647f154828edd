"""The common transcendental functions, inline and without branches, for float and double vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from thunder_cpu.llvm.builder import Value


class _Format(NamedTuple):
    """The constants of one floating-point format."""

    mantissa_bits: int
    bias: int
    ln2_high: float  # short enough that a whole multiple of it is exact
    ln2_low: float
    expm1_series: Sequence[float]  # of (expm1(r) - r) / r**2, for |r| <= ln(2) / 2
    log_terms: int


_FORMATS = {
    "float": _Format(
        mantissa_bits=23,
        bias=127,
        ln2_high=0.693359375,
        ln2_low=math.log(2) - 0.693359375,
        expm1_series=(0.499999982, 0.166665435, 0.0416672004, 0.00836653835, 0.00138825183),  # a minimax fit
        log_terms=4,
    ),
    "double": _Format(
        mantissa_bits=52,
        bias=1023,
        ln2_high=float.fromhex("0x1.62e42feep-1"),
        ln2_low=1.9082149292705877e-10,
        expm1_series=[1 / math.factorial(n) for n in range(2, 14)],
        log_terms=10,
    ),
}

# A minimax fit of erf(x) / x as a ratio of polynomials in x**2, up to where erf rounds to 1 in float.
_ERF_LIMIT = 3.9
_ERF_NUMERATOR = (1.12837915, 0.190406824, 0.0527487734, 0.00376563299, 0.000284883201, 2.05008607e-06)
_ERF_DENOMINATOR = (1.0, 0.502076395, 0.114109262, 0.0149692488, 0.0011625396, 3.80917274e-05)

SINE_LIMIT = 1e5
_PI_PARTS = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)  # each is a float
_SINE_SERIES = (-0.166666584, 0.00833303433, -0.0001980715, 2.60015102e-06)  # a minimax fit of (sin(r) / r - 1) / r**2


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial, given its constant term first. Taking terms in pairs halves the chain of instructions."""
    pairs = [coefficients[first : first + 2] for first in range(0, len(coefficients), 2)]
    *terms, total = (x.times_plus(pair[1], pair[0]) if len(pair) == 2 else x.like(pair[0]) for pair in pairs)
    for term in reversed(terms):
        total = total.times_plus(x * x, term)
    return total


def _reduce(x: Value, added: int) -> tuple[Value, Value]:
    """Write `exp(x)` as `2**n * (1 + q)`. Returns integers whose low bits are `n + added`, and `q`."""
    format = _FORMATS[x.type]
    rounder = 1.5 * 2**format.mantissa_bits + added  # so large that adding it leaves no room for a fraction
    shifted = x.times_plus(1 / math.log(2), rounder)
    n = shifted - rounder
    r = n.times_plus(-format.ln2_low, n.times_plus(-format.ln2_high, x))
    return shifted.bits(), (r * r).times_plus(polynomial(r, format.expm1_series), r)


def _with_exponent(bits: Value, like: Value) -> Value:
    return (bits << _FORMATS[like.type].mantissa_bits).convert("bitcast", like.type)


def exp(x: Value) -> Value:
    """The exponential function."""
    format = _FORMATS[x.type]
    # Underflowing is slow on some processors, and masked scores do it all the time. So they compute exp(0) instead.
    vanishes = x < -(format.bias + format.mantissa_bits) * math.log(2)
    exponent, q = _reduce(vanishes.select(0, x.at_most((format.bias + 2) * math.log(2))), 2 * format.bias)
    # 2**n may be out of range where the result is not, so it is applied in two halves.
    half = exponent >> 1
    first = _with_exponent(half, x)
    second = _with_exponent(exponent - half, x)
    return vanishes.select(0, q.times_plus(first, first) * second)


def tanh(x: Value) -> Value:
    """The hyperbolic tangent."""
    exponent, q = _reduce(abs(x).at_most(20) * 2, _FORMATS[x.type].bias)
    scale = _with_exponent(exponent, x)
    expm1 = q.times_plus(scale, scale - 1)
    return (expm1 / (expm1 + 2)).intrinsic("copysign", x)


def _log_parts(x: Value, may_be_subnormal: bool = True) -> tuple[Value, Value, Value]:
    """For a positive, finite `x`: three terms that add up to its logarithm. The first two are exact."""
    format = _FORMATS[x.type]
    bias = x.like(format.bias)
    if may_be_subnormal:
        is_subnormal = x < 2.0 ** (1 - format.bias)
        x = is_subnormal.select(x * 2.0**format.mantissa_bits, x)
        bias = is_subnormal.select(format.bias + format.mantissa_bits, bias)
    # x = 2**n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    lowest = x.like(math.sqrt(0.5)).bits()
    one = x.like(1).bits()
    shifted = x.bits() + (one - lowest)
    f = ((shifted & (2**format.mantissa_bits - 1)) + lowest).convert("bitcast", x.type) - 1
    n = (shifted >> format.mantissa_bits).convert("trunc", "i32").convert("sitofp", x.type) - bias
    # log(1 + f) = 2 atanh(s), and its first term 2s equals f - sf.
    s = f / (f + 2)
    series = polynomial(s * s, [2 / (2 * k + 3) for k in range(format.log_terms)])
    return n * format.ln2_high, f, s.times_plus((s * s).times_plus(series, -f), n * format.ln2_low)


def _is_ordinary(x: Value) -> Value:
    return (x > 0) & (x < math.inf)


def _exceptional_log(x: Value) -> Value:
    return x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))


def log(x: Value) -> Value:
    """The natural logarithm."""
    whole, f, rest = _log_parts(x)
    return _is_ordinary(x).select(whole + (f + rest), _exceptional_log(x))


def log1p(x: Value) -> Value:
    """`log(1 + x)`, accurate for small `x`."""
    rounded = x + 1
    whole, f, rest = _log_parts(rounded, may_be_subnormal=False)
    lost = (x - (rounded - 1)) / rounded
    result = _is_ordinary(rounded).select(whole + (f + (rest + lost)), _exceptional_log(rounded))
    return x.equals(0).select(x, result)


def fractional_power(x: Value, exponent: float) -> Value:
    """`x ** exponent`, for an exponent that is no whole number. It needs a fused multiply-add.

    `exp` magnifies the error of a large argument, so the logarithm is carried in two parts.
    """
    whole, f, rest = _log_parts(x)
    fraction = f + rest
    high = whole + fraction
    low = ((whole - high) + fraction) + ((f - fraction) + rest)
    scaled = high * exponent
    error = low.times_plus(exponent, high.times_plus(exponent, -scaled))
    exceptional = x.equals(-math.inf).select(math.inf, _exceptional_log(x)) * exponent
    return exp(_is_ordinary(x).select(scaled, exceptional)) * _is_ordinary(x).select(error + 1, 1)


def sine(x: Value, quarter_turns: int) -> Value:
    """`sin(x + quarter_turns * pi / 2)`, for a float within `SINE_LIMIT`. It needs a fused multiply-add."""
    rounder = 1.5 * 2**23
    shifted = x.times_plus(1 / math.pi, 0.5 * quarter_turns) + rounder
    half_turns = (shifted - rounder) - 0.5 * quarter_turns
    r = x
    for part in _PI_PARTS:
        r = half_turns.times_plus(-part, r)
    square = r * r
    near = r * square.times_plus(polynomial(square, _SINE_SERIES), 1)
    result = (near.bits() ^ (shifted.bits() << 31)).convert("bitcast", x.type)
    return result if quarter_turns else x.equals(0).select(x, result)  # the sign of zero


def erf(x: Value) -> Value:
    """The error function, for float only."""
    square = x * x
    ratio = abs(x) * polynomial(square, _ERF_NUMERATOR) / polynomial(square, _ERF_DENOMINATOR)
    return (abs(x) > _ERF_LIMIT).select(1, ratio.at_most(1)).intrinsic("copysign", x)
