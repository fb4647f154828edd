"""Forward-mode differentiation of a list of lines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from thunder_autodiff.function_transforms import opaque
from thunder_autodiff.nested import expand_gradient
from thunder_autodiff.rulebook import UseDecomposition, UsePyTorch, rule_for
from thunder_autodiff.tape import FREED
from thunder_core import (
    BoundSymbol,
    Compilation,
    ForwardRule,
    Tag,
    TensorProxy,
    Trace,
    current_builder,
    names_in,
    prune,
    swap_proxies,
    tensors_among,
)
from thunder_core.plugins import registry
from thunder_core.pytree import tree_leaves
from thunder_prims import clang, prims
from thunder_prims.dtypes import is_inexact
from thunder_torch_ops.autograd_symbols import autograd_grad
from thunder_torch_ops.transform_symbols import differentiate_by


class UseGradRule(Exception):
    """Raised by a forward rule that does not cover these arguments, to have the grad rule transposed."""


def exposing(lines: Sequence[BoundSymbol], wanted: set[str]) -> list[BoundSymbol]:
    """The lines, decomposed as far as it takes for later lines to read the `wanted` variables."""
    opened: list[BoundSymbol] = []
    for line in lines:
        inside = names_in([leaf.flat_proxy_outs for leaf in line.leaves()]) - names_in(line.flat_proxy_outs)
        opened += [line] if wanted.isdisjoint(inside) else exposing(line.subsymbols, wanted)
    return opened


class Tangents:
    """One `jvp`: the tangents of the variables that have been asked for so far. `None` stands for zeros."""

    def __init__(self, trace: Trace, compilation: Compilation) -> None:
        self._trace = trace
        self._compilation = compilation
        self._known: dict[str, TensorProxy | None] = {}

    def set(self, value: TensorProxy, tangent: TensorProxy | None) -> None:
        """Say what a variable's tangent is."""
        self._known[value.name] = tangent

    def of(self, value: Any) -> TensorProxy | None:
        """The tangent of a value, if it has one."""
        tangent = self._known.get(value.name) if isinstance(value, TensorProxy) else None
        if tangent is None:
            return None
        tangent = tangent if tangent.device == value.device else prims.device_put(tangent, value.device)
        return clang.expand(clang.convert(tangent, value.dtype), value.shape)

    def compute(self, value: TensorProxy, lines: Sequence[BoundSymbol]) -> TensorProxy:
        """Record the tangent of a value that `lines` compute, and those on the way to it."""
        unknown = [line for line in lines if any(out.name not in self._known for out in line.flat_proxy_outs)]
        self._run(prune(unknown, value, keep=lambda line: False))
        tangent = self.of(value)
        return clang.zeros_like(value) if tangent is None else tangent

    def _run(self, lines: Sequence[BoundSymbol]) -> None:
        builder = current_builder()
        for line in lines:
            outs = [out for out in tensors_among(line.flat_proxy_outs) if is_inexact(out.dtype)]
            varies = any(self._known.get(arg.name) is not None for arg in line.flat_proxy_args)
            if outs and varies and Tag.NOT_DIFFERENTIABLE not in line.tags:
                with builder.recording(like=line) as new:
                    builder.marks = builder.marks - {FREED}
                    for out, tangent in zip(line.flat_outs, self._tangents(line), strict=True):
                        if any(out is each for each in outs):
                            self.set(out, tangent)
                builder.extend(new)
            for out in line.flat_proxy_outs:
                self._known.setdefault(out.name, None)

    def _tangents(self, line: BoundSymbol) -> list[Any]:
        """Record a tangent for each leaf of a line's result."""
        rule = registry().rule(ForwardRule, line.sym.id)
        is_pytorchs = line.sym.calls_pytorch and not line.subsymbols
        try:
            if rule is not None:
                return tree_leaves(rule(self.of, line.output, *line.args, **line.kwargs))
            if not is_pytorchs and Tag.RANDOM not in line.tags and rule_for(line, self._compilation.executors):
                raise UseGradRule
        except UseGradRule:
            return self._by_transposing(line)
        except (UseDecomposition, UsePyTorch):
            pass
        if not line.subsymbols:
            return opaque.tangents_by_pytorch(line, self.of)
        self._run(line.subsymbols)
        return [self._known.get(getattr(out, "name", "")) for out in line.flat_outs]

    def _by_transposing(self, line: BoundSymbol) -> list[Any]:
        """The gradients are linear in the cotangents, so their own gradient by those is the directional derivative."""
        builder = current_builder()
        operands = [arg for arg in tensors_among(line.flat_proxy_args) if self._known.get(arg.name) is not None]
        is_tracked = builder.grad_enabled
        with builder.recording() as lines:
            builder.grad_enabled = True
            variables = {operand.name: differentiate_by(operand) for operand in operands}
            args, kwargs = swap_proxies((line.args, line.kwargs), variables)
            outs = tree_leaves(line.sym(*args, **kwargs))
            varying = [out for out in tensors_among(outs) if out.requires_grad]
            cotangents = [differentiate_by(clang.zeros_like(out)) for out in varying]
            grads = self._gradients(lines, varying, list(variables.values()), cotangents)
            found = self._gradients(lines, grads, cotangents, list(map(self.of, operands)))
        needed = prune(lines, found, keep=lambda new: Tag.CHECK in new.tags)
        builder.extend(needed if is_tracked else [new.marked(Tag.NO_GRAD) for new in needed])
        tangents = {out.name: tangent for out, tangent in zip(varying, found)}
        return [tangents.get(getattr(out, "name", "")) for out in outs]

    def _gradients(self, lines: list[BoundSymbol], outputs: Any, inputs: Any, cotangents: Any) -> list[TensorProxy]:
        grads = [TensorProxy(like=input) for input in inputs]
        call = autograd_grad.bind(outputs, inputs, cotangents, True, output=grads)
        lines[:] = expand_gradient(self._trace, self._compilation, lines, call)
        return grads
