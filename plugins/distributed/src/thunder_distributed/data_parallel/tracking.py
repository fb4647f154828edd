"""Prepares a data-parallel module's parameters for autodiff."""

from __future__ import annotations

from typing import Any

from thunder_core import CannotCompile, Tag, TensorProxy, Trace, names_in, tensors_among, transform
from thunder_distributed.data_parallel.plan_symbols import UNSHARDING, end_of_call, hand_out, replicate, track
from thunder_distributed.data_parallel.uncompiled import refuse_write
from thunder_prims import prims
from thunder_torch_ops.autograd_symbols import autograd_grad


@transform(stage="functionalize", position="first")
def check_parameter_uses(trace: Trace) -> Trace:
    """Refuse a trace that takes the gradients of data-parallel parameters itself, or writes to a gathered one."""
    gathered: dict[Any, tuple[Any, int]] = {}
    managed: set[str] = set()
    for line in trace.bound_symbols:
        if line.sym is track or line.sym in UNSHARDING:
            managed |= names_in(line.args[1])
            gathered.update((out.storage, (line.args[0], index)) for index, out in enumerate(line.output or ()))
        elif line.sym is autograd_grad and not managed.isdisjoint(names_in(line.args[1])):
            # Which of them exist is known only once the ranks have spoken, and Python would branch on that.
            raise CannotCompile("it takes the gradients of a data-parallel module's parameters", line.location)
        for tensor in line.written:
            if tensor.storage in gathered:
                refuse_write(*gathered[tensor.storage])
    return trace


@transform(stage="autodiff", position="first")
def replicate_parameters(trace: Trace) -> Trace:
    """Lead each use of a tracked parameter through `replicate`, however the program got hold of it."""
    if not any(line.sym is track for line in trace.bound_symbols):
        return trace
    replicas: dict[str, Any] = {}
    with trace.recording() as lines:
        for line in trace.body:
            if line.sym is track:
                with trace.recording(like=line) as replicating:
                    pairs = zip(line.args[1], replicate(*line.args))
                lines += replicating
                replicas.update((parameter.name, replica) for parameter, replica in pairs if parameter.requires_grad)
            else:
                is_store = line.sym is prims.copy_ or Tag.RESTORES_ALIASING in line.marks
                lines.append(line if is_store else line.swap(replicas))
    return trace.with_body(lines)


@transform(stage="autodiff", position="first")
def separate_calls(trace: Trace) -> Trace:
    """Under ZeRO-3, keep backward from gathering for a call before it is done with the collectives that follow it."""
    if not any(line.sym is end_of_call for line in trace.bound_symbols):
        return trace
    body = trace.body
    last_collective = max(index for index, line in enumerate(body) if Tag.COLLECTIVE in line.tags)
    pure = [(index, line) for index, line in enumerate(body) if Tag.RESTORES_ALIASING not in line.marks]
    last_read = {arg.name: index for index, line in pure for arg in line.flat_proxy_args}
    made: list[TensorProxy] = []
    copies: dict[str, Any] = {}
    with trace.recording() as lines:
        for index, line in enumerate(body):
            if line.sym is not end_of_call:
                lines.append(line if Tag.RESTORES_ALIASING in line.marks else line.swap(copies))
                made = [] if line.sym in UNSHARDING else made
                made += tensors_among(line.flat_proxy_outs)
            elif index < last_collective and not trace.is_imperative and any(value.requires_grad for value in made):
                leaving = tuple(value for value in made if last_read.get(value.name, 0) > index)
                with trace.recording(like=line) as handing:
                    copies.update(zip((value.name for value in leaving), hand_out(line.args[0], leaving)))
                lines += handing
    return trace.with_body(lines)


TRANSFORMS = [check_parameter_uses, replicate_parameters, separate_calls]
