"""From a call of a Python function to a program: a prologue, a computation and an epilogue, or else a fallback."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import (
    BoundSymbol,
    CannotCompile,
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
from thunder_core.jit import MAX_ENTRIES, CompileStats, compiler_of, jit
from thunder_core.journal import Journal
from thunder_core.options import CACHE_OPTIONS, FALLBACK_OPTIONS, SHARP_EDGES_OPTIONS
from thunder_core.symbol import tensors_among
from thunder_python_frontend import modes, private
from thunder_python_frontend.epilogue import EpilogueBuilder, is_plain_result
from thunder_python_frontend.errors import SharpEdgeError, SharpEdgeWarning
from thunder_python_frontend.fallback import Callee, Delegate
from thunder_python_frontend.function import wrap_callable
from thunder_python_frontend.history import History, argument_path
from thunder_python_frontend.interpreter_log import InterpreterLog, Step
from thunder_python_frontend.module import wrap_module
from thunder_python_frontend.randomness import Replay
from thunder_python_frontend.script import Pinned, Script, Variable
from thunder_python_frontend.shortcut import shortcut
from thunder_python_frontend.tracer import Obstacle, Refusal, Tracing
from thunder_torch_ops.dispatch.journal import AtenJournal

logger = logging.getLogger("thunder")

MAX_OUTCOMES = 8
"""How many ways the data may go at one line before that line is left to Python."""


class PythonFrontend(Frontend):
    name = "python"

    def tracer(self, target: Any, data: CompileData) -> Tracer:
        return PythonTracer(target, data)

    def wrap(self, target: Any, jitted: Callable[..., Any], data: CompileData) -> Any:
        compiler: Any = compiler_of(jitted)
        compiler.tracer.stats = compiler.stats
        return (
            wrap_module(target, jitted, data) if isinstance(target, torch.nn.Module) else wrap_callable(target, jitted)
        )


class Attempt:
    """One run of the function under the tracer."""

    def __init__(self, tracer: PythonTracer) -> None:
        self.tracer = tracer
        self.tracing = Tracing(tracer.data, tracer.history, tracer.name)
        self.parameters = Variable("args"), Variable("kwargs")
        self.error: Exception | None = None
        self.computation: Trace | None = None
        self.epilogue: Trace | None = None
        self.records_gradients = False
        self.passed: tuple[Variable, ...] = ()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tracing = self.tracing
        for name, fact in modes.describe_modes().items():
            tracing.outside.note(name, fact)
        try:
            try:
                tracing.begin()
                self._finish(tracing.call(*self._adopt_call(args, kwargs)))
            finally:
                tracing.undo()
        except KeyboardInterrupt:  # it may have come in the middle of that
            tracing.undo()
            raise
        except Refusal:
            pass
        except CannotCompile as refusal:
            tracing.obstacle = tracing.obstacle or Obstacle(refusal.reason, refusal.location or tracing.location)
        except Exception as error:
            logger.debug("Tracing %s raised", self.tracer.name, exc_info=True)
            self.error = error

    def close(self) -> None:
        """Break the cycles, so that the examples and the user's objects are freed now and not by the collector."""
        vars(self.tracing).clear()
        self.error = None

    @property
    def has_succeeded(self) -> bool:
        return self.tracing.obstacle is None and self.error is None

    def _adopt_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        outside, target = self.tracing.outside, self.tracer.target
        positional, keywords = self.parameters
        outside.note("the arguments", f"{len(args)} by position and {list(kwargs)} by keyword")
        if kwargs:
            outside.prologue.check(
                "len({0}) != {1} or tuple({2}) != {3}", positional, len(args), keywords, tuple(kwargs)
            )
        else:
            outside.prologue.check("len({0}) != {1} or {2}", positional, len(args), keywords)
        if isinstance(target, Callee):
            function, first = outside.fetch(args[0], "self", "{0}[0]", positional), 1
            names = _parameter_names(args[0], len(args) - 1)
        else:
            function, first = outside.adopt_root(target), 0
            names = _parameter_names(target, len(args))
        return (
            function,
            tuple(
                outside.fetch(value, argument_path(name), "{0}[{1}]", positional, index)
                for index, (name, value) in enumerate(zip(names, args[first:]), first)
            ),
            {
                name: outside.fetch(value, argument_path(name), "{0}[{1}]", keywords, name)
                for name, value in kwargs.items()
            },
        )

    def _finish(self, result: Any) -> None:
        tracing = self.tracing
        tracing.obstacle = tracing.obstacle or tracing.obstacle_if_caught
        if tracing.obstacle is not None:
            return
        tracing.modes.log_net_changes()
        tracing.scopes.require_closed()
        tracing.later.finish()
        if tracing.log or not is_plain_result(tracing, result, only_tuples=tracing.later.is_watching):
            builder = EpilogueBuilder(tracing)
            self.epilogue = builder.build(result)
            tracing.later.require_private(builder.identities)
            result, self.passed = tuple(builder.computed), tuple(builder.passed)
        self.computation = tracing.recorder.finish(result)
        self.computation.set_provenance("the Python frontend")
        lines = (line for line in self.computation.body if Tag.NO_GRAD not in line.marks)
        outs = (out for line in lines for leaf in line.leaves() for out in tensors_among(leaf.flat_proxy_outs))
        self.records_gradients = any(out.requires_grad for out in outs)
        if self.records_gradients:
            tracing.inputs.require_plain_gradients()

    def program(self) -> Program:
        tracing, prologue = self.tracing, self.tracing.outside.prologue
        prologue.location = None
        tracing.shadows.guard_against_aliasing()
        tracing.outside.guard_distinctness()
        if tracing.data.cache_option is CACHE_OPTIONS.SAME_INPUT:
            prologue.drop(line for line in prologue.lines if Tag.CHECK in line.symbol.tags)
        modes.guard_modes(
            prologue, has_checked_tensors=tracing.inputs.guard_tensors(), records_gradients=self.records_gradients
        )
        output = tuple(tracing.inputs.sources), self.passed
        faster = shortcut(prologue, self.parameters, output, tracing.shadows.written())
        trace = prologue.finish(self.parameters, output)
        return Program(trace, self.computation, self.epilogue, log=self.log(), faster_prologue=faster)

    def prologue_so_far(self) -> Trace:
        """The guards that were met before the obstacle. Those on the metadata of tensors rarely matter to it."""
        prologue = self.tracing.outside.prologue
        prologue.check(
            "{0}() is not {1}", Pinned(torch.is_grad_enabled, "torch.is_grad_enabled"), torch.is_grad_enabled()
        )
        return prologue.finish(self.parameters, ((), ()))

    def log(self) -> InterpreterLog:
        steps = tuple(Step(site.code, site.lineno, depth) for site, depth in self.tracing.visited)
        return InterpreterLog(self.tracing.outside.facts, steps)


