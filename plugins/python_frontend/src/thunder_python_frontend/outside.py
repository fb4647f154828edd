"""The objects that existed before the call, and the guards under which the trace may rely on them.

A table maps `id()` to the way the prologue reaches an object. An object that is not in it was made during the
call, so every way out of an outside object has to pass what it yields through `Outside.adopt`.
"""

from __future__ import annotations

import decimal
import inspect
import re
import reprlib
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs
import torch

from thunder_core import SourceLocation
from thunder_python_frontend import libraries
from thunder_python_frontend.script import Line, Pinned, Reads, Script, Variable
from thunder_python_frontend.values import (
    ABSENT,
    NAMED,
    SINGLETONS,
    Identity,
    has_type,
    is_atom,
    is_constant,
    is_immutable_class,
    name_of,
    rebuild_tuple,
)

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

_LOWEST_ADDRESS = 1 << 20

# C code reads all of these while tracing, so their type says too little. Some are guarded by identity, some by value.
_SEALED = (re.Pattern, re.Match, types.GenericAlias, types.UnionType)
_VALUES = (int, float, str, bytes, decimal.Decimal)


@attrs.define(eq=False)
class Known:
    """An outside object. `source` is an operand for it, and `path` says how the program reached it."""

    value: Any
    source: Variable | Pinned
    path: str

    @property
    def is_pinned(self) -> bool:
        return type(self.source) is Pinned


Facts = dict[str, tuple[str, SourceLocation | None]]
"""What the guards say about each path, in words, with the line that first relied on it."""


