"""Normalization layers. Each has a form that also returns its statistics, and a backward that takes them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from thunder_core import TensorProxy
from thunder_core.ir.sizes import Int
from thunder_prims import clang, prims
from thunder_torch_ops.definition import (
    MaybeTensor,
    composite,
    in_float,
    opaque_if,
    real_only,
    torch_symbol,
    widened,
    write,
)
from thunder_torch_ops.ops.reductions import vector_norm

__all__ = ["group_norm_backward", "group_norm_with_statistics", "rms_norm_backward", "rms_norm_with_statistics"]

aten = torch.ops.aten


def _affine(x: TensorProxy, weight: MaybeTensor, bias: MaybeTensor, shape: Sequence[Int] | None = None) -> TensorProxy:
    weight, bias = (t if t is None or shape is None else clang.reshape(t, shape) for t in (weight, bias))
    x = x if weight is None else x * widened(weight)
    return x if bias is None else x + widened(bias)


def _standardized(
    x: TensorProxy, dims: Sequence[int], eps: float, overflow: float = math.nan
) -> tuple[TensorProxy, ...]:
    """The normalized values, the mean, the reciprocal deviation and the variance.

    Where the variance overflows the reciprocal is `overflow`, which in eager is 0 only for the norms of each channel.
    """
    real_only(x)
    opaque_if(clang.is_empty(x), "an empty tensor")
    variance, mean = clang.var_mean(x, dims, True, 0)
    rstd = (variance + eps).rsqrt()
    rstd = clang.where(variance == math.inf, overflow, rstd) if overflow else rstd
    return (widened(x) - mean) * rstd, mean, rstd, variance


def _standardized_backward(grad: TensorProxy, normalized: TensorProxy, rstd: TensorProxy, dims: Any) -> TensorProxy:
    return (grad - grad.mean(dims, True) - normalized * (grad * normalized).mean(dims, True)) * rstd


def _those_wanted(grads: Sequence[TensorProxy], wanted: Sequence[bool]) -> tuple[MaybeTensor, ...]:
    return tuple(grad if is_wanted else None for grad, is_wanted in zip(grads, wanted))


def _last_axes(input: TensorProxy, shape: Sequence[Int]) -> tuple[int, ...]:
    opaque_if(tuple(shape) != input.shape[input.ndim - len(shape) :], "another shape")
    return tuple(range(input.ndim - len(shape), input.ndim))


def _per_channel(input: TensorProxy) -> tuple[Int, ...]:
    return (input.shape[1], *[1] * (input.ndim - 2))


@composite(torch.native_layer_norm)
def layer_norm_with_statistics(
    input: TensorProxy, shape: Sequence[Int], weight: MaybeTensor, bias: MaybeTensor, eps: float
) -> tuple[TensorProxy, ...]:
    """The result of a layer norm, and each row's mean and reciprocal deviation."""
    normalized, mean, rstd, _ = _standardized(input, _last_axes(input, shape), eps)
    return clang.contiguous(_affine(normalized, weight, bias).convert(input.dtype)), mean, rstd


@composite(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    grad: TensorProxy, input: TensorProxy, shape: Sequence[Int], mean: TensorProxy, rstd: TensorProxy,
    weight: MaybeTensor, bias: MaybeTensor, wanted: Sequence[bool],
) -> tuple[MaybeTensor, ...]:  # fmt: skip
    """The `wanted` gradients of a layer norm's input, weight and bias."""
    normalized = (input - mean) * rstd
    for_input = _standardized_backward(_affine(grad, weight, None), normalized, rstd, _last_axes(input, shape))
    for_bias = clang.clone(grad) if grad.ndim == len(shape) else clang.sum_to(grad, shape)
    return _those_wanted((clang.contiguous(for_input), clang.sum_to(grad * normalized, shape), for_bias), wanted)


@torch_symbol("F.layer_norm", "torch.layer_norm")
def layer_norm(
    input: TensorProxy, normalized_shape: Sequence[Int], weight: MaybeTensor = None, bias: MaybeTensor = None,
    eps: float = 1e-5, cudnn_enable: bool = True,
) -> TensorProxy:  # fmt: skip
    return layer_norm_with_statistics.meta(input, normalized_shape, weight, bias, eps)[0]


@torch_symbol("F.rms_norm", "torch.rms_norm")
def rms_norm(
    input: TensorProxy, normalized_shape: Sequence[Int], weight: MaybeTensor = None, eps: Any = None
) -> TensorProxy:
    return rms_norm_with_statistics(input, normalized_shape, weight, eps)[0]


