"""Handlers for the functions on tensors that are no operators: constructors, conversions, hashing and printing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunder_core.pytree import tree_map
from thunder_python_frontend import private
from thunder_python_frontend.handlers import Handlers
from thunder_python_frontend.semantics import attributes, operators, tensors, text
from thunder_python_frontend.semantics.plain_values import plain
from thunder_python_frontend.state.inputs import PLAIN_TENSORS
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import ABSENT, RUN_TIME_NUMBERS, has_type, is_array, is_atom, make_shape, type_of

_LEGACY_TYPES: tuple[Any, ...] = (
    torch.FloatTensor,
    torch.DoubleTensor,
    torch.LongTensor,
    torch.IntTensor,
    torch.BoolTensor,
    torch.ByteTensor,
    torch.ShortTensor,
    torch.HalfTensor,
)


def _from_array(function: Callable[..., Any], *, shares_memory: bool) -> Callable[..., Any]:
    def convert(state: TracingState, data: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_array(data):
            return tensors.call(state, function, (data, *args), kwargs)
        tensor = state.arrays.as_tensor(data, shares_memory=shares_memory)
        if function is torch.from_numpy:
            return tensor
        if not shares_memory:
            tensor = tensors.call(state, torch.clone, (tensor,), {})
        return tensors.call(state, torch.as_tensor, (tensor, *args), kwargs)

    return convert


def _new_parameter(state: TracingState, cls: type, data: Any = None, requires_grad: Any = True) -> Any:
    return state.fall_back("it makes a new Parameter")


def _deep_copy(state: TracingState, tensor: torch.Tensor, memo: Any) -> Any:
    is_simple = type(tensor) is torch.Tensor and not operators.truth(state, attributes.instance_dict(state, tensor))
    if not is_simple or tensors.get_field(state, tensor, "requires_grad"):
        state.fall_back("it deep-copies a tensor that has attributes or requires grad")
    return tensors.call(state, torch.Tensor.clone, (tensor,), {})


def _legacy_constructor(dtype: torch.dtype | None) -> Callable[..., Any]:
    """`torch.FloatTensor(data)` and `torch.FloatTensor(*sizes)`."""

    def construct(state: TracingState, *args: Any) -> Any:
        options = {"dtype": dtype or torch.get_default_dtype()}
        if len(args) == 1 and type_of(args[0]) in (list, tuple):
            return tensors.call(state, torch.tensor, args, options)
        if len(args) == 1 and is_array(args[0]):
            tensor = state.arrays.as_tensor(args[0], shares_memory=True)  # as eager's, if it has that dtype
            return tensors.call(state, torch.Tensor.to, (tensor,), options)
        if not all(type_of(arg) in (int, torch.Size) for arg in args):
            state.fall_back("it calls a legacy constructor of tensors on a tensor")
        return tensors.call(state, torch.empty, args or (0,), options)

    return construct


def _variable(state: TracingState, data: torch.Tensor, requires_grad: Any = False) -> Any:
    detached = tensors.call(state, torch.detach, (data,), {})
    return tensors.call(state, torch.Tensor.requires_grad_, (detached, requires_grad), {})


def _has_override(state: TracingState, *values: Any) -> bool:
    found: list[Any] = []
    tree_map(found.append, [list(value) if has_type(value, (tuple, list)) else value for value in values])
    kinds = {type_of(value) for value in found if not is_atom(value)} - set(PLAIN_TENSORS)
    methods = (state.classes.attribute(kind, "__torch_function__") for kind in kinds)
    return any(method is not ABSENT and method is not private.NO_TORCH_FUNCTION for method in methods)


def _has_compatible_copy_type(state: TracingState, tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Let `Module.to` through where it changes nothing."""
    if other is not tensor:
        state.fall_back("it moves or converts the parameters of a module")
    return True


def _parse_to(state: TracingState, *args: Any, **kwargs: Any) -> Any:
    return private.parse_to(*tensors.prepared(state, torch.Tensor.to, args), **plain(state, kwargs))


def handlers() -> Handlers:
    """Give the handlers of this module."""
    return {
        torch.Tensor.__hash__: lambda state, tensor: state.call(id, (tensor,), {}),
        torch.Tensor.__format__: lambda state, tensor, spec: text.formatted(state, format, tensor, spec),
        torch.Tensor.__repr__: lambda state, tensor: text.formatted(state, repr, tensor),
        torch.is_tensor: lambda state, obj: has_type(obj, torch.Tensor),
        torch.from_numpy: _from_array(torch.from_numpy, shares_memory=True),
        torch.as_tensor: _from_array(torch.as_tensor, shares_memory=True),
        torch.tensor: _from_array(torch.tensor, shares_memory=False),
        torch.Size: lambda state, sizes=(): make_shape(
            [_as_size(state, size) for size in operators.iterate(state, sizes)]
        ),
        torch.Tensor.__deepcopy__: _deep_copy,
        torch.Tensor: _legacy_constructor(None),
        **{kind: _legacy_constructor(kind.dtype) for kind in _LEGACY_TYPES},
        torch.autograd.Variable: _variable,
        torch.nn.Parameter.__new__: _new_parameter,
        private.parse_to: _parse_to,
        private.has_compatible_copy_type: _has_compatible_copy_type,
        **dict.fromkeys(private.OVERRIDE_QUERIES, _has_override),
    }


def _as_size(state: TracingState, size: Any) -> Any:
    return size if has_type(size, RUN_TIME_NUMBERS) else operators.as_index(state, size)
