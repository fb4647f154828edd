"""Selective checkpointing: asks a policy which lines of a checkpoint keep their results."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from thunder_core import BoundSymbol, Tag, TensorProxy
from thunder_core.ir.sizes import example
from thunder_core.pytree import tree_map
from thunder_prims.tags import AutogradTag
from thunder_python_frontend import private
from thunder_python_frontend.handlers import Handlers
from thunder_python_frontend.semantics import operators
from thunder_python_frontend.semantics.plain_values import items_of
from thunder_python_frontend.state.cursor import not_tracing
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import has_type
from thunder_torch_ops.private import AtenWatcher


class Policy:
    """What a traced `create_selective_checkpoint_contexts` returns for each of its contexts."""

    def __init__(self, rule: Any) -> None:
        self.rule = rule  # a function, or a list of operators


def policy_of(state: TracingState, context_fn: Callable[[], Any] | None) -> Policy | None:
    """Give the policy that a checkpoint's `context_fn` makes, or `None` if its contexts do nothing."""
    contexts = [] if context_fn is None else operators.as_list(state, state.call(context_fn, (), {}))
    if contexts and all(type(context) is Policy for context in contexts):
        policy: Policy = contexts[0]
        return policy
    if not all(type(context) is contextlib.nullcontext for context in contexts):
        state.fall_back("it gives checkpoint() a context_fn other than create_selective_checkpoint_contexts")
    return None


def mark_kept(state: TracingState, policy: Policy, first: int) -> None:
    """Mark each line from `first` on beneath which is an ATen operator whose result the policy saves."""
    lines = state.recorder.builder.lines
    for index, line in enumerate(lines[first:], first):
        calls = [] if line.is_view or Tag.COLLECTIVE in line.tags else _aten_calls(state, line)
        if sum(_saves(state, policy, *call) for call in calls):  # a policy may count, so it is asked about each
            lines[index] = line.marked(AutogradTag.KEPT)


def _aten_calls(state: TracingState, line: BoundSymbol) -> list[tuple[Any, ...]]:
    function = line.spelling or line.sym.python_impl
    calls: list[tuple[Any, ...]] = []
    if function is None or not line.sym.calls_pytorch:
        return calls

    def note(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        calls.append((operator, args, kwargs, result := operator(*args, **kwargs)))
        return result

    def stand_in(value: Any) -> Any:
        if not isinstance(value, TensorProxy):
            return state.recorder.examples.real(value)
        shape, strides = ([example(size) for size in sizes] for sizes in (value.shape, value.strides))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)

    def run() -> None:
        args, kwargs = tree_map(stand_in, (line.args, line.kwargs))
        with AtenWatcher(note):
            function(*args, **kwargs)

    if line.tags.isdisjoint({Tag.RANDOM, Tag.CHECK, Tag.EFFECT}) and not line.written:
        with not_tracing(), torch.no_grad(), contextlib.suppress(Exception):  # a line that fails here is recomputed
            state.recorder.examples.run(run)
    return [call for call in calls if call[0] not in private.IGNORED_BY_POLICIES]


def _saves(state: TracingState, policy: Policy, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    state.externals.pin(operator)
    if has_type(policy.rule, list):
        return any(listed is operator for listed in items_of(state, policy.rule))

    def shown(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return state.call(torch.empty, (tuple(value.shape),), {"dtype": value.dtype, "device": value.device})

    with state.recorder.builder.recording():
        args, kwargs, result = tree_map(shown, (args, kwargs, result))
        context = torch.utils.checkpoint.SelectiveCheckpointContext(is_recompute=False)
        context.op_output = result
        answer = state.call(policy.rule, (context, operator, *args), kwargs)
    return answer if type(answer) is bool else not answer.name.endswith("RECOMPUTE")


def _create_contexts(state: TracingState, policy_fn_or_list: Any, allow_cache_entry_mutation: bool = False) -> Any:
    if has_type(policy_fn_or_list, list):
        torch.utils.checkpoint.create_selective_checkpoint_contexts(items_of(state, policy_fn_or_list))  # for its error
    elif not callable(policy_fn_or_list):
        raise TypeError("policy_fn_or_list must be either a function or a list of ops.")
    return Policy(policy_fn_or_list), Policy(policy_fn_or_list)


def handlers() -> Handlers:
    """Give the handlers of this module."""
    return {torch.utils.checkpoint.create_selective_checkpoint_contexts: _create_contexts}
