"""A module and its optimizer in one checkpoint of `torch.distributed.checkpoint`, which loads at any world size."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from thunder_distributed.checkpoints.state_dicts import (
    distributed,
    load_sharded_state_dict,
    local_part,
    sharded_state_dict,
)
from thunder_distributed.sharding import shardings_in

__all__ = ["load_checkpoint", "save_checkpoint"]

Path = str | os.PathLike[str]


def save_checkpoint(
    path: Path, module: torch.nn.Module, optimizer: Optimizer | None = None, extra: Mapping[str, Any] | None = None
) -> None:
    """Save a module and its optimizer to a folder. Every rank calls it, and writes its own shards.

    `extra` holds tensors and plain Python values.
    """
    import torch.distributed.checkpoint as dcp  # it takes seconds to import

    state: dict[str, Any] = {"model": sharded_state_dict(module)}
    notes: dict[str, Any] = {"extra": dict(extra or {})}
    if optimizer is not None:
        state["optimizer"], notes["optimizer"] = _optimizer_state(module, optimizer)
    packed = io.BytesIO()
    torch.save(notes, packed)
    state["notes"] = torch.frombuffer(bytearray(packed.getvalue()), dtype=torch.uint8)
    dcp.save(state, checkpoint_id=path)


def load_checkpoint(path: Path, module: torch.nn.Module, optimizer: Optimizer | None = None) -> dict[str, Any]:
    """Load what `save_checkpoint` wrote, at any world size, and return its `extra`. Every rank calls it."""
    import torch.distributed.checkpoint as dcp

    if not os.path.isfile(os.path.join(path, ".metadata")):
        raise FileNotFoundError(f"{os.fspath(path)} holds no finished checkpoint")
    stored: dict[str, Any] = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    if "notes" not in stored:
        raise ValueError(f"{os.fspath(path)} was not written by save_checkpoint. Load it into a sharded_state_dict")
    packed = torch.empty(stored["notes"].size, dtype=torch.uint8)
    dcp.load({"notes": packed}, checkpoint_id=path)
    notes = torch.load(io.BytesIO(bytes(packed.tolist())), weights_only=True)
    state: dict[str, Any] = {"model": sharded_state_dict(module)}
    if optimizer is not None:
        if "optimizer" not in notes:
            raise ValueError(f"{os.fspath(path)} was saved without an optimizer")
        if _names(module, optimizer) != [group["params"] for group in notes["optimizer"]["groups"]]:
            raise ValueError("The optimizer's groups hold other parameters than those of the one that was saved")
        state["optimizer"] = _empty_optimizer_state(module, notes["optimizer"]["tensors"], stored)
    dcp.load(state, checkpoint_id=path)
    load_sharded_state_dict(module, state["model"])
    if optimizer is not None:
        values = notes["optimizer"]["values"]
        for name, tensors in state["optimizer"].items():
            values[name] |= {key: local_part(tensor) for key, tensor in tensors.items()}
        optimizer.load_state_dict({"state": values, "param_groups": notes["optimizer"]["groups"]})
    extra: dict[str, Any] = notes["extra"]
    return extra


def _names(module: torch.nn.Module, optimizer: Optimizer) -> list[list[str]]:
    names = {parameter: name for name, parameter in module.named_parameters()}
    if any(parameter not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise ValueError("The optimizer has a parameter that is not the module's")
    return [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]


def _optimizer_state(module: torch.nn.Module, optimizer: Optimizer) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state that is shaped like a parameter, and notes of all the rest. Both go by the parameter's name."""
    groups = [group | {"params": names} for group, names in zip(optimizer.param_groups, _names(module, optimizer))]
    shardings = shardings_in(module)
    tensors: dict[str, dict[str, Any]] = {}
    values: dict[str, dict[str, Any]] = {}
    for name, parameter in module.named_parameters():
        for key, value in optimizer.state.get(parameter, {}).items():
            values.setdefault(name, {})
            has_axes = isinstance(value, torch.Tensor) and value.ndim > 0
            if has_axes and value.shape == parameter.shape:
                tensors.setdefault(name, {})[key] = distributed(value, shardings.get(parameter))
            elif has_axes and parameter in shardings:
                raise ValueError(f"The optimizer's {key!r} for {name} has not the shard's shape, so it has no whole")
            else:
                values[name][key] = value.cpu() if isinstance(value, torch.Tensor) else value
    return tensors, {"groups": groups, "values": values, "tensors": {name: list(own) for name, own in tensors.items()}}


def _empty_optimizer_state(module: torch.nn.Module, keys: dict[str, list[str]], stored: dict[str, Any]) -> Any:
    shardings = shardings_in(module)
    state: dict[str, dict[str, Any]] = {name: {} for name in keys}
    for name, own in keys.items():
        parameter = module.get_parameter(name)
        for key in own:
            empty = torch.empty_like(parameter, dtype=stored[f"optimizer.{name}.{key}"].properties.dtype)
            state[name][key] = distributed(empty, shardings.get(parameter))
    return state
