"""Primitives that move elements into a new tensor, and the ones that write into an old one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from thunder_core import Symbol, Tag, TensorProxy
from thunder_core.ir import layout
from thunder_core.ir.sizes import Int, example
from thunder_prims.prims.definition import declare, fresh, primitive, require, same_shape

__all__ = ["suggested_order"]


@primitive(Tag.SHAPE)
def restride(a: TensorProxy, strides: Sequence[Int]) -> TensorProxy:
    """A copy with these strides, which may leave gaps but do not overlap."""
    return TensorProxy(like=a, shape=a.shape, strides=strides)


@primitive(Tag.SHAPE)
def flip(a: TensorProxy, dims: Sequence[int]) -> TensorProxy:
    return TensorProxy(like=a)


def suggested_order(a: TensorProxy) -> list[int]:
    """The order of axes, innermost first, that operators which know only channels-last give their result."""
    last = [1, *range(a.ndim - 1, 1, -1), 0]
    if a.ndim in (4, 5) and not a.is_contiguous():
        strides = [example(a.strides[axis]) for axis in last]
        if strides[0] and strides == sorted(strides):
            return last
    return list(range(a.ndim - 1, -1, -1))


@primitive(Tag.SHAPE)
def cat(tensors: Sequence[TensorProxy], dim: int) -> TensorProxy:
    first = tensors[0]
    for other in tensors:
        rest, others = (t.shape[:dim] + t.shape[dim + 1 :] for t in (first, other))
        require(other.dtype == first.dtype and same_shape(rest, others), lambda: f"Cannot join {tensors} on axis {dim}")
    shape = (*first.shape[:dim], sum(tensor.shape[dim] for tensor in tensors), *first.shape[dim + 1 :])
    if all(suggested_order(tensor) == suggested_order(first) for tensor in tensors):
        return TensorProxy(like=first, shape=shape, strides=layout.dense_strides(shape, suggested_order(first)))
    return fresh(first, shape)


@primitive(Tag.SHAPE)
def pad(a: TensorProxy, value: Any, padding: Sequence[tuple[Int, Int]]) -> TensorProxy:
    """`a` surrounded by `value`. `padding` has a count before and a count after for each axis, neither negative."""
    shape = [before + size + after for size, (before, after) in zip(a.shape, padding, strict=True)]
    return TensorProxy(like=a, shape=shape, strides=layout.dense_strides(shape, suggested_order(a)))


@primitive(Tag.SHAPE)
def slice_scatter(
    a: TensorProxy, source: TensorProxy, starts: Sequence[Int], ends: Sequence[Int], steps: Sequence[Int]
) -> TensorProxy:
    """A copy of `a` with `source` in place of `slice(a, starts, ends, steps)`."""
    return TensorProxy(like=a)


@primitive(Tag.SHAPE)
def as_strided_scatter(
    a: TensorProxy, source: TensorProxy, shape: Sequence[Int], strides: Sequence[Int], offset: Int
) -> TensorProxy:
    """A copy of `a`, strides included, with `source` in place of `as_strided(a, shape, strides, offset)`."""
    return TensorProxy(like=a, shape=a.shape, strides=a.strides)


@primitive(Tag.MAY_RAISE)
def take(a: TensorProxy, index: TensorProxy, dim: int) -> TensorProxy:
    """Select along axis `dim`, whose place the axes of `index` take. An index outside `[0, size)` raises."""
    return fresh(a, (*a.shape[:dim], *index.shape, *a.shape[dim + 1 :]))


@primitive(Tag.MAY_RAISE)
def take_along_axis(a: TensorProxy, index: TensorProxy, dim: int) -> TensorProxy:
    """`torch.gather`: on the other axes `index` is no longer than `a`. An index outside `[0, size)` raises."""
    require(a.ndim == index.ndim, lambda: f"{a} and its index {index} differ in rank")
    return fresh(a, index.shape)


def _update(name: str) -> tuple[Symbol, Symbol]:
    """A primitive that gives a changed copy of its first argument, and its form that changes the argument itself."""
    pure = declare(name, lambda a, *rest: TensorProxy(like=a), Tag.MAY_RAISE)
    return pure, declare(f"{name}_", lambda a, *rest: None, Tag.MAY_RAISE, Tag.WRITE, writes=(0,))


# These take the arguments of the torch functions of the same names, by position.
index_add, index_add_ = _update("index_add")  # (a, dim, index, source)
index_copy, index_copy_ = _update("index_copy")  # (a, dim, index, source)
index_put, index_put_ = _update("index_put")  # (a, indices, values, accumulate), with None for an axis taken whole
scatter, scatter_ = _update("scatter")  # (a, dim, index, source)
scatter_add, scatter_add_ = _update("scatter_add")  # (a, dim, index, source)

IN_PLACE_FORMS = {
    index_add: index_add_,
    index_copy: index_copy_,
    index_put: index_put_,
    scatter: scatter_,
    scatter_add: scatter_add_,
}
"""For each primitive that gives an updated copy, the one that updates in place."""


@primitive(Tag.WRITE, writes=(1,))
def copy_(source: TensorProxy, destination: TensorProxy) -> None:
    """Write `source` to `destination`. Every in-place operator decomposes into its pure form followed by this."""
    require(
        same_shape(source.shape, destination.shape) and source.dtype == destination.dtype,
        lambda: f"prims.copy_ does not broadcast or convert, and got {source} for {destination}",
    )


@primitive(Tag.MAY_RAISE, Tag.NOT_DIFFERENTIABLE)
def require_writable(tensors: Sequence[TensorProxy]) -> None:
    """Raise if autograd would refuse to track a write to one of them, as it does for a view of a leaf."""


@primitive(Tag.MAY_RAISE, Tag.NOT_DIFFERENTIABLE)
def require_in_range(index: TensorProxy, low: Int, high: Int) -> None:
    """Raise unless every element lies in `[low, high)`."""


@primitive(Tag.WRITE, writes=(0,))
def take_history(a: TensorProxy, source: TensorProxy) -> None:
    """Tell autograd that `source` has been written to `a`, which holds those values already."""
