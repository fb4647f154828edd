"""Attribute access, written out in full: the MRO, descriptors, the instance's dict and `__getattr__`.

Everything then comes down to keyed reads of dicts, so modules, configurations and output classes need no special case.
"""

from __future__ import annotations

import collections
import types
import weakref
from typing import TYPE_CHECKING, Any

import torch

from thunder_python_frontend import containers, polyfills, tensors
from thunder_python_frontend.script import Pinned, attribute_template
from thunder_python_frontend.values import (
    ABSENT,
    NAMED,
    RUN_TIME_NUMBERS,
    Shape,
    has_type,
    is_array,
    is_atom,
    is_immutable_class,
    is_struct_sequence,
    type_of,
)

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

_FUNCTIONS = (types.FunctionType, types.WrapperDescriptorType, types.MethodDescriptorType)
_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_TUPLE_FIELD = type(collections.namedtuple("Sample", "field").field)  # type: ignore[attr-defined]
_OPAQUE = (types.FrameType, weakref.ProxyType, weakref.CallableProxyType)


def class_attribute(tracing: Tracing, cls: type, name: str, after: type | None = None) -> Any:
    """What the MRO of `cls` holds for `name`, unbound; with `after`, only in the classes that follow it."""
    key = id(cls), name, id(after)
    found = tracing.class_attributes.get(key, ABSENT)
    if found is not ABSENT or key in tracing.class_attributes:
        return found
    classes = mro(tracing, cls)
    for owner in classes[classes.index(after) + 1 :] if after else classes:
        if not is_immutable_class(owner):
            found = tracing.shadows.of_class(owner).get(name)
        elif (found := vars(owner).get(name, ABSENT)) is not ABSENT and not is_atom(found):
            tracing.outside.pin(found)
        if found is not ABSENT:
            break
    tracing.class_attributes[key] = found
    return found


def mro(tracing: Tracing, cls: type) -> tuple[type, ...]:
    classes = type.__dict__["__mro__"].__get__(cls)
    if not is_immutable_class(cls) and tracing.first_time("mro", id(cls)):
        known = tracing.outside.pin(cls)
        expected = Pinned(classes, f"mro_of_{known.source.name}")
        tracing.outside.prologue.check("{0}.__mro__ is not {1}", known.source, expected, reads=(known,))
    return classes


def special_method(tracing: Tracing, value: Any, name: str) -> Any:
    """A method such as `__len__`, looked up on the type as Python's operators do, and bound."""
    cls = type_of(value)
    found = class_attribute(tracing, cls, name)
    return found if found is ABSENT else bind(tracing, found, value, cls)


def get_attribute(tracing: Tracing, owner: Any, name: str) -> Any:
    cls = type_of(owner)
    getter = class_attribute(tracing, cls, "__getattribute__")
    try:
        if type(getter) is types.WrapperDescriptorType:
            return default_get_attribute(tracing, owner, name)
        return tracing.call(bind(tracing, getter, owner, cls), (name,), {})
    except AttributeError:
        last_resort = class_attribute(tracing, cls, "__getattr__")
        if last_resort is ABSENT:
            raise
    return tracing.call(bind(tracing, last_resort, owner, cls), (name,), {})


def optional_attribute(tracing: Tracing, owner: Any, name: str, default: Any = ABSENT) -> Any:
    try:
        return get_attribute(tracing, owner, name)
    except AttributeError:
        return default


def default_get_attribute(tracing: Tracing, owner: Any, name: str) -> Any:
    """The `__getattribute__` of the built-in types."""
    cls = type_of(owner)
    if issubclass(cls, type):
        return _attribute_of_class(tracing, owner, name)
    if cls is super:
        return _attribute_of_super(tracing, owner, name)
    if issubclass(cls, _OPAQUE) or (cls is types.GeneratorType and name.startswith("gi_")):
        tracing.refuse(f"it reads the attribute {name} of a {cls.__name__}")
    if issubclass(cls, torch.Tensor) and (value := tensors.attribute_in_language(tracing, owner, name)) is not ABSENT:
        return value
    found = class_attribute(tracing, cls, name)
    if found is not ABSENT and (_is_data_descriptor(tracing, found) or issubclass(cls, torch.Tensor)):
        return bind(tracing, found, owner, cls)
    namespace = instance_dict(tracing, owner)
    if namespace is not None and (value := containers.lookup(tracing, namespace, name)) is not ABSENT:
        return value
    if found is not ABSENT:
        return bind(tracing, found, owner, cls)
    if cls is types.MethodType:
        return get_attribute(tracing, owner.__func__, name)
    if cls is types.GenericAlias and not name.startswith("__"):
        return get_attribute(tracing, owner.__origin__, name)
    if issubclass(cls, types.ModuleType):
        return _missing_in_module(tracing, owner, namespace, name)
    raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}", name=name)


def _missing_in_module(tracing: Tracing, module: Any, namespace: Any, name: str) -> Any:
    if containers.lookup(tracing, namespace, "__getattr__") is ABSENT:
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}", name=name)
    return lazy_attribute(tracing, module, name)


