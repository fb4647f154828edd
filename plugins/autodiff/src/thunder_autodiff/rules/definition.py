"""How our own grad rules are declared. `put_grad` undoes broadcasting and promotion, so no rule has to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunder_autodiff.rulebook import Derivative
from thunder_core import GradRule, Rule, Symbol, TensorProxy, current_builder, put_grad
from thunder_core.pipeline.claiming import fuser_for
from thunder_prims import clang
from thunder_torch_ops import ops

RULES: list[Rule] = []

Function = Callable[..., Any]

POINTWISE_OPERATORS = (
    ops.add, ops.sigmoid, ops.tanh, ops.relu, ops.hardtanh, ops.softshrink, ops.leaky_relu, ops.scaled_elu, ops.gelu,
    ops.silu, ops.softplus, ops.logsigmoid, ops.logit, ops.float_power, ops.logaddexp, ops.xlogy, ops.clamp,
    ops.apply_mask, ops.square, ops.constant_power, ops.pow, ops.hardsigmoid, ops.fmod, ops.probability_loss,
)  # fmt: skip
"""The pointwise composites that have a grad rule of their own, which the other transforms must not lose."""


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
