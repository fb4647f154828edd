"""Primitives that read a Python number from a tensor. `example` is what they read while the program was traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from thunder_core import AnyProxy, IntegerProxy, NumberProxy, Tag, TensorProxy
from thunder_core.ir.proxies import number_proxy
from thunder_prims.prims.definition import primitive


@primitive(Tag.NOT_DIFFERENTIABLE)
def item(a: TensorProxy, example: Any) -> NumberProxy:
    """The value of a float, complex or boolean tensor with one element."""
    return number_proxy(example)


# A variable of symbolic sizes may appear in any later shape, where dataflow does not see it: hence the barriers.
@primitive(Tag.NOT_DIFFERENTIABLE, Tag.BARRIER)
def integer_item(a: TensorProxy, example: int) -> IntegerProxy:
    """The value of an integer tensor with one element, as a variable of symbolic sizes."""
    return IntegerProxy(value=example)


@primitive(Tag.NOT_DIFFERENTIABLE, Tag.BARRIER)
def size_of(a: TensorProxy, dim: int, example: int) -> IntegerProxy:
    """The size that an axis has at run time, as a variable of symbolic sizes."""
    return IntegerProxy(value=example, minimum=0)


@primitive(Tag.NOT_DIFFERENTIABLE)
def shape_of(a: TensorProxy) -> AnyProxy:
    """The shape that a tensor really has, for a check against its proxy's."""
    return AnyProxy(a.shape)


@primitive(Tag.NOT_DIFFERENTIABLE)
def overlaps(written: Sequence[TensorProxy], others: Sequence[TensorProxy]) -> NumberProxy:
    """Whether the memory of a `written` tensor meets that of another one, or of one of the `others`."""
    return number_proxy(False)


@primitive(Tag.NOT_DIFFERENTIABLE)
def has_hooked_view(tensors: Sequence[TensorProxy]) -> NumberProxy:
    """Whether one of them is a view whose gradient a hook or `retain_grad` sees."""
    return number_proxy(False)


@primitive(Tag.NOT_DIFFERENTIABLE)
def offset_of(a: TensorProxy) -> AnyProxy:
    """A tensor's `storage_offset()`, for a check."""
    return AnyProxy()
