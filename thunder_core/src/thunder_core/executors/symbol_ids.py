"""Finds the symbol that an executor means, when it names a function or a dotted path."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

import torch

from thunder_core.config import suggestion
from thunder_core.ir.symbol import Symbol, Tag
from thunder_core.plugins import registry

if TYPE_CHECKING:
    from thunder_core.executors.base import Executor


def symbol_id(named: Any) -> Any:
    """The id that this operator's lines have. A path that no language owns may be of the caller's own symbol."""
    if isinstance(named, Symbol):
        return named.id
    if callable(named):
        try:
            symbol = registry().symbol_for(named)
        except NotImplementedError:
            symbol = None
        is_traced = isinstance(named, types.FunctionType) and named.__module__.partition(".")[0] != "torch"
        if not isinstance(symbol, Symbol) or (is_traced and Tag.OPAQUE in symbol.tags):
            raise ValueError(f"{named!r} is no operator of its own: a trace has only the operators that it calls")
        return symbol.id
    languages = registry().all("thunder_languages")
    prefixes = tuple(f"{language.name}." for language in languages if language.symbols)
    if not isinstance(named, str) or not named.startswith(prefixes):
        return named
    symbols = {id: symbol for language in languages for id, symbol in language.symbols.items()}
    if named in symbols:
        return symbols[named].id
    function: Any = torch
    for name in named.split(".")[1:]:
        function = getattr(function, name, None)
    if named.startswith("torch.") and callable(function):
        return symbol_id(function)
    raise ValueError(f"There is no operator {named!r}.{suggestion(named, map(str, symbols))}")


def implemented_id(executor: Executor, named: Any) -> Any:
    """As `symbol_id`, with an error that names the executor."""
    try:
        return symbol_id(named)
    except ValueError as error:
        raise ValueError(f"The executor {executor.name!r} registers an implementation in vain. {error}") from None


def resolve_implementations(executor: Executor) -> None:
    """File each implementation under its symbol's id. That has to wait until all languages are loaded."""
    for named in list(executor.implementations):
        id = implemented_id(executor, named)
        if id != named:
            executor.implementations[id] = executor.implementations.pop(named)
