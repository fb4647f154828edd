"""A slow mode that catches stray writes: with `THUNDER_CPU_GUARD_ZONES=1`, each buffer lies between known bytes."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from thunder_cpu.private import is_plain
from thunder_cpu.runtime.launcher import Status

ZONE_BYTES = 256
FILLER = 0xFF  # as floats these bytes are NaN, so a stray read tends to show too


def are_enabled() -> bool:
    """Whether `THUNDER_CPU_GUARD_ZONES` is set."""
    return os.environ.get("THUNDER_CPU_GUARD_ZONES", "0") != "0"


def guarded(kernel: Callable[..., int]) -> Callable[..., int]:
    """Run the kernel on copies of its tensors that lie between zones, and then copy back what it has changed."""

    def run(*arguments: Any) -> int:
        tensors = {n: a for n, a in enumerate(arguments) if isinstance(a, torch.Tensor) and is_plain(a) and a.numel()}
        memories = {position: _bytes_of(tensor) for position, tensor in tensors.items()}
        before = {position: memory.clone() for position, memory in memories.items()}
        padded = {
            n: torch.nn.functional.pad(memory, (ZONE_BYTES, ZONE_BYTES), value=FILLER) for n, memory in before.items()
        }
        moved = list(arguments)
        for position, tensor in tensors.items():
            moved[position] = padded[position][ZONE_BYTES:].view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
        status = kernel(*moved)
        for position, memory in memories.items():
            front, after, back = padded[position].split([ZONE_BYTES, len(memory), ZONE_BYTES])
            if (front != FILLER).any() or (back != FILLER).any():
                return Status.STRAY_WRITE
            memory.copy_(after.where(after != before[position], memory))
        return status

    return run


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    start = int(tensor.storage_offset()) * tensor.itemsize
    size = count * tensor.itemsize
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage(), start, (size,), (1,))
