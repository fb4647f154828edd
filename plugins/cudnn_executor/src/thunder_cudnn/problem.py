"""One call of attention as cuDNN is asked for it, and the calls that it must not be asked for."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from thunder_core import Decline, Size, TensorProxy, layout
from thunder_core.layout import may_overlap_itself

ALIGNMENT = 16  # bytes, of each row
_ROW = ALIGNMENT // 2  # the same, in 16-bit floats


@attrs.frozen
class Layout:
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
    """Everything that a graph depends on."""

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
        shape = (*self.query.shape[:-1], 1)
        return Layout(shape, (shape[1] * shape[2], shape[2], 1, 1))


def describe(
    result: TensorProxy, training: bool, query: TensorProxy, key: TensorProxy, value: TensorProxy,
    attn_mask: TensorProxy | None = None, dropout_p: Any = 0.0, is_causal: bool = False, *, scale: Any = None,
    enable_gqa: bool = False,
) -> Problem | Decline:  # fmt: skip
    """It takes the arguments of `scaled_dot_product_attention`. cuDNN itself refuses more, when a graph is built."""
    inputs = query, key, value
    tensors = [*inputs, *([] if attn_mask is None else [attn_mask])]
    if query.device.type != "cuda":
        return Decline(f"it runs on CUDA devices, and {query.name} is on {query.device}")
    if not (torch.backends.cudnn.enabled and torch.backends.cuda.cudnn_sdp_enabled()):
        return Decline("cuDNN's attention is switched off in torch.backends")
    if training and torch.are_deterministic_algorithms_enabled():
        return Decline("its backward is not deterministic")
    if query.dtype not in (torch.float16, torch.bfloat16):  # cuDNN lets the others through until it looks for a kernel
        return Decline("it takes only float16 and bfloat16")
    is_symbolic = any(isinstance(size, Size) for tensor in tensors for size in (*tensor.shape, *tensor.strides))
    if is_symbolic or not all(
        isinstance(number, (int, float)) for number in (dropout_p, 1 if scale is None else scale)
    ):
        return Decline("it would compile a kernel for each value of a symbolic size or number")
    if any(tensor.ndim != 4 or 0 in tensor.shape for tensor in inputs):  # with no queries, cuDNN kills the process
        return Decline("it takes tensors of rank 4 that are not empty")
    if key.shape[:2] != value.shape[:2] or query.shape[0] != key.shape[0]:
        return Decline("it does not broadcast batches, or the heads of keys against those of values")
    if query.shape[3] % _ROW or value.shape[3] % _ROW or key.shape[2] == 1 or dropout_p >= 1:
        return Decline(f"it needs heads of a multiple of {_ROW} features, more than one key, and dropout below 1")
    bias = None
    if attn_mask is not None:
        if is_causal or (training and attn_mask.requires_grad):
            return Decline("it takes no mask together with is_causal, and none that needs a gradient")
        if attn_mask.ndim > 4 or attn_mask.dtype not in (torch.bool, query.dtype) or key.shape[2] % _ROW:
            return Decline(f"its masks are boolean or of the query's dtype, for a multiple of {_ROW} keys")
        shape = (*(1, 1, 1, 1, *attn_mask.shape)[-4:-2], query.shape[2], key.shape[2])
        bias = Layout.for_input(shape, layout.contiguous_strides(shape))
    q, k, v, out = (Layout.for_input(tensor.shape, tensor.strides) for tensor in (*inputs, result))
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else float(scale)
    return Problem(
        query.device, query.dtype, q, k, v, out.dense, bias, float(dropout_p), bool(is_causal), scale, training
    )
