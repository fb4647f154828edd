"""Operators that make tensors, and that change their dtype, device or layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core import NumberProxy, Size, Symbol, TensorProxy
from thunder_core.ir import layout
from thunder_core.ir.proxies import pytype
from thunder_core.ir.sizes import Int
from thunder_prims import clang, prims
from thunder_prims.dtypes import is_inexact, to_dtype
from thunder_prims.prims.copies import suggested_order
from thunder_torch_ops.definition import adapt, adapter, opaque_if, shape_argument, torch_symbol

__all__ = ["strides_for"]

_NEUTRAL_OPTIONS = {
    "layout": (None, torch.strided),
    "requires_grad": (False,),
    "pin_memory": (None, False),
    "generator": (None,),
}


def resolve_device(device: Any) -> torch.device:
    """The device that a factory's argument means, with its index."""
    device = torch.get_default_device() if device is None else torch.device(device)
    return device if device.type == "cpu" or device.index is not None else torch.empty(0, device=device).device


def placement(
    like: TensorProxy | None, default: Any, dtype: Any = None, device: Any = None, **rest: Any
) -> dict[str, Any]:
    """The `dtype` and `device` that a factory's keywords ask for. `default` has the dtype to use without `like`."""
    for name, value in rest.items():
        opaque_if(value not in _NEUTRAL_OPTIONS[name], f"{name}={value}")
    dtype = (default if like is None else like) if dtype is None else dtype
    return {
        "dtype": torch.float64 if dtype is float else to_dtype(dtype),
        "device": like.device if like is not None and device is None else resolve_device(device),
    }


def strides_for(a: TensorProxy, memory_format: torch.memory_format | None) -> tuple[Int, ...]:
    """The strides of a copy of `a` in this memory format."""
    if memory_format in (None, torch.preserve_format):
        return layout.preserved_strides(a.shape, a.strides)
    if memory_format is torch.contiguous_format:
        return layout.contiguous_strides(a.shape)
    return layout.dense_strides(a.shape, [1, *range(a.ndim - 1, 1, -1), 0])


def _filled(shape: Sequence[Int], value: Any, where: dict[str, Any]) -> TensorProxy:
    opaque_if(isinstance(value, TensorProxy), "a tensor as the value")
    return clang.full(shape, clang.as_dtype(value, where["dtype"]), **where)


@torch_symbol("torch.full")
def full(size: Sequence[Int], fill_value: Any, **options: Any) -> TensorProxy:
    return _filled(shape_argument((size,)), fill_value, placement(None, fill_value, **options))


@torch_symbol("torch.full_like")
def full_like(input: TensorProxy, fill_value: Any, *, memory_format: Any = None, **options: Any) -> TensorProxy:
    filled = _filled(input.shape, fill_value, placement(input, None, **options))
    return clang.with_strides(filled, strides_for(input, memory_format))


@torch_symbol("Tensor.new_full")
def new_full(input: TensorProxy, size: Sequence[Int], fill_value: Any, **options: Any) -> TensorProxy:
    return _filled(shape_argument((size,)), fill_value, placement(input, None, **options))


def _constants(name: str, value: int) -> tuple[Symbol, Symbol, Symbol]:
    """Define the three factories for one value, such as `zeros`, `zeros_like` and `new_zeros`."""

    def plain(*sizes: Any, size: Any = None, **options: Any) -> TensorProxy:
        return _filled(shape_argument(sizes, size), value, placement(None, 0.0, **options))

    def like(input: TensorProxy, **options: Any) -> TensorProxy:
        return full_like.meta(input, value, **options)

    def new(input: TensorProxy, *sizes: Any, size: Any = None, **options: Any) -> TensorProxy:
        return _filled(shape_argument(sizes, size), value, placement(input, None, **options))

    plain.__name__ = name
    like.__name__ = f"{name}_like"
    new.__name__ = f"new_{name}"
    return (
        torch_symbol(f"torch.{name}")(plain),
        torch_symbol(f"torch.{name}_like")(like),
        torch_symbol(f"Tensor.new_{name}")(new),
    )


zeros, zeros_like, new_zeros = _constants("zeros", 0)
ones, ones_like, new_ones = _constants("ones", 1)
empty, empty_like, new_empty = _constants("empty", 0)


