"""Devices. They are torch's own."""

import enum
from typing import Any

import torch

__all__ = ["Device", "DeviceType", "to_device", "to_torch_device"]

Device = torch.device


class DeviceType(enum.StrEnum):
    """Each equals the `type` of such a device."""

    CPU = "cpu"
    CUDA = "cuda"
    META = "meta"


def to_device(value: Any) -> torch.device | None:
    """The device that a string names, or that a tensor or a proxy is on. `None` stays `None`."""
    return None if value is None else torch.device(getattr(value, "device", value))


to_torch_device = to_device
