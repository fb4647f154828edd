"""The variables of a trace."""

from thunder_core import AnyProxy, FloatProxy, IntegerProxy, NumberProxy, Proxy, TensorProxy
from thunder_core.ir.proxies import ComplexProxy, pytype

__all__ = [
    "AnyProxy",
    "ComplexProxy",
    "DictProxy",
    "FloatProxy",
    "IntegerProxy",
    "ListProxy",
    "NumberProxy",
    "Proxy",
    "StringProxy",
    "TensorProxy",
    "TupleProxy",
    "pytype",
]


class StringProxy(AnyProxy):
    """A `str` that a trace only passes on."""

    __slots__ = ()
    python_type = str


class TupleProxy(AnyProxy):
    """A `tuple` that a trace only passes on."""

    __slots__ = ()
    python_type = tuple


class ListProxy(AnyProxy):
    """A `list` that a trace only passes on."""

    __slots__ = ()
    python_type = list


class DictProxy(AnyProxy):
    """A `dict` that a trace only passes on."""

    __slots__ = ()
    python_type = dict
