"""The `sdpa` executor: attention as a forward and a backward operator, between which the log-sum-exp is saved."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from thunder_core import (
    BoundSymbol,
    Decline,
    OperatorExecutor,
    Tag,
    TensorProxy,
    current_trace,
    get_grad,
    layout,
    put_grad,
)
from thunder_core.claiming import fuser_for
from thunder_core.executors import Implementation
from thunder_prims import clang, prims
from thunder_sdpa import kernels, results
from thunder_sdpa.layouts import ALIGNMENT, heads_inside_positions
from thunder_sdpa.problem import Attention, Kernel, choose_kernel

_ATTENTION = "torch.nn.functional.scaled_dot_product_attention"


class SdpaExecutor(OperatorExecutor):
    def __init__(self) -> None:
        super().__init__("sdpa", torch.__version__, priority=400)
        self.register_implementation(_ATTENTION)

    def implementation(self, line: BoundSymbol) -> Implementation | None:
        """Each line gets its own, because its result has to keep the strides that eager gave it."""
        if line.sym.id != _ATTENTION:
            return super().implementation(line)
        return Implementation(
            checker=functools.partial(_check, line),
            execution_transform=functools.partial(_attend, line.output, False),
            grad_transform=functools.partial(_attend, line.output, True),
        )


sdpa_ex = SdpaExecutor()
sdpfa_gradfwd = sdpa_ex.register_operator("sdpfa_gradfwd", meta=results.flash_forward, fn=kernels.flash_forward)
sdpfa_bwd = sdpa_ex.register_operator("sdpfa_bwd", meta=results.backward, fn=kernels.flash_backward)
sdpea_gradfwd = sdpa_ex.register_operator("sdpea_gradfwd", meta=results.efficient_forward, fn=kernels.efficient_forward)
sdpea_bwd = sdpa_ex.register_operator("sdpea_bwd", meta=results.backward, fn=kernels.efficient_backward)


def _check(line: BoundSymbol, *args: Any, **kwargs: Any) -> bool | Decline:
    if current_trace().in_order:
        return Decline("PyTorch's own autograd runs this trace")
    call, training = Attention(*args, **kwargs), line.output.requires_grad
    if not training and call.query.device.type == "cpu" and (fuser := fuser_for(line)):
        return Decline(f"{fuser.name} fuses attention of this size with its neighbours")
    kernel = choose_kernel(call, training)
    return kernel if isinstance(kernel, Decline) else True


def _attend(result: TensorProxy, training: bool, *args: Any, **kwargs: Any) -> TensorProxy:
    call = Attention(*args, **kwargs)
    is_flash, on_cpu = choose_kernel(call, result.requires_grad) is Kernel.FLASH, call.query.device.type == "cpu"
    query, key, value = call.inputs if on_cpu else map(_with_padded_heads, call.inputs)
    scale = 1 / math.sqrt(int(call.query.shape[-1])) if call.scale is None and query is not call.query else call.scale
    if not is_flash:
        key, value = (_repeated_for(query, tensor) for tensor in (key, value))
    mask = None if call.attn_mask is None else _additive(call.attn_mask, query, key)
    options = call.dropout_p or 0.0, bool(call.is_causal), scale

    is_padded = value.shape[-1] != result.shape[-1]
    strides = heads_inside_positions((*query.shape[:-1], value.shape[-1])) if is_padded else result.strides
    if is_flash:
        out, *saved = sdpfa_gradfwd(query, key, value, mask, *options, strides)
    else:
        out, *saved = sdpea_gradfwd(query, key, value, mask, *options, strides, training)
    if call.dropout_p:
        lines = current_trace().scope
        lines[-1] = lines[-1].marked(Tag.RANDOM)
    attended = prims.restride(_unpadded(out, result), result.strides) if is_padded else out
    if not training:
        return attended

    grad = _with_padded_heads(get_grad(attended)) if is_padded else get_grad(attended)
    layouts = [
        layout.preserved_strides(t.shape, t.strides) if is_flash and not on_cpu else heads_inside_positions(t.shape)
        for t in (query, key, value)
    ]
    if mask is not None and call.mask_needs_grad:
        layouts.append(layout.contiguous_strides(mask.shape))
    grads = (sdpfa_bwd if is_flash else sdpea_bwd)(grad, query, key, value, mask, out, *saved, *options, tuple(layouts))
    for tensor, its_grad in zip(call.inputs, grads):
        put_grad(tensor, _summed_over_groups(_unpadded(its_grad, tensor), tensor))
    for mask_grad in grads[3:]:
        put_grad(call.attn_mask, mask_grad)
    return attended


def _with_padded_heads(tensor: TensorProxy) -> TensorProxy:
    """Zeros add nothing to a score, and fill only features of the result that are cut off again."""
    missing = -int(tensor.shape[-1]) % (ALIGNMENT // tensor.dtype.itemsize)
    return prims.pad(tensor, 0.0, ((0, 0), (0, 0), (0, 0), (0, missing))) if missing else tensor


def _unpadded(tensor: TensorProxy, like: TensorProxy) -> TensorProxy:
    if tensor.shape[-1] == like.shape[-1]:
        return tensor
    return prims.slice(tensor, (0, 0, 0, 0), (*tensor.shape[:-1], like.shape[-1]), (1, 1, 1, 1))


def _repeated_for(query: TensorProxy, tensor: TensorProxy) -> TensorProxy:
    """The memory-efficient kernel has no grouped queries."""
    (batch, heads, *rest), wanted = tensor.shape, query.shape[1]
    if heads == wanted:
        return tensor
    groups = prims.broadcast_in_dim(tensor, (batch, heads, wanted // heads, *rest), (0, 1, 3, 4))
    return prims.reshape(groups, (batch, wanted, *rest))


def _summed_over_groups(grad: TensorProxy, like: TensorProxy) -> TensorProxy:
    batch, heads, *rest = like.shape
    if grad.shape[1] == heads:
        return grad
    return clang.sum(prims.reshape(grad, (batch, heads, grad.shape[1] // heads, *rest)), 2)


def _additive(mask: TensorProxy, query: TensorProxy, key: TensorProxy) -> TensorProxy:
    if mask.dtype is torch.bool:
        mask = prims.where(mask, clang.full(mask.shape, 0.0, device=mask.device, dtype=query.dtype), -math.inf)
    if query.device.type != "cpu":
        return clang.expand(mask, (*query.shape[:-1], key.shape[2]))
    return mask if mask.ndim == 4 else prims.reshape(mask, (*[1] * (4 - mask.ndim), *mask.shape))
