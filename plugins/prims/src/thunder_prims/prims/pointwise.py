"""Pointwise primitives. Their tensors have one shape and one dtype, which any numbers among the operands take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunder_core import Symbol, Tag, TensorProxy, tracectx
from thunder_core.ir import layout
from thunder_core.ir.sizes import known_equal
from thunder_prims.prims.definition import declare, primitive, require, same_shape

_BY_NAME: dict[str, Symbol] = {}


def _result(name: str, operands: tuple[Any, ...], dtype: torch.dtype | None = None) -> TensorProxy:
    tensors = [operand for operand in operands if isinstance(operand, TensorProxy)]
    if not tensors:
        raise TypeError(f"prims.{name} needs a tensor among its operands")
    first = tensors[0]
    for other in tensors[1:]:
        require(
            same_shape(first.shape, other.shape) and first.device == other.device,
            lambda: f"prims.{name} does not broadcast, and its operands differ: {tensors}",
        )
    strides = layout.pointwise_strides(first.shape, [tensor.strides for tensor in tensors])
    return TensorProxy(shape=first.shape, strides=strides, dtype=dtype or first.dtype, device=first.device)


def _on_numbers(name: str, operands: tuple[Any, ...]) -> Any:
    """What the primitive gives for tensors as wide as Python's numbers."""
    widest: Any = max(map(type, operands), key=[bool, int, float, complex].index)
    with tracectx(None):
        tensors = [torch.tensor(operand, dtype=widest, device="cpu") for operand in operands]
        return _BY_NAME[name](*tensors).item()


def _pointwise(name: str, result_dtype: Callable[[torch.dtype], torch.dtype] | None = None, *tags: Tag) -> Symbol:
    def meta(*operands: Any) -> Any:
        if operands and all(isinstance(operand, (int, float, complex)) for operand in operands):
            return _on_numbers(name, operands)
        dtypes = {operand.dtype for operand in operands if isinstance(operand, TensorProxy)}
        require(len(dtypes) <= 1, lambda: f"prims.{name} does not promote types, and got {sorted(map(str, dtypes))}")
        return _result(name, operands, result_dtype(*dtypes) if result_dtype and dtypes else None)

    return _BY_NAME.setdefault(name, declare(name, meta, Tag.POINTWISE, *tags))


def _predicate(name: str) -> Symbol:
    return _pointwise(name, lambda dtype: torch.bool, Tag.NOT_DIFFERENTIABLE)


def _real_valued(name: str) -> Symbol:
    return _pointwise(name, lambda dtype: dtype.to_real() if dtype.is_complex else dtype)


abs, real, imag = map(_real_valued, ("abs", "real", "imag"))
neg, conj, sign, reciprocal, sqrt, rsqrt = map(_pointwise, ("neg", "conj", "sign", "reciprocal", "sqrt", "rsqrt"))
ceil, floor, round, trunc = map(_pointwise, ("ceil", "floor", "round", "trunc"))
exp, exp2, expm1 = map(_pointwise, ("exp", "exp2", "expm1"))
log, log2, log10, log1p = map(_pointwise, ("log", "log2", "log10", "log1p"))
sin, cos, tan, asin, acos, atan = map(_pointwise, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_pointwise, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
erf, erfc, erfinv, lgamma, digamma = map(_pointwise, ("erf", "erfc", "erfinv", "lgamma", "digamma"))
polygamma = _pointwise("polygamma")  # (n, a), for a constant n >= 1

add, sub, mul, pow, atan2 = map(_pointwise, ("add", "sub", "mul", "pow", "atan2"))
# On integers `div` truncates, and these three raise for a divisor of zero.
div, fmod, remainder = map(_pointwise, ("div", "fmod", "remainder"))
maximum, minimum = map(_pointwise, ("maximum", "minimum"))  # NaN wins
copysign, nextafter, zeta = map(_pointwise, ("copysign", "nextafter", "zeta"))
bitwise_not, bitwise_and, bitwise_or = map(_pointwise, ("bitwise_not", "bitwise_and", "bitwise_or"))
bitwise_xor = _pointwise("bitwise_xor")
bitwise_left_shift, bitwise_right_shift = map(_pointwise, ("bitwise_left_shift", "bitwise_right_shift"))
eq, ne, lt, le, gt, ge, signbit = map(_predicate, ("eq", "ne", "lt", "le", "gt", "ge", "signbit"))


@primitive(Tag.POINTWISE)
def where(condition: TensorProxy, a: Any, b: Any) -> TensorProxy:
    """`a` where the condition holds, and `b` elsewhere. At least one of the two is a tensor."""
    dtypes = {value.dtype for value in (a, b) if isinstance(value, TensorProxy)}
    require(condition.dtype is torch.bool, lambda: f"prims.where needs a boolean condition, not {condition.dtype}")
    require(len(dtypes) == 1, lambda: f"prims.where needs values of one dtype, and got {a} and {b}")
    return _result("where", (condition, a, b), *dtypes)


@primitive(Tag.POINTWISE)
def convert_element_type(a: TensorProxy, dtype: torch.dtype) -> Any:
    """A copy in another dtype."""
    if isinstance(a, (int, float, complex)):
        return torch.tensor(a, dtype=type(a), device="cpu").to(dtype).item()
    if any(known_equal(stride, 0) for stride in a.strides):
        return _result("convert_element_type", (a,), dtype)
    return TensorProxy(like=a, dtype=dtype)


@primitive()
def device_put(a: TensorProxy, device: torch.device) -> TensorProxy:
    """A copy on another device."""
    return TensorProxy(like=a, device=device)
