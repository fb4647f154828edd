"""Activations, each beside the operator that its gradient uses.

Unfused, a `_backward` operator is the one kernel that eager runs. Fused, it is stable where differentiating the
forward formula step by step would give `0 * inf`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import Symbol, TensorProxy
from thunder_prims import clang
from thunder_torch_ops.definition import adapt, composite, in_float, resolve, torch_symbol, widened, write

aten = torch.ops.aten

_SOFTSHRINK_ROUNDS_ITS_BOUND = torch.__version__ >= "2.14"  # to a 16-bit input's dtype
_SELU_ALPHA = 1.6732632423543772848170429916717
_SELU_SCALE = 1.0507009873554804934193349852946
_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def activation(*names: str) -> Callable[[Callable[..., TensorProxy]], Symbol]:
    """An operator whose function in `torch.nn.functional` also takes `inplace`, as its last parameter."""

    def declare(formula: Callable[..., TensorProxy]) -> Symbol:
        name = formula.__name__
        symbol = torch_symbol(f"F.{name}", *names)(formula)
        position = resolve(f"torch.nn.functional.{name}").__code__.co_varnames.index("inplace")

        def call(*args: Any, inplace: bool = False, **kwargs: Any) -> TensorProxy:
            result = symbol(*args[:position], **kwargs)
            return write(result, args[0]) if inplace or any(args[position:]) else result

        adapt(call, f"F.{name}")
        return symbol

    return declare


def _sigmoid(x: TensorProxy) -> TensorProxy:
    return clang.reciprocal(1 + (-x).exp())


def _beside_bounds(x: TensorProxy) -> TensorProxy:
    """The operand as eager compares it with an activation's bounds: on the CPU, in at least float32."""
    return widened(x) if x.device.type == "cpu" else x


def _clamp(x: TensorProxy, low: Any, high: Any) -> TensorProxy:
    return clang.minimum(clang.maximum(x, low), high)


@torch_symbol("sigmoid", "F.sigmoid", "special.expit")
@in_float
def sigmoid(input: TensorProxy) -> TensorProxy:
    return _sigmoid(input)


@composite(aten.sigmoid_backward.default)
@in_float
def sigmoid_backward(grad: TensorProxy, output: TensorProxy) -> TensorProxy:
    """The gradient of `sigmoid`, from its result."""
    return grad * (1 - output) * output


@composite(aten.tanh_backward.default)
def tanh_backward(grad: TensorProxy, output: TensorProxy) -> TensorProxy:
    """The gradient of `tanh`, from its result."""
    y = widened(output)
    return clang.convert(widened(grad) * clang.conj(1 - y * y), grad.dtype)


@activation("relu")
def relu(input: TensorProxy) -> TensorProxy:
    return clang.maximum(input, 0)


@activation("torch.threshold")
def threshold(input: TensorProxy, threshold: float, value: float) -> TensorProxy:
    return clang.where(_beside_bounds(input) <= threshold, clang.as_dtype(value, input.dtype), input)


@composite(aten.threshold_backward.default)
def threshold_backward(grad: TensorProxy, input: TensorProxy, threshold: float) -> TensorProxy:
    """The gradient of `threshold`, and so of `relu`."""
    return clang.where(_beside_bounds(input) <= threshold, 0, grad)


@activation()
def hardtanh(input: TensorProxy, min_val: float = -1.0, max_val: float = 1.0) -> TensorProxy:
    return _clamp(input, clang.as_dtype(min_val, input.dtype), clang.as_dtype(max_val, input.dtype))


@composite(aten.hardtanh_backward.default)
def hardtanh_backward(grad: TensorProxy, input: TensorProxy, min_val: float, max_val: float) -> TensorProxy:
    """The gradient of `hardtanh`."""
    x = _beside_bounds(input)
    return clang.where((x <= min_val) | (x >= max_val), 0, grad)


@activation()
def relu6(input: TensorProxy) -> TensorProxy:
    return hardtanh(input, 0, 6)


@activation()
@in_float
def leaky_relu(input: TensorProxy, negative_slope: float = 0.01) -> TensorProxy:
    return clang.where(input > 0, input, input * negative_slope)


@composite(lambda grad, input, slope: aten.leaky_relu_backward(grad, input, slope, False))
@in_float
def leaky_relu_backward(grad: TensorProxy, input: TensorProxy, negative_slope: float) -> TensorProxy:
    """The gradient of `leaky_relu`."""
    return clang.where(input > 0, grad, grad * negative_slope)


@torch_symbol("F.prelu", "prelu")
def prelu(input: TensorProxy, weight: TensorProxy) -> TensorProxy:
    per_channel = (weight.numel(), *[1] * (input.ndim - 2)) if input.ndim > 1 else ()
    return clang.where(input > 0, input, input * clang.reshape(weight, per_channel))


@composite(aten.elu.default)
@in_float
def scaled_elu(input: TensorProxy, alpha: float, scale: float, input_scale: float) -> TensorProxy:
    """The formula that `elu`, `selu` and `celu` share."""
    return clang.where(input > 0, input * scale, (input * input_scale).expm1() * (alpha * scale))


