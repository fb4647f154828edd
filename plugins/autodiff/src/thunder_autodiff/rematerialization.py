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
_SMALL = 1 << 16  # bytes, whose copy costs next to nothing
_EXPENSIVE = frozenset({Tag.MATMUL, Tag.OPAQUE, Tag.MAY_RAISE})

wait_for = Symbol(
    "wait_for",
    lambda *values: None,
    "torch.wait_for",
    is_prim=True,
    tags={Tag.BARRIER},
    python_impl=lambda *values: None,
    python_printer=lambda line, printer: "# A checkpoint is computed again from here on.",
)
"""Keeps a checkpoint's lines from being hoisted, which would have every checkpoint in memory at once."""


def checkpoint_of(line: BoundSymbol) -> Checkpoint | None:
    return next((mark for mark in line.marks if isinstance(mark, Checkpoint)), None)


def free_values(lines: Sequence[BoundSymbol], output: Any, given: Iterable[Proxy] = ()) -> list[Proxy]:
    """What the lines and `output` read and do not define, with the variables in any of their shapes."""
    defined = names_in(list(given)).union(*(names_in(line.flat_proxy_outs) for line in lines))
    read = proxies_in([[line.flat_proxy_args for line in lines], output])
    tensors = tensors_among([*read, *(out for line in lines for out in line.flat_proxy_outs)])
    variables = variables_in(size for tensor in tensors for size in (*tensor.shape, *tensor.strides))
    return [proxy for proxy in proxies_in([read, variables]) if proxy.name not in defined]


