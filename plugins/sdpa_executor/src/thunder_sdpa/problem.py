"""One call of `scaled_dot_product_attention`, and which kernel can take it.

PyTorch's own checks need a device and real tensors, and its kernels check little themselves.
"""

from __future__ import annotations

import enum
from typing import Any

import attrs
import torch

from thunder_core import Decline, TensorProxy

_HALVES = (torch.float16, torch.bfloat16)
_MAX_FLASH_HEAD = 256
_MAX_FLASH_HEAD_IN_LITTLE_MEMORY = 192  # for backward, on the devices with about 100 KB of shared memory
_MAX_GRID = 65535


class Kernel(enum.Enum):
    FLASH = enum.auto()
    EFFICIENT = enum.auto()


@attrs.frozen(eq=False)
class Attention:
    """It has the parameters of PyTorch's function."""

    query: TensorProxy
    key: TensorProxy
    value: TensorProxy
    attn_mask: TensorProxy | None = None
    dropout_p: Any = 0.0
    is_causal: bool = False
    scale: Any = None
    enable_gqa: bool = False

    @property
    def inputs(self) -> tuple[TensorProxy, TensorProxy, TensorProxy]:
        return self.query, self.key, self.value

    @property
    def mask_needs_grad(self) -> bool:
        return self.attn_mask is not None and self.attn_mask.requires_grad


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def choose_kernel(call: Attention, training: bool) -> Kernel | Decline:
    if problem := _why_neither(call):
        return Decline(problem)
    if call.query.device.type == "cpu":
        problem = _why_not_cpu_flash(call, training)
        return Decline(f"the flash kernel for CPUs {problem}") if problem else Kernel.FLASH
    if not (no_flash := _why_not_flash(call, training)):
        return Kernel.FLASH
    if not (no_efficient := _why_not_efficient(call)):
        return Kernel.EFFICIENT
    return Decline(f"the flash kernel {no_flash}, and the memory-efficient kernel {no_efficient}")


def _why_neither(call: Attention) -> str | None:
    query, key, value = call.inputs
    if query.device.type not in ("cpu", "cuda") or (query.device.type == "cuda" and torch.version.hip):
        return f"it has kernels for CPUs and NVIDIA GPUs, and {query.name} is on {query.device}"
    if any(tensor.ndim != 4 for tensor in call.inputs):
        return "its kernels take tensors of rank 4"
    if any(size == 0 for tensor in call.inputs for size in tensor.shape):
        return "its kernels take no empty tensor"
    if key.shape[:2] != value.shape[:2] or query.shape[0] != key.shape[0]:
        return "its kernels do not broadcast batches, or the heads of keys against those of values"
    if not call.enable_gqa and query.shape[1] != key.shape[1]:
        return "its kernels share keys among heads only with enable_gqa=True"
    if call.attn_mask is not None and call.attn_mask.ndim > 4:
        return "its kernels take masks of rank 4 or less"
    if call.dropout_p and call.dropout_p >= 1:
        return "its kernels cannot drop everything"
    return None


def _why_not_cpu_flash(call: Attention, training: bool) -> str | None:
    if not torch.backends.cuda.flash_sdp_enabled():  # the switch is the CPU's too
        return "is switched off"
    if call.query.dtype not in (*_HALVES, torch.float32, torch.float64):
        return f"does not take {call.query.dtype}"
    if call.dropout_p:
        return "has no dropout"
    if call.query.shape[-1] != call.value.shape[-1]:
        return "needs heads of one size"
    return "gives no gradient for a mask" if training and call.mask_needs_grad else None


def _why_not_flash(call: Attention, training: bool) -> str | None:
    query, key, value = call.inputs
    generation = capability(query.device)
    if not torch.backends.cuda.flash_sdp_enabled():
        return "is switched off"
    if generation < (8, 0):
        return "needs compute capability 8.0"
    if query.dtype not in _HALVES:
        return "takes only float16 and bfloat16"
    if call.attn_mask is not None:
        return "takes no mask"
    has_little_memory = generation in ((8, 6), (8, 7), (8, 9)) or generation >= (12, 0)
    limit = _MAX_FLASH_HEAD_IN_LITTLE_MEMORY if training and has_little_memory else _MAX_FLASH_HEAD
    if query.shape[-1] != value.shape[-1] or query.shape[-1] > limit:
        return f"needs heads of one size, up to {limit}"
    if call.is_causal and query.shape[2] != key.shape[2]:
        return "aligns a causal mask with the last key instead of the first"
    return None


def _why_not_efficient(call: Attention) -> str | None:
    if not torch.backends.cuda.mem_efficient_sdp_enabled():
        return "is switched off"
    if call.query.dtype not in (*_HALVES, torch.float32):
        return f"does not take {call.query.dtype}"
    if call.query.dtype is torch.bfloat16 and capability(call.query.device) < (8, 0):
        return "needs compute capability 8.0 for bfloat16"
    if call.attn_mask is not None and call.attn_mask.dtype not in (torch.bool, call.query.dtype):
        return "needs a mask of the query's dtype"
    return f"takes batches of up to {_MAX_GRID}" if call.query.shape[0] > _MAX_GRID else None
