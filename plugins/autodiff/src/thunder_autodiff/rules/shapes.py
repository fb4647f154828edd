"""Gradients of views, copies and indexing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from thunder_autodiff.rules.definition import derivative, needs_grad
from thunder_core import TensorProxy, put_grad
from thunder_core.ir.sizes import known_equal
from thunder_prims import clang, prims
from thunder_torch_ops import ops


@derivative(prims.reshape, prims.squeeze)
def reshape(grad: TensorProxy, out: TensorProxy, a: TensorProxy, *options: Any) -> None:
    put_grad(a, clang.reshape(grad, a.shape))


@derivative(prims.transpose)
def transpose(grad: TensorProxy, out: TensorProxy, a: TensorProxy, permutation: Sequence[int]) -> None:
    put_grad(a, clang.permute(grad, [permutation.index(axis) for axis in range(a.ndim)]))


@derivative(prims.broadcast_in_dim)
def broadcast(grad: TensorProxy, out: TensorProxy, a: TensorProxy, shape: Any, dims: Sequence[int]) -> None:
    kept = {axis for axis, size in zip(dims, a.shape) if known_equal(size, shape[axis]) or size != 1}
    summed = [axis for axis in range(out.ndim) if axis not in kept and not known_equal(out.shape[axis], 1)]
    put_grad(a, clang.reshape(ops.sum(grad, summed) if summed else grad, a.shape))


@derivative(prims.slice)
def slice_(grad: TensorProxy, out: TensorProxy, a: TensorProxy, starts: Any, ends: Any, steps: Any) -> None:
    if all(known_equal(step, 1) for step in steps):
        put_grad(a, prims.pad(grad, 0.0, tuple((start, size - end) for start, end, size in zip(starts, ends, a.shape))))
    else:
        put_grad(a, prims.slice_scatter(clang.zeros_like(a), grad, starts, ends, steps))


@derivative(ops.split, ops.chunk)
def split(grads: Sequence[Any], pieces: Sequence[TensorProxy], *args: Any, **kwargs: Any) -> None:
    """Concatenate the pieces' gradients. Slice by slice, it would be a sum of padded tensors."""
    input = args[0] if args else kwargs.get("input", kwargs.get("tensor"))
    dim = args[2] if len(args) > 2 else kwargs.get("dim", 0)
    put_grad(input, ops.cat([clang.zeros_like(p) if g is None else g for g, p in zip(grads, pieces)], dim))


@derivative(ops.unbind)
def unbind(grads: Sequence[Any], pieces: Sequence[TensorProxy], input: TensorProxy, dim: int = 0) -> None:
    put_grad(input, ops.stack([clang.zeros_like(p) if g is None else g for g, p in zip(grads, pieces)], dim))


@derivative(prims.with_history)
def with_history(grad: TensorProxy, out: TensorProxy, value: TensorProxy, history: TensorProxy) -> None:
    put_grad(history, grad)


@derivative(prims.overwriting)
def overwriting(grad: TensorProxy, out: TensorProxy, value: TensorProxy, old: TensorProxy) -> None:
    put_grad(value, grad)
    put_grad(old, clang.zeros_like(old))


@derivative(prims.flip)
def flip(grad: TensorProxy, out: TensorProxy, a: TensorProxy, dims: Sequence[int]) -> None:
    put_grad(a, prims.flip(grad, dims))


@derivative(prims.cat)
def cat(grad: TensorProxy, out: TensorProxy, tensors: Sequence[TensorProxy], dim: int) -> None:
    bounds = itertools.pairwise(itertools.accumulate((tensor.shape[dim] for tensor in tensors), initial=0))
    for tensor, (start, end) in zip(tensors, bounds):
        if needs_grad(tensor):
            put_grad(tensor, clang.slice_in_dim(grad, start, end, dim=dim))


@derivative(prims.pad)
def pad(grad: TensorProxy, out: TensorProxy, a: TensorProxy, value: Any, padding: Any) -> None:
    starts = [before for before, _ in padding]
    put_grad(a, prims.slice(grad, starts, [start + size for start, size in zip(starts, a.shape)], [1] * a.ndim))


@derivative(prims.slice_scatter)
def slice_scatter(grad: TensorProxy, out: TensorProxy, a: TensorProxy, source: TensorProxy, *bounds: Any) -> None:
    if needs_grad(a):
        put_grad(a, prims.slice_scatter(grad, clang.zeros_like(source), *bounds))
    put_grad(source, prims.slice(grad, *bounds))


@derivative(prims.as_strided_scatter)
def as_strided_scatter(grad: TensorProxy, out: TensorProxy, a: TensorProxy, source: TensorProxy, *place: Any) -> None:
    grad = prims.restride(grad, a.strides)
    if needs_grad(a):
        put_grad(a, prims.as_strided_scatter(grad, clang.zeros_like(source), *place))
    put_grad(source, prims.as_strided(grad, *place))


