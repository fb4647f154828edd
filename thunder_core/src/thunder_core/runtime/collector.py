"""Keeps Python's garbage collector from scanning the whole process again and again during a compilation."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_FROZEN_BY_PYTHON = 1000  # some versions start with a few hundred objects there


@contextlib.contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """Have collections skip the objects that exist now.

    Compiling makes many objects, and so starts full collections. Each takes most of a second once a large library is
    imported. A program that has frozen objects itself, as a forking server does, is left as it is.
    """
    if not gc.isenabled() or gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        yield
        return
    gc.collect(1)  # or else young garbage would be kept as old
    try:
        gc.freeze()
        yield
    finally:
        gc.unfreeze()
