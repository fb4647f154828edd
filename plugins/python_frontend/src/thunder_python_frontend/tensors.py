"""Hands operators on tensors to the recorder, after guarding whatever their arguments hold."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_core import CannotCompile, Symbol
from thunder_core.plugins import registry
from thunder_core.pytree import tree_map
from thunder_python_frontend import callbacks, containers, libraries, operator_warnings, private
from thunder_python_frontend.inputs import PLAIN_TENSORS
from thunder_python_frontend.values import (
    ABSENT,
    RUN_TIME_NUMBERS,
    Text,
    has_type,
    is_array,
    is_atom,
    name_of,
    rebuild_tuple,
    type_of,
)
from thunder_torch_ops import make_shape

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

# Operators whose errors depend on shapes and dtypes alone, so that a program may catch them.
_FAIL_ON_METADATA = frozenset(
    """
    add sub mul truediv matmul mm bmm linear einsum view reshape expand cat stack permute transpose squeeze unsqueeze
    flatten unflatten broadcast_to broadcast_tensors broadcast_shapes size len iter to split chunk
    """.split()  # noqa: SIM905
)
_LEGACY_TYPES: tuple[Any, ...] = (
    torch.FloatTensor,
    torch.DoubleTensor,
    torch.LongTensor,
    torch.IntTensor,
    torch.BoolTensor,
)


def is_operand(tracing: Tracing, value: Any) -> bool:
    """Whether a tensor's operator takes `value`, rather than leaving the operation to it."""
    if has_type(value, torch.Tensor) or issubclass(type_of(value), (int, float, complex)) or is_array(value):
        return True
    if is_atom(value):
        return type(value).__module__ == "numpy"
    return tracing.class_attribute(type_of(value), "__torch_function__") is not ABSENT


def use(tracing: Tracing, tensor: torch.Tensor) -> torch.Tensor:
    known = tracing.outside.known(tensor)
    if known is not None:
        tracing.inputs.add_tensor(known)
    return tensor


