"""The calls that each of PyTorch's attention kernels cannot take. The kernels check little themselves.

Eager's recorded choice holds only for the sizes that were traced. These tests make it hold for symbolic ones too,
because each comparison of a symbolic size leaves a guard.
"""

from __future__ import annotations

import torch

from thunder_torch_ops.attention.calls import Attention
from thunder_torch_ops.attention.choice import Kernel

__all__ = ["why_no_fused_kernel", "why_not_cpu_flash", "why_not_cudnn", "why_not_efficient", "why_not_flash"]

HALVES = (torch.float16, torch.bfloat16)

_MAX_FLASH_HEAD = 256
_MAX_FLASH_HEAD_IN_LITTLE_MEMORY = 192  # for backward, on the devices with about 100 KB of shared memory
_MAX_GRID = 65535  # blocks along the axes that batches and heads are put on
_CUDNN_DROPOUT_STEPS = 16
_CUDNN_TILE = 128  # keys
_CUDNN_WITHOUT_DROPOUT = range(91101, 91400)
_CUDNN_FOR_ANY_LENGTH = 91501


def why_no_fused_kernel(call: Attention) -> str | None:
    """Why none of the fused kernels can take a call, if none can."""
    query, key, value = call.inputs
    if query.device.type not in ("cpu", "cuda") or (query.device.type == "cuda" and torch.version.hip):
        return f"it has kernels for CPUs and NVIDIA GPUs, and {query.name} is on {query.device}"
    if any(tensor.ndim != 4 for tensor in call.inputs):
        return "its kernels take tensors of rank 4"
    if any(size == 0 for tensor in call.inputs for size in tensor.shape):  # with no queries, cuDNN kills the process
        return "its kernels take no empty tensor"
    if key.shape[:2] != value.shape[:2] or query.shape[0] != key.shape[0]:
        return "its kernels do not broadcast batches, or the heads of keys against those of values"
    if not call.enable_gqa and query.shape[1] != key.shape[1]:
        return "its kernels share keys among heads only with enable_gqa=True"
    if call.attn_mask is not None and call.attn_mask.ndim > 4:
        return "its kernels take masks of rank 4 or less"
    if call.dropout_p and call.dropout_p >= 1:
        return "its kernels cannot drop everything"
    if query.device.type == "cuda" and (query.shape[0] > _MAX_GRID or query.shape[1] > _MAX_GRID):
        return f"its kernels take up to {_MAX_GRID} batches and heads"
    return None


def why_not_cpu_flash(call: Attention) -> str | None:
    """Why the CPU's flash kernel cannot take a call, if it cannot."""
    if call.query.dtype not in (*HALVES, torch.float32, torch.float64):
        return f"does not take {call.query.dtype}"
    if call.dropout_p:
        return "has no dropout"
    if call.query.shape[-1] != call.value.shape[-1]:
        return "needs heads of one size"
    return "gives no gradient for a mask" if call.mask_needs_grad else None


def why_not_flash(call: Attention) -> str | None:
    """Why CUDA's flash kernel cannot take a call, if it cannot."""
    query, key, value = call.inputs
    capability = torch.cuda.get_device_capability(query.device)
    if call.choice.kernel is not Kernel.FLASH and not torch.backends.cuda.is_flash_attention_available():
        return "is not in this build of PyTorch"
    if capability < (8, 0):
        return "needs compute capability 8.0"
    if query.dtype not in HALVES:
        return "takes only float16 and bfloat16"
    if call.attn_mask is not None:
        return "takes no mask"
    has_little_memory = capability in ((8, 6), (8, 7), (8, 9)) or capability >= (12, 0)
    limit = _MAX_FLASH_HEAD_IN_LITTLE_MEMORY if call.is_training and has_little_memory else _MAX_FLASH_HEAD
    if query.shape[-1] != value.shape[-1] or query.shape[-1] > limit:
        return f"needs heads of one size, up to {limit}"
    if call.is_causal and query.shape[2] != key.shape[2]:
        return "aligns a causal mask with the last key instead of the first"
    return None


def why_not_efficient(call: Attention) -> str | None:
    """Why the memory-efficient kernel cannot take a call, if it cannot."""
    if call.query.dtype not in (*HALVES, torch.float32):
        return f"does not take {call.query.dtype}"
    if call.query.dtype is torch.bfloat16 and torch.cuda.get_device_capability(call.query.device) < (8, 0):
        return "needs compute capability 8.0 for bfloat16"
    return _why_not_mask_dtype(call)


def why_not_cudnn(call: Attention, version: int) -> str | None:
    """Why cuDNN cannot take a call, if it cannot: PyTorch refuses it, or this version is known to get it wrong."""
    query, key, value = call.inputs
    if query.dtype not in HALVES:
        return "takes only float16 and bfloat16"
    if int(query.shape[3]) % 8 or int(value.shape[3]) % 8:
        return "needs heads of a multiple of 8 features"
    if key.shape[2] == 1:
        return "needs more than one key"
    if call.mask_needs_grad:
        return "takes no mask that needs a gradient"
    if call.is_training and torch.are_deterministic_algorithms_enabled():
        return "has no deterministic backward"
    if problem := _why_not_mask_dtype(call) or _why_not_cudnn_dropout(call, version):
        return problem
    if call.is_training and _overflows_in_cudnn_backward(call, version):
        return "can give NaN gradients for these lengths when all scores of a row are very low"
    if not call.choice.suits_cudnn:
        return "is refused by PyTorch for these arguments"
    return None


def _why_not_mask_dtype(call: Attention) -> str | None:
    if call.attn_mask is not None and call.attn_mask.dtype not in (torch.bool, call.query.dtype):
        return "needs a mask that is boolean or has the query's dtype"
    return None


def _why_not_cudnn_dropout(call: Attention, version: int) -> str | None:
    if not call.dropout_p:
        return None
    if call.dropout_p * _CUDNN_DROPOUT_STEPS % 1:
        return f"rounds the probability of dropout to a multiple of 1/{_CUDNN_DROPOUT_STEPS}"
    if call.query.shape[2] == 1:
        return "has no dropout for one query"
    return "has no dropout in versions 9.11 to 9.13" if version in _CUDNN_WITHOUT_DROPOUT else None


def _overflows_in_cudnn_backward(call: Attention, version: int) -> bool:
    """Whether cuDNN's backward can give NaN for these lengths.

    Backward gives the unused part of a tile a score of 0, and `exp(0 - logsumexp)` can then be infinite.
    """
    queries = call.query.shape[2]
    keys = call.key.shape[2]
    if queries == 1:
        return True
    if version < _CUDNN_FOR_ANY_LENGTH:
        return bool(queries % _CUDNN_TILE != 0 or keys % _CUDNN_TILE != 0)
    return call.attn_mask is not None and bool(keys % _CUDNN_TILE == _CUDNN_TILE // 2)
