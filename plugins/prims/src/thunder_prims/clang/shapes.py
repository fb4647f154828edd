"""Views and copies, with negative axes, inferred sizes and broadcasting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from thunder_core import TensorProxy
from thunder_core.ir import layout
from thunder_core.ir.sizes import Int, known_at_least, known_equal, known_same_shape
from thunder_prims import prims
from thunder_prims.prims.reductions import broadcast_shapes

__all__ = ["for_each_axis"]


def canonical_dim(dim: Any, ndim: int) -> int:
    """An axis as a number that is not negative. A 0-d tensor counts as having one axis, as in eager."""
    rank = max(ndim, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    return int(dim) % rank


def canonical_dims(dims: Any, ndim: int) -> tuple[int, ...]:
    """One axis or several, as a tuple of numbers that are not negative."""
    dims = dims if isinstance(dims, (tuple, list)) else (dims,)
    return tuple(canonical_dim(dim, ndim) for dim in dims)


def for_each_axis(option: Any, rank: int) -> tuple[Any, ...]:
    """A window's size, stride or padding, which may be given once for all axes."""
    options = tuple(option) if isinstance(option, (tuple, list)) else (option,)
    return options * rank if len(options) == 1 else options


def with_item(items: Sequence[Any], index: int, item: Any) -> tuple[Any, ...]:
    """The items as a tuple, with one replaced."""
    return (*items[:index], item, *items[index + 1 :])


def convert(a: TensorProxy, dtype: torch.dtype) -> TensorProxy:
    """`a` in this dtype: `a` itself if it has it already."""
    return a if a.dtype == dtype else prims.convert_element_type(a, dtype)


def expand(a: TensorProxy, shape: Sequence[Int]) -> TensorProxy:
    """`a` broadcast to a shape."""
    if known_same_shape(a.shape, shape):
        return a
    return prims.broadcast_in_dim(a, tuple(shape), tuple(range(len(shape) - a.ndim, len(shape))))


def broadcast(*operands: Any) -> list[Any]:
    """The operands, with all tensors expanded to one shape."""
    shapes = [operand.shape for operand in operands if isinstance(operand, TensorProxy)]
    if len(shapes) < 2:
        return list(operands)
    shape = broadcast_shapes(*shapes)
    return [expand(operand, shape) if isinstance(operand, TensorProxy) else operand for operand in operands]


def infer_shape(shape: Sequence[Int], numel: Int) -> tuple[Int, ...]:
    """`shape` with its -1 worked out."""
    for axis, size in enumerate(shape):
        if size == -1:
            return with_item(shape, axis, numel // math.prod(with_item(shape, axis, 1)))
    return tuple(shape)


def reshape(a: TensorProxy, shape: Sequence[Int]) -> TensorProxy:
    shape = infer_shape(shape, a.numel())
    return a if known_same_shape(a.shape, shape) else prims.reshape(a, shape)


def unsqueeze(a: TensorProxy, dims: Any) -> TensorProxy:
    """Insert axes of size 1. `dims` are their positions in the result."""
    count = len(dims) if isinstance(dims, (tuple, list)) else 1
    new = canonical_dims(dims, a.ndim + count)
    sizes = iter(a.shape)
    return reshape(a, [1 if axis in new else next(sizes) for axis in range(a.ndim + count)])


def squeeze(a: TensorProxy, dims: Any) -> TensorProxy:
    dims = tuple(sorted(canonical_dims(dims, a.ndim)))
    return prims.squeeze(a, dims) if dims and a.ndim else a


def permute(a: TensorProxy, dims: Sequence[int]) -> TensorProxy:
    dims = canonical_dims(dims, a.ndim)
    return a if dims == tuple(range(a.ndim)) else prims.transpose(a, dims)


def swap_axes(a: TensorProxy, first: int, second: int) -> TensorProxy:
    first, second = canonical_dims((first, second), a.ndim)
    swapped = {first: second, second: first}
    return permute(a, [swapped.get(axis, axis) for axis in range(a.ndim)])


def movedim(a: TensorProxy, source: Any, destination: Any) -> TensorProxy:
    moved = dict(zip(canonical_dims(destination, a.ndim), canonical_dims(source, a.ndim)))
    rest = iter([axis for axis in range(a.ndim) if axis not in moved.values()])
    return permute(a, [moved[axis] if axis in moved else next(rest) for axis in range(a.ndim)])


def slice_bounds(size: Int, start: Any, end: Any) -> tuple[Int, Int]:
    """The bounds of a slice with a positive step, clamped to `size` by Python's rules."""

    def clamped(bound: Int) -> Int:
        bound = bound + size if bound < 0 else bound
        if bound < 0:
            return 0
        return bound if known_at_least(size, bound) or bound <= size else size

    start = 0 if start is None else clamped(start)
    end = size if end is None else clamped(end)
    return start, end if end >= start else start


def slice_in_dim(a: TensorProxy, start: Any, end: Any, step: Int = 1, dim: int = 0) -> TensorProxy:
    """`a[start:end:step]` along one axis."""
    dim = canonical_dim(dim, a.ndim)
    start, end = slice_bounds(a.shape[dim], start, end)
    starts = with_item([0] * a.ndim, dim, start)
    steps = with_item([1] * a.ndim, dim, step)
    return prims.slice(a, starts, with_item(a.shape, dim, end), steps)


def clone(a: TensorProxy) -> TensorProxy:
    """A copy, with the strides that `torch.clone` gives."""
    return prims.restride(a, layout.preserved_strides(a.shape, a.strides))


def with_strides(a: TensorProxy, strides: Sequence[Int]) -> TensorProxy:
    """`a` with these strides: `a` itself if it has them already, and otherwise a copy."""
    return a if layout.same_layout(a.shape, a.strides, strides) else prims.restride(a, tuple(strides))


def contiguous(a: TensorProxy) -> TensorProxy:
    return with_strides(a, layout.contiguous_strides(a.shape))


def full(shape: Sequence[Int], value: Any, *, device: torch.device, dtype: torch.dtype) -> TensorProxy:
    return prims.full(tuple(shape), value, device=torch.device(device), dtype=dtype)


def full_like(a: TensorProxy, value: Any, *, dtype: torch.dtype | None = None) -> TensorProxy:
    """A contiguous tensor of the shape of `a`, filled with `value`."""
    return full(a.shape, value, device=a.device, dtype=dtype or a.dtype)


def zeros_like(a: TensorProxy) -> TensorProxy:
    return full_like(a, 0)


def positions(like: TensorProxy, dim: int) -> TensorProxy:
    """Each element's index along one axis, in a shape that broadcasts against `like`."""
    dim = canonical_dim(dim, like.ndim)
    steps = prims.iota(like.shape[dim], start=0, step=1, device=like.device, dtype=torch.int64)
    return reshape(steps, with_item([1] * like.ndim, dim, like.shape[dim]))


def is_empty(a: TensorProxy) -> bool:
    """Whether a tensor has no elements. For symbolic sizes the answer is assumed from then on."""
    return any(known_equal(size, 0) or size == 0 for size in a.shape)