@composite(lambda grad, input, *constants: aten.elu_backward(grad, *constants, False, input))
@in_float
def elu_backward(grad: TensorProxy, input: TensorProxy, alpha: float, scale: float, input_scale: float) -> TensorProxy:
    """The gradient of `scaled_elu`."""
    slope = (clang.minimum(input, 0) * input_scale).exp() * (input_scale * alpha * scale)
    return grad * clang.where(input <= 0, slope, scale)


@activation()
def elu(input: TensorProxy, alpha: float = 1.0) -> TensorProxy:
    return scaled_elu(input, alpha, 1.0, 1.0)


@activation("torch.celu")
def celu(input: TensorProxy, alpha: float = 1.0) -> TensorProxy:
    return scaled_elu(input, alpha, 1.0, 1 / alpha)


@activation("torch.selu")
def selu(input: TensorProxy) -> TensorProxy:
    return scaled_elu(input, _SELU_ALPHA, _SELU_SCALE, 1.0)


@torch_symbol("F.gelu")
@in_float
def gelu(input: TensorProxy, approximate: str = "none") -> TensorProxy:
    x = input
    if approximate == "tanh":
        return 0.5 * x * (1 + (_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x))).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


@composite(aten.gelu_backward.default)
@in_float
def gelu_backward(grad: TensorProxy, x: TensorProxy, *, approximate: str = "none") -> TensorProxy:
    """The gradient of `gelu`."""
    if approximate == "tanh":
        square = x * x
        tanh = (_GELU_SCALE * (x + _GELU_CUBIC * (square * x))).tanh()
        inner_slope = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * square)
        return grad * (0.5 * (1 + tanh) + 0.5 * x * (1 - tanh * tanh) * inner_slope)
    density = (-0.5 * x * x).exp() * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + (x * math.sqrt(0.5)).erf()) + x * density)


@activation()
@in_float
def silu(input: TensorProxy) -> TensorProxy:
    return input / (1 + (-input).exp())


def _silu_backward(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    if not torch.is_grad_enabled():
        return aten.silu_backward(grad, x)
    gate = x.sigmoid()  # that kernel has no derivative
    return grad * gate * (1 + x * (1 - gate))


@composite(_silu_backward)
def silu_backward(grad: TensorProxy, input: TensorProxy) -> TensorProxy:
    """The gradient of `silu`."""
    x = widened(input)
    gate = sigmoid(x)
    return clang.convert(widened(grad) * gate * (1 + x * (1 - gate)), grad.dtype)


@torch_symbol("F.softplus")
@in_float
def softplus(input: TensorProxy, beta: float = 1.0, threshold: float = 20.0) -> TensorProxy:
    scaled = input * beta
    return clang.where(scaled > threshold, input, scaled.exp().log1p() / beta)


@composite(aten.softplus_backward.default)
@in_float
def softplus_backward(grad: TensorProxy, input: TensorProxy, beta: float, threshold: float) -> TensorProxy:
    """The gradient of `softplus`."""
    scaled = input * beta
    return clang.where(scaled > threshold, grad, grad * sigmoid(scaled))


@activation()
@in_float
def mish(input: TensorProxy) -> TensorProxy:
    return input * softplus(input).tanh()


@torch_symbol("F.logsigmoid")
@in_float
def logsigmoid(input: TensorProxy) -> TensorProxy:
    return clang.minimum(input, 0) - (-input.abs()).exp().log1p()


@activation()
@in_float
def hardsigmoid(input: TensorProxy) -> TensorProxy:
    return hardtanh(input + 3, 0, 6) / 6


@activation()
@in_float
def hardswish(input: TensorProxy) -> TensorProxy:
    return input * hardtanh(input + 3, 0, 6) / 6


@torch_symbol("F.hardshrink", "hardshrink")
def hardshrink(input: TensorProxy, lambd: float = 0.5) -> TensorProxy:
    return clang.where(input.abs() <= lambd, 0, input)


@torch_symbol("F.softshrink")
def softshrink(input: TensorProxy, lambd: float = 0.5) -> TensorProxy:
    x = _beside_bounds(input)
    bound: Any = lambd
    if _SOFTSHRINK_ROUNDS_ITS_BOUND and x.dtype != input.dtype:
        bound = widened(clang.full_like(input, lambd))
    return clang.convert(clang.where(x > bound, x - bound, clang.where(x < -bound, x + bound, x * 0)), input.dtype)


@torch_symbol("F.softsign")
@in_float
def softsign(input: TensorProxy) -> TensorProxy:
    return input / (input.abs() + 1)


@torch_symbol("F.tanhshrink")
def tanhshrink(input: TensorProxy) -> TensorProxy:
    return input - input.tanh()


@torch_symbol("F.glu")
@in_float
def glu(input: TensorProxy, dim: int = -1) -> TensorProxy:
    half = input.shape[dim] // 2
    part = functools.partial(clang.slice_in_dim, input, dim=dim)
    return part(None, half) * sigmoid(part(half, None))


@torch_symbol("logit", "special.logit")
@in_float
def logit(input: TensorProxy, eps: float | None = None) -> TensorProxy:
    x = input if eps is None else clang.where(input < eps, eps, clang.where(input > 1 - eps, 1 - eps, input))
    return (x / (1 - x)).log()
