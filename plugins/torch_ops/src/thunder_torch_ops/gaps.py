"""Why a call of an operator that has a decomposition was recorded as opaque."""

from __future__ import annotations

import logging

import attrs

from thunder_core import BoundSymbol
from thunder_torch_ops.definition import Undecomposed

__all__ = ["gap_of", "note_gap"]

logger = logging.getLogger("thunder.decompositions")


@attrs.frozen
class Gap:
    """A mark on the opaque line, which `thunder.explain` shows."""

    reason: str


def gap_of(line: BoundSymbol) -> Gap | None:
    return next((mark for mark in line.marks if isinstance(mark, Gap)), None)


def note_gap(name: str, refusal: Undecomposed, lines: list[BoundSymbol]) -> list[BoundSymbol]:
    """The opaque lines, marked. PyTorch has taken the arguments, so an exception of the decomposition is its bug."""
    cause = refusal.__cause__
    reason = str(refusal)
    if cause is not None and not isinstance(cause, NotImplementedError) and not _is_unknown_signature(cause):
        reason = f"a bug in Thunder's decomposition raised {type(cause).__name__}: {cause}"
        logger.error("%s is opaque here, because %s", name, reason, exc_info=cause)
    return [line.replace(marks=line.marks | {Gap(reason)}) for line in lines]


def _is_unknown_signature(error: BaseException) -> bool:
    """Many of PyTorch's functions have further overloads, and NumPy's names for their parameters."""
    signs = "unexpected keyword argument", "positional argument", "multiple values for", "keyword-only argument"
    return isinstance(error, TypeError) and any(sign in str(error) for sign in signs)


logger.addHandler(logging.NullHandler())  # the result is right all the same, so it is not printed unless asked for
