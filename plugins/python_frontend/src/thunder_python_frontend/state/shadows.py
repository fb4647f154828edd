"""Shadows: the private views through which the traced program reads and writes external containers.

Tracing never writes to an external object. A read through a shadow guards as little as it can: a key, the length, or
everything. A write changes the shadow and is logged for the epilogue. So an error or an interrupt leaves the user's
objects as they were, and other threads never see a value from a tracing.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Callable
from typing import Any

import attrs
import torch

from thunder_python_frontend.codegen import finders
from thunder_python_frontend.codegen.operands import Constant, ExternalObject, Operand, Pinned
from thunder_python_frontend.codegen.script import Guard, Line, Reads
from thunder_python_frontend.codegen.sources import AddressOf, Attribute, Call, Item, Length, TupleOf, method_call
from thunder_python_frontend.codegen.statements import Assign, Delete, Live, Statement
from thunder_python_frontend.files import is_script_namespace
from thunder_python_frontend.guards.conditions import DefinesNone, HasKey, HasNoAttribute, HasNoKey, IsFalse, IsTrue
from thunder_python_frontend.guards.watch import FUNCTION_ATTRIBUTES
from thunder_python_frontend.state.backward import Backward
from thunder_python_frontend.state.cursor import Cursor
from thunder_python_frontend.state.effects import Effects
from thunder_python_frontend.state.externals import Externals
from thunder_python_frontend.state.scopes import Scopes
from thunder_python_frontend.values import ABSENT, MAPPINGS, Address, container_base, has_type, is_constant


@attrs.frozen
class ShadowContext:
    """What every shadow of one tracing uses. `as_key` guards whatever hashing and comparing a key reads."""

    cursor: Cursor
    externals: Externals
    effects: Effects
    scopes: Scopes
    backward: Backward
    as_key: Callable[[Any], Any]


class Shadow:
    """Stands for a list, a set or a deque. `copy` exists once everything in the container is guarded."""

    def __init__(self, context: ShadowContext, external: ExternalObject) -> None:
        self.context = context
        self.externals = context.externals
        self.external = external
        self.original = external.value
        self.base: Any = container_base(type(external.value))
        self.copy: Any = None
        self.reads: dict[Any, Any] = {}
        self.pending: list[tuple[str, tuple[Any, ...]]] = []  # writes that needed no knowledge of the contents
        self.is_written = False
        self.write_count = 0
        self.undone_count = 0  # of those writes, the ones that have been taken out of the log again
        self._length: Any = None
        self._watched: Reads = None  # what a guard on the contents reads, if a watch would see them change

    @property
    def _is_subclass(self) -> bool:
        return type(self.original) is not self.base

    def _base_call(self, method: str, *args: Operand) -> Call:
        """Make a call of the built-in type's own method, which goes around whatever a subclass overrides."""
        return method_call(self.base, method, self.external.source, *args)

    def _item_source(self, key: Operand) -> Operand:
        return self._base_call("__getitem__", key) if self._is_subclass else Item(self.external.source, key)

    def length(self) -> Any:
        """Give the length, and guard only that."""
        self.context.backward.note_read(None, self.external)
        if self.copy is not None or any(method != "append" for method, _ in self.pending):
            return len(self.contents())
        if self._length is None:
            source = self._base_call("__len__") if self._is_subclass else Length(self.external.source)
            length = self.base.__len__(self.original)
            self._length = self.externals.read(length, f"len({self.external.path})", source, reads=self._watched)
        return self._length + len(self.pending)

    def is_empty(self) -> bool:
        """Say whether it is empty, and guard only that."""
        self.context.backward.note_read(None, self.external)
        if self.copy is not None or self.pending or self._is_subclass:
            return bool(self.length() == 0)
        if _EMPTINESS not in self.reads:
            empty = self.reads[_EMPTINESS] = not self.original
            self.externals.prologue.note(f"bool({self.external.path})", str(not empty))
            guard = IsFalse(self.external.source) if empty else IsTrue(self.external.source)
            self.externals.prologue.check(guard, self._watched)
        return self.reads[_EMPTINESS]

    def item(self, index: int) -> Any:
        """Give one item of a list, without guarding the length."""
        if self.copy is not None or self.pending or not -len(self.original) <= index < len(self.original):
            return self.contents()[index]
        if index not in self.reads:
            value = self.base.__getitem__(self.original, index)
            self.reads[index] = self.externals.read(value, f"{self.external.path}[{index}]", self._item_source(index))
        return self.context.backward.note_read(self.reads[index], self.external)

    def contents(self) -> Any:
        """Guard everything, and give a container of the built-in type that the program may read natively."""
        self.context.backward.note_read(None, self.external)
        if self.copy is None:
            self.copy = self._guarded_copy()
            for method, args in self.pending:
                getattr(self.copy, method)(*args)
            self.pending = []
        return self.copy

    def _iterated(self, constant: bool) -> tuple[Any, ...]:
        items = tuple(self.base.__iter__(self.original))
        source = TupleOf(self._base_call("__iter__") if self._is_subclass else self.external.source)
        reads = self._watched if self.base is dict else None  # reordering an OrderedDict writes no key
        path = f"list({self.external.path})" if constant else self.external.path
        return self.externals.read(items, path, source, constant=constant, reads=reads)

    def _guarded_copy(self) -> Any:
        if self.base is collections.deque:
            source = Attribute(self.external.source, "maxlen")
            limit = self.externals.read(self.original.maxlen, f"{self.external.path}.maxlen", source, constant=True)
            return collections.deque(self._iterated(constant=False), limit)
        if self.base is list:
            return list(self._iterated(constant=False))
        for item in self._iterated(constant=True):
            self.context.as_key(item)
        return self.base.copy(self.original)  # which keeps the order of iteration

    def write(self, method: str, *args: Any) -> Any:
        """Apply a method of the built-in type now, if the contents are known, and again in the epilogue."""
        result = None
        if self.copy is None:
            self.pending.append((method, args))
        else:
            result = getattr(self.copy, method)(*args)
        self.is_written = True
        self.write_count += 1
        self._log(method, args)
        return result

    def _log(self, method: str, args: tuple[Any, ...]) -> None:
        container = Live(self.original)
        values = list(map(Live, args))
        statement: Statement
        if self._is_subclass:
            statement = method_call(self.base, method, container, *values)
        elif method == "__setitem__":
            statement = Assign(Item(container, values[0]), values[1])
        elif method == "__delitem__":
            statement = Delete(Item(container, values[0]))
        else:
            statement = method_call(container, method, *values)
        self.context.effects.log_write(self.external.path, statement)


