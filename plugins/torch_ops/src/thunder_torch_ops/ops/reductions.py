"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import Symbol, TensorProxy
from thunder_prims import clang, prims
from thunder_prims.dtypes import is_inexact
from thunder_torch_ops.definition import (
    adapt,
    composite,
    named_results,
    opaque_if,
    real_only,
    shape_argument,
    torch_symbol,
    widened,
)
from thunder_torch_ops.ops.binary import maximum, minimum

__all__ = ["variance_options"]


def _axes(dim: Any, keepdim: bool, aliases: dict[str, Any]) -> tuple[Any, bool]:
    """NumPy's names are accepted too."""
    opaque_if(aliases.keys() - {"axis", "keepdims"}, "an unknown keyword")
    return aliases.get("axis", dim), aliases.get("keepdims", keepdim)


@torch_symbol()
def sum(
    input: TensorProxy, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, **aliases: Any
) -> TensorProxy:
    opaque_if(dtype is torch.bool, "a boolean sum")
    return clang.sum(input, *_axes(dim, keepdim, aliases), dtype)


@torch_symbol()
def prod(input: TensorProxy, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> TensorProxy:
    real_only(input)
    opaque_if(dtype is torch.bool, "a boolean product")
    return clang.prod(input, dim, keepdim, dtype)


@torch_symbol()
def mean(
    input: TensorProxy, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, **aliases: Any
) -> TensorProxy:
    return clang.mean(clang.convert(input, dtype or input.dtype), *_axes(dim, keepdim, aliases))


@torch_symbol()
def nansum(input: TensorProxy, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> TensorProxy:
    return clang.sum(clang.where(input != input, False, input), dim, keepdim, dtype)


@torch_symbol()
def nanmean(input: TensorProxy, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> TensorProxy:
    return nansum(input, dim, keepdim, dtype=dtype) / clang.sum(input == input, dim, keepdim)


@torch_symbol("Tensor.sum_to_size")
def sum_to_size(input: TensorProxy, *sizes: Any, size: Any = None) -> TensorProxy:
    size = shape_argument(sizes, size)
    opaque_if(not is_inexact(input.dtype), "integers")
    opaque_if(len(size) > input.ndim, "more axes")
    for new, old in zip(size[::-1], input.shape[::-1]):
        opaque_if(new != 1 and new != old, "sizes that do not expand")
    return clang.sum_to(input, size)


@torch_symbol()
def count_nonzero(input: TensorProxy, dim: Any = None) -> TensorProxy:
    return clang.sum(input != 0, dim)


@torch_symbol()
def amax(input: TensorProxy, dim: Any = (), keepdim: bool = False) -> TensorProxy:
    return clang.amax(input, dim, keepdim)


@torch_symbol()
def amin(input: TensorProxy, dim: Any = (), keepdim: bool = False) -> TensorProxy:
    return clang.amin(input, dim, keepdim)


@torch_symbol()
def aminmax(input: TensorProxy, *, dim: Any = None, keepdim: bool = False) -> Any:
    return named_results("aminmax", clang.amin(input, dim, keepdim), clang.amax(input, dim, keepdim))


def _logical(reduce: Callable[..., TensorProxy], if_empty: bool, name: str) -> Symbol:
    def meta(input: TensorProxy, dim: Any = None, keepdim: bool = False, **aliases: Any) -> TensorProxy:
        dim, keepdim = _axes(dim, keepdim, aliases)
        opaque_if(dim in ((), []), "no axes")
        truth = input if input.dtype is torch.bool else input != 0
        if clang.is_empty(input):
            result = clang.full_like(clang.sum(truth, dim, keepdim), if_empty, dtype=torch.bool)
        else:
            result = reduce(truth, dim, keepdim)
        return clang.convert(result, torch.uint8) if input.dtype is torch.uint8 else result

    meta.__name__ = name
    return torch_symbol()(meta)


all = _logical(clang.amin, True, "all")
any = _logical(clang.amax, False, "any")


def _position(prim: Symbol, input: TensorProxy, dim: int | None, keepdim: bool) -> TensorProxy:
    opaque_if(input.dtype is torch.bool, "booleans")
    if dim is None or input.ndim == 0:
        found = prim(widened(clang.reshape(input, (input.numel(),))), 0)
        return clang.reshape(found, [1] * input.ndim) if keepdim else found
    found = prim(widened(input), clang.canonical_dim(dim, input.ndim))
    return clang.unsqueeze(found, dim) if keepdim else found


@torch_symbol()
def argmax(input: TensorProxy, dim: int | None = None, keepdim: bool = False, **aliases: Any) -> TensorProxy:
    return _position(prims.argmax, input, *_axes(dim, keepdim, aliases))


@torch_symbol()
def argmin(input: TensorProxy, dim: int | None = None, keepdim: bool = False, **aliases: Any) -> TensorProxy:
    return _position(prims.argmin, input, *_axes(dim, keepdim, aliases))


def _extreme(name: str, values: Symbol, positions: Symbol, pairwise: Symbol) -> tuple[Symbol, Symbol, Any]:
    """Define `max` or `min`.

    `max` and `min` are three operators each: of all elements, along an axis, and of two tensors.
    """

    def of_all(input: TensorProxy) -> Any:
        return values(input)

    def along(input: TensorProxy, dim: int, keepdim: bool = False) -> Any:
        return named_results(name, values.meta(input, dim, keepdim), positions.meta(input, dim, keepdim))

    of_all.__name__ = f"{name}_of_all"
    along.__name__ = f"{name}_along"
    whole = composite(getattr(torch, name))(of_all)
    partial = torch_symbol(name)(along)

    def call(input: TensorProxy, dim: Any = None, keepdim: bool = False, *, other: Any = None, **aliases: Any) -> Any:
        dim, keepdim = _axes(dim, keepdim, aliases)
        if other is not None or isinstance(dim, TensorProxy):
            return pairwise(input, dim if other is None else other)
        return whole(input) if dim is None else partial(input, dim, keepdim)

    adapt(call, name)
    return whole, partial, call


max_of_all, max_along, max = _extreme("max", amax, argmax, maximum)
min_of_all, min_along, min = _extreme("min", amin, argmin, minimum)


def variance_options(
    dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None
) -> tuple[Any, bool, Any]:
    """`dim`, `keepdim` and `correction`, from the arguments that follow the input of `var` or `std`."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    return dim, keepdim, correction


def _moments(input: TensorProxy, *args: Any, **kwargs: Any) -> tuple[TensorProxy, ...]:
    real_only(input)
    dim, keepdim, correction = variance_options(*args, **kwargs)
    if input.device.type == "cpu" and input.dtype in (torch.float32, torch.bfloat16):
        input = clang.convert(input, torch.float64)  # as eager does, so that squares neither overflow nor underflow
    return clang.var_mean(input, dim, keepdim, correction)


@torch_symbol()
def var(input: TensorProxy, *args: Any, **kwargs: Any) -> TensorProxy:
    return clang.convert(_moments(input, *args, **kwargs)[0], input.dtype)


@torch_symbol("torch.var_mean")
def var_mean(input: TensorProxy, *args: Any, **kwargs: Any) -> tuple[TensorProxy, ...]:
    return tuple(clang.convert(moment, input.dtype) for moment in _moments(input, *args, **kwargs))


def flat_at_zero(root: Callable[[TensorProxy], TensorProxy], x: TensorProxy) -> TensorProxy:
    """A root whose gradient at 0 is 0, as eager's is for norms and deviations, rather than `0 * inf`."""
    is_zero = x == 0
    return clang.where(is_zero, 0, root(clang.where(is_zero, 1, x)))


@torch_symbol()
def std(input: TensorProxy, *args: Any, **kwargs: Any) -> TensorProxy:
    return clang.convert(flat_at_zero(clang.sqrt, _moments(input, *args, **kwargs)[0]), input.dtype)


@torch_symbol("torch.std_mean")
def std_mean(input: TensorProxy, *args: Any, **kwargs: Any) -> tuple[TensorProxy, ...]:
    variance, mean = _moments(input, *args, **kwargs)
    return clang.convert(flat_at_zero(clang.sqrt, variance), input.dtype), clang.convert(mean, input.dtype)


@torch_symbol("linalg.vector_norm")
def vector_norm(
    x: TensorProxy, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> TensorProxy:
    real_only(x)
    opaque_if(clang.is_empty(x) or (ord < 1 and ord != -math.inf), "an empty tensor, or an order below 1")
    dtype = dtype or x.dtype
    x = widened(clang.convert(x, dtype))
    if ord == 2:
        norm = flat_at_zero(clang.sqrt, (x * x).sum(dim, keepdim))
    elif ord == 1 or math.isinf(ord):
        norm = (clang.sum if ord == 1 else clang.amax if ord > 0 else clang.amin)(x.abs(), dim, keepdim)
    else:
        norm = flat_at_zero(lambda total: total ** (1 / ord), (x.abs() ** ord).sum(dim, keepdim))
    return clang.convert(norm, dtype)


@torch_symbol()
def norm(input: TensorProxy, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None) -> TensorProxy:
    opaque_if(p == "nuc", "the nuclear norm")
    return vector_norm.meta(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@torch_symbol("linalg.norm")
def linalg_norm(
    A: TensorProxy, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> TensorProxy:
    opaque_if(ord is not None and len(clang.reduced_dims(A, dim)) != 1, "a matrix norm")
    return vector_norm.meta(A, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


@torch_symbol()
def dist(input: TensorProxy, other: TensorProxy, p: Any = 2) -> TensorProxy:
    return vector_norm(input - other, p)


@torch_symbol()
def cumsum(input: TensorProxy, dim: int, *, dtype: Any = None) -> TensorProxy:
    opaque_if(input.ndim == 0, "no axis")
    dtype = dtype or (input.dtype if is_inexact(input.dtype) else torch.int64)
    return prims.cumsum(clang.convert(input, dtype), clang.canonical_dim(dim, input.ndim))
