"""Turns the lines that describe one sample into lines that compute a whole batch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import attrs

from thunder_autodiff.function_transforms import opaque
from thunder_autodiff.rulebook import UseDecomposition, contributed_rule, has_own_rule
from thunder_core import (
    BatchingRule,
    BoundSymbol,
    Symbol,
    Tag,
    TensorProxy,
    current_builder,
    get_compile_data,
)
from thunder_core.ir.sizes import Int
from thunder_core.plugins import registry
from thunder_core.pytree import tree_leaves, tree_map
from thunder_prims import clang, prims


def _shape_of_sample(stack: Any) -> Any:
    return stack.shape[1:]


shape_of_sample = attrs.evolve(
    prims.shape_of, name="shape_of_sample", id="autodiff.shape_of_sample", module=None, python_impl=_shape_of_sample
)


class Batch:
    """One `vmap`: for each variable that differs between its samples, all of them, stacked on a new first axis."""

    def __init__(self, size: Int, randomness: str = "error") -> None:
        self.size = size
        self.randomness = randomness
        self._stacks: dict[str, TensorProxy] = {}

    def has(self, value: Any) -> bool:
        """Whether a value differs between the samples."""
        return isinstance(value, TensorProxy) and value.name in self._stacks

    def of(self, value: Any) -> Any:
        """The samples of a tensor, stacked. One that is the same for all is expanded, and any other value stays."""
        if not isinstance(value, TensorProxy):
            return value
        if value.name in self._stacks:
            return self._stacks[value.name]
        return prims.broadcast_in_dim(value, (self.size, *value.shape), tuple(range(1, value.ndim + 1)))

    def first(self, sample: TensorProxy) -> TensorProxy:
        """The first sample of a variable."""
        return clang.squeeze(clang.slice_in_dim(self.of(sample), 0, 1), 0)

    def set(self, sample: TensorProxy, stack: TensorProxy) -> None:
        """Say what the samples of a variable are."""
        self._stacks[sample.name] = stack

    def sample_of(self, stack: TensorProxy) -> TensorProxy:
        """A new variable for one sample of `stack`."""
        sample = TensorProxy(like=stack, shape=stack.shape[1:], requires_grad=stack.requires_grad)
        self.set(sample, stack)
        return sample

    def names(self) -> frozenset[str]:
        """The variables that differ between the samples."""
        return frozenset(self._stacks)

    def run(self, lines: Iterable[BoundSymbol]) -> None:
        """Record what these lines do to the batch."""
        builder = current_builder()
        for line in lines:
            draws = Tag.RANDOM in line.tags and self.randomness == "different"
            if not draws and not any(map(self.has, line.flat_proxy_args)):
                builder.record(line)
                continue
            with builder.recording(like=line) as new:
                self._apply(line)
            builder.extend(new)

    def _apply(self, line: BoundSymbol) -> None:
        if line.sym is prims.shape_of:
            current_builder().record(line.replace(sym=shape_of_sample, args=(self.of(line.args[0]),)))
            return
        if line.sym is prims.size_of:
            sample, axis, example = line.args
            current_builder().record(line.replace(args=(self.of(sample), axis + 1, example)))
            return
        if (rule := registry().rule(BatchingRule, line.sym.id)) is not None:
            try:
                self._set_results(line, rule(self, *line.args, **line.kwargs))
                return
            except UseDecomposition:
                pass
        if _has_grad_rule(line) and Tag.RANDOM not in line.tags:
            leaves = enumerate(line.flat_args)
            positions = tuple(position for position, leaf in leaves if self.has(leaf))
            args, kwargs = tree_map(lambda leaf: self.of(leaf) if self.has(leaf) else leaf, (line.args, line.kwargs))
            self._set_results(line, batched(line.sym, positions, self.size, args, kwargs))
        else:
            self.run_without_rule(line)

    def run_without_rule(self, line: BoundSymbol) -> None:
        """Record a line's decomposition for the batch, or else have PyTorch batch it."""
        if line.subsymbols:
            self.run(line.subsymbols)
        else:
            self._set_results(line, opaque.batch_by_pytorch(line, self.has, self.of, self.size, self.randomness))

    def _set_results(self, line: BoundSymbol, stacks: Any) -> None:
        for sample, stack in zip(line.flat_outs, tree_leaves(stacks), strict=True):
            if isinstance(sample, TensorProxy) and any(sample is out for out in line.flat_proxy_outs):
                self.set(sample, stack)


def _has_grad_rule(line: BoundSymbol) -> bool:
    data = get_compile_data()
    return has_own_rule(line, data.executors_list if data else ()) or contributed_rule(line.sym.id) is not None


def for_one_sample(
    symbol: Symbol, positions: tuple[int, ...], size: Int, args: Any, kwargs: Any
) -> tuple[Batch, list[BoundSymbol], Any]:
    """Undo `batched`: give its batch, and the lines and the result of its symbol for one sample. None is recorded."""
    batch = Batch(size)
    counter = itertools.count()
    args, kwargs = tree_map(lambda leaf: batch.sample_of(leaf) if next(counter) in positions else leaf, (args, kwargs))
    with current_builder().recording() as lines:
        result = symbol(*args, **kwargs)
    return batch, lines, result


def _batched(*call: Any) -> Any:
    batch, lines, result = for_one_sample(*call)
    *checks, line = lines
    current_builder().extend(checks)
    batch.run_without_rule(line)
    return tree_map(batch.of, result)


batched = Symbol("batched", _batched, "autodiff.batched")
"""(symbol, positions, batch size, args, kwargs): the symbol on a batch, where it has a grad rule and no batching rule.

The leaves of the arguments at `positions` are stacked. Its own grad rule batches the symbol's, whose gradient at a kink
may not be that of the decomposition.
"""
