"""Moves checks on data ahead of the collectives that they do not depend on.

A call starts again when a check fails, which it cannot do once it has communicated. A sharded model gathers its first
parameters before it looks at its mask.
"""

from __future__ import annotations

from thunder_core import BoundSymbol, Tag, names_in, tensors_among
from thunder_core.ir.sizes import variables_in

_STAYING = frozenset({Tag.COLLECTIVE, Tag.EFFECT, Tag.RANDOM, Tag.WRITE})


def with_early_checks(lines: list[BoundSymbol]) -> list[BoundSymbol]:
    """Give the lines with every check before the first collective, or as they are if one cannot move."""
    first = next((index for index, line in enumerate(lines) if Tag.COLLECTIVE in line.tags), len(lines))
    moved: list[BoundSymbol] = []
    needed: set[str] = set()
    read = set()
    for line in reversed(lines[first:]):
        if any(tensor.storage in read for tensor in line.written):
            return lines
        if Tag.CHECK in line.tags or not needed.isdisjoint(names_in(line.flat_proxy_outs)):
            if not _STAYING.isdisjoint(line.tags):
                return lines
            tensors = tensors_among((*line.flat_proxy_args, *line.flat_proxy_outs))
            sizes = variables_in(size for tensor in tensors for size in (*tensor.shape, *tensor.strides))
            needed |= names_in([line.flat_proxy_args, sizes])
            read |= {tensor.storage for tensor in tensors}
            moved.append(line)
    early = set(moved)
    return [*lines[:first], *reversed(moved), *(line for line in lines[first:] if line not in early)]
