"""Runs a forward trace without grad, and then attaches its backward passes to PyTorch's autograd."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from thunder_autodiff import private
from thunder_autodiff.backward import BackwardPass
from thunder_autodiff.functions import CompiledBackward, DeadEnd
from thunder_autodiff.opaque import WithHistory
from thunder_core import BoundSymbol, Proxy, TensorProxy, Trace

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
        in_results = places[0]
        count = len(self.tail.args)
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
        set_grad_enabled = private.set_grad_enabled
        grad_was_enabled = self.grad_was_enabled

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
        tensors = _picker(backward_pass.saved[:count], in_saved)
        others = _picker(backward_pass.saved[count:], in_saved)
        inputs = _picker(backward_pass.inputs, in_results)
        constants = _picker(backward_pass.replay.args[len(backward_pass.inputs) :], in_held)
        # A result may depend only on leaves that the program made and dropped. It requires grad all the same.
        anchor = () if backward_pass.inputs else (torch.empty(0, device="cpu", requires_grad=True),)
        apply = private.direct_apply(DeadEnd if anchor else CompiledBackward)
        without_base = private.without_base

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
