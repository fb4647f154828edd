"""A private copy of a storage that costs only as much as is used of it."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import torch

from thunder_torch_ops import private
from thunder_torch_ops.dispatch.calls import Selection

__all__ = ["Geometry", "Overlay"]

BLOCK = 4096  # bytes that are copied together
_COPIED_AT_ONCE = 16 * BLOCK  # for a storage up to this size, finding the blocks takes longer than copying all
_BLOCKS_IN_A_STEP = 1024


class Geometry(NamedTuple):
    """How a tensor lies in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    is_conj: bool = False
    is_neg: bool = False

    @staticmethod
    def of(tensor: torch.Tensor) -> Geometry:
        offset = int(tensor.storage_offset())
        return Geometry(tensor.dtype, tuple(tensor.shape), tensor.stride(), offset, tensor.is_conj(), tensor.is_neg())

    @property
    def nbytes(self) -> int:
        """The least that its storage must hold."""
        if 0 in self.shape:
            return 0
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        return (last + 1) * self.dtype.itemsize

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.strides)
        if self.is_conj or self.is_neg:
            private.set_lazy_signs(tensor, self.is_conj, self.is_neg)
        return tensor

    def addresses(self, device: torch.device, selection: Selection) -> torch.Tensor:
        """The positions in the storage of the selected elements."""
        total = selection(torch.tensor(self.offset, device=device).expand(self.shape))
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides)):
            steps = torch.arange(size, device=device) * stride
            total = total + selection(steps.view(-1, *[1] * (len(self.shape) - axis - 1)).expand(self.shape))
        return total


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return Geometry(torch.uint8, (storage.nbytes(),), (1,)).on(storage)


class Overlay:
    """Memory whose blocks are copied from the original when they are first asked for.

    The operating system commits no page that is never touched. With `is_own`, the storage itself is used.
    """

    def __init__(self, original: torch.UntypedStorage, *, is_own: bool = False) -> None:
        self.storage = original
        self._missing: torch.Tensor | None = None
        if is_own:
            return
        source = _as_bytes(original)
        if len(source) <= _COPIED_AT_ONCE:
            self.storage = source.clone().untyped_storage()
            return
        target = torch.empty_like(source)
        self.storage = target.untyped_storage()
        in_blocks = len(source) - len(source) % BLOCK
        target[in_blocks:] = source[in_blocks:]
        self._source = source[:in_blocks].view(-1, BLOCK)
        self._target = target[:in_blocks].view(-1, BLOCK)
        self._missing = torch.ones(len(self._source) + 1, dtype=torch.bool, device=source.device)
        self._missing[-1] = False

    def fetch(self, geometry: Geometry, selection: Selection | None = None) -> None:
        """Copy the elements of a tensor, or the selected ones, unless that has been done."""
        if self._missing is None or 0 in geometry.shape:
            return
        blocks = self._blocks(geometry, selection, len(self._missing))
        blocks = blocks[self._missing[blocks]].unique()
        for some in blocks.split(_BLOCKS_IN_A_STEP):
            self._target[some] = self._source[some]
        self._missing[blocks] = False

    def completed(self) -> torch.UntypedStorage:
        """The storage, with all of it copied."""
        self.fetch(Geometry(torch.uint8, (self.storage.nbytes(),), (1,)))
        return self.storage

    def _blocks(self, geometry: Geometry, selection: Selection | None, count: int) -> torch.Tensor:
        device = self.storage.device
        in_a_block = BLOCK // geometry.dtype.itemsize
        if selection is not None:
            with contextlib.suppress(IndexError, RuntimeError):  # the operator itself reports a bad index
                return geometry.addresses(device, selection).flatten() // in_a_block
        addresses = torch.tensor([geometry.offset], device=device)
        axes = sorted((stride, size) for size, stride in zip(geometry.shape, geometry.strides) if stride and size > 1)
        while len(axes) > 1 and axes[1][0] == axes[0][0] * axes[0][1]:  # they act as one axis
            axes[:2] = [(axes[0][0], axes[0][1] * axes[1][1])]
        for number, (stride, size) in enumerate(axes):
            # Along the innermost axis one element of each block will do, if the last is among them.
            step = max(in_a_block // stride, 1) if number == 0 else 1
            if len(addresses) * size // step > 4 * count:
                return torch.arange(count, device=device)
            positions = torch.arange(0, size + step - 1, step, device=device).clamp_(max=size - 1)
            addresses = (addresses[:, None] + positions * stride).flatten()
        return addresses // in_a_block
