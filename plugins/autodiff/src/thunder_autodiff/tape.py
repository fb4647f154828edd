"""Reverse-mode differentiation of a list of lines."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

import attrs

from thunder_autodiff import opaque
from thunder_autodiff.eager_saves import (
    DIFFERENTIATED_AT_INPUTS,
    DIFFERENTIATED_AT_RESULT,
    is_left_to_pytorch,
    saved_but_unread,
)
from thunder_autodiff.rulebook import (
    Derivative,
    NeedsCompilation,
    Rule,
    UseDecomposition,
    UsePyTorch,
    has_own_rule,
    rule_for,
)
from thunder_core import (
    BoundSymbol,
    Compilation,
    NumberProxy,
    Storage,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    current_builder,
    get_grad,
    names_in,
    prune,
    put_grad,
    tensors_among,
)
from thunder_core.ir.trace import redirect
from thunder_core.locks import ForkSafeLock
from thunder_core.pytree import tree_leaves, tree_map
from thunder_prims import clang, prims
from thunder_prims.tags import OperatorTag
from thunder_torch_ops import autograd_symbols, ops, transform_symbols

Grads = dict[str, TensorProxy]

FREED = "freed"
"""Marks a line whose saved tensors a backward pass inside the program has freed."""

_PASSING_ON = (autograd_symbols.require_grad, autograd_symbols.as_if_required, transform_symbols.differentiate_by)


@attrs.frozen
class Substitute:
    """Computes a line's result, differentiably, from a value that its grad rule keeps in place of the first operand."""

    kept: TensorProxy
    function: Callable[[TensorProxy], TensorProxy]


_substitute = Symbol(
    "substitute", lambda substitute: None, "autodiff.substitute", is_prim=True, calls_pytorch=True, tags={Tag.EFFECT}
)


def replay_from(kept: TensorProxy, function: Callable[[TensorProxy], TensorProxy]) -> None:
    """In a grad rule that does not save its first operand: say how a replay gets the result from what it does save."""
    _substitute(Substitute(kept, function))


@attrs.frozen(eq=False)
class Step:
    """One operator as autodiff sees it. `backward` takes a gradient or `None` for each leaf of the line's result."""

    line: BoundSymbol
    forward: list[BoundSymbol]
    backward: Callable[[list[Any]], None] | None = None

    @property
    def inputs(self) -> list[TensorProxy]:
        """The arguments that may get a gradient."""
        special = {autograd_symbols.with_backward: 2, prims.with_history: 1}
        args = self.line.args[special[self.line.sym]] if self.line.sym in special else self.line.flat_proxy_args
        return [arg for arg in tensors_among(tree_leaves(args)) if arg.requires_grad]


@attrs.frozen(eq=False)
class _Template:
    """The backward half of a traced rule. Calling it records those lines for the given gradients."""

    lines: list[BoundSymbol]
    positions: dict[str, int]  # of each of the rule's results, among the gradients
    forward: Sequence[BoundSymbol] = ()  # recorded first, if the program's own forward does not have them
    aliases: dict[str, Any] = attrs.Factory(dict)

    def __call__(self, grads: list[Any]) -> None:
        builder = current_builder()
        builder.extend(self.forward)
        known = dict(self.aliases)
        for line in self.lines:
            if line.sym is not get_grad:
                line = line.swap(known)
                builder.record(line if builder.grad_enabled else line.marked(Tag.NO_GRAD))
                continue
            position = self.positions.get(line.args[0].name)
            grad = None if position is None else grads[position]
            is_filled = grad is None and not line.kwargs.get("optional")
            known[line.output.name] = clang.zeros_like(line.output) if is_filled else grad


def _pass_on(line: BoundSymbol, grads: list[Any]) -> None:
    put_grad(line.args[0], grads[0])


def _apply(rule: Derivative, line: BoundSymbol, rounded: TensorProxy | None, grads: list[Any]) -> None:
    remaining = iter(grads)
    out = line.output if rounded is None else clang.convert(rounded, line.output.dtype)
    rule.backward(tree_map(lambda _: next(remaining), line.output), out, *line.args, **line.kwargs)


def _hook_meta(hook: Any, grad: TensorProxy) -> TensorProxy:
    return TensorProxy(like=grad)


def _call_hook(hook: Callable[[Any], Any], grad: Any) -> Any:
    replacement = hook(grad)
    return (grad if replacement is None else replacement).clone()  # the hook may keep either


call_hook = Symbol(
    "call_hook",
    _hook_meta,
    "autodiff.call_hook",
    is_prim=True,
    calls_pytorch=True,
    tags={Tag.EFFECT},
    python_impl=_call_hook,
)


