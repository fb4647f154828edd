"""Attribute access, written out in full: the MRO, descriptors, the instance's dict and `__getattr__`.

Everything then comes down to keyed reads of dicts, so modules, configurations and output classes need no special case.
"""

from __future__ import annotations

import collections
import types
import weakref
from typing import Any

import torch

from thunder_python_frontend import polyfills
from thunder_python_frontend.codegen import finders
from thunder_python_frontend.codegen.operands import Operand, Pinned
from thunder_python_frontend.codegen.sources import Attribute, Call, method_call
from thunder_python_frontend.semantics import callbacks, mappings, tensors
from thunder_python_frontend.semantics.plain_values import concrete
from thunder_python_frontend.state.inputs import PLAIN_TENSORS
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.subclasses.calls import shown_member
from thunder_python_frontend.values import (
    ABSENT,
    NAMED,
    RUN_TIME_NUMBERS,
    SymbolicShape,
    has_type,
    is_array,
    is_atom,
    is_immutable_class,
    is_struct_sequence,
    type_of,
)

_FUNCTIONS = (types.FunctionType, types.WrapperDescriptorType, types.MethodDescriptorType)
_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_TUPLE_FIELD = type(collections.namedtuple("Sample", "field").field)  # type: ignore[attr-defined]
_OPAQUE = (types.FrameType, weakref.ProxyType, weakref.CallableProxyType)


def special_method(state: TracingState, value: object, name: str) -> Any:
    """Look a method such as `__len__` up on the type, as Python's operators do, and bind it. Gives `ABSENT` if none."""
    cls = type_of(value)
    found = state.classes.attribute(cls, name)
    return found if found is ABSENT else bind(state, found, value, cls)


def get_attribute(state: TracingState, owner: object, name: str) -> Any:
    """Do what `owner.name` does."""
    cls = type_of(owner)
    getter = state.classes.attribute(cls, "__getattribute__")
    try:
        if type(getter) is types.WrapperDescriptorType:
            return default_get_attribute(state, owner, name)
        return state.call(bind(state, getter, owner, cls), (name,), {})
    except AttributeError:
        last_resort = state.classes.attribute(cls, "__getattr__")
        if last_resort is ABSENT:
            raise
    return state.call(bind(state, last_resort, owner, cls), (name,), {})


def optional_attribute(state: TracingState, owner: object, name: str, default: object = ABSENT) -> Any:
    """Do what `getattr` does with a default."""
    try:
        return get_attribute(state, owner, name)
    except AttributeError:
        return default


def default_get_attribute(state: TracingState, owner: Any, name: str) -> Any:
    """Do what the `__getattribute__` of the built-in types does."""
    cls = type_of(owner)
    if issubclass(cls, type):
        return _attribute_of_class(state, owner, name)
    if cls is super:
        return _attribute_of_super(state, owner, name)
    if issubclass(cls, _OPAQUE) or (cls is types.GeneratorType and name.startswith("gi_")):
        state.fall_back(f"it reads the attribute {name} of a {cls.__name__}")
    if issubclass(cls, torch.Tensor) and (value := tensors.attribute_in_language(state, owner, name)) is not ABSENT:
        return value
    found = state.classes.attribute(cls, name)
    if found is not ABSENT and (_is_data_descriptor(state, found) or cls in PLAIN_TENSORS):
        return bind(state, found, owner, cls)
    namespace = instance_dict(state, owner)
    if namespace is not None and (value := mappings.lookup(state, namespace, name)) is not ABSENT:
        is_made_here = state.subclasses.find(owner) is not None and state.externals.find(owner) is None
        return shown_member(state, owner, value) if is_made_here else value
    if found is not ABSENT:
        return bind(state, found, owner, cls)
    if cls is types.MethodType:
        return get_attribute(state, owner.__func__, name)
    if cls is types.GenericAlias and not name.startswith("__"):
        return get_attribute(state, owner.__origin__, name)
    if issubclass(cls, types.ModuleType):
        return _missing_in_module(state, owner, namespace, name)
    raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}", name=name)


def _missing_in_module(state: TracingState, module: Any, namespace: Any, name: str) -> Any:
    if mappings.lookup(state, namespace, "__getattr__") is ABSENT:
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}", name=name)
    return lazy_attribute(state, module, name)


def lazy_attribute(state: TracingState, module: Any, name: str) -> Any:
    """Read an attribute that a `__getattr__` loads on first use. That is not traced: the prologue reads it again."""
    found = state.externals.guarded_call(getattr, (module, name, state.externals.pin(ABSENT, "ABSENT").value), {})
    if found is ABSENT:
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}", name=name)
    return found


