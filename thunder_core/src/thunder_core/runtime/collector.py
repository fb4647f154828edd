"""Keeps Python's garbage collector from scanning the same objects again and again during a compilation."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

_FROZEN_BY_PYTHON = 1000  # some versions start with a few hundred objects there
_NEW_OBJECTS = 1_000_000  # between two collections. Python's own threshold is 700 or 2,000

_in_charge = threading.Lock()  # of the collector's settings, which all threads share


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Collect once at the end, and have that skip the objects that exist now.

    Compiling makes many objects that stay, and so starts full collections. Each takes most of a second once a large
    library is imported. A program that has frozen objects itself, as a forking server does, keeps them frozen.
    """
    if not gc.isenabled() or not _in_charge.acquire(blocking=False):
        yield
        return
    thresholds = gc.get_threshold()
    try:
        gc.collect(1)  # or else young garbage would be kept as old
        gc.set_threshold(thresholds[0] and _NEW_OBJECTS)
        yield
    finally:
        gc.set_threshold(*thresholds)
        _in_charge.release()
        gc.collect(0)
        if gc.get_freeze_count() <= _FROZEN_BY_PYTHON:
            gc.freeze()  # and back: what has survived is now old, without counting towards a full collection
            gc.unfreeze()
