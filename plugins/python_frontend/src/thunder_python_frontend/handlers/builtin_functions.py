"""Handlers for the builtins, and for the methods that every object inherits."""

from __future__ import annotations

import _abc
import abc
import functools
import math
import operator
import types
from typing import Any

import torch

from thunder_core import Size
from thunder_core.ir.sizes import size_max, size_min
from thunder_core.ir.statements import compute_number
from thunder_python_frontend import polyfills
from thunder_python_frontend.handlers import Handlers
from thunder_python_frontend.semantics import attributes, operators, tensors, text
from thunder_python_frontend.semantics.plain_values import concrete, plain
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import (
    ABSENT,
    RUN_TIME_NUMBERS,
    Address,
    has_type,
    is_array,
    is_atom,
    is_constant,
    type_of,
)


def _getattr(state: TracingState, owner: object, name: object, default: object = ABSENT) -> Any:
    if default is ABSENT:
        return attributes.get_attribute(state, owner, _name(state, name))
    return attributes.optional_attribute(state, owner, _name(state, name), default)


def _name(state: TracingState, name: object) -> str:
    if not issubclass(type_of(name), str):
        raise TypeError(f"attribute name must be string, not {type_of(name).__name__!r}")
    return str.__str__(concrete(state, name))


def _check_class(state: TracingState, subject: Any, classes: Any, check: str) -> bool:
    if type(classes) is types.UnionType:
        classes = classes.__args__
    if has_type(classes, tuple):
        return any(_check_class(state, subject, cls, check) for cls in classes)
    if check == "__instancecheck__" and type_of(state.arrays.real(subject)) is classes:
        return True
    checker = attributes.special_method(state, classes, check)
    if checker is ABSENT:
        raise TypeError("arg 2 must be a type, a tuple of types, or a union")
    if type(classes).__name__ == "tensortype":  # torch.FloatTensor and its kin
        return has_type(subject, torch.Tensor) and isinstance(tensors.use(state, subject), classes)
    return operators.truth(state, state.call(checker, (subject,), {}))


def _is_subclass(state: TracingState, cls: type, subclass: Any) -> bool:
    if not has_type(subclass, type):
        raise TypeError("issubclass() arg 1 must be a class")
    return any(base is cls for base in state.classes.mro(subclass))


def _claimed_classes(state: TracingState, instance: object) -> list[type]:
    cls = type_of(state.arrays.real(instance))
    if state.classes.attribute(cls, "__class__") is vars(object)["__class__"]:
        return [cls]
    return [cls, attributes.get_attribute(state, instance, "__class__")]


def _is_instance(state: TracingState, cls: type, instance: object) -> bool:
    return any(_is_subclass(state, cls, claimed) for claimed in _claimed_classes(state, instance))


def _is_virtual_subclass(state: TracingState, cls: type, subclass: type) -> bool:
    """Ask an abstract base class. Its answers hold until the next registration, which changes the token."""
    return state.externals.guarded_call(_abc._abc_subclasscheck, (cls, subclass), {})


def _is_virtual_instance(state: TracingState, cls: type, instance: object) -> bool:
    return any(_is_virtual_subclass(state, cls, claimed) for claimed in _claimed_classes(state, instance))


def _type(state: TracingState, value: object, *rest: Any) -> type:
    return state.fall_back("it makes a class") if rest else type_of(state.arrays.real(value))


def _id(state: TracingState, value: object) -> Address:
    address = Address(id(value))
    address.owner = value
    return address


def _hash(state: TracingState, value: object) -> Any:
    return operators.call_special(state, value, "__hash__", "is not hashable")


def _vars(state: TracingState, owner: object) -> Any:
    namespace = attributes.optional_attribute(state, owner, "__dict__")
    if namespace is ABSENT:
        raise TypeError("vars() argument must have __dict__ attribute")
    return namespace


def _iter(state: TracingState, source: Any, *sentinel: Any) -> Any:
    if sentinel:
        return state.call(polyfills.iterate_until, (source, *sentinel), {})
    return operators.get_iterator(state, source)


