"""Copies into and out of a graph's fixed memory, which keep strides exactly: the kernels have those built in."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch
from torch import Tensor

from thunder_core import layout
from thunder_cudagraphs import private


def empty_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


class Copier:
    """Copies lists of tensors that are laid out like `examples`, in a launch for each dtype."""

    def __init__(self, examples: Sequence[Tensor]) -> None:
        self._by_dtype: dict[torch.dtype, list[int]] = collections.defaultdict(list)
        self._others: list[int] = []
        for position, tensor in enumerate(examples):
            is_usual = tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel()
            is_batched = is_usual and layout.is_dense(tensor.shape, tensor.stride())
            (self._by_dtype[tensor.dtype] if is_batched else self._others).append(position)

    def __call__(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        for positions in self._by_dtype.values():
            private.copy_each([targets[i] for i in positions], [sources[i] for i in positions])
        for position in self._others:
            _without_repeats(targets[position]).copy_(_without_repeats(sources[position]))


def _without_repeats(tensor: Tensor) -> Tensor:
    """Nothing can be copied to a broadcast axis."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
