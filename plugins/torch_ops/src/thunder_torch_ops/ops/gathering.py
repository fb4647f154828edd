"""Operators that read and write at the positions that a tensor holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from thunder_core import Tag, TensorProxy
from thunder_core.ir.sizes import Int
from thunder_prims import clang, prims
from thunder_torch_ops.definition import composite, named_results, opaque_if, torch_symbol
from thunder_torch_ops.ops.indexing import wrapped


def _axis(input: TensorProxy, dim: int, *others: TensorProxy) -> int:
    opaque_if(any(tensor.ndim == 0 for tensor in (input, *others)), "a 0-d tensor")
    return clang.canonical_dim(dim, input.ndim)


@torch_symbol()
def index_select(input: TensorProxy, dim: int, index: TensorProxy) -> TensorProxy:
    return prims.take(input, clang.reshape(index, (index.numel(),)), _axis(input, dim))


@torch_symbol()
def take(input: TensorProxy, index: TensorProxy) -> TensorProxy:
    return prims.take(clang.reshape(input, (input.numel(),)), wrapped(index, input.numel()), 0)


@torch_symbol()
def gather(input: TensorProxy, dim: int, index: TensorProxy, *, sparse_grad: bool = False) -> TensorProxy:
    opaque_if(sparse_grad or clang.is_empty(index), "sparse gradients or an empty index")
    dim = _axis(input, dim, index)
    opaque_if(any(axis != dim and n > input.shape[axis] for axis, n in enumerate(index.shape)), "an index too large")
    return prims.take_along_axis(input, index, dim)


@torch_symbol()
def take_along_dim(input: TensorProxy, indices: TensorProxy, dim: int | None = None) -> TensorProxy:
    opaque_if(dim is None, "no axis")
    dim = _axis(input, dim or 0, indices)
    rest = clang.broadcast_shapes(*(clang.with_item(tensor.shape, dim, 1) for tensor in (input, indices)))
    input, indices = (clang.expand(t, clang.with_item(rest, dim, t.shape[dim])) for t in (input, indices))
    return prims.take_along_axis(input, wrapped(indices, input.shape[dim]), dim)


@torch_symbol("F.embedding")
def embedding(
    input: TensorProxy,
    weight: TensorProxy,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> TensorProxy:
    opaque_if(max_norm is not None or sparse, "max_norm or sparse gradients")
    return prims.take(weight, input, 0)


@composite(torch.ops.aten.embedding_dense_backward.default)
def embedding_backward(
    grad: TensorProxy, indices: TensorProxy, rows: Int, padding_idx: int, scale: bool
) -> TensorProxy:
    """The gradient of an embedding's table. With `scale` it is only described, since PyTorch counts the indices."""
    shape = rows, grad.shape[-1]
    if scale or grad.device.type != "cpu":  # on a GPU PyTorch sorts the indices, so that its sums are repeatable
        return TensorProxy(like=grad, shape=shape)
    if padding_idx >= 0:
        grad = clang.where(clang.unsqueeze(indices, -1) == padding_idx, 0, grad)
    zeros = clang.full(shape, 0, device=grad.device, dtype=grad.dtype)
    count = indices.numel()
    return prims.index_add(zeros, 0, clang.reshape(indices, (count,)), clang.reshape(grad, (count, shape[1])))


@torch_symbol("F.one_hot")
def one_hot(tensor: TensorProxy, num_classes: Int = -1) -> TensorProxy:
    opaque_if(num_classes == -1, "a number of classes that depends on data")
    classes = prims.iota(num_classes, start=0, step=1, device=tensor.device, dtype=torch.int64)
    checked = prims.take(classes, tensor, 0)  # the same values, but a class out of range raises
    return clang.convert(clang.unsqueeze(checked, -1) == classes, torch.int64)


@torch_symbol()
def scatter(input: TensorProxy, dim: int, index: TensorProxy, src: Any = None, *, value: Any = None) -> TensorProxy:
    src = value if src is None else src
    if not isinstance(src, TensorProxy):
        src = clang.full(index.shape, clang.as_dtype(src, input.dtype), device=input.device, dtype=input.dtype)
    opaque_if(clang.is_empty(index), "an empty index")
    return prims.scatter(input, _axis(input, dim, index, src), index, src)


@torch_symbol()
def scatter_add(input: TensorProxy, dim: int, index: TensorProxy, src: TensorProxy) -> TensorProxy:
    opaque_if(clang.is_empty(index), "an empty index")
    return prims.scatter_add(input, _axis(input, dim, index, src), index, src)


@torch_symbol()
def index_add(input: TensorProxy, dim: int, index: TensorProxy, source: TensorProxy, *, alpha: Any = 1) -> TensorProxy:
    scaled = source if alpha == 1 else clang.convert(source * clang.as_dtype(alpha, source.dtype), source.dtype)
    return prims.index_add(input, _axis(input, dim, index, source), index, scaled)


@torch_symbol()
def index_copy(input: TensorProxy, dim: int, index: TensorProxy, source: TensorProxy) -> TensorProxy:
    return prims.index_copy(input, _axis(input, dim, index, source), index, source)


@torch_symbol()
def index_put(input: TensorProxy, indices: Sequence[Any], values: TensorProxy, accumulate: bool = False) -> TensorProxy:
    opaque_if(any(index.dtype in (torch.bool, torch.uint8) for index in indices), "a mask")
    return prims.index_put(input, list(indices), values, accumulate)


@torch_symbol()
def slice_scatter(
    input: TensorProxy, src: TensorProxy, dim: int = 0, start: Any = None, end: Any = None, step: Int = 1
) -> TensorProxy:
    dim = _axis(input, dim)
    start, end = clang.slice_bounds(input.shape[dim], start, end)
    starts = clang.with_item([0] * input.ndim, dim, start)
    steps = clang.with_item([1] * input.ndim, dim, step)
    return prims.slice_scatter(
        input, clang.convert(src, input.dtype), starts, clang.with_item(input.shape, dim, end), steps
    )


@torch_symbol()
def select_scatter(input: TensorProxy, src: TensorProxy, dim: int, index: Int) -> TensorProxy:
    start = index + input.shape[dim] if index < 0 else index
    return slice_scatter.meta(input, clang.unsqueeze(src, dim), dim, start, start + 1)


@torch_symbol()
def sort(input: TensorProxy, dim: int = -1, descending: bool = False, *, stable: Any = False) -> Any:
    return named_results("sort", TensorProxy(like=input), TensorProxy(like=input, dtype=torch.int64))


@torch_symbol(tags=[Tag.NOT_DIFFERENTIABLE])
def argsort(input: TensorProxy, dim: int = -1, descending: bool = False, *, stable: Any = False) -> TensorProxy:
    return TensorProxy(like=input, dtype=torch.int64)


@torch_symbol()
def topk(input: TensorProxy, k: Int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    dim = _axis(input, dim)
    opaque_if(k > input.shape[dim], "more than there are")
    shape = clang.with_item(input.shape, dim, k)
    return named_results("topk", *(TensorProxy(like=input, shape=shape, dtype=d) for d in (input.dtype, torch.int64)))
