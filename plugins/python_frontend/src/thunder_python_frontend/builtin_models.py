"""Models of the builtins, and of the methods that every object inherits."""

from __future__ import annotations

import _abc
import abc
import functools
import math
import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_core import Size
from thunder_core.ir.sizes import size_max, size_min
from thunder_core.ir.statements import compute_number
from thunder_python_frontend import attributes, operators, polyfills, tensors, text
from thunder_python_frontend.values import (
    ABSENT,
    RUN_TIME_NUMBERS,
    Identity,
    has_type,
    is_array,
    is_atom,
    is_constant,
    type_of,
)

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing


def _getattr(tracing: Tracing, owner: Any, name: Any, default: Any = ABSENT) -> Any:
    if default is ABSENT:
        return attributes.get_attribute(tracing, owner, _name(tracing, name))
    return attributes.optional_attribute(tracing, owner, _name(tracing, name), default)


def _name(tracing: Tracing, name: Any) -> str:
    if not issubclass(type_of(name), str):
        raise TypeError(f"attribute name must be string, not {type_of(name).__name__!r}")
    return str.__str__(tracing.concrete(name))


def _check_class(tracing: Tracing, subject: Any, classes: Any, check: str) -> bool:
    if type(classes) is types.UnionType:
        classes = classes.__args__
    if has_type(classes, tuple):
        return any(_check_class(tracing, subject, cls, check) for cls in classes)
    if check == "__instancecheck__" and type_of(subject) is classes:
        return True
    checker = tracing.special_method(classes, check)
    if checker is ABSENT:
        raise TypeError("arg 2 must be a type, a tuple of types, or a union")
    if type(classes).__name__ == "tensortype":  # torch.FloatTensor and its kin
        return has_type(subject, torch.Tensor) and isinstance(tensors.use(tracing, subject), classes)
    return tracing.truth(tracing.call(checker, (subject,), {}))


def _is_subclass(tracing: Tracing, cls: type, subclass: Any) -> bool:
    if not has_type(subclass, type):
        raise TypeError("issubclass() arg 1 must be a class")
    return any(base is cls for base in attributes.mro(tracing, subclass))


def _claimed_classes(tracing: Tracing, instance: Any) -> list[type]:
    cls = type_of(instance)
    if tracing.class_attribute(cls, "__class__") is vars(object)["__class__"]:
        return [cls]
    return [cls, tracing.get_attribute(instance, "__class__")]


def _is_instance(tracing: Tracing, cls: type, instance: Any) -> bool:
    return any(_is_subclass(tracing, cls, claimed) for claimed in _claimed_classes(tracing, instance))


def _is_virtual_subclass(tracing: Tracing, cls: type, subclass: type) -> bool:
    """An abstract base class caches its answers until the next registration, which changes the token."""
    tracing.outside.ambient(abc.get_cache_token, (), {})
    return _abc._abc_subclasscheck(cls, subclass)


def _is_virtual_instance(tracing: Tracing, cls: type, instance: Any) -> bool:
    return any(_is_virtual_subclass(tracing, cls, claimed) for claimed in _claimed_classes(tracing, instance))


def _type(tracing: Tracing, value: Any, *rest: Any) -> type:
    return tracing.refuse("it makes a class") if rest else type_of(value)


def _id(tracing: Tracing, value: Any) -> Identity:
    address = Identity(id(value))
    address.owner = value
    return address


def _hash(tracing: Tracing, value: Any) -> Any:
    return operators.call_special(tracing, value, "__hash__", "is not hashable")


def _vars(tracing: Tracing, owner: Any) -> Any:
    namespace = attributes.optional_attribute(tracing, owner, "__dict__")
    if namespace is ABSENT:
        raise TypeError("vars() argument must have __dict__ attribute")
    return namespace


def _iter(tracing: Tracing, source: Any, *sentinel: Any) -> Any:
    if sentinel:
        return tracing.call(polyfills.iterate_until, (source, *sentinel), {})
    return operators.get_iterator(tracing, source)


def _next(tracing: Tracing, iterator: Any, *default: Any) -> Any:
    try:
        return operators.call_special(tracing, iterator, "__next__", "is not an iterator")
    except StopIteration:
        if default:
            return default[0]
        raise


def _reversed(tracing: Tracing, sequence: Any) -> Any:
    if tracing.class_attribute(type_of(sequence), "__reversed__") is not ABSENT:
        return operators.call_special(tracing, sequence, "__reversed__", "is not reversible")
    return reversed(sequence) if type(sequence) is tuple else tracing.call(polyfills.iterate_backwards, (sequence,), {})


def _tuple(tracing: Tracing, iterable: Any = ()) -> tuple[Any, ...]:
    return tuple(tracing.iterate(iterable))


def _range(tracing: Tracing, *bounds: Any) -> range:
    return range(*map(tracing.as_index, bounds))


def _str(tracing: Tracing, value: Any = "", *encoding: Any, **options: Any) -> Any:
    if encoding or options:
        return str(*tracing.plain((value, *encoding)), **tracing.plain(options))
    return text.convert(tracing, value, "s")


def _to_number(kind: Any, tracing: Tracing, /, value: Any = 0, *base: Any, **options: Any) -> Any:
    if has_type(value, RUN_TIME_NUMBERS):
        return value if type_of(value) is kind else compute_number(kind.__name__, value)
    if not base and not options and not is_atom(value):
        for name in (f"__{kind.__name__}__", "__index__"):
            if (method := tracing.special_method(value, name)) is not ABSENT:
                return _to_number(kind, tracing, tracing.call(method, (), {}))
    return kind(*tracing.plain((value, *base)), **tracing.plain(options))


