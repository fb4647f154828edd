"""Reductions. Integers average in float64, and `axis=()` reduces nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunder_core import Symbol, TensorProxy
from thunder_numpy_ops.definition import numpy_symbol
from thunder_numpy_ops.promotion import to_torch
from thunder_prims import clang, prims
from thunder_prims.dtypes import is_inexact


def _over(reduce: Callable[..., Any], a: TensorProxy, axis: Any, keepdims: bool) -> Any:
    if axis == ():
        return reduce(clang.unsqueeze(a, -1), -1, False)
    return reduce(a, axis, keepdims)


def _total(reduce: Callable[..., TensorProxy], a: TensorProxy, axis: Any, dtype: Any, keepdims: bool) -> TensorProxy:
    if dtype is not None:
        return _over(lambda *args: reduce(*args, to_torch(dtype)), a, axis, keepdims)
    total = _over(reduce, a, axis, keepdims)
    return clang.convert(total, torch.uint64) if a.dtype is torch.uint8 else total


def _inexact(a: TensorProxy, dtype: Any) -> TensorProxy:
    if dtype is not None:
        return clang.convert(a, to_torch(dtype))
    return a if is_inexact(a.dtype) else clang.convert(a, torch.float64)


@numpy_symbol(method=True)
def sum(a: TensorProxy, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> TensorProxy:
    return _total(clang.sum, a, axis, dtype, keepdims)


@numpy_symbol(method=True)
def prod(a: TensorProxy, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> TensorProxy:
    return _total(clang.prod, a, axis, dtype, keepdims)


@numpy_symbol(method=True)
def mean(a: TensorProxy, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> TensorProxy:
    return _over(clang.mean, _inexact(a, dtype), axis, keepdims)


@numpy_symbol(method=True)
def var(a: TensorProxy, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> TensorProxy:
    a = _inexact(a, dtype)
    variance = _over(lambda x, dims, keep: clang.var_mean(x, dims, keep, ddof)[0], a, axis, keepdims)
    return variance if a.dtype.is_complex else clang.convert(variance, a.dtype)


@numpy_symbol(method=True)
def std(a: TensorProxy, *args: Any, **kwargs: Any) -> TensorProxy:
    return clang.sqrt(var(a, *args, **kwargs))


@numpy_symbol("amax", method=True)
def max(a: TensorProxy, axis: Any = None, *, keepdims: bool = False) -> TensorProxy:
    return _over(clang.amax, a, axis, keepdims)


@numpy_symbol("amin", method=True)
def min(a: TensorProxy, axis: Any = None, *, keepdims: bool = False) -> TensorProxy:
    return _over(clang.amin, a, axis, keepdims)


@numpy_symbol()
def ptp(a: TensorProxy, axis: Any = None, *, keepdims: bool = False) -> TensorProxy:
    return max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims)


@numpy_symbol()
def count_nonzero(a: TensorProxy, axis: Any = None, *, keepdims: bool = False) -> TensorProxy:
    return _over(clang.sum, a != 0, axis, keepdims)


@numpy_symbol(method=True)
def any(a: TensorProxy, axis: Any = None, *, keepdims: bool = False) -> TensorProxy:
    return count_nonzero(a, axis, keepdims=keepdims) > 0


@numpy_symbol(method=True)
def all(a: TensorProxy, axis: Any = None, *, keepdims: bool = False) -> TensorProxy:
    return count_nonzero(a == 0, axis, keepdims=keepdims) == 0


def _along(a: TensorProxy, axis: int | None) -> tuple[TensorProxy, int]:
    a = clang.convert(a, torch.int64) if a.dtype is torch.bool else a
    return (clang.reshape(a, (a.numel(),)), 0) if axis is None else (a, clang.canonical_dim(axis, a.ndim))


def _position(prim: Symbol, a: TensorProxy, axis: int | None, keepdims: bool) -> TensorProxy:
    found: TensorProxy = prim(*_along(a, axis))
    return clang.unsqueeze(found, clang.reduced_dims(a, axis)) if keepdims else found


@numpy_symbol(method=True)
def argmax(a: TensorProxy, axis: int | None = None, *, keepdims: bool = False) -> TensorProxy:
    return _position(prims.argmax, a, axis, keepdims)


@numpy_symbol(method=True)
def argmin(a: TensorProxy, axis: int | None = None, *, keepdims: bool = False) -> TensorProxy:
    return _position(prims.argmin, a, axis, keepdims)


@numpy_symbol(method=True)
def cumsum(a: TensorProxy, axis: int | None = None) -> TensorProxy:
    sums = prims.cumsum(*_along(a if is_inexact(a.dtype) else clang.convert(a, torch.int64), axis))
    return clang.convert(sums, torch.uint64) if a.dtype is torch.uint8 else sums
