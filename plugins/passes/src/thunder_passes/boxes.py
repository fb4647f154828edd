"""Which elements of a tensor a view may touch, to tell that a write leaves earlier reads alone."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from thunder_core import BoundSymbol, TensorProxy
from thunder_core.ir.sizes import known_equal, known_same_shape
from thunder_prims import prims

Box = tuple[tuple[float, float], ...]
"""A half-open range for each axis of the root."""

_MAX_BOXES = 64
_EVERYTHING = (0.0, float("inf"))


def box_of(root: TensorProxy, steps: Sequence[BoundSymbol]) -> Box:
    """A box around the view that these primitives make of `root`, one from the other."""
    box = [_EVERYTHING] * root.ndim
    axes: list[int | None] = list(range(root.ndim))  # of the root, while a position along them can be told
    for step in steps:
        base = step.args[0]
        view = step.output
        if step.sym is prims.slice:
            for position, (start, end, stride) in enumerate(zip(*step.args[1:])):
                axis = axes[position]
                if axis is not None and isinstance(start, int) and isinstance(end, int):
                    box[axis] = box[axis][0] + start, box[axis][0] + end
                if not isinstance(start, int) or not isinstance(end, int) or not known_equal(stride, 1):
                    axes[position] = None
        elif step.sym is prims.transpose:
            axes = [axes[axis] for axis in step.args[1]]
        elif step.sym in (prims.reshape, prims.squeeze, prims.detach, prims.broadcast_in_dim):
            long = [(size, axis) for size, axis in zip(base.shape, axes) if not known_equal(size, 1)]
            if not known_same_shape([size for size, _ in long], [n for n in view.shape if not known_equal(n, 1)]):
                axes = [None] * view.ndim
                continue
            remaining = iter(long)
            axes = [None if known_equal(size, 1) else next(remaining)[1] for size in view.shape]
        else:  # such a view may reach outside its base
            return (_EVERYTHING,) * root.ndim
    return tuple(box)


@attrs.define
class BoxUnion:
    """A union of boxes. Past a limit it grows to one around them all, so that `meets` takes constant time."""

    boxes: set[Box] = attrs.Factory(set)

    def add(self, box: Box) -> None:
        """Add a box."""
        self.boxes.add(box)
        if len(self.boxes) > _MAX_BOXES:
            ranges = zip(*self.boxes)
            self.boxes = {tuple((min(low for low, _ in axis), max(high for _, high in axis)) for axis in ranges)}

    def meets(self, box: Box) -> bool:
        """Whether a box may share an element with the union."""
        return any(all(a[0] < b[1] and b[0] < a[1] for a, b in zip(box, other)) for other in self.boxes)
