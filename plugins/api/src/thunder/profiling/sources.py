"""Finds the user's source lines behind a call of a trace, also where that is inside another call."""

from __future__ import annotations

import collections
import functools
import math
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from thunder_core import BoundSymbol, Region, SourceLocation, Tag, TensorProxy, Trace, names_in, tensors_among
from thunder_core.ir.sizes import example
from thunder_core.plugins import registry
from thunder_prims.annotations import BackwardFunction
from thunder_python_frontend.files import is_library_file
from thunder_torch_ops.higher_order.subprograms import Subprogram

Shares = tuple[tuple[SourceLocation, float], ...]

_GENERATED = "<thunder "
_PRODUCTS_PER_ELEMENT = 16  # a matmul makes about so many in the time that a loop spends on one element


@functools.lru_cache(maxsize=4096)
def is_users_file(filename: str) -> bool:
    """Whether it is the user's or a model's, and not Python's, PyTorch's or Thunder's."""
    packages = (sys.modules.get(name) for name in registry().packages())
    folders = (folder + os.sep for package in packages for folder in getattr(package, "__path__", ()))
    return not is_library_file(filename) and not filename.startswith((_GENERATED, *folders))


@attrs.frozen(eq=False, slots=False)
class Site:
    """A line of a finished trace, with the site that is running that trace, if there is one."""

    trace: Trace
    line: BoundSymbol
    outer: Site | None
    subprograms: dict[Subprogram, None]  # those that the profile has met. A line of backward does not name its own

    @functools.cached_property
    def is_in_backward(self) -> bool:
        """Whether it runs during a backward pass. A trace that takes gradients itself has lines of both passes."""
        is_own = self.trace.annotation(BackwardFunction) is not None
        return is_own or (self.outer is not None and self.outer.is_in_backward)

    def resolve(self, location: SourceLocation | None) -> SourceLocation | None:
        """The user's line for the location of this line, or of a part of it."""
        is_backward = self.is_in_backward or (location is not None and location.is_backward)
        if (outer := self.outer) is not None:
            if location is not None and self.trace.annotation(Region) is not None:
                location = self._in_this_layer.get((location, location.module), location)
            elif location is not None and not is_users_file(location.filename):
                location = _in_subprograms(location, list(self.subprograms))
            location = outer.resolve(location or outer.line.location)
        return attrs.evolve(location, is_backward=True) if location and is_backward else location

    @functools.cached_property
    def _in_this_layer(self) -> dict[Any, SourceLocation | None]:
        """Equal regions share a fusion, so the trace that one falls back on has the first region's locations."""
        first = self.trace.annotation(Region)
        assert first is not None and self.outer is not None
        fusion = self.outer.line.sym.fusion
        pairs = zip(first.primitives, fusion.region.primitives if fusion else ())
        return {
            (theirs.location, theirs.location.module): attrs.evolve(ours.location, is_backward=False)
            for theirs, ours in pairs
            if theirs.location and ours.location
        }

    @functools.cached_property
    def read_by_backward(self) -> set[str]:
        """The names of the values that the line reads for the sake of a gradient."""
        parts = self.line.subsymbols if self.line.sym.is_fusion else (self.line,)
        return names_in([part.flat_proxy_args for part in parts if part.location and part.location.is_backward])

    def shares(self, lines: Sequence[BoundSymbol]) -> Shares:
        """Divide the time of lines that run as one among their source lines, by the work that each stands for."""
        weights: dict[tuple[SourceLocation, str, bool], float] = collections.defaultdict(float)
        for line in lines:
            if (where := self.resolve(line.location or self.line.location)) is not None:
                weights[where, where.module, where.is_backward] += _work(line)
        total = sum(weights.values())
        return tuple((where, weight / total) for (where, *_), weight in sorted(weights.items(), key=lambda w: -w[1]))

    def maker_of(self, result: TensorProxy) -> SourceLocation | None:
        """The source line of one of its results."""
        return self.resolve(self._makers.get(result.name, self.line).location or self.line.location)

    def operator_of(self, primitive: BoundSymbol) -> str:
        """The name of the operator that one of its primitives is a part of."""
        results = primitive.flat_proxy_outs
        return (self._makers.get(results[0].name, primitive) if results else primitive).sym.name

    @functools.cached_property
    def _makers(self) -> dict[str, BoundSymbol]:
        parts = self.line.subsymbols
        return {out.name: part for part in parts for line in (part, *part.leaves()) for out in line.flat_proxy_outs}


def _in_subprograms(location: SourceLocation, subprograms: Sequence[Subprogram]) -> SourceLocation | None:
    """Go from a line of a subprogram's printed function to the line that it was traced from."""
    found = [each for each in subprograms if each.function.__code__.co_filename == location.filename]
    if not found and location.filename.startswith(_GENERATED):  # the process that saved it numbered its files otherwise
        found = [each for each in subprograms if each.function.__qualname__ == location.function]
    return found[0].source_of(location.lineno) if len(found) == 1 else None


def working(lines: Iterable[BoundSymbol]) -> list[BoundSymbol]:
    """The lines that compute something, or else all of them."""
    lines = list(lines)
    return [line for line in lines if Tag.SHAPE not in line.tags and not line.is_view] or lines


def _work(line: BoundSymbol) -> float:
    def elements(tensor: TensorProxy) -> int:
        return math.prod(int(example(size)) for size in tensor.shape)

    results = tensors_among(line.flat_proxy_outs)
    operands = tensors_among(line.flat_proxy_args)
    if Tag.MATMUL in line.tags and results and operands and operands[0].shape:
        products = elements(results[0]) * int(example(operands[0].shape[-1]))
        return 1 + products / _PRODUCTS_PER_ELEMENT + sum(map(elements, operands))
    return 1 + max(map(elements, (*results, *operands) if Tag.REDUCTION in line.tags else results), default=0)
