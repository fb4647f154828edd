"""One call of attention as cuDNN is asked for it, and the calls that it must not be asked for."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from thunder_core import Decline, proxies_in, tensors_among
from thunder_core.ir import layout
from thunder_core.ir.layout import may_overlap_itself
from thunder_cudnn import library
from thunder_torch_ops.attention import limits
from thunder_torch_ops.attention.calls import Attention
from thunder_torch_ops.attention.choice import Kernel
from thunder_torch_ops.attention.layouts import ALIGNMENT

_ROW = ALIGNMENT // 2  # each row starts at a multiple of this many 16-bit floats


@attrs.frozen
class Layout:
    """The shape and the strides of a tensor, as a graph declares them."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def for_input(shape: Sequence[Any], strides: Sequence[Any]) -> Layout:
        """These strides if cuDNN can read them, and otherwise those of a copy."""
        contiguous: Any = layout.contiguous_strides(shape)
        *outer, last = (usual if size == 1 else stride for size, stride, usual in zip(shape, strides, contiguous))
        is_readable = (
            last == 1 and all(stride % _ROW == 0 for stride in outer) and not may_overlap_itself(shape, strides)
        )
        return Layout(tuple(shape), (*outer, last) if is_readable else contiguous)

    @functools.cached_property
    def dense(self) -> Layout:
        """The same order of axes, with no gaps."""
        return Layout.for_input(self.shape, layout.preserved_strides(self.shape, self.strides))


@attrs.frozen(cache_hash=True)
class Problem:
    """A call of attention, as everything that its graphs depend on."""

    device: torch.device
    dtype: torch.dtype
    query: Layout
    key: Layout
    value: Layout
    out: Layout
    bias: Layout | None
    dropout_p: float
    is_causal: bool
    scale: float
    training: bool

    @functools.cached_property
    def statistics(self) -> Layout:
        """The layout of the log-sum-exp."""
        shape = (*self.query.shape[:-1], 1)
        return Layout(shape, (shape[1] * shape[2], shape[2], 1, 1))


def describe(call: Attention) -> Problem | Decline:
    """The problem for a call that cuDNN may be asked for. cuDNN itself refuses more, when a graph is built."""
    if reason := _why_not_asked(call):
        return Decline(reason)
    query, key, value, out = (Layout.for_input(tensor.shape, tensor.strides) for tensor in (*call.inputs, call.result))
    bias = None
    if call.attn_mask is not None:
        batch, heads, _, _ = call.mask_shape
        shape = (batch, heads, query.shape[2], key.shape[2])
        bias = Layout.for_input(shape, layout.contiguous_strides(shape))
    return Problem(
        device=call.query.device,
        dtype=call.query.dtype,
        query=query,
        key=key,
        value=value,
        out=out.dense,
        bias=bias,
        dropout_p=float(call.dropout_p),
        is_causal=bool(call.is_causal),
        scale=1 / math.sqrt(query.shape[3]) if call.scale is None else float(call.scale),
        training=call.is_training,
    )


def _why_not_asked(call: Attention) -> str | None:
    query = call.query
    switches = call.choice.switches
    if query.device.type != "cuda":
        return f"it runs on CUDA devices, and {query.name} is on {query.device}"
    if Kernel.CUDNN not in switches.enabled or not torch.backends.cudnn.enabled:
        return "cuDNN's attention is switched off in torch.backends"
    # Installing this executor is a preference for cuDNN, which yields only to an order that the user has set.
    if not switches.has_stock_order and switches.fused[:1] != [Kernel.CUDNN] and call.choice.kernel is not Kernel.CUDNN:
        return "sdpa_kernel gives another kernel priority"
    tensors = tensors_among((*call.inputs, call.attn_mask))
    numbers = [call.dropout_p, call.scale, *(size for tensor in tensors for size in (*tensor.shape, *tensor.strides))]
    if proxies_in(numbers):
        return "it would compile a kernel for each value of a symbolic size or number"
    if reason := limits.why_no_fused_kernel(call):
        return reason
    if reason := limits.why_not_cudnn(call, library.backend_version()):
        return f"cuDNN {reason}"
    if call.attn_mask is not None and (call.is_causal or call.key.shape[2] % _ROW):
        return f"it takes a mask only without is_causal, and for a multiple of {_ROW} keys"
    return None
