"""Records new lines for a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import attrs

from thunder_core.errors import SourceLocation
from thunder_core.ir import statements
from thunder_core.ir.context import active_builder
from thunder_core.ir.sizes import Condition, Int, Size
from thunder_core.ir.symbol import BoundSymbol, Tag, names_in

if TYPE_CHECKING:
    from thunder_core.ir.trace import Trace


@attrs.define(eq=False)
class Builder:
    """Collects the lines that symbols record, and holds the state that each new line inherits.

    It takes names and assumptions from `trace`, and adds no line to it.
    """

    trace: Trace
    lines: list[BoundSymbol] = attrs.Factory(list)
    language: str | None = None  # whose methods a proxy has. `None` is for the default language
    grad_enabled: bool = True
    marks: frozenset[Any] = frozenset()
    location: SourceLocation | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[Builder]:
        """Have symbols record into this builder."""
        token = active_builder.set(self)
        try:
            yield self
        finally:
            active_builder.reset(token)

    @contextlib.contextmanager
    def recording(self, like: BoundSymbol | None = None) -> Iterator[list[BoundSymbol]]:
        """Collect lines in a list of their own. They take the source line and the marks of `like`."""
        outer = self.lines, self.location, self.grad_enabled, self.marks
        self.lines = []
        if like is not None:
            self.location = like.location
            self.grad_enabled = Tag.NO_GRAD not in like.marks
            self.marks = like.marks - {Tag.NO_GRAD}
        token = active_builder.set(self)
        try:
            yield self.lines
        finally:
            active_builder.reset(token)
            self.lines, self.location, self.grad_enabled, self.marks = outer

    def record(self, line: BoundSymbol) -> None:
        self.lines.append(line)

    def extend(self, lines: Iterable[BoundSymbol]) -> None:
        self.lines.extend(lines)

    def check(self, value: Any, expected: Any) -> None:
        """Record that the rest of the trace holds only if `value` equals `expected`."""
        statements.check(value, expected)

    def compute_number(self, name: str, *operands: Any) -> Any:
        return statements.compute_number(name, *operands)

    def assume(self, condition: Condition, zero: Int | None = None) -> None:
        """Rely on a fact about symbolic sizes. For an equality, `zero` is the difference of its two sides."""
        known = self.trace.assumptions
        if condition.text in known.conditions or condition.text in known.on_data:
            return
        if names_in(condition) <= names_in(self.trace.args):
            known.conditions[condition.text] = condition
            known.locations[condition.text] = self.location
            if isinstance(zero, Size):
                known.solve(zero)
        else:  # it depends on data, so it cannot be checked before the computation starts
            known.on_data[condition.text] = condition
            self.check(condition, True)


@contextlib.contextmanager
def tracectx(trace: Trace | None) -> Iterator[None]:
    """Append the calls of symbols to `trace`, which is being written by hand. With `None`, run them on real tensors."""
    builder = None if trace is None else Builder(trace, trace.bound_symbols, grad_enabled=trace.grad_enabled)
    token = active_builder.set(builder)
    try:
        yield
    finally:
        active_builder.reset(token)
