"""PyTorch's thread-local modes: guarded as they are on entry, really switched while tracing, and restored after."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_core import Storage
from thunder_core.pytree import tree_leaves
from thunder_python_frontend import private
from thunder_python_frontend.files import is_installed_file
from thunder_python_frontend.script import Pinned, Script
from thunder_torch_ops import private as torch_private
from thunder_torch_ops.autocast import autocast_state

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

# Each getter with its setter, which takes the getter's arguments and then the value.
SETTINGS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.is_grad_enabled: private.set_grad_enabled,
    torch.is_autocast_enabled: torch.set_autocast_enabled,
    torch.get_autocast_dtype: torch.set_autocast_dtype,
    torch.is_autocast_cache_enabled: torch.set_autocast_cache_enabled,
    torch_private.enabled_attention_kernels: torch_private.enable_attention_kernels,
    torch_private.attention_order: torch_private.set_attention_order,
}


def unusual_modes() -> tuple[Any, ...]:
    """Everything that a call with no tensors to check, or under a mode, has to look at. It is slow."""
    return private.foreign_mode(), autocast_state(), torch.is_inference_mode_enabled(), torch.get_default_device()


def is_capturing() -> bool:
    """Whether the caller is capturing a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def guard_modes(prologue: Script, *, has_checked_tensors: bool, records_gradients: bool) -> None:
    """Guard the modes as they are now. The check of the tensors covers most of them at no cost."""
    prologue.location = None
    prologue.check("{0}() is not {1}", _named(torch.is_grad_enabled), torch.is_grad_enabled())
    prologue.check("{0}() is not {1}", _named(torch.get_default_dtype), torch.get_default_dtype())
    if torch.cuda.is_initialized() and torch.cuda.device_count() > 1:  # `device="cuda"` means the current one
        prologue.check(
            "{0}() != {1}", Pinned(private.current_cuda_device, "current_device"), private.current_cuda_device()
        )
    if records_gradients:
        prologue.check("{0}()", _named(torch.is_anomaly_enabled))
    if private.has_function_mode() or not has_checked_tensors:
        prologue.check("{0}() != {1}", unusual_modes, unusual_modes())
        return
    level = f"{{0}}.{private.FORWARD_AD_LEVEL} >= 0 or {{1}}()"
    prologue.check(level, Pinned(private.FORWARD_AD, "forward_ad"), Pinned(private.has_function_mode, "has_mode"))
    if autocast_state():
        prologue.check("{0}() != {1}", autocast_state, autocast_state())
    elif torch.accelerator.current_accelerator() is not None:  # the tensors speak for their own devices only
        prologue.check("{0}()", Pinned(private.is_any_autocast_enabled, "is_any_autocast_enabled"))


def describe_modes() -> dict[str, str]:
    return {
        "grad mode": "on" if torch.is_grad_enabled() else "off",
        "inference mode": "on" if torch.is_inference_mode_enabled() else "off",
        "autocast": ", ".join(f"{dtype} on {device}" for device, dtype in autocast_state()) or "off",
        "the default dtype": str(torch.get_default_dtype()),
    }


def _named(function: Callable[..., Any]) -> Pinned:
    return Pinned(function, f"torch.{function.__name__}")


class InferenceBlock:
    """Stands for PyTorch's native guard of inference mode. Its methods have models."""

    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on

    def __enter__(self) -> None: ...

    def __exit__(self, *exception: Any) -> None: ...


def as_inference_tensor(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode():
        return tensor.new_empty(0).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )


