"""The metas of the operators: what `kernels` gives, for the same arguments."""

from __future__ import annotations

from typing import Any

import torch

from thunder_core import TensorProxy
from thunder_prims.dtypes import accumulation_dtype
from thunder_torch_ops.attention.layouts import heads_inside_positions

_LOGSUMEXP_ROWS = 32  # the memory-efficient kernel keeps a multiple of this many


def _attended(query: TensorProxy, value: TensorProxy, strides: Any) -> TensorProxy:
    return TensorProxy(like=query, shape=(*query.shape[:-1], value.shape[-1]), strides=strides)


def flash_forward(
    query: TensorProxy, key: TensorProxy, value: TensorProxy, mask: Any, dropout_p: Any, is_causal: bool, scale: Any,
    strides: Any,
) -> tuple[Any, ...]:  # fmt: skip
    """Describe the results of `kernels.flash_forward`."""
    out = _attended(query, value, strides)
    rows = query.shape[:-1]
    dtype = accumulation_dtype(query.dtype)
    if query.device.type == "cpu":
        logsumexp = TensorProxy("logsumexp", like=query, shape=rows, dtype=dtype, strides=heads_inside_positions(rows))
        return out, logsumexp, None, None
    seed = TensorProxy("seed", like=query, shape=(2,), dtype=torch.uint64)
    offset = TensorProxy("offset", like=query, shape=(), dtype=torch.uint64)
    return out, TensorProxy("logsumexp", like=query, shape=rows, dtype=dtype), seed, offset


def efficient_forward(
    query: TensorProxy, key: TensorProxy, value: TensorProxy, mask: Any, dropout_p: Any, is_causal: bool, scale: Any,
    strides: Any, for_backward: bool,
) -> tuple[Any, ...]:  # fmt: skip
    """Describe the results of `kernels.efficient_forward`."""
    logsumexp = seed = offset = None
    if for_backward:
        rows = (query.shape[2] + _LOGSUMEXP_ROWS - 1) // _LOGSUMEXP_ROWS * _LOGSUMEXP_ROWS
        logsumexp = TensorProxy("logsumexp", like=query, shape=(*query.shape[:2], rows), dtype=torch.float32)
    if dropout_p:  # this kernel keeps its random state on the host, which also keeps it out of CUDA graphs
        seed, offset = (TensorProxy(name, shape=(), dtype=torch.int64, device="cpu") for name in ("seed", "offset"))
    return _attended(query, value, strides), logsumexp, seed, offset


def cudnn_forward(
    query: TensorProxy, key: TensorProxy, value: TensorProxy, mask: Any, dropout_p: Any, is_causal: bool, scale: Any,
    strides: Any, for_backward: bool,
) -> tuple[Any, ...]:  # fmt: skip
    """Describe the results of `kernels.cudnn_forward`."""
    rows = (*query.shape[:-1], 1)
    logsumexp = TensorProxy("logsumexp", like=query, shape=rows, dtype=torch.float32) if for_backward else None
    seed, offset = (TensorProxy(name, like=query, shape=(), dtype=torch.int64) for name in ("seed", "offset"))
    return _attended(query, value, strides), logsumexp, seed, offset


def backward(
    grad: TensorProxy, query: TensorProxy, key: TensorProxy, value: TensorProxy, mask: Any, *rest: Any
) -> tuple[TensorProxy, ...]:
    """Describe the gradients that any of the backward kernels gives."""
    return tuple(TensorProxy(like=like, strides=strides) for like, strides in zip((query, key, value, mask), rest[-1]))
