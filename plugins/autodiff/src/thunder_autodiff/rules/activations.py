"""Rules for pointwise composites whose decompositions differ from eager at kinks and extremes, or are slow unfused."""

from __future__ import annotations

import math
from typing import Any

import torch

from thunder_autodiff.rulebook import UseDecomposition, UsePyTorch
from thunder_autodiff.rules.definition import derivative, grad_rule, needs_grad
from thunder_autodiff.rules.pointwise import power_gradients
from thunder_core import TensorProxy, get_grad, put_grad
from thunder_prims import clang
from thunder_torch_ops import ops
from thunder_torch_ops.definition import widened

T = TensorProxy

_BOUNDS_ARE_OUTSIDE = torch.__version__ >= "2.14"  # of `clamp`. This compares as a version


@grad_rule(ops.add)
def add(input: Any, other: Any, *, alpha: Any = 1) -> T:
    """Pass the gradient of a 16-bit sum on as it is. The casts of its decomposition would copy it for each operand."""
    are_narrow = all(isinstance(x, T) and x.dtype.itemsize == 2 and x.dtype == input.dtype for x in (input, other))
    if not are_narrow or not isinstance(alpha, int) or alpha != 1:
        raise UseDecomposition
    out = ops.add(input, other)
    grad = get_grad(out)
    put_grad(input, grad)
    put_grad(other, grad)
    return out


@derivative(ops.sigmoid)
def sigmoid(grad: T, out: T, input: T) -> None:
    put_grad(input, ops.sigmoid_backward(grad, out))


@derivative(ops.tanh)
def tanh(grad: T, out: T, input: T) -> None:
    put_grad(input, ops.tanh_backward(grad, out))


@derivative(ops.relu)
def relu(grad: T, out: T, input: T) -> None:
    put_grad(input, ops.threshold_backward(grad, out, 0))


@derivative(ops.hardtanh)
def hardtanh(grad: T, out: T, input: T, min_val: float = -1.0, max_val: float = 1.0) -> None:
    put_grad(input, ops.hardtanh_backward(grad, input, min_val, max_val))


@derivative(ops.softshrink)
def softshrink(grad: T, out: T, input: T, lambd: float = 0.5) -> None:
    """Pass the gradient outside the bound, which is rounded to the tensor's dtype here, unlike in forward."""
    put_grad(input, clang.where(input.abs() <= lambd, 0, grad))


@derivative(ops.leaky_relu)
def leaky_relu(grad: T, out: T, input: T, negative_slope: float = 0.01) -> None:
    put_grad(input, ops.leaky_relu_backward(grad, input, negative_slope))


@derivative(ops.scaled_elu)
def elu(grad: T, out: T, input: T, *constants: float) -> None:
    put_grad(input, ops.elu_backward(grad, input, *constants))


@derivative(ops.gelu)
def gelu(grad: T, out: T, input: T, approximate: str = "none") -> None:
    put_grad(input, ops.gelu_backward(grad, input, approximate=approximate))


@derivative(ops.silu)
def silu(grad: T, out: T, input: T) -> None:
    put_grad(input, ops.silu_backward(grad, input))


@derivative(ops.softplus)
def softplus(grad: T, out: T, input: T, beta: float = 1.0, threshold: float = 20.0) -> None:
    put_grad(input, ops.softplus_backward(grad, input, beta, threshold))


@grad_rule(ops.logsigmoid)
def logsigmoid(input: T) -> T:
    """Differentiate `logsigmoid`. On the CPU, as in eager, only the sign comes from the input as it is by then."""
    out: T = ops.logsigmoid(input)
    if input.device.type != "cpu":
        put_grad(input, get_grad(out) * ops.sigmoid(-input))
        return out
    x = widened(input)
    tail = ops.sigmoid(clang.where(x < 0, x, -x))
    put_grad(input, get_grad(out) * clang.where(input < 0, 1 - tail, tail))
    return out


@derivative(ops.logit)
def logit(grad: T, out: T, input: T, eps: float | None = None) -> None:
    """Differentiate `logit`. Outside the unit interval the gradient is NaN, as the result is."""
    x = widened(input)
    low, outside = (0.0, math.nan) if eps is None or eps < 0 else (eps, 0.0)
    put_grad(input, clang.where((x < low) | (x > 1 - low), outside, grad / (x * (1 - x))))


