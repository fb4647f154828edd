"""Functions that change a shape or a dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from thunder_core import TensorProxy
from thunder_numpy_ops.definition import language, numpy_symbol
from thunder_numpy_ops.promotion import result_type, to_torch
from thunder_prims import clang, prims


def _sequence(items: Sequence[Any]) -> tuple[Any, ...]:
    """The items of `f(2, 3)` or of `f((2, 3))`."""
    return tuple(items[0]) if len(items) == 1 and isinstance(items[0], (tuple, list)) else tuple(items)


@numpy_symbol(method=True)
def reshape(a: TensorProxy, *shape: Any) -> TensorProxy:
    return clang.reshape(a, _sequence(shape))


@numpy_symbol(method=True)
def ravel(a: TensorProxy) -> TensorProxy:
    return clang.reshape(a, (a.numel(),))


@numpy_symbol("permute_dims", method=True)
def transpose(a: TensorProxy, *axes: Any) -> TensorProxy:
    return clang.permute(a, _sequence(axes) or tuple(reversed(range(a.ndim))))


@numpy_symbol(method=True)
def swapaxes(a: TensorProxy, axis1: int, axis2: int) -> TensorProxy:
    return clang.swap_axes(a, axis1, axis2)


@numpy_symbol()
def moveaxis(a: TensorProxy, source: Any, destination: Any) -> TensorProxy:
    return clang.movedim(a, source, destination)


@numpy_symbol(method=True)
def squeeze(a: TensorProxy, axis: Any = None) -> TensorProxy:
    return clang.squeeze(a, [i for i, size in enumerate(a.shape) if size == 1] if axis is None else axis)


@numpy_symbol()
def expand_dims(a: TensorProxy, axis: Any) -> TensorProxy:
    return clang.unsqueeze(a, axis)


@numpy_symbol()
def broadcast_to(array: TensorProxy, shape: Any) -> TensorProxy:
    return clang.expand(array, _sequence([shape]))


@numpy_symbol()
def flip(m: TensorProxy, axis: Any = None) -> TensorProxy:
    return prims.flip(m, clang.reduced_dims(m, axis))


@numpy_symbol("concat")
def concatenate(arrays: Sequence[TensorProxy], axis: int | None = 0) -> TensorProxy:
    parts = [clang.convert(ravel(array) if axis is None else array, result_type(*arrays)) for array in arrays]
    return prims.cat(parts, clang.canonical_dim(axis or 0, parts[0].ndim))


@numpy_symbol()
def stack(arrays: Sequence[TensorProxy], axis: int = 0) -> TensorProxy:
    return concatenate([clang.unsqueeze(array, axis) for array in arrays], axis)


@numpy_symbol(method=True)
def take(a: TensorProxy, indices: TensorProxy, axis: int | None = None) -> TensorProxy:
    if axis is None:
        a = ravel(a)
        axis = 0
    axis = clang.canonical_dim(axis, a.ndim)
    return prims.take(a, clang.where(indices < 0, indices + a.shape[axis], indices), axis)


@numpy_symbol(method=True)
def astype(x: TensorProxy, dtype: Any) -> TensorProxy:
    return prims.convert_element_type(x, to_torch(dtype))


@numpy_symbol(method=True)
def copy(a: TensorProxy) -> TensorProxy:
    return clang.clone(a)


@numpy_symbol()
def full_like(a: TensorProxy, fill_value: Any, dtype: Any = None) -> TensorProxy:
    dtype = a.dtype if dtype is None else to_torch(dtype)
    return clang.full_like(a, clang.as_dtype(fill_value, dtype), dtype=dtype)


@numpy_symbol()
def zeros_like(a: TensorProxy, dtype: Any = None) -> TensorProxy:
    return full_like(a, 0, dtype)


@numpy_symbol()
def ones_like(a: TensorProxy, dtype: Any = None) -> TensorProxy:
    return full_like(a, 1, dtype)


language.properties |= {"T": transpose, "size": TensorProxy.numel}
