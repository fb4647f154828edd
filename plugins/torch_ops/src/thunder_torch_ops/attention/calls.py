"""A call of attention as an executor sees it, and a base class for executors that take such calls."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import attrs
import torch

from thunder_core import BoundSymbol, Decline, OperatorExecutor, TensorProxy, current_trace
from thunder_core.executors.base import Implementation
from thunder_prims import clang, prims
from thunder_torch_ops.attention.choice import ATTENTION, Choice, choice_of

__all__ = ["Attention", "AttentionExecutor", "implementation_for"]


@attrs.frozen(eq=False)
class Attention:
    """A call of attention: its traced result, eager's choice of kernel, and the parameters of PyTorch's function."""

    result: TensorProxy
    choice: Choice
    query: TensorProxy
    key: TensorProxy
    value: TensorProxy
    attn_mask: TensorProxy | None = None
    dropout_p: Any = 0.0
    is_causal: bool = False
    scale: Any = None
    enable_gqa: bool = False

    @staticmethod
    def of(line: BoundSymbol) -> Attention:
        """The call that a line makes."""
        return Attention(line.output, choice_of(line), *line.args, **line.kwargs)

    @property
    def inputs(self) -> tuple[TensorProxy, TensorProxy, TensorProxy]:
        """The query, the key and the value."""
        return self.query, self.key, self.value

    @property
    def is_training(self) -> bool:
        """Whether the result requires grad."""
        return self.result.requires_grad

    @property
    def mask_needs_grad(self) -> bool:
        """Whether backward must give a gradient for the mask."""
        return self.is_training and self.attn_mask is not None and self.attn_mask.requires_grad

    @property
    def mask_shape(self) -> tuple[Any, ...]:
        """The mask's shape, with axes of size 1 in front up to rank 4."""
        assert self.attn_mask is not None
        return (*[1] * (4 - self.attn_mask.ndim), *self.attn_mask.shape)

    def additive_mask(self, excluded: float = -math.inf) -> TensorProxy:
        """The mask as numbers to add to the scores, with rank 4. Where a boolean one is false, it has `excluded`."""
        mask = self.attn_mask
        assert mask is not None
        if mask.dtype is torch.bool:
            mask = prims.where(mask, clang.full(mask.shape, 0.0, device=mask.device, dtype=self.query.dtype), excluded)
        return clang.reshape(mask, self.mask_shape)


def implementation_for(
    line: BoundSymbol, check: Callable[[Attention], bool | Decline], attend: Callable[[Attention, bool], TensorProxy]
) -> Implementation:
    """Make an executor's implementation for one line. `attend(call, with_backward)` records what takes its place.

    Each line gets its own, because its arguments tell neither eager's strides nor eager's kernel.
    """
    call = functools.partial(Attention, line.output, choice_of(line))

    def checker(*args: Any, **kwargs: Any) -> bool | Decline:
        if current_trace().is_imperative:
            return Decline("PyTorch's own autograd runs this trace")
        return check(call(*args, **kwargs))

    return Implementation(
        checker=checker,
        execution_transform=lambda *args, **kwargs: attend(call(*args, **kwargs), False),
        grad_transform=lambda *args, **kwargs: attend(call(*args, **kwargs), True),
    )


class AttentionExecutor(OperatorExecutor):
    """Runs attention as a forward and a backward operator, between which the log-sum-exp is saved."""

    def __init__(self, name: str, version: Any = None, *, priority: int) -> None:
        super().__init__(name, version, priority=priority)
        self.register_implementation(ATTENTION)

    def check(self, line: BoundSymbol, call: Attention) -> bool | Decline:
        """Whether the executor takes a call."""
        raise NotImplementedError

    def attend(self, call: Attention, with_backward: bool) -> TensorProxy:
        """Record the lines that compute a call, and with `with_backward` those of its gradients."""
        raise NotImplementedError

    def implementation(self, line: BoundSymbol) -> Implementation | None:
        if line.sym.id != ATTENTION:
            return super().implementation(line)
        return implementation_for(line, lambda call: self.check(line, call), self.attend)
