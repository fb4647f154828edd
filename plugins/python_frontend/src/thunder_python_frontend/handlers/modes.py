"""Handlers for the functions that read and switch grad mode, autocast and inference mode."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from thunder_python_frontend import private
from thunder_python_frontend.handlers import Handlers
from thunder_python_frontend.semantics.plain_values import plain
from thunder_python_frontend.state.modes import SETTINGS, InferenceBlock
from thunder_python_frontend.state.tracing import TracingState


def handlers() -> Handlers:
    """Give the handlers of this module."""

    def get(getter: Callable[..., Any], state: TracingState, *args: Any, **kwargs: Any) -> Any:
        return state.modes.get(getter, *plain(state, (*args, *kwargs.values())))

    def set_(getter: Callable[..., Any], state: TracingState, *args: Any) -> None:
        state.modes.set(getter, *plain(state, args))

    def get_flag(name: str, state: TracingState, *args: Any) -> Any:
        return state.modes.flags.get(name, *plain(state, args))

    def set_flag(name: str, state: TracingState, *args: Any) -> None:
        state.modes.flags.set(name, *plain(state, args))

    return {
        **{getter: functools.partial(get_flag, name) for name, (getter, _) in private.BACKEND_FLAGS.items()},
        **{setter: functools.partial(set_flag, name) for name, (_, setter) in private.BACKEND_FLAGS.items()},
        **{getter: functools.partial(get, getter) for getter in SETTINGS},
        **{setter: functools.partial(set_, getter) for getter, setter in SETTINGS.items()},
        torch.autocast_increment_nesting: lambda state: state.modes.nest_autocast(1),
        torch.autocast_decrement_nesting: lambda state: state.modes.nest_autocast(-1),
        torch.clear_autocast_cache: lambda state: torch.clear_autocast_cache(),
        torch.get_default_dtype: lambda state: torch.get_default_dtype(),
        torch.get_default_device: lambda state: torch.get_default_device(),
        torch.is_inference_mode_enabled: lambda state: state.modes.is_inference(),
        private.InferenceMode: lambda state, is_on: InferenceBlock(is_on),
        InferenceBlock.__enter__: lambda state, block: state.modes.enter_inference(block),
        InferenceBlock.__exit__: lambda state, *_: state.modes.leave_inference(),
    }