class Tape:
    """The steps of a forward pass.

    With `nested`, the backward lines become part of the same program, which may be differentiated in turn. Each
    step's forward then stays as it is, and a rule's own forward comes in addition.
    """

    def __init__(
        self, trace: Trace, compilation: Compilation, *, nested: bool = False, exposed: Set[Storage] = frozenset()
    ) -> None:
        self.exposed = exposed  # the memory that the caller can overwrite before backward
        self.unread: dict[Step, list[TensorProxy]] = {}  # what eager saves and only checks the version of
        self.rounded: dict[str, TensorProxy] = {}  # the 16-bit result that backward reads for each float32 one
        self.decomposed: set[BoundSymbol] = set()
        self.replays: dict[str, Substitute] = {}  # by the name of the line's result
        self.graphs: dict[str, list[Any]] = {}  # the ends of each graph of PyTorch's that is kept
        self.trace = trace
        self.compilation = compilation
        self.nested = nested
        self.lock = ForkSafeLock()  # for a backward pass that is compiled later: all take names from the one trace
        self.steps: list[Step] = []
        self.hooks: dict[str, list[Any]] = {}
        self.saving: set[Step] = set()  # those whose backward has been seen to read a tensor of the forward pass
        self._arguments = names_in(trace.args)

    def add(self, line: BoundSymbol) -> list[Step]:
        """Add a line of the forward pass, and give the steps that it becomes."""
        if line.sym is autograd_symbols.register_hook:
            self.hooks.setdefault(line.args[0].name, []).append(line.args[1])
            return [Step(line, [line] if self.nested else [])]
        steps = self._steps(line)
        self.steps += steps
        if steps[-1].backward is not None and FREED not in steps[-1].line.marks:
            self.unread[steps[-1]] = saved_but_unread(line)
        return steps

    def _steps(self, line: BoundSymbol) -> list[Step]:
        if Tag.LEAF in line.tags or not any(out.requires_grad for out in tensors_among(line.flat_proxy_outs)):
            if line.sym in _PASSING_ON:
                return [Step(line, [line], functools.partial(_pass_on, line))]
            return [Step(line, [line])]
        if FREED in line.marks:  # a backward pass that gets here raises, so nothing is saved for it
            return [Step(line, [line], functools.partial(_put_zeros, Step(line, []).inputs))]
        # An executor's forward would come in addition to the line, and draw other random numbers.
        rule = rule_for(line, () if self.nested and Tag.RANDOM in line.tags else self.compilation.executors)
        if not self.nested and self._is_left_to_pytorch(line):
            return [self._with_pytorchs_graph(line)]
        if isinstance(rule, Derivative):
            rounded = self.rounded.get(line.flat_proxy_outs[0].name)
            return [Step(line, [line], functools.partial(_apply, rule, line, rounded))]
        if isinstance(rule, NeedsCompilation):
            rule = functools.partial(rule, self.compilation)
        try:
            if rule is not None:
                return [self._traced(rule, line)]
            decomposes = bool(line.subsymbols)
        except UseDecomposition:
            decomposes = True
        except UsePyTorch:
            decomposes = self.nested and bool(line.subsymbols) and Tag.RANDOM not in line.tags
        if decomposes:
            if self._is_differentiated_at_inputs(line):
                line = line.marked(autograd_symbols.Checkpoint())
            last = line.subsymbols[-1]
            is_rounded = last.sym is prims.convert_element_type
            if line.sym in DIFFERENTIATED_AT_RESULT and is_rounded and line.output.storage in self.exposed:
                self.rounded[last.args[0].name] = line.output
            self.decomposed.add(line)
            return [step for part in line.subsymbols for step in self._steps(part)]
        if self.nested:
            return [Step(line, [line], opaque.recomputing(line))]
        return [self._with_pytorchs_graph(line)]

    def _is_left_to_pytorch(self, line: BoundSymbol) -> bool:
        """Whether a line keeps PyTorch's graph to save what eager saves. A checkpoint or a user's rule prevails."""
        if not is_left_to_pytorch(line, self.exposed):
            return False
        is_in_checkpoint = any(isinstance(mark, autograd_symbols.Checkpoint) for mark in line.marks)
        parts = (line, *line.leaves())
        return not is_in_checkpoint and not any(has_own_rule(part, self.compilation.executors) for part in parts)

    def _with_pytorchs_graph(self, line: BoundSymbol) -> Step:
        forward, backward = opaque.keep_graph(line)
        self.graphs[forward.output[1].name] = opaque.end_proxies(line)
        return Step(line, [forward], backward)

    def _is_differentiated_at_inputs(self, line: BoundSymbol) -> bool:
        """Whether backward must compute the line's intermediates from what its operands hold by then."""
        if line.sym not in DIFFERENTIATED_AT_INPUTS or line.is_view:
            return False
        if any(isinstance(mark, autograd_symbols.Checkpoint) for mark in line.marks):
            return False
        return any(operand.storage in self.exposed for operand in tensors_among(line.flat_proxy_args))

    def _traced(self, rule: Rule, line: BoundSymbol) -> Step:
        """Trace a whole rule now, and keep its backward half as a template."""
        with self.trace.recording(like=line) as lines:
            result = rule(*line.args, **line.kwargs)
        for new in [new for new in lines if new.sym is _substitute]:
            self.replays[line.output.name] = new.args[0]
            lines.remove(new)
        results = tree_leaves(result)
        if len(results) != len(line.flat_outs):
            count = len(results)
            expected = len(line.flat_outs)
            raise RuntimeError(f"The grad rule for {line.sym.name} returned {count} output(s), but expected {expected}")
        if not self.nested:
            lines = redirect(lines, result, line)
            results = line.flat_outs
        positions = {
            leaf.name: i
            for leaves in (tree_leaves(result), results)
            for i, leaf in enumerate(leaves)
            if isinstance(leaf, TensorProxy)
        }
        start = next((index for index, new in enumerate(lines) if new.sym in (get_grad, put_grad)), len(lines))
        late_forward = prune(lines[start:], results, keep=lambda new: False)
        template = [new for new in lines[start:] if new not in late_forward]
        forward = lines[:start] + late_forward
        if not self.nested:
            return Step(line, forward, _Template(template, positions))
        aliases = {}
        if line.sym is autograd_symbols.with_backward:  # only the line's results have a history
            aliases = {new.name: old for new, old in zip(results, line.flat_outs)}
        return Step(line, [line], _Template(template, positions, forward, aliases))

    def backward(self, steps: Iterable[Step], seeds: Grads) -> tuple[list[BoundSymbol], Grads]:
        """The lines that take gradients back through `steps`, and each value's gradient by name."""
        trace = self.trace
        grads = dict(seeds)
        tracked = current_builder().grad_enabled
        lines: list[BoundSymbol] = []
        unfilled: Grads = {}  # what `or_zeros` was given for each of its results
        for step in reversed(list(steps)):
            outs = step.line.flat_outs
            if step.backward is None or grads.keys().isdisjoint(names_in(step.line.flat_proxy_outs)):
                continue
            with trace.recording(like=step.line) as recorded:
                current_builder().grad_enabled = tracked
                current_builder().marks = step.line.marks & {OperatorTag.HALF_PRECISION}
                current_builder().location = step.line.location and attrs.evolve(step.line.location, is_backward=True)
                for out in tensors_among(step.line.flat_proxy_outs):
                    if out.name in grads:
                        for hook in self.hooks.get(out.name, ()):
                            grads[out.name] = call_hook(hook, grads[out.name])
                with trace.recording() as raw:
                    step.backward([grads.get(out.name) if isinstance(out, TensorProxy) else None for out in outs])
                for new in raw:
                    if new.sym is put_grad:
                        self._accumulate(grads, unfilled, *new.args)
                    else:
                        current_builder().record(new)
                    if new.sym is opaque.or_zeros:
                        unfilled[new.output.name] = new.args[0]
            if _reads_forward(step, raw):
                self.saving.add(step)
            lines += recorded
        return lines, grads

    def _accumulate(self, grads: Grads, unfilled: Grads, value: Any, grad: Any) -> None:
        is_argument = isinstance(value, TensorProxy) and value.name in self._arguments
        terms = [grads.get(value.name), grad] if is_argument else []
        if is_argument and all(isinstance(term, TensorProxy) and term.name in unfilled for term in terms):
            total = opaque.add_gradients(*(unfilled[term.name] for term in tensors_among(terms)))
            grads[value.name] = opaque.or_zeros(total, value.shape, value.dtype, value.device)
            unfilled[grads[value.name].name] = total
        else:
            accumulate(grads, value, grad)