@torch_symbol("torch.tensor", "torch.as_tensor")
def tensor(data: Any, **options: Any) -> TensorProxy:
    opaque_if(not isinstance(data, (int, float, Size, NumberProxy)), "data that is more than a number")
    return _filled((), data, placement(None, data, **options))


@torch_symbol("torch.scalar_tensor")
def scalar_tensor(value: Any, **options: Any) -> TensorProxy:
    return _filled((), value, placement(None, 0.0, **options))


@torch_symbol("torch.arange")
def arange(*bounds: Any, start: Any = 0, end: Any = None, step: Any = 1, **options: Any) -> TensorProxy:
    if len(bounds) == 1 and end is None:
        (end,) = bounds
    else:
        keywords = (start, end, step)
        start, end, step = (*bounds, *keywords[len(bounds) :])
    opaque_if(any(isinstance(bound, (TensorProxy, NumberProxy)) for bound in (start, end, step)), "run-time bounds")
    whole = all(pytype(bound) is int for bound in (start, end, step))
    where = placement(None, 0 if whole else 0.0, **options)
    if whole:
        length = (end - start + step - (1 if step > 0 else -1)) // step
        opaque_if(length < 0, "bounds in the wrong order")
        steps = prims.iota(length, start=start, step=step, device=where["device"], dtype=torch.int64)
        return clang.convert(steps, where["dtype"])
    opaque_if(not is_inexact(where["dtype"]), "fractional bounds for integers")
    length = math.ceil((float(end) - float(start)) / float(step))
    steps = prims.iota(length, start=0, step=1, device=where["device"], dtype=torch.int64)
    return clang.convert(clang.convert(steps, torch.float64) * step + start, where["dtype"])


@torch_symbol("torch.eye")
def eye(n: Int, m: Int | None = None, **options: Any) -> TensorProxy:
    where = placement(None, 0.0, **options)
    grid = clang.full((n, n if m is None else m), 0, **where)
    return clang.convert(clang.positions(grid, 0) == clang.positions(grid, 1), where["dtype"])


@torch_symbol()
def clone(input: TensorProxy, *, memory_format: Any = None) -> TensorProxy:
    return prims.restride(input, strides_for(input, memory_format))


@torch_symbol("Tensor.contiguous")
def contiguous(input: TensorProxy, *, memory_format: Any = torch.contiguous_format) -> TensorProxy:
    strides = strides_for(input, memory_format)
    return input if layout.decide_same_layout(input.shape, input.strides, strides) else prims.restride(input, strides)


@torch_symbol("Tensor.to")
def to(input: TensorProxy, *args: Any, dtype: Any = None, device: Any = None, **options: Any) -> TensorProxy:
    flags = [arg for arg in args if isinstance(arg, bool)]  # non_blocking, then copy
    for arg in args:
        if isinstance(arg, TensorProxy):
            dtype = arg.dtype
            device = arg.device
        elif isinstance(arg, (torch.dtype, type)):
            dtype = arg
        elif arg is not None and not isinstance(arg, bool):
            device = arg
    where = placement(input, None, dtype, device)
    result = clang.convert(input, where["dtype"])
    if where["device"] != input.device:
        result = prims.device_put(result, where["device"])
    memory_format = options.get("memory_format")
    must_copy = result is input and (options.get("copy") or any(flags[1:]))
    if memory_format in (None, torch.preserve_format):
        return clang.clone(result) if must_copy else result
    wanted = strides_for(input, memory_format)
    has_format = layout.same_layout(input.shape, wanted, layout.dense_strides(input.shape, suggested_order(input)))
    return input if result is input and has_format and not must_copy else prims.restride(result, wanted)


@adapter("Tensor.type_as")
def type_as(input: TensorProxy, other: TensorProxy) -> TensorProxy:
    return to(input, other.dtype) if input.device == other.device else to(input, other.device, other.dtype)


def _cast_to(target: Any) -> Callable[..., TensorProxy]:
    return lambda input, **options: to(input, target, **options)


_CASTS = {
    "float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16,
    "long": torch.int64, "int": torch.int32, "short": torch.int16, "char": torch.int8, "byte": torch.uint8,
    "bool": torch.bool, "cfloat": torch.complex64, "cdouble": torch.complex128, "cpu": "cpu",
}  # fmt: skip
for _method, _target in _CASTS.items():
    adapt(_cast_to(_target), f"Tensor.{_method}")
