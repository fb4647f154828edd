"""Python that is traced in place of attention on jagged tensors on the CPU, where PyTorch leaves the jagged layout."""

from __future__ import annotations

from typing import Any

import torch

from thunder_python_frontend import private


def is_for(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    **options: Any,
) -> bool:
    """Whether this is attention without a mask over batches without holes, as `[batch, heads, jagged, width]`."""
    return (
        attn_mask is None
        and not is_causal
        and all(
            each.is_nested
            and each.is_cpu
            and each.ndim == 4
            and each.lengths() is None
            and private.jagged_axis(each) == 2
            for each in (query, key, value)
        )
    )


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    **options: Any,
) -> Any:
    """Pad the sequences, attend with a mask, and pack the result."""
    padded_key, mask = _padded(key)
    padded = torch.nn.functional.scaled_dot_product_attention(
        _padded(query)[0], padded_key, _padded(value)[0], mask[:, None, None, :], dropout_p, **options
    )
    offsets = query.offsets()
    rows = torch.arange(query.values().shape[1])
    sequences = (rows[:, None] >= offsets[1:]).sum(1)
    packed = padded.transpose(1, 2)[sequences, rows - offsets[sequences]]
    return torch.nested.nested_tensor_from_jagged(packed, offsets).transpose(1, 2)


def _padded(batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Give a batch with every sequence as long as the longest, and which positions are real."""
    offsets, values = batch.offsets(), batch.values()
    lengths = offsets[1:] - offsets[:-1]
    positions = torch.arange(private.longest_sequence(batch) or lengths.max().item())
    is_real = positions < lengths[:, None]
    rows = values.transpose(0, 1)[torch.where(is_real, offsets[:-1, None] + positions, 0)]
    return torch.where(is_real[:, :, None, None], rows, 0).transpose(1, 2), is_real