def _next(state: TracingState, iterator: Any, *default: Any) -> Any:
    try:
        return operators.call_special(state, iterator, "__next__", "is not an iterator")
    except StopIteration:
        if default:
            return default[0]
        raise


def _reversed(state: TracingState, sequence: Any) -> Any:
    if state.classes.attribute(type_of(sequence), "__reversed__") is not ABSENT:
        return operators.call_special(state, sequence, "__reversed__", "is not reversible")
    return reversed(sequence) if type(sequence) is tuple else state.call(polyfills.iterate_backwards, (sequence,), {})


def _tuple(state: TracingState, iterable: object = ()) -> tuple[Any, ...]:
    return tuple(operators.iterate(state, iterable))


def _range(state: TracingState, *bounds: Any) -> range:
    return range(*[operators.as_index(state, each) for each in bounds])


def _str(state: TracingState, value: object = "", *encoding: Any, **options: Any) -> Any:
    if encoding or options:
        return str(*plain(state, (value, *encoding)), **plain(state, options))
    return text.convert(state, value, "s")


def _to_number(kind: type, state: TracingState, /, value: object = 0, *base: Any, **options: Any) -> Any:
    if has_type(value, RUN_TIME_NUMBERS):
        return value if type_of(value) is kind else compute_number(kind.__name__, value)
    if not base and not options and not is_atom(value):
        for name in (f"__{kind.__name__}__", "__index__"):
            if (method := attributes.special_method(state, value, name)) is not ABSENT:
                return _to_number(kind, state, state.call(method, (), {}))
    return kind(*plain(state, (value, *base)), **plain(state, options))


def _index(state: TracingState, value: object) -> Any:
    return value if type(value) is Size else operators.call_special(state, value, "__index__", "is not an integer")


def _sum(state: TracingState, iterable: object, /, start: Any = 0) -> Any:
    items = operators.as_list(state, iterable)
    if is_constant((start, *items)):
        return sum(items, start)  # which is more exact than repeated addition, from Python 3.12
    return functools.reduce(lambda total, item: operators.binary(state, total, item, "add"), items, start)


def _extreme(name: str, state: TracingState, /, *args: Any, **options: Any) -> Any:
    items = operators.as_list(state, args[0]) if len(args) == 1 else list(args)
    kinds = {type_of(item) for item in items}
    if not options and any(has_type(item, RUN_TIME_NUMBERS) for item in items):  # comparing would need a guard
        if kinds == {int}:
            return functools.reduce(size_min if name == "min" else size_max, items)
        if kinds == {float}:
            return compute_number(name, *items) if len(items) > 1 else items[0]
    return state.call(polyfills.extreme, (operator.lt if name == "min" else operator.gt, items), options)


def _sorted_indices(state: TracingState, scores: list[Any], reverse: bool) -> list[int]:
    def order(first: int, second: int) -> int:
        return -1 if operators.truth(state, operators.compare(state, scores[first], scores[second], "lt")) else 0

    if is_constant(tuple(scores)):
        return polyfills.sorted_indices(scores, reverse)
    return sorted(range(len(scores)), key=functools.cmp_to_key(order), reverse=reverse)


def _round(state: TracingState, number: object, ndigits: Any = None) -> Any:
    digits = () if ndigits is None else (operators.as_index(state, ndigits),)
    if has_type(number, RUN_TIME_NUMBERS):
        return compute_number("round", number, *digits)
    return operators.call_special(state, number, "__round__", "cannot be rounded", *digits)


def _divmod(state: TracingState, left: object, right: object) -> Any:
    return operators.binary(state, left, right, "floordiv"), operators.binary(state, left, right, "mod")


def _pow(state: TracingState, base: Any, exp: Any, mod: Any = None) -> Any:
    return operators.binary(state, base, exp, "pow") if mod is None else pow(*plain(state, (base, exp, mod)))


