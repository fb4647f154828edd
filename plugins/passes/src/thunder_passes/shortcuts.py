"""Makes a view at the end of a long chain of views in one step.

Each write walks up the chain and each later read walks down, so a loop that extends it would take quadratic time.
"""

from __future__ import annotations

from thunder_core import BoundSymbol, TensorProxy
from thunder_prims import prims

_LONGEST_CHAIN = 16  # up to here the steps themselves are kept, which executors can fuse


class Shortcuts:
    """Follows the chains of views that start at a root."""

    def __init__(self) -> None:
        # For each view, where its chain starts and how long it is. All the steps of a chain have the same marks.
        self.chains: dict[str, tuple[TensorProxy, int, frozenset[object]]] = {}

    def start_at(self, tensor: TensorProxy) -> None:
        if not tensor.dtype.is_complex:  # `as_strided_scatter` is not used for those
            self.chains[tensor.name] = tensor, 0, frozenset()

    def shortcut(self, step: BoundSymbol) -> BoundSymbol | None:
        """Note a step that repeats no element. If its chain is long, give a line that stands for all of it."""
        base = step.args[0]
        view = step.output
        if base.name not in self.chains:
            return None
        if step.sym is prims.detach:
            self.start_at(view)
            return None
        start, length, marks = self.chains[base.name]
        if marks != step.marks:
            start = base
            length = 0
        self.chains[view.name] = start, length + 1, step.marks
        if length < _LONGEST_CHAIN:
            return None
        place = view.shape, view.strides, view.offset - start.offset
        return step.replace(sym=prims.as_strided, args=(start, *place), kwargs={})