_EMPTINESS = object()


class MappingShadow(Shadow):
    """Stands for a dict: the user's own, an instance's attributes, or a module's globals."""

    holds_definitions = False  # whether functions in it are guarded by identity

    def __init__(self, context: ShadowContext, external: ExternalObject) -> None:
        super().__init__(context, external)
        self.writes: dict[Any, Any] = {}
        self._presence: dict[Any, bool] = {}
        if not self._is_subclass and not is_script_namespace(self.original):
            self._watched = (external,)

    def _path(self, key: object) -> str:
        path = self.external.path
        if type(key) is str and path.endswith(_NAMESPACES):
            return f"{path.rpartition('.')[0]}.{key}".lstrip(".")
        return f"{path}[{key!r}]" if is_constant(key) else f"{path}[{self.externals.path_of(key)}]"

    def _key_operand(self, key: Any) -> Any:
        if type(key) is Address and (owner := self.externals.find(key.owner)) is not None:
            return self.externals.prologue.unpack("address", AddressOf(owner.source))
        operand = self.externals.operand(key)
        if operand is ABSENT and type(key).__eq__ is not object.__eq__ and not has_type(key, (Address, torch.Tensor)):
            if has_type(key, tuple) and not is_constant(tuple(key)):
                self.context.cursor.fall_back(f"it looks in {self.external.path} for a key that holds a new object")
            return Constant(key, "key")
        return operand

    def _key_in_copy(self, key: object) -> Any:
        """Guard an address as a number, since that is how the keys of the copy are guarded."""
        return self.externals.guard_address(key) if type(key) is Address else key

    def has(self, key: object) -> bool:
        """Say whether it has the key, and guard only that."""
        if self.copy is not None:
            return self._key_in_copy(key) in self.copy
        if key in self.writes:
            return self.writes[key] is not ABSENT
        if key in self.reads:
            return self.reads[key] is not ABSENT
        if key not in self._presence:
            present = self._presence[key] = self.base.__contains__(self.original, key)
            operand = self._key_operand(key)
            if operand is not ABSENT:  # or else it is new, and no external dict can hold it
                self._guard_presence(key, operand, present)
        return self._presence[key]

    def _guard_presence(self, key: object, operand: object, present: bool) -> None:
        if not present:
            self.externals.prologue.note(self._path(key), "absent")
        guard: Guard
        if self._is_subclass:
            found = self._base_call("__contains__", operand)
            guard = IsTrue(found) if present else IsFalse(found)
        else:
            guard = HasKey(self.external.source, operand) if present else HasNoKey(self.external.source, operand)
        self.externals.prologue.check(guard, self._watched)

    def get(self, key: Any) -> Any:
        """Give the value for a key or `ABSENT`, and guard only that."""
        if self.copy is not None:
            return self.context.backward.note_read(self.copy.get(self._key_in_copy(key), ABSENT), self.external)
        return self.context.backward.note_read(
            self.writes[key] if key in self.writes else self._read(key), self.external
        )

    def _read(self, key: object) -> Any:
        if key not in self.reads:
            operand = self._key_operand(key)
            value = self.base.get(self.original, key, ABSENT)
            if value is not ABSENT:
                # A missing key raises, which is a miss; only a subclass could answer with `__missing__`.
                if self._is_subclass:
                    self._guard_presence(key, operand, True)
                constant = self.holds_definitions and type(value) is types.FunctionType
                source = self._item_source(operand)
                value = self.externals.read(value, self._path(key), source, constant=constant, reads=self._watched)
            elif operand is not ABSENT and key not in self._presence:
                self._guard_presence(key, operand, False)
            self.reads[key] = value
        return self.reads[key]

    def set(self, key: object, value: object) -> None:
        """Set the value for a key."""
        if not self.holds_definitions:  # a class that numbers its instances, such as the handles of hooks
            self.context.scopes.note_store(value)
        self.writes[key] = value
        self.write("__setitem__", key, value)

    def delete(self, key: object) -> None:
        """Delete a key that it has."""
        self.writes[key] = ABSENT
        self.write("__delitem__", key)

    def _guarded_copy(self) -> Any:
        keys = [self.context.as_key(key) for key in self._iterated(constant=True)]
        kind = dict if self.base is types.MappingProxyType else self.base
        return kind((key, self._read(key)) for key in keys)

    def has_read(self, keys: Any) -> bool:
        """Whether a write to any of these keys could change something that the program has read."""
        looked_at = (self.reads.keys() | self._presence.keys()) if self._presence else self.reads.keys()
        sized = self.copy is not None or self._length is not None or _EMPTINESS in self.reads
        return sized or not looked_at.isdisjoint(keys)


