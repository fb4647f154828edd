"""Rules for layers and losses. Each saves row statistics rather than intermediates, and is one kernel unfused."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from thunder_autodiff.rulebook import UseDecomposition, UsePyTorch
from thunder_autodiff.rules.definition import derivative, grad_rule, last_line_fuses, needs_grad
from thunder_autodiff.tape import replay_from
from thunder_core import TensorProxy, current_builder, get_grad, put_grad
from thunder_prims import clang, prims
from thunder_torch_ops import ops
from thunder_torch_ops.definition import widened
from thunder_torch_ops.ops.losses import class_axis, target_weights
from thunder_torch_ops.ops.norms import (
    group_norm_backward,
    group_norm_with_statistics,
    rms_norm_backward,
    rms_norm_with_statistics,
)

T = TensorProxy


def _put_all(values: Sequence[Any], grads: Sequence[Any]) -> None:
    for value, grad in zip(values, grads):
        put_grad(value, grad)


@derivative(ops.softmax)
def softmax(grad: T, out: T, input: T, dim: int, dtype: Any = None) -> None:
    put_grad(input, ops.softmax_backward(grad, out, dim))


@derivative(ops.log_softmax)
def log_softmax(grad: T, out: T, input: T, dim: int, dtype: Any = None) -> None:
    put_grad(input, ops.log_softmax_backward(grad, out, dim))


@derivative(ops.logsumexp)
def logsumexp(grad: T, out: T, input: T, dim: Any, keepdim: bool = False) -> None:
    dims = clang.reduced_dims(input, dim)
    grad, out = (t if keepdim else clang.unsqueeze(t, dims) for t in (grad, out))
    put_grad(input, grad * (input - out).exp())


@grad_rule(ops.layer_norm)
def layer_norm(
    input: T, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enable: bool = True
) -> T:
    # PyTorch's statistics are in a half type on the CPU and in float32 on a GPU, so both get float32.
    x, scale, shift = map(widened, (input, weight, bias))
    result, mean, rstd = ops.layer_norm_with_statistics(x, normalized_shape, scale, shift, eps)
    out = clang.convert(result, input.dtype)
    wanted = [needs_grad(value) for value in (input, weight, bias)]
    grads = ops.layer_norm_backward(widened(get_grad(out)), x, normalized_shape, mean, rstd, scale, shift, wanted)
    _put_all((input, weight, bias), grads)
    return out


@grad_rule(ops.rms_norm)
def rms_norm(input: T, normalized_shape: Any, weight: Any = None, eps: Any = None) -> T:
    """On a GPU eager has one kernel for it, which saves only the input and the rows' statistics."""
    if input.device.type != "cuda" or (weight is not None and weight.dtype != input.dtype):
        raise UseDecomposition
    out, rstd = rms_norm_with_statistics(input, normalized_shape, weight, eps)
    _put_all((input, weight), rms_norm_backward(get_grad(out), input, normalized_shape, rstd, weight))
    return out


@grad_rule(ops.group_norm)
def group_norm(
    input: T, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enabled: bool = True
) -> T:
    out, mean, rstd = group_norm_with_statistics(input, num_groups, weight, bias, eps)
    _put_all((input, weight, bias), group_norm_backward(get_grad(out), input, mean, rstd, weight))
    return out


