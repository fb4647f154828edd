"""Handles writes through `.data`, which change no version counter, so that backward silently reads the new values."""

from __future__ import annotations

import collections
from typing import Any

import torch

from thunder_core import BoundSymbol, Storage, Symbol, Tag, Trace, names_in, prune, tensors_among, transform
from thunder_passes.views import rebase, storages_in
from thunder_prims.prims.views import view_of
from thunder_prims.tags import AutogradTag


def changes_what_autograd_saved(trace: Trace) -> bool:
    """Whether a write through `.data` meets a tensor that an earlier line may have saved for a backward to come."""
    body = trace.body
    if not any(AutogradTag.UNCOUNTED in line.marks for line in body):
        return False
    aliases: set[str] = set()
    savers: dict[Storage, set[BoundSymbol]] = collections.defaultdict(set)
    released: set[BoundSymbol] = set()
    for position, line in enumerate(body):
        if AutogradTag.UNCOUNTED in line.marks or (
            line.is_view and not aliases.isdisjoint(names_in(line.flat_proxy_args))
        ):
            aliases |= names_in(line.flat_proxy_outs)
        elif any(tensor.name in aliases and savers[tensor.storage] - released for tensor in line.written):
            return True
        elif AutogradTag.FREES_GRAPH in line.marks:
            released.update(prune(body[:position], line.args[0], keep=lambda line: False))
        elif _may_save(line):
            for storage in storages_in([line.flat_proxy_args, line.flat_proxy_outs]):
                savers[storage].add(line)
    return False


def _may_save(line: BoundSymbol) -> bool:
    if Tag.NO_GRAD in line.marks or all(Tag.SHAPE in leaf.tags or Tag.LEAF in leaf.tags for leaf in line.leaves()):
        return False
    return any(out.requires_grad for leaf in line.leaves() for out in tensors_among(leaf.flat_proxy_outs))


def _data(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.data


data = Symbol(
    "data", lambda a: view_of(a, a.shape, a.strides), "passes.data", is_prim=True, tags={Tag.VIEW}, python_impl=_data
)


@transform(stage="passes", after=["dce"])
def keep_versions(trace: Trace) -> Trace:
    """Have the lines use `.data` of an argument that the program writes to only in that way."""
    hidden = storages_in([line.written for line in trace.body if AutogradTag.UNCOUNTED in line.marks])
    if not hidden:
        return trace
    with trace.recording() as lines:
        aliases: dict[str, Any] = {arg.name: data(arg) for arg in tensors_among(trace.args) if arg.storage in hidden}
    for line in trace.body:
        computes = bool(line.written or tensors_among(line.flat_proxy_outs))  # the others may ask about autograd
        if computes and line.tags.isdisjoint({Tag.RESTORES_ALIASING, Tag.LEAF}):
            line, views = rebase(line, aliases, keep_names=True)
            aliases.update(views)
        lines.append(line)
    return trace.with_body(lines)
