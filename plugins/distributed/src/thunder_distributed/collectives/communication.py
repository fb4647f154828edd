"""Starts each collective on real tensors. None of them writes to its argument, unless it is told that it may."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

# PyTorch 2.13 renamed these two.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class DistributedReduceOps(enum.StrEnum):
    """The reductions that a collective can apply."""

    SUM = "sum"
    AVG = "avg"
    PRODUCT = "product"
    MIN = "min"
    MAX = "max"
    BAND = "band"
    BOR = "bor"
    BXOR = "bxor"


def reduction_name(op: Any) -> str:
    """The name of a reduction that is given as a `DistributedReduceOps`, a `torch.distributed.ReduceOp` or a name."""
    for known in DistributedReduceOps:
        if op == (known.value if isinstance(op, str) else _torch_op(known)):
            return known.value
    raise ValueError(f"There is no reduction {op!r}. There are: {', '.join(DistributedReduceOps)}")


def _torch_op(name: str) -> Any:
    return getattr(dist.ReduceOp, name.upper())


class Future:
    """The result of a collective that may still be running. `finish` makes it from the buffer that is being filled."""

    def __init__(self, work: Any, buffer: torch.Tensor, finish: Callable[[torch.Tensor], torch.Tensor] | None = None):
        self._state: Any = work, buffer, finish

    def wait(self) -> torch.Tensor:
        """Wait for the collective, and give its result. This can be done only once."""
        if self._state is None:
            raise RuntimeError("This future has been waited for, and has given its tensor away")
        (work, buffer, finish), self._state = self._state, None  # a trace keeps its futures, but frees its tensors
        if work is not None:
            work.wait()
        result: torch.Tensor = buffer if finish is None else finish(buffer)
        return result


def _copy(a: torch.Tensor) -> torch.Tensor:
    return a.clone(memory_format=torch.contiguous_format)


def start_all_reduce(a: torch.Tensor, op: Any, group: ProcessGroup, skip_clone: bool) -> Future:
    """Start reducing a tensor over the ranks. With `skip_clone` it may be overwritten."""
    buffer = a.contiguous() if skip_clone else _copy(a)
    return Future(dist.all_reduce(buffer, _torch_op(reduction_name(op)), group, async_op=True), buffer)


def start_broadcast(a: torch.Tensor, root: int, group: ProcessGroup) -> Future:
    """Start sending the tensor of `root` to every rank."""
    buffer = _copy(a) if dist.get_rank() == root else a.new_empty(a.shape)
    return Future(dist.broadcast(buffer, root, group, async_op=True), buffer)


def start_all_gather(a: torch.Tensor, group: ProcessGroup, dim: int) -> Future:
    """Start joining the ranks' tensors along `dim`."""
    buffer = a.new_empty((group.size(), *a.shape))
    work = all_gather_single(buffer.view(-1), a.contiguous().view(-1), group, async_op=True)
    if a.ndim == 0:
        return Future(work, buffer)
    axis = dim % a.ndim
    return Future(work, buffer, lambda parts: parts.movedim(0, axis).flatten(axis, axis + 1).contiguous())


def start_reduce_scatter(a: torch.Tensor, op: Any, group: ProcessGroup, dim: int) -> Future:
    """Start reducing a tensor over the ranks, each of which gets its part along `dim`."""
    axis = dim % a.ndim
    parts = a.unflatten(axis, (group.size(), a.shape[axis] // group.size())).movedim(axis, 0).contiguous()
    buffer = a.new_empty(parts.shape[1:])
    work = reduce_scatter_single(buffer.view(-1), parts.view(-1), _torch_op(reduction_name(op)), group, async_op=True)
    return Future(work, buffer)