class PythonTracer(Tracer):
    def __init__(self, target: Any, data: CompileData) -> None:
        self.data = data
        self.name = getattr(target, "__qualname__", type(target).__name__)
        is_in_place = isinstance(target, torch.nn.Module) and data.flag("inplace")
        self.target = data.fn = private.uncompiled_call(target) if is_in_place else target
        self.history = History(data.cache_option)
        self.stats: CompileStats | None = None
        self.delegate = Delegate(self._jit_callee)
        self.unstable_lines: set[SourceLocation | None] = set()  # shared with the callees of a fallback
        self._outcomes: dict[SourceLocation | None, set[Any]] = collections.defaultdict(set)
        self.max_programs = MAX_ENTRIES
        self._programs = 0

    def acquire(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
        mode = private.foreign_mode()
        if mode is not None:
            prologue = _prologue(lambda script: script.check("{0}() is None", private.foreign_mode))
            return Program(prologue, fallback=Fallback(self.name, f"it is called under {mode}", None, self.data.fn))
        if modes.is_capturing():  # the graph would record the operators that tracing runs, too
            prologue = _prologue(lambda script: script.check("not {0}()", modes.is_capturing))
            reason = "it would have to be compiled while a CUDA graph is being captured"
            return Program(prologue, fallback=Fallback(self.name, reason, None, self.data.fn))
        if self._programs >= self.max_programs and self.data.cache_option is not CACHE_OPTIONS.NO_CACHING:
            reason = f"it has been compiled {self._programs} times, and something that it reads keeps changing"
            return self._fallback(_prologue(lambda script: None), Obstacle(reason, None), None)
        with contextlib.ExitStack() as cleanup:
            return self._program(self._attempt(args, kwargs, cleanup))

    def _program(self, attempt: Attempt) -> Program:
        if attempt.tracing.obstacle is not None:
            self._programs += 1
            return self._fallback(attempt.prologue_so_far(), attempt.tracing.obstacle, attempt.log())
        if attempt.error is not None:
            reason = f"tracing it raised {type(attempt.error).__name__}: {attempt.error}"
            reason = TOO_DEEP if isinstance(attempt.error, RecursionError) else reason
            fallback = Fallback(self.name, reason, attempt.tracing.location, self.data.fn, unless_it_raises=True)
            return Program(attempt.prologue_so_far(), fallback=fallback, log=attempt.log())
        self._programs += 1
        self._report_sharp_edges(attempt.tracing)
        if (obstacle := self._unstable_line(attempt)) is not None:
            return self._fallback(attempt.prologue_so_far(), obstacle, attempt.log())
        return attempt.program()

    def _attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any], cleanup: contextlib.ExitStack) -> Attempt:
        attempt = cleanup.enter_context(contextlib.closing(Attempt(self)))
        attempt.run(args, kwargs)
        if attempt.has_succeeded or not attempt.tracing.inputs.has_symbols:
            return attempt
        # A symbolic number may have reached something that needs a real one.
        constant = cleanup.enter_context(contextlib.closing(Attempt(self)))
        with self.history.suspended():
            constant.run(args, kwargs)
        return constant if constant.has_succeeded else attempt

    def _unstable_line(self, attempt: Attempt) -> Obstacle | None:
        """Routing, and the like, would need an entry for nearly every call."""
        assert attempt.computation is not None
        outcomes: dict[SourceLocation | None, list[str]] = collections.defaultdict(list)
        for line in attempt.computation.bound_symbols:
            if Tag.CHECK in line.tags:
                outcomes[line.location] += [_outcome(leaf) for leaf in line.leaves() if Tag.CHECK in leaf.tags]
        is_patient = self.data.fallback is FALLBACK_OPTIONS.ERROR or self.data.cache_option is CACHE_OPTIONS.NO_CACHING
        for location, outcome in outcomes.items():
            self._outcomes[location].add(tuple(outcome))
            if location in self.unstable_lines or (len(self._outcomes[location]) > MAX_OUTCOMES and not is_patient):
                self.unstable_lines.add(location)
                return Obstacle("the data takes another path through it on nearly every call", location)
        return None

    def give_up(self, program: Program, reason: str, location: SourceLocation | None) -> Program:
        return self._fallback(program.prologue, Obstacle(reason, location), program.log)

    def new_journal(self) -> Journal:
        return AtenJournal()

    def replay(self, function: Callable[..., Any], journal: Journal, args: Any, kwargs: Any) -> Any:
        if journal.has_results_ahead:
            function = functools.partial(Replay(journal).run, function)
        return super().replay(function, journal, args, kwargs)

    def why_miss(self, old: Program, new: Program) -> str | None:
        return old.log.first_difference(new.log) if old.log and new.log else None

    def _fallback(self, prologue: Trace, obstacle: Obstacle, log: InterpreterLog | None) -> Program:
        self.delegate.block(obstacle.callers)
        run = (
            self.delegate.run if isinstance(self.target, Callee) else functools.partial(self.delegate.run, self.target)
        )
        return Program(prologue, fallback=Fallback(self.name, obstacle.reason, obstacle.location, run), log=log)

    def _jit_callee(self, callee: Callee) -> Callable[..., Any]:
        options = {name: value for name, value in self.data.arguments.items() if name != "inplace"}
        with warnings.catch_warnings(action="ignore"):  # about the options, which were given once already
            jitted = jit(callee, **options)
        compiler: Any = compiler_of(jitted)
        compiler.tracer.unstable_lines = self.unstable_lines
        if self._programs >= self.max_programs or self.max_programs < MAX_ENTRIES:
            compiler.tracer.max_programs = MAX_OUTCOMES  # whatever keeps changing may well reach it too
        if self.stats is not None:
            self.stats.callees.append(compiler)
        return jitted

    def _report_sharp_edges(self, tracing: Tracing) -> None:
        for edge, location in tracing.sharp_edges.items() if self.data.sharp_edges != SHARP_EDGES_OPTIONS.ALLOW else ():
            message = f"{self.name} has a sharp edge: it {edge}" + (f"\n  {location}" if location else "")
            if self.data.sharp_edges is SHARP_EDGES_OPTIONS.ERROR:
                raise SharpEdgeError(message)
            warnings.warn(message, SharpEdgeWarning, stacklevel=6)


def _outcome(check: BoundSymbol) -> str:
    value, expected = check.args
    return repr(expected if isinstance(value, Proxy) else check.args)


def _prologue(guard: Callable[[Script], Any]) -> Trace:
    script = Script("prologue")
    guard(script)
    return script.finish((Variable("args"), Variable("kwargs")), ((), ()))


def _parameter_names(function: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(
            function.forward if isinstance(function, torch.nn.Module) else function
        ).parameters
    except (TypeError, ValueError):
        parameters = {}  # type: ignore[assignment]
    names = [name for name, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"args[{index}]" for index in range(len(names), count)]
