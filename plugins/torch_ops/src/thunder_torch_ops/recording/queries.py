"""The questions that Python asks of a tensor: about its metadata, and about its values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_core import CannotCompile, NumberProxy, Size, TensorProxy
from thunder_core.ir import layout
from thunder_core.ir.sizes import Int
from thunder_prims import clang, prims
from thunder_torch_ops.definition import resolve, spellings
from thunder_torch_ops.ops.creation import strides_for
from thunder_torch_ops.recording.adoption import specialize

if TYPE_CHECKING:
    from thunder_torch_ops.recording.recorder import Recorder

_LONGEST_LIST = 256

QUERIES: dict[Any, Callable[..., Any]] = {}

# These follow from what the prologue guards. For an outside tensor, `is_leaf` and `grad_fn` need a guard more.
CONSTANT_ATTRIBUTES = frozenset({
    "dtype", "device", "ndim", "layout", "requires_grad", "is_leaf", "grad_fn", "itemsize", "is_cpu", "is_cuda",
    "is_meta", "is_mps", "is_xpu", "is_xla", "is_mkldnn", "is_sparse", "is_sparse_csr", "is_nested", "is_quantized",
})  # fmt: skip


class SymbolicShape(tuple[Int, ...]):
    """A `torch.Size` that can hold symbolic sizes. The real one would turn them into constants."""

    def numel(self) -> Int:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return make_shape(item) if isinstance(index, slice) else item

    def __add__(self, other: Any) -> Any:
        return make_shape((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return make_shape((*other, *self)) if isinstance(other, tuple) else NotImplemented


def make_shape(shape: Any) -> tuple[Any, ...]:
    return SymbolicShape(shape) if any(isinstance(size, (Size, NumberProxy)) for size in shape) else torch.Size(shape)


def query(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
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
def size(recorder: Recorder, tensor: torch.Tensor, dim: int | None = None) -> Any:
    shape = recorder.proxy_of(tensor).shape
    if dim is not None:
        recorder.examples.real(tensor).size(dim)  # for eager's error
    return make_shape(shape) if dim is None else shape[dim]


@query("torch.broadcast_shapes")
def broadcast_shapes(recorder: Recorder, *shapes: Any) -> Any:
    shapes = tuple(shape if isinstance(shape, (tuple, list)) else (shape,) for shape in shapes)
    if any(size < 0 for shape in shapes for size in shape):
        raise RuntimeError(f"Trying to create tensor with negative dimension: {shapes}")
    return make_shape(clang.broadcast_shapes((), *shapes))


@query("Tensor.stride")
def stride(recorder: Recorder, tensor: torch.Tensor, dim: int | None = None) -> Any:
    specialize(recorder.proxy_of(tensor).shape)  # only the example has eager's strides on axes of size 1
    specialize(recorder.proxy_of(tensor).strides)
    real = recorder.examples.real(tensor)
    return real.stride() if dim is None else real.stride(dim)


@query("numel", "Tensor.nelement")
def numel(recorder: Recorder, input: torch.Tensor) -> Int:
    return recorder.proxy_of(input).numel()


@query("Tensor.__len__")
def length(recorder: Recorder, tensor: torch.Tensor) -> Int:
    len(recorder.examples.real(tensor))  # for eager's error
    return recorder.proxy_of(tensor).shape[0]


@query("Tensor.is_contiguous")
def is_contiguous(recorder: Recorder, tensor: torch.Tensor, *, memory_format: Any = torch.contiguous_format) -> bool:
    answer = recorder.examples.real(tensor).is_contiguous(memory_format=memory_format)
    proxy = recorder.proxy_of(tensor)
    is_channels_last = memory_format in (torch.channels_last, torch.channels_last_3d) and proxy.ndim >= 4
    strides = strides_for(proxy, memory_format if is_channels_last else torch.contiguous_format)
    layout.decide_same_layout(proxy.shape, proxy.strides, strides)  # a slice may cover all of its base on another call
    return bool(answer)


@query("Tensor.storage_offset")
def storage_offset(recorder: Recorder, tensor: torch.Tensor) -> int:
    proxy = recorder.proxy_of(tensor)
    if any(isinstance(arg, TensorProxy) and arg.storage is proxy.storage for arg in recorder.trace.args):
        recorder.builder.check(prims.offset_of(proxy), tensor.storage_offset())
    specialize([proxy.offset])
    return int(tensor.storage_offset())


def _scalar(recorder: Recorder, proxy: TensorProxy, value: Any) -> Any:
    if proxy.storage in recorder.examples.unknown:
        raise CannotCompile("it reads a value that a custom operator, a collective or a custom backward computes")
    return prims.integer_item(proxy, value).as_size() if type(value) is int else prims.item(proxy, value)


@query("Tensor.item")
def item(recorder: Recorder, tensor: torch.Tensor) -> Any:
    number = _scalar(recorder, recorder.proxy_of(tensor), recorder.examples.run(tensor.item))
    return number.specialize() if tensor.dtype is torch.bool else number  # `is True` has no hook


@query("Tensor.__bool__", "is_nonzero")
def truth(recorder: Recorder, input: torch.Tensor) -> bool:
    proxy = recorder.proxy_of(input)
    value = recorder.examples.run(bool, input)
    return bool(_scalar(recorder, proxy if proxy.dtype is torch.bool else clang.ne(proxy, 0), value))


@query("Tensor.__int__")
def as_int(recorder: Recorder, tensor: torch.Tensor) -> Any:
    recorder.examples.run(int, tensor)  # for eager's error
    number = item(recorder, tensor)
    if isinstance(number, Size):
        return number
    return int(number) if isinstance(number, bool) else recorder.builder.compute_number("int", number)


@query("Tensor.__index__")
def as_index(recorder: Recorder, tensor: torch.Tensor) -> Any:
    recorder.examples.run(tensor.__index__)  # for eager's error
    return as_int(recorder, tensor)


@query("Tensor.__float__")
def as_float(recorder: Recorder, tensor: torch.Tensor) -> Any:
    recorder.examples.run(float, tensor.detach())  # for eager's error
    number = item(recorder, tensor)
    if tensor.is_floating_point():
        return number
    return float(number) if isinstance(number, bool) else recorder.builder.compute_number("float", number)


@query("Tensor.tolist")
def tolist(recorder: Recorder, tensor: torch.Tensor) -> Any:
    if tensor.numel() > _LONGEST_LIST:
        raise CannotCompile(f"it turns a tensor of more than {_LONGEST_LIST} elements into a list")
    if tensor.ndim == 0:
        return item(recorder, tensor)
    return [tolist(recorder, row) for row in recorder.call(torch.unbind, (tensor,), {})]


@query("Tensor.__iter__")
def rows(recorder: Recorder, tensor: torch.Tensor) -> Any:
    if tensor.ndim == 0:
        raise TypeError("iteration over a 0-d tensor")
    return iter(recorder.call(torch.unbind, (tensor,), {}))


@query("Tensor.__contains__")
def contains(recorder: Recorder, tensor: torch.Tensor, element: Any) -> bool:
    return truth(recorder, recorder.call(torch.any, (recorder.call(torch.eq, (tensor, element), {}),), {}))


@query("Tensor.type")
def tensor_type(recorder: Recorder, tensor: torch.Tensor, dtype: Any = None, **options: Any) -> Any:
    if dtype is None:
        return tensor.type()
    converted = torch.empty(0, device=tensor.device).type(dtype)
    return recorder.call(torch.Tensor.to, (tensor, converted.device, converted.dtype), {})


def _refusal(name: str) -> Callable[..., Any]:
    def refuse(recorder: Recorder, *args: Any, **kwargs: Any) -> Any:
        raise CannotCompile(
            f"{name.removeprefix('torch.')}() reaches a tensor's memory or history outside of operators"
        )

    return refuse


for _path in spellings(
    "Tensor.data_ptr", "Tensor.numpy", "Tensor.__array__", "Tensor.untyped_storage", "Tensor.storage", "Tensor.set_",
    "Tensor.__dlpack__", "Tensor.resize_", "resize_as_", "Tensor.share_memory_", "Tensor.apply_", "Tensor.map_",
    "Tensor.backward", "Tensor.retain_grad", "Tensor.register_hook", "Tensor.register_post_accumulate_grad_hook",
    "Tensor.as_subclass", "Tensor.__deepcopy__", "Tensor.__reduce_ex__", "Tensor.__repr__", "Tensor.__format__",
    "torch.from_numpy", "torch.frombuffer", "torch.from_file", "Tensor.is_set_to", "Tensor.pin_memory",
):  # fmt: skip
    if (_function := resolve(_path)) is not None:
        QUERIES[_function] = _refusal(_path)