def _attribute_of_class(state: TracingState, cls: type, name: str) -> Any:
    metaclass = type(cls)
    on_metaclass = state.classes.attribute(metaclass, name)
    if on_metaclass is not ABSENT and _is_data_descriptor(state, on_metaclass):
        return bind(state, on_metaclass, cls, metaclass)
    found = state.classes.attribute(cls, name)
    if found is not ABSENT:
        return bind(state, found, ABSENT, cls)
    if on_metaclass is not ABSENT:
        return bind(state, on_metaclass, cls, metaclass)
    raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}", name=name)


def _attribute_of_super(state: TracingState, proxy: Any, name: str) -> Any:
    instance = proxy.__self__
    cls = proxy.__self_class__
    found = ABSENT if name == "__class__" else state.classes.attribute(cls, name, after=proxy.__thisclass__)
    if found is not ABSENT:
        return bind(state, found, ABSENT if instance is cls else instance, cls)
    if name in vars(super) or name == "__class__":
        return object.__getattribute__(proxy, name)
    raise AttributeError(f"'super' object has no attribute {name!r}", name=name)


def _is_data_descriptor(state: TracingState, found: object) -> bool:
    kind = type_of(found)
    if kind in _FUNCTIONS or is_atom(found):
        return False
    return state.classes.attribute(kind, "__get__") is not ABSENT and (
        state.classes.attribute(kind, "__set__") is not ABSENT
        or state.classes.attribute(kind, "__delete__") is not ABSENT
    )


def bind(state: TracingState, found: Any, instance: Any, cls: type) -> Any:
    """Apply the descriptor protocol to what a class holds. `instance` is `ABSENT` for a lookup on the class."""
    kind = type_of(found)
    if kind in _FUNCTIONS:
        return found if instance is ABSENT else _method(found, instance)
    getter = state.classes.attribute(kind, "__get__")
    if getter is ABSENT or kind is types.MethodType:
        return found
    if type(getter) is not types.WrapperDescriptorType:
        return state.call(getter, (found, None if instance is ABSENT else instance, cls), {})
    return bind_natively(state, found, instance, cls)


def bind_natively(state: TracingState, found: Any, instance: Any, cls: type) -> Any:
    """Do what the `__get__` of the built-in types does."""
    if has_type(found, staticmethod):
        return _fixed_part(state, found, "__func__")
    if has_type(found, classmethod):
        return types.MethodType(_fixed_part(state, found, "__func__"), cls)
    if has_type(found, types.ClassMethodDescriptorType):
        return types.MethodType(found, cls)
    if instance is ABSENT:
        return found
    if has_type(found, property):
        if found.fget is None:
            raise AttributeError(f"property of {cls.__name__!r} object has no getter")
        return state.call(_fixed_part(state, found, "fget"), (instance,), {})
    if has_type(found, _FIELDS):
        return _read_field(state, found, instance)
    if type(found) is _TUPLE_FIELD:
        return found.__get__(instance)
    return _method(found, instance)  # a cached function, or a method of an extension type


def _method(function: Any, instance: Any) -> Any:
    if instance is None:  # which a method cannot be bound to
        return types.MethodType(polyfills.call_on_none, function)
    return types.MethodType(function, instance)


def _fixed_part(state: TracingState, whole: object, name: str) -> Any:
    """Read the function of a property, a static method or a class method. It cannot change, so it needs no guard."""
    part = getattr(whole, name)
    if part is not None and (external := state.externals.find(whole)) is not None:
        state.externals.pin(part, finder=(getattr, external.source, name) if external.is_pinned else None)
    return part


def _read_field(state: TracingState, field: Any, instance: Any) -> Any:
    """An attribute that is stored in the object's C structure."""
    name = field.__name__
    if name == "__class__":
        return type_of(state.arrays.real(instance))
    if name == "__dict__" and not has_type(instance, type):
        return instance_dict(state, instance)
    if has_type(instance, torch.Tensor):
        return tensors.get_field(state, instance, name)
    if has_type(instance, RUN_TIME_NUMBERS) and name == "real" and type_of(instance) is not complex:
        return instance
    if is_array(instance):
        return callbacks.call_numpy(state, getattr, (instance, name), {})
    if type(instance) is not SymbolicShape:
        instance = concrete(state, instance)
    external = state.externals.find(instance)
    if name == "__globals__" and external is None:
        return state.externals.pin_globals(instance.__globals__)
    is_fixed = has_type(instance, (types.CodeType, types.MethodType)) or is_struct_sequence(type(instance))
    if (
        external is None
        or is_fixed
        or (has_type(instance, type) and is_immutable_class(instance) and name != "__dict__")
    ):
        return field.__get__(instance)
    if name == "__mro__":
        return state.classes.mro(instance)
    try:
        value = field.__get__(instance)
    except (AttributeError, ValueError):
        value = ABSENT
    is_direct = has_type(instance, NAMED) or state.classes.attribute(type(instance), name) is field
    overrides = type(state.classes.attribute(type(instance), "__getattribute__")) is not types.WrapperDescriptorType
    source = None
    if overrides or not is_direct:
        descriptor = Pinned(field, name, (finders.field, field.__objclass__, name))
        source = method_call(descriptor, "__get__", external.source)
    value = state.shadows.read_slot(external, name, value, f"{external.path}.{name}", source)
    if value is ABSENT:
        raise AttributeError(f"{type(instance).__name__!r} object has no attribute {name!r}", name=name)
    return value


