"""Answers the questions that Python asks of a tensor: about its metadata, and about its values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunder_core import CannotCompile, Size, TensorProxy
from thunder_core.ir import layout
from thunder_core.ir.sizes import Int
from thunder_prims import clang, prims
from thunder_python_frontend.recording.context import RecordingContext
from thunder_python_frontend.recording.eager_layout import specialize
from thunder_python_frontend.values import make_shape
from thunder_torch_ops.definition import resolve, spellings
from thunder_torch_ops.ops.creation import strides_for

_LONGEST_LIST = 256

QUERIES: dict[Any, Callable[..., Any]] = {}

# These follow from what the prologue guards. For an external tensor, `is_leaf` and `grad_fn` need a guard more.
CONSTANT_ATTRIBUTES = frozenset({
    "dtype", "device", "ndim", "layout", "requires_grad", "is_leaf", "grad_fn", "itemsize", "is_cpu", "is_cuda",
    "is_meta", "is_mps", "is_xpu", "is_xla", "is_mkldnn", "is_sparse", "is_sparse_csr", "is_nested", "is_quantized",
})  # fmt: skip


def query(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register the decorated function as the answer to the functions of PyTorch with these names."""

    def register(answer: Callable[..., Any]) -> Callable[..., Any]:
        QUERIES.update((function, answer) for function in map(resolve, spellings(*names)) if function is not None)
        return answer

    return register


