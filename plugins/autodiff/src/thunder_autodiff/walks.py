"""What eager's engine would do with the steps of one node, when a backward pass goes through only some of them.

It runs those between the outputs that have a cotangent and the inputs that are wanted, and frees what they saved.
Another backward pass may then go through the others.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable

import attrs

from thunder_autodiff.nodes import Node
from thunder_autodiff.tape import Step
from thunder_core import names_in


@attrs.frozen
class Walk:
    """The steps that one backward pass runs, and those of them whose saved tensors it frees."""

    steps: frozenset[Step]
    freed: frozenset[Step]
    leaves_a_path: bool  # from some output to some input, that this pass has neither taken nor freed


def walk(node: Node, saving: set[Step], outputs: set[str], inputs: set[str]) -> Walk:
    """The backward pass from some `outputs` of a node to some of its `inputs`. The `saving` steps hold tensors."""
    steps = _between(node.steps, outputs, inputs)
    freed = steps & saving
    rest = _between([step for step in node.steps if step not in freed], names_in(node.outputs), names_in(node.inputs))
    return Walk(steps, freed, bool(rest - steps))


def _between(steps: Iterable[Step], outputs: set[str], inputs: set[str]) -> frozenset[Step]:
    reached = set(inputs)
    downstream = []
    for step in steps:
        if step.backward is not None and not reached.isdisjoint(names_in(step.line.flat_proxy_args)):
            reached |= names_in(step.line.flat_proxy_outs)
            downstream.append(step)
    needed = set(outputs)
    found = []
    for step in reversed(downstream):
        if not needed.isdisjoint(names_in(step.line.flat_proxy_outs)):
            needed |= names_in(step.inputs)
            found.append(step)
    return frozenset(found)


def deciding_inputs(node: Node, saving: set[Step]) -> tuple[int, ...] | None:
    """The positions of some inputs such that, once they have their gradients, eager could give no other input one.

    Any input will do if there are none. `None` means that no few are enough.
    """
    if len(node.outputs) > 1:
        return None
    ways = dict.fromkeys(names_in(node.outputs), 0)  # for each value, the saving steps above it, as bits
    for position, step in enumerate(reversed(node.steps)):
        outs = [ways[out.name] for out in step.line.flat_proxy_outs if out.name in ways]
        if outs and step.backward is not None:
            way = functools.reduce(operator.or_, outs, (step in saving) << position)
            ways.update((arg.name, ways.get(arg.name, 0) | way) for arg in step.inputs)
    inputs = [ways.get(value.name, 0) for value in node.inputs]
    if len(inputs) < 2 or not any(inputs) or functools.reduce(operator.and_, inputs):
        return ()
    deepest = max(inputs, key=int.bit_count)
    return (inputs.index(deepest),) if all(way & deepest for way in inputs if way) else None
