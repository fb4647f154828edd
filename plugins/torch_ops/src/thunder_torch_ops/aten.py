"""Finds the decomposition of an ATen operator: that of the public function which is made from the same schema."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core import Symbol, TensorProxy
from thunder_core.ir.sizes import Int
from thunder_prims import clang
from thunder_torch_ops import private
from thunder_torch_ops.definition import language, opaque_if, resolve
from thunder_torch_ops.ops import activations, norms, softmaxes

__all__ = ["aten_name", "decomposition_of"]

_NAMESPACES = ("torch.{}", "torch.nn.functional.{}", "torch.Tensor.{}")
_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType)


def _public(path: str) -> Callable[..., Any]:
    return language.functions[resolve(f"torch.{path}")]


def _to_copy(input: TensorProxy, layout: Any = None, pin_memory: Any = None, **options: Any) -> TensorProxy:
    opaque_if(pin_memory or layout not in (None, torch.strided), "another layout, or pinned memory")
    given = {name: value for name, value in options.items() if value is not None}
    copy: TensorProxy = _public("Tensor.to")(input, **given, copy=True)
    return copy


def _slice(input: TensorProxy, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    end = None if type(end) is int and end >= 2**62 else end
    index = (*[slice(None)] * clang.canonical_dim(dim, input.ndim), slice(start, end, step))
    return _public("Tensor.__getitem__")(input, index)


def _index(input: TensorProxy, indices: Sequence[TensorProxy | None]) -> Any:
    return _public("Tensor.__getitem__")(input, tuple(slice(None) if each is None else each for each in indices))


def _embedding(
    weight: TensorProxy, indices: TensorProxy, padding_idx: int = -1, scale_grad: bool = False, sparse: bool = False
) -> Any:
    padding = None if padding_idx < 0 else padding_idx
    return _public("nn.functional.embedding")(indices, weight, padding, scale_grad_by_freq=scale_grad, sparse=sparse)


def _new_empty_strided(input: TensorProxy, size: Sequence[Int], stride: Sequence[Int], **options: Any) -> Any:
    return _public("Tensor.new_empty")(input, size, **options)  # the recorder gives it eager's strides


def _view_backward(scatter: str) -> Callable[..., Any]:
    return lambda grad, sizes, *where: _public(scatter)(_public("Tensor.new_zeros")(grad, sizes), grad, *where)


def _softmax(name: str) -> Callable[..., Any]:
    return lambda input, dim, half_to_float: _public(name)(input, dim, torch.float32 if half_to_float else None)


def _softmax_backward(symbol: Symbol) -> Callable[..., Any]:
    return lambda grad, output, dim, input_dtype: clang.convert(symbol(grad, output, dim), input_dtype)


# The operators that no public function takes the same arguments as.
_OWN: dict[str, Callable[..., Any]] = {
    "_to_copy": _to_copy,
    "_unsafe_view": lambda input, size: _public("Tensor.view")(input, size),
    "alias": lambda input: _public("Tensor.view")(input, input.shape),
    "slice": _slice,
    "slice_backward": _view_backward("slice_scatter"),
    "select_backward": _view_backward("select_scatter"),
    "new_empty_strided": _new_empty_strided,
    "index": _index,
    "embedding": _embedding,
    "split": lambda *args: _public("split")(*args),
    "split_with_sizes": lambda *args: _public("split")(*args),
    "silu": lambda input: _public("nn.functional.silu")(input),
    "silu_backward": activations.silu_backward,
    "native_layer_norm": norms.layer_norm_with_statistics,
    "_softmax": _softmax("softmax"),
    "_log_softmax": _softmax("log_softmax"),
    "_softmax_backward_data": _softmax_backward(softmaxes.softmax_backward),
    "_log_softmax_backward_data": _softmax_backward(softmaxes.log_softmax_backward),
}


def aten_name(function: Any) -> str | None:
    """The name of one of `torch.ops.aten` without its overload, or `None` for any other function."""
    namespace, _, name = private.qualified_name(function).partition("::")
    return name if namespace == "aten" else None


@functools.cache
def _of_name(name: str) -> Callable[..., Any] | None:
    if name in _OWN:
        return _OWN[name]
    for function in (resolve(namespace.format(name)) for namespace in _NAMESPACES):
        if isinstance(function, _NATIVE):
            return language.functions.get(function)
    backward = (symbol for symbol in language.symbols.values() if aten_name(symbol.python_impl) == name)
    return next(backward, None) if name.endswith("_backward") else None


def decomposition_of(function: Any) -> Callable[..., Any] | None:
    """What records a call of a function of PyTorch's or of an ATen operator, if it has a decomposition."""
    found = language.functions.get(function)
    name = aten_name(function) if found is None else None
    return found if name is None else _of_name(name)
