"""A compiled region: its kernels, loaded and compiled, behind the function that launches them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import layout
from thunder_core.handover import Handover
from thunder_triton import library
from thunder_triton.module_code import Code


class Kernels:
    """They are compiled at once, so that a region that Triton refuses can still go to the next executor."""

    def __init__(self, code: Code, device: torch.device) -> None:
        self.code, self.device = code, device
        module = library.load(code.kernels)
        self.functions = {launch.name: module[launch.name] for launch in code.launches}
        with torch.cuda.device(device) if _may_be_another(device) else contextlib.nullcontext():
            self.compiled = [
                module[launch.name].warmup(*map(code.examples.get, launch.parameters), grid=(1,), **launch.options)
                for launch in code.launches
            ]


def make_fusion(name: str, kernels: Kernels, handover: Handover) -> Callable[..., Any]:
    """The function has its text in `source`, and Triton's compiled kernels in `kernels.compiled`."""
    namespace = {"torch": torch, "device": kernels.device, "handover": handover, "fitted": _fitted, "is_lazy": _is_lazy}
    namespace |= kernels.functions
    exec(compile(kernels.code.python, f"<{name}>", "exec"), namespace)
    fusion: Any = namespace.pop("fusion")
    if _may_be_another(kernels.device):
        fusion = _on_device(fusion, kernels.device)
    fusion.source, fusion.kernels = f"{kernels.code.kernels}\n\n{kernels.code.python}\n", kernels
    return fusion


def _may_be_another(device: torch.device) -> bool:
    """Triton launches on the current device, wherever the tensors are."""
    return device.type == "cuda" and torch.cuda.device_count() > 1


def _on_device(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    def fusion(*arguments: Any) -> Any:
        with torch.cuda.device(device):
            return function(*arguments)

    return fusion


def _is_lazy(tensor: torch.Tensor) -> bool:
    """A negated view, or the zeros without memory that autograd can hand out. A kernel sees only the memory."""
    return tensor.is_neg() or not tensor.data_ptr()


def _fitted(
    tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], may_copy: bool
) -> torch.Tensor | None:
    """An argument that is not as the trace predicted, in the layout that the kernels address, if that can be had."""
    if tensor.shape != shape:
        return None
    if layout.same_layout(shape, tensor.stride(), strides) and not _is_lazy(tensor):
        return tensor
    if not may_copy or not layout.is_dense(shape, strides):
        return None
    return tensor.new_empty_strided(shape, strides).copy_(tensor)
