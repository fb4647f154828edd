"""For a plugin that wraps the user's code, and gives it other values to see for the length of a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

__all__ = [
    "call_with_items", "lend_items", "passes_on", "set_items",
]  # fmt: skip

Function = TypeVar("Function", bound=Callable[..., Any])
Place = tuple[dict[Any, Any], Any]


def passes_on(function: Function) -> Function:
    """Mark a wrapper of the user's code. Where it runs as Python, what it calls is still compiled."""
    vars(function)["passes_on"] = True
    return function


@passes_on
def call_with_items(
    places: Sequence[Place], values: Sequence[Any], function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call a function while each `(dict, key)` of `places` holds its value.

    A frontend knows that the writes cancel, so the values do not become results of the computation.
    """
    previous = [table[key] for table, key in places]
    try:
        set_items(places, values)
        return function(*args, **kwargs)
    finally:
        set_items(places, previous)


def lend_items(places: Sequence[Place], values: Sequence[Any]) -> None:
    """Store values for a part of a call, as a pair of hooks does. The caller puts the former ones back in this way.

    A frontend then knows that the writes cancel, as for `call_with_items`.
    """
    set_items(places, values)


def set_items(places: Sequence[Place], values: Sequence[Any]) -> None:
    """Store each value at its `(dict, key)`."""
    for (table, key), value in zip(places, values, strict=True):
        table[key] = value
