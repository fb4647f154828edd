"""From a call of a Python function to a program: a prologue, a computation and an epilogue, or else a fallback."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
import logging
import warnings
from collections.abc import Callable
from typing import Any

import attrs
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
    tensors_among,
)
from thunder_core.errors import TOO_DEEP
from thunder_core.ir.journal import Journal
from thunder_core.options import CACHE_OPTIONS, FALLBACK_OPTIONS, SHARP_EDGES_OPTIONS
from thunder_core.runtime.jit import MAX_ENTRIES, CompileStats, compiler_of, jit
from thunder_python_frontend import modes, private
from thunder_python_frontend.epilogue import EpilogueBuilder, is_plain_result
from thunder_python_frontend.errors import SharpEdgeError, SharpEdgeWarning
from thunder_python_frontend.fallback import Callee, Delegate
from thunder_python_frontend.function import wrap_callable
from thunder_python_frontend.gains import Gains, Probe
from thunder_python_frontend.history import History, argument_path
from thunder_python_frontend.interpreter_log import InterpreterLog, Step
from thunder_python_frontend.module import wrap_module
from thunder_python_frontend.randomness import Replay
from thunder_python_frontend.script import Pinned, Script, Variable
from thunder_python_frontend.shortcut import shortcut
from thunder_python_frontend.tracer import UNSTABLE, Obstacle, Refusal, Tracing
from thunder_torch_ops.dispatch.journal import AtenJournal

logger = logging.getLogger("thunder")

MAX_OUTCOMES = 8
"""How many ways the data may go at one line before that line is left to Python."""

_LINES_THAT_COMPILE_QUICKLY = 200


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
        self.tracing = Tracing(tracer.data, tracer.history, tracer.name, tracer.unstable_lines)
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
        outside = self.tracing.outside
        target = self.tracer.target
        positional, keywords = self.parameters
        outside.note("the arguments", f"{len(args)} by position and {list(kwargs)} by keyword")
        if kwargs:
            outside.prologue.check(
                "len({0}) != {1} or tuple({2}) != {3}", positional, len(args), keywords, tuple(kwargs)
            )
        else:
            outside.prologue.check("len({0}) != {1} or {2}", positional, len(args), keywords)
        if isinstance(target, Callee):
            function = outside.fetch(args[0], "self", "{0}[0]", positional)
            first = 1
            names = _parameter_names(args[0], len(args) - 1)
        else:
            function = outside.adopt_root(target)
            first = 0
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
            result = tuple(builder.computed)
            self.passed = tuple(builder.passed)
        self.computation = tracing.recorder.finish(result)
        self.computation.set_provenance("the Python frontend")
        lines = (line for line in self.computation.body if Tag.NO_GRAD not in line.marks)
        outs = (out for line in lines for leaf in line.leaves() for out in tensors_among(leaf.flat_proxy_outs))
        self.records_gradients = any(out.requires_grad for out in outs)
        if self.records_gradients:
            tracing.inputs.require_plain_gradients()

    def program(self) -> Program:
        tracing = self.tracing
        prologue = self.tracing.outside.prologue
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

    def prologue_so_far(self) -> Program:
        """The guards that were met before the obstacle. Those on the metadata of tensors rarely matter to it."""
        prologue = self.tracing.outside.prologue
        prologue.check(
            "{0}() is not {1}", Pinned(torch.is_grad_enabled, "torch.is_grad_enabled"), torch.is_grad_enabled()
        )
        faster = shortcut(prologue, self.parameters, ((), ()), self.tracing.shadows.written())
        return Program(prologue.finish(self.parameters, ((), ())), log=self.log(), faster_prologue=faster)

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
        self.delegate = Delegate(self._jit_callee, Gains(is_watched=data.may_skip_compiling))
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
            return self._fallback(Program(_prologue(lambda script: None)), Obstacle(reason, None))
        with contextlib.ExitStack() as cleanup:
            attempt = self._attempt(args, kwargs, cleanup)
            if attempt.has_succeeded and (obstacle := self._unstable_line(attempt)) is not None:
                attempt = self._attempt(args, kwargs, cleanup)  # it now stops at that line, and so finds its callers
                attempt.tracing.obstacle = attempt.tracing.obstacle or obstacle
            return self._program(attempt)

    def _program(self, attempt: Attempt) -> Program:
        if attempt.tracing.obstacle is not None:
            self._programs += 1
            return self._fallback(attempt.prologue_so_far(), attempt.tracing.obstacle)
        if attempt.error is not None:
            reason = f"tracing it raised {type(attempt.error).__name__}: {attempt.error}"
            reason = TOO_DEEP if isinstance(attempt.error, RecursionError) else reason
            fallback = Fallback(self.name, reason, attempt.tracing.location, self.data.fn, unless_it_raises=True)
            return attrs.evolve(attempt.prologue_so_far(), fallback=fallback)
        self._programs += 1
        self._report_sharp_edges(attempt.tracing)
        return attempt.program()

    def _attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any], cleanup: contextlib.ExitStack) -> Attempt:
        attempt = cleanup.enter_context(contextlib.closing(Attempt(self)))
        attempt.run(args, kwargs)
        is_unstable = attempt.tracing.obstacle is not None and attempt.tracing.obstacle.reason is UNSTABLE
        if attempt.has_succeeded or is_unstable or not attempt.tracing.inputs.has_symbols:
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
        is_long = len(attempt.computation.bound_symbols) > _LINES_THAT_COMPILE_QUICKLY
        for location, outcome in outcomes.items():
            self._outcomes[location].add(tuple(outcome))
            # A line that decides many things in one call has too many ways to go for any of them to recur.
            is_routing = is_long and len(outcome) >= MAX_OUTCOMES and self._differ_in_data(location)
            limit = 1 if is_routing else MAX_OUTCOMES
            if len(self._outcomes[location]) > limit and not is_patient:
                self.unstable_lines.add(location)
                return Obstacle(UNSTABLE, location)
        return None

    def _differ_in_data(self, location: SourceLocation | None) -> bool:
        """Whether the line's outcomes are no mere prefixes of each other, as those of a loop that ends sooner are."""
        return any(
            sum(a != b for a, b in zip(first, second)) > 2
            for first, second in itertools.combinations(self._outcomes[location], 2)
        )

    def give_up(self, program: Program, reason: str, location: SourceLocation | None) -> Program:
        return self._fallback(program, Obstacle(reason, location))

    def new_journal(self) -> Journal:
        return AtenJournal()

    def replay(self, function: Callable[..., Any], journal: Journal, args: Any, kwargs: Any) -> Any:
        if journal.has_results_ahead:
            function = functools.partial(Replay(journal).run, function)
        return super().replay(function, journal, args, kwargs)

    def why_miss(self, old: Program, new: Program) -> str | None:
        return old.log.first_difference(new.log) if old.log and new.log else None

    def _fallback(self, guarded: Program, obstacle: Obstacle) -> Program:
        self.delegate.block(obstacle.callers)
        run = self.delegate.run
        if not isinstance(self.target, Callee):
            run = functools.partial(Probe(run, self.delegate.gains).call, self.target)
        is_unstable = obstacle.location is not None and obstacle.location in self.unstable_lines
        replaces = functools.partial(_checks_at, obstacle.location) if is_unstable else None
        fallback = Fallback(self.name, obstacle.reason, obstacle.location, run, replaces=replaces)
        return attrs.evolve(guarded, computation=None, epilogue=None, fallback=fallback)

    def _jit_callee(self, callee: Callee) -> Callable[..., Any]:
        options = {name: value for name, value in self.data.arguments.items() if name != "inplace"}
        with warnings.catch_warnings(action="ignore"):  # about the options, which were given once already
            jitted = jit(callee, **options)
        compiler: Any = compiler_of(jitted)
        compiler.tracer.unstable_lines = self.unstable_lines
        compiler.tracer.delegate.gains = self.delegate.gains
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


def _checks_at(location: SourceLocation | None, program: Program) -> bool:
    lines = program.computation.body if program.computation is not None else ()
    return any(Tag.CHECK in line.tags and line.location == location for line in lines)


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
