"""The lines by which a program enters and leaves `torch.func`'s transforms. The autodiff plugin replaces them all.

Between `enter_vmap` and `exit_vmap`, a trace describes one sample. The `python_impl`s are PyTorch's own steps, so a
trace that runs in order needs no rule. As in PyTorch, a *level* counts the open transforms, from 1.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunder_core import Symbol, Tag, TensorProxy
from thunder_prims.prims.views import view_of
from thunder_torch_ops import private

__all__ = [
    "ENTRIES",
    "EXITS",
    "add_batch_axis",
    "close_transforms",
    "differentiate_by",
    "enter_duals",
    "enter_grad",
    "enter_jvp",
    "enter_vmap",
    "exit_duals",
    "exit_grad",
    "exit_jvp",
    "exit_vmap",
    "make_dual",
    "primal_of",
    "remove_batch_axis",
    "tangent_of",
    "unwrap",
    "with_jvp",
    "wrap",
]  # fmt: skip


def _symbol(name: str, meta: Callable[..., Any], python_impl: Callable[..., Any], *tags: str) -> Symbol:
    fields: dict[str, Any] = {"module": "func", "calls_pytorch": True, "tags": tags, "python_impl": python_impl}
    return Symbol(name, meta, f"torch.func.{name}", is_prim=True, **fields)


def _boundary(name: str, python_impl: Callable[..., Any]) -> Symbol:
    return _symbol(name, lambda *settings: None, python_impl)


def _alias(a: TensorProxy, *rest: Any) -> TensorProxy:
    return view_of(a, a.shape, a.strides)


def _sample(a: TensorProxy, axis: int, level: int) -> TensorProxy:
    return TensorProxy(like=a, shape=(*a.shape[:axis], *a.shape[axis + 1 :]))


def _samples(a: TensorProxy, level: int, size: Any, axis: int) -> TensorProxy:
    axis %= a.ndim + 1
    return TensorProxy(like=a, shape=(*a.shape[:axis], size, *a.shape[axis:]))


enter_vmap = _boundary("enter_vmap", private.enter_vmap)
"""(batch size, randomness)"""

enter_grad = _boundary("enter_grad", private.enter_grad)
enter_jvp = _boundary("enter_jvp", private.enter_jvp)
enter_duals = _boundary("enter_duals", private.enter_duals)
"""Opens a `dual_level`, which is no level of `torch.func`."""

exit_vmap = _boundary("exit_vmap", private.exit_vmap)
exit_grad = _boundary("exit_grad", private.exit_grad)
exit_jvp = _boundary("exit_jvp", private.exit_jvp)
exit_duals = _boundary("exit_duals", private.exit_duals)

ENTRIES = (enter_vmap, enter_grad, enter_jvp, enter_duals)
EXITS = (exit_vmap, exit_grad, exit_jvp, exit_duals)

close_transforms = _boundary("close_transforms", private.close_transforms)
"""(may have duals): leaves whatever an exception has left open."""

remove_batch_axis = _symbol("remove_batch_axis", _sample, private.remove_batch_axis)
"""(tensor, axis, level): one sample of an argument of `vmap`."""

add_batch_axis = _symbol("add_batch_axis", _samples, private.add_batch_axis)
"""(sample, level, batch size, axis): a result of `vmap`."""

wrap = _symbol("wrap", _alias, private.wrap, Tag.VIEW)
"""(tensor, level): an argument of `grad` or `jvp`."""

unwrap = _symbol("unwrap", _alias, private.unwrap, Tag.VIEW)
"""(tensor, level): a result of `grad` or `jvp`."""

differentiate_by = _symbol("differentiate_by", _alias, private.differentiate_by, Tag.VIEW, Tag.LEAF)
"""(tensor): a variable of `grad`. It requires grad, and passes an outer gradient on to the tensor."""

make_dual = _symbol("make_dual", _alias, private.make_dual, Tag.VIEW)
"""(primal, tangent)"""

primal_of = _symbol("primal_of", _alias, private.primal_of, Tag.VIEW)
"""(dual): its value, without the innermost tangent."""

tangent_of = _symbol("tangent_of", lambda dual: TensorProxy(like=dual), private.tangent_of)
"""(dual): its innermost tangent."""


def _only_expanded(*args: Any) -> Any:
    raise NotImplementedError("The jvp of an autograd.Function cannot run in a trace whose writes have no pure form")


with_jvp = _symbol("with_jvp", _alias, _only_expanded, Tag.VIEW)
"""(output, jvp, inputs, captured): a result of an `autograd.Function`, with its traced `jvp` attached.

`jvp` takes `captured` and then a tangent for each input, and gives the result's.
"""