@derivative(prims.as_strided)
def as_strided(grad: TensorProxy, out: TensorProxy, a: TensorProxy, shape: Any, strides: Any, offset: Any) -> None:
    """Add each gradient at its element's address, since the view may repeat elements."""

    def addresses(tensor: TensorProxy, steps: Any, start: Any) -> TensorProxy:
        total = clang.full_like(tensor, start, dtype=torch.int64)
        for axis, step in enumerate(steps):
            total = total + clang.positions(tensor, axis) * step
        return total

    length = max(
        1 + start + sum((n - 1) * s for n, s in zip(t.shape, t.strides)) for t, start in ((a, 0), (out, offset))
    )
    memory = clang.full((length,), 0, device=a.device, dtype=a.dtype)
    memory = prims.index_put(memory, [addresses(out, strides, offset)], grad, True)
    put_grad(a, prims.take(memory, addresses(a, a.strides, 0), 0))


@derivative(prims.take)
def take(grad: TensorProxy, out: TensorProxy, a: TensorProxy, index: TensorProxy, dim: int) -> None:
    rows = clang.reshape(grad, clang.with_item(a.shape, dim, index.numel()))
    put_grad(a, prims.index_add(clang.zeros_like(a), dim, clang.reshape(index, (index.numel(),)), rows))


@derivative(ops.embedding)
def embedding(
    grad: TensorProxy, out: TensorProxy, input: TensorProxy, weight: TensorProxy, padding_idx: int | None = None,
    max_norm: Any = None, norm_type: float = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False,
) -> None:  # fmt: skip
    padding = -1 if padding_idx is None else padding_idx % weight.shape[0]
    put_grad(weight, ops.embedding_backward(grad, input, weight.shape[0], padding, scale_grad_by_freq))


@derivative(prims.take_along_axis)
def take_along_axis(grad: TensorProxy, out: TensorProxy, a: TensorProxy, index: TensorProxy, dim: int) -> None:
    if known_equal(index.shape[dim], 1) and all(map(known_equal, index.shape, clang.with_item(a.shape, dim, 1))):
        put_grad(a, clang.where(clang.positions(a, dim) == index, grad, 0))  # this form fuses
    else:
        put_grad(a, prims.scatter_add(clang.zeros_like(a), dim, index, grad))


@derivative(prims.index_add)
def index_add(
    grad: TensorProxy, out: TensorProxy, a: TensorProxy, dim: int, index: TensorProxy, source: TensorProxy
) -> None:
    put_grad(a, grad)
    put_grad(source, prims.take(grad, index, dim))


@derivative(prims.index_copy)
def index_copy(
    grad: TensorProxy, out: TensorProxy, a: TensorProxy, dim: int, index: TensorProxy, source: TensorProxy
) -> None:
    put_grad(a, prims.index_copy(grad, dim, index, clang.zeros_like(source)))
    put_grad(source, prims.take(grad, index, dim))


def _put_gathered(source: TensorProxy, grad: TensorProxy, index: TensorProxy, dim: int) -> None:
    """Give the source of a scatter its gradient, with zeros where it is larger than `index`."""
    gathered = prims.take_along_axis(grad, index, dim)
    padding = tuple((0, size - used) for size, used in zip(source.shape, index.shape))
    put_grad(
        source, gathered if all(known_equal(after, 0) for _, after in padding) else prims.pad(gathered, 0.0, padding)
    )


@derivative(prims.scatter_add)
def scatter_add(
    grad: TensorProxy, out: TensorProxy, a: TensorProxy, dim: int, index: TensorProxy, source: TensorProxy
) -> None:
    put_grad(a, grad)
    _put_gathered(source, grad, index, dim)


@derivative(prims.scatter)
def scatter(
    grad: TensorProxy, out: TensorProxy, a: TensorProxy, dim: int, index: TensorProxy, source: TensorProxy
) -> None:
    put_grad(a, prims.scatter(grad, dim, index, clang.zeros_like(source)))
    _put_gathered(source, grad, index, dim)


@derivative(prims.index_put)
def index_put(
    grad: TensorProxy, out: TensorProxy, a: TensorProxy, indices: Any, values: TensorProxy, accumulate: bool
) -> None:
    put_grad(a, grad if accumulate else prims.index_put(grad, indices, clang.zeros_like(values), False))
    if needs_grad(values):
        put_grad(values, grad[tuple(slice(None) if index is None else index for index in indices)])


@derivative(ops.sort, ops.topk)
def reordered(grads: Sequence[Any], out: Sequence[TensorProxy], input: TensorProxy, *args: Any, **kwargs: Any) -> None:
    position = int(type(out) is torch.return_types.topk)
    dim = args[position] if len(args) > position else kwargs.get("dim", -1)
    if input.ndim == 0:
        put_grad(input, grads[0])
    else:
        put_grad(input, prims.scatter(clang.zeros_like(input), clang.canonical_dim(dim, input.ndim), out[1], grads[0]))
