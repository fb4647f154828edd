"""What a frontend hands to the compiler."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from thunder_core.errors import SourceLocation
from thunder_core.ir.journal import Journal
from thunder_core.ir.trace import Trace

if TYPE_CHECKING:
    from thunder_core.options import CompileData


@attrs.frozen
class Fallback:
    """Why a function runs as ordinary Python. `run` takes the call's arguments.

    With `unless_it_raises`, tracing ended in an exception. If `run` raises too, that is the program's own error.
    """

    function: str
    reason: str
    location: SourceLocation | None
    run: Callable[..., Any]
    unless_it_raises: bool = False
    replaces: Callable[[Program], bool] | None = None  # tells the programs that are no longer worth trying before it
    remedy: str | None = None  # a sentence on how to avoid it

    def __str__(self) -> str:
        where = f"\n  {self.location}" if self.location else ""
        remedy = f"\n{self.remedy}" if self.remedy else ""
        return f"{self.function} must run as Python on every call, because {self.reason}{where}{remedy}"


@attrs.frozen
class Program:
    """One path through a function, as a frontend has traced it.

    `prologue(args, kwargs)` returns `None` or raises if the program does not hold for a call, and otherwise
    `(computation_args, epilogue_args)`. `epilogue(result, *epilogue_args)` replays Python's side effects and builds
    the call's result from the computation's. A program with a `fallback` has only a prologue.
    """

    prologue: Trace
    computation: Trace | None = None
    epilogue: Trace | None = None  # none, if the computation's result is the call's
    fallback: Fallback | None = None
    log: Any = None
    optimized_prologue: Trace | None = None  # a last stage for `prologue`, dropped if an early transform changes that
    unsaveable_because: str | None = None  # if it would not hold in another process, or has the user's data in it

    @property
    def prologue_stages(self) -> tuple[Trace, ...]:
        """The prologue, followed by its optimized form if there is one."""
        return (self.prologue,) if self.optimized_prologue is None else (self.prologue, self.optimized_prologue)


class Tracer(abc.ABC):
    """Traces one function, and may learn from one call for the next."""

    @abc.abstractmethod
    def acquire(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
        """Trace a call, and leave no sign of having done so."""

    def acquire_again(self, journal: Journal, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
        """Trace a call that has begun once, and show it the random numbers that the journal records."""
        return self.acquire(args, kwargs)

    @abc.abstractmethod
    def give_up(self, program: Program, reason: str, location: SourceLocation | None) -> Program:
        """A fallback under the guards of `program`, which a later stage could not compile."""

    def callees(self) -> list[Callable[..., Any]]:
        """The jitted functions that this one's fallbacks have made for what they call."""
        return []

    def knowledge(self) -> Any:
        """What it has learnt from calls so far, as plain data that is saved with a program."""
        return None

    def learn(self, knowledge: Any) -> None:  # noqa: B027
        """Take up the `knowledge` of a program that another process has saved."""

    def new_journal(self) -> Journal:
        """An empty record for one call. Only a frontend whose programs write or draw needs to give one."""
        raise NotImplementedError(f"{type(self).__name__} gives no journal for a call that may have to start again")

    def replay(self, function: Callable[..., Any], journal: Journal, args: Any, kwargs: Any) -> Any:
        """Run a call as Python, without repeating what the journal records."""
        with journal.replaying():
            return function(*args, **kwargs)

    def why_miss(self, old: Program, new: Program) -> str | None:
        """What `old` relied on that did not hold for the call that gave `new`, in words."""
        return None


class Frontend(abc.ABC):
    """Turns callables into programs. Of those that accept one, the frontend with the highest priority traces it."""

    name: str
    priority: int = 0

    def accepts(self, target: Any, data: CompileData) -> bool:
        return callable(target)

    @abc.abstractmethod
    def tracer(self, target: Any, data: CompileData) -> Tracer: ...

    def uncompiled(self, target: Any, data: CompileData) -> Callable[..., Any]:
        """What runs a call as ordinary Python. It differs from `target` if `wrap` changes that in place."""
        return target

    def wrap(self, target: Any, jitted: Callable[..., Any], data: CompileData) -> Any:
        """What `jit` returns. `jitted` is the compiled function; a module needs more than that."""
        return jitted
