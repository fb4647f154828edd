"""Symbols are operators. Calling one while tracing binds it to arguments, which makes a line of the trace."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from thunder_core.errors import SourceLocation
from thunder_core.ir.context import active_builder
from thunder_core.ir.proxies import Proxy, TensorProxy
from thunder_core.ir.sizes import Expression
from thunder_core.plugins import registry
from thunder_core.pytree import tree_leaves, tree_map

if TYPE_CHECKING:
    from thunder_core.executors.base import Executor, Fusion
    from thunder_core.ir.printing import Printer

__all__ = [
    "UNDROPPABLE", "UNREPEATABLE", "propagate_requires_grad", "with_requires_grad",
]  # fmt: skip


class Tag(enum.StrEnum):
    """What passes may know about a line, so that they need no lists of operators."""

    POINTWISE = "pointwise"
    REDUCTION = "reduction"
    MATMUL = "matmul"
    CREATION = "creation"
    SHAPE = "shape"  # only moves or relabels elements
    VIEW = "view"  # its result may share its first argument's storage
    OPAQUE = "opaque"  # PyTorch runs it, and nothing is known of what it computes
    NOT_DIFFERENTIABLE = "not differentiable"
    LEAF = "leaf"  # its result requires grad, whether or not an argument does

    WRITE = "write"  # to the arguments that `Symbol.writes` names
    RANDOM = "random"  # draws from a default generator
    MAY_RAISE = "may raise"  # depending on the data
    BARRIER = "barrier"  # no later line may start before it
    CHECK = "check"  # may send the call to another entry
    COLLECTIVE = "collective"
    EFFECT = "effect"  # any other effect: runs exactly once, in order
    JOURNALED = "journaled"  # the call's journal records it, so that it does not happen again if the call does
    REPEATABLE = "repeatable"  # of a write: the call may start again after it

    NO_GRAD = "no grad"  # of a line: it was called with grad mode off
    RESTORES_ALIASING = "restores aliasing"  # of a line: it is never fused, and autograd itself tracks it


UNDROPPABLE = frozenset({Tag.WRITE, Tag.MAY_RAISE, Tag.BARRIER, Tag.CHECK, Tag.COLLECTIVE, Tag.EFFECT, Tag.JOURNALED})
"""The tags of a line that must run even if nothing reads its results."""

UNREPEATABLE = frozenset({Tag.WRITE, Tag.COLLECTIVE, Tag.EFFECT})
"""The tags of a line after which the call cannot start again."""

_ATOMS = frozenset({int, float, bool, str, type(None)})
_INHERITED = UNDROPPABLE | {Tag.RANDOM}


def _frozen(tags: Iterable[Any]) -> frozenset[Any]:
    return frozenset(tags)


@attrs.define(eq=False, repr=False, weakref_slot=True)
class Symbol:
    """An operator. `meta` gives its result from proxies; the symbols that it calls are its decomposition."""

    name: str
    meta: Callable[..., Any]
    id: Any = attrs.field(default=attrs.Factory(lambda self: self.name, takes_self=True))
    is_prim: bool = attrs.field(default=False, kw_only=True)
    is_fusion: bool = attrs.field(default=False, kw_only=True)
    fusion: Fusion | None = attrs.field(default=None, kw_only=True)  # what `python_impl` was compiled from
    tags: frozenset[Any] = attrs.field(default=frozenset(), converter=_frozen, kw_only=True)
    writes: tuple[int, ...] = attrs.field(default=(), kw_only=True)
    constant_outputs: tuple[int, ...] = attrs.field(default=(), kw_only=True)  # results that never require grad
    executor: Executor | None = attrs.field(default=None, kw_only=True)
    module: str | None = attrs.field(default=None, kw_only=True)  # the prefix that it prints with
    language: str | None = attrs.field(default=None, kw_only=True)  # whose methods `meta` uses
    python_impl: Callable[..., Any] | None = attrs.field(default=None, kw_only=True)
    calls_pytorch: bool = attrs.field(default=False, kw_only=True)  # whether `python_impl` is PyTorch's own work
    python_printer: Callable[[BoundSymbol, Printer], str] | None = attrs.field(default=None, kw_only=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        builder = active_builder.get()
        if builder is None:
            return registry().evaluate(self, args, kwargs)
        outer_lines = builder.lines
        outer_language = builder.language
        subsymbols: list[BoundSymbol] = []
        builder.lines = subsymbols
        builder.language = self.language or outer_language
        try:
            output = self.meta(*args, **kwargs)
        finally:
            builder.lines = outer_lines
            builder.language = outer_language
        if checks := _outer_checks(subsymbols, self.is_prim):
            outer_lines += checks
            subsymbols = [line for line in subsymbols if line not in checks]
        if self.is_prim:
            subsymbols = []
        line = self.bind(*args, output=output, subsymbols=subsymbols, **kwargs)
        acts = self.is_prim and (line.flat_proxy_args or line.has_effect)  # on constants alone, it has its result
        if subsymbols or acts or self.executor or line.flat_proxy_outs:
            outer_lines.append(line)
        if not subsymbols:
            propagate_requires_grad(line)
        return output

    def bind(self, /, *args: Any, output: Any, subsymbols: Iterable[BoundSymbol] = (), **kwargs: Any) -> BoundSymbol:
        """A line with a given result. It runs no meta and is recorded nowhere."""
        builder = active_builder.get()
        if builder is None:
            return BoundSymbol(self, args, kwargs, output, tuple(subsymbols))
        marks = builder.marks if builder.grad_enabled else builder.marks | _NO_GRAD
        return BoundSymbol(self, args, kwargs, output, tuple(subsymbols), builder.location, marks)

    def __repr__(self) -> str:
        return f"<symbol {self.id}>"


def _outer_checks(subsymbols: list[BoundSymbol], is_prim: bool) -> list[BoundSymbol]:
    """The checks on sizes that a meta has recorded. Later lines rely on them too, so they go before its line."""
    checks = [
        line for line in subsymbols if Tag.CHECK in line.sym.tags and (is_prim or isinstance(line.args[0], Expression))
    ]
    inner = {out.name for line in subsymbols for out in line.flat_proxy_outs} if checks else set()
    return [line for line in checks if inner.isdisjoint(arg.name for arg in line.flat_proxy_args)]


_NO_GRAD = frozenset({Tag.NO_GRAD})
_UNTRACKED = _NO_GRAD | {Tag.NOT_DIFFERENTIABLE}


def _requires_grad(leaf: BoundSymbol) -> Iterator[tuple[TensorProxy, bool]]:
    """Each result of a primitive, and whether it requires grad, going by the arguments."""
    arguments = tensors_among(leaf.flat_proxy_args)
    is_tracked = _UNTRACKED.isdisjoint(leaf.tags) and any(arg.requires_grad for arg in arguments)
    for position, out in enumerate(tensors_among(leaf.flat_proxy_outs)):
        is_inexact = out.dtype.is_floating_point or out.dtype.is_complex
        can_vary = is_inexact and position not in leaf.sym.constant_outputs
        yield out, Tag.LEAF in leaf.tags or (is_tracked and can_vary)


def propagate_requires_grad(line: BoundSymbol) -> None:
    """Set `requires_grad` on a line's results, going by its arguments. No earlier stage may share those proxies."""
    for leaf in line.leaves():
        for out, requires_grad in _requires_grad(leaf):
            out.requires_grad = requires_grad


