"""What the operators do at run time. Each takes the strides that the trace expects of its results."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from thunder_core.ir import layout
from thunder_sdpa import private
from thunder_torch_ops.attention.layouts import aligned, heads_inside_positions, with_adjacent_features, with_strides

Strides = tuple[int, ...]


def flash_forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool,
    scale: float | None, strides: Strides,
) -> tuple[Tensor, Tensor, Any, Any]:  # fmt: skip
    """Run the flash kernel. Gives the result, the log-sum-exp and the random state."""
    if query.is_cpu:
        inputs = with_adjacent_features(query), with_adjacent_features(key), with_adjacent_features(value)
        mask = None if mask is None else with_adjacent_features(mask)
        out, logsumexp = private.cpu_flash(*inputs, 0.0, is_causal, attn_mask=mask, scale=scale)
        return with_strides(out, strides), logsumexp, None, None
    results = private.flash(aligned(query), aligned(key), aligned(value), dropout_p, is_causal, scale=scale)
    out, logsumexp, *_, seed, offset, _ = results
    return with_strides(out, strides), logsumexp, seed, offset


def flash_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, out: Tensor, logsumexp: Tensor,
    seed: Any, offset: Any, dropout_p: float, is_causal: bool, scale: float | None, strides: tuple[Strides, ...],
) -> tuple[Tensor, ...]:  # fmt: skip
    """Run the flash kernel's backward. Gives the gradients of the query, the key and the value."""
    if query.is_cpu:
        inputs = map(with_adjacent_features, (grad, query, key, value, out))
        mask = None if mask is None else with_adjacent_features(mask)
        grads = private.cpu_flash_backward(*inputs, logsumexp, 0.0, is_causal, attn_mask=mask, scale=scale)
    else:
        inputs = map(aligned, (grad, query, key, value, out))
        lengths = None, None, query.shape[2], key.shape[2]  # the first two are for ragged batches
        grads = private.flash_backward(*inputs, logsumexp, *lengths, dropout_p, is_causal, seed, offset, scale=scale)
    return tuple(map(with_strides, grads, strides))


def efficient_forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool,
    scale: float | None, strides: Strides, for_backward: bool,
) -> tuple[Tensor, Any, Any, Any]:  # fmt: skip
    """Run the memory-efficient kernel. Gives the result, the log-sum-exp and the random state."""
    inputs = aligned(query), aligned(key), aligned(value), None if mask is None else aligned(mask)
    out, logsumexp, seed, offset = private.efficient(*inputs, for_backward, dropout_p, is_causal, scale=scale)
    return with_strides(out, strides), logsumexp, seed, offset


def efficient_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, out: Tensor, logsumexp: Tensor,
    seed: Any, offset: Any, dropout_p: float, is_causal: bool, scale: float | None, strides: tuple[Strides, ...],
) -> tuple[Tensor, ...]:  # fmt: skip
    """Run the memory-efficient kernel's backward. A fourth set of strides asks for the mask's gradient."""
    if seed is None:  # with no dropout they are not read
        seed = offset = torch.zeros((), dtype=torch.int64, device="cpu")
    inputs = aligned(grad), aligned(query), aligned(key), aligned(value), None if mask is None else aligned(mask)
    out = aligned(with_strides(out, heads_inside_positions(out.shape)))  # the kernel assumes its own layout
    wanted = [True, True, True, len(strides) == 4]
    grads = private.efficient_backward(*inputs, out, logsumexp, seed, offset, dropout_p, wanted, is_causal, scale=scale)
    return tuple(map(with_strides, grads, strides))


def cudnn_forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool,
    scale: float | None, strides: Strides, for_backward: bool,
) -> tuple[Tensor, Any, Tensor, Tensor]:  # fmt: skip
    """Run PyTorch's cuDNN kernel. Gives the result, the log-sum-exp and the random state."""
    inputs = aligned(query), aligned(key), aligned(value), None if mask is None else with_adjacent_features(mask)
    out, logsumexp, *_, seed, offset, _ = private.cudnn(*inputs, for_backward, dropout_p, is_causal, scale=scale)
    return with_strides(out, strides), logsumexp, seed, offset


def cudnn_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, out: Tensor, logsumexp: Tensor,
    seed: Tensor, offset: Tensor, dropout_p: float, is_causal: bool, scale: float | None, strides: tuple[Strides, ...],
) -> tuple[Tensor, ...]:  # fmt: skip
    """Run the backward of PyTorch's cuDNN kernel."""
    query, key, value = map(aligned, (query, key, value))
    # PyTorch finds its plan by the strides of the query, and takes those of the result and its gradient for granted.
    expected = _cudnn_result_strides(out.shape, query.stride())
    grad, out = (aligned(with_strides(tensor, expected)) for tensor in (grad, out))
    mask = None if mask is None else with_adjacent_features(mask)
    lengths = None, None, query.shape[2], key.shape[2]  # the first two are for ragged batches
    saved = out, logsumexp, seed, offset
    grads = private.cudnn_backward(grad, query, key, value, *saved, mask, *lengths, dropout_p, is_causal, scale=scale)
    return tuple(map(with_strides, grads, strides))


@functools.lru_cache(256)
def _cudnn_result_strides(shape: torch.Size, query_strides: Strides) -> Any:
    """The strides of cuDNN's result: its axes are in the order of the query's, with broadcast ones outermost."""
    order = sorted(range(3), key=lambda axis: (query_strides[axis] == 0, query_strides[axis]))
    return layout.dense_strides(shape, (3, *order))
