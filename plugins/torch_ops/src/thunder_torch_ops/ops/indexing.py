"""Python's subscripts on tensors, as NumPy's rules define them."""

from __future__ import annotations

from typing import Any

import torch

from thunder_core import Size, Tag, TensorProxy
from thunder_core.ir.sizes import Int, known_equal
from thunder_prims import clang, prims
from thunder_prims.tags import OperatorTag
from thunder_torch_ops.definition import opaque_if, torch_symbol, write


def _is_mask(part: Any) -> bool:
    return isinstance(part, TensorProxy) and part.dtype is torch.bool


def _parts(index: Any, ndim: int) -> list[Any]:
    """The index with its ellipsis written out, so that it covers every axis."""
    parts = list(index) if type(index) is tuple else [index]
    for part in parts:
        known = part is None or part is Ellipsis or isinstance(part, (int, Size, slice, TensorProxy))
        opaque_if(not known or isinstance(part, bool), f"a {type(part).__name__} as an index")
        if isinstance(part, TensorProxy) and part.dtype not in (torch.int64, torch.int32):
            opaque_if(part.dtype is torch.uint8 or not part.ndim, "a byte or 0-d index")
    covered = sum(part.ndim if _is_mask(part) else 1 for part in parts if part is not None and part is not Ellipsis)
    opaque_if(covered > ndim, "too many indices")
    position = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    return [*parts[:position], *[slice(None)] * (ndim - covered), *parts[position + 1 :]]


def _basic(input: TensorProxy, index: Any) -> tuple[TensorProxy, list[TensorProxy | None]]:
    """The view that numbers, slices and `None` select, and for its axes the tensors that remain to be applied."""
    bounds: list[tuple[Int, Int, Int]] = []
    shape: list[Int] = []
    tensors: list[TensorProxy | None] = []
    for part in _parts(index, input.ndim):
        if part is None:
            shape.append(1)
            tensors.append(None)
            continue
        size = input.shape[len(bounds)]
        if isinstance(part, slice):
            opaque_if(
                any(isinstance(bound, TensorProxy) for bound in (part.start, part.stop, part.step)), "tensor bounds"
            )
            start, end = clang.slice_bounds(size, part.start, part.stop)
            step = 1 if part.step is None else part.step
            opaque_if(step <= 0, "a step that is not positive")
            bounds.append((start, end, step))
            shape.append((end - start + step - 1) // step)
            tensors.append(None)
        elif isinstance(part, TensorProxy):
            sizes = input.shape[len(bounds) :][: part.ndim if _is_mask(part) else 1]
            bounds += [(0, size, 1) for size in sizes]
            shape += sizes
            tensors.append(part)
        else:
            start = part + size if part < 0 else part
            opaque_if(not 0 <= start < size, "out of range")
            bounds.append((start, start + 1, 1))
    whole = (
        end is size and known_equal(start, 0) and step == 1 for (start, end, step), size in zip(bounds, input.shape)
    )
    if not all(whole):
        input = prims.slice(input, *zip(*bounds))
    return clang.reshape(input, shape), tensors


def wrapped(index: TensorProxy, size: Int) -> TensorProxy:
    """An int64 index with its negative entries counted from the end. One that is too negative stays negative."""
    index = clang.convert(index, torch.int64)
    return clang.where(index < 0, index + size, index)


def _advanced(input: TensorProxy, tensors: list[TensorProxy | None]) -> TensorProxy:
    used = {axis: index for axis, index in enumerate(tensors) if index is not None}
    opaque_if(any(map(_is_mask, used.values())), "a mask, whose result depends on data")
    opaque_if(any(index.device != input.device for index in used.values()), "an index on another device")
    axes = list(used)
    if len(axes) == 1:
        return prims.take(input, wrapped(used[axes[0]], input.shape[axes[0]]), axes[0])
    # The indexed axes merge into one. An index out of range on any of them must be out of range for that one too.
    flat = 0
    valid = True
    merged = 1
    for axis, index in used.items():
        size = input.shape[axis]
        index = wrapped(index, size)
        flat = flat * size + index
        valid = valid & (index >= 0) & (index < size)
        merged = merged * size
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    input = clang.movedim(input, axes, list(range(first, first + len(axes))))
    input = clang.reshape(input, (*input.shape[:first], merged, *input.shape[first + len(axes) :]))
    return prims.take(input, clang.where(valid, flat, -1), first)  # type: ignore[arg-type]


@torch_symbol("Tensor.__getitem__", tags=[Tag.VIEW])
def getitem(input: TensorProxy, index: Any) -> TensorProxy:
    view, tensors = _basic(input, index)
    return _advanced(view, tensors) if any(tensor is not None for tensor in tensors) else view


@torch_symbol("Tensor.__setitem__", tags=[OperatorTag.SELECTIVE])
def setitem(input: TensorProxy, index: Any, value: Any) -> None:
    view, tensors = _basic(input, index)
    while tensors and tensors[-1] is None:
        tensors.pop()
    if not tensors:
        write(value, view)
        return
    value = clang.as_dtype(value, input.dtype)
    mask = tensors[-1]
    alone = all(tensor is None for tensor in tensors[:-1])
    if mask is not None and _is_mask(mask) and alone and not (isinstance(value, TensorProxy) and value.ndim):
        trailing = view.ndim - mask.ndim - len(tensors) + 1
        write(clang.where(clang.reshape(mask, (*mask.shape, *[1] * trailing)), value, view), view)
        return
    if not isinstance(value, TensorProxy):
        value = clang.full((), value, device=input.device, dtype=input.dtype)
    opaque_if(any(map(_is_mask, tensors)) or value.ndim > view.ndim, "a mask, or a value with more axes")
    write(prims.index_put(view, tensors, value, False), view)
