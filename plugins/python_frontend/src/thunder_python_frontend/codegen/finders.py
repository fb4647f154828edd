"""Finds the objects of an unpickled prologue that have no import path. See `Pinned`."""

from __future__ import annotations

import types
from typing import Any

from thunder_core import CannotLoad
from thunder_core.fingerprints import fingerprint


def names_in_class(cls: type) -> Any:
    """Give a live view of the names that a class itself defines."""
    return vars(cls).keys()


def definition(namespace: Any, name: str, expected: str) -> Any:
    """Give the descriptor or the function in a class's namespace. Raises unless it has the `expected` fingerprint."""
    found = namespace.get(name)
    if fingerprint(found) != expected:
        raise CannotLoad(f"the definition of {name} has changed")
    return found


def field(cls: type, name: str) -> Any:
    """Give the descriptor of a field that a class stores in its instances' C structure."""
    return vars(cls)[name]


def cell(function: types.FunctionType, index: int) -> types.CellType:
    """Give a cell of a function's closure."""
    return (function.__closure__ or ())[index]


def mro(cls: type, expected: tuple[type, ...]) -> tuple[type, ...]:
    """Give the class's own MRO if that is as expected, or else `expected`, which fails a guard by identity."""
    return cls.__mro__ if cls.__mro__ == expected else expected


def defaults(function: types.FunctionType, expected: tuple[Any, ...]) -> Any:
    """Give the function's own defaults if they are as expected, or else `expected`, which fails a guard by identity."""
    return function.__defaults__ if repr(function.__defaults__) == repr(expected) else expected
