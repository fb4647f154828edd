"""Rules: what a plugin says about a symbol for a transform of functions, such as how to differentiate it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from thunder_core.ir.proxies import TensorProxy
from thunder_core.ir.symbol import Symbol, Tag


@attrs.frozen
class Rule:
    """How one symbol behaves under one transform. Each transform has a subclass, and looks its rules up by that."""

    symbol: Any  # a symbol, or its id
    rule: Callable[..., Any]

    @property
    def name(self) -> Any:
        return self.symbol.id if isinstance(self.symbol, Symbol) else self.symbol

    @property
    def key(self) -> tuple[type, Any]:
        return type(self), self.name


@attrs.frozen
class GradRule(Rule):
    """A gradient. `rule` takes the symbol's arguments, computes its result, and calls `get_grad` and `put_grad`."""


@attrs.frozen
class BatchingRule(Rule):
    """How to run a symbol on a batch, for `vmap`.

    `rule` takes the batch, and then the arguments of one sample. `batch.has(x)` says whether `x` differs between the
    samples, `batch.of(x)` stacks them on a new first axis, and `batch.size` counts them. It gives the stacked results.
    """


@attrs.frozen
class ForwardRule(Rule):
    """A directional derivative, for `jvp`.

    `rule` takes a function that gives a value's tangent or `None`, the symbol's result, and then its arguments. It
    gives the result's tangent, in the same structure.
    """


def _get_grad(value: TensorProxy, *, optional: bool = False) -> TensorProxy:
    """In a grad rule, give the gradient of one of the rule's results.

    Where there is none, the lines that read it get zeros, or with `optional` they get `None`.
    """
    return TensorProxy(like=value)


def _put_grad(value: Any, grad: Any) -> None:
    """In a grad rule, add to the gradient of one of the rule's arguments. Numbers and `None` are ignored."""


get_grad = Symbol("get_grad", _get_grad, "core.get_grad", is_prim=True)
"""In a grad rule, gives the gradient of one of the rule's results."""

put_grad = Symbol("put_grad", _put_grad, "core.put_grad", is_prim=True, tags={Tag.EFFECT})
"""In a grad rule, adds to the gradient of one of the rule's arguments."""