def _ask_the_example(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda recorder, *args, **kwargs: function(*map(recorder.examples.real, args), **kwargs)


for _path in spellings(
    "is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg", "get_device", "result_type", "can_cast",
    "promote_types", "Tensor.dim", "Tensor.ndimension", "Tensor.element_size", "Tensor.has_names",
):  # fmt: skip
    if (_function := resolve(_path)) is not None:
        QUERIES[_function] = _ask_the_example(_function)


@query("Tensor.size")
def size(recorder: RecordingContext, tensor: torch.Tensor, dim: int | None = None) -> Any:
    """Give the shape or one size, which may be symbolic."""
    shape = recorder.proxy_of(tensor).shape
    if dim is not None:
        recorder.examples.real(tensor).size(dim)  # for eager's error
    return make_shape(shape) if dim is None else shape[dim]


@query("torch.broadcast_shapes")
def broadcast_shapes(recorder: RecordingContext, *shapes: Any) -> Any:
    """Broadcast shapes that may be symbolic."""
    shapes = tuple(shape if isinstance(shape, (tuple, list)) else (shape,) for shape in shapes)
    if any(size < 0 for shape in shapes for size in shape):
        raise RuntimeError(f"Trying to create tensor with negative dimension: {shapes}")
    return make_shape(clang.broadcast_shapes((), *shapes))


@query("Tensor.stride")
def stride(recorder: RecordingContext, tensor: torch.Tensor, dim: int | None = None) -> Any:
    """Give the strides or one stride, and assume that they never change."""
    specialize(recorder.proxy_of(tensor).shape)  # only the example has eager's strides on axes of size 1
    specialize(recorder.proxy_of(tensor).strides)
    real = recorder.examples.real(tensor)
    return real.stride() if dim is None else real.stride(dim)


@query("numel", "Tensor.nelement")
def numel(recorder: RecordingContext, input: torch.Tensor) -> Int:
    """Give the number of elements, which may be symbolic."""
    return recorder.proxy_of(input).numel()


@query("Tensor.__len__")
def length(recorder: RecordingContext, tensor: torch.Tensor) -> Int:
    """Give the first size, which may be symbolic."""
    len(recorder.examples.real(tensor))  # for eager's error
    return recorder.proxy_of(tensor).shape[0]


@query("Tensor.is_contiguous")
def is_contiguous(
    recorder: RecordingContext, tensor: torch.Tensor, *, memory_format: Any = torch.contiguous_format
) -> bool:
    """Say whether a tensor is contiguous, and assume what that takes of its sizes."""
    answer = recorder.examples.real(tensor).is_contiguous(memory_format=memory_format)
    proxy = recorder.proxy_of(tensor)
    is_channels_last = memory_format in (torch.channels_last, torch.channels_last_3d) and proxy.ndim >= 4
    strides = strides_for(proxy, memory_format if is_channels_last else torch.contiguous_format)
    layout.decide_same_layout(proxy.shape, proxy.strides, strides)  # a slice may cover all of its base on another call
    return bool(answer)


@query("Tensor.storage_offset")
def storage_offset(recorder: RecordingContext, tensor: torch.Tensor) -> int:
    """Give the offset into the storage, and check it on every call if the memory is an argument's."""
    proxy = recorder.proxy_of(tensor)
    if any(isinstance(arg, TensorProxy) and arg.storage is proxy.storage for arg in recorder.trace.args):
        recorder.builder.check(prims.offset_of(proxy), tensor.storage_offset())
    specialize([proxy.offset])
    return int(tensor.storage_offset())


def _scalar(recorder: RecordingContext, proxy: TensorProxy, value: object) -> Any:
    if proxy.storage in recorder.examples.placeholder_storages:
        raise CannotCompile("it reads a value that a custom operator, a collective or a custom backward computes")
    return prims.integer_item(proxy, value).as_size() if type(value) is int else prims.item(proxy, value)


@query("Tensor.item")
def item(recorder: RecordingContext, tensor: torch.Tensor) -> Any:
    """Give the one element as a run-time number."""
    number = _scalar(recorder, recorder.proxy_of(tensor), recorder.examples.run(tensor.item))
    return number.specialize() if tensor.dtype is torch.bool else number  # `is True` has no hook


@query("Tensor.__bool__", "is_nonzero")
def truth(recorder: RecordingContext, input: torch.Tensor) -> bool:
    """Give the truth of the one element, and check it on every call."""
    proxy = recorder.proxy_of(input)
    value = recorder.examples.run(bool, input)
    return bool(_scalar(recorder, proxy if proxy.dtype is torch.bool else clang.ne(proxy, 0), value))


@query("Tensor.__int__")
def as_int(recorder: RecordingContext, tensor: torch.Tensor) -> Any:
    """Do what `int(tensor)` does."""
    recorder.examples.run(int, tensor)  # for eager's error
    number = item(recorder, tensor)
    if isinstance(number, Size):
        return number
    return int(number) if isinstance(number, bool) else recorder.builder.compute_number("int", number)


@query("Tensor.__index__")
def as_index(recorder: RecordingContext, tensor: torch.Tensor) -> Any:
    """Do what `operator.index(tensor)` does."""
    recorder.examples.run(tensor.__index__)  # for eager's error
    return as_int(recorder, tensor)


@query("Tensor.__float__")
def as_float(recorder: RecordingContext, tensor: torch.Tensor) -> Any:
    """Do what `float(tensor)` does."""
    recorder.examples.run(float, tensor.detach())  # for eager's error
    number = item(recorder, tensor)
    if tensor.is_floating_point():
        return number
    return float(number) if isinstance(number, bool) else recorder.builder.compute_number("float", number)


@query("Tensor.tolist")
def tolist(recorder: RecordingContext, tensor: torch.Tensor) -> Any:
    """Give nested lists of run-time numbers."""
    if tensor.numel() > _LONGEST_LIST:
        raise CannotCompile(f"it turns a tensor of more than {_LONGEST_LIST} elements into a list")
    if tensor.ndim == 0:
        return item(recorder, tensor)
    return [tolist(recorder, row) for row in recorder.call(torch.unbind, (tensor,), {})]


@query("Tensor.__iter__")
def rows(recorder: RecordingContext, tensor: torch.Tensor) -> Any:
    """Iterate over the first dimension."""
    if tensor.ndim == 0:
        raise TypeError("iteration over a 0-d tensor")
    return iter(recorder.call(torch.unbind, (tensor,), {}))


@query("Tensor.__contains__")
def contains(recorder: RecordingContext, tensor: torch.Tensor, element: Any) -> bool:
    """Do what `element in tensor` does."""
    return truth(recorder, recorder.call(torch.any, (recorder.call(torch.eq, (tensor, element), {}),), {}))


@query("Tensor.type")
def tensor_type(recorder: RecordingContext, tensor: torch.Tensor, dtype: Any = None, **options: Any) -> Any:
    """Do what `Tensor.type` does: name the type, or convert to one."""
    if dtype is None:
        return tensor.type()
    converted = torch.empty(0, device=tensor.device).type(dtype)
    return recorder.call(torch.Tensor.to, (tensor, converted.device, converted.dtype), {})


def _unsupported(name: str) -> Callable[..., Any]:
    def answer(recorder: RecordingContext, *args: Any, **kwargs: Any) -> Any:
        raise CannotCompile(
            f"{name.removeprefix('torch.')}() reaches a tensor's memory or history outside of operators"
        )

    return answer


for _path in spellings(
    "Tensor.data_ptr", "Tensor.numpy", "Tensor.__array__", "Tensor.untyped_storage", "Tensor.storage", "Tensor.set_",
    "Tensor.__dlpack__", "Tensor.resize_", "resize_as_", "Tensor.share_memory_", "Tensor.apply_", "Tensor.map_",
    "Tensor.backward", "Tensor.retain_grad", "Tensor.register_hook", "Tensor.register_post_accumulate_grad_hook",
    "Tensor.as_subclass", "Tensor.__deepcopy__", "Tensor.__reduce_ex__", "Tensor.__repr__", "Tensor.__format__",
    "torch.from_numpy", "torch.frombuffer", "torch.from_file", "Tensor.is_set_to", "Tensor.pin_memory",
):  # fmt: skip
    if (_function := resolve(_path)) is not None:
        QUERIES[_function] = _unsupported(_path)
