"""Reductions, scans and matmuls. Reduced axes are dropped, and results are contiguous."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from thunder_core import Symbol, Tag, TensorProxy
from thunder_core.ir.sizes import Int, example, known_equal
from thunder_prims.prims.definition import declare, fresh, primitive, require


def _reduced(a: TensorProxy, dims: Sequence[int], dtype: torch.dtype | None = None) -> TensorProxy:
    require(all(0 <= axis < a.ndim for axis in dims), lambda: f"{a} has no axes {dims}")
    shape = [size for axis, size in enumerate(a.shape) if axis not in dims]
    return TensorProxy(shape=shape, dtype=dtype or a.dtype, device=a.device)


def _reduction(name: str) -> Symbol:
    """Declare a reduction of `(a, dims)`, which accumulates in the dtype of `a`. With no axes it copies."""
    return declare(name, lambda a, dims: _reduced(a, dims), Tag.REDUCTION)


def _position(name: str) -> Symbol:
    """Declare a search of `(a, dim)` for the first of equal extremes. NaN is the extreme."""
    return declare(name, lambda a, dim: _reduced(a, (dim,), torch.int64), Tag.REDUCTION, Tag.NOT_DIFFERENTIABLE)


sum, prod, amax, amin = map(_reduction, ("sum", "prod", "amax", "amin"))
argmax, argmin = map(_position, ("argmax", "argmin"))


@primitive(Tag.REDUCTION)
def var_mean(a: TensorProxy, dims: Sequence[int], *, correction: float) -> tuple[TensorProxy, TensorProxy]:
    """The variance and the mean. The variance divides by `max(count - correction, 0)`."""
    return _reduced(a, dims, a.dtype.to_real() if a.dtype.is_complex else a.dtype), _reduced(a, dims)


@primitive()
def cumsum(a: TensorProxy, dim: int) -> TensorProxy:
    return fresh(a, a.shape)


def broadcast_shapes(*shapes: Sequence[Int]) -> tuple[Int, ...]:
    """The shape that these shapes broadcast to."""
    result: list[Int] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            # In this order, so that nothing is assumed of a symbolic size that meets only itself or a plain 1.
            old = result[axis]
            if known_equal(old, 1):
                result[axis] = size
            elif not known_equal(size, 1) and (example(size) != example(old) or size != old):
                require(size == 1 or old == 1, lambda: f"The shapes {shapes} do not broadcast")
                result[axis] = old if size == 1 else size
    return tuple(result)


@primitive(Tag.MATMUL)
def matmul(a: TensorProxy, b: TensorProxy) -> TensorProxy:
    """Multiply matrices, with the broadcasting of `torch.matmul`."""
    inner = b.shape[-2] if b.ndim > 1 else b.shape[0]
    require(a.dtype == b.dtype and a.shape[-1] == inner, lambda: f"matmul cannot multiply {a} by {b}")
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return fresh(a, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns))


@primitive(Tag.MATMUL)
def linear(a: TensorProxy, weight: TensorProxy, bias: TensorProxy | None) -> TensorProxy:
    """`a @ weight.T + bias`, for a matrix `weight` of any strides and a vector `bias`."""
    require(
        weight.ndim == 2 and a.dtype == weight.dtype and a.shape[-1] == weight.shape[1],
        lambda: f"linear cannot multiply {a} by {weight}",
    )
    require(bias is None or (bias.ndim == 1 and bias.shape[0] == weight.shape[0]), lambda: f"{bias} is no bias here")
    return fresh(a, (*a.shape[:-1], weight.shape[0]))
