"""Joins a subclass's autograd to that of a computation, which has only plain tensors.

Autograd tracks the outer tensor, and its gradient is as a rule a subclass too. In a computation that gradient is held
by *carriers*: plain tensors whose gradients are its members.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from thunder_python_frontend.subclasses.forms import Form, Sizes, flatten, is_flattenable, unflatten


class GradientForm(NamedTuple):
    """How a subclass's gradient is made of its carriers' gradients. `form` is `None` for a plain one."""

    form: Form | None
    positions: tuple[int, ...] = ()  # of the carried members. The others are those of the tensor itself
    shapes: tuple[Sizes, ...] = ()  # of the carried members, if they are not those of the tensor's own


def carried_positions(tensor: torch.Tensor, leaves: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """Say which members hold a gradient of this form, or none if adding two would not be adding those members."""
    inexact = [index for index, leaf in enumerate(leaves) if leaf.is_floating_point() or leaf.is_complex()]
    if tensor.is_nested or len(leaves) == 1:
        return tuple(inexact[:1])
    is_linear = len(inexact) == len(leaves) and all(leaf.shape == tensor.shape for leaf in leaves)
    return tuple(inexact) if is_linear else ()


def join(form: GradientForm, grads: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor], sizes: Sizes) -> Any:
    """Make the gradient of the tensor with these `leaves` from its carriers' gradients."""
    if form.form is None:
        return grads[0]
    members = list(leaves)
    for position, grad in zip(form.positions, grads):
        like = members[position]
        if form.shapes:
            members[position] = grad.contiguous()
        else:
            members[position] = grad if grad.stride() == like.stride() else torch.empty_like(like).copy_(grad)
    return unflatten(form.form, members, sizes)


def split(form: GradientForm, grad: Any, shapes: Sequence[Any]) -> list[torch.Tensor]:
    """Give the gradients of the carriers, which have these shapes."""
    wanted = form.form
    assert wanted is not None
    if not is_flattenable(type(grad)) and all(grad.shape == shape for shape in shapes):
        return [grad] * len(shapes)
    if not _has_form(grad, wanted) and hasattr(grad, "__coerce_same_metadata_as_tangent__"):
        other_kind = () if type(grad) is wanted.kind else (wanted.kind,)
        coerced = grad.__coerce_same_metadata_as_tangent__(wanted.context, *other_kind)
    else:
        coerced = grad if _has_form(grad, wanted) else None
    if coerced is None:
        raise RuntimeError(
            f"Compiled code expects {wanted} as a gradient, and got a {type(grad).__name__} that is not."
            " Give that class a __coerce_same_metadata_as_tangent__"
        )
    leaves = flatten(coerced)[1]
    return [leaves[position] for position in form.positions]


def fail(cotangent: torch.Tensor, is_not_implemented: bool, message: str) -> NoReturn:
    """Raise what eager does for an operator that has no derivative."""
    raise (NotImplementedError if is_not_implemented else RuntimeError)(message)


def _has_form(tensor: Any, form: Form) -> bool:
    return type(tensor) is form.kind and bool(tensor.__tensor_flatten__()[1] == form.context)


def _refuse_second_order(kind: type) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"create_graph=True cannot go through a {kind.__name__} that enters or leaves a jitted function"
            " and requires grad. Call the original function for this gradient"
        )


class _Carriers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, form: GradientForm) -> tuple[torch.Tensor, ...]:
        _, leaves, ctx.sizes = flatten(tensor)
        ctx.kind, ctx.form, ctx.leaves = type(tensor), form, leaves
        ctx.set_materialize_grads(False)
        likes = [tensor] if form.form is None else [leaves[position] for position in form.positions]
        shapes = form.shapes or [like.shape for like in likes]
        return tuple(
            torch.zeros((), dtype=like.dtype, device=like.device).expand(shape) for like, shape in zip(likes, shapes)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        _refuse_second_order(ctx.kind)
        return None if grads[0] is None else join(ctx.form, grads, ctx.leaves, ctx.sizes), None


def carriers_of(tensor: torch.Tensor, form: GradientForm) -> tuple[torch.Tensor, ...]:
    """Make the carriers of an argument. They take no memory, and nothing reads them."""
    with torch.enable_grad():
        carriers: tuple[torch.Tensor, ...] = _Carriers.apply(tensor, form)
    return carriers


class _Result(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Form, sizes: Sizes, gradient: GradientForm, *leaves: torch.Tensor) -> Any:
        ctx.gradient, ctx.count = gradient, len(leaves)
        ctx.shapes = [leaves[position].shape for position in gradient.positions]
        ctx.set_materialize_grads(False)
        return unflatten(form, [leaf.detach() if leaf.requires_grad else leaf for leaf in leaves], sizes)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        _refuse_second_order(ctx.gradient.form.kind)
        grads = {} if grad is None else dict(zip(ctx.gradient.positions, split(ctx.gradient, grad, ctx.shapes)))
        return None, None, None, *map(grads.get, range(ctx.count))


def result(form: Form, leaves: Sequence[torch.Tensor], sizes: Sizes, gradient: GradientForm | None) -> Any:
    """Make a result of the call. If it requires grad, the carried members among `leaves` are its carriers."""
    if gradient is None:
        return unflatten(form, leaves, sizes)
    with torch.enable_grad():
        return _Result.apply(form, sizes, gradient, *leaves)
