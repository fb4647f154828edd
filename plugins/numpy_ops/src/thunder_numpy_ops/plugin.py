"""Contributes the `numpy` language."""

import importlib
from collections.abc import Callable
from typing import Any

from thunder_core import Language, hookimpl
from thunder_numpy_ops.definition import language


def _load(name_or_function: Any) -> Callable[..., Any] | None:
    """Look up a method, importing the functions, and so NumPy, when a program first needs one."""
    if not isinstance(name_or_function, str):
        return None
    importlib.import_module("thunder_numpy_ops.functions")
    return language.methods.get(name_or_function)


@hookimpl
def thunder_languages() -> list[Language]:
    language.missing = _load
    return [language]
