"""Records the steps of `torch.func`'s transforms and of forward-mode autodiff.

The examples go through PyTorch's own transforms, so that their values, errors and `requires_grad` are eager's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core import BoundSymbol, CannotCompile, Storage, Symbol, Tag, TensorProxy, proxies_in, tensors_among
from thunder_core.ir import layout
from thunder_core.ir.sizes import example
from thunder_python_frontend import private
from thunder_python_frontend.recording.context import Level, RecordingContext
from thunder_python_frontend.recording.eager_layout import strides_like
from thunder_python_frontend.recording.queries import QUERIES
from thunder_torch_ops import private as torch_private
from thunder_torch_ops import transform_symbols as symbols
from thunder_torch_ops.autograd_symbols import Checkpoint

Answer = Callable[..., Any]


def _records(*steps: Symbol) -> Callable[[Answer], Answer]:
    """Have the decorated function record these symbols. It takes the recorder, the symbol and its arguments."""

    def register(record: Answer) -> Answer:
        for step in steps:
            QUERIES[step] = lambda recorder, *args, step=step: record(recorder, step, *args)
        return record

    return register


def _run(recorder: RecordingContext, step: Symbol, *args: Any) -> Any:
    assert step.python_impl is not None
    return recorder.examples.run(step.python_impl, *map(recorder.examples.real, args))


def _is_checkpointed(marks: frozenset[Any]) -> bool:
    return any(isinstance(mark, Checkpoint) for mark in marks)


@_records(*symbols.ENTRIES)
def _enter(recorder: RecordingContext, step: Symbol, *settings: Any) -> Any:
    if step is symbols.enter_grad and (private.has_saved_tensor_hooks() or _is_checkpointed(recorder.builder.marks)):
        raise CannotCompile("it takes a gradient with torch.func under a checkpoint, or hooks on saved tensors")
    recorder.autograd.has_transforms = True
    assert step.python_impl is not None
    number = step.python_impl(*map(recorder.examples.real, settings))
    recorder.autograd.levels.append(Level(step, torch.is_grad_enabled(), len(recorder.builder.lines)))
    recorder.builder.record(step.bind(*settings, output=None))
    return number


@_records(*symbols.EXITS)
def _exit(recorder: RecordingContext, step: Symbol) -> None:
    levels = recorder.autograd.levels
    if not levels or levels[-1].entry is not symbols.ENTRIES[symbols.EXITS.index(step)]:
        raise CannotCompile("it leaves a dual level that is not the innermost transform")
    assert step.python_impl is not None
    step.python_impl()
    inside = recorder.builder.lines[levels.pop().start :]
    if step is symbols.exit_grad and any(_is_checkpointed(line.marks) for line in inside):
        raise CannotCompile("it takes a gradient with torch.func through a checkpoint")
    recorder.builder.record(step.bind(output=None))


def _record(recorder: RecordingContext, step: Symbol, args: Sequence[Any], result: torch.Tensor) -> torch.Tensor:
    proxy = step(*map(recorder.examples.proxy, args))
    if Tag.VIEW not in step.tags and not torch_private.is_batched(result):
        proxy.strides = strides_like(result, proxy.shape)
    elif Tag.VIEW not in step.tags:
        proxy.strides = layout.dense_strides(proxy.shape, layout.memory_order(result.shape, [result.stride()]))
    recorder.examples.bind(result, proxy)
    return result


def _distinct(recorder: RecordingContext, result: torch.Tensor) -> torch.Tensor:
    """Give a result as an object of its own. PyTorch may hand back one that stands for an earlier variable."""
    if recorder.examples.knows(recorder.examples.visible(result)):
        with torch.enable_grad():
            result = recorder.examples.run(torch.ops.aten.alias.default, result)
    return result


@_records(symbols.remove_batch_axis, symbols.wrap)
def _cross(recorder: RecordingContext, step: Symbol, *args: Any) -> torch.Tensor:
    return _record(recorder, step, args, _distinct(recorder, _run(recorder, step, *args)))


@_records(symbols.add_batch_axis)
def _stack(recorder: RecordingContext, step: Symbol, sample: torch.Tensor, level: int, size: Any, axis: int) -> Any:
    if torch_private.is_batched(sample, level):
        return _cross(recorder, step, sample, level, size, axis)
    shape = list(recorder.proxy_of(sample).shape)
    shape.insert(axis % (len(shape) + 1), size)
    return recorder.call(torch.Tensor.expand, (sample, shape), {})


@_records(symbols.unwrap)
def _unwrap(recorder: RecordingContext, step: Symbol, tensor: torch.Tensor, level: int) -> torch.Tensor:
    result: torch.Tensor = _run(recorder, step, tensor, level)
    if recorder.examples.knows(result := recorder.examples.visible(result)):
        return result  # the function has passed an argument through
    # Under `no_grad`, the transform differentiates what the autograd around it does not see.
    transform = next(level for level in reversed(recorder.autograd.levels) if level.entry is not symbols.enter_duals)
    recorder.builder.grad_enabled = transform.entry is not symbols.enter_grad or transform.had_grad_enabled
    return _record(recorder, step, (tensor, level), result)


@_records(symbols.differentiate_by)
def _differentiate_by(recorder: RecordingContext, step: Symbol, tensor: torch.Tensor) -> torch.Tensor:
    return _record(recorder, step, (tensor,), _run(recorder, step, tensor))


@_records(symbols.make_dual, symbols.primal_of, symbols.tangent_of)
def _dual(recorder: RecordingContext, step: Symbol, *args: torch.Tensor) -> torch.Tensor | None:
    levels = recorder.autograd.levels
    examples = recorder.examples
    if not levels or levels[-1].entry not in (symbols.enter_duals, symbols.enter_jvp):
        raise CannotCompile("it packs or unpacks a dual tensor inside another transform")
    result = _run(recorder, step, *args)
    if result is None:
        return None
    if step is symbols.tangent_of:  # it may be the tensor that `make_dual` was given, or have no memory
        result = recorder.examples.run(torch.clone, result)
    result = _record(recorder, step, args, _distinct(recorder, result))
    if step is symbols.tangent_of and (examples.placeholder_storages or examples.has_placeholder_gradients):
        examples.placeholder_storages.add(recorder.proxy_of(result).storage)
    return result


def require_closed(recorder: RecordingContext, results: Sequence[Any]) -> None:
    """Raise if a transform, or a tensor that belongs to one, would outlive the call."""
    if recorder.autograd.levels:
        raise CannotCompile("it leaves a dual level open")
    if any(isinstance(result, torch.Tensor) and torch_private.is_wrapper(result) for result in results):
        raise CannotCompile("a tensor from inside a transform of torch.func outlives the call")


def shares_across_transforms(lines: Sequence[BoundSymbol], arguments: Any, results: Any) -> bool:
    """Whether the program could see that a batch shares memory with its samples, or a dual tensor with its parts.

    A trace gives each of those a storage of its own, and would then have to run in order.
    """
    kept = {tensor.storage for tensor in tensors_among(proxies_in((arguments, results)))}
    last_reads = {arg.storage: i for i, line in enumerate(lines) for arg in tensors_among(line.flat_proxy_args)}
    groups: dict[Storage, set[Storage]] = {}
    duals: set[Storage] = set()
    for index, line in enumerate(lines):
        if line.sym in (symbols.remove_batch_axis, symbols.add_batch_axis):
            group = groups.setdefault(line.args[0].storage, {line.args[0].storage})
            group.add(line.output.storage)
            groups[line.output.storage] = group
        elif line.sym in (symbols.make_dual, symbols.primal_of, symbols.tangent_of):
            duals.update(tensor.storage for tensor in tensors_among((*line.args, line.output)))
        elif line.sym is symbols.exit_duals:
            duals.clear()
        for tensor in line.written:
            others = groups.get(tensor.storage, set()) - {tensor.storage}
            if tensor.storage in duals or any(other in kept or last_reads.get(other, 0) > index for other in others):
                return True
    seen = [result for result in tensors_among(proxies_in(results)) if _has_elements(result)]
    return any(len(groups.get(result.storage, set()) & kept) > 1 for result in seen)


def _has_elements(tensor: TensorProxy) -> bool:
    return example(tensor.numel()) > 0
