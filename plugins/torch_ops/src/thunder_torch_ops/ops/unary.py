"""Pointwise operators of one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import Symbol, TensorProxy
from thunder_prims import clang, prims
from thunder_prims.dtypes import is_inexact
from thunder_torch_ops.definition import adapt, in_float, opaque_if, real_only, torch_symbol


def _unary(function: Callable[[TensorProxy], TensorProxy], name: str, *aliases: str, real: bool = False) -> Symbol:
    def meta(input: TensorProxy) -> TensorProxy:
        if real:
            real_only(input)
        return function(input)

    meta.__name__ = name
    return torch_symbol(name, f"special.{name}", *aliases)(meta)


abs = _unary(clang.abs, "abs", "absolute")
neg = _unary(clang.neg, "neg", "negative")
sign = _unary(clang.sign, "sign")
signbit = _unary(clang.signbit, "signbit")
sgn = _unary(clang.sign, "sgn", real=True)
ceil = _unary(clang.ceil, "ceil")
floor = _unary(clang.floor, "floor")
trunc = _unary(clang.trunc, "trunc", "fix")
bitwise_not = _unary(clang.bitwise_not, "bitwise_not")
reciprocal = _unary(clang.reciprocal, "reciprocal")
sqrt = _unary(clang.sqrt, "sqrt")
rsqrt = _unary(clang.rsqrt, "rsqrt")
exp = _unary(clang.exp, "exp")
exp2 = _unary(clang.exp2, "exp2")
expm1 = _unary(clang.expm1, "expm1")
log = _unary(clang.log, "log")
log1p = _unary(clang.log1p, "log1p")
log2 = _unary(clang.log2, "log2")
log10 = _unary(clang.log10, "log10")
sin = _unary(clang.sin, "sin")
cos = _unary(clang.cos, "cos")
tan = _unary(clang.tan, "tan")
sinh = _unary(clang.sinh, "sinh")
cosh = _unary(clang.cosh, "cosh")
tanh = _unary(clang.tanh, "tanh", "F.tanh")
asin = _unary(clang.asin, "asin", "arcsin", real=True)
asinh = _unary(clang.asinh, "asinh", "arcsinh", real=True)
acos = _unary(clang.acos, "acos", "arccos", real=True)
acosh = _unary(clang.acosh, "acosh", "arccosh", real=True)
atan = _unary(clang.atan, "atan", "arctan")
atanh = _unary(clang.atanh, "atanh", "arctanh")
erf = _unary(clang.erf, "erf")
erfc = _unary(clang.erfc, "erfc")
erfinv = _unary(clang.erfinv, "erfinv")
lgamma = _unary(clang.lgamma, "lgamma", "special.gammaln")
digamma = _unary(clang.digamma, "digamma", "special.psi")

square = _unary(lambda x: clang.pow(x, 2) if x.dtype is torch.bool else x * x, "square")
frac = _unary(in_float(lambda x: x - x.trunc()), "frac")
deg2rad = _unary(lambda x: x * (math.pi / 180), "deg2rad")
rad2deg = _unary(lambda x: x * (180 / math.pi), "rad2deg")
logical_not = _unary(lambda x: x == 0, "logical_not")
isnan = _unary(lambda x: x != x, "isnan")
positive = _unary(lambda x: x, "positive")


def _compared(compare: Callable[[TensorProxy], TensorProxy], for_integers: bool) -> Callable[..., TensorProxy]:
    return lambda x: compare(x) if is_inexact(x.dtype) else clang.full_like(x, for_integers, dtype=torch.bool)


isinf = _unary(_compared(lambda x: x.abs() == math.inf, False), "isinf", real=True)
isfinite = _unary(_compared(lambda x: x.abs() < math.inf, True), "isfinite", real=True)
isposinf = _unary(_compared(lambda x: x == math.inf, False), "isposinf")
isneginf = _unary(_compared(lambda x: x == -math.inf, False), "isneginf")
isreal = _unary(lambda x: clang.full_like(x, True, dtype=torch.bool), "isreal", real=True)

adapt(lambda a: neg(a), "Tensor.__neg__")
adapt(lambda a: abs(a), "Tensor.__abs__")
adapt(lambda a: a, "Tensor.__pos__")
adapt(lambda a: bitwise_not(a), "Tensor.__invert__")


@torch_symbol("round", "special.round")
def round(input: TensorProxy, *, decimals: int = 0) -> TensorProxy:
    opaque_if(decimals, "decimals")
    return clang.round(input)


@torch_symbol("torch.polygamma", "special.polygamma")
@in_float
def polygamma(n: int, input: TensorProxy) -> TensorProxy:
    return prims.polygamma(int(n), input) if n else input.digamma()


@torch_symbol("special.ndtr")
@in_float
def ndtr(input: TensorProxy) -> TensorProxy:
    return 0.5 * (1 + (input * math.sqrt(0.5)).erf())


@torch_symbol()
def nan_to_num(input: TensorProxy, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> TensorProxy:
    real_only(input)
    if not is_inexact(input.dtype):
        return clang.clone(input)
    limits = torch.finfo(input.dtype)
    result = clang.where(input != input, 0.0 if nan is None else nan, input)
    result = clang.where(input == math.inf, limits.max if posinf is None else posinf, result)
    return clang.where(input == -math.inf, limits.min if neginf is None else neginf, result)
