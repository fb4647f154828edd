"""A trace: a straight-line Python function made of bound symbols."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import attrs

from thunder_core.errors import SourceLocation
from thunder_core.ir import statements
from thunder_core.ir.context import tracectx
from thunder_core.ir.names import Names
from thunder_core.ir.printing import Printer
from thunder_core.ir.proxies import Proxy
from thunder_core.ir.sizes import Assumptions, Condition, Int, Size
from thunder_core.ir.symbol import BoundSymbol, Tag, names_in, proxies_in
from thunder_core.pytree import tree_leaves

__all__ = [
    "redirect",
]  # fmt: skip

_UNCHANGED: Any = object()


class Runner(Protocol):
    """Runs a trace that is more than a function of its arguments, such as a forward pass with its backward."""

    def wrap(self, function: Callable[..., Any], finish: Callable[[Trace], list[Trace]]) -> Callable[..., Any]:
        """The callable that takes the place of the trace's own. `finish` takes another trace through the pipeline."""

    def backward_traces(self) -> list[Trace]: ...

    def results_in(self, output: Any) -> Any:
        """The part of the trace's output that the caller gets to see. The runner keeps the rest to itself."""


def _name_of(name_or_function: Any) -> str:
    return str(getattr(name_or_function, "__name__", name_or_function or "computation"))


@attrs.define(eq=False, repr=False)
class Trace:
    """Transforms leave a trace as it is and make a new one, with `with_body` or `from_trace`.

    `is_imperative` marks a trace that must run line by line under PyTorch's own autograd, because its writes
    cannot be functionalized.
    """

    name: str = attrs.field(default="computation", converter=_name_of)
    args: tuple[Any, ...] = ()
    bound_symbols: list[BoundSymbol] = attrs.Factory(list)
    provenance: str = ""
    names: Names = attrs.Factory(Names)
    assumptions: Assumptions = attrs.Factory(Assumptions)
    runner: Runner | None = None
    is_imperative: bool = False
    is_backward: bool = False  # so it never starts again, and forward has checked its indexes
    parameters: frozenset[str] = frozenset()  # the arguments that were leaves of autograd, or parameters
    weights: frozenset[str] = frozenset()  # the arguments that are a `Parameter`
    overlapping: frozenset[str] = frozenset()  # the arguments that shared memory with another while it was traced
    hooked_views: frozenset[str] = frozenset()  # the arguments that were views with a hook or `retain_grad`

    # The state in which new lines are recorded.
    language: str = "torch"
    grad_enabled: bool = True
    marks: frozenset[Any] = attrs.field(default=frozenset(), init=False)
    location: SourceLocation | None = attrs.field(default=None, init=False)
    scope: list[BoundSymbol] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.scope = self.bound_symbols

    @property
    def output(self) -> Any:
        if self.bound_symbols and self.bound_symbols[-1].sym is statements.python_return:
            return self.bound_symbols[-1].args[0]
        return None

    @property
    def body(self) -> list[BoundSymbol]:
        """The lines between the unpacking of the arguments and the `return`."""
        frame = (statements.unpack, statements.python_return)
        return [line for line in self.bound_symbols if line.sym not in frame]

    def with_body(self, body: Iterable[BoundSymbol], output: Any = _UNCHANGED, **changes: Any) -> Trace:
        """A new stage of this trace."""
        args = changes.get("args", self.args)
        lines = [BoundSymbol(statements.unpack, (), {}, arg) for arg in args]
        lines += body
        lines.append(
            BoundSymbol(statements.python_return, (self.output if output is _UNCHANGED else output,), {}, None)
        )
        return attrs.evolve(self, bound_symbols=lines, **changes)

    @contextlib.contextmanager
    def recording(self, like: BoundSymbol | None = None) -> Iterator[list[BoundSymbol]]:
        """Collect new lines without adding them to this trace. They take the source line and marks of `like`."""
        outer = self.scope, self.location, self.grad_enabled, self.marks
        lines: list[BoundSymbol] = []
        self.scope = lines
        if like is not None:
            self.location, self.grad_enabled = like.location, Tag.NO_GRAD not in like.marks
            self.marks = like.marks - {Tag.NO_GRAD}
        try:
            with tracectx(self):
                yield lines
        finally:
            self.scope, self.location, self.grad_enabled, self.marks = outer

    def record(self, line: BoundSymbol) -> None:
        self.scope.append(line)

    def rewrite(self, line: BoundSymbol, function: Callable[..., Any]) -> list[BoundSymbol]:
        """The lines that `function` records for the arguments of `line`, made to define that line's results."""
        with self.recording(like=line) as lines:
            result = function(*line.args, **line.kwargs)
        return redirect(lines, result, line)

    def check(self, value: Any, expected: Any) -> None:
        """Record that the rest of the trace holds only if `value` equals `expected`."""
        statements.check(value, expected)

    def compute_number(self, name: str, *operands: Any) -> Any:
        return statements.compute_number(name, *operands)

    def assume(self, condition: Condition, zero: Int | None = None) -> None:
        """Rely on a fact about symbolic sizes; `zero` is the difference of the two sides of an equality."""
        known = self.assumptions
        if condition.text in known.conditions or condition.text in known.on_data:
            return
        if names_in(condition) <= names_in(self.args):
            known.conditions[condition.text] = condition
            if isinstance(zero, Size):
                known.solve(zero)
        else:  # it depends on data, so it cannot be checked before the computation starts
            known.on_data[condition.text] = condition
            self.check(condition, True)

    def set_provenance(self, provenance: Any) -> None:
        self.provenance = str(provenance)

    def python(self) -> str:
        return Printer(self, comments=True).source()

    def python_callable(self) -> Callable[..., Any]:
        return Printer(self, comments=False).function()

    def lint(self) -> None:
        """Raise if a line reads a variable that no earlier line defines."""
        defined = names_in(self.args)
        for line in self.bound_symbols:
            for proxy in line.flat_proxy_args:
                if proxy.name not in defined:
                    maker = self.provenance or "its author"
                    raise RuntimeError(f"In the trace made by {maker}, `{line!r}` reads {proxy.name}, which is not set")
            defined.update(proxy.name for proxy in line.flat_proxy_outs)

    def __repr__(self) -> str:
        return self.python()

    def __rich__(self) -> Any:
        from rich.syntax import Syntax  # only rich calls this, so it is installed

        return Syntax(self.python(), "python", background_color="default", word_wrap=True)

    def _repr_markdown_(self) -> str:
        fence = "`" * 8  # longer than any run that a comment keeps
        return f"{fence}python\n{self.python()}\n{fence}"


