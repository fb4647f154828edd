"""Attention for a few queries, as in decoding: a primitive of this executor, and the transform that brings it in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from thunder_core import BoundSymbol, Executor, Symbol, Tag, TensorProxy, Trace, proxies_in, transform
from thunder_prims import clang
from thunder_torch_ops.attention.calls import Attention
from thunder_torch_ops.attention.choice import ATTENTION, Kernel
from thunder_triton.transforms import devices_among

MOST_QUERIES = 16  # that share their keys, which is the least that a tensor core multiplies
MOST_FEATURES = 256
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def _meta(query: TensorProxy, key: TensorProxy, value: TensorProxy, mask: Any, scale: float) -> TensorProxy:
    return TensorProxy(like=query, shape=(*query.shape[:-1], value.shape[-1]))


def _unfused(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, scale: float) -> torch.Tensor:
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale).contiguous()


attend = Symbol("attend", _meta, "triton.attend", is_prim=True, tags={Tag.MATMUL}, python_impl=_unfused)
"""Attention on tensors of rank 4 with equal batches and heads. The mask, if any, has the shape of the scores."""


@transform(stage="passes", position="last")
def attend_few_queries(trace: Trace, *, executors_list: Sequence[Executor]) -> Trace:
    """Turn attention for a few queries into this executor's primitive, which shares the keys among many programs.

    The libraries' kernels that take a mask give each head to one multiprocessor, which leaves most of a GPU idle.
    """
    devices = devices_among(executors_list)

    def rewritten(line: BoundSymbol) -> list[BoundSymbol]:
        if line.sym.id != ATTENTION or not _suits(call := Attention.of(line), devices):
            return [line]
        return trace.rewrite(line, lambda *args, **kwargs: _with_grouped_queries(call))

    if not any(line.sym.id == ATTENTION for line in trace.body):
        return trace
    lines = [new for line in trace.body for new in rewritten(line)]
    return trace if lines == list(trace.body) else trace.with_body(lines)


def _suits(call: Attention, devices: set[Any]) -> bool:
    query, key, value = call.inputs
    if query.device.type not in devices or query.dtype not in _DTYPES or any(t.ndim != 4 for t in call.inputs):
        return False
    if proxies_in((call.dropout_p, call.is_causal, call.scale)) or call.dropout_p or call.is_causal:
        return False
    if not {Kernel.FLASH, Kernel.EFFICIENT} <= set(call.choice.switches.fused):
        return False  # the user has asked for a particular kernel
    sizes = (*query.shape[1:], key.shape[1], value.shape[1], value.shape[3])
    if not all(isinstance(size, int) and size > 0 for size in sizes) or any(map(clang.is_empty, call.inputs)):
        return False
    heads, queries, features, key_heads, value_heads, value_features = sizes
    is_whole = key_heads == value_heads and heads % key_heads == 0 and query.shape[0] == key.shape[0] == value.shape[0]
    return is_whole and heads // key_heads * queries <= MOST_QUERIES and max(features, value_features) <= MOST_FEATURES


def _with_grouped_queries(call: Attention) -> TensorProxy:
    """The heads that share their keys become queries of one head, so that the keys are read once."""
    query, key, value = call.inputs
    batch, heads, queries, features = query.shape
    grouped = (batch, key.shape[1], heads // key.shape[1] * queries)
    mask = call.attn_mask
    if mask is not None:
        mask = clang.reshape(clang.expand(mask, (batch, heads, queries, key.shape[2])), (*grouped, key.shape[2]))
    scale = 1 / math.sqrt(features) if call.scale is None else float(call.scale)
    result = attend(clang.reshape(query, (*grouped, features)), key, value, mask, scale)
    return clang.with_strides(clang.reshape(result, call.result.shape), call.result.strides)
