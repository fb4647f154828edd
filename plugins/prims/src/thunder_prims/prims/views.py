"""Primitives whose result shares its argument's storage."""

from __future__ import annotations

import math
from collections.abc import Sequence

from thunder_core import Tag, TensorProxy
from thunder_core.ir import layout
from thunder_core.ir.sizes import Int, example, known_equal
from thunder_prims.prims.definition import fresh, primitive, require

__all__ = ["view_of", "view_strides"]


def view_of(a: TensorProxy, shape: Sequence[Int], strides: Sequence[Int], offset: Int = 0) -> TensorProxy:
    """A proxy for a view of `a`. `offset` counts from the first element of `a`."""
    return TensorProxy(like=a, shape=shape, strides=strides, storage=a.storage, offset=a.offset + offset)


@primitive(Tag.VIEW, Tag.SHAPE)
def broadcast_in_dim(a: TensorProxy, shape: Sequence[Int], broadcast_dimensions: Sequence[int]) -> TensorProxy:
    """Broadcast `a` to `shape`, with its axis `i` as axis `broadcast_dimensions[i]`.

    Those ascend. Each axis of `a` has its new size already, or size 1.
    """
    require(len(broadcast_dimensions) == a.ndim, lambda: f"{a} cannot go to the axes {broadcast_dimensions}")
    strides: list[Int] = [0] * len(shape)
    for size, stride, axis in zip(a.shape, a.strides, broadcast_dimensions):
        if known_equal(size, shape[axis]) or size != 1:
            require(size == shape[axis], lambda: f"{a} cannot be broadcast to {tuple(shape)}")
            strides[axis] = stride
    return view_of(a, shape, strides)


def view_strides(a: TensorProxy, shape: Sequence[Int], *, exactly: bool = False) -> tuple[Int, ...] | None:
    """The strides with which `shape` reads the elements of `a` in order, if there are any.

    For symbolic sizes, None may be too cautious for other calls. `exactly` assumes enough for it to be true of all.
    """

    def equal(x: Int, y: Int) -> bool:
        return (exactly or example(x) == example(y)) and x == y

    if a.is_contiguous() or any(equal(size, 0) for size in a.shape):
        return layout.contiguous_strides(shape)
    # The length and the step of each stretch of axes that acts as one, innermost first.
    runs: list[tuple[Int, Int]] = []
    for size, stride in zip(reversed(a.shape), reversed(a.strides)):
        if equal(size, 1):
            continue
        if runs and equal(stride, runs[-1][0] * runs[-1][1]):
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        else:
            runs.append((size, stride))
    runs = runs or [(1, 1)]
    strides: list[Int] = []
    covered: Int = 1
    for size in reversed(shape):
        if len(runs) > 1 and not known_equal(size, 1) and equal(covered, runs[0][0]):
            runs = runs[1:]
            covered = 1
        strides.append(runs[0][1] * covered)
        covered = covered * size
    return tuple(reversed(strides)) if len(runs) == 1 else None


@primitive(Tag.VIEW, Tag.SHAPE)
def reshape(a: TensorProxy, shape: Sequence[Int]) -> TensorProxy:
    """`a` in another shape: a view where the strides allow one, and otherwise a contiguous copy."""
    require(a.numel() == math.prod(shape), lambda: f"{a} cannot take the shape {tuple(shape)}")
    strides = view_strides(a, shape)
    return fresh(a, shape) if strides is None else view_of(a, shape, strides)


@primitive(Tag.VIEW, Tag.SHAPE)
def transpose(a: TensorProxy, permutation: Sequence[int]) -> TensorProxy:
    """Permute the axes."""
    require(sorted(permutation) == list(range(a.ndim)), lambda: f"{permutation} does not permute the axes of {a}")
    return view_of(a, [a.shape[axis] for axis in permutation], [a.strides[axis] for axis in permutation])


@primitive(Tag.VIEW, Tag.SHAPE)
def slice(a: TensorProxy, starts: Sequence[Int], ends: Sequence[Int], steps: Sequence[Int]) -> TensorProxy:
    """Slice every axis, with `0 <= start <= end <= size` and a positive step."""
    for start, end, size in zip(starts, ends, a.shape, strict=True):
        require(0 <= start <= end <= size, lambda: f"The slice {starts} to {ends} lies outside {a}")
    shape = [(end - start + step - 1) // step for start, end, step in zip(starts, ends, steps)]
    strides = [stride * step for stride, step in zip(a.strides, steps)]
    return view_of(a, shape, strides, sum(start * stride for start, stride in zip(starts, a.strides)))


@primitive(Tag.VIEW, Tag.SHAPE)
def squeeze(a: TensorProxy, dims: Sequence[int]) -> TensorProxy:
    require(all(a.shape[axis] == 1 for axis in dims), lambda: f"The axes {dims} of {a} do not all have size 1")
    kept = [axis for axis in range(a.ndim) if axis not in dims]
    return view_of(a, [a.shape[axis] for axis in kept], [a.strides[axis] for axis in kept])


@primitive(Tag.VIEW, Tag.SHAPE, Tag.NOT_DIFFERENTIABLE)
def detach(a: TensorProxy) -> TensorProxy:
    return view_of(a, a.shape, a.strides)


@primitive(Tag.VIEW, Tag.SHAPE)
def as_strided(a: TensorProxy, shape: Sequence[Int], strides: Sequence[Int], offset: Int) -> TensorProxy:
    """A view with any shape and strides.

    `offset` counts from the first element of `a`, which must really have its proxy's strides.
    """
    return view_of(a, shape, strides, offset)


@primitive(Tag.VIEW, Tag.SHAPE)
def with_history(value: TensorProxy, history: TensorProxy) -> TensorProxy:
    """`value`, whose gradient goes to `history`: what a tensor is after a write under `no_grad`."""
    return view_of(value, value.shape, value.strides)


@primitive(Tag.VIEW, Tag.SHAPE)
def overwriting(value: TensorProxy, old: TensorProxy) -> TensorProxy:
    """`value`, written over all of `old`. As in eager it still requires grad, and `old` gets zeros for a gradient."""
    return view_of(value, value.shape, value.strides)
