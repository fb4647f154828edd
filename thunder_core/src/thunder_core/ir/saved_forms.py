"""What to save in the place of an object that generated code refers to. Each form loads as the object itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

__all__ = ["ByPath", "Recipe"]


@attrs.frozen(eq=False)
class ByPath:
    """An object whose identity matters, such as a dict of globals. It is saved as a reference, and never copied."""

    target: Any


@attrs.frozen(eq=False)
class Recipe:
    """An object that is loaded by calling a module-level function."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args
