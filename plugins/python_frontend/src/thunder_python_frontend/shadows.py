"""Shadows: what the traced program sees in place of outside state.

Tracing never writes to an outside object. Reads go through a shadow, which guards as little as it can: a key, the
length, or everything. Writes change the shadow and are logged for the epilogue. So there is nothing to undo after
an error or an interrupt, and other threads never see a value from a trace.
"""

from __future__ import annotations

import collections
import types
from typing import TYPE_CHECKING, Any

import torch

from thunder_python_frontend.files import is_script_namespace
from thunder_python_frontend.outside import Known
from thunder_python_frontend.script import Pinned, Reads
from thunder_python_frontend.values import ABSENT, MAPPINGS, Identity, container_base, has_type, is_constant
from thunder_python_frontend.watch import FUNCTION_ATTRIBUTES

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing


class Shadow:
    """Stands for a list, a set or a deque. `copy` exists once everything in the container is guarded."""

    def __init__(self, tracing: Tracing, known: Known) -> None:
        self.tracing = tracing
        self.outside = tracing.outside
        self.known = known
        self.original = known.value
        self.base: Any = container_base(type(known.value))
        self.copy: Any = None
        self.reads: dict[Any, Any] = {}
        self.pending: list[tuple[str, tuple[Any, ...]]] = []  # writes that needed no knowledge of the contents
        self.is_written = False
        self._length: Any = None
        self._watched: Reads = None  # what a guard on the contents reads, if a watch would see them change

    def _access(self, direct: str, method: str) -> str:
        """A template that reads the container, and goes around whatever a subclass overrides."""
        return direct if type(self.original) is self.base else "{2}." + method

    def _operands(self, key: Any = None) -> tuple[Any, Any, Any]:
        return self.known.source, key, self.base

    def length(self) -> Any:
        self.tracing.note_read(None, self.known)
        if self.copy is not None or any(method != "append" for method, _ in self.pending):
            return len(self.contents())
        if self._length is None:
            template = self._access("len({0})", "__len__({0})")
            length = self.base.__len__(self.original)
            self._length = self.outside.fetch(
                length, f"len({self.known.path})", template, *self._operands(), reads=self._watched
            )
        return self._length + len(self.pending)

    def is_empty(self) -> bool:
        self.tracing.note_read(None, self.known)
        if self.copy is not None or self.pending or type(self.original) is not self.base:
            return bool(self.length() == 0)
        if _EMPTINESS not in self.reads:
            empty = self.reads[_EMPTINESS] = not self.original
            self.outside.note(f"bool({self.known.path})", str(not empty))
            self.outside.prologue.check("{0}" if empty else "not {0}", self.known.source, reads=self._watched)
        return self.reads[_EMPTINESS]

    def item(self, index: int) -> Any:
        """One item of a list, whatever its length."""
        if self.copy is not None or self.pending or not -len(self.original) <= index < len(self.original):
            return self.contents()[index]
        if index not in self.reads:
            value = self.base.__getitem__(self.original, index)
            path = f"{self.known.path}[{index}]"
            template = self._access("{0}[{1}]", "__getitem__({0}, {1})")
            self.reads[index] = self.outside.fetch(value, path, template, *self._operands(index))
        return self.tracing.note_read(self.reads[index], self.known)

    def contents(self) -> Any:
        """A container of the built-in type that the program may read natively."""
        self.tracing.note_read(None, self.known)
        if self.copy is None:
            self.copy = self._guarded_copy()
            for method, args in self.pending:
                getattr(self.copy, method)(*args)
            self.pending = []
        return self.copy

    def _iterated(self, constant: bool) -> tuple[Any, ...]:
        items = tuple(self.base.__iter__(self.original))
        template = self._access("tuple({0})", "__iter__({0})")
        template = template if template.startswith("tuple") else f"tuple({template})"
        reads = self._watched if self.base is dict else None  # reordering an OrderedDict writes no key
        path = f"list({self.known.path})" if constant else self.known.path
        return self.outside.fetch(items, path, template, *self._operands(), constant=constant, reads=reads)

    def _guarded_copy(self) -> Any:
        if self.base is collections.deque:
            limit = self.outside.fetch(
                self.original.maxlen, f"{self.known.path}.maxlen", "{0}.maxlen", self.known.source, constant=True
            )
            return collections.deque(self._iterated(constant=False), limit)
        if self.base is list:
            return list(self._iterated(constant=False))
        for item in self._iterated(constant=True):
            self.tracing.as_key(item)
        return self.base.copy(self.original)  # which keeps the order of iteration

    def write(self, method: str, *args: Any) -> Any:
        """Apply a method of the built-in type now, if the contents are known, and again in the epilogue."""
        result = None
        if self.copy is None:
            self.pending.append((method, args))
        else:
            result = getattr(self.copy, method)(*args)
        self.is_written = True
        self._log(method, args)
        return result

    def _log(self, method: str, args: tuple[Any, ...]) -> None:
        holes = [f"{{{index + 2}}}" for index in range(len(args))]
        if type(self.original) is not self.base:
            template = f"{{1}}.{method}({', '.join(['{0}', *holes])})"
        else:
            template = _STATEMENTS.get(method) or f"{{0}}.{method}({', '.join(holes)})"
        self.tracing.log_write(self.known.path, template, self.original, self.base, *args)


