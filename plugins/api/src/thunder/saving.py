"""Saves one program to a file of your choice, and loads it. The disk cache does the same by itself."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from thunder import inspection


def save_program(fn: Any, path: str | os.PathLike[str]) -> None:
    """Write the program of the last call, without weights. It raises `CannotSave` if no other process could load it."""
    compiler = inspection.compiler(fn, called=True)
    assert compiler.stats.last_entry is not None
    Path(path).write_bytes(compiler.disk.dump(compiler.stats.last_entry))


def load_program(fn: Any, path: str | os.PathLike[str]) -> None:
    """Let a jitted function run a saved program, for the calls that its guards accept.

    It raises `CannotLoad` if the program is stale. The file is a pickle, so load only one that you trust.
    """
    inspection.compiler(fn).disk.add(Path(path).read_bytes())
