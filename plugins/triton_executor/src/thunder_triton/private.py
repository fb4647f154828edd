"""This package's uses of PyTorch's private API. Each is several times as fast as its public form."""

from __future__ import annotations

from collections.abc import Callable

import torch


def allocator() -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """`torch.empty_strided`, on the current CUDA device."""
    return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def stream_getter() -> Callable[[int], int]:
    """`torch.cuda.current_stream(index).cuda_stream`."""
    return torch._C._cuda_getCurrentRawStream


def device_getter() -> Callable[[], int]:
    """`torch.cuda.current_device`."""
    return torch._C._cuda_getDevice
