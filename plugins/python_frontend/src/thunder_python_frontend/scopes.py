"""Context variables, locks and lent items: state that a program takes and gives back within the call."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_core.runtime.wrappers import call_with_items, set_items
from thunder_python_frontend.files import is_installed_file
from thunder_python_frontend.values import ABSENT, has_type, type_of

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing


class Token:
    """What `ContextVar.set` gives a traced program."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous


class Scopes:
    def __init__(self, tracing: Tracing) -> None:
        self.tracing = tracing
        self.variables: dict[contextvars.ContextVar[Any], Any] = {}  # those that the program has set
        self.locks_held = 0
        self.is_a_librarys_lock = False
        self.reads_under_lock = 0

    def note_store(self, value: Any) -> None:
        """A replay holds no lock. A library's one-time setup can do without, but a counter would lose updates."""
        if self.locks_held and (type_of(value) in (int, float, torch.Tensor) or not self.is_a_librarys_lock):
            self.tracing.refuse("it updates a value under a lock, which a replay would not hold")

    def note_read(self, value: Any) -> None:
        """One value is read at one moment. Two might belong to different updates."""
        if self.locks_held and not self.is_a_librarys_lock and has_type(value, (int, float, str, torch.Tensor)):
            self.reads_under_lock += 1
            if self.reads_under_lock > 1:
                self.tracing.refuse("it reads several values under a lock, which a replay would not hold")

    def note_operator(self) -> None:
        if self.locks_held:
            self.tracing.refuse("it uses tensors under a lock, which a replay would not hold")

    def require_closed(self) -> None:
        if self.locks_held or any(value is not ABSENT for value in self.variables.values()):
            self.tracing.refuse("it leaves a lock held or a context variable set")


def _get(tracing: Tracing, variable: Any, *default: Any) -> Any:
    value = tracing.scopes.variables.get(variable, ABSENT)
    if value is ABSENT:
        value = tracing.outside.ambient(_value_of, (variable,), {})
    if value is ABSENT and not default:
        return tracing.outside.ambient(contextvars.ContextVar.get, (variable,), {})
    return default[0] if value is ABSENT else value


def _value_of(variable: contextvars.ContextVar[Any]) -> Any:
    return variable.get(ABSENT)


def _set(tracing: Tracing, variable: Any, value: Any) -> Token:
    tracing.as_key(variable)
    token = Token(tracing.scopes.variables.get(variable, ABSENT))
    tracing.scopes.variables[variable] = value
    return token


def _reset(tracing: Tracing, variable: Any, token: Any) -> None:
    if type(token) is not Token:
        tracing.refuse("it resets a context variable that was set before the call")
    tracing.scopes.variables[variable] = token.previous


def _acquire(tracing: Tracing, lock: Any, *args: Any, **kwargs: Any) -> bool:
    if args or kwargs:
        tracing.refuse("it tries a lock that it may not get")
    scopes = tracing.scopes
    is_in_a_library = tracing.site is not None and is_installed_file(tracing.site.code.co_filename)
    scopes.is_a_librarys_lock = is_in_a_library and (scopes.is_a_librarys_lock or not scopes.locks_held)
    scopes.locks_held += 1
    return True


def _release(tracing: Tracing, lock: Any, *exception: Any) -> None:
    tracing.scopes.locks_held -= 1
    tracing.scopes.reads_under_lock *= bool(tracing.scopes.locks_held)


def _call_with_items(tracing: Tracing, places: Any, values: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """The writes go to the shadows alone, and leave nothing for the epilogue."""
    shadowed = [(tracing.shadows.contents(table), key) for table, key in tracing.iterate(places)]
    previous = [table[key] for table, key in shadowed]
    try:
        set_items(shadowed, tracing.as_list(values))
        return tracing.prepare_starred_call(function, args, kwargs)()
    finally:
        set_items(shadowed, previous)


def models() -> dict[Any, Callable[..., Any]]:
    found: dict[Any, Callable[..., Any]] = {
        call_with_items: _call_with_items,
        contextvars.ContextVar.get: _get,
        contextvars.ContextVar.set: _set,
        contextvars.ContextVar.reset: _reset,
    }
    for kind in (type(threading.Lock()), type(threading.RLock())):
        found |= {kind.acquire: _acquire, kind.__enter__: _acquire, kind.release: _release, kind.__exit__: _release}
    return found