def lazy_attribute(tracing: Tracing, module: Any, name: str) -> Any:
    """For a `__getattr__` that loads something on first use, which cannot be traced but may be repeated."""
    found = tracing.outside.ambient(getattr, (module, name, tracing.outside.pin(ABSENT, "ABSENT").value), {})
    if found is ABSENT:
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}", name=name)
    return found


def _attribute_of_class(tracing: Tracing, cls: type, name: str) -> Any:
    metaclass = type(cls)
    on_metaclass = class_attribute(tracing, metaclass, name)
    if on_metaclass is not ABSENT and _is_data_descriptor(tracing, on_metaclass):
        return bind(tracing, on_metaclass, cls, metaclass)
    found = class_attribute(tracing, cls, name)
    if found is not ABSENT:
        return bind(tracing, found, ABSENT, cls)
    if on_metaclass is not ABSENT:
        return bind(tracing, on_metaclass, cls, metaclass)
    raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}", name=name)


def _attribute_of_super(tracing: Tracing, proxy: Any, name: str) -> Any:
    instance = proxy.__self__
    cls = proxy.__self_class__
    found = ABSENT if name == "__class__" else class_attribute(tracing, cls, name, after=proxy.__thisclass__)
    if found is not ABSENT:
        return bind(tracing, found, ABSENT if instance is cls else instance, cls)
    if name in vars(super) or name == "__class__":
        return object.__getattribute__(proxy, name)
    raise AttributeError(f"'super' object has no attribute {name!r}", name=name)


def _is_data_descriptor(tracing: Tracing, found: Any) -> bool:
    kind = type_of(found)
    if kind in _FUNCTIONS or is_atom(found):
        return False
    return class_attribute(tracing, kind, "__get__") is not ABSENT and (
        class_attribute(tracing, kind, "__set__") is not ABSENT
        or class_attribute(tracing, kind, "__delete__") is not ABSENT
    )


def bind(tracing: Tracing, found: Any, instance: Any, cls: type) -> Any:
    """The descriptor protocol. `instance` is `ABSENT` for a lookup on the class."""
    kind = type_of(found)
    if kind in _FUNCTIONS:
        return found if instance is ABSENT else _method(found, instance)
    getter = class_attribute(tracing, kind, "__get__")
    if getter is ABSENT or kind is types.MethodType:
        return found
    if type(getter) is not types.WrapperDescriptorType:
        return tracing.call(getter, (found, None if instance is ABSENT else instance, cls), {})
    return bind_natively(tracing, found, instance, cls)


def bind_natively(tracing: Tracing, found: Any, instance: Any, cls: type) -> Any:
    """The `__get__` of the built-in types."""
    if has_type(found, staticmethod):
        return _fixed_part(tracing, found, found.__func__)
    if has_type(found, classmethod):
        return types.MethodType(_fixed_part(tracing, found, found.__func__), cls)
    if has_type(found, types.ClassMethodDescriptorType):
        return types.MethodType(found, cls)
    if instance is ABSENT:
        return found
    if has_type(found, property):
        if found.fget is None:
            raise AttributeError(f"property of {cls.__name__!r} object has no getter")
        return tracing.call(_fixed_part(tracing, found, found.fget), (instance,), {})
    if has_type(found, _FIELDS):
        return _read_field(tracing, found, instance)
    if type(found) is _TUPLE_FIELD:
        return found.__get__(instance)
    return _method(found, instance)  # a cached function, or a method of an extension type


def _method(function: Any, instance: Any) -> Any:
    if instance is None:  # which a method cannot be bound to
        return types.MethodType(polyfills.call_on_none, function)
    return types.MethodType(function, instance)


def _fixed_part(tracing: Tracing, whole: Any, part: Any) -> Any:
    """A part of an object that cannot change, and so needs no guard."""
    if tracing.outside.known(whole) is not None:
        tracing.outside.pin(part)
    return part


def _read_field(tracing: Tracing, field: Any, instance: Any) -> Any:
    """An attribute that is stored in the object's C structure."""
    name = field.__name__
    if name == "__class__":
        return type_of(instance)
    if name == "__dict__" and not has_type(instance, type):
        return instance_dict(tracing, instance)
    if has_type(instance, torch.Tensor):
        return tensors.get_field(tracing, instance, name)
    if has_type(instance, RUN_TIME_NUMBERS) and name == "real" and type_of(instance) is not complex:
        return instance
    if is_array(instance):
        return tracing.arrays.call(getattr, (instance, name), {})
    if type(instance) is not Shape:
        instance = tracing.concrete(instance)
    known = tracing.outside.known(instance)
    if name == "__globals__" and known is None:
        return tracing.namespace(instance.__globals__)
    is_fixed = has_type(instance, (types.CodeType, types.MethodType)) or is_struct_sequence(type(instance))
    if known is None or is_fixed or (has_type(instance, type) and is_immutable_class(instance) and name != "__dict__"):
        return field.__get__(instance)
    if name == "__mro__":
        return mro(tracing, instance)
    try:
        value = field.__get__(instance)
    except (AttributeError, ValueError):
        value = ABSENT
    is_direct = has_type(instance, NAMED) or class_attribute(tracing, type(instance), name) is field
    overrides = type(class_attribute(tracing, type(instance), "__getattribute__")) is not types.WrapperDescriptorType
    template = attribute_template(name) if is_direct and not overrides else "{2}.__get__({0})"
    value = tracing.shadows.read_slot(known, name, value, f"{known.path}.{name}", template, name, Pinned(field, name))
    if value is ABSENT:
        raise AttributeError(f"{type(instance).__name__!r} object has no attribute {name!r}", name=name)
    return value


