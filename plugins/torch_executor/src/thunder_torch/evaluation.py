"""Runs a symbol that is called outside any trace, so that every stage of a program is Python that runs."""

from __future__ import annotations

from typing import Any

from thunder_core import Symbol
from thunder_core.pipeline.eager import call_eagerly
from thunder_core.plugins import registry


def evaluate(symbol: Symbol, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a symbol on real tensors."""
    if symbol.python_impl and (symbol.language is None or _is_pytorchs(symbol)):
        return symbol.python_impl(*args, **kwargs)
    return call_eagerly(symbol, args, kwargs)


def _is_pytorchs(symbol: Symbol) -> bool:
    """Whether it stands for a function of PyTorch, which takes more than its decomposition does."""
    return registry().language(None).functions.get(symbol.python_impl) is symbol