def _put_zeros(values: Sequence[TensorProxy], grads: list[Any]) -> None:
    for value in values:
        put_grad(value, clang.zeros_like(value))


def _reads_forward(step: Step, backward: Sequence[BoundSymbol]) -> bool:
    """Whether a step's backward lines read a tensor of its forward."""
    touched = (proxy for line in (step.line, *step.forward) for proxy in (*line.flat_proxy_args, *line.flat_proxy_outs))
    forward = {proxy.name for proxy in touched if not isinstance(proxy, NumberProxy)}
    leaves = (leaf for line in backward if line.sym is not put_grad for leaf in line.leaves())
    return any(arg.name in forward for leaf in leaves for arg in leaf.flat_proxy_args)


def accumulate(grads: Grads, value: Any, grad: Any) -> None:
    """Add to a value's gradient. As in PyTorch's engine, a broadcast and a promotion are undone here."""
    if not isinstance(value, TensorProxy) or not isinstance(grad, TensorProxy):
        return
    if not (value.dtype.is_floating_point or value.dtype.is_complex):
        return
    if grad.dtype.is_complex and not value.dtype.is_complex:
        grad = prims.real(grad)
    if grad.ndim >= value.ndim:
        grad = clang.sum_to(grad, value.shape)
    grad = clang.convert(grad, value.dtype)
    if grad.device != value.device:
        grad = prims.device_put(grad, value.device)
    grad = clang.expand(grad, value.shape)
    grads[value.name] = ops.add(grads[value.name], grad) if value.name in grads else grad


def needed_by(lines: Iterable[BoundSymbol], output: Any) -> list[BoundSymbol]:
    """The backward lines that `output` or an effect needs.

    One that can raise may be dropped, since it repeats an index that forward has checked.
    """
    return prune(lines, output, keep=lambda line: not line.tags.isdisjoint({Tag.EFFECT, Tag.COLLECTIVE, Tag.CHECK}))
