"""The record that holds the parts of one tracing, for the functions that follow Python's semantics."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import attrs
import torch

from thunder_python_frontend.guards.prologue import Prologue
from thunder_python_frontend.recording.recorder import Recorder
from thunder_python_frontend.state.arrays import Arrays
from thunder_python_frontend.state.backward import Backward
from thunder_python_frontend.state.classes import Classes
from thunder_python_frontend.state.cursor import Cursor
from thunder_python_frontend.state.effects import Effects
from thunder_python_frontend.state.externals import Externals
from thunder_python_frontend.state.inputs import Inputs
from thunder_python_frontend.state.modes import Modes
from thunder_python_frontend.state.routing import Routing
from thunder_python_frontend.state.scopes import Scopes
from thunder_python_frontend.state.shadows import Shadows
from thunder_python_frontend.state.subclasses import Subclasses


@attrs.frozen
class TensorFields:
    """What the program has done with `.grad` and `.data`. Each entry holds its tensor, so that no id is reused."""

    grads: dict[int, tuple[torch.Tensor, Any]] = attrs.Factory(dict)  # of the tensors made during the call
    data_aliases: dict[int, tuple[torch.Tensor, torch.Tensor]] = attrs.Factory(dict)  # each `.data`, with its tensor


@attrs.define(eq=False, slots=False)
class TracingState:
    """The parts of one run of a function on examples.

    `call(function, args, kwargs)` traces any call. It is the one way back up to the interpreter, which Python's
    semantics need wherever they run a special method or a descriptor.
    """

    call: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
    cursor: Cursor
    recorder: Recorder
    prologue: Prologue
    inputs: Inputs
    externals: Externals
    shadows: Shadows
    classes: Classes
    arrays: Arrays
    effects: Effects
    modes: Modes
    scopes: Scopes
    backward: Backward
    routing: Routing
    tensor_fields: TensorFields = attrs.Factory(TensorFields)
    subclasses: Subclasses = attrs.Factory(Subclasses)
    _seen: set[Hashable] = attrs.Factory(set)

    def fall_back(self, reason: str) -> NoReturn:
        """Stop tracing, so that the function runs as Python."""
        self.cursor.fall_back(reason)

    def first_time(self, *key: Hashable) -> bool:
        """Whether this tracing has not been asked about `key` before."""
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new