class Outside:
    def __init__(self, tracing: Tracing) -> None:
        self.tracing = tracing
        self.prologue = Script("prologue")
        self.facts: Facts = {}
        self.type_checks: dict[Known, Line] = {}
        self._known: dict[int, Known] = {}
        self._distinct: dict[int, Known] = {}
        self.addresses: list[Identity] = []  # the results of `id()` that were used as keys
        self._has_read_an_address = False
        self._ambient: dict[Any, Any] = {}

    def known(self, value: Any) -> Known | None:
        """The record of an outside object. Classes and modules are never made inside."""
        found = self._known.get(id(value))
        if found is None and has_type(value, (type, types.ModuleType)):
            return self.pin(value)
        return found

    def pin(self, value: Any, path: str | None = None) -> Known:
        """Let generated code refer to this very object."""
        if id(value) not in self._known:
            path = path or name_of(value)
            self._known[id(value)] = Known(value, Pinned(value, _hint(path)), path)
        return self._known[id(value)]

    def note(self, path: str, fact: str) -> None:
        self.facts[path] = fact, self.prologue.location

    def fetch(
        self, value: Any, path: str, template: str, *operands: Any, constant: bool = False, reads: Reads = None
    ) -> Any:
        """Adopt `value`, which the prologue finds by evaluating `template`."""
        source = self.prologue.unpack(_hint(path), template, *operands, reads=reads)
        return self.adopt(value, source, path, constant=constant)

    def _check_value(self, failure: str, *operands: Any) -> Line:
        """A check whose answer cannot change while its operands are the same objects."""
        return self.prologue.check(failure, *operands, reads=())

    def adopt(self, value: Any, source: Variable, path: str, *, constant: bool = False) -> Any:
        """Guard a value that was just read. Returns what the program gets: a number may have become symbolic.

        A `constant` number stays one, and a `constant` function is guarded by identity.
        """
        kind = source.kind = type(value)
        self.tracing.scopes.note_read(value)
        if kind in SINGLETONS:
            self.note(path, repr(value))
            self._check_value("{0} is not {1}", source, value)
        elif kind is int or kind is float:
            self._has_read_an_address |= kind is int and value >= _LOWEST_ADDRESS
            if not constant and self.tracing.history.is_symbolic(path, value):
                return self.tracing.inputs.add_number(value, source, path)
            self._guard_atom(value, source, path)
        elif is_atom(value):
            self._guard_atom(value, source, path)
        elif issubclass(kind, tuple):
            return self._adopt_tuple(value, source, path, constant)
        elif kind is slice:
            bounds = (value.start, value.stop, value.step)
            self._check_value("type({0}) is not slice", source)
            return slice(*self.fetch(bounds, path, "({0}.start, {0}.stop, {0}.step)", source, constant=constant))
        elif issubclass(kind, (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)):
            return self._adopt_method(value, source, path)
        elif value is ABSENT:
            self._check_value("{0} is not {1}", source, self.pin(ABSENT, "ABSENT").source)
        elif id(value) in self._known:
            self.note(path, f"the same object as {self._known[id(value)].path}")
            self._check_value("{0} is not {1}", source, self._known[id(value)].source)
        elif issubclass(kind, NAMED) or kind in _SEALED or self._is_fixed(value, constant):
            self.note(path, name_of(value))
            self._check_value("{0} is not {1}", source, self.pin(value).source)
        else:
            self._adopt_instance(value, source, path)
        return value

    def _is_fixed(self, value: Any, constant: bool) -> bool:
        if type(value) is types.FunctionType and (constant or _is_module_level(value)):
            return True
        return has_type(value, libraries.handles()) or self.tracing.is_special_callable(value)

    def _guard_atom(self, value: Any, source: Variable, path: str) -> None:
        self.note(path, reprlib.repr(value))
        kind = type(value)
        if kind in (int, str, bytes, torch.device) or (kind is float and value and value == value):
            self._check_value("type({0}) is not {1} or {0} != {2}", source, kind, value)
        else:  # == cannot tell the zeros apart, and fails for NaN
            self._check_value("type({0}) is not {1} or repr({0}) != {2}", source, kind, repr(value))

    def _adopt_instance(self, value: Any, source: Variable, path: str) -> None:
        """By type alone, so that a fresh object with the same contents hits."""
        kind = type(value)
        self.note(path, f"a {kind.__name__}")
        check = self._check_value("type({0}) is not {1}", source, self.pin(kind).source)
        known = self._known[id(value)] = Known(value, source, path)
        self.type_checks[known] = check
        if not is_immutable_class(kind):  # so `__class__` can be assigned
            check.reads = (known,)
        for base in _VALUES:
            if issubclass(kind, base):
                self._check_value("{1}.__repr__({0}) != {2}", source, base, base.__repr__(value))

    def _adopt_tuple(self, value: tuple[Any, ...], source: Variable, path: str, constant: bool) -> tuple[Any, ...]:
        kind = type(value)
        items = list(tuple.__iter__(value))
        self._check_value("type({0}) is not {1}", source, self.pin(kind).source)
        plain = source if kind is tuple else self.prologue.unpack("items", "tuple({1}.__iter__({0}))", source, tuple)
        if all(type(item) is str for item in items):
            self.note(path, reprlib.repr(tuple(items)))
            self._check_value("{0} != {1}", plain, tuple(items))
        else:
            self.note(f"len({path})", str(len(items)))
            self._check_value("len({0}) != {1}", plain, len(items))
            adopted = [
                self.fetch(item, f"{path}[{index}]", "{0}[{1}]", plain, index, constant=constant, reads=())
                for index, item in enumerate(items)
            ]
            if any(new is not old for new, old in zip(adopted, items)):
                return rebuild_tuple(value, adopted)
        if not is_constant(value):
            self._known.setdefault(id(value), Known(value, source, path))
        return value

    def _adopt_method(self, method: Any, source: Variable, path: str) -> Any:
        """A bound method is made anew at each lookup, so it is known by its function and its object."""
        owner = method.__self__
        if type(method) is types.MethodType:
            self._check_value("type({0}) is not {1}", source, self.pin(types.MethodType).source)
            function = self.fetch(method.__func__, f"{path}.__func__", "{0}.__func__", source, reads=())
        else:
            function = _descriptor_of(method)
            if function is None:
                self.note(path, name_of(method))
                self._check_value("{0} != {1}", source, self.pin(method).source)
                unbound = inspect.getattr_static(owner, method.__name__, None) if has_type(owner, type) else None
                if type(unbound) is not types.ClassMethodDescriptorType or unbound.__get__(None, owner) != method:
                    return method
                bound = types.MethodType(unbound, owner)  # as when it is looked up on the class
                self._known[id(bound)] = Known(bound, source, path)
                return bound
            self.pin(function)
            self._check_value("{0} != {1}.__get__({0}.__self__)", source, Pinned(function, function.__name__))
        bound = types.MethodType(function, self.fetch(owner, f"{path}.__self__", "{0}.__self__", source, reads=()))
        self._known[id(bound)] = Known(bound, source, path)
        return bound

    def adopt_root(self, target: Any) -> Any:
        """The jitted function or module itself, which its cache keeps alive in any case."""
        if type(target) is types.FunctionType:
            return self.pin(target).value
        if type(target) is types.MethodType:
            return types.MethodType(self.adopt_root(target.__func__), self.adopt_root(target.__self__))
        return self.fetch(target, "self", "{0}", Pinned(target, "target"))

    def adopt_wrapped(self, jitted: Any, target: Any) -> Any:
        """What a jitted function that the program calls was made from."""
        known = self.known(jitted)
        if known is None:
            self.tracing.refuse("it jits a function")
        path = f"{known.path}.__wrapped__"
        return self.tracing.shadows.read_slot(known, "__wrapped__", target, path, "{0}._thunder_compiler.data.fn")

    def register(self, value: Any, source: Variable, path: str) -> Known:
        """Record an object whose type follows from what is guarded already."""
        source.kind = type(value)
        if id(value) in self._known:
            self._check_value("{0} is not {1}", source, self._known[id(value)].source)
        return self._known.setdefault(id(value), Known(value, source, path))

    def operand(self, value: Any) -> Any:
        """An operand through which the prologue reaches `value`, or `ABSENT` if it was made inside."""
        if is_atom(value):
            return value
        known = self.known(value)
        if known is not None:
            return known.source
        if type(value) in (tuple, torch.Size):
            items = [self.operand(item) for item in value]
            return ABSENT if any(item is ABSENT for item in items) else type(value)(items)
        return ABSENT

    def ambient(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function that only reads hidden state. The prologue calls it again, and guards the answer."""
        operands = self.operand(args), {name: self.operand(value) for name, value in kwargs.items()}
        if operands[0] is ABSENT or any(operand is ABSENT for operand in operands[1].values()):
            self.tracing.refuse(f"{name_of(function)} is given an object that was made during the call")
        key = id(function), _signature(args), _signature(tuple(kwargs.items()))
        if key not in self._ambient:
            shown = (reprlib.repr(arg) if is_constant(arg) else getattr(self.known(arg), "path", "...") for arg in args)
            path = f"{name_of(function)}({', '.join(shown)})"
            template = "{0}(" + ", ".join(f"{{{index + 2}}}" for index in range(len(args)))
            template += f"{', ' * bool(args)}**{{1}})" if kwargs else ")"
            callee = (self.known(function) or self.pin(function)).source
            with self.tracing.paused():
                answer = function(*args, **kwargs)
            self._ambient[key] = self.fetch(answer, path, template, callee, operands[1], *operands[0])
        return self._ambient[key]

    def keep_distinct(self, known: Known) -> None:
        """The trace relies on this object being none of the others that are passed here."""
        self._distinct[id(known.value)] = known

    def guard_distinctness(self) -> None:
        for address in self.addresses if self._has_read_an_address else ():  # the two may have met in a dict
            if (owner := self.known(address.owner)) is not None:
                self.prologue.check("id({0}) != {1}", owner.source, int(address))
        by_type: dict[type, list[Known]] = {}
        for known in self._distinct.values():
            by_type.setdefault(type(known.value), []).append(known)
        for group in by_type.values():
            if len(group) == 2 and not all(known.is_pinned for known in group):
                self.prologue.check("{0} is {1}", *(known.source for known in group))
            elif len(group) > 2 and not all(known.is_pinned for known in group):
                sources = tuple(known.source for known in group)
                self.prologue.check("{1}({0}) != {2}", sources, count_distinct, len(group))


def count_distinct(objects: tuple[Any, ...]) -> int:
    return len(set(map(id, objects)))


def _signature(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_signature, value))
    return (type(value), repr(value)) if is_atom(value) else id(value)


def _is_module_level(function: types.FunctionType) -> bool:
    """Other functions are made anew as often as not, and pinning one would keep its closure alive."""
    return function.__closure__ is None and "<" not in function.__code__.co_qualname


def _descriptor_of(method: Any) -> Any:
    """The unbound form of a built-in method of an instance."""
    owner = method.__self__
    if owner is None or has_type(owner, (type, types.ModuleType)):
        return None
    for cls in type(owner).__mro__:
        found: Any = vars(cls).get(method.__name__)
        is_native = has_type(found, (types.MethodDescriptorType, types.WrapperDescriptorType))
        if is_native and found.__get__(owner) == method:
            return found
    return None


_LAST_WORDS = re.compile(r"\W*+((?:\d++\W++)*+\w++)")  # backwards, so that the match takes linear time


def _hint(path: str) -> str:
    """A short name for the variable that holds what `path` leads to."""
    if path.endswith(".__dict__"):
        return f"vars_{_hint(path.removesuffix('.__dict__')).strip('_')}"
    found = _LAST_WORDS.match(path[:-41:-1])
    return found[1][::-1] if found and not found[1].isdigit() else "value"
