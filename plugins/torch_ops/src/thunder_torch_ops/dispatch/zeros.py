"""Storages of any size that all lie on one block of zeros."""

from __future__ import annotations

import mmap

import torch

from thunder_torch_ops import private


class Zeros:
    """Nothing may write to the storages that it hands out. On the CPU they then take no memory at all."""

    def __init__(self) -> None:
        self._blocks: dict[torch.device, torch.UntypedStorage] = {}
        self._too_large: dict[torch.device, int] = {}

    def has_room(self, nbytes: int, device: torch.device) -> bool:
        block = self._blocks.get(device)
        if block is not None and block.nbytes() >= nbytes:
            return True
        if nbytes >= self._too_large.get(device, nbytes + 1):
            return False
        try:
            self._blocks[device] = _allocate(max(nbytes, mmap.PAGESIZE), device)
        except (OSError, OverflowError, RuntimeError):
            self._too_large[device] = nbytes
            return False
        return True

    def storage(self, nbytes: int, device: torch.device) -> torch.UntypedStorage:
        """A storage of its own, so that no two tensors are taken for views of each other.

        One that is too large for the device has no memory, which serves for a tensor that a fusion never stores.
        """
        if device.type == "meta":
            return torch.UntypedStorage(nbytes, device=device)
        if not self.has_room(nbytes, device):
            return private.storage_without_memory(nbytes, device)
        storage: torch.UntypedStorage = self._blocks[device][:nbytes]
        return storage


def _allocate(nbytes: int, device: torch.device) -> torch.UntypedStorage:
    if device.type != "cpu":
        return torch.zeros(nbytes, dtype=torch.uint8, device=device).untyped_storage()
    # Reading a private mapping commits no page. Reading a shared one, which is the default, would.
    options = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    return torch.frombuffer(mmap.mmap(-1, nbytes, **options), dtype=torch.uint8).untyped_storage()
