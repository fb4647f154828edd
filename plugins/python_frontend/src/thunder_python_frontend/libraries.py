"""What the installed languages say about the libraries that they stand for."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from thunder_core.plugins import registry


@functools.cache
def stand_ins() -> dict[Any, Callable[..., Any]]:
    return {old: new for language in registry().all("thunder_languages") for old, new in language.stand_ins.items()}


def queries() -> list[Callable[..., Any]]:
    return [query for language in registry().all("thunder_languages") for query in language.queries]


@functools.cache
def handles() -> tuple[type, ...]:
    return tuple(kind for language in registry().all("thunder_languages") for kind in language.handles)


@functools.cache
def folders() -> tuple[str, ...]:
    """Where the stand-ins are written."""
    return tuple({os.path.dirname(function.__code__.co_filename) + os.sep for function in stand_ins().values()})
