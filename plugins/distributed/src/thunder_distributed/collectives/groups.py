"""Process groups: finding the one that is meant, and checking that its ranks agree."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup


def resolve_group(group: ProcessGroup | None) -> ProcessGroup:
    """`group`, or for `None` the default one."""
    if group is None:
        if not dist.is_initialized():
            raise RuntimeError(
                "There is no process group. Start the script with `torchrun --nproc-per-node N script.py`, and call"
                ' torch.distributed.init_process_group("gloo") first, or "nccl" on GPUs'
            )
        group = dist.group.WORLD
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"Rank {dist.get_rank()} is not a member of the process group that it was given")
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"Expected a torch.distributed.ProcessGroup or None, not {group!r}")
    return group


def device_for(group: ProcessGroup) -> torch.device:
    """Where the group's backend expects tensors."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or dist.get_backend(group) == "gloo":
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def require_agreement(description: Any, group: ProcessGroup, what: str) -> None:
    """Raise on every rank unless all have an equal description. Collectives of unequal sizes would abort or hang."""
    digest = torch.tensor(list(hashlib.sha256(repr(description).encode()).digest()), device=device_for(group))
    digests = [torch.empty_like(digest) for _ in range(group.size())]
    dist.all_gather(digests, digest, group)
    ranks = dist.get_process_group_ranks(group)
    others = [rank for rank, theirs in zip(ranks, digests) if not torch.equal(theirs, digests[0])]
    if others:
        raise ValueError(f"{what} must be the same on every rank, but on {others} they are not those of {ranks[0]}")