class Modes:
    """The switches that the traced program makes."""

    def __init__(self, tracing: Tracing) -> None:
        self.tracing = tracing
        self._initial: dict[tuple[Callable[..., Any], tuple[Any, ...]], Any] = {}
        self._autocast_depth = 0
        self._outer_grad_modes: list[bool] = []  # of the open inference_mode blocks
        self._inference_storages: set[Storage] = set()

    def get(self, getter: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args = self.tracing.plain((*args, *kwargs.values()))
        if getter is torch.is_autocast_enabled:
            args = args or ("cuda",)
        site = self.tracing.site
        if self.tracing.is_in_backward and site is not None and not is_installed_file(site.code.co_filename):
            self.tracing.refuse("a custom backward asks for a mode, which may be another when it runs")
        if (getter, args) in self._initial or getter is torch.is_grad_enabled:
            return getter(*args)
        return self.tracing.outside.ambient(getter, args, {})

    def set(self, getter: Callable[..., Any], *args: Any) -> None:
        *where, value = self.tracing.plain(args)
        if (getter, tuple(where)) not in self._initial:
            is_guarded = getter is torch.is_grad_enabled
            initial = getter() if is_guarded else self.tracing.outside.ambient(getter, tuple(where), {})
            self._initial[getter, tuple(where)] = initial
        SETTINGS[getter](*where, value)

    def nest_autocast(self, step: int) -> int:
        self._autocast_depth += step
        return torch.autocast_increment_nesting() if step > 0 else torch.autocast_decrement_nesting()

    def enter_inference(self, block: InferenceBlock) -> None:
        """Inside, inference mode is traced as `no_grad`. The epilogue marks the tensors that it made."""
        if not block.is_on:
            self.tracing.refuse("it turns inference mode off")
        self._outer_grad_modes.append(torch.is_grad_enabled())
        self.set(torch.is_grad_enabled, False)

    def leave_inference(self) -> None:
        self.set(torch.is_grad_enabled, self._outer_grad_modes.pop())

    def is_inference(self) -> bool:
        return bool(self._outer_grad_modes) or torch.is_inference_mode_enabled()

    def note_results(self, args: Any, result: Any) -> None:
        if self._outer_grad_modes:
            self._inference_storages |= self._storages(result) - self._storages(args)

    def is_inference_tensor(self, tensor: torch.Tensor) -> bool:
        return bool(self._inference_storages) and self._storages(tensor) <= self._inference_storages

    def _storages(self, tree: Any) -> builtins.set[Storage]:
        tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
        return {self.tracing.recorder.proxy_of(tensor).storage for tensor in tensors}

    def log_net_changes(self) -> None:
        if self._autocast_depth or self._outer_grad_modes:
            self.tracing.refuse("it leaves an autocast or inference_mode block open")
        for (getter, where), initial in self._initial.items():
            if (value := getter(*where)) != initial:
                self.tracing.log_write("a mode of PyTorch", "{0}(*{1})", SETTINGS[getter], (*where, value))

    def restore(self) -> None:
        for (getter, where), initial in self._initial.items():
            SETTINGS[getter](*where, initial)
        while self._autocast_depth:
            self.nest_autocast(-1 if self._autocast_depth > 0 else 1)


def models() -> dict[Any, Callable[..., Any]]:
    def get(getter: Callable[..., Any], tracing: Tracing, *args: Any, **kwargs: Any) -> Any:
        return tracing.modes.get(getter, *args, **kwargs)

    def set_(getter: Callable[..., Any], tracing: Tracing, *args: Any) -> None:
        tracing.modes.set(getter, *args)

    return {
        **{getter: functools.partial(get, getter) for getter in SETTINGS},
        **{setter: functools.partial(set_, getter) for getter, setter in SETTINGS.items()},
        torch.autocast_increment_nesting: lambda tracing: tracing.modes.nest_autocast(1),
        torch.autocast_decrement_nesting: lambda tracing: tracing.modes.nest_autocast(-1),
        torch.clear_autocast_cache: lambda tracing: torch.clear_autocast_cache(),
        torch.get_default_dtype: lambda tracing: torch.get_default_dtype(),
        torch.get_default_device: lambda tracing: torch.get_default_device(),
        torch.is_inference_mode_enabled: lambda tracing: tracing.modes.is_inference(),
        private.InferenceMode: lambda tracing, is_on: InferenceBlock(is_on),
        InferenceBlock.__enter__: lambda tracing, block: tracing.modes.enter_inference(block),
        InferenceBlock.__exit__: lambda tracing, *_: tracing.modes.leave_inference(),
    }
