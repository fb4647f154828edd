"""Attention in a fusion, for `nv_enable_sdpa`. nvFuser calls PyTorch's flash kernel, so it has that one's limits."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from thunder_core import (
    BoundSymbol,
    Decline,
    Executor,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    current_trace,
    get_grad,
    put_grad,
    transform,
)
from thunder_core.executors import Implementation
from thunder_nvfuser import private
from thunder_nvfuser.options import option
from thunder_prims import prims

ATTENTION = "torch.nn.functional.scaled_dot_product_attention"
_MAX_HEAD = 192  # that the flash kernel's backward takes on every device


def _forward_meta(query: TensorProxy, *rest: Any) -> tuple[TensorProxy, ...]:
    logsumexp = TensorProxy("logsumexp", like=query, shape=query.shape[:-1], dtype=torch.float32)
    seed = TensorProxy("seed", like=query, shape=(2,), dtype=torch.uint64)
    offset = TensorProxy("offset", like=query, shape=(), dtype=torch.uint64)
    return TensorProxy(like=query, shape=query.shape), logsumexp, seed, offset


def _backward_meta(grad: TensorProxy, *rest: Any) -> tuple[TensorProxy, ...]:
    return tuple(TensorProxy(like=tensor, shape=tensor.shape) for tensor in rest[:3])


def _forward_unfused(*args: Any) -> tuple[torch.Tensor, ...]:
    *inputs, dropout_p, is_causal, scale = args
    out, logsumexp, *_, seed, offset, _ = private.flash_attention(*inputs, dropout_p, is_causal, scale=scale)
    return out.contiguous(), logsumexp, seed, offset


def _backward_unfused(*args: Any) -> tuple[torch.Tensor, ...]:
    *tensors, seed, offset, dropout_p, is_causal, scale = args
    lengths = None, None, tensors[1].shape[2], tensors[2].shape[2]
    grads = private.flash_attention_backward(*tensors, *lengths, dropout_p, is_causal, seed, offset, scale=scale)
    return tuple(grad.contiguous() for grad in grads)


def _primitive(name: str, meta: Any, unfused: Any) -> Symbol:
    """`unfused` runs it if its region is handed to the next executor."""
    return Symbol(name, meta, f"nvfuser.{name}", is_prim=True, tags={Tag.MATMUL}, python_impl=unfused)


forward = _primitive("nv_sdpfa_fwd", _forward_meta, _forward_unfused)
backward = _primitive("nv_sdpfa_bwd", _backward_meta, _backward_unfused)


def implementation_for(line: BoundSymbol) -> Implementation:
    return Implementation(checker=_check, grad_transform=functools.partial(_attend, line.output, True))


def _check(
    query: TensorProxy, key: TensorProxy, value: TensorProxy, attn_mask: Any = None, dropout_p: Any = 0.0,
    is_causal: bool = False, *, scale: Any = None, enable_gqa: bool = False,
) -> bool | Decline:  # fmt: skip
    if query.device.type != "cuda" or not option("nv_enable_sdpa"):
        return Decline("it takes attention only on CUDA devices, with nv_enable_sdpa=True")
    if query.dtype not in (torch.float16, torch.bfloat16) or torch.cuda.get_device_capability(query.device) < (8, 0):
        return Decline("its attention needs 16-bit floats and compute capability 8.0")
    if attn_mask is not None or not isinstance(dropout_p, (int, float)) or not isinstance(scale or 1.0, (int, float)):
        return Decline("its attention takes no mask, and only constants for dropout_p and scale")
    if query.ndim != 4 or key.shape != value.shape or key.shape != (*query.shape[:2], key.shape[-2], query.shape[3]):
        return Decline("its attention needs tensors of rank 4 that differ only in length")
    if int(query.shape[3]) % 8 or query.shape[3] > _MAX_HEAD or any(t.strides[3] != 1 for t in (query, key, value)):
        return Decline(f"its attention needs heads of adjacent elements, a multiple of 8 up to {_MAX_HEAD}")
    if dropout_p >= 1 or (is_causal and query.shape[2] != key.shape[2]):
        return Decline("its attention cannot drop everything, and is causal only for as many queries as keys")
    return True


def _attend(
    result: TensorProxy, training: bool, query: TensorProxy, key: TensorProxy, value: TensorProxy,
    attn_mask: None = None, dropout_p: float = 0.0, is_causal: bool = False, *, scale: Any = None, **unused: Any,
) -> TensorProxy:  # fmt: skip
    options = float(dropout_p), bool(is_causal), None if scale is None else float(scale)
    out, *saved = forward(query, key, value, *options)
    if dropout_p:
        lines = current_trace().scope
        lines[-1] = lines[-1].marked(Tag.RANDOM)
    attended: TensorProxy = out if result.is_contiguous() else prims.restride(out, result.strides)
    if training:
        grads = backward(get_grad(attended), query, key, value, attended, *saved, *options)
        for tensor, grad in zip((query, key, value), grads):
            put_grad(tensor, grad)
    return attended


@transform(stage="passes", after=["cse"], before=["dce"])
def nvfuser_attention(trace: Trace, executors_list: Sequence[Executor]) -> Trace:
    """Attention that needs no gradient has met no grad rule, so it becomes nvFuser's primitive here."""
    if trace.in_order or all(executor.name != "nvfuser" for executor in executors_list):
        return trace

    def taker(line: BoundSymbol) -> str | None:
        for executor in executors_list:
            found = executor.implementation(line) if ATTENTION in executor.implementations else None
            if found is not None and found.accepts(line):
                return executor.name
        return None

    body, lines = trace.body, []
    for line in body:
        is_ours = line.sym.id == ATTENTION and taker(line) == "nvfuser"
        lines += trace.rewrite(line, functools.partial(_attend, line.output, False)) if is_ours else [line]
    return trace if lines == body else trace.with_body(lines)
