"""Runs a function once under the tracer, and assembles the prologue, computation and epilogue of that run."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Container
from typing import Any

import attrs
import torch

from thunder_core import CannotCompile, CompileData, Program, SourceLocation, Tag, Trace, tensors_among
from thunder_core.ir.journal import Journal
from thunder_core.options import CACHE_OPTIONS
from thunder_python_frontend import private
from thunder_python_frontend.codegen.operands import Variable
from thunder_python_frontend.codegen.script import CHECK
from thunder_python_frontend.codegen.sources import Call, Item
from thunder_python_frontend.guards.cache import is_watched
from thunder_python_frontend.guards.conditions import ArgumentsAre, IsFalse, IsSame, IsTrue
from thunder_python_frontend.guards.modes import ask_torch, describe_modes, guard_modes
from thunder_python_frontend.guards.optimizing import optimize
from thunder_python_frontend.guards.outlining import outlined
from thunder_python_frontend.guards.prologue import Output
from thunder_python_frontend.interpreter.epilogue import EpilogueBuilder, is_plain_result
from thunder_python_frontend.interpreter.setup import Activation, new_state
from thunder_python_frontend.interpreter_log import InterpreterLog, Step
from thunder_python_frontend.options import SHARP_EDGES_OPTIONS
from thunder_python_frontend.state.cursor import Cursor, FallbackCause, StopTracing
from thunder_python_frontend.state.history import History, argument_path

logger = logging.getLogger("thunder")


class Attempt:
    """One run of a function on the arguments of a call. It ends in a program, a `cause` to fall back, or an `error`."""

    def __init__(
        self,
        name: str,
        data: CompileData,
        history: History,
        unstable_lines: Container[SourceLocation | None],
        journal: Journal | None,
    ) -> None:
        self.name = name
        self.data = data
        self.cursor = Cursor(unstable_lines, logs_every_step=data.flag("record_history"))
        self.state = new_state(name, history, self.cursor, journal)
        if data.flag("record_history") or data.choice("sharp_edges", SHARP_EDGES_OPTIONS) is SHARP_EDGES_OPTIONS.WARN:
            self.cursor.keep_off_disk("its options ask for a report on its tracing")
        self.error: Exception | None = None
        self.computation: Trace | None = None
        self._epilogue: Trace | None = None
        self._records_gradients = False
        self._is_in_checkpoint = private.is_in_checkpoint()  # read now, since tracing installs hooks of its own
        self._passed: tuple[Variable, ...] = ()  # from the prologue to the epilogue

    def run(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Trace a call of `target`. If that is `None`, the first argument is called with the others."""
        for name, fact in describe_modes().items():
            self.state.prologue.note(name, fact)
        activation = Activation(self.state)
        try:
            try:
                activation.begin()
                self._finish(self.state.call(*self._guard_call(target, args, kwargs)))
            finally:
                activation.end()
        except KeyboardInterrupt:  # it may have come in the middle of `end`
            activation.end()
            raise
        except StopTracing:
            pass
        except CannotCompile as error:
            self.cursor.cause = self.cursor.cause or FallbackCause(error.reason, error.location or self.cursor.location)
        except Exception as error:
            logger.debug("Tracing %s raised", self.name, exc_info=True)
            self.error = error

    def close(self) -> None:
        """Break the cycles, so that the examples and the user's objects are freed now and not by the collector."""
        vars(self.state).clear()
        vars(self.cursor).clear()
        self.error = None

    @property
    def has_succeeded(self) -> bool:
        """Whether the run has a program."""
        return self.cursor.cause is None and self.error is None

    def _guard_call(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """Guard the function and its arguments, and give them as the program gets them."""
        prologue = self.state.prologue
        externals = self.state.externals
        prologue.note("the list of arguments", f"{len(args)} by position and {list(kwargs)}")
        prologue.check(ArgumentsAre(prologue.args, prologue.kwargs, len(args), tuple(kwargs)))
        if target is None:
            target = args[0]
            function = externals.read(target, "self", Item(prologue.args, 0))
            first = 1
        else:
            function = externals.read_root(target)
            first = 0
        positional = tuple(
            externals.read(args[index], argument_path(name), Item(prologue.args, index))
            for index, name in enumerate(_parameter_names(target, len(args) - first), first)
        )
        keywords = {
            name: externals.read(value, argument_path(name), Item(prologue.kwargs, name))
            for name, value in kwargs.items()
        }
        return function, positional, keywords

    def _finish(self, result: object) -> None:
        state = self.state
        state.routing.end_body()
        self.cursor.cause = self.cursor.cause or self.cursor.cause_if_caught
        if self.cursor.cause is not None:
            return
        state.modes.log_net_changes()
        state.scopes.require_closed()
        state.backward.finish()
        if state.effects.log or not is_plain_result(state, result, only_tuples=state.backward.is_watching):
            builder = EpilogueBuilder(state)
            self._epilogue = builder.build(result)
            state.backward.require_private(builder.identities)
            result = tuple(builder.computed)
            self._passed = tuple(builder.passed)
        self.computation = state.recorder.finish(result)
        self.computation.set_provenance("the Python frontend")
        lines = (line for line in self.computation.body if Tag.NO_GRAD not in line.marks)
        outs = (out for line in lines for leaf in line.leaves() for out in tensors_among(leaf.flat_proxy_outs))
        self._records_gradients = any(out.requires_grad for out in outs)
        if self._records_gradients:
            state.inputs.require_plain_gradients()
            # A checkpoint stops its second run at the last saved tensor, and so before the epilogue.
            if state.effects.precede_autograd and self._is_in_checkpoint:
                state.prologue.check(IsTrue(Call(private.is_in_checkpoint)))
                state.fall_back("a checkpoint around it repeats only part of the call, with a side effect in that part")

    def program(self) -> Program:
        """Add the last guards, and give the program of a run that has succeeded."""
        state = self.state
        prologue = state.prologue
        prologue.location = None
        state.shadows.guard_against_aliasing()
        state.externals.guard_distinctness()
        if self.data.cache_option is CACHE_OPTIONS.SAME_INPUT:
            prologue.drop(line for line in prologue.lines if line.symbol is CHECK)
        has_tensors = state.inputs.guard_tensors(state.externals.type_guards)
        guard_modes(prologue, has_checked_tensors=has_tensors, records_gradients=self._records_gradients)
        if self._records_gradients and state.effects.precede_autograd:
            prologue.check(IsFalse(Call(private.is_in_checkpoint)))
        guarded = self._with_prologue((tuple(state.inputs.sources), self._passed))
        return attrs.evolve(
            guarded,
            computation=self.computation,
            epilogue=self._epilogue,
            unsaveable_because=self.cursor.unsaveable_because,
        )

    def guards_so_far(self) -> Program:
        """Give a program with only the guards that were met before the run stopped, for a fallback.

        The metadata of tensors is left out, since it rarely decides whether a function can be traced.
        """
        self.state.prologue.check(IsSame(ask_torch(torch.is_grad_enabled), torch.is_grad_enabled()))
        return self._with_prologue(((), ()))

    def _with_prologue(self, output: Output) -> Program:
        prologue = self.state.prologue
        shadows = self.state.shadows
        written = shadows.written()
        prologue.lines = outlined(prologue.lines, output, prologue.names, lambda line: is_watched(line, written))
        trace = prologue.trace(output)
        optimized = optimize(prologue, output, written)
        steps = tuple(Step(site.code, site.lineno, depth) for site, depth in self.cursor.visited)
        return Program(trace, log=InterpreterLog(prologue.facts, steps), optimized_prologue=optimized)


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(
            function.forward if isinstance(function, torch.nn.Module) else function
        ).parameters
    except (TypeError, ValueError):
        parameters = {}  # type: ignore[assignment]
    names = [name for name, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"args[{index}]" for index in range(len(names), count)]
