"""Divides a backward pass into the nodes that PyTorch's autograd sees.

With one node for a whole call, `p.backward(); q.backward()` on independent results would fail, and so would the
gradient of one result with respect to another. So a node ends wherever a result is, and wherever the paths to
different results part. Nodes are joined again where no caller could tell.
"""

from __future__ import annotations

import collections
import graphlib
from collections.abc import Sequence

import attrs

from thunder_autodiff.tape import Step
from thunder_core import Tag, TensorProxy, tensors_among


@attrs.define(eq=False)
class Node:
    """The steps that one node of PyTorch's autograd differentiates."""

    steps: list[Step] = attrs.Factory(list)  # in forward order
    outputs: list[TensorProxy] = attrs.Factory(list)
    is_visible: bool = False  # whether the caller gets one of its outputs

    @property
    def inputs(self) -> list[TensorProxy]:
        """The tensors from outside the node that may get a gradient."""
        own = {out.name for step in self.steps for out in step.line.flat_proxy_outs}
        args = (arg for step in self.steps if step.backward for arg in step.inputs or _declared(step))
        return list({arg.name: arg for arg in args if arg.name not in own}.values())


def _declared(step: Step) -> list[TensorProxy]:
    """The argument that a step of `requires_grad_()` makes differentiable."""
    return tensors_among(step.line.flat_proxy_args)[:1] if step.line.has_effect or Tag.LEAF in step.line.tags else []


def plan_nodes(steps: Sequence[Step], results: Sequence[TensorProxy]) -> list[Node]:
    """Divide the steps into nodes, each after those that feed it."""
    exact = _cut(steps, {result.name for result in results})
    return _topologically_sorted(_joined(exact, steps)) or exact


def single_node(steps: Sequence[Step], results: Sequence[TensorProxy]) -> list[Node]:
    """One node for all the steps, or none if no result needs a gradient."""
    return [Node(list(steps), list(results), True)] if results else []


def _cut(steps: Sequence[Step], results: set[str]) -> list[Node]:
    """Start a node at each result, and at each value that several nodes read."""
    readers: dict[str, set[Node]] = collections.defaultdict(set)
    nodes: list[Node] = []
    for step in reversed(steps):
        outs = [o for o in tensors_among(step.line.flat_proxy_outs) if o.name in results or o.name in readers]
        if not outs:
            continue
        is_visible = any(out.name in results for out in outs)
        owners = set().union(*(readers.get(out.name, ()) for out in outs))
        if is_visible or len(owners) > 1:
            owners = {Node([], outs, is_visible)}
            nodes += owners
        (node,) = owners
        node.steps.append(step)
        if step.backward:
            for arg in step.inputs:
                readers[arg.name].add(node)
    for node in nodes:
        node.steps.reverse()
    return nodes[::-1]


def _feeders(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    makers = {out.name: node for node in nodes for out in node.outputs}
    return {node: [makers[arg.name] for arg in node.inputs if arg.name in makers] for node in nodes}


def _joined(nodes: list[Node], steps: Sequence[Step]) -> list[Node]:
    """Join the nodes that share hidden ones, unless a result of such a group also feeds the group."""
    feeders = _feeders(nodes)
    groups = {node: {node} for node in nodes}
    for node in nodes:
        for feeder in feeders[node]:
            if not feeder.is_visible and groups[feeder] is not groups[node]:
                smaller, larger = sorted((groups[node], groups[feeder]), key=len)
                larger |= smaller
                groups.update(dict.fromkeys(smaller, larger))
    positions: dict[object, int] = {item: index for index, item in enumerate((*nodes, *steps))}
    joined = []
    for members in {id(group): group for group in groups.values()}.values():
        ordered = sorted(members, key=positions.__getitem__)
        if len(members) == 1 or any(f.is_visible and f in members for node in members for f in feeders[node]):
            joined += ordered
        else:
            own = {step for node in members for step in node.steps}
            outputs = [out for node in ordered if node.is_visible for out in node.outputs]
            joined.append(Node(sorted(own, key=positions.__getitem__), outputs, True))
    return joined


def _topologically_sorted(nodes: list[Node]) -> list[Node] | None:
    try:
        return list(graphlib.TopologicalSorter(_feeders(nodes)).static_order())
    except graphlib.CycleError:
        return None
