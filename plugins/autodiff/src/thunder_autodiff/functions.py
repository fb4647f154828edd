"""The `autograd.Function` by which PyTorch's engine runs a compiled backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch

from thunder_autodiff import private
from thunder_autodiff.backward import BackwardPass, Wanted
from thunder_core.ir.watching import is_watched
from thunder_core.private import hidden_from_dynamo

_SECOND_TIME = "Trying to backward through the graph a second time. Specify retain_graph=True"


@attrs.define
class _Remainder:
    """What a node has saved, once a backward pass has gone through a part of it. The engine drops its own copy."""

    tensors: list[torch.Tensor]
    versions: list[int]
    freed: frozenset[Any] = frozenset()


class CompiledBackward(torch.autograd.Function):
    """An autograd node whose outputs are computed already, and whose backward runs a `BackwardPass`."""

    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Save what `state` holds for backward, and return its outputs."""
        ctx.backward_pass, outputs, tensors, ctx.others, arguments = state
        ctx.remainder = None
        ctx.set_materialize_grads(False)
        if private.has_saved_tensor_hooks():
            # They may be there to free memory, so they get the arguments of a replay too.
            positions = {id(tensor): position for position, tensor in enumerate(tensors)}
            tensors = list(tensors)
            for tensor in arguments:
                if isinstance(tensor, torch.Tensor) and id(tensor) not in positions and _is_worth_packing(tensor):
                    positions[id(tensor)] = len(tensors)
                    tensors.append(tensor)
            arguments = [_Packed(positions[id(value)]) if id(value) in positions else value for value in arguments]
        ctx.replay_arguments = arguments
        ctx.versions = private.versions(arguments)
        ctx.save_for_backward(*tensors)
        return tuple(outputs)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        """Run the compiled backward pass, or a replay where only PyTorch can give the answer."""
        backward_pass: BackwardPass = ctx.backward_pass
        remainder: _Remainder | None = ctx.remainder
        tensors = ctx.saved_tensors if remainder is None else remainder.tensors
        if ctx.replay_arguments is None:
            raise RuntimeError(_SECOND_TIME)
        if backward_pass.freed_steps or backward_pass.reentrant_steps:
            _require_runnable_steps(ctx, cotangents)
        given = [grad for grad in cotangents if grad is not None]
        if torch.is_grad_enabled() or not all(map(private.has_storage, given)):
            return None, *_replayed_backward(ctx, tensors, cotangents)
        if torch.is_anomaly_enabled() and backward_pass.replay is not None and _is_unwritten(ctx):
            return None, *_replayed_backward(ctx, tensors, cotangents)
        saved = [*tensors[: backward_pass.saved_tensor_count], *ctx.others]
        wanted = None if private.runs_whole_graph() else _wanted(ctx)
        is_whole = wanted is None and remainder is None and len(given) == len(cotangents)
        if (is_whole or not _keeps_a_remainder(ctx, tensors, cotangents, wanted)) and not private.graph_is_retained():
            private.release_saved_tensors(ctx)
            ctx.others = ()
            ctx.remainder = None
            if saved:  # as in eager, a node that saves nothing can run again
                ctx.replay_arguments = None
        del tensors, remainder  # so that the function can free each at its last use
        if backward_pass.is_symbolic:
            pattern = tuple([None if grad is None else () for grad in cotangents])
        else:
            pattern = tuple([None if grad is None else grad.stride() for grad in cotangents])  # type: ignore[misc]
        function = backward_pass.compiled.get((pattern, wanted)) or backward_pass.function_for(pattern, wanted)
        if is_watched():
            function = backward_pass.watched(function)
        try:
            if not private.any_autocast_enabled():
                return None, *function(saved, given)
            with private.without_autocast():
                return None, *function(saved, given)
        except Exception as error:
            if (line := backward_pass.failed_line(error)) is not None and line.location is not None:
                error.add_note(f"In the backward of {line.location}")
            raise


@attrs.frozen
class _Packed:
    """Stands for the saved tensor at this position."""

    position: int


def _is_worth_packing(tensor: torch.Tensor) -> bool:
    return not (tensor.is_leaf and tensor.requires_grad) and not tensor.is_inference()  # the graph holds a leaf anyway


