"""How a parameter is divided among ranks."""

from __future__ import annotations

from typing import Any

import attrs
import torch
from torch.distributed import ProcessGroup

from thunder_distributed.collectives import prims

_RECORD = "_thunder_shardings"


@attrs.frozen
class Sharding:
    """The division of axis `dim` of `shape` among ranks, as by `torch.chunk`: the last ranks get less, or nothing.

    Padding exists only in the buffers of collectives, so an optimizer never sees it.
    """

    shape: tuple[int, ...]
    dim: int
    group: ProcessGroup

    @property
    def chunk(self) -> int:
        """The length of a full part."""
        return -(-self.shape[self.dim] // self.group.size())

    @property
    def start(self) -> int:
        """Where this rank's part starts."""
        return min(self.group.rank() * self.chunk, self.shape[self.dim])

    @property
    def length(self) -> int:
        """The length of this rank's part."""
        return min(self.chunk, self.shape[self.dim] - self.start)

    def local(self, full: torch.Tensor) -> torch.Tensor:
        """This rank's part, in memory of its own."""
        return full.narrow(self.dim, self.start, self.length).clone(memory_format=torch.contiguous_format)

    def gather(self, local: torch.Tensor) -> torch.Tensor:
        """The whole tensor, from every rank's part."""
        return gather_uneven(local, self.dim, self.shape[self.dim], self.chunk, self.group)

    def __deepcopy__(self, memo: Any) -> Sharding:
        return self  # a process group cannot be copied


def gather_uneven(part: torch.Tensor, dim: int, size: int, chunk: int, group: ProcessGroup) -> torch.Tensor:
    """The ranks' parts joined along `dim`, where each has `chunk` elements there until `size` is reached."""
    if part.shape[dim] != chunk:
        part = torch.nn.functional.pad(part, (0, 0) * (part.ndim - 1 - dim % part.ndim) + (0, chunk - part.shape[dim]))
    joined: torch.Tensor = prims.all_gather(part, group, dim=dim)
    return joined if joined.shape[dim] == size else joined.narrow(dim, 0, size).contiguous()


def record_sharding(owner: torch.nn.Module, name: str, sharding: Sharding) -> None:
    """Note a parameter's sharding on its module. A copy of the parameter itself would lose any attribute."""
    vars(owner).setdefault(_RECORD, {})[name] = sharding


def shardings_in(module: torch.nn.Module) -> dict[torch.Tensor, Sharding]:
    """The sharding of each divided parameter in a module and its submodules."""
    records = ((owner, vars(owner).get(_RECORD, {})) for owner in module.modules())
    return {owner.get_parameter(name): sharding for owner, record in records for name, sharding in record.items()}
