"""Takes a tensor subclass apart and puts it together again. Prologues and epilogues call these functions."""

from __future__ import annotations

import enum
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from thunder_core.pytree import tree_leaves
from thunder_python_frontend import private
from thunder_python_frontend.values import is_atom

Sizes = tuple[Any, ...]


class Form(NamedTuple):
    """All that describes a subclass's tensor, apart from its plain tensors and its sizes.

    A member is `...` for a plain tensor, a `Form` for another subclass, and otherwise the object itself.
    """

    kind: Any
    context: Any
    members: dict[str, Any]
    ndim: int  # 0 for a jagged tensor, whose sizes follow from its members
    dtype: torch.dtype
    requires_grad: bool

    def __repr__(self) -> str:
        return f"a {self.kind.__name__} with {self.context!r}"


def is_flattenable(kind: type) -> bool:
    """Whether it is a subclass of `Tensor` that says which tensors it is made of."""
    return kind is not torch.Tensor and issubclass(kind, torch.Tensor) and hasattr(kind, "__tensor_unflatten__")


def flatten(tensor: Any) -> tuple[Form, list[torch.Tensor], Sizes]:
    """Give a tensor's form, its plain tensors, and the shapes and strides of it and of the subclasses in it."""
    private.wait_for(tensor)
    names, context = tensor.__tensor_flatten__()
    with private.without_subclass_functions():
        sizes = () if tensor.is_nested else (*tensor.shape, *tensor.stride())
        form = Form(type(tensor), context, {}, len(sizes) // 2, tensor.dtype, tensor.requires_grad)
    leaves = []
    for name in names:
        member = getattr(tensor, name)
        if type(member) is not torch.Tensor and is_flattenable(type(member)):
            member, inner, more = flatten(member)
            leaves += inner
            sizes += more
        elif isinstance(member, torch.Tensor):
            leaves.append(member)
            member = ...
        form.members[name] = member
    return form, leaves, sizes


def outline(tensor: Any, names: Sequence[str]) -> tuple[Any, list[Any]]:
    """Give all that a tensor without slots holds besides these members, and the members.

    It is much faster than `flatten`, and what that gives follows from it.
    """
    attributes = tensor.__dict__.copy()
    members = [attributes.pop(name) for name in names]
    with private.without_subclass_functions():
        return (attributes, tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad), members


def has_plain_outline(tensor: Any, form: Form) -> bool:
    """Whether a tensor's members are plain tensors in its `__dict__`, and all else there is plain data."""
    if tensor.is_nested or any(vars(cls).get("__slots__") for cls in type(tensor).__mro__):
        return False
    if not all(
        member is ... and vars(tensor).get(name) is getattr(tensor, name) for name, member in form.members.items()
    ):
        return False
    others = tree_leaves(outline(tensor, list(form.members))[0])
    return all(is_atom(value) or isinstance(value, enum.Enum) for value in others)


def unflatten(form: Form, leaves: Sequence[torch.Tensor], sizes: Sizes) -> Any:
    """Make the tensor that `flatten` takes apart into these."""
    return _unflatten(form, iter(leaves), iter(sizes))


def _unflatten(form: Form, leaves: Iterator[torch.Tensor], sizes: Iterator[Any]) -> Any:
    shape, strides = ([next(sizes) for _ in range(form.ndim)] for _ in range(2))
    members = {
        name: next(leaves) if member is ... else _unflatten(member, leaves, sizes) if type(member) is Form else member
        for name, member in form.members.items()
    }
    return form.kind.__tensor_unflatten__(members, form.context, torch.Size(shape), tuple(strides))


def attributes_in(context: Any, depth: int = 3) -> Iterator[Any]:
    """Yield what the objects in a form's context hold, a few levels deep."""
    for value in tree_leaves(context):
        if depth and hasattr(value, "__dict__") and not isinstance(value, (type, types.ModuleType, torch.Tensor)):
            yield from tree_leaves(vars(value))
            yield from attributes_in(vars(value), depth - 1)


def leaf_names(form: Form) -> list[str]:
    """List the path of each plain tensor."""
    names = []
    for name, member in form.members.items():
        if member is ...:
            names.append(name)
        elif type(member) is Form:
            names += (f"{name}.{inner}" for inner in leaf_names(member))
    return names
