"""Handlers for attention, and for the switches by which PyTorch chooses its kernel.

A program that attends is guarded on the switches. If it sets them itself, with `sdpa_kernel`, they act as modes.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel

from thunder_python_frontend import private
from thunder_python_frontend.handlers import Handlers
from thunder_python_frontend.semantics import operators, tensors
from thunder_python_frontend.semantics.plain_values import plain
from thunder_python_frontend.state.tracing import TracingState
from thunder_torch_ops.attention.choice import ATTENTION_FUNCTIONS
from thunder_torch_ops.private import (
    ATTENTION_GETTERS,
    ATTENTION_SETTERS,
    attention_order,
    enable_attention_kernels,
    enabled_attention_kernels,
    set_attention_order,
)


def _attend(function: Callable[..., Any], state: TracingState, /, *args: Any, **kwargs: Any) -> Any:
    result = tensors.call(state, function, args, kwargs)
    # After the call, because PyTorch sets its default order when it first chooses a kernel on a GPU.
    state.modes.get(enabled_attention_kernels)
    state.modes.get(attention_order)
    if result.is_cuda:
        for query in private.CUDNN_ATTENTION_QUERIES:
            state.externals.guarded_call(query, (), {})
    return result


def _is_enabled(kernel: int, state: TracingState) -> bool:
    return kernel in state.modes.get(enabled_attention_kernels)


def _enable(kernel: int, state: TracingState, is_enabled: Any) -> None:
    kernels = set(state.modes.get(enabled_attention_kernels)) - {kernel}
    if operators.truth(state, is_enabled):
        kernels.add(kernel)
    state.modes.set(enabled_attention_kernels, bytes(sorted(kernels)))


def _get_order(state: TracingState) -> list[int]:
    return list(state.modes.get(attention_order))


def _set_order(state: TracingState, kernels: Any) -> None:
    state.modes.set(attention_order, bytes(plain(state, kernels)))


def _sdpa_kernel(state: TracingState, backends: Any, set_priority: Any = False) -> Any:
    """Stand for the generator behind `sdpa_kernel`, which compares native enums and so cannot be traced."""
    backends = operators.as_list(state, backends) if type(backends) is list else [backends]
    if not all(type(backend) is SDPBackend for backend in backends):
        state.fall_back("it gives sdpa_kernel something that is no SDPBackend")
    for backend in backends:
        state.externals.guarded_call(repr, (backend,), {})  # only its type is guarded so far
    kernels = dict.fromkeys(int(backend) for backend in backends if backend != SDPBackend.ERROR)
    return state.call(using_kernels, (bytes(sorted(kernels)), bytes(kernels), set_priority), {})


def using_kernels(enabled: bytes, preferred: bytes, set_priority: bool) -> Iterator[dict[Any, Any]]:
    """Enable some kernels for the length of a `with` block. This is traced in place of `sdpa_kernel`."""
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


def handlers() -> Handlers:
    """Give the handlers of this module."""
    return {
        **{function: functools.partial(_attend, function) for function in ATTENTION_FUNCTIONS},
        **{getter: functools.partial(_is_enabled, kernel) for kernel, getter in enumerate(ATTENTION_GETTERS)},
        **{setter: functools.partial(_enable, kernel) for kernel, setter in enumerate(ATTENTION_SETTERS)},
        inspect.unwrap(sdpa_kernel): _sdpa_kernel,
        private.get_attention_order: _get_order,
        private.set_attention_order: _set_order,
    }
