"""Switches PyTorch's thread-local modes for real while tracing, and restores them afterwards."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core import Storage
from thunder_core.pytree import tree_leaves
from thunder_python_frontend import private
from thunder_python_frontend.codegen.sources import Call
from thunder_python_frontend.recording.recorder import Recorder
from thunder_python_frontend.state.backward import Backward
from thunder_python_frontend.state.cursor import Cursor
from thunder_python_frontend.state.effects import Effects
from thunder_python_frontend.state.externals import Externals
from thunder_python_frontend.state.flags import Flags
from thunder_torch_ops import private as torch_private

# Each getter with its setter, which takes the getter's arguments and then the value.
SETTINGS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.is_grad_enabled: private.set_grad_enabled,
    torch.is_autocast_enabled: torch.set_autocast_enabled,
    torch.get_autocast_dtype: torch.set_autocast_dtype,
    torch.is_autocast_cache_enabled: torch.set_autocast_cache_enabled,
    torch_private.enabled_attention_kernels: torch_private.enable_attention_kernels,
    torch_private.attention_order: torch_private.set_attention_order,
}


class InferenceBlock:
    """Stands for PyTorch's native guard of inference mode. Its methods have handlers."""

    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on

    def __enter__(self) -> None: ...

    def __exit__(self, *exception: Any) -> None: ...


def as_inference_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Give an inference tensor on the same memory. Epilogues call this."""
    with torch.inference_mode():
        return tensor.new_empty(0).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )


class Modes:
    """The modes that the traced program reads and switches. Arguments of the methods are plain values."""

    def __init__(
        self, cursor: Cursor, externals: Externals, effects: Effects, backward: Backward, recorder: Recorder
    ) -> None:
        self._cursor = cursor
        self._externals = externals
        self._effects = effects
        self._backward = backward
        self._recorder = recorder
        self._initial: dict[tuple[Callable[..., Any], tuple[Any, ...]], Any] = {}
        self.flags = Flags(externals, effects)
        self._autocast_depth = 0
        self._outer_grad_modes: list[bool] = []  # of the open inference_mode blocks
        self._inference_storages: set[Storage] = set()

    def get(self, getter: Callable[..., Any], *args: Any) -> Any:
        """Read a mode. One that the program has not set is guarded."""
        if getter is torch.is_autocast_enabled:
            args = args or ("cuda",)
        if self._backward.is_running and self._cursor.is_in_users_code:
            self._cursor.fall_back("a custom backward asks for a mode, which may be another when it runs")
        if (getter, args) in self._initial or getter is torch.is_grad_enabled:
            return getter(*args)
        return self._externals.guarded_call(getter, args, {})

    def set(self, getter: Callable[..., Any], *args: Any) -> None:
        """Switch the mode that `getter` reads. The last argument is the new value."""
        *where, value = args
        if (getter, tuple(where)) not in self._initial:
            is_guarded = getter is torch.is_grad_enabled
            initial = getter() if is_guarded else self._externals.guarded_call(getter, tuple(where), {})
            self._initial[getter, tuple(where)] = initial
        SETTINGS[getter](*where, value)

    def nest_autocast(self, step: int) -> int:
        """Enter (1) or leave (-1) a level of autocast."""
        self._autocast_depth += step
        return torch.autocast_increment_nesting() if step > 0 else torch.autocast_decrement_nesting()

    def enter_inference(self, block: InferenceBlock) -> None:
        """Enter inference mode, which is traced as `no_grad`. The epilogue marks the tensors made in it."""
        if not block.is_on:
            self._cursor.fall_back("it turns inference mode off")
        self._outer_grad_modes.append(torch.is_grad_enabled())
        self.set(torch.is_grad_enabled, False)

    def leave_inference(self) -> None:
        """Leave the innermost block of inference mode."""
        self.set(torch.is_grad_enabled, self._outer_grad_modes.pop())

    def is_inference(self) -> bool:
        """Whether the program is in inference mode."""
        return bool(self._outer_grad_modes) or torch.is_inference_mode_enabled()

    def note_results(self, args: Sequence[Any], result: object) -> None:
        """Remember the memory that an operator has allocated in a block of inference mode."""
        if self._outer_grad_modes:
            self._inference_storages |= self._storages(result) - self._storages(args)

    def is_inference_tensor(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor was made in a block of inference mode."""
        return bool(self._inference_storages) and self._storages(tensor) <= self._inference_storages

    def _storages(self, tree: Any) -> builtins.set[Storage]:
        tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
        return {self._recorder.proxy_of(tensor).storage for tensor in tensors}

    def log_net_changes(self) -> None:
        """Have the epilogue switch the modes that the program leaves changed."""
        if self._autocast_depth or self._outer_grad_modes:
            self._cursor.fall_back("it leaves an autocast or inference_mode block open")
        self.flags.log_net_changes()
        for (getter, where), initial in self._initial.items():
            if (value := getter(*where)) != initial:
                self._effects.log_write("a mode of PyTorch", Call(SETTINGS[getter], (*where, value)))

    def restore(self) -> None:
        """Put every mode back as it was before tracing."""
        for (getter, where), initial in self._initial.items():
            SETTINGS[getter](*where, initial)
        while self._autocast_depth:
            self.nest_autocast(-1 if self._autocast_depth > 0 else 1)
