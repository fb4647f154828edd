"""Runs a forward trace without grad, and then attaches its backward passes to PyTorch's autograd."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from thunder_autodiff import private
from thunder_autodiff.backward import BackwardPass
from thunder_core import Proxy, TensorProxy, Trace
from thunder_core.printing import line_that_raised
from thunder_core.private import hidden_from_dynamo

Finish = Callable[[Trace], list[Trace]]


@attrs.frozen
class GradMode:
    """Runs a trace with grad mode on or off, whatever the caller's is."""

    enabled: bool

    def wrap(self, function: Callable[..., Any], finish: Finish) -> Callable[..., Any]:
        def computation(*args: Any) -> Any:
            with torch.set_grad_enabled(self.enabled):
                return function(*args)

        return computation

    def backward_traces(self) -> list[Trace]:
        return []

    def results_in(self, output: Any) -> Any:
        return output


Positions = dict[str, int]


def _positions(proxies: Sequence[Proxy]) -> Positions:
    return {proxy.name: position for position, proxy in enumerate(proxies)}


def _picker(wanted: Sequence[Proxy], positions: Positions) -> Callable[[Sequence[Any]], Sequence[Any]]:
    chosen = [positions[proxy.name] for proxy in wanted]
    return operator.itemgetter(*chosen) if len(chosen) > 1 else lambda values: [values[i] for i in chosen]


class CompiledBackward(torch.autograd.Function):
    """A node whose outputs are computed already."""

    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.backward_pass, outputs, tensors, ctx.others, ctx.replay_arguments = state
        ctx.versions = private.versions(ctx.replay_arguments)
        ctx.set_materialize_grads(not ctx.backward_pass.can_specialize)
        ctx.save_for_backward(*tensors)
        return tuple(outputs)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        backward_pass: BackwardPass = ctx.backward_pass
        saved = [*ctx.saved_tensors, *ctx.others]
        if ctx.replay_arguments is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True")
        given = [grad for grad in cotangents if grad is not None]
        if torch.is_grad_enabled() or not all(map(private.has_storage, given)):
            return None, *_replayed_backward(ctx, cotangents)
        if not private.graph_is_retained():
            private.release_saved_tensors(ctx)
            ctx.others, ctx.replay_arguments = (), None if saved else ctx.replay_arguments
        if backward_pass.is_symbolic:
            pattern = tuple([None if grad is None else () for grad in cotangents])
        else:
            pattern = tuple([None if grad is None else grad.stride() for grad in cotangents])  # type: ignore[misc]
        function = backward_pass.compiled.get(pattern) or backward_pass.function_for(pattern)
        if private.is_profiling():
            function = backward_pass.profiled(function)
        try:
            if not private.any_autocast_enabled():
                return None, *function(saved, given)
            with private.without_autocast():
                return None, *function(saved, given)
        except Exception as error:
            if (line := line_that_raised(error, function)) is not None and line.location is not None:
                error.add_note(f"In the backward of {line.location}")
            raise


def _replayed_backward(ctx: Any, cotangents: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
    """Have PyTorch do the whole again.

    A compiled backward knows nothing of how what it saved depends on the inputs, which `create_graph` needs, and its
    kernels cannot read the batched cotangents of `vmap`.
    """
    backward_pass: BackwardPass = ctx.backward_pass
    create_graph = torch.is_grad_enabled()
    need = "create_graph=True" if create_graph else "A batched or sparse cotangent"
    if not backward_pass.can_replay:
        raise RuntimeError(
            f"{need} cannot repeat a random operator or a collective that has a gradient."
            " Take it inside the jitted function"
        )
    if ctx.versions != private.versions(ctx.replay_arguments):
        raise RuntimeError(f"{need} needs an input that has been modified by an inplace operation")
    count = len(backward_pass.inputs)
    with private.without_autocast(), torch.enable_grad():
        # Aliases, because one input may descend from another, and that path is not this node's to follow.
        inputs = [tensor.view_as(tensor) for tensor in ctx.replay_arguments[:count]]
        outputs = backward_pass.replay_function(*inputs, *ctx.replay_arguments[count:])
    pairs = [(out, grad) for out, grad in zip(outputs, cotangents) if grad is not None and out.requires_grad]
    if not pairs or not inputs:
        return [None] * count
    return private.run_backward([out for out, _ in pairs], [grad for _, grad in pairs], inputs, create_graph)


@attrs.define
class Bridge:
    """The runner of a forward trace, which returns `(results, saved, held)`. `tail` makes the call's result."""

    passes: list[BackwardPass]
    tail: Trace
    saved: Sequence[Proxy]
    held: Sequence[Proxy]
    grad_was_enabled: bool

    def wrap(self, function: Callable[..., Any], finish: Finish) -> Callable[..., Any]:
        tail = (finish(self.tail)[-1] if self.tail.body else self.tail).python_callable()
        places = [_positions(proxies) for proxies in (self.tail.args, self.saved, self.held)]
        attachers = [self._attacher(backward_pass, finish, *places) for backward_pass in self.passes]
        set_grad_enabled, grad_was_enabled = private.set_grad_enabled, self.grad_was_enabled

        def computation(*args: Any) -> Any:
            set_grad_enabled(False)
            try:
                results, saved, held = function(*args)
                set_grad_enabled(True)
                results = list(results)
                for attach in attachers:
                    attach(results, saved, held)
                return tail(*results)
            finally:
                set_grad_enabled(grad_was_enabled)

        return computation

    def _attacher(
        self,
        backward_pass: BackwardPass,
        finish: Finish,
        in_results: Positions,
        in_saved: Positions,
        in_held: Positions,
    ) -> Callable[..., None]:
        backward_pass.finish = finish
        backward_pass.saved.sort(key=lambda value: not isinstance(value, TensorProxy))
        positions = [in_results[out.name] for out in backward_pass.node.outputs]
        count = sum(isinstance(value, TensorProxy) for value in backward_pass.saved)
        tensors, others = (
            _picker(backward_pass.saved[:count], in_saved),
            _picker(backward_pass.saved[count:], in_saved),
        )
        inputs = _picker(backward_pass.inputs, in_results)
        constants = _picker(backward_pass.replay.args[len(backward_pass.inputs) :], in_held)
        # A result may depend only on leaves that the program made and dropped. It requires grad all the same.
        anchor = () if backward_pass.inputs else (torch.empty(0, device="cpu", requires_grad=True),)
        apply, without_base = private.direct_apply(_DeadEnd if anchor else CompiledBackward), private.without_base

        def attach(results: list[Any], saved: Sequence[Any], held: Sequence[Any]) -> None:
            arguments = inputs(results)
            outputs = [without_base(results[position]) for position in positions]
            state = backward_pass, outputs, tensors(saved), others(saved), (*arguments, *constants(held))
            for position, output in zip(positions, apply(state, *arguments, *anchor)):
                results[position] = output

        return attach

    def backward_traces(self) -> list[Trace]:
        """The stages of every node's backward. The largest comes last."""
        for backward_pass in self.passes:
            if not backward_pass.stages:
                backward_pass.function_for(backward_pass.usual_pattern())
        ordered = sorted(self.passes, key=lambda backward_pass: len(backward_pass.lines))
        return [stage for backward_pass in ordered for stage in backward_pass.stages]

    def results_in(self, output: Any) -> Any:
        return output[0]


class _DeadEnd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], anchor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(state[1])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[None, None]:
        return None, None
