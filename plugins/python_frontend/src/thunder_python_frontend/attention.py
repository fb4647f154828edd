"""The switches by which PyTorch chooses a kernel for attention. A program that attends is guarded on them.

The program may set them itself, with `sdpa_kernel`. They are then modes like any other.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch.nn.attention import SDPBackend, sdpa_kernel

from thunder_python_frontend import private, tensors
from thunder_torch_ops.attention.choice import ATTENTION_FUNCTIONS
from thunder_torch_ops.private import (
    ATTENTION_GETTERS,
    ATTENTION_SETTERS,
    attention_order,
    enable_attention_kernels,
    enabled_attention_kernels,
    set_attention_order,
)

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing


def _attend(function: Callable[..., Any], tracing: Tracing, /, *args: Any, **kwargs: Any) -> Any:
    result = tensors.call(tracing, function, args, kwargs)
    # After the call, because PyTorch sets its default order when it first chooses a kernel on a GPU.
    tracing.modes.get(enabled_attention_kernels)
    tracing.modes.get(attention_order)
    if result.is_cuda:
        for query in private.CUDNN_ATTENTION_QUERIES:
            tracing.outside.ambient(query, (), {})
    return result


def _is_enabled(kernel: int, tracing: Tracing) -> bool:
    return kernel in tracing.modes.get(enabled_attention_kernels)


def _enable(kernel: int, tracing: Tracing, is_enabled: Any) -> None:
    kernels = set(tracing.modes.get(enabled_attention_kernels)) - {kernel}
    if tracing.truth(is_enabled):
        kernels.add(kernel)
    tracing.modes.set(enabled_attention_kernels, bytes(sorted(kernels)))


def _get_order(tracing: Tracing) -> list[int]:
    return list(tracing.modes.get(attention_order))


def _set_order(tracing: Tracing, kernels: Any) -> None:
    tracing.modes.set(attention_order, bytes(tracing.plain(kernels)))


def _sdpa_kernel(tracing: Tracing, backends: Any, set_priority: Any = False) -> Any:
    """The generator behind the context manager. PyTorch's own compares native enums, which cannot be traced."""
    backends = tracing.as_list(backends) if type(backends) is list else [backends]
    if not all(type(backend) is SDPBackend for backend in backends):
        tracing.refuse("it gives sdpa_kernel something that is no SDPBackend")
    for backend in backends:
        tracing.outside.ambient(repr, (backend,), {})  # only its type is guarded so far
    kernels = dict.fromkeys(int(backend) for backend in backends if backend != SDPBackend.ERROR)
    return tracing.call(using_kernels, (bytes(sorted(kernels)), bytes(kernels), set_priority), {})


def using_kernels(enabled: bytes, preferred: bytes, set_priority: bool) -> Iterator[dict[Any, Any]]:
    previously_enabled = enabled_attention_kernels()
    enable_attention_kernels(enabled)
    if set_priority:
        previous_order = attention_order()
        set_attention_order(preferred + previous_order.translate(None, preferred))
    try:
        yield {}
    finally:
        enable_attention_kernels(previously_enabled)
        if set_priority:
            set_attention_order(previous_order)


def models() -> dict[Any, Callable[..., Any]]:
    return {
        **{function: functools.partial(_attend, function) for function in ATTENTION_FUNCTIONS},
        **{getter: functools.partial(_is_enabled, kernel) for kernel, getter in enumerate(ATTENTION_GETTERS)},
        **{setter: functools.partial(_enable, kernel) for kernel, setter in enumerate(ATTENTION_SETTERS)},
        inspect.unwrap(sdpa_kernel): _sdpa_kernel,
        private.get_attention_order: _get_order,
        private.set_attention_order: _set_order,
    }
