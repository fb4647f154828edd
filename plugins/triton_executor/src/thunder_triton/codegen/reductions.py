"""Reductions as Triton source: what a program keeps while it walks over blocks, and how it finishes."""

from __future__ import annotations

from typing import NamedTuple

import torch

from thunder_loops.graph.builders import PAIRWISE
from thunder_loops.ir.loops import identity_of
from thunder_triton.codegen import operations


class Terms(NamedTuple):
    """The block that is reduced at each step."""

    text: str
    dtype: torch.dtype  # of 32 bits or more
    shape: tuple[int, int]
    mask: str | None
    is_single: bool  # whether there is only one step

    def padded(self, padding: str) -> str:
        """The block, with `padding` in its masked lanes."""
        text = self.text if self.mask is None else f"tl.where({self.mask}, {self.text}, {padding})"
        return f"tl.broadcast_to({text}, {self.shape})"

    def constant(self, number: float) -> str:
        """A number in the terms' dtype."""
        return operations.constant(number, self.dtype)

    def filled(self, number: float, shape: tuple[int, int] | None = None) -> str:
        """A block with a number in every lane."""
        return f"tl.broadcast_to({self.constant(number)}, {shape or self.shape})"


class Reduction(NamedTuple):
    """Lines for before, in and after the loop, and an expression for each kind of result."""

    start: list[str]
    step: list[str]
    finish: list[str]
    results: dict[str, str]


def plain(name: str, combine: str, terms: Terms, source: torch.dtype, axis: int) -> Reduction:
    """A sum, product, maximum or minimum of terms that were widened from `source`. The axis stays, with size 1."""
    identity = identity_of(combine, source)
    block = terms.padded(terms.constant(identity))
    if terms.is_single:
        return Reduction([], [], [], {combine: _reduced(combine, block, axis, terms.dtype)})
    total = operations.apply(PAIRWISE[combine], (name, block), terms.dtype, terms.dtype)
    results = {combine: _reduced(combine, name, axis, terms.dtype)}
    return Reduction([f"{name} = {terms.filled(identity)}"], [f"{name} = {total}"], [], results)


def moments(name: str, terms: Terms, counts: str, total: str | None) -> Reduction:
    """Welford's method in each lane. `counts` is how many terms each lane meets, and `total` their sum, if known."""
    one = terms.constant(1)
    zero = terms.constant(0)
    mean = f"{name}_mean"
    squares = f"{name}_squares"
    finish = [f"{name}_counts = {counts}", f"{name}_count = {total or f'tl.sum({name}_counts, 1)[:, None]'}"]
    share = operations.apply("reciprocal", [f"tl.maximum({name}_count, {one})"], terms.dtype, terms.dtype)
    means = terms.padded(zero) if terms.is_single else mean
    finish.append(f"{mean}, {name}_between = finish_moments({means}, {name}_counts, {name}_counts * {share})")
    deviations = f"{name}_between" if terms.is_single else f"{squares} + {name}_between"
    results = {
        "count": f"{name}_count",
        "mean": mean,
        "squared_deviations": _reduced("sum", deviations, 1, terms.dtype),
    }
    if terms.is_single:
        return Reduction([], [], finish, results)
    start = [f"{mean} = {terms.filled(0)}", f"{squares} = {terms.filled(0)}", f"{name}_steps = {zero}"]
    share = operations.apply("reciprocal", [f"{name}_steps"], terms.dtype, terms.dtype)
    step = [f"{name}_steps += 1", f"{mean}, {squares} = add_moments({mean}, {squares}, {terms.padded(mean)}, {share})"]
    return Reduction(start, step, finish, results)


def exp_sum(name: str, terms: Terms, group: int) -> Reduction:
    """The maximum, and the sum of exponentials relative to it. Each `group` of neighbours shares a running maximum."""
    lowest = -float("inf")
    shape = (terms.shape[0], terms.shape[1] // group)
    state = f"{name}_top, {name}_total"
    start = [f"{name}_top = {terms.filled(lowest, shape)}", f"{name}_total = {terms.filled(0, shape)}"]
    step = [f"{state} = add_exps({state}, {terms.padded(terms.constant(lowest))})"]
    results = {"amax": f"{name}_top", "shifted_exp_sum": f"{name}_total"}
    return Reduction(start, step, [f"{state} = finish_exps({state})"], results)


def _reduced(combine: str, block: str, axis: int, dtype: torch.dtype) -> str:
    if combine == "prod":
        call = f"tl.reduce({block}, {axis}, product)"
    elif combine != "sum" and dtype.is_floating_point:  # `tl.max` skips NaN
        call = f"tl.reduce({block}, {axis}, {PAIRWISE[combine]})"
    else:
        call = f"tl.{combine.removeprefix('a')}({block}, {axis})"
    return call + ("[:, None]" if axis else "[None, :]")
