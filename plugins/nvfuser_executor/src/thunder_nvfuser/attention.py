"""Attention in a fusion, for `nv_enable_sdpa`. nvFuser calls PyTorch's flash kernel, so it has that one's limits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch

from thunder_core import (
    BoundSymbol,
    Decline,
    Executor,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    current_builder,
    get_grad,
    proxies_in,
    put_grad,
    transform,
)
from thunder_core.executors.base import Implementation
from thunder_nvfuser import private
from thunder_nvfuser.options import option
from thunder_prims import clang
from thunder_torch_ops.attention import calls, limits
from thunder_torch_ops.attention.calls import Attention
from thunder_torch_ops.attention.choice import ATTENTION, Kernel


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
    """Define a primitive. `unfused` runs it if its region is handed to the next executor."""
    return Symbol(name, meta, f"nvfuser.{name}", is_prim=True, tags={Tag.MATMUL}, python_impl=unfused)


forward = _primitive("nv_sdpfa_fwd", _forward_meta, _forward_unfused)
backward = _primitive("nv_sdpfa_bwd", _backward_meta, _backward_unfused)


def implementation_for(line: BoundSymbol) -> Implementation:
    """nvFuser's implementation of attention. It has no execution transform, as fusers are offered only primitives."""
    return attrs.evolve(calls.implementation_for(line, _check, _attend), execution_transform=None)


def _check(call: Attention) -> bool | Decline:
    query, key, _ = call.inputs
    if query.device.type != "cuda" or not option("nv_enable_sdpa"):
        return Decline("it takes attention only on CUDA devices, with nv_enable_sdpa=True")
    if Kernel.FLASH not in call.choice.switches.fused or call.choice.kernel is Kernel.MATH:
        return Decline("its attention is the flash kernel, which eager does not allow for this call")
    if reason := limits.why_no_fused_kernel(call):
        return Decline(reason)
    if reason := limits.why_not_flash(call):
        return Decline(f"the flash kernel {reason}")
    if proxies_in((call.dropout_p, call.scale)) or query.shape[1] != key.shape[1]:
        return Decline("its attention takes no grouped queries, and only constants for dropout_p and scale")
    if int(query.shape[3]) % 8 or any(tensor.strides[3] != 1 for tensor in call.inputs):
        return Decline("its attention needs heads of a multiple of 8 adjacent elements")
    return True


def _attend(call: Attention, with_backward: bool) -> TensorProxy:
    options = float(call.dropout_p), bool(call.is_causal), None if call.scale is None else float(call.scale)
    out, *saved = forward(*call.inputs, *options)
    if call.dropout_p:
        lines = current_builder().lines
        lines[-1] = lines[-1].marked(Tag.RANDOM)
    attended = clang.with_strides(out, call.result.strides)
    if with_backward:
        grads = backward(get_grad(attended), *call.inputs, attended, *saved, *options)
        for tensor, grad in zip(call.inputs, grads):
            put_grad(tensor, grad)
    return attended


@transform(stage="passes", position="last")
def nvfuser_attention(trace: Trace, executors_list: Sequence[Executor]) -> Trace:
    """Turn attention that needs no gradient into nvFuser's primitive. The grad rule has done that for the rest."""
    if all(executor.name != "nvfuser" for executor in executors_list):
        return trace

    def taker(line: BoundSymbol) -> str | None:
        for executor in executors_list:
            found = executor.implementation(line) if ATTENTION in executor.implementations else None
            if found is not None and found.accepts(line):
                return executor.name
        return None

    def rewritten(line: BoundSymbol) -> list[BoundSymbol]:
        return trace.rewrite(line, lambda *args, **kwargs: _attend(Attention.of(line), with_backward=False))

    body = trace.body
    lines = []
    for line in body:
        is_ours = line.sym.id == ATTENTION and taker(line) == "nvfuser"
        lines += rewritten(line) if is_ours else [line]
    return trace if lines == body else trace.with_body(lines)
