"""Builds the epilogue, which replays the logged writes and makes the objects that outlive the call.

An object that was made during the call is rebuilt from its state, never by running its `__init__` again.
"""

from __future__ import annotations

import collections
import functools
import types
import weakref
from typing import Any

import torch

from thunder_core import Trace
from thunder_core.pytree import tree_map
from thunder_python_frontend.codegen.operands import Constant, Operand, Pinned, Variable
from thunder_python_frontend.codegen.script import Script
from thunder_python_frontend.codegen.sources import AddressOf, Attribute, Call, Item, method_call
from thunder_python_frontend.codegen.statements import Assign, Live
from thunder_python_frontend.semantics import attributes
from thunder_python_frontend.semantics.plain_values import items_of
from thunder_python_frontend.state.backward import make_function
from thunder_python_frontend.state.modes import as_inference_tensor
from thunder_python_frontend.state.subclasses import Flat
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.subclasses import gradients
from thunder_python_frontend.subclasses.dispatch import Member
from thunder_python_frontend.subclasses.forms import attributes_in
from thunder_python_frontend.values import (
    ABSENT,
    MAPPINGS,
    NAMED,
    RUN_TIME_NUMBERS,
    Address,
    DeferredText,
    SymbolicShape,
    container_base,
    has_type,
    is_array,
    is_atom,
    is_immutable_class,
    is_own_function,
    is_struct_sequence,
)


