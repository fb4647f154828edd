"""The variables of a trace."""

from thunder_core.proxies import (
    AnyProxy,
    ComplexProxy,
    DictProxy,
    FloatProxy,
    IntegerProxy,
    ListProxy,
    NumberProxy,
    Proxy,
    StringProxy,
    TensorProxy,
    TupleProxy,
    pytype,
)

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