def instance_dict(tracing: Tracing, instance: Any) -> Any:
    """The `__dict__` of an object, or `None`."""
    if id(instance) in tracing.instance_dicts:
        return tracing.instance_dicts[id(instance)]
    cls = type_of(instance)
    if cls is not type(instance) or not (cls.__dictoffset__ or cls.__module__ == "_thread" or _is_thread_local(cls)):
        return None
    getter = next(g for c in cls.__mro__ if type(g := vars(c).get("__getattribute__")) is types.WrapperDescriptorType)
    try:
        namespace = getter(instance, "__dict__")
    except AttributeError:
        return None
    known = tracing.outside.known(instance)
    if known is not None:
        path = f"{known.path}.__dict__"
        if has_type(instance, types.ModuleType):
            tracing.outside.pin(namespace, path)
        else:
            overrides = class_attribute(tracing, cls, "__getattribute__") is not getter
            template = "{1}({0}, '__dict__')" if overrides else "{0}.__dict__"
            source = tracing.outside.prologue.unpack(
                "attributes", template, known.source, Pinned(getter, "get"), reads=(known,)
            )
            tracing.outside.register(namespace, source, path)
        tracing.instance_dicts[id(instance)] = namespace
    return namespace


def _is_thread_local(cls: type) -> bool:
    return any(base.__name__ == "_local" and base.__module__ == "_thread" for base in cls.__mro__)


def set_attribute(tracing: Tracing, owner: Any, name: str, value: Any) -> None:
    """Deletes the attribute if `value` is `ABSENT`."""
    args = (name,) if value is ABSENT else (name, value)
    tracing.call(special_method(tracing, owner, "__delattr__" if value is ABSENT else "__setattr__"), args, {})


def default_set_attribute(tracing: Tracing, owner: Any, name: str, value: Any = ABSENT) -> None:
    """The `__setattr__` and `__delattr__` of the built-in types."""
    cls = type_of(owner)
    found = class_attribute(tracing, cls, name)
    if found is not ABSENT and _is_data_descriptor(tracing, found):
        args = (owner,) if value is ABSENT else (owner, value)
        tracing.call(special_method(tracing, found, "__delete__" if value is ABSENT else "__set__"), args, {})
        return
    if issubclass(cls, type):
        if is_immutable_class(owner):
            raise TypeError(f"cannot set {name!r} attribute of immutable type {owner.__name__!r}")
        shadow = tracing.shadows.of_class(owner)
        if value is not ABSENT:
            shadow.set(name, value)
        elif shadow.has(name):
            shadow.delete(name)
        else:
            raise AttributeError(name)
        tracing.class_attributes.clear()
        return
    namespace = instance_dict(tracing, owner)
    if namespace is None or (value is ABSENT and not containers.has_key(tracing, namespace, name)):
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}", name=name)
    if value is ABSENT:
        containers.delete_key(tracing, namespace, name)
    else:
        containers.store(tracing, namespace, name, value)


def set_natively(tracing: Tracing, descriptor: Any, instance: Any, value: Any = ABSENT) -> None:
    """The `__set__` and `__delete__` of the built-in types."""
    if has_type(descriptor, property):
        function = descriptor.fdel if value is ABSENT else descriptor.fset
        if function is None:
            raise AttributeError(f"property of {type(instance).__name__!r} object has no setter")
        tracing.call(
            _fixed_part(tracing, descriptor, function), (instance,) if value is ABSENT else (instance, value), {}
        )
        return
    name = getattr(descriptor, "__name__", "")
    known = tracing.outside.known(instance)
    if has_type(instance, torch.Tensor):
        tensors.set_field(tracing, instance, name, None if value is ABSENT else value)
    elif known is None:
        descriptor.__delete__(instance) if value is ABSENT else descriptor.__set__(instance, value)
    elif type(descriptor) is types.MemberDescriptorType and not is_immutable_class(descriptor.__objclass__):
        template = "{2}.__delete__({0})" if value is ABSENT else "{2}.__set__({0}, {1})"
        tracing.shadows.write_slot(known, name, value, template, descriptor)
    else:
        tracing.refuse(f"it sets {known.path}.{name}")
