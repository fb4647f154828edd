"""The state of one trace, and the hooks that rewritten code calls."""

from __future__ import annotations

import contextlib
import sys
import threading
import types
import weakref
from collections.abc import Callable, Container
from typing import Any, NoReturn

import attrs
import torch

from thunder_core import CompileData, SourceLocation, tracectx
from thunder_python_frontend import (
    attributes,
    calls,
    containers,
    natives,
    operators,
    polyfills,
    stack,
    tensors,
    text,
    variables,
)
from thunder_python_frontend.arrays import Arrays
from thunder_python_frontend.files import is_installed_file, is_library_file, is_script_namespace
from thunder_python_frontend.history import History
from thunder_python_frontend.inputs import Inputs
from thunder_python_frontend.later import Later
from thunder_python_frontend.modes import Modes
from thunder_python_frontend.outside import Known, Outside
from thunder_python_frontend.rewriter import rewrite_everything
from thunder_python_frontend.scopes import Scopes
from thunder_python_frontend.shadows import Shadows
from thunder_python_frontend.sites import Site
from thunder_python_frontend.values import ABSENT, NAMED, has_type, name_of, type_of
from thunder_torch_ops import Recorder

MAX_LINES = 100_000
UNSTABLE = "the data takes another path through it on nearly every call"
_SETTINGS = (int, float, str, tuple, type(None), torch.Tensor)


class Refusal(BaseException):
    """Unwinds a program that cannot be traced. It is no `Exception`, so that the program does not catch it."""


@attrs.frozen
class Obstacle:
    """Why a trace was refused. `callers` is the code that was running, all of which has to run as Python."""

    reason: str
    location: SourceLocation | None
    callers: tuple[types.CodeType, ...] = ()


class _Active(threading.local):
    tracing: Tracing | None = None


_active = _Active()
_rewritten: dict[int, types.CodeType] = {}
_originals: dict[int, types.CodeType] = {}  # by the id of the twin; they stay alive, since ids are reused


def _find_hooks(site: Site) -> Tracing:
    tracing = _active.tracing
    if tracing is None:
        raise GeneratorExit  # only a generator outlives its trace, and it must have no effect
    if site is not tracing.site:
        tracing.arrive_at(site)
    return tracing


