"""Decides which numbers and sizes are symbolic, from what earlier calls of a function looked like."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

import torch

from thunder_core.options import CACHE_OPTIONS

_ARGUMENTS = "argument "


def argument_path(name: str) -> str:
    return _ARGUMENTS + name


class History:
    """Values are known by their *path*: the words for how the program reached them."""

    def __init__(self, cache: CACHE_OPTIONS) -> None:
        self.cache = cache
        self._is_suspended = False
        self._last: dict[Hashable, object] = {}
        self._changed: set[Hashable] = set()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Keep everything constant."""
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False

    def is_symbolic(self, path: str, value: int | float) -> bool:
        return self._observe((path, type(value).__name__), repr(value), path.startswith(_ARGUMENTS))

    def symbolic_dims(self, path: str, tensor: torch.Tensor) -> dict[int, Hashable]:
        """The dimensions that are symbolic. Those with equal labels have moved together, so may share a variable."""
        is_data = path.startswith(_ARGUMENTS) and not isinstance(tensor, torch.nn.Parameter)
        keys = [(path, tensor.ndim, dim) for dim in range(tensor.ndim)]
        labels = [(self._last.get(key), size) for key, size in zip(keys, tensor.shape)]
        symbolic = [self._observe(key, size, is_data) for key, size in zip(keys, tensor.shape)]
        if any(symbolic) and tensor.ndim == 2 and not tensor.is_floating_point():
            # Token ids and masks: once the batch or the length has changed, the other is about to.
            self._changed.update(keys)
            symbolic = [True, True]
        return {dim: labels[dim] for dim, size in enumerate(tensor.shape) if symbolic[dim] and size > 1}

    def has_changed(self, path: str, what: str, value: Hashable) -> bool:
        return self._observe((path, what), value, False)

    def _observe(self, key: Hashable, value: object, is_data: bool) -> bool:
        if self._is_suspended or self.cache not in (CACHE_OPTIONS.AUTO, CACHE_OPTIONS.SYMBOLIC_VALUES):
            return False
        if self._last.setdefault(key, value) != value:
            self._last[key] = value
            self._changed.add(key)
        return key in self._changed or (is_data and self.cache is CACHE_OPTIONS.SYMBOLIC_VALUES)


def short_name(path: str) -> str:
    """A name for the computation's argument at `path`."""
    return path.removeprefix(_ARGUMENTS).removeprefix("self.")
