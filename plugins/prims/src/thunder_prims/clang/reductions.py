"""Reductions with `keepdim`, negative axes and wide accumulation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from thunder_core import Symbol, TensorProxy
from thunder_core.ir.sizes import Int, known_equal
from thunder_prims import prims
from thunder_prims.clang.pointwise import true_divide
from thunder_prims.clang.shapes import canonical_dims, convert, reshape, unsqueeze
from thunder_prims.dtypes import accumulation_dtype, is_inexact


def reduced_dims(a: TensorProxy, dims: Any) -> tuple[int, ...]:
    """The axes that `dims` names, sorted and not negative. `None` and an empty sequence mean all axes."""
    if dims is None or (isinstance(dims, (tuple, list)) and not dims):
        return tuple(range(a.ndim))
    return tuple(sorted(axis for axis in canonical_dims(dims, a.ndim) if axis < a.ndim))


def reduced_count(a: TensorProxy, dims: Any) -> Int:
    """How many elements a reduction over `dims` combines into each result."""
    return math.prod(a.shape[axis] for axis in reduced_dims(a, dims))


def _reduce(prim: Symbol, a: TensorProxy, dims: Any, keepdim: bool, dtype: torch.dtype) -> TensorProxy:
    dims = reduced_dims(a, dims)
    result = convert(prim(convert(convert(a, dtype), accumulation_dtype(dtype)), dims), dtype)
    return unsqueeze(result, dims) if keepdim else result


def sum(a: TensorProxy, dims: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> TensorProxy:
    return _reduce(prims.sum, a, dims, keepdim, dtype or (a.dtype if is_inexact(a.dtype) else torch.int64))


def prod(a: TensorProxy, dims: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> TensorProxy:
    return _reduce(prims.prod, a, dims, keepdim, dtype or (a.dtype if is_inexact(a.dtype) else torch.int64))


def amax(a: TensorProxy, dims: Any = None, keepdim: bool = False) -> TensorProxy:
    return _reduce(prims.amax, a, dims, keepdim, a.dtype)


def amin(a: TensorProxy, dims: Any = None, keepdim: bool = False) -> TensorProxy:
    return _reduce(prims.amin, a, dims, keepdim, a.dtype)


def mean(a: TensorProxy, dims: Any = None, keepdim: bool = False) -> TensorProxy:
    total = sum(convert(a, accumulation_dtype(a.dtype)), dims, keepdim)
    return convert(true_divide(total, reduced_count(a, dims)), a.dtype)


def var_mean(a: TensorProxy, dims: Any, keepdim: bool = False, correction: float = 1) -> tuple[TensorProxy, ...]:
    """The variance and the mean, in the accumulation dtype."""
    dims = reduced_dims(a, dims)
    results = prims.var_mean(convert(a, accumulation_dtype(a.dtype)), dims, correction=correction)
    return tuple(unsqueeze(result, dims) if keepdim else result for result in results)


def sum_to(a: TensorProxy, shape: Sequence[Int]) -> TensorProxy:
    """Undo a broadcast from `shape`, by summing."""
    extra = a.ndim - len(shape)
    stretched = (i for i, size in enumerate(shape, extra) if not known_equal(size, a.shape[i]) and size == 1)
    dims = (*range(extra), *stretched)
    return reshape(sum(a, dims, dtype=a.dtype) if dims else a, shape)
