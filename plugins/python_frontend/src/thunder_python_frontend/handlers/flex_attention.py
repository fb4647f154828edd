"""Handlers for `flex_attention`, and for what `create_block_mask` needs besides `vmap`."""

from __future__ import annotations

import functools
from typing import Any

import torch

from thunder_core import TensorProxy
from thunder_core.ir import layout
from thunder_python_frontend import higher_order_polyfills as polyfills
from thunder_python_frontend.handlers import Handler, Handlers
from thunder_python_frontend.handlers.control_flow import in_place_of, traced_body
from thunder_python_frontend.handlers.transforms import empty_block
from thunder_python_frontend.recording.subprograms import Body, order_of, record_call, scalar_samples
from thunder_python_frontend.semantics import functions, tensors
from thunder_python_frontend.state.tracing import TracingState
from thunder_torch_ops.higher_order.flex_attention import Modifications, flex_attention, working_dtype
from thunder_torch_ops.higher_order.subprograms import inherited_options


def _traced_mod(state: TracingState, name: str, mod: Any, dtypes: list[torch.dtype], device: Any) -> Body | None:
    if mod is None:
        return None
    with scalar_samples(state.recorder, [*dtypes, *[torch.int64] * 4], device) as samples:
        body = traced_body(state, name, mod, samples)
    if not isinstance(body.results, TensorProxy) or body.results.ndim:
        raise RuntimeError(f"The {name} of flex_attention must return a tensor of one number")
    if not body.can_stand_alone:
        state.fall_back(f"its {name} reads the value of a tensor, or takes gradients")
    return body


def _attend(state: TracingState, query: Any, key: Any, value: Any, score_mod: Any, mask_mod: Any, scale: Any) -> Any:
    recorder = state.recorder
    if recorder.autograd.levels:
        state.fall_back("it calls flex_attention inside a transform of torch.func")
    operands = [recorder.proxy_of(tensors.use(state, each)) for each in (query, key, value)]
    q, _, v = operands
    dtype = working_dtype(q.dtype)
    bodies = [
        _traced_mod(state, "score_mod", score_mod, [dtype], q.device),
        _traced_mod(state, "mask_mod", mask_mod, [], q.device),
    ]
    captured = tuple(() if body is None else body.captured for body in bodies)
    score, mask = (None if body is None else body.as_subprogram(recorder, body.captured) for body in bodies)
    order = (3, *(axis for axis in order_of(q) if axis != 3))  # the queries' layout, as in eager
    shape = (*q.shape[:3], v.shape[3])
    out = TensorProxy(like=q, shape=shape, strides=layout.dense_strides(shape, order))
    results = [out, *(TensorProxy(like=q, shape=shape[:3], dtype=dtype) for _ in range(2))]
    args = (Modifications(score, mask, inherited_options()), *operands, scale, captured, order)
    recorder.location = state.cursor.location_with_module()
    found = record_call(recorder, flex_attention, [body for body in bodies if body], args, results)
    state.effects.note_result(found)
    return found


def _switch_mode(method: Any, state: TracingState, mode: Any, *exception: Any) -> Any:
    """Skip the mode by which `create_mask` lets a sample index a tensor, which the recorder does anyway."""
    if type(mode).__name__ == "TransformGetItemToIndex":
        return None if exception else mode
    return functions.call_python(state, method, (mode, *exception), {})


HANDLERS: Handlers = {
    polyfills.attend: _attend,
    flex_attention.python_impl: functools.partial(in_place_of(polyfills.flex_attention_line), None),
}

BY_NAME: dict[tuple[str, str], Handler] = {
    ("torch.nn.attention.flex_attention", "flex_attention"): in_place_of(polyfills.flex_attention),
    ("torch.fx.traceback", "annotate"): empty_block,
    ("torch.overrides", "TorchFunctionMode.__enter__"): _switch_mode,
    ("torch.overrides", "TorchFunctionMode.__exit__"): _switch_mode,
}
"""The handlers of Python functions, as in the table of that name."""
