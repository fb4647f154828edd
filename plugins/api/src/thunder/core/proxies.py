"""The variables of a trace."""

from thunder_core import AnyProxy, FloatProxy, IntegerProxy, NumberProxy, Proxy, TensorProxy
from thunder_core.ir.proxies import ComplexProxy, DictProxy, ListProxy, StringProxy, TupleProxy, pytype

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
