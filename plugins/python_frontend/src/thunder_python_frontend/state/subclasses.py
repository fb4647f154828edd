"""What one tracing knows of the tensor subclasses that the program holds."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from thunder_python_frontend import private


@attrs.define(eq=False)
class Flat:
    """A subclass's tensor as the trace has it: its form, its plain tensors and its sizes."""

    form: Any
    leaves: list[torch.Tensor]
    sizes: tuple[Any, ...]
    # For each form that its gradient has, the plain tensors that get the gradient's members.
    carriers: list[tuple[Any, tuple[torch.Tensor, ...]]] = attrs.Factory(list)

    def is_carrier(self, tensor: torch.Tensor) -> bool:
        """Whether a plain tensor's history is that of the whole. A result's carriers are among its own members."""
        return any(tensor is carrier for _, carriers in self.carriers for carrier in carriers)


class Subclasses:
    """The flat form of each tensor, by its id."""

    def __init__(self) -> None:
        self.members: dict[int, Any] = {}  # the wrapper of each integer tensor that a subclass's code has seen
        self.watched: dict[int, tuple[Any, str]] = {}  # the state that a subclass's code names, and the subclass
        self.functions: list[Any] = []  # the user's own among that code
        self.masks: list[Any] = []  # the buffers of `DTensor` that tracing has filled
        self._flat: dict[int, tuple[Any, Flat]] = {}

    def __bool__(self) -> bool:
        return bool(self._flat)

    def close(self) -> None:
        """Leave nothing of this tracing in the libraries' caches."""
        while self.masks:
            private.release_mask(self.masks.pop())

    def find(self, tensor: object) -> Flat | None:
        """Give the flat form of a tensor, if it has one."""
        found = self._flat.get(id(tensor))
        return None if found is None else found[1]

    def with_members(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Give the values with its plain tensors in the place of each subclass's."""
        pairs = [(value, self.find(value)) for value in values]
        if all(flat is None for _, flat in pairs):
            return tuple(values)
        return tuple(leaf for value, flat in pairs for leaf in ([value] if flat is None else flat.leaves))

    def add(self, tensor: torch.Tensor, flat: Flat) -> None:
        """Keep the flat form for as long as the program holds the tensor."""
        table, key = self._flat, id(tensor)
        table[key] = weakref.ref(tensor, lambda _: table.pop(key, None)), flat
