"""PyTorch's type promotion."""

from __future__ import annotations

import functools
from typing import Any

import torch

from thunder_core import TensorProxy
from thunder_core.ir.proxies import pytype

__all__ = ["accumulation_dtype", "can_skip_cast", "is_inexact", "result_type", "to_dtype", "to_float"]

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


def is_inexact(dtype: torch.dtype) -> bool:
    """Whether a dtype is floating point or complex."""
    return dtype.is_floating_point or dtype.is_complex


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which eager computes on values of this one."""
    return _WIDER.get(dtype, dtype)


def to_float(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which an operator such as `sin` computes: the default one for integers and booleans."""
    return dtype if is_inexact(dtype) else torch.get_default_dtype()


def to_dtype(value: Any) -> torch.dtype:
    """The dtype of a tensor or a number, or the one that a Python type stands for."""
    if isinstance(value, torch.dtype):
        return value
    if isinstance(value, (TensorProxy, torch.Tensor)):
        return value.dtype
    kind = value if isinstance(value, type) else pytype(value)
    if issubclass(kind, int):
        return torch.bool if kind is bool else torch.int64
    if issubclass(kind, float):
        return torch.get_default_dtype()
    if issubclass(kind, complex):
        return torch.get_default_dtype().to_complex()
    raise TypeError(f"{value!r} has no dtype")


def _category(dtype: torch.dtype) -> int:
    """The rank of a dtype's kind in promotion: bool, integer, floating point, complex."""
    if dtype.is_complex:
        return 3
    if dtype.is_floating_point:
        return 2
    return 0 if dtype is torch.bool else 1


def result_type(*operands: Any) -> torch.dtype:
    """The dtype that PyTorch promotes these operands to.

    Numbers yield to 0-d tensors, and those to other tensors, unless they are of a higher category.
    """
    ranks: tuple[list[torch.dtype], ...] = [], [], []
    for operand in operands:
        rank = (0 if operand.ndim else 1) if isinstance(operand, TensorProxy) else 2
        ranks[rank].append(to_dtype(operand))
    *stronger, result = (functools.reduce(torch.promote_types, dtypes) for dtypes in ranks if dtypes)
    for strong in reversed(stronger):
        if _category(result) <= _category(strong):
            result = strong
        elif strong.is_floating_point:
            result = torch.complex64 if strong is torch.bfloat16 else strong.to_complex()
    return result


def holds_every_value(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether a cast from `narrow` to `wide` is exact."""
    if narrow is torch.bool or wide == narrow:
        return True
    if wide is torch.bool or wide.itemsize <= narrow.itemsize or _category(wide) != _category(narrow):
        return False
    return narrow.itemsize > 1 if narrow.is_floating_point else wide.is_signed or not narrow.is_signed


def can_skip_cast(source: torch.dtype, middle: torch.dtype, result: torch.dtype, lossy: bool) -> bool:
    """Whether a value cast to `middle` and then to `result` may be cast straight there."""
    if holds_every_value(middle, source):
        return True
    floats = all(dtype.is_floating_point for dtype in (source, middle, result))
    return lossy and floats and middle.itemsize < min(source.itemsize, result.itemsize)
