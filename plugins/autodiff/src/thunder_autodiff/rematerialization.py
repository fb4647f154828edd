"""Decides what forward saves, and what backward computes again."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any

from thunder_core import (
    BoundSymbol,
    Executor,
    FusionExecutor,
    Proxy,
    Storage,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    get_compile_option,
    names_in,
    proxies_in,
    swap_proxies,
    tensors_among,
)
from thunder_core.fusion.mincut import cheapest_cut
from thunder_core.ir.proxies import size_in_bytes
from thunder_core.ir.sizes import variables_in
from thunder_core.ir.symbol import UNDROPPABLE
from thunder_core.pipeline.claiming import can_fuse
from thunder_prims import prims
from thunder_prims.annotations import argument_facts
from thunder_prims.tags import AutogradTag
from thunder_torch_ops.autograd_symbols import Checkpoint

_ONCE_ONLY = (UNDROPPABLE | {Tag.RANDOM}) - {Tag.MAY_RAISE}
_SMALL = 1 << 16  # bytes
_EXPENSIVE = frozenset({Tag.MATMUL, Tag.OPAQUE, Tag.MAY_RAISE})

wait_for = Symbol(
    "wait_for",
    lambda *values: None,
    "autodiff.wait_for",
    is_prim=True,
    calls_pytorch=True,
    tags={Tag.BARRIER},
    python_impl=lambda *values: None,
    python_printer=lambda line, printer: "# A checkpoint is computed again from here on.",
)
"""Keeps a checkpoint's lines from being hoisted, which would have every checkpoint in memory at once."""


def checkpoint_of(line: BoundSymbol) -> Checkpoint | None:
    """The mark of the activation checkpoint that a line is in, if any."""
    return next((mark for mark in line.marks if isinstance(mark, Checkpoint)), None)


def free_values(lines: Sequence[BoundSymbol], output: Any, given: Iterable[Proxy] = ()) -> list[Proxy]:
    """What the lines and `output` read and do not define, with the variables in any of their shapes."""
    defined = names_in(list(given)).union(*(names_in(line.flat_proxy_outs) for line in lines))
    read = proxies_in([[line.flat_proxy_args for line in lines], output])
    tensors = tensors_among([*read, *(out for line in lines for out in line.flat_proxy_outs)])
    variables = variables_in(size for tensor in tensors for size in (*tensor.shape, *tensor.strides))
    return [proxy for proxy in proxies_in([read, variables]) if proxy.name not in defined]


def is_small(tensor: TensorProxy) -> bool:
    """Whether a copy of the tensor costs next to nothing."""
    return size_in_bytes(tensor) <= _SMALL and not variables_in(tensor.shape)