def with_requires_grad(line: BoundSymbol, changed: dict[str, Any]) -> BoundSymbol:
    """The line with `requires_grad` of its results worked out anew. Call it for each line in turn.

    `changed` has the proxies that have been replaced so far, and gains this line's.
    """
    for leaf in line.leaves():
        for out, requires_grad in _requires_grad(leaf.swap(changed) if changed else leaf):
            if out.requires_grad != requires_grad:
                changed[out.name] = out.replace(requires_grad=requires_grad)
    return line.swap(changed, inside=True) if changed else line


def proxies_in(tree: Any) -> tuple[Proxy, ...]:
    """The proxies in a tree, each once, with the variables of its symbolic sizes."""
    found: dict[int, Proxy] = {}
    _find_proxies((tree,), found)
    return tuple(found.values())


def _find_proxies(children: Iterable[Any], found: dict[int, Proxy]) -> None:
    """The walk of `tree_leaves`, written out because making a line is most of what a pass does."""
    for child in children:
        kind = type(child)
        if kind in _ATOMS:
            continue
        if isinstance(child, Proxy):
            found[id(child)] = child
        elif isinstance(child, (tuple, list)):
            _find_proxies(child, found)
        elif isinstance(child, Expression):
            _find_proxies(child.variables, found)
        elif kind is dict:
            _find_proxies(child.values(), found)
        elif kind is slice:
            _find_proxies((child.start, child.stop, child.step), found)


def names_in(tree: Any) -> set[str]:
    """The names of the proxies in a tree."""
    return {proxy.name for proxy in proxies_in(tree)}


def tensors_among(values: Iterable[Any]) -> list[TensorProxy]:
    """The tensor proxies among some values."""
    return [value for value in values if isinstance(value, TensorProxy)]


def swap_proxies(tree: Any, replacements: Mapping[str, Any]) -> Any:
    """A tree with the named proxies replaced."""
    return tree_map(lambda leaf: replacements.get(leaf.name, leaf) if isinstance(leaf, Proxy) else leaf, tree)


