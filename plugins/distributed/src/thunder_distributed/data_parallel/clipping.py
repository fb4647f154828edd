"""The norm of gradients that are spread over ranks."""

from __future__ import annotations

from typing import Any

import torch

from thunder_distributed.collectives import prims
from thunder_distributed.data_parallel.accumulation import reduce_now
from thunder_distributed.data_parallel.wrappers import plans_in
from thunder_distributed.sharding import shardings_in

__all__ = ["clip_grad_norm_"]


@torch.no_grad()
def clip_grad_norm_(module: torch.nn.Module, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
    """`torch.nn.utils.clip_grad_norm_` for the whole gradients, of which that function sees one rank's shards."""
    if not norm_type > 0:
        raise ValueError(f"norm_type is a positive number or math.inf, not {norm_type!r}")
    for plan in plans_in(module):
        reduce_now(plan)
    shardings = shardings_in(module)
    norms: dict[Any, list[torch.Tensor]] = {}  # by the group that shares the gradient
    for parameter in module.parameters():
        if parameter.grad is not None:
            grad = parameter.grad if parameter.grad.numel() else parameter.new_zeros(1)
            norm = torch.linalg.vector_norm(grad, norm_type, dtype=torch.promote_types(grad.dtype, torch.float32))
            norms.setdefault(shardings[parameter].group if parameter in shardings else None, []).append(norm)
    if not norms:
        return torch.tensor(0.0)
    parts = []
    for group, own in norms.items():
        part = torch.linalg.vector_norm(torch.stack(own), norm_type).reshape(1)
        parts.append(part if group is None else prims.all_gather(part, group))
    total: torch.Tensor = torch.linalg.vector_norm(torch.cat(parts), norm_type)
    torch.nn.utils.clip_grads_with_norm_(module.parameters(), max_norm, total)
    return total
