"""How a plugin states a gradient. The autodiff plugin applies the rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from thunder_core.ir.proxies import TensorProxy
from thunder_core.ir.symbol import Symbol, Tag


@attrs.frozen
class GradRule:
    """`rule` takes the symbol's arguments, computes its result, and calls `get_grad` and `put_grad`."""

    symbol: Any  # a symbol, or its id
    rule: Callable[..., Any]

    @property
    def name(self) -> Any:
        return self.symbol.id if isinstance(self.symbol, Symbol) else self.symbol


get_grad = Symbol(
    "get_grad", lambda value, *, optional=False: TensorProxy(like=value), "prims.get_grad", is_prim=True, module="prims"
)
"""In a grad rule: the gradient of one of the rule's results.

Where there is none, the lines that read it get zeros, or with `optional` they get `None`.
"""

put_grad = Symbol(
    "put_grad", lambda value, grad: None, "prims.put_grad", is_prim=True, module="prims", tags={Tag.EFFECT}
)
"""In a grad rule: add to the gradient of one of the rule's arguments. Numbers and `None` are ignored."""
