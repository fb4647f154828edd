"""Gathers what the installed languages declare about the libraries that they trace."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from thunder_core.plugins import registry


@functools.cache
def stand_ins() -> dict[Any, Callable[..., Any]]:
    """Map each function of a library to the function that is traced in its place."""
    return {old: new for language in registry().all("thunder_languages") for old, new in language.stand_ins.items()}


def queries() -> list[Callable[..., Any]]:
    """List the functions that only read a library's state, which a prologue may call again."""
    return [query for language in registry().all("thunder_languages") for query in language.queries]


@functools.cache
def handles() -> tuple[type, ...]:
    """List the types whose instances are guarded by identity and passed to operators as they are."""
    return tuple(kind for language in registry().all("thunder_languages") for kind in language.handles)


@functools.cache
def values() -> tuple[type, ...]:
    """List the types whose instances never change, and are guarded by equality."""
    return tuple(kind for language in registry().all("thunder_languages") for kind in language.values)


@functools.cache
def folders() -> tuple[str, ...]:
    """List the folders that hold the stand-ins."""
    return tuple({os.path.dirname(function.__code__.co_filename) + os.sep for function in stand_ins().values()})