def instance_dict(state: TracingState, instance: object) -> Any:
    """Give the `__dict__` of an object, or `None`."""
    if id(instance) in state.externals.instance_dicts:
        return state.externals.instance_dicts[id(instance)]
    cls = type_of(instance)
    if cls is not type(instance) or not (cls.__dictoffset__ or cls.__module__ == "_thread" or _is_thread_local(cls)):
        return None
    getter = next(g for c in cls.__mro__ if type(g := vars(c).get("__getattribute__")) is types.WrapperDescriptorType)
    try:
        namespace = getter(instance, "__dict__")
    except AttributeError:
        return None
    external = state.externals.find(instance)
    if external is not None:
        path = f"{external.path}.__dict__"
        if has_type(instance, types.ModuleType):
            state.externals.pin(namespace, path)
        else:
            overrides = state.classes.attribute(cls, "__getattribute__") is not getter
            source: Operand = Attribute(external.source, "__dict__")
            if overrides:
                source = Call(Pinned(getter, "get"), (external.source, "__dict__"))
            state.externals.register(namespace, state.prologue.unpack("attributes", source, (external,)), path)
        state.externals.instance_dicts[id(instance)] = namespace
    return namespace


def _is_thread_local(cls: type) -> bool:
    return any(base.__name__ == "_local" and base.__module__ == "_thread" for base in cls.__mro__)


def store_attribute(state: TracingState, value: object, owner: object, name: str) -> None:
    """Do what `owner.name = value` does."""
    state.call(special_method(state, owner, "__setattr__"), (name, value), {})


def delete_attribute(state: TracingState, owner: object, name: str) -> None:
    """Do what `del owner.name` does."""
    state.call(special_method(state, owner, "__delattr__"), (name,), {})


def default_set_attribute(state: TracingState, owner: Any, name: str, value: Any = ABSENT) -> None:
    """Do what the `__setattr__` of the built-in types does, or without a value their `__delattr__`."""
    cls = type_of(owner)
    found = state.classes.attribute(cls, name)
    if found is not ABSENT and _is_data_descriptor(state, found):
        args = (owner,) if value is ABSENT else (owner, value)
        state.call(special_method(state, found, "__delete__" if value is ABSENT else "__set__"), args, {})
        return
    if issubclass(cls, type):
        if is_immutable_class(owner):
            raise TypeError(f"cannot set {name!r} attribute of immutable type {owner.__name__!r}")
        shadow = state.shadows.of_class(owner)
        if value is not ABSENT:
            shadow.set(name, value)
        elif shadow.has(name):
            shadow.delete(name)
        else:
            raise AttributeError(name)
        state.classes.forget_lookups()
        return
    namespace = instance_dict(state, owner)
    if namespace is None or (value is ABSENT and not mappings.has_key(state, namespace, name)):
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}", name=name)
    if value is ABSENT:
        mappings.delete_key(state, namespace, name)
    else:
        mappings.store(state, namespace, name, value)


def set_natively(state: TracingState, descriptor: Any, instance: Any, value: Any = ABSENT) -> None:
    """Do what the `__set__` of the built-in types does, or without a value their `__delete__`."""
    if has_type(descriptor, property):
        function = _fixed_part(state, descriptor, "fdel" if value is ABSENT else "fset")
        if function is None:
            raise AttributeError(f"property of {type(instance).__name__!r} object has no setter")
        state.call(function, (instance,) if value is ABSENT else (instance, value), {})
        return
    name = getattr(descriptor, "__name__", "")
    external = state.externals.find(instance)
    if has_type(instance, torch.Tensor):
        tensors.set_field(state, instance, name, None if value is ABSENT else value)
    elif external is None:
        if value is ABSENT:
            descriptor.__delete__(instance)
        else:
            descriptor.__set__(instance, value)
    elif type(descriptor) is types.MemberDescriptorType and not is_immutable_class(descriptor.__objclass__):
        state.shadows.write_slot(external, name, value, descriptor)
    else:
        state.fall_back(f"it sets {external.path}.{name}")
