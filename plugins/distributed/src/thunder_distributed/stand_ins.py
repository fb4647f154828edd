"""The Python that is traced in place of `torch.distributed`'s collectives, and of our own.

Each records one primitive that waits at once. Passes move the wait, so an asynchronous call loses nothing by that.

The frontend takes the folder of a stand-in for library code, so this module lies at the top of the package.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from thunder_core import CannotCompile
from thunder_distributed.collectives import prims
from thunder_distributed.collectives.communication import Future, reduction_name
from thunder_distributed.collectives.groups import resolve_group


# A call of a primitive would lead back to its stand-in. These four take proxies, so the frontend does not look inside.
def _all_reduce(a: Any, op: str, group: Any) -> Any:
    return prims.all_reduce(a, op, group)


def _all_gather(a: Any, group: Any, dim: int | None = None) -> Any:
    return prims.all_gather(a, group, False, dim)


def _reduce_scatter(a: Any, op: str, group: Any, dim: int | None = None) -> Any:
    return prims.reduce_scatter(a, op, group, False, dim)


def _broadcast(a: Any, root: int, group: Any) -> Any:
    return prims.broadcast(a, root, group)


RECORDERS = (_all_reduce, _all_gather, _reduce_scatter, _broadcast)


def _given(result: torch.Tensor, do_async: bool) -> Any:
    return Future(None, result) if do_async else result


def all_reduce(a: Any, op: Any = "sum", group: Any = None, do_async: bool = False, skip_clone: bool = False) -> Any:
    """Traced in place of `prims.all_reduce`."""
    return _given(_all_reduce(a, _name(op), resolve_group(group)), do_async)


def all_gather(a: Any, group: Any = None, do_async: bool = False, dim: int | None = None) -> Any:
    """Traced in place of `prims.all_gather`."""
    return _given(_all_gather(a, resolve_group(group), dim), do_async)


def reduce_scatter(a: Any, op: Any = "sum", group: Any = None, do_async: bool = False, dim: int | None = None) -> Any:
    """Traced in place of `prims.reduce_scatter`."""
    return _given(_reduce_scatter(a, _name(op), resolve_group(group), dim), do_async)


def broadcast(a: Any, root: int, group: Any = None, do_async: bool = False) -> Any:
    """Traced in place of `prims.broadcast`."""
    return _given(_broadcast(a, int(root), resolve_group(group)), do_async)


def wait(future: Any) -> Any:
    """Traced in place of `prims.wait`."""
    return future.wait()


def _name(op: Any) -> str:
    if type(op) is dist.ReduceOp:
        raise CannotCompile("it reduces with a ReduceOp that has arguments")
    return reduction_name(op)


class FinishedWork:
    """What a traced call returns for `async_op=True`."""

    def wait(self, timeout: Any = None) -> bool:
        """Return at once: the trace has the wait already."""
        return True

    def is_completed(self) -> bool:
        """Always true."""
        return True


def _store(outputs: Sequence[torch.Tensor], values: Sequence[torch.Tensor], async_op: bool) -> FinishedWork | None:
    """Copy results into the caller's tensors, unseen by autograd, as PyTorch's collectives do."""
    with torch.no_grad():
        for output, value in zip(outputs, values, strict=True):
            if output.dtype != value.dtype or output.numel() != value.numel():
                raise CannotCompile("the tensors of a collective differ in dtype or size")
            output.copy_(value.reshape(output.shape))
    return FinishedWork() if async_op else None


def _is_outsider(group: Any) -> bool:
    return isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER


def torch_all_reduce(tensor: Any, op: Any = "sum", group: Any = None, async_op: bool = False) -> Any:
    """Traced in place of `torch.distributed.all_reduce`."""
    if _is_outsider(group):
        return None
    return _store([tensor], [all_reduce(tensor.detach(), op, group)], async_op)


def torch_broadcast(
    tensor: Any, src: Any = None, group: Any = None, async_op: bool = False, group_src: Any = None
) -> Any:
    """Traced in place of `torch.distributed.broadcast`."""
    if _is_outsider(group):
        return None
    if (src is None) == (group_src is None):
        raise ValueError("broadcast takes one of src and group_src")
    root = dist.get_global_rank(resolve_group(group), group_src) if src is None else src
    return _store([tensor], [broadcast(tensor.detach(), root, group)], async_op)


def torch_all_gather(tensor_list: Any, tensor: Any, group: Any = None, async_op: bool = False) -> Any:
    """Traced in place of `torch.distributed.all_gather`."""
    if _is_outsider(group):
        return None
    return _store(tensor_list, all_gather(tensor.detach().unsqueeze(0), group).unbind(), async_op)


def torch_all_gather_single(output_tensor: Any, input_tensor: Any, group: Any = None, async_op: bool = False) -> Any:
    """Traced in place of `torch.distributed.all_gather_single` and `all_gather_into_tensor`."""
    if _is_outsider(group):
        return None
    return _store([output_tensor], [all_gather(input_tensor.detach(), group)], async_op)


def torch_reduce_scatter(
    output: Any, input_list: Any, op: Any = "sum", group: Any = None, async_op: bool = False
) -> Any:
    """Traced in place of `torch.distributed.reduce_scatter`."""
    return torch_reduce_scatter_single(output, torch.stack(input_list), op, group, async_op)


def torch_reduce_scatter_single(
    output: Any, input: Any, op: Any = "sum", group: Any = None, async_op: bool = False
) -> Any:
    """Traced in place of `torch.distributed.reduce_scatter_single` and `reduce_scatter_tensor`."""
    if _is_outsider(group):
        return None
    return _store([output], [reduce_scatter(input.detach(), op, group)], async_op)


_OF_TORCH: dict[str, Callable[..., Any]] = {
    "all_reduce": torch_all_reduce,
    "broadcast": torch_broadcast,
    "all_gather": torch_all_gather,
    "all_gather_into_tensor": torch_all_gather_single,
    "all_gather_single": torch_all_gather_single,
    "reduce_scatter": torch_reduce_scatter,
    "reduce_scatter_tensor": torch_reduce_scatter_single,
    "reduce_scatter_single": torch_reduce_scatter_single,
}
STAND_INS: dict[Any, Callable[..., Any]] = {
    **{getattr(dist, name): stand_in for name, stand_in in _OF_TORCH.items() if hasattr(dist, name)},
    prims.all_reduce: all_reduce,
    prims.all_gather: all_gather,
    prims.reduce_scatter: reduce_scatter,
    prims.broadcast: broadcast,
    prims.wait: wait,
}