def _index(tracing: Tracing, value: Any) -> Any:
    return value if type(value) is Size else operators.call_special(tracing, value, "__index__", "is not an integer")


def _sum(tracing: Tracing, iterable: Any, /, start: Any = 0) -> Any:
    items = tracing.as_list(iterable)
    if is_constant((start, *items)):
        return sum(items, start)  # which is more exact than repeated addition, from Python 3.12
    return functools.reduce(lambda total, item: tracing.binary(total, item, "add"), items, start)


def _extreme(name: str, tracing: Tracing, /, *args: Any, **options: Any) -> Any:
    items = tracing.as_list(args[0]) if len(args) == 1 else list(args)
    kinds = {type_of(item) for item in items}
    if not options and any(has_type(item, RUN_TIME_NUMBERS) for item in items):  # comparing would need a guard
        if kinds == {int}:
            return functools.reduce(size_min if name == "min" else size_max, items)
        if kinds == {float}:
            return compute_number(name, *items) if len(items) > 1 else items[0]
    return tracing.call(polyfills.extreme, (operator.lt if name == "min" else operator.gt, items), options)


def _sorted_indices(tracing: Tracing, scores: list[Any], reverse: bool) -> list[int]:
    def order(first: int, second: int) -> int:
        return -tracing.truth(tracing.compare(scores[first], scores[second], "lt"))

    if is_constant(tuple(scores)):
        return polyfills.sorted_indices(scores, reverse)
    return sorted(range(len(scores)), key=functools.cmp_to_key(order), reverse=reverse)


def _round(tracing: Tracing, number: Any, ndigits: Any = None) -> Any:
    digits = () if ndigits is None else (tracing.as_index(ndigits),)
    if has_type(number, RUN_TIME_NUMBERS):
        return compute_number("round", number, *digits)
    return operators.call_special(tracing, number, "__round__", "cannot be rounded", *digits)


def _divmod(tracing: Tracing, left: Any, right: Any) -> Any:
    return tracing.binary(left, right, "floordiv"), tracing.binary(left, right, "mod")


def _pow(tracing: Tracing, base: Any, exp: Any, mod: Any = None) -> Any:
    return tracing.binary(base, exp, "pow") if mod is None else pow(*tracing.plain((base, exp, mod)))


def _math(name: str, tracing: Tracing, /, *args: Any) -> Any:
    """A function of one or two real numbers, which stays symbolic if they are."""
    args = tuple(_to_number(float, tracing, arg) if has_type(arg, torch.Tensor) else arg for arg in args)
    if not any(has_type(arg, RUN_TIME_NUMBERS) for arg in args):
        return getattr(math, name)(*tracing.plain(args))
    if name == "pow":
        args = (_to_number(float, tracing, args[0]), *args[1:])
    if name in ("floor", "ceil", "trunc") and type(args[0]) is Size:
        return args[0]
    return tracing.resolved(compute_number(name, *args))


_SYMBOLIC_MATH = (
    "sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "pow", "sin", "cos", "tan", "tanh", "atan", "atan2", "erf",
    "fabs", "floor", "ceil", "trunc", "isnan", "isinf", "isfinite", "copysign", "hypot",
)  # fmt: skip


def _format_object(tracing: Tracing, instance: Any, spec: Any) -> Any:
    if tracing.concrete(spec):
        raise TypeError(f"unsupported format string passed to {type(instance).__name__}.__format__")
    return text.convert(tracing, instance, "s")


def _methods_equal(tracing: Tracing, left: Any, right: Any) -> Any:
    if type(right) is not types.MethodType:
        return NotImplemented
    return tracing.is_same(left.__func__, right.__func__) and tracing.is_same(left.__self__, right.__self__)


def _callable(tracing: Tracing, value: Any) -> bool:
    return not is_array(value) and tracing.class_attribute(type_of(value), "__call__") is not ABSENT


def models() -> dict[Any, Callable[..., Any]]:
    return {
        getattr: _getattr,
        hasattr: lambda tracing, owner, name: tracing.optional_attribute(owner, _name(tracing, name)) is not ABSENT,
        setattr: lambda tracing, owner, name, value: tracing.store_attribute(value, owner, _name(tracing, name)),
        delattr: lambda tracing, owner, name: tracing.delete_attribute(owner, _name(tracing, name)),
        isinstance: functools.partial(_check_class, check="__instancecheck__"),
        issubclass: functools.partial(_check_class, check="__subclasscheck__"),
        vars(type)["__instancecheck__"]: _is_instance,
        vars(type)["__subclasscheck__"]: _is_subclass,
        abc.ABCMeta.__instancecheck__: _is_virtual_instance,
        abc.ABCMeta.__subclasscheck__: _is_virtual_subclass,
        type: _type,
        super: lambda tracing, *args: super(*args),
        id: _id,
        hash: _hash,
        vars: _vars,
        callable: _callable,
        len: operators.length,
        iter: _iter,
        next: _next,
        reversed: _reversed,
        tuple: _tuple,
        list: lambda tracing, iterable=(): tracing.as_list(iterable),
        range: _range,
        slice: lambda tracing, *bounds: slice(*bounds),
        bool: lambda tracing, value=False: tracing.truth(value),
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
        object.__init__: lambda tracing, instance: None,
        object.__eq__: lambda tracing, left, right: tracing.is_same(left, right) or NotImplemented,
        **{getattr(object, f"__{name}__"): lambda *_: NotImplemented for name in ("lt", "le", "gt", "ge")},
        object.__str__: functools.partial(text.convert, conversion="r"),
        object.__repr__: text.represent_object,
        object.__format__: _format_object,
        types.MethodType.__eq__: _methods_equal,
        types.MethodType.__ne__: lambda tracing, *args: tracing.call(polyfills.not_equal, args, {}),
    }
