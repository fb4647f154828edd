"""The whole gradients that `no_sync` leaves on a rank under `fsdp`.

They do not fit a shard's `grad`, so they are attached to it. Whatever clears, replaces or scales `grad` then does the
same to them, as it does under `ddp`.
"""

from __future__ import annotations

from typing import Any

import attrs
import torch
from torch import Tensor

from thunder_distributed import private

_ALIASING = (Tensor.data.__get__, Tensor.detach)  # type: ignore[attr-defined]
_CLEARING = (Tensor.zero_, torch.zero_, private.zero_each)
_SCALING: dict[Any, Any] = {
    **dict.fromkeys((Tensor.mul_, private.multiply_each), torch.mul),
    **dict.fromkeys((Tensor.div_, private.divide_each), torch.div),
}


@attrs.define
class _LocalGradient:
    """This rank's unreduced gradient of a whole parameter, and the reduced gradient of its shard."""

    whole: Tensor | None
    shard: Tensor  # what `grad` is without it


class ShardWithLocalGradient(Tensor):
    """A shard of a gradient, with this rank's part of the whole that is still to be reduced into it."""

    local: _LocalGradient

    @staticmethod
    def of(local: _LocalGradient) -> ShardWithLocalGradient:
        """The shard's gradient, with the local one attached."""
        shard = local.shard.as_subclass(ShardWithLocalGradient)
        shard.local = local
        return shard

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.as_plain_tensors():
            result = function(*args, **kwargs or {})
        first = args[0] if args else None
        if function in _ALIASING and isinstance(first, ShardWithLocalGradient):
            return ShardWithLocalGradient.of(first.local)
        for position, target in enumerate(first if isinstance(first, (list, tuple)) else [first]):
            if not isinstance(target, ShardWithLocalGradient) or target.local.whole is None:
                continue
            if function in _CLEARING:
                target.local.whole = None
            elif function in _SCALING:
                factor = args[1] if len(args) > 1 else kwargs["other"]
                target.local.whole = _scaled(target.local.whole, _SCALING[function], factor, position)
        return result


def _scaled(whole: Tensor, operator: Any, factor: Any, position: int) -> Tensor:
    factor = factor[position] if isinstance(factor, (list, tuple)) else factor
    if isinstance(factor, Tensor) and factor.numel() != 1:
        raise RuntimeError("A gradient that no_sync has left under fsdp can be scaled only by a single number")
    scaled: Tensor = operator(whole, factor.reshape(()) if isinstance(factor, Tensor) else factor)
    return scaled


def keep(parameter: Tensor, whole: Tensor) -> None:
    """Add a whole gradient to what this rank keeps for a sharded parameter."""
    grad = parameter.grad
    if isinstance(grad, ShardWithLocalGradient):
        # Never in place: the first may be a cotangent, or another parameter's gradient too.
        grad.local.whole = whole if grad.local.whole is None else grad.local.whole + whole
    else:
        shard = torch.zeros_like(parameter) if grad is None else grad
        parameter.grad = ShardWithLocalGradient.of(_LocalGradient(whole, shard))


def take(parameter: Tensor) -> Tensor | None:
    """Detach and return the whole gradient, after which `grad` is a plain tensor again."""
    grad = parameter.grad
    if not isinstance(grad, ShardWithLocalGradient):
        return None
    whole = grad.local.whole
    grad.local.whole = None
    parameter.grad = grad.local.shard
    return whole
