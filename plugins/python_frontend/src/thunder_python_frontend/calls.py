"""Calls. A Python function runs as its rewritten twin; a C function needs a model, or else the trace is refused."""

from __future__ import annotations

import collections
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_core.runtime.jit import compiler_of
from thunder_python_frontend import arrays, containers, natives, polyfills, tensors, text
from thunder_python_frontend.rewriter import make_twin
from thunder_python_frontend.script import Pinned
from thunder_python_frontend.sites import NULL
from thunder_python_frontend.values import ABSENT, MAPPINGS, has_type, is_constant, name_of, type_of

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_SUSPENDING = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Traced:
    """A callable for the interpreter itself to call, such as `__exit__` after an exception."""

    def __init__(self, tracing: Tracing, function: Any) -> None:
        self.tracing = tracing
        self.function = function

    def __call__(self, *args: Any) -> Any:
        args = tuple(arg for arg in args if arg is not NULL)
        result = self.tracing.call(self.function, args, {})
        return self.tracing.truth(result) if args and args[0] is not None else result


def prepare_call(tracing: Tracing, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """What the program's frame calls. A Python function is entered from there, which keeps the stack shallow."""
    while type(function) is types.MethodType:
        function, args = function.__func__, (function.__self__, *args)
    if (function is super or function is locals) and not args:
        return function
    if function is globals:
        namespace = sys._getframe(2).f_globals
        return lambda: tracing.namespace(namespace)
    model = model_of(tracing, function)
    if model is not None:
        return functools.partial(model, tracing, *args, **kwargs)
    if type(function) is types.FunctionType:
        return _prepare_twin(tracing, function, args, kwargs)
    return functools.partial(_call_object, tracing, function, args, kwargs)


def call(tracing: Tracing, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return prepare_call(tracing, function, args, kwargs)()


def call_python(tracing: Tracing, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Trace into a function even though it has a model."""
    return _prepare_twin(tracing, function, args, kwargs)()


def model_of(tracing: Tracing, function: Any) -> Callable[..., Any] | None:
    """What the tracer does in place of calling `function`, if it treats it specially."""
    model = natives.find_model(function)
    if model is None and tracing.is_operator(function):
        return functools.partial(_record, function)
    return model


def _record(function: Any, tracing: Tracing, /, *args: Any, **kwargs: Any) -> Any:
    return tensors.call(tracing, function, args, kwargs)


def _prepare_twin(tracing: Tracing, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    compiler = compiler_of(function)
    if compiler is not None and function.__globals__ is compiler_of.__globals__:
        return prepare_call(tracing, tracing.outside.adopt_wrapped(function, compiler.data.fn), args, kwargs)
    code = function.__code__
    if code.co_flags & _SUSPENDING:
        tracing.refuse(f"{name_of(function)} is a coroutine")
    twin = make_twin(function, tracing.rewritten(code))
    known = tracing.outside.known(function)
    if known is not None and not tracing.is_own_function(function):
        _guard_function(tracing, known, twin, len(args))
    if code.co_flags & inspect.CO_GENERATOR:
        generator = twin(*args, **kwargs)
        tracing.generators.add(generator)
        return lambda: generator
    return functools.partial(twin, *args, **kwargs)


def _guard_function(tracing: Tracing, known: Any, twin: Any, positional: int) -> None:
    """Guard the code, register the cells, and give the twin the defaults that this call may use."""
    outside = tracing.outside
    function = known.value
    source = known.source
    code = function.__code__
    reads = (known,)
    if tracing.first_time("code", id(function)):
        outside.note(f"{known.path}.__code__", f"{code.co_qualname}, line {code.co_firstlineno}")
        expected = outside.pin(code, f"code_of_{code.co_name.strip('<>')}").source
        outside.prologue.check("{0}.__code__ is not {1}", source, expected, reads=reads)
        if not known.is_pinned:
            tracing.namespace(function.__globals__)
            outside.prologue.check(
                "{0}.__globals__ is not {1}", source, outside.operand(function.__globals__), reads=reads
            )
        for index, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or ())):
            path = f"{name} of {known.path}" if known.path.startswith("argument") else f"{code.co_qualname}:{name}"
            if known.is_pinned:
                outside.pin(cell, path)
            else:
                outside.register(
                    cell, outside.prologue.unpack("cell", "{0}.__closure__[{1}]", source, index, reads=reads), path
                )
            if name == "__class__":  # super() reads it with no instruction to hook
                tracing.load_cell(cell, name)
    if positional < code.co_argcount:
        twin.__defaults__ = _defaults(tracing, known)
    if code.co_kwonlyargcount and (defaults := tracing.get_attribute(function, "__kwdefaults__")) is not None:
        twin.__kwdefaults__ = dict(containers.items_of(tracing, defaults))


def _defaults(tracing: Tracing, known: Any) -> Any:
    function = known.value
    defaults = function.__defaults__
    if not (known.is_pinned and defaults and is_constant(defaults)):
        return tracing.get_attribute(function, "__defaults__")
    if tracing.first_time("defaults", id(function)):
        tracing.outside.note(f"{known.path}.__defaults__", repr(defaults))
        tracing.outside.prologue.check(
            "{0}.__defaults__ is not {1}", known.source, Pinned(defaults, "defaults"), reads=(known,)
        )
    return defaults


def _call_object(tracing: Tracing, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kind = type(function)
    if kind is Traced:
        return function(*args)
    if kind in _C_METHODS:
        return _call_c_method(tracing, function, args, kwargs)
    if kind.__module__ in ("numpy", "builtins") and arrays.is_numpy_function(function):
        return tracing.arrays.call(function, args, kwargs)
    if issubclass(kind, types.BuiltinFunctionType):
        if function.__name__ == "__new__":
            return _new(tracing, function.__self__, args, kwargs)
        if natives.is_pure(function):
            return natives.call_pure(function, tracing, *args, **kwargs)
        return tracing.refuse_call(function)
    method = tracing.special_method(function, "__call__")
    if method is ABSENT:
        raise TypeError(f"{type_of(function).__name__!r} object is not callable")
    return call(tracing, method, args, kwargs)


def _call_c_method(tracing: Tracing, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    owner = method.__objclass__
    name = method.__name__
    if name == "__call__" and issubclass(owner, type):
        return instantiate(tracing, *args, **kwargs)
    if name == "__call__" and (owner in _C_METHODS or owner in (types.FunctionType, types.BuiltinFunctionType)):
        return call(tracing, args[0], args[1:], kwargs)
    if name in natives.PROTOCOL_METHODS:
        return natives.PROTOCOL_METHODS[name](tracing, *args, **kwargs)
    if name == "__hash__" and owner is object:
        return call(tracing, id, args, {})
    if owner in containers.OWNERS:
        return containers.call_method(tracing, method, args, kwargs)
    if issubclass(owner, BaseException):
        if name in ("__str__", "__repr__"):
            return text.describe_exception(tracing, method, *args)
        return _call_on_inside(tracing, method, args, kwargs)
    if owner in (property, staticmethod, classmethod) and name == "__init__":
        return _call_on_inside(tracing, method, args, kwargs)
    if hasattr(owner, "__next__") and owner.__module__ in ("builtins", "itertools", "collections", "_collections"):
        return args[0] if name == "__iter__" else _call_on_inside(tracing, method, args, kwargs)
    if arrays.is_numpy_function(method):
        return tracing.arrays.call(method, args, kwargs)
    if owner in natives.PURE_TYPES and name != "__subclasses__":
        if name == "__getitem__" and owner in (str, bytes, range):
            args = args[0], tracing.as_index(args[1])
        if name in natives.COMPARISONS and not issubclass(type_of(args[1]), natives.PURE_TYPES):
            return NotImplemented
        return natives.call_pure(method, tracing, *args, **kwargs)
    return tracing.refuse_call(args[0] if name == "__call__" else method)


def _call_on_inside(tracing: Tracing, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A method that changes its object, and only stores or passes on its other arguments."""
    known = tracing.outside.known(args[0])
    if known is not None:
        tracing.refuse(f"it calls {method.__name__} on {known.path}, which is from outside")
    return method(*args, **kwargs)


def instantiate(tracing: Tracing, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """`type.__call__`."""
    if issubclass(cls, type):
        return tracing.refuse("it makes a class")
    if tracing.class_attribute(cls, "__del__") is not ABSENT:
        tracing.refuse(f"it makes a {cls.__name__}, whose __del__ would run at the wrong time")
    instance = call(tracing, tracing.bind(tracing.class_attribute(cls, "__new__"), ABSENT, cls), (cls, *args), kwargs)
    if issubclass(type_of(instance), cls):
        initializer = tracing.class_attribute(type_of(instance), "__init__")
        if initializer is not object.__init__:
            call(tracing, tracing.bind(initializer, instance, cls), args, kwargs)
        elif (args or kwargs) and tracing.class_attribute(cls, "__new__") is object.__new__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
    return instance


_STARTING_EMPTY = (object, dict, list, set, collections.deque, types.SimpleNamespace, property)
_HOLDING_ARGUMENTS = (functools.partial, staticmethod, classmethod, types.MethodType, slice, super, BaseException)


def _new(tracing: Tracing, base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The `__new__` of the built-in type `base`."""
    cls, *rest = args
    if base in _STARTING_EMPTY:
        return base.__new__(cls)
    if base is frozenset:
        return base.__new__(cls, *map(tracing.as_keys, rest))
    if issubclass(base, tuple):
        return base.__new__(cls, *map(tracing.as_list, rest))
    if base is functools.partial and has_type(rest[0], functools.partial):
        rest[:1] = polyfills.call_partial, rest[0]  # or else C would read the inner one's arguments
    if issubclass(base, _HOLDING_ARGUMENTS):
        return base.__new__(cls, *rest, **kwargs)
    if base is types.MappingProxyType and type(rest[0]) in MAPPINGS:
        return base(tracing.shadows.contents(*rest))
    if base is weakref.ref and len(rest) == 1:
        return (
            base.__new__(cls, *rest)
            if tracing.outside.known(rest[0]) is None
            else tracing.outside.ambient(cls, (rest[0],), {})
        )
    if base in natives.PURE_TYPES and not issubclass(base, (type, torch.Tensor)):
        return natives.call_pure(base.__new__, tracing, cls, *rest, **kwargs)
    return tracing.refuse(f"it makes a {name_of(cls)}, which cannot be replayed")
