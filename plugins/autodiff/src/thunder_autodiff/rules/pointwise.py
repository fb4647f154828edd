"""Gradients of the pointwise primitives."""

from __future__ import annotations

import math
from typing import Any

from thunder_autodiff.rules.definition import derivative, needs_grad, slopes
from thunder_core import Symbol, TensorProxy, put_grad
from thunder_prims import clang, prims

_ERF_SLOPE = 2 / math.sqrt(math.pi)

slopes(prims.reciprocal, lambda x, y: -(y * y))
slopes(prims.rsqrt, lambda x, y: -0.5 * (y * y * y))
slopes(prims.exp, lambda x, y: y)
slopes(prims.exp2, lambda x, y: y * math.log(2))
slopes(prims.expm1, lambda x, y: y + 1)
slopes(prims.sin, lambda x, y: x.cos())
slopes(prims.cos, lambda x, y: -x.sin())
slopes(prims.tan, lambda x, y: 1 + y * y)
slopes(prims.asin, lambda x, y: (1 - x * x).rsqrt())
slopes(prims.acos, lambda x, y: -(1 - x * x).rsqrt())
slopes(prims.sinh, lambda x, y: x.cosh())
slopes(prims.cosh, lambda x, y: x.sinh())
slopes(prims.tanh, lambda x, y: 1 - y * y)
slopes(prims.asinh, lambda x, y: (x * x + 1).rsqrt())
slopes(prims.acosh, lambda x, y: (x * x - 1).rsqrt())
slopes(prims.erf, lambda x, y: _ERF_SLOPE * (-(x * x)).exp())
slopes(prims.erfc, lambda x, y: -_ERF_SLOPE * (-(x * x)).exp())
slopes(prims.erfinv, lambda x, y: x.erfinv().square().exp() / _ERF_SLOPE)
slopes(prims.lgamma, lambda x, y: x.digamma())
slopes(prims.digamma, lambda x, y: prims.polygamma(1, x))
slopes(prims.polygamma, None, lambda n, x, y: prims.polygamma(n + 1, x))
slopes(prims.mul, lambda a, b, y: b, lambda a, b, y: a)
slopes(
    prims.atan2, lambda a, b, y: _divide_or_zero(b, a * a + b * b), lambda a, b, y: _divide_or_zero(-a, a * a + b * b)
)
slopes(prims.fmod, lambda a, b, y: 1, lambda a, b, y: -clang.trunc_divide(a, b))
slopes(prims.remainder, lambda a, b, y: 1, lambda a, b, y: -clang.floor_divide(a, b))
slopes(prims.copysign, lambda a, b, y: _divide_or_zero(y, a), lambda a, b, y: 0)
slopes(prims.nextafter, lambda a, b, y: clang.convert(a != b, a.dtype), lambda a, b, y: 0)


def _divide_or_zero(numerator: Any, denominator: TensorProxy) -> TensorProxy:
    return clang.where(denominator == 0, 0, numerator / denominator)


def _quotient(symbol: Symbol, denominator: Any) -> None:
    """Declare a derivative of `1 / denominator(x, y)`. Dividing by it rounds once, and overflows later."""
    derivative(symbol)(lambda grad, out, x: put_grad(x, grad / clang.conj(denominator(x, out))))


_quotient(prims.sqrt, lambda x, y: 2 * y)
_quotient(prims.log, lambda x, y: x)
_quotient(prims.log2, lambda x, y: x * math.log(2))
_quotient(prims.log10, lambda x, y: x * math.log(10))
_quotient(prims.log1p, lambda x, y: x + 1)
_quotient(prims.atan, lambda x, y: x * x + 1)
_quotient(prims.atanh, lambda x, y: 1 - x * x)


@derivative(prims.sign, prims.ceil, prims.floor, prims.round, prims.trunc)
def flat(grad: TensorProxy, out: TensorProxy, a: TensorProxy) -> None:
    put_grad(a, clang.zeros_like(a))


@derivative(prims.convert_element_type, prims.device_put, prims.real, prims.restride, prims.assign)
def unchanged(grad: TensorProxy, out: TensorProxy, a: TensorProxy, *options: Any) -> None:
    put_grad(a, grad)


