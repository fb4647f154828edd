"""What eager's engine would do with the steps of one node, when a backward pass goes through only some of them.

It runs those between the outputs that have a cotangent and the inputs that are wanted, and frees what they saved.
Another backward pass may then go through the others.
"""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from thunder_autodiff.nodes import Node
from thunder_autodiff.tape import Step
from thunder_core.symbol import names_in


@attrs.frozen
class Walk:
    steps: frozenset[Step]
    freed: frozenset[Step]
    leaves_a_way: bool  # from some output to some input, that this pass has neither taken nor freed


def walk(node: Node, saving: set[Step], outputs: set[str], inputs: set[str]) -> Walk:
    steps = _between(node.steps, outputs, inputs)
    freed = steps & saving
    rest = _between([step for step in node.steps if step not in freed], names_in(node.outputs), names_in(node.inputs))
    return Walk(steps, freed, bool(rest - steps))


def _between(steps: Iterable[Step], outputs: set[str], inputs: set[str]) -> frozenset[Step]:
    reached, downstream = set(inputs), []
    for step in steps:
        if step.backward is not None and not reached.isdisjoint(names_in(step.line.flat_proxy_args)):
            reached |= names_in(step.line.flat_proxy_outs)
            downstream.append(step)
    needed, found = set(outputs), []
    for step in reversed(downstream):
        if not needed.isdisjoint(names_in(step.line.flat_proxy_outs)):
            needed |= names_in(step.inputs)
            found.append(step)
    return frozenset(found)