_NAMESPACES = (".__dict__", "._modules", "._parameters", "._buffers")


class ClassShadow(MappingShadow):
    """Stands for the namespace of one class."""

    holds_definitions = True

    def __init__(self, context: ShadowContext, cls: type) -> None:
        super().__init__(context, context.externals.pin(vars(cls), f"{cls.__name__}.__dict__", (vars, cls)))
        self.cls = cls
        self._absence: Line | None = None

    def _guard_presence(self, key: Any, operand: Any, present: bool) -> None:
        """Guard all the names that a class lacks in one line, since most lookups pass through many classes."""
        if present:
            super()._guard_presence(key, operand, present)
            return
        self.externals.prologue.note(self._path(key), "absent")
        if self._absence is None:
            defined = Pinned(self.original.keys(), f"names_in_{self.cls.__name__}", (finders.names_in_class, self.cls))
            self._absence = self.externals.prologue.check(DefinesNone(defined, ()), self._watched)
        guard = self._absence.operation
        self._absence.operation = DefinesNone(guard.defined, (*guard.names, key))

    def _log(self, method: str, args: tuple[Any, ...]) -> None:
        setter = "__setattr__" if method == "__setitem__" else "__delattr__"
        self.context.effects.log_write(self.cls.__name__, method_call(type, setter, self.cls, *map(Live, args)))


