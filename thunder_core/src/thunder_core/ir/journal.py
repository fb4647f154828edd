"""What a call has done that must not happen twice.

A computation may stop half way, at a check on data or with an exception. The call then starts again: in another entry,
under the tracer, or as ordinary Python. Nothing is undone for that. The next attempt is shown the memory and the random
numbers that the first one saw, and has no effect until it has caught up.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

__all__ = [
    "Journal",
]  # fmt: skip


class Journal(abc.ABC):
    """The record of one call's writes and random numbers.

    A line that is marked `Tag.JOURNALED` runs under `recording`. A symbol with that tag is passed `journal=`.
    """

    @abc.abstractmethod
    def __bool__(self) -> bool:
        """Whether anything has been recorded."""

    @property
    @abc.abstractmethod
    def has_writes(self) -> bool:
        """If so, the call can go on only under `replaying`: a kernel would see the new values."""

    @property
    @abc.abstractmethod
    def has_results_ahead(self) -> bool:
        """Whether an earlier attempt has called `once` more often than this one has so far."""

    @abc.abstractmethod
    def start(self, arguments: Sequence[Any]) -> None:
        """Begin an attempt. Only writes to the memory of these arguments are recorded."""

    @abc.abstractmethod
    def recording(self) -> contextlib.AbstractContextManager[Any]:
        """Record what operators do, or give them their recorded outcomes."""

    @abc.abstractmethod
    def replaying(self) -> contextlib.AbstractContextManager[Any]:
        """For an attempt that runs eager's operators in eager's order: keep them from repeating what is recorded."""

    @abc.abstractmethod
    def once(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a Python function, or give what it returned at this point of an earlier attempt."""

    @abc.abstractmethod
    def note_writes(self, tensor: torch.Tensor, count: int, overwritten: Sequence[torch.Tensor] | None) -> None:
        """Record stores that are about to be made, and that stand for `count` of eager's writes to a tensor's memory.

        `overwritten` are the views whose values a later attempt needs, if the program has read them.
        """

    @abc.abstractmethod
    def note_error(self, error: Exception) -> None:
        """Record that the last write raised, and may have been made in part."""


def recording(journal: Journal | None) -> contextlib.AbstractContextManager[Any]:
    """What a trace puts around each operator that the journal records."""
    return contextlib.nullcontext() if journal is None else journal.recording()
