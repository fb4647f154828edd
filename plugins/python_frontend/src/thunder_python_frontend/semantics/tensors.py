"""Hands operators on tensors to the recorder, after guarding whatever their arguments hold."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import CannotCompile, NumberProxy, Symbol
from thunder_core.ir.proxies import BoolProxy
from thunder_core.plugins import registry
from thunder_core.pytree import tree_leaves
from thunder_python_frontend import libraries
from thunder_python_frontend.files import is_installed_file
from thunder_python_frontend.recording.callables import is_operator
from thunder_python_frontend.recording.direct_reads import printing_as
from thunder_python_frontend.recording.queries import CONSTANT_ATTRIBUTES
from thunder_python_frontend.semantics import operator_warnings, pending_writes
from thunder_python_frontend.semantics.plain_values import concrete, copy_containers, items_of
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.subclasses import calls as subclass_calls
from thunder_python_frontend.subclasses.arguments import flat_form
from thunder_python_frontend.subclasses.forms import is_flattenable
from thunder_python_frontend.values import (
    ABSENT,
    RUN_TIME_NUMBERS,
    DeferredText,
    has_type,
    is_array,
    is_atom,
    make_shape,
    name_of,
    rebuild_tuple,
    type_of,
)

MAX_LINES = 100_000

# Operators whose errors depend on shapes and dtypes alone, so that a program may catch them.
_FAIL_ON_METADATA = frozenset(
    """
    add sub mul truediv matmul mm bmm linear einsum view reshape expand cat stack permute transpose squeeze unsqueeze
    flatten unflatten broadcast_to broadcast_tensors broadcast_shapes size len iter to split chunk
    """.split()  # noqa: SIM905
)


def is_operand(state: TracingState, value: object) -> bool:
    """Whether a tensor's operator takes `value`, rather than leaving the operation to it."""
    if has_type(value, torch.Tensor) or issubclass(type_of(value), (int, float, complex)) or is_array(value):
        return True
    if is_atom(value):
        return type(value).__module__ == "numpy"
    return state.classes.attribute(type_of(value), "__torch_function__") is not ABSENT


def use(state: TracingState, tensor: torch.Tensor) -> torch.Tensor:
    """Give a tensor back, after making it an argument of the computation if it is external."""
    external = state.externals.find(tensor)
    if external is not None and is_flattenable(type(tensor)):
        _unless_refused(state, flat_form, state, tensor)
    elif external is not None:
        state.inputs.add_tensor(external)
    return tensor


def _unless_refused(state: TracingState, function: Callable[..., Any], /, *args: Any) -> Any:
    try:
        return function(*args)
    except CannotCompile as error:
        state.fall_back(error.reason)


def prepared(state: TracingState, function: Any, value: Any) -> Any:
    """Give an argument of `function` in the form that the recorder takes, with all that it holds guarded."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return use(state, value)
    if is_atom(value):
        return value.item() if kind.__module__ == "numpy" and hasattr(value, "item") else value
    if issubclass(kind, (*RUN_TIME_NUMBERS, type, *libraries.handles(), *libraries.values())) or kind in (
        torch.Size,
        torch.SymInt,
    ):
        return value
    if issubclass(kind, (tuple, list)):
        items = [prepared(state, function, item) for item in items_of(state, value)]
        return items if issubclass(kind, list) else tuple(items)
    if kind is dict:
        return {key: prepared(state, function, item) for key, item in items_of(state, value)}
    if kind is slice:
        return slice(*prepared(state, function, (value.start, value.stop, value.step)))
    if is_array(value) and (number := state.arrays.as_number(value)) is not None:
        return number
    if is_array(value):
        return use(state, state.arrays.as_tensor(value, shares_memory=False))
    if kind is torch.Generator and (external := state.externals.find(value)) is not None:
        return state.inputs.add_object(external)
    for base in (int, float, str):
        if issubclass(type_of(value), base):
            return base.__getnewargs__(concrete(state, value))[0]
    return state.fall_back(f"it passes a {kind.__name__} to {name_of(function)}")


def resolved(number: Any) -> Any:
    """Give a run-time number as the program gets it. A boolean becomes real, since `is True` must work on it."""
    if has_type(number, BoolProxy):
        return bool(number)
    return number.as_size() if has_type(number, NumberProxy) and type_of(number) is int else number


def _presented(state: TracingState, result: Any) -> Any:
    if has_type(result, RUN_TIME_NUMBERS):
        return resolved(result)
    if has_type(result, (tuple, list)) and any(has_type(item, (tuple, list, *RUN_TIME_NUMBERS)) for item in result):
        items = [_presented(state, item) for item in result]
        return items if type(result) is list else rebuild_tuple(result, items)
    return result


def call(state: TracingState, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Record a call of an operator, and give its result."""
    state.scopes.note_operator()
    pending_writes.check_custom_operator(state, function)
    args = prepared(state, function, args)
    kwargs = {name: prepared(state, function, value) for name, value in kwargs.items()}
    state.recorder.location = state.cursor.location_with_module()
    if state.subclasses and any(is_flattenable(type(leaf)) for leaf in tree_leaves((args, kwargs))):
        return call_subclass(state, function, args, kwargs)
    try:
        result = operator_warnings.record(state, function, args, kwargs)
    except CannotCompile as error:
        state.fall_back(error.reason)
    except Exception as error:
        name = getattr(function, "__name__", "").strip("_")
        if state.inputs.has_symbols or not (name in _FAIL_ON_METADATA or isinstance(error, TypeError)):
            state.cursor.fall_back_if_caught(
                f"it catches an error of {name_of(function)}, which other data may not raise"
            )
        raise
    if len(state.recorder.trace.bound_symbols) > MAX_LINES:
        state.fall_back(f"its trace is longer than {MAX_LINES} lines")
    state.modes.note_results(args, result)
    state.effects.note_result(result)
    return _presented(state, result)


