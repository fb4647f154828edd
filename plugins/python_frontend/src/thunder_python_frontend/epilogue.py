"""Builds the epilogue, which replays the logged writes and makes the objects that outlive the call.

An object that was made inside is rebuilt from its state, never by running its `__init__` again.
"""

from __future__ import annotations

import collections
import functools
import types
import weakref
from typing import TYPE_CHECKING, Any

import torch

from thunder_core import Trace
from thunder_python_frontend import containers
from thunder_python_frontend.modes import as_inference_tensor
from thunder_python_frontend.script import Pinned, Script, Variable
from thunder_python_frontend.values import (
    ABSENT,
    MAPPINGS,
    NAMED,
    RUN_TIME_NUMBERS,
    Identity,
    Shape,
    Text,
    container_base,
    has_type,
    is_array,
    is_atom,
    is_immutable_class,
    is_struct_sequence,
)

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing


def is_plain_result(tracing: Tracing, result: Any, only_tuples: bool = False) -> bool:
    """Whether the computation can return it as it is: a tree of new containers, tensors and constants."""
    seen: set[int] = set()

    def is_plain(value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            if tracing.outside.known(value) is not None:
                return tracing.recorder.knows(value)
            return not (vars(value) or id(value) in tracing.inside_grads or tracing.modes.is_inference_tensor(value))
        if kind is tuple:
            return all(map(is_plain, value))
        if kind is list or kind is dict:
            if only_tuples or id(value) in seen or tracing.outside.known(value) is not None:
                return False
            seen.add(id(value))
            return (
                all(map(is_plain, value))
                if kind is list
                else all(map(is_atom, value)) and all(map(is_plain, value.values()))
            )
        return is_atom(value) or issubclass(kind, RUN_TIME_NUMBERS)

    return is_plain(result)


def make_function(code: Any, namespace: Any, name: str, defaults: Any, cells: Any, keyword_defaults: Any) -> Any:
    function = types.FunctionType(code, namespace, name, defaults, cells)
    function.__kwdefaults__ = keyword_defaults
    return function


class EpilogueBuilder:
    def __init__(self, tracing: Tracing) -> None:
        self.tracing = tracing
        self.script = Script("epilogue")
        self.computed: list[Any] = []  # the computation's results
        self.passed: dict[Variable, Variable] = {}  # the prologue's variables, and ours for them
        self._result = Variable("result")
        self._built: dict[int, tuple[Any, Any]] = {}
        self._in_progress: set[int] = set()

    def build(self, result: Any) -> Trace:
        for template, values, location in self.tracing.log:
            self.script.location = location
            self.script.effect(template, *map(self.operand, values))
        self.script.location = None
        output = self.script.unpack("output", "{0}", self.operand(result))
        return self.script.finish((self._result, *self.passed.values()), output)

    @property
    def identities(self) -> set[int]:
        """Of the objects that outlive the call."""
        return set(self._built)

    def operand(self, value: Any) -> Any:
        if is_atom(value):
            return value
        if id(value) not in self._built:
            if id(value) in self._in_progress:
                self.tracing.refuse(f"a {type(value).__name__} that contains itself outlives the call")
            self._in_progress.add(id(value))
            self._remember(value, self._make(value))
        return self._built[id(value)][1]

    def _remember(self, value: Any, operand: Any) -> Any:
        return self._built.setdefault(id(value), (value, operand))[1]

    def _new(self, hint: str, template: str, *values: Any) -> Variable:
        return self.script.effect(template, *map(self.operand, values), hint=hint)

    def _make(self, value: Any) -> Any:
        kind = type(value)
        known = self.tracing.outside.known(value)
        if known is not None:
            source = known.source
            return source if isinstance(source, Pinned) else self.passed.setdefault(source, Variable(source.hint))
        if issubclass(kind, (torch.Tensor, *RUN_TIME_NUMBERS)):
            return self._computed(value)
        if issubclass(kind, (*NAMED, types.BuiltinFunctionType)) or self.tracing.is_own_function(value):
            return value
        if kind is tuple:
            return tuple(map(self.operand, value))
        if kind is list:
            return self.script.effect("{0}", list(map(self.operand, value)), hint="items")
        if kind is dict:
            return self.script.effect("{0}", self._entries(value), hint="entries")
        if kind is Text:
            return self._new("text", "{0}(*{1}, **{2})", value.function, value.args, value.kwargs)
        if kind is Identity:
            return self._new("address", "id({0})", value.owner)
        if kind is Shape or kind is torch.Size or is_struct_sequence(kind):
            return self._new("items", "{0}({1})", torch.Size if kind is Shape else kind, tuple(value))
        if kind is slice:
            return self._new("bounds", "slice({0}, {1}, {2})", value.start, value.stop, value.step)
        if kind is types.MethodType:
            return self._new("method", "{0}({1}, {2})", kind, value.__func__, value.__self__)
        if kind is types.CellType:
            return self._cell(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is functools.partial:
            return self._new("partial", "{0}({1}, *{2}, **{3})", kind, value.func, value.args, value.keywords)
        if kind is weakref.ref and value() is not None:
            return self._new("reference", "{0}({1})", kind, value())
        if is_array(value) and value.flags.writeable and value.base is None:
            return self.script.effect(
                "{0}.copy('K')", Pinned(self.tracing.arrays.readable(value), "array"), hint="array"
            )
        return self._instance(value)

    def _entries(self, mapping: Any) -> dict[Any, Any]:
        return {self.operand(key): self.operand(item) for key, item in containers.items_of(self.tracing, mapping)}

    def _computed(self, value: Any) -> Variable:
        variable = self.script.unpack("value", "{0}[{1}]", self._result, len(self.computed))
        if has_type(value, torch.Tensor) and self.tracing.modes.is_inference_tensor(value):
            variable = self.script.unpack("value", "{1}({0})", variable, as_inference_tensor)
        self._remember(value, variable)
        self.computed.append(value)
        if has_type(value, torch.Tensor):
            self._restore_attributes(variable, vars(value))
            if id(value) in self.tracing.inside_grads:
                self.script.effect("{0}.grad = {1}", variable, self.operand(self.tracing.inside_grads[id(value)][1]))
        return variable

    def _cell(self, cell: Any) -> Variable:
        variable = self._remember(cell, self._new("cell", "{0}()", types.CellType))
        if _is_filled(cell):
            self.script.effect("{0}.cell_contents = {1}", variable, self.operand(cell.cell_contents))
        return variable

    def _function(self, function: Any) -> Variable:
        cells = function.__closure__ or ()
        unfilled = [cell for cell in cells if self.tracing.outside.known(cell) is None and id(cell) not in self._built]
        for cell in unfilled:  # filled afterwards, since a function may refer to itself
            self._remember(cell, self._new("cell", "{0}()", types.CellType))
        parts = function.__name__, function.__defaults__, function.__closure__, function.__kwdefaults__
        namespace = self.tracing.namespace(function.__globals__)
        variable = self._new("function", "{0}({1}, {2}, *{3})", make_function, function.__code__, namespace, parts)
        self._remember(function, variable)
        for cell in filter(_is_filled, unfilled):
            self.script.effect("{0}.cell_contents = {1}", self.operand(cell), self.operand(cell.cell_contents))
        self._restore_attributes(variable, vars(function))
        return variable

    def _instance(self, instance: Any) -> Variable:
        kind = type(instance)
        base = next(cls for cls in kind.__mro__ if is_immutable_class(cls))
        hint = kind.__name__.lower()
        if base in (tuple, frozenset):
            variable = self._new(hint, "{0}.__new__({1}, {2})", base, kind, tuple(base.__iter__(instance)))
        elif base in (int, float, str):
            variable = self._new(hint, "{0}.__new__({1}, *{2})", base, kind, base.__getnewargs__(instance))
        elif issubclass(base, BaseException):
            variable = self._new(hint, "{0}.__new__({1}, *{2})", base, kind, instance.args)
        elif base in (object, types.SimpleNamespace, collections.defaultdict) or container_base(base) is base:
            variable = self._remember(instance, self._new(hint, "{0}.__new__({1})", base, kind))
            self._fill(variable, instance, base)
        else:
            return self.tracing.refuse(f"a {kind.__name__} that is made during the call outlives it")
        self._remember(instance, variable)
        self._restore_attributes(variable, self.tracing.instance_dict(instance))
        for cls in kind.__mro__:
            for slot in vars(cls).values() if not is_immutable_class(cls) else ():
                if type(slot) is types.MemberDescriptorType and (value := _slot_value(slot, instance)) is not ABSENT:
                    self.script.effect("{0}.__set__({1}, {2})", slot, variable, self.operand(value))
        return variable

    def _fill(self, variable: Variable, container: Any, base: Any) -> None:
        if base is types.MappingProxyType:
            self.tracing.refuse("a mappingproxy that is made during the call outlives it")
        if base is collections.defaultdict:
            self.script.effect("{0}.default_factory = {1}", variable, self.operand(container.default_factory))
        if issubclass(base, MAPPINGS):
            for key, item in self._entries(container).items():
                self.script.effect("{0}.__setitem__({1}, {2}, {3})", base, variable, key, item)
        elif container_base(base) is not None:
            items = [self.operand(item) for item in base.__iter__(container)]
            limit = (container.maxlen,) if base is collections.deque else ()
            self.script.effect("{0}.__init__({1}, {2}, *{3})", base, variable, items, limit)

    def _restore_attributes(self, variable: Variable, namespace: Any) -> None:
        if namespace is not None and self.tracing.outside.known(namespace) is not None:
            self.script.effect("{0}.__setattr__({1}, '__dict__', {2})", object, variable, self.operand(namespace))
        elif namespace:
            self.script.effect(
                "{0}.__getattribute__({1}, '__dict__').update({2})", object, variable, self._entries(namespace)
            )


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _slot_value(slot: Any, instance: Any) -> Any:
    try:
        return slot.__get__(instance)
    except AttributeError:
        return ABSENT
