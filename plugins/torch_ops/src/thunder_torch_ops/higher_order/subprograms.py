"""Subprograms: the traces that one line runs as often as its data says."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core import (
    BoundSymbol,
    Proxy,
    SourceLocation,
    Symbol,
    Tag,
    Trace,
    get_compile_data,
    is_tracing,
    names_in,
    tracectx,
)
from thunder_core.ir import layout
from thunder_core.ir.printing import Printer, comment
from thunder_core.pipeline.eager import imperative_trace
from thunder_core.runtime.jit import jit
from thunder_torch_ops import private

__all__ = ["CompiledOnDemand", "Subprogram", "higher_order", "inherited_options", "subprograms_of"]

_INHERITED_OPTIONS = ("executors", "fallback", "fusion_type")


def inherited_options() -> dict[str, Any]:
    """The options of the function that is being compiled, as far as they hold for its subprograms."""
    data = get_compile_data()
    return {name: data.arguments[name] for name in _INHERITED_OPTIONS if name in data.arguments} if data else {}


class CompiledOnDemand:
    """A function of tensors that is jitted, so that its own cache follows the sizes and strides that it meets.

    It runs as it is while another function is traced, and where a mode or a transform has to see its operators.
    """

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function = function
        self._options = options

    @functools.cached_property
    def jitted(self) -> Any:
        return jit(self._function, **self._options)

    def __call__(self, *args: Any) -> Any:
        if not is_tracing() and not private.are_operators_watched():
            return self.jitted(*args)
        with tracectx(None):
            return self._function(*args)


class Subprogram:
    """A pure trace as a `function` of plain PyTorch code, and `compiled`. `options` are for `jit`."""

    def __init__(self, trace: Trace, options: dict[str, Any]) -> None:
        self.trace = trace
        self.options = options
        read = names_in([trace.output, [leaf.flat_proxy_args for line in trace.body for leaf in line.leaves()]])
        self.unread = [position for position, arg in enumerate(trace.args) if arg.name not in read]
        with tracectx(None):
            self._finished = imperative_trace(trace)
        self.function: Any = self._finished.python_callable()
        self.compiled = CompiledOnDemand(self.function, options)

    def source_of(self, lineno: int) -> SourceLocation | None:
        """The user's line that a line of `function` was traced from."""
        index = self.function.definition.line_indexes.get(lineno)
        return None if index is None else self._finished.bound_symbols[index].location

    def __reduce__(self) -> tuple[Any, ...]:
        return Subprogram, (self.trace, self.options)


def subprograms_of(line: BoundSymbol) -> list[Subprogram]:
    """The traces that a line runs as compiled calls of their own."""
    holders = (getattr(arg, "subprograms", [arg]) for arg in line.flat_args if not isinstance(arg, Proxy))
    return [each for some in holders for each in some if isinstance(each, Subprogram)]


def _print_with_subprograms(line: BoundSymbol, printer: Printer) -> str:
    """Print the call, under the source of the traces that it runs."""
    found = subprograms_of(line) if printer.comments else []
    sources = (Printer(each.trace, comments=False).source() for each in found)
    texts = (text for source in sources for text in source.splitlines() if not text.lstrip().startswith("#"))
    return "\n".join([*map(comment, texts), printer.call(line)])


def _recorded_only(*args: Any) -> Any:
    raise TypeError("This line can be recorded only from a jitted function")


def higher_order(run: Callable[..., Any]) -> Symbol:
    """Declare an operator that takes subprograms, by the function that runs it."""
    return Symbol(
        run.__name__.removeprefix("run_"),
        _recorded_only,
        f"torch.higher_order.{run.__name__.removeprefix('run_')}",
        is_prim=True,
        tags={Tag.OPAQUE, Tag.MAY_RAISE},
        python_impl=run,
        python_printer=_print_with_subprograms,
    )


def as_described(result: torch.Tensor, order: Sequence[int], others: Sequence[Any] = ()) -> torch.Tensor:
    """A result with its axes in `order`, innermost first, at the start of memory that none of the `others` has."""
    strides = layout.dense_strides(result.shape, order)
    taken = {private.storage_identity(other) for other in others if isinstance(other, torch.Tensor)}
    is_own = not result.storage_offset() and private.storage_identity(result) not in taken
    if is_own and layout.same_layout(result.shape, result.stride(), strides):
        return result
    outermost_first = list(reversed(order))
    copy = result.permute(outermost_first).clone(memory_format=torch.contiguous_format)
    return copy.permute([outermost_first.index(axis) for axis in range(result.ndim)])
