"""The lines that connect a compiled forward pass to PyTorch's autograd.

Forward runs without grad, and gives `(results, saved, held)`. Its tail then gives the results their autograd nodes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch

from thunder_autodiff import private
from thunder_autodiff.backward import BackwardPass
from thunder_autodiff.functions import CompiledBackward, DeadEnd
from thunder_autodiff.opaque import WithHistory
from thunder_core import (
    BoundSymbol,
    Compilation,
    DeferredTraces,
    Frame,
    Proxy,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    swap_proxies,
)
from thunder_core.ir.statements import set_grad_mode
from thunder_prims import prims

_new_node = private.direct_apply(CompiledBackward)
_new_dead_end = private.direct_apply(DeadEnd)


@attrs.frozen(eq=False)
class ForwardFunction(DeferredTraces):
    """Marks a forward pass, and holds the backward pass of each of its autograd nodes."""

    passes: Sequence[BackwardPass]

    def stages(self) -> list[list[Trace]]:
        """The stages of each backward pass, with the largest pass last."""
        return [each.latest_stages() for each in sorted(self.passes, key=lambda each: len(each.lines))]

    def compiled(self) -> list[Trace]:
        """Every backward trace that has been compiled so far."""
        return [stage for each in self.passes for stages in each.stages.values() for stage in stages]

    def are_compiled(self) -> bool:
        """Whether each node has a compiled backward pass."""
        return all(each.stages for each in self.passes)


def _attach_node(
    backward: BackwardPass,
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor] = (),
    saved: Sequence[torch.Tensor] = (),
    saved_objects: Sequence[Any] = (),
    held: Sequence[Any] = (),
) -> tuple[torch.Tensor, ...]:
    """The outputs, as results of one autograd node. `held` is what a replay of its forward takes beside the inputs."""
    state = backward, [private.without_base(output) for output in outputs], saved, saved_objects, (*inputs, *held)
    if inputs:
        return _new_node(state, *inputs)
    # A result may depend only on leaves that the program made and dropped. It requires grad all the same.
    return _new_dead_end(state, torch.empty(0, device="cpu", requires_grad=True))


def _with_history(value: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
    return WithHistory.apply(value, history)


attach_node = Symbol("attach_node", _attach_node, "autodiff.attach_node", tags={Tag.EFFECT}, python_impl=_attach_node)
with_history = Symbol("with_history", _with_history, "autodiff.with_history", python_impl=_with_history)


def grad_mode_frame(enabled: bool, compilation: Compilation) -> Frame:
    """A frame that runs a trace with grad mode on or off, whatever the caller's is."""
    if enabled == compilation.grad_enabled:
        return Frame()
    return Frame(setup=(_set_grad_mode(enabled),), cleanup=(_set_grad_mode(compilation.grad_enabled),))


def _set_grad_mode(enabled: bool) -> BoundSymbol:
    return BoundSymbol(set_grad_mode, (enabled,), {}, None)


@attrs.define
class Tail:
    """Builds the end of a forward pass.

    `copies` has, by name, what is saved or held in the place of a value whose memory may be overwritten.
    """

    trace: Trace
    copies: dict[str, TensorProxy]
    _lines: list[BoundSymbol] = attrs.Factory(lambda: [_set_grad_mode(True)])
    _tracked: dict[str, Proxy] = attrs.Factory(dict)  # each value that has got its history, under its new name
    _stand_ins: dict[str, Proxy] = attrs.Factory(dict)

    def keep_old_value(self, argument: TensorProxy) -> None:
        """Have the nodes take a stand-in for an argument that the call overwrites: its old values, with its history."""
        stand_in = self._stand_ins[argument.name] = self._renamed(argument, "before")
        self._lines.append(BoundSymbol(with_history, (self.copies[argument.name], argument), {}, stand_in))

    def attach(self, backward: BackwardPass) -> None:
        """Add the line that gives a node's outputs their `grad_fn`."""
        count = backward.saved_tensor_count
        saved = swap_proxies(tuple(backward.saved), self.copies)
        arguments = {
            "inputs": swap_proxies(tuple(backward.inputs), self._tracked | self._stand_ins),
            "saved": saved[:count],
            "saved_objects": saved[count:],
            "held": swap_proxies(backward.replay_constants, self.copies),
        }
        untracked = swap_proxies(tuple(backward.node.outputs), self._tracked)
        outputs = tuple(self._renamed(output, "tracked") for output in backward.node.outputs)
        self._tracked.update((old.name, new) for old, new in zip(backward.node.outputs, outputs))
        keywords = {name: values for name, values in arguments.items() if values}
        self._lines.append(BoundSymbol(attach_node, (backward, untracked), keywords, outputs))

    def give_history(self, line: BoundSymbol) -> None:
        """Give an argument the history of the value that was written to it. Later nodes take it in its place."""
        assert line.sym is prims.take_history
        self._lines.append(line.swap(self._tracked))
        self._tracked[line.args[1].name] = self._lines[-1].args[0]

    def frame(self, ending: Sequence[BoundSymbol], output: Any, compilation: Compilation) -> Frame:
        """The frame of a forward pass that gives `output`. The `ending` lines run under PyTorch's own autograd."""
        lines = [*self._lines, *(line.swap(self._tracked) for line in ending)]
        result = swap_proxies(self.trace.output, self._tracked)
        tail = self.trace.with_body(lines, result, name="tail", args=output, is_imperative=True)
        return Frame((_set_grad_mode(False),), compilation.claim(tail), (_set_grad_mode(compilation.grad_enabled),))

    def _renamed(self, value: TensorProxy, suffix: str) -> TensorProxy:
        return value.replace(name=self.trace.names.claim(f"{value.name}_{suffix}"))
