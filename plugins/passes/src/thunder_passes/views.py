"""Rebuilds lines on other tensors, keeping track of which results share memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from thunder_core import BoundSymbol, Storage, TensorProxy, proxies_in, tensors_among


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
    for leaf in line.leaves() if swaps else ():
        for view in tensors_among(leaf.flat_proxy_outs):
            base = base_of(view, leaf)
            if base is not None and base.name in swaps:
                new_base = swaps[base.name]
                swaps[view.name] = views[view.name] = TensorProxy(
                    view.name,
                    like=view,
                    strides=view.strides,
                    requires_grad=view.requires_grad,
                    storage=new_base.storage,
                    offset=view.offset - base.offset + new_base.offset,
                )
                if keep_names:
                    views[view.name].name = view.name
    return line.swap(swaps), views


def storages_in(tree: Any) -> set[Storage]:
    return {tensor.storage for tensor in tensors_among(proxies_in(tree))}
