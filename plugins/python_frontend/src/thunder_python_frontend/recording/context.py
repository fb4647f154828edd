"""The part of the recorder that queries and autograd's functions use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import attrs
import torch

from thunder_core import Builder, Storage, Symbol, TensorProxy, Trace
from thunder_python_frontend.recording.examples import Examples


@attrs.frozen
class Level:
    """A transform of `torch.func`, or a dual level, that the program has entered."""

    entry: Symbol
    had_grad_enabled: bool
    start: int  # the position of its first line


@attrs.define
class AutogradNotes:
    """What the program has done with autograd so far."""

    new_leaves: list[torch.Tensor] = attrs.Factory(list)  # those on which it has called `requires_grad_`
    has_hooks: bool = False
    # For each custom function: its position in the trace, and the memory that its backward reads without saving it.
    read_by_backward: list[tuple[int, set[Storage]]] = attrs.Factory(list)
    levels: list[Level] = attrs.Factory(list)  # those that are open
    has_transforms: bool = False
    may_make_variables: bool = False  # whether `requires_grad_` is being called by a transform itself


class RecordingContext(Protocol):
    """A trace that is being recorded, with the example of each of its tensors."""

    trace: Trace
    builder: Builder
    examples: Examples
    autograd: AutogradNotes

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record a call of an operator, and give its example result."""

    def proxy_of(self, tensor: torch.Tensor) -> TensorProxy:
        """Give the proxy that stands for a tensor in the trace."""