_EMPTINESS = object()
_STATEMENTS = {"__setitem__": "{0}[{2}] = {3}", "__delitem__": "del {0}[{2}]"}


class MappingShadow(Shadow):
    """Stands for a dict: the user's own, an instance's attributes, or a module's globals."""

    holds_definitions = False  # whether functions in it are guarded by identity

    def __init__(self, tracing: Tracing, known: Known) -> None:
        super().__init__(tracing, known)
        self.writes: dict[Any, Any] = {}
        self._presence: dict[Any, bool] = {}
        if type(self.original) is self.base and not is_script_namespace(self.original):
            self._watched = (known,)

    def _path(self, key: Any) -> str:
        path = self.known.path
        if type(key) is str and path.endswith(_NAMESPACES):
            return f"{path.rpartition('.')[0]}.{key}".lstrip(".")
        return f"{path}[{key!r}]" if is_constant(key) else f"{path}[{getattr(self.outside.known(key), 'path', '...')}]"

    def _key_operand(self, key: Any) -> Any:
        if type(key) is Identity and (owner := self.outside.known(key.owner)) is not None:
            return self.outside.prologue.unpack("address", "id({0})", owner.source)
        operand = self.outside.operand(key)
        if operand is ABSENT and type(key).__eq__ is not object.__eq__ and not has_type(key, (Identity, torch.Tensor)):
            if has_type(key, tuple) and not is_constant(tuple(key)):
                self.tracing.refuse(f"it looks in {self.known.path} for a key that holds a new object")
            return Pinned(key, "key")
        return operand

    def _pinned(self, key: Any) -> Any:
        """Once the keys are guarded as numbers, an address has to be guarded as one too."""
        return self.tracing.concrete(key) if type(key) is Identity else key

    def has(self, key: Any) -> bool:
        if self.copy is not None:
            return self._pinned(key) in self.copy
        if key in self.writes:
            return self.writes[key] is not ABSENT
        if key in self.reads:
            return self.reads[key] is not ABSENT
        if key not in self._presence:
            present = self._presence[key] = self.base.__contains__(self.original, key)
            operand = self._key_operand(key)
            if operand is not ABSENT:  # or else it is new, and no outside dict can hold it
                self._guard_presence(key, operand, present)
        return self._presence[key]

    def _guard_presence(self, key: Any, operand: Any, present: bool) -> None:
        if not present:
            self.outside.note(self._path(key), "absent")
        found = self._access("{1} in {0}", "__contains__({0}, {1})")
        self.outside.prologue.check(f"not {found}" if present else found, *self._operands(operand), reads=self._watched)

    def get(self, key: Any) -> Any:
        if self.copy is not None:
            return self.tracing.note_read(self.copy.get(self._pinned(key), ABSENT), self.known)
        return self.tracing.note_read(self.writes[key] if key in self.writes else self._read(key), self.known)

    def _read(self, key: Any) -> Any:
        if key not in self.reads:
            operand = self._key_operand(key)
            value = self.base.get(self.original, key, ABSENT)
            if value is not ABSENT:
                # A missing key raises, which is a miss; only a subclass could answer with `__missing__`.
                if type(self.original) is not self.base:
                    self._guard_presence(key, operand, True)
                template = self._access("{0}[{1}]", "__getitem__({0}, {1})")
                constant = self.holds_definitions and type(value) is types.FunctionType
                operands = self._operands(operand)
                value = self.outside.fetch(
                    value, self._path(key), template, *operands, constant=constant, reads=self._watched
                )
            elif operand is not ABSENT and key not in self._presence:
                self._guard_presence(key, operand, False)
            self.reads[key] = value
        return self.reads[key]

    def set(self, key: Any, value: Any) -> None:
        if not self.holds_definitions:  # a class that numbers its instances, such as the handles of hooks
            self.tracing.scopes.note_store(value)
        self.writes[key] = value
        self.write("__setitem__", key, value)

    def delete(self, key: Any) -> None:
        self.writes[key] = ABSENT
        self.write("__delitem__", key)

    def _guarded_copy(self) -> Any:
        keys = [self.tracing.as_key(key) for key in self._iterated(constant=True)]
        kind = dict if self.base is types.MappingProxyType else self.base
        return kind((key, self._read(key)) for key in keys)

    def has_read(self, keys: Any) -> bool:
        looked_at = (self.reads.keys() | self._presence.keys()) if self._presence else self.reads.keys()
        sized = self.copy is not None or self._length is not None or _EMPTINESS in self.reads
        return sized or not looked_at.isdisjoint(keys)