def is_plain_result(state: TracingState, result: Any, only_tuples: bool = False) -> bool:
    """Whether the computation can return it as it is: a tree of new containers, tensors and constants."""
    seen: set[int] = set()

    def is_plain(value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            if state.externals.find(value) is not None:
                return state.recorder.knows(value)
            return kind is torch.Tensor and not (
                vars(value) or id(value) in state.tensor_fields.grads or state.modes.is_inference_tensor(value)
            )
        if kind is tuple:
            return all(map(is_plain, value))
        if kind is list or kind is dict:
            if only_tuples or id(value) in seen or state.externals.find(value) is not None:
                return False
            seen.add(id(value))
            if kind is list:
                return all(map(is_plain, value))
            return all(map(is_atom, value)) and all(map(is_plain, value.values()))
        return is_atom(value) or issubclass(kind, RUN_TIME_NUMBERS)

    return is_plain(result)


class EpilogueBuilder:
    """Builds the epilogue of one tracing, and finds out what it needs from the prologue and the computation."""

    def __init__(self, state: TracingState) -> None:
        self.state = state
        self.script = Script("epilogue")
        self.computed: list[Any] = []  # the computation's results
        self.passed: dict[Variable, Variable] = {}  # the prologue's variables, and the epilogue's for them
        self._result = Variable("result")
        self._built: dict[int, tuple[Any, Operand]] = {}
        self._in_progress: set[int] = set()

    def build(self, result: object) -> Trace:
        """Make the epilogue of a call that returns `result`."""
        for statement, location in self.state.effects.log:
            self.script.location = location
            self.script.run(tree_map(self._resolved, statement))
        self.script.location = None
        output = self.script.unpack("output", self._operand(result))
        return self.script.finish((self._result, *self.passed.values()), output)

    @property
    def identities(self) -> set[int]:
        """The ids of the objects that outlive the call."""
        return set(self._built)

    def _resolved(self, leaf: Any) -> Operand:
        return self._operand(leaf.value) if type(leaf) is Live else leaf

    def _operand(self, value: object) -> Any:
        if is_atom(value):
            return value
        if id(value) not in self._built:
            if id(value) in self._in_progress:
                self.state.fall_back(f"a {type(value).__name__} that contains itself outlives the call")
            self._in_progress.add(id(value))
            self._remember(value, self._make(value))
        return self._built[id(value)][1]

    def _remember(self, value: object, operand: Operand) -> Any:
        return self._built.setdefault(id(value), (value, operand))[1]

    def _construct(self, hint: str, function: Operand, *values: Any, kwargs: dict[str, Any] | None = None) -> Variable:
        """Add a line that calls `function` on the epilogue's form of these values."""
        args = tuple(map(self._operand, values))
        return self.script.make(hint, Call(function, args, self._operand(kwargs) if kwargs else None))

    def _make(self, value: Any) -> Operand:
        kind = type(value)
        external = self.state.externals.find(value)
        if external is not None:
            source = external.source
            return source if isinstance(source, Pinned) else self.passed.setdefault(source, Variable(source.hint))
        if (flat := self.state.subclasses.find(value)) is not None:
            return self._subclass(flat)
        if issubclass(kind, (torch.Tensor, *RUN_TIME_NUMBERS)):
            return self._computed(value)
        if issubclass(kind, (*NAMED, types.BuiltinFunctionType)) or is_own_function(value):
            return value
        if kind is tuple:
            return tuple(map(self._operand, value))
        if kind is list:
            return self.script.make("items", list(map(self._operand, value)))
        if kind is dict:
            return self.script.make("entries", self._entries(value))
        if kind is torch.SymInt:
            self.state.fall_back("the jagged size of a nested tensor outlives the call")
        if kind is DeferredText:
            return self._construct("text", self._operand(value.function), *value.args, kwargs=value.kwargs)
        if kind is Address:
            return self.script.make("address", AddressOf(self._operand(value.owner)))
        if kind is SymbolicShape or kind is torch.Size or is_struct_sequence(kind):
            return self._construct("items", torch.Size if kind is SymbolicShape else kind, tuple(value))
        if kind is slice:
            return self._construct("bounds", slice, value.start, value.stop, value.step)
        if kind is types.MethodType:
            return self._construct("method", kind, value.__func__, value.__self__)
        if kind is types.CellType:
            return self._cell(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is functools.partial:
            return self._construct("partial", kind, value.func, *value.args, kwargs=value.keywords)
        if kind is weakref.ref and value() is not None:
            return self._construct("reference", kind, value())
        if is_array(value) and value.flags.writeable and value.base is None:
            contents = Constant(self.state.arrays.readable(value), "array")
            return self.script.make("array", method_call(contents, "copy", "K"))
        return self._instance(value)

    def _entries(self, mapping: Any) -> dict[Any, Any]:
        return {self._operand(key): self._operand(item) for key, item in items_of(self.state, mapping)}

    def _set(self, owner: Operand, name: str, value: object) -> None:
        self.script.run(Assign(Attribute(owner, name), self._operand(value)))

    def _computed(self, value: Any) -> Variable:
        variable = self.script.unpack("value", Item(self._result, len(self.computed)))
        if has_type(value, torch.Tensor) and self.state.modes.is_inference_tensor(value):
            variable = self.script.unpack("value", Call(as_inference_tensor, (variable,)))
        self._remember(value, variable)
        self.computed.append(value)
        if has_type(value, torch.Tensor):
            self._restore_attributes(variable, vars(value))
            if id(value) in self.state.tensor_fields.grads:
                self._set(variable, "grad", self.state.tensor_fields.grads[id(value)][1])
        return variable

    def _subclass(self, flat: Flat) -> Variable:
        if any(type(value) is Member for value in attributes_in(flat.form.context)):
            self.state.fall_back(f"it returns a {flat.form.kind.__name__} that has a tensor in its metadata")
        gradient = Constant(flat.carriers[0][0], "gradient") if flat.carriers else None
        parts = Constant(flat.form, "form"), self._operand(tuple(flat.leaves)), self._operand(flat.sizes), gradient
        return self.script.make(flat.form.kind.__name__.lower(), Call(gradients.result, parts))

    def _cell(self, cell: types.CellType) -> Variable:
        variable = self._remember(cell, self._construct("cell", types.CellType))
        if _is_filled(cell):
            self._set(variable, "cell_contents", cell.cell_contents)
        return variable

    def _function(self, function: types.FunctionType) -> Variable:
        externals = self.state.externals
        cells = function.__closure__ or ()
        unfilled = [cell for cell in cells if externals.find(cell) is None and id(cell) not in self._built]
        for cell in unfilled:  # filled afterwards, since a function may refer to itself
            self._remember(cell, self._construct("cell", types.CellType))
        parts = function.__name__, function.__defaults__, function.__closure__, function.__kwdefaults__
        namespace = externals.pin_globals(function.__globals__)
        variable = self._construct("function", make_function, function.__code__, namespace, *parts)
        self._remember(function, variable)
        for cell in filter(_is_filled, unfilled):
            self._set(self._operand(cell), "cell_contents", cell.cell_contents)
        self._restore_attributes(variable, vars(function))
        return variable

    def _instance(self, instance: Any) -> Variable:
        kind = type(instance)
        base = next(cls for cls in kind.__mro__ if is_immutable_class(cls))
        hint = kind.__name__.lower()
        new = Attribute(base, "__new__")
        if base in (tuple, frozenset):
            variable = self._construct(hint, new, kind, tuple(base.__iter__(instance)))
        elif base in (int, float, str):
            variable = self._construct(hint, new, kind, *base.__getnewargs__(instance))
        elif issubclass(base, BaseException):
            variable = self._construct(hint, new, kind, *instance.args)
        elif base in (object, types.SimpleNamespace, collections.defaultdict) or container_base(base) is base:
            variable = self._remember(instance, self._construct(hint, new, kind))
            self._fill(variable, instance, base)
        else:
            return self.state.fall_back(f"a {kind.__name__} that is made during the call outlives it")
        self._remember(instance, variable)
        self._restore_attributes(variable, attributes.instance_dict(self.state, instance))
        for slot in _slots_of(kind):
            if (value := _slot_value(slot, instance)) is not ABSENT:
                self.script.run(method_call(slot, "__set__", variable, self._operand(value)))
        return variable

    def _fill(self, variable: Variable, container: Any, base: Any) -> None:
        if base is types.MappingProxyType:
            self.state.fall_back("a mappingproxy that is made during the call outlives it")
        if base is collections.defaultdict:
            self._set(variable, "default_factory", container.default_factory)
        if issubclass(base, MAPPINGS):
            for key, item in self._entries(container).items():
                self.script.run(method_call(base, "__setitem__", variable, key, item))
        elif container_base(base) is not None:
            items = [self._operand(item) for item in base.__iter__(container)]
            limit = (container.maxlen,) if base is collections.deque else ()
            self.script.run(method_call(base, "__init__", variable, items, *limit))

    def _restore_attributes(self, variable: Variable, namespace: Any) -> None:
        if namespace is not None and self.state.externals.find(namespace) is not None:
            self.script.run(method_call(object, "__setattr__", variable, "__dict__", self._operand(namespace)))
        elif namespace:
            own = method_call(object, "__getattribute__", variable, "__dict__")
            self.script.run(method_call(own, "update", self._entries(namespace)))


def _slots_of(kind: type) -> list[types.MemberDescriptorType]:
    members = (member for cls in kind.__mro__ if not is_immutable_class(cls) for member in vars(cls).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _slot_value(slot: Any, instance: object) -> Any:
    try:
        return slot.__get__(instance)
    except AttributeError:
        return ABSENT
