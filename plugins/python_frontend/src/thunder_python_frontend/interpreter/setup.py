"""Wires the parts of a tracing together, and makes it the one that this thread's rewritten code reports to."""

from __future__ import annotations

import functools
import types
from typing import Any

from thunder_core.ir.journal import Journal
from thunder_python_frontend import stack
from thunder_python_frontend.bytecode import twins
from thunder_python_frontend.bytecode.sites import Site
from thunder_python_frontend.guards.prologue import Prologue
from thunder_python_frontend.handlers import table
from thunder_python_frontend.interpreter import calls
from thunder_python_frontend.interpreter.hooks import hooks_for
from thunder_python_frontend.recording.recorder import Recorder
from thunder_python_frontend.semantics import mappings
from thunder_python_frontend.state.arrays import Arrays
from thunder_python_frontend.state.backward import Backward
from thunder_python_frontend.state.classes import Classes
from thunder_python_frontend.state.cursor import Cursor
from thunder_python_frontend.state.effects import Effects
from thunder_python_frontend.state.externals import Externals
from thunder_python_frontend.state.history import History
from thunder_python_frontend.state.inputs import Inputs
from thunder_python_frontend.state.modes import Modes
from thunder_python_frontend.state.routing import Routing
from thunder_python_frontend.state.scopes import Scopes
from thunder_python_frontend.state.shadows import ShadowContext, Shadows
from thunder_python_frontend.state.tracing import TracingState


def new_state(name: str, history: History, cursor: Cursor, journal: Journal | None) -> TracingState:
    """Make the state for one run of the function `name`."""

    def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return calls.prepare_call(state, function, args, kwargs)()

    def as_key(key: object) -> Any:
        return mappings.as_key(state, key)

    recorder = Recorder(name, journal)
    prologue = Prologue()
    scopes = Scopes(cursor)
    effects = Effects(cursor, scopes)
    inputs = Inputs(cursor, prologue, recorder, history)
    externals = Externals(cursor, prologue, inputs, scopes, functools.partial(table.has_handler, recorder))
    backward = Backward(cursor, externals, inputs)
    shadows = Shadows(ShadowContext(cursor, externals, effects, scopes, backward, as_key))
    state = TracingState(
        call=call,
        cursor=cursor,
        recorder=recorder,
        prologue=prologue,
        inputs=inputs,
        externals=externals,
        shadows=shadows,
        classes=Classes(externals, shadows),
        arrays=Arrays(cursor, externals, recorder, history),
        effects=effects,
        modes=Modes(cursor, externals, effects, backward, recorder),
        scopes=scopes,
        backward=backward,
        routing=Routing(history.routing, cursor, recorder, externals, effects),
    )
    return state


class Activation:
    """Makes a tracing the current one of this thread, from `begin` to `end`."""

    def __init__(self, state: TracingState) -> None:
        self._state = state
        self._hooks = hooks_for(state)
        self._outer = twins.active.find_hooks

    def begin(self) -> None:
        """Start to receive hooks and to record operators."""
        twins.active.find_hooks = self._arrive_at
        stack.make_room(self)
        self._state.recorder.__enter__()

    def end(self) -> None:
        """Put back all that tracing has switched. If this is interrupted, it can be called again."""
        self._state.cursor.close_generators()
        self._state.modes.restore()
        self._state.subclasses.close()
        self._state.recorder.__exit__()
        stack.give_room_back(self)
        twins.active.find_hooks = self._outer

    def _arrive_at(self, site: Site) -> types.SimpleNamespace:
        state = self._state
        cursor = state.cursor
        previous = cursor.site
        cursor.site = site
        if previous is None or site.lineno != previous.lineno or site.code is not previous.code:
            cursor.enter_line(site)
            state.prologue.location = state.recorder.location = cursor.location
        if state.routing.body is not None:
            state.routing.arrive_at(site)
        return self._hooks
