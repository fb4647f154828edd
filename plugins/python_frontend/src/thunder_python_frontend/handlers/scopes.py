"""Handlers for context variables, locks, and items that a wrapper replaces for the length of a call."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from typing import Any

from thunder_core.runtime.wrappers import call_with_items, lend_items, set_items
from thunder_python_frontend.handlers import Handlers
from thunder_python_frontend.semantics import mappings, operators
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import ABSENT


class Token:
    """What `ContextVar.set` gives a traced program."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous


def _get(state: TracingState, variable: Any, *default: Any) -> Any:
    value = state.scopes.variables.get(variable, ABSENT)
    if value is ABSENT:
        value = state.externals.guarded_call(_value_of, (variable,), {})
    if value is ABSENT and not default:
        return state.externals.guarded_call(contextvars.ContextVar.get, (variable,), {})
    return default[0] if value is ABSENT else value


def _value_of(variable: contextvars.ContextVar[Any]) -> Any:
    return variable.get(ABSENT)


def _set(state: TracingState, variable: Any, value: object) -> Token:
    mappings.as_key(state, variable)
    token = Token(state.scopes.variables.get(variable, ABSENT))
    state.scopes.variables[variable] = value
    return token


def _reset(state: TracingState, variable: Any, token: Any) -> None:
    if type(token) is not Token:
        state.fall_back("it resets a context variable that was set before the call")
    state.scopes.variables[variable] = token.previous


def _acquire(state: TracingState, lock: Any, *args: Any, **kwargs: Any) -> bool:
    if args or kwargs:
        state.fall_back("it tries a lock that it may not get")
    state.scopes.acquire_lock()
    return True


def _release(state: TracingState, lock: Any, *exception: Any) -> None:
    state.scopes.release_lock()


def _shadowed(state: TracingState, places: Any) -> list[tuple[Any, Any]]:
    return [(state.shadows.contents(table), key) for table, key in operators.iterate(state, places)]


def _lend_items(state: TracingState, places: Any, values: Any) -> None:
    set_items(_shadowed(state, places), operators.as_list(state, values))


def _call_with_items(state: TracingState, places: Any, values: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Replace the items in the shadows alone, which leaves nothing for the epilogue."""
    shadowed = _shadowed(state, places)
    previous = [table[key] for table, key in shadowed]
    try:
        set_items(shadowed, operators.as_list(state, values))
        return state.call(
            function, tuple(operators.iterate(state, args)), operators.as_dict(state, kwargs) if kwargs else {}
        )
    finally:
        set_items(shadowed, previous)


def handlers() -> Handlers:
    """Give the handlers of this module."""
    found: dict[Any, Callable[..., Any]] = {
        call_with_items: _call_with_items,
        lend_items: _lend_items,
        contextvars.ContextVar.get: _get,
        contextvars.ContextVar.set: _set,
        contextvars.ContextVar.reset: _reset,
    }
    for kind in (type(threading.Lock()), type(threading.RLock())):
        found |= {kind.acquire: _acquire, kind.__enter__: _acquire, kind.release: _release, kind.__exit__: _release}
    return found
