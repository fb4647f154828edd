"""Rebuilds lines on other tensors, keeping track of which results share memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from thunder_core import BoundSymbol, Storage, TensorProxy, current_trace, proxies_in, tensors_among


def base_of(view: TensorProxy, line: BoundSymbol) -> TensorProxy | None:
    """The argument of `line` whose memory `view` shares."""
    return next((arg for arg in tensors_among(line.flat_proxy_args) if arg.storage is view.storage), None)


def rebase(
    line: BoundSymbol, replacements: Mapping[str, Any], keep_names: bool = False
) -> tuple[BoundSymbol, dict[str, Any]]:
    """The line on other arguments of the same strides, and the new proxies of the views that it makes of them.

    With `keep_names` the line takes the original's place. Without, both can be in one trace.
    """
    swaps = {arg.name: replacements[arg.name] for arg in line.flat_proxy_args if arg.name in replacements}
    views: dict[str, Any] = {}
    if not swaps:
        return line.swap(swaps), views
    for leaf in line.leaves():
        for view in tensors_among(leaf.flat_proxy_outs):
            base = base_of(view, leaf)
            if base is not None and base.name in swaps:
                new_base = swaps[base.name]
                name = view.name if keep_names else current_trace().names.claim(view.name)
                offset = view.offset - base.offset + new_base.offset
                swaps[view.name] = views[view.name] = view.replace(name=name, storage=new_base.storage, offset=offset)
    return line.swap(swaps), views


def storages_in(tree: Any) -> set[Storage]:
    """The storage of each tensor in a nested structure."""
    return {tensor.storage for tensor in tensors_among(proxies_in(tree))}
