"""A language gives proxies their methods and operators, and knows which outside functions are its symbols."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs


@attrs.define(eq=False)
class Language:
    """An op set: the methods and operators that proxies have, and the outside functions that are its symbols.

    `missing` makes a callable for a method name or a function that the tables lack, or returns `None`.

    Four tables tell a frontend of Python about a library. It traces a function's stand-in in its place. A function that
    may not be loaded yet is given as `"module:qualified name"`, and an operator as `"namespace::name"`. It calls a
    query, which only reads hidden state, and guards the answer. It guards an instance of one of the `handles` by
    identity, and lets symbols take it as an argument. Instances of `values` never change, so it guards them by
    equality, and runs their constructors and native methods while tracing.
    """

    name: str
    methods: dict[str, Callable[..., Any]] = attrs.Factory(dict)
    properties: dict[str, Callable[..., Any]] = attrs.Factory(dict)
    functions: dict[Any, Callable[..., Any]] = attrs.Factory(dict)
    symbols: dict[Any, Any] = attrs.Factory(dict)
    missing: Callable[[Any], Callable[..., Any] | None] = lambda name_or_function: None
    stand_ins: dict[Any, Callable[..., Any]] = attrs.Factory(dict)
    queries: tuple[Callable[..., Any], ...] = ()
    handles: tuple[type, ...] = ()
    values: tuple[type, ...] = ()
    is_default: bool = False  # whether proxies have its methods where no language is named

    def method(self, name: str) -> Callable[..., Any]:
        found = self.methods.get(name) or self.missing(name)
        if found is None:
            raise AttributeError(f"A tensor has no method {name!r} in the {self.name} language")
        return found
