"""Replaces each transform of `torch.func` by ordinary lines, from the innermost outwards."""

from __future__ import annotations

from typing import Any

import attrs

from thunder_autodiff.function_transforms.batching import Batch
from thunder_autodiff.function_transforms.tangents import Tangents, exposing
from thunder_autodiff.nested import expand_gradient
from thunder_core import (
    BoundSymbol,
    Builder,
    Compilation,
    Storage,
    TensorProxy,
    Trace,
    names_in,
    proxies_in,
    tensors_among,
    transform,
)
from thunder_core.ir import layout
from thunder_core.ir.printing import Printer
from thunder_core.ir.sizes import Int, known_equal
from thunder_core.ir.symbol import propagate_requires_grad
from thunder_core.ir.trace import redirect, with_own_proxies
from thunder_prims import clang, prims
from thunder_torch_ops import transform_symbols as steps
from thunder_torch_ops.autograd_symbols import autograd_grad
from thunder_torch_ops.ops.attention import attention_in_steps, attention_with_dropout


def _has_transforms(trace: Trace) -> bool:
    return any(line.sym in steps.ENTRIES for line in trace.bound_symbols)


@transform(stage="functionalize", after=["functionalize"], before=["seed_random_numbers"])
def function_transforms(trace: Trace, compilation: Compilation) -> Trace:
    """Expand `vmap`, `grad`, `jvp` and the transforms that are built on them into ordinary lines."""
    if trace.is_imperative or not _has_transforms(trace):
        return trace
    trace = with_own_proxies(trace)
    expansion = _Expansion(trace, compilation)
    for line in trace.body:
        expansion.add(line)
    expansion.bring_out(trace.output)
    trace = with_own_proxies(trace.with_body(map(_without_variables, expansion.lines)))
    for line in trace.body:
        propagate_requires_grad(line)
    return trace


@transform(stage="autodiff", after=["autodiff"])
def close_on_error(trace: Trace) -> Trace:
    """Have a trace that runs in order, under PyTorch's own transforms, leave them when it raises."""
    if not _has_transforms(trace):
        return trace
    printed = attrs.evolve(steps.close_transforms, python_printer=_print_closing)
    closing = BoundSymbol(printed, (any(line.sym is steps.enter_duals for line in trace.body),), {}, None)
    return trace.with_body(trace.body, frame=trace.frame.inside((), [closing]))


def _print_closing(line: BoundSymbol, printer: Printer) -> str:
    return f"{printer.reference(line.sym.python_impl, line.sym.name)}({line.args[0]})"


def _as_alias(line: BoundSymbol) -> BoundSymbol:
    """A line that only marks its first argument, as a view that changes nothing."""
    tensor = line.args[0]
    return line.replace(sym=prims.transpose, args=(tensor, tuple(range(tensor.ndim))))


def _without_variables(line: BoundSymbol) -> BoundSymbol:
    if line.sym in (steps.differentiate_by, steps.with_jvp):
        return _as_alias(line)
    parts = tuple(map(_without_variables, line.subsymbols))
    return line if parts == line.subsymbols else line.replace(subsymbols=parts)


def _laid_out_as(value: TensorProxy, like: TensorProxy) -> TensorProxy:
    """`value` with the strides of `like`, which may repeat elements."""
    if layout.same_layout(like.shape, value.strides, like.strides):
        return value
    for axis, stride in enumerate(like.strides):
        if known_equal(stride, 0):
            value = clang.slice_in_dim(value, 0, 1, dim=axis)
    return clang.expand(prims.restride(value, like.strides), like.shape)


