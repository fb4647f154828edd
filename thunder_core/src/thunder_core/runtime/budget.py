"""Decides whether compiling a function once more can pay."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from thunder_core.ir.symbol import Tag
from thunder_core.pipeline.frontends import Program
from thunder_core.pytree import tree_leaves

FREE_COMPILATIONS = 6
FREE_SECONDS = 2.0
_REPEATS = 3


@attrs.define
class Budget:
    """Decides whether a miss is compiled or runs as Python.

    Once most calls have missed, misses run as Python until that has taken as long as the last compilation did. So the
    function costs at most twice what eager does, and one whose calls recur is still compiled for them in time.
    """

    debt: float = 0.0  # in seconds
    _signature: Any = None
    _repeats: int = 0
    _compiled_for: set[Any] = attrs.Factory(set)

    def charge(self, program: Program, seconds: float) -> None:
        """Note a compilation. One with collectives is free, since ranks must decide alike and their clocks differ."""
        lines = () if program.computation is None else program.computation.body
        self.debt = 0 if any(Tag.COLLECTIVE in line.tags for line in lines) else seconds

    def allows(self, compilations: int, seconds: float, hit_rate: float, args: Any, kwargs: Any) -> bool:
        if compilations < FREE_COMPILATIONS or seconds < FREE_SECONDS or hit_rate >= 0.5 or self.debt <= 0:
            return True
        signature = tuple(
            leaf.shape
            for leaf in tree_leaves((args, kwargs))
            if issubclass(type(leaf), torch.Tensor) and not leaf.is_nested
        )
        self._repeats = self._repeats + 1 if signature == self._signature else 1
        self._signature = signature
        if self._repeats < _REPEATS or signature in self._compiled_for:
            return False
        self._compiled_for.add(signature)  # the calls may have settled down, after a varied start
        return True
