"""The `sdpa` executor: attention through the fused kernels that PyTorch itself has."""

from __future__ import annotations

import math

import torch

from thunder_core import BoundSymbol, Decline, Tag, TensorProxy, current_builder, get_grad, put_grad
from thunder_core.ir import layout
from thunder_core.ir.sizes import example
from thunder_core.pipeline.claiming import fuser_for
from thunder_prims import clang, prims
from thunder_sdpa import kernels, results
from thunder_sdpa.selection import select_kernel, why_math_is_needed
from thunder_torch_ops.attention.calls import Attention, AttentionExecutor
from thunder_torch_ops.attention.choice import Kernel
from thunder_torch_ops.attention.layouts import ALIGNMENT, heads_inside_positions

__all__ = ["sdpa_ex", "sdpea_bwd", "sdpea_gradfwd", "sdpfa_bwd", "sdpfa_gradfwd"]

# What eager gives cuDNN for an excluded key. It decides the result of a row that attends to nothing.
_EXCLUDED_FOR_CUDNN = -65504.0 if torch.__version__ < "2.12" else -math.inf
_MOST_FUSED_SCORES = 1024**2  # of one head. A fuser computes even those that a causal mask discards


class SdpaExecutor(AttentionExecutor):
    """Runs attention on PyTorch's flash, memory-efficient and cuDNN kernels."""

    def check(self, line: BoundSymbol, call: Attention) -> bool | Decline:
        is_short = example(call.query.shape[-2]) * example(call.key.shape[-2]) <= _MOST_FUSED_SCORES
        if not call.is_training and call.query.device.type == "cpu" and is_short and (fuser := fuser_for(line)):
            return Decline(f"{fuser.name} fuses attention of this size with its neighbours")
        if reason := why_math_is_needed(call):
            return Decline(reason)
        kernel = select_kernel(call)
        return kernel if isinstance(kernel, Decline) else True

    def attend(self, call: Attention, with_backward: bool) -> TensorProxy:
        kernel = select_kernel(call)
        assert isinstance(kernel, Kernel)
        return _attend(call, kernel, with_backward)


sdpa_ex = SdpaExecutor("sdpa", torch.__version__, priority=400)
sdpfa_gradfwd = sdpa_ex.register_operator("sdpfa_gradfwd", meta=results.flash_forward, fn=kernels.flash_forward)
sdpfa_bwd = sdpa_ex.register_operator("sdpfa_bwd", meta=results.backward, fn=kernels.flash_backward)
sdpea_gradfwd = sdpa_ex.register_operator("sdpea_gradfwd", meta=results.efficient_forward, fn=kernels.efficient_forward)
sdpea_bwd = sdpa_ex.register_operator("sdpea_bwd", meta=results.backward, fn=kernels.efficient_backward)
sdpca_gradfwd = sdpa_ex.register_operator("sdpca_gradfwd", meta=results.cudnn_forward, fn=kernels.cudnn_forward)
sdpca_bwd = sdpa_ex.register_operator("sdpca_bwd", meta=results.backward, fn=kernels.cudnn_backward)

_BACKWARDS = {Kernel.FLASH: sdpfa_bwd, Kernel.EFFICIENT: sdpea_bwd, Kernel.CUDNN: sdpca_bwd}


def _attend(call: Attention, kernel: Kernel, with_backward: bool) -> TensorProxy:
    result = call.result
    on_cpu = call.query.device.type == "cpu"
    query, key, value = call.inputs if on_cpu else map(_with_padded_heads, call.inputs)
    scale = 1 / math.sqrt(int(call.query.shape[-1])) if call.scale is None and query is not call.query else call.scale
    if kernel is Kernel.EFFICIENT:
        key, value = (_repeated_for(query, tensor) for tensor in (key, value))
    mask = _mask_for(kernel, call)
    options = call.dropout_p or 0.0, bool(call.is_causal), scale

    is_padded = value.shape[-1] != result.shape[-1]
    strides = heads_inside_positions((*query.shape[:-1], value.shape[-1])) if is_padded else result.strides
    if kernel is Kernel.FLASH:
        out, *saved = sdpfa_gradfwd(query, key, value, mask, *options, strides)
    else:
        forward = sdpea_gradfwd if kernel is Kernel.EFFICIENT else sdpca_gradfwd
        out, *saved = forward(query, key, value, mask, *options, strides, with_backward)
    if call.dropout_p:
        lines = current_builder().lines
        lines[-1] = lines[-1].marked(Tag.RANDOM)
    attended = prims.restride(_unpadded(out, result), result.strides) if is_padded else out
    if not with_backward:
        return attended

    grad = _with_padded_heads(get_grad(attended)) if is_padded else get_grad(attended)
    if on_cpu or kernel is Kernel.EFFICIENT:
        layouts = [heads_inside_positions(tensor.shape) for tensor in (query, key, value)]
    else:
        layouts = [layout.preserved_strides(tensor.shape, tensor.strides) for tensor in (query, key, value)]
    if mask is not None and call.mask_needs_grad:
        layouts.append(layout.contiguous_strides(mask.shape))
    grads = _BACKWARDS[kernel](grad, query, key, value, mask, out, *saved, *options, tuple(layouts))
    for tensor, its_grad in zip(call.inputs, grads):
        put_grad(tensor, _summed_over_groups(_unpadded(its_grad, tensor), tensor))
    for mask_grad in grads[3:]:
        put_grad(call.attn_mask, mask_grad)
    return attended


def _mask_for(kernel: Kernel, call: Attention) -> TensorProxy | None:
    if call.attn_mask is None:
        return None
    if kernel is Kernel.EFFICIENT:
        return clang.expand(call.additive_mask(), (*call.query.shape[:-1], call.key.shape[2]))
    return call.additive_mask(_EXCLUDED_FOR_CUDNN if kernel is Kernel.CUDNN else -math.inf)


def _with_padded_heads(tensor: TensorProxy) -> TensorProxy:
    """Pad the features to the kernels' alignment. Zeros add nothing to a score, and the result's are cut off again."""
    missing = -int(tensor.shape[-1]) % (ALIGNMENT // tensor.dtype.itemsize)
    return prims.pad(tensor, 0.0, ((0, 0), (0, 0), (0, 0), (0, missing))) if missing else tensor


def _unpadded(tensor: TensorProxy, like: TensorProxy) -> TensorProxy:
    if tensor.shape[-1] == like.shape[-1]:
        return tensor
    return prims.slice(tensor, (0, 0, 0, 0), (*tensor.shape[:-1], like.shape[-1]), (1, 1, 1, 1))


def _repeated_for(query: TensorProxy, tensor: TensorProxy) -> TensorProxy:
    """Repeat keys or values for each head of the query, since the memory-efficient kernel has no grouped queries."""
    (batch, heads, *rest) = tensor.shape
    wanted = query.shape[1]
    if heads == wanted:
        return tensor
    groups = prims.broadcast_in_dim(tensor, (batch, heads, wanted // heads, *rest), (0, 1, 3, 4))
    return prims.reshape(groups, (batch, wanted, *rest))


def _summed_over_groups(grad: TensorProxy, like: TensorProxy) -> TensorProxy:
    batch, heads, *rest = like.shape
    if grad.shape[1] == heads:
        return grad
    return clang.sum(prims.reshape(grad, (batch, heads, grad.shape[1] // heads, *rest)), 2)
