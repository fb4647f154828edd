"""Every use of PyTorch's private API in this package."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_C = torch._C

copy_each = torch._foreach_copy_  # one launch for a list of dense tensors of one dtype
storage_at = _C._construct_storage_from_data_pointer  # (address, device, bytes); it does not own its memory
count_users = _C._storage_Use_Count  # takes a `storage_id`


def storage_id(storage: torch.UntypedStorage) -> int:
    """What `count_users` takes for a storage."""
    return storage._cdata


def copy_lazy_bits(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy the flags by which a tensor reads as the conjugate or the negative of its memory."""
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())


def has_saved_tensor_hooks() -> bool:
    """Whether `saved_tensors_hooks` are active."""
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


_SETTINGS = (
    _C._get_deterministic_algorithms,
    _C._get_deterministic_algorithms_warn_only,
    _C._get_deterministic_fill_uninitialized_memory,
    _C._get_cublas_allow_fp16_reduced_precision_reduction,
    _C._get_cublas_allow_bf16_reduced_precision_reduction,
    _C._get_cublas_allow_fp16_accumulation,
    _C._get_blas_preferred_backend,
    _C._get_linalg_preferred_backend,
    _C._get_cudnn_enabled,
    _C._get_cudnn_benchmark,
    _C._get_cudnn_deterministic,
    _C._get_math_sdp_allow_fp16_bf16_reduction,
)
_precision = _C._get_fp32_precision_getter  # the older getters of TF32 raise once the newer setters have been used


def kernel_settings() -> tuple[Hashable, ...]:
    """The global settings by which PyTorch chooses kernels. Those of attention are not here: the entry guards them."""
    return _precision("cuda", "matmul"), _precision("cuda", "conv"), *[get() for get in _SETTINGS]


def raw_stream(device: torch.device) -> int:
    """The handle of a device's current stream."""
    return _C._cuda_getCurrentRawStream(device.index)


def clear_cublas_workspaces() -> None:
    """Free the workspaces that PyTorch keeps for cuBLAS."""
    _C._cuda_clearCublasWorkspaces()


def stop_allocating_to(pool: Any, device: torch.device) -> None:
    """End the routing of a device's allocations to a pool."""
    _C._cuda_endAllocateToPool(device.index, pool)


class OperatorWatcher(TorchDispatchMode):
    """Shows `notice` each ATen call of this thread, with its arguments, before it runs."""

    def __init__(self, notice: Callable[[Any, tuple[Any, ...], dict[str, Any]], None]) -> None:
        super().__init__()
        self._notice = notice

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import Dynamo

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._notice(operator, args, kwargs or {})
        return operator(*args, **kwargs or {})
