"""Operators that give views."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from thunder_core import Symbol, Tag, TensorProxy
from thunder_core.ir import layout
from thunder_core.ir.sizes import Int
from thunder_prims import clang, prims
from thunder_prims.prims.views import view_of, view_strides
from thunder_torch_ops.definition import adapt, adapter, language, opaque_if, shape_argument, torch_symbol


def view_symbol(*names: str, **fields: Any) -> Callable[[Callable[..., Any]], Symbol]:
    """`torch_symbol` for an operator whose result may share its input's memory."""
    return torch_symbol(*names, tags=[Tag.VIEW], **fields)


def _view_or_copy(input: TensorProxy, shape: Sequence[Int]) -> TensorProxy:
    """Reshape as a view where eager does, and as a copy elsewhere.

    A write shows which of the two it is. So a copy holds only for the sizes for which eager makes one too.
    """
    result = clang.reshape(input, shape)
    if result.storage is not input.storage:
        view_strides(input, result.shape, exactly=True)
    return result


@view_symbol("Tensor.reshape", "torch.reshape")
def reshape(input: TensorProxy, *sizes: Any, shape: Any = None) -> TensorProxy:
    return _view_or_copy(input, shape_argument(sizes, shape))


@adapter("Tensor.view")
def view(input: TensorProxy, *sizes: Any, size: Any = None) -> TensorProxy:
    """`Tensor.view`. It runs as `reshape`, which also works if an executor has given the input other strides."""
    shape = shape_argument(sizes, size)
    opaque_if(view_strides(input, clang.infer_shape(shape, input.numel())) is None, "strides that allow no view")
    return reshape(input, *shape) if shape else reshape(input, ())


adapt(lambda input, other: view(input, other.shape), "Tensor.view_as")
adapt(lambda input, other: reshape(input, other.shape), "Tensor.reshape_as")


@view_symbol()
def flatten(input: TensorProxy, start_dim: int = 0, end_dim: int = -1) -> TensorProxy:
    first, last = clang.canonical_dims((start_dim, end_dim), input.ndim)
    merged = math.prod(input.shape[first : last + 1])
    return _view_or_copy(input, (*input.shape[:first], merged, *input.shape[last + 1 :]))


@view_symbol()
def unflatten(input: TensorProxy, dim: int, sizes: Sequence[Int]) -> TensorProxy:
    dim = clang.canonical_dim(dim, input.ndim)
    sizes = clang.infer_shape(sizes, input.shape[dim])
    return clang.reshape(input, (*input.shape[:dim], *sizes, *input.shape[dim + 1 :]))


@view_symbol()
def ravel(input: TensorProxy) -> TensorProxy:
    layout.decide_same_layout(input.shape, input.strides, layout.contiguous_strides(input.shape))
    return clang.reshape(clang.contiguous(input), (input.numel(),))


@view_symbol()
def squeeze(input: TensorProxy, *dims: Any, dim: Any = None) -> TensorProxy:
    given = (dim,) if isinstance(dim, int) else shape_argument(dims, dim)
    axes = clang.canonical_dims(given, input.ndim) if dims or dim is not None else range(input.ndim)
    return clang.squeeze(input, [axis for axis in axes if input.ndim and input.shape[axis] == 1])


@view_symbol()
def unsqueeze(input: TensorProxy, dim: int) -> TensorProxy:
    return clang.unsqueeze(input, dim)


@view_symbol("Tensor.expand", "broadcast_to")
def expand(input: TensorProxy, *sizes: Any, size: Any = None) -> TensorProxy:
    shape = shape_argument(sizes, size)
    return clang.expand(input, [input.shape[i - len(shape)] if n == -1 else n for i, n in enumerate(shape)])


adapt(lambda input, other: expand(input, other.shape), "Tensor.expand_as")


@view_symbol("torch.broadcast_tensors")
def broadcast_tensors(*tensors: TensorProxy) -> tuple[TensorProxy, ...]:
    return tuple(clang.broadcast(*tensors))


@view_symbol("Tensor.permute", "torch.permute")
def permute(input: TensorProxy, *axes: Any, dims: Any = None) -> TensorProxy:
    return clang.permute(input, shape_argument(axes, dims))


@view_symbol("transpose", "swapdims", "swapaxes")
def transpose(input: TensorProxy, dim0: int, dim1: int) -> TensorProxy:
    opaque_if(not input.ndim and not {dim0, dim1} <= {0, -1}, "an axis out of range")
    return clang.swap_axes(input, dim0, dim1) if input.ndim else input


@view_symbol()
def t(input: TensorProxy) -> TensorProxy:
    return clang.permute(input, tuple(range(input.ndim))) if input.ndim < 2 else clang.swap_axes(input, 0, 1)


@view_symbol("movedim", "moveaxis")
def movedim(input: TensorProxy, source: Any, destination: Any) -> TensorProxy:
    return clang.movedim(input, source, destination) if input.ndim else input


@view_symbol()
def detach(input: TensorProxy) -> TensorProxy:
    return prims.detach(input)


