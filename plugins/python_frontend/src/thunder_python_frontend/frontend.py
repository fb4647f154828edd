"""Turns a call of a Python function into a program: a prologue, a computation and an epilogue, or else a fallback."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from thunder_core import (
    BoundSymbol,
    CompileData,
    Fallback,
    Frontend,
    Program,
    Proxy,
    SourceLocation,
    Tag,
    Trace,
    Tracer,
)
from thunder_core.errors import TOO_DEEP
from thunder_core.ir.journal import Journal
from thunder_core.options import CACHE_OPTIONS, FALLBACK_OPTIONS
from thunder_core.runtime.compiler import MAX_ENTRIES
from thunder_core.runtime.jit import jit
from thunder_python_frontend import private
from thunder_python_frontend.codegen.script import Guard
from thunder_python_frontend.codegen.sources import Call
from thunder_python_frontend.errors import SharpEdgeError, SharpEdgeWarning
from thunder_python_frontend.fallback.payoff import AdaptiveCall, Payoff
from thunder_python_frontend.fallback.replay import Replay
from thunder_python_frontend.fallback.runner import Callee, CallerSettings, PythonRunner
from thunder_python_frontend.function import wrap_callable
from thunder_python_frontend.guards.conditions import IsNot, IsTrue
from thunder_python_frontend.guards.modes import is_capturing
from thunder_python_frontend.guards.prologue import Prologue
from thunder_python_frontend.interpreter.attempt import Attempt
from thunder_python_frontend.module import wrap_module
from thunder_python_frontend.options import SHARP_EDGES_OPTIONS
from thunder_python_frontend.recording.journal import AtenJournal
from thunder_python_frontend.state.cursor import UNSTABLE, FallbackCause
from thunder_python_frontend.state.history import History
from thunder_python_frontend.state.reasons import remedy_for

MAX_OUTCOMES = 8
"""How many ways the data may go at one line before that line is left to Python."""

_LINES_THAT_COMPILE_QUICKLY = 200


@attrs.frozen
class _Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    journal: Journal | None


class PythonFrontend(Frontend):
    """The frontend that traces any Python callable."""

    name = "python"

    def tracer(self, target: Any, data: CompileData) -> Tracer:
        """Make the tracer of one jitted function."""
        return PythonTracer(getattr(target, "__qualname__", type(target).__name__), self.uncompiled(target, data), data)

    def uncompiled(self, target: Any, data: CompileData) -> Callable[..., Any]:
        """Give the target, or for a module that is jitted in place, the call that bypasses the compiled one."""
        is_in_place = isinstance(target, torch.nn.Module) and data.flag("inplace")
        return private.uncompiled_call(target) if is_in_place else target

    def wrap(self, target: Any, jitted: Callable[..., Any], data: CompileData) -> Any:
        """Make the compiled function look and behave like the target."""
        if isinstance(target, torch.nn.Module):
            return wrap_module(target, jitted, data)
        return wrap_callable(target, jitted)


class PythonTracer(Tracer):
    """Traces the calls of one function that miss its cache, and learns from each what keeps changing."""

    def __init__(self, name: str, target: Any, data: CompileData) -> None:
        self.name = name
        self.target = target
        self.data = data
        if isinstance(target, Callee):
            self._settings = target.settings
        else:
            self._settings = CallerSettings(set(), Payoff(is_watched=data.may_skip_compiling), MAX_ENTRIES)
        self._history = History(data.cache_option)
        self._runner = PythonRunner(self._jit_callee, self._settings.payoff)
        self._callees: list[Callable[..., Any]] = []
        self._outcomes: dict[SourceLocation | None, set[tuple[str, ...]]] = collections.defaultdict(set)
        self._programs = 0

    def acquire(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
        """Trace a call, and give its program or a fallback."""
        return self.acquire_again(None, args, kwargs)

    def acquire_again(self, journal: Journal | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
        """Trace a call, with the random numbers that an earlier attempt at it has drawn."""
        mode = private.foreign_mode()
        if mode is not None:
            return self._plain_python(IsNot(Call(private.foreign_mode), None), f"it is called under {mode}")
        if is_capturing():  # the graph would record the operators that tracing runs, too
            reason = "it would have to be compiled while a CUDA graph is being captured"
            return self._plain_python(IsTrue(Call(is_capturing)), reason)
        if self._programs >= self._settings.max_programs and self.data.cache_option is not CACHE_OPTIONS.NO_CACHING:
            reason = f"it has been compiled {self._programs} times, and something that it reads keeps changing"
            return self._fallback(Program(Prologue().trace()), FallbackCause(reason, None))
        call = _Call(args, kwargs, journal)
        self._history.begin_call()
        with contextlib.ExitStack() as cleanup:
            attempt = self._attempt_with_routing(call, cleanup)
            if attempt.has_succeeded and (cause := self._unstable_line(attempt)) is not None:
                attempt = self._best_attempt(call, cleanup)  # it now stops at that line, and finds its callers
                attempt.cursor.cause = attempt.cursor.cause or cause
            return self._program(attempt)

    def _plain_python(self, guard: Guard, reason: str) -> Program:
        """Give a fallback that jits nothing, and holds for as long as `guard` does."""
        prologue = Prologue()
        prologue.check(guard)
        return Program(
            prologue.trace(), fallback=Fallback(self.name, reason, None, self.target, remedy=remedy_for(reason))
        )

    def _program(self, attempt: Attempt) -> Program:
        if attempt.cursor.cause is not None:
            self._programs += 1
            return self._fallback(attempt.guards_so_far(), attempt.cursor.cause)
        if attempt.error is not None:
            reason = f"tracing it raised {type(attempt.error).__name__}: {attempt.error}"
            reason = TOO_DEEP if isinstance(attempt.error, RecursionError) else reason
            fallback = Fallback(self.name, reason, attempt.cursor.location, self.target, unless_it_raises=True)
            return attrs.evolve(attempt.guards_so_far(), fallback=fallback)
        self._programs += 1
        self._report_sharp_edges(attempt.state.effects.sharp_edges)
        return attempt.program()

    def _attempt(self, call: _Call, cleanup: contextlib.ExitStack) -> Attempt:
        attempt = Attempt(self.name, self.data, self._history, self._settings.unstable_lines, call.journal)
        cleanup.callback(attempt.close)
        attempt.run(None if isinstance(self.target, Callee) else self.target, call.args, call.kwargs)
        return attempt

    def _best_attempt(self, call: _Call, cleanup: contextlib.ExitStack) -> Attempt:
        """Trace the call, and again with constants if a symbolic number may have been what stopped it."""
        attempt = self._attempt(call, cleanup)
        is_unstable = attempt.cursor.cause is not None and attempt.cursor.cause.reason is UNSTABLE
        if attempt.has_succeeded or is_unstable or not attempt.state.inputs.has_symbols:
            return attempt
        with self._history.suspended():
            constant = self._attempt(call, cleanup)
        return constant if constant.has_succeeded else attempt

    def _attempt_with_routing(self, call: _Call, cleanup: contextlib.ExitStack) -> Attempt:
        """Trace the call, and again for sizes of any value if its data decides many."""
        history = self._history.routing
        if not history.has_many_sizes:
            attempt = self._best_attempt(call, cleanup)
            if history.has_many_sizes is False or not attempt.has_succeeded or not attempt.state.routing.has_many_sizes:
                return attempt
            history.has_many_sizes = True
        while not (attempt := self._attempt(call, cleanup)).has_succeeded and (body := attempt.state.routing.body):
            history.kept_tests.add(body.location)
        if attempt.has_succeeded:
            return attempt
        history.has_many_sizes = False
        return self._best_attempt(call, cleanup)

    def _unstable_line(self, attempt: Attempt) -> FallbackCause | None:
        """Find a line whose checks on data would need an entry for nearly every call, as routing to experts does."""
        assert attempt.computation is not None
        outcomes: dict[SourceLocation | None, list[str]] = collections.defaultdict(list)
        for line in attempt.computation.bound_symbols:
            if Tag.CHECK in line.tags:
                outcomes[line.location] += [_outcome(leaf) for leaf in line.leaves() if Tag.CHECK in leaf.tags]
        is_patient = self.data.fallback is FALLBACK_OPTIONS.ERROR or self.data.cache_option is CACHE_OPTIONS.NO_CACHING
        is_long = len(attempt.computation.bound_symbols) > _LINES_THAT_COMPILE_QUICKLY
        for location, outcome in outcomes.items():
            self._outcomes[location].add(tuple(outcome))
            # A line that decides many things in one call has too many ways to go for any of them to recur.
            is_routing = is_long and len(outcome) >= MAX_OUTCOMES and self._differ_in_data(location)
            limit = 1 if is_routing else MAX_OUTCOMES
            if len(self._outcomes[location]) > limit and not is_patient:
                self._settings.unstable_lines.add(location)
                return FallbackCause(UNSTABLE, location)
        return None

    def _differ_in_data(self, location: SourceLocation | None) -> bool:
        """Whether the line's outcomes differ by more than their length, as those of a loop that ends sooner do not."""
        return any(
            sum(a != b for a, b in zip(first, second)) > 2
            for first, second in itertools.combinations(self._outcomes[location], 2)
        )

    def give_up(self, program: Program, reason: str, location: SourceLocation | None) -> Program:
        """Give a fallback under the guards of a program that a later stage could not compile."""
        return self._fallback(program, FallbackCause(reason, location))

    def callees(self) -> list[Callable[..., Any]]:
        """List the jitted forms of the modules and functions that its fallbacks have called."""
        return list(self._callees)

    def knowledge(self) -> Any:
        """Give which sizes and numbers have changed."""
        return self._history.knowledge()

    def learn(self, knowledge: Any) -> None:
        """Take up which sizes and numbers changed in another process."""
        self._history.learn(knowledge)

    def new_journal(self) -> Journal:
        """Make an empty journal, which records ATen's operators."""
        return AtenJournal()

    def replay(
        self, function: Callable[..., Any], journal: Journal, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Run a call as Python, without repeating the writes and the draws that the journal records."""
        if journal.has_results_ahead:
            function = functools.partial(Replay(journal).run, function)
        return super().replay(function, journal, args, kwargs)

    def why_miss(self, old: Program, new: Program) -> str | None:
        """Describe the first guarded fact in which two programs differ."""
        fact = old.log.first_difference(new.log) if old.log and new.log else None
        if fact is not None or old.computation is None or new.computation is None:
            return fact
        return _other_decision(old.computation, new.computation)

    def _fallback(self, guarded: Program, cause: FallbackCause) -> Program:
        self._runner.block(cause.callers)
        run = self._runner.run
        if not isinstance(self.target, Callee):
            run = functools.partial(AdaptiveCall(run, self._settings.payoff).call, self.target)
        is_unstable = cause.location is not None and cause.location in self._settings.unstable_lines
        replaces = functools.partial(_checks_at, cause.location) if is_unstable else None
        fallback = Fallback(
            self.name, cause.reason, cause.location, run, replaces=replaces, remedy=remedy_for(cause.reason)
        )
        return attrs.evolve(guarded, computation=None, epilogue=None, fallback=fallback)

    def _jit_callee(self, name: str) -> Callable[..., Any]:
        settings = self._settings
        if self._programs >= settings.max_programs:  # whatever keeps changing may well reach the callee too
            settings = attrs.evolve(settings, max_programs=MAX_OUTCOMES)
        options = {option: value for option, value in self.data.arguments.items() if option != "inplace"}
        with warnings.catch_warnings(action="ignore"):  # about the options, which were given once already
            jitted = jit(Callee(name, settings), **options)
        self._callees.append(jitted)
        return jitted

    def _report_sharp_edges(self, edges: dict[str, SourceLocation | None]) -> None:
        policy = self.data.choice("sharp_edges", SHARP_EDGES_OPTIONS)
        if policy is SHARP_EDGES_OPTIONS.ALLOW:
            return
        for edge, location in edges.items():
            message = f"{self.name} has a sharp edge: it {edge}" + (f"\n  {location}" if location else "")
            if policy is SHARP_EDGES_OPTIONS.ERROR:
                raise SharpEdgeError(message)
            warnings.warn(message, SharpEdgeWarning, stacklevel=6)


def _other_decision(old: Trace, new: Trace) -> str | None:
    """Describe the first decision on sizes or on data that two computations have made differently."""
    decided = set(new.assumptions.locations.values())
    for text, location in old.assumptions.locations.items():
        if text not in new.assumptions.conditions and location in decided:
            return f"its sizes no longer satisfy {text}" + (f"\n  {location}" if location else "")
    checks = ([line for line in trace.bound_symbols if Tag.CHECK in line.tags] for trace in (old, new))
    for before, after in zip(*checks):
        outcomes = [[_outcome(leaf) for leaf in line.leaves() if Tag.CHECK in leaf.tags] for line in (before, after)]
        if outcomes[0] != outcomes[1] and before.location is not None:
            return f"the data took another path\n  {before.location}"
    return None


def _checks_at(location: SourceLocation | None, program: Program) -> bool:
    lines = program.computation.body if program.computation is not None else ()
    return any(Tag.CHECK in line.tags and line.location == location for line in lines)


def _outcome(check: BoundSymbol) -> str:
    value, expected = check.args
    return repr(expected if isinstance(value, Proxy) else check.args)
