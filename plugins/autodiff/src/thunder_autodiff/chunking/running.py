"""The operators that run a subprogram on each chunk of rows, forward and backward.

The subprogram takes the number of rows, a chunk of each of the `rows`, and the `shared` values. Each of its results has
a row for each of those rows. The result at `summed` is given as one number: the sum of all its elements.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from thunder_torch_ops.higher_order.subprograms import CompiledOnDemand, Subprogram, higher_order


def _step(
    function: Callable[..., Any], rows: Sequence[Tensor], shared: Sequence[Any], wanted: Sequence[int],
    cotangents: Sequence[Any], totals: Sequence[Tensor], gives_results: bool,
) -> tuple[list[Tensor], Sequence[Tensor]]:  # fmt: skip
    """One chunk's results and the gradients of its rows. Those of the shared values are added to `totals`."""
    operands = [each.detach().requires_grad_() if at in wanted else each for at, each in enumerate((*rows, *shared))]
    with torch.enable_grad():
        results = function(len(rows[0]), *operands)
    outputs = [result for result, seed in zip(results, cotangents) if seed is not None]
    seeds = [seed.expand_as(result) for result, seed in zip(results, cotangents) if seed is not None]
    grads = torch.autograd.grad(outputs, [operands[at] for at in wanted], seeds, materialize_grads=True)
    of_rows = len(grads) - len(totals)
    for total, grad in zip(totals, grads[of_rows:]):
        total.add_(grad)
    return [result.detach() for result in results] if gives_results else [], grads[:of_rows]


@attrs.frozen(eq=False, slots=False)
class Chunked:
    """A subprogram for some rows, the most rows to give it at once, and which of its results is summed."""

    subprogram: Subprogram
    most_rows: int
    summed: int | None

    @property
    def subprograms(self) -> list[Subprogram]:
        return [self.subprogram]

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunked, (self.subprogram, self.most_rows, self.summed)

    @functools.cached_property
    def step(self) -> CompiledOnDemand:
        return CompiledOnDemand(functools.partial(_step, self.subprogram.function), self.subprogram.options)

    def chunks(self, rows: int) -> Iterator[slice]:
        """Ranges of rows whose lengths differ by one at most."""
        count = max(-(-rows // self.most_rows), 1)
        return (slice(rows * number // count, rows * (number + 1) // count) for number in range(count))


class _Gathered:
    """Whole tensors, filled chunk by chunk. The one at `summed` is a running sum."""

    def __init__(self, rows: int, summed: int | None = None) -> None:
        self._rows = rows
        self._summed = summed
        self.tensors: list[Tensor] = []

    def add(self, chunk: slice, parts: Sequence[Tensor]) -> None:
        if not self.tensors:
            shapes = (() if at == self._summed else (self._rows, *part.shape[1:]) for at, part in enumerate(parts))
            self.tensors = [
                part.new_zeros(()) if not shape else part.new_empty(shape) for part, shape in zip(parts, shapes)
            ]
        for at, part in enumerate(parts):
            if at == self._summed:
                self.tensors[at] = self.tensors[at] + part.sum()
            else:
                self.tensors[at][chunk] = part


def run_in_chunks(chunked: Chunked, rows: Sequence[Tensor], shared: Sequence[Any]) -> list[Tensor]:
    """Give the results for all rows."""
    results = _Gathered(len(rows[0]), chunked.summed)
    for chunk in chunked.chunks(len(rows[0])):
        parts = [each[chunk] for each in rows]
        results.add(chunk, chunked.subprogram.compiled(len(parts[0]), *parts, *shared))
    return results.tensors


def run_in_chunks_with_gradients(
    chunked: Chunked, rows: Sequence[Tensor], shared: Sequence[Any], wanted: Sequence[int], cotangents: Sequence[Any],
    gives_results: bool,
) -> tuple[list[Tensor], list[Tensor]]:  # fmt: skip
    """Give the results, if they are asked for, and the gradients of the `wanted` among the rows and shared values."""
    count = len(rows[0])
    weights = [shared[at - len(rows)] for at in wanted if at >= len(rows)]
    totals = [each.new_zeros(each.shape, dtype=torch.promote_types(each.dtype, torch.float32)) for each in weights]
    results = _Gathered(count, chunked.summed)
    grads = _Gathered(count)
    for chunk in chunked.chunks(count):
        seeds = [seed if seed is None or seed.ndim == 0 else seed[chunk] for seed in cotangents]
        found = chunked.step([each[chunk] for each in rows], shared, wanted, seeds, totals, gives_results)
        results.add(chunk, found[0])
        grads.add(chunk, found[1])
    return results.tensors, [*grads.tensors, *(total.to(each.dtype) for total, each in zip(totals, weights))]


in_chunks = higher_order(run_in_chunks)
in_chunks_with_gradients = higher_order(run_in_chunks_with_gradients)
