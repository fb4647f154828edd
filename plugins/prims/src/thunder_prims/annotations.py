"""What frontends, transforms and executors tell each other about a trace, through `Trace.annotations`."""

from __future__ import annotations

import attrs

from thunder_core import Trace

__all__ = ["ArgumentFacts", "BackwardFunction", "argument_facts", "is_backward"]


@attrs.frozen
class ArgumentFacts:
    """What a frontend saw of the arguments while it traced. Each field has the names of some of them."""

    weights: frozenset[str] = frozenset()  # those that are a `Parameter`
    overlapping: frozenset[str] = frozenset()  # those that shared memory with another
    hooked_views: frozenset[str] = frozenset()  # the views with a hook or `retain_grad`


@attrs.frozen
class BackwardFunction:
    """Marks a backward pass. It never starts again, and forward has checked its indexes."""


def argument_facts(trace: Trace) -> ArgumentFacts:
    """What the frontend said about a trace's arguments, if it said anything."""
    return trace.annotation(ArgumentFacts) or ArgumentFacts()


def is_backward(trace: Trace) -> bool:
    """Whether a trace is a backward pass."""
    return trace.annotation(BackwardFunction) is not None