class _Expansion:
    """The lines so far. Those of a `vmap` that is still open describe one sample."""

    def __init__(self, trace: Trace, compilation: Compilation) -> None:
        self.trace = trace
        self.compilation = compilation
        self.lines: list[BoundSymbol] = []
        self.depth = 0  # of the open transforms
        self.tangents: list[Tangents] = []  # of each open `jvp` and dual level
        self.moved: dict[Storage, tuple[Storage, Int]] = {}  # where the memory of each result of a `vmap` really is
        self.samples: dict[str, Batch] = {}  # the variables that closed `vmap`s have replaced

    def add(self, line: BoundSymbol) -> None:
        """Take the next line of the trace."""
        self.bring_out(line.flat_proxy_args)
        self._follow_moves(line)
        self.depth += (line.sym in steps.ENTRIES) - (line.sym in steps.EXITS)
        if line.sym is autograd_grad:
            self.lines = expand_gradient(self.trace, self.compilation, self.lines, line)
        elif line.sym is steps.exit_vmap:
            self._close_vmap()
        elif line.sym in (steps.enter_jvp, steps.enter_duals):
            self.tangents.append(Tangents(self.trace, self.compilation))
        elif line.sym in (steps.exit_jvp, steps.exit_duals):
            self.tangents.pop()
        elif line.sym is steps.tangent_of:
            self._add_tangent(line)
        elif line.sym not in (steps.enter_grad, steps.exit_grad):
            self._add_operator(line)

    def bring_out(self, values: Any) -> None:
        """Define the samples among these values, which are used outside their `vmap`.

        Eager allows that only for what is the same in all samples, such as the statistics of a shared input.
        """
        for sample in tensors_among(proxies_in(values)):
            if (batch := self.samples.pop(sample.name, None)) is not None:
                self.bring_out(batch.of(sample))
                with self.trace.recording() as new:
                    first = _laid_out_as(clang.clone(batch.first(sample)), sample)
                    new.append(prims.transpose.bind(first, tuple(range(first.ndim)), output=sample))
                self._extend(new)

    def _add_operator(self, line: BoundSymbol) -> None:
        if line.sym in (steps.make_dual, steps.primal_of) and self.tangents:
            self.tangents[-1].set(line.output, line.args[1] if line.sym is steps.make_dual else None)
        if line.sym in (steps.make_dual, steps.primal_of, steps.wrap, steps.unwrap):
            line = _as_alias(line)
        if self.depth and any(leaf.sym is attention_with_dropout for leaf in line.leaves()):
            self._extend([new for leaf in line.leaves() for new in self._with_visible_mask(leaf)])
        else:
            self._extend([line])

    def _with_visible_mask(self, leaf: BoundSymbol) -> list[BoundSymbol]:
        """Decompose attention with dropout, whose derivatives need the mask that PyTorch's kernel keeps to itself."""
        if leaf.sym is not attention_with_dropout:
            return [leaf]

        def in_steps(*args: Any, **kwargs: Any) -> Any:
            return prims.restride(attention_in_steps(*args, **kwargs), leaf.output.strides)

        with Builder(self.trace, language="clang").active():
            return self.trace.rewrite(leaf, in_steps)

    def _add_tangent(self, line: BoundSymbol) -> None:
        with self.trace.recording(like=line) as new:
            tangent = self.tangents[-1].compute(line.args[0], self.lines)
            result = prims.restride(tangent, line.output.strides)
        self.lines = exposing(self.lines, names_in([each.flat_proxy_args for each in new]))
        self._extend(redirect(new, result, line))

    def _extend(self, lines: list[BoundSymbol]) -> None:
        for line in lines:
            propagate_requires_grad(line)
        self.lines += lines

    def _follow_moves(self, line: BoundSymbol) -> None:
        for part in (line, *line.leaves()) if self.moved else ():
            for out in tensors_among(part.flat_proxy_outs):
                while out.storage in self.moved:
                    out.storage, shift = self.moved[out.storage]
                    out.offset += shift

    def _close_vmap(self) -> None:
        start = next(i for i in reversed(range(len(self.lines))) if self.lines[i].sym is steps.enter_vmap)
        entry, *inside = self.lines[start:]
        del self.lines[start:]
        batch = Batch(*entry.args)
        for line in inside:
            with self.trace.recording(like=line) as new:
                if line.sym is steps.remove_batch_axis:
                    batch.set(line.output, clang.movedim(line.args[0], line.args[1], 0))
                elif line.sym is steps.add_batch_axis:
                    self._add_result(line, batch.of(line.args[0]), new)
                else:
                    batch.run([line])
            self._extend(new)
        self.samples |= dict.fromkeys(batch.names(), batch)

    def _add_result(self, line: BoundSymbol, batched: TensorProxy, lines: list[BoundSymbol]) -> None:
        result = line.output
        value = _laid_out_as(clang.movedim(batched, 0, line.args[3]), result)
        lines.append(prims.transpose.bind(value, tuple(range(value.ndim)), output=result))
        self.moved[result.storage] = value.storage, value.offset
        self._follow_moves(lines[-1])
