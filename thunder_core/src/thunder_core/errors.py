"""The exceptions and warnings that Thunder raises, and the source lines they point at."""

from __future__ import annotations

import linecache
import os

import attrs

__all__ = [
    "TOO_DEEP",
]  # fmt: skip


@attrs.frozen
class SourceLocation:
    """A line of the user's program."""

    filename: str
    lineno: int
    function: str = ""
    module: str = attrs.field(default="", eq=False)  # the path of the innermost `nn.Module` that was being called
    is_backward: bool = attrs.field(default=False, eq=False)  # whether it stands for the line's gradient

    @property
    def text(self) -> str:
        return linecache.getline(self.filename, self.lineno).strip()

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.filename)}:{self.lineno}"

    def __str__(self) -> str:
        where = f"{self.place}, in {self.function}" if self.function else self.place
        return f"{where}:  {self.text}" if self.text else where


TOO_DEEP = "its calls or its data are nested too deeply"
"""The reason for a fallback at Python's limits on recursion or nesting."""


class CannotCompile(Exception):
    """The program does something that cannot be replayed, so it has to run as ordinary Python."""

    def __init__(self, reason: str, location: SourceLocation | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.location = location


class CheckFailed(Exception):
    """A computation met data that takes another path than the one it was traced on. The call can start again."""


class CannotSave(RuntimeError):
    """A program depends on something that another process could not find or check."""


class CannotLoad(RuntimeError):
    """A saved program is stale, damaged, or for another function."""


class InvalidTrace(RuntimeError):
    """A transform has broken a promise of its stage."""


class FallbackError(RuntimeError):
    """Part of the program cannot be compiled, and `fallback="error"` forbids running it eagerly."""


class FallbackWarning(UserWarning):
    """Part of the program runs as ordinary Python, or on a slower executor."""


class ConfigError(ValueError):
    """A configuration file or variable is broken."""


class PluginWarning(UserWarning):
    """A plugin could not be used."""
