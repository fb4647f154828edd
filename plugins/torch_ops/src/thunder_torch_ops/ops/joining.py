"""Operators that join, repeat and rearrange elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from thunder_core import TensorProxy
from thunder_core.ir.sizes import Int, known_equal
from thunder_prims import clang, prims
from thunder_torch_ops.definition import opaque_if, shape_argument, torch_symbol
from thunder_torch_ops.ops.views import atleast_1d, atleast_2d, atleast_3d


@torch_symbol("torch.cat", "torch.concat", "torch.concatenate")
def cat(tensors: Sequence[TensorProxy], dim: int = 0, *, axis: int | None = None) -> TensorProxy:
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    # A tensor of shape (0,) may join any others.
    model = max(tensors, key=lambda tensor: tensor.ndim)
    dim = dim if axis is None else axis
    opaque_if(model.ndim == 1 and not -1 <= dim < 1, "an axis that only empty tensors may be joined along")
    dim = clang.canonical_dim(dim, model.ndim)
    parts = [
        t for t in tensors if t.requires_grad or t is model or not known_equal(t.shape[0] if t.ndim == 1 else 1, 0)
    ]
    parts = [t if t.ndim == model.ndim else clang.reshape(t, clang.with_item(model.shape, dim, 0)) for t in parts]
    return prims.cat([clang.convert(part, dtype) for part in parts], dim)


@torch_symbol("torch.stack")
def stack(tensors: Sequence[TensorProxy], dim: int = 0) -> TensorProxy:
    return cat.meta([clang.unsqueeze(tensor, dim) for tensor in tensors], dim)


@torch_symbol("torch.hstack")
def hstack(tensors: Sequence[TensorProxy]) -> TensorProxy:
    return cat([atleast_1d(tensor) for tensor in tensors], int(tensors[0].ndim > 1))


@torch_symbol("torch.vstack", "torch.row_stack")
def vstack(tensors: Sequence[TensorProxy]) -> TensorProxy:
    return cat([atleast_2d(tensor) for tensor in tensors], 0)


@torch_symbol("torch.dstack")
def dstack(tensors: Sequence[TensorProxy]) -> TensorProxy:
    return cat([atleast_3d(tensor) for tensor in tensors], 2)


@torch_symbol("torch.column_stack")
def column_stack(tensors: Sequence[TensorProxy]) -> TensorProxy:
    return cat([t if t.ndim > 1 else clang.reshape(t, (t.numel(), 1)) for t in tensors], 1)


@torch_symbol("Tensor.flip", "torch.flip")
def flip(input: TensorProxy, *axes: Any, dims: Any = None) -> TensorProxy:
    return prims.flip(input, clang.canonical_dims(shape_argument(axes, dims), input.ndim) if input.ndim else ())


@torch_symbol()
def fliplr(input: TensorProxy) -> TensorProxy:
    return flip(input, 1)


@torch_symbol()
def flipud(input: TensorProxy) -> TensorProxy:
    return flip(input, 0)


@torch_symbol()
def roll(input: TensorProxy, shifts: Any, dims: Any = ()) -> TensorProxy:
    shifts, dims = (value if isinstance(value, (tuple, list)) else (value,) for value in (shifts, dims))
    if not dims or dims == (None,):
        return clang.reshape(roll.meta(clang.reshape(input, (input.numel(),)), shifts, 0), input.shape)
    if clang.is_empty(input):
        return input
    for shift, dim in zip(shifts, dims):
        cut = -shift % input.shape[dim]
        part = functools.partial(clang.slice_in_dim, input, dim=dim)
        input = prims.cat([part(cut, None), part(None, cut)], clang.canonical_dim(dim, input.ndim))
    return input


def _copied_out(input: TensorProxy, spread: Sequence[Int], axes: Sequence[int], shape: Sequence[Int]) -> TensorProxy:
    """Broadcast to `spread`, with the input on `axes`, and lay the result out as `shape`."""
    return clang.reshape(clang.contiguous(prims.broadcast_in_dim(input, tuple(spread), tuple(axes))), shape)


@torch_symbol("Tensor.repeat")
def repeat(input: TensorProxy, *counts: Any, repeats: Any = None) -> TensorProxy:
    counts = shape_argument(counts, repeats)
    input = clang.reshape(input, (*[1] * (len(counts) - input.ndim), *input.shape))
    pairs = list(zip(counts, input.shape))
    spread = [size for pair in pairs for size in pair]
    return _copied_out(input, spread, range(1, len(spread), 2), [count * size for count, size in pairs])


@torch_symbol("Tensor.tile", "torch.tile")
def tile(input: TensorProxy, *counts: Any, dims: Any = None) -> TensorProxy:
    counts = shape_argument(counts, dims)
    return repeat.meta(input, (*[1] * (input.ndim - len(counts)), *counts))


@torch_symbol()
def repeat_interleave(
    input: TensorProxy, repeats: Int, dim: int | None = None, *, output_size: Any = None
) -> TensorProxy:
    opaque_if(isinstance(repeats, TensorProxy), "counts in a tensor")
    if dim is None:
        input = clang.reshape(input, (input.numel(),))
        dim = 0
    dim = clang.canonical_dim(dim, input.ndim)
    spread = (*input.shape[: dim + 1], repeats, *input.shape[dim + 1 :])
    axes = [axis for axis in range(len(spread)) if axis != dim + 1]
    return _copied_out(input, spread, axes, clang.with_item(input.shape, dim, input.shape[dim] * repeats))


@torch_symbol("F.pad")
def pad(input: TensorProxy, pad: Sequence[Int], mode: str = "constant", value: Any = None) -> TensorProxy:
    pairs = [*[(0, 0)] * (input.ndim - len(pad) // 2), *reversed(list(zip(pad[::2], pad[1::2])))]
    if mode != "constant":
        return _pad_from_edges(input, pairs, mode)
    for dim, (before, after) in enumerate(pairs):
        if before < 0 or after < 0:
            opaque_if(input.shape[dim] + min(before, 0) + min(after, 0) < 0, "more cut off than there is")
            input = clang.slice_in_dim(input, max(-before, 0), input.shape[dim] + min(after, 0), dim=dim)
    padding = tuple((max(before, 0), max(after, 0)) for before, after in pairs)
    return prims.pad(input, clang.as_dtype(0 if value is None else value, input.dtype), padding)


def _pad_from_edges(input: TensorProxy, pairs: list[tuple[Int, Int]], mode: str) -> TensorProxy:
    for dim, (before, after) in enumerate(pairs):
        opaque_if(before < 0 or after < 0, "negative padding")
        if before == 0 and after == 0:
            continue
        size = input.shape[dim]
        part = functools.partial(clang.slice_in_dim, input, dim=dim)
        opaque_if(
            mode != "replicate" and max(before, after) + (mode == "reflect") > size, "padding wider than the input"
        )
        if mode == "reflect":
            edges = [prims.flip(edge, (dim,)) for edge in (part(1, before + 1), part(size - 1 - after, size - 1))]
        elif mode == "circular":
            edges = [part(size - before, size), part(0, after)]
        else:
            ends = (part(0, 1), before), (part(size - 1, size), after)
            edges = [clang.expand(end, clang.with_item(input.shape, dim, count)) for end, count in ends]
        input = prims.cat([edges[0], input, edges[1]], dim)
    return input


@torch_symbol("torch.constant_pad_nd")
def constant_pad_nd(input: TensorProxy, padding: Sequence[Int], value: Any = 0) -> TensorProxy:
    return pad.meta(input, padding, "constant", value)


@torch_symbol()
def tril(input: TensorProxy, diagonal: Int = 0) -> TensorProxy:
    return clang.where(clang.positions(input, -1) - clang.positions(input, -2) <= diagonal, input, False)


@torch_symbol()
def triu(input: TensorProxy, diagonal: Int = 0) -> TensorProxy:
    return clang.where(clang.positions(input, -1) - clang.positions(input, -2) >= diagonal, input, False)


@torch_symbol()
def diff(input: TensorProxy, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> TensorProxy:
    opaque_if(n == 0, "no difference")
    if prepend is not None or append is not None:
        input = cat([part for part in (prepend, input, append) if part is not None], dim)
    for _ in range(n):
        later = clang.slice_in_dim(input, 1, None, dim=dim)
        earlier = clang.slice_in_dim(input, None, -1, dim=dim)
        input = later ^ earlier if input.dtype is torch.bool else later - earlier
    return input


@torch_symbol("F.pixel_shuffle", "torch.pixel_shuffle")
def pixel_shuffle(input: TensorProxy, upscale_factor: int) -> TensorProxy:
    *batch, channels, height, width = input.shape
    n = upscale_factor
    channels = channels // upscale_factor**2
    blocks = clang.reshape(input, (math.prod(batch), channels, n, n, height, width))
    return clang.reshape(clang.permute(blocks, (0, 1, 4, 2, 5, 3)), (*batch, channels, height * n, width * n))
