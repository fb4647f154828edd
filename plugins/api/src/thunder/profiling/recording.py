"""Watches one run of a call, and divides it into spans that each belong to one line or one function."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch.utils.flop_counter import FlopCounterMode

from thunder.profiling.machine import now
from thunder.profiling.sources import Site
from thunder_core import BoundSymbol, Fallback, FusionExecutor, Tag, Trace
from thunder_core.executors.base import TimedFusion, TimedPart
from thunder_core.ir.watching import Watcher
from thunder_core.pytree import tree_leaves
from thunder_core.runtime.compiler import Compiler
from thunder_torch_ops.higher_order.subprograms import Subprogram, subprograms_of

_LOOKUPS = frozenset({"embedding", "index_select", "gather", "take_along_dim", "__getitem__"})


@attrs.define(eq=False)
class Call:
    """One run of a line, or with no `site` of a jitted function."""

    site: Site | None
    fallback: Fallback | None = None  # if the function ran as Python
    parts: Sequence[TimedPart] = ()
    bytes: int = 0
    flops: int = 0
    dtype: torch.dtype = torch.float32
    has_inner_calls: bool = False

    @property
    def attaches_a_node(self) -> bool:
        """Whether it gives results their node of autograd. Its keyword `saved` has what backward needs."""
        return self.site is not None and self.site.line.sym.name == "attach_node"


@attrs.define(eq=False)
class Known:
    """What the runs of one profile share."""

    compilers: dict[Compiler, None] = attrs.Factory(dict)
    sites: dict[tuple[BoundSymbol, Site | None], Site] = attrs.Factory(dict)
    subprograms: dict[Subprogram, None] = attrs.Factory(dict)
    timed: dict[Any, TimedFusion | None] = attrs.Factory(dict)  # by the fusion, which equal regions share
    flops: dict[tuple[Any, ...], int] = attrs.Factory(dict)  # by a line and the shapes that it was given


class Recorder(Watcher):
    """Records a run. A span ends wherever a call starts or ends, and leaves out the recorder's own time."""

    def __init__(self, known: Known) -> None:
        self.spans: list[tuple[Call | None, float]] = []  # the innermost running call, and the seconds
        self._known = known
        self._running: list[Call] = []
        self._since = now()

    def end_span(self) -> None:
        """End the span that is running."""
        self.spans.append((self._running[-1] if self._running else None, now() - self._since))

    @contextlib.contextmanager
    def _inside(self, call: Call) -> Iterator[None]:
        """Make a call the innermost one, between the end of one span and the start of another."""
        if self._running:
            self._running[-1].has_inner_calls = True
        self._running.append(call)
        try:
            yield
        finally:
            self._running.pop()
            self._since = now()

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make a call, between the start of one span and the end of another."""
        self._since = now()
        try:
            return function(*args, **kwargs)
        finally:
            self.end_span()

    def run_function(self, compiler: Compiler, run: Callable[[], Any]) -> Any:
        self.end_span()
        self._known.compilers[compiler] = None
        call = Call(None)
        with self._inside(call):
            result = self.run(run, (), {})
            entry = compiler.stats.last_entry
            if not call.has_inner_calls or entry is None or entry.fallback is not None:
                call.fallback = (entry and entry.fallback) or next(reversed(compiler.stats.fallbacks), None)
        return result

    def run_line(
        self, trace: Trace, line: BoundSymbol, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        self.end_span()
        outer = next((call.site for call in reversed(self._running) if call.site), None)
        if (line, outer) not in self._known.sites:
            self._known.sites[line, outer] = Site(trace, line, outer, self._known.subprograms)
            self._known.subprograms.update(dict.fromkeys(subprograms_of(line)))
        call = Call(self._known.sites[line, outer])
        with self._inside(call):
            operands = tensors_in((args, kwargs))
            key = (line, *(tensor.shape for tensor in operands))
            if (timed := self._timed(line)) is not None:
                result, parts = self.run(timed, args, kwargs)
                call.parts = list(parts)
            elif key not in self._known.flops and _may_multiply(line):
                with FlopCounterMode(display=False, custom_mapping=_FORMULAS) as counter:
                    result = self.run(function, args, kwargs)
                self._known.flops[key] = counter.get_total_flops()
            else:
                result = self.run(function, args, kwargs)
            call.flops = self._known.flops.get(key, 0)
            call.bytes = _bytes_moved(line, operands, tensors_in(result))
            floats = [tensor for tensor in operands if tensor.is_floating_point()]
            call.dtype = max(floats, key=torch.numel).dtype if floats else torch.float32
            self.note_result(call, args, kwargs, result)
        return result

    def note_result(self, call: Call, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """See what a line has taken and given."""

    def _timed(self, line: BoundSymbol) -> TimedFusion | None:
        sym = line.sym
        if sym.fusion is None or not isinstance(sym.executor, FusionExecutor):
            return None
        if sym.python_impl not in self._known.timed:
            self._known.timed[sym.python_impl] = sym.executor.timed(sym.fusion.region)
        return self._known.timed[sym.python_impl]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors in a tree, other than nested ones, which have no shape."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and not leaf.is_nested]


def _bytes_moved(line: BoundSymbol, operands: list[torch.Tensor], results: list[torch.Tensor]) -> int:
    """The least that a call reads and writes: each operand and each result once."""

    def size(tensor: torch.Tensor) -> int:
        strides = tensor.stride() if tensor.layout is torch.strided else [1] * tensor.ndim
        return math.prod(n for n, stride in zip(tensor.shape, strides) if stride or not n) * tensor.element_size()

    read = [size(tensor) for tensor in {id(tensor): tensor for tensor in operands}.values()]
    written = sum(map(size, results))
    if line.sym.name in _LOOKUPS:
        return sum(min(each, written) for each in read) + written
    if line.written and len(read) > 1:  # it may touch only as much of its target as the other operands fill
        return 2 * sum(read[1:])
    return sum(read) + written


def _may_multiply(line: BoundSymbol) -> bool:
    """Whether a line is a library's operator. The counter's mode would make a jitted function beneath it fall back."""
    return not line.sym.is_fusion and line.tags.isdisjoint((Tag.EFFECT, Tag.COLLECTIVE)) and not subprograms_of(line)


def _attention_flops(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> int:
    return int(2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))


def _attention_backward_flops(grad: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> int:
    return int(2 * math.prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1]))  # it computes the scores again


# PyTorch's counter lacks these. A formula is given shapes in place of tensors.
_FORMULAS: dict[Any, Any] = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward_flops,
    torch.ops.aten.mv: lambda matrix, *args, **kwargs: 2 * math.prod(matrix),
    torch.ops.aten.dot: lambda vector, *args, **kwargs: 2 * math.prod(vector),
}
