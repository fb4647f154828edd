"""Copies into and out of a graph's fixed memory, which keep strides exactly: the kernels have those built in."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch
from torch import Tensor

from thunder_core.ir import layout
from thunder_cudagraphs import private

ALIGNMENT = 32
"""Libraries choose kernels by an address modulo this many bytes."""


def empty_like(tensor: Tensor) -> Tensor:
    """An empty tensor with exactly these strides."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def stand_in_for(tensor: Tensor) -> Tensor:
    """An empty tensor that is aligned like this one too, so that it gets the kernels that the warm-up chose."""
    offset = tensor.data_ptr() % ALIGNMENT // tensor.itemsize
    if not offset or not tensor.numel():
        return empty_like(tensor)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.new_empty(offset + extent).as_strided(tensor.shape, tensor.stride(), offset)


def unowned(tensor: Tensor) -> Tensor:
    """The same elements, in a storage of its own that does not keep their memory allocated."""
    memory = tensor.untyped_storage()
    storage = private.storage_at(memory.data_ptr(), tensor.device, memory.nbytes())
    with torch.inference_mode(False):  # it is used in every mode
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    private.copy_lazy_bits(alias, tensor)
    return alias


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
    """The tensor with its broadcast axes cut to one element, so that it can be copied to."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
