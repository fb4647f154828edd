"""Tracks the objects that existed before the call, and guards what the program reads from them.

An object that is not in the table was made during the call. So whatever the program gets out of an external object
has to pass through `Externals.read`.
"""

from __future__ import annotations

import decimal
import inspect
import re
import reprlib
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch

from thunder_core.fingerprints import fingerprint
from thunder_python_frontend import libraries
from thunder_python_frontend.codegen import finders
from thunder_python_frontend.codegen.operands import ExternalObject, Finder, Operand, Pinned, Variable
from thunder_python_frontend.codegen.script import Guard, Line, Reads
from thunder_python_frontend.codegen.sources import Attribute, Call, Item, Length, TupleOf, method_call
from thunder_python_frontend.guards.conditions import (
    AddressIs,
    AreDistinct,
    Equals,
    IsMethod,
    IsNot,
    IsSame,
    ReprIs,
    TypeIs,
    ValueIs,
)
from thunder_python_frontend.guards.prologue import Prologue
from thunder_python_frontend.state.cursor import Cursor, not_tracing
from thunder_python_frontend.state.history import is_argument_path
from thunder_python_frontend.state.inputs import Inputs
from thunder_python_frontend.state.scopes import Scopes
from thunder_python_frontend.values import (
    ABSENT,
    NAMED,
    SINGLETONS,
    Address,
    has_type,
    is_atom,
    is_constant,
    is_immutable_class,
    name_of,
    rebuild_tuple,
)

_LOWEST_ADDRESS = 1 << 20
_MOST_NUMBERS_TO_SAVE = 8  # more than a shape has

# C code reads all of these while tracing, so their type says too little. Some are guarded by identity, some by value.
_SEALED = (re.Pattern, re.Match, types.GenericAlias, types.UnionType)
_VALUES = (int, float, str, bytes, decimal.Decimal)

_DESCRIPTORS = (property, staticmethod, classmethod, types.GetSetDescriptorType)


