"""Guards PyTorch's thread-local modes as they are when the call begins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunder_python_frontend import private
from thunder_python_frontend.codegen.operands import Pinned
from thunder_python_frontend.codegen.script import Script
from thunder_python_frontend.codegen.sources import Attribute, Call
from thunder_python_frontend.guards.conditions import Equals, IsFalse, IsSame
from thunder_torch_ops.autocast import autocast_state


def unusual_modes() -> tuple[Any, ...]:
    """Read the modes that a check of tensors would otherwise cover. This is slow."""
    return private.foreign_mode(), autocast_state(), torch.is_inference_mode_enabled(), torch.get_default_device()


def is_capturing() -> bool:
    """Whether the caller is capturing a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def ask_torch(query: Callable[[], Any]) -> Call:
    """Make the source that calls a function of `torch`, under its public name."""
    return Call(Pinned(query, f"torch.{query.__name__}"))


def guard_modes(prologue: Script, *, has_checked_tensors: bool, records_gradients: bool) -> None:
    """Guard the modes as they are now. The check of the tensors covers most of them at no cost."""
    prologue.check(IsSame(ask_torch(torch.is_grad_enabled), torch.is_grad_enabled()))
    prologue.check(IsSame(ask_torch(torch.get_default_dtype), torch.get_default_dtype()))
    if torch.cuda.is_initialized() and torch.cuda.device_count() > 1:  # `device="cuda"` means the current one
        current_device = Pinned(private.current_cuda_device, "current_device")
        prologue.check(Equals(Call(current_device), private.current_cuda_device()))
    if records_gradients:
        prologue.check(IsFalse(ask_torch(torch.is_anomaly_enabled)))
    if private.has_function_mode() or not has_checked_tensors:
        prologue.check(Equals(Call(unusual_modes), unusual_modes()))
        return
    prologue.check(Equals(Attribute(Pinned(private.FORWARD_AD, "forward_ad"), private.FORWARD_AD_LEVEL), -1))
    prologue.check(IsFalse(Call(Pinned(private.has_function_mode, "has_mode"))))
    if autocast_state():
        prologue.check(Equals(Call(autocast_state), autocast_state()))
    elif torch.accelerator.current_accelerator() is not None:  # the tensors' keys cover only their own devices
        prologue.check(IsFalse(Call(Pinned(private.is_any_autocast_enabled, "is_any_autocast_enabled"))))


def describe_modes() -> dict[str, str]:
    """Describe the modes in words, so that a recompilation can name the one that changed."""
    return {
        "grad mode": "on" if torch.is_grad_enabled() else "off",
        "inference mode": "on" if torch.is_inference_mode_enabled() else "off",
        "autocast": ", ".join(f"{dtype} on {device}" for device, dtype in autocast_state()) or "off",
        "the default dtype": str(torch.get_default_dtype()),
    }
