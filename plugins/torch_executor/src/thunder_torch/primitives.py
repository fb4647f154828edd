"""Each primitive as a call of PyTorch. A function here does what the primitive of its name is documented to do.

Views are taken with `reshape`, never `view`, so that a tensor whose strides are not its proxy's still works.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_core.ir import layout
from thunder_core.private import is_hooked_view
from thunder_torch.philox import uniform_philox
from thunder_torch.private import takes_new_history

_SAME_NAME = """
    abs neg sign reciprocal sqrt rsqrt ceil floor round trunc exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos
    atan sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma digamma polygamma signbit add sub mul pow remainder
    bitwise_not bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift where reshape squeeze detach
    flip cat cumsum matmul argmax argmin index_add index_copy scatter scatter_add
"""
_TENSORS_ONLY = ("maximum", "minimum", "atan2", "copysign", "nextafter", "fmod")
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def _on_tensors(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Any, Any], Tensor]:
    """Let a function of two tensors take a number for either."""

    def run(a: Any, b: Any) -> Tensor:
        a = a if isinstance(a, Tensor) else b.new_full((), a)
        return function(a, b if isinstance(b, Tensor) else a.new_full((), b))

    run.__name__ = function.__name__
    return run


def _comparison(name: str, mirrored: str) -> Callable[[Any, Any], Tensor]:
    compare = getattr(torch, name)
    mirror = getattr(torch, mirrored)
    return lambda a, b: compare(a, b) if isinstance(a, Tensor) else mirror(b, a)


def _reduction(function: Callable[..., Tensor]) -> Callable[[Tensor, Sequence[int]], Tensor]:
    return lambda a, dims: function(a, dims).to(a.dtype) if dims else a.clone(memory_format=torch.contiguous_format)


def _prod(a: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in sorted(dims, reverse=True):
        a = a.prod(dim)
    return a


def div(a: Any, b: Any) -> Tensor:
    tensor = a if isinstance(a, Tensor) else b
    return torch.div(a, b, rounding_mode=None if tensor.is_floating_point() or tensor.is_complex() else "trunc")


def var_mean(a: Tensor, dims: Sequence[int], *, correction: float) -> tuple[Tensor, Tensor]:
    if not dims:
        a = a.unsqueeze(-1)
        dims = (-1,)
    return torch.var_mean(a, tuple(dims), correction=correction)


def iota(length: int, *, start: int, step: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.arange(start, start + length * step, step, device=device, dtype=dtype)


def uniform(shape: Sequence[int], low: float, high: float, *, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, device=device, dtype=dtype).uniform_(low, high)


def philox_seed(device: torch.device) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (), device=device)


def broadcast_in_dim(a: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    if dims and dims[0] != len(shape) - len(dims):
        a = a[tuple(slice(None) if axis in dims else None for axis in range(len(shape)))]
    return a.expand(shape)


def slice_of(a: Tensor, starts: Sequence[int], ends: Sequence[int], steps: Sequence[int]) -> Tensor:
    return a[tuple(map(slice, starts, ends, steps))]


def as_strided(a: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return a.as_strided(shape, strides, a.storage_offset() + offset)


def restride(a: Tensor, strides: Sequence[int]) -> Tensor:
    return a.new_empty_strided(a.shape, strides).copy_(a)


class _WithHistory(torch.autograd.Function):
    """An alias of `value` whose gradient goes to `history`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, history: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def with_history(value: Tensor, history: Tensor) -> Tensor:
    result: Tensor = _WithHistory.apply(value, history) if torch.is_grad_enabled() else value
    return result


def pad(a: Tensor, value: Any, padding: Sequence[tuple[int, int]]) -> Tensor:
    return torch.constant_pad_nd(a, [count for pair in reversed(padding) for count in pair], value)


def slice_scatter(a: Tensor, source: Tensor, *bounds: Sequence[int]) -> Tensor:
    result = a.clone()
    slice_of(result, *bounds).copy_(source)
    return result


