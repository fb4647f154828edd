"""Loss functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunder_core import Symbol, TensorProxy
from thunder_prims import clang, prims
from thunder_torch_ops.definition import MaybeTensor, composite, in_float, opaque_if, torch_symbol, widened
from thunder_torch_ops.ops.activations import logsigmoid, softplus
from thunder_torch_ops.ops.binary import clamp, xlogy
from thunder_torch_ops.ops.softmaxes import log_softmax, row_maximum

__all__ = ["class_axis", "target_weights"]


def reduced(losses: TensorProxy, reduction: str, *deprecated: Any) -> TensorProxy:
    """Apply a loss's `reduction`. The call is left to PyTorch if one of the `deprecated` arguments is given."""
    opaque_if(any(flag is not None for flag in deprecated), "size_average, reduce or weight")
    return {"none": lambda x: x, "sum": clang.sum, "mean": clang.mean}[reduction](losses)


def class_axis(input: TensorProxy) -> int:
    """The axis of a loss's input that runs over the classes."""
    return int(input.ndim > 1)


def target_weights(
    input: TensorProxy, target: TensorProxy, weight: MaybeTensor, ignore_index: int
) -> tuple[TensorProxy, ...]:
    """Each target as a safe index, whether it counts, and its weight. All keep the class axis, with size 1."""
    opaque_if(clang.is_empty(input) or target.dtype is not torch.int64, "an empty input, or targets that are not int64")
    opaque_if(target.ndim != input.ndim - 1, "a target with the input's rank")
    axis = class_axis(input)
    opaque_if(target.shape != input.shape[:axis] + input.shape[axis + 1 :], "a target of another shape")
    target = clang.unsqueeze(target, axis)
    counts = target != ignore_index
    index = clang.where(counts, target, 0)
    ones = clang.convert(counts, widened(input).dtype)
    return index, counts, ones if weight is None else ones * widened(prims.take(weight, index, 0))


def _weighted_reduction(losses: TensorProxy, weights: TensorProxy, reduction: str, axis: int) -> TensorProxy:
    if reduction == "none":
        return clang.squeeze(losses, axis)
    return losses.sum() / prims.detach(weights.sum()) if reduction == "mean" else reduced(losses, reduction)


@torch_symbol("F.nll_loss")
def nll_loss(
    input: TensorProxy, target: TensorProxy, weight: MaybeTensor = None, size_average: Any = None,
    ignore_index: int = -100, reduce: Any = None, reduction: str = "mean",
) -> TensorProxy:  # fmt: skip
    opaque_if(size_average is not None or reduce is not None, "size_average or reduce")
    index, counts, weights = target_weights(input, target, weight, ignore_index)
    picked = widened(prims.take_along_axis(input, index, class_axis(input)))
    losses = clang.where(counts, -picked * weights, 0)
    return clang.convert(_weighted_reduction(losses, weights, reduction, class_axis(input)), input.dtype)


@composite()
def cross_entropy_with_statistics(
    input: TensorProxy, target: TensorProxy, weight: MaybeTensor, ignore_index: int, reduction: str
) -> tuple[TensorProxy, ...]:
    """The loss, and each row's maximum and log-sum, from which a fused backward rebuilds the softmax."""
    x = widened(input)
    axis = class_axis(input)
    index, counts, weights = target_weights(input, target, weight, ignore_index)
    largest = row_maximum(x, axis)
    log_total = (x - largest).exp().sum(axis, True).log()
    picked = widened(prims.take_along_axis(input, index, axis))
    losses = clang.where(counts, (log_total - (picked - largest)) * weights, 0)
    return clang.convert(_weighted_reduction(losses, weights, reduction, axis), input.dtype), largest, log_total


@torch_symbol("F.cross_entropy")
def cross_entropy(
    input: TensorProxy, target: TensorProxy, weight: MaybeTensor = None, size_average: Any = None,
    ignore_index: int = -100, reduce: Any = None, reduction: str = "mean", label_smoothing: float = 0.0,
) -> TensorProxy:  # fmt: skip
    opaque_if(
        size_average is not None or reduce is not None or clang.is_empty(input), "size_average, reduce, or no data"
    )
    if not target.dtype.is_floating_point and not label_smoothing:
        return cross_entropy_with_statistics.meta(input, target, weight, ignore_index, reduction)[0]
    axis = class_axis(input)
    classes = input.shape[axis]
    log_odds = log_softmax(widened(input), axis)
    weighted = log_odds if weight is None else log_odds * clang.reshape(weight, (classes, *[1] * (input.ndim - 2)))
    if target.dtype.is_floating_point:
        smoothed = widened(target)
        if label_smoothing:
            smoothed = smoothed * (1 - label_smoothing) + label_smoothing / classes
        return clang.convert(reduced(-(weighted * smoothed).sum(axis), reduction), input.dtype)
    index, counts, weights = target_weights(input, target, weight, ignore_index)
    hard = -prims.take_along_axis(log_odds, index, axis) * weights
    losses = hard * (1 - label_smoothing) - weighted.sum(axis, True) * (label_smoothing / classes)
    return clang.convert(_weighted_reduction(clang.where(counts, losses, 0), weights, reduction, axis), input.dtype)