@view_symbol()
def narrow(input: TensorProxy, dim: int, start: Int, length: Int) -> TensorProxy:
    opaque_if(isinstance(start, TensorProxy), "a tensor as the start")
    start = start + input.shape[dim] if start < 0 else start
    opaque_if(start < 0 or length < 0 or start + length > input.shape[dim], "out of range")
    return clang.slice_in_dim(input, start, start + length, dim=dim)


@view_symbol()
def select(input: TensorProxy, dim: int, index: Int) -> TensorProxy:
    return clang.squeeze(narrow.meta(input, dim, index, 1), dim)


def _pieces(input: TensorProxy, lengths: Sequence[Int], dim: int) -> tuple[TensorProxy, ...]:
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return tuple(clang.slice_in_dim(input, start, end, dim=dim) for start, end in bounds)


@view_symbol("split", "split_with_sizes")
def split(
    tensor: TensorProxy, split_size_or_sections: Any = None, dim: int = 0, **aliases: Any
) -> tuple[TensorProxy, ...]:
    lengths = aliases.get("split_size", aliases.get("split_sizes", split_size_or_sections))
    size = tensor.shape[dim]
    if not isinstance(lengths, (tuple, list)):
        count = int((size + lengths - 1) // lengths) if size != 0 else 1
        lengths = [*[lengths] * (count - 1), size - lengths * (count - 1)]
    opaque_if(sum(lengths) != size, "lengths that do not add up")
    return _pieces(tensor, lengths, dim)


@view_symbol()
def chunk(input: TensorProxy, chunks: int, dim: int = 0) -> tuple[TensorProxy, ...]:
    size = input.shape[dim]
    opaque_if(size == 0, "an empty axis")
    return split.meta(input, (size + chunks - 1) // chunks, dim)


@view_symbol()
def tensor_split(input: TensorProxy, sections: Any, dim: int = 0) -> tuple[TensorProxy, ...]:
    if isinstance(sections, (tuple, list)):
        return tuple(clang.slice_in_dim(input, *bounds, dim=dim) for bounds in itertools.pairwise((0, *sections, None)))
    opaque_if(isinstance(sections, TensorProxy), "sections in a tensor")
    size = input.shape[dim]
    return _pieces(input, [size // sections + (i < size % sections) for i in range(sections)], dim)


@view_symbol()
def unbind(input: TensorProxy, dim: int = 0) -> tuple[TensorProxy, ...]:
    return tuple(select.meta(input, dim, index) for index in range(input.shape[dim]))


@view_symbol()
def hsplit(input: TensorProxy, sections: Any) -> tuple[TensorProxy, ...]:
    return tensor_split.meta(input, sections, int(input.ndim > 1))


@view_symbol()
def vsplit(input: TensorProxy, sections: Any) -> tuple[TensorProxy, ...]:
    return tensor_split.meta(input, sections, 0)


@view_symbol()
def dsplit(input: TensorProxy, sections: Any) -> tuple[TensorProxy, ...]:
    return tensor_split.meta(input, sections, 2)


@view_symbol("torch.atleast_1d")
def atleast_1d(input: TensorProxy) -> TensorProxy:
    opaque_if(not isinstance(input, TensorProxy), "a list of tensors")
    return input if input.ndim else clang.reshape(input, (1,))


@view_symbol("torch.atleast_2d")
def atleast_2d(input: TensorProxy) -> TensorProxy:
    opaque_if(not isinstance(input, TensorProxy), "a list of tensors")
    return clang.reshape(input, (*[1] * (2 - input.ndim), *input.shape))


@view_symbol("torch.atleast_3d")
def atleast_3d(input: TensorProxy) -> TensorProxy:
    opaque_if(not isinstance(input, TensorProxy), "a list of tensors")
    return input if input.ndim >= 3 else clang.unsqueeze(atleast_2d.meta(input), -1)


@view_symbol("Tensor.unfold")
def unfold(input: TensorProxy, dimension: int, size: Int, step: Int) -> TensorProxy:
    opaque_if(input.ndim == 0, "no axis")
    dim = clang.canonical_dim(dimension, input.ndim)
    shape = clang.with_item(input.shape, dim, (input.shape[dim] - size) // step + 1)
    strides = clang.with_item(input.strides, dim, input.strides[dim] * step)
    return view_of(input, (*shape, size), (*strides, input.strides[dim]))


@view_symbol()
def diagonal(input: TensorProxy, offset: int = 0, dim1: int = 0, dim2: int = 1) -> TensorProxy:
    rows, columns = clang.canonical_dims((dim1, dim2), input.ndim)
    skip_rows = max(-offset, 0)
    skip_columns = max(offset, 0)
    length = max(min(input.shape[rows] - skip_rows, input.shape[columns] - skip_columns), 0)
    kept = [axis for axis in range(input.ndim) if axis not in (rows, columns)]
    strides = (*(input.strides[axis] for axis in kept), input.strides[rows] + input.strides[columns])
    start = skip_rows * input.strides[rows] + skip_columns * input.strides[columns] if length else 0
    return view_of(input, (*(input.shape[axis] for axis in kept), length), strides, start)


language.properties["T"] = lambda a: permute(a, tuple(reversed(range(a.ndim))))
language.properties["mT"] = lambda a: transpose(a, -2, -1)
