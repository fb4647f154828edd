"""Attention. The decomposition is for fusers of small problems; attention executors and PyTorch take it whole."""

from __future__ import annotations

import math

import torch

from thunder_core import Tag, TensorProxy
from thunder_prims import clang, prims
from thunder_torch_ops.definition import composite, opaque_if, torch_symbol, widened
from thunder_torch_ops.ops.joining import repeat_interleave
from thunder_torch_ops.ops.random import dropout
from thunder_torch_ops.ops.softmaxes import row_maximum

__all__ = ["attention_in_steps", "attention_with_dropout"]


@composite(torch.nn.functional.scaled_dot_product_attention, tags={Tag.RANDOM})
def attention_with_dropout(
    query: TensorProxy, key: TensorProxy, value: TensorProxy, *args: object, **kwargs: object
) -> TensorProxy:
    """Attention with dropout. PyTorch runs it, so this only describes the result."""
    return TensorProxy(like=query, shape=(*query.shape[:-1], value.shape[-1]))


@torch_symbol("F.scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: TensorProxy,
    key: TensorProxy,
    value: TensorProxy,
    attn_mask: TensorProxy | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> TensorProxy:
    opaque_if(clang.is_empty(query) or clang.is_empty(key), "an empty tensor")
    if dropout_p:
        return attention_with_dropout(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return attention_in_steps(query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)


def attention_in_steps(
    query: TensorProxy, key: TensorProxy, value: TensorProxy, attn_mask: TensorProxy | None, dropout_p: float,
    is_causal: bool, *, scale: float | None, enable_gqa: bool,
) -> TensorProxy:  # fmt: skip
    """The decomposition of attention. It holds all the scores."""
    q, k, v = map(widened, (query, key, value))
    if enable_gqa:
        k, v = (
            t if t.shape[-3] == q.shape[-3] else repeat_interleave.meta(t, q.shape[-3] // t.shape[-3], -3)
            for t in (k, v)
        )
    scores = prims.matmul(q, clang.swap_axes(k, -2, -1)) * (1 / math.sqrt(int(q.shape[-1])) if scale is None else scale)
    if is_causal:
        scores = clang.where(clang.positions(scores, -1) <= clang.positions(scores, -2), scores, -math.inf)
    if attn_mask is not None:
        additive = clang.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype is torch.bool else attn_mask
        scores = scores + clang.convert(additive, scores.dtype)
    largest = row_maximum(scores, -1)
    is_masked_out = largest == -math.inf  # such a row attends to nothing, and gives zeros
    weights = (scores - clang.where(is_masked_out, 0, largest)).exp()
    share = clang.where(is_masked_out, 1, weights.sum(-1, True)).reciprocal()
    weights = dropout(weights, dropout_p) if dropout_p else weights
    return clang.convert(prims.matmul(weights, v) * share, query.dtype)
