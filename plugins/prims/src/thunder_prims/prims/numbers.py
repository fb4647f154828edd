"""Primitives that read a Python number from a tensor. `example` is what they read while the program was traced."""

from __future__ import annotations

from typing import Any

from thunder_core import IntegerProxy, NumberProxy, Tag, TensorProxy
from thunder_core.proxies import number_proxy
from thunder_prims.prims.definition import primitive


@primitive(Tag.NOT_DIFFERENTIABLE)
def item(a: TensorProxy, example: Any) -> NumberProxy:
    """For a float, complex or boolean tensor."""
    return number_proxy(example)


# A variable of symbolic sizes may appear in any later shape, where dataflow does not see it: hence the barriers.
@primitive(Tag.NOT_DIFFERENTIABLE, Tag.BARRIER)
def integer_item(a: TensorProxy, example: int) -> IntegerProxy:
    return IntegerProxy(value=example)


@primitive(Tag.NOT_DIFFERENTIABLE, Tag.BARRIER)
def size_of(a: TensorProxy, dim: int, example: int) -> IntegerProxy:
    return IntegerProxy(value=example, minimum=0)
