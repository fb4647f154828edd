"""All that this package takes from PyTorch's private API and object layout. The layout is checked before it is used."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_guards: Any = torch._C._dynamo.guards  # a part of the C extension, so this does not import Dynamo

empty_strided: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor] = _guards._empty_strided_cpu


def view_of(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    """A tensor on the same storage, which autograd does not know to be a view."""
    return _guards._reinterpret_tensor(tensor, shape, strides, 0)


def storage_references(storage: torch.UntypedStorage) -> tuple[int, int]:
    """How many references C++ and Python hold."""
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


def is_copy_on_write(tensor: torch.Tensor) -> bool:
    """Whether the tensor shares its memory with a lazy clone."""
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def mark_written(tensors: tuple[torch.Tensor, ...]) -> None:
    """Bump version counters, as an in-place operator would."""
    torch._C._increment_version(tensors)


class TensorLayout(NamedTuple):
    """The places in a tensor object that native code reads."""

    handle_offset: int  # in a Python tensor, of what PyTorch's C functions take as a tensor
    keys_offset: int  # in the C++ tensor, of its dispatch keys
    plain_keys: int  # a tensor with any other key is not just numbers in CPU memory: sparse, negated, batched...


@functools.cache
def tensor_layout() -> TensorLayout | None:
    """Find the offsets of `TensorLayout`, or give `None` if this PyTorch keeps those fields elsewhere."""
    with torch.inference_mode(False), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        plain = empty_strided((2,), (1,), torch.float32)
        samples = (plain, plain._neg_view())
    handle_offset = object.__basicsize__
    if any(_word(id(tensor) + handle_offset) != tensor._cdata for tensor in samples):
        return None
    keys = [torch._C._dispatch_keys(tensor).raw_repr() for tensor in samples]
    for offset in range(0, 184, 8):
        if [_word(tensor._cdata + offset) for tensor in samples] == keys:
            return TensorLayout(handle_offset, offset, keys[0])
    return None


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is only numbers in CPU memory, which native code may read as they are."""
    layout = tensor_layout()
    if layout is None or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return not torch._C._dispatch_keys(tensor).raw_repr() & ~layout.plain_keys


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value