class Rematerializer:
    """Chooses the values that forward saves, and adds the lines that recompute the rest to backward.

    It takes each line that can fuse apart into its primitives. `needed` are the values that backward reads, `unread`
    those that eager saves besides, and `cuts` those that pass from one node to another.
    """

    def __init__(
        self,
        trace: Trace,
        forward: Sequence[BoundSymbol],
        results: Any,
        needed: Sequence[Proxy],
        unread: Sequence[TensorProxy],
        cuts: set[str],
        executors: Sequence[Executor],
    ) -> None:
        enabled = get_compile_option("use_rematerialization")
        fusers = [executor for executor in executors if isinstance(executor, FusionExecutor) and enabled is not False]
        self.lines: list[BoundSymbol] = []
        self.fused: set[BoundSymbol] = set()
        for line in forward:
            leaves = list(line.leaves())
            if all(Tag.MATMUL not in leaf.tags for leaf in leaves) and any(can_fuse(ex, line) for ex in fusers):
                self.fused.update(leaves)
                self.lines += leaves
            elif Tag.RANDOM in line.tags and checkpoint_of(line):
                self.lines += leaves
            else:
                self.lines.append(line)
        self.originals: dict[str, TensorProxy] = {}  # what each copy is a copy of, by its name
        self.written = {tensor.storage for line in trace.body for tensor in line.written}
        self.needed = needed
        self.visible = {out.name for line in trace.body for out in line.flat_proxy_outs}
        self.exposed = {tensor.storage: tensor for tensor in tensors_among((*proxies_in(results), *trace.args))}
        self.eager_saves = self._saved_by_eager(unread)
        self.derived_from_copies: set[str] = set()  # views and casts that only backward makes
        self._recompute_from_copies(trace)
        self.makers = {out.name: line for line in self.lines for out in line.flat_proxy_outs}
        self.positions = {line: position for position, line in enumerate(self.lines)}
        self.readers: dict[str, list[BoundSymbol]] = collections.defaultdict(list)
        for line in self.lines:
            for arg in line.flat_proxy_args:
                self.readers[arg.name].append(line)
        self.results = names_in(results)
        self.cuts = cuts
        self.depths = self._depths()
        arguments = tensors_among(trace.args)
        self.parameters = {arg.storage for arg in arguments if arg.name in trace.parameters}
        if any(Tag.RESTORES_ALIASING in line.marks and line.written for line in trace.body):
            # Such a store follows the saving, and counts as a write to every argument that is a view of the same base.
            self.written |= {arg.storage for arg in arguments} - self.parameters
        # The caller may overwrite an argument or a result that eager does not save.
        self.must_copy = (self.exposed.keys() - self.eager_saves) | self.written

    def _saved_by_eager(self, unread: Sequence[TensorProxy]) -> set[Storage]:
        """The memory that backward reads. The float32 copy within an operator on half types stands for the operand."""
        makers = {out.name: line for line in self.lines for out in line.flat_proxy_outs}
        saved = [*unread, *(arg for line in self.lines if checkpoint_of(line) for arg in line.flat_proxy_args)]
        for value in self.needed:
            while (maker := makers.get(value.name)) is not None and (maker.is_view or self._is_inner_cast(maker)):
                value = maker.flat_proxy_args[0]
            saved.append(value)
        return {tensor.storage for tensor in tensors_among(saved)}

    def _is_inner_cast(self, line: BoundSymbol) -> bool:
        return line.sym is prims.convert_element_type and line.output.name not in self.visible

    def _recompute_from_copies(self, trace: Trace) -> None:
        """Have the lines that backward may repeat read a copy of each tensor that the caller can overwrite.

        After a write through `.data`, eager reads the new values of a tensor that it saved, and the old values of what
        it computed from that tensor. The cut weighs each copy against saving such a value.
        """
        copies: dict[str, Any] = {}

        def add_copy(value: TensorProxy) -> None:
            is_saved = value.storage in self.eager_saves and value.storage in self.exposed
            is_weight = value.name in argument_facts(trace).weights or (
                value.name in trace.parameters and is_small(value)
            )
            if (is_saved or is_weight) and value.storage not in self.written:
                copies[value.name] = TensorProxy(f"{value.name}_copy", like=value)
                self.originals[copies[value.name].name] = value

        for arg in tensors_among(trace.args):
            add_copy(arg)
        lines = []
        for line in self.lines:
            reads_one = any(arg.name in copies for arg in line.flat_proxy_args) and checkpoint_of(line) is None
            is_view = line.is_view and all(leaf.sym.module == "prims" for leaf in line.leaves())
            if reads_one and (is_view or self._is_inner_cast(line)):
                lines += self._repeat_on_copies(trace, line, copies)
            elif reads_one and not line.is_view and (line in self.fused or line.sym is prims.convert_element_type):
                is_fused = line in self.fused
                line = line.swap(copies)
                if is_fused:
                    self.fused.add(line)
            lines.append(line)
            for out in tensors_among(line.flat_proxy_outs):
                if not line.is_view and out.name not in copies:
                    add_copy(out)
        self.lines = lines

    def _repeat_on_copies(self, trace: Trace, line: BoundSymbol, copies: dict[str, Any]) -> list[BoundSymbol]:
        """Repeat a view or a cast on the copy of its operand, and add its results to `copies`."""
        with trace.recording(like=line) as lines:
            for leaf in line.leaves():
                args = swap_proxies(leaf.args, copies)
                if leaf.sym is prims.as_strided and args[0].strides != leaf.args[0].strides:
                    args = (prims.restride(args[0], leaf.args[0].strides), *args[1:])
                copies[leaf.output.name] = leaf.sym(*args, **leaf.kwargs)
        self.derived_from_copies |= names_in([new.flat_proxy_outs for new in lines])
        if line in self.fused:
            self.fused.update(lines)
        return lines

    def to_check(self, values: Sequence[TensorProxy]) -> list[TensorProxy]:
        """The arguments and results that share memory with `values`. Saving them has autograd check their versions."""
        storages = [value.storage for value in values if value.storage not in self.must_copy]
        return [self.exposed[storage] for storage in storages if storage in self.exposed]

    def _depths(self) -> dict[BoundSymbol, int]:
        """How many unfused operators lie on the longest path to each line."""
        depths: dict[BoundSymbol, int] = {}
        for line in self.lines:
            before = (depths[self.makers[arg.name]] for arg in line.flat_proxy_args if arg.name in self.makers)
            depths[line] = max(before, default=0) + (line not in self.fused and not line.is_view)
        return depths

    def _can_recompute(self, line: BoundSymbol) -> bool:
        if AutogradTag.RECOMPUTE in line.tags or names_in(line.flat_proxy_outs) & self.derived_from_copies:
            return True
        if not _ONCE_ONLY.isdisjoint(line.tags):
            return False
        if line.is_view:
            return True
        if AutogradTag.KEPT in line.marks:
            return False
        if (region := checkpoint_of(line)) is not None:
            # What leaves a checkpoint is where the next one starts from. A graph of PyTorch's must not be kept, though.
            outs = line.flat_proxy_outs
            return not all(self._escapes(out, region) for out in outs) or self.results.issuperset(names_in(outs))
        if not self.cuts.isdisjoint(out.name for out in line.flat_proxy_outs):
            return False  # every later node would repeat it, and all that it comes from
        if line not in self.fused:  # the float32 copies within an operator on half types are not eager's to keep
            return line.sym is prims.convert_element_type and size_in_bytes(line.args[0]) < size_in_bytes(line.output)
        if not _EXPENSIVE.isdisjoint(line.tags) or (
            Tag.REDUCTION in line.tags and size_in_bytes(line.args[0]) > 4 * size_in_bytes(line.flat_proxy_outs[0])
        ):
            return False
        # A value that is carried past unfused operators, as a residual stream is, would be recomputed from its start.
        depth = self.depths[line]
        readers = (reader for out in line.flat_proxy_outs for reader in self.readers[out.name] if reader in self.fused)
        return not depth or all(self.depths[reader] == depth for reader in readers)

    def _cost(self, value: Proxy) -> float:
        """What the minimum cut pays for saving a value, in bytes."""
        maker = self.makers.get(value.name)
        if maker is not None and self._can_recompute(maker):
            region = checkpoint_of(maker)
            is_inner = region is not None and not self._escapes(value, region)
            if maker.is_view or is_inner or value.name in self.derived_from_copies:
                return math.inf
            if region is not None and value.name not in self.results:
                return 0  # one result of several, which the next checkpoint starts from
        if isinstance(value, TensorProxy) and (value.storage in self.must_copy or value.name in self.originals):
            return 3 * size_in_bytes(value) // 2 + 1  # more than a value of its size, and less than a float32 of it
        if value.name in self.results:
            return 1 + size_in_bytes(value) // 64  # forward writes it anyway, but backward would have to read it
        return 1 if isinstance(value, TensorProxy) and value.storage in self.parameters else size_in_bytes(value) + 1

    def _escapes(self, value: Proxy, region: Checkpoint) -> bool:
        """Whether a value, or a view of it, is read outside its checkpoint."""
        pending = [value]
        while pending:
            name = pending.pop().name
            if name in self.results or any(checkpoint_of(reader) is not region for reader in self.readers[name]):
                return True
            pending += (out for reader in self.readers[name] if reader.is_view for out in reader.flat_proxy_outs)
        return False

    def _matmul_operands(self, backward: Sequence[BoundSymbol]) -> set[str]:
        """The operands of backward's matmuls on a GPU. They are saved, since recomputing each would take a launch."""
        leaves = [leaf for line in backward for leaf in line.leaves()]
        makers = self.makers | {out.name: leaf for leaf in leaves for out in leaf.flat_proxy_outs}
        operands = set()
        for value in (arg for leaf in leaves if Tag.MATMUL in leaf.tags for arg in tensors_among(leaf.flat_proxy_args)):
            while (maker := makers.get(value.name)) is not None and maker.is_view:
                value = tensors_among(maker.flat_proxy_args)[0]
            if value.device.type == "cuda" and maker is not None and checkpoint_of(maker) is None:
                operands.add(value.name)
        return operands

    def choose(self, backward: Sequence[BoundSymbol]) -> list[Proxy]:
        """The values to save for the backward lines."""
        kept = self._matmul_operands(backward)
        kept |= {  # a result that eager saves is read as it is by then
            out.name
            for line in self.lines
            for out in tensors_among(line.flat_proxy_outs)
            if out.storage in self.exposed and out.storage not in self.must_copy and not line.is_view
        }
        values: dict[str, Proxy] = {}
        sources = {}
        never_saved = {name for name, line in self.makers.items() if AutogradTag.RECOMPUTE in line.tags}
        needed = [value for value in self.needed if value.name not in never_saved]
        pending = list(needed)
        while pending:
            value = pending.pop()
            maker = self.makers.get(value.name)
            if value.name not in values and value.name not in kept and maker is not None and self._can_recompute(maker):
                args = [arg for arg in maker.flat_proxy_args if arg.name not in never_saved]
                sources[value.name] = [arg.name for arg in args]
                pending += args
            values[value.name] = value
        cut = cheapest_cut([v.name for v in needed], sources, {name: self._cost(v) for name, v in values.items()})
        return [value for name, value in values.items() if name in cut]

    def with_recomputation(self, backward: Sequence[BoundSymbol], output: Any, saved: set[str]) -> list[BoundSymbol]:
        """The backward lines, each preceded by the forward lines that it needs and that have not run yet."""
        recomputed: set[str] = set()
        lines: list[BoundSymbol] = []
        for line in (*backward, None):
            reads = proxies_in(output) if line is None else line.flat_proxy_args
            missing: set[BoundSymbol] = set()
            pending = list(reads)
            while pending:
                name = pending.pop().name
                maker = self.makers.get(name)
                is_available = name in saved or name in recomputed
                if not is_available and maker is not None and maker not in missing and self._can_recompute(maker):
                    missing.add(maker)
                    pending += maker.flat_proxy_args
            if any(checkpoint_of(maker) and maker not in self.fused and not maker.is_view for maker in missing):
                gradients = [out for earlier in lines[-1:] for out in earlier.flat_proxy_outs]
                lines.append(wait_for.bind(*gradients, output=None))
            for maker in sorted(missing, key=self.positions.__getitem__):
                recomputed.update(out.name for out in maker.flat_proxy_outs)
                lines.append(maker)
            if line is not None:
                lines.append(line)
        return lines