def _wanted(ctx: Any) -> Wanted:
    """For each input, whether the running backward pass needs its gradient. `None` means all of them."""
    deciding = ctx.backward_pass.deciding_inputs if ctx.remainder is None else None  # `is_wanted` is slow
    if deciding is not None and all(private.is_wanted(ctx.next_functions[position][0]) for position in deciding):
        return None
    wanted = tuple([private.is_wanted(node) for node, _ in ctx.next_functions])
    return None if all(wanted) else wanted


def _require_runnable_steps(ctx: Any, cotangents: Sequence[Any]) -> None:
    """Raise eager's error if this backward pass meets a step that refuses it."""
    backward_pass: BackwardPass = ctx.backward_pass
    wanted = None if private.runs_whole_graph() else tuple(private.is_wanted(node) for node, _ in ctx.next_functions)
    steps = backward_pass.walk_for(tuple(grad is not None for grad in cotangents), wanted).steps
    if not steps.isdisjoint(backward_pass.freed_steps):
        raise RuntimeError(_SECOND_TIME)
    if wanted is not None and not steps.isdisjoint(backward_pass.reentrant_steps):
        raise RuntimeError(
            "When use_reentrant=True, torch.utils.checkpoint is incompatible with .grad() or passing an `inputs`"
            " parameter to .backward(). Set use_reentrant=False, or call .backward() without `inputs`"
        )


def _keeps_a_remainder(ctx: Any, tensors: Sequence[torch.Tensor], cotangents: Sequence[Any], wanted: Wanted) -> bool:
    """Note a backward pass through a part of the node, and say whether another could still go through the rest."""
    walk = ctx.backward_pass.walk_for(tuple([grad is not None for grad in cotangents]), wanted)
    remainder: _Remainder | None = ctx.remainder
    if remainder is not None and not remainder.freed.isdisjoint(walk.freed):
        raise RuntimeError(_SECOND_TIME)
    if remainder is not None and remainder.versions != private.versions(tensors):
        raise RuntimeError("A tensor needed for gradient computation has been modified by an inplace operation")
    if private.graph_is_retained():
        return True
    freed = walk.freed if remainder is None else walk.freed | remainder.freed
    saving_steps = ctx.backward_pass.saving_steps
    if not walk.leaves_a_path or (saving_steps and freed >= saving_steps):
        return False
    # Detached, since a saved output would hold this node, which would hold it.
    kept = [tensor.detach() if tensor.grad_fn is ctx else tensor for tensor in tensors]
    ctx.remainder = _Remainder(kept, private.versions(kept), freed)
    return True


def _is_unwritten(ctx: Any) -> bool:
    """Whether no argument of the replay has been written to since forward."""
    return bool(ctx.versions == private.versions(ctx.replay_arguments))


def _replayed_backward(
    ctx: Any, saved: Sequence[torch.Tensor], cotangents: Sequence[torch.Tensor | None]
) -> Sequence[torch.Tensor | None]:
    """Run the node's forward pass again under PyTorch's autograd, and differentiate that.

    A compiled backward knows nothing of how what it saved depends on the inputs, which `create_graph` needs, and its
    kernels cannot read the batched cotangents of `vmap`.
    """
    backward_pass: BackwardPass = ctx.backward_pass
    create_graph = torch.is_grad_enabled()
    need = "create_graph=True" if create_graph else "A batched or sparse cotangent"
    if backward_pass.replay is None:
        raise RuntimeError(
            f"{need} cannot repeat a random operator or a collective that has a gradient."
            " Take it inside the jitted function"
        )
    if not _is_unwritten(ctx):
        raise RuntimeError(f"{need} needs an input that has been modified by an inplace operation")
    count = len(backward_pass.inputs)
    arguments = [saved[value.position] if type(value) is _Packed else value for value in ctx.replay_arguments]
    values = [*saved[: backward_pass.saved_tensor_count], *ctx.others]
    with private.without_autocast(), torch.enable_grad():
        # Aliases, because one input may descend from another, and that path is not this node's to follow.
        inputs = [tensor.view_as(tensor) for tensor in arguments[:count]]
        outputs = backward_pass.replay_function([*inputs, *arguments[count:]], values)
    pairs = [(out, grad) for out, grad in zip(outputs, cotangents) if grad is not None and out.requires_grad]
    if not pairs or not inputs:
        return [None] * count
    return private.run_backward([out for out, _ in pairs], [grad for _, grad in pairs], inputs, create_graph)


class DeadEnd(torch.autograd.Function):
    """An autograd node whose outputs require grad, and that passes no gradient on."""

    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], anchor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(state[1])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[None, None]:
        return None, None