def from_trace(trace: Trace) -> Trace:
    """A trace with the signature and the names of `trace`, and no lines yet."""
    return attrs.evolve(trace, bound_symbols=[])


def redirect(lines: list[BoundSymbol], result: Any, original: BoundSymbol) -> list[BoundSymbol]:
    """Make `lines`, which compute `result`, define the proxies that `original` defines instead."""
    new_outs = tree_leaves(result)
    old_outs = original.flat_outs
    if len(new_outs) != len(old_outs):
        raise RuntimeError(f"A replacement for {original.sym.name} has {len(new_outs)} output(s), not {len(old_outs)}")
    fresh = {proxy.name for line in lines for proxy in line.flat_proxy_outs}
    wanted = {proxy.name for proxy in original.flat_proxy_outs}
    renames: dict[str, Proxy] = {}
    assignments = []
    for new, old in zip(new_outs, old_outs):
        if not isinstance(old, Proxy) or old.name not in wanted:
            continue
        wanted.remove(old.name)
        if isinstance(new, Proxy) and new.name in fresh and new.name not in renames:
            renames[new.name] = old
        elif old.name not in {proxy.name for proxy in proxies_in(new)}:
            assignments.append(BoundSymbol(statements.assign, (new,), {}, old, (), original.location, original.marks))
    return [line.swap(renames) for line in (*lines, *assignments)]


def prune(lines: Iterable[BoundSymbol], output: Any, keep: Callable[[BoundSymbol], bool]) -> list[BoundSymbol]:
    """The lines that `output` needs, and those that `keep` selects, with all that they need in turn."""
    needed = names_in(output)
    kept = []
    for line in reversed(list(lines)):
        if keep(line) or any(proxy.name in needed for proxy in line.flat_proxy_outs):
            needed.update(proxy.name for proxy in line.flat_proxy_args)
            kept.append(line)
    return kept[::-1]
