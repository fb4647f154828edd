"""Selects the kernel for a call of attention. It is eager's, wherever eager has a fused one that is sound."""

from __future__ import annotations

import torch

from thunder_core import Decline, current_trace
from thunder_torch_ops.attention import limits
from thunder_torch_ops.attention.calls import Attention
from thunder_torch_ops.attention.choice import Kernel
from thunder_torch_ops.autograd_symbols import autograd_grad

_NAMES = {Kernel.FLASH: "flash", Kernel.EFFICIENT: "memory-efficient", Kernel.CUDNN: "cuDNN"}


def select_kernel(call: Attention) -> Kernel | Decline:
    """The first of the allowed kernels that can take a call, or the reasons why none can."""
    if problem := limits.why_no_fused_kernel(call):
        return Decline(problem)
    problems = []
    for kernel in _candidates(call):
        if (problem := _why_not(kernel, call)) is None:
            return kernel
        problems.append(f"the {_NAMES[kernel]} kernel {problem}")
    return Decline(", and ".join(problems) or "PyTorch's switches ask for none of its kernels")


def why_math_is_needed(call: Attention) -> str | None:
    """Why a call must stay on the math kernel, if it must: only that one has a second derivative."""
    if call.choice.kernel is Kernel.MATH and call.is_training:
        creates_graph = (line.args[3] for line in current_trace().bound_symbols if line.sym is autograd_grad)
        if any(creates_graph):
            return "eager runs the math kernel, and the program may take its second derivative"
    return None


def _candidates(call: Attention) -> list[Kernel]:
    """Eager's kernel, and then the others that the switches allow, in their order.

    So a call that eager leaves to the math kernel only for its layout is padded or copied, and fused after all.
    Only PyTorch knows all the limits of cuDNN, so that is no candidate unless eager chose it.
    """
    available = (Kernel.FLASH,) if call.query.device.type == "cpu" else (Kernel.FLASH, Kernel.EFFICIENT)
    chosen = [call.choice.kernel] if call.choice.kernel in _NAMES else []
    return list(dict.fromkeys([*chosen, *(kernel for kernel in call.choice.switches.fused if kernel in available)]))


def _why_not(kernel: Kernel, call: Attention) -> str | None:
    if kernel is Kernel.CUDNN:
        return limits.why_not_cudnn(call, torch.backends.cudnn.version() or 0)
    if kernel is Kernel.EFFICIENT:
        return limits.why_not_efficient(call)
    return limits.why_not_cpu_flash(call) if call.query.device.type == "cpu" else limits.why_not_flash(call)
