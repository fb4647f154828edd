"""Tracks the locks that the program holds and the context variables that it has set."""

from __future__ import annotations

import contextvars
from typing import Any

import torch

from thunder_python_frontend.state.cursor import Cursor
from thunder_python_frontend.values import ABSENT, has_type, type_of


class Scopes:
    """The locks and context variables of one tracing. A compiled call takes no lock, so little may happen under one."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self.variables: dict[contextvars.ContextVar[Any], Any] = {}  # those that the program has set
        self.locks_held = 0
        self.is_a_librarys_lock = False
        self.reads_under_lock = 0

    def acquire_lock(self) -> None:
        """Note that the program takes a lock."""
        is_in_a_library = self._cursor.site is not None and not self._cursor.is_in_users_code
        self.is_a_librarys_lock = is_in_a_library and (self.is_a_librarys_lock or not self.locks_held)
        self.locks_held += 1

    def release_lock(self) -> None:
        """Note that the program gives a lock back."""
        self.locks_held -= 1
        if not self.locks_held:
            self.reads_under_lock = 0

    def note_store(self, value: object) -> None:
        """Fall back on a write under a lock, unless it is a library's one-time setup, which loses no update."""
        if self.locks_held and (type_of(value) in (int, float, torch.Tensor) or not self.is_a_librarys_lock):
            self._cursor.fall_back("it updates a value under a lock, which a replay would not hold")

    def note_read(self, value: object) -> None:
        """Fall back on a second read under a lock, since without it the two might see different updates."""
        if self.locks_held and not self.is_a_librarys_lock and has_type(value, (int, float, str, torch.Tensor)):
            self.reads_under_lock += 1
            if self.reads_under_lock > 1:
                self._cursor.fall_back("it reads several values under a lock, which a replay would not hold")

    def note_operator(self) -> None:
        """Fall back on an operator under a lock."""
        if self.locks_held:
            self._cursor.fall_back("it uses tensors under a lock, which a replay would not hold")

    def require_closed(self) -> None:
        """Fall back if the program ends with a lock held or a context variable set."""
        if self.locks_held or any(value is not ABSENT for value in self.variables.values()):
            self._cursor.fall_back("it leaves a lock held or a context variable set")
