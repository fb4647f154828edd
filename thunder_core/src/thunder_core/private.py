"""Every use of PyTorch's private API in this package."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

__all__ = [
    "hidden_from_dynamo", "is_hooked_view", "top_saved_tensor_hooks",
]  # fmt: skip

Function = TypeVar("Function")


def hidden_from_dynamo(function: Function) -> Function:
    """Have `torch.compile` leave a function, and all that it calls, as they are. Dynamo would compile our compiler.

    `torch.compiler.disable` does the same, but imports Dynamo and costs each call a wrapper.
    """
    hidden: Any = function
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(hidden.__code__, frames._FrameExecStrategy(skip, skip))
    hidden._torchdynamo_disable = True
    return function


def open_to_export(hidden: Function, original: Callable[..., Any]) -> Function:
    """Have a strict `torch.export` trace `original` in place of a function that is hidden from Dynamo."""
    plain: Any = hidden
    same: Any = types.FunctionType(plain.__code__, plain.__globals__, closure=plain.__closure__)

    def seen_by_dynamo(*args: Any, **kwargs: Any) -> Any:
        # The Dynamo of PyTorch 2.10 takes the public `is_exporting()` for true under `torch.compile` too.
        return original(*args, **kwargs) if torch.compiler._is_exporting_flag else same(*args, **kwargs)

    same._torchdynamo_disable = vars(plain).pop("_torchdynamo_disable")
    plain._torchdynamo_inline = seen_by_dynamo
    return hidden


profiler_state = vars(torch.autograd.profiler)
IS_PROFILING = "_is_profiler_enabled"
"""The key in `profiler_state` of whether `torch.profiler` or `emit_nvtx` is on. A call would take thrice as long."""

set_grad_enabled = torch._C._set_grad_enabled  # the public class costs a microsecond
top_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks  # called with True
"""Called with `True`, it gives the hooks for saved tensors that are in force, or `None`."""


def ends_a_recomputation(error: BaseException) -> bool:
    """Whether `torch.utils.checkpoint` raised this, because it has all that it needs."""
    return type(error).__name__ == "_StopRecomputationError"


def is_hooked_view(tensor: torch.Tensor) -> bool:
    """Whether it is a view whose gradient a hook or `retain_grad` may see on the way to its base.

    The hooks of a view between the two cannot be asked for, so a view that is made in several steps counts.
    """
    if tensor._base is None or tensor.grad_fn is None:
        return False
    parent = tensor.grad_fn.next_functions[0][0]
    return bool(tensor._backward_hooks) or tensor.retains_grad or parent is not tensor._base.grad_fn


def name_of_aten_operator(value: Any) -> str | None:
    """Its path below `torch.ops`, if it is one of PyTorch's own operators. What another library's does may change."""
    is_operator = issubclass(type(value), (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
    return str(value) if is_operator and str(value).startswith("aten.") else None
