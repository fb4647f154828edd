"""Dispatches calls. A Python function runs as its rewritten twin; a C function needs a handler."""

from __future__ import annotations

import collections
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from thunder_core.runtime.jit import compiler_of
from thunder_python_frontend import libraries, polyfills
from thunder_python_frontend.bytecode.sites import NULL
from thunder_python_frontend.codegen.sources import Attribute
from thunder_python_frontend.handlers import containers, table
from thunder_python_frontend.semantics import attributes, callbacks, functions, operators, tensors, text
from thunder_python_frontend.state.cursor import CALL_OF_A_MODULE
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.subclasses.calls import is_method_of_a_library
from thunder_python_frontend.subclasses.forms import is_flattenable
from thunder_python_frontend.values import ABSENT, MAPPINGS, has_type, name_of, type_of

_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_IN_C = (*_C_METHODS, types.BuiltinFunctionType)


class ContextMethod:
    """An `__enter__` or `__exit__` that traces its own call, because CPython calls it with no instruction to hook."""

    def __init__(self, state: TracingState, function: Callable[..., Any]) -> None:
        self.state = state
        self.function = function

    def __call__(self, *args: Any) -> Any:
        args = tuple(arg for arg in args if arg is not NULL)
        result = self.state.call(self.function, args, {})
        return operators.truth(self.state, result) if args and args[0] is not None else result


def prepare_call(
    state: TracingState, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], Any]:
    """Give a callable of no arguments that makes the call.

    The program's own frame calls it, which keeps the stack shallow and lets `super()` see that frame.
    """
    while type(function) is types.MethodType:
        function, args = function.__func__, (function.__self__, *args)
    if (function is super or function is locals) and not args:
        return function
    if function is globals:
        namespace = sys._getframe(2).f_globals
        return lambda: state.externals.pin_globals(namespace)
    handler = table.find_handler(function)
    if state.routing.body and (handler or type(function) in _IN_C) and not table.is_operator(state.recorder, function):
        state.routing.note_untraced_call(function, args, kwargs)
    if handler is not None:
        return functools.partial(handler, state, *args, **kwargs)
    if table.is_operator(state.recorder, function):
        return functools.partial(tensors.call, state, function, args, kwargs)
    if type(function) is not types.FunctionType:
        return functools.partial(_call_object, state, function, args, kwargs)
    if is_method_of_a_library(function):
        return functools.partial(tensors.call_subclass, state, function, args, kwargs)
    compiler = compiler_of(function)
    if compiler is not None and function.__globals__ is type(compiler).function.__globals__:  # and not a wrapper of it
        return prepare_call(state, _unjitted(state, function, compiler.data.fn), args, kwargs)
    if function is CALL_OF_A_MODULE and args:
        module = state.externals.find(args[0])
        state.cursor.enter_module(None if module is None else module.path)
    return functions.prepare_twin(state, function, args, kwargs)


def prepare_starred_call(state: TracingState, function: object, args: Any, kwargs: Any = None) -> Callable[[], Any]:
    """Prepare a call with `*args` and `**kwargs`."""
    positional = tuple(operators.iterate(state, args))
    return prepare_call(state, function, positional, operators.as_dict(state, kwargs) if kwargs else {})


