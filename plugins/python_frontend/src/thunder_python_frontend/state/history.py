"""Decides which numbers and sizes are symbolic, from what earlier calls of a function looked like."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

import attrs
import torch

from thunder_core import SourceLocation
from thunder_core.options import CACHE_OPTIONS

_ARGUMENTS = "argument "

Knowledge = tuple[dict[Hashable, object], set[Hashable]]


def argument_path(name: str) -> str:
    """Give the path of the argument with this name."""
    return _ARGUMENTS + name


def is_argument_path(path: str) -> bool:
    """Whether a path starts at an argument of the call."""
    return path.startswith(_ARGUMENTS)


@attrs.define
class RoutingHistory:
    """What a function's earlier tracings have found out about its sizes from data."""

    has_many_sizes: bool | None = None  # `False` once tracing has failed on that assumption
    kept_tests: set[SourceLocation | None] = attrs.Factory(set)


class History:
    """Remembers the numbers and sizes of earlier calls, each under its *path*: the words for how it was reached."""

    def __init__(self, cache: CACHE_OPTIONS) -> None:
        self.cache = cache
        self.routing = RoutingHistory()
        self.is_suspended = False
        self._last: dict[Hashable, object] = {}
        self._changed: set[Hashable] = set()
        self._length: int | None = None  # of the last token ids, once that varies
        self._lengths: set[object] = set()  # the varying lengths and capacities of this call
        self._former_lengths: set[object] = set()  # and those of the call that was traced before

    def begin_call(self) -> None:
        """Start on another call."""
        self._former_lengths = self._lengths
        self._lengths = set()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Keep every number and size constant within the block."""
        self.is_suspended = True
        try:
            yield
        finally:
            self.is_suspended = False

    def knowledge(self) -> Knowledge:
        """Give the sizes that it has seen last, and what has changed. Other numbers may be the user's data."""
        return {key: value for key, value in self._last.items() if type(value) is int}, set(self._changed)

    def learn(self, knowledge: Knowledge) -> None:
        """Add what another process knew."""
        last, changed = knowledge
        self._last = last | self._last
        self._changed |= changed

    def is_symbolic(self, path: str, value: int | float) -> bool:
        """Record a number, and say whether it is to be symbolic."""
        key = path, type(value).__name__
        is_data = path.startswith(_ARGUMENTS)
        if is_data and key not in self._last and self._may_be_a_capacity(path, value):
            self._changed.add(key)
            self._lengths.add(value)
        return self._observe(key, repr(value), is_data)

    def _may_be_a_capacity(self, path: str, value: int | float) -> bool:
        """Whether a number may be how many tokens a cache holds: it is an attribute, and they would fit."""
        return type(value) is int and "." in path and self._length is not None and value > max(self._length, 1)

    def symbolic_dims(self, path: str, tensor: torch.Tensor) -> dict[int, Hashable]:
        """Record a shape, and give a label for each dimension that is to be symbolic.

        Dimensions with equal labels have changed together, so they may share a variable.
        """
        is_data = path.startswith(_ARGUMENTS) and not isinstance(tensor, torch.nn.Parameter)
        keys = [(path, tensor.ndim, dim) for dim in range(tensor.ndim)]
        labels = [(self._last.get(key), size) for key, size in zip(keys, tensor.shape)]
        if is_data:  # a new tensor with a length that varies is the tokens' mask or their cache
            self._changed.update(key for key, (last, size) in zip(keys, labels) if self._is_cache_length(last, size))
        symbolic = [self._observe(key, size, is_data) for key, size in zip(keys, tensor.shape)]
        if any(symbolic) and tensor.ndim == 2 and not tensor.is_floating_point():
            # Token ids and masks: once the batch or the length has changed, the other is about to.
            self._changed.update(keys)
            symbolic = [True, True]
            self._length = tensor.shape[1]
            self._lengths.update(labels[1])
        return {dim: labels[dim] for dim, size in enumerate(tensor.shape) if symbolic[dim] and size > 1}

    def _is_cache_length(self, last: object, size: int) -> bool:
        return last is None and size > 1 and (size in self._lengths or size in self._former_lengths)

    def has_changed(self, path: str, what: str, value: Hashable) -> bool:
        """Record a property of the value at `path`, and say whether it has ever changed."""
        return self._observe((path, what), value, False)

    def _observe(self, key: Hashable, value: object, is_data: bool) -> bool:
        if self.is_suspended or self.cache not in (CACHE_OPTIONS.AUTO, CACHE_OPTIONS.SYMBOLIC_VALUES):
            return False
        if self._last.setdefault(key, value) != value:
            self._last[key] = value
            self._changed.add(key)
        return key in self._changed or (is_data and self.cache is CACHE_OPTIONS.SYMBOLIC_VALUES)


def short_name(path: str) -> str:
    """Name the computation's argument that comes from `path`."""
    return path.removeprefix(_ARGUMENTS).removeprefix("self.")
