"""Every use of PyTorch's private API in this package."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

InferenceMode = torch._C._InferenceMode  # native, so that Ctrl-C cannot leave it on
TensorBase = torch._C.TensorBase

choose_attention_kernel = torch._fused_sdp_choice
_ATTENTION_KERNELS = ("math", "flash", "mem_efficient", "cudnn", "overrideable")  # by their values in `SDPBackend`
ATTENTION_GETTERS = [getattr(torch._C, f"_get_{name}_sdp_enabled") for name in _ATTENTION_KERNELS]
ATTENTION_SETTERS = [getattr(torch._C, f"_set_sdp_use_{name}") for name in _ATTENTION_KERNELS]


def enabled_attention_kernels() -> bytes:
    return bytes([kernel for kernel, is_enabled in enumerate(ATTENTION_GETTERS) if is_enabled()])


def enable_attention_kernels(kernels: bytes) -> None:
    for kernel, enable in enumerate(ATTENTION_SETTERS):
        enable(kernel in kernels)


def attention_order() -> bytes:
    return bytes(torch._C._get_sdp_priority_order())


def set_attention_order(kernels: bytes) -> None:
    torch._C._set_sdp_priority_order(list(kernels))


class AtenWatcher(TorchDispatchMode):
    """Passes each ATen call through `handler(operator, args, kwargs)`."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first call imports Dynamo, which takes seconds

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(operator, args, kwargs or {})


def named_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in operator._schema.arguments), args)) | kwargs


def written_arguments(operator: Any) -> list[str]:
    return [arg.name for arg in operator._schema.arguments if arg.alias_info is not None and arg.alias_info.is_write]


def is_operator(function: Any) -> bool:
    """Whether this is one of `torch.ops`, or was made by `torch.library.custom_op`."""
    return isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch.library.CustomOpDef))


def operator_name(function: Any) -> str:
    return f"torch.ops.{getattr(function, '_opoverload', function)}"


def fake_result(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A custom operator's result without its values, by its fake kernel. Raises if it has none."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.utils._pytree import tree_map_only

    mode = FakeTensorMode(allow_fallback_kernels=False)
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: mode.from_tensor(tensor.detach()), (args, kwargs))
    with mode:
        return operator(*args, **kwargs)


def is_native_operator(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    modules = (getattr(torch._C, module) for module in ("_VariableFunctions", "_nn", "_linalg", "_special", "_fft"))
    return name not in vars(object) and any(getattr(module, name, None) is function for module in modules)


def storage_identity(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_plain_leaf(tensor: torch.Tensor) -> bool:
    """Whether a gradient for this tensor only ends in its `grad`."""
    return tensor.grad_fn is None and not tensor._backward_hooks and not tensor._post_accumulate_grad_hooks
