"""Tells which callables the recorder takes. The frontend traces into any other Python function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from thunder_core import Symbol, Tag
from thunder_core.plugins import registry
from thunder_python_frontend.recording.queries import QUERIES
from thunder_torch_ops.callables import is_torch_operator
from thunder_torch_ops.definition import language, resolve


@functools.cache
def _of_languages() -> dict[int, Any]:
    """The functions by their ids. It holds them, or a new function could take the id of one that has been replaced."""
    languages = registry().all("thunder_languages")
    return {id(f): f for each in languages for f in (*each.methods.values(), *each.functions.values())}


def takes_proxies(function: object) -> bool:
    """Whether this is a symbol, or a function of one of Thunder's languages, such as `clang.add`."""
    return isinstance(function, Symbol) or id(function) in _of_languages()


def function_behind(function: Callable[..., Any]) -> Any:
    """Give PyTorch's own function for a symbol of `thunder.torch`, and any other function as it is."""
    if not isinstance(function, Symbol) or function.executor is not None:
        return function
    if Tag.OPAQUE in function.tags:
        return function.python_impl if is_operator(function.python_impl) else function
    original = resolve(function.id) if function.id in language.symbols else None
    return original if original in language.functions else function


def is_operator(function: object) -> bool:
    """Whether it is an operator of PyTorch's or Thunder's, or a question about a tensor."""
    if takes_proxies(function) or is_torch_operator(function):
        return True
    try:
        return function in QUERIES
    except TypeError:  # unhashable
        return False
