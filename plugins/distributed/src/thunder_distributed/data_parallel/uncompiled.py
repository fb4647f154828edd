"""A plan under PyTorch's own autograd, for a call that runs as Python. Its collectives are those of a compiled call."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from thunder_core.runtime.wrappers import call_with_items, passes_on, set_items
from thunder_distributed import private
from thunder_distributed.collectives import communication
from thunder_distributed.data_parallel import ordering
from thunder_distributed.data_parallel.plan import FSDPType, Plan


class _Call:
    """The state that one call of the module keeps for its backward pass."""

    def __init__(self, plan: Plan, syncs: bool) -> None:
        self.plan, self.syncs, self.members = plan, syncs, plan.trainable
        self.gathers: list[Any] | None = None  # while a backward pass is running

    def begin_backward(self) -> None:
        """Join the gathers that compiled ranks make under ZeRO-3, though this rank still has the whole parameters."""
        if self.gathers is not None:
            return
        self.gathers = []
        ending = self.end_backward
        private.after_backward(ending)
        weakref.finalize(ending, self.clean_up)  # a backward pass that raises only drops its callbacks
        plan = self.plan
        buckets = plan.gathers(for_backward=True) if plan.strategy is FSDPType.ZERO3 else []
        if buckets and self.syncs:  # no rank can need more than all of them first, so the answer is known
            proposals = ordering.propose(plan, [len(buckets)] * len(plan.reductions(self.members)))
            if proposals is not None:
                self.gathers.append(proposals)
        scratch: dict[Any, torch.Tensor] = {}  # no one reads what arrives
        for bucket in sorted(buckets, key=lambda bucket: -bucket.width):
            first = bucket.parameters[0]
            if (first.dtype, first.device) not in scratch:
                scratch[first.dtype, first.device] = first.new_empty(bucket.rows * bucket.width)
        for bucket in buckets:
            row = bucket.pack_own_shards()[0]
            ignored = scratch[row.dtype, row.device][: bucket.rows * len(row)]
            self.gathers.append(communication.all_gather_single(ignored, row, plan.group, async_op=True))

    def end_backward(self) -> None:
        for work in self.gathers or ():
            work.wait()
        self.clean_up()

    def clean_up(self) -> None:
        self.gathers = None
        if self.plan.holds_whole_parameters:
            set_items(self.plan.places, [self.plan.parameters[index] for index in self.plan.holders])
            self.plan.holds_whole_parameters = False


class _WholeParameters(torch.autograd.Function):
    """Gives the whole parameters in forward, and reduces their gradients in backward."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *parameters: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        whole = parameters if call.plan.strategy is None else call.plan.unshard(parameters)
        values = tuple(value.detach() for value in whole)
        ctx.mark_non_differentiable(*(value for value, p in zip(values, parameters) if not p.requires_grad))
        return values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        call: _Call = ctx.call
        call.begin_backward()
        local = [grads[index] for index in call.members]
        if not call.syncs:
            call.plan.keep_gradients(call.members, local)
        reduced = dict(zip(call.members, call.plan.reduce(call.members, local))) if call.syncs else {}
        return None, *map(reduced.get, range(len(grads)))


def whole_parameters(plan: Plan, parameters: Sequence[torch.Tensor], syncs: bool = True) -> tuple[torch.Tensor, ...]:
    """The whole parameters, as tensors whose gradients are reduced on their way back."""
    values: tuple[torch.Tensor, ...] = _WholeParameters.apply(_Call(plan, syncs), *parameters)
    return values


def refuse_write(plan: Plan, index: int) -> None:
    """Raise the error for a write to a gathered parameter."""
    raise RuntimeError(
        f"The forward pass writes to {plan.names[index]}, but under fsdp it has only a gathered copy of that."
        " Write to the shard outside of forward, or make it a buffer"
    )


@passes_on
def call_with_parameters(plan: Plan, syncs: bool, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `forward` with the whole parameters in the modules."""
    call = _Call(plan, syncs)
    values = _WholeParameters.apply(call, *plan.parameters)
    held = [values[index] for index in plan.holders]
    versions = list(map(private.version_of, values))
    result = call_with_items(plan.places, held, forward, args, kwargs)
    for index, version in enumerate(versions):
        if plan.strategy and private.version_of(values[index]) != version:
            refuse_write(plan, index)
    outputs = [leaf for leaf in private.all_leaves(result) if isinstance(leaf, torch.Tensor)]
    _require_no_direct_use(plan, values, outputs)
    _swap_in_for_backward(call, held, outputs)
    return result


def _require_no_direct_use(plan: Plan, values: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
    """Raise if `forward` has used a parameter itself in the place of its value here: that gradient is not reduced."""
    node = next((value.grad_fn for value in values if value.grad_fn is not None), None)
    used = set() if node is None else private.leaves_used_since(node, outputs)
    for name, parameter in zip(plan.names, plan.parameters):
        if parameter in used:
            raise RuntimeError(
                f"The forward pass reaches {name} other than through its module, so ddp and fsdp cannot reduce its"
                " gradient. Read it as an attribute of its module, and not from a list or a closure"
            )


def _swap_in_for_backward(call: _Call, held: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
    """Put the whole parameters into the modules again during backward, where a checkpoint has to find them."""

    def swap_in(grad: torch.Tensor) -> None:
        call.begin_backward()
        set_items(call.plan.places, held)
        call.plan.holds_whole_parameters = True
        if not private.graph_is_retained():  # the caller may keep the loss, and with it this hook
            for handle in handles:
                handle.remove()

    handles = [output.register_hook(swap_in) for output in outputs if output.grad_fn is not None]