def _of_the_error(name: str, formula: Callable[[TensorProxy], TensorProxy]) -> Symbol:
    @in_float
    def loss(
        input: TensorProxy, target: TensorProxy, size_average: Any = None, reduce: Any = None, reduction: str = "mean",
        weight: MaybeTensor = None,
    ) -> TensorProxy:  # fmt: skip
        return reduced(formula(input - target), reduction, size_average, reduce, weight)

    loss.__name__ = name
    return torch_symbol(f"F.{name}")(loss)


mse_loss = _of_the_error("mse_loss", lambda error: error * error)
l1_loss = _of_the_error("l1_loss", clang.abs)


def _huber(error: TensorProxy, delta: float) -> TensorProxy:
    return clang.where(error.abs() < delta, 0.5 * error * error, delta * (error.abs() - 0.5 * delta))


@torch_symbol("F.huber_loss")
@in_float
def huber_loss(
    input: TensorProxy, target: TensorProxy, reduction: str = "mean", delta: float = 1.0, weight: MaybeTensor = None
) -> TensorProxy:
    return reduced(_huber(input - target, delta), reduction, weight)


@torch_symbol("F.smooth_l1_loss")
@in_float
def smooth_l1_loss(
    input: TensorProxy, target: TensorProxy, size_average: Any = None, reduce: Any = None, reduction: str = "mean",
    beta: float = 1.0,
) -> TensorProxy:  # fmt: skip
    error = input - target
    return reduced(_huber(error, beta) / beta if beta else error.abs(), reduction, size_average, reduce)


@torch_symbol("F.binary_cross_entropy")
@in_float
def binary_cross_entropy(
    input: TensorProxy, target: TensorProxy, weight: MaybeTensor = None, size_average: Any = None, reduce: Any = None,
    reduction: str = "mean",
) -> TensorProxy:  # fmt: skip
    losses = probability_loss(input, target)
    return reduced(losses if weight is None else losses * weight, reduction, size_average, reduce)


@composite(lambda input, target: torch.nn.functional.binary_cross_entropy(input, target, reduction="none"))
def probability_loss(input: TensorProxy, target: TensorProxy) -> TensorProxy:
    """Binary cross-entropy for each element, with the logarithms clamped as in eager."""
    # Eager raises for a value outside [0, 1]. So does a look-up that such a value sends out of range.
    valid = (input >= 0) & (input <= 1) & (target >= 0) & (target <= 1)
    zero = prims.take(clang.full((1,), 0.0, device=input.device, dtype=input.dtype), clang.where(valid, 0, 1), 0)
    return (target - 1) * clang.maximum((-input).log1p(), -100) - target * clang.maximum(input.log(), -100) + zero


@torch_symbol("F.binary_cross_entropy_with_logits")
@in_float
def binary_cross_entropy_with_logits(
    input: TensorProxy, target: TensorProxy, weight: MaybeTensor = None, size_average: Any = None, reduce: Any = None,
    reduction: str = "mean", pos_weight: MaybeTensor = None,
) -> TensorProxy:  # fmt: skip
    log_odds = logsigmoid(input) if pos_weight is None else logsigmoid(input) * ((pos_weight - 1) * target + 1)
    losses = (1 - target) * input - log_odds
    return reduced(losses if weight is None else losses * weight, reduction, size_average, reduce)


@torch_symbol("F.kl_div")
@in_float
def kl_div(
    input: TensorProxy, target: TensorProxy, size_average: Any = None, reduce: Any = None, reduction: str = "mean",
    log_target: bool = False,
) -> TensorProxy:  # fmt: skip
    losses = target.exp() * (target - input) if log_target else xlogy(target, target) - target * input
    if reduction == "batchmean":
        return reduced(losses, "sum", size_average, reduce) / (input.shape[0] if input.ndim else 1)
    return reduced(losses, reduction, size_average, reduce)


@torch_symbol("F.soft_margin_loss")
@in_float
def soft_margin_loss(
    input: TensorProxy, target: TensorProxy, size_average: Any = None, reduce: Any = None, reduction: str = "mean"
) -> TensorProxy:
    return reduced(softplus(-input * target), reduction, size_average, reduce)


@torch_symbol("F.margin_ranking_loss")
def margin_ranking_loss(
    input1: TensorProxy, input2: TensorProxy, target: TensorProxy, margin: float = 0, size_average: Any = None,
    reduce: Any = None, reduction: str = "mean",
) -> TensorProxy:  # fmt: skip
    return reduced(clamp(-target * (input1 - input2) + margin, 0), reduction, size_average, reduce)
