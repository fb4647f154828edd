"""Handlers for the steps that `torch.func`'s transforms and dual tensors come down to.

PyTorch's own Python for `vmap`, `jacrev` and the others is traced like any code, with its checks of the arguments.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import Symbol
from thunder_python_frontend import higher_order_polyfills, private
from thunder_python_frontend.codegen.sources import Item
from thunder_python_frontend.codegen.statements import Assign, Live
from thunder_python_frontend.handlers import Handler, Handlers
from thunder_python_frontend.handlers.control_flow import in_place_of
from thunder_python_frontend.semantics import functions, tensors
from thunder_python_frontend.semantics.plain_values import concrete
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import ABSENT
from thunder_torch_ops import transform_symbols as symbols


def _step(symbol: Symbol, state: TracingState, /, *args: Any, level: int = 0) -> Any:
    return tensors.call(state, symbol, args, {})


def _with_axis(symbol: Symbol, position: int, state: TracingState, /, *args: Any) -> Any:
    return _step(symbol, state, *args[:position], concrete(state, args[position]), *args[position + 1 :])


def _unpack_dual(state: TracingState, dual: torch.Tensor, level: int = 0) -> tuple[Any, Any]:
    return _step(symbols.primal_of, state, dual), _step(symbols.tangent_of, state, dual)


def _allow_requires_grad(state: TracingState, is_allowed: bool) -> None:
    state.recorder.autograd.may_make_variables = is_allowed


def _set_forward_mode(state: TracingState, is_on: bool) -> None:
    if not (is_on and state.call(private.is_forward_mode_enabled, (), {})):
        state.fall_back("it switches forward-mode autodiff on or off")


def _ask_the_example(query: Callable[..., Any], state: TracingState, *args: Any) -> Any:
    return query(*args)


def nothing(*args: Any, **kwargs: Any) -> None:
    """Stand for a function whose effect does not concern a compiled program."""


def empty_block(*args: Any, **kwargs: Any) -> Any:
    """Stand for the generator of a context manager whose setting does not concern a compiled program."""
    yield


def _undoing_its_writes(function: Any, state: TracingState, /, *args: Any, **kwargs: Any) -> Any:
    """Trace a function that swaps items of dicts and puts them back, and spare the epilogue from doing both."""
    log = state.effects.log
    start = len(log)
    result = functions.call_python(state, function, args, kwargs)
    changes: dict[int, list[Any]] = collections.defaultdict(list)  # the keys that are set in each container
    for statement, _ in log[start:]:
        if (place := _item_set_by(statement)) is not None:
            changes[id(place[0])].append(place[1])

    def is_undone(statement: Any) -> bool:
        if (place := _item_set_by(statement)) is None:
            return False
        shadow = state.shadows.of(place[0])
        original = shadow.reads.get(place[1], ABSENT)
        is_only_set_here = shadow.write_count - shadow.undone_count == len(changes[id(place[0])])
        return is_only_set_here and original is not ABSENT and getattr(shadow, "writes", {}).get(place[1]) is original

    verdicts = [(entry, is_undone(entry[0])) for entry in log[start:]]
    log[start:] = [entry for entry, undone in verdicts if not undone]
    for entry, undone in verdicts:
        if undone and (place := _item_set_by(entry[0])) is not None:
            state.shadows.of(place[0]).undone_count += 1
    return result


def _in_any_order(function: Any, state: TracingState, /, *args: Any) -> Any:
    """Trace a function that goes through sets of names, where their order changes nothing in the program."""
    reason = state.cursor.unsaveable_because
    result = functions.call_python(state, function, args, {})
    state.cursor.unsaveable_because = reason
    return result


def _item_set_by(statement: Any) -> tuple[Any, Any] | None:
    """The container and the key, if the statement sets an item by a name."""
    if type(statement) is Assign and type(target := statement.target) is Item:
        container, key = target.container, target.key
        if type(container) is Live and type(key) is Live and type(key.value) is str:
            return container.value, key.value
    return None


def handlers() -> Handlers:
    """Give the handlers of this module."""
    steps = {function: getattr(symbols, name) for name, function in private.TRANSFORM_STEPS.items()}
    found: Handlers = {function: functools.partial(_step, symbol) for function, symbol in steps.items()}
    for name, position in (("remove_batch_axis", 1), ("add_batch_axis", 3)):
        found[private.TRANSFORM_STEPS[name]] = functools.partial(_with_axis, getattr(symbols, name), position)
    return found | {
        **{query: functools.partial(_ask_the_example, query) for query in private.TRANSFORM_QUERIES},
        private.unpack_dual: _unpack_dual,
        private.set_forward_mode_enabled: _set_forward_mode,
        private.allow_requires_grad: _allow_requires_grad,
        private.is_requires_grad_allowed: lambda state: state.recorder.autograd.may_make_variables,
    }


BY_NAME: dict[tuple[str, str], Handler] = {
    ("torch._export.utils", "_maybe_find_pre_dispatch_tf_mode_for_export"): nothing,
    ("torch._functorch.predispatch", "lazy_load_decompositions"): nothing,
    ("torch.autograd.forward_ad", "_maybe_load_decompositions"): nothing,
    ("torch.autograd.graph", "disable_saved_tensors_hooks"): empty_block,
    ("torch._dynamo.compiled_autograd", "_disable"): empty_block,
    ("torch._functorch.eager_transforms", "_jvp_with_argnums"): _undoing_its_writes,
    ("torch.nn.utils.stateless", "_functional_call"): _undoing_its_writes,
    ("torch.nn.utils.stateless", "_untie_named_tensors_map"): _in_any_order,
}
"""The handlers of Python functions, as in the table of that name."""

if torch.__version__ < "2.11":  # it computes the offsets as tensors, which would make its views depend on data
    BY_NAME["torch._functorch.eager_transforms", "_chunked_standard_basis_for_"] = in_place_of(
        higher_order_polyfills.standard_basis
    )
