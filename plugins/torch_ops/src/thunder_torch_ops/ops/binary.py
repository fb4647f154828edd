"""Pointwise operators of several operands, and Python's operators on tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import NumberProxy, Size, Symbol, TensorProxy
from thunder_prims import clang
from thunder_prims.dtypes import accumulation_dtype, is_inexact, result_type, to_float
from thunder_torch_ops.definition import adapt, composite, in_float, language, opaque_if, real_only, torch_symbol, write
from thunder_torch_ops.ops import unary


def is_constant(value: Any, constant: Any) -> bool:
    """Whether an operand is this number on every call. Asking a run-time number would leave a check."""
    return not isinstance(value, (TensorProxy, NumberProxy, Size)) and bool(value == constant)


def _binary(function: Callable[[Any, Any], TensorProxy], name: str, *aliases: str) -> Symbol:
    def meta(input: Any, other: Any) -> TensorProxy:
        return function(input, other)

    meta.__name__ = name
    return torch_symbol(name, f"special.{name}", *aliases)(meta)


def _rounded_once(formula: Callable[..., TensorProxy], *operands: Any) -> TensorProxy:
    dtype = result_type(*operands)
    return clang.convert(formula(*clang.prepared(operands, dtype, accumulation_dtype(dtype))), dtype)


def _scaled(value: Any, factor: Any) -> Any:
    return value if is_constant(factor, 1) else value * factor


def _with_rounded_numbers(*operands: Any, on_gpu: bool = True) -> list[Any]:
    """For the operators in which eager gives a number only the precision of the 16-bit tensor beside it."""
    dtype = result_type(*operands)
    tensors = [x for x in operands if isinstance(x, TensorProxy)]
    is_on_gpu = any(tensor.device.type != "cpu" for tensor in tensors)
    if not tensors or not dtype.is_floating_point or dtype.itemsize != 2 or (is_on_gpu and not on_gpu):
        return list(operands)
    return [clang.rounded(operand, dtype, tensors[0]) for operand in operands]


def _rounding_numbers(function: Callable[[Any, Any], TensorProxy]) -> Callable[[Any, Any], TensorProxy]:
    return lambda input, other: function(*_with_rounded_numbers(input, other))


def _with_exact_scalar(function: Callable[[Any, Any], TensorProxy]) -> Callable[[Any, Any], TensorProxy]:
    """A product or quotient in 16 bits takes its second operand in float32, if that is a number or a CPU scalar."""

    def apply(input: Any, other: Any) -> TensorProxy:
        dtype = result_type(input, other)
        is_scalar = not isinstance(other, TensorProxy) or (other.ndim == 0 and other.device.type == "cpu")
        if not dtype.is_floating_point or dtype.itemsize != 2 or not isinstance(input, TensorProxy) or not is_scalar:
            return function(*_with_rounded_numbers(input, other, on_gpu=False))
        wide = clang.convert(clang.convert(input, dtype), torch.float32)
        return clang.convert(function(wide, clang.as_dtype(other, torch.float32)), dtype)

    return apply


def _sum(sign: Callable[[Any, Any], TensorProxy], input: Any, other: Any, alpha: Any) -> TensorProxy:
    if not is_constant(alpha, 1):
        alpha = _with_rounded_numbers(input, other, alpha, on_gpu=False)[-1]
    return _rounded_once(lambda a, b: sign(a, _scaled(b, alpha)), *_with_rounded_numbers(input, other, on_gpu=False))


@torch_symbol()
def add(input: Any, other: Any, *, alpha: Any = 1) -> TensorProxy:
    return _sum(operator.add, input, other, alpha)


@torch_symbol("sub", "subtract")
def sub(input: Any, other: Any, *, alpha: Any = 1) -> TensorProxy:
    return _sum(operator.sub, input, other, alpha)


@torch_symbol()
def rsub(input: Any, other: Any, *, alpha: Any = 1) -> TensorProxy:
    return _sum(operator.sub, other, input, alpha)


@torch_symbol("div", "divide")
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> TensorProxy:
    divisions = {None: clang.true_divide, "trunc": clang.trunc_divide, "floor": clang.floor_divide}
    return _with_exact_scalar(divisions[rounding_mode])(input, other)


_POWERS: dict[float, Callable[[TensorProxy], TensorProxy]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: clang.sqrt,
    -0.5: clang.rsqrt,
    -1: clang.reciprocal,
    -2: lambda x: clang.reciprocal(x * x),
}


@composite(torch.pow)
def constant_power(input: TensorProxy, exponent: float) -> TensorProxy:
    """A power whose exponent is one of those that eager has a formula for."""
    return _rounded_once(lambda x, _: _POWERS[exponent](x), input, exponent)


@torch_symbol()
def pow(input: Any, exponent: Any) -> TensorProxy:
    if isinstance(exponent, (int, float)) and exponent in _POWERS and (exponent > 0 or is_inexact(input.dtype)):
        return constant_power(input, exponent)
    real_only(input, exponent)
    return clang.pow(*_with_rounded_numbers(input, exponent))


def _truth(value: Any) -> Any:
    return value if isinstance(value, TensorProxy) and value.dtype is torch.bool else value != 0


def _ignoring_nan(pick_first: Callable[[Any, Any], TensorProxy]) -> Callable[[Any, Any], TensorProxy]:
    return lambda a, b: clang.where(pick_first(a, b) | (b != b), a, b)


mul = _binary(_with_exact_scalar(clang.mul), "mul", "multiply")
true_divide = _binary(_with_exact_scalar(clang.true_divide), "true_divide")
floor_divide = _binary(_with_exact_scalar(clang.floor_divide), "floor_divide")
fmod = _binary(_rounding_numbers(clang.fmod), "fmod")
remainder = _binary(_rounding_numbers(clang.remainder), "remainder")
maximum = _binary(clang.maximum, "maximum")
minimum = _binary(clang.minimum, "minimum")
fmax = _binary(_ignoring_nan(clang.ge), "fmax")
fmin = _binary(_ignoring_nan(clang.le), "fmin")
atan2 = _binary(clang.atan2, "atan2", "arctan2")
copysign = _binary(clang.copysign, "copysign")
nextafter = _binary(clang.nextafter, "nextafter")
zeta = _binary(clang.zeta, "zeta")
eq = _binary(clang.eq, "eq")
ne = _binary(clang.ne, "ne", "not_equal")
lt = _binary(clang.lt, "lt", "less")
le = _binary(clang.le, "le", "less_equal")
gt = _binary(clang.gt, "gt", "greater")
ge = _binary(clang.ge, "ge", "greater_equal")
bitwise_and = _binary(clang.bitwise_and, "bitwise_and")
bitwise_or = _binary(clang.bitwise_or, "bitwise_or")
bitwise_xor = _binary(clang.bitwise_xor, "bitwise_xor")
bitwise_left_shift = _binary(clang.bitwise_left_shift, "bitwise_left_shift")
bitwise_right_shift = _binary(clang.bitwise_right_shift, "bitwise_right_shift")
logical_and = _binary(lambda a, b: _truth(a) & _truth(b), "logical_and")
logical_or = _binary(lambda a, b: _truth(a) | _truth(b), "logical_or")
logical_xor = _binary(lambda a, b: _truth(a) ^ _truth(b), "logical_xor")


@torch_symbol()
def heaviside(input: TensorProxy, values: TensorProxy) -> TensorProxy:
    return clang.where(input == 0, values, clang.convert(input > 0, input.dtype))


@torch_symbol()
@in_float
def logaddexp(input: TensorProxy, other: TensorProxy) -> TensorProxy:
    larger = clang.maximum(input, other)
    same_infinity = (input == other) & (larger.abs() == math.inf)
    return clang.where(same_infinity, larger, larger + (-(input - other).abs()).exp().log1p())


@torch_symbol("xlogy", "special.xlogy")
@in_float
def xlogy(input: Any, other: Any) -> TensorProxy:
    opaque_if(not isinstance(input, TensorProxy) or not isinstance(other, TensorProxy), "a number as an operand")
    return clang.where((input == 0) & (other == other), 0.0, input * other.log())


@torch_symbol()
def isclose(input: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> TensorProxy:
    real_only(input)
    opaque_if(rtol < 0 or atol < 0, "a negative tolerance")
    a, b = (clang.convert(operand, to_float(operand.dtype)) for operand in (input, other))
    error = (a - b).abs()
    close = (input == other) | ((error < math.inf) & (error <= atol + (rtol * b).abs()))
    return close | ((input != input) & (other != other)) if equal_nan else close


@torch_symbol("torch.where")
def where(condition: TensorProxy, input: Any, other: Any) -> TensorProxy:
    return clang.where(condition, input, other)


adapt(lambda self, condition, other: where(condition, self, other), "Tensor.where")


@torch_symbol(selective=True)
def masked_fill(input: TensorProxy, mask: TensorProxy, value: Any) -> TensorProxy:
    return clang.where(mask, clang.as_dtype(value, input.dtype), input)


@torch_symbol("clamp", "clip")
def clamp(input: TensorProxy, min: Any = None, max: Any = None) -> TensorProxy:
    dtype = result_type(input, *(bound for bound in (min, max) if bound is not None))
    result = clang.convert(input, dtype)
    if min is not None:
        result = clang.maximum(result, clang.as_dtype(min, dtype))
    return result if max is None else clang.minimum(result, clang.as_dtype(max, dtype))


@torch_symbol()
def clamp_min(input: TensorProxy, min: Any) -> TensorProxy:
    return clamp(input, min, None)


@torch_symbol()
def clamp_max(input: TensorProxy, max: Any) -> TensorProxy:
    return clamp(input, None, max)


@torch_symbol()
@in_float
def lerp(input: TensorProxy, end: TensorProxy, weight: Any) -> TensorProxy:
    """Interpolate from the nearer end, so that a weight of 1 gives `end` exactly."""
    distance = end - input
    if isinstance(weight, (int, float)):
        return input + weight * distance if abs(weight) < 0.5 else end - distance * (1 - weight)
    if not isinstance(weight, TensorProxy):
        weight = clang.full((), weight, device=input.device, dtype=input.dtype)
    return clang.where(weight.abs() < 0.5, input + weight * distance, end - distance * (1 - weight))


@torch_symbol()
def addcmul(input: TensorProxy, tensor1: TensorProxy, tensor2: TensorProxy, *, value: Any = 1) -> TensorProxy:
    value = clang.as_dtype(value, accumulation_dtype(result_type(input, tensor1, tensor2)))
    return _rounded_once(lambda x, a, b: x + _scaled(a, value) * b, input, tensor1, tensor2)


@torch_symbol()
def addcdiv(input: TensorProxy, tensor1: TensorProxy, tensor2: TensorProxy, *, value: Any = 1) -> TensorProxy:
    return _rounded_once(lambda x, a, b: x + _scaled(a, value) / b, input, tensor1, tensor2)


@torch_symbol("Tensor.copy_")
def copy_(input: TensorProxy, other: Any, non_blocking: bool = False) -> TensorProxy:
    return write(other, input)


@torch_symbol("fill_")
def fill_(input: TensorProxy, value: Any) -> TensorProxy:
    return write(value, input)


@torch_symbol("zero_")
def zero_(input: TensorProxy) -> TensorProxy:
    return write(0, input)


def _operator(name: str, symbol: Symbol, reflects: bool = True) -> None:
    adapt(lambda self, other: symbol(self, other), f"Tensor.__{name}__")
    if reflects:
        adapt(lambda self, other: symbol(other, self), f"Tensor.__r{name}__")
        adapt(lambda self, other: language.methods[f"{symbol.name}_"](self, other), f"Tensor.__i{name}__")


_ARITHMETIC = {
    "add": add, "sub": sub, "mul": mul, "truediv": div, "div": div, "floordiv": floor_divide, "mod": remainder,
    "pow": pow, "and": bitwise_and, "or": bitwise_or, "xor": bitwise_xor, "lshift": bitwise_left_shift,
    "rshift": bitwise_right_shift,
}  # fmt: skip
for _name, _symbol in _ARITHMETIC.items():
    _operator(_name, _symbol)
adapt(lambda self, other: mul(self, other), "Tensor.__rmul__")  # so that the number comes second, as in eager
adapt(lambda self, other: mul(unary.reciprocal(self), other), "Tensor.__rtruediv__", "Tensor.__rdiv__")
for _symbol in (eq, ne, lt, le, gt, ge):
    _operator(_symbol.name, _symbol, reflects=False)