def rms_norm_backward(
    grad: TensorProxy, input: TensorProxy, normalized_shape: Sequence[Int], rstd: TensorProxy, weight: MaybeTensor
) -> tuple[TensorProxy, ...]:
    """The gradients of the input and the weight. The latter is not yet summed over the rows."""
    normalized = widened(input) * rstd
    scaled = _affine(widened(grad), weight, None)
    along = (scaled * normalized).mean(_last_axes(input, normalized_shape), True)
    return (scaled - normalized * along) * rstd, widened(grad) * normalized


def rms_norm_with_statistics(
    input: TensorProxy, normalized_shape: Sequence[Int], weight: MaybeTensor, eps: Any
) -> tuple[TensorProxy, ...]:
    """The result, and the reciprocal of each row's root mean square."""
    real_only(input)
    x = widened(input)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    rstd = ((x * x).mean(_last_axes(input, normalized_shape), True) + eps).rsqrt()
    return clang.convert(_affine(x * rstd, weight, None), input.dtype), rstd


@torch_symbol("F.group_norm", "torch.group_norm")
def group_norm(
    input: TensorProxy, num_groups: int, weight: MaybeTensor = None, bias: MaybeTensor = None, eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> TensorProxy:  # fmt: skip
    return group_norm_with_statistics(input, num_groups, weight, bias, eps)[0]


def _grouped(input: TensorProxy, count: Int) -> tuple[TensorProxy, tuple[Int, ...]]:
    """The input with its channels split into groups, and the shape that a weight needs to broadcast against that."""
    batch, channels, *spatial = input.shape
    groups = clang.reshape(input, (batch, count, channels // count, *spatial))
    return groups, (*groups.shape[1:3], *[1] * len(spatial))


def group_norm_backward(
    grad: TensorProxy, input: TensorProxy, mean: TensorProxy, rstd: TensorProxy, weight: MaybeTensor
) -> tuple[TensorProxy, ...]:
    """The gradients of the input, the weight and the bias."""
    groups, shape = _grouped(input, mean.shape[1])
    grad = clang.reshape(widened(grad), groups.shape)
    normalized = (widened(groups) - mean) * rstd
    axes = tuple(range(2, groups.ndim))
    for_input = _standardized_backward(_affine(grad, weight, None, shape), normalized, rstd, axes)
    for_affine = (clang.reshape(clang.sum_to(each, shape), input.shape[1:2]) for each in (grad * normalized, grad))
    return clang.reshape(for_input, input.shape), *for_affine


def group_norm_with_statistics(
    input: TensorProxy, count: Int, weight: MaybeTensor, bias: MaybeTensor, eps: float, overflow: float = math.nan
) -> tuple[TensorProxy, ...]:
    """The result, and each group's mean and reciprocal deviation."""
    groups, shape = _grouped(input, count)
    normalized, mean, rstd, _ = _standardized(groups, tuple(range(2, groups.ndim)), eps, overflow)
    result = _affine(normalized, weight, bias, shape)
    return clang.reshape(clang.convert(result, input.dtype), input.shape), mean, rstd


def _batch_axes(input: TensorProxy) -> tuple[int, ...]:
    return (0, *range(2, input.ndim))


def _batch_norm_with_statistics(input: torch.Tensor, weight: Any, bias: Any, eps: float) -> tuple[torch.Tensor, ...]:
    # With a momentum of 1 the running statistics become those of the batch.
    mean, variance = input.new_zeros(2, input.shape[1]).unbind()
    return *torch.native_batch_norm(input, weight, bias, mean, variance, True, 1.0, eps), variance


@composite(_batch_norm_with_statistics)
def batch_norm_with_statistics(
    input: TensorProxy, weight: MaybeTensor, bias: MaybeTensor, eps: float
) -> tuple[TensorProxy, ...]:
    """The result, the mean, the reciprocal deviation and the unbiased variance."""
    dims = _batch_axes(input)
    normalized, mean, rstd, variance = _standardized(input, dims, eps, overflow=0)
    count = clang.reduced_count(input, dims)
    statistics = (clang.reshape(s, input.shape[1:2]) for s in (mean, rstd, variance * count / (count - 1)))
    return _affine(normalized, weight, bias, _per_channel(input)), *statistics


def _batch_norm_backward(grad: Any, input: Any, weight: Any, mean: Any, rstd: Any, wanted: Any) -> Any:
    return aten.native_batch_norm_backward(grad, input, weight, None, None, mean, rstd, True, 0.0, wanted)


@composite(_batch_norm_backward)
def batch_norm_backward(
    grad: TensorProxy,
    input: TensorProxy,
    weight: MaybeTensor,
    mean: TensorProxy,
    rstd: TensorProxy,
    wanted: Sequence[bool],
) -> tuple[MaybeTensor, ...]:
    """The `wanted` gradients of a batch norm's input, weight and bias, in training."""
    dims = _batch_axes(input)
    shape = _per_channel(input)
    normalized = (input - clang.reshape(mean, shape)) * clang.reshape(rstd, shape)
    for_weight = (grad * normalized).sum(dims)
    for_bias = grad.sum(dims)
    count = clang.reduced_count(input, dims)
    centred = grad - _affine(normalized, for_weight / count, for_bias / count, shape)
    for_input = _affine(centred, _affine(rstd, weight, None), None, shape)
    return _those_wanted((for_input, for_weight, for_bias), wanted)


@composite()
def update_running(running: TensorProxy, value: TensorProxy, momentum: float) -> None:
    """Move a running statistic toward a batch's, in place."""
    write(widened(running) * (1 - momentum) + prims.detach(value) * momentum, running)


@composite(
    lambda input, mean, variance, weight, bias, eps: torch.batch_norm(
        input, weight, bias, mean, variance, False, 0.0, eps, False
    )
)
def frozen_batch_norm(
    input: TensorProxy, mean: TensorProxy, variance: TensorProxy, weight: MaybeTensor, bias: MaybeTensor, eps: float
) -> TensorProxy:
    """A batch norm with given statistics, as in evaluation."""
    shape = _per_channel(input)
    scale = _affine((widened(variance) + eps).rsqrt(), weight, None)
    return clang.convert(_affine(widened(input) - clang.reshape(widened(mean), shape), scale, bias, shape), input.dtype)


@torch_symbol("F.batch_norm")
def batch_norm(
    input: TensorProxy, running_mean: MaybeTensor, running_var: MaybeTensor, weight: MaybeTensor = None,
    bias: MaybeTensor = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> TensorProxy:  # fmt: skip
    opaque_if(input.ndim < 2, "no axis of channels")
    if not training:
        return frozen_batch_norm(input, running_mean, running_var, weight, bias, eps)
    opaque_if(clang.reduced_count(input, _batch_axes(input)) <= 1, "one value for each channel")
    result, mean, _, variance = batch_norm_with_statistics(*map(widened, (input, weight, bias)), eps)
    if running_mean is not None:
        update_running(running_mean, mean, momentum)
        update_running(running_var, variance, momentum)
    return clang.convert(result, input.dtype)


@torch_symbol("F.instance_norm")
def instance_norm(
    input: TensorProxy, running_mean: MaybeTensor = None, running_var: MaybeTensor = None, weight: MaybeTensor = None,
    bias: MaybeTensor = None, use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> TensorProxy:  # fmt: skip
    if not use_input_stats:
        return frozen_batch_norm(input, running_mean, running_var, weight, bias, eps)
    count = math.prod(input.shape[2:])
    opaque_if(count <= 1, "one value for each channel")
    normalized, mean, _, variance = _standardized(input, tuple(range(2, input.ndim)), eps, overflow=0)
    if running_mean is not None:
        update_running(running_mean, mean.mean(_batch_axes(input)), momentum)
        update_running(running_var, variance.mean(_batch_axes(input)) * count / (count - 1), momentum)
        return instance_norm(input, None, None, weight, bias, eps=eps)  # whose grad rule saves what eager does
    return clang.convert(_affine(normalized, weight, bias, _per_channel(input)), input.dtype)


def _at_least(x: TensorProxy, bound: float) -> TensorProxy:
    return clang.where(x < bound, bound, x)


@torch_symbol("F.normalize")
def normalize(input: TensorProxy, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> TensorProxy:
    return input / _at_least(vector_norm(input, p, dim, True), eps)


@torch_symbol("F.cosine_similarity")
@in_float
def cosine_similarity(x1: TensorProxy, x2: TensorProxy, dim: int = 1, eps: float = 1e-8) -> TensorProxy:
    units = []
    for x in clang.broadcast(x1, x2):
        norm = vector_norm(x, 2, dim, True)
        units.append(x / prims.with_history(_at_least(norm, eps), norm))  # eager clamps without telling autograd
    return (units[0] * units[1]).sum(dim)


@torch_symbol("F.pairwise_distance")
def pairwise_distance(
    x1: TensorProxy, x2: TensorProxy, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> TensorProxy:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)
