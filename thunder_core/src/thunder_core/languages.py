"""A language gives proxies their methods and operators, and knows which outside functions are its symbols."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs


@attrs.define(eq=False)
class Language:
    """`missing` makes a callable for a method name or a function that the tables lack, or returns `None`."""

    name: str
    methods: dict[str, Callable[..., Any]] = attrs.Factory(dict)
    properties: dict[str, Callable[..., Any]] = attrs.Factory(dict)
    functions: dict[Any, Callable[..., Any]] = attrs.Factory(dict)
    symbols: dict[Any, Any] = attrs.Factory(dict)
    missing: Callable[[Any], Callable[..., Any] | None] = lambda name_or_function: None

    def method(self, name: str) -> Callable[..., Any]:
        found = self.methods.get(name) or self.missing(name)
        if found is None:
            raise AttributeError(f"A tensor has no method {name!r} in the {self.name} language")
        return found
