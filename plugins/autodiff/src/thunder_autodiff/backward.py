"""The backward pass of one autograd node, compiled when it is first needed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from thunder_autodiff.nodes import Node
from thunder_autodiff.opaque import or_zeros
from thunder_autodiff.primal import Primal
from thunder_autodiff.rematerialization import Rematerializer, free_values
from thunder_autodiff.replay import compile_replay, replay_trace
from thunder_autodiff.tape import FREED, Step, Tape, call_hook, needed_by
from thunder_autodiff.walks import Walk, deciding_inputs, walk
from thunder_core import (
    BoundSymbol,
    Proxy,
    Size,
    Tag,
    TensorProxy,
    Trace,
    names_in,
    prune,
    swap_proxies,
    tensors_among,
)
from thunder_core.ir.functions import index_of_failed_line
from thunder_core.ir.watching import watched
from thunder_prims import clang
from thunder_prims.annotations import BackwardFunction
from thunder_torch_ops.autograd_symbols import REENTRANT

Pattern = tuple[tuple[int, ...] | None, ...]
"""For each output of a node, the strides of its cotangent, or `None` if it has none."""

Wanted = tuple[bool, ...] | None
"""For each input of a node, whether the caller has a use for its gradient. `None` is for all of them."""

_MAX_LAYOUTS = 8
_MAX_VARIANTS = 16


class BackwardPass:
    """The backward pass of one autograd node, with a trace for each pattern of cotangents that occurs.

    A missing cotangent must not become zeros: that costs time, and gives NaN behind `sqrt(0)`.
    """

    def __init__(self, trace: Trace, tape: Tape, node: Node, primal: Primal) -> None:
        self.trace = trace
        self.tape = tape
        self.node = node
        self.inputs = node.inputs
        self.is_symbolic = any(isinstance(size, Size) for out in node.outputs for size in out.shape)
        self.is_transformed = False
        self.cotangents = [TensorProxy(f"grad_{out.name}", like=out) for out in node.outputs]
        self.checks: list[BoundSymbol] = []
        self.lines, self.grads = self._sweep(self.cotangents)
        self.replay = replay_trace(trace, node, primal)
        self.replay_constants = self.replay.args[len(self.inputs) :] if self.replay else ()
        self.freed_steps = frozenset(step for step in node.steps if FREED in step.line.marks)
        self.reentrant_steps = frozenset(step for step in node.steps if REENTRANT in step.line.marks)
        self.saved: list[Proxy] = []
        self.saved_tensor_count = 0
        self.saving_steps = frozenset(tape.saving.intersection(node.steps))
        self.compiled: dict[tuple[Pattern, Wanted], Callable[..., Any]] = {}
        self._walks: dict[tuple[tuple[bool, ...], Wanted], Walk] = {}
        self.stages: dict[tuple[Pattern, Wanted], list[Trace]] = {}
        self._finished: dict[Callable[..., Any], Trace] = {}

    def _sweep(
        self, cotangents: Sequence[TensorProxy | None], only: frozenset[Step] | None = None
    ) -> tuple[list[BoundSymbol], tuple[Any, ...]]:
        """The backward lines for these cotangents, and the inputs' gradients. `only` limits the steps."""
        seeds = {out.name: grad for out, grad in zip(self.node.outputs, cotangents) if grad is not None}
        lines, grads = self.tape.backward((step for step in self.node.steps if only is None or step in only), seeds)
        unfilled = {line.output.name: line.args[0] for line in lines if line.sym is or_zeros}
        output = swap_proxies(tuple(grads.get(input.name) for input in self.inputs), unfilled)
        # Backward cannot go to another entry, so forward checks what the rules have assumed about numbers.
        leaves = [leaf for line in lines for leaf in line.leaves()]
        self.checks = prune(leaves, (), keep=lambda leaf: Tag.CHECK in leaf.tags)
        return needed_by((line for line in lines if Tag.CHECK not in line.sym.tags), output), output

    @property
    def needs(self) -> list[Proxy]:
        """The values of the forward pass that the backward lines read."""
        return free_values(self.lines, self.grads, self.cotangents)

    def transform_jointly(self, forward: list[BoundSymbol], results: Sequence[Proxy]) -> list[BoundSymbol] | None:
        """Run the transforms of the joint stage, and return the new forward lines if they have changed anything."""
        args = (*self.trace.args, *self.cotangents)
        joint = self.trace.with_body([*forward, *self.lines], (tuple(results), self.grads), name="joint", args=args)
        original = joint
        if stages := self.tape.compilation.run_stage("joint", joint):
            joint = stages[-1]
        if joint.body == original.body and str(joint.output) == str(original.output):
            return None
        if [value.name for value in joint.output[0]] != [value.name for value in results]:
            raise RuntimeError("A joint transform must keep the names of the forward pass's results")
        late = names_in(self.cotangents)
        forward = []
        self.lines = []
        for line in joint.body:
            if late.isdisjoint(names_in(tensors_among(line.flat_proxy_args))):
                forward.append(line)
            else:
                self.lines.append(line)
                late.update(out.name for out in line.flat_proxy_outs)
        self.grads = joint.output[1]
        self.is_transformed = True
        return forward

    def plan_saved_values(self, rematerializer: Rematerializer, chosen: set[str]) -> None:
        """Decide what this node saves, given the values that the minimum cut has `chosen` for all nodes."""
        self.rematerializer = rematerializer
        self.chosen = chosen
        self.complete = rematerializer.with_recomputation(self.lines, self.grads, self.chosen)
        checked = rematerializer.to_check(
            [value for step in self.node.steps for value in self.tape.unread.get(step, ())]
        )
        self.saved = free_values(self.complete, (self.grads, checked), self.cotangents)
        self.saved.sort(key=lambda value: not isinstance(value, TensorProxy))
        self.saved_tensor_count = len(tensors_among(self.saved))

    def function_for(self, pattern: Pattern, wanted: Wanted = None) -> Callable[..., Any]:
        """The backward function for a pattern of cotangents, compiled on first use.

        It takes a list of what was saved and a list of the cotangents that there are, and empties both.
        """
        with self.tape.lock.held:
            if (pattern, wanted) not in self.compiled:
                if len(self.compiled) >= _MAX_LAYOUTS and any(pattern):
                    return self.function_for(tuple(None if strides is None else () for strides in pattern), wanted)
                if len(self.compiled) >= _MAX_VARIANTS and wanted is not None:
                    return self.function_for(pattern)
                if (pattern, wanted) not in self.stages:
                    work = functools.partial(self._lower, pattern, wanted)
                    self.stages[pattern, wanted] = self.tape.compilation.resume("backward", work)
                    self.tape.compilation.on_growth()
                finished = self.stages[pattern, wanted][-1]
                function = finished.python_callable()
                self._finished[function] = finished
                self.compiled[pattern, wanted] = function  # last, because a hit takes no lock
        return self.compiled[pattern, wanted]

    def _lower(self, pattern: Pattern, wanted: Wanted) -> list[Trace]:
        with self.trace.recording():
            trace = self._trace_for(pattern, wanted)
        self.tape.compilation.verify("autodiff", trace)
        return [trace, *self.tape.compilation.finish(trace)]

    def latest_stages(self) -> list[Trace]:
        """The stages of the trace that was compiled last, or else of the usual one."""
        if not self.stages:
            self.function_for(self.usual_pattern())
        return next(reversed(self.stages.values()))

    def __getstate__(self) -> dict[str, Any]:
        """Functions are not saved, but printed again from their traces."""
        state: dict[str, Any] = vars(self) | {"compiled": {}, "_finished": {}}
        state.pop("replay_function", None)
        return state

    @functools.cached_property
    def deciding_inputs(self) -> tuple[int, ...] | None:
        """The positions of inputs that, if wanted, make a pass for only some inputs equal to one for all."""
        has_effects = any(line.sym is call_hook for line in self.lines)
        return None if has_effects else deciding_inputs(self.node, self.tape.saving)

    def walk_for(self, given: tuple[bool, ...], wanted: Wanted) -> Walk:
        """What eager's engine would do, for the outputs that have a cotangent and the inputs that are wanted."""
        if (given, wanted) not in self._walks:
            starts = names_in(list(itertools.compress(self.node.outputs, given)))
            ends = names_in(self.inputs if wanted is None else list(itertools.compress(self.inputs, wanted)))
            self._walks[given, wanted] = walk(self.node, self.tape.saving, starts, ends)
        return self._walks[given, wanted]

    def watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """One of the compiled functions, as profilers see it."""
        return watched(function, self._finished[function])

    def failed_line(self, error: Exception) -> BoundSymbol | None:
        """The line of one of its functions that raised an error."""
        for function, trace in list(self._finished.items()):
            index = index_of_failed_line(error, function)
            if index is not None:
                return trace.bound_symbols[index]
        return None

    def usual_pattern(self) -> Pattern:
        """The pattern in which every output has a cotangent with its proxy's strides."""
        return tuple(() if self.is_symbolic else grad.strides for grad in self.cotangents)  # type: ignore[misc]

    def _trace_for(self, pattern: Pattern, wanted: Wanted) -> Trace:
        lines = self.complete
        grads = self.grads
        cotangents = self.cotangents
        if pattern != self.usual_pattern() or wanted is not None:
            if self.is_transformed:
                lines, grads = self._without_cotangents([strides is None for strides in pattern])
                cotangents = [grad for grad, strides in zip(cotangents, pattern) if strides is not None]
            else:
                given = [
                    None if strides is None else TensorProxy(grad.name, like=grad, strides=strides or grad.strides)
                    for grad, strides in zip(cotangents, pattern)
                ]
                steps = self.walk_for(tuple(grad is not None for grad in given), wanted).steps
                lines, grads = self._sweep(given, None if wanted is None else steps)
                cotangents = tensors_among(given)
            if wanted is not None:
                grads = tuple(grad if is_wanted else None for grad, is_wanted in zip(grads, wanted))
            lines = self.rematerializer.with_recomputation(needed_by(lines, grads), grads, self.chosen)
        annotations = (*self.trace.annotations, BackwardFunction())
        trace = self.trace.with_body(
            lines, grads, name="backward", args=(self.saved, cotangents), provenance="autodiff", annotations=annotations
        )
        trace.lint()
        return trace

    def _without_cotangents(self, missing: Sequence[bool]) -> tuple[list[BoundSymbol], tuple[Any, ...]]:
        """The lines and the gradients when some cotangents are missing, after a joint transform has changed the lines.

        They are linear in the cotangents, so those that read only missing ones are dropped.
        """
        absent = names_in(list(itertools.compress(self.cotangents, missing)))
        present = names_in(self.cotangents) - absent
        with self.trace.recording() as lines:
            for line in self.lines:
                reads = names_in(line.flat_proxy_args)
                if present.isdisjoint(reads) and not absent.isdisjoint(reads) and Tag.COLLECTIVE not in line.tags:
                    absent |= names_in(line.flat_proxy_outs)
                    continue
                zeros = {a.name: clang.zeros_like(a) for a in tensors_among(line.flat_proxy_args) if a.name in absent}
                lines.append(line.swap(zeros))
                present |= names_in(line.flat_proxy_outs)
        return lines, swap_proxies(self.grads, dict.fromkeys(absent))

    @functools.cached_property
    def replay_function(self) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
        """The function that replays the node's forward pass. It takes the replay's arguments, and what was saved."""
        with self.tape.lock.held:
            return self.tape.compilation.resume("replay", self._compile_replay)

    def _compile_replay(self) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
        assert self.replay is not None
        recomputing = self.rematerializer.with_recomputation([], self.needs, self.chosen)
        return compile_replay(self.replay, self.tape, self.saved, recomputing)