class Shadows:
    """Holds the shadows of one tracing, and its slots: single mutable places, such as a cell or a `.grad`."""

    def __init__(self, context: ShadowContext) -> None:
        self.context = context
        self.externals = context.externals
        self._containers: dict[int, Shadow] = {}
        self._classes: dict[type, ClassShadow] = {}
        self._slots: dict[str, dict[ExternalObject, Any]] = collections.defaultdict(dict)
        self._written_slots: set[str] = set()

    def of(self, container: object) -> Any:
        """Give the shadow of a container, or `None` if it was made during the call."""
        shadow = self._containers.get(id(container))
        if shadow is None and (external := self.externals.find(container)) is not None:
            base = container_base(type(container))
            if base is not None:
                kind = MappingShadow if base in MAPPINGS else Shadow
                shadow = self._containers[id(container)] = kind(self.context, external)
        return shadow

    def of_class(self, cls: type) -> ClassShadow:
        """Give the shadow of a class's namespace."""
        if cls not in self._classes:
            self._classes[cls] = ClassShadow(self.context, cls)
        return self._classes[cls]

    def contents(self, container: object) -> Any:
        """Give a container that the program may read natively: a guarded copy of an external one, or itself."""
        shadow = self.of(container)
        return container if shadow is None else shadow.contents()

    def read_slot(self, external: ExternalObject, name: str, value: object, path: str, source: Operand = None) -> Any:
        """Give what the program sees in a slot that really holds `value`. By default its source is the attribute."""
        slots = self._slots[name]
        if external not in slots:
            if value is ABSENT:
                self.externals.prologue.note(path, "absent")
                self.externals.prologue.check(HasNoAttribute(external.source, name))
            else:
                kind = type(external.value)
                is_watched = kind is types.CellType or (kind is types.FunctionType and name in FUNCTION_ATTRIBUTES)
                reads = (external,) if is_watched else None
                value = self.externals.read(value, path, source or Attribute(external.source, name), reads=reads)
            slots[external] = value
        return self.context.backward.note_read(slots[external], external)

    def write_slot(self, external: ExternalObject, name: str, value: object, descriptor: Any = None) -> None:
        """Set a slot, or empty it if `value` is `ABSENT`. The epilogue goes through `descriptor`, if one is given."""
        self.context.scopes.note_store(value)
        self._slots[name][external] = value
        self._written_slots.add(name)
        owner = Live(external.value)
        statement: Statement
        if descriptor is None:
            statement = (
                Delete(Attribute(owner, name)) if value is ABSENT else Assign(Attribute(owner, name), Live(value))
            )
        elif value is ABSENT:
            statement = method_call(descriptor, "__delete__", owner)
        else:
            statement = method_call(descriptor, "__set__", owner, Live(value))
        self.context.effects.log_write(external.path, statement)

    def written(self) -> set[int]:
        """Give the ids of the objects that the epilogue writes to."""
        shadows = (*self._containers.values(), *self._classes.values())
        with_slots = {id(external.value) for name in self._written_slots for external in self._slots[name]}
        return with_slots | {id(shadow.original) for shadow in shadows if shadow.is_written}

    def guard_against_aliasing(self) -> None:
        """Keep each written object distinct from the others of its type that could show the write."""
        keep_distinct = self.externals.keep_distinct
        for name in self._written_slots:
            for external in self._slots[name]:
                keep_distinct(external)
        written = [shadow for shadow in self._containers.values() if shadow.is_written]
        kinds = {type(shadow.original) for shadow in written}
        keys = {key for shadow in written if isinstance(shadow, MappingShadow) for key in shadow.writes}
        for shadow in self._containers.values():
            may_see = not isinstance(shadow, MappingShadow) or shadow.is_written or shadow.has_read(keys)
            if type(shadow.original) in kinds and may_see:
                keep_distinct(shadow.external)