class Externals:
    """The table of external objects, by `id()`. `has_handler` tells the callables that are guarded by identity."""

    def __init__(
        self, cursor: Cursor, prologue: Prologue, inputs: Inputs, scopes: Scopes, has_handler: Callable[[Any], bool]
    ) -> None:
        self.prologue = prologue
        self.type_guards: dict[ExternalObject, Line] = {}
        self.instance_dicts: dict[int, dict[str, Any]] = {}  # by the id of the instance
        self.addresses: list[Address] = []  # the results of `id()` that were used as keys
        self._cursor = cursor
        self._inputs = inputs
        self._scopes = scopes
        self._has_handler = has_handler
        self._table: dict[int, ExternalObject] = {}
        self._distinct: dict[int, ExternalObject] = {}
        self._has_read_an_address = False
        self._numbers_in_arguments = 0
        self._answers: dict[Hashable, Any] = {}

    def find(self, value: object) -> ExternalObject | None:
        """Give the record of an object, or `None` if it was made during the call. No class or module ever is."""
        found = self._table.get(id(value))
        if found is None and has_type(value, (type, types.ModuleType)):
            return self.pin(value)
        return found

    def pin(self, value: object, path: str | None = None, finder: Finder | None = None) -> ExternalObject:
        """Let generated code refer to this very object."""
        if id(value) not in self._table:
            path = path or name_of(value)
            self._table[id(value)] = ExternalObject(value, Pinned(value, _hint(path), finder), path)
        return self._table[id(value)]

    def pin_globals(self, namespace: dict[str, Any]) -> dict[str, Any]:
        """Pin the globals of a function, and give them back."""
        if id(namespace) not in self._table:
            self.pin(namespace, f"{namespace.get('__name__', 'globals')}.__dict__")
        return namespace

    def register(self, value: object, source: Variable, path: str) -> ExternalObject:
        """Record an object whose type follows from what is guarded already."""
        source.kind = type(value)
        if id(value) in self._table:
            self._check(IsSame(source, self._table[id(value)].source))
        return self._table.setdefault(id(value), ExternalObject(value, source, path))

    def read_root(self, target: Any, finder: Finder | None = None) -> Any:
        """Record the jitted function or module itself, which its cache keeps alive in any case."""
        if type(target) is types.FunctionType:
            return self.pin(target, finder=finder).value
        if type(target) is types.MethodType:
            method = Pinned(target, "target", finder)
            function = self.read_root(target.__func__, (getattr, method, "__func__"))
            return types.MethodType(function, self.read_root(target.__self__, (getattr, method, "__self__")))
        return self.read(target, "self", Pinned(target, "target", finder))

    def read(self, value: Any, path: str, source: Operand, *, constant: bool = False, reads: Reads = None) -> Any:
        """Guard a value that the prologue finds at `source`, and give what the program gets for it.

        A number may come back symbolic, unless it is `constant`. A `constant` function is guarded by identity.
        """
        variable = self.prologue.unpack(_hint(path), source, reads)
        kind = variable.kind = type(value)
        self._scopes.note_read(value)
        if kind in SINGLETONS:
            self.prologue.note(path, repr(value))
            self._check(IsSame(variable, value))
        elif kind is int or kind is float:
            self._has_read_an_address |= kind is int and value >= _LOWEST_ADDRESS
            if not constant and self._inputs.history.is_symbolic(path, value):
                return self._inputs.add_number(value, variable, path)
            self._guard_atom(value, variable, path)
        elif is_atom(value):
            self._guard_atom(value, variable, path)
        elif issubclass(kind, tuple):
            return self._guard_tuple(value, variable, path, constant)
        elif kind is slice:
            self._check(TypeIs(variable, slice))
            bounds = tuple(Attribute(variable, name) for name in ("start", "stop", "step"))
            return slice(*self.read((value.start, value.stop, value.step), path, bounds, constant=constant))
        elif issubclass(kind, (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)):
            return self._guard_method(value, variable, path)
        elif value is ABSENT:
            self._check(IsSame(variable, self.pin(ABSENT, "ABSENT").source))
        elif issubclass(kind, libraries.values()):
            self.prologue.note(path, repr(value))
            self._check(TypeIs(variable, self.pin(kind).source))
            self._check(Equals(variable, self.pin(value).source))
        elif id(value) in self._table:
            self.prologue.note(path, f"the same object as {self._table[id(value)].path}")
            self._check(IsSame(variable, self._table[id(value)].source))
        elif issubclass(kind, NAMED) or kind in _SEALED or self._is_guarded_by_identity(value, constant):
            self.prologue.note(path, name_of(value))
            self._check(IsSame(variable, self.pin(value, finder=_finder_of_definition(value, source)).source))
        else:
            self._guard_instance(value, variable, path)
        return value

    def _check(self, guard: Guard) -> Line:
        """Add a guard whose answer cannot change while its operands are the same objects."""
        return self.prologue.check(guard, reads=())

    def _is_guarded_by_identity(self, value: object, constant: bool) -> bool:
        if type(value) is types.FunctionType and (constant or _is_module_level(value)):
            return True
        return has_type(value, libraries.handles()) or self._has_handler(value)

    def _guard_atom(self, value: object, variable: Variable, path: str) -> None:
        self.prologue.note(path, reprlib.repr(value))
        kind = type(value)
        self._note_data(kind, path)
        if kind in (int, str, bytes, torch.device) or (kind is float and value and value == value):
            self._check(ValueIs(variable, value))
        else:
            self._check(ReprIs(variable, kind, repr(value)))

    def _note_data(self, kind: type, path: str) -> None:
        """Keep a program off the disk if its guards would have an argument's text in them, or a list of numbers."""
        if is_argument_path(path):
            self._numbers_in_arguments += kind in (int, float) and path.endswith("]")
            if kind in (str, bytes) or self._numbers_in_arguments > _MOST_NUMBERS_TO_SAVE:
                self._cursor.keep_off_disk(f"it depends on the contents of {path}")

    def _guard_instance(self, value: object, variable: Variable, path: str) -> None:
        """Guard only the type, so that a fresh object with the same contents hits."""
        kind = type(value)
        self.prologue.note(path, f"a {kind.__name__}")
        line = self._check(TypeIs(variable, self.pin(kind).source))
        external = self._table[id(value)] = ExternalObject(value, variable, path)
        self.type_guards[external] = line
        if not is_immutable_class(kind):  # so `__class__` can be assigned
            line.reads = (external,)
        for base in _VALUES:
            if issubclass(kind, base):
                self._note_data(base, path)
                self._check(Equals(method_call(base, "__repr__", variable), base.__repr__(value)))

    def _guard_tuple(self, value: tuple[Any, ...], variable: Variable, path: str, constant: bool) -> tuple[Any, ...]:
        kind = type(value)
        items = list(tuple.__iter__(value))
        self._check(TypeIs(variable, self.pin(kind).source))
        as_tuple = variable
        if kind is not tuple:
            as_tuple = self.prologue.unpack("items", TupleOf(method_call(tuple, "__iter__", variable)))
        if all(type(item) is str for item in items):
            if items:
                self._note_data(str, path)
            self.prologue.note(path, reprlib.repr(tuple(items)))
            self._check(Equals(as_tuple, tuple(items)))
        else:
            self.prologue.note(f"len({path})", str(len(items)))
            self._check(Equals(Length(as_tuple), len(items)))
            guarded = [
                self.read(item, f"{path}[{index}]", Item(as_tuple, index), constant=constant, reads=())
                for index, item in enumerate(items)
            ]
            if any(new is not old for new, old in zip(guarded, items)):
                return rebuild_tuple(value, guarded)
        if not is_constant(value):
            self._table.setdefault(id(value), ExternalObject(value, variable, path))
        return value

    def _guard_method(self, method: Any, variable: Variable, path: str) -> Any:
        """Guard a bound method by its function and its object, since each lookup makes a new one."""
        if type(method) is types.MethodType:
            self._check(TypeIs(variable, self.pin(types.MethodType).source))
            function = self.read(method.__func__, f"{path}.__func__", Attribute(variable, "__func__"), reads=())
        else:
            function = _descriptor_of(method)
            if function is None:
                return self._guard_builtin(method, variable, path)
            self.pin(function)
            self._check(IsMethod(variable, Pinned(function, function.__name__)))
        owner = self.read(method.__self__, f"{path}.__self__", Attribute(variable, "__self__"), reads=())
        return self._record_method(types.MethodType(function, owner), variable, path)

    def _guard_builtin(self, function: Any, variable: Variable, path: str) -> Any:
        """Guard a built-in function of a module or a class."""
        self.prologue.note(path, name_of(function))
        self._check(Equals(variable, self.pin(function).source))
        owner = function.__self__
        unbound = inspect.getattr_static(owner, function.__name__, None) if has_type(owner, type) else None
        if type(unbound) is not types.ClassMethodDescriptorType or unbound.__get__(None, owner) != function:
            return function
        return self._record_method(types.MethodType(unbound, owner), variable, path)  # as a lookup on the class gives

    def _record_method(self, method: types.MethodType, variable: Variable, path: str) -> types.MethodType:
        self._table[id(method)] = ExternalObject(method, variable, path)
        return method

    def operand(self, value: Any) -> Any:
        """Give an operand by which the prologue reaches `value`, or `ABSENT` if it was made during the call."""
        if is_atom(value):
            return value
        external = self.find(value)
        if external is not None:
            return external.source
        if type(value) in (tuple, torch.Size):
            items = [self.operand(item) for item in value]
            return ABSENT if any(item is ABSENT for item in items) else type(value)(items)
        return ABSENT

    def guarded_call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function that only reads hidden state. The prologue calls it again, and guards the answer."""
        positional = tuple(map(self.operand, args))
        keywords = {name: self.operand(value) for name, value in kwargs.items()}
        if any(operand is ABSENT for operand in (*positional, *keywords.values())):
            self._cursor.fall_back(f"{name_of(function)} is given an object that was made during the call")
        key = id(function), _signature(args), _signature(tuple(kwargs.items()))
        if key not in self._answers:
            shown = (reprlib.repr(arg) if is_constant(arg) else self.path_of(arg) for arg in args)
            path = f"{name_of(function)}({', '.join(shown)})"
            source = Call(self.pin(function).source, positional, keywords or None)
            with not_tracing():
                answer = function(*args, **kwargs)
            self._answers[key] = self.read(answer, path, source)
        return self._answers[key]

    def path_of(self, value: object) -> str:
        """Give the path of an external object, or an ellipsis for any other."""
        external = self.find(value)
        return "..." if external is None else external.path

    def guard_address(self, address: Address) -> int:
        """Rely on the very number that `id()` gave, and give it as a plain `int`."""
        external = self.find(address.owner)
        if external is None:
            self._cursor.fall_back("it uses the address of an object that was made during the call")
        self.prologue.check(AddressIs(external.source, int(address)))
        return int(address)

    def keep_distinct(self, external: ExternalObject) -> None:
        """Rely on this object being none of the others that are passed here."""
        self._distinct[id(external.value)] = external

    def guard_distinctness(self) -> None:
        """Add the guards that `keep_distinct` has asked for."""
        if self._has_read_an_address:  # it may have met a result of `id()` in a dict
            for address in self.addresses:
                if self.find(address.owner) is not None:
                    self.guard_address(address)
        by_type: dict[type, list[ExternalObject]] = {}
        for external in self._distinct.values():
            by_type.setdefault(type(external.value), []).append(external)
        for group in by_type.values():
            if len(group) > 1 and not all(external.is_pinned for external in group):
                sources = tuple(external.source for external in group)
                self.prologue.check(IsNot(*sources) if len(sources) == 2 else AreDistinct(sources))


def _finder_of_definition(value: object, source: Operand) -> Finder | None:
    """Say how to find a descriptor or a local function again in the class that holds it, as it has no import path."""
    is_local = type(value) is types.FunctionType and not _is_module_level(value)
    if (is_local or has_type(value, _DESCRIPTORS)) and type(source) is Item and type(source.container) is Pinned:
        return finders.definition, source.container, source.key, fingerprint(value)
    return None


def _signature(value: object) -> Any:
    if type(value) is tuple:
        return tuple(map(_signature, value))
    return (type(value), repr(value)) if is_atom(value) else id(value)


def _is_module_level(function: types.FunctionType) -> bool:
    """Whether a function is made only once. Pinning any other would miss often, and keep its closure alive."""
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