def as_strided_scatter(a: Tensor, source: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    result = restride(a, a.stride())
    result.as_strided(shape, strides, offset).copy_(source)
    return result


def take(a: Tensor, index: Tensor, dim: int) -> Tensor:
    taken = a.index_select(dim, index.reshape(-1))
    return taken.reshape((*a.shape[:dim], *index.shape, *a.shape[dim + 1 :]))


def overlaps(written: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    tensors = (*written, *others)
    storages = sorted((storage.data_ptr(), storage.nbytes()) for storage in map(Tensor.untyped_storage, tensors))
    if all(start + size <= following for (start, size), (following, _) in itertools.pairwise(storages)):
        return False
    return any(position < len(written) for position in layout.overlapping(tensors))


def has_hooked_view(tensors: Sequence[Tensor]) -> bool:
    return any(map(is_hooked_view, tensors))


def require_writable(tensors: Sequence[Tensor]) -> None:
    if not all(map(takes_new_history, tensors)):
        raise RuntimeError("Autograd does not allow an in-place operation on this view")


def require_in_range(index: Tensor, low: int, high: int) -> None:
    count = index.numel()
    if count == 0:
        return
    extremes = (index.item(),) if count == 1 else map(Tensor.item, index.aminmax())
    for value in extremes:
        if not low <= value < high:
            raise IndexError(f"index {value} is out of bounds for a dimension with size {high}")


class _TakeHistory(torch.autograd.Function):
    """Makes autograd treat `a` as overwritten by `source`, without writing to it."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, source: Tensor) -> Tensor:
        ctx.mark_dirty(a)
        return a

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        return torch.zeros_like(grad) if ctx.needs_input_grad[0] else None, grad


def take_history(a: Tensor, source: Tensor) -> None:
    if torch.is_grad_enabled():
        _TakeHistory.apply(a, source)


IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **{name: _on_tensors(getattr(torch, name)) for name in _TENSORS_ONLY},
    **{name: _comparison(name, mirrored) for name, mirrored in _MIRRORED.items()},
    **{f"{name}_": getattr(Tensor, f"{name}_") for name in ("index_add", "index_copy", "scatter", "scatter_add")},
    **{
        function.__name__: function
        for function in (
            div, var_mean, iota, uniform, philox_seed, uniform_philox, broadcast_in_dim, as_strided, restride,
            with_history, pad, slice_scatter, as_strided_scatter, take, overlaps, require_writable, require_in_range,
            take_history, has_hooked_view,
        )
    },
    "overwriting": lambda value, old: old.clone().copy_(value) if torch.is_grad_enabled() else value,
    "real": lambda a: a.real.clone(),
    "imag": lambda a: a.imag.clone(),
    "conj": torch.conj_physical,
    "zeta": torch.special.zeta,
    "convert_element_type": lambda a, dtype: a.to(dtype, copy=True),
    "device_put": lambda a, device: a.to(device, copy=True),
    "full": torch.full,
    "randn": torch.randn,
    "transpose": torch.permute,
    "slice": slice_of,
    "take_along_axis": lambda a, index, dim: a.gather(dim, index),
    "index_put": torch.ops.aten.index_put.default,  # `torch.index_put` takes no None
    "index_put_": torch.ops.aten.index_put_.default,
    "copy_": lambda source, destination: destination.copy_(source),
    "sum": _reduction(torch.sum),
    "prod": _reduction(_prod),
    "amax": _reduction(torch.amax),
    "amin": _reduction(torch.amin),
    "linear": torch.nn.functional.linear,
    "item": lambda a, example: a.item(),
    "integer_item": lambda a, example: a.item(),
    "size_of": lambda a, dim, example: a.shape[dim] if dim < a.ndim else 0,
    "shape_of": Tensor.size,
    "offset_of": Tensor.storage_offset,
}  # fmt: skip
