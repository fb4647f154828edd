"""Registers grad rules, and finds the one for a line."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import attrs

from thunder_core import BoundSymbol, CannotSave, Executor, GradRule, Symbol, get_grad, put_grad
from thunder_core.plugins import registry
from thunder_core.pytree import tree_leaves, tree_map

__all__ = ["register_augmented_forward", "register_backward", "register_grad"]

Rule = Callable[..., Any]

_registered: dict[Hashable, Rule] = {}
_augmented_forwards: dict[Hashable, Rule] = {}
_backwards: dict[Hashable, Rule] = {}


class UseDecomposition(Exception):
    """Raised by a rule that does not cover these arguments, to have the decomposition differentiated."""


class UsePyTorch(Exception):
    """Raised by a rule to have PyTorch's own backward differentiate the line."""


@attrs.frozen
class Derivative:
    """A grad rule that is given by its backward half alone. Its forward is the symbol itself.

    `backward(grad, out, *args, **kwargs)` calls `put_grad`. For a symbol with several results, `grad` has the structure
    of `out`, with `None` for a result that has no gradient.
    """

    symbol: Symbol
    backward: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        out = self.symbol(*args, **kwargs)
        self.backward(tree_map(get_grad, out), out, *args, **kwargs)
        return out

    def __reduce__(self) -> tuple[Any, ...]:
        if contributed_rule(self.symbol.id) != self:
            raise CannotSave(f"the derivative of {self.symbol.name} is not a plugin's grad rule")
        return contributed_rule, (self.symbol.id,)


@attrs.frozen
class NeedsCompilation:
    """A rule whose first parameter is the compilation, because it takes a trace of its own through a stage."""

    rule: Rule

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.rule(*args, **kwargs)


def _id(symbol: Symbol | Hashable) -> Any:
    return symbol.id if isinstance(symbol, Symbol) else symbol


def register_grad(symbol: Symbol | Hashable, rule: Rule) -> None:
    """Differentiate a symbol, or the symbol with this id, by `rule` from now on."""
    _registered[_id(symbol)] = rule


def require_only_installed_rules() -> None:
    """Raise if a rule has been registered by a call: a saved program could not tell when that rule changes."""
    if _registered:
        raise CannotSave("a grad rule has been registered outside any plugin")


def register_augmented_forward(symbol: Symbol | Hashable) -> Callable[[Rule], Rule]:
    """Decorate the first half of a rule, which takes the symbol's arguments and returns `(result, saved)`."""
    return lambda half: _register_half(_augmented_forwards, _id(symbol), half)


def register_backward(symbol: Symbol | Hashable) -> Callable[[Rule], Rule]:
    """Decorate the second half of a rule, which takes `(*saved, *cotangents)` and returns the arguments' gradients."""
    return lambda half: _register_half(_backwards, _id(symbol), half)


def _register_half(table: dict[Hashable, Rule], id: Hashable, half: Rule) -> Rule:
    table[id] = half
    if id in _augmented_forwards and id in _backwards:
        register_grad(id, _joined(id, _augmented_forwards[id], _backwards[id]))
    return half


def _joined(id: Hashable, forward: Rule, backward: Rule) -> Rule:
    def rule(*args: Any, **kwargs: Any) -> Any:
        result, saved = forward(*args, **kwargs)
        grads = backward(*saved, *map(get_grad, tree_leaves(result)))
        grads = grads if isinstance(grads, (tuple, list)) else (grads,)
        tensors = [arg for arg in args if any(hasattr(leaf, "strides") for leaf in tree_leaves(arg))]
        if len(grads) not in (len(args), len(tensors)):
            name = str(getattr(id, "name", id)).rpartition(".")[2]
            raise RuntimeError(f"Backward for {name} returned {len(grads)} value(s), but expected {len(tensors)}")
        for arg, grad in zip(args if len(grads) == len(args) else tensors, grads):
            for leaf, leaf_grad in zip(tree_leaves(arg), tree_leaves(grad)):
                put_grad(leaf, leaf_grad)
        return result

    return rule


def executor_rule(line: BoundSymbol, executors: Sequence[Executor]) -> Rule | None:
    """The `grad_transform` of the first executor that has one for the line and accepts it."""
    for executor in executors:
        implementation = executor.implementation(line) if line.sym.id in executor.implementations else None
        if implementation is not None and implementation.grad_transform and implementation.accepts(line):
            return implementation.grad_transform
    return None


def rule_for(line: BoundSymbol, executors: Sequence[Executor]) -> Rule | None:
    """The grad rule for a line: an executor's, a registered one or a plugin's, in that order.

    `None` means that the line is differentiated through its decomposition, or else by PyTorch.
    """
    rule = executor_rule(line, executors) or _registered.get(line.sym.id)
    if rule is not None or _has_override_inside(line, executors):
        return rule
    return contributed_rule(line.sym.id)


def contributed_rule(id: Hashable) -> Rule | None:
    """The grad rule that a plugin has for the symbol with this id."""
    return registry().rule(GradRule, id)


def _has_override_inside(line: BoundSymbol, executors: Sequence[Executor]) -> bool:
    """Whether the line only wraps one other, for which a user or an executor has a rule."""
    if len(line.subsymbols) != 1:
        return False
    return has_own_rule(line.subsymbols[0], executors)


def has_own_rule(line: BoundSymbol, executors: Sequence[Executor]) -> bool:
    """Whether a user or an executor has given a rule for a line."""
    return line.sym.id in _registered or executor_rule(line, executors) is not None
