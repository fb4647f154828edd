"""The collectives as primitives. They run on real tensors too, and are differentiable there as well.

Each gives a new contiguous tensor, or with `do_async` a future of it. A `group` of `None` is the default group.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from thunder_core import Proxy, Symbol, Tag, TensorProxy
from thunder_core.ir.sizes import Int
from thunder_distributed.collectives import communication
from thunder_distributed.collectives.communication import DistributedReduceOps, Future, reduction_name
from thunder_distributed.collectives.groups import resolve_group

__all__ = ["DistributedReduceOps", "FutureProxy", "all_gather", "all_reduce", "broadcast", "reduce_scatter", "wait"]

Group = ProcessGroup | None


class FutureProxy(Proxy):
    """Stands for the result of a collective that may still be running."""

    __slots__ = ("like",)
    prefix = "future"

    def __init__(self, like: TensorProxy) -> None:
        super().__init__()
        self.like = like

    def describe(self) -> str:
        """The text for its comment in a trace."""
        return f"future of {self.like.describe()}"

    def wait(self) -> TensorProxy:
        """Record a wait for the result."""
        result: TensorProxy = wait(self)
        return result


def _result(a: TensorProxy, shape: Sequence[Int], do_async: bool) -> Proxy:
    result = TensorProxy(shape=shape, dtype=a.dtype, device=a.device)
    return FutureProxy(result) if do_async else result


def _require_tensor(a: Any) -> None:
    if not isinstance(a, (torch.Tensor, TensorProxy)):
        raise TypeError(f"A collective takes a tensor, not {type(a).__name__}")


def _axis(a: Any, dim: int | None) -> int:
    _require_tensor(a)
    rank = max(a.ndim, 1)
    if not -rank <= (dim or 0) < rank:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    return (dim or 0) % rank


def _scattered_shape(a: Any, ranks: int, dim: int | None) -> tuple[Int, ...]:
    axis = _axis(a, dim)
    if a.ndim == 0 or a.shape[axis] % ranks != 0:
        raise ValueError(f"reduce_scatter cannot divide axis {axis} of shape {tuple(a.shape)} among {ranks} ranks")
    return (*a.shape[:axis], a.shape[axis] // ranks, *a.shape[axis + 1 :])


def _require_member(root: int, group: Group) -> None:
    ranks = dist.get_process_group_ranks(resolve_group(group))
    if root not in ranks:
        raise ValueError(f"The root of a broadcast is one of the group's ranks {ranks}, not {root!r}")


def _all_reduce_meta(
    a: Any, op: Any = "sum", group: Group = None, do_async: bool = False, skip_clone: bool = False
) -> Proxy:
    """The reduction of `a` over the ranks. With `skip_clone` it may overwrite `a`, which nothing may then read."""
    _require_tensor(a)
    reduction_name(op)
    resolve_group(group)
    return _result(a, a.shape, do_async)


def _all_gather_meta(a: Any, group: Group = None, do_async: bool = False, dim: int | None = None) -> Proxy:
    """The ranks' tensors, joined along `dim`."""
    axis = _axis(a, dim)
    shape = a.shape or (1,)
    return _result(a, (*shape[:axis], shape[axis] * resolve_group(group).size(), *shape[axis + 1 :]), do_async)


def _reduce_scatter_meta(
    a: Any, op: Any = "sum", group: Group = None, do_async: bool = False, dim: int | None = None
) -> Proxy:
    """This rank's part, along `dim`, of the reduction of `a` over the ranks."""
    reduction_name(op)
    return _result(a, _scattered_shape(a, resolve_group(group).size(), dim), do_async)


def _broadcast_meta(a: Any, root: int, group: Group = None, do_async: bool = False) -> Proxy:
    """The tensor of `root`, which is a rank of the default group."""
    _require_tensor(a)
    _require_member(root, group)
    return _result(a, a.shape, do_async)


def _wait_meta(future: FutureProxy) -> TensorProxy:
    if not isinstance(future, FutureProxy):
        raise TypeError(f"wait takes what a collective returns with do_async=True, not {future!r}")
    return TensorProxy(like=future.like)


def _run_all_reduce(
    a: Any, op: Any = "sum", group: Group = None, do_async: bool = False, skip_clone: bool = False
) -> Any:
    if _is_tracked(a):
        return _differentiable(all_reduce, a, do_async, op=op, group=group)
    return _finished(communication.start_all_reduce(a, op, resolve_group(group), skip_clone), do_async)


