"""`no_sync`: gradients that add up on each rank, and are reduced once."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from thunder_distributed.data_parallel.plan import Plan

__all__ = ["get_skip_data_parallel_grad_sync"]

_unsynced: ContextVar[tuple[Plan, ...]] = ContextVar("thunder_unsynced", default=())
_accumulating: list[weakref.ref[Plan]] = []


def get_skip_data_parallel_grad_sync() -> bool:
    """Whether the caller is inside some module's `no_sync()`."""
    return len(_unsynced.get()) > 0


def syncs(plan: Plan) -> bool:
    """Whether a call that is made now reduces its gradients, which it does outside its module's `no_sync()`."""
    return all(other is not plan for other in _unsynced.get())


@contextlib.contextmanager
def no_sync(plan: Plan) -> Iterator[None]:
    """Have the calls inside the block leave their gradients on this rank.

    The next backward of a call outside reduces them with its own. If there is none, an optimizer's step does first.
    """
    _watch_optimizers()
    if weakref.ref(plan) not in _accumulating:
        _accumulating.append(weakref.ref(plan))
    plan.unreduced.update(plan.trainable)
    token = _unsynced.set((*_unsynced.get(), plan))
    try:
        yield
    finally:
        _unsynced.reset(token)
        plan.unreduced.update(plan.trainable)


def reduce_now(plan: Plan) -> None:
    """Reduce what `no_sync` has left, for a reader of the gradients."""
    plan.reduce_unreduced()
    if not syncs(plan):  # the block goes on
        plan.unreduced.update(plan.trainable)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_reduce_before_step)


def _reduce_before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for reference in list(_accumulating):
        plan = reference()
        if plan is None or not plan.unreduced:
            _accumulating.remove(reference)
        elif not set(plan.parameters).isdisjoint(p for group in optimizer.param_groups for p in group["params"]):
            reduce_now(plan)
