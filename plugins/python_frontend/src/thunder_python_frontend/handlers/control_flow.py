"""Handlers for `torch.cond`, `while_loop` and `scan`.

Each becomes one line, with its functions as subprograms. Where a function cannot stand alone, or inside a transform of
`torch.func`, the operator is traced as Python's own `if` or loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core import TensorProxy, proxies_in
from thunder_core.ir import layout
from thunder_python_frontend import higher_order_polyfills as polyfills
from thunder_python_frontend.handlers import Handler, Handlers
from thunder_python_frontend.recording.subprograms import Body, order_of, parameter_like, record_body, record_call
from thunder_python_frontend.semantics import operators, tensors
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import has_type
from thunder_torch_ops.higher_order import control_flow
from thunder_torch_ops.private import is_batched

Tensors = Sequence[torch.Tensor]


def traced_body(state: TracingState, name: str, function: Callable[..., Any], parameters: Tensors) -> Body:
    """Trace a function that gives a tensor or a list of them."""

    def run(*args: torch.Tensor) -> Any:
        return tensors.prepared(state, function, state.call(function, args, {}))

    effects = state.effects.count
    caller = state.cursor.location
    body = record_body(state.recorder, name, run, parameters)
    if state.effects.count > effects:
        state.fall_back(f"its {name} has a side effect in Python")
    state.cursor.location = caller  # the operator is recorded next, before any line of the user's runs
    return body


def _used(state: TracingState, values: Any) -> list[Any]:
    return [
        tensors.use(state, each) if has_type(each, torch.Tensor) else each for each in operators.iterate(state, values)
    ]


def _are_tensors(values: Sequence[Any]) -> bool:
    return all(has_type(value, (torch.Tensor, TensorProxy)) for value in values)


def _have_one_shape(first: Sequence[TensorProxy], second: Sequence[TensorProxy], what: str) -> bool:
    described = ([(each.dtype, each.device, each.ndim) for each in some] for some in (first, second))
    if next(described) != next(described):
        raise RuntimeError(f"{what} differ in number, dtype, device or rank")
    return all(a.shape == b.shape for a, b in zip(first, second))


def _require_one_shape(first: Sequence[TensorProxy], second: Sequence[TensorProxy], what: str) -> None:
    if not _have_one_shape(first, second, what):
        raise RuntimeError(f"{what} differ in shape")


def _fresh(like: TensorProxy) -> TensorProxy:
    return TensorProxy(like=like, shape=like.shape, strides=layout.dense_strides(like.shape, order_of(like)))


def _choose(state: TracingState, predicate: torch.Tensor, if_true: Any, if_false: Any) -> Any:
    recorder = state.recorder
    if is_batched(tensors.use(state, predicate)):
        return state.call(polyfills.choose_by_sample, (predicate, if_true, if_false), {})
    if not recorder.autograd.levels:
        bodies = [
            traced_body(state, name, branch, ()) for name, branch in (("true_fn", if_true), ("false_fn", if_false))
        ]
        are_plain = all(body.can_stand_alone and _are_tensors(body.results) for body in bodies)
        if are_plain and _have_one_shape(bodies[0].results, bodies[1].results, "The results of two branches"):
            captured = proxies_in([body.captured for body in bodies])
            results = list(map(_fresh, bodies[0].results))
            branches = (body.as_subprogram(recorder, captured) for body in bodies)
            args = (*branches, recorder.proxy_of(predicate), captured, list(map(order_of, results)))
            return _record(state, control_flow.cond, bodies, args, results)
    return state.call(if_true if operators.truth(state, predicate) else if_false, (), {})


def _repeat(state: TracingState, step: Any, holds: Any, carried: Any) -> Any:
    results = state.call(polyfills.with_ints_as_tensors, (step, holds, carried), {})
    return state.call(polyfills.repeat_in_python, (step, holds, carried), {}) if results is None else results


def _repeat_on_tensors(state: TracingState, step: Any, holds: Any, carried: Any) -> Any:
    recorder = state.recorder
    holds, *carried = _used(state, [holds, *carried])
    if not recorder.autograd.levels and _are_tensors([holds, *carried]):
        body = traced_body(state, "body_fn", step, [parameter_like(recorder, each) for each in carried])
        if body.can_stand_alone and _are_tensors(body.results):
            _require_one_shape(body.parameters, body.results[1:], "The values before and after a step of while_loop")
            results = list(map(_fresh, body.parameters))
            values = recorder.proxy_of(holds), list(map(recorder.proxy_of, carried))
            args = (body.as_subprogram(recorder, body.captured), *values, body.captured, list(map(order_of, results)))
            return _record(state, control_flow.while_loop, [body], args, results)
    return None


def _fold(state: TracingState, step: Any, carried: Any, sequences: Any) -> Any:
    recorder = state.recorder
    carried, sequences = _used(state, carried), _used(state, sequences)
    if not recorder.autograd.levels:
        parameters = [parameter_like(recorder, each) for each in carried]
        parameters += [parameter_like(recorder, each, item=True) for each in sequences]
        body = traced_body(state, "combine_fn", step, parameters)
        if body.can_stand_alone and _are_tensors(body.results):
            before, count = body.parameters[: len(carried)], recorder.proxy_of(sequences[0]).shape[0]
            _require_one_shape(before, body.results[: len(carried)], "The values before and after a step of scan")
            stacks = [TensorProxy(like=each, shape=(count, *each.shape)) for each in body.results[len(carried) :]]
            results = [*map(_fresh, before), *stacks]
            values = ([recorder.proxy_of(each) for each in some] for some in (carried, sequences))
            args = (body.as_subprogram(recorder, body.captured), *values, body.captured, list(map(order_of, results)))
            return _record(state, control_flow.scan, [body], args, results)
    return state.call(polyfills.fold_in_python, (step, carried, sequences), {})


def _record(state: TracingState, *call: Any) -> list[torch.Tensor]:
    state.recorder.location = state.cursor.location_with_module()
    results = record_call(state.recorder, *call)
    state.effects.note_result(results)
    return results


def _traced_as(polyfill: Callable[..., Any], original: Any, state: TracingState, /, *args: Any, **kwargs: Any) -> Any:
    return state.call(polyfill, args, kwargs)


def in_place_of(polyfill: Callable[..., Any]) -> Handler:
    """The handler, for the table by name, that traces `polyfill`."""
    return functools.partial(_traced_as, polyfill)


HANDLERS: Handlers = {
    polyfills.choose: _choose,
    polyfills.repeat: _repeat,
    polyfills.repeat_on_tensors: _repeat_on_tensors,
    polyfills.fold: _fold,
    control_flow.cond.python_impl: functools.partial(in_place_of(polyfills.cond_line), None),
    control_flow.while_loop.python_impl: functools.partial(in_place_of(polyfills.while_loop_line), None),
    control_flow.scan.python_impl: functools.partial(in_place_of(polyfills.scan_line), None),
}

BY_NAME: dict[tuple[str, str], Handler] = {
    ("torch._higher_order_ops.cond", "cond"): in_place_of(polyfills.cond),
    ("torch._higher_order_ops.while_loop", "while_loop"): in_place_of(polyfills.while_loop),
    ("torch._higher_order_ops.scan", "scan"): in_place_of(polyfills.scan),
    ("torch._higher_order_ops.map", "map"): in_place_of(polyfills.map_rows),
}
"""The handlers of Python functions, as in the table of that name."""