class Tracing:
    """One run of a function on examples. The hooks are written in the modules named after what they model."""

    def __init__(self, data: CompileData, history: History, name: str, unstable_lines: Container[Any] = ()) -> None:
        self.unstable_lines = unstable_lines
        self.data = data
        self.history = history
        self.recorder = Recorder(name)
        self.outside = Outside(self)
        self.shadows = Shadows(self)
        self.inputs = Inputs(self)
        self.modes = Modes(self)
        self.scopes = Scopes(self)
        self.arrays = Arrays(self)
        self.later = Later(self)

        self.log: list[tuple[str, tuple[Any, ...], SourceLocation | None]] = []  # the writes, for the epilogue
        self.sharp_edges: dict[str, SourceLocation | None] = {}
        self.obstacle: Obstacle | None = None
        self.obstacle_if_caught: Obstacle | None = None

        self.callers_exception = sys.exception()
        self.is_in_backward = False
        self.site: Site | None = None
        self.location: SourceLocation | None = None
        self.visited: list[tuple[Site, int]] = []
        self._logged: set[tuple[int, int]] | None = None if data.flag("record_history") else set()
        self._user_has_run = False
        self._outer = _active.tracing

        self.class_attributes: dict[tuple[int, str, int], Any] = {}
        self.instance_dicts: dict[int, Any] = {}
        self.guarded: set[Any] = set()
        self.inside_grads: dict[int, tuple[torch.Tensor, Any]] = {}
        self.data_aliases: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.forks: dict[Known, Any] = {}
        self.draws = 0
        self.generators: weakref.WeakSet[Any] = weakref.WeakSet()

    def begin(self) -> None:
        _active.tracing = self
        stack.make_room(self)
        self.recorder.__enter__()

    def undo(self) -> None:
        """Leave no sign of having traced. If this is interrupted, it can be called again."""
        self.close_generators()
        self.modes.restore()
        self.recorder.__exit__()
        stack.give_room_back(self)
        _active.tracing = self._outer

    def close_generators(self) -> None:
        for generator in list(self.generators):
            with contextlib.suppress(Exception, Refusal):
                generator.close()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """For code that really runs, once, and is no part of the trace."""
        return tracectx(None)

    # Where the program is

    def arrive_at(self, site: Site) -> None:
        previous = self.site
        self.site = site
        if previous is not None and site.lineno == previous.lineno and site.code is previous.code:
            return
        code = site.code
        if self._logged is None or (id(code), site.lineno) not in self._logged:
            self.visited.append((site, len(self.program_frames())))
            if self._logged is not None:
                self._logged.add((id(code), site.lineno))
        is_library = is_library_file(code.co_filename)
        if not (is_library and self._user_has_run) and code.co_filename != polyfills.__file__:
            self._user_has_run = not is_library
            self.location = SourceLocation(code.co_filename, site.lineno, code.co_qualname)
            self.outside.prologue.location = self.recorder.location = self.location
            if self.location in self.unstable_lines:
                self.refuse(UNSTABLE)

    def limit_length(self) -> None:
        if len(self.recorder.trace.bound_symbols) > MAX_LINES:
            self.refuse(f"its trace is longer than {MAX_LINES} lines")

    def program_frames(self) -> list[types.FrameType]:
        """The frames of the traced program, innermost first."""
        frames = []
        frame: types.FrameType | None = sys._getframe()
        while frame is not None:
            if id(frame.f_code) in _originals and frame.f_globals is not vars(polyfills):
                frames.append(frame)
            frame = frame.f_back
        return frames

    @staticmethod
    def rewritten(code: types.CodeType) -> types.CodeType:
        if id(code) not in _rewritten:
            twin = _rewritten[id(code)] = rewrite_everything(code, _find_hooks)
            _originals[id(twin)] = code
        return _rewritten[id(code)]

    # Refusing

    def _obstacle(self, reason: str) -> Obstacle:
        return Obstacle(reason, self.location, tuple(_originals[id(f.f_code)] for f in self.program_frames()))

    def refuse(self, reason: str) -> NoReturn:
        """The flag is what counts, since a bare `except:` swallows the exception."""
        self.obstacle = self.obstacle or self._obstacle(reason)
        raise Refusal

    def refuse_call(self, function: Any) -> NoReturn:
        self.refuse(f"{name_of(function)}() cannot be replayed")

    def refuse_if_caught(self, reason: str) -> None:
        self.obstacle_if_caught = self.obstacle_if_caught or self._obstacle(reason)

    def unsupported(self, what: str) -> NoReturn:
        self.refuse(f"{what} cannot be traced")

    # Effects

    def log_write(self, target: str, template: str, *values: Any) -> None:
        self.scopes.note_store(None)
        self.sharp_edges.setdefault(f"changes {target}", self.location)
        self.log.append((template, values, self.location))

    def note_global_read(self, name: str, value: Any) -> None:
        filename = self.site.code.co_filename if self.site else ""
        is_state = not has_type(value, NAMED) and (not callable(value) or has_type(value, torch.nn.Module))
        if is_state and not is_installed_file(filename):
            self.sharp_edges.setdefault(f"reads the global {name}", self.location)

    def note_read(self, value: Any, container: Known) -> Any:
        """Eager runs a custom backward later than it is traced, and the user may change a setting in between."""
        if self.is_in_backward and issubclass(type_of(value), _SETTINGS) and self.site is not None:
            is_library_constant = has_type(container.value, dict) and container.is_pinned
            is_fixed = is_library_constant and not is_script_namespace(container.value)
            is_fixed |= type(container.value) is types.FunctionType or container.path.endswith("__kwdefaults__")
            if not is_installed_file(self.site.code.co_filename) and not is_fixed:
                self.refuse(f"a custom backward reads a value from {container.path}, which may change before it runs")
        return value

    def first_time(self, *key: Any) -> bool:
        """Whether a guard that needs making only once has yet to be made."""
        is_new = key not in self.guarded
        self.guarded.add(key)
        return is_new

    # Kinds of callable

    def is_operator(self, function: Any) -> bool:
        # Asking the recorder hashes the callable, so only about kinds whose hash is not the user's.
        is_safe = type(type(function).__hash__) is not types.FunctionType or type(function).__module__ == "torch._ops"
        return is_safe and self.recorder.handles(function)

    def is_special_callable(self, value: Any) -> bool:
        return callable(value) and (natives.is_named_callable(value) or self.is_operator(value))

    @staticmethod
    def is_own_function(value: Any) -> bool:
        """A function of ours, which needs no guard and no rebuilding."""
        is_function = type(value) is types.FunctionType and value.__closure__ is None
        return is_function and value.__globals__.get("__package__") == __package__

    # Hooks, and what the models share

    prepare_call = calls.prepare_call
    call = calls.call
    call_python = calls.call_python

    namespace = variables.namespace
    load_global = variables.load_global
    store_global = variables.store_global
    delete_global = variables.delete_global
    load_cell = variables.load_cell
    store_cell = variables.store_cell
    import_module = variables.import_module
    import_from = variables.import_from

    get_attribute = attributes.get_attribute
    optional_attribute = attributes.optional_attribute
    class_attribute = attributes.class_attribute
    special_method = attributes.special_method
    instance_dict = attributes.instance_dict
    bind = attributes.bind

    binary = operators.binary
    in_place = operators.in_place
    compare = operators.compare
    unary = operators.unary
    truth = operators.truth
    length = operators.length
    is_same = operators.is_same
    is_in = operators.is_in
    get_item = operators.get_item
    store_item = operators.store_item
    delete_item = operators.delete_item
    iterate = operators.iterate
    as_list = operators.as_list
    as_index = operators.as_index
    as_key = operators.as_key
    as_keys = operators.as_keys
    as_dict = containers.as_dict
    resolved = staticmethod(operators.resolved)

    concrete = text.concrete
    plain = text.plain
    convert_value = text.convert
    format_value = text.format_value
    build_string = text.build_string
    represent_container = text.represent_container
    text = text.text
    snapshot = tensors.snapshot

    def prepare_starred_call(self, function: Any, args: Any, kwargs: Any = None) -> Callable[[], Any]:
        return self.prepare_call(function, tuple(self.iterate(args)), self.as_dict(kwargs) if kwargs else {})

    def delete_cell(self, cell: Any) -> None:
        self.store_cell(ABSENT, cell)

    def store_attribute(self, value: Any, owner: Any, name: str) -> None:
        attributes.set_attribute(self, owner, name, value)

    def delete_attribute(self, owner: Any, name: str) -> None:
        attributes.set_attribute(self, owner, name, ABSENT)

    def make_super(self, function: Any, cls: Any, instance: Any) -> Any:
        return self.call(function, (cls, instance), {})

    def name_value(self, value: Any, name: Any) -> Any:
        is_users = self.site is not None and not is_library_file(self.site.code.co_filename)
        if is_users and has_type(value, torch.Tensor) and type(name) is str:
            self.recorder.suggest_name(value, name)
        return value

    def build_dict(self, *flat: Any) -> dict[Any, Any]:
        return dict(zip(map(self.as_key, flat[::2]), flat[1::2]))

    def build_set(self, *items: Any) -> set[Any]:
        return set(map(self.as_key, items))

    def load_special(self, manager: Any, name: str) -> calls.Traced:
        method = self.special_method(manager, name)
        if method is ABSENT:
            raise TypeError(f"{type_of(manager).__name__!r} object does not support the context manager protocol")
        return calls.Traced(self, method)

    def enter_context(self, manager: Any) -> tuple[Any, calls.Traced]:
        enter = self.load_special(manager, "__enter__")
        leave = self.load_special(manager, "__exit__")
        return enter(), leave

    def as_exception(self, raised: Any) -> Any:
        if self.outside.known(raised) is not None and not has_type(raised, type):
            self.refuse("it raises an exception object from outside")
        return self.call(raised, (), {}) if has_type(raised, type) else raised

    def match_keys(self, subject: Any, keys: tuple[Any, ...]) -> Any:
        return self.call(polyfills.match_keys, (subject, keys), {})

    def match_class(self, subject: Any, cls: Any, keywords: tuple[str, ...], positional: int) -> Any:
        return self.call(polyfills.match_class, (subject, cls, keywords, positional), {})
