"""Splits a line that reads wide values into its work on each row, and the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from thunder_autodiff.chunking.rows import RowProgram, arguments_of, is_last_axis, require
from thunder_core import BoundSymbol, TensorProxy
from thunder_core.ir.sizes import Int
from thunder_prims import clang, prims
from thunder_torch_ops import ops
from thunder_torch_ops.definition import widened
from thunder_torch_ops.ops.losses import target_weights


class Result(NamedTuple):
    """What the subprogram computes for a line, and how the line's result follows from that."""

    of_rows: TensorProxy
    rows: Int
    is_summed: bool  # whether `finish` takes the sum of all rows, in place of the rows
    finish: Callable[[TensorProxy], TensorProxy]


def split_line(line: BoundSymbol, program: RowProgram, makers: Mapping[str, BoundSymbol]) -> Result:
    """Add a line's work on each row to the subprogram."""
    require(isinstance(line.output, TensorProxy))
    if line.sym in (ops.cross_entropy, ops.nll_loss):
        return _classification_loss(line, program, makers)
    if line.sym in (ops.kl_div, ops.mse_loss, ops.l1_loss):
        return _elementwise_loss(line, program)
    if line.sym in (ops.sum, ops.mean) and not line.output.ndim:
        named = arguments_of(line)
        input = named["input"]
        require(named["dtype"] is None and input.is_floating_point() and not is_last_axis(named["dim"], input))
        divisor = input.numel() if line.sym is ops.mean else 1
        return _total(line, program, program.chunk(input, input.shape[-1]), input.numel() // input.shape[-1], divisor)
    require(line.output.ndim)
    return rows_of(line.output, program, line.output.shape[-1] if line.sym.name in ("gather", "take_along_dim") else 1)


def rows_of(value: TensorProxy, program: RowProgram, width: Int) -> Result:
    """A value that is nothing but its rows."""
    return Result(
        program.chunk(value, width), value.numel() // width, False, lambda rows: clang.reshape(rows, value.shape)
    )


def _total(line: BoundSymbol, program: RowProgram, terms: TensorProxy, rows: Int, divisor: Int | TensorProxy) -> Result:
    of_rows = program.call(lambda: clang.sum(widened(terms), -1, True))
    return Result(of_rows, rows, True, lambda total: clang.convert(total / divisor, line.output.dtype))


def _elementwise_loss(line: BoundSymbol, program: RowProgram) -> Result:
    named = arguments_of(line)
    input = named["input"]
    width = input.shape[-1]
    divisors = {"sum": 1, "mean": input.numel(), "batchmean": input.shape[0]}
    require(named["reduction"] in divisors and named["target"].shape == input.shape)
    operands = {name: program.chunk(named[name], width) for name in ("input", "target")}
    terms = program.call(line.sym, **named | operands | {"reduction": "none"})
    return _total(line, program, terms, input.numel() // width, divisors[named["reduction"]])


def _classification_loss(line: BoundSymbol, program: RowProgram, makers: Mapping[str, BoundSymbol]) -> Result:
    named = arguments_of(line)
    input, target, weight, reduction = (named[name] for name in ("input", "target", "weight", "reduction"))
    logits = input
    if input.ndim > 2:  # the classes must have been moved to where the loss wants them
        (moved, *others) = makers[input.name].leaves() if input.name in makers else [None]
        require(moved and not others and moved.sym is prims.transpose and not target.is_floating_point())
        assert moved is not None
        require(tuple(moved.args[1]) == (0, input.ndim - 1, *range(1, input.ndim - 1)))
        logits = moved.args[0]
    require(logits.ndim > 1 and (weight is None or not weight.requires_grad))
    classes = logits.shape[-1]
    rows = logits.numel() // classes
    options = {name: program.whole(value) for name, value in named.items() if name not in ("input", "target")}
    scores = program.call(widened, program.chunk(logits, classes))
    if weight is not None:
        options["weight"] = program.call(widened, options["weight"])
    if target.is_floating_point():
        targets = program.call(widened, program.chunk(target, classes))
    else:
        targets = program.call(ops.squeeze, program.chunk(target, 1), 1)
    losses = program.call(ops.unsqueeze, program.call(line.sym, scores, targets, **options | {"reduction": "none"}), 1)
    if reduction == "none":
        shape, dtype = line.output.shape, line.output.dtype
        return Result(losses, rows, False, lambda found: clang.convert(clang.reshape(found, shape), dtype))
    if reduction == "sum" or target.is_floating_point():
        return _total(line, program, losses, rows, 1 if reduction == "sum" else rows)
    require(target.name not in makers)
    described = TensorProxy(like=input, dtype=scores.dtype)  # only its shape and dtype are read
    return _total(
        line, program, losses, rows, target_weights(described, target, weight, named["ignore_index"])[2].sum()
    )