@attrs.frozen(eq=False, repr=False)
class BoundSymbol:
    """One line of a trace.

    `spelling` is the function that the user called with exactly these arguments, where a symbol stands for several.
    """

    sym: Symbol
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any
    subsymbols: tuple[BoundSymbol, ...] = ()
    location: SourceLocation | None = None
    marks: frozenset[Any] = frozenset()
    spelling: Callable[..., Any] | None = None

    flat_proxy_args: tuple[Proxy, ...] = attrs.field(init=False)
    flat_proxy_outs: tuple[Proxy, ...] = attrs.field(init=False)  # only those that the line defines
    tags: frozenset[Any] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        reads: dict[int, Proxy] = {}
        _find_proxies(self.args, reads)
        if self.kwargs:
            _find_proxies(self.kwargs.values(), reads)
        output = self.output
        defines: tuple[Proxy, ...] = ()
        if isinstance(output, Proxy):
            defines = () if id(output) in reads else (output,)
        elif output is not None:
            outs = (out for out in tree_leaves(output) if isinstance(out, Proxy) and id(out) not in reads)
            defines = tuple({id(out): out for out in outs}.values())
        tags = self.sym.tags | self.marks if self.marks else self.sym.tags
        for subsymbol in self.subsymbols:
            if not _INHERITED.isdisjoint(subsymbol.tags):
                tags |= subsymbol.tags & _INHERITED
        object.__setattr__(self, "flat_proxy_args", tuple(reads.values()))
        object.__setattr__(self, "flat_proxy_outs", defines)
        object.__setattr__(self, "tags", tags)

    @property
    def flat_args(self) -> list[Any]:
        return tree_leaves((self.args, self.kwargs))

    @property
    def flat_outs(self) -> list[Any]:
        return tree_leaves(self.output)

    @property
    def has_effect(self) -> bool:
        """Whether the line must run even if nothing reads its results."""
        return not UNDROPPABLE.isdisjoint(self.tags)

    @property
    def is_repeatable(self) -> bool:
        """Whether the call may start again once this line has run."""
        if UNREPEATABLE.isdisjoint(self.tags) or Tag.REPEATABLE in self.marks or Tag.JOURNALED in self.marks:
            return True
        return bool(self.subsymbols) and all(line.is_repeatable for line in self.subsymbols)

    @property
    def written(self) -> list[TensorProxy]:
        """The tensors whose elements this line overwrites."""
        if Tag.WRITE not in self.tags:
            return []
        if self.sym.writes:
            return tensors_among(tree_leaves([self.args[index] for index in self.sym.writes]))
        return [tensor for line in self.subsymbols for tensor in line.written]

    @property
    def is_view(self) -> bool:
        """Whether the line only makes views, and so touches no element."""
        if self.subsymbols:
            return all(line.is_view for line in self.subsymbols)
        if Tag.VIEW not in self.tags:
            return False
        storages = [arg.storage for arg in tensors_among(self.flat_proxy_args)]
        return all(out.storage in storages for out in tensors_among(self.flat_proxy_outs))

    def leaves(self) -> Iterator[BoundSymbol]:
        """The primitives that the line decomposes into, in order. A line that an executor has claimed is a leaf."""
        if self.subsymbols and self.sym.executor is None:
            for line in self.subsymbols:
                yield from line.leaves()
        else:
            yield self

    def replace(self, **changes: Any) -> BoundSymbol:
        """The line with other fields."""
        return attrs.evolve(self, **changes)

    def marked(self, tag: Any) -> BoundSymbol:
        """The line with a tag of its own, which its decomposition gets too."""
        subsymbols = tuple(line.marked(tag) for line in self.subsymbols)
        return self.replace(marks=self.marks | {tag}, subsymbols=subsymbols)

    def swap(self, replacements: Mapping[str, Any], *, inside: bool = False) -> BoundSymbol:
        """The line with the named proxies replaced. With `inside`, also those that only its decomposition has."""
        is_affected = any(proxy.name in replacements for proxy in self.flat_proxy_args + self.flat_proxy_outs)
        if not is_affected and not inside:
            return self
        subsymbols = tuple(line.swap(replacements, inside=inside) for line in self.subsymbols)
        if not is_affected and subsymbols == self.subsymbols:
            return self
        args, kwargs, output = swap_proxies((self.args, self.kwargs, self.output), replacements)
        return BoundSymbol(self.sym, args, kwargs, output, subsymbols, self.location, self.marks, self.spelling)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.sym, self.args, self.kwargs, self.output, self.subsymbols, self.location, self.marks
        return BoundSymbol, (*fields, self.spelling)

    def __repr__(self) -> str:
        outs = ", ".join(out.name for out in self.flat_proxy_outs) or "_"
        args = (arg.name if isinstance(arg, Proxy) else repr(arg) for arg in self.flat_args)
        return f"{outs} = {self.sym.name}({', '.join(args)})"