def _math(name: str, state: TracingState, /, *args: Any) -> Any:
    """A function of one or two real numbers, which stays symbolic if they are."""
    args = tuple(_to_number(float, state, arg) if has_type(arg, torch.Tensor) else arg for arg in args)
    if not any(has_type(arg, RUN_TIME_NUMBERS) for arg in args):
        return getattr(math, name)(*plain(state, args))
    if name == "pow":
        args = (_to_number(float, state, args[0]), *args[1:])
    if name in ("floor", "ceil", "trunc") and type(args[0]) is Size:
        return args[0]
    return tensors.resolved(compute_number(name, *args))


_SYMBOLIC_MATH = (
    "sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "pow", "sin", "cos", "tan", "tanh", "atan", "atan2", "erf",
    "fabs", "floor", "ceil", "trunc", "isnan", "isinf", "isfinite", "copysign", "hypot",
)  # fmt: skip


def _format_object(state: TracingState, instance: object, spec: Any) -> Any:
    if concrete(state, spec):
        raise TypeError(f"unsupported format string passed to {type(instance).__name__}.__format__")
    return text.convert(state, instance, "s")


def _methods_equal(state: TracingState, left: Any, right: Any) -> Any:
    if type(right) is not types.MethodType:
        return NotImplemented
    return operators.is_same(state, left.__func__, right.__func__) and operators.is_same(
        state, left.__self__, right.__self__
    )


def _callable(state: TracingState, value: object) -> bool:
    return not is_array(value) and state.classes.attribute(type_of(value), "__call__") is not ABSENT


def handlers() -> Handlers:
    """Give the handlers of this module."""
    return {
        getattr: _getattr,
        hasattr: lambda state, owner, name: (
            attributes.optional_attribute(state, owner, _name(state, name)) is not ABSENT
        ),
        setattr: lambda state, owner, name, value: attributes.store_attribute(state, value, owner, _name(state, name)),
        delattr: lambda state, owner, name: attributes.delete_attribute(state, owner, _name(state, name)),
        isinstance: functools.partial(_check_class, check="__instancecheck__"),
        issubclass: functools.partial(_check_class, check="__subclasscheck__"),
        vars(type)["__instancecheck__"]: _is_instance,
        vars(type)["__subclasscheck__"]: _is_subclass,
        abc.ABCMeta.__instancecheck__: _is_virtual_instance,
        abc.ABCMeta.__subclasscheck__: _is_virtual_subclass,
        type: _type,
        super: lambda state, *args: super(*args),
        id: _id,
        hash: _hash,
        vars: _vars,
        callable: _callable,
        len: operators.length,
        iter: _iter,
        next: _next,
        reversed: _reversed,
        tuple: _tuple,
        list: lambda state, iterable=(): operators.as_list(state, iterable),
        range: _range,
        slice: lambda state, *bounds: slice(*bounds),
        bool: lambda state, value=False: operators.truth(state, value),
        int: functools.partial(_to_number, int),
        float: functools.partial(_to_number, float),
        operator.index: _index,
        str: _str,
        repr: functools.partial(text.convert, conversion="r"),
        ascii: functools.partial(text.convert, conversion="a"),
        format: text.format_value,
        sum: _sum,
        min: functools.partial(_extreme, "min"),
        max: functools.partial(_extreme, "max"),
        polyfills.sorted_indices: _sorted_indices,
        round: _round,
        divmod: _divmod,
        pow: _pow,
        **{getattr(math, name): functools.partial(_math, name) for name in _SYMBOLIC_MATH},
        object.__init__: lambda state, instance: None,
        object.__eq__: lambda state, left, right: operators.is_same(state, left, right) or NotImplemented,
        **{getattr(object, f"__{name}__"): lambda *_: NotImplemented for name in ("lt", "le", "gt", "ge")},
        object.__str__: functools.partial(text.convert, conversion="r"),
        object.__repr__: text.represent_object,
        object.__format__: _format_object,
        types.MethodType.__eq__: _methods_equal,
        types.MethodType.__ne__: lambda state, *args: state.call(polyfills.not_equal, args, {}),
    }
