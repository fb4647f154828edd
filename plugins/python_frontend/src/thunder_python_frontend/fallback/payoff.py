"""Keeps a fallback as cheap as eager: a call beneath which compiled code gains nothing is left to plain Python."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch

from thunder_core.executors.ranking import get_always_executors
from thunder_core.private import top_saved_tensor_hooks
from thunder_core.runtime.entries import Entry
from thunder_core.runtime.jit import compiler_of

PATIENCE = 8
"""How many calls in a row may gain nothing before the next ones are left alone."""

_FIRST_PAUSE = 64
_LONGEST_PAUSE = 4096
_FEW_LINES = 4  # so few that the guards cost more than the Python which they save
_FEW_ELEMENTS = 4096


@attrs.define
class Payoff:
    """Counts the calls that were worth compiling, beneath one jitted function."""

    is_watched: bool
    count: int = 0


class AdaptiveCall:
    """Makes a call through `run(function, *args, **kwargs)` while that pays off, and only now and then after."""

    def __init__(self, run: Callable[..., Any], payoff: Payoff) -> None:
        self._run = run
        self._payoff = payoff
        self._compiler = compiler_of(run)
        self._idle_calls = 0
        self._skips = 0
        self._pause = _FIRST_PAUSE
        self._judged: tuple[Entry | None, int | None] = None, None  # the last entry, and its `_least_elements`

    def prepare(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        """Give a callable of no arguments that makes the call, through `run` or directly."""
        if not self._payoff.is_watched:
            return functools.partial(self._run, function, *args, **kwargs)
        # A checkpoint repeats the call, and needs it to go the same way both times.
        if self._skips > 0 and top_saved_tensor_hooks(True) is None:
            self._skips -= 1
            return functools.partial(function, *args, **kwargs)
        return functools.partial(self._measured, function, args, kwargs)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make the call."""
        return self.prepare(function, args, kwargs)()

    def _measured(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before = self._payoff.count
        result = self._run(function, *args, **kwargs)
        entry = None if self._compiler is None else self._compiler.stats.last_entry
        if entry is not self._judged[0]:
            self._judged = entry, _least_elements(entry)
        least = self._judged[1]
        if least == 0 or (least is not None and any(_has_elements(arg, least) for arg in (result, *args))):
            self._payoff.count += 1
        if self._payoff.count != before:
            self._idle_calls = 0
            self._pause = _FIRST_PAUSE
        elif self._idle_calls + 1 < PATIENCE:
            self._idle_calls += 1
        else:
            self._skips = self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return result


def _least_elements(entry: Entry | None) -> int | None:
    """How large a tensor of the call must be for an entry to gain something, if it ever does."""
    if entry is None or entry.lowered is None:
        return None
    if len(entry.lowered.computation[0].body) > _FEW_LINES:
        return 0
    executors = {line.sym.executor for line in entry.lowered.computation[-1].body}
    return None if executors <= {None, *get_always_executors()} else _FEW_ELEMENTS


def _has_elements(value: object, count: int) -> bool:
    return type(value) is torch.Tensor and value.numel() >= count