def call_subclass(state: TracingState, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the code of a tensor subclass for real, and record what it does to plain tensors."""

    def argument(value: Any) -> Any:
        value = value.specialize() if has_type(value, NumberProxy) and type_of(value) is not float else value
        is_a_librarys = type(value) is types.FunctionType and is_installed_file(value.__code__.co_filename)
        is_named = is_a_librarys or has_type(value, enum.Enum) or (callable(value) and is_operator(value))
        return value if is_named else prepared(state, function, value)

    args, kwargs = copy_containers(state, (args, kwargs), argument)
    pending_writes.check_subclasses(state)
    try:
        return subclass_calls.call(state, function, args, kwargs)
    except CannotCompile as error:
        state.fall_back(error.reason)
    except Exception:
        state.cursor.fall_back_if_caught(f"it catches an error of {name_of(function)} on a tensor subclass")
        raise


def _field_of_subclass(state: TracingState, tensor: torch.Tensor, name: str) -> Any:
    if name not in (*CONSTANT_ATTRIBUTES, "shape", "data", "T", "mT") and hasattr(torch.Tensor, name):
        state.fall_back(f"it reads the attribute {name!r} of a {type(tensor).__name__}")
    if name in ("grad_fn", "is_leaf"):
        return getattr(tensor, name)
    return call_subclass(state, getattr, (tensor, name), {})


def get_field(state: TracingState, tensor: torch.Tensor, name: str) -> Any:
    """Read an attribute that PyTorch stores in a tensor, such as `shape` or `grad`."""
    if name == "grad":
        return get_grad(state, tensor)
    external = state.externals.find(tensor)
    use(state, tensor)
    if name in ("is_leaf", "grad_fn") and external is not None and tensor.requires_grad:
        return state.shadows.read_slot(external, name, getattr(tensor, name), f"{external.path}.{name}")
    if is_flattenable(type(tensor)):
        return _field_of_subclass(state, tensor, name)
    if name == "retains_grad":
        return external is not None and state.shadows.read_slot(external, name, tensor.retains_grad, name)
    state.recorder.location = state.cursor.location_with_module()
    try:
        value = state.recorder.attribute(tensor, name)
    except CannotCompile as error:
        state.fall_back(error.reason)
    if name == "data":
        state.tensor_fields.data_aliases[id(value)] = value, tensor
    return make_shape(value) if name == "shape" else _presented(state, value)


def attribute_in_language(state: TracingState, tensor: torch.Tensor, name: str) -> Any:
    """Give the method or property that the language of `langctx=` has for `name`, or `ABSENT`."""
    if state.recorder.builder.language == "torch" or name.startswith("__"):
        return ABSENT
    language = registry().language(state.recorder.builder.language)
    if isinstance(language.methods.get(name), Symbol):
        return types.MethodType(state.externals.pin(language.methods[name]).value, tensor)
    if isinstance(getter := language.properties.get(name), Symbol):
        return call(state, getter, (tensor,), {})
    return ABSENT if getter is None else getter(state.recorder.proxy_of(use(state, tensor)))


def get_grad(state: TracingState, tensor: torch.Tensor) -> Any:
    """Read a tensor's `grad`."""
    external = state.externals.find(tensor)
    if external is None:
        return state.tensor_fields.grads.get(id(tensor), (tensor, None))[1]
    real = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    return state.shadows.read_slot(external, "grad", real, f"{external.path}.grad")


def set_field(state: TracingState, tensor: torch.Tensor, name: str, value: object) -> None:
    """Set an attribute that PyTorch stores in a tensor."""
    external = state.externals.find(tensor)
    if name == "grad" and external is not None:
        state.shadows.write_slot(external, "grad", value)
    elif name == "grad":
        state.tensor_fields.grads[id(tensor)] = tensor, value
    elif name == "requires_grad":
        call(state, torch.Tensor.requires_grad_, (tensor, value), {})
    elif name == "data" and value is tensor:
        return
    elif (
        name != "data" or state.tensor_fields.data_aliases.get(id(value), (None, None))[1] is not tensor
    ):  # `p.data -= step`
        state.fall_back(f"it sets .{name} of a tensor")


def snapshot(state: TracingState, tensor: torch.Tensor) -> Any:
    """Copy a tensor as it is now, for the epilogue to print."""
    is_parameter = type(tensor) is torch.nn.Parameter
    requires_grad = get_field(state, tensor, "requires_grad")
    elements = call(state, torch.Tensor.clone, (call(state, torch.detach, (tensor,), {}),), {})
    if not (is_parameter or requires_grad):
        return elements
    node = get_field(state, tensor, "grad_fn")
    origin = None if node is None else type(node).__name__
    return DeferredText(printing_as, (elements, is_parameter, requires_grad, origin), {})
