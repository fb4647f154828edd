"""A trace: a straight-line Python function made of bound symbols."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import attrs

from thunder_core.errors import InvalidTrace
from thunder_core.ir import statements
from thunder_core.ir.builder import Builder
from thunder_core.ir.context import active_builder
from thunder_core.ir.names import Names
from thunder_core.ir.printing import Printer
from thunder_core.ir.proxies import Proxy
from thunder_core.ir.sizes import Assumptions
from thunder_core.ir.symbol import BoundSymbol, names_in, proxies_in, swap_proxies, tensors_among
from thunder_core.pytree import tree_leaves

__all__ = ["redirect", "with_deletions", "with_own_proxies"]

_UNCHANGED: Any = object()

Annotation = TypeVar("Annotation")


@attrs.frozen
class Frame:
    """The lines that run around a trace's body. They print with it, and transforms leave them alone.

    `setup` runs first, and `cleanup` runs last, also after an exception. `tail` takes the items of the body's output as
    its arguments, and gives the function's result.
    """

    setup: tuple[BoundSymbol, ...] = ()
    tail: Trace | None = None
    cleanup: tuple[BoundSymbol, ...] = ()

    def inside(self, setup: Iterable[BoundSymbol], cleanup: Iterable[BoundSymbol]) -> Frame:
        """This frame, with more lines around it."""
        return Frame((*setup, *self.setup), self.tail, (*self.cleanup, *cleanup))


def _name_of(name_or_function: Any) -> str:
    return str(getattr(name_or_function, "__name__", name_or_function or "computation"))


@attrs.define(eq=False, repr=False)
class Trace:
    """One stage of a function, as a list of lines. A transform leaves it as it is, and makes a new one by `with_body`.

    A trace is *pure* once it is functionalized: its lines depend on each other only through values and declared
    effects. One whose writes have no pure form `is_imperative`. It runs line by line under PyTorch's own autograd,
    so its lines may be neither merged nor moved, and the optimizing stages skip it.
    """

    name: str = attrs.field(default="computation", converter=_name_of)
    args: tuple[Any, ...] = ()
    bound_symbols: list[BoundSymbol] = attrs.Factory(list)
    provenance: str = ""  # what made this stage, for people to read
    names: Names = attrs.Factory(Names)
    assumptions: Assumptions = attrs.Factory(Assumptions)
    frame: Frame = Frame()
    is_imperative: bool = False
    grad_enabled: bool = True  # for the lines that are recorded for it, unless they are `like` another
    parameters: frozenset[str] = frozenset()  # the arguments that were leaves of autograd, or parameters
    annotations: tuple[Any, ...] = ()  # what plugins tell each other about the trace

    @property
    def output(self) -> Any:
        """What the body returns."""
        if self.bound_symbols and self.bound_symbols[-1].sym is statements.python_return:
            return self.bound_symbols[-1].args[0]
        return None

    @property
    def results(self) -> Any:
        """The part of the output that the caller gets to see. With a tail, that is only the first item."""
        return self.output if self.frame.tail is None else self.output[0]

    @property
    def body(self) -> list[BoundSymbol]:
        """The lines between the unpacking of the arguments and the `return`."""
        ends = (statements.unpack, statements.python_return)
        return [line for line in self.bound_symbols if line.sym not in ends]

    def annotation(self, kind: type[Annotation]) -> Annotation | None:
        """The annotation of this class, if the trace has one."""
        return next((item for item in self.annotations if isinstance(item, kind)), None)

    def with_body(self, body: Iterable[BoundSymbol], output: Any = _UNCHANGED, **changes: Any) -> Trace:
        """A new stage of this trace, with other lines, and perhaps another output or other fields."""
        output = self.output if output is _UNCHANGED else output
        lines = [BoundSymbol(statements.unpack, (), {}, arg) for arg in changes.get("args", self.args)]
        lines += body
        lines.append(BoundSymbol(statements.python_return, (output,), {}, None))
        return attrs.evolve(self, bound_symbols=lines, **changes)

    def recording(self, like: BoundSymbol | None = None) -> contextlib.AbstractContextManager[list[BoundSymbol]]:
        """Collect new lines in a list, and not in this trace. They take the source line and marks of `like`.

        Inside another recording for the same trace, they also inherit its state.
        """
        builder = active_builder.get()
        if builder is None or builder.trace is not self:
            builder = Builder(self, grad_enabled=self.grad_enabled)
        return builder.recording(like)

    def rewrite(self, line: BoundSymbol, function: Callable[..., Any]) -> list[BoundSymbol]:
        """The lines that `function` records for the arguments of `line`, made to define that line's results."""
        with self.recording(like=line) as lines:
            result = function(*line.args, **line.kwargs)
        return redirect(lines, result, line)

    def set_provenance(self, provenance: Any) -> None:
        self.provenance = str(provenance)

    def python(self) -> str:
        """The source, with comments."""
        return Printer(self, comments=True).source()

    def python_callable(self) -> Callable[..., Any]:
        """The function that the source defines."""
        return Printer(self, comments=False).function()

    def unset_reads(self) -> Iterator[str]:
        """Describe each read of a variable that no earlier line defines, or that has been deleted."""
        live = names_in(self.args)
        for line in self.bound_symbols:
            for proxy in line.flat_proxy_args:
                if proxy.name not in live:
                    yield f"`{line!r}` reads {proxy.name}, which is not set"
            if line.sym is statements.python_del:
                live -= names_in(line.args)
            live.update(proxy.name for proxy in line.flat_proxy_outs)

    def lint(self) -> None:
        """Raise if a line reads a variable that is not set."""
        for problem in self.unset_reads():
            raise InvalidTrace(f"In the trace made by {self.provenance or 'its author'}, {problem}")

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


def with_own_proxies(trace: Trace) -> Trace:
    """A copy of a trace that shares no tensor proxy with it, for a transform that changes proxies in place."""
    copies = {arg.name: arg.replace() for arg in tensors_among(proxies_in(trace.args))}
    for line in trace.body:
        parts = (line, *line.leaves())
        copies.update((out.name, out.replace()) for part in parts for out in tensors_among(part.flat_proxy_outs))
    body = (line.swap(copies, inside=True) for line in trace.body)
    return trace.with_body(body, swap_proxies(trace.output, copies), args=swap_proxies(trace.args, copies))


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


def with_deletions(trace: Trace, lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Lines for a trace's body, with a `del` of each tensor after its last use, so that its memory can be reused."""
    # The caller still holds the arguments, unless it passed them in a list for the trace to empty.
    kept = names_in(trace.output) | {arg.name for arg in trace.args if isinstance(arg, Proxy)}
    result: list[BoundSymbol] = []
    for line in reversed(lines):
        dead = [t for t in tensors_among((*line.flat_proxy_args, *line.flat_proxy_outs)) if t.name not in kept]
        kept.update(tensor.name for tensor in dead)
        if dead and result:  # after the last line, the function returns anyway
            result.append(BoundSymbol(statements.python_del, tuple(dead), {}, None, (), line.location))
        result.append(line)
    return result[::-1]