def prepared(tracing: Tracing, function: Any, value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return use(tracing, value)
    if is_atom(value):
        return value.item() if kind.__module__ == "numpy" and hasattr(value, "item") else value
    if issubclass(kind, (*RUN_TIME_NUMBERS, type, *libraries.handles())) or kind is torch.Size:
        return value
    if issubclass(kind, (tuple, list)):
        items = [prepared(tracing, function, item) for item in containers.items_of(tracing, value)]
        return items if issubclass(kind, list) else tuple(items)
    if kind is dict:
        return {key: prepared(tracing, function, item) for key, item in containers.items_of(tracing, value)}
    if kind is slice:
        return slice(*prepared(tracing, function, (value.start, value.stop, value.step)))
    if is_array(value):
        return use(tracing, tracing.arrays.as_tensor(value, shares_memory=False))
    if kind is torch.Generator and (known := tracing.outside.known(value)) is not None:
        return tracing.inputs.add_object(known)
    for base in (int, float, str):
        if issubclass(type_of(value), base):
            return base.__getnewargs__(tracing.concrete(value))[0]
    return tracing.refuse(f"it passes a {kind.__name__} to {name_of(function)}")


def _presented(tracing: Tracing, result: Any) -> Any:
    if has_type(result, RUN_TIME_NUMBERS):
        return tracing.resolved(result)
    if has_type(result, (tuple, list)) and any(has_type(item, (tuple, list, *RUN_TIME_NUMBERS)) for item in result):
        items = [_presented(tracing, item) for item in result]
        return items if type(result) is list else rebuild_tuple(result, items)
    return result


def call(tracing: Tracing, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tracing.scopes.note_operator()
    callbacks.check_custom_operator(tracing, function)
    args = prepared(tracing, function, args)
    kwargs = {name: prepared(tracing, function, value) for name, value in kwargs.items()}
    tracing.recorder.location = tracing.location
    try:
        result = operator_warnings.record(tracing, function, args, kwargs)
    except CannotCompile as refusal:
        tracing.refuse(refusal.reason)
    except Exception as error:
        name = getattr(function, "__name__", "").strip("_")
        if tracing.inputs.has_symbols or not (name in _FAIL_ON_METADATA or isinstance(error, TypeError)):
            tracing.refuse_if_caught(f"it catches an error of {name_of(function)}, which other data may not raise")
        raise
    tracing.limit_length()
    tracing.modes.note_results(args, result)
    return _presented(tracing, result)


def get_field(tracing: Tracing, tensor: torch.Tensor, name: str) -> Any:
    if name == "grad":
        return get_grad(tracing, tensor)
    known = tracing.outside.known(tensor)
    use(tracing, tensor)
    if name in ("is_leaf", "grad_fn") and known is not None and tensor.requires_grad:
        return tracing.shadows.read_slot(known, name, getattr(tensor, name), f"{known.path}.{name}", "{0}." + name)
    if name == "retains_grad":
        return known is not None and tracing.shadows.read_slot(known, name, tensor.retains_grad, name, "{0}." + name)
    tracing.recorder.location = tracing.location
    try:
        value = tracing.recorder.attribute(tensor, name)
    except CannotCompile as refusal:
        tracing.refuse(refusal.reason)
    if name == "data":
        tracing.data_aliases[id(value)] = value, tensor
    return make_shape(value) if name == "shape" else _presented(tracing, value)


def attribute_in_language(tracing: Tracing, tensor: torch.Tensor, name: str) -> Any:
    """With `langctx=`, a tensor has the methods and properties of that language before its own."""
    if tracing.recorder.trace.language == "torch" or name.startswith("__"):
        return ABSENT
    language = registry().language(tracing.recorder.trace.language)
    if isinstance(language.methods.get(name), Symbol):
        return types.MethodType(tracing.outside.pin(language.methods[name]).value, tensor)
    if isinstance(getter := language.properties.get(name), Symbol):
        return call(tracing, getter, (tensor,), {})
    return ABSENT if getter is None else getter(tracing.recorder.proxy_of(use(tracing, tensor)))


def get_grad(tracing: Tracing, tensor: torch.Tensor) -> Any:
    known = tracing.outside.known(tensor)
    if known is None:
        return tracing.inside_grads.get(id(tensor), (tensor, None))[1]
    real = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    return tracing.shadows.read_slot(known, "grad", real, f"{known.path}.grad", "{0}.grad")


def set_field(tracing: Tracing, tensor: torch.Tensor, name: str, value: Any) -> None:
    known = tracing.outside.known(tensor)
    if name == "grad" and known is not None:
        tracing.shadows.write_slot(known, "grad", value, "{0}.grad = {1}")
    elif name == "grad":
        tracing.inside_grads[id(tensor)] = tensor, value
    elif name == "requires_grad":
        call(tracing, torch.Tensor.requires_grad_, (tensor, value), {})
    elif name != "data" or tracing.data_aliases.get(id(value), (None, None))[1] is not tensor:  # `p.data -= step`
        tracing.refuse(f"it sets .{name} of a tensor")


def snapshot(tracing: Tracing, tensor: torch.Tensor) -> Any:
    """The tensor as it is now, for the epilogue to show."""
    is_parameter = type(tensor) is torch.nn.Parameter
    requires_grad = get_field(tracing, tensor, "requires_grad")
    elements = call(tracing, torch.Tensor.clone, (call(tracing, torch.detach, (tensor,), {}),), {})
    if not (is_parameter or requires_grad):
        return elements
    node = get_field(tracing, tensor, "grad_fn")
    origin = None if node is None else type(node).__name__
    return Text(shown_like_the_original, (elements, is_parameter, requires_grad, origin), {})


def shown_like_the_original(elements: torch.Tensor, is_parameter: bool, requires_grad: bool, origin: str | None) -> Any:
    """A copy that prints as a parameter, a leaf, or the result of an autograd node with the name `origin`."""
    if is_parameter:
        return torch.nn.Parameter(elements, requires_grad)
    with torch.inference_mode(False), torch.enable_grad():
        leaf = elements.clone().requires_grad_()
        return leaf if origin is None else private.node_named(origin).apply(leaf)


def _from_array(function: Callable[..., Any], *, shares_memory: bool) -> Callable[..., Any]:
    def convert(tracing: Tracing, data: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_array(data):
            return call(tracing, function, (data, *args), kwargs)
        tensor = tracing.arrays.as_tensor(data, shares_memory=shares_memory)
        if function is torch.from_numpy:
            return tensor
        return call(
            tracing,
            torch.as_tensor,
            (tensor if shares_memory else call(tracing, torch.clone, (tensor,), {}), *args),
            kwargs,
        )

    return convert


def _new_parameter(tracing: Tracing, cls: type, data: Any = None, requires_grad: Any = True) -> Any:
    return tracing.refuse("it makes a new Parameter")


def _deep_copy(tracing: Tracing, tensor: torch.Tensor, memo: Any) -> Any:
    is_simple = type(tensor) is torch.Tensor and not tracing.truth(tracing.instance_dict(tensor))
    if not is_simple or get_field(tracing, tensor, "requires_grad"):
        tracing.refuse("it deep-copies a tensor that has attributes or requires grad")
    return call(tracing, torch.Tensor.clone, (tensor,), {})


def _legacy_constructor(dtype: torch.dtype | None) -> Callable[..., Any]:
    """`torch.FloatTensor(data)` and `torch.FloatTensor(*sizes)`."""

    def construct(tracing: Tracing, *args: Any) -> Any:
        options = {"dtype": dtype or torch.get_default_dtype()}
        if len(args) == 1 and type_of(args[0]) in (list, tuple):
            return call(tracing, torch.tensor, args, options)
        if not all(type_of(arg) in (int, torch.Size) for arg in args):
            tracing.refuse("it calls a legacy constructor of tensors on a tensor or an array")
        return call(tracing, torch.empty, args or (0,), options)

    return construct


def _variable(tracing: Tracing, data: torch.Tensor, requires_grad: Any = False) -> Any:
    return call(tracing, torch.Tensor.requires_grad_, (call(tracing, torch.detach, (data,), {}), requires_grad), {})


def _has_override(tracing: Tracing, *values: Any) -> bool:
    found: list[Any] = []
    tree_map(found.append, [list(value) if has_type(value, (tuple, list)) else value for value in values])
    kinds = {type_of(value) for value in found if not is_atom(value)} - set(PLAIN_TENSORS)
    return any(tracing.class_attribute(kind, "__torch_function__") is not ABSENT for kind in kinds)


def _parse_to(tracing: Tracing, *args: Any, **kwargs: Any) -> Any:
    return private.parse_to(*prepared(tracing, torch.Tensor.to, args), **tracing.plain(kwargs))


def models() -> dict[Any, Callable[..., Any]]:
    return {
        torch.Tensor.__hash__: lambda tracing, tensor: tracing.call(id, (tensor,), {}),
        torch.Tensor.__format__: lambda tracing, tensor, spec: tracing.text(format, tensor, spec),
        torch.Tensor.__repr__: lambda tracing, tensor: tracing.text(repr, tensor),
        torch.is_tensor: lambda tracing, obj: has_type(obj, torch.Tensor),
        torch.from_numpy: _from_array(torch.from_numpy, shares_memory=True),
        torch.as_tensor: _from_array(torch.as_tensor, shares_memory=True),
        torch.tensor: _from_array(torch.tensor, shares_memory=False),
        torch.Size: lambda tracing, sizes=(): make_shape([_as_size(tracing, size) for size in tracing.iterate(sizes)]),
        torch.Tensor.__deepcopy__: _deep_copy,
        torch.Tensor: _legacy_constructor(None),
        **{kind: _legacy_constructor(kind.dtype) for kind in _LEGACY_TYPES},
        torch.autograd.Variable: _variable,
        torch.nn.Parameter.__new__: _new_parameter,
        private.parse_to: _parse_to,
        **dict.fromkeys(private.OVERRIDE_QUERIES, _has_override),
    }


def _as_size(tracing: Tracing, size: Any) -> Any:
    return size if has_type(size, RUN_TIME_NUMBERS) else tracing.as_index(size)
