"""How a function of the NumPy language is declared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunder_core import Language, Symbol

language = Language("numpy")
FUNCTIONS: dict[str, Symbol] = {}
"""The symbol for each of NumPy's names."""


def define(name: str, meta: Callable[..., Any], *aliases: str, method: bool = False) -> Symbol:
    """Add a function to the language, under its name and its aliases. With `method`, it is an array's method too."""
    symbol = Symbol(name, meta, f"numpy.{name}", language="clang")
    language.symbols[symbol.id] = symbol
    FUNCTIONS.update(dict.fromkeys((name, *aliases), symbol))
    if method:
        language.methods[name] = symbol
    return symbol


def numpy_symbol(*aliases: str, method: bool = False) -> Callable[[Callable[..., Any]], Symbol]:
    """Decorate a decomposition to `define` the function of its name."""
    return lambda meta: define(meta.__name__, meta, *aliases, method=method)
