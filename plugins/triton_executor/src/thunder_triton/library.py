"""Whether Triton can run here."""

from __future__ import annotations

import functools
import importlib.util

import torch

_OLDEST_CAPABILITY = (8, 0)


@functools.cache
def why_unavailable() -> str | None:
    """Why Triton cannot run in this process, if it cannot."""
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "there is no CUDA device: it needs an NVIDIA GPU, its driver and a CUDA build of PyTorch"
    if importlib.util.find_spec("triton") is None:
        return "Triton is missing: a CUDA build of PyTorch for Linux brings it, or pip install triton"
    return None


def why_not_on(device: torch.device) -> str | None:
    """Why Triton cannot run on a device, if it cannot."""
    is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < _OLDEST_CAPABILITY
    return "Triton needs compute capability 8.0" if is_old else None
