"""Less common operators, each a line or two of the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from thunder_core import Size, Symbol, TensorProxy
from thunder_core.ir import layout
from thunder_core.pytree import tree_map
from thunder_prims import clang, prims
from thunder_torch_ops.definition import in_float, opaque_if, real_only, torch_symbol, write
from thunder_torch_ops.ops import views
from thunder_torch_ops.ops.binary import logaddexp
from thunder_torch_ops.ops.creation import placement
from thunder_torch_ops.ops.joining import roll
from thunder_torch_ops.ops.random import apply_mask, keep_mask


@torch_symbol()
@in_float
def logaddexp2(input: TensorProxy, other: TensorProxy) -> TensorProxy:
    return logaddexp(input * math.log(2), other * math.log(2)) / math.log(2)


@torch_symbol("sinc", "special.sinc")
@in_float
def sinc(input: TensorProxy) -> TensorProxy:
    angle = clang.where(input == 0, 1, input) * math.pi
    return clang.where(input == 0, 1, angle.sin() / angle)


@torch_symbol()
def float_power(input: Any, exponent: Any) -> TensorProxy:
    real_only(input, exponent)
    return clang.pow(*(clang.as_dtype(operand, torch.float64) for operand in (input, exponent)))


@torch_symbol()
def rot90(input: TensorProxy, k: int = 1, dims: Sequence[int] = (0, 1)) -> TensorProxy:
    first, second = clang.canonical_dims(dims, input.ndim)
    axes_by_turns = {0: (), 1: (second,), 2: (first, second), 3: (first,)}
    flipped = prims.flip(input, axes_by_turns[int(k % 4)])
    return clang.swap_axes(flipped, first, second) if k % 2 else flipped


@torch_symbol("fft.fftshift")
def fftshift(input: TensorProxy, dim: Any = None) -> TensorProxy:
    dims = clang.reduced_dims(input, dim)
    return roll(input, [input.shape[axis] // 2 for axis in dims], dims)


@torch_symbol("fft.ifftshift")
def ifftshift(input: TensorProxy, dim: Any = None) -> TensorProxy:
    dims = clang.reduced_dims(input, dim)
    return roll(input, [(input.shape[axis] + 1) // 2 for axis in dims], dims)


@views.view_symbol("torch.meshgrid")
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[TensorProxy, ...]:
    tensors = tuple(tensors[0]) if isinstance(tensors[0], (tuple, list)) else tensors
    axes = list(range(len(tensors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [tensors[axis].numel() for axis in axes]
    return tuple(prims.broadcast_in_dim(t, shape, (axis,) * t.ndim) for t, axis in zip(tensors, axes))


@torch_symbol("torch.linspace")
def linspace(start: float, end: float, steps: int, **options: Any) -> TensorProxy:
    real_only(start, end)
    where = placement(None, 0.0, **options)
    opaque_if(isinstance(start, TensorProxy) or isinstance(end, TensorProxy), "bounds in tensors")
    opaque_if(steps < 2 or not where["dtype"].is_floating_point, "one step, or integers")
    index = clang.convert(prims.iota(steps, start=0, step=1, device=where["device"], dtype=torch.int64), torch.float64)
    step = (end - start) / (steps - 1)
    return clang.convert(
        clang.where(index < steps // 2, start + step * index, end - step * (steps - 1 - index)), where["dtype"]
    )


@torch_symbol()
def trace(input: TensorProxy) -> TensorProxy:
    return clang.sum(clang.where(clang.positions(input, 0) == clang.positions(input, 1), input, False))


@torch_symbol()
def diag_embed(input: TensorProxy, offset: int = 0, dim1: int = -2, dim2: int = -1) -> TensorProxy:
    opaque_if(offset != 0, "another diagonal")
    columns = clang.unsqueeze(input, -1)
    square = clang.expand(columns, (*input.shape, input.shape[-1]))
    matrices = clang.where(clang.positions(square, -1) == clang.positions(square, -2), square, False)
    return clang.movedim(matrices, (-2, -1), (dim1, dim2))


@torch_symbol("linalg.cross")
def linalg_cross(input: TensorProxy, other: TensorProxy, *, dim: int = -1) -> TensorProxy:
    a, b = clang.broadcast(input, other)
    opaque_if(a.shape[dim] != 3 or a.dtype != b.dtype, "vectors of another length or dtype")
    return roll(a, -1, dim) * roll(b, 1, dim) - roll(a, 1, dim) * roll(b, -1, dim)


@torch_symbol()
def cross(input: TensorProxy, other: TensorProxy, dim: int | None = None) -> TensorProxy:
    if dim is None:
        dim = next((axis for axis, size in enumerate(input.shape) if size == 3), -1)
    return linalg_cross.meta(input, other, dim=dim)


@torch_symbol()
def tensordot(a: TensorProxy, b: TensorProxy, dims: Any = 2) -> TensorProxy:
    dims = int(dims) if isinstance(dims, Size) else dims
    left, right = (range(a.ndim - dims, a.ndim), range(dims)) if isinstance(dims, int) else dims
    left = clang.canonical_dims(list(left), a.ndim)
    right = clang.canonical_dims(list(right), b.ndim)
    opaque_if(any(a.shape[i] != b.shape[j] for i, j in zip(left, right, strict=True)), "broadcasting")
    a = clang.movedim(a, left, list(range(-len(left), 0)))
    b = clang.movedim(b, right, list(range(len(right))))
    rows = a.shape[: a.ndim - len(left)]
    inner = b.shape[: len(right)]
    columns = b.shape[len(right) :]
    m, k, n = (math.prod(sizes) for sizes in (rows, inner, columns))
    return clang.reshape(prims.matmul(clang.reshape(a, (m, k)), clang.reshape(b, (k, n))), (*rows, *columns))


@torch_symbol("F.pixel_unshuffle", "torch.pixel_unshuffle")
def pixel_unshuffle(input: TensorProxy, downscale_factor: int) -> TensorProxy:
    *batch, channels, height, width = input.shape
    n = downscale_factor
    blocks = clang.reshape(input, (math.prod(batch), channels, height // n, n, width // n, n))
    return clang.reshape(clang.permute(blocks, (0, 1, 3, 5, 2, 4)), (*batch, channels * n * n, height // n, width // n))


@torch_symbol("F.dropout2d")
def dropout2d(input: TensorProxy, p: float = 0.5, training: bool = True, inplace: bool = False) -> TensorProxy:
    opaque_if(input.ndim != 4 or not 0 < p < 1 or not training, "no batch, or nothing to draw")
    result = apply_mask(
        input, clang.expand(keep_mask((*input.shape[:2], 1, 1), 1 - p, input.device), input.shape), 1 / (1 - p)
    )
    return write(result, input) if inplace else result


def _copying(view: Symbol) -> Symbol:
    def meta(*args: Any, **kwargs: Any) -> Any:
        return tree_map(
            lambda result: prims.restride(result, layout.contiguous_strides(result.shape)), view.meta(*args, **kwargs)
        )

    meta.__name__ = f"{view.name}_copy"
    return torch_symbol()(meta)


for _view in (views.expand, views.permute, views.transpose, views.t, views.squeeze, views.unsqueeze, views.narrow):
    _copying(_view)
