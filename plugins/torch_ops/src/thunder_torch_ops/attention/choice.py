"""Which kernel eager PyTorch runs for a call of attention. It is recorded while tracing, as a mark on the line.

The choice depends on process-wide switches, which `torch.nn.attention.sdpa_kernel` sets. The frontend guards them.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from thunder_core import BoundSymbol
from thunder_core.locks import ForkSafeLock
from thunder_torch_ops import private

__all__ = ["ATTENTION", "ATTENTION_FUNCTIONS", "Kernel", "Switches", "eager_choice", "under_switches"]

ATTENTION = "torch.nn.functional.scaled_dot_product_attention"
"""The id of the symbol."""

ATTENTION_FUNCTIONS = (
    torch.nn.functional.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)

_switching = ForkSafeLock()  # two threads that set and restore the switches in turns would leave the wrong ones


class Kernel(enum.IntEnum):
    """PyTorch's attention kernels, with the values of its `SDPBackend`."""

    MATH = 0
    FLASH = 1
    EFFICIENT = 2
    CUDNN = 3
    OVERRIDEABLE = 4


@attrs.frozen
class Switches:
    """Which kernels are enabled, and the order in which PyTorch tries them. Both hold values of `Kernel`."""

    enabled: bytes
    order: bytes

    @staticmethod
    def current() -> Switches:
        """The switches as they are set now."""
        return Switches(private.enabled_attention_kernels(), private.attention_order())

    @property
    def fused(self) -> list[Kernel]:
        """The enabled kernels that PyTorch tries before the math kernel, in order."""
        kernels = [Kernel(kernel) for kernel in self.order if kernel in self.enabled]
        return kernels[: kernels.index(Kernel.MATH)] if Kernel.MATH in kernels else kernels

    @property
    def has_stock_order(self) -> bool:
        """Whether this is the order that PyTorch starts with on a device where it does not prefer cuDNN."""
        return self.order.startswith(bytes([Kernel.FLASH, Kernel.EFFICIENT, Kernel.MATH, Kernel.CUDNN]))

    def set(self) -> None:
        """Make these the process's switches."""
        private.enable_attention_kernels(self.enabled)
        private.set_attention_order(self.order)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Set these switches inside the block, and restore the earlier ones after it."""
        with _switching.held:
            previous = Switches.current()
            try:
                self.set()
                yield
            finally:
                previous.set()


@attrs.frozen
class Choice:
    """Eager's decision for one call. `kernel` is `None` for a line that was traced with no real tensors."""

    switches: Switches
    kernel: Kernel | None = None
    suits_cudnn: bool = True  # whether PyTorch could run it with cuDNN, whatever it prefers


def choice_of(line: BoundSymbol) -> Choice:
    """The choice that was recorded for a line, or else one with only the present switches."""
    recorded = next((mark for mark in line.marks if isinstance(mark, Choice)), None)
    return recorded or Choice(Switches.current())


def eager_choice(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Choice:
    """Ask PyTorch which kernel it runs.

    The arguments are those of a call that has succeeded, after autocast's casts.
    """
    if query.device.type not in ("cpu", "cuda") or 0 in (query.numel(), key.numel(), value.numel()):
        return Choice(Switches.current(), suits_cudnn=False)
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    kernel = Kernel(private.choose_attention_kernel(*arguments, scale=scale, enable_gqa=enable_gqa))
    cuda = torch.backends.cuda
    suits_cudnn = query.is_cuda and cuda.can_use_cudnn_attention(cuda.SDPAParams(*arguments, enable_gqa))
    return Choice(Switches.current(), kernel, suits_cudnn)  # last, because PyTorch's first choice sets its order


def under_switches(function: Callable[..., Any], switches: Switches) -> Callable[..., Any]:
    """Make a function of attention choose its kernel by these switches, whichever are set when it is called."""

    def attention_as_traced(*args: Any, **kwargs: Any) -> Any:
        if Switches.current() == switches:
            return function(*args, **kwargs)
        with switches.applied():
            return function(*args, **kwargs)

    return attention_as_traced
