"""Walks over tuples, lists, dicts and slices."""

from thunder_core.pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]