_NAMESPACES = (".__dict__", "._modules", "._parameters", "._buffers")


class ClassShadow(MappingShadow):
    """Stands for the namespace of one class."""

    holds_definitions = True

    def __init__(self, tracing: Tracing, cls: type) -> None:
        outside = tracing.outside
        super().__init__(tracing, outside.pin(vars(cls), f"{cls.__name__}.__dict__"))
        self.cls = cls
        self._absence: Any = None

    def _guard_presence(self, key: Any, operand: Any, present: bool) -> None:
        """Most lookups pass through many classes, so one line guards all the names that a class lacks."""
        if present:
            super()._guard_presence(key, operand, present)
            return
        self.outside.note(self._path(key), "absent")
        if self._absence is None:
            names = Pinned(self.original.keys(), f"names_in_{self.cls.__name__}")
            self._absence = self.outside.prologue.check("not {0}.isdisjoint({1})", names, (), reads=self._watched)
        names, absent = self._absence.operands
        self._absence.operands = names, (*absent, key)

    def _log(self, method: str, args: tuple[Any, ...]) -> None:
        template = "{0}.__setattr__({1}, {2}, {3})" if method == "__setitem__" else "{0}.__delattr__({1}, {2})"
        self.tracing.log_write(self.cls.__name__, template, type, self.cls, *args)


class Shadows:
    """All the shadows of one trace. A *slot* is a single mutable place: a cell, a member of `__slots__`, a `.grad`."""

    def __init__(self, tracing: Tracing) -> None:
        self.tracing = tracing
        self._containers: dict[int, Shadow] = {}
        self._classes: dict[type, ClassShadow] = {}
        self._slots: dict[str, dict[Known, Any]] = collections.defaultdict(dict)
        self._written_slots: set[str] = set()

    def of(self, container: Any) -> Any:
        """The shadow of a container, or `None` if it was made inside."""
        shadow = self._containers.get(id(container))
        if shadow is None and (known := self.tracing.outside.known(container)) is not None:
            base = container_base(type(container))
            if base is not None:
                kind = MappingShadow if base in MAPPINGS else Shadow
                shadow = self._containers[id(container)] = kind(self.tracing, known)
        return shadow

    def of_class(self, cls: type) -> ClassShadow:
        if cls not in self._classes:
            self._classes[cls] = ClassShadow(self.tracing, cls)
        return self._classes[cls]

    def contents(self, container: Any) -> Any:
        shadow = self.of(container)
        return container if shadow is None else shadow.contents()

    def read_slot(self, known: Known, name: str, value: Any, path: str, template: str, *operands: Any) -> Any:
        """`value` is what the slot really holds. In the template, operand 0 is the slot's object."""
        slots = self._slots[name]
        if known not in slots:
            if value is ABSENT:
                self.tracing.outside.note(path, "absent")
                self.tracing.outside.prologue.check("hasattr({0}, {1})", known.source, name)
            else:
                kind = type(known.value)
                is_watched = kind is types.CellType or (kind is types.FunctionType and name in FUNCTION_ATTRIBUTES)
                reads = (known,) if is_watched else None
                value = self.tracing.outside.fetch(value, path, template, known.source, *operands, reads=reads)
            slots[known] = value
        return self.tracing.note_read(slots[known], known)

    def write_slot(self, known: Known, name: str, value: Any, template: str, *operands: Any) -> None:
        """In the template, operand 0 is the slot's object and operand 1 the value."""
        self.tracing.scopes.note_store(value)
        self._slots[name][known] = value
        self._written_slots.add(name)
        self.tracing.log_write(known.path, template, known.value, None if value is ABSENT else value, *operands)

    def written(self) -> set[int]:
        """The ids of the objects that the epilogue writes to."""
        shadows = (*self._containers.values(), *self._classes.values())
        with_slots = {id(known.value) for name in self._written_slots for known in self._slots[name]}
        return with_slots | {id(shadow.original) for shadow in shadows if shadow.is_written}

    def guard_against_aliasing(self) -> None:
        """A write must not show through another path to the same object, which the trace took for two objects."""
        keep_distinct = self.tracing.outside.keep_distinct
        for name in self._written_slots:
            for known in self._slots[name]:
                keep_distinct(known)
        written = [shadow for shadow in self._containers.values() if shadow.is_written]
        kinds = {type(shadow.original) for shadow in written}
        keys = {key for shadow in written if isinstance(shadow, MappingShadow) for key in shadow.writes}
        for shadow in self._containers.values():
            may_see = not isinstance(shadow, MappingShadow) or shadow.is_written or shadow.has_read(keys)
            if type(shadow.original) in kinds and may_see:
                keep_distinct(shadow.known)