@grad_rule(ops.float_power)
def float_power(input: Any, exponent: Any) -> T:
    """Differentiate at float64 copies of the operands, as eager does, so that the caller may overwrite them."""

    def promoted(operand: Any) -> Any:
        is_converted = isinstance(operand, T) and operand.dtype is not torch.float64
        return clang.clone(clang.convert(operand, torch.float64)) if is_converted else operand

    operands = promoted(input), promoted(exponent)
    out: T = ops.float_power(*operands)
    grad = get_grad(out)
    for original, gradient in zip((input, exponent), power_gradients(grad, out, *operands)):
        put_grad(original, gradient)
    return out


@derivative(ops.logaddexp)
def logaddexp(grad: T, out: T, input: T, other: T) -> None:
    put_grad(input, grad * ops.sigmoid(input - other))
    put_grad(other, grad * ops.sigmoid(other - input))


@derivative(ops.xlogy)
def xlogy(grad: T, out: T, input: T, other: T) -> None:
    put_grad(input, clang.where((input == 0) & (other <= 0), 0, ops.xlogy(grad, other)))
    put_grad(other, grad * input / other)


@grad_rule(ops.clamp)
def clamp(input: T, min: Any = None, max: Any = None) -> T:
    if _BOUNDS_ARE_OUTSIDE and (isinstance(min, T) or isinstance(max, T)):
        raise UsePyTorch  # ties with a tensor then share the gradient, by rules of their own
    out: T = ops.clamp(input, min, max)
    _clamp_backward(get_grad(out), input, min, max)
    return out


def _clamp_backward(grad: T, input: T, min: Any, max: Any) -> None:
    """A value on a bound keeps all of its gradient, where `maximum` would halve it. From PyTorch 2.14 it keeps none."""
    is_inside = clang.gt if _BOUNDS_ARE_OUTSIDE else clang.ge
    above: Any = True if min is None else is_inside(input, min)
    below: Any = True if max is None else is_inside(max, input)
    put_grad(input, clang.where(above & below, grad, 0))
    if needs_grad(min):
        put_grad(min, clang.where((input < min) & (True if max is None else min < max), grad, 0))
    if needs_grad(max):
        put_grad(max, clang.where((input > max) | (False if min is None else max < min), grad, 0))


@derivative(ops.apply_mask)
def apply_mask(grad: T, out: T, input: T, mask: T, scale: float) -> None:
    put_grad(input, ops.apply_mask(grad, mask, scale))


@derivative(ops.square)
def square(grad: T, out: T, input: T) -> None:
    put_grad(input, grad * clang.conj(2 * input))


@derivative(ops.constant_power)
def constant_power(grad: T, out: T, input: T, exponent: float) -> None:
    power = input if exponent == 2 else input ** (exponent - 1)
    put_grad(input, grad * clang.conj(exponent * power))


@grad_rule(ops.pow)
def power_of_a_number(input: Any, exponent: Any) -> T:
    """Differentiate a number to a 16-bit power, with the logarithm of the base as given, though forward rounds it."""
    if isinstance(input, (T, complex)) or not exponent.dtype.is_floating_point or exponent.dtype.itemsize != 2:
        raise UseDecomposition
    out = ops.pow(input, exponent)
    grad = get_grad(out)
    base = clang.full((), input, device=out.device, dtype=torch.float32)
    put_grad(exponent, grad * clang.where((base == 0) & (exponent >= 0), 0, out * base.log()))
    return out


@derivative(ops.hardsigmoid)
def hardsigmoid(grad: T, out: T, input: T) -> None:
    one_sixth = 0.1666666716337204  # eager rounds it to float32, for every dtype
    put_grad(input, clang.where((input > -3) & (input < 3), grad * one_sixth, 0))


@derivative(ops.fmod)
def fmod(grad: T, out: T, input: T, other: Any) -> None:
    """Differentiate `fmod`. As in eager, the quotient is rounded to the operands' dtype before it is truncated."""
    put_grad(input, grad)
    if needs_grad(other):
        put_grad(other, -grad * ops.div(input, other, rounding_mode="trunc"))