@derivative(prims.imag)
def imag(grad: TensorProxy, out: TensorProxy, a: TensorProxy) -> None:
    put_grad(a, grad * 1j)


@derivative(prims.conj)
def conj(grad: TensorProxy, out: TensorProxy, a: TensorProxy) -> None:
    put_grad(a, clang.conj(grad))


@derivative(prims.neg)
def neg(grad: TensorProxy, out: TensorProxy, a: TensorProxy) -> None:
    put_grad(a, -grad)


@derivative(prims.abs)
def absolute(grad: TensorProxy, out: TensorProxy, a: TensorProxy) -> None:
    put_grad(a, grad * (_divide_or_zero(a, out) if a.dtype.is_complex else a.sign()))


@derivative(prims.add)
def add(grad: TensorProxy, out: TensorProxy, a: Any, b: Any) -> None:
    put_grad(a, grad)
    put_grad(b, grad)


@derivative(prims.sub)
def sub(grad: TensorProxy, out: TensorProxy, a: Any, b: Any) -> None:
    put_grad(a, grad)
    if needs_grad(b):
        put_grad(b, -grad)


@derivative(prims.div)
def div(grad: TensorProxy, out: TensorProxy, a: Any, b: Any) -> None:
    if needs_grad(a):
        put_grad(a, grad / clang.conj(b))
    if needs_grad(b):
        put_grad(b, -grad * clang.conj(a / b / b))


def power_gradients(grad: TensorProxy, out: TensorProxy, base: Any, exponent: Any) -> tuple[Any, Any]:
    """The gradients of the base and of the exponent, or `None` for one that needs_grad none."""
    for_base = for_exponent = None
    if needs_grad(base) and isinstance(exponent, (int, float)):
        for_base = grad * (exponent * base ** (exponent - 1)) if exponent else clang.zeros_like(base)
    elif needs_grad(base):
        exponents = exponent if isinstance(exponent, TensorProxy) else clang.full_like(base, exponent)
        for_base = clang.where(exponents == 0, 0, grad * (exponents * base ** (exponents - 1)))
    if needs_grad(exponent):
        bases = base if isinstance(base, TensorProxy) else clang.full_like(exponent, base)
        for_exponent = grad * clang.where((bases == 0) & (exponent >= 0), 0, out * bases.log())
    return for_base, for_exponent


@derivative(prims.pow)
def power(grad: TensorProxy, out: TensorProxy, base: Any, exponent: Any) -> None:
    for operand, gradient in zip((base, exponent), power_gradients(grad, out, base, exponent)):
        if gradient is not None:
            put_grad(operand, gradient)


@derivative(prims.zeta)
def zeta(grad: TensorProxy, out: TensorProxy, x: Any, q: Any) -> None:
    """Differentiate by `q`. As in eager, a gradient for `x` raises when backward runs."""
    if needs_grad(x):
        put_grad(x, missing_derivative(grad, "zeta"))
    put_grad(q, grad * -x * clang.zeta(x + 1, q))


def _extreme(symbol: Symbol, loses: Any) -> None:
    """Declare the rule of `maximum` or `minimum`. Equal operands share the gradient."""

    @derivative(symbol)
    def backward(grad: TensorProxy, out: TensorProxy, a: Any, b: Any) -> None:
        shared = clang.where(clang.eq(a, b), grad / 2, grad)
        for operand, other in ((a, b), (b, a)):
            if needs_grad(operand):
                put_grad(operand, clang.where(loses(operand, other), 0, shared))


_extreme(prims.maximum, clang.lt)
_extreme(prims.minimum, clang.gt)


@derivative(prims.where)
def where(grad: TensorProxy, out: TensorProxy, condition: TensorProxy, a: Any, b: Any) -> None:
    if needs_grad(a):
        put_grad(a, clang.where(condition, grad, 0))
    if needs_grad(b):
        put_grad(b, clang.where(condition, 0, grad))


def _raise_missing(grad: Any, name: str) -> None:
    raise NotImplementedError(f"the derivative for '{name}' is not implemented.")


missing_derivative = prims.make_prim(
    "autodiff.missing_derivative",
    "missing_derivative",
    meta=lambda grad, name: TensorProxy(like=grad),
    python_impl=_raise_missing,
)
