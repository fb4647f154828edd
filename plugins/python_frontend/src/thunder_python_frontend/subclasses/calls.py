"""Decides how a call with a tensor subclass is recorded, and shows the program the members of a result."""

from __future__ import annotations

import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core import CannotCompile
from thunder_core.pytree import tree_leaves, tree_map
from thunder_python_frontend.files import is_installed_file
from thunder_python_frontend.state.subclasses import Flat
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.subclasses import jagged
from thunder_python_frontend.subclasses.arguments import flat_form
from thunder_python_frontend.subclasses.dispatch import Member
from thunder_python_frontend.subclasses.forms import flatten, is_flattenable
from thunder_python_frontend.subclasses.passes import SubclassCall, with_constants
from thunder_python_frontend.subclasses.purity import guard_code, without_effects
from thunder_python_frontend.subclasses.sizes import from_torch

_REFUSED = frozenset(
    """
    data_ptr untyped_storage storage set_ resize_ share_memory_ numpy __array__ __dlpack__ backward grad retain_grad
    register_hook register_post_accumulate_grad_hook requires_grad_ detach_ as_subclass __repr__ __reduce_ex__
    """.split()  # noqa: SIM905
)

_IN_PLACE = re.compile(r"[a-z]\w*[a-z0-9]_|__i(add|sub|mul|truediv|div|pow|mod|floordiv)__|__setitem__")


def is_method_of_a_library(function: types.FunctionType) -> bool:
    """Whether an installed subclass defines this function or is made by it. It runs for real, as the operators do."""
    owner: Any = function.__globals__.get(function.__code__.co_qualname.partition(".")[0])
    if function is torch.nested.nested_tensor_from_jagged:
        return True
    return issubclass(type(owner), type) and is_flattenable(owner) and is_installed_file(function.__code__.co_filename)


def call(state: TracingState, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Record a call on arguments that have been guarded, and give its result."""
    name = getattr(function, "__name__", "")
    if (
        name == "requires_grad_"
        and flat_form(state, args[0]).form.requires_grad == (*args[1:], *kwargs.values(), True)[0]
    ):
        return args[0]
    if state.recorder.autograd.levels and name != "getattr":
        raise CannotCompile("it uses a tensor subclass inside a transform of torch.func")
    if name in _REFUSED:
        raise CannotCompile(f"it calls {name}() on a tensor subclass")
    if isinstance(function, type):
        guard_code(state, function)
    if name == "__iter__":
        return iter(call(state, torch.unbind, args, {}))
    if name == "scaled_dot_product_attention" and args and args[0].is_nested:
        stand_ins = [state.externals.pin(each).value for each in (jagged.is_for, jagged.attention)]
        if state.call(stand_ins[0], tuple(args), kwargs):
            return state.call(stand_ins[1], tuple(args), kwargs)
    with without_effects(state):
        if _writes_first_argument(function, args, kwargs) and _is_tracked(state, (args, kwargs)):
            return _call_in_place(state, function, args, kwargs)
        return SubclassCall(state).record(function, args, kwargs)


def _writes_first_argument(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if type(function) is types.FunctionType and "inplace" in (names := function.__code__.co_varnames):
        return bool((dict(zip(names, args)) | kwargs).get("inplace"))
    name = getattr(function, "__name__", "").partition(".")[0]
    return bool(args) and isinstance(args[0], torch.Tensor) and _IN_PLACE.fullmatch(name) is not None


def _is_tracked(state: TracingState, arguments: Any) -> bool:
    tensors = (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor))
    return torch.is_grad_enabled() and any(
        flat.form.requires_grad
        if (flat := state.subclasses.find(tensor))
        else state.recorder.examples.real(tensor).requires_grad
        for tensor in tensors
    )


def _call_in_place(state: TracingState, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Record a write that autograd tracks: the call on a copy, and then plain writes of its members."""

    def on_a_copy(target: torch.Tensor, *rest: Any, **options: Any) -> torch.Tensor:
        function(copy := target.clone(), *rest, **options)
        return copy

    target = args[0]
    written = SubclassCall(state).record(on_a_copy, args, kwargs)
    old, new = state.subclasses.find(target), state.subclasses.find(written)
    if old is None and new is None:
        return state.call(torch.Tensor.copy_, (target, written), {})
    if not (old and new and old.carriers and new.carriers) or state.externals.find(target) is not None:
        raise CannotCompile(f"it writes to a {type(target).__name__} in a way that starts its history in autograd")
    if old.form != new.form or old.carriers[0][0] != new.carriers[0][0]:
        raise CannotCompile(f"a write changes the form of a {type(target).__name__}")
    for destination, source in zip(old.carriers[0][1], new.carriers[0][1]):
        state.call(torch.Tensor.copy_, (destination, source), {})
    return target


def shown_member(state: TracingState, tensor: torch.Tensor, value: Any) -> Any:
    """Give the program an attribute of a subclass's tensor that was made during the call."""
    if not any(isinstance(leaf, (torch.Tensor, torch.SymInt)) for leaf in tree_leaves(value)):
        return value
    flat = flat_form(state, tensor)
    current = dict(zip(map(id, flatten(tensor)[1]), flat.leaves))

    def shown(leaf: Any) -> Any:
        if type(leaf) is Member and id(leaf) in current:
            example = current[id(leaf)]
            return state.call(torch.detach, (example,), {}) if flat.is_carrier(example) else example
        if isinstance(leaf, torch.Tensor) and is_flattenable(type(leaf)):
            form, members, sizes = flatten(leaf)
            state.subclasses.add(
                leaf, Flat(with_constants(form), list(map(shown, members)), tree_map(from_torch, sizes))
            )
        return leaf.example if type(leaf) is Member else from_torch(leaf)

    return tree_map(shown, value)
