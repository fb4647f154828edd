"""Follows the traced program from line to line, and stops it where it cannot be traced."""

from __future__ import annotations

import contextlib
import re
import sys
import types
import weakref
from collections.abc import Container
from typing import Any, NoReturn

import attrs
import torch

from thunder_core import SourceLocation, tracectx
from thunder_python_frontend import polyfills
from thunder_python_frontend.bytecode.sites import Site
from thunder_python_frontend.bytecode.twins import depth_in, original_code, program_frames
from thunder_python_frontend.files import is_installed_file, is_library_file
from thunder_python_frontend.state.reasons import in_the_users_words
from thunder_python_frontend.values import name_of

UNSTABLE = "the data takes another path through it on nearly every call"

CALL_OF_A_MODULE = torch.nn.Module.__call__
_PLUMBING = re.compile(r"^(argument |__main__\.|self\b|[\w.<>]+:)|(?<=\.)(__dict__|_modules|_model)(\.|$)")


class StopTracing(BaseException):
    """Unwinds a program that cannot be traced. It is no `Exception`, so that the program does not catch it."""


@attrs.frozen
class FallbackCause:
    """Why tracing stopped. `callers` is the code that was running, all of which has to run as Python."""

    reason: str
    location: SourceLocation | None
    callers: tuple[types.CodeType, ...] = ()


class Cursor:
    """Where the traced program is. `location` is the user's line, also while library code runs beneath it."""

    def __init__(self, unstable_lines: Container[SourceLocation | None], logs_every_step: bool) -> None:
        self.site: Site | None = None
        self.location: SourceLocation | None = None
        self.visited: list[tuple[Site, int]] = []  # with the depth of each
        self.generators: weakref.WeakSet[Any] = weakref.WeakSet()  # those that the program has started
        self.callers_exception = sys.exception()
        self.cause: FallbackCause | None = None
        self.cause_if_caught: FallbackCause | None = None
        self.unsaveable_because: str | None = None
        self._unstable_lines = unstable_lines
        self._logged: set[tuple[int, int]] | None = None if logs_every_step else set()
        self._user_has_run = False
        self._modules: list[str] = []  # the paths of those being called, and after them of some that have returned

    def enter_line(self, site: Site) -> None:
        """Note that the program has reached another line."""
        code = site.code
        if self._logged is None or (id(code), site.lineno) not in self._logged:
            self.visited.append((site, len(program_frames())))
            if self._logged is not None:
                self._logged.add((id(code), site.lineno))
        is_library = is_library_file(code.co_filename)
        if not (is_library and self._user_has_run) and code.co_filename != polyfills.__file__:
            self._user_has_run = not is_library
            self.location = SourceLocation(code.co_filename, site.lineno, code.co_qualname)
            if self._unstable_lines and self.location in self._unstable_lines:
                self.fall_back(UNSTABLE)

    def enter_module(self, path: str | None) -> None:
        """Note that a module is about to be called. One that the program has made has no path of its own."""
        del self._modules[depth_in(CALL_OF_A_MODULE.__code__) :]
        self._modules.append("".join(self._modules[-1:]) if path is None else _PLUMBING.sub("", path).strip("."))

    def location_with_module(self) -> SourceLocation | None:
        """`location`, with the path of the innermost module that is being called."""
        running = self._modules and self._modules[: depth_in(CALL_OF_A_MODULE.__code__)]
        where = self.location
        return SourceLocation(where.filename, where.lineno, where.function, running[-1]) if running and where else where

    @property
    def is_in_users_code(self) -> bool:
        """Whether the running code is the user's own, and not that of an installed package."""
        return self.site is not None and not is_installed_file(self.site.code.co_filename)

    def fall_back(self, reason: str) -> NoReturn:
        """Stop tracing, so that the function runs as Python. The cause is kept even if a bare `except:` goes on."""
        self.cause = self.cause or self._cause(reason)
        raise StopTracing

    def fall_back_on_call(self, function: object) -> NoReturn:
        """Stop tracing at a call that has no handler."""
        self.fall_back(f"{name_of(function)}() cannot be replayed")

    def fall_back_if_caught(self, reason: str) -> None:
        """Have the function run as Python if it survives the exception that is being raised."""
        self.cause_if_caught = self.cause_if_caught or self._cause(reason)

    def keep_off_disk(self, reason: str) -> None:
        """Say that the program holds in this process only, or has the user's data in it."""
        self.unsaveable_because = self.unsaveable_because or reason

    def close_generators(self) -> None:
        """Close the generators that the program has left unfinished."""
        for generator in list(self.generators):
            with contextlib.suppress(Exception, StopTracing):
                generator.close()

    def _cause(self, reason: str) -> FallbackCause:
        frames = program_frames()
        callers = tuple(original_code(frame.f_code) for frame in frames)
        return FallbackCause(in_the_users_words(reason, frames), self.location, callers)


def not_tracing() -> contextlib.AbstractContextManager[None]:
    """Run a block for real, once, as no part of the trace."""
    return tracectx(None)