def call(state: TracingState, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Trace a call of anything."""
    return prepare_call(state, function, args, kwargs)()


def _unjitted(state: TracingState, jitted: types.FunctionType, target: Any) -> Any:
    """Guard and give `target`, which a jitted function that the program calls was made from."""
    external = state.externals.find(jitted)
    if external is None:
        state.fall_back("it jits a function")
    source = Attribute(Attribute(Attribute(external.source, "_thunder_compiler"), "data"), "fn")
    return state.shadows.read_slot(external, "__wrapped__", target, f"{external.path}.__wrapped__", source)


def _call_object(state: TracingState, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kind = type(function)
    if kind is ContextMethod:
        return function(*args)
    if args and has_type(args[0], libraries.values()) and kind.__module__ == "builtins":  # a native method
        return function(*args, **kwargs)
    if kind in _C_METHODS:
        return _call_c_method(state, function, args, kwargs)
    if kind.__module__ in ("numpy", "builtins") and callbacks.is_numpy_function(function):
        return callbacks.call_numpy(state, function, args, kwargs)
    if issubclass(kind, types.BuiltinFunctionType):
        if function.__name__ == "__new__":
            return _new(state, function.__self__, args, kwargs)
        if table.is_pure(function):
            return table.call_pure(function, state, *args, **kwargs)
        return state.cursor.fall_back_on_call(function)
    if issubclass(kind, type) and issubclass(function, libraries.values()):
        return state.externals.pin(table.call_pure(function, state, *args, **kwargs)).value
    method = attributes.special_method(state, function, "__call__")
    if method is ABSENT:
        raise TypeError(f"{type_of(function).__name__!r} object is not callable")
    return call(state, method, args, kwargs)


def _call_c_method(state: TracingState, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    owner = method.__objclass__
    name = method.__name__
    if name == "__call__" and issubclass(owner, type):
        return _instantiate(state, *args, **kwargs)
    if name == "__call__" and (owner in _C_METHODS or owner in (types.FunctionType, types.BuiltinFunctionType)):
        return call(state, args[0], args[1:], kwargs)
    if name in table.PROTOCOL_METHODS:
        return table.PROTOCOL_METHODS[name](state, *args, **kwargs)
    if name == "__hash__" and owner is object:
        return call(state, id, args, {})
    if name == "__hash__" and owner is not int:
        state.cursor.keep_off_disk("it computes a hash, which differs between processes")
    if owner in containers.OWNERS:
        return containers.call_method(state, method, args, kwargs)
    if issubclass(owner, BaseException):
        if name in ("__str__", "__repr__"):
            return text.describe_exception(state, method, *args)
        return _call_on_own_object(state, method, args, kwargs)
    if owner in (property, staticmethod, classmethod) and name == "__init__":
        return _call_on_own_object(state, method, args, kwargs)
    if hasattr(owner, "__next__") and owner.__module__ in ("builtins", "itertools", "collections", "_collections"):
        return args[0] if name == "__iter__" else _call_on_own_object(state, method, args, kwargs)
    if callbacks.is_numpy_function(method):
        return callbacks.call_numpy(state, method, args, kwargs)
    if owner in table.PURE_TYPES and name != "__subclasses__":
        if name == "__getitem__" and owner in (str, bytes, range):
            args = args[0], operators.as_index(state, args[1])
        if name in table.COMPARISONS and not issubclass(type_of(args[1]), table.PURE_TYPES):
            return NotImplemented
        return table.call_pure(method, state, *args, **kwargs)
    return state.cursor.fall_back_on_call(args[0] if name == "__call__" else method)


def _call_on_own_object(state: TracingState, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a method that changes its object and only stores its other arguments. The object must be new."""
    external = state.externals.find(args[0])
    if external is not None:
        state.fall_back(f"it calls {method.__name__} on {external.path}, which is from outside")
    return method(*args, **kwargs)


def _instantiate(state: TracingState, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """`type.__call__`."""
    if issubclass(cls, type):
        return state.fall_back("it makes a class")
    if is_flattenable(cls):
        return tensors.call_subclass(state, cls, args, kwargs)
    if state.classes.attribute(cls, "__del__") is not ABSENT:
        state.fall_back(f"it makes a {cls.__name__}, whose __del__ would run at the wrong time")
    instance = call(
        state, attributes.bind(state, state.classes.attribute(cls, "__new__"), ABSENT, cls), (cls, *args), kwargs
    )
    if issubclass(type_of(instance), cls):
        initializer = state.classes.attribute(type_of(instance), "__init__")
        if initializer is not object.__init__:
            call(state, attributes.bind(state, initializer, instance, cls), args, kwargs)
        elif (args or kwargs) and state.classes.attribute(cls, "__new__") is object.__new__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
    return instance


_STARTING_EMPTY = (object, dict, list, set, collections.deque, types.SimpleNamespace, property)
_HOLDING_ARGUMENTS = (functools.partial, staticmethod, classmethod, types.MethodType, slice, super, BaseException)


def _new(state: TracingState, base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The `__new__` of the built-in type `base`."""
    cls, *rest = args
    if base in _STARTING_EMPTY:
        return base.__new__(cls)
    if base is frozenset:
        return base.__new__(cls, *[operators.as_keys(state, each) for each in rest])
    if issubclass(base, tuple):
        return base.__new__(cls, *[operators.as_list(state, each) for each in rest])
    if base is functools.partial and has_type(rest[0], functools.partial):
        rest[:1] = polyfills.call_partial, rest[0]  # or else C would read the inner one's arguments
    if issubclass(base, _HOLDING_ARGUMENTS):
        return base.__new__(cls, *rest, **kwargs)
    if base is types.MappingProxyType and type(rest[0]) in MAPPINGS:
        return base(state.shadows.contents(*rest))
    if base is weakref.ref and len(rest) == 1:
        if state.externals.find(rest[0]) is None:
            return base.__new__(cls, *rest)
        return state.externals.guarded_call(cls, (rest[0],), {})
    if base in table.PURE_TYPES and not issubclass(base, (type, torch.Tensor)):
        return table.call_pure(base.__new__, state, cls, *rest, **kwargs)
    return state.fall_back(f"it makes a {name_of(cls)}, which cannot be replayed")
