"""Pointwise operators with PyTorch's broadcasting and type promotion. Half types are computed in float32."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import NumberProxy, Size, Symbol, Tag, TensorProxy, current_builder
from thunder_prims import prims
from thunder_prims.clang.shapes import broadcast, convert, full
from thunder_prims.dtypes import accumulation_dtype, is_inexact, result_type, to_float

Operator = Callable[..., Any]


def as_dtype(value: Any, dtype: torch.dtype) -> Any:
    """A tensor converted, or a constant as the value that it has in `dtype`."""
    if isinstance(value, TensorProxy):
        return convert(value, dtype)
    if isinstance(value, (NumberProxy, Size)):
        return value
    if not isinstance(value, (int, float, complex)):
        raise TypeError(f"Expected a tensor or a number, not {type(value).__name__}")
    if is_inexact(dtype):
        return complex(value) if isinstance(value, complex) else float(value)
    if dtype is torch.bool:
        return bool(value)
    limits = torch.iinfo(dtype)
    return (int(value.real) - limits.min) % (limits.max - limits.min + 1) + limits.min


def prepared(operands: tuple[Any, ...], dtype: torch.dtype, compute: torch.dtype) -> list[Any]:
    """The operands converted to `compute` and broadcast, ready for a primitive.

    Tensors pass through `dtype`, but numbers keep their precision, as in eager.
    """
    tensors = [operand for operand in operands if isinstance(operand, TensorProxy)]
    device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), None)

    def prepare(operand: Any) -> Any:
        if isinstance(operand, TensorProxy):
            if device is not None and operand.ndim == 0 and operand.device.type == "cpu":
                operand = prims.device_put(operand, device)
            operand = convert(operand, dtype)
        return as_dtype(operand, compute)

    return broadcast(*map(prepare, operands))


def _lift(prim: Symbol, *, floats: bool = False, widen: bool = True) -> Operator:
    """Wrap a primitive in broadcasting and type promotion. With `floats`, integers promote to a float."""

    def apply(*operands: Any) -> Any:
        if not any(isinstance(operand, TensorProxy) for operand in operands):
            return _on_numbers(prim.name, operands)
        dtype = to_float(result_type(*operands)) if floats else result_type(*operands)
        compute = accumulation_dtype(dtype) if widen else dtype
        result = prim(*prepared(operands, dtype, compute))
        if result.dtype != compute:  # a predicate, or the real value of a complex number
            return result
        return convert(result, dtype)

    apply.__name__ = prim.name
    return apply


def _on_numbers(name: str, operands: tuple[Any, ...]) -> Any:
    name = {"div": "truediv", "remainder": "mod", "maximum": "max", "minimum": "min"}.get(name, name)
    if any(isinstance(operand, (NumberProxy, Size)) for operand in operands):
        return current_builder().compute_number(name, *operands)
    return ({"max": max, "min": min}.get(name) or getattr(operator, name, None) or getattr(math, name))(*operands)


def _floating(prim: Symbol) -> Operator:
    return _lift(prim, floats=True)


def _rounding(prim: Symbol) -> Operator:
    apply = _lift(prim)
    return lambda a: apply(a) if is_inexact(result_type(a)) else prims.add(a, as_dtype(0, a.dtype))


def _comparison(prim: Symbol) -> Operator:
    def compare(a: Any, b: Any) -> Any:
        dtype = result_type(a, b)
        if accumulation_dtype(dtype) != dtype:  # a number is rounded to the half type before it is compared
            a, b = (rounded(operand, dtype, a if isinstance(a, TensorProxy) else b) for operand in (a, b))
        return _lift(prim)(a, b)

    return compare


def rounded(value: Any, dtype: torch.dtype, beside: TensorProxy) -> Any:
    """A number with only the precision that a half `dtype` has."""
    if isinstance(value, TensorProxy):
        return value
    if isinstance(value, (NumberProxy, Size)):
        return full((), value, device=beside.device, dtype=dtype)
    return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()


def _dividing(prim: Symbol) -> Operator:
    """Wrap a division. On integers it may raise for a zero, so its line is tagged, and stays in order with writes."""
    checked = Symbol(f"integer_{prim.name}", prim, module="prims", tags={Tag.MAY_RAISE})

    def apply(a: Any, b: Any) -> Any:
        dtype = result_type(a, b)
        if is_inexact(dtype) or not (isinstance(a, TensorProxy) or isinstance(b, TensorProxy)):
            return _lift(prim)(a, b)
        a, b = prepared((a, b), dtype, dtype)
        return (prim if isinstance(b, int) and b else checked)(a, b)

    return apply


abs, neg, sign, signbit, bitwise_not = map(_lift, (prims.abs, prims.neg, prims.sign, prims.signbit, prims.bitwise_not))
ceil, floor, round, trunc = map(_rounding, (prims.ceil, prims.floor, prims.round, prims.trunc))
reciprocal, sqrt, rsqrt = map(_floating, (prims.reciprocal, prims.sqrt, prims.rsqrt))
exp, exp2, expm1 = map(_floating, (prims.exp, prims.exp2, prims.expm1))
log, log2, log10, log1p = map(_floating, (prims.log, prims.log2, prims.log10, prims.log1p))
sin, cos, tan, asin, acos, atan = map(_floating, (prims.sin, prims.cos, prims.tan, prims.asin, prims.acos, prims.atan))
sinh, cosh, tanh = map(_floating, (prims.sinh, prims.cosh, prims.tanh))
asinh, acosh, atanh = map(_floating, (prims.asinh, prims.acosh, prims.atanh))
erf, erfc, erfinv = map(_floating, (prims.erf, prims.erfc, prims.erfinv))
lgamma, digamma = map(_floating, (prims.lgamma, prims.digamma))

add, sub, mul, pow = map(_lift, (prims.add, prims.sub, prims.mul, prims.pow))
maximum, minimum = map(_lift, (prims.maximum, prims.minimum))
true_divide, atan2, copysign, zeta = map(_floating, (prims.div, prims.atan2, prims.copysign, prims.zeta))
_truncating_divide, fmod, remainder = map(_dividing, (prims.div, prims.fmod, prims.remainder))
nextafter = _lift(prims.nextafter, widen=False)
bitwise_and, bitwise_or, bitwise_xor = map(_lift, (prims.bitwise_and, prims.bitwise_or, prims.bitwise_xor))
bitwise_left_shift, bitwise_right_shift = map(_lift, (prims.bitwise_left_shift, prims.bitwise_right_shift))
eq, ne, lt, le, gt, ge = map(_comparison, (prims.eq, prims.ne, prims.lt, prims.le, prims.gt, prims.ge))


def conj(a: Any) -> Any:
    if isinstance(a, TensorProxy):
        return prims.conj(a) if a.dtype.is_complex else a
    return a.conjugate() if isinstance(a, complex) else a


def where(condition: TensorProxy, a: Any, b: Any) -> TensorProxy:
    dtype = result_type(a, b)
    if not isinstance(a, TensorProxy) and not isinstance(b, TensorProxy):
        a = full((), a, device=condition.device, dtype=dtype)
    a, b = (_beside(as_dtype(value, dtype), condition) for value in (a, b))
    return prims.where(*broadcast(condition, a, b))


def _beside(value: Any, tensor: TensorProxy) -> Any:
    elsewhere = isinstance(value, TensorProxy) and value.ndim == 0 and value.device != tensor.device
    return prims.device_put(value, tensor.device) if elsewhere else value


def trunc_divide(a: Any, b: Any) -> TensorProxy:
    """`a / b`, rounded towards zero."""
    return trunc(true_divide(a, b)) if is_inexact(result_type(a, b)) else _truncating_divide(a, b)


def floor_divide(a: Any, b: Any) -> TensorProxy:
    """`a // b`, as Python computes it."""
    dtype = result_type(a, b)
    a, b = prepared((a, b), dtype, accumulation_dtype(dtype))
    rest = fmod(a, b)
    crosses_zero = bitwise_and(ne(rest, 0), ne(lt(rest, 0), lt(b, 0)))
    if not is_inexact(dtype):
        return sub(_truncating_divide(a, b), convert(crosses_zero, dtype))
    # Python's algorithm: a / b may round up to a whole number that the exact quotient does not reach.
    quotient = true_divide(sub(a, rest), b)
    quotient = where(crosses_zero, sub(quotient, 1), quotient)
    floored = floor(quotient)
    floored = where(gt(sub(quotient, floored), 0.5), add(floored, 1), floored)
    plain = true_divide(a, b)
    floored = where(eq(quotient, 0), copysign(0.0, plain), floored)
    divisor_is_zero = eq(b, 0)
    if not isinstance(divisor_is_zero, TensorProxy):
        return convert(plain if divisor_is_zero else floored, dtype)
    return convert(where(divisor_is_zero, plain, floored), dtype)
