"""Finds the lines of a forward pass that belong to one autograd node."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from thunder_core import BoundSymbol
from thunder_torch_ops.autograd_symbols import register_hook


class Primal:
    """An index of a forward pass's lines. There may be as many nodes as lines, so a look-up must not scan them all."""

    def __init__(self, lines: Sequence[BoundSymbol]) -> None:
        self.lines = lines
        self.makers: dict[str, int] = {}
        self.hooks: dict[str, list[int]] = collections.defaultdict(list)
        for position, line in enumerate(lines):
            self.makers.update((out.name, position) for part in (line, *line.leaves()) for out in part.flat_proxy_outs)
            if line.sym is register_hook:
                self.hooks[line.args[0].name].append(position)

    def between(self, inputs: set[str], outputs: Iterable[str], hooked: Iterable[str]) -> list[BoundSymbol]:
        """The lines that lead to `outputs` and to the hooks on `hooked`, without those that only lead to `inputs`."""
        found: set[int] = set()
        pending = [self.makers[name] for name in outputs if name in self.makers]
        pending += (position for name in hooked for position in self.hooks.get(name, ()))
        while pending:
            if (position := pending.pop()) not in found:
                found.add(position)
                names = (arg.name for arg in self.lines[position].flat_proxy_args)
                pending += (self.makers[name] for name in names if name in self.makers and name not in inputs)
        return [self.lines[position] for position in sorted(found)]
