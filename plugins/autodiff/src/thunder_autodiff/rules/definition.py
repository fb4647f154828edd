"""How our own grad rules are declared. `put_grad` undoes broadcasting and promotion, so no rule has to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunder_autodiff.rulebook import Derivative
from thunder_core import GradRule, Symbol, TensorProxy, current_builder, put_grad
from thunder_core.pipeline.claiming import fuser_for
from thunder_prims import clang

RULES: list[GradRule] = []

Function = Callable[..., Any]


def grad_rule(*symbols: Symbol) -> Callable[[Function], Function]:
    """Declare a rule that records a forward of its own, and then calls `get_grad` and `put_grad`."""

    def declare(rule: Function) -> Function:
        RULES.extend(GradRule(symbol, rule) for symbol in symbols)
        return rule

    return declare


def derivative(*symbols: Symbol) -> Callable[[Function], Function]:
    """Declare a rule by its backward half, which takes `(grad, out, *args, **kwargs)`. Most rules are of this kind."""

    def declare(backward: Function) -> Function:
        RULES.extend(GradRule(symbol, Derivative(symbol, backward)) for symbol in symbols)
        return backward

    return declare


def needs_grad(value: Any) -> bool:
    """Whether an operand is a tensor that requires grad."""
    return isinstance(value, TensorProxy) and value.requires_grad


def last_line_fuses() -> bool:
    """Whether a fuser can take what was just recorded. Some rules are worth having only then."""
    return fuser_for(current_builder().lines[-1]) is not None


def slopes(symbol: Symbol, *formulas: Function | None) -> None:
    """Declare a pointwise operator's partial derivatives. Each formula takes the operands, and then the result."""

    @derivative(symbol)
    def backward(grad: TensorProxy, out: TensorProxy, *operands: Any) -> None:
        for operand, formula in zip(operands, formulas):
            if needs_grad(operand) and formula is not None:
                put_grad(operand, grad * clang.conj(formula(*operands, out)))
