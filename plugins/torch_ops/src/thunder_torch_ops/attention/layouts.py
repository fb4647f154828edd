"""The strides that attention kernels need and give. Tensors are indexed by batch, head, position and feature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_core.ir import layout

__all__ = ["ALIGNMENT", "aligned", "heads_inside_positions", "with_adjacent_features", "with_strides"]

ALIGNMENT = 16  # bytes


def heads_inside_positions(shape: Sequence[Any]) -> tuple[Any, ...]:
    """The strides of a tensor that is laid out by batch, position, head and feature, as the kernels' results are."""
    return layout.dense_strides(shape, (3, 1, 2, 0) if len(shape) == 4 else (1, 2, 0))


def with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The tensor, or a copy of it, with the strides that a trace expects. A kernel's own change between releases."""
    if tensor.stride() == strides or layout.same_layout(tensor.shape, tensor.stride(), strides):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def with_adjacent_features(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it, with a last stride of 1. With another the CPU kernel silently gives wrong values."""
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def aligned(tensor: Tensor) -> Tensor:
    """The tensor with each row starting at a multiple of 16 bytes, as the CUDA kernels' loads need."""
    step = ALIGNMENT // tensor.itemsize
    *outer, last = tensor.stride()
    if last == 1 and tensor.data_ptr() % ALIGNMENT == 0 and not any(stride % step for stride in outer):
        return tensor
    once = tensor[tuple(slice(None) if stride else slice(1) for stride in outer)]  # what is broadcast stays so
    length = tensor.shape[-1]
    padded = tensor.new_zeros((*once.shape[:-1], -(-length // step) * step))
    return padded[..., :length].copy_(once).expand(tensor.shape)
