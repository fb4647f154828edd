"""Softmax and its relatives."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import TensorProxy
from thunder_prims import clang, prims
from thunder_torch_ops.definition import adapt, composite, in_float, opaque_if, torch_symbol, widened


def row_maximum(x: TensorProxy, dim: Any) -> TensorProxy:
    """What to subtract so that `exp` cannot overflow. It cancels, so it needs no gradient."""
    return prims.detach(x.amax(dim, True))


@torch_symbol("softmax", "special.softmax")
def softmax(input: TensorProxy, dim: int, dtype: torch.dtype | None = None) -> TensorProxy:
    input = clang.convert(input, dtype or input.dtype)
    if clang.is_empty(input):  # amax refuses an empty axis
        return clang.clone(input)
    x = widened(input)
    weights = (x - row_maximum(x, dim)).exp()
    return clang.convert(weights * weights.sum(dim, True).reciprocal(), input.dtype)


@composite(lambda grad, output, dim: torch.ops.aten._softmax_backward_data(grad, output, dim, output.dtype))
@in_float
def softmax_backward(grad: TensorProxy, output: TensorProxy, dim: int) -> TensorProxy:
    """The gradient of `softmax`, from its result."""
    return output * (grad - (grad * output).sum(dim, True))


@torch_symbol("log_softmax", "special.log_softmax")
def log_softmax(input: TensorProxy, dim: int, dtype: torch.dtype | None = None) -> TensorProxy:
    input = clang.convert(input, dtype or input.dtype)
    if clang.is_empty(input):
        return clang.clone(input)
    x = widened(input)
    shifted = x - row_maximum(x, dim)
    return clang.convert(shifted - shifted.exp().sum(dim, True).log(), input.dtype)


@composite(lambda grad, output, dim: torch.ops.aten._log_softmax_backward_data(grad, output, dim, output.dtype))
@in_float
def log_softmax_backward(grad: TensorProxy, output: TensorProxy, dim: int) -> TensorProxy:
    """The gradient of `log_softmax`, from its result."""
    return grad - output.exp() * grad.sum(dim, True)


@torch_symbol("F.softmin")
def softmin(input: TensorProxy, dim: int, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> TensorProxy:
    return softmax(-input, int(dim), dtype)


def _functional(symbol: Callable[..., TensorProxy]) -> Callable[..., TensorProxy]:
    def call(input: TensorProxy, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> TensorProxy:
        opaque_if(dim is None, "an implicit axis")
        return symbol(input, dim) if dtype is None else symbol(input, dim, dtype=dtype)

    return call


adapt(_functional(softmax), "F.softmax")
adapt(_functional(log_softmax), "F.log_softmax")


@torch_symbol("logsumexp", "special.logsumexp")
@in_float
def logsumexp(input: TensorProxy, dim: Any, keepdim: bool = False) -> TensorProxy:
    if clang.is_empty(input):
        return input.exp().sum(dim, keepdim).log()
    largest = row_maximum(input, dim)
    shift = clang.where(largest.abs() == math.inf, 0, largest)  # inf - inf would be NaN
    total = (input - shift).exp().sum(dim, keepdim)
    return total.log() + clang.reshape(shift, total.shape)