def _run_all_gather(a: Any, group: Group = None, do_async: bool = False, dim: int | None = None) -> Any:
    if _is_tracked(a):
        return _differentiable(all_gather, a, do_async, group=group, dim=dim)
    return _finished(communication.start_all_gather(a, resolve_group(group), _axis(a, dim)), do_async)


def _run_reduce_scatter(
    a: Any, op: Any = "sum", group: Group = None, do_async: bool = False, dim: int | None = None
) -> Any:
    if _is_tracked(a):
        return _differentiable(reduce_scatter, a, do_async, op=op, group=group, dim=dim)
    _scattered_shape(a, resolve_group(group).size(), dim)
    return _finished(communication.start_reduce_scatter(a, op, resolve_group(group), dim or 0), do_async)


def _run_broadcast(a: Any, root: int, group: Group = None, do_async: bool = False) -> Any:
    if _is_tracked(a):
        return _differentiable(broadcast, a, do_async, root=root, group=group)
    _require_member(root, group)
    return _finished(communication.start_broadcast(a, root, resolve_group(group)), do_async)


def _run_wait(future: Any) -> torch.Tensor:
    if not hasattr(future, "wait"):
        raise TypeError(f"wait takes what a collective returns with do_async=True, not a {type(future).__name__}")
    result: torch.Tensor = future.wait()
    return result


def _finished(future: Future, do_async: bool) -> Future | torch.Tensor:
    return future if do_async else future.wait()


def _is_tracked(a: Any) -> bool:
    _require_tensor(a)
    return bool(a.requires_grad) and torch.is_grad_enabled()


class _Collective(torch.autograd.Function):
    """A collective on real tensors, under PyTorch's autograd."""

    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, symbol: Symbol, options: dict[str, Any]) -> torch.Tensor:
        ctx.adjoint = functools.partial(ADJOINTS[symbol], shape=a.shape, **options)
        result: torch.Tensor = symbol(a, **options).detach()  # autograd forbids writes to a view that a node returns
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return ctx.adjoint(grad), None, None


def _differentiable(symbol: Symbol, a: torch.Tensor, do_async: bool, **options: Any) -> Any:
    return _finished(Future(None, _Collective.apply(a, symbol, options)), do_async)


def primitive(name: str, meta: Callable[..., Any], run: Callable[..., Any], *tags: str) -> Symbol:
    """Define a primitive of this package. `run` computes it on real tensors."""
    return Symbol(name, meta, f"distributed.{name}", is_prim=True, module="distributed", tags=tags, python_impl=run)


all_reduce = primitive("all_reduce", _all_reduce_meta, _run_all_reduce, Tag.COLLECTIVE)
all_gather = primitive("all_gather", _all_gather_meta, _run_all_gather, Tag.COLLECTIVE)
reduce_scatter = primitive("reduce_scatter", _reduce_scatter_meta, _run_reduce_scatter, Tag.COLLECTIVE)
broadcast = primitive("broadcast", _broadcast_meta, _run_broadcast, Tag.COLLECTIVE)
wait = primitive("wait", _wait_meta, _run_wait, Tag.COLLECTIVE)


def named_arguments(symbol: Symbol, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument of a call of a collective by name, in order."""
    bound = inspect.signature(symbol.meta).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _linear(op: Any) -> str:
    if (name := reduction_name(op)) not in ("sum", "avg"):
        raise NotImplementedError(f"The reduction {name!r} has no gradient. Detach its argument")
    return name


def _broadcast_adjoint(grad: Any, shape: Any, root: int, group: Group) -> Any:
    total = all_reduce(grad, "sum", group)
    return total if dist.get_rank() == root else torch.zeros_like(total)


ADJOINTS: dict[Symbol, Callable[..., Any]] = {
    all_reduce: lambda grad, shape, op, group: all_reduce(grad, _linear(op), group),
    all_gather: lambda grad, shape, group, dim: reduce_scatter(grad, "sum", group, dim=dim).reshape(shape),
    reduce_scatter: lambda grad, shape, op, group, dim: all_gather(
        grad if _linear(op) == "sum" else grad / resolve_group(group).size(), group, dim=dim
    ),
    broadcast: _broadcast_adjoint,
}
"""The gradient of a collective's argument from that of its result, for the sum of all ranks' losses."""
