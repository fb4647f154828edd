"""Finds the operators that make the host wait for the device, which a capture cannot do.

PyTorch's own detector, the sync debug mode, is the whole process's. This one sees only the calling thread.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thunder_core.pytree import tree_leaves
from thunder_cudagraphs import private

_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def run_noting_waits(function: Callable[[], Any]) -> tuple[Any, list[str]]:
    """The function's result, and the names of its operators that wait."""
    waiting: list[str] = []

    def notice(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _waits(operator, args, kwargs):
            waiting.append(str(operator))

    with private.OperatorWatcher(notice):
        return function(), waiting


def _waits(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    name = operator.overloadpacket.__name__
    if name in _INDEXING:  # a mask is counted on the host, and an index from the host is copied
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype in (torch.bool, torch.uint8) or index.device != args[0].device for index in indices)
    if name == "_to_copy":
        return (kwargs.get("device") or args[0].device).type != args[0].device.type
    if name == "copy_":
        return len({tensor.device.type for tensor in tree_leaves(args) if isinstance(tensor, Tensor)}) > 1
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return not _READS_DATA.isdisjoint(operator.tags)
