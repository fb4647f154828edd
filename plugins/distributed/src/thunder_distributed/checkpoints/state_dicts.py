"""State dicts of a module whose parameters may be sharded. Their keys are those of the module in one process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from thunder_core.ir.layout import contiguous_strides
from thunder_distributed.sharding import Sharding, shardings_in

__all__ = ["full_state_dict", "load_full_state_dict", "load_sharded_state_dict", "sharded_state_dict"]


def _entries(module: torch.nn.Module) -> list[tuple[str, Any, Sharding | None]]:
    shardings = shardings_in(module)
    return [
        (key, value.detach(), shardings.get(value)) if isinstance(value, torch.Tensor) else (key, value, None)
        for key, value in module.state_dict(keep_vars=True).items()
    ]


def full_state_dict(module: torch.nn.Module) -> dict[str, Any]:
    """The state dict with whole tensors, copied to the CPU one at a time.

    Every rank must call it, and gets them all.
    """
    state = {}
    for key, value, sharding in _entries(module):
        value = value if sharding is None else sharding.gather(value)
        state[key] = value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
    return state


def load_full_state_dict(module: torch.nn.Module, state: Mapping[str, Any], strict: bool = True) -> Any:
    """Load this rank's part of whole tensors. It returns what `load_state_dict` does."""
    local = dict(state)
    for key, _, sharding in _entries(module):
        if sharding is not None and key in state:
            _require_shape(key, state[key], sharding)
            local[key] = state[key].narrow(sharding.dim, sharding.start, sharding.length)
    return module.load_state_dict(local, strict)


def sharded_state_dict(module: torch.nn.Module) -> dict[str, Any]:
    """The state dict for `torch.distributed.checkpoint`: a sharded parameter is a `DTensor` over this rank's memory."""
    return {key: distributed(value, sharding) for key, value, sharding in _entries(module)}


def load_sharded_state_dict(module: torch.nn.Module, state: Mapping[str, Any], strict: bool = True) -> Any:
    """The inverse of `sharded_state_dict`, at the same world size. `torch.distributed.checkpoint` changes that."""
    return module.load_state_dict({key: local_part(value) for key, value in state.items()}, strict)


def _require_shape(key: str, value: torch.Tensor, sharding: Sharding) -> None:
    if tuple(value.shape) != sharding.shape:
        raise RuntimeError(f"size mismatch for {key}: got {tuple(value.shape)}, and the whole is {sharding.shape}")


def distributed(local: Any, sharding: Sharding | None) -> Any:
    """This rank's shard as a `DTensor`. What has no sharding stays as it is."""
    if sharding is None:
        return local
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard  # it takes seconds to import

    mesh = DeviceMesh.from_group(sharding.group, local.device.type)
    shape = torch.Size(sharding.shape)
    strides = tuple(map(int, contiguous_strides(sharding.shape)))
    return DTensor.from_local(local, mesh, [Shard(sharding.dim)], shape=shape, stride=strides)


def local_part(value: Any) -> Any:
    """This rank's shard of a `DTensor`. Any other value stays as it is."""
    return value.to_local() if hasattr(value, "to_local") else value