class Rematerializer:
    """A forward pass in fine grain: each line that can fuse is taken apart into its primitives.

    `cuts` are the values that pass from one node to another.
    """

    def __init__(
        self, trace: Trace, forward: Sequence[BoundSymbol], results: Any, cuts: set[str], executors: Sequence[Executor]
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
            else:
                self.lines += leaves if Tag.RANDOM in line.tags and checkpoint_of(line) else [line]
        self.originals: dict[str, TensorProxy] = {}  # for each stand-in of an argument, which is saved as a copy
        self.written = {tensor.storage for line in trace.body for tensor in line.written}
        self._recompute_from_copies(trace)
        self.makers = {out.name: line for line in self.lines for out in line.flat_proxy_outs}
        self.positions = {line: position for position, line in enumerate(self.lines)}
        self.readers: dict[str, list[BoundSymbol]] = collections.defaultdict(list)
        for line in self.lines:
            for arg in line.flat_proxy_args:
                self.readers[arg.name].append(line)
        self.results = names_in(results)
        self.cuts = cuts
        self.visible = {out.name for line in trace.body for out in line.flat_proxy_outs}
        self.depths = self._depths()
        arguments = tensors_among(trace.args)
        self.parameters = {arg.storage for arg in arguments if arg.name in trace.parameters}
        if any(Tag.RESTORES_ALIASING in line.marks and line.written for line in trace.body):
            # Such a store follows the saving, and counts as a write to every argument that is a view of the same base.
            self.written |= {arg.storage for arg in arguments} - self.parameters
        self.exposed = {tensor.storage for tensor in (*arguments, *tensors_among(proxies_in(results)))}
        self.must_copy: set[Storage] = set()

    def _recompute_from_copies(self, trace: Trace) -> None:
        """A weight may be written through `.data` before backward. What eager computed from it stays as it was.

        So backward recomputes from a copy. The same goes for any other small argument that requires grad.
        """
        twins: dict[str, Any] = {}
        for arg in tensors_among(trace.args):
            is_small = arg.requires_grad and size_in_bytes(arg) <= _SMALL and not variables_in(arg.shape)
            if (arg.name in argument_facts(trace).weights or is_small) and arg.storage not in self.written:
                twins[arg.name] = TensorProxy(f"{arg.name}_copy", like=arg)
                self.originals[twins[arg.name].name] = arg
        lines = []
        for line in self.lines:
            reads_one = any(arg.name in twins for arg in line.flat_proxy_args) and checkpoint_of(line) is None
            if reads_one and line.is_view and all(leaf.sym.module == "prims" for leaf in line.leaves()):
                with trace.recording(like=line) as views:
                    for leaf in line.leaves():
                        twins[leaf.output.name] = leaf.sym(*swap_proxies(leaf.args, twins), **leaf.kwargs)
                self.fused.update(views if line in self.fused else ())
                lines += views
            elif reads_one and not line.is_view and (line in self.fused or line.sym is prims.convert_element_type):
                is_fused = line in self.fused
                line = line.swap(twins)
                self.fused.update([line] * is_fused)
            lines.append(line)
        self.lines = lines

    def _depths(self) -> dict[BoundSymbol, int]:
        """How many unfused operators lie on the longest path to each line."""
        depths: dict[BoundSymbol, int] = {}
        for line in self.lines:
            before = (depths[self.makers[arg.name]] for arg in line.flat_proxy_args if arg.name in self.makers)
            depths[line] = max(before, default=0) + (line not in self.fused and not line.is_view)
        return depths

    def _can_recompute(self, line: BoundSymbol) -> bool:
        if AutogradTag.RECOMPUTE in line.tags:
            return True
        if not _ONCE_ONLY.isdisjoint(line.tags):
            return False
        if line.is_view:
            return True
        if (region := checkpoint_of(line)) is not None:
            # What leaves a checkpoint is where the next one starts from. A graph of PyTorch's must not be kept, though.
            outs = line.flat_proxy_outs
            return not all(self._leaves(out, region) for out in outs) or self.results.issuperset(names_in(outs))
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
        maker = self.makers.get(value.name)
        if maker is not None and self._can_recompute(maker):
            region = checkpoint_of(maker)
            if maker.is_view or (region is not None and not self._leaves(value, region)):
                return math.inf
            if region is not None and value.name not in self.results:
                return 0  # one result of several, which the next checkpoint starts from
        if isinstance(value, TensorProxy) and (value.storage in self.must_copy or value.name in self.originals):
            return 3 * size_in_bytes(value) // 2 + 1  # more than a value of its size, and less than a float32 of it
        if value.name in self.results:
            return 1 + size_in_bytes(value) // 64  # forward writes it anyway, but backward would have to read it
        return 1 if isinstance(value, TensorProxy) and value.storage in self.parameters else size_in_bytes(value) + 1

    def _leaves(self, value: Proxy, region: Checkpoint) -> bool:
        """Whether a value, or a view of it, is read outside its checkpoint."""
        pending = [value]
        while pending:
            name = pending.pop().name
            if name in self.results or any(checkpoint_of(reader) is not region for reader in self.readers[name]):
                return True
            pending += (out for reader in self.readers[name] if reader.is_view for out in reader.flat_proxy_outs)
        return False

    def _operand_of(self, value: Proxy) -> Proxy:
        """What eager saves in its place: the float32 copy within an operator on half types stands for the operand."""
        while value.name not in self.visible and (maker := self.makers.get(value.name)) is not None:
            if not maker.is_view and maker.sym is not prims.convert_element_type:
                break
            value = maker.flat_proxy_args[0]
        return value

    def _operands_of_products(self, backward: Sequence[BoundSymbol]) -> set[str]:
        """On a GPU these are saved, as in eager: no kernel of backward has them, so each would need its own."""
        leaves = [leaf for line in backward for leaf in line.leaves()]
        makers = self.makers | {out.name: leaf for leaf in leaves for out in leaf.flat_proxy_outs}
        operands = set()
        for value in (arg for leaf in leaves if Tag.MATMUL in leaf.tags for arg in tensors_among(leaf.flat_proxy_args)):
            while (maker := makers.get(value.name)) is not None and maker.is_view:
                value = tensors_among(maker.flat_proxy_args)[0]
            if value.device.type == "cuda" and maker is not None and checkpoint_of(maker) is None:
                operands.add(value.name)
        return operands

    def choose(self, needed: Sequence[Proxy], backward: Sequence[BoundSymbol]) -> list[Proxy]:
        """The values to save for the backward lines, which read `needed`."""
        kept = self._operands_of_products(backward)
        checkpointed = [arg for line in self.lines if checkpoint_of(line) for arg in line.flat_proxy_args]
        # The caller may overwrite an argument or a result that eager does not save.
        eager_saves = {tensor.storage for tensor in tensors_among([*map(self._operand_of, needed), *checkpointed])}
        self.must_copy = (self.exposed - eager_saves) | self.written
        values: dict[str, Proxy] = {}
        sources = {}
        never_saved = {name for name, line in self.makers.items() if AutogradTag.RECOMPUTE in line.tags}
        needed = [value for value in needed if value.name not in never_saved]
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
            lines += [] if line is None else [line]
        return lines
