"""Finds the products whose results are too large to hold, and replaces each, with all that reads it, by one line."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import attrs

from thunder_autodiff.chunking.results import Result, rows_of, split_line
from thunder_autodiff.chunking.rows import NotByRows, RowProgram, product_operands, require
from thunder_autodiff.chunking.running import Chunked, in_chunks
from thunder_core import (
    BoundSymbol,
    Tag,
    TensorProxy,
    Trace,
    current_builder,
    get_compile_option,
    names_in,
    prune,
    swap_proxies,
    tensors_among,
    transform,
)
from thunder_core.ir.proxies import size_in_bytes
from thunder_core.ir.sizes import example, known_at_least, known_equal
from thunder_core.ir.trace import redirect
from thunder_prims import clang, prims
from thunder_torch_ops.autograd_symbols import autograd_grad
from thunder_torch_ops.higher_order.subprograms import Subprogram, inherited_options

SMALLEST_BYTES = 128 << 20  # of a product's result. A smaller one is not worth a loop
MOST_CHUNKS = 32
FEWEST_CHUNKS = 4
# Each chunk reads the weights and adds to their gradient. With fewer rows that takes as long as multiplying does.
FEWEST_ROWS = {"cpu": 512}
FEWEST_ROWS_ELSEWHERE = 2048


@transform(stage="autodiff", before=["inner_gradients"])
def chunk_wide_products(trace: Trace) -> Trace:
    """Compute a very wide product a chunk of rows at a time, if all that reads it works row by row and reduces them."""
    if trace.is_imperative or not any(map(_is_too_large, trace.body)) or get_compile_option("chunk_logits") is False:
        return trace
    if any(line.sym is autograd_grad and line.args[3] for line in trace.body):  # the chunks' gradients have no graph
        return trace
    with contextlib.suppress(NotByRows):
        return _rewritten(trace)
    return trace


def _fewest_rows(product: TensorProxy) -> int:
    return FEWEST_ROWS.get(product.device.type, FEWEST_ROWS_ELSEWHERE)


def _is_too_large(line: BoundSymbol) -> bool:
    result = line.output
    if not isinstance(result, TensorProxy) or result.ndim < 2 or (operands := product_operands(line)) is None:
        return False
    width = result.shape[-1]
    if not isinstance(width, int) or width <= 4 * example(operands[0].shape[-1]) or not result.is_floating_point():
        return False
    return (
        size_in_bytes(result) >= SMALLEST_BYTES
        and example(result.numel()) >= FEWEST_CHUNKS * _fewest_rows(result) * width
    )


def _rewritten(trace: Trace) -> Trace:
    # An MLP may widen its rows too. Only the widest products can be heads.
    products = list(filter(_is_too_large, trace.body))
    width = max(line.output.shape[-1] for line in products)
    products = [line for line in products if line.output.shape[-1] == width]
    makers: dict[str, BoundSymbol] = {}  # of all that depends on the products
    wide: dict[str, TensorProxy] = {}
    readers: list[BoundSymbol] = []  # of wide values, with narrow results
    for line in trace.body:
        reads = names_in(line.flat_proxy_args)
        if line not in products and reads.isdisjoint(makers):
            continue
        makers.update((out.name, line) for out in line.flat_proxy_outs)
        outs = [out for out in tensors_among(line.flat_proxy_outs) if any(known_equal(n, width) for n in out.shape)]
        if line in products or (outs and not reads.isdisjoint(wide)):
            wide.update((out.name, out) for out in outs)
        elif not reads.isdisjoint(wide):
            readers.append(line)
    require(readers)
    leaving = [value for name, value in wide.items() if name in names_in(trace.output)]
    viewed = {value.storage for value in leaving}
    require(len(viewed) == len(leaving) and all(value.is_contiguous() for value in leaving))

    rows = example(products[0].output.numel()) // width
    most_rows = max(_fewest_rows(products[0].output), -(-rows // MOST_CHUNKS))
    program = RowProgram(makers, wide, most_rows)
    last = readers[-1]
    with trace.recording(like=last) as lines:
        current_builder().grad_enabled = any(Tag.NO_GRAD not in line.marks for line in readers)
        results = [split_line(line, program, makers) for line in readers]
        results += [rows_of(value, program, width) for value in leaving]
        require(all(known_equal(result.rows, results[0].rows) for result in results))
        require(known_at_least(results[0].rows, 1))
        is_tracked = [line.output.requires_grad for line in readers] + [False] * len(leaving)
        found = _record_loop(program, results, is_tracked, most_rows)
    for line, result, value in zip(readers, results, found):
        with trace.recording(like=line) as finishing:
            finished = result.finish(value)
        lines += redirect(finishing, finished, line)
    outputs = {}
    for old, result, value in zip(leaving, results[len(readers) :], found[len(readers) :]):
        with trace.recording(like=makers[old.name]) as finishing:
            # Should anything differentiate it, that goes through the original lines, which otherwise are dead.
            whole = result.finish(value)
            outputs[old.name] = prims.with_history(whole, old) if old.requires_grad else whole
        lines += finishing
    output = swap_proxies(trace.output, outputs)
    body = list(_in_place_of(trace.body, readers, lines))
    return trace.with_body(prune(body, output, keep=lambda line: line.has_effect or not line.flat_proxy_outs), output)


def _record_loop(
    program: RowProgram, results: Sequence[Result], is_tracked: Sequence[bool], most_rows: int
) -> list[TensorProxy]:
    """Record the line that runs the subprogram, and give what each result's `finish` takes."""
    inner = [
        result.of_rows if tracked else program.call(prims.detach, result.of_rows)
        for result, tracked in zip(results, is_tracked)
    ]
    subprogram = Subprogram(program.finish(inner), inherited_options())
    # A sum that is the only result with a gradient lets forward compute the gradients too.
    tracked = [position for position, flag in enumerate(is_tracked) if flag]
    summed = tracked[0] if len(tracked) == 1 and results[tracked[0]].is_summed else None
    found = [
        TensorProxy(like=value, shape=() if at == summed else (result.rows, value.shape[1]), requires_grad=flag)
        for at, (result, value, flag) in enumerate(zip(results, inner, is_tracked))
    ]
    rows = [outer for outer, _ in program.rows.values()]
    shared = [outer for outer, _ in program.shared.values()]
    constant = tuple(position for position, flag in enumerate(is_tracked) if not flag)
    symbol = attrs.evolve(in_chunks, constant_outputs=constant)
    current_builder().record(symbol.bind(Chunked(subprogram, most_rows, summed), rows, shared, output=found))
    return [
        clang.sum(value) if result.is_summed and at != summed else value
        for at, (result, value) in enumerate(zip(results, found))
    ]


def _in_place_of(
    body: Sequence[BoundSymbol], readers: Sequence[BoundSymbol], lines: Sequence[BoundSymbol]
) -> Iterator[BoundSymbol]:
    """The body with `lines` in place of the last reader. What needs an earlier reader's result has to wait for them."""
    waiting: list[BoundSymbol] = []
    missing: set[str] = set()
    end = body.index(readers[-1])
    for line in body[:end]:
        if line in readers:
            missing |= names_in(line.flat_proxy_outs)
        elif missing.isdisjoint(names_in(line.flat_proxy_args)):
            yield line
        else:
            require(not line.has_effect)
            missing |= names_in(line.flat_proxy_outs)
            waiting.append(line)
    yield from lines
    yield from waiting
    yield from body[end + 1 :]
