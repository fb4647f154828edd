"""The sizes that data decides, such as that of `x[mask]`, and which lines do nothing when one of them is 0."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from thunder_core import BoundSymbol, IntegerProxy, Size, Tag, TensorProxy, current_builder, tensors_among
from thunder_core.ir.sizes import Condition, Int, known_equal, substitute, variables_in
from thunder_core.pytree import tree_leaves
from thunder_prims import prims

_SCATTERS = ("setitem", "index_add_", "index_put_", "index_copy_", "index_fill_", "scatter_", "scatter_add_")


class DataSizes:
    """Makes the variables for such sizes.

    Sizes of 0 and 1 broadcast and lay out differently, so as a rule they are constants, with entries of their own. A
    program that has many, as one that routes rows to experts does, would need an entry for each combination. With
    `are_wide`, a variable stands for any size, and only an operator that does treat those two apart leaves a check.
    """

    def __init__(self) -> None:
        self.are_wide = False
        self.count = 0
        self.wide: dict[str, Size] = {}
        self._of_masks: dict[str, Size] = {}

    def is_variable(self, value: int) -> bool:
        """Whether a size that has this value now is to be symbolic."""
        return self.are_wide or value > 1

    def variable(self, proxy: TensorProxy, axis: int, value: int, mask: TensorProxy | None) -> Size:
        """The size along an axis of a result. If it counts a mask's elements, it is shared. The caller checks it."""
        known = None if mask is None else self._of_masks.get(mask.name)
        if known is not None and known.example == value:
            return known
        variable: IntegerProxy = prims.size_of(proxy, axis, value)
        if not self.are_wide:
            current_builder().assume(Condition(f"{variable.name} >= 2", [variable]))
        variable.minimum = 0 if self.are_wide else 2
        size = variable.as_size()
        if self.are_wide:
            self.wide[variable.name] = size
        if mask is not None:
            self._of_masks[mask.name] = size
        return size

    def count_of(self, mask: TensorProxy) -> Size | None:
        """The variable for the number of a mask's true elements, if there is one."""
        return self._of_masks.get(mask.name)

    def forget(self, mask: TensorProxy) -> None:
        """Count a mask afresh, since it may have been written to."""
        self._of_masks.pop(mask.name, None)

    def fix_ambiguous_layouts(self, lines: Iterable[BoundSymbol], results: Any) -> None:
        """Assume the present value of a size of 0 or 1 whose axis may not be row-major: its example cannot tell."""
        if all(size.example > 1 for size in self.wide.values()):
            return
        views = (line for line in lines if line.is_view)
        turned = [leaf.output for line in views for leaf in line.leaves() if leaf.sym is prims.transpose]
        for tensor in tensors_among([*turned, *tree_leaves(results)]):
            for variable in variables_in(tensor.shape) if tensor.ndim > 1 else ():
                if variable.name in self.wide and variable.value < 2:
                    operator.index(variable)


def is_void(line: BoundSymbol, zero: Size | None, mask: TensorProxy | None) -> bool:
    """Whether a line has no effect on a call in which the variable `zero` is 0, and `mask` is all false."""
    values: dict[str, Int] = {} if zero is None else {zero.text: 0}

    def is_empty(tensor: TensorProxy) -> bool:
        return any(known_equal(substitute(size, values), 0) for size in tensor.shape)

    if line.tags & {Tag.EFFECT, Tag.COLLECTIVE}:
        return False
    if all(map(is_empty, line.written)):
        return True
    indexes = _indexes_of(line)
    return any(index is mask or (not index.is_floating_point() and is_empty(index)) for index in indexes)


def _indexes_of(line: BoundSymbol) -> Sequence[TensorProxy]:
    if line.sym.name.rstrip("_") not in (name.rstrip("_") for name in _SCATTERS):
        return []
    position = 1 if line.sym.name.startswith(("setitem", "index_put")) else 2
    return tensors_among(tree_leaves([line.args[position : position + 1], line.kwargs.get("index")]))


def only_mask(arguments: Any) -> TensorProxy | None:
    """The boolean tensor among a call's arguments, if there is just one."""
    masks = [tensor for tensor in tensors_among(tree_leaves(arguments)) if tensor.dtype is torch.bool]
    return masks[0] if len(masks) == 1 else None