@grad_rule(ops.instance_norm)
def instance_norm(
    input: T, running_mean: Any = None, running_var: Any = None, weight: Any = None, bias: Any = None,
    use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> T:  # fmt: skip
    if running_mean is not None or not use_input_stats:
        raise UseDecomposition
    scale = None if weight is None else clang.clone(weight)  # eager saves a copy of it for each sample
    out, mean, rstd = group_norm_with_statistics(input, input.shape[1], scale, bias, eps, overflow=0)
    _put_all((input, weight, bias), group_norm_backward(get_grad(out), input, mean, rstd, scale))
    return out


@derivative(ops.batch_norm_with_statistics)
def batch_norm(grads: Any, out: Any, input: T, weight: Any, bias: Any, eps: float) -> None:
    grad, for_mean, for_rstd, _ = grads
    _, mean, rstd, _ = out
    if grad is not None:
        wanted = [needs_grad(value) for value in (input, weight, bias)]
        _put_all((input, weight, bias), ops.batch_norm_backward(grad, input, weight, mean, rstd, wanted))
    # The statistics have gradients only in a second derivative.
    shape = (input.shape[1], *[1] * (input.ndim - 2))
    count = input.numel() // input.shape[1]
    if for_mean is not None:
        put_grad(input, clang.expand(clang.reshape(for_mean / count, shape), input.shape))
    if for_rstd is not None:
        put_grad(input, clang.reshape(-for_rstd * rstd**3 / count, shape) * (input - clang.reshape(mean, shape)))


@grad_rule(ops.cross_entropy)
def cross_entropy(
    input: T, target: T, weight: Any = None, size_average: Any = None, ignore_index: int = -100, reduce: Any = None,
    reduction: str = "mean", label_smoothing: float = 0.0,
) -> T:  # fmt: skip
    if target.dtype.is_floating_point or label_smoothing:
        raise UseDecomposition
    axis = class_axis(input)
    from_shifted = functools.partial(_from_shifted_logits, input, target, weight, ignore_index, reduction)
    loss, largest, log_total = ops.cross_entropy_with_statistics(input, target, weight, ignore_index, reduction)
    if not last_line_fuses():
        current_builder().lines.pop()
        log_odds = ops.log_softmax(input, axis)
        loss = ops.nll_loss(log_odds, target, weight, None, ignore_index, None, reduction)
        replay_from(log_odds, from_shifted)
        for_log_odds = _picked(input, *_row_scales(get_grad(loss), input, target, weight, ignore_index, reduction))
        put_grad(input, ops.log_softmax_backward(for_log_odds, log_odds, axis))
        return loss
    shifted = widened(input) - largest  # saved in place of the input, where the caller may overwrite that
    replay_from(shifted, from_shifted)
    index, scales = _row_scales(get_grad(loss), input, target, weight, ignore_index, reduction)
    is_target = clang.convert(clang.positions(input, axis) == index, shifted.dtype)
    put_grad(input, ((shifted - log_total).exp() - is_target) * scales)
    return loss


def _from_shifted_logits(input: T, target: T, weight: Any, ignore_index: int, reduction: str, shifted: T) -> T:
    """The loss, with the history of `input`. Shifting a row changes neither the loss nor its derivatives."""
    logits = prims.with_history(clang.convert(shifted, input.dtype), input)
    loss: T = ops.cross_entropy(logits, target, weight, None, ignore_index, None, reduction)
    return loss


def _row_scales(grad: T, input: T, target: T, weight: Any, ignore_index: int, reduction: str) -> tuple[T, T]:
    """Each row's class, and the gradient of the loss for that row's term."""
    index, counts, weights = target_weights(input, target, weight, ignore_index)
    grad = clang.unsqueeze(widened(grad), class_axis(input)) if reduction == "none" else widened(grad)
    return index, clang.where(counts, weights * (grad / weights.sum() if reduction == "mean" else grad), 0)


def _picked(input: T, index: T, scales: T) -> T:
    return prims.scatter(clang.zeros_like(input), class_axis(input), index, clang.convert(-scales, input.dtype))


@derivative(ops.probability_loss)
def probability_loss(grad: T, out: T, input: T, target: T) -> None:
    put_grad(input, grad * (input - target) / ((1 - input) * input).clamp(min=1e-12))
    if needs_grad(target):
        put_grad(target, -grad * input.logit())


@derivative(ops.convolution)
def convolution(grad: T, out: T, input: T, weight: T, bias: Any, *options: Any) -> None:
    wanted = [needs_grad(value) for value in (input, weight, bias)]
    bias_sizes = None if bias is None else bias.shape
    _put_all((input, weight, bias), ops.convolution_backward(grad, input, weight, bias_sizes, *options, wanted))


@grad_rule(ops.scaled_dot_product_attention)
def attention(*args: Any, **kwargs: Any) -> None:
    """Leave attention to PyTorch, since the decomposition would save the scores. An executor may have its own rule."""
    raise UsePyTorch
