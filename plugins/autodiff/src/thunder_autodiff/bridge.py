"""Runs a forward trace without grad, and then attaches its backward passes to PyTorch's autograd."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from thunder_autodiff import private
from thunder_autodiff.backward import BackwardPass, Wanted
from thunder_autodiff.opaque import WithHistory
from thunder_core import BoundSymbol, Proxy, TensorProxy, Trace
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


_SECOND_TIME = "Trying to backward through the graph a second time. Specify retain_graph=True"


@attrs.define
class _Remainder:
    """What a node has saved, once a backward pass has gone through a part of it. The engine drops its own copy."""

    tensors: list[torch.Tensor]
    versions: list[int]
    freed: frozenset[Any] = frozenset()


class CompiledBackward(torch.autograd.Function):
    """A node whose outputs are computed already."""

    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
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
        ctx.replay_arguments, ctx.versions = arguments, private.versions(arguments)
        ctx.save_for_backward(*tensors)
        return tuple(outputs)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        backward_pass: BackwardPass = ctx.backward_pass
        remainder: _Remainder | None = ctx.remainder
        tensors = ctx.saved_tensors if remainder is None else remainder.tensors
        if ctx.replay_arguments is None:
            raise RuntimeError(_SECOND_TIME)
        given = [grad for grad in cotangents if grad is not None]
        if torch.is_grad_enabled() or not all(map(private.has_storage, given)):
            return None, *_replayed_backward(ctx, tensors, cotangents)
        if torch.is_anomaly_enabled() and backward_pass.can_replay and _is_unwritten(ctx):
            return None, *_replayed_backward(ctx, tensors, cotangents)
        saved = [*tensors[: backward_pass.saved_tensor_count], *ctx.others]
        wanted = None if private.runs_whole_graph() else _wanted(ctx)
        is_whole = wanted is None and remainder is None and len(given) == len(cotangents)
        if (is_whole or not _keeps_a_remainder(ctx, tensors, cotangents, wanted)) and not private.graph_is_retained():
            private.release_saved_tensors(ctx)
            ctx.others, ctx.remainder, ctx.replay_arguments = (), None, None if saved else ctx.replay_arguments
        del tensors, remainder  # so that the function can free each at its last use
        if backward_pass.is_symbolic:
            pattern = tuple([None if grad is None else () for grad in cotangents])
        else:
            pattern = tuple([None if grad is None else grad.stride() for grad in cotangents])  # type: ignore[misc]
        function = backward_pass.compiled.get((pattern, wanted)) or backward_pass.function_for(pattern, wanted)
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


@attrs.frozen
class _Packed:
    """Stands for the saved tensor at this position."""

    position: int


def _is_worth_packing(tensor: torch.Tensor) -> bool:
    return not (tensor.is_leaf and tensor.requires_grad) and not tensor.is_inference()  # the graph holds a leaf anyway


def _wanted(ctx: Any) -> Wanted:
    deciding = ctx.backward_pass.deciding_inputs if ctx.remainder is None else None  # each question is slow
    if deciding is not None and all(private.is_wanted(ctx.next_functions[position][0]) for position in deciding):
        return None
    wanted = tuple([private.is_wanted(node) for node, _ in ctx.next_functions])
    return None if all(wanted) else wanted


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
    if not walk.leaves_a_way or freed >= ctx.backward_pass.saving_steps > frozenset():
        return False
    # Detached, since a saved output would hold this node, which would hold it.
    kept = [tensor.detach() if tensor.grad_fn is ctx else tensor for tensor in tensors]
    ctx.remainder = _Remainder(kept, private.versions(kept), freed)
    return True


def _is_unwritten(ctx: Any) -> bool:
    return bool(ctx.versions == private.versions(ctx.replay_arguments))


def _replayed_backward(
    ctx: Any, saved: Sequence[torch.Tensor], cotangents: Sequence[torch.Tensor | None]
) -> Sequence[torch.Tensor | None]:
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
    if not _is_unwritten(ctx):
        raise RuntimeError(f"{need} needs an input that has been modified by an inplace operation")
    count = len(backward_pass.inputs)
    arguments = [saved[value.position] if type(value) is _Packed else value for value in ctx.replay_arguments]
    with private.without_autocast(), torch.enable_grad():
        # Aliases, because one input may descend from another, and that path is not this node's to follow.
        inputs = [tensor.view_as(tensor) for tensor in arguments[:count]]
        outputs = backward_pass.replay_function(*inputs, *arguments[count:])
    pairs = [(out, grad) for out, grad in zip(outputs, cotangents) if grad is not None and out.requires_grad]
    if not pairs or not inputs:
        return [None] * count
    return private.run_backward([out for out, _ in pairs], [grad for _, grad in pairs], inputs, create_graph)


@attrs.define
class Bridge:
    """The runner of a forward trace, which returns `(results, saved, held)`. `tail` makes the call's result.

    `overwritten` are the arguments whose old values `held` has a copy of. Each line of `histories` gives an argument
    the history of the value that was written to it. Later nodes then take the argument in that value's place.
    """

    passes: list[BackwardPass]
    tail: Trace
    saved: Sequence[Proxy]
    held: Sequence[Proxy]
    grad_was_enabled: bool
    overwritten: Sequence[Proxy] = ()
    histories: Sequence[BoundSymbol] = ()

    def wrap(self, function: Callable[..., Any], finish: Finish) -> Callable[..., Any]:
        tail = (finish(self.tail)[-1] if self.tail.body else self.tail).python_callable()
        places = [_positions(proxies) for proxies in (self.tail.args, self.saved, self.held)]
        # An overwritten argument goes to the nodes as a stand-in with its old values and history, after the results.
        in_results, count = places[0], len(self.tail.args)
        places[0] = in_results | {value.name: count + index for index, value in enumerate(self.overwritten)}
        attachers = [_stand_in(in_results[value.name], places[2][value.name]) for value in self.overwritten]
        makers = {out.name: each for each in self.passes for out in each.node.outputs}
        for backward_pass in (None, *self.passes):
            attachers += [self._attacher(backward_pass, finish, *places)] if backward_pass else []
            for line in self.histories:
                if makers.get(line.args[1].name) is backward_pass:
                    attachers.append(self._history_giver(line, finish, in_results))
        if self.overwritten:
            tail = functools.partial(_on_the_first, count, tail)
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

    def _history_giver(self, line: BoundSymbol, finish: Finish, in_results: Positions) -> Callable[..., None]:
        take_history = finish(self.tail.with_body([line], None, args=line.args))[-1].python_callable()
        argument, value = (in_results[proxy.name] for proxy in line.args)

        def attach(results: list[Any], saved: Sequence[Any], held: Sequence[Any]) -> None:
            take_history(results[argument], results[value])
            results[value] = results[argument]

        return attach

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
        backward_pass.saved_tensor_count = count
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


def _stand_in(argument: int, copy: int) -> Callable[..., None]:
    return lambda results, saved, held: results.append(WithHistory.apply(held[copy], results[argument]))


def _on_the_first(count: int, function: Callable[..., Any], *args: Any) -> Any:
    return function(*args[:count])


class _DeadEnd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], anchor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(state[1])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[None, None]:
        return None, None
