"""Walks over the arguments and results of a line: tuples, lists, dicts and slices.

Every pass runs these on every line. They know no other container, which makes them several times faster
than torch's pytree, and they look inside slices, whose bounds may be symbolic.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

__all__ = [
    "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten",
]  # fmt: skip

_NODES = (tuple, list, dict, slice)


def tree_leaves(tree: Any) -> list[Any]:
    """List the leaves of a tree, in order."""
    leaves: list[Any] = []
    _collect((tree,), leaves)
    return leaves


def _collect(children: Iterable[Any], leaves: list[Any]) -> None:
    for child in children:
        if not isinstance(child, _NODES):
            leaves.append(child)
        elif isinstance(child, (tuple, list)):
            _collect(child, leaves)
        elif type(child) is dict:
            _collect(child.values(), leaves)
        elif type(child) is slice:
            _collect((child.start, child.stop, child.step), leaves)
        else:
            leaves.append(child)


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same structure, with a function applied to each leaf."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([tree_map(function, child) if isinstance(child, _NODES) else function(child) for child in tree])
    if kind is dict:
        return {key: tree_map(function, child) for key, child in tree.items()}
    if kind is slice:
        return slice(*tree_map(function, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, (tuple, list)):
        return rebuild_sequence(tree, [tree_map(function, child) for child in tree])
    return function(tree)


def rebuild_sequence(like: tuple[Any, ...] | list[Any], items: list[Any]) -> Any:
    """A sequence of the type of `like`: a named tuple, a `torch.Size` or one of torch's result types."""
    kind: Any = type(like)
    if hasattr(kind, "_fields"):
        return kind._make(items)
    if kind.__name__ == "Size" and not all(type(item) is int for item in items):
        return tuple(items)  # torch.Size would turn a symbolic size into a constant
    return kind(items)


def tree_flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves, and a specification from which `tree_unflatten` rebuilds the tree."""
    return tree_leaves(tree), tree_map(lambda leaf: 0, tree)


def tree_unflatten(leaves: Iterable[Any], specification: Any) -> Any:
    """Rebuild a tree from the two results of `tree_flatten`."""
    remaining = iter(leaves)
    return tree_map(lambda _: next(remaining), specification)
